"""`dv.grad_graph`, `dv.graph`, `dv.memory` and `dv.memory_ratio`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from derivant._util.errors import BadTypeError, BadValueError
from derivant._util.randomness import Randomness
from derivant._util.reachable import reachable

_STAGES = ("traced", "compiled")


@outside_compiler
def grad_graph(
    f: Callable[..., Any], *args: Any, wrt: Any = None, values: bool = False, **kwargs: Any
) -> Picture:
    """A picture of the gradient of `f` at `args`: forward, backward, and what is saved between.

    Arguments, modules and random state are left as they were.

    Args:
        f: A JAX or PyTorch function or module. It returns a real scalar, or `(loss, aux)`, or a
            dict or an object with a `loss`, as a Hugging Face model does.
        args: Arrays, pytrees or anything else. `jax.ShapeDtypeStruct`s and meta tensors will do,
            unless Python reads a value.
        wrt: An argument's position or keyword, a PyTorch module or tensor, or a tuple of these. By
            default, every floating argument and trainable parameter.
        values: Whether to show each value's numbers, and its adjoint.
        kwargs: Keyword arguments for `f`, which are treated as `args` are.
    """
    require_flags("dv.grad_graph", values=values)
    with _prepared("dv.grad_graph", f, args, kwargs, wrt, bool(values)) as (backend, request):
        return Picture(backend.gradient(request), f"Gradient of {function_name(f)}", gradient=True)


@outside_compiler
def graph(f: Callable[..., Any], *args: Any, stage: str = "traced", **kwargs: Any) -> Picture:
    """A picture of `f` at `args`.

    Args:
        f: A JAX or PyTorch function or module.
        args: As for `grad_graph`.
        stage: "traced" for the operations as written. "compiled" for XLA's optimised program, or
            the graphs that `torch.compile` hands its compiler.
        kwargs: Keyword arguments for `f`.
    """
    if stage not in _STAGES:
        raise BadValueError._at("dv.graph", f"stage is {stage!r}", 'give "traced" or "compiled".')
    with _prepared("dv.graph", f, args, kwargs) as (backend, request):
        if stage == "compiled":
            return Picture(
                backend.compiled(request), f"{function_name(f)}, compiled", gradient=False
            )
        return Picture(backend.traced(request), function_name(f), gradient=False)


@outside_compiler
def memory(f: Callable[..., Any], *args: Any, wrt: Any = None, **kwargs: Any) -> Memory:
    """What a gradient or a training step keeps in memory, and what is worth recomputing.

    The arguments are those of `grad_graph`. But `f` may also be a whole step, which runs its own
    backward pass and optimiser, and returns anything. It runs, or is traced, more than once, and
    the model, its gradients and the optimiser are left as they were.
    """
    with _prepared("dv.memory", f, args, kwargs, wrt) as (backend, request):
        return Memory(backend.footprint(request), function_name(f))


@outside_compiler
def memory_ratio(f: Callable[..., Any], *args: Any, wrt: Any = None, **kwargs: Any) -> float:
    """The bytes that reverse mode saves, over the most that a plain evaluation needs at once."""
    with _prepared("dv.memory_ratio", f, args, kwargs, wrt) as (backend, request):
        return ratio_of(backend.footprint(request, measure=False))


@contextmanager
def _prepared(
    call: str,
    f: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    wrt: Any = None,
    values: bool = False,
) -> Iterator[tuple[ExplainBackend, ExplainRequest]]:
    """Checks the arguments. Inside it, `f` draws from copies of Python's random generators."""
    require_callable(call, {"f": f})
    _require_keywords(call, f, kwargs)
    inputs = [*args, *kwargs.values()]
    refuse_parameter_generators(call, "args", inputs)
    positions, targets = split_wrt(call, wrt, len(args))
    if positions is not None:
        by_keyword = {name: position for position, name in enumerate(kwargs, len(args))}
        named = [x for x in targets if isinstance(x, str) and x in by_keyword]
        positions += tuple(by_keyword[name] for name in named)
        targets = tuple(x for x in targets if not (isinstance(x, str) and x in by_keyword))
    names = [*argument_names(f, len(args)), *kwargs]
    reached = reachable({"f": f, **dict(zip(names, inputs, strict=True))})
    backend = _backend_for(call, [f, *inputs], reached.values())
    request = ExplainRequest(
        call, f, inputs, names, reached, positions, targets, values, tuple(kwargs)
    )
    with Randomness(list(reached.values())).replay():
        yield backend, request


def _require_keywords(call: str, f: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
    """A misspelt option would otherwise reach `f`, and fail there."""
    try:
        signature = inspect.signature(getattr(f, "forward", f), follow_wrapped=False)
    except (TypeError, ValueError):  # a built-in function may have none
        return
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        return
    for name in kwargs.keys() - signature.parameters.keys():
        problem = f"{name}= is neither an option of {call} nor a parameter of {function_name(f)}"
        raise BadTypeError._at(call, problem, "correct its spelling, or leave it out.")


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
