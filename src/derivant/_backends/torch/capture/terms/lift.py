"""One call of an ATen operator as terms."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import mapped, tensors_within
from derivant._ir.functions import COMPARISONS, FUNCTIONS
from derivant._ir.specs import Spec, is_inexact
from derivant._ir.terms import NativeOp, Term, filled

NAMES = {"logistic": "sigmoid", "max": "maximum", "min": "minimum"}
NAMES |= {"tanh_slope": "tanh_backward", "logistic_slope": "sigmoid_backward"}
_COMMON = {NAMES.get(op, op): op for op in FUNCTIONS}
_SAME = ("clone", "alias", "lift_fresh", "lift_fresh_copy", "detach")
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "zero": 0}
_LINEAR = {
    *("select", "slice", "sum", "mean", "cumsum", "flip", "roll", "repeat", "index", "gather"),
    *("index_select", "unbind", "split", "split_with_sizes", "diagonal", "tril", "triu", "take"),
    *("select_backward", "slice_backward", "diag_embed", "_to_copy", "view_as_real", "_conj"),
}
_BILINEAR = ("mm", "bmm", "mv", "dot", "mul")
_MASKS = ("relu", "clamp", "hardtanh", "threshold", "masked_fill", "amax", "amin", "max", "min")


def _frozen(value: Any) -> Hashable:
    if isinstance(value, Term):
        return Term
    if isinstance(value, dict):
        return tuple((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, float | complex):
        return repr(value)  # which tells 0.0 from -0.0
    return (type(value), value) if isinstance(value, Hashable) else id(value)


def terms_within(value: Any) -> list[Term]:
    found: list[Term] = []
    mapped(lambda x: found.append(x) if isinstance(x, Term) else None, value)
    return found


def bound(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., list[Tensor]]:
    """A function of the tensors that are to replace the terms among these arguments."""
    count, direct = len(terms_within((args, kwargs))), internals.callable_of(function)
    rest = args[count:]
    if all(isinstance(x, Term) for x in args[:count]) and len(args) >= count:

        def leading(*tensors: Tensor) -> list[Tensor]:
            result = (function if is_dynamo_compiling() else direct)(*tensors, *rest, **kwargs)
            return [result] if type(result) is Tensor else tensors_within(result)

        return leading

    def run(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        filled_in = mapped(lambda x: next(given) if isinstance(x, Term) else x, (args, kwargs))
        return tensors_within(function(*filled_in[0], **filled_in[1]))

    return run


def native(
    name: str, function: Any, args: Any, kwargs: Any, specs: Sequence[Spec], **facts: Any
) -> NativeOp:
    count = len(terms_within((args, kwargs)))
    linear: tuple[tuple[int, ...], ...] = ()
    if count and not facts.get("custom"):
        if name in _LINEAR:
            linear = ((0,),)
        elif name in ("cat", "stack"):
            linear = (tuple(range(count)),)
        elif name in _BILINEAR and count == 2:
            linear = (0,), (1,)
    key = function, _frozen((args, kwargs))
    run = bound(function, args, kwargs)
    facts |= {
        "masks": name.startswith(_MASKS),
        "settings": tuple((i, x) for i, x in enumerate(args) if type(x) in (int, float)),
        "index": "" if facts.get("custom") else _subscript(name, args),
    }
    return NativeOp(name, key, run, specs, linear=linear, **facts)


def _subscript(name: str, args: Any) -> str:
    if name not in ("select", "slice") or len(args) < 3:
        return ""
    shape = args[0].spec.shape
    chosen: Any = range(shape[args[1]])[args[2] if name == "select" else slice(*[*args, None][2:5])]
    if isinstance(chosen, range):
        chosen = f"{chosen.start}:{chosen.stop}" + f":{chosen.step}" * (chosen.step != 1)
    return f"[{':, ' * (args[1] % len(shape))}{chosen}]"


def common(name: str, args: Sequence[Any], kwargs: dict[str, Any], spec: Spec) -> Term | None:
    """The call as an operation that every framework has, if it is one."""
    x = args[0] if args else None
    family = name.removeprefix("new_").removesuffix("_like")
    if family in _FILLS:
        return filled(_FILLS[family], spec)
    if family in ("full", "fill", "scalar_tensor") and not isinstance(args[-1], Term):
        return filled(
            torch.tensor(args[-1], dtype=getattr(torch, spec.dtype), device="cpu").item(), spec
        )
    if isinstance(x, Term):
        rank = len(x.spec.shape)
        if name in _SAME and x.spec == spec:
            return x
        if name in _RESHAPES and x.spec.dtype == spec.dtype:
            return Term("reshape", [x], spec)
        if name == "expand":
            return Term("broadcast", [x], spec)
        if name in ("copy", "fill") and args[1].spec.dtype == spec.dtype:
            fits = len(args[1].spec.shape) <= len(spec.shape)
            return Term("broadcast", [args[1]], spec) if fits else None
        if name in ("t", "transpose", "permute"):
            axes = list(range(rank))
            if name == "permute":
                axes = [axis % rank for axis in args[1]]
            elif rank > 1:
                a, b = args[1:] or (0, 1)
                axes[a], axes[b] = axes[b], axes[a]
            return Term("transpose", [x], spec, tuple(axes))
    return _elementwise(name, list(args), kwargs, spec)


def _elementwise(name: str, args: list[Any], kwargs: dict[str, Any], spec: Spec) -> Term | None:
    if name in ("add", "sub", "rsub") and len(args) == 3 and args[2] == 1:
        args.pop()
    if name == "rsub":
        name, args = "sub", args[::-1]
    elif name == "reciprocal":
        name, args = "div", [1, *args]
    if name not in _COMMON or kwargs not in ({}, {"alpha": 1}):
        return None
    op = _COMMON[name]
    operands = args[op == "where" :]
    dtypes = {x.spec.dtype for x in operands if isinstance(x, Term)}
    dtype = dtypes.pop() if len(dtypes) == 1 else ""
    if not is_inexact(dtype) or (op not in COMPARISONS and dtype != spec.dtype):
        return None
    if len(operands) > 2 or not all(isinstance(x, Term | int | float) for x in operands):
        return None
    if op == "pow" and not isinstance(args[1], Term) and args[1] in range(-64, 65):
        return Term("power", args[:1], spec, int(args[1]))
    if not all(isinstance(x, Term) for x in operands) and dtype in ("float16", "bfloat16"):
        return None  # a Python number keeps more digits than these hold

    def operand(x: Any) -> Term:
        if isinstance(x, Term):
            return x
        rounded = torch.tensor(x, dtype=getattr(torch, dtype), device="cpu").item()
        return filled(rounded, Spec((), dtype))

    return Term(op, list(map(operand, args)), spec)
