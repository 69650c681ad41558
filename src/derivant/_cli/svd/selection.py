"""The options that select tensors by pattern."""

from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

from derivant._cli.inputs import UsageError
from derivant._cli.svd.pairs import TensorPair

_MOST_NAMED = 40


class Selection(NamedTuple):
    """Each pattern is a glob for whole parts of a name, between dots."""

    only: Sequence[str]
    skip: Sequence[str]
    factor: Sequence[str]

    def has(self, pair: TensorPair) -> bool:
        is_wanted = not self.only or any(_matches(pair, pattern) for pattern in self.only)
        return is_wanted and not self.skips(pair)

    def skips(self, pair: TensorPair) -> bool:
        return any(_matches(pair, pattern) for pattern in self.skip)

    def insists_on_factors(self, pair: TensorPair) -> bool:
        return any(_matches(pair, pattern) for pattern in self.factor)

    def require_matches(self, pairs: Sequence[TensorPair]) -> None:
        """A misspelt pattern would silently select nothing."""
        for option, patterns in self._asdict().items():
            for pattern in patterns:
                if not any(_matches(pair, pattern) for pair in pairs):
                    hint = _hint(pattern, pairs)
                    raise UsageError(f"--{option} {pattern!r} matches no tensor. {hint}")


def _matches(pair: TensorPair, pattern: str) -> bool:
    """By its name in the file or any in the model, so that tied weights stay together."""
    names = [pair.name, *pair.tied_names, *([pair.tuned.name] if pair.tuned else [])]
    return any(fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*") for name in names)


def _hint(pattern: str, pairs: Sequence[TensorPair]) -> str:
    if "," in pattern or "|" in pattern:
        return "Repeat the option for each pattern"
    parts = sorted({part for pair in pairs for part in pair.name.split(".")})
    if similar := [part for part in parts if pattern in part] or get_close_matches(pattern, parts):
        return f"Did you mean {similar[0]!r}?"
    words = [part for part in parts if not part.isdigit()]
    more = ", and more" if len(words) > _MOST_NAMED else ""
    return f"The names have these parts: {', '.join(words[:_MOST_NAMED])}{more}"
