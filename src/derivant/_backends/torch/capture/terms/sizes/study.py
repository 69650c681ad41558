"""Fitting one listing to those of several sizes, and telling at which other sizes it holds."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from derivant._backends.staging import Flat
from derivant._backends.torch.capture.terms import kernels
from derivant._backends.torch.capture.terms.listing import (
    ListedCall,
    Listing,
    Register,
    listing_of,
)
from derivant._backends.torch.capture.terms.running import program
from derivant._backends.torch.capture.terms.sizes.followed import Formula
from derivant._backends.torch.capture.terms.sizes.meta import operators_behind
from derivant._backends.torch.capture.terms.sizes.observer import SizeObserver
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import mapped
from derivant._ir.terms import Expression
from derivant._util.size_laws import FEWEST_SAMPLES, Dims, Law, SizeSamples, agree, consensus

_MOST_SAMPLES = 8
_EXACT = 1e-14
_UNKNOWN_GROWTH = 4
"""The power of a size that bounds a plan's memory, if that size is not the batch's."""


def dims_of(arrays: Sequence[Tensor]) -> Dims:
    return tuple([size for array in arrays for size in array.shape])


class _NoFit(Exception):
    pass


@dataclass(frozen=True, eq=False)
class _Varying:
    """A number that differs between the samples."""

    laws: Sequence[Law]
    is_size: bool
    """Whether it is a whole number that has been at least 2."""


class _SizeSample(NamedTuple):
    observer: SizeObserver
    listing: Listing
    identity: Hashable


class _TorchSizeStudy:
    def __init__(self) -> None:
        self._samples = deque[_SizeSample](maxlen=_MOST_SAMPLES)

    def observer(self, arrays: Sequence[Tensor], *, follows: bool) -> SizeObserver:
        dims = dims_of(arrays)
        alike = [s.observer for s in self._samples if s.observer.dims != dims] if follows else []
        alike = [other for other in alike if len(other.reads) == len(alike[-1].reads)]
        for earlier in alike, alike[1 - FEWEST_SAMPLES :]:
            if (observer := SizeObserver(dims, earlier)).follows and observer.samples.cover(dims):
                return observer
        return SizeObserver(dims, [])

    def generalised(
        self,
        observer: SizeObserver,
        expression: Expression,
        arrays: Sequence[Tensor],
        identity: Hashable,
        *,
        native: bool,
    ) -> tuple[Callable[[Sequence[Tensor]], bool], Flat] | None:
        latest = _SizeSample(
            observer, listing_of(expression, expression.place, separate=True), identity
        )
        if not observer.follows:
            observer.dims = dims_of(arrays)  # a first trace does not know the arrays of its state
            if not _has_unit_change(observer.dims, self._samples):
                self._samples.append(latest)
            return None
        if observer.is_lost or observer.uses.escapes:
            return None
        alike = [s for s in self._samples if _is_alike(s, latest)]
        for earlier in alike, alike[1 - FEWEST_SAMPLES :]:
            try:
                with internals.at_top_level():
                    fit = _SizeFit([*earlier, latest])
            except _NoFit:
                continue
            self._samples.append(latest)
            axes = [(i, axis) for i, x in enumerate(arrays) for axis in range(x.ndim)]
            dynamic = [axes[axis] for axis in fit.varying_axes]
            run = program(fit.listing(axes), compiled=native, dynamic=dynamic)
            return lambda arrays: fit.holds(dims_of(arrays)), run  # noqa: B023
        return None


new_study = _TorchSizeStudy


def _has_unit_change(dims: Dims, samples: Sequence[_SizeSample]) -> bool:
    """A batch of one, or of none, says nothing about other sizes."""
    pairs = (pair for s in samples for pair in zip(dims, s.observer.dims, strict=True))
    return any(size < 2 <= other for size, other in pairs)


def _is_alike(sample: _SizeSample, latest: _SizeSample) -> bool:
    def outline(s: _SizeSample) -> Any:
        functions = [call.function for call in s.listing.calls]
        return s.identity, functions, [call.func for call in s.observer.calls]

    return outline(sample) == outline(latest) and _passes(latest.observer, sample.observer.dims)


def _passes(observer: SizeObserver, dims: Dims) -> bool:
    """Whether the user's code would take the same branches at these sizes."""
    try:
        return observer.samples.cover(dims) and all(
            test(dims) == outcome for test, outcome in observer.uses.tests
        )
    except (ArithmeticError, TypeError):  # a division by zero, or laws that disagree
        return False


class _SizeFit:
    def __init__(self, samples: Sequence[_SizeSample]) -> None:
        self._observer, self._latest = samples[-1].observer, samples[-1].listing
        self._samples = SizeSamples([sample.observer.dims for sample in samples])
        listings = [sample.listing for sample in samples]
        if not self._samples.suffice or not all(map(self._has_same_frame, listings)):
            raise _NoFit
        self._varying: dict[Any, _Varying] = {}
        self._listed = [
            self._fitted_call(versions)
            for versions in zip(*(listing.calls for listing in listings), strict=True)
        ]
        self._calls = []
        for versions in zip(*(sample.observer.calls for sample in samples), strict=True):
            if any(version != versions[0] for version in versions):
                if None in (effects := list(map(operators_behind, versions))):
                    raise _NoFit
                self._calls.append(self._fitted(list(zip(versions, effects, strict=True)), _EXACT))
        self._handed = [(formula, self._law_of(formula)) for formula in self._observer.uses.handed]

    @property
    def varying_axes(self) -> list[int]:
        columns = zip(*self._samples.rows, strict=True)
        return [axis for axis, sizes in enumerate(columns) if len(set(sizes)) > 1]

    def _has_same_frame(self, listing: Listing) -> bool:
        ours = self._latest
        wiring = ours.results, ours.assumptions, ours.stores, len(ours.constants)
        return wiring == (
            listing.results,
            listing.assumptions,
            listing.stores,
            len(listing.constants),
        ) and all(
            x is y or (x.shape == y.shape and x.dtype == y.dtype and torch.equal(x, y))
            for x, y in zip(ours.constants, listing.constants, strict=True)
        )

    def _law_of(self, formula: Formula) -> Any:
        """The listing shows only the values at the samples, which other formulas give too."""
        return self._fitted([formula(dims) for dims in self._samples.rows], _EXACT)

    def _fitted_call(self, versions: Sequence[ListedCall]) -> ListedCall:
        function, args, *_ = versions[-1]
        is_rounded = function is kernels.scalar and args[1] != torch.float64
        given = [(version.args, version.kwargs) for version in versions]
        args, kwargs = self._fitted(given, None if is_rounded else _EXACT)
        return versions[-1]._replace(args=args, kwargs=kwargs)

    def _fitted(self, versions: Sequence[Any], rounding: float | None) -> Any:
        """One value with the structure of these, and a `_Varying` where they differ."""
        last = versions[-1]
        if any(type(version) is not type(last) for version in versions):
            raise _NoFit
        if isinstance(last, dict):
            self._fitted([tuple(version) for version in versions], rounding)
            return {key: self._fitted([v[key] for v in versions], rounding) for key in last}
        if isinstance(last, tuple | list):
            if any(len(version) != len(last) for version in versions):
                raise _NoFit
            items = [self._fitted(column, rounding) for column in zip(*versions, strict=True)]
            return getattr(last, "_make", list if type(last) is list else tuple)(items)
        if all(
            version is last or (version == last) is True or _is_nan(version, last)
            for version in versions
        ):
            return last
        if type(last) not in (int, float):
            raise _NoFit
        key = type(last), tuple(versions)
        if key not in self._varying:
            laws = self._samples.laws(versions, *([] if rounding is None else [rounding]))
            if not laws:
                raise _NoFit
            self._varying[key] = _Varying(laws, type(last) is int and min(versions) > 1)
        return self._varying[key]

    def listing(self, axes: Sequence[tuple[int, int]]) -> Listing:
        """It first reads the sizes, and computes each varying number. `axes` places each size."""
        old = self._latest
        leaves = old.input_count + len(old.constants)
        start = [
            ListedCall("size", (Register(axes[a][0]), axes[a][1]), {}) for a in self._samples.axes
        ]
        sizes = [Register(leaves + i) for i in range(len(start))]
        numbers = {}
        for varying in self._varying.values():
            numbers[varying] = Register(leaves + len(start))
            start.append(
                ListedCall(partial(_evaluate, varying.laws[0], self._samples.axes), sizes, {})
            )

        def moved(value: Any) -> Any:
            if isinstance(value, Register):
                return value if value.number < leaves else Register(value.number + len(start))
            return numbers[value] if isinstance(value, _Varying) else value

        rest = [
            step._replace(args=mapped(moved, step.args), kwargs=mapped(moved, step.kwargs))
            for step in self._listed
        ]
        results, assumptions, stores = mapped(moved, (old.results, old.assumptions, old.stores))
        return old._replace(
            calls=[*start, *rest], results=results, assumptions=assumptions, stores=stores
        )

    def holds(self, dims: Dims) -> bool:
        observer, samples = self._observer, self._samples
        if not samples.cover(dims) or not _passes(observer, dims):
            return False
        if not observer.avoided.isdisjoint(dims[axis] for axis in samples.axes):
            return False
        values: Any = {varying: consensus(varying.laws, dims) for varying in self._varying.values()}
        if None in values.values() or not self._fits_budgets(dims):
            return False
        if any(value < 2 for varying, value in values.items() if varying.is_size):
            return False  # as `squeeze` and broadcasting do other things to an axis of size 1

        def at_size(value: Any) -> Any:
            return values[value] if isinstance(value, _Varying) else value

        try:
            if not all(agree(formula(dims), at_size(law), _EXACT) for formula, law in self._handed):
                return False
        except (ArithmeticError, TypeError):
            return False
        predictions = (mapped(at_size, pair) for pair in self._calls)
        return all(operators_behind(call) == predicted for call, predicted in predictions)

    def _fits_budgets(self, dims: Dims) -> bool:
        axes, traced = self._samples.axes, self._observer.dims
        growth = prod(max(1, dims[axis] / traced[axis]) for axis in axes)
        for peak, budget, batch in self._observer.budgets:
            is_linear = [traced[axis] for axis in axes] == [batch]
            if peak * growth ** (1 if is_linear else _UNKNOWN_GROWTH) > budget:
                return False
        return True


def _is_nan(*values: Any) -> bool:
    return all(isinstance(x, float) and x != x for x in values)


def _evaluate(law: Law, axes: Sequence[int], *sizes: Any) -> Any:
    return law(dict(zip(axes, sizes, strict=True)))
