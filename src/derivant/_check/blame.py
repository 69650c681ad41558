"""Finding the operation behind a fault, by checking each alone at the values that it saw.

An operation can be wrong alone and harmless in place, as is the stopped maximum in a softmax. So
a suspect is blamed only if altering its result changes the output that is at fault.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from derivant._backends.check import InterceptedCall, Role
from derivant._check import tape
from derivant._check.comparison import Comparator
from derivant._check.coordinates import Direction
from derivant._check.differences import SIGNIFICANCE, Vector, differentiate, weighted_sum
from derivant._check.examine import examine
from derivant._check.findings import Fault, Mode, RunError
from derivant._check.mistakes import likely_mistake
from derivant._check.problem import Problem, widest
from derivant._check.request import Options
from derivant._check.tape import CallHandler, CallId, OpSite, RecordedCall
from derivant._ir.specs import Array
from derivant._util.source import Line, raised_in
from derivant._util.text import described

_ROLE_NAMES = {
    Role.BUILT_IN: "built-in operation",
    Role.CUSTOM: "custom rule",
    Role.HOOK: "gradient hook",
    Role.CUT: "gradient cut by",
}
_MOST_REPEATS = {Role.BUILT_IN: 8, Role.CUSTOM: 512, Role.HOOK: 8}
"""How many calls at one site are checked."""
_KINKS = ("kink", "jump")
_CUT = "The derivative through it is lost. If you mean that, give assert_gradients allow={'cut'}."
_ON_A_KINK = "Its input is on a kink, where the slope that it chooses does not fit the rest."
_MASKED = (
    "Its value is not finite, and a later `where` or mask hides that from the result but not from "
    "the gradient. Make its input safe first."
)


class Culprit(NamedTuple):
    name: str
    role: Role
    line: Line | None
    defined: Line | None = None
    hint: str | None = None

    @classmethod
    def of(cls, call: InterceptedCall, hint: str | None = None) -> "Culprit":
        defined = None if call.role is Role.BUILT_IN or call.defined == call.line else call.defined
        return cls(call.name, call.role, call.line, defined, hint)


def _with_culprit(fault: Fault, culprit: Culprit) -> Fault:
    name, role, line, defined, hint = culprit
    finding = replace(
        fault.finding,
        kind=role.value if fault.finding.kind == "mismatch" else fault.finding.kind,
        op=name,
        file=line and line.file,
        line=line and line.number,
        hint=hint or fault.finding.hint,
    )
    text = f"{_ROLE_NAMES[role]} `{name}`" + (f" at {line}" if line else "")
    if defined:
        text += f", defined at {defined}"
    return replace(fault, finding=finding, culprit=text)


class Blame:
    def __init__(self, problem: Problem, options: Options) -> None:
        self._problem, self._options = problem, options
        self._rng = np.random.default_rng(options.seed)
        self._verdicts: dict[tuple[CallId, str, Mode | None], Culprit | None] = {}
        self.notes: list[str] = []

    @cached_property
    def _calls_by_site(self) -> dict[OpSite, list[RecordedCall]]:
        sites: dict[OpSite, list[RecordedCall]] = {}
        for recorded in tape.record(self._problem):
            sites.setdefault(recorded.id.site, []).append(recorded)
        return sites

    def _sites(self, *roles: Role) -> list[list[RecordedCall]]:
        """The calls at each site that has one of these roles."""
        return [calls for calls in self._calls_by_site.values() if calls[0].call.role in roles]

    @property
    def cuts(self) -> list[RecordedCall]:
        calls = chain.from_iterable(self._calls_by_site.values())
        return [recorded for recorded in calls if recorded.call.role is Role.CUT]

    def explain(self, faults: Sequence[Fault], *, suspect_cuts: bool) -> list[Fault]:
        """Each fault once for each of its culprits, or as it is if none is found."""
        explained = []
        for fault in faults:
            culprits = self._culprits(fault, suspect_cuts)
            explained += [_with_culprit(fault, culprit) for culprit in culprits] or [fault]
        return explained

    def _culprits(self, fault: Fault, suspect_cuts: bool) -> list[Culprit]:
        if fault.finding.kind in ("value", "constraint"):
            return []
        try:
            culprits = self._search(fault, suspect_cuts)
        except Exception as error:  # the fault stands without a culprit, and the report says why
            cause = error.cause if isinstance(error, RunError) else error
            self.notes.append(f"the search for the cause stopped at {described(cause)}")
            culprits = []
        if not culprits and (raiser := _raiser(fault)):
            return [raiser]
        return culprits

    def _search(self, fault: Fault, suspect_cuts: bool) -> list[Culprit]:
        problem, checked, kind = self._problem, self._problem.function, fault.finding.kind
        raiser = _raiser(fault)
        if kind == "cut":
            if raiser is None:
                return []
            return [Culprit("conversion to NumPy or Python", Role.CUT, raiser.line)]
        innermost = checked.nesting[0] if checked.nesting else fault.mode
        if innermost is not None and innermost in checked.rules and kind not in _KINKS:
            rule = checked.rules[innermost]
            hint = _mistake(problem, fault, fault.finding.input)
            return [
                Culprit(rule.name, Role.CUSTOM, raiser.line if raiser else rule.line, hint=hint)
            ]
        if not checked.backend.has_transforms:
            return []
        if kind == "nonfinite" and not checked.nesting and fault.mode is not Mode.FORWARD:
            origin = _origin_of_nonfinite(problem, fault.mode)
            return [origin] if origin else []
        if kind == "mismatch" and suspect_cuts:
            cuts = self._harmful_cuts(fault, self._sites(Role.CUT))
            if cuts:
                return [Culprit.of(calls[0].call, _CUT) for calls in cuts]
        culprits = self._faulty_operations(fault, kind)
        if not culprits and kind == "mismatch":
            kinked = self._faulty_operations(fault, "kink")
            return [culprit._replace(hint=_ON_A_KINK) for culprit in kinked]
        return culprits

    def _faulty_operations(self, fault: Fault, kind: str) -> list[Culprit]:
        """All custom rules that have a fault of this kind alone, or else the first built-in one."""
        for suspects in self._rounds():
            culprits = []
            for calls in suspects:
                verdicts = (self._verdict(recorded, kind, fault.mode) for recorded in calls)
                culprit = next(filter(None, verdicts), None)
                if culprit and self._matters(fault, calls[0].id.site):
                    culprits.append(culprit)
                    if culprit.role is Role.BUILT_IN:
                        break
            if culprits:
                return culprits
        return []

    def _rounds(self) -> Iterator[list[list[RecordedCall]]]:
        """Custom rules before built-in ones, and each site once before any again."""

        def sample(calls: list[RecordedCall]) -> list[RecordedCall]:
            stride = len(calls) // _MOST_REPEATS[calls[0].call.role] + 1
            return calls[::-stride]  # from the last call backwards

        for sites in (self._sites(Role.CUSTOM, Role.HOOK), self._sites(Role.BUILT_IN)):
            # A library's custom rules are likelier culprits than its primitives.
            sites.sort(key=lambda calls: calls[0].call.defined is None)
            yield [calls[:1] for calls in sites]
            yield [sample(calls) for calls in sites]

    def _verdict(self, recorded: RecordedCall, kind: str, mode: Mode | None) -> Culprit | None:
        """The operation, if it has a fault of this kind by itself."""
        kind = "kink" if kind in _KINKS else kind
        key = recorded.id, kind, mode
        if key not in self._verdicts:
            try:
                self._verdicts[key] = self._check_alone(recorded, kind, mode)
            except RunError:  # it does not run out of its place, or in this mode
                self._verdicts[key] = None
        return self._verdicts[key]

    def _check_alone(self, recorded: RecordedCall, kind: str, mode: Mode | None) -> Culprit | None:
        checked = self._problem.function
        problem = Problem(tape.single_operation(checked, recorded))
        for inner in checked.nesting:
            problem = Problem(problem.differentiated(inner, self._rng))
        if not problem.leaves or not problem.outputs.size:
            return None
        if kind == "kink":
            direction = problem.random_direction(self._rng)
            comparator = Comparator(problem, problem, Options())
            difference = comparator.difference_along(direction, thorough=True)
            return Culprit.of(recorded.call) if difference.kinks.any() else None
        options = replace(
            self._options,
            modes=tuple(Mode) if mode is None else (mode,),
            properties=frozenset({kind, f"forward {kind}"}),
            explain=False,
        )
        fault = next((f for f in examine(problem, options).faults if f.finding.kind == kind), None)
        if fault is None:
            return None
        if checked.nesting and kind == "mismatch":
            return Culprit.of(recorded.call, _nested_hint(recorded.call, checked.nesting[0]))
        has_one_input = len(problem.leaves) == 1 or fault.finding.input is None
        input_name = "its input" if has_one_input else f"its {fault.finding.input}"
        return Culprit.of(recorded.call, _mistake(problem, fault, input_name))

    def _direction(self, fault: Fault) -> Direction:
        leaves = () if fault.leaf is None else (fault.leaf,)
        return fault.direction or self._problem.random_direction(self._rng, *leaves)

    def _matters(self, fault: Fault, site: OpSite) -> bool:
        """Whether a site lies between the input and the output that are at fault."""
        problem = self._problem
        if problem.function.nesting or fault.finding.kind not in ("mismatch", *_KINKS):
            return True
        is_hook = self._calls_by_site[site][0].call.role is Role.HOOK  # its result is not used
        steps = 1 / 64, -1 / 64, 1 / max(min(problem.typical_sizes), 1e-30)
        try:
            if not self._reaches_output(fault, site) and not is_hook:
                return False
            return any(self._depends_on_input(fault, site, step) for step in steps)
        except RunError:
            return True  # the change had some effect

    def _reaches_output(self, fault: Fault, site: OpSite) -> bool:
        def nudge(call_id: CallId, call: InterceptedCall) -> Sequence[Array]:
            outputs = call.run(call.inputs)
            return [1.25 * y + 0.125 for y in outputs] if call_id.site == site else outputs

        def value(handle: CallHandler) -> Vector:
            return self._problem.read_outputs(tape.run_primal(self._problem, handle))[_rows(fault)]

        return not np.array_equal(value(lambda _, call: call.run(call.inputs)), value(nudge))

    def _depends_on_input(self, fault: Fault, site: OpSite, step: float) -> bool:
        to_numpy = self._problem.backend.core.to_numpy
        shift = {leaf: v * step for leaf, v in self._direction(fault).items()}
        moved = {r.id: r.call.inputs for r in tape.record(self._problem, shift)}
        for recorded in self._calls_by_site[site]:
            before, after = recorded.call.inputs, moved.get(recorded.id, ())
            if len(before) != len(after):  # f took another branch
                return True
            if not all(map(np.array_equal, map(to_numpy, before), map(to_numpy, after))):
                return True
        return False

    @cached_property
    def _unaltered(self) -> Problem:
        """Intercepted too, so that it rounds as a run with constant results does."""
        return widest(tape.with_constant_results(self._problem.function, []))

    def _harmful_cuts(
        self, fault: Fault, sites: list[list[RecordedCall]]
    ) -> list[list[RecordedCall]]:
        """The cuts among `sites` through which the true derivative of the fault has a part."""
        if not sites or not self._loses_derivative(fault, list(chain.from_iterable(sites))):
            return []
        if len(sites) == 1:
            return sites
        middle = len(sites) // 2
        harmful = self._harmful_cuts(fault, sites[:middle]) + self._harmful_cuts(
            fault, sites[middle:]
        )
        return harmful or sites[:1]  # two cuts in a row each hide the other

    def _loses_derivative(self, fault: Fault, cuts: Sequence[RecordedCall]) -> bool:
        """Differences f minus f with the cuts held constant, which is the part that they lose."""
        problem, free = self._problem, self._unaltered
        rows, direction = _rows(fault), self._direction(fault)
        held = Problem(tape.with_constant_results(problem.function, cuts), free.widening)

        def function(step: float) -> Vector:
            try:
                return (held.y + free.value(direction, step) - held.value(direction, step))[rows]
            except RunError:  # outside the domain
                return np.full_like(free.y[rows], np.nan)

        derivative = differentiate(function, free.y[rows], free.precision).derivative
        lost, error = weighted_sum(fault.cotangent[rows], derivative)
        analytic = problem.bilinear(fault.mode or Mode.REVERSE, fault.cotangent, direction)
        return abs(lost) > SIGNIFICANCE * error + 16 * problem.user_epsilon * abs(analytic)


def _rows(fault: Fault) -> Vector:
    return slice(None) if fault.cotangent is None else np.flatnonzero(fault.cotangent)


def _raiser(fault: Fault) -> Culprit | None:
    """The function whose exception is the fault, if there is one."""
    place = raised_in(fault.cause) if fault.cause else None
    if place is None:
        return None
    name, line = place
    return Culprit(name, Role.CUSTOM, line)


def _mistake(problem: Problem, fault: Fault, input_name: str | None) -> str | None:
    if fault.finding.kind != "mismatch" or problem.function.nesting:
        return None
    assert fault.mode is not None and fault.leaf is not None and input_name is not None
    try:
        return likely_mistake(problem, fault.mode, fault.leaf, input_name)
    except RunError:
        return None


def _nested_hint(call: InterceptedCall, innermost: Mode) -> str:
    if call.role is Role.BUILT_IN:
        return "The framework's own rule is wrong in this nesting. Use another."
    if innermost is Mode.FORWARD:
        return "Its forward rule is not differentiated correctly. Use another nesting."
    return (
        "Its backward pass is not differentiable: it uses a value that was kept without its "
        "history (on ctx, or detached), or it leaves the framework."
    )


def _origin_of_nonfinite(problem: Problem, mode: Mode | None) -> Culprit | None:
    """Where a NaN or infinity arose: in the value if `mode` is `None`, or else in the gradient.

    Operations are repaired, so that they give finite values and gradients, and bisection finds the
    one that needs it. One whose NaN is masked later never does.
    """
    backend = problem.backend
    calls: dict[CallId, InterceptedCall] = {}
    nonfinite: list[CallId] = []  # the calls whose results are not finite
    sources: list[CallId] = []  # those of them whose inputs are finite

    def is_finite(arrays: Sequence[Array]) -> bool:
        return all(np.isfinite(backend.core.to_numpy(x)).all() for x in arrays)

    def note(call_id: CallId, call: InterceptedCall) -> Sequence[Array]:
        calls[call_id] = call._replace(inputs=())
        has_finite_inputs = is_finite(call.inputs)
        outputs = call.run(call.inputs)
        if not is_finite(outputs):
            nonfinite.append(call_id)
            if has_finite_inputs:
                sources.append(call_id)
        return outputs

    def is_cured(values: Collection[CallId], gradients: Collection[CallId] = ()) -> bool:
        """Whether the result is finite once these calls' values and gradients are repaired."""
        values, gradients = set(values), set(gradients)

        def repair(call_id: CallId, call: InterceptedCall) -> Sequence[Array]:
            inputs = call.inputs
            if call_id in gradients:
                inputs = list(map(backend.with_finite_gradient, inputs))
            outputs = call.run(inputs)
            return list(map(backend.with_finite_values, outputs)) if call_id in values else outputs

        if mode is None:
            return is_finite(tape.run_primal(problem, repair))
        repaired = Problem(tape.with_handler(problem.function, repair))
        cotangent = repaired.random_cotangent(np.random.default_rng(0))
        return all(np.isfinite(gradient).all() for gradient in repaired.vjp(cotangent))

    tape.run_primal(problem, note)
    if mode is None:
        origin = _last_needed(sources[::-1], is_cured) or _last_needed(nonfinite, is_cured)
        hint = "Its result is the first that is not finite."
    elif origin := _last_needed(sources[::-1], lambda ids: is_cured(ids, ids)):
        hint = _MASKED
    else:
        backward = [call_id for call_id, call in reversed(calls.items()) if any(call.active)]
        origin = _last_needed(backward, lambda ids: is_cured(sources, ids))
        hint = "Its derivative is not finite at the values that it saw."
    return Culprit.of(calls[origin], hint) if origin else None


def _last_needed(
    ids: Sequence[CallId], is_cured: Callable[[Sequence[CallId]], bool]
) -> CallId | None:
    """The last call in the shortest prefix of `ids` whose repair cures the result."""
    if not ids or not is_cured(ids):
        return None
    count = bisect_left(range(len(ids)), True, key=lambda count: is_cured(ids[:count]))
    return ids[count - 1] if count else None
