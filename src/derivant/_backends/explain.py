"""The protocol by which pictures and memory reports see a framework."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from derivant._ir.execution import Execution
from derivant._ir.specs import Array, Spec, is_real
from derivant._util.errors import BadStateError, BadTypeError, BadValueError


@dataclass(frozen=True)
class ExplainRequest:
    """What the user asked to see."""

    call: str
    """The public function's name, for errors."""
    f: Callable[..., Any]
    args: Sequence[Any]
    names: Sequence[str]
    """The name of each argument."""
    reachable: Mapping[str, Any]
    """What `f` and its arguments can reach in Python, by name."""
    positions: tuple[int, ...] | None = None
    """The arguments to differentiate. `None` is every argument and parameter."""
    targets: tuple[Any, ...] = ()
    """Modules and tensors to differentiate."""
    values: bool = False
    """Whether to record each value's numbers."""

    def require_scalar(self, result: Any, spec: Spec | None) -> None:
        """`spec` is `None` if the result is no array."""
        if spec is not None and spec.size == 1 and is_real(spec.dtype):
            return
        error = BadValueError if spec is not None and spec.size != 1 else BadTypeError
        returned = spec or f"a {type(result).__name__}"
        raise error._at(
            self.call,
            f"f returns {returned}, but a gradient needs a real scalar",
            "return the loss alone, or reduce the result, as in lambda *a: f(*a).sum().",
        )

    def needs_values(self, detail: str) -> BadStateError:
        problem = f"shapes alone are not enough: {detail}"
        return BadStateError._at(self.call, problem, "pass real arrays.")

    def nothing_to_differentiate(self) -> BadValueError:
        problem = "there is nothing to differentiate"
        return BadValueError._at(
            self.call, problem, "pass a floating array, and include it in wrt."
        )


@dataclass(frozen=True)
class Footprint:
    """What a memory report is made from."""

    execution: Execution
    plain: Execution
    """Its forward operations are those of an evaluation without derivatives."""
    prunes: bool
    """Whether a checkpoint recomputes, and keeps inputs for, only what the backward pass reads."""
    measured: int | None = None
    """The allocator's peak in bytes, if it was measured."""
    compiled: Callable[[], int | None] = lambda: None
    """Compiles, and gives the peak in bytes that the compiler plans."""


class ExplainBackend(Protocol):
    def recognises(self, leaf: Any) -> bool:
        """Whether this is one of the framework's arrays, shape specs or modules."""

    def traced(self, request: ExplainRequest) -> Execution:
        """The operations of `f` as they are written."""

    def compiled(self, request: ExplainRequest) -> Execution:
        """The operations of `f` as the framework's compiler has them."""

    def gradient(self, request: ExplainRequest) -> Execution:
        """The forward and backward passes of `f`."""

    def footprint(self, request: ExplainRequest, *, measure: bool = True) -> Footprint: ...

    def label(self, array: Array, name: str) -> Array: ...

    def scope(self, name: str) -> AbstractContextManager[Any]: ...

    def array(self, values: Any, dtype: str) -> Array:
        """A native array from NumPy's. Double precision is switched on if `dtype` needs it."""


@runtime_checkable
class TakesLabels(Protocol):
    """A recorder that `dv.label` tells directly: that of a picture, or of a formula."""

    def label(self, array: Array, name: str) -> None: ...


ACTIVE_RECORDERS: dict[int, Any] = {}
"""The active recorder of each thread. If it is empty, labels record nothing."""


def active_recorder() -> Any:
    return ACTIVE_RECORDERS.get(threading.get_ident())


@contextmanager
def recorded_by(recorder: Any) -> Iterator[None]:
    thread, before = threading.get_ident(), active_recorder()
    ACTIVE_RECORDERS[thread] = recorder
    try:
        yield
    finally:
        if before is None:
            del ACTIVE_RECORDERS[thread]
        else:
            ACTIVE_RECORDERS[thread] = before
