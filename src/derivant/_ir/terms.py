"""A function as immutable terms, which can be rewritten, differentiated and run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from derivant._ir.axes import Labels, aligned_axes
from derivant._ir.operations import UNKNOWN, AnyCall, Call, Facts, LinearSystem
from derivant._ir.specs import Array, Spec, is_inexact
from derivant._util.source import Line

LEAVES = ("input", "number", "constant")
TRANSPARENT = ("stop", "label", "alias", "held")
"""These change no value."""
RESHAPES = ("reshape", "transpose", "broadcast")
"""These only move entries."""
FREE = (*LEAVES, *TRANSPARENT, "pick")
TUPLE = Spec((), "tuple")
STORE = "store"
"""The name of the effect that writes its second argument to its first, an array from outside."""
_FLOPS_FOR_AN_ENTRY, _ENTRIES_FOR_A_LAUNCH = 32, 10_000
_ids = count()


class Term:
    """One value. Its `id` is larger than those of its arguments.

    | op | attr |
    |---|---|
    | input | its position |
    | number | a Python number; the shape is () |
    | constant | an array that is read at each call |
    | label | its name |
    | alias | a number; to autograd it is another tensor than its argument |
    | power | an integer exponent |
    | transpose | the axes |
    | call | a `NativeOp` |
    | pick | which result of a call |
    | partial | a `Differential`, while `columns.py` works |

    The others are stop, held (in `jets.py`), reshape, broadcast, and the elementwise operations of
    `functions.py`. Those broadcast as in NumPy, and their floating operands have one dtype.
    """

    __slots__ = ("args", "attr", "id", "line", "op", "spec")

    def __init__(self, op: str, args: Sequence[Term], spec: Spec, attr: Any = None) -> None:
        self.op, self.args, self.spec, self.attr, self.id = op, tuple(args), spec, attr, next(_ids)
        self.line: Callable[[], Line | None] | None = None
        """Finds the user's line that it was traced from."""


def next_id() -> int:
    return next(_ids)


def operation_of(term: Term) -> Term:
    return term.args[0] if term.op == "pick" else term


def aliased(term: Term) -> Term:
    return Term("alias", [term], term.spec, next_id())


def mark_line(results: Iterable[Term], line: Callable[[], Line | None], since: int) -> None:
    """For the operations behind `results`, if they are newer than the id `since`."""
    for term in results:
        operation = operation_of(term)
        if operation.id > since and operation.line is None:
            operation.line = line


def described_term(operation: Term) -> str:
    name = operation.attr.name if operation.op == "call" else operation.op
    line = operation.line and operation.line()
    return f"`{name}` at {line}" if line else f"`{name}`"


class Scan(NamedTuple):
    """A loop. Its operands are fixed, then carried, then stacked; its results the last two."""

    body: Callable[[], Expression]
    fixed: int
    carried: int
    run: Callable[[Callable[..., Any], int, int, Sequence[Array]], Sequence[Array]]
    """The same loop round another body, which has that many fixed and carried operands."""

    def moving(self, body: Expression, given: Collection[int]) -> set[int]:
        """The positions of the body's inputs that, in some step, depend on the `given` ones."""
        positions, terms = set(given), body.terms
        while True:
            reached = depending_on([body.inputs[i] for i in positions], terms)
            carry = enumerate(body.outputs[: self.carried], self.fixed)
            if not (added := {i for i, y in carry if y in reached} - positions):
                return positions
            positions |= added


@dataclass(frozen=True, eq=False)
class NativeOp:
    """An operation that is run as the framework gave it."""

    name: str
    key: Hashable
    """Equal for operations that compute the same function, with the same derivatives."""
    run: Any
    """How its back end runs it."""
    specs: Sequence[Spec]
    effect: bool = False
    """Whether it draws, prints or writes, and so runs exactly once and in its turn."""
    facts: Facts = UNKNOWN
    linear: tuple[tuple[int, ...], ...] = ()
    """Its one group of floating arguments, or its two factors, if it is linear in them."""
    forward: bool = True
    """Whether forward mode gives the derivative that reverse mode defines."""
    custom: bool = False
    views: bool = False
    """Whether a result may share memory with an argument."""
    settings: tuple[tuple[int, float], ...] = ()
    """For formulas: the plain numbers among its arguments, by position."""
    index: str = ""
    """For formulas: the subscript that it applies, such as `[1:3]`."""
    call: AnyCall | None = None
    """What its facts are asked about."""
    rebind: Callable[[NativeOp, AnyCall], Any] | None = None
    """Gives its `run` for a call with other sizes along the axes that it keeps apart, or `None`."""
    scan: Scan | None = None

    @property
    def axes(self) -> Sequence[Labels] | None:
        if self.call is None:
            return None
        if self.facts.elementwise and self.facts.apart is None:
            *operands, result = aligned_axes(self.call.inputs, self.call.shape)
            return operands + [result] * len(self.specs)
        return self.call.axes

    @cached_property
    def system(self) -> LinearSystem | None:
        describe = self.facts.system
        return None if describe is None or self.call is None else describe(self.call)

    @cached_property
    def written_out(self) -> Callable[..., Array] | None:
        write = self.facts.written_out
        return None if write is None or self.call is None else write(self.call)

    def resized(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> NativeOp | None:
        if self.call is None or self.rebind is None:
            return None
        call = Call(self.call.op, inputs, outputs)
        run = self.rebind(self, call)
        return None if run is None else replace(self, run=run, specs=outputs, call=call)


def linear_arguments(call: AnyCall) -> tuple[tuple[int, ...], ...]:
    """`NativeOp.linear`. Terms use linearity only where it covers every floating argument."""
    parts = list(call.op.linear_parts(len(call.inputs)))
    groups = tuple(part.inputs for part in parts if not part.has_offset)
    floating = {i for i, x in enumerate(call.inputs) if is_inexact(x.dtype)}
    is_product = groups == ((0,), (1,)) and len(call.inputs) == 2
    is_linear = len(groups) == 1 and floating.issubset(groups[0])
    return groups if (is_product or is_linear) and not call.facts.tangent_lowering else ()


def slice_text(start: int, stop: int, step: int) -> str:
    return f"{start}:{stop}" if step == 1 else f"{start}:{stop}:{step}"


def called(native: NativeOp, args: Sequence[Term]) -> tuple[Term, list[Term]]:
    call = Term("call", args, TUPLE, native)
    return call, [Term("pick", [call], spec, i) for i, spec in enumerate(native.specs)]


def unused(made: Iterable[Term], roots: Iterable[Term]) -> int:
    """How many operations behind `made` the `roots` do not need."""
    return sum(term.op not in FREE for term in set(in_order(made)) - set(in_order(roots)))


def filled(value: complex, spec: Spec) -> Term:
    number = Term("number", (), Spec((), spec.dtype), value)
    return Term("broadcast", [number], spec) if spec.shape else number


def number_in(term: Term) -> Any:
    """The number that fills it, or `None`."""
    term = term.args[0] if term.op == "broadcast" else term
    return term.attr if term.op == "number" else None


def in_order(roots: Iterable[Term], opens: Callable[[Term], bool] | None = None) -> list[Term]:
    """All that `roots` are made from, arguments first. It looks inside only what `opens`."""
    stack = list(dict.fromkeys(roots))
    seen = set(stack)
    while stack:
        term = stack.pop()
        for arg in term.args if opens is None or opens(term) else ():
            if arg not in seen:
                seen.add(arg)
                stack.append(arg)
    return sorted(seen, key=lambda term: term.id)


def carries_tangents(term: Term) -> bool:
    specs = term.attr.specs if term.op == "call" else [term.spec]
    return term.op not in ("stop", "held") and any(is_inexact(spec.dtype) for spec in specs)


def depending_on(variables: Iterable[Term], terms: Iterable[Term]) -> set[Term]:
    """The variables, and those of the ordered `terms` that have derivatives in them."""
    moving = set(variables)
    for term in terms:
        if not moving.isdisjoint(term.args) and carries_tangents(term):
            moving.add(term)
    return moving


def running_time(terms: Iterable[Term]) -> float:
    """Roughly, in entries of elementwise work. Unlike `work`, it tells large products from sums."""
    time = 0.0
    for term in terms:
        if (entries := work(term)) > 1:
            passes = 2 if term.op.endswith("_slope") else 1  # their own backward passes are long
            time += passes * (entries + _ENTRIES_FOR_A_LAUNCH)
            if term.op == "call" and term.attr.call and term.attr.facts.multiply_adds:
                time += term.attr.call.flops / _FLOPS_FOR_AN_ENTRY
    return time


def work(term: Term) -> int:
    """Roughly, the entries that it computes, plus as many as one launch is worth."""
    if term.op in FREE:
        return 0
    if term.op in RESHAPES:
        return 1
    specs = [*term.attr.specs, *(x.spec for x in term.args)] if term.op == "call" else [term.spec]
    return 64 + max((spec.size for spec in specs), default=0)


@dataclass(frozen=True, eq=False)
class Expression:
    inputs: Sequence[Term]
    outputs: Sequence[Term]
    effects: Sequence[Term] = ()
    dead: int = 0
    """The operations that were traced, and that nothing needs."""
    place: Any = None
    """For a back end that needs one: the device on which its numbers are made."""
    requests: Sequence[Any] = ()
    """Each `DerivativeRequest` of the function."""

    @property
    def written(self) -> int:
        return self.operations + self.dead

    @property
    def terms(self) -> list[Term]:
        return in_order([*self.effects, *self.outputs])

    @property
    def operations(self) -> int:
        return sum(term.op not in FREE for term in self.terms)

    @property
    def cost(self) -> int:
        return sum(map(work, self.terms))

    @property
    def constants(self) -> list[Term]:
        return [term for term in self.terms if term.op == "constant"]

    def substituted(self, swaps: Mapping[Term, Term]) -> Expression:
        made = dict(swaps)
        for term in in_order([*self.effects, *self.outputs], lambda term: term not in swaps):
            if term not in made:
                args = [made[x] for x in term.args]
                # Even a call without arguments is made anew, so that draws keep their order.
                is_leaf = term.op in LEAVES
                made[term] = term if is_leaf else Term(term.op, args, term.spec, term.attr)
                made[term].line = term.line
        outputs, effects = ([made[x] for x in roots] for roots in (self.outputs, self.effects))
        return replace(self, outputs=outputs, effects=effects)

    def with_inputs(self, groups: Sequence[Sequence[Term]], specs: Sequence[Spec]) -> Expression:
        """With one more input for each group of terms, in their place."""
        added = [Term("input", (), spec, len(self.inputs) + i) for i, spec in enumerate(specs)]
        swaps = {term: x for terms, x in zip(groups, added, strict=True) for term in terms}
        return replace(self.substituted(swaps) if swaps else self, inputs=[*self.inputs, *added])

    def with_arrays(self, arrays: Sequence[Array], specs: Sequence[Spec]) -> Expression:
        """With one more input for each array, in the place of any constant that is that array."""
        constants: dict[int, list[Term]] = {}
        for term in self.constants:
            constants.setdefault(id(term.attr), []).append(term)
        return self.with_inputs([constants.pop(id(array), []) for array in arrays], specs)
