"""Whether f and its backward pass give the same for arrays in another memory layout."""

from collections.abc import Callable, Sequence

import numpy as np

from derivant._backends.check import InterceptedCall, Role
from derivant._check import tape
from derivant._check.baseline import Baseline
from derivant._check.culprits import Culprit, with_culprit
from derivant._check.differences import Vector, norm
from derivant._check.evidence import format_number
from derivant._check.findings import STRIDED_INPUTS, Fault, Finding, Outcome, RunError
from derivant._check.problem import Problem
from derivant._ir.specs import Array

_BACKWARD_HINT = "The backward pass assumes a memory layout. Call .contiguous() first."
_FORWARD_HINT = "It reads memory as if its input were contiguous. Call .contiguous() first."


def check_strides(baseline: Baseline) -> Outcome:
    problem, checked = baseline.problem, baseline.problem.function
    if not problem.backend.has_strides:
        return Outcome()
    # An array of one entry has only one layout.
    has_cotangents = any(spec.size > 1 for spec in problem.outputs.specs)
    inputs = enumerate(problem.inputs.specs)
    has_inputs = any(spec.size > 1 for leaf, spec in inputs if leaf not in checked.parameters)

    def backward_with_strided_cotangents(
        inputs: Sequence[Array], cotangents: Sequence[Array]
    ) -> Sequence[Array]:
        strided = [problem.backend.noncontiguous(u, gaps=True) for u in cotangents]
        return checked.pullback(inputs)(strided)

    outcome, trials, name = Outcome(), [], "strides"
    if has_cotangents:
        results = baseline.run(backward_with_strided_cotangents)
        trials.append(baseline.trial("with a non-contiguous cotangent", results))
    if has_inputs:
        outcome = _check_value(problem)
        if outcome.faults:
            return outcome
        if outcome.skipped:
            name = "non-contiguous cotangents"
        else:
            results = baseline.run(lambda xs, us: checked.pullback(_strided(problem, xs))(us))
            trials.append(baseline.trial("with non-contiguous inputs", results))
    if trials:
        outcome.absorb(baseline.judge("strides", trials, _BACKWARD_HINT, name))
    return outcome


def _strided(problem: Problem, inputs: Sequence[Array], *, gaps: bool = True) -> list[Array]:
    """A parameter keeps its layout, since no caller of f can give it another."""
    return [
        x if leaf in problem.function.parameters else problem.backend.noncontiguous(x, gaps=gaps)
        for leaf, x in enumerate(inputs)
    ]


def _strided_value(problem: Problem, *, gaps: bool = True) -> Vector:
    run = problem.prepare(lambda xs: problem.function.value(_strided(problem, xs, gaps=gaps)))
    return problem.read_outputs(run(problem.arrays()))


def _gaps_between(problem: Problem, value: Vector, expected: Vector) -> Vector | None:
    """`None` if they are the same up to rounding."""
    gaps = np.nan_to_num(np.abs(value - expected), nan=np.inf, posinf=np.inf)
    return None if norm(gaps) <= 16 * problem.user_epsilon * norm(problem.y) else gaps


def _check_value(problem: Problem) -> Outcome:
    """Empty if f has the same value for non-contiguous inputs. Otherwise a fault, or a skip.

    Another value need not be a bug: dropout draws its mask in memory order, and `as_strided` is
    about the layout. It is one if a custom kernel reads what lies between the entries.
    """
    try:
        value = _strided_value(problem)
    except RunError as error:  # f insists on its layout, and says so
        return Outcome(skipped={STRIDED_INPUTS: error.cause})
    if len(value) == len(problem.y):
        gaps = _gaps_between(problem, value, problem.y)
        if gaps is None:
            return Outcome()
        if not problem.function.nesting and (fault := _misread_input(problem, value, gaps)):
            return Outcome([fault], tested=["strides"])
    return Outcome(skipped={STRIDED_INPUTS: ValueError("f has other values for them")})


def _misread_input(problem: Problem, value: Vector, gaps: Vector) -> Fault | None:
    row = int(gaps.argmax())
    place, expected = problem.outputs.place_of(row), problem.y[row]
    message = (
        f"with non-contiguous inputs, {place} is {format_number(value[row], expected)}, "
        f"not {format_number(expected, value[row])}"
    )
    fault = Fault(Finding("strides", message, output=place.name, output_index=place.indices))
    if problem.function.uses_given_rules:  # f itself is the kernel
        culprit = Culprit("f", Role.CUSTOM, None, hint=_FORWARD_HINT)
        return with_culprit(fault, culprit) if _reads_gaps(problem) else None
    misreader = misreading_kernel(problem, _strided_value)
    return misreader and with_culprit(fault, misreader)


def misreading_kernel(problem: Problem, run: Callable[[Problem], object]) -> Culprit | None:
    """A custom operation that is given a non-contiguous input in `run`, and ignores its strides."""
    backend, checked = problem.backend, problem.function
    kernels: dict[tape.OpSite, tape.RecordedCall] = {}

    def handle(call_id: tape.CallId, call: InterceptedCall) -> Sequence[Array]:
        is_strided = not all(map(backend.is_contiguous, call.inputs))
        if call.role is not Role.CUSTOM or not is_strided or call_id.site in kernels:
            return call.run(call.inputs)
        recorded, outputs = tape.run_and_record(backend, call_id, call)
        every_input = call._replace(inputs=recorded.call.inputs, active=[True] * len(call.inputs))
        kernels[call_id.site] = recorded._replace(call=every_input)
        return outputs

    run(Problem(tape.with_handler(checked, handle)))
    for recorded in kernels.values():
        try:
            if _reads_gaps(Problem(tape.single_operation(checked, recorded))):
                return Culprit.of(recorded.call, _FORWARD_HINT)
        except RunError:  # it does not run out of its place
            continue
    return None


def _reads_gaps(problem: Problem) -> bool:
    """The order of the axes is the same in both runs, and so are random draws."""
    spread, packed = (_strided_value(problem, gaps=gaps) for gaps in (True, False))
    if len(spread) != len(packed) or _gaps_between(problem, spread, packed) is not None:
        return True
    # A mean over many entries hardly changes when it reads others. Its gradient does.
    seeds = problem.outputs.split(problem.random_cotangent(np.random.default_rng(0)), dual=True)

    def gradient(gaps: bool) -> Vector:
        def backward(inputs: Sequence[Array]) -> Sequence[Array]:
            return problem.function.pullback(_strided(problem, inputs, gaps=gaps))(seeds)

        return np.concatenate(problem.read_gradients(problem.prepare(backward)(problem.arrays())))

    spread, packed = gradient(True), gradient(False)
    return norm(spread - packed) > problem.user_epsilon**0.5 * norm(packed)
