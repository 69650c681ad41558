"""One call of an ATen operator as terms."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import mapped, tensors_within
from derivant._backends.torch.core.tensors import MemoryLayout, is_floating, is_plain
from derivant._backends.torch.ops.indexing import permutation
from derivant._backends.torch.ops.operation import Operator
from derivant._backends.torch.ops.table import SMOOTH
from derivant._ir.functions import COMPARISONS, PLAIN_FLOATS
from derivant._ir.operations import UNKNOWN, AnyCall, Call
from derivant._ir.specs import Spec, is_inexact
from derivant._ir.terms import NativeOp, Term, called, filled, linear_arguments, slice_text

Run = Callable[..., list[Tensor]]
_SAVES_IF_TRACKED = ("mkldnn_rnn_layer", "_sparse_mm_reduce_impl")
"""They leave out what their backward operators read, unless autograd is recording them."""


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
    terms: list[Term] = []
    mapped(lambda x: terms.append(x) if isinstance(x, Term) else None, value)
    return terms


def bound(function: Callable[..., Any], args: Any, kwargs: Any) -> Run:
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


def in_traced_layouts(run: Run, tensors: Sequence[Tensor]) -> Run:
    """Terms have no layout, but a kernel may count on the `contiguous()` that came before it."""
    restorers = list(map(_layout_restorer, tensors))

    def laid_out(*given: Tensor) -> list[Tensor]:
        return run(*[restore(x) for restore, x in zip(restorers, given, strict=True)])

    return laid_out


def _layout_restorer(traced: Tensor) -> Callable[[Tensor], Tensor]:
    if not is_plain(traced) or traced.is_conj() or traced.is_neg():
        return lambda x: x
    if traced.is_contiguous():
        if traced.is_complex():
            return lambda x: x.resolve_conj().contiguous()
        return lambda x: x.contiguous()
    axes = sorted(range(traced.ndim), key=traced.stride, reverse=True)
    layout = MemoryLayout.of(traced)
    permuted = layout._replace(
        shape=tuple(layout.shape[axis] for axis in axes),
        strides=tuple(layout.strides[axis] for axis in axes),
    )
    if not permuted.is_contiguous:
        return lambda x: x.resolve_conj()
    inverse = [axes.index(axis) for axis in range(traced.ndim)]
    return lambda x: x.resolve_conj().permute(axes).contiguous().permute(inverse)


def _as_if_tracked(run: Run, *tensors: Tensor) -> list[Tensor]:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return run(*tensors)
    with torch.inference_mode(False), torch.enable_grad():
        copies = [x.detach().clone().requires_grad_(is_floating(x)) for x in tensors]
        return [y.detach() for y in run(*copies)]


def native(
    name: str,
    function: Any,
    given: Any,
    specs: Sequence[Spec],
    operands: Sequence[Tensor],
    **traits: Any,
) -> NativeOp:
    """`given` is the arguments and keywords, and `operands` the tensors behind their terms."""
    args, kwargs = given
    run, facts, index = bound(function, args, kwargs), UNKNOWN, ""
    linear: tuple[tuple[int, ...], ...] = ()
    if internals.operator_namespace(function) == "aten":
        call = _call_of(function, given, specs)
        facts, linear, index = call.facts, linear_arguments(call), _subscript(call)
        if name in _SAVES_IF_TRACKED:
            run = partial(_as_if_tracked, run)
    return NativeOp(
        name,
        (function, _frozen(given)),
        run if facts.any_strides else in_traced_layouts(run, operands),
        specs,
        facts=facts,
        linear=linear,
        settings=tuple((i, x) for i, x in enumerate(args) if type(x) in (int, float)),
        index=index,
        **traits,
    )


def _call_of(func: Any, given: Any, specs: Sequence[Spec]) -> AnyCall:
    op, terms = Operator.of(func, internals.schema(func).bound(*given), Term)
    return Call(op, [term.spec for term in terms], specs)


def _converted(x: Term, dtype: str) -> Term:
    if x.spec.dtype == dtype:
        return x
    run = bound(torch.Tensor.to, (x, getattr(torch, dtype)), {})
    specs = [Spec(x.spec.shape, dtype)]
    cast = NativeOp("to", ("to", dtype), run, specs, facts=SMOOTH, linear=((0,),))
    return called(cast, [x])[1][0]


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
    if name == "rsub":
        op, args = "sub", args[::-1]
    elif name == "reciprocal":
        op, args = "div", [1, *args]
    if op is None or kwargs not in ({}, {"alpha": 1}):
        return None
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
