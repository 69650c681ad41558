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
from derivant._ir.functions import COMPARISONS, FUNCTIONS, PLAIN_FLOATS
from derivant._ir.specs import Spec, is_inexact
from derivant._ir.terms import NativeOp, Term, called, filled, slice_text

Run = Callable[..., list[Tensor]]
NAMES = {"logistic": "sigmoid", "max": "maximum", "min": "minimum"}
NAMES |= {"tanh_slope": "tanh_backward", "logistic_slope": "sigmoid_backward"}
_COMMON = {NAMES.get(op, op): op for op in FUNCTIONS}
_SAME = ("clone", "alias", "lift_fresh", "lift_fresh_copy", "detach")
_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
_FILLS = {
    "zeros": 0,
    "ones": 1,
    "empty": 0,
    "empty_strided": 0,
    "zero": 0,
    "_efficientzerotensor": 0,
}
_LINEAR = {
    *("select", "slice", "sum", "mean", "cumsum", "flip", "roll", "repeat", "index", "gather"),
    *("index_select", "unbind", "split", "split_with_sizes", "diagonal", "tril", "triu", "take"),
    *("select_backward", "slice_backward", "diag_embed", "_to_copy", "view_as_real", "_conj"),
    "clone",
}
_BILINEAR = ("mm", "bmm", "mv", "dot", "mul")
_JOINS = ("cat", "stack")
_SMOOTH = ("gelu", "silu", "mish", "softplus", "_softmax", "_log_softmax", "exp2", "logaddexp")
_AFFINE = ("add", "sub", "rsub", "addmm", "addmv", "baddbmm", "addcmul", "lerp")
_DROPS_NOTHING = {
    *("select", "slice", "sum", "mean", "cumsum", "flip", "roll", "repeat", "unbind", "split"),
    *("split_with_sizes", "diagonal", "_to_copy", "_conj", "clone", "div", "reciprocal"),
    *("log2", "log10", "lgamma", "digamma", "polygamma", "erfinv", "linalg_inv_ex"),
    *_BILINEAR,
    *_JOINS,
    *_SMOOTH,
    *_AFFINE,
}
"""Every entry of their results depends on their floating operands. Any other may drop entries."""
_BOUNDED = {
    *("relu", "leaky_relu", "elu", "celu", "_prelu_kernel", "glu", "log_sigmoid_forward"),
    *("hardtanh", "hardswish", "hardshrink", "softshrink", "threshold", "masked_fill", "where"),
    *("clamp", "clamp_min", "clamp_max", "floor", "ceil", "round", "trunc", "frac", "var"),
    *("amax", "amin", "max", "min", "maximum", "minimum", "sort", "topk", "_safe_softmax"),
    *("convolution", "constant_pad_nd", "embedding", "index_add", "scatter_add", "unfold"),
    *("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"),
    *_LINEAR,
    *_BILINEAR,
    *_JOINS,
    *_SMOOTH,
    *_AFFINE,
}
"""Their derivatives, and their backward operators', are finite everywhere. Others' may not be."""
_ANY_LAYOUT = {*_LINEAR, *_BILINEAR, *_JOINS, *_SMOOTH, *_AFFINE} - {"view_as_real"}
"""They read their operands by strides. Any other is given the layouts that it was traced with."""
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
    args: Any,
    kwargs: Any,
    specs: Sequence[Spec],
    operands: Sequence[Tensor],
    **facts: Any,
) -> NativeOp:
    """`operands` are the tensors that the terms among the arguments stood for."""
    known = name if internals.operator_namespace(function) == "aten" else ""
    linear: tuple[tuple[int, ...], ...] = ()
    if operands and known in _LINEAR:
        linear = ((0,),)
    elif operands and known in _JOINS:
        linear = (tuple(range(len(operands))),)
    elif known in _BILINEAR and len(operands) == 2:
        linear = (0,), (1,)
    run = bound(function, args, kwargs)
    if known in _SAVES_IF_TRACKED:
        run = partial(_as_if_tracked, run)
    return NativeOp(
        name,
        (function, _frozen((args, kwargs))),
        run if known in _ANY_LAYOUT else in_traced_layouts(run, operands),
        specs,
        linear=linear,
        drops=known not in _DROPS_NOTHING,
        bounded=known.removesuffix("_data").removesuffix("_backward") in _BOUNDED,
        sums=known in ("sum", "mean"),
        settings=tuple((i, x) for i, x in enumerate(args) if type(x) in (int, float)),
        index=_subscript(known, args),
        **facts,
    )


def _converted(x: Term, dtype: str) -> Term:
    if x.spec.dtype == dtype:
        return x
    run = bound(torch.Tensor.to, (x, getattr(torch, dtype)), {})
    specs = [Spec(x.spec.shape, dtype)]
    cast = NativeOp("to", ("to", dtype), run, specs, linear=((0,),), drops=False, bounded=True)
    return called(cast, [x])[1][0]


def _subscript(name: str, args: Any) -> str:
    if name not in ("select", "slice") or len(args) < 3:
        return ""
    shape = args[0].spec.shape
    chosen: Any = range(shape[args[1]])[args[2] if name == "select" else slice(*[*args, None][2:5])]
    if isinstance(chosen, range):
        chosen = slice_text(chosen.start, chosen.stop, chosen.step)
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
        if isinstance(x, Term):
            return x
        rounded = torch.tensor(x, dtype=getattr(torch, dtype), device="cpu").item()
        return filled(rounded, Spec((), dtype))

    return Term(op, list(map(operand, args)), spec)
