"""Imports point one way: between the folders, and inside each back end."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import derivant as dv

SOURCE = Path(dv.__file__).parent
FRAMEWORKS = ("jax", "torch")
BELOW_FEATURES = {"_util", "_ir", "_backends"}
FEATURES = {"_operators", "_staging", "_check", "_explain", "_ragged", "_bench"}
MAY_IMPORT = {
    "_util": set(),
    "_ir": {"_util"},
    "_linear": {"_util", "_ir"},
    "_symbolic": {"_util", "_ir"},
    "_backends": {"_util", "_ir", "_linear"},
    "_engine": {"_util", "_ir", "_linear", "_backends"},
    "_operators": {"_util", "_ir", "_linear", "_backends", "_engine", "_symbolic", "_staging"},
    "_staging": {"_util", "_ir", "_symbolic", "_backends"},
    **dict.fromkeys(("_check", "_explain", "_ragged", "_bench"), BELOW_FEATURES),
    **dict.fromkeys(("_cli", "ragged", "testing"), BELOW_FEATURES | FEATURES),
    "": {*BELOW_FEATURES, *FEATURES, "ragged"},  # the package itself
}
MAY_IMPORT_IN_BACKEND = {
    "core": set(),
    "ops": {"core"},
    **{name: {"core", "ops"} for name in ("capture", "check", "explain", "ragged", "layers")},
}


def name_of(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


TREES = {name_of(path): ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}


def imports(tree):
    """Those inside functions and under `TYPE_CHECKING` too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in TREES else node.module


IMPORTS = {module: set(imports(tree)) for module, tree in TREES.items()}
EDGES = [(module, other) for module in TREES for other in IMPORTS[module] if other in TREES]


def part(module, depth):
    """The folder or file that far below `derivant`."""
    return [*module.split("."), "", "", ""][depth]


def framework_of(module):
    is_backend = part(module, 1) == "_backends" and part(module, 2) in FRAMEWORKS
    return part(module, 2) if is_backend else None


def test_folders_import_only_those_below_them():
    def is_allowed(folder, other):
        return other == folder or other in MAY_IMPORT[folder]

    assert [(a, b) for a, b in EDGES if not is_allowed(part(a, 1), part(b, 1))] == []


def test_a_features_folder_in_a_backend_imports_only_core_and_ops():
    def is_allowed(folder, other):
        return other == folder or other in MAY_IMPORT_IN_BACKEND[folder]

    inside = [(a, b) for a, b in EDGES if framework_of(b)]
    assert inside and [(a, b) for a, b in inside if framework_of(a) != framework_of(b)] == []
    assert [(a, b) for a, b in inside if not is_allowed(part(a, 3), part(b, 3))] == []


def test_only_its_backend_imports_a_framework():
    for module, names in IMPORTS.items():
        used = {name.partition(".")[0].removesuffix("lib") for name in names}
        assert used.intersection(FRAMEWORKS) <= {framework_of(module)}, module


def test_there_is_no_import_cycle():
    graph = {module: names & TREES.keys() for module, names in IMPORTS.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(TREES)


def test_each_type_name_has_one_meaning():
    """The two back ends may each have their own class for the same job."""
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    twice = {name: modules for name, modules in homes.items() if len(modules) > 1}
    assert {
        n: m for n, m in twice.items() if sorted(map(str, map(framework_of, m))) != list(FRAMEWORKS)
    } == {}
