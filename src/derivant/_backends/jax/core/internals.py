"""Everything that reads JAX's unstable or version-dependent structures."""

import inspect
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import count, takewhile
from operator import is_
from types import CodeType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax._src import api, compilation_cache, config
from jax._src.source_info_util import _source_info_context
from jax.extend import core, linear_util, source_info_util
from jax.interpreters import ad, batching, mlir

from derivant._ir.specs import Array
from derivant._util.patch import Patch
from derivant._util.source import Line, first_users, in_package, is_plumbing, is_users

CHECKPOINTS = ("remat2", "checkpoint")
CUSTOM = ("custom_jvp_call", "custom_vjp_call")
CALLS = ("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", *CHECKPOINTS)


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_differentiated(value: Any) -> bool:
    """Whether it carries a tangent, perhaps under `vmap`. A `jit` inside `grad` hides that."""
    while is_tracer(value):
        if hasattr(type(value), "tangent"):
            return True
        value = value.val if hasattr(type(value), "batch_dim") else None
    return False


def is_literal(var: Any) -> bool:
    return isinstance(var, core.Literal)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Array]]:
    """A jaxpr and its constants, whether or not this version wraps it in a `ClosedJaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def called(eqn: Any) -> Any | None:
    return body_of(eqn.primitive.name, eqn.params)


def body_of(name: str, params: dict[str, Any]) -> Any | None:
    """The body of a primitive that only calls it. Never that of a custom derivative rule."""
    return params.get("jaxpr", params.get("call_jaxpr")) if name in CALLS else None


def bodies(params: dict[str, Any]) -> list[Any]:
    return list(core.jaxprs_in_params(params))


def with_params(closed: Any, changes: Callable[[Any], dict[str, Any]]) -> Any:
    """A jaxpr in which each equation, in bodies too, takes the parameters `changes(eqn)`."""

    def inside(value: Any) -> Any:
        if is_jaxpr(value):
            return with_params(value, changes)
        if type(value) is not tuple:
            return value
        items = tuple(map(inside, value))
        return value if all(map(is_, items, value)) else items

    def changed(eqn: Any) -> Any:
        params = {name: inside(value) for name, value in eqn.params.items()} | changes(eqn)
        same = all(map(is_, params.values(), eqn.params.values()))
        return eqn if same else eqn.replace(params=params)

    jaxpr = opened(closed)[0]
    eqns = list(map(changed, jaxpr.eqns))
    if all(map(is_, eqns, jaxpr.eqns)):
        return closed
    rewritten = jaxpr.replace(eqns=eqns)
    return rewritten if jaxpr is closed else closed.replace(jaxpr=rewritten)


def bind(primitive: Any, params: dict[str, Any], inputs: Sequence[Array]) -> Sequence[Array]:
    results = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def bind_equation(
    eqn: Any, inputs: Sequence[Array], params: dict[str, Any] | None = None
) -> Sequence[Array]:
    with eqn.ctx.manager:
        return bind(eqn.primitive, params or eqn.params, inputs)


def constant_in(tracer: Array) -> Array | None:
    """The array that `jit` lifted into a tracer, if that is all it is."""
    return tracer.get_const() if hasattr(tracer, "get_const") else None


def making_of(tracer: Array) -> tuple[Any, Sequence[Array], int] | None:
    """Under `jit`: the equation that made it, its operands, and which result it is."""
    if (eqn := getattr(tracer, "parent", None)) and hasattr(eqn, "in_tracers"):
        return eqn, eqn.in_tracers, eqn.outvars.index(tracer.val)
    return None


def varying_axes(aval: Any) -> frozenset[Any]:
    return getattr(getattr(aval, "manual_axis_type", None), "varying", frozenset())


def solve_linear(
    params: dict[str, Any], operands: Sequence[Array], run: Callable[..., Sequence[Array]]
) -> Sequence[Array]:
    """The value of a `custom_linear_solve`, whose solver's body is given to `run`."""
    lengths = params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    consts = operands[start : start + lengths.solve]
    return run(params["jaxprs"].solve, [*consts, *operands[sum(lengths) :]])


def solve_products(params: dict[str, Any]) -> tuple[Any, Any]:
    """The jaxprs by which a `custom_linear_solve` applies its matrix, and the transpose."""
    return params["jaxprs"].matvec, params["jaxprs"].vecmat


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


def users_line(eqn: Any, body: Any = None) -> Line | None:
    """`body` is the jaxpr that holds `eqn`, if it may have been traced for another call."""
    traceback = eqn.source_info.traceback
    frames = () if traceback is None else traceback.frames
    lines = (Line(frame.file_name, frame.line_num) for frame in frames)
    file = None if body is None else file_of(body)
    if file is None or is_plumbing(file) or is_users(file):
        return first_users(lines)
    # A library's cached jaxpr remembers its first caller's lines. Only a callback's are sure.
    innermost = next((line for line in lines if not is_plumbing(line.file)), None)
    return innermost if innermost is not None and is_users(innermost.file) else None


def stack_of(eqn: Any) -> list[tuple[CodeType, int]]:
    """The code and instruction of each frame that bound `eqn`, innermost first."""
    traceback = eqn.source_info.traceback
    return [] if traceback is None else list(zip(*traceback.raw_frames(), strict=True))


def lines_in_body(eqn: Any, innermost: Line | None) -> tuple[Line, ...]:
    """The user's lines that bound `eqn`, outermost first, from the function that was traced on."""
    traceback = eqn.source_info.traceback
    if traceback is None or innermost is None:
        return ()
    frames = takewhile(lambda frame: "trace_to_jaxpr" not in frame.function_name, traceback.frames)
    lines = [Line(f.file_name, f.line_num) for f in frames if is_users(f.file_name, innermost.file)]
    return tuple(reversed(lines))


def file_of(jaxpr: Any) -> str | None:
    return opened(jaxpr)[0].debug_info.func_filename


def is_jitted(jaxpr: Any) -> bool:
    return opened(jaxpr)[0].debug_info.traced_for == "jit"


def is_frameworks_function(jaxpr: Any) -> bool:
    file = file_of(jaxpr)
    return file is None or is_plumbing(file)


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


def has_jaxs_rule(params: dict[str, Any]) -> bool:
    """Whether JAX itself wrote the rule of a `custom_jvp_call`."""
    return in_package(params["jvp_jaxpr_fun"].debug_info.func_filename or "", "jax")


def rule_name(params: dict[str, Any]) -> str:
    return params["jvp_jaxpr_fun"].debug_info.func_name


def rule_source(params: dict[str, Any]) -> str | None:
    return params["jvp_jaxpr_fun"].debug_info.func_src_info


def rule_of(eqn: Any, moving: Sequence[int]) -> Any:
    """A `custom_jvp_call` as a jaxpr from its operands and some tangents, to results and theirs."""

    def rule(operands: Sequence[Array], tangents: Sequence[Array]) -> Any:
        def function(*moved: Array) -> Sequence[Array]:
            given = dict(zip(moving, moved, strict=True))
            return bind_equation(eqn, [given.get(i, x) for i, x in enumerate(operands)])

        return jax.jvp(function, [operands[i] for i in moving], list(tangents))

    like = [var.aval for var in eqn.invars]
    with eqn.ctx.manager:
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


def store_programs_in(store: Any) -> None:
    """Replace the object whose `get` and `put` JAX's cache on disk calls."""
    compilation_cache.reset_cache()
    cache: Any = SimpleNamespace(get=store.get, put=store.put, _path=store.folder)
    compilation_cache._cache = cache


def stores_programs_in(store: Any) -> bool:
    """What JAX asks at each compile. A real client is not used, since that would start it."""
    cache: Any = compilation_cache._get_cache(SimpleNamespace(runtime_type=""))
    return cache is not None and cache.put == store.put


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


def is_transposing() -> bool:
    """Whether what is bound now belongs to a backward pass."""
    stack = source_info_util.current_name_stack().stack
    return any(type(e).__name__ == "Transform" and e.name == "transpose" for e in stack)


@cache
def _vjp_patches() -> tuple[Patch, Patch]:
    """`jax.grad` looks the function up in the module that defines both."""
    return Patch(api, "vjp"), Patch(jax, "vjp")


@contextmanager
def around_vjp(listener: Callable[..., Any]) -> Iterator[None]:
    """Hears this thread's calls of `jax.vjp`, those that `jax.grad` makes too."""
    inner, public = _vjp_patches()
    with inner.listening(listener), public.listening(listener):
        yield


_unused_offsets = count(2**20)


def retracing() -> AbstractContextManager[Any]:
    """Jitted functions are traced anew, and those traces serve no later call.

    The offset of random seeds is a part of each trace's key, and changes no shape. A context of our
    own would lengthen every key, and so make the user's functions compile again.
    """
    return config.random_seed_offset(next(_unused_offsets))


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


def value_readers() -> dict[CodeType, str]:
    """The code through which Python reads a concrete array, each with the name of that argument."""
    from jax._src import array, core

    functions = {
        array.ArrayImpl._value.fget: "self",
        core.concrete_or_error: "val",
        core.to_concrete_value: "x",
    }
    return {inspect.unwrap(function).__code__: name for function, name in functions.items()}


def trace_context() -> Hashable:
    """The settings that a trace depends on, such as the default precision."""
    return config.trace_context()


def resizing_primitive(name: str, eagerly: Callable[..., Array], traced: Any) -> Any:
    """A linear primitive with a `shape`, which is its own transpose."""
    primitive = core.Primitive(name)

    def transposed(cotangent: Any, x: Any, *, shape: Any) -> list[Any]:
        return [primitive.bind(cotangent, shape=x.aval.shape)]

    def batched(xs: Any, axes: Any, *, shape: Any) -> tuple[Array, int]:
        (x,), (axis,) = xs, axes
        return primitive.bind(x, shape=(*shape[:axis], x.shape[axis], *shape[axis:])), axis

    primitive.def_impl(eagerly)
    primitive.def_abstract_eval(lambda x, *, shape: x.update(shape=shape))
    mlir.register_lowering(primitive, mlir.lower_fun(traced, multiple_results=False))
    ad.deflinear2(primitive, transposed)
    batching.primitive_batchers[primitive] = batched
    return primitive


def elementwise_primitive(
    name: str, function: Callable[[Array], Array], jvp: Callable[..., Array]
) -> Any:
    """Of one array, whose type it keeps. Only `jvp(tangent, x)` is given its parameters."""
    primitive = core.Primitive(name)

    def run(x: Array, **params: Any) -> Array:
        return function(x)

    primitive.def_impl(run)
    primitive.def_abstract_eval(lambda x, **params: x)
    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=False))
    ad.defjvp(primitive, jvp)
    batching.defvectorized(primitive)
    return primitive


def marker(array: Array) -> Array:
    """An identity that is linear, and that compiles to nothing."""
    return core.primitives.copy_p.bind(array)


def literal(value: Any) -> Any:
    return core.Literal(value, jax.typeof(value))


NNX_WRITE_CHECK = "_check_can_update"
"""The method that a variable of Flax NNX calls before each write."""


def nnx_trace() -> Any:
    """The current trace, as NNX notes it in a variable."""
    return sys.modules["flax.nnx.tracers"].TraceState()


@cache
def nnx_trace_checks() -> Patch:
    """The method by which NNX asks whether an object belongs to the current trace."""
    return Patch(sys.modules["flax.nnx.tracers"].TraceState, "is_valid")


def nnx_can_write(variable: Any) -> bool:
    return variable._can_update


def nnx_lend(variable: Any) -> Callable[[], None]:
    """Let the current trace write to it. Gives the function that puts it back as it was."""
    before = {name: getattr(variable, name) for name in ("_trace_state", "_raw_value")}
    object.__setattr__(variable, "_trace_state", nnx_trace())

    def give_back() -> None:
        for name, value in before.items():
            object.__setattr__(variable, name, value)

    return give_back
