"""A device, as every planner sees it: how fast it is, and how much memory it has."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil


class Device(NamedTuple):
    kind: str
    """"cpu", or the platform of an accelerator."""
    name: str
    memory: int | None
    """Bytes, for a device with memory of its own."""
    fuses: bool
    """Whether a compiler fuses neighbouring operations."""
    workers: int = 1
    """How many like it share a chunk loop."""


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


def capacity(device: Device) -> int:
    return device.memory or host_memory()


def default_budget(device: Device) -> int:
    """A share of the total, not of what is free, so that plans do not change from step to step."""
    return capacity(device) // 8


def host_budget(asked: int | None) -> int:
    return host_memory() // 8 if asked is None else asked


@cache
def host_memory() -> int:
    return min([psutil.virtual_memory().total, *control_group_limits(Path("/"))])


def control_group_limits(root: Path) -> Iterator[int]:
    """Linux's limits on this process: that of its own group, and of each group around it."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text("utf-8").splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2 has one hierarchy for all controllers
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for level in group, *group.parents:
            with suppress(OSError, ValueError):  # not mounted in this container, or "max"
                yield int((mount / level / name).read_text("ascii"))
