"""What a check is asked to do."""

from dataclasses import dataclass
from typing import Any

from derivant._check.findings import PROPERTIES, Mode


@dataclass(frozen=True)
class Options:
    call: str = "dv.check"
    seed: int = 0
    orders: range = range(1, 2)
    modes: tuple[Mode, ...] = tuple(Mode)
    inner_modes: tuple[Mode, ...] = tuple(Mode)
    """Those of the derivatives that are differentiated again."""
    properties: frozenset[str] = frozenset({*PROPERTIES, "forward vmap"})
    explain: bool = True
    """Whether to find the entry and the operation behind a fault."""

    # The drop-ins' own ways.
    atol: float = 0.0
    rtol: float = 0.0
    jitter: float = 0.0
    masked: bool = True
    tracked_outputs_only: bool = False
    cotangents: tuple[Any, ...] | None = None
    """Those at which the backward pass is differentiated, in place of random ones."""
