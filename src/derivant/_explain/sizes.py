"""The measurements that the drawings and the page share."""

from typing import NamedTuple


class Sizes(NamedTuple):
    """In points."""

    width: int = 372
    """Of a node."""
    height: int = 32
    gap: int = 10
    """Between rows."""
    middle: int = 84
    """Between the forward and the backward column."""
    lane: int = 7
    """Between links that run beside a column."""
    inset: int = 5
    """Between a frame and what is in it."""
    header: int = 19
    """The height of a frame's title."""
    margin: int = 10
    top: int = 52
    """Where the first row starts, below the headings."""
    indent: int = 22
    """Before a node's text. The sign that opens it and the link to its neighbour are there."""
    padding: int = 8
    """After a node's text."""

    @property
    def pitch(self) -> int:
        return self.height + self.gap


PLAIN, WITH_NUMBERS = Sizes(), Sizes(height=45)
