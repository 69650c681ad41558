"""A jaxpr as terms."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from derivant._backends.jax.core import internals, markers
from derivant._backends.jax.core.jaxprs import equations, walk
from derivant._backends.jax.core.keys import equation_key, read_rule, structure
from derivant._backends.jax.core.typed_axes import alike
from derivant._backends.jax.core.values import spec_of
from derivant._backends.jax.ops.primitive import call_of
from derivant._ir.functions import COMPARISONS
from derivant._ir.operations import AnyCall
from derivant._ir.specs import Array, Spec, is_inexact
from derivant._ir.terms import (
    Expression,
    NativeOp,
    Scan,
    Term,
    called,
    filled,
    linear_arguments,
    mark_line,
    next_id,
    number_in,
    slice_text,
    unused,
)
from derivant._util.state.watch import is_reached


def lift(closed: Any, *, smooth: bool) -> Expression:
    lifter = _Lifter(smooth, internals.opened(closed)[1])
    variables = internals.opened(closed)[0].invars
    inputs = [Term("input", (), spec_of(var.aval), i) for i, var in enumerate(variables)]
    outputs = lifter.jaxpr(closed, inputs)
    dead = unused(lifter.made, [*lifter.effects, *outputs])
    return Expression(inputs, outputs, lifter.effects, dead=dead)


class _Lifter:
    def __init__(self, smooth: bool, closure: Sequence[Array]) -> None:
        self._closure = set(map(id, closure))
        self.effects: list[Term] = []
        self.made: list[Term] = []
        self._smooth = smooth

    def jaxpr(self, closed: Any, inputs: Sequence[Term]) -> list[Term]:
        def step(eqn: Any, args: list[Term]) -> Sequence[Term]:
            since = next_id()
            results = self._equation(eqn, args)
            self.made += results
            if self._smooth:
                mark_line(results, partial(internals.users_line, eqn), since)
            return results

        return walk(closed, inputs, step, self._constant)

    def _constant(self, var: Any, array: Array) -> Term:
        """A scalar that the function closes over may be rebound, so it is not made a number."""
        spec = spec_of(var.aval)
        numeric = is_inexact(spec.dtype) or spec.dtype.startswith(("int", "uint", "bool"))
        is_variable = (
            isinstance(array, jax.Array) and id(array) in self._closure and is_reached(array)
        )
        if spec.shape or not numeric or is_variable or internals.is_tracer(array):
            return Term("constant", (), spec, array)
        return filled(np.asarray(array).astype(var.aval.dtype).item(), spec)

    def _equation(self, eqn: Any, args: list[Term]) -> Sequence[Term]:
        name, specs = eqn.primitive.name, [spec_of(var.aval) for var in eqn.outvars]
        if (body := internals.called(eqn)) and (self._smooth or name not in internals.CHECKPOINTS):
            return self.jaxpr(body, args)
        if self._smooth and name == "pow" and args[1].spec.dtype != specs[0].dtype:
            return [Term("pow", [args[0], _converted(args[1], specs[0].dtype)], specs[0])]
        if len(specs) == 1 and (term := _common(eqn, args, specs[0])):
            return [term]
        inner, call = list(equations(eqn)), call_of(eqn)
        bounded = self._smooth and all(map(_is_bounded, inner))
        is_elementwise = call.facts.elementwise or (self._smooth and _has_elementwise_rule(eqn))
        names = {other.primitive.name for other in inner}
        native = NativeOp(
            internals.custom_function(eqn.params)[0] if "call_jaxpr" in eqn.params else name,
            equation_key(eqn),
            lambda *arrays: internals.bind_equation(eqn, arrays),
            specs,
            effect=bool(eqn.effects),
            facts=replace(call.facts, bounded=bounded, elementwise=is_elementwise),
            linear=linear_arguments(call),
            forward=_has_forward_mode(eqn),
            custom=any(other.startswith("custom_") for other in names),
            index=_subscript(**eqn.params) if name == "slice" else "",
            call=call,
            rebind=partial(_at_other_sizes, eqn),
            scan=_scan_of(eqn) if name == "scan" else None,
        )
        term, results = called(native, args)
        if native.effect:
            self.effects.append(term)
        return results


def _at_other_sizes(eqn: Any, native: NativeOp, call: AnyCall) -> Callable[..., Any] | None:
    name, params = eqn.primitive.name, dict(eqn.params)
    if internals.bodies(params) and not name.startswith("scatter"):
        return None  # a body has its shapes built in
    before, after = eqn.invars[0].aval.shape, call.inputs[0].shape
    for setting in {"limit_indices", "slice_sizes"} & params.keys():
        axes = zip(params[setting], before, after, strict=True)
        params[setting] = tuple(new if size == old else size for size, old, new in axes)
    return lambda *arrays: internals.bind_equation(eqn, arrays, params)


def _scan_of(eqn: Any) -> Scan:
    settings = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}

    def run(body: Callable[..., Any], fixed: int, carried: int, arrays: Sequence[Array]) -> Any:
        def step(carry: Sequence[Array], xs: Sequence[Array]) -> Any:
            results = list(body(*arrays[:fixed], *carry, *xs))
            return results[:carried], results[carried:]

        start, stacked = (
            alike(arrays[fixed : fixed + carried], *arrays),
            list(arrays[fixed + carried :]),
        )
        carry, ys = jax.lax.scan(step, start, stacked, **settings)
        return [*carry, *ys]

    body = partial(lift, eqn.params["jaxpr"], smooth=True)
    return Scan(body, *internals.scan_counts(eqn.params), run)


def _has_elementwise_rule(eqn: Any) -> bool:
    """Whether it is a function such as `relu`, whose body and rule both work entry by entry."""
    if eqn.primitive.name != "custom_jvp_call" or (rule := read_rule(eqn)) is None:
        return False
    shape = eqn.outvars[0].aval.shape

    def is_elementwise(inner: Any) -> bool:
        call, name = call_of(inner), inner.primitive.name
        if any(x.shape not in ((), shape) for x in call.arrays):
            return False
        if name == "custom_jvp_call":
            return internals.rule_name(inner.params) == internals.rule_name(eqn.params)
        spreads = name == "broadcast_in_dim" and not call.inputs[0].shape
        return call.facts.elementwise or spreads or name in internals.CALLS

    bodies = [*internals.bodies(eqn.params), internals.opened(rule.jaxpr)[0]]
    inside = (inner for body in bodies for top in body.eqns for inner in equations(top))
    return is_elementwise(eqn) and all(map(is_elementwise, inside))


def _converted(term: Term, dtype: str) -> Term:
    def convert(x: Array) -> list[Array]:
        return [jax.lax.convert_element_type(x, dtype)]

    name, specs = "convert_element_type", [Spec(term.spec.shape, dtype)]
    return called(NativeOp(name, (name, dtype), convert, specs, linear=((0,),)), [term])[1][0]


def _subscript(start_indices: Any, limit_indices: Any, strides: Any) -> str:
    axes = zip(start_indices, limit_indices, strides or [1] * len(start_indices), strict=True)
    parts = [
        f"{start}" if stop == start + 1 else slice_text(start, stop, step)
        for start, stop, step in axes
    ]
    return f"[{', '.join(parts)}]"


def _has_forward_mode(eqn: Any) -> bool:
    name, bodies = eqn.primitive.name, internals.bodies(eqn.params)
    # Out of bounds, an unchecked gather clamps its index, but its transpose drops the entry.
    unchecked = eqn.params.get("mode") is jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    if unchecked or name.startswith("custom_vjp"):
        return False
    if name == "custom_jvp_call":
        return True
    if name == "custom_linear_solve":
        product, transposed = internals.solve_products(eqn.params)
        if structure(product) == structure(transposed):
            return False  # a matrix declared symmetric stands for its transpose, even if it is not
        bodies = [internals.opened(product)[0]]  # the solver is never differentiated
    return all(_has_forward_mode(inner) for body in bodies for inner in body.eqns)


def _is_bounded(eqn: Any) -> bool:
    """Its body, if it has one, is judged apart."""
    name = eqn.primitive.name
    if not any(is_inexact(spec_of(var.aval).dtype) for var in eqn.outvars):
        return True
    if name == "custom_jvp_call":
        rule = read_rule(eqn)
        return rule is not None and all(map(_is_bounded, rule.others))
    if name == "div":
        return internals.is_literal(eqn.invars[1])
    return name in internals.CALLS or call_of(eqn).facts.bounded


def _common(eqn: Any, args: list[Term], spec: Spec) -> Term | None:
    """The equation as an operation that every framework has, if it is one."""
    name, params, common = eqn.primitive.name, eqn.params, call_of(eqn).facts.common
    placed = params.get("sharding") is not None or params.get("out_sharding") is not None
    if placed or not args or spec.dtype.startswith(("key<", "float0")):
        return None
    x = args[0]
    match name:
        case "copy":
            scopes = internals.scopes(eqn)
            marked = scopes and scopes[-1].startswith(markers.LABEL)
            label = marked and not internals.is_transposed(eqn) and markers.label_in(scopes[-1])
            return Term("label", args, spec, label) if label else x
        case _ if common == "stop":
            return Term("stop", args, spec)
        case "convert_element_type" if x.spec == spec:
            return x
        case "convert_element_type" if number_in(x) is not None and is_inexact(spec.dtype):
            value = np.asarray(number_in(x))
            return (
                None
                if value.dtype.kind == "c"
                else filled(value.astype(params["new_dtype"]).item(), spec)
            )
        case "squeeze" | "reshape" if name == "squeeze" or params["dimensions"] is None:
            return Term("reshape", [x], spec)
        case "transpose":
            return Term("transpose", args, spec, tuple(params["permutation"]))
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], x.spec.shape, strict=True))
            shape = tuple(sizes.get(axis, 1) for axis in range(len(spec.shape)))
            if list(sizes) != sorted(sizes):
                return None
            if x.spec.shape and shape != x.spec.shape:
                x = Term("reshape", [x], Spec(shape, spec.dtype))
            return x if x.spec == spec else Term("broadcast", [x], spec)
        case "select_n" if x.spec.dtype == "bool" and len(args) == 3 and is_inexact(spec.dtype):
            return Term("where", [x, args[2], args[1]], spec)
    if not is_inexact(x.spec.dtype) or any(arg.spec.dtype != x.spec.dtype for arg in args):
        return None
    if common == "power":
        return Term("power", args, spec, params.get("y", 2))
    plain = all(value is None for value in params.values())
    if plain and common and (common in COMPARISONS or spec.dtype == x.spec.dtype):
        return Term(common, args, spec)
    return None
