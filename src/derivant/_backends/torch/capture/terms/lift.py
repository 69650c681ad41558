"""One call of an ATen operator as terms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from derivant._backends.torch.capture.terms.kernels import (
    EXACT_ALPHAS,
    Arrangement,
    Invocation,
    applied,
    frozen,
)
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import mapped, tensors_within
from derivant._backends.torch.core.tensors import is_floating, spec_of
from derivant._backends.torch.ops.indexing import permutation
from derivant._backends.torch.ops.operation import Operator
from derivant._backends.torch.ops.table import SMOOTH
from derivant._ir.functions import COMPARISONS, PLAIN_FLOATS
from derivant._ir.operations import UNKNOWN, AnyCall, Call
from derivant._ir.specs import Spec, is_complex, is_inexact
from derivant._ir.terms import NativeOp, Term, filled, linear_arguments, slice_text

_SAVES_IF_TRACKED = ("mkldnn_rnn_layer", "_sparse_mm_reduce_impl")
"""They leave out what their backward operators read, unless autograd is recording them."""
_TOLD_SHAPES = ("input_size", "input_sizes")


def _as_if_tracked(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_within((args, kwargs))):
        return tensors_within(func(*args, **kwargs))

    def tracked(x: Any) -> Any:
        return x.detach().clone().requires_grad_(is_floating(x)) if isinstance(x, Tensor) else x

    with torch.inference_mode(False), torch.enable_grad():
        args, kwargs = mapped(tracked, (args, kwargs))
        return [y.detach() for y in tensors_within(func(*args, **kwargs))]


def native(
    name: str,
    function: Any,
    given: Any,
    specs: Sequence[Spec],
    operands: Sequence[Tensor],
    **traits: Any,
) -> NativeOp:
    """`given` is the arguments and keywords, and `operands` the tensors behind their terms."""
    facts, index, call = UNKNOWN, "", None
    linear: tuple[tuple[int, ...], ...] = ()
    is_aten = internals.operator_namespace(function) == "aten"
    if is_aten:
        call = _call_of(function, given, specs)
        facts, linear, index = call.facts, linear_arguments(call), _subscript(call)
        if facts.has_false_gradient is not None and facts.has_false_gradient(call):
            traits["forward"] = False
    arrangements = () if facts.any_strides else list(map(Arrangement.of, operands))
    if is_aten and name in _SAVES_IF_TRACKED:
        kernel = Invocation.of(
            _as_if_tracked, ((function, *given), {}), single=False, compiles=False
        )
    else:
        kernel = Invocation.of(function, given, single=is_aten and internals.gives_one(function))
    return NativeOp(
        name,
        (function, frozen(given)),
        kernel._replace(arrangements=arrangements),
        specs,
        facts=facts,
        linear=linear,
        settings=tuple((i, x) for i, x in enumerate(given[0]) if type(x) in (int, float)),
        index=index,
        call=call,
        rebind=_at_other_sizes,
        **traits,
    )


def _at_other_sizes(native: NativeOp, call: AnyCall) -> Invocation | None:
    """An operator reads sizes off its operands, but a backward kernel is told its result's."""
    kernel: Invocation = native.run
    names = list(internals.schema(kernel.function).arguments)
    pairs = zip(names, kernel.args, strict=False)
    args = [list(call.shape) if name in _TOLD_SHAPES else x for name, x in pairs]
    return kernel._replace(args=args) if kernel.kwargs.keys().isdisjoint(_TOLD_SHAPES) else None


def overwriting(
    func: Any,
    given: Any,
    operands: Sequence[Tensor],
    written: Sequence[Tensor],
    returned: Sequence[Tensor],
    *,
    effect: bool,
) -> NativeOp:
    """Terms are never overwritten, so it is run on copies. They are its first results."""
    fresh = [i for i, y in enumerate(returned) if not any(y is x for x in written)]
    kernel = Invocation.of(
        func,
        given,
        arrangements=list(map(Arrangement.of, operands)),
        written=tuple(next(i for i, x in enumerate(operands) if x is y) for y in written),
        fresh=tuple(fresh),
    )
    specs = list(map(spec_of, (*written, *(returned[i] for i in fresh))))
    return NativeOp(internals.schema(func).name, (func, frozen(given)), kernel, specs, effect)


def _call_of(func: Any, given: Any, specs: Sequence[Spec]) -> AnyCall:
    op, terms = Operator.of(func, internals.schema(func).bound(*given), Term)
    return Call(op, [term.spec for term in terms], specs)


def _converted(x: Term, dtype: str) -> Term:
    if x.spec.dtype == dtype:
        return x
    args, spec = (x, getattr(torch, dtype)), Spec(x.spec.shape, dtype)
    return applied("to", torch.Tensor.to, args, spec, facts=SMOOTH, linear=((0,),))


def _subscript(call: AnyCall) -> str:
    if call.op.name not in ("select", "slice"):
        return ""
    shape, axis = call["self"].shape, call["dim"]
    whole_axes = ":, " * (axis % len(shape))
    if call.op.name == "select":
        return f"[{whole_axes}{call['index'] % shape[axis]}]"
    chosen = range(shape[axis])[call["start"] : call["end"] : call["step"]]
    return f"[{whole_axes}{slice_text(chosen.start, chosen.stop, chosen.step)}]"


def common(func: Any, given: Any, spec: Spec) -> Term | None:
    """The call as an operation that every framework has, if it is one."""
    (args, kwargs), call = given, _call_of(func, given, [spec])
    facts, x = call.facts, args[0] if args else None
    number = call[facts.fill] if isinstance(facts.fill, str) else facts.fill
    if isinstance(number, int | float | complex):
        return filled(_rounded(number, spec.dtype), spec)
    if call.op.name == "select" and call["self"].size == spec.size > 0:
        return Term("reshape", args[:1], spec)  # whose backward pass fills no zeros
    match facts.common:
        case "empty":
            return filled(0, spec)
        case "copy":
            return x if isinstance(x, Term) and x.spec == spec else None
        case "assign":
            source = args[1].spec
            fits = source.dtype == spec.dtype and len(source.shape) <= len(spec.shape)
            return Term("broadcast", [args[1]], spec) if fits else None
        case "reshape" | "broadcast":
            return Term(facts.common, args[:1], spec)
        case "transpose":
            return Term("transpose", args[:1], spec, permutation(call))
    return _elementwise(call.op.name, facts.common, list(args), kwargs, spec)


def _rounded(number: complex, dtype: str) -> Any:
    return torch.tensor(number, dtype=getattr(torch, dtype), device="cpu").item()


def _elementwise(
    name: str, op: str | None, args: list[Any], kwargs: dict[str, Any], spec: Spec
) -> Term | None:
    if name in ("add", "sub", "rsub") and len(args) == 3 and args[2] == 1:
        args.pop()
    alpha = kwargs.get("alpha")
    if name == "add" and type(alpha) is float and abs(alpha) in EXACT_ALPHAS:
        is_plain = all(isinstance(x, Term) and x.spec.dtype == spec.dtype for x in args)
        if is_plain and spec.dtype in PLAIN_FLOATS:
            factor = filled(alpha, Spec((), spec.dtype))
            return Term("add", [args[0], Term("mul", [factor, args[1]], args[1].spec)], spec)
    if name == "rsub":
        op, args = "sub", args[::-1]
    elif name == "reciprocal":
        op, args = "div", [1, *args]
    if op is None or kwargs not in ({}, {"alpha": 1}):
        return None
    if op.endswith("_slope") and is_complex(spec.dtype):
        return None  # the kernel conjugates its slope
    if op == "pow" and spec.dtype in PLAIN_FLOATS and all(isinstance(x, Term) for x in args):
        args = [_converted(x, spec.dtype) for x in args]  # as in x ** arange(n)
    operands = args[1:] if op == "where" else args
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
        return x if isinstance(x, Term) else filled(_rounded(x, dtype), Spec((), dtype))

    return Term(op, list(map(operand, args)), spec)
