"""What Jacobians, Hessians and Laplacians need of a framework."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from derivant._backends.arrays import Arrays
from derivant._backends.distributed import DeviceGroup, ShardingAdapter
from derivant._ir.derivative import Derivative, Reason
from derivant._ir.graph import Graph
from derivant._ir.specs import Array
from derivant._util.source import Line

Traced = Callable[[Sequence[Array]], tuple[Sequence[Array], Any]]
"""From real arrays to real arrays and anything else."""


class RecordingChangedError(Exception):
    """Deferred slots do not belong to the derivative that was expected.

    What was planned for it is void. Start again from `Linearization.recorded()`.
    """


@dataclass(frozen=True, eq=False)
class Linearization:
    """A function's outputs at one point, and its derivative there as the framework defines it."""

    arrays: Arrays
    outputs: Sequence[Array]
    aux: Any
    derivative: Derivative | None
    """Reading it records nothing. If the slots were deferred, it may lack source lines."""
    slots: Sequence[Array]
    """The live arrays that `derivative` reads. While `deferred`, only their count is free."""
    obstacle: Reason | None = None
    """Why `derivative` must not be run in place of the framework's own backward pass."""
    linear: bool = False
    """Whether the backward pass is linear by construction, whatever the recording shows."""
    forward: bool = False
    """Whether `derivative` maps input tangents to outputs, for want of a reverse mode."""
    pull: Callable[[Sequence[Array]], Sequence[Array]] | None = None
    """The framework's backward pass on stacked cotangents, where `derivative` cannot serve."""
    deferrable: bool = False
    """Whether its slots are deferred, or will be when the same function next runs."""
    derives_slots: bool = False
    """Whether deferred slots follow from what the forward pass has saved, with no recording."""
    copied_bytes: int = 0
    """Of the copies that show whether the point still stands."""
    extra_bytes: int = 0
    """What the slots hold, once recorded, beyond what the forward pass keeps for its gradient."""
    scratch_bytes: int = 0
    """About what else it takes to record the slots, and is freed again at once."""

    @property
    def deferred(self) -> bool:
        """Whether reading a slot would first compute them all, perhaps by a recording.

        Reading `graph` may record too. Either may then raise `RecordingChangedError`.
        """
        return False

    def builds_graph(self) -> bool:
        """Whether a result that is computed now from deferred slots will carry a graph."""
        return False

    def recorded(self) -> "Linearization":
        """The same, with nothing deferred, and with the derivative that its slots belong to."""
        return self

    @property
    def graph(self) -> Graph | None:
        """With source lines."""
        return None if self.derivative is None else self.derivative.graph

    def session(
        self, call: str, vector: Sequence[Array] = ()
    ) -> AbstractContextManager[Callable[[Array], Array]]:
        """Check that the point still stands, and set up the framework for a computation.

        `vector` is what else the computation reads. Gives the function that each result must
        pass through as the last thing done to it in the session.
        """
        return nullcontext(lambda result: result)


class Replay(NamedTuple):
    """One run of a function, as another that has no effects, and that can be traced into terms."""

    function: Callable[..., Sequence[Array]]
    """Takes the inputs, and then the state."""
    state: Sequence[Array]
    key: Hashable = None
    """Equal for equal functions. `None` if only their terms can tell."""
    numbers: Mapping[int, float] = MappingProxyType({})
    """By position in the state, the arrays that stand for Python's numbers, which it takes too."""
    anchors: Sequence[Array] = ()
    """What the run's own outputs can be differentiated in, if an enclosing trace can use that."""
    line: Callable[[], Line | None] | None = None
    """See `TraceOptions.line`."""


class Trace(NamedTuple):
    """One run of a function, from which higher derivatives can be had in several ways."""

    again: Callable[[Sequence[Array], Sequence[Array]], tuple[Sequence[Array], Any]]
    """`again(inputs, closure)` stands in for the function, at the same point."""
    linearize: Callable[[Traced, Sequence[Array]], Linearization]
    """For functions that call `again`, or this."""
    closure: Sequence[Array] = ()
    """The arrays that a traced function closes over."""
    forward: Linearization | None = None
    """Its `derivative` is the forward graph of all that depends on the inputs."""
    obstacle: str = ""
    """Why there is no forward graph that determines the derivatives."""
    symmetric: bool = False
    """Whether it stops no gradient and has no custom rule, so that its Hessian is symmetric."""
    ran: bool = True
    """Whether the function has run to its end."""
    condition: Array | None = None
    """If given, `forward` counts only where this is true and its result is finite."""
    replay: Replay | None = None
    """If there is none, `obstacle` says why."""


class OperatorBackend(Protocol):
    def sharding_adapter(
        self, point: Sequence[Array], batch: int | None, call: str
    ) -> ShardingAdapter: ...

    def device_group(self, devices: Any, leaves: Sequence[Any], call: str) -> DeviceGroup:
        """`leaves` are those of x, from whose device messages are sent."""

    def linearize(
        self, function: Traced, inputs: Sequence[Array], call: str
    ) -> Callable[[], Linearization]:
        """Run `function` once. The result records its derivative, and may be called again."""

    def trace(self, function: Traced, inputs: Sequence[Array], call: str) -> Trace: ...
