"""What `derivant svd` prints: every tensor that differs, and what became of it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import floor, hypot, inf, isfinite
from typing import Any

from derivant._cli.svd.changes import ChangeKind
from derivant._cli.svd.checkpoints import HALF_PRECISION
from derivant._cli.svd.factoring import ENERGY_ROUNDING
from derivant._cli.svd.plan import IS_A_VECTOR, Action, Decision, Retention
from derivant._util.text import aligned, counted, printable

_HEADINGS = {
    Action.KEEP_WHOLE: "Kept whole",
    Action.PASS_OVER: "Passed over",
    Action.LEAVE_OUT: "Left out",
}
_LISTED_IN_FULL = 6


def _share(kept: float, whole: float) -> float:
    return min(1.0, (kept / whole) ** 2 + ENERGY_ROUNDING) if whole else 1.0


def _percent(share: float) -> str:
    """Rounded down, so that 100.0% means all."""
    return f"{floor(1000 * share) / 10:.1f}%"


def summary(
    decisions: Sequence[Decision], retentions: Mapping[str, Retention], *, has_base: bool
) -> list[str]:
    lines = _table(decisions, retentions, has_base)
    for action, heading in _HEADINGS.items():
        groups = defaultdict(list)
        for change, _, reason in (each for each in decisions if each.action is action):
            is_same = change.kind is ChangeKind.NONE
            if reason and not is_same:
                groups[reason].append(change.name)
        vectors = [] if has_base else groups.pop(IS_A_VECTOR, [])
        for reason, names in groups.items():
            lines += _listing(heading, names, reason)
        if vectors:
            lines.append(f"{heading} {counted(len(vectors), 'vector')}, such as biases")
    for change, action, _ in decisions:
        if action is Action.FACTOR and change.kind is ChangeKind.GROWN:
            added = counted(change.tuned.shape[0] - change.compared.shape[0], "added row")
            lines.append(f"Kept whole {added} of {printable(change.name)}")
    if same := [each.action for each in decisions if each.change.kind is ChangeKind.NONE]:
        zeros = ". The factors of such a matrix are all zero" if Action.FACTOR in same else ""
        lines.append(f"Equal to the base: {counted(len(same), 'tensor')}{zeros}")
    return [*lines, *_rounding_note(decisions, retentions)] if has_base else lines


def _table(
    decisions: Sequence[Decision], retentions: Mapping[str, Retention], has_base: bool
) -> list[str]:
    rows = [("tensor", "shape", "rank", "energy kept")]
    factored = [each for each in decisions if each.action is Action.FACTOR]
    is_lossless = True
    for change, _, _ in factored:
        if change.kind is not ChangeKind.NONE:
            norm, kept, rank = retentions[change.name]
            is_lossless = is_lossless and _share(kept, norm) == 1
            energy = _percent(_share(kept, norm)) if norm else "all zero"
            rows.append((printable(change.name), change.compared.size_text, str(rank), energy))

    def total(included: Sequence[Decision]) -> str:
        """A large change that is kept must not round away the loss of a small one."""
        kept, whole = _norms(included, retentions)
        is_all = is_lossless and all(each.action is not Action.LEAVE_OUT for each in included)
        if not isfinite(whole):
            return "unknown"
        return _percent(min(_share(kept, whole), 1 if is_all else 0.9995))

    if len(rows) > 1:
        rows.append(("all factored" if has_base else "all", "", "", total(factored)))
    if has_base:
        rows.append(("all changes", "", "", total(decisions)))
    return aligned(rows, " rrr")


def _rounding_note(
    decisions: Sequence[Decision], retentions: Mapping[str, Retention]
) -> Iterator[str]:
    in_half = [
        each
        for each in decisions
        if each.action is Action.FACTOR and each.change.tuned.dtype in HALF_PRECISION
    ]
    if _share(*_norms(in_half, retentions)) < 0.99:
        yield (
            f"The tuned weights are rounded to {in_half[0].change.tuned.dtype}. "
            "Some of the energy that is not kept is only that rounding"
        )


def _norms(
    decisions: Sequence[Decision], retentions: Mapping[str, Retention]
) -> tuple[float, float]:
    """Of what is kept, and of all. A tied weight counts once, by the name that keeps least."""
    kept: dict[Any, float] = {}
    whole: dict[Any, float] = {}
    for change, _, _ in decisions:
        if retention := retentions.get(change.name):
            sources = change.pair.sources
            whole[sources] = retention.norm
            kept[sources] = min(retention.kept_norm, kept.get(sources, inf))
    return hypot(*kept.values()), hypot(*whole.values())


def _listing(heading: str, names: Sequence[str], reason: str) -> Iterator[str]:
    """In a long list, names that differ only in the numbers of their layers share a line."""
    reason = printable(reason)
    if len(names) == 1:
        yield f"{heading} {printable(names[0])}, which {reason}"
        return
    yield f"{heading} {counted(len(names), 'tensor')}, each of which {reason}:"
    patterns = {name: re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names}
    counts = Counter(patterns.values())
    if len(names) > _LISTED_IN_FULL:
        shared = {n: f"{p} ({counts[p]})" for n, p in patterns.items() if counts[p] > 1}
        names = list(dict.fromkeys(shared.get(name, name) for name in names))
    for name in names:
        yield f"  {printable(name)}"
