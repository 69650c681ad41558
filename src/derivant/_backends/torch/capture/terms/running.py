"""Running a listing: its graph, compiled or not, then its tests, and then its stores."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from derivant._backends.staging import AssumptionFailedError, Flat
from derivant._backends.torch.capture.terms.dependence import if_independent
from derivant._backends.torch.capture.terms.emit import emit
from derivant._backends.torch.capture.terms.listing import Listing
from derivant._backends.torch.capture.terms.replicas import synchronised
from derivant._backends.torch.core import internals, tracing
from derivant._backends.torch.core.internals import generators, hooks
from derivant._backends.torch.core.isolation import private_draws
from derivant._util.errors import warn_at_callers_line
from derivant._util.text import first_line

Axes = Sequence[tuple[int, int]]
_MOST_COMPILES = 4
_COMPILER_OPTIONS: dict[str, Any] = {"inplace_buffers": False}
"""Inductor's backward pass would overwrite a saved tensor while a view of it is still to be read.

Switching off donated buffers is not enough: its cache would still serve the faulty kernels.
"""
_graphs = count()


def program(listing: Listing, *, compiled: bool = False, dynamic: Axes = ()) -> Flat:
    """`dynamic` has the inputs whose sizes vary, each with an axis."""
    with internals.at_top_level():
        function, bound = emit(listing)
    run: Flat = partial(function, *bound)
    if compiled:
        run = _Compiled(listing, run, dynamic)
    if internals.any_autocast():
        run = partial(_without_autocast, run)
    if listing.assumptions or listing.stores:
        run = _Tested(listing, run)
    if listing.wrappers:
        run = partial(synchronised, listing.wrappers, run)
    if listing.gradients:
        run = partial(if_independent, listing.gradients, listing.constants, run)
    return run


def _without_autocast(run: Flat, *arrays: Tensor) -> Sequence[Tensor]:
    """The trace holds the casts already."""
    with internals.no_autocast():
        return run(*arrays)


def _call_graph(graph: Flat, *arguments: Any) -> Sequence[Tensor]:
    return graph(*arguments)


class _Compiled:
    def __init__(self, listing: Listing, plain: Flat, dynamic: Axes) -> None:
        self._listing, self._plain, self._dynamic = listing, plain, dynamic
        self._has_failed = False
        self._compiled_at: set[tuple[int, ...]] = set()
        """The sizes that have cost a compile."""

    def _at_any_size(self, arrays: Sequence[Tensor]) -> Sequence[Tensor]:
        """For some kernels, such as a convolution's second derivative, it compiles each size."""
        sizes = tuple(arrays[position].shape[axis] for position, axis in self._dynamic)
        if len(self._compiled_at) >= _MOST_COMPILES and sizes not in self._compiled_at:
            return self._plain(*arrays)
        before = internals.compile_count()
        results = self._compiled(*hooks.with_dynamic_axes(arrays, self._dynamic))
        if internals.compile_count() > before and sizes not in self._compiled_at:
            self._compiled_at.add(sizes)
            if len(self._compiled_at) == _MOST_COMPILES:
                warn_at_callers_line(
                    "compile=True runs further batch sizes uncompiled, because torch.compile "
                    "starts again for each. To compile them, pad to a few sizes."
                )
        return results

    @cached_property
    def _compiled(self) -> Flat:
        with internals.at_top_level():
            function, bound = emit(self._listing, for_compiler=True)
        # The compiler limits its versions of each piece of code, so this graph gets its own.
        code = _call_graph.__code__.replace(co_name=f"graph_{next(_graphs)}")
        compiled = torch.compile(FunctionType(code, globals()), options=_COMPILER_OPTIONS)
        return partial(compiled, function, *bound)

    def __call__(self, *arrays: Tensor) -> Sequence[Tensor]:
        # Compiled code has no rule for a transform, and none for a mode to see.
        if self._has_failed or internals.active_transform() or internals.in_dispatch_mode():
            return self._plain(*arrays)
        try:
            return self._at_any_size(arrays) if self._dynamic else self._compiled(*arrays)
        except hooks.compiler_errors() as error:
            cause = first_line(getattr(error, "inner_exception", error))
        self._has_failed = True
        warn_at_callers_line(f"compile=True runs uncompiled, because torch.compile fails: {cause}")
        return self._plain(*arrays)


class _Tested:
    """Nothing is stored until the tests have passed, so a call that fails one can start again."""

    def __init__(self, listing: Listing, run: Flat) -> None:
        self._run, self._constants = run, listing.constants
        self._outcomes = [outcome for _, outcome in listing.assumptions]
        self._targets = [target.number for target, _ in listing.stores]
        self._generators = listing.generators if self._outcomes else ()
        self._results_end = len(listing.results)
        self._tests_end = self._results_end + len(self._outcomes)

    def __call__(self, *arrays: Tensor) -> Sequence[Tensor]:
        states = [(source, generators.state_of(source)) for source in self._generators]
        try:
            values = self._run(*arrays)
        except (RuntimeError, IndexError) as error:
            # A kernel may refuse what an unsound route has given it.
            if not self._outcomes or isinstance(error, torch.OutOfMemoryError):
                raise
            raise AssumptionFailedError(partial(_same_draws, states)) from error
        if not self._hold(values[self._results_end : self._tests_end]):
            del values
            raise AssumptionFailedError(partial(_same_draws, states))
        if self._targets:
            given = *arrays, *self._constants
            for target, value in zip(self._targets, values[self._tests_end :], strict=True):
                given[target].data.copy_(value.detach())
        return values[: self._results_end]

    def _hold(self, tests: Sequence[Tensor]) -> bool:
        if (trace := tracing.enclosing()) is not None:
            for test, outcome in zip(tests, self._outcomes, strict=True):
                trace.assume(test, outcome)
            return True
        if internals.in_functorch():
            pairs = zip(tests, self._outcomes, strict=True)
            return all(tracing.peek(test == outcome) for test, outcome in pairs)
        if len(tests) < 2 or all(test.is_cpu for test in tests):
            return list(map(bool, tests)) == self._outcomes
        device = next(test.device for test in tests if not test.is_cpu)
        return torch.stack([test.to(device) for test in tests]).tolist() == self._outcomes


@contextmanager
def _same_draws(states: Sequence[tuple[Any, Tensor]]) -> Iterator[None]:
    """The default generators have moved as one call should move them, so this uses copies."""
    if not states:
        yield
        return
    with private_draws("dv.simplify"):
        for source, state in states:
            generators.set_state(source, state)
        yield
