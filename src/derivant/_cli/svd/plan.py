"""What becomes of each tensor, in terms that both outputs and the summary share."""

from collections.abc import Sequence
from enum import Enum, auto
from math import isfinite
from typing import NamedTuple

from derivant._cli.svd.changes import Change, ChangeKind

IS_A_VECTOR = "is a vector"
NOT_SELECTED = "is not selected"
_STATISTICS = (".running_mean", ".running_var")


class Action(Enum):
    FACTOR = auto()
    KEEP_WHOLE = auto()
    LEAVE_OUT = auto()
    PASS_OVER = auto()
    """The output needs nothing for it: it is unchanged, or its change does not matter."""


class Decision(NamedTuple):
    change: Change
    action: Action
    reason: str = ""
    """What follows "which" in the summary, as in "is a head"."""


def why_unusable(change: Change, *, is_selected: bool) -> str:
    """Why no output can have it, or an empty string."""
    tuned, base = change.pair.sources
    if tuned is None:
        return "is only in the base"
    if change.kind is ChangeKind.QUANTIZED:
        dtype = tuned.quantization or (base and base.quantization)
        return f"is quantized in {dtype}, or is a scale of such a weight"
    return "" if is_selected else NOT_SELECTED


def why_new(change: Change) -> str:
    base = change.pair.base
    return "is not in the base" if base is None else f"has shape {base.size_text} in the base"


def why_not_real(change: Change) -> str:
    numbers = "complex numbers" if change.tuned.is_floating else "whole numbers"
    return f"holds {numbers}"


class Retention(NamedTuple):
    """How much of a change the output has."""

    norm: float
    kept_norm: float
    rank: int = 0


def retentions_without_factors(decisions: Sequence[Decision]) -> dict[str, Retention]:
    """Of the changes that are left out or kept whole.

    A new tensor has no change to measure. Running statistics that are kept have no retention
    either: they can be thousands of times larger than weights, and would hide what those lose.
    """
    # Factoring measures a tied weight, so it is not read again under a name that is kept whole.
    factored = {each.change.pair.sources for each in decisions if each.action is Action.FACTOR}
    retentions = {}
    for change, action, _ in decisions:
        if action in (Action.FACTOR, Action.KEEP_WHOLE) and change.has_nan_in_new_rows():
            raise change.not_finite()
        if change.kind is ChangeKind.NEW:
            continue
        if action is Action.LEAVE_OUT:
            retentions[change.name] = Retention(change.norm(), 0.0)
        elif action is Action.KEEP_WHOLE and change.pair.sources not in factored:
            if not isfinite(norm := change.norm()):
                raise change.not_finite()
            if not change.name.endswith(_STATISTICS):
                retentions[change.name] = Retention(norm, norm)
    return retentions
