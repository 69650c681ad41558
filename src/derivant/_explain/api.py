"""`dv.grad_graph`, `dv.graph`, `dv.memory` and `dv.memory_ratio`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from derivant._backends import candidates, for_explain, mixed
from derivant._backends.compiler import outside_compiler
from derivant._backends.core import Backend
from derivant._backends.explain import ExplainBackend, ExplainRequest
from derivant._explain.memory import Memory, ratio_of
from derivant._explain.picture import Picture
from derivant._util.arguments import (
    argument_names,
    function_name,
    refuse_parameter_generators,
    require_callable,
    require_flags,
    split_wrt,
)
from derivant._util.errors import BadValueError
from derivant._util.randomness import Randomness
from derivant._util.reachable import reachable

_STAGES = ("traced", "compiled")


@outside_compiler
def grad_graph(f: Callable[..., Any], *args: Any, wrt: Any = None, values: bool = False) -> Picture:
    """A picture of the gradient of `f` at `args`: forward, backward, and what is saved between.

    Arguments, modules and random state are left as they were.

    Args:
        f: A JAX or PyTorch function or module that returns a real scalar.
        args: Arrays, pytrees or anything else. `jax.ShapeDtypeStruct`s and meta tensors will do,
            unless Python reads a value.
        wrt: An argument position, a PyTorch module or tensor, or a tuple of these. By default,
            every floating argument and trainable parameter.
        values: Whether to show each value's numbers, and its adjoint.
    """
    require_flags("dv.grad_graph", values=values)
    with _prepared("dv.grad_graph", f, args, wrt, bool(values)) as (backend, request):
        return Picture(backend.gradient(request), f"Gradient of {function_name(f)}", gradient=True)


@outside_compiler
def graph(f: Callable[..., Any], *args: Any, stage: str = "traced") -> Picture:
    """A picture of `f` at `args`.

    Args:
        f: A JAX or PyTorch function or module.
        args: As for `grad_graph`.
        stage: "traced" for the operations as written. "compiled" for XLA's optimised program, or
            the graphs that `torch.compile` hands its compiler.
    """
    if stage not in _STAGES:
        raise BadValueError._at("dv.graph", f"stage is {stage!r}", 'give "traced" or "compiled".')
    with _prepared("dv.graph", f, args) as (backend, request):
        if stage == "compiled":
            return Picture(
                backend.compiled(request), f"{function_name(f)}, compiled", gradient=False
            )
        return Picture(backend.traced(request), function_name(f), gradient=False)


@outside_compiler
def memory(f: Callable[..., Any], *args: Any, wrt: Any = None) -> Memory:
    """What reverse mode keeps for the gradient of `f` at `args`, and what is worth recomputing.

    The arguments are those of `grad_graph`. `f` runs, or is traced, twice.
    """
    with _prepared("dv.memory", f, args, wrt) as (backend, request):
        return Memory(backend.footprint(request), function_name(f))


@outside_compiler
def memory_ratio(f: Callable[..., Any], *args: Any, wrt: Any = None) -> float:
    """The bytes that reverse mode saves, over the most that a plain evaluation needs at once."""
    with _prepared("dv.memory_ratio", f, args, wrt) as (backend, request):
        return ratio_of(backend.footprint(request, measure=False))


@contextmanager
def _prepared(
    call: str, f: Callable[..., Any], args: Sequence[Any], wrt: Any = None, values: bool = False
) -> Iterator[tuple[ExplainBackend, ExplainRequest]]:
    """Checks the arguments. Inside it, `f` draws from copies of Python's random generators."""
    require_callable(call, {"f": f})
    refuse_parameter_generators(call, "args", args)
    positions, targets = split_wrt(call, wrt, len(args))
    names = argument_names(f, len(args))
    reached = reachable({"f": f, **dict(zip(names, args, strict=True))})
    backend = _backend_for(call, [f, *args], reached.values())
    with Randomness(list(reached.values())).replay():
        yield backend, ExplainRequest(call, f, args, names, reached, positions, targets, values)


def _backend_for(call: str, given: Sequence[Any], reached: Iterable[Any]) -> ExplainBackend:
    """The back end of the arguments, or else of what `f` closes over."""
    backends = candidates((), call, "args")

    def holding(things: Iterable[Any]) -> list[Backend]:
        return [b for b in backends if any(map(for_explain(b.name).recognises, things))]

    owners = holding([leaf for backend in backends for leaf in backend.flatten(given)[0]])
    if len(owners) > 1:
        raise mixed(call, "f and its arguments hold both JAX arrays and PyTorch tensors")
    owners = owners or holding(list(reached)) or backends
    return for_explain(owners[0].name)
