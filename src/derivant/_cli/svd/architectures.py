"""Learning a model's layers: from a function that builds it, from its config, or from its file."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from derivant._backends import for_layers
from derivant._backends.layers import Architecture, LayerKind, ModuleFacts
from derivant._cli import targets
from derivant._cli.inputs import UsageError
from derivant._cli.svd.checkpoints import Checkpoint, StoredTensor
from derivant._cli.svd.locations import CONFIG, read_config
from derivant._cli.svd.pairs import TensorPair, plainly_named
from derivant._util.text import described

BUILD_IT = "pass --architecture FILE.py:FUNCTION, with a function that builds the model"


class NoArchitectureError(UsageError):
    """The configs do not say what the model is. The text says what the user can do."""


def from_function(target: str) -> Architecture:
    if not find_spec("torch"):
        raise UsageError("--architecture needs PyTorch: pip install torch")
    build, _ = targets.load_function(target)
    try:
        architecture = for_layers().from_function(build)
    except NotImplementedError as error:  # which is how PyTorch refuses to copy a meta tensor
        problem = f"{target} is run without weights, and failed ({described(error)})"
        raise UsageError(f"{problem}: only build the model there, and do not move it") from None
    if architecture is None:
        raise UsageError(f"{target} must return a torch.nn.Module")
    return architecture


def from_config(tuned: Checkpoint, base: Checkpoint) -> Architecture:
    """The tuned model's class comes first, since it may have a head that the base lacks."""
    for checkpoint in tuned, base:
        config = read_config(checkpoint.location.folder)
        path = str(checkpoint.location.folder / CONFIG)
        if isinstance(names := config.get("architectures"), list) and names:
            return _built("transformers", str(names[0]), config, path)
        if "_diffusers_version" in config:
            return _built("diffusers", str(config.get("_class_name")), config, path)
    problem = f"Neither model has a {CONFIG} that names its class"
    raise NoArchitectureError(f"{problem}: put one beside the weights, or {BUILD_IT}")


def _built(library: str, name: str, config: Mapping[str, Any], path: str) -> Architecture:
    if missing := [package for package in (library, "torch") if not find_spec(package)]:
        problem = f"{library} is needed to read the kinds of the layers from {path!r}"
        raise UsageError(f"{problem}: pip install {' '.join(missing)}")
    backend = for_layers()
    build = backend.from_transformers if library == "transformers" else backend.from_diffusers
    try:
        architecture = build(name, config)
    except Exception as error:  # a library's constructor may raise anything for a bad config
        problem = f"{library} cannot build a {name} from {path!r} ({described(error)})"
        raise UsageError(f"{problem}: repair that file, or {BUILD_IT}") from None
    if architecture is None:
        problem = f"{path!r} names {name}, which {library} does not have"
        raise NoArchitectureError(f"{problem}: upgrade {library}, or {BUILD_IT}")
    return architecture


def from_file(tuned: Checkpoint) -> Architecture:
    named = plainly_named(tuned)
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    names_by_tensor = defaultdict(list)
    for name, tensor in named.items():
        path, _, attribute = name.rpartition(".")
        modules[path][attribute] = tensor
        names_by_tensor[tensor].append(name)
    # `nn.TransformerEncoderLayer` and its attention use their layers without calling them.
    attentions = [path for path, state in modules.items() if "in_proj_weight" in state]
    encoder_layers = tuple(path.removesuffix("self_attn") for path in attentions)
    layers = {}
    for path, state in modules.items():
        has_inner_state = any(other.startswith(f"{path}.") for other in modules)
        is_leaf = bool(path) and "weight" in state and not has_inner_state
        is_shown = is_leaf and not path.startswith(encoder_layers)
        kind = _kind_by_shapes(state) if is_shown else LayerKind.UNKNOWN
        layers[path] = ModuleFacts(kind, list(state), is_leaf)
    tied = [names for names in names_by_tensor.values() if len(names) > 1]
    return Architecture(layers, tied, rename=str, is_from_file=True)


def _kind_by_shapes(state: Mapping[str, StoredTensor]) -> LayerKind:
    """A bias shows which axis is the output's, unless the weight is square.

    Without one, it may be an embedding. A kernel does not show its groups, or a transposition.
    """
    if set(state) != {"weight", "bias"} or len(state["weight"].shape) != 2:
        return LayerKind.UNKNOWN
    (rows, columns), bias = state["weight"].shape, state["bias"].shape
    if rows != columns and bias in ((rows,), (columns,)):
        return LayerKind.LINEAR if bias == (rows,) else LayerKind.TRANSPOSED_LINEAR
    return LayerKind.UNKNOWN


def require_fit(pairs: Sequence[TensorPair], architecture: Architecture) -> None:
    """Raises if the tuned model's tensors are not those of the model that was built."""
    names = [pair.name for pair in pairs if pair.tuned]
    if any(".base_layer." in name for name in names) and any(".lora_" in name for name in names):
        problem = "the tuned model has an adapter that is not merged"
        raise UsageError(f"{problem}: save it after merge_and_unload(), or save only its adapter")
    if names and not any(map(architecture.layer_of, names)):
        model = architecture.class_name or "that --architecture builds"
        raise UsageError(f"the model {model} has none of the tuned tensors, such as {names[0]!r}")
