"""Finding the operation behind a fault, by checking each alone at the values that it saw.

An operation can be wrong alone and harmless in place, as is the stopped maximum in a softmax. So
a suspect is blamed only if tampering with it changes the derivative that is at fault.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from derivant._backends.check import InterceptedCall, Role
from derivant._check import tape
from derivant._check.culprit import Culprit, blamed
from derivant._check.differences import CLEARLY, Vector, differentiate
from derivant._check.examine import examine
from derivant._check.findings import Fault, Mode
from derivant._check.gauge import Gauge, weighted
from derivant._check.nonfinite import birthplace
from derivant._check.options import Options
from derivant._check.problem import Direction, Problem, widest
from derivant._check.slips import slip
from derivant._check.tape import Key, Site, Step
from derivant._ir.specs import Array
from derivant._util.source import raised_in
from derivant._util.text import described

_MOST_REPEATS = {Role.BUILT_IN: 8, Role.CUSTOM: 512, Role.HOOK: 8}
"""How many calls at one site are checked."""
_CUT = "The derivative through it is lost. If you mean that, give assert_gradients allow={'cut'}."
_KINKS = ("kink", "jump")


class Blame:
    def __init__(self, problem: Problem, options: Options) -> None:
        self._problem, self._options = problem, options
        self._rng = np.random.default_rng(options.seed)
        self._verdicts: dict[tuple[Key, str, Mode | None], Culprit | None] = {}
        self.notes: list[str] = []

    @cached_property
    def _sites(self) -> dict[Site, list[Step]]:
        sites: dict[Site, list[Step]] = {}
        for step in tape.record(self._problem):
            sites.setdefault(step.key[0], []).append(step)
        return sites

    @property
    def cuts(self) -> list[Step]:
        return [s for steps in self._sites.values() for s in steps if s.call.role is Role.CUT]

    def explain(self, fault: Fault, *, cuts: bool) -> list[Fault]:
        """The fault, once for each culprit. Cut gradients are suspected only if `cuts`."""
        if fault.finding.kind in ("value", "constraint"):
            return [fault]
        try:
            culprits = self._culprits(fault, cuts)
        except Exception as error:
            self.notes.append(f"the search for the cause stopped at {described(error)}")
            culprits = []
        if not culprits and fault.cause and (place := raised_in(fault.cause)):
            culprits = [Culprit(place[0], Role.CUSTOM, place[1])]
        return [blamed(fault, culprit) for culprit in culprits] or [fault]

    def _culprits(self, fault: Fault, cuts: bool) -> list[Culprit]:
        problem, subject, kind = self._problem, self._problem.subject, fault.finding.kind
        if kind == "cut":
            place = fault.cause and raised_in(fault.cause)
            return [Culprit("conversion to NumPy or Python", Role.CUT, place[1])] if place else []
        first = subject.nesting[0] if subject.nesting else fault.mode
        if first in subject.rules and kind not in _KINKS:
            assert first is not None
            _, name, line = subject.rules[first]
            line = ((fault.cause and raised_in(fault.cause)) or (name, line))[1]
            return [
                Culprit(name, Role.CUSTOM, line, hint=_slip(problem, fault, fault.finding.input))
            ]
        if not subject.calculus.transforms:
            return []
        if kind == "nonfinite" and not subject.nesting and fault.mode is not Mode.FORWARD:
            return list(filter(None, [birthplace(problem, fault.mode)]))
        found = []
        if kind == "mismatch" and cuts:
            sites = [steps for steps in self._sites.values() if steps[0].call.role is Role.CUT]
            found = [Culprit.of(steps[0].call, _CUT) for steps in self._lost(fault, sites)]
        found = found or self._search(fault, kind)
        if not found and kind == "mismatch":
            hint = "Its input is on a kink, where the slope that it chooses does not fit the rest."
            found = [culprit._replace(hint=hint) for culprit in self._search(fault, "kink")]
        return found

    def _search(self, fault: Fault, kind: str) -> list[Culprit]:
        for suspects in self._rounds():
            found = []
            for steps in suspects:
                verdicts = ((step, self._alone(step, kind, fault.mode)) for step in steps)
                step, culprit = next((pair for pair in verdicts if pair[1]), (None, None))
                if step and culprit and self._matters(fault, step.key[0]):
                    found.append(culprit)
                    if culprit.role is Role.BUILT_IN:
                        break
            if found:
                return found
        return []

    def _rounds(self) -> Iterator[list[list[Step]]]:
        """Custom rules before built-in ones, and each site once before any again."""
        for roles in ((Role.CUSTOM, Role.HOOK), (Role.BUILT_IN,)):
            sites = [steps for steps in self._sites.values() if steps[0].call.role in roles]
            # A library's custom rules are likelier culprits than its primitives.
            sites.sort(key=lambda steps: steps[0].call.defined is None)
            yield [steps[:1] for steps in sites]
            yield [
                steps[:: -(len(steps) // _MOST_REPEATS[steps[0].call.role] + 1)] for steps in sites
            ]

    def _alone(self, step: Step, kind: str, mode: Mode | None) -> Culprit | None:
        """The operation, if it has a fault of this kind by itself."""
        kind = "kink" if kind in _KINKS else kind
        if (step.key, kind, mode) not in self._verdicts:
            self._verdicts[step.key, kind, mode] = None
            with suppress(Exception):  # it does not run out of its place, or in this mode
                self._verdicts[step.key, kind, mode] = self._check_alone(step, kind, mode)
        return self._verdicts[step.key, kind, mode]

    def _check_alone(self, step: Step, kind: str, mode: Mode | None) -> Culprit | None:
        subject = self._problem.subject
        problem = Problem(tape.alone(subject, step))
        for inner in subject.nesting:
            problem = Problem(problem.differentiated(inner, self._rng))
        if not problem.leaves or not problem.outputs.size:
            return None
        if kind == "kink":
            direction = problem.random_direction(self._rng)
            difference = Gauge(problem, problem, Options()).along(direction, thorough=True)
            return Culprit.of(step.call) if difference.kinks.any() else None
        options = replace(
            self._options,
            modes=tuple(Mode) if mode is None else (mode,),
            properties=frozenset({kind, f"forward {kind}"}),
            explain=False,
        )
        fault = next((f for f in examine(problem, options).faults if f.finding.kind == kind), None)
        if fault is None:
            return None
        single = len(problem.leaves) == 1 or fault.finding.input is None
        hint = _slip(problem, fault, "its input" if single else f"its {fault.finding.input}")
        if subject.nesting and kind == "mismatch":
            hint = _nested_hint(step.call, subject.nesting[0])
        return Culprit.of(step.call, hint)

    def _rows(self, fault: Fault) -> Vector:
        return slice(None) if fault.cotangent is None else np.flatnonzero(fault.cotangent)

    def _direction(self, fault: Fault) -> Direction:
        leaves = () if fault.leaf is None else (fault.leaf,)
        return fault.direction or self._problem.random_direction(self._rng, *leaves)

    def _matters(self, fault: Fault, site: Site) -> bool:
        """Whether a site lies between the input and the output that are at fault."""
        problem, steps = self._problem, self._sites[site]
        if problem.subject.nesting or fault.finding.kind not in ("mismatch", *_KINKS):
            return True
        to_host = problem.calculus.core.to_numpy

        def nudge(key: Key, call: InterceptedCall) -> Sequence[Array]:
            outputs = call.run(call.inputs)
            return [1.25 * y + 0.125 for y in outputs] if key[0] == site else outputs

        def follows(step: float) -> bool:
            shift = {leaf: v * step for leaf, v in self._direction(fault).items()}
            moved = {s.key: s.call.inputs for s in tape.record(problem, shift) if s.key[0] == site}
            return any(
                not np.array_equal(to_host(x), to_host(y))
                for s in steps
                for x, y in zip(s.call.inputs, moved.get(s.key, ()), strict=True)
            )

        try:
            rows = self._rows(fault)
            plain = tape.watch(problem, lambda key, call: call.run(call.inputs))
            before, after = (
                problem.outputs.join(y)[rows] for y in (plain, tape.watch(problem, nudge))
            )
            if steps[0].call.role is not Role.HOOK and np.array_equal(before, after):
                return False
            return (
                follows(1 / 64) or follows(-1 / 64) or follows(1 / max(min(problem.typical), 1e-30))
            )
        except Exception:
            return True  # it changed something

    @cached_property
    def _free(self) -> Problem:
        return widest(tape.holding(self._problem.subject, []))

    def _lost(self, fault: Fault, sites: list[list[Step]]) -> list[list[Step]]:
        """The cuts among `sites` through which the true derivative of the fault has a part."""
        if not sites:
            return []
        free, rows, direction = self._free, self._rows(fault), self._direction(fault)
        steps = [step for site in sites for step in site]
        held = Problem(tape.holding(self._problem.subject, steps), free.widening)

        def function(step: float) -> Vector:
            try:
                return (held.y + free.value(direction, step) - held.value(direction, step))[rows]
            except Exception:  # outside the domain
                return np.full_like(free.y[rows], np.nan)

        slope = differentiate(function, free.y[rows], free.precision).slope
        lost, error = weighted(fault.cotangent[rows], slope)
        analytic = self._problem.pair(fault.mode or Mode.REVERSE, fault.cotangent, direction)
        if not abs(lost) > CLEARLY * error + 16 * self._problem.user_epsilon * abs(analytic):
            return []
        if len(sites) == 1:
            return sites
        middle = len(sites) // 2
        # Two cuts in a row each hide the other.
        return self._lost(fault, sites[:middle]) + self._lost(fault, sites[middle:]) or sites[:1]


def _slip(problem: Problem, fault: Fault, which: str | None) -> str | None:
    if fault.finding.kind != "mismatch" or problem.subject.nesting:
        return None
    assert fault.mode is not None and fault.leaf is not None and which is not None
    with suppress(Exception):
        return slip(problem, fault.mode, fault.leaf, which)
    return None


def _nested_hint(call: InterceptedCall, first: Mode) -> str:
    if call.role is Role.BUILT_IN:
        return "The framework's own rule is wrong in this nesting. Use another."
    if first is Mode.FORWARD:
        return "Its forward rule is not differentiated correctly. Use another nesting."
    return (
        "Its backward pass is not differentiable: it uses a value that was kept without its "
        "history (on ctx, or detached), or it leaves the framework."
    )
