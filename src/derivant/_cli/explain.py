"""`derivant explain`: one page with the graph, the memory report and the gradient check."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from derivant._check.api import check
from derivant._cli.inputs import UsageError
from derivant._explain.api import memory
from derivant._explain.picture import RECOGNISERS, Picture
from derivant._util.files import Output
from derivant._util.text import printable


def page_at(name: str, force: bool) -> Output:
    """Refuses a bad destination before the user's function runs."""
    if not name.lower().endswith(".html"):
        raise UsageError(f"the page is HTML, but {name!r} does not end in .html")
    return Output("derivant explain", Path(name), RECOGNISERS["html"], force, "--force")


def run(
    f: Callable[..., Any], args: Sequence[Any], wrt: list[int] | None, output: Output, name: str
) -> None:
    usage = memory(f, *args, wrt=wrt)
    report = check(f, *args, wrt=wrt)
    picture = Picture(usage._footprint.execution, f"Gradient of {usage._title}", gradient=True)
    sections = {"Gradient check": repr(report), "Memory": repr(usage)}
    output.write(picture._content("html", sections=sections))
    print(report, usage, f"Wrote {printable(name)}", sep="\n\n")
