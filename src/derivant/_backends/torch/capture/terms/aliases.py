"""The term that each tensor holds now, through views and in-place writes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.tensors import MemoryLayout, address, is_plain, spec_of
from derivant._backends.torch.ops.table import INDEX_MAP, SMOOTH
from derivant._ir.specs import Spec
from derivant._ir.terms import NativeOp, Term, called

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
    given: bool = False
    sealed: str = ""
    """How it shares memory, if a write could not be followed through that."""
    version: int = 0
    """Of a base, its writes. Of a view, those of its base when its term was derived."""
    views: dict[Hashable, "Held"] = field(default_factory=dict)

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


def _take(base: Tensor, positions: Tensor) -> list[Tensor]:
    return [torch.take(base, positions)]


def _scatter(base: Tensor, positions: Tensor, values: Tensor) -> list[Tensor]:
    return [base.flatten().index_copy(0, positions, values.flatten()).view(base.shape)]


def scatter_in_place(base: Tensor, positions: Tensor, values: Tensor) -> list[Tensor]:
    """For the result of another scatter, which nothing else reads."""
    if internals.in_functorch():
        return _scatter(base, positions, values)
    base.view(-1).index_copy_(0, positions, values.flatten())
    return [base]


def _overwrite(old: Tensor, new: Tensor) -> list[Tensor]:
    result = old.clone()
    with torch.no_grad():
        result.copy_(new)
    return [result]


def straight_through(old: Term, new: Term) -> Term:
    """The value of `new`, whose cotangent goes to `old`: a write under `no_grad`."""
    overwrite = NativeOp("overwrite", "overwrite", _overwrite, [old.spec], facts=SMOOTH)
    return called(overwrite, [old, Term("stop", [new], new.spec)])[1][0]


def _indices(positions: Tensor) -> Term:
    return Term("constant", (), spec_of(positions), positions)


class Aliases:
    def __init__(self) -> None:
        self._tensors: dict[int, Held] = {}
        self._bases: dict[int, Held] = {}
        self.constants: list[Tensor] = []

    def find(self, tensor: Tensor) -> Held:
        """What has not been seen is a constant, unless it lies in memory that has been."""
        held = self._tensors.get(id(tensor))
        if held is not None and held.layout == _layout(tensor):
            return held
        base = self._bases.get(address(tensor))
        closed_over = base is None or (base.given and base.term.op != "input" and not base.version)
        twin = base and base.views.get(_layout(tensor))
        if twin and not (closed_over and tensor.requires_grad and tensor.is_leaf):
            return twin
        if base is None or closed_over:
            self.constants.append(tensor)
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
        self, tensor: Tensor, parent: Held, derive: Callable[[Term], Term], term: Term
    ) -> Held:
        held = Held(tensor, term, _layout(tensor), parent, derive, version=parent.base.version)
        self._tensors[id(tensor)] = held
        parent.base.views.setdefault(held.layout, held)
        return held

    def strided(self, tensor: Tensor, base: Held) -> Held:
        """A view by its place in memory, which a rewritten program need not keep."""
        positions = _indices(_positions(tensor, base))
        take = NativeOp("take", "take", _take, [spec_of(tensor)], facts=_GATHER, linear=((0,),))

        def derive(term: Term) -> Term:
            return called(take, [term, positions])[1][0]

        return self.view(tensor, base, derive, derive(base.term))

    def write(self, held: Held, term: Term) -> None:
        base = held.base
        if held.layout != base.layout:
            positions = _indices(_positions(held.tensor, base).flatten())
            specs: list[Spec] = [base.term.spec]
            scatter = NativeOp(
                "scatter", "scatter", _scatter, specs, facts=_SCATTER, linear=((0, 2),)
            )
            term = called(scatter, [base.term, positions, term])[1][0]
        base.term, base.version = term, base.version + 1
