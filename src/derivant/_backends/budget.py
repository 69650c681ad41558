"""Reading `memory=`, and finding how much memory there is."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from numbers import Real
from pathlib import Path, PurePosixPath

import psutil

from derivant._backends.protocol import Device
from derivant._errors import BadValueError

_AMOUNT = re.compile(
    r"\s*((?:\d[\d_]*\.?\d*|\.\d+)(?:e\d+)?)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE
)


def parse_budget(memory: object, call: str, name: str = "memory") -> int | None:
    if memory is None:
        return None
    amount = math.nan
    if isinstance(memory, Real) and not isinstance(memory, bool):
        amount = float(memory)
    elif isinstance(memory, str) and (match := _AMOUNT.fullmatch(memory)):
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        amount = float(number.replace("_", "")) * (1024 if binary else 1000) ** power
    if not 0 <= amount < math.inf:
        raise BadValueError._at(
            call,
            f"cannot read {name}={memory!r} as an amount of memory",
            'give a number of bytes, or a string such as "512MB" or "2GiB".',
        )
    return int(amount)


def capacity(device: Device) -> int:
    return device.memory or _host_memory()


def default_budget(device: Device) -> int:
    """A share of the total, not of what is free, so that plans do not change from step to step."""
    return capacity(device) // 8


def host_budget(asked: int | None) -> int:
    return _host_memory() // 8 if asked is None else asked


@cache
def _host_memory() -> int:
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
