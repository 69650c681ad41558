"""How fast a device is, for every planner."""

from typing import NamedTuple

from derivant._backends.protocol import Device


class Speeds(NamedTuple):
    """Rough and fixed, so that plans are the same on every run. Only their ratios matter much."""

    flops: float
    cached_bytes: float
    uncached_bytes: float
    cache: float
    """The size of array above which the slower rate applies."""
    launch: float
    """Seconds."""

    @property
    def small_flops(self) -> float:
        """What products of small matrices reach."""
        return self.flops / 3


def speeds(device: Device) -> Speeds:
    if device.kind == "cpu":
        return Speeds(1.2e11, 3e10, 6e9, 2.5e6, 3e-6 if device.fuses else 1.5e-5)
    return Speeds(3e13, 2e12, 1.5e12, 2e7, 5e-6 if device.fuses else 2e-5)
