"""What becomes of each tensor, in terms that both outputs and the summary share."""

from collections.abc import Sequence
from difflib import get_close_matches
from enum import Enum, auto
from fnmatch import fnmatchcase
from math import isfinite
from typing import NamedTuple

from derivant._cli.inputs import UsageError
from derivant._cli.svd.changes import Change, ChangeKind
from derivant._cli.svd.pairs import TensorPair


class Action(Enum):
    FACTOR = auto()
    KEEP_WHOLE = auto()
    LEAVE_OUT = auto()
    NOTHING = auto()
    """The output needs nothing for it."""


class Decision(NamedTuple):
    change: Change
    action: Action
    reason: str = ""
    """What follows "which" in the summary, as in "is a head"."""


class Selection(NamedTuple):
    """The options that take patterns. Each is a glob for whole parts of a name, between dots."""

    only: Sequence[str]
    skip: Sequence[str]
    factor: Sequence[str]

    def has(self, pair: TensorPair) -> bool:
        is_wanted = not self.only or any(_matches(pair, pattern) for pattern in self.only)
        return is_wanted and not any(_matches(pair, pattern) for pattern in self.skip)

    def insists_on_factors(self, pair: TensorPair) -> bool:
        return any(_has_name(pair.name, pattern) for pattern in self.factor)

    def require_matches(self, pairs: Sequence[TensorPair]) -> None:
        """A misspelt pattern would silently select nothing."""
        for option, patterns in self._asdict().items():
            for pattern in patterns:
                if not any(_matches(pair, pattern) for pair in pairs):
                    hint = _hint(pattern, pairs)
                    raise UsageError(f"--{option} {pattern!r} matches no tensor. {hint}")


def _has_name(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def _matches(pair: TensorPair, pattern: str) -> bool:
    """By the name in the model, or by that in the file."""
    return _has_name(pair.name, pattern) or bool(pair.tuned and _has_name(pair.tuned.name, pattern))


def _hint(pattern: str, pairs: Sequence[TensorPair]) -> str:
    if "," in pattern or "|" in pattern:
        return "Repeat the option for each pattern"
    parts = sorted({part for pair in pairs for part in pair.name.split(".")})
    if similar := [part for part in parts if pattern in part] or get_close_matches(pattern, parts):
        return f"Did you mean {similar[0]!r}?"
    return f"One is called {pairs[0].name!r}" if pairs else "There are none"


def why_unusable(change: Change, selection: Selection) -> str:
    """Why no output can have it, or an empty string."""
    tuned, base = change.pair.sources
    if tuned is None:
        return "is only in the base"
    if change.kind is ChangeKind.QUANTIZED:
        dtype = tuned.quantization or (base and base.quantization)
        return f"is quantized in {dtype}, or is a scale of such a weight"
    return "" if selection.has(change.pair) else "is not selected"


def why_new(change: Change) -> str:
    base = change.pair.base
    return "is not in the base" if base is None else f"is {base.size_text} in the base"


class Retention(NamedTuple):
    """How much of a change the output has."""

    norm: float
    kept_norm: float
    rank: int = 0


def retentions_without_factors(decisions: Sequence[Decision]) -> dict[str, Retention]:
    """Of what is left out or kept whole. A new tensor that is kept has none.

    Its norm is no change, and would only dilute what the others lose.
    """
    retentions = {}
    for change, action, _ in decisions:
        if action is Action.KEEP_WHOLE and change.kind is not ChangeKind.NEW:
            if not isfinite(norm := change.norm()):
                raise change.not_finite()
            retentions[change.name] = Retention(norm, norm)
        elif action is Action.LEAVE_OUT:
            retentions[change.name] = Retention(change.norm(), 0.0)
    return retentions
