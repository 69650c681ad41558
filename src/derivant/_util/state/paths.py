"""The names of places in the state, as the user would spell them."""

from collections.abc import Sequence
from typing import Any

NO_PARENT = -1
_INNER_DICTS = ("._modules", "._parameters", "._buffers")
"""A module shows what these hold as its own attributes."""


def path_of(origins: Sequence[tuple[int, Any]], place: int, roots: Sequence[str]) -> str:
    """`origins` has each place's parent and label: an attribute, `(key,)`, or a root's number."""
    path = ""
    parent, label = origins[place]
    while parent != NO_PARENT:
        if isinstance(label, str):
            path = label + path
        elif origins[parent][1] in _INNER_DICTS:
            path, parent = f".{label[0]}{path}", origins[parent][0]
        else:
            path = f"[{label[0]!r}]{path}"
        parent, label = origins[parent]
    if isinstance(label, int):
        label = roots[label] if label < len(roots) else "an argument"
    return label + path
