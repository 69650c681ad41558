"""A jaxpr with its sizes, literals and constants taken out, so that traces can be compared.

Its values are numbered, and its calls are inlined. What remains of each equation is a token, and
the list of tokens is the trace's skeleton.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.internals import CHECKPOINTS, CUSTOM
from derivant._backends.jax.core.jaxprs import walk
from derivant._backends.jax.core.keys import structure
from derivant._backends.jax.core.values import is_floating, spec_of
from derivant._backends.jax.ops.primitive import Primitive
from derivant._backends.jax.ragged.rules import SETTINGS
from derivant._ir.operations import Call
from derivant._ir.specs import Spec, itemsize

_RULE_DEPTH = 3
FUNCTION, JVP_RULE = "function", "rule"
"""The keys of an opened `custom_jvp`'s bodies."""


class NumberedBody(NamedTuple):
    inputs: list[int]
    equations: list["NumberedEquation"]
    outputs: list[int]


@dataclass(eq=False, slots=True)
class NumberedEquation:
    eqn: Any
    call_site: Any
    """The outermost equation that it was inlined from, which has the user's line."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    settings: dict[str, Any] = field(default_factory=dict)
    """For each parameter that may change with a size, an array of slots."""
    bodies: dict[int | str, NumberedBody] = field(default_factory=dict)
    """By the identity of their jaxprs, or else `FUNCTION` and `JVP_RULE`."""
    elementwise: bool = False

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def __str__(self) -> str:
        name = self.name
        if name in CUSTOM:
            name, _ = internals.custom_function(self.eqn.params)
        line = internals.users_line(self.call_site)
        return f"`{name}` at {line}" if line else f"`{name}`"


class SkeletonToken(NamedTuple):
    """An equation without its sizes, or the inputs or outputs of a body."""

    wiring: Hashable
    """The number, dtype and rank of each value, and whether it is a literal."""
    primitive: Any = None
    params: Hashable = None
    """Those that must be the same for all items."""
    context: Hashable = None


class WorkTerm(NamedTuple):
    """The work of one equation, which is the product of the numbers in `slots`."""

    is_contraction: bool
    slots: Sequence[int]


class _OpenRule(NamedTuple):
    jaxpr: Any
    call: NumberedEquation


class NumberedJaxpr:
    """`trips`, throughout, are the slots that hold the lengths of the enclosing scans."""

    def __init__(self, closed: Any, *, in_rule: bool = False) -> None:
        """With `in_rule`, functions with custom rules are inlined like any other."""
        self.avals: list[Any] = []
        self.slots: list[range] = []
        """For each value, where its shape is in `numbers`."""
        self.numbers, self.is_size = [1], [True]
        self.given: dict[int, Any] = {}
        """Literals and constants, by value."""
        self.literals: set[int] = set()
        self.tokens: list[SkeletonToken] = []
        self.token_sources: list[NumberedEquation | None] = []
        self.work: list[WorkTerm] = []
        self._in_rule = in_rule
        self._open_rules: list[_OpenRule] = []
        """The custom rules that are being read, innermost last."""
        self._recursive_calls: list[tuple[NumberedEquation, NumberedEquation]] = []
        """Each call that a rule makes of its own function, with the call that has that rule."""
        self.body = self._body(closed, None, ())
        for inner, outer in self._recursive_calls:
            inner.bodies.update(outer.bodies)

    @property
    def equations(self) -> list[NumberedEquation]:
        """Those inside bodies too."""
        return [equation for equation in self.token_sources if equation is not None]

    def memory_terms(self) -> Iterator[tuple[float, Sequence[int]]]:
        """The item size and slots of each computed value, as if nothing were ever freed."""
        for equation in self.equations:
            for value in equation.outputs:
                yield itemsize(spec_of(self.avals[value]).dtype), self.slots[value]

    def _add_token(self, token: SkeletonToken, source: NumberedEquation | None = None) -> None:
        self.tokens.append(token)
        self.token_sources.append(source)

    def _add_numbers(self, numbers: Sequence[int], *, are_sizes: bool) -> range:
        start = len(self.numbers)
        self.numbers += numbers
        self.is_size += [are_sizes] * len(numbers)
        return range(start, len(self.numbers))

    def _add_value(self, aval: Any) -> int:
        self.avals.append(aval)
        self.slots.append(self._add_numbers(getattr(aval, "shape", ()), are_sizes=True))
        return len(self.avals) - 1

    def _add_given(self, var: Any, array: Any) -> int:
        value = self._add_value(var.aval)
        self.given[value] = array
        if internals.is_literal(var) and not var.aval.shape and not internals.is_tracer(array):
            self.literals.add(value)
        return value

    def _wiring(self, values: Sequence[int]) -> Hashable:
        return tuple(
            (x, getattr(self.avals[x], "dtype", None), len(self.slots[x]), x in self.literals)
            for x in values
        )

    def _body(self, closed: Any, call_site: Any, trips: Sequence[int]) -> NumberedBody:
        inputs = [self._add_value(var.aval) for var in internals.opened(closed)[0].invars]
        self._add_token(SkeletonToken(self._wiring(inputs)))
        equations: list[NumberedEquation] = []
        outputs = self._inline(closed, inputs, equations, call_site, trips)
        self._add_token(SkeletonToken(self._wiring(outputs)))
        return NumberedBody(inputs, equations, outputs)

    def _inline(
        self,
        closed: Any,
        inputs: Sequence[int],
        equations: list[NumberedEquation],
        call_site: Any,
        trips: Sequence[int],
    ) -> list[int]:
        """Append a jaxpr's equations to `equations`, and give its outputs."""
        if call_site is not None and internals.is_users_function(closed):
            call_site = None

        def step(eqn: Any, operands: list[int]) -> Sequence[int]:
            if body := self._body_to_inline(eqn):
                return self._inline(body, operands, equations, call_site or eqn, trips)
            equations.append(self._equation(eqn, operands, call_site or eqn, trips))
            return equations[-1].outputs

        return walk(closed, inputs, step, self._add_given)

    def _body_to_inline(self, eqn: Any) -> Any:
        name = eqn.primitive.name
        if self._in_rule and name in CUSTOM:
            return eqn.params["call_jaxpr"]
        return None if name in CHECKPOINTS else internals.called(eqn)

    def _equation(
        self, eqn: Any, inputs: Sequence[int], call_site: Any, trips: Sequence[int]
    ) -> NumberedEquation:
        name, params = eqn.primitive.name, eqn.params
        outputs = tuple(self._add_value(var.aval) for var in eqn.outvars)
        equation = NumberedEquation(eqn, call_site, tuple(inputs), outputs)
        equation.elementwise = Primitive(eqn.primitive, params).facts.elementwise
        for key in SETTINGS.get(name, ()):
            setting = np.asarray(params[key])
            slots = self._add_numbers(setting.ravel().tolist(), are_sizes=key == "length")
            equation.settings[key] = np.reshape(slots, setting.shape)
        bodies, fixed_params = _control_flow(eqn)
        if name in CUSTOM:
            fixed_params, equation.elementwise = _custom_key(eqn)
            if not equation.elementwise and self._open_custom_jvp(equation, trips):
                return equation
        elif not bodies:
            fixed_params = structure({k: params[k] for k in params if k not in equation.settings})
        wiring = self._wiring([*inputs, *outputs])
        self._add_token(SkeletonToken(wiring, eqn.primitive, fixed_params, eqn.ctx), equation)
        if name == "scan":
            trips = [*trips, int(equation.settings["length"])]
        for body in bodies:
            equation.bodies[id(body)] = self._body(body, call_site, trips)
        if outputs and not bodies:
            self.work.append(self._work(equation, trips))
        return equation

    def _open_custom_jvp(self, call: NumberedEquation, trips: Sequence[int]) -> bool:
        """Read its function and its rule, so that each can be masked. Says whether that worked."""
        eqn = call.eqn
        if call.name != "custom_jvp_call" or eqn.params["num_consts"]:
            return False
        if not all(is_floating(var.aval) for var in eqn.outvars):
            return False
        wiring = self._wiring([*call.inputs, *call.outputs])
        if self._open_rules and _is_recursive_call(eqn, self._open_rules[-1]):
            self._add_token(SkeletonToken(wiring, eqn.primitive, "recursive"), call)
            self._recursive_calls.append((call, self._open_rules[-1].call))
            return True
        rule = _traced_rule(eqn) if len(self._open_rules) < _RULE_DEPTH else None
        if rule is None:
            return False
        self._add_token(SkeletonToken(wiring, eqn.primitive, "opened"), call)
        call.bodies[FUNCTION] = self._body(eqn.params["call_jaxpr"], call.call_site, trips)
        work_before_rule = len(self.work)
        self._open_rules.append(_OpenRule(rule, call))
        call.bodies[JVP_RULE] = self._body(rule, call.call_site, trips)
        self._open_rules.pop()
        del self.work[work_before_rule:]  # a plain map does not run the rule
        return True

    def _work(self, equation: NumberedEquation, trips: Sequence[int]) -> WorkTerm:
        op = Primitive(equation.eqn.primitive, equation.eqn.params)
        # The facts only pick sizes out of shapes, so slots can stand in for the sizes.
        inputs, outputs = (
            [Spec(tuple(self.slots[value]), "") for value in values]
            for values in (equation.inputs, equation.outputs)
        )
        if op.facts.multiply_adds is not None:
            return WorkTerm(True, [*trips, *op.facts.multiply_adds(Call(op, inputs, outputs))])
        largest = inputs[0] if equation.name.startswith(("reduce", "arg")) else outputs[0]
        return WorkTerm(False, [*trips, *largest.shape])


def _control_flow(eqn: Any) -> tuple[Sequence[Any], Hashable]:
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


def _is_recursive_call(eqn: Any, rule: _OpenRule) -> bool:
    """Whether `eqn`, which is in `rule`, calls that rule's own function on the same primals."""
    if internals.rule_source(eqn.params) != internals.rule_source(rule.call.eqn.params):
        return False
    primals = internals.opened(rule.jaxpr)[0].invars[: len(rule.call.inputs)]
    return list(eqn.invars) == list(primals)


def _traced_rule(eqn: Any) -> Any:
    """What a function's custom rule does, as a jaxpr. `None` if it cannot be traced."""
    differentiable = [
        i
        for i, var in enumerate(eqn.invars)
        if i >= eqn.params["num_consts"] and is_floating(var.aval)
    ]

    def value_and_pullback(operands: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        def function(primals: dict[int, Any]) -> Sequence[Any]:
            return internals.bind_equation(eqn, [primals.get(i, x) for i, x in enumerate(operands)])

        results, pullback = jax.vjp(function, {i: operands[i] for i in differentiable})
        return results, pullback(list(cotangents))

    inputs, outputs = [var.aval for var in eqn.invars], [var.aval for var in eqn.outvars]
    try:
        if eqn.primitive.name == "custom_jvp_call":
            return internals.rule_of(eqn, differentiable)
        return jax.make_jaxpr(value_and_pullback)(inputs, outputs)
    except Exception:  # the rule is the user's, and one that nothing has needed may raise anything
        return None


def _custom_key(eqn: Any) -> tuple[Hashable, bool]:
    """A key for a function and its rule, and whether both are elementwise.

    If they are, the key leaves out sizes.
    """
    jaxprs, source = [eqn.params["call_jaxpr"]], None
    if eqn.primitive.name == "custom_jvp_call":
        source = internals.rule_source(eqn.params)
    if not source or not internals.has_jaxs_rule(eqn.params):
        rule = _traced_rule(eqn)
        if rule is None:
            return object(), False  # equal to no other key
        jaxprs.append(rule)
    parts = [NumberedJaxpr(jaxpr, in_rule=True) for jaxpr in jaxprs]
    if all(map(_is_elementwise, parts)):
        tokens = (tuple(part.tokens) for part in parts)
        literals = (tuple(np.asarray(x).tobytes() for x in part.given.values()) for part in parts)
        return (source, *tokens, *literals), True
    bodies = (structure({"call_jaxpr": jaxpr}, bodies_only=True) for jaxpr in jaxprs)
    return (source, *bodies), False


def _is_elementwise(jaxpr: NumberedJaxpr) -> bool:
    def broadcasts_scalar(equation: NumberedEquation) -> bool:
        return equation.name == "broadcast_in_dim" and not jaxpr.slots[equation.inputs[0]]

    has_constants = not jaxpr.literals.issuperset(jaxpr.given)
    return not has_constants and all(e.elementwise or broadcasts_scalar(e) for e in jaxpr.equations)
