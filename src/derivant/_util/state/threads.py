"""What other threads may be writing to while a function is tried out. That is never put back."""

import sys
import threading
from functools import cached_property
from types import FrameType
from typing import Any

from derivant._util.source import is_users
from derivant._util.state.reads import CannotKeep, Habits
from derivant._util.state.static import StaticWalk


def _frames_elsewhere() -> list[FrameType]:
    """Those of the user's code."""
    frames, ours = [], threading.get_ident()
    for thread, innermost in sys._current_frames().items():
        frame: FrameType | None = None if thread == ours else innermost
        while frame is not None:
            if is_users(frame.f_code.co_filename):
                frames.append(frame)
            frame = frame.f_back
    return frames


class OtherThreads:
    """Those that run the user's code when it is made, or when it is first asked."""

    def __init__(self, habits: Habits) -> None:
        self._habits, self._frames = habits, _frames_elsewhere()

    @cached_property
    def _walk(self) -> StaticWalk | None:
        frames = [*self._frames, *_frames_elsewhere()]
        # A module's own frame has all the globals for locals, of which it reads only some.
        variables = [
            dict(frame.f_locals) for frame in frames if frame.f_locals is not frame.f_globals
        ]
        try:
            walk = StaticWalk(self._habits, variables)
            for frame in frames:
                walk.include(frame.f_code, frame.f_globals)
        except CannotKeep:
            return None
        return walk

    def may_write(self, holder: Any) -> bool:
        return self._walk is None or id(holder) in self._walk.places

    def may_assign(self, name: str) -> bool:
        return self._walk is None or name in self._walk.assigned
