"""What a check can find, and the ways in which a run of the user's code can fail."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from derivant._check.coordinates import Direction, Place
from derivant._check.differences import Vector
from derivant._util.errors import BadValueError

VERDICTS = ("wrong", "nonfinite", "nonsmooth", "undecided")
"""Those other than "correct", the gravest first."""

MISMATCHES = ("rule", "built-in", "hook", "cut", "mismatch")
"""A wrong derivative, by its cause. The last is for when no single operation is at fault."""
PROPERTIES = ("determinism", "linearity", "undefined", "vmap", "strides", "modes")
KINDS = {
    **dict.fromkeys((*MISMATCHES, *PROPERTIES), "wrong"),
    **dict.fromkeys(("size", "shape", "dtype", "device", "raises", "value"), "wrong"),
    "nonfinite": "nonfinite",
    "kink": "nonsmooth",
    "jump": "nonsmooth",
    "constraint": "undecided",
    "undecided": "undecided",
}
"""The verdict for each kind of finding."""


VMAP_OVER_INPUTS, STRIDED_INPUTS = "vmap over inputs", "non-contiguous inputs"
"""Trials that a sound f may refuse, and that no option of the frameworks' checkers asks for."""


class Mode(Enum):
    REVERSE = "reverse"
    FORWARD = "forward"


@dataclass(frozen=True)
class Finding:
    """One thing that is amiss. A field that does not apply is `None`.

    Attributes:
        kind: What sort of thing, as listed in the manual and accepted by `allow=`.
        message: The same in words.
        mode: The derivative concerned, such as "reverse mode" or "forward over reverse".
        op, file, line: The operation at fault, and where it was called.
        input, index: The input, and the entry of it.
        output, output_index: The output, and the entry of it.
        analytic, numeric, error: The derivative of that output entry in that input entry by the
            rule, the same by differences or by the reference, and the error bar of the second.
            Without `output_index`, they are that entry of the gradient for a random cotangent.
            Without `index`, they are the same along a random direction.
        slopes: At a kink, the slopes on the left and on the right.
        hint: The likely slip, or what to do.
    """

    kind: str
    message: str
    mode: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    input: str | None = None
    index: tuple[int, ...] | None = None
    output: str | None = None
    output_index: tuple[int, ...] | None = None
    analytic: complex | None = None
    numeric: complex | None = None
    error: float | None = None
    slopes: tuple[float, float] | None = None
    hint: str | None = None


@dataclass(frozen=True)
class RelativeError:
    """How far the derivative in one input is from the reference's in float64, by their norms.

    Attributes:
        input, mode: As in a `Finding`.
        error: That of f.
        reference_error: The reference's own, at the precision of f. `None` if it does not compute
            at that precision.
        allowed: A larger error is not correct. Nor need a smaller one be, if it is a common
            factor or lies in a few entries.
    """

    input: str
    mode: str
    error: float
    reference_error: float | None
    allowed: float


class Excerpt(NamedTuple):
    """A part of the Jacobian, by the rule and by differences."""

    rows: list[Place]
    columns: list[Place]
    analytic: Vector
    numeric: Vector
    wrong: Vector


@dataclass(frozen=True)
class Fault:
    """A finding, with what it takes to look for its cause."""

    finding: Finding
    mode: Mode | None = None
    leaf: int | None = None
    """The position of the input at fault."""
    cotangent: Vector = None
    direction: Direction | None = None
    """With `cotangent`, it gives a number ⟨cotangent, J direction⟩ that shows the fault."""
    excerpt: Excerpt | None = None
    cause: Exception | None = None
    culprit: str | None = None
    """The operation at fault and its place, in words."""
    relative_error: float | None = None
    """Against the reference, if that showed the fault."""


@dataclass
class Outcome:
    """What one stage of a check found."""

    faults: list[Fault] = field(default_factory=list)
    sensitivity: float = 0.0
    doubts: list[str] = field(default_factory=list)
    """Why the derivative cannot be called correct, even leaving the faults aside."""
    tested: list[str] = field(default_factory=list)
    skipped: dict[str, Exception] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    errors: list[RelativeError] = field(default_factory=list)
    unresolved: bool = False
    """Whether a doubt comes of noise or bad conditioning, which one operation may cause."""
    cuts_are_judged: bool = False
    """Whether the gradient cuts were held constant, so that none is behind a mismatch."""

    def absorb(self, other: "Outcome") -> None:
        self.faults += other.faults
        self.sensitivity = max(self.sensitivity, other.sensitivity)
        self.doubts += other.doubts
        self.tested += other.tested
        self.skipped = other.skipped | self.skipped
        self.notes += other.notes
        self.errors += other.errors
        self.unresolved |= other.unresolved
        self.cuts_are_judged |= other.cuts_are_judged

    def has(self, *kinds: str) -> bool:
        return any(fault.finding.kind in kinds for fault in self.faults)


class RunError(Exception):
    """The user's code raised, or gave a result that cannot be read.

    A check often expects that, as outside the domain of f. Its stages catch only this, so that a
    bug of ours is not taken for a failure of the user's code.
    """

    def __init__(self, cause: Exception) -> None:
        super().__init__(cause)
        self.cause = cause


class MalformedError(Exception):
    """A rule's result is not like the array that it belongs to. `kind` is that of a finding."""

    def __init__(self, kind: str, message: str, name: str | None = None) -> None:
        super().__init__(message)
        self.kind, self.name = kind, name


class ShapeChangedError(BadValueError):
    """f's result has another structure at a nearby point."""
