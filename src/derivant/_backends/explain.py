"""The protocol by which pictures and memory reports see a framework."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol, runtime_checkable

from derivant._ir.execution import Execution, Region
from derivant._ir.specs import Array, Spec, is_real
from derivant._util.errors import BadStateError, BadTypeError, BadValueError
from derivant._util.source import Line, is_users

SpecOrNone = Callable[[Any], Spec | None]
"""Gives `None` for what is no array."""


class StepError(BadValueError):
    """`f` was to give a loss, but is a whole training step."""


def _is_real_scalar(spec: Spec | None) -> bool:
    return spec is not None and spec.size == 1 and is_real(spec.dtype)


def loss_in(result: Any, spec_of: SpecOrNone) -> Array | None:
    """The real scalar that is the result, or its `loss`, or the first item of `(loss, aux)`."""
    if spec_of(result) is not None:
        loss = result
    elif isinstance(result, Mapping):
        loss = result.get("loss")
    elif hasattr(result, "loss"):
        loss = result.loss
    else:
        loss = result[0] if isinstance(result, tuple | list) and result else None
    return loss if _is_real_scalar(spec_of(loss)) else None


def _subscript_of_scalar(result: Any, spec_of: SpecOrNone) -> Any:
    if not isinstance(result, Mapping | tuple | list):
        return None
    items = result.items() if isinstance(result, Mapping) else enumerate(result)
    return next((key for key, item in items if _is_real_scalar(spec_of(item))), None)


@dataclass(frozen=True)
class ExplainRequest:
    """What the user asked to see."""

    call: str
    """The public function's name, for errors."""
    f: Callable[..., Any]
    args: Sequence[Any]
    """The positional arguments, and then the values of the keyword arguments."""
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
    keywords: tuple[str, ...] = ()
    """The names by which the last of `args` are passed."""

    def apply(self, args: Sequence[Any]) -> Any:
        """Call `f`, with stand-ins for `self.args`."""
        count = len(args) - len(self.keywords)
        return self.f(*args[:count], **dict(zip(self.keywords, args[count:], strict=True)))

    def require_loss(self, result: Any, spec_of: SpecOrNone) -> Array:
        """What `loss_in` finds. The error says how to get a loss from any other result."""
        if (loss := loss_in(result, spec_of)) is not None:
            return loss
        spec, kind = spec_of(result), type(result).__name__
        fix = "return the loss, or (loss, aux), or an object with a .loss."
        if spec is not None:
            fix = "reduce the result to a loss, as in lambda *a: f(*a).sum()."
        elif hasattr(result, "loss") and result.loss is None:
            kind += " whose loss is None"
            fix = f"give the model its targets, as in {self.call}(model, **batch, labels=labels)."
        elif (subscript := _subscript_of_scalar(result, spec_of)) is not None:
            fix = f"pick out the loss, as in lambda *a, **k: f(*a, **k)[{subscript!r}]."
        error = BadValueError if spec is not None and spec.size != 1 else BadTypeError
        problem = f"f returns {spec or f'a {kind}'}, but a gradient needs a real scalar"
        raise error._at(self.call, problem, fix)

    def needs_values(self, detail: str, fix: str = "pass real arrays.") -> BadStateError:
        return BadStateError._at(self.call, f"shapes alone are not enough: {detail}", fix)

    def not_a_loss(self) -> "StepError":
        return StepError._at(
            self.call,
            "f is a training step, which runs its own backward pass",
            "pass the function that gives the loss, or give the whole step to dv.memory.",
        )

    def refuse_wrt_of_step(self) -> None:
        if self.positions is not None:
            problem = "wrt is given, but f is a training step, which chooses what it differentiates"
            raise BadValueError._at(self.call, problem, "leave wrt out.")

    def nothing_to_differentiate(self) -> BadValueError:
        problem = "there is nothing to differentiate"
        return BadValueError._at(
            self.call, problem, "pass a floating array, and include it in wrt."
        )


def running_lines(innermost: Line | None, entry: CodeType) -> tuple[Line, ...]:
    """The user's lines on the stack, outermost first, in the frames that `entry` has called."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while innermost is not None and frame is not None and frame.f_code is not entry:
        if is_users(frame.f_code.co_filename, innermost.file):
            lines.append(Line(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(lines))


class Wrapped(NamedTuple):
    """What one checkpoint is put round."""

    regions: tuple[Region, ...]
    """They follow each other."""
    is_body: bool = False
    """Whether it is put round the body of the one region, a scan."""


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
    compiled: Callable[[Sequence[Wrapped]], int | None] = lambda checkpoints: None
    """Compiles with these checkpoints added, and gives the peak that the compiler plans."""


class ExplainBackend(Protocol):
    def recognises(self, leaf: Any) -> bool:
        """Whether this is one of the framework's arrays, shape specs or modules."""

    def traced(self, request: ExplainRequest) -> Execution:
        """The operations of `f` as they are written."""

    def compiled(self, request: ExplainRequest) -> Execution:
        """The operations of `f` as the framework's compiler has them."""

    def gradient(self, request: ExplainRequest) -> Execution:
        """The forward and backward passes of `f`."""

    def footprint(self, request: ExplainRequest, *, measure: bool = True) -> Footprint:
        """That of the gradient of `f`, or of `f` itself if it is a training step."""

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
