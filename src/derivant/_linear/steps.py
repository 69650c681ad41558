"""The steps of a linear program: the few linear meanings that every operation lowers to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, TypeAlias

from derivant._ir.axes import Labels
from derivant._ir.specs import Array, Shape
from derivant._linear.constants import Constant
from derivant._linear.reach import Nested, Reach

NativeCall: TypeAlias = Callable[
    [Any, Sequence[Array], Sequence[Array], Sequence[Shape]], Sequence[Array]
]
"""`call(backend, inputs, constants, output_shapes)`."""


class Position(NamedTuple):
    """Where the samples lie in an array: along `axis`, `inner` entries apart."""

    axis: int
    inner: int

    def stride(self, shape: Sequence[int]) -> int:
        """The entries from one sample to the next."""
        return self.inner * prod(shape[self.axis + 1 :])


Places: TypeAlias = tuple[tuple[Position, ...], tuple[Position, ...]]
"""Where the samples lie in each input of a step, and in each output."""


class Use(NamedTuple):
    """A constant as a step reads it. With `samples`, each sample reads its own part."""

    constant: Constant
    samples: Position | None = None


@dataclass(frozen=True, eq=False)
class Step:
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    origin: int | None
    """The node that this step was lowered from."""

    @property
    def uses(self) -> tuple[Use, ...]:
        return ()

    def adjoint(self, position: int) -> "Step | None":
        """The step that takes the output's adjoint to that of input `position`.

        The caller fills in its inputs and outputs. `None` is the identity.
        """
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Add(Step):
    """The sum of values of one shape."""

    def adjoint(self, position: int) -> None:
        return None


@dataclass(frozen=True, eq=False)
class Reshape(Step):
    def adjoint(self, position: int) -> Step:
        return self


@dataclass(frozen=True, eq=False)
class Slice(Step):
    axis: int
    start: int

    def adjoint(self, position: int) -> Step:
        return Join((), (), self.origin, self.axis, (self.start,))


@dataclass(frozen=True, eq=False)
class Join(Step):
    """Values laid along an axis at increasing `starts`, with zeros in the gaps."""

    axis: int
    starts: tuple[int, ...]

    def adjoint(self, position: int) -> Step:
        return Slice((), (), self.origin, self.axis, self.starts[position])


@dataclass(frozen=True, eq=False)
class Einsum(Step):
    """A value times at most one constant: scaling, matrix product, transpose, sum or broadcast."""

    before: Labels
    after: Labels
    weight: Use | None = None
    labels: Labels = ()

    @property
    def uses(self) -> tuple[Use, ...]:
        return () if self.weight is None else (self.weight,)

    def adjoint(self, position: int) -> Step:
        return replace(self, before=self.after, after=self.before)


class Axes(NamedTuple):
    """The axes that a native step keeps apart, labelled as `_ir/axes.py` describes."""

    inputs: tuple[Labels, ...]
    constants: tuple[Labels, ...]
    outputs: tuple[Labels, ...]


@dataclass(frozen=True, eq=False)
class Native(Step):
    """A linear operation that only the framework can run, such as a convolution or a scan."""

    call: NativeCall
    constants: tuple[Use, ...]
    input_dtypes: tuple[str, ...]
    output_dtypes: tuple[str, ...]
    axes: Axes | None = None
    transposable: bool = True
    work: float = 1.0
    """FLOPs per entry of the inputs and outputs together."""
    scratch: float = 1.0
    """Temporary entries per entry of the inputs and outputs together."""
    whole_batch: Places | None = None
    """Set in the program of one sample, if `call` takes all the samples at once."""
    guessed: bool = False
    """Whether those places are a guess, which must be tested before it is used."""
    reach: Reach | None = None
    """What it reads along the axes that it mixes. By default, everything."""
    transpose_of: Nested | None = None
    """The control flow whose adjoint it is."""
    as_product: Callable[[Any, Any, Sequence[Use]], Any] | None = None
    """For a weight's gradient: `as_product(builder, x, constants)` spells it as an `Einsum`.

    The kernel is the faster way to form it, but only a product has Gram matrices.
    """

    @property
    def uses(self) -> tuple[Use, ...]:
        return self.constants

    @property
    def assumed(self) -> Places | None:
        return self.whole_batch if self.guessed else None

    @property
    def nested(self) -> Nested | None:
        """The control flow that it runs, in either direction."""
        return self.reach if isinstance(self.reach, Nested) else self.transpose_of

    @property
    def is_divisible(self) -> bool:
        return self.whole_batch is None

    def transposed(self) -> "Native":
        """The adjoint of the whole step. The caller fills in its inputs and outputs."""
        forward, dtypes = self.call, self.input_dtypes

        def call(
            xp: Any, inputs: Sequence[Array], constants: Sequence[Array], shapes: Sequence[Shape]
        ) -> Sequence[Array]:
            produced = [tuple(array.shape) for array in inputs]
            zeros = [xp.full(shape, 0, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
            return xp.adjoint(lambda *xs: forward(xp, xs, constants, produced), zeros, inputs)

        axes = self.axes and Axes(self.axes.outputs, self.axes.constants, self.axes.inputs)
        return replace(
            self,
            call=call,
            input_dtypes=self.output_dtypes,
            output_dtypes=dtypes,
            axes=axes,
            reach=self.transpose_of,
            as_product=None,
            transpose_of=self.reach if isinstance(self.reach, Nested) else None,
            whole_batch=self.whole_batch and self.whole_batch[::-1],
        )


@dataclass(frozen=True, eq=False)
class Pair(Step):
    """An einsum of two values. On tangents, it is also summed over the directions."""

    left: Labels
    right: Labels
    after: Labels


@dataclass(frozen=True, eq=False)
class SecondDerivative(Native):
    """One that only the framework can run: from two sets of tangents to Laplacians."""


@dataclass(frozen=True, eq=False)
class Rearrange(Step):
    """Rows of `tail` entries, each added from one of `sources` to one of `targets`."""

    sources: Any
    targets: Any
    rows: int
    tail: int
