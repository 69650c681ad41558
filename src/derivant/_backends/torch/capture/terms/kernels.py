"""How a `NativeOp` of PyTorch is run: a function, and its arguments with holes for tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from derivant._backends.torch.core.calls import instances_within, mapped
from derivant._backends.torch.core.tensors import MemoryLayout, is_plain
from derivant._backends.torch.ops.operation import Hole
from derivant._ir.terms import STORE, NativeOp, Term, called

ASSUME, REPLICATE, INDEPENDENT = "assume", "replicate", "independent"
"""With `STORE`, the names of the effects that a program performs outside its graph."""
EXACT_ALPHAS = (0.25, 0.5, 2, 4, 8)
"""With these, `add(x, y, alpha=c)` rounds as x + c y does. They are usual in Leibniz's rule."""
NUMBERS = WeakTensorKeyDictionary()
"""The tensors that programs keep for their numbers. Another trace takes each for that number."""


class Arrangement(NamedTuple):
    """How an operand lay in memory. Terms have no layout, but a kernel may count on one."""

    axes: tuple[int, ...] | None
    """In the order in which they are contiguous, if they are in any."""
    is_complex: bool

    @staticmethod
    def of(traced: Tensor) -> "Arrangement | None":
        if not is_plain(traced) or traced.is_conj() or traced.is_neg():
            return None
        axes = tuple(range(traced.ndim))
        if not traced.is_contiguous():
            axes = tuple(sorted(axes, key=traced.stride, reverse=True))
        layout = MemoryLayout.of(traced)
        permuted = layout._replace(
            shape=tuple(layout.shape[axis] for axis in axes),
            strides=tuple(layout.strides[axis] for axis in axes),
        )
        is_dense = traced.is_contiguous() or permuted.is_contiguous
        return Arrangement(axes if is_dense else None, traced.is_complex())


class Invocation(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    single: bool = True
    """Whether it returns one tensor. If not, its results are the tensors in what it returns."""
    arrangements: Sequence[Arrangement | None] = ()
    """Of its operands, unless it takes any."""
    written: tuple[int, ...] = ()
    """The operands that it overwrites. It is given copies, which are its first results."""
    fresh: tuple[int, ...] = ()
    """If it overwrites any, which of the tensors that it returns are its other results."""
    compiles: bool = True
    """Whether `torch.compile` may look inside."""

    @staticmethod
    def of(function: Callable[..., Any], given: Any, **options: Any) -> "Invocation":
        """`given` is the arguments and keywords, with terms in the places of tensors."""
        holes = iter(map(Hole, range(len(terms_within(given)))))
        args, kwargs = mapped(lambda x: next(holes) if isinstance(x, Term) else x, given)
        return Invocation(function, args, kwargs, **options)


def terms_within(value: Any) -> list[Term]:
    return instances_within(Term, value)


def frozen(value: Any) -> Hashable:
    """A key for a call's arguments, in which all terms are alike."""
    if isinstance(value, Term):
        return Term
    if isinstance(value, dict):
        return tuple((key, frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    if isinstance(value, float | complex):
        return repr(value)  # which tells 0.0 from -0.0
    return (type(value), value) if isinstance(value, Hashable) else id(value)


def applied(
    name: str, function: Callable[..., Tensor], args: Sequence[Any], spec: Any, **traits: Any
) -> Term:
    """The one result of a function of ours, on arguments among which are terms."""
    kernel = Invocation.of(function, (args, {}), compiles=traits.pop("compiles", True))
    native = NativeOp(name, (function, frozen(args)), kernel, [spec], **traits)
    return called(native, terms_within(args))[1][0]


def assumption(condition: Term, outcome: bool) -> Term:
    return called(NativeOp(ASSUME, (ASSUME, outcome), outcome, (), effect=True), [condition])[0]


def store(target: Term, value: Term) -> Term:
    """The write to a tensor from outside, such as a running mean."""
    return called(NativeOp(STORE, STORE, None, (), effect=True), [target, value])[0]


def replication(wrapper: Any) -> Term:
    """The duties of a DistributedDataParallel whose module has been traced."""
    return called(NativeOp(REPLICATE, REPLICATE, wrapper, (), effect=True), [])[0]


def independence(targets: Sequence[Term], sources: Sequence[Term]) -> Term:
    """None of the inputs `sources` may have been computed from another among `targets`."""
    native = NativeOp(INDEPENDENT, INDEPENDENT, len(targets), (), effect=True)
    return called(native, [*targets, *sources])[0]


def is_deferred(term: Term) -> bool:
    return term.op == "call" and not isinstance(term.attr.run, Invocation)


def scalar(value: complex, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)
