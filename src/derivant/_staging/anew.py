"""A derivative of a function that no trace can stand for. `f` runs at each call, with its effects.

Where the framework's own nested derivatives will do, they are used. Otherwise `f` is traced at each
call, and what is kept is the work on that trace: numbers that have changed become its inputs.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from derivant._backends.staging import AssumptionFailedError, Caution
from derivant._ir.specs import is_inexact
from derivant._ir.terms import Expression, Term
from derivant._staging.tracing import StagedTrace, Staging
from derivant._util.cache import BoundedCache
from derivant._util.errors import DerivantError


@dataclass
class _Outline:
    numbers: Sequence[Any]
    varying: frozenset[int]
    trace: StagedTrace


def derivative_anew(staging: Staging, outlines: BoundedCache[Hashable, Any]) -> Any:
    given, backend = staging.given, staging.staging
    assert staging.orders is not None
    try:
        results = backend.untraced(staging.plain, given.arrays, len(given.points), staging.orders)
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


def _by_trace(staging: Staging, traced: Expression, outlines: BoundedCache[Hashable, Any]) -> Any:
    given, backend, rebuild = staging.given, staging.staging, staging.results.rebuild
    terms = traced.terms
    numbers = [x for x in terms if x.op == "number" and is_inexact(x.spec.dtype)]
    values = [repr(x.attr) for x in numbers]
    originals = {id(x): original for original, x in staging.options.stand_ins.values()}
    constants = list({id(x.attr): x.attr for x in traced.constants}.values())
    state = [originals.get(id(x), x) for x in constants]
    key = _shape_of(terms, traced), backend.signature(given.arrays, len(given.points), state)
    known: _Outline | None = outlines.get(key)
    varying: frozenset[int] = frozenset()
    if known is not None:
        pairs = enumerate(zip(values, known.numbers, strict=True))
        varying = known.varying | {i for i, (new, old) in pairs if new != old}
    lifted = [numbers[i] for i in sorted(varying)]
    scalars = [backend.scalar(x.attr, x.spec, staging.like) for x in lifted]
    arrays = [*given.arrays, *state, *scalars]
    if known is None or varying != known.varying:
        swaps = {x: Term("constant", (), x.spec, s) for x, s in zip(lifted, scalars, strict=True)}
        watch = staging.watch()
        with watch.active():
            trace = staging.simplified(
                traced.substituted(swaps), staging.undone(watch, stops=False)
            )[1]
        expression = staging.with_state(trace.expression, [*state, *scalars])
        trace.run = staging.compiled(expression, arrays, native=False)
        known = _Outline(values, varying, replace(trace, expression=expression))
        # A custom rule is code that the trace does not show, and a guard holds arrays.
        if not watch.holds_arrays and not any(x.op == "call" and x.attr.custom for x in terms):
            outlines.put(key, known)
    assert known.trace.run is not None
    return rebuild(known.trace.guard(arrays, known.trace.run(*arrays)))


def _shape_of(terms: Sequence[Term], traced: Expression) -> Hashable:
    """Equal for traces that differ only in their floating numbers and the values of constants."""
    positions = {term: i for i, term in enumerate(terms)}
    constants: dict[int, int] = {}

    def attribute(term: Term) -> Hashable:
        if term.op == "constant":
            return constants.setdefault(id(term.attr), len(constants))
        if term.op == "number" and is_inexact(term.spec.dtype):
            return None
        return term.attr.key if term.op == "call" else term.attr

    lines = tuple((x.op, x.spec, attribute(x), *map(positions.get, x.args)) for x in terms)
    return lines, tuple(map(positions.get, traced.outputs))
