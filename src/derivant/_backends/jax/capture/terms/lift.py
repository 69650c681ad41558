"""A jaxpr as terms."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from derivant._backends.jax.core import internals, markers
from derivant._backends.jax.core.jaxprs import equations, walk
from derivant._backends.jax.core.keys import structure
from derivant._backends.jax.core.values import is_floating, spec_of
from derivant._ir.functions import COMPARISONS, FUNCTIONS
from derivant._ir.specs import Array, Spec, is_inexact
from derivant._ir.terms import Expression, NativeOp, Term, called, filled, number_in, unused

_ALIASES = {"add_any": "add"}
_LINEAR = {
    *("slice", "dynamic_slice", "gather", "rev", "reduce_sum", "cumsum", "convert_element_type"),
    *("split", "unstack", "real", "imag", "conj", "fft", "broadcast_in_dim", "reshape", "tile"),
}
_JOINTLY = {"pad": (0, 1), "dynamic_update_slice": (0, 1), "scatter-add": (0, 2), "complex": (0, 1)}
_BILINEAR = ("dot_general", "conv_general_dilated")
_MASKS = ("clamp", "select_n", "custom_jvp_call", "reduce_max", "reduce_min", "cond")


def lift(closed: Any, *, smooth: bool) -> Expression:
    lifter = _Lifter(smooth)
    variables = internals.opened(closed)[0].invars
    inputs = [Term("input", (), spec_of(var.aval), i) for i, var in enumerate(variables)]
    outputs = lifter.jaxpr(closed, inputs)
    dead = unused(lifter.made, [*lifter.effects, *outputs])
    return Expression(inputs, outputs, lifter.effects, dead=dead)


def _constant(array: Array, aval: Any) -> Term:
    spec = spec_of(aval)
    numeric = is_inexact(spec.dtype) or spec.dtype.startswith(("int", "uint", "bool"))
    if spec.shape or not numeric or internals.is_tracer(array):
        return Term("constant", (), spec, array)
    return filled(np.asarray(array).astype(aval.dtype).item(), spec)


class _Lifter:
    def __init__(self, smooth: bool) -> None:
        self.effects: list[Term] = []
        self.made: list[Term] = []
        self._smooth = smooth

    def jaxpr(self, closed: Any, inputs: Sequence[Term]) -> list[Term]:
        def step(eqn: Any, args: list[Term]) -> Sequence[Term]:
            results = self._equation(eqn, args)
            self.made += results
            return results

        return walk(closed, inputs, step, lambda var, array: _constant(array, var.aval))

    def _equation(self, eqn: Any, args: list[Term]) -> Sequence[Term]:
        name, specs = eqn.primitive.name, [spec_of(var.aval) for var in eqn.outvars]
        if (body := internals.called(eqn)) and (self._smooth or name not in internals.CHECKPOINTS):
            return self.jaxpr(body, args)
        if len(specs) == 1 and (term := _common(eqn, args, specs[0])):
            return [term]
        inner = {other.primitive.name for other in equations(eqn)}
        native = NativeOp(
            internals.custom_function(eqn.params)[0] if "call_jaxpr" in eqn.params else name,
            _key(eqn),
            lambda *arrays: internals.bind_equation(eqn, arrays),
            specs,
            effect=bool(eqn.effects),
            linear=_linear(eqn),
            forward=not any(other.startswith("custom_vjp") for other in inner),
            masks=name in _MASKS,
            custom=any(other.startswith("custom_") for other in inner),
            index=_subscript(**eqn.params) if name == "slice" else "",
        )
        call, results = called(native, args)
        self.effects += [call] * native.effect
        return results


def _subscript(start_indices: Any, limit_indices: Any, strides: Any) -> str:
    axes = zip(start_indices, limit_indices, strides or [1] * len(start_indices), strict=True)
    parts = (f"{a}" if b == a + 1 else f"{a}:{b}" + f":{step}" * (step != 1) for a, b, step in axes)
    return f"[{', '.join(parts)}]"


def _linear(eqn: Any) -> tuple[tuple[int, ...], ...]:
    name = eqn.primitive.name
    if name in _BILINEAR:
        return (0,), (1,)
    if name in ("concatenate", "stack"):
        return (tuple(range(len(eqn.invars))),)
    if name == "gather" and eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        return ()
    return ((0,),) if name in _LINEAR else (_JOINTLY[name],) if name in _JOINTLY else ()


def _key(eqn: Any) -> Hashable:
    """Each call of a function with a custom rule has new parameters, so the rule itself is read."""
    if eqn.primitive.name != "custom_jvp_call":
        return eqn.primitive, structure(eqn.params)
    body = structure(eqn.params, bodies_only=True), internals.rule_source(eqn.params)
    if internals.has_jaxs_rule(eqn.params):
        return body
    moving = range(eqn.params["num_consts"], len(eqn.invars))
    try:
        rule = internals.rule_of(eqn, [i for i in moving if is_floating(eqn.invars[i].aval)])
    except Exception:  # a rule that nothing has needed may be unable to run
        return object()
    for inner in (e for top in internals.opened(rule)[0].eqns for e in equations(top)):
        if inner.primitive.name.startswith(("custom_jvp", "custom_vjp")) and not (
            inner.primitive is eqn.primitive
            and (
                internals.rule_source(inner.params) == body[1]
                or internals.has_jaxs_rule(inner.params)
            )
        ):
            return object()
    return body, structure({"call_jaxpr": rule}, bodies_only=True)


def _common(eqn: Any, args: list[Term], spec: Spec) -> Term | None:
    """The equation as an operation that every framework has, if it is one."""
    name, params = _ALIASES.get(eqn.primitive.name, eqn.primitive.name), eqn.params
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
        case "stop_gradient":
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
    if name in ("integer_pow", "square"):
        return Term("power", args, spec, params.get("y", 2))
    plain = all(value is None for value in params.values())
    if plain and name in FUNCTIONS and (name in COMPARISONS or spec.dtype == x.spec.dtype):
        return Term(name, args, spec)
    return None
