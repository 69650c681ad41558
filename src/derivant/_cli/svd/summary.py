"""What `derivant svd` prints: every tensor that differs, and what became of it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import floor, hypot, inf, isfinite
from typing import Any

from derivant._backends.layers import LayerKind
from derivant._cli.svd.adapter_plan import AdapterPlan, module_of
from derivant._cli.svd.changes import ChangeKind
from derivant._cli.svd.factoring import ENERGY_ROUNDING
from derivant._cli.svd.factors_file import IS_A_VECTOR
from derivant._cli.svd.plan import Action, Decision, Retention
from derivant._util.text import aligned, counted, printable

_HEADINGS = {
    Action.KEEP_WHOLE: "Kept whole",
    Action.NOTHING: "Passed over",
    Action.LEAVE_OUT: "Left out",
}
_LISTED_IN_FULL = 6
_VALUE_WIDTH = 60


def _energy(kept: float, whole: float, *, is_complete: bool = True) -> str:
    """Rounded down, so that 100.0% means all."""
    if not whole or not isfinite(whole):
        return "all zero" if is_complete else "unknown"
    share = min(1.0, (kept / whole) ** 2 + ENERGY_ROUNDING)
    tenths = min(floor(1000 * share), 1000 if is_complete else 999)
    return f"{tenths / 10:.1f}%"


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
    if same := sum(each.change.kind is ChangeKind.NONE for each in decisions):
        lines.append(f"Equal to the base: {counted(same, 'tensor')}")
    return lines


def _table(
    decisions: Sequence[Decision], retentions: Mapping[str, Retention], has_base: bool
) -> list[str]:
    rows = [("tensor", "shape", "rank", "energy kept")]
    factored = [each for each in decisions if each.action is Action.FACTOR]
    for change, _, _ in factored:
        norm, kept, rank = retentions[change.name]
        shape = change.compared.size_text
        rows.append((printable(change.name), shape, str(rank), _energy(kept, norm)))
    if factored:
        label = "all factored" if has_base else "all"
        rows.append((label, "", "", _energy(*_norms(factored, retentions))))
    if has_base:
        is_complete = all(each.action is not Action.LEAVE_OUT for each in decisions)
        total = _energy(*_norms(decisions, retentions), is_complete=is_complete)
        rows.append(("all changes", "", "", total))
    return aligned(rows, " rrr")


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


def adapter_notes(plan: AdapterPlan, settings: Mapping[str, tuple[Any, Any]]) -> Iterator[str]:
    """What the user has to know in order to load the adapter."""
    architecture = plan.architecture
    if settings:
        yield "An adapter holds no config. Load the base with these settings of the tuned model:"
        for key, (ours, theirs) in settings.items():
            yield printable(f"  {key} = {_short(ours)} (the base has {_short(theirs)})")
    for change in plan.changes(Action.KEEP_WHOLE):
        is_embedding = architecture.layers[module_of(change)].kind is LayerKind.EMBEDDING
        base = change.pair.base
        if is_embedding and base and base.shape != change.tuned.shape:
            rows = change.tuned.shape[0]
            yield printable(f"Before loading, resize the base's {module_of(change)} to {rows} rows")
    if overwriting := plan.overwriting:
        example = printable(overwriting[0].name)
        yield (
            f"Loading overwrites {counted(len(overwriting), 'tensor')} of the base, such as "
            f"{example}. Disabling the adapter does not bring them back"
        )
    factored = {change.name for change in plan.changes(Action.FACTOR)}
    for group in architecture.tied:
        if len(shared := [name for name in group if name in factored]) > 1:
            names = printable(" and ".join(shared))
            yield f"Do not merge this adapter: {names} are tied, so their change would add up"


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _VALUE_WIDTH else f"{text[:_VALUE_WIDTH]}..."
