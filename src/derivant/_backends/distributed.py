"""Devices or processes that share chunk loops, and the sharded arrays that they hold."""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol, TypeVar

import numpy as np

from derivant._ir.specs import Array
from derivant._util.errors import BadValueError
from derivant._util.text import described

_TEXT_BYTES = 300


class DisagreementError(BadValueError):
    """Every process raises it at the same step."""


class DeviceGroup(Protocol):
    @property
    def size(self) -> int: ...

    def placed(self, arrays: Sequence[Array]) -> list[Array]:
        """Where the group can read them. What is there already stays as it is."""

    def gathered(self, message: Any) -> Any:
        """A row for each process, from a NumPy vector of bytes that has one length for all."""

    def digest(self, arrays: Sequence[Array]) -> list[float]:
        """Two numbers that differ if the values do, where processes hold copies."""


def _exchange(device_group: DeviceGroup, text: str, **numbers: Any) -> list[dict[str, Any]]:
    if len(whole := text.encode(errors="replace")) > _TEXT_BYTES:
        text = f"{whole[:_TEXT_BYTES].decode(errors='ignore')}… ({zlib.crc32(whole):x})"
    message = json.dumps({"text": text, **numbers}).encode().ljust(7 * _TEXT_BYTES)
    return [
        json.loads(row.tobytes()) for row in device_group.gathered(np.frombuffer(message, np.uint8))
    ]


def agree(
    device_group: DeviceGroup,
    call: str,
    about: str,
    facts: str,
    digest: Sequence[float] = (),
    budget: int = 0,
) -> int:
    """Raises on every process unless all say the same. Gives the least of their budgets."""
    messages = _exchange(device_group, facts, digest=list(digest), budget=budget)
    for rank, message in enumerate(messages):
        if "failed" in message:
            problem = f"rank {rank} failed with {message['text']}"
            raise DisagreementError._at(call, problem, "see that rank's error.")
    first, fix = messages[0], "give every rank the same f and x, or leave devices out."
    for rank, message in enumerate(messages):
        if message["text"] != first["text"]:
            told = f"rank 0 has {first['text']}, and rank {rank} has {message['text']}"
            raise DisagreementError._at(call, f"the ranks disagree about {about}: {told}", fix)
        scale = np.nan_to_num(np.abs(first["digest"])).max(initial=0)
        if not np.allclose(message["digest"], first["digest"], 0, 1e-4 * scale, equal_nan=True):
            problem = f"ranks 0 and {rank} disagree about the values of {about}"
            raise DisagreementError._at(call, problem, fix)
    return min(message["budget"] for message in messages)


@contextmanager
def announcing(device_group: DeviceGroup | None) -> Iterator[None]:
    """A process that fails tells the others, which would otherwise wait for it at `agree`."""
    try:
        yield
    except Exception as error:  # whatever it is, it goes on once the others have been told
        if device_group is not None and not isinstance(error, DisagreementError):
            _exchange(device_group, described(error), failed=True)
        raise


T = TypeVar("T")


class ShardingAdapter:
    """This one changes nothing."""

    @property
    def has_types(self) -> bool:
        """Whether the user's arrays carry their sharding in their types."""
        return False

    def ours(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function of ours on the user's arrays, and give the user its result."""
        given = self.inward(args)
        with self.inside():
            result = function(*given)
        return self.outward(result)

    def inside(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def inward(self, tree: T) -> T:
        return tree

    def outward(self, tree: T) -> T:
        return tree

    def theirs(self, function: Callable[[Sequence[Array]], T], inputs: Sequence[Array]) -> T:
        """From inside, call the user's function at a point like x."""
        return function(inputs)
