"""Finding the operation behind a fault, by checking each alone at the values that it saw.

An operation can be wrong alone and harmless in place, as is the stopped maximum in a softmax. So
a suspect is blamed only if altering its result changes the output that is at fault.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from derivant._backends.check import InterceptedCall, Role
from derivant._check import tape
from derivant._check.comparison import Comparator
from derivant._check.coordinates import Direction
from derivant._check.culprits import CUT_HINT, Culprit, with_culprit
from derivant._check.differences import SIGNIFICANCE, Vector, differentiate, rms, weighted_sum
from derivant._check.examine import examine
from derivant._check.findings import Fault, Mode, RunError
from derivant._check.mistakes import likely_mistake
from derivant._check.nonfinite import origin_of_nonfinite
from derivant._check.problem import Problem, widest
from derivant._check.request import Options
from derivant._check.strides import misreading_kernel
from derivant._check.tape import CallHandler, CallId, OpSite, RecordedCall
from derivant._check.trusted import relative_error
from derivant._ir.specs import Array, epsilon
from derivant._util.source import raised_in
from derivant._util.text import described

_MOST_REPEATS = {Role.BUILT_IN: 8, Role.CUSTOM: 512, Role.HOOK: 8}
"""How many calls at one site are checked."""
_KINKS = ("kink", "jump")
_ILL_CONDITIONED = (
    "Rounding its input changes its derivative, as happens close to repeated singular values or "
    "eigenvalues, or to a singular matrix."
)
_ON_A_KINK = "Its input is on a kink, where the slope that it chooses does not fit the rest."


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

    @cached_property
    def _misreader(self) -> Culprit | None:
        """A kernel that f hands a non-contiguous array, and that ignores its strides."""
        problem = self._problem
        if not problem.backend.has_strides or problem.function.nesting:
            return None
        return misreading_kernel(problem, Problem.value)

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
            explained += [with_culprit(fault, culprit) for culprit in culprits] or [fault]
        return explained

    def _culprits(self, fault: Fault, suspect_cuts: bool) -> list[Culprit]:
        if fault.culprit:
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
        if kind in ("value", "mismatch") and self._misreader:
            return [self._misreader]
        if kind == "value":
            return []
        if kind == "cut":
            if raiser is None:
                return []
            return [Culprit("conversion to NumPy or Python", Role.CUT, raiser.line)]
        innermost = checked.nesting[0] if checked.nesting else fault.mode
        is_the_rules = kind not in (*_KINKS, "undecided")
        if innermost is not None and innermost in checked.rules and is_the_rules:
            rule = checked.rules[innermost]
            hint = _mistake(problem, fault, fault.finding.input)
            return [
                Culprit(rule.name, Role.CUSTOM, raiser.line if raiser else rule.line, hint=hint)
            ]
        if not checked.backend.has_transforms:
            return []
        if kind == "nonfinite" and not checked.nesting and fault.mode is not Mode.FORWARD:
            origin = origin_of_nonfinite(problem, fault.mode)
            return [origin] if origin else []
        if kind == "mismatch" and suspect_cuts:
            cuts = self._harmful_cuts(fault, self._sites(Role.CUT))
            if cuts:
                return [Culprit.of(calls[0].call, CUT_HINT) for calls in cuts]
        culprits = self._faulty_operations(fault, kind)
        if not culprits and fault.relative_error is not None:
            culprits = self._inexact_rules(fault, fault.relative_error)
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

    def _inexact_rules(self, fault: Fault, error: float) -> list[Culprit]:
        """The custom rules behind a gap to the reference, when differences convict none.

        Differences excuse a few roundings at the rule's precision. So each rule's error is set
        beside that of f. One that cannot be measured is blamed if no other can be at fault.
        """
        inexact, unknown = [], []
        for calls in self._sites(Role.CUSTOM):
            if not self._matters(fault, calls[0].id.site):
                continue
            try:
                own = relative_error(self._alone(calls[0]), fault.mode or Mode.REVERSE, self._rng)
            except RunError:
                own = None
            if own is None:
                unknown.append(Culprit.of(calls[0].call))
            elif own > error / 3:
                inexact.append(Culprit.of(calls[0].call))
        return inexact or (unknown if len(unknown) == 1 else [])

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

    def _alone(self, recorded: RecordedCall) -> Problem:
        """One call, differentiated as often as f is."""
        checked = self._problem.function
        problem = Problem(tape.single_operation(checked, recorded))
        for inner in checked.nesting:
            problem = Problem(problem.differentiated(inner, self._rng))
        return problem

    def _check_alone(self, recorded: RecordedCall, kind: str, mode: Mode | None) -> Culprit | None:
        checked, problem = self._problem.function, self._alone(recorded)
        if not problem.leaves or not problem.outputs.size:
            return None
        if kind == "undecided":
            is_unstable = _is_ill_conditioned(problem, self._rng)
            return Culprit.of(recorded.call, _ILL_CONDITIONED) if is_unstable else None
        if kind == "kink":
            direction = problem.random_direction(self._rng)
            comparator = Comparator(problem, problem, Options())
            difference = comparator.difference_along(direction, thorough=True)
            return Culprit.of(recorded.call) if difference.kinks.any() else None
        # In half precision, a whole projection excuses what single entries still show.
        seeks_entry = recorded.call.role is Role.CUSTOM and problem.user_epsilon > epsilon(
            "float32"
        )
        options = replace(
            self._options,
            modes=tuple(Mode) if mode is None else (mode,),
            properties=frozenset({kind, f"forward {kind}"}),
            explain=seeks_entry,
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


def _is_ill_conditioned(problem: Problem, rng: np.random.Generator) -> bool:
    """Whether a few roundings of the inputs change much of the gradient."""
    cotangent = problem.random_cotangent(rng)

    def gradient(shift: Direction) -> Vector:
        return np.concatenate(problem.vjp(cotangent, shift))

    result = gradient({})
    changes = problem.changes_nearby(result, gradient, min(4 * problem.user_epsilon, 2.0**-10), 4)
    return any(rms(change) > rms(result) / 100 for change in changes)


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
