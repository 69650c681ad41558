"""Deciding when tracing again has stopped paying, and saying so once."""

from collections.abc import Hashable

from derivant._util.cache import BoundedCache
from derivant._util.errors import warn_at_callers_line
from derivant._util.state.reads import CannotKeep

_REPAID = 200
"""The calls after which a trace has saved about what it cost."""
_FIRST_WAIT, _MOST_REMEMBERED = 4, 256


class Patience:
    """Each cause may force a few traces. After that, what it asks for has to keep coming back."""

    def __init__(self) -> None:
        self.calls = 0
        """Since the last trace. Its owner counts them."""
        self._traces = BoundedCache[str, int](_MOST_REMEMBERED)
        self._sightings = BoundedCache[Hashable, int](_MOST_REMEMBERED)
        self._said = BoundedCache[str, bool](_MOST_REMEMBERED)
        self._failures = self._wait = 0
        self.obstacle: CannotKeep | None = None
        """Why the last attempt to trace failed, if it did."""

    def allows(self, cause: str, wanted: Hashable, free: int) -> bool:
        """Whether to trace for the state that `wanted` stands for. `cause` names what changed."""
        traces = 0 if self.calls >= _REPAID else self._traces.get(cause) or 0
        if traces >= free:
            sightings = (self._sightings.get(hash(wanted)) or 0) + 1
            self._sightings.put(hash(wanted), sightings)
            if sightings < _FIRST_WAIT << (traces - free) // 2:
                return False
        self._traces.put(cause, traces + 1)
        self.calls = 0
        return True

    def rewarded(self) -> None:
        """An earlier trace has served again."""
        self.calls = _REPAID

    def is_waiting(self) -> bool:
        """After a failure, it tries again at ever longer intervals. Each question is one call."""
        self._wait -= 1
        return self._wait >= 0

    def failed(self, obstacle: CannotKeep) -> None:
        self.obstacle = obstacle.again()
        self._wait = 2**self._failures - 1
        self._failures += 1

    def succeeded(self) -> None:
        self.obstacle, self._failures, self._wait = None, 0, 0

    def say(self, who: str, obstacle: CannotKeep) -> None:
        """Once for each cause."""
        if self._said.get(obstacle.why):
            return
        self._said.put(obstacle.why, True)
        advice = f" To regain the speed, {obstacle.fix}." if obstacle.fix else ""
        warn_at_callers_line(f"{who} the plain way, because {obstacle.why}.{advice}")


def keeps_changing(name: str, *, is_array: bool, is_number: bool) -> CannotKeep:
    if is_array:
        why = f"`{name}` keeps changing, and Python, NumPy or a custom rule may read its values"
        return CannotKeep(why, "pass it as an argument")
    fix = "keep it out of what f is given and reads"
    if is_number:
        fix = f"hold it in an array, which may be rebound at no cost, or {fix}"
    return CannotKeep(f"`{name}` keeps changing", fix)
