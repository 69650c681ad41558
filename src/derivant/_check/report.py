"""The result of a check, and its few lines of text."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from derivant._check.findings import KINDS, VERDICTS, Fault, Finding, Outcome
from derivant._check.heatmap import page
from derivant._util.text import Printed, described, printable

_SHOWN = 4
_HEADLINES = {
    "wrong": "a derivative is wrong",
    "nonfinite": "a value or derivative is not finite",
    "nonsmooth": "f is not differentiable at this point",
    "undecided": "the derivative could be neither confirmed nor refuted",
}


class Report(Printed):
    """What `dv.check` found. It prints as a few lines, and is true only if it is `ok`.

    Attributes:
        verdict: "correct", "wrong", "nonsmooth", "nonfinite" or "undecided".
        findings: What is amiss, the gravest first. Empty for "correct".
        checked: The names of the inputs, and then of the modes and properties, that were tested.
        sensitivity: An error in any one entry of a Jacobian that is larger than this, relative to
            its column's norm or the input's typical one, would have been seen.
    """

    def __init__(self, outcome: Outcome, inputs: Sequence[str]) -> None:
        faults = sorted(
            _merged(outcome.faults), key=lambda f: VERDICTS.index(KINDS[f.finding.kind])
        )
        self._doubts = list(dict.fromkeys(outcome.doubts))
        faults = faults or [Fault(Finding("undecided", doubt)) for doubt in self._doubts]
        # The rest of a fault is as large as the inputs.
        self._faults = [Fault(f.finding, excerpt=f.excerpt, culprit=f.culprit) for f in faults]
        self._tested = list(dict.fromkeys(outcome.tested))
        self._inputs = list(inputs) if self._tested else []
        self._skipped = {
            name: error.with_traceback(None) for name, error in outcome.skipped.items()
        }
        self._notes = list(dict.fromkeys(outcome.notes))
        self.findings: tuple[Finding, ...] = tuple(fault.finding for fault in faults)
        self.verdict: str = KINDS[self.findings[0].kind] if faults else "correct"
        self.checked: tuple[str, ...] = (*self._inputs, *self._tested)
        self.sensitivity: float = float(outcome.sensitivity) if self._tested else float("inf")

    @property
    def ok(self) -> bool:
        return self.verdict == "correct"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._lines(self._faults)))

    def _repr_html_(self) -> str:
        excerpt = next((fault.excerpt for fault in self._faults if fault.excerpt), None)
        return page(list(map(printable, self._lines(self._faults))), excerpt)

    def _objection(self, allowed: Collection[str]) -> str | None:
        """Why the derivative cannot pass, once findings of the `allowed` kinds are put aside."""
        faults = [fault for fault in self._faults if fault.finding.kind not in allowed]
        faults = faults or [Fault(Finding("undecided", doubt)) for doubt in self._doubts]
        return "\n".join(map(printable, self._lines(faults))) if faults else None

    def _lines(self, faults: Sequence[Fault]) -> Iterator[str]:
        if faults:
            verdict = KINDS[faults[0].finding.kind]
            yield f"{verdict}: {_HEADLINES[verdict]}"
            yield from _described(faults)
        else:
            least = f"a relative error of {self.sensitivity:.2g}"
            yield f"correct: {least} in any one entry would have been seen"
            yield f"  inputs: {_listed(self._inputs)}"
            yield f"  tested: {', '.join(self._tested)}"
            reasons: dict[str, list[str]] = {}
            for name, error in self._skipped.items():
                reasons.setdefault(described(error, 90), []).append(name)
            for reason, names in reasons.items():
                yield f"  not available: {', '.join(names)} ({reason})"
        yield from (f"  {note}" for note in self._notes)


def _merged(faults: Sequence[Fault]) -> list[Fault]:
    """One finding for what several modes have in common."""
    merged: dict[object, Fault] = {}
    for fault in faults:
        new = fault.finding
        first = merged.setdefault((new.kind, new.op, new.file, new.line, new.input), fault)
        old = first.finding.mode
        if old and new.mode and new.mode not in old.split(" and "):
            finding = replace(first.finding, mode=f"{old} and {new.mode}")
            merged[new.kind, new.op, new.file, new.line, new.input] = replace(
                first, finding=finding
            )
    return list(merged.values())


def _described(faults: Sequence[Fault]) -> Iterator[str]:
    groups: dict[object, list[Fault]] = {}
    for fault in faults:
        groups.setdefault((fault.finding.kind, fault.culprit), []).append(fault)
    for first, *others in list(groups.values())[:_SHOWN]:
        finding, indent = first.finding, "    " if first.culprit else "  "
        if first.culprit:
            yield f"  {first.culprit}"
        yield indent + (f"{finding.mode}: " if finding.mode else "") + finding.message
        if finding.hint:
            yield indent + finding.hint
        if inputs := [
            f.finding.input for f in others if f.finding.input not in (None, finding.input)
        ]:
            yield f"{indent}Also in: {_listed(list(map(str, inputs)))}"
        elif others:
            yield f"{indent}And {len(others)} more like it."
    if len(groups) > _SHOWN:
        yield f"  And {len(groups) - _SHOWN} more, in report.findings."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
