"""`derivant explain`: one page with the graph, the memory report and the gradient check."""

import re
from collections.abc import Callable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any

from derivant._backends import imported
from derivant._check.api import check
from derivant._check.findings import KINDS, Finding
from derivant._check.report import Report
from derivant._cli.inputs import UsageError
from derivant._explain.api import graph, memory
from derivant._explain.memory import Memory
from derivant._explain.picture import RECOGNISERS, Picture
from derivant._explain.rows import FaultMark
from derivant._ir.specs import is_inexact, is_real
from derivant._util.arguments import function_name
from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.files import Output
from derivant._util.source import Line
from derivant._util.text import described, for_stdout, printable

_BROKEN_BACKWARD = ("size", "shape", "dtype", "device", "raises")
"""The kinds of finding that can stop a backward pass."""
_STEP_IS_NOT_CHECKED = (
    "No gradient check: this is a whole training step, and the check needs the loss. "
    "Give derivant check a function that returns the loss and runs no backward pass."
)
_NEEDS_SCALAR = "a gradient needs a real scalar"
"""What `memory` says of a function that returns no loss."""
_IS_OF_SUM = (
    "The result is no real scalar, so the graph and this report are of the sum of its entries. "
    "The check is of the whole result.\n\n"
)


def page_at(name: str, force: bool) -> Output:
    """Refuses a bad destination before the user's function runs."""
    if not name.lower().endswith(".html"):
        raise UsageError(f"the page is HTML, but {name!r} does not end in .html")
    return Output("derivant explain", Path(name), RECOGNISERS["html"], force, "--force")


def run(
    f: Callable[..., Any],
    args: Sequence[Any],
    wrt: list[int] | None,
    reference: Callable[..., Any] | None,
    output: Output,
    name: str,
) -> None:
    checked = partial(check, f, *args, wrt=wrt, reference=reference)
    picture, check_text, memory_text = _contents(f, args, wrt, checked)
    sections = {"Gradient check": check_text, "Memory": memory_text}
    output.write(picture._content("html", sections=sections))
    print(*map(for_stdout, sections.values()), f"Wrote {printable(name)}", sep="\n\n")


def _contents(
    f: Callable[..., Any], args: Sequence[Any], wrt: list[int] | None, checked: Callable[[], Report]
) -> tuple[Picture, str, str]:
    """The graph, the text of the gradient check, and that of the memory report."""
    try:
        usage, note = _memory(f, args, wrt)
    except Exception as error:  # a rule of the user's may raise anything
        report = _report_on_broken_backward(checked)
        if report is None:
            raise
        forward = graph(f, *map(_tracked, args))
        title = f"{forward._title}, forward only"
        picture = Picture(forward._execution, title, gradient=False, marks=_marks(report))
        memory_text = printable(f"No memory report: the gradient stopped at {described(error)}")
        return picture, repr(report), memory_text
    execution = usage._footprint.execution
    if usage.is_step:
        picture = Picture(execution, f"One step of {usage._title}", gradient=True)
        return picture, _STEP_IS_NOT_CHECKED, repr(usage)
    report = checked()
    picture = Picture(execution, f"Gradient of {usage._title}", gradient=True, marks=_marks(report))
    return picture, repr(report), note + repr(usage)


def _memory(
    f: Callable[..., Any], args: Sequence[Any], wrt: list[int] | None
) -> tuple[Memory, str]:
    """That of `f` or, if it returns no loss, of its sum, with a note that says so."""
    try:
        return memory(f, *args, wrt=wrt), ""
    except (BadTypeError, BadValueError) as error:
        if _NEEDS_SCALAR not in str(error):
            raise
    return memory(_summed(f), *args, wrt=wrt), _IS_OF_SUM


def _summed(f: Callable[..., Any]) -> Callable[..., Any]:
    """A result without floating arrays is left as it is, for `memory` to refuse."""

    @wraps(getattr(f, "forward", f), updated=())
    def total(*args: Any) -> Any:
        result = f(*args)
        sums = [
            y.sum() if is_real(backend.spec(y).dtype) else y.sum().real
            for backend in imported()
            for y in backend.flatten(result)[0]
            if backend.owns(y) and is_inexact(backend.spec(y).dtype)
        ]
        return sum(sums[1:], sums[0]) if sums else result

    total.__name__ = total.__qualname__ = f"the sum of {function_name(f)}"
    return total


def _report_on_broken_backward(checked: Callable[[], Report]) -> Report | None:
    """`None` if the check does not show why the gradient could not be recorded."""
    try:
        report = checked()
    except Exception:  # f itself fails, and the first error says so
        return None
    return report if any(finding.kind in _BROKEN_BACKWARD for finding in report.findings) else None


def _tracked(array: Any) -> Any:
    """PyTorch refuses a hook on a tensor that needs no gradient."""
    if hasattr(array, "requires_grad_") and (array.is_floating_point() or array.is_complex()):
        return array.detach().requires_grad_()
    return array


def _marks(report: Report) -> list[FaultMark]:
    return [
        FaultMark(finding.op, line, KINDS[finding.kind])
        for finding in report.findings
        if finding.op and (line := _line_of(finding, report))
    ]


def _line_of(finding: Finding, report: Report) -> Line | None:
    """If the rule at fault is `f` itself, no line calls it, and the report gives its definition."""
    if finding.file and finding.line:
        return Line(finding.file, finding.line)
    place = re.search(rf"`{re.escape(str(finding.op))}`, defined at (.+):(\d+)", repr(report))
    return Line(place[1], int(place[2])) if place else None
