"""The operations of one run with the values that they saw, and runs in which some are altered."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from derivant._backends.check import CheckBackend, Handler, InterceptedCall, Role
from derivant._check.coordinates import Direction
from derivant._check.problem import CheckedFunction, Problem
from derivant._ir.specs import Array
from derivant._util.source import Line


class OpSite(NamedTuple):
    """An operation at one line of the user's code."""

    name: str
    line: Line | None


class CallId(NamedTuple):
    """It names the same call in every run."""

    site: OpSite
    occurrence: int


class RecordedCall(NamedTuple):
    id: CallId
    call: InterceptedCall
    outputs: Sequence[Array]


CallHandler = Callable[[CallId, InterceptedCall], Sequence[Array]]
"""Runs a call once, and gives its results or others in their place."""


def with_handler(
    checked: CheckedFunction, handle: CallHandler, *, only_cuts: bool = False
) -> CheckedFunction:
    def new_handler() -> Handler:
        counts = Counter[OpSite]()

        def handler(call: InterceptedCall) -> Sequence[Array]:
            site = OpSite(call.name, call.line)
            call_id = CallId(site, counts[site])
            counts[site] += 1
            return handle(call_id, call)

        return handler

    return checked.intercepted(new_handler, only_cuts=only_cuts)


def run_primal(
    problem: Problem,
    handle: CallHandler,
    shift: Direction | None = None,
    *,
    only_cuts: bool = False,
) -> Sequence[Array]:
    """Run f itself once, whichever derivative of it `problem` is about."""
    checked = with_handler(problem.function.undifferentiated(), handle, only_cuts=only_cuts)
    count = checked.primal_count
    run = checked.prepare(checked.primal, problem.given_specs[:count], problem.widening)
    return run(problem.arrays(shift)[:count])


def record(
    problem: Problem, shift: Direction | None = None, *, only_cuts: bool = False
) -> list[RecordedCall]:
    """The calls that carry a derivative."""
    calls = []

    def handle(call_id: CallId, call: InterceptedCall) -> Sequence[Array]:
        if not any(call.active) or (only_cuts and call.role is not Role.CUT):
            return call.run(call.inputs)
        recorded, outputs = run_and_record(problem.backend, call_id, call)
        if outputs:
            calls.append(recorded)
        return outputs

    run_primal(problem, handle, shift, only_cuts=only_cuts)
    return calls


def run_and_record(
    backend: CheckBackend, call_id: CallId, call: InterceptedCall
) -> tuple[RecordedCall, Sequence[Array]]:
    """The record holds copies, as a later operation may overwrite the arrays."""

    def copies(arrays: Sequence[Array]) -> list[Array]:
        """In the same layout, on which a kernel's fault may depend."""
        pairs = ((x, backend.split(x)[0]) for x in arrays)
        return [
            backend.cast_like(values, x) if backend.is_contiguous(x) else backend.copy(values)
            for x, values in pairs
        ]

    inputs = copies(call.inputs)
    outputs = call.run(call.inputs)
    return RecordedCall(call_id, call._replace(inputs=inputs), copies(outputs)), outputs


def single_operation(checked: CheckedFunction, recorded: RecordedCall) -> CheckedFunction:
    """One call as a function to check, with the inputs that carry no derivative held fixed."""
    backend, call = checked.backend, recorded.call
    positions = [i for i, active in enumerate(call.active) if active]

    def primal(arrays: Sequence[Array]) -> Sequence[Array]:
        given = dict(zip(positions, arrays, strict=True))
        inputs = (given.get(i, x) for i, x in enumerate(call.inputs))
        return call.run(list(map(backend.copy, inputs)))  # which it may overwrite

    return replace(
        checked.undifferentiated(),
        primal=primal,
        inputs=[call.inputs[i] for i in positions],
        input_names=[f"input {i}" for i in positions],
        output_names=[f"output {i}" for i in range(len(recorded.outputs))],
        output_specs=list(map(backend.core.spec, recorded.outputs)),
        operations=0 if call.role is Role.BUILT_IN else checked.operations,
        parameters=range(0),
        project=None,
        reference=None,
        compiled=call.defined is not None,  # a rule may hold loops, which compile on each call
    )


def with_constant_results(
    checked: CheckedFunction, calls: Sequence[RecordedCall]
) -> CheckedFunction:
    """With the results of these cuts fixed at their recorded values, wherever the inputs move."""
    constants = {recorded.id: recorded.outputs for recorded in calls}

    def handle(call_id: CallId, call: InterceptedCall) -> Sequence[Array]:
        outputs = call.run(call.inputs)
        if call_id not in constants:
            return outputs
        return list(map(checked.backend.cast_like, constants[call_id], outputs))

    return with_handler(checked, handle, only_cuts=True)
