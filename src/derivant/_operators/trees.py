"""The user's pytrees: their leaves as flat arrays, and advice for an `x` that is no pytree."""

from collections.abc import ItemsView, Iterator, Sequence, ValuesView
from dataclasses import dataclass
from typing import Any

import numpy as np

from derivant import _backends
from derivant._backends.arrays import Arrays
from derivant._backends.core import Backend, Tree
from derivant._backends.numpy_check import is_host_array
from derivant._ir.specs import Array, Spec, is_inexact
from derivant._operators.layout import Side
from derivant._util.arguments import is_parameter_generator
from derivant._util.errors import BadTypeError, BadValueError


@dataclass(frozen=True)
class Leaves:
    """The shape of a pytree, and where its floating leaves are. It keeps none of them."""

    name: str
    backend: Backend
    tree: Tree
    count: int
    positions: tuple[int, ...]
    specs: tuple[Spec, ...]

    def path(self, leaf: int) -> str:
        placeholder = self.tree.unflatten([0] * self.count)
        return self.name + self.backend.paths(placeholder)[self.positions[leaf]]

    def build(self, floating: Sequence[Any], others: Sequence[Any] | None = None) -> Any:
        """The tree with these floating leaves, and `others` or `None` in the other places."""
        leaves = [None] * self.count if others is None else list(others)
        for position, leaf in zip(self.positions, floating, strict=True):
            leaves[position] = leaf
        return self.tree.unflatten(leaves)

    def split(self, flat: Array, side: Side) -> Any:
        """The tree whose entries are those of `flat`, which is samples × entries."""
        specs = enumerate(self.specs)
        return self.build([flat[:, side.window(leaf)].reshape(spec.shape) for leaf, spec in specs])

    def read(
        self, xp: Arrays, vector: Any, call: str, title: str = "the vector", part: str = ""
    ) -> list[Array]:
        """The floating leaves of `vector`, which has to be shaped like this tree."""
        fix = f"make {title} shaped like {part}{self.name}."
        if any(owner is not self.backend for owner in _backends.owners(vector)):
            raise _backends.mixed(
                call, f"x is in {_backends.title(self.backend)}, and {title} is not"
            )
        try:
            given = self.tree.flatten_up_to(vector)
        except (ValueError, TypeError, KeyError) as error:
            problem = f"{title} is not the same tree as {self.name} ({error})"
            raise BadValueError._at(call, problem, fix) from None
        leaves = []
        for leaf, (position, spec) in enumerate(zip(self.positions, self.specs, strict=True)):
            array = given[position]
            if not (
                self.backend.owns(array)
                or isinstance(array, int | np.ndarray | np.number | float | complex)
            ):
                place = part + self.path(leaf)
                problem = f"{title} has a {type(array).__name__} where {place} is an array"
                raise BadTypeError._at(call, problem, fix)
            leaves.append(xp.asarray(array))
            if tuple(leaves[-1].shape) != spec.shape:
                shape, place = tuple(leaves[-1].shape), part + self.path(leaf)
                problem = f"{title} has shape {shape} where {place} has shape {spec.shape}"
                raise BadValueError._at(call, problem, fix)
        return leaves


def nested(dense: Array, outer: Leaves, inner: Leaves, rows: Side, columns: Side) -> Any:
    """A matrix for each sample, in the layout of `jax.jacobian` and `torch.func.jacrev`."""
    batch = (len(dense),) if rows.batched else ()

    def block(i: int, j: int) -> Array:
        shape = batch + rows.shapes[i] + columns.shapes[j]
        return dense[:, rows.window(i), columns.window(j)].reshape(shape)

    return outer.build(
        [
            inner.build([block(i, j) for j in range(len(columns.specs))])
            for i in range(len(rows.specs))
        ]
    )


def take_apart(
    backend: Backend, tree: Any, name: str, xp: Arrays | None = None
) -> tuple[Leaves, list[Any]]:
    """A tree's description and all its leaves, the floating ones as arrays of `backend`."""
    leaves, structure = backend.flatten(tree)
    xp = xp or backend.arrays(leaves)
    leaves = [xp.asarray(leaf) if is_host_array(leaf) else leaf for leaf in leaves]
    specs = {i: xp.spec(leaf) for i, leaf in enumerate(leaves) if backend.owns(leaf)}
    specs = {position: spec for position, spec in specs.items() if is_inexact(spec.dtype)}
    return Leaves(
        name, backend, structure, len(leaves), tuple(specs), tuple(specs.values())
    ), leaves


def refuse_iterators(x: Any, call: str) -> None:
    """Call it before `x` is flattened, since JAX warns of an iterator in a tree."""
    # Beside floating leaves it would be carried along, and its parameters silently left out.
    for generator in filter(is_parameter_generator, _contents(x)):
        problem = f"x holds the generator model.{generator.__name__}(), which is not a pytree"
        fix = f"pass the module itself: {call}(lambda m: m(inputs), model)."
        raise BadTypeError._at(call, problem, fix)
    if isinstance(x, Iterator | ValuesView | ItemsView):
        problem = f"x is a {type(x).__name__}, which is not a pytree"
        raise BadTypeError._at(call, problem, _conversion(x))


def how_to_pass(leaf: Any) -> str | None:
    """The advice for a leaf of `x` that may hold arrays. It is not iterated over."""
    return _conversion(leaf) if isinstance(leaf, Iterator | ValuesView | ItemsView) else None


def _contents(x: Any) -> Iterator[Any]:
    if isinstance(x, dict | list | tuple):
        for part in x.values() if isinstance(x, dict) else x:
            yield from _contents(part)
    else:
        yield x


def _conversion(collection: Any) -> str:
    kind = "dict" if isinstance(collection, ItemsView) else "list"
    return f"wrap the {type(collection).__name__} in {kind}(...)."
