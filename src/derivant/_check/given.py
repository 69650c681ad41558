"""The user's `vjp`, `jvp` and `project`, as functions of flat lists of arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from derivant._backends.check import CheckBackend, FlatFunction
from derivant._backends.numpy_check import is_host_array
from derivant._check.arguments import Arguments, Results
from derivant._check.findings import Mode
from derivant._check.rows import MalformedError
from derivant._check.subject import Given
from derivant._ir.specs import Array
from derivant._util.errors import BadValueError
from derivant._util.source import definition
from derivant._util.text import counted, described


def rules(
    calculus: CheckBackend,
    arguments: Arguments,
    results: Results,
    vjp: Callable[..., Any] | None,
    jvp: Callable[..., Any] | None,
) -> dict[Mode, Given]:
    count, names = len(arguments.variables), arguments.names

    def array(value: Any) -> Array:
        if calculus.core.owns(value):
            return calculus.dense(value)
        if not is_host_array(value):
            raise MalformedError("dtype", f"the rule gave a {type(value).__name__} for an array")
        return calculus.from_host(value)

    def filled(found: Sequence[Any], like: Callable[[int], Array]) -> list[Array]:
        return [
            calculus.zeros_like(like(i)) if x is None else array(x) for i, x in enumerate(found)
        ]

    def reverse(arrays: Sequence[Array]) -> Sequence[Array]:
        assert vjp is not None
        cotangent = results.build([u + 0 for u in arrays[count:]])
        gradients = vjp(arguments.build(arrays[:count]), cotangent)
        if len(names) == 1 and not isinstance(gradients, tuple | list):
            gradients = [gradients]
        if not isinstance(gradients, tuple | list) or len(gradients) != len(names):
            found = len(gradients) if isinstance(gradients, tuple | list) else 1
            problem = (
                f"vjp returned {counted(found, 'gradient')} for {counted(len(names), 'argument')}"
            )
            raise MalformedError("size", problem)
        parts = (arguments.leaves_of(i, tree, "gradient") for i, tree in enumerate(gradients))
        return filled([leaf for part in parts for leaf in part], arrays.__getitem__)

    def forward(arrays: Sequence[Array]) -> Sequence[Array]:
        assert jvp is not None
        tangents = arguments.directions([v + 0 for v in arrays[count:]])
        found = results.leaves_of(jvp(arguments.build(arrays[:count]), tangents))
        return filled(
            found,
            lambda i: calculus.from_host(np.zeros(results.specs[i].shape), results.specs[i].dtype),
        )

    pairs = {Mode.REVERSE: ("vjp", vjp, reverse), Mode.FORWARD: ("jvp", jvp, forward)}
    return {
        mode: Given(function, _name(rule, label), definition(rule))
        for mode, (label, rule, function) in pairs.items()
        if rule is not None
    }


def _name(rule: Callable[..., Any], label: str) -> str:
    name = getattr(rule, "__name__", "<lambda>")
    return label if name == "<lambda>" else name


def projection(
    calculus: CheckBackend,
    call: str,
    arguments: Arguments,
    project: Mapping[int, Callable[[Any], Any]],
) -> FlatFunction:
    count = len(arguments.variables)

    def function(arrays: Sequence[Array]) -> Sequence[Array]:
        found: list[Array] = []
        try:
            for position, tree in enumerate(arguments.directions([v + 0 for v in arrays[:count]])):
                wanted = position in project and arguments.leaves_of(position, tree, "direction")
                tree = project[position](tree) if wanted else tree
                found += arguments.leaves_of(position, tree, "direction")
            for new, old, variable in zip(found, arrays, arguments.variables, strict=False):
                if (
                    not calculus.core.owns(new)
                    or calculus.core.spec(new).shape != calculus.core.spec(old).shape
                ):
                    raise ValueError(f"its result for {variable.name} is not of the same shape")
        except Exception as error:
            raise BadValueError._at(
                call,
                f"project failed: {described(error)}",
                "map a direction of one argument to another of the same shape. To constrain only "
                "some arguments, pass a dict from their positions to such functions.",
            ) from error
        return [*found, *arrays[count:]]

    return function
