"""Showing that a framework's private interface still works, before a feature relies on it."""

import threading
from collections.abc import Callable
from functools import partial

from derivant._util.errors import UnsupportedVersionError
from derivant._util.text import described

_one_probe = threading.Lock()
"""A probe is the first to use its hook, and sets it up, which must happen only once."""


class SelfTest:
    """A probe runs once, on a thread of its own, where none of the caller's modes are active."""

    def __init__(self, framework: str, purpose: str, probe: Callable[[], bool]) -> None:
        """`framework` has its version. `purpose` ends the sentence "Derivant cannot ..."."""
        self._framework, self._purpose, self._probe = framework, purpose, probe
        self._failure: str | None = None
        """Empty once the probe has passed."""

    def _test(self) -> None:
        try:
            self._failure = "" if self._probe() else "its self-test failed"
        except Exception as error:  # an interface that has moved may fail in any way
            self._failure = f"its self-test raised {described(error)}"

    def works(self) -> bool:
        if self._failure is None:
            with _one_probe:
                thread = threading.Thread(target=self._test, name="derivant self-test")
                thread.start()
                thread.join()
        return self._failure == ""

    @property
    def problem(self) -> str:
        return f"on {self._framework}, Derivant cannot {self._purpose} ({self._failure})"

    def require(self, call: str) -> None:
        if not self.works():
            raise unsupported(call, self.problem)


def probes_of(framework: str) -> Callable[[str], Callable[[Callable[[], bool]], SelfTest]]:
    """Gives a decorator that takes a purpose, and makes a `SelfTest` of a probe."""
    return lambda purpose: partial(SelfTest, framework, purpose)


def unsupported(call: str, problem: str) -> UnsupportedVersionError:
    fix = "upgrade Derivant, or install a version of the framework that it declares (`pip check`)."
    return UnsupportedVersionError._at(call, problem, fix)
