"""`derivant explain`: one page with the graph, the memory report and the gradient check."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from derivant._check.api import check
from derivant._check.findings import KINDS
from derivant._check.report import Report
from derivant._cli.inputs import UsageError
from derivant._explain.api import graph, memory
from derivant._explain.picture import RECOGNISERS, Picture
from derivant._explain.rows import FaultMark
from derivant._util.files import Output
from derivant._util.source import Line
from derivant._util.text import described, for_stdout, printable

_BROKEN_BACKWARD = ("size", "shape", "dtype", "device", "raises")
"""The kinds of finding that can stop a backward pass."""
_STEP_IS_NOT_CHECKED = (
    "No gradient check: this is a whole training step, and the check needs the loss. "
    "Give derivant check a function that returns the loss and runs no backward pass."
)


def page_at(name: str, force: bool) -> Output:
    """Refuses a bad destination before the user's function runs."""
    if not name.lower().endswith(".html"):
        raise UsageError(f"the page is HTML, but {name!r} does not end in .html")
    return Output("derivant explain", Path(name), RECOGNISERS["html"], force, "--force")


def run(
    f: Callable[..., Any], args: Sequence[Any], wrt: list[int] | None, output: Output, name: str
) -> None:
    picture, check_text, memory_text = _contents(f, args, wrt)
    sections = {"Gradient check": check_text, "Memory": memory_text}
    output.write(picture._content("html", sections=sections))
    print(*map(for_stdout, sections.values()), f"Wrote {printable(name)}", sep="\n\n")


def _contents(
    f: Callable[..., Any], args: Sequence[Any], wrt: list[int] | None
) -> tuple[Picture, str, str]:
    """The graph, the text of the gradient check, and that of the memory report."""
    try:
        usage = memory(f, *args, wrt=wrt)
    except Exception as error:  # a rule of the user's may raise anything
        report = _report_on_broken_backward(f, args, wrt)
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
    report = check(f, *args, wrt=wrt)
    picture = Picture(execution, f"Gradient of {usage._title}", gradient=True, marks=_marks(report))
    return picture, repr(report), repr(usage)


def _report_on_broken_backward(
    f: Callable[..., Any], args: Sequence[Any], wrt: list[int] | None
) -> Report | None:
    """`None` if the check does not show why the gradient could not be recorded."""
    try:
        report = check(f, *args, wrt=wrt)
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
        FaultMark(finding.op, Line(finding.file, finding.line), KINDS[finding.kind])
        for finding in report.findings
        if finding.op and finding.file and finding.line
    ]
