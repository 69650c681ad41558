"""The term that each tensor holds now, through views and in-place writes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from derivant._backends.torch.capture.terms.kernels import NUMBERS, applied
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.tensors import MemoryLayout, address, is_plain, spec_of
from derivant._backends.torch.ops.table import INDEX_MAP, SMOOTH
from derivant._ir.axes import Labels, without_axes
from derivant._ir.operations import AnyCall, Call, Facts, Positional
from derivant._ir.terms import NativeOp, Term, filled, in_order
from derivant._util.state.watch import is_reached

aten = torch.ops.aten
_GATHER, _SCATTER = INDEX_MAP, replace(INDEX_MAP, drops=True)


@dataclass(eq=False)
class Held:
    tensor: Tensor
    """Kept alive, so that its identity and address are not reused."""
    term: Term
    layout: Any
    parent: "Held | None" = None
    derive: Callable[[Term], Term] | None = None
    """For a view, its term from that of its parent."""
    index: tuple[Any, ...] | None = None
    """For a selection or a slice, where it lies in its parent, as `_assign` takes it."""
    given: bool = False
    sealed: str = ""
    """How it shares memory, if a write could not be followed through that."""
    version: int = 0
    """Of a base, its writes. Of a view, those of its base when its term was derived."""
    views: dict[Hashable, "Held"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.first = self.term
        """Before any write."""

    @property
    def base(self) -> "Held":
        held = self
        while held.parent is not None:
            held = held.parent
        return held

    def current(self) -> Term:
        if (
            self.parent is not None
            and self.derive is not None
            and self.version != self.base.version
        ):
            self.term, self.version = self.derive(self.parent.current()), self.base.version
        return self.term


def _layout(tensor: Tensor) -> Hashable:
    return MemoryLayout.of(tensor) if is_plain(tensor) else id(tensor)


def _positions(view: Tensor, base: Held) -> Tensor:
    """Where each entry of a view is in its base, counted row by row."""
    shape, strides, offset, *_ = base.layout
    size = view.untyped_storage().nbytes() // view.element_size()
    places = torch.zeros(size, dtype=torch.long, device=view.device)
    numbers = torch.arange(base.term.spec.size, device=view.device).view(shape)
    places.as_strided(shape, strides, offset).copy_(numbers)
    return places.as_strided(view.shape, view.stride(), view.storage_offset()).clone()


def _scatter(base: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    return base.flatten().index_copy(0, positions, values.flatten()).view(base.shape)


def _scatter_in_place(base: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    if internals.in_functorch():
        return _scatter(base, positions, values)
    base.view(-1).index_copy_(0, positions, values.flatten())
    return base


def _assign(base: Tensor, index: Sequence[Any], values: Tensor) -> Tensor:
    """`index` is an axis, and either a position or the start, end and step of a slice."""
    return _assign_in_place(base.clone(memory_format=torch.contiguous_format), index, values)


def _assign_in_place(base: Tensor, index: Sequence[Any], values: Tensor) -> Tensor:
    if internals.in_functorch():
        base = base + values.new_zeros(())  # so that it has the batch axes of both
    (aten.select if len(index) == 2 else aten.slice)(base, *index).copy_(values)
    return base


IN_PLACE: dict[Any, Any] = {_scatter: _scatter_in_place, _assign: _assign_in_place}
"""For a write into the result of another, which nothing else reads."""


def _overwrite(old: Tensor, new: Tensor) -> Tensor:
    result = old.clone()
    with torch.no_grad():
        result.copy_(new)
    return result


def straight_through(old: Term, new: Term) -> Term:
    """The value of `new`, whose cotangent goes to `old`: a write under `no_grad`."""
    args = old, Term("stop", [new], new.spec)
    return applied("overwrite", _overwrite, args, old.spec, facts=SMOOTH, compiles=False)


def _is_reshaped(view: Any, base: Any) -> bool:
    """Whether a view has all the entries of its base, in their order, but another shape."""
    if view == base or not isinstance(view, MemoryLayout) or not isinstance(base, MemoryLayout):
        return False
    is_whole = prod(view.shape) == prod(base.shape) and view[2:] == base[2:]
    return is_whole and view.is_contiguous and base.is_contiguous


@dataclass(frozen=True)
class _Assignment(Positional):
    """`_assign`, as the facts of an operation need it."""

    axis: int

    @property
    def facts(self) -> Facts:
        return replace(_SCATTER, apart=self._other_axes)

    def _other_axes(self, call: AnyCall) -> list[Labels]:
        base, values = without_axes(call.inputs[0], call.inputs[1], [self.axis])
        return [base, values, base]


def _assigned(whole: Term, index: Sequence[Any], values: Term) -> Term:
    op = _Assignment(index[0])
    call = Call(op, [whole.spec, values.spec], [whole.spec])
    traits = {"facts": op.facts, "linear": ((0, 1),), "call": call, "rebind": _same_kernel}
    return applied("assignment", _assign, (whole, index, values), whole.spec, **traits)


def _same_kernel(native: NativeOp, call: AnyCall) -> Any:
    return native.run


def _indices(positions: Tensor) -> Term:
    return Term("constant", (), spec_of(positions), positions)


class Aliases:
    def __init__(self) -> None:
        self._tensors: dict[int, Held] = {}
        self._bases: dict[int, Held] = {}
        self.constants: dict[int, Tensor] = {}
        """The tensors from outside, by identity."""

    def is_closed_over(self, tensor: Tensor) -> bool:
        return id(tensor) in self.constants

    def find(self, tensor: Tensor) -> Held:
        """What has not been seen is a constant, unless it lies in memory that has been."""
        held = self._tensors.get(id(tensor))
        if held is not None and held.layout == _layout(tensor):
            return held
        if (number := NUMBERS.get(tensor)) is not None:
            return self.define(tensor, filled(number, spec_of(tensor)))
        base = self._bases.get(address(tensor))
        closed_over = base is None or (base.given and base.term.op != "input" and not base.version)
        twin = base and base.views.get(_layout(tensor))
        is_distinct = (tensor.requires_grad and tensor.is_leaf) or is_reached(tensor)
        if twin and not (closed_over and is_distinct):
            return twin
        if base is None or closed_over:
            self.constants[id(tensor)] = tensor
            return self.define(tensor, Term("constant", (), spec_of(tensor), tensor), given=True)
        return self.strided(tensor, base)

    @property
    def terms(self) -> list[Term]:
        return [held.term for held in self._tensors.values()]

    def knows(self, tensor: Tensor) -> bool:
        return address(tensor) in self._bases

    def define(
        self, tensor: Tensor, term: Term, *, given: bool = False, shared: bool = False
    ) -> Held:
        """If `shared`, it may lie in the memory of another value, which keeps its own term."""
        self._tensors[id(tensor)] = held = Held(tensor, term, _layout(tensor), given=given)
        held.views[held.layout] = held
        before = self._bases.get(address(tensor))
        if not shared or before is None or before.tensor is tensor:
            self._bases[address(tensor)] = held
        else:
            held.sealed = before.sealed = "what a custom function passed through"
        return held

    def view(
        self,
        tensor: Tensor,
        parent: Held,
        derive: Callable[[Term], Term],
        term: Term,
        index: tuple[Any, ...] | None = None,
    ) -> Held:
        version = parent.base.version
        held = Held(tensor, term, _layout(tensor), parent, derive, index, version=version)
        self._tensors[id(tensor)] = held
        parent.base.views.setdefault(held.layout, held)
        return held

    def strided(self, tensor: Tensor, base: Held) -> Held:
        """A view by its place in memory, which a rewritten program need not keep."""
        positions = _indices(_positions(tensor, base))
        spec = spec_of(tensor)

        def derive(term: Term) -> Term:
            return applied(
                "take", torch.take, (term, positions), spec, facts=_GATHER, linear=((0,),)
            )

        return self.view(tensor, base, derive, derive(base.term))

    def write(self, held: Held, term: Term) -> None:
        base, chain = held.base, [held]
        while chain[-1].layout != base.layout and chain[-1].index is not None:
            chain.append(chain[-1].parent or base)
        if _is_reshaped(held.layout, base.layout):
            term = Term("reshape", [term], base.term.spec)
        elif chain[-1].layout != base.layout:
            args = base.term, _indices(_positions(held.tensor, base).flatten()), term
            term = applied(
                "scatter", _scatter, args, base.term.spec, facts=_SCATTER, linear=((0, 2),)
            )
        else:
            for view, parent in pairwise(chain):
                whole = base.term if parent.layout == base.layout else parent.current()
                term = _assigned(whole, view.index or (), term)
        base.term, base.version = term, base.version + 1

    def forget(self, inputs: Sequence[Term]) -> None:
        """Free the tensors that were computed from these terms."""
        first, derived = inputs[0].id, set(inputs)
        recent = [held.term for held in self._tensors.values() if held.term.id >= first]
        for term in in_order(recent, lambda term: term.id >= first):
            if not derived.isdisjoint(term.args):
                derived.add(term)
        for table in self._tensors, self._bases:
            for key in [key for key, held in table.items() if held.base.term in derived]:
                del table[key]
