"""A check as an assertion."""

from collections.abc import Callable, Collection
from typing import Any

from derivant._check.api import checked
from derivant._check.findings import KINDS
from derivant._check.report import Report
from derivant._util.errors import BadValueError, DerivantError

_CALL = "assert_gradients"


class GradientError(DerivantError, AssertionError):
    """A check did not give "correct"."""


def assert_gradients(
    f: Callable[..., Any], *args: Any, allow: Collection[str] = (), **options: Any
) -> Report:
    """Run `dv.check(f, *args, **options)`, and raise `AssertionError` unless it is "correct".

    Args:
        allow: Kinds of finding that are intended, such as `{"cut"}` for a `detach`. The rest of
            the derivative still has to be shown correct.
    """
    __tracebackhide__ = True
    allowed = {allow} if isinstance(allow, str) else set(allow or ())
    known = [kind for kind in KINDS if kind != "undecided"]
    for kind in allowed - set(known):
        problem = f"allow holds {kind!r}, which is not a kind of finding that can be allowed"
        raise BadValueError._at(_CALL, problem, f"choose among {', '.join(known)}.")
    report = checked(_CALL, f, args, options)
    if objection := report._objection(allowed):
        raise GradientError(objection)
    return report
