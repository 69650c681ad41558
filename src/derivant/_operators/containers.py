"""Advice for an `x` that holds its arrays in something other than a pytree."""

from collections.abc import ItemsView, Iterator, ValuesView
from typing import Any

from derivant._util.arguments import is_parameter_generator
from derivant._util.errors import BadTypeError


def refuse_iterators(x: Any, call: str) -> None:
    """Call it before `x` is flattened, since JAX warns of an iterator in a tree."""
    # Beside floating leaves it would be carried along, and its parameters silently left out.
    for generator in filter(is_parameter_generator, _contents(x)):
        problem = f"x holds the generator model.{generator.__name__}(), which is not a pytree"
        raise BadTypeError._at(call, problem, _for_a_module(call))
    if isinstance(x, Iterator | ValuesView | ItemsView):
        problem = f"x is a {type(x).__name__}, which is not a pytree"
        raise BadTypeError._at(call, problem, _conversion(x))


def how_to_pass(leaf: Any, call: str) -> str | None:
    """The advice for a leaf of `x` that may hold arrays. It is not iterated over."""
    # ParameterList and ParameterDict are modules too, but cannot be run.
    is_collection = not {"ParameterList", "ParameterDict"}.isdisjoint(_class_names(leaf))
    if is_collection or isinstance(leaf, Iterator | ValuesView | ItemsView):
        return _conversion(leaf)
    return _for_a_module(call) if hasattr(leaf, "named_parameters") else None


def _contents(x: Any) -> Iterator[Any]:
    if isinstance(x, dict | list | tuple):
        for part in x.values() if isinstance(x, dict) else x:
            yield from _contents(part)
    else:
        yield x


def _class_names(value: Any) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def _conversion(collection: Any) -> str:
    has_keys = isinstance(collection, ItemsView) or "ParameterDict" in _class_names(collection)
    return f"wrap the {type(collection).__name__} in {'dict' if has_keys else 'list'}(...)."


def _for_a_module(call: str) -> str:
    return (
        "pass a module's parameters as a dict, and run the module on those that f is given:\n"
        "    f = lambda params: torch.func.functional_call(model, params, (inputs,))\n"
        f"    {call}(f, dict(model.named_parameters()))"
    )
