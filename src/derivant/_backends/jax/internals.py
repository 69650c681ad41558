"""Everything that reads JAX's unstable or version-dependent structures."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import compilation_cache, config
from jax._src.source_info_util import _source_info_context
from jax.extend import core, linear_util, source_info_util
from jax.interpreters import ad, batching, mlir

from derivant._backends.patch import Patch
from derivant._graph.specs import Array
from derivant._source import Line, first_users, is_users

CHECKPOINTS = ("remat2", "checkpoint")
CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_CALLS = ("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", *CHECKPOINTS)


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_literal(var: Any) -> bool:
    return isinstance(var, core.Literal)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Array]]:
    """A jaxpr and its constants, whether or not this version wraps it in a `ClosedJaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def called(eqn: Any) -> Any | None:
    return body_of(eqn.primitive.name, eqn.params)


def body_of(name: str, params: dict[str, Any]) -> Any | None:
    """The body of a primitive that only calls it. Never that of a custom derivative rule."""
    return params.get("jaxpr", params.get("call_jaxpr")) if name in _CALLS else None


def bodies(params: dict[str, Any]) -> list[Any]:
    return list(core.jaxprs_in_params(params))


def bind(primitive: Any, params: dict[str, Any], inputs: Sequence[Array]) -> Sequence[Array]:
    results = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def bind_equation(
    eqn: Any, inputs: Sequence[Array], params: dict[str, Any] | None = None
) -> Sequence[Array]:
    with eqn.ctx.manager:
        return bind(eqn.primitive, params or eqn.params, inputs)


def folded(array: Array) -> Array | None:
    """The value of a tracer that `jit` computes from constants alone, such as a fixed index."""
    values: dict[int, Array | None] = {}

    def fold(x: Array) -> Array | None:
        if not is_tracer(x):
            return x
        if id(x) not in values:
            values[id(x)] = None
            if hasattr(x, "get_const") and (constant := x.get_const()) is not None:
                values[id(x)] = fold(constant)
            elif (eqn := getattr(x, "parent", None)) and hasattr(eqn, "in_tracers"):
                results = _partly(eqn, list(map(fold, eqn.in_tracers)))
                values[id(x)] = results[eqn.outvars.index(x.val)]
        return values[id(x)]

    try:
        return fold(array)
    except RecursionError:
        return None


def _partly(eqn: Any, inputs: Sequence[Array | None]) -> Sequence[Array | None]:
    """Those results of an equation that follow from the inputs that are not `None`."""
    if (body := called(eqn)) is None:
        unknown = eqn.effects or any(x is None or is_tracer(x) for x in inputs)
        return [None] * len(eqn.outvars) if unknown else bind_equation(eqn, inputs)
    jaxpr, consts = opened(body)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def read(var: Any) -> Array | None:
        return var.val if is_literal(var) else values[var]

    for inner in jaxpr.eqns:
        values.update(zip(inner.outvars, _partly(inner, [*map(read, inner.invars)]), strict=True))
    return list(map(read, jaxpr.outvars))


def solve_linear(
    params: dict[str, Any], operands: Sequence[Array], run: Callable[..., Sequence[Array]]
) -> Sequence[Array]:
    """The value of a `custom_linear_solve`, whose solver's body is given to `run`."""
    lengths = params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    consts = operands[start : start + lengths.solve]
    return run(params["jaxprs"].solve, [*consts, *operands[sum(lengths) :]])


def retyped_scatter(params: dict[str, Any], dtype: Any) -> dict[str, Any]:
    """A scatter's parameters, for operands of `dtype`, if it combines them by one primitive."""
    combine = params.get("update_jaxpr")
    if combine is None or len(combine.eqns) != 1 or combine.invars[0].aval.dtype == dtype:
        return params
    eqn, scalar = combine.eqns[0], jax.ShapeDtypeStruct((), dtype)
    retraced = jax.make_jaxpr(lambda a, b: bind_equation(eqn, (a, b)[: len(eqn.invars)]))
    return params | {"update_jaxpr": opened(retraced(scalar, scalar))[0]}


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def users_line(eqn: Any) -> Line | None:
    traceback = eqn.source_info.traceback
    frames = () if traceback is None else traceback.frames
    return first_users(Line(frame.file_name, frame.line_num) for frame in frames)


def file_of(jaxpr: Any) -> str | None:
    return opened(jaxpr)[0].debug_info.func_filename


def is_jitted(jaxpr: Any) -> bool:
    return opened(jaxpr)[0].debug_info.traced_for == "jit"


def is_users_function(jaxpr: Any) -> bool:
    """Whether the user wrote it. A library's cached jaxpr remembers its first caller's lines."""
    file = file_of(jaxpr)
    return file is not None and is_users(file)


def custom_rule(params: dict[str, Any]) -> tuple[str, Line | None] | None:
    """The name of a function with a custom rule, and where the rule was written."""
    if len(functions := params.get("subfuns", ())) < 2:
        return None
    name = functions[0].debug_info.func_name
    for info in (functions[-1].debug_info, functions[0].debug_info):
        if info.func_filename and info.func_lineno:
            return name, Line(info.func_filename, info.func_lineno)
    return name, None


def custom_function(params: dict[str, Any]) -> tuple[str, str | None]:
    """The name and file of a function with a custom rule, in a trace or in a jaxpr."""
    function = params["subfuns"][0] if "subfuns" in params else opened(params["call_jaxpr"])[0]
    return function.debug_info.func_name, function.debug_info.func_filename


def residual_count(eqn: Any) -> int | None:
    """For the linear part of a `custom_vjp`, how many of its operands are not tangents."""
    return eqn.params["num_res"] if eqn.primitive.name == "custom_lin" else None


def rule_file(params: dict[str, Any]) -> str | None:
    return params["jvp_jaxpr_fun"].debug_info.func_filename


def rule_source(params: dict[str, Any]) -> str | None:
    return params["jvp_jaxpr_fun"].debug_info.func_src_info


def rule_of(eqn: Any, moving: Sequence[int]) -> Any:
    """A `custom_jvp_call` as a jaxpr from its operands and some tangents, to results and theirs."""

    def rule(operands: Sequence[Array], tangents: Sequence[Array]) -> Any:
        def function(*moved: Array) -> Sequence[Array]:
            given = dict(zip(moving, moved, strict=True))
            return bind_equation(eqn, [given.get(i, x) for i, x in enumerate(operands)])

        return jax.jvp(function, [operands[i] for i in moving], list(tangents))

    avals = [var.aval for var in eqn.invars]
    like = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    return jax.make_jaxpr(rule)(like, [like[i] for i in moving])


def repeats(rule: Any, eqn: Any) -> bool:
    """Whether a jaxpr from `rule_of` gets its value by calling the function, rule and all."""
    jaxpr, count = opened(rule)[0], len(eqn.outvars)
    info = eqn.params["jvp_jaxpr_fun"].debug_info.func_src_info
    return any(
        inner.primitive is eqn.primitive
        and list(inner.outvars) == list(jaxpr.outvars[:count])
        and list(inner.invars) == list(jaxpr.invars[: len(eqn.invars)])
        and inner.params["jvp_jaxpr_fun"].debug_info.func_src_info == info
        for inner in jaxpr.eqns
    )


def evaluate(jaxpr: Any, consts: Sequence[Array], inputs: Sequence[Array]) -> Sequence[Array]:
    """Run a jaxpr, so that its operations keep their source lines."""
    return jax.core.eval_jaxpr(jaxpr, consts, *inputs)


def _reusable(function: Any) -> Any:
    """A custom rule's functions can be called only once, unless their stores are emptied."""

    def call(*args: Any) -> Any:
        for store in function.stores:
            if store is not None:
                store.reset()
        return function.call_wrapped(*args)

    return linear_util.wrap_init(call, debug_info=function.debug_info)


class Listening(jax.core.Trace):
    """A trace without tracers, which gives each primitive that is bound to `listener`."""

    def __init__(self, listener: Callable[[Any, Sequence[Array], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._listener = listener
        self._parent: Any = core.find_top_trace(())
        self.requires_low = self._parent.requires_low

    def installed(self) -> AbstractContextManager[Any]:
        return core.set_current_trace(self)

    def suspended(self) -> AbstractContextManager[Any]:
        return core.set_current_trace(self._parent)

    def is_current(self) -> bool:
        return core.find_top_trace(()) is self

    def stage_value(self, val: Any) -> Any:
        return self._parent.stage_value(val)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with self.installed():
            return self._listener(primitive, args, params)

    def process_call(self, primitive: Any, f: Any, args: Any, params: Any, /) -> Any:
        with self.installed():
            return f.call_wrapped(*args)

    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        functions = _reusable(fun), _reusable(jvp)
        return self.process_primitive(primitive, args, params | {"subfuns": functions})

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        functions = _reusable(fun), _reusable(fwd), bwd
        return self.process_primitive(primitive, args, params | {"subfuns": functions})


@cache
def item_patches() -> list[Patch]:
    with jax.ensure_compile_time_eval():
        concrete = type(jax.device_put(np.zeros(())))
    return [Patch(concrete, "item"), Patch(jax.core.Tracer, "item")]


def scope_entries(source: Any) -> list[Any]:
    """The open `named_scope`s. Each has a `name`, and is another object for each `with`."""
    return [e for e in source.name_stack.stack if type(e).__name__ == "Scope"]


def scopes(eqn: Any) -> list[str]:
    return [entry.name for entry in scope_entries(eqn.source_info)]


current_source = source_info_util.current


def current_scopes() -> list[Any]:
    return [e for e in source_info_util.current_name_stack().stack if type(e).__name__ == "Scope"]


def with_own_lines(params: dict[str, Any]) -> dict[str, Any]:
    """What a custom backward binds would otherwise be given the line of the forward call."""
    functions = params.get("subfuns", ())
    backward = functions[2] if len(functions) == 3 else params.get("bwd")
    if backward is None:
        return params

    def call(*args: Any) -> Any:
        before = _source_info_context.context
        _source_info_context.context = source_info_util.SourceInfo(None, before.name_stack)
        try:
            return backward.call_wrapped(*args)
        finally:
            _source_info_context.context = before

    wrapped = linear_util.wrap_init(call, debug_info=backward.debug_info)
    return params | ({"subfuns": (*functions[:2], wrapped)} if functions else {"bwd": wrapped})


def is_transposed(eqn: Any) -> bool:
    stack = eqn.source_info.name_stack.stack
    return any(type(e).__name__ == "Transform" and e.name == "transpose" for e in stack)


def eagerly() -> AbstractContextManager[Any]:
    """Steps outside every transform."""
    return jax.core.eval_context()


def is_staging() -> bool:
    """Whether what is bound now may end up in a jaxpr."""
    trace = core.find_top_trace(())
    while "Jaxpr" not in type(trace).__name__ and getattr(trace, "parent_trace", None) is not None:
        trace = trace.parent_trace
    return type(trace).__name__ != "EvalTrace"


def is_eager() -> bool:
    return type(core.find_top_trace(())).__name__ == "EvalTrace"


def trace_context() -> Hashable:
    """The settings that a trace depends on, such as the default precision."""
    return config.trace_context()


def resizing_primitive(name: str, on_host: Callable[..., Array], traced: Any) -> Any:
    """A linear primitive with a `shape`, which is its own transpose, and compiles only in `jit`."""
    primitive = core.Primitive(name)

    def transposed(cotangent: Any, x: Any, *, shape: Any) -> list[Any]:
        return [primitive.bind(cotangent, shape=x.aval.shape)]

    def batched(xs: Any, axes: Any, *, shape: Any) -> tuple[Array, int]:
        (x,), (axis,) = xs, axes
        return primitive.bind(x, shape=(*shape[:axis], x.shape[axis], *shape[axis:])), axis

    primitive.def_impl(on_host)
    primitive.def_abstract_eval(lambda x, *, shape: x.update(shape=shape))
    mlir.register_lowering(primitive, mlir.lower_fun(traced, multiple_results=False))
    ad.deflinear2(primitive, transposed)
    batching.primitive_batchers[primitive] = batched
    return primitive


def mend_compile_cache(folder: Path) -> None:
    """Remove what a killed writer left. JAX would never replace it, or write any other entry."""
    from filelock import FileLock

    with FileLock(folder / ".lockfile", timeout=60):
        for entry in folder.glob("*-cache"):
            stamp, mended = entry.with_name(entry.name[:-5] + "atime"), folder / ".mended"
            if stamp.exists() and mended.exists() and _is_older(entry, mended):
                continue
            try:
                compilation_cache.decompress_executable(entry.read_bytes())
                stamp.touch()
            except Exception:  # each compressor has errors of its own
                entry.unlink()
                stamp.unlink(missing_ok=True)
        (folder / ".mended").touch()


def _is_older(first: Path, second: Path) -> bool:
    return first.stat().st_mtime_ns < second.stat().st_mtime_ns


def marker(array: Array) -> Array:
    """An identity that is linear, and that compiles to nothing."""
    return core.primitives.copy_p.bind(array)


def literal(value: Any) -> Any:
    return core.Literal(value, jax.typeof(value))


class _Identity:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def structure(value: Any, *, bodies_only: bool = False) -> Hashable:
    """A key that is equal for parameters that mean the same, such as two traces of one body.

    With `bodies_only`, the custom rule that they hold is left out, and so are those inside.
    """
    if bodies_only:
        return _jaxpr_structure(*opened(value["call_jaxpr"]), bodies_only=True)
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _jaxpr_structure(*opened(value))
    if isinstance(value, dict):
        return tuple((name, structure(item)) for name, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(structure, value))
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    typed: Any = type(value), value
    return typed


def _jaxpr_structure(jaxpr: Any, consts: Sequence[Array], *, bodies_only: bool = False) -> Hashable:
    numbers: dict[Any, int] = {}

    def atom(var: Any) -> Hashable:
        aval = var.aval.strip_weak_type() if bodies_only else var.aval
        if not is_literal(var):
            return numbers.setdefault(var, len(numbers)), aval
        scalar = var.aval.shape == () and not is_tracer(var.val)
        return (np.asarray(var.val).tobytes() if scalar else _Identity(var.val)), aval

    def atoms(variables: Sequence[Any]) -> Hashable:
        return tuple(map(atom, variables))

    def params(eqn: Any) -> Hashable:
        body = called(eqn) or (eqn.params.get("call_jaxpr") if bodies_only else None)
        if body is None or not bodies_only:
            return structure(eqn.params)
        return _jaxpr_structure(*opened(body), bodies_only=True)

    inputs = atoms([*jaxpr.constvars, *jaxpr.invars])
    eqns = tuple(
        (eqn.primitive, params(eqn), atoms(eqn.invars), atoms(eqn.outvars)) for eqn in jaxpr.eqns
    )
    return inputs, eqns, atoms(jaxpr.outvars), tuple(map(_Identity, consts))
