"""A jaxpr with its sizes, literals and constants taken out, so that traces can be compared."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.internals import CHECKPOINTS, CUSTOM
from derivant._backends.jax.core.jaxprs import walk
from derivant._backends.jax.core.keys import structure
from derivant._backends.jax.core.values import is_floating, spec_of
from derivant._backends.jax.ragged.rules import ELEMENTWISE, SETTINGS
from derivant._ir.specs import itemsize

_RULE_DEPTH = 3


class Body(NamedTuple):
    inputs: list[int]
    ops: list["Op"]
    outputs: list[int]


class Op(NamedTuple):
    eqn: Any
    place: Any
    """The outermost equation that it was inlined from, which has the user's line."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    settings: dict[str, Any]
    """For each parameter that may change with a size, an array of slots."""
    bodies: dict[int, Body]
    """By the identity of their jaxprs. For a `custom_jvp`, its function at 0 and its rule at 1."""
    elementwise: bool

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def __str__(self) -> str:
        name = internals.custom_function(self.eqn.params)[0] if self.name in CUSTOM else self.name
        line = internals.users_line(self.place)
        return f"`{name}`" + (f" at {line}" if line else "")


def _control(eqn: Any) -> tuple[Sequence[Any], Hashable]:
    """The bodies that are opened, and all else that says what the equation does with them."""
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        return [params["jaxpr"]], (internals.scan_counts(params), params["reverse"])
    if name == "cond" and params.get("branches_platforms") is None:
        return params["branches"], ()
    if name == "while" and not internals.opened(params["cond_jaxpr"])[0].outvars[0].aval.shape:
        counts = params["cond_nconsts"], params["body_nconsts"]
        return [params["cond_jaxpr"], params["body_jaxpr"]], counts
    if name in CHECKPOINTS:
        return [params["jaxpr"]], structure([params["policy"], params["prevent_cse"]])
    return (), ()


class Outline:
    """Values are numbered. A slot is a position in `numbers`."""

    def __init__(self, closed: Any, *, in_rule: bool = False) -> None:
        self._in_rule = in_rule
        self._rules: list[tuple[Any, Op]] = []
        """The rules that are being read, and the calls that they belong to."""
        self.avals: list[Any] = []
        self.slots: list[range] = []
        self.numbers, self.is_size = [1], [True]
        self.given: dict[int, Any] = {}
        """Literals and constants."""
        self.literals: set[int] = set()
        self.tokens: list[Hashable] = []
        self.ops: list[Op | None] = []
        """The source of each token."""
        self.work: list[tuple[bool, Sequence[int]]] = []
        """For each operation: whether it is a product, and the sizes that count its terms."""
        self._again: list[tuple[Op, Op]] = []
        self.body = self._body(closed, None, ())
        for inner, outer in self._again:  # a rule that calls its own function
            inner.bodies.update(outer.bodies)

    @property
    def nbytes(self) -> Iterator[tuple[float, Sequence[int]]]:
        """As if nothing were ever freed."""
        for value in (y for op in self.ops if op for y in op.outputs):
            yield itemsize(spec_of(self.avals[value]).dtype), self.slots[value]

    def _note(self, token: Hashable, op: Op | None = None) -> None:
        self.tokens.append(token)
        self.ops.append(op)

    def _numbers(self, numbers: Sequence[int], *, sizes: bool) -> range:
        start = len(self.numbers)
        self.numbers += numbers
        self.is_size += [sizes] * len(numbers)
        return range(start, len(self.numbers))

    def _value(self, aval: Any) -> int:
        self.avals.append(aval)
        self.slots.append(self._numbers(getattr(aval, "shape", ()), sizes=True))
        return len(self.avals) - 1

    def _given(self, var: Any, value: Any) -> int:
        self.given[number := self._value(var.aval)] = value
        if internals.is_literal(var) and not var.aval.shape and not internals.is_tracer(value):
            self.literals.add(number)
        return number

    def _kinds(self, values: Sequence[int]) -> Hashable:
        return tuple(
            (x, getattr(self.avals[x], "dtype", None), len(self.slots[x]), x in self.literals)
            for x in values
        )

    def _body(self, closed: Any, place: Any, trips: Sequence[int]) -> Body:
        inputs = [self._value(var.aval) for var in internals.opened(closed)[0].invars]
        self._note(self._kinds(inputs))
        ops: list[Op] = []
        outputs = self._inline(closed, inputs, ops, place, trips)
        self._note(self._kinds(outputs))
        return Body(inputs, ops, outputs)

    def _inline(
        self, closed: Any, inputs: Sequence[int], ops: list[Op], place: Any, trips: Sequence[int]
    ) -> list[int]:
        if place is not None and internals.is_users_function(closed):
            place = None

        def step(eqn: Any, operands: list[int]) -> Sequence[int]:
            name = eqn.primitive.name
            body = eqn.params["call_jaxpr"] if self._in_rule and name in CUSTOM else None
            if body := body or (name not in CHECKPOINTS and internals.called(eqn)):
                return self._inline(body, operands, ops, place or eqn, trips)
            ops.append(self._op(eqn, operands, place or eqn, trips))
            return ops[-1].outputs

        return walk(closed, inputs, step, self._given)

    def _op(self, eqn: Any, inputs: Sequence[int], place: Any, trips: Sequence[int]) -> Op:
        name, params = eqn.primitive.name, eqn.params
        outputs = tuple(self._value(var.aval) for var in eqn.outvars)
        settings, (bodies, fixed), elementwise = {}, _control(eqn), name in ELEMENTWISE
        for key in SETTINGS.get(name, ()):
            found = np.asarray(params[key])
            slots = self._numbers(found.ravel().tolist(), sizes=key == "length")
            settings[key] = np.reshape(slots, found.shape)
        if name in CUSTOM:
            fixed, elementwise = _custom(eqn)
            op = Op(eqn, place, tuple(inputs), outputs, {}, {}, False)
            if not elementwise and self._opened(op, trips):
                return op
        elif not bodies:
            fixed = structure({k: v for k, v in params.items() if k not in settings})
        op = Op(eqn, place, tuple(inputs), outputs, settings, {}, elementwise)
        self._note((eqn.primitive, fixed, self._kinds([*inputs, *outputs]), eqn.ctx), op)
        trips = [*trips, int(settings["length"])] if name == "scan" else trips
        op.bodies.update((id(body), self._body(body, place, trips)) for body in bodies)
        if outputs and not bodies:
            self.work.append(self._work(op, trips))
        return op

    def _opened(self, op: Op, trips: Sequence[int]) -> bool:
        """Read a `custom_jvp`'s function and rule, so that each can be masked."""
        eqn, token = op.eqn, (op.eqn.primitive, "opened", self._kinds([*op.inputs, *op.outputs]))
        plain = op.name == "custom_jvp_call" and not eqn.params["num_consts"]
        if not plain or not all(is_floating(var.aval) for var in eqn.outvars):
            return False
        for rule, outer in self._rules[-1:]:
            jaxpr = internals.opened(rule)[0]
            same = internals.rule_source(eqn.params) == internals.rule_source(outer.eqn.params)
            if same and list(eqn.invars) == list(jaxpr.invars[: len(outer.inputs)]):
                self._note((*token, "again"), op)
                self._again.append((op, outer))
                return True
        try:
            rule = _rule(eqn) if len(self._rules) < _RULE_DEPTH else None
        except Exception:  # a rule that nothing has needed may be unable to run
            rule = None
        if rule is None:
            return False
        self._note(token, op)
        op.bodies[0], work = (
            self._body(eqn.params["call_jaxpr"], op.place, trips),
            len(self.work),
        )
        self._rules.append((rule, op))
        op.bodies[1] = self._body(rule, op.place, trips)
        self._rules.pop()
        del self.work[work:]
        return True

    def _work(self, op: Op, trips: Sequence[int]) -> tuple[bool, Sequence[int]]:
        slots, params = [*trips, *self.slots[op.outputs[0]]], op.eqn.params
        if op.name == "dot_general":
            summed = [self.slots[op.inputs[0]][axis] for axis in params["dimension_numbers"][0][0]]
        elif op.name == "conv_general_dilated":
            axes = params["dimension_numbers"].rhs_spec[1:]
            summed = [self.slots[op.inputs[1]][axis] for axis in axes]
        elif op.name.startswith(("reduce", "arg")):
            return False, [*trips, *self.slots[op.inputs[0]]]
        else:
            return False, slots
        return True, [*slots, *summed]


def _rule(eqn: Any) -> Any:
    """What a function's custom rule does, as a jaxpr."""
    moving = [i for i, var in enumerate(eqn.invars) if is_floating(var.aval)]
    moving = [i for i in moving if i >= eqn.params["num_consts"]]
    if eqn.primitive.name == "custom_jvp_call":
        return internals.rule_of(eqn, moving)

    def pulled(operands: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        def function(moved: dict[int, Any]) -> Sequence[Any]:
            return internals.bind_equation(eqn, [moved.get(i, x) for i, x in enumerate(operands)])

        results, pull = jax.vjp(function, {i: operands[i] for i in moving})
        return results, pull(list(cotangents))

    return jax.make_jaxpr(pulled)(*([var.aval for var in vs] for vs in (eqn.invars, eqn.outvars)))


def _custom(eqn: Any) -> tuple[Hashable, bool]:
    """A key for a function and its rule, which leaves out sizes if both act on each entry alone."""
    jaxprs, source = [eqn.params["call_jaxpr"]], None
    if eqn.primitive.name == "custom_jvp_call":
        source = internals.rule_source(eqn.params)
    if not source or not internals.has_jaxs_rule(eqn.params):
        try:
            jaxprs.append(_rule(eqn))
        except Exception:  # a rule that nothing has needed may be unable to run
            return object(), False
    outlines = [Outline(jaxpr, in_rule=True) for jaxpr in jaxprs]
    if all(map(_is_elementwise, outlines)):
        literals = ([np.asarray(x).tobytes() for x in o.given.values()] for o in outlines)
        return (source, *(tuple(o.tokens) for o in outlines), *map(tuple, literals)), True
    bodies = (structure({"call_jaxpr": jaxpr}, bodies_only=True) for jaxpr in jaxprs)
    return (source, *bodies), False


def _is_elementwise(outline: Outline) -> bool:
    return outline.literals.issuperset(outline.given) and all(
        op.elementwise or (op.name == "broadcast_in_dim" and not outline.slots[op.inputs[0]])
        for op in outline.ops
        if op
    )
