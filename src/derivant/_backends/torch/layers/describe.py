"""The kind of each module, by whether a low-rank term on its output acts as a change of weight."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from derivant._backends.layers import Architecture, LayerKind, ModuleFacts
from derivant._backends.torch.layers.weight_reads import children_looked_into

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def describe(model: nn.Module) -> Architecture:
    modules = _distinct_places(model)
    state: dict[str, list[str]] = defaultdict(list)
    names_by_tensor: dict[int, list[str]] = defaultdict(list)
    tensors = model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        if path in modules:
            state[path].append(attribute)
            names_by_tensor[id(tensor)].append(name)
    readers = _weight_readers(modules)
    verdicts: dict[type, bool] = {}
    layers = {}
    for path, module in modules.items():
        kind, why = _kind(module, verdicts)
        if kind is not LayerKind.OTHER and path in readers:
            why = f"is in a layer that {readers[path]} may use without calling it"
        if not path and kind is not LayerKind.OTHER:
            kind, why = LayerKind.OTHER, "is in a model of one layer"
        has_inner_state = any(child.state_dict() for child in module.children())
        is_leaf = bool(path) and not has_inner_state and not isinstance(module, _CONTAINERS)
        layers[path] = ModuleFacts(kind, state[path], is_leaf, why)
    tied = [names for names in names_by_tensor.values() if len(names) > 1]
    return Architecture(layers, tied, rename=str)


def _distinct_places(model: nn.Module) -> dict[str, nn.Module]:
    """A module that two parents hold has two places. Its children have one, under the first."""
    modules, expanded = {}, set()

    def visit(path: str, module: nn.Module) -> None:
        modules[path] = module
        if module in expanded:
            return
        expanded.add(module)
        for name, child in module.named_modules(remove_duplicate=False):
            if name and "." not in name:
                visit(f"{path}.{name}" if path else name, child)

    visit("", model)
    return modules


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


def _kind(module: nn.Module, verdicts: dict[type, bool]) -> tuple[LayerKind, str]:
    """`verdicts` remembers which classes act as their kind does."""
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
    if type(module) not in verdicts:
        verdicts[type(module)] = _acts_as_its_base_class(module)
    if verdicts[type(module)]:
        return kind, ""
    return LayerKind.OTHER, f"is in a layer with a forward of its own ({name})"


def _acts_as_its_base_class(module: Any) -> bool:
    """Tries a subclass with its own `forward`, which may shift positions or scale its weight."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32) + 0.5

    rows, columns = module.weight.shape
    own = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    state = {name: drawn(*tensor.shape) for name, tensor in own.items() if name != "weight"}
    state["weight"] = weight = drawn(rows, 1).expand(rows, columns)  # small, for any vocabulary
    if isinstance(module, nn.Embedding):
        x = torch.tensor([[1, 0, 1]]) % rows
        # peft scales its term by an attribute of this name, as Gemma's embedding does.
        scale = state.get("embed_scale", getattr(module, "embed_scale", 1))
        expected = weight[x] * scale
    else:
        x = drawn(1, 3, columns)
        expected = nn.functional.linear(x, weight, state.get("bias"))
    try:
        with torch.no_grad():
            output = torch.func.functional_call(module, state, (x,))
        return output.shape == expected.shape and torch.allclose(output, expected, rtol=1e-4)
    except Exception:  # it is the model's code, and may want any arguments
        return False
