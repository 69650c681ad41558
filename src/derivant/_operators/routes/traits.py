"""What each route is like. The rest of the library asks for these traits, never for a name."""

from typing import NamedTuple


class Route(NamedTuple):
    name: str
    handicap: float
    """Multiplies its predicted time. In a near tie, the route that is predicted best should win."""
    native: bool = False
    """Whether it runs the framework's own derivative, and so has only the recorded mode."""
    streams: bool = False
    """Whether it runs the linear program on unit vectors, through any step that has no rule."""
    expands: bool = False
    """Whether its terms are products of factors, which can cancel or overflow."""
    uses_pattern: bool = False
    """Whether it needs the sparsity pattern, and so the values of any indices."""
    uses_jets: bool = False
    """Whether it reads the forward graph, and not the recorded derivative."""

    @property
    def is_plain(self) -> bool:
        """Whether it only sums blocks of the matrix, so that other routes can fall back to it."""
        return not (self.expands or self.uses_pattern or self.uses_jets)


STREAM = Route("stream", 1.0, streams=True)
CONTRACT = Route("contract", 1.1, streams=True, expands=True)
COLOUR = Route("colour", 1.2, uses_pattern=True)
LAPLACIAN = Route("laplacian", 1.0, uses_jets=True)
LOOP = Route("loop", 1.05, native=True)

ROUTES = (STREAM, CONTRACT, COLOUR, LAPLACIAN, LOOP)
"""In the order in which a plan lists them."""
