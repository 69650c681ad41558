"""The arguments of `f`, as a flat list of arrays."""

from collections.abc import Sequence
from typing import Any

import jax

from derivant._backends.explain import ExplainRequest
from derivant._backends.jax.core import internals, nnx
from derivant._backends.jax.core.backend import CORE
from derivant._backends.jax.core.typed_axes import type_of
from derivant._backends.jax.core.values import ARRAYS, spec_of
from derivant._ir.specs import Array, Spec, is_inexact
from derivant._util.text import printable

_ARRAYS = (*ARRAYS, jax.ShapeDtypeStruct)


def spec_or_none(value: Any) -> Spec | None:
    return spec_of(jax.typeof(value)) if isinstance(value, _ARRAYS) else None


def arrays_in(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def _abstract(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=type_of(aval)
    )


class FlatArguments:
    """As in `nnx.grad`, an NNX variable counts once, and is differentiated if it is a `Param`."""

    def __init__(self, request: ExplainRequest) -> None:
        self._tree: Any
        self._outline: Any
        self._leaves, self._tree = jax.tree.flatten(list(request.args))
        positions, names = [], []  # for each leaf: its argument's position, and its own name
        for position, (name, tree) in enumerate(zip(request.names, request.args, strict=True)):
            for path in CORE.paths(tree):
                positions.append(position)
                names.append(printable(name + path))

        parts, self._outline = jax.tree.flatten(list(request.args), nnx.is_variable)
        first_places: dict[int, int] = {}
        self._first_of_part = [
            first_places.setdefault(id(part), i) if nnx.is_variable(part) else i
            for i, part in enumerate(parts)
        ]
        """A pytree shows a shared variable once for each of its owners."""
        part_of_leaf = [i for i, part in enumerate(parts) for _ in jax.tree.leaves(part)]
        self._places = [
            place
            for place, (leaf, part) in enumerate(zip(self._leaves, part_of_leaf, strict=True))
            if isinstance(leaf, _ARRAYS) and self._first_of_part[part] == part
        ]
        """Where the arrays are among the leaves."""
        self.arrays = [self._leaves[place] for place in self._places]
        self.objects = [leaf for leaf in self._leaves if not isinstance(leaf, _ARRAYS)]
        """The other leaves. `f` gets these very objects, so it can store a tracer in one."""
        self.names = [names[place] for place in self._places]
        self.specs = list(map(_abstract, self.arrays))
        self.differentiated = [
            i
            for i, (place, like) in enumerate(zip(self._places, self.specs, strict=True))
            if is_inexact(str(like.dtype))
            and not nnx.is_untrained(parts[part_of_leaf[place]])
            and (request.positions is None or positions[place] in request.positions)
        ]
        """Positions in `arrays`."""
        self.is_abstract = any(
            isinstance(x, jax.ShapeDtypeStruct) or internals.is_tracer(x) for x in self.arrays
        )

    def rebuilt(self, arrays: Sequence[Array]) -> list[Any]:
        """The arguments, holding these arrays. NNX lets only the current trace update them."""
        given = dict(zip(self._places, arrays, strict=True))
        args = self._tree.unflatten(given.get(i, leaf) for i, leaf in enumerate(self._leaves))
        if all(first == i for i, first in enumerate(self._first_of_part)):
            return args
        parts = self._outline.flatten_up_to(args)
        return self._outline.unflatten(parts[first] for first in self._first_of_part)
