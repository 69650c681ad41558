"""A framework's operations, and the one record of what is known about each.

Every pass reads an operation's `Facts`. Each back end keeps its records in a `FactTable`, in its
`ops/` folder.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from derivant._ir.axes import Labels, Shaped, aligned_axes
from derivant._ir.specs import Array, Shape, is_complex

Group: TypeAlias = tuple[int | slice | str, ...]
"""Some of an operation's arguments, by position or, in PyTorch, by name."""
FIRST: tuple[Group, ...] = ((0,),)
EITHER: tuple[Group, ...] = ((0,), (1,))
ALL: tuple[Group, ...] = ((slice(None),),)
"""The usual values of `Facts.linear_in`."""

RuleT = TypeVar("RuleT", bound=Callable[..., Any])
OperandT = TypeVar("OperandT", bound=Shaped, covariant=True)
ResultT = TypeVar("ResultT", bound=Shaped, covariant=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Facts:
    """Each default is the safe value. An operation that nobody has described gets them all."""

    elementwise: bool = False
    """Whether each entry of a result reads only that entry of each operand, once broadcast."""
    moves: bool = False
    """Whether it only moves, copies or adds up entries, as an index map does."""
    sums: bool = False
    """Whether it is a sum or a mean over axes, and so keeps the sign of its operand."""
    accumulates: bool = False
    """Whether it is a running sum along an axis."""
    apart: Callable[[Any], Sequence[Labels] | None] | None = None
    """From a `Call` to the axes that it keeps apart, labelled as in `axes.py`.

    They give sparsity, and chunks of samples. An elementwise operation needs none.
    """

    linear_in: tuple[Group, ...] = ()
    """It is linear in each of these groups of arguments, while the others are held."""
    flat: bool = False
    """Whether it is linear piece by piece, so that its second derivatives are zero."""
    constant: bool = False
    """Whether it is constant piece by piece, for real operands."""
    drops: bool = True
    """Whether an entry of a result may ignore the operands, as in `relu` and `pad`.

    Reverse mode then drops an infinite cotangent, where any other order gives 0 × ∞.
    """
    bounded: bool = False
    """Whether its derivatives of all orders are finite at all finite operands."""
    least: Callable[[Any], float | None] | None = None
    """From a `Call` to a number that no entry of its result is below, if it has one."""
    has_false_gradient: Callable[[Any], bool] | None = None
    """Whether, in a `Call`, its backward pass may be something other than its derivative."""
    false_under_vmap: bool = False
    """Whether the framework's `vmap` is known to give wrong numbers for it."""
    copied_under_vmap: bool = False
    """Whether `vmap` transposes its operands, which keeps a compiler from fusing around it."""

    shape_only: bool = False
    """Whether it reads only the shapes of its operands."""
    only_validates: bool = False
    """Whether it has no result and no effect, but to raise an error for bad operands."""
    fill: float | str | None = None
    """The number that fills its result, or the name of the argument that does."""
    any_strides: bool = False
    """Whether its kernel takes operands in any layout."""
    common: str | None = None
    """Its name as a term, if both frameworks have it."""
    multiply_adds: Callable[[Any], Sequence[int]] | None = None
    """For a `Call` of a product: sizes that multiply to the number of its terms."""
    written_out: Callable[[Any], Callable[..., Array] | None] | None = None
    """From a `Call` to an equal function of its operands, whose jets are cheaper."""
    system: Callable[[Any], LinearSystem | None] | None = None
    """For a `Call` whose first result solves linear equations: which those are."""

    lowering: Callable[[Any], Any] | None = None
    """Spells a `LinearCall` as steps. Without one, a linear operation is one native step."""
    real_only: bool = False
    """Whether, in a Jacobian's program, `lowering` is only for real operands."""
    tangent_lowering: Callable[[Any], Any] | None = None
    """Replaces `lowering` on tangents, where the derivative is not the operation itself."""
    expansion: Callable[[Any], Any] | None = None
    """Spells a `JetCall` that is not linear, and is real unless the rule is `AlsoComplex`.

    Without one, the framework differentiates it.
    """


UNKNOWN = Facts()


def is_extreme(fill: complex) -> bool:
    """Whether a mask's fill, such as -1e9, may make even a `bounded` operation overflow."""
    return not abs(fill) <= 30


class LinearSystem(NamedTuple):
    """`multiply(matrix, solution)` is the right-hand side, and is linear in both."""

    matrix: int
    side: int | None
    """Positions among the operands. Without one, the right-hand side is constant."""
    multiply: Callable[[Array, Array], Array]
    divide: Callable[..., Array]
    """`divide(side, solution, *operands)` solves the system for another right-hand side."""


class LinearPart(NamedTuple):
    """One way in which an operation is linear, but perhaps for an offset."""

    inputs: tuple[int, ...]
    op: Operation
    """The operation without the offset."""
    has_offset: bool = False


class Operation(Protocol):
    """A framework's own operation, with its non-array arguments bound."""

    @property
    def name(self) -> str: ...

    @property
    def facts(self) -> Facts: ...

    @property
    def key(self) -> Hashable:
        """Equal for operations that compute the same function."""

    def __call__(self, *inputs: Array, **changes: Any) -> Sequence[Array]:
        """`changes` replace bound arguments."""

    def arguments(self, inputs: Sequence[Any]) -> Mapping[str, Any]:
        """Its arguments by name, with `inputs` in the places of any arrays among them."""

    def linear_parts(self, count: int) -> Iterator[LinearPart]:
        """`facts.linear_in`, in terms of its `count` inputs."""

    def only(self, wanted: Sequence[bool]) -> Operation | None:
        """One that computes only the `wanted` results, if there is one."""


class Positional:
    """A base for operations whose inputs have no names."""

    @property
    def key(self) -> Hashable:
        return self

    def arguments(self, inputs: Sequence[Any]) -> Mapping[str, Any]:
        return {}

    def only(self, wanted: Sequence[bool]) -> Operation | None:
        return None

    def linear_parts(self: Operation, count: int) -> Iterator[LinearPart]:
        for group in self.facts.linear_in:
            positions: list[int] = []
            for member in group:
                assert not isinstance(member, str)
                positions += range(count)[member] if isinstance(member, slice) else [member]
            yield LinearPart(tuple(positions), self)


@dataclass(frozen=True)
class Call(Generic[OperandT, ResultT]):
    """One operation applied to operands, as a rule sees it. `call["dim"]` is an argument."""

    op: Any
    """An `Operation`. A rule may use what its own back end adds to that."""
    inputs: Sequence[OperandT]
    outputs: Sequence[ResultT]

    @cached_property
    def arguments(self) -> Mapping[str, Any]:
        return self.op.arguments(self.inputs)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @cached_property
    def facts(self) -> Facts:
        return self.op.facts

    @property
    def arrays(self) -> list[Shaped]:
        return [*self.inputs, *self.outputs]

    @property
    def shape(self) -> Shape:
        """Of the first result."""
        return self.outputs[0].shape

    @property
    def is_real(self) -> bool:
        return not any(is_complex(x.dtype) for x in self.arrays)

    @property
    def axes(self) -> Sequence[Labels] | None:
        """The labels of the axes that it keeps apart, if any are known."""
        if self.facts.apart is not None:
            return self.facts.apart(self)
        if not self.facts.elementwise:
            return None
        *operands, result = aligned_axes(self.inputs, self.shape)
        return operands + [result] * len(self.outputs)

    @property
    def flops(self) -> int:
        """Two for each term of a product, and otherwise one for each entry."""
        if self.facts.multiply_adds is not None:
            return 2 * prod(self.facts.multiply_adds(self))
        return max((prod(x.shape) for x in self.arrays), default=0)


AnyCall: TypeAlias = Call[Shaped, Shaped]


class FactTable:
    """One framework's records, by name. `names` is always a list separated by spaces."""

    def __init__(self) -> None:
        self.entries: dict[str, Facts | Callable[[Any], Facts]] = {}

    def _add(self, names: str, entry: Facts | Callable[[Any], Facts]) -> None:
        for name in names.split():
            assert name not in self.entries, f"`{name}` is described twice"
            self.entries[name] = entry

    def declare(self, names: str, like: Facts = UNKNOWN, /, **changes: Any) -> None:
        self._add(names, replace(like, **changes))

    def lowering(
        self, names: str, like: Facts = UNKNOWN, /, **changes: Any
    ) -> Callable[[RuleT], RuleT]:
        """Declares operations, with the decorated function as their lowering."""

        def register(rule: RuleT) -> RuleT:
            self.declare(names, like, lowering=rule, **changes)
            return rule

        return register

    def expansion(
        self, names: str, like: Facts = UNKNOWN, /, **changes: Any
    ) -> Callable[[RuleT], RuleT]:
        """Declares operations, with the decorated function as their expansion."""

        def register(rule: RuleT) -> RuleT:
            self.declare(names, like, expansion=rule, **changes)
            return rule

        return register

    def by_arguments(self, names: str) -> Callable[[RuleT], RuleT]:
        """For facts that depend on bound arguments. The decorated function gets the operation."""

        def register(choose: RuleT) -> RuleT:
            self._add(names, choose)
            return choose

        return register

    def of(self, name: str, op: Any) -> Facts | None:
        entry = self.entries.get(name)
        return entry(op) if callable(entry) else entry

    def fixed(self, name: str) -> Facts:
        """What holds whatever the arguments are, for a recorder that has only a name."""
        entry = self.entries.get(name)
        return entry if isinstance(entry, Facts) else UNKNOWN

    def where(self, test: Callable[[Facts], object]) -> dict[str, Facts]:
        """Among the operations whose facts do not depend on their arguments."""
        fixed = ((name, entry) for name, entry in self.entries.items() if isinstance(entry, Facts))
        return {name: facts for name, facts in fixed if test(facts)}
