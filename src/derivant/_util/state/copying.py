"""A walk that copies all that it meets, so that a run can be compared and undone."""

from collections.abc import Sequence
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from derivant._util.randomness import is_global_generator
from derivant._util.state import changes
from derivant._util.state.reads import Habits, Reads, is_trusted_module, package_of
from derivant._util.state.values import is_shared_with_others, slots_of
from derivant._util.state.walk import Namespace, Walk


class SavedPlace(NamedTuple):
    where: int | str
    """A place, or the name of a variable."""
    saved: changes.Saved
    container: Any = None


class CopyingWalk(Walk):
    def __init__(self, habits: Habits, roots: Sequence[Any]) -> None:
        self.saved: list[SavedPlace] = []
        self.generators: list[tuple[int, changes.Saved]] = []
        self.irreversible: list[int] = []
        """The places of iterators, files, queues and the like."""
        self.spawners: list[int] = []
        """Of what counts the generators that it has spawned, which cannot be put back."""
        self.packages: set[str] = set()
        """Those that it has reached. Any other runs for the framework's own purposes."""
        super().__init__(habits, roots, Reads())

    def _met(self, place: int, value: Any) -> None:
        kind: Any = type(value)
        if isinstance(value, ModuleType):
            self.packages.add(value.__name__.partition(".")[0])
        elif isinstance(value, FunctionType):
            self.packages.add(package_of(value.__globals__))
        else:
            module = (value if isinstance(value, type) else kind).__module__
            self.packages.add(str(module).partition(".")[0])
        if hasattr(kind, "__next__") or is_shared_with_others(kind):
            self.irreversible.append(place)
        elif isinstance(value, np.random.SeedSequence):
            self.spawners.append(place)
        elif is_global_generator(value):
            return
        elif generator := changes.saved_generator(value):
            self.generators.append((place, generator))
            self.spawners.append(place)
        elif contents := changes.saved_contents(value):
            self.saved.append(SavedPlace(place, contents, value))
        self.saved += [
            SavedPlace(place, changes.saved_slot(value, name)) for name in slots_of(kind)
        ]

    def _met_namespace(self, namespace: Namespace) -> None:
        derived, owner = frozenset(namespace.taken), namespace.owner
        is_plain = isinstance(owner, type | ModuleType | FunctionType | SimpleNamespace)
        is_frameworks = not is_plain and is_trusted_module(str(type(owner).__module__))

        def matters(name: str) -> bool:
            is_import = isinstance(namespace.members.get(name), ModuleType)
            is_pythons = str(name).startswith("__")  # such as `__warningregistry__`
            return self.wants(namespace, name) and not (name in derived or is_import or is_pythons)

        def is_cache(name: str) -> bool:
            return is_frameworks and str(name).startswith("_") and name not in self.attributes

        saved = changes.saved_attributes(namespace, matters, is_cache)
        self.saved.append(SavedPlace(namespace.place, saved))

    def _met_variable(self, name: str, holder: dict[str, Any] | CellType) -> None:
        self.saved.append(SavedPlace(name, changes.saved_variable(name, holder)))
