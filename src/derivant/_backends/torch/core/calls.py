"""The names, arguments and results of the calls that PyTorch shows to a mode."""

from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor

from derivant._backends.torch.core import internals

T = TypeVar("T")

# The ways in which values leave PyTorch for the host, by the names that `name_of` gives.
ESCAPES = frozenset({"numpy", "__array__", "tolist", "__dlpack__"})
"""They export the values and run no operator, so only a function mode sees them."""
SCALAR_ESCAPES = frozenset({"item", "__float__", "__complex__"})
"""They give a Python number by running an operator, which a dispatch mode sees too."""
POINTER_ESCAPES = frozenset({"data_ptr", "__cuda_array_interface__"})
"""They give only an address. A foreign kernel may read it, or it may just be compared."""

# The calls that stop a gradient.
STOPS = frozenset({"detach", "detach_", "data"})
"""They give the same memory without its history."""
COPYING_STOPS = frozenset({"tensor", "new_tensor"})
"""Constructors that copy a tensor without its history, by running operators."""

BACKWARD_PASSES = frozenset({torch.autograd.grad, torch.autograd.backward, Tensor.backward})
"""The calls that run a backward pass."""

_AUGMENTED = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "matmul")
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED)}


def name_of(func: Any) -> str:
    """The name of a function or method, or of the property that is being read."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def builtin_name(func: Any) -> str:
    """Of one of PyTorch's own operators, however it is reached. Empty for anything else."""
    if type(func) is BuiltinFunctionType or internals.operator_namespace(func) == "aten":
        return func.__name__.partition(".")[0]
    return ""


def works_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a function overwrites its first argument."""
    trailing = name.endswith("_") and not name.endswith("__")
    return trailing or name in _IN_PLACE or kwargs.get("inplace") is True


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` on the leaves of a call's arguments or results. Faster than a pytree's map."""
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    if not isinstance(value, tuple | list) or isinstance(value, torch.Size):
        return function(value)
    items = [mapped(function, item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return getattr(value, "_make", type(value))(items)


def instances_within(kind: type[T], value: Any) -> list[T]:
    """The leaves of this kind, in the order in which `mapped` meets them."""
    leaves: list[Any] = []
    mapped(leaves.append, value)
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def tensors_within(value: Any) -> list[Tensor]:
    """The tensors in nested containers, in the order in which `mapped` meets them."""
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, (tuple, list, dict)):
        return []
    tensors = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, Tensor):
            tensors.append(item)
        else:
            tensors += tensors_within(item)
    return tensors


def tensors_in(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors among an operator's arguments. Quicker, as it looks only one list deep."""
    for argument in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(argument, Tensor):
            yield argument
        elif isinstance(argument, (list, tuple)):
            yield from (item for item in argument if isinstance(item, Tensor))


def overwritten(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that an operator writes to."""
    schema = internals.schema(func)
    has_statistics = "running_mean" in schema.arguments and "backward" not in schema.name
    if not (schema.written or has_statistics):
        return []
    names, given = schema.written, schema.bound(args, kwargs)
    if has_statistics:  # the schemas of batch normalisation do not say
        names = ("running_mean", "running_var") if given.get("training", True) else ()
    return tensors_within([given.get(name) for name in names])


def updated_statistics(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The running statistics of a call of a normalisation, if it normalises by the batch's own."""
    if name not in ("batch_norm", "instance_norm", "native_batch_norm"):
        return []
    statistics, affine = ("running_mean", "running_var"), ("weight", "bias")
    order = (*statistics, *affine) if isinstance(func, FunctionType) else (*affine, *statistics)
    flag = "use_input_stats" if name == "instance_norm" else "training"
    given = dict(zip(("input", *order, flag), args, strict=False)) | kwargs
    return tensors_within([given.get(key) for key in statistics]) if given.get(flag) else []


def resolves_view(name: str, args: Sequence[Any]) -> bool:
    """A lazy conjugate or negation is copied below autograd, where the copy gets no history."""
    return name == "clone" and (args[0].is_conj() or args[0].is_neg())


def scalar_indices(items: Sequence[Any], rank: int) -> list[tuple[int, int]]:
    """The position of each 0-d integer tensor in a subscript, and the axis that it selects from."""
    positions = [
        i
        for i, x in enumerate(items)
        if isinstance(x, Tensor) and not x.ndim and x.dtype in _INTEGERS
    ]
    if not positions:
        return []
    widths = list(map(_axes_indexed, items))
    widths = [rank - sum(widths) if x is ... else n for x, n in zip(items, widths, strict=True)]
    return [(i, sum(widths[:i])) for i in positions]


def _axes_indexed(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    if isinstance(item, list | tuple):
        # A nested list is a mask, of as many axes as it is deep, if it holds truth values.
        depth = 0
        while isinstance(item, list | tuple) and item:
            item, depth = item[0], depth + 1
        return depth if isinstance(item, bool) else 1
    is_mask = str(getattr(item, "dtype", "")).endswith(("bool", "uint8"))
    return item.ndim if is_mask else 1
