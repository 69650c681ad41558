"""Hiding, in this thread, the warnings that are about our own use of `vmap` and forward mode."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from derivant._util.override import Override

_FILTERS = Override(warnings, "filters")
_IGNORED = (
    "ignore",
    re.compile("There is a performance drop|`torch.jit.script` is dep"),
    Warning,
    None,
    0,
)


def _ignoring(module: Any, name: str, filters: list[Any]) -> list[Any]:
    return filters if _IGNORED in filters else [_IGNORED, *filters]


@contextmanager
def quiet() -> Iterator[None]:
    """`catch_warnings` would swap the filters of every thread."""
    try:
        with _FILTERS.reading(_ignoring):
            yield
    finally:
        # A `catch_warnings` inside stores the list that it was given.
        if _IGNORED in (filters := vars(warnings)["filters"]):
            filters.remove(_IGNORED)
