"""The kind of each module, by whether a low-rank term on its output acts as a change of weight."""

import inspect
from collections import defaultdict
from collections.abc import Container, Hashable, Mapping
from typing import Any

import torch
from torch import nn

from derivant._backends.layers import Architecture, LayerKind, ModuleFacts
from derivant._backends.torch.core import internals
from derivant._backends.torch.layers.weight_reads import children_looked_into

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def describe(model: nn.Module) -> Architecture:
    first_paths = _first_paths(model)
    modules = {path: model.get_submodule(path) for path in dict.fromkeys(first_paths.values())}
    # peft gives a layer factors under its first path alone. If that is inside a block that the
    # model holds twice, it reports the factors as missing under the other.
    repeated = {first for path, first in first_paths.items() if path != first}
    repeated |= modules.keys() - dict(model.named_modules()).keys()
    state: dict[str, list[str]] = defaultdict(list)
    names_by_tensor: dict[int, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        if path in modules:
            state[path].append(attribute)
            names_by_tensor[id(tensor)].append(name)
    readers = _weight_readers(modules)
    verdicts: dict[Hashable, bool] = {}
    layers = {}
    for path, module in modules.items():
        kind, why = _kind(module, verdicts)
        if kind is not LayerKind.OTHER and (why := _why_bypassed(path, module, readers, repeated)):
            kind = LayerKind.OTHER
        is_leaf = bool(path) and _is_leaf(module)
        layers[path] = ModuleFacts(kind, state[path], is_leaf, why)

    def rename(name: str) -> str:
        path, dot, attribute = name.rpartition(".")
        return first_paths.get(path, path) + dot + attribute

    return Architecture(layers, [g for g in names_by_tensor.values() if len(g) > 1], rename)


def _why_bypassed(
    path: str, module: nn.Module, readers: Mapping[str, str], repeated: Container[str]
) -> str:
    """Why factors would not take effect in this place, though the layer's kind allows them."""
    if path in readers:
        return f"is in a layer that {readers[path]} may use without calling it"
    if path in repeated:
        return "is in a layer that the model holds more than once"
    # A hook sees the layer's own input and output, and not those of the factors.
    if internals.has_forward_hooks(module) or "forward" in vars(module):
        return "is in a layer with a hook"
    return "" if path else "is in a model of one layer"


def _is_leaf(module: nn.Module) -> bool:
    has_inner_state = any(child.state_dict() for child in module.children())
    # `deepcopy` refuses a tensor with a history, such as `nn.utils.weight_norm` leaves here.
    has_history = any(getattr(value, "grad_fn", None) for value in vars(module).values())
    return not (has_inner_state or has_history or isinstance(module, _CONTAINERS))


def _first_paths(model: nn.Module) -> dict[str, str]:
    """For each path, the first one that ends in the same attribute of the same parent.

    peft puts a copy in that attribute. So a layer that two parents hold needs two copies, and one
    inside a block that two parents hold needs only one.
    """
    by_attribute: dict[tuple[int, str], str] = {}
    first_paths = {}
    for path in dict(model.named_modules(remove_duplicate=False)):
        parent, _, attribute = path.rpartition(".")
        place = id(model.get_submodule(parent)), attribute
        first_paths[path] = by_attribute.setdefault(place, path)
    return first_paths


def _weight_readers(modules: dict[str, nn.Module]) -> dict[str, str]:
    """The class that looks into a module, by the module's path."""
    readers = {}
    for path in modules:
        parts = path.split(".")
        ancestors = [modules[".".join(parts[:depth])] for depth in range(len(parts))]
        # In `self.layers[i].weight`, the module is named by its container.
        is_indexed = [isinstance(each, (*_CONTAINERS, nn.Sequential)) for each in ancestors]
        for depth, ancestor in enumerate(ancestors):
            kind: type = type(ancestor)
            by_attribute = tuple(parts[depth:])
            by_index = tuple(parts[i] for i in range(depth, len(parts)) if not is_indexed[i])
            if not children_looked_into(kind).isdisjoint([by_attribute, by_index]):
                readers[path] = kind.__name__
    return readers


def _kind(module: nn.Module, verdicts: dict[Hashable, bool]) -> tuple[LayerKind, str]:
    """`verdicts` remembers which layers act as their kind does."""
    name = type(module).__name__
    if type(module) in _CONVOLUTIONS:  # peft builds its factors from the layer's own class
        if module.groups != 1:
            return LayerKind.OTHER, "is in a grouped convolution"
        return LayerKind.CONVOLUTION, ""
    if isinstance(module, nn.Linear):
        kind = LayerKind.LINEAR
    elif isinstance(module, nn.Embedding):
        kind = LayerKind.EMBEDDING
    elif (type(module).__module__, name) == ("transformers.pytorch_utils", "Conv1D"):
        return LayerKind.TRANSPOSED_LINEAR, ""
    else:
        return LayerKind.OTHER, f"is in a layer of a class that peft cannot adapt ({name})"
    if isinstance(module, nn.Embedding) and module.max_norm is not None:
        return LayerKind.OTHER, "is in an embedding with a max_norm"
    if type(module).forward in (nn.Linear.forward, nn.Embedding.forward):
        return kind, ""
    plain = {key: value for key, value in vars(module).items() if not key.startswith("_")}
    settings: Hashable = id(type(module)), repr(module), repr(plain)
    if settings not in verdicts:
        takes_only_its_input = len(inspect.signature(module.forward).parameters) == 1
        verdicts[settings] = takes_only_its_input and all(
            _acts_as_its_base_class(module.train(is_training), size)
            for is_training in (True, False)
            for size in (0.1, 100)
        )
    if verdicts[settings]:
        return kind, ""
    return LayerKind.OTHER, f"is in a layer with a forward of its own ({name})"


def _acts_as_its_base_class(module: Any, size: float) -> bool:
    """Tries a subclass with its own `forward` on numbers of that size.

    It may shift positions, scale or round its weight, or add an activation.
    """
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> torch.Tensor:
        return size * torch.randn(shape, generator=generator, dtype=torch.float32)

    rows, columns = module.weight.shape
    own = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    state = {name: drawn(*tensor.shape) for name, tensor in own.items() if name != "weight"}
    if isinstance(module, nn.Embedding):
        # Rows that overlap in memory are all different, and small for any vocabulary.
        state["weight"] = weight = drawn(rows + columns).as_strided((rows, columns), (1, 1))
        x = torch.randint(rows, (2, 5), generator=generator)
        # peft scales its term by an attribute of this name, as Gemma's embedding does.
        expected = weight[x] * state.get("embed_scale", getattr(module, "embed_scale", 1))
    else:
        state["weight"], x = drawn(rows, columns), drawn(2, 5, columns)
        expected = nn.functional.linear(x, state["weight"], state.get("bias"))
    try:
        with torch.no_grad():
            output = torch.func.functional_call(module, state, (x,))
        error = (output - expected).norm() / expected.norm()
        return output.shape == expected.shape and bool(error < 1e-5)
    except Exception:  # it is the model's code, and may want any arguments
        return False
