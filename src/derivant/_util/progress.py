"""Progress bars for long eager runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LONG_SECONDS = 2.0


@contextmanager
def progress_bar(
    wanted: bool | None, title: str, steps: int, seconds: float
) -> Iterator[Callable[[], None] | None]:
    """Gives the function to call after each step, or `None` if no bar is shown.

    Unless `wanted` decides, a bar is shown on a terminal for a run that is expected to be long.
    """
    if wanted is None:
        wanted = steps > 1 and seconds > _LONG_SECONDS and bool(sys.stderr and sys.stderr.isatty())
    if not wanted or not steps:
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=steps)
        yield lambda: bar.advance(task)
