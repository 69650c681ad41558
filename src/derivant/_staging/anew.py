"""A derivative of a function that no trace can stand for. `f` runs at each call, with its effects.

Where the framework's own nested derivatives will do, they are used. Otherwise `f` is traced at each
call, and what is kept is the work on that trace.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from derivant._backends.staging import AssumptionFailedError, Caution
from derivant._ir.specs import Array
from derivant._ir.terms import Expression
from derivant._staging.orders import require_nestable
from derivant._staging.outlines import Outlines, state_of
from derivant._staging.tracing import StagedTrace, Staging
from derivant._util.errors import DerivantError


def derivative_anew(staging: Staging, outlines: Outlines[StagedTrace]) -> Any:
    given, backend, orders = staging.given, staging.staging, staging.orders
    assert orders is not None

    def innermost(*arrays: Array) -> Any:
        """It runs only if the framework does nest, and before any of that work."""
        require_nestable(staging.request.call, orders, "no trace can stand for f")
        return staging.plain(*arrays)

    try:
        results = backend.untraced(innermost, given.arrays, len(given.points), orders)
    except DerivantError:
        raise
    except Exception as error:  # f is the user's code
        raise staging.cannot_take_scalars(error) from error
    if results is not NotImplemented:
        return staging.results.rebuild(results)
    # A test that failed would need a second run of `f`.
    staging.options = replace(
        staging.options, watch=None, keeps_effects=True, caution=Caution.TESTING
    )
    try:
        return _by_trace(staging, staging.traced(staging.plain), outlines)
    except AssumptionFailedError as failure:
        staging.options = replace(staging.options, caution=Caution.SAFE)
        with failure.same_draws():
            return _by_trace(staging, staging.traced(staging.plain), outlines)


def _by_trace(staging: Staging, traced: Expression, outlines: Outlines[StagedTrace]) -> Any:
    given, backend, rebuild = staging.given, staging.staging, staging.results.rebuild

    def make(lifted: Expression, state: Sequence[Array]) -> tuple[StagedTrace, bool]:
        watch = staging.watch()
        with watch.active():
            trace = staging.simplified(lifted, staging.undone(watch, stops=False))[1]
        trace.expression = staging.with_state(trace.expression, state)
        trace.run = staging.compiled(trace.expression, [*given.arrays, *state], native=False)
        # A custom rule is code that the trace does not show, and a guard holds arrays.
        has_rules = any(x.op == "call" and x.attr.custom for x in lifted.terms)
        return trace, not watch.holds_arrays and not has_rules

    state = state_of(traced, staging.options)
    signature = backend.signature(given.arrays, len(given.points), state)
    trace, state = outlines.find(backend, traced, state, staging.like, signature, make)
    arrays = [*given.arrays, *state]
    assert trace.run is not None
    return rebuild(trace.guard(arrays, trace.run(*arrays)))
