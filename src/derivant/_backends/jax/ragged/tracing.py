"""Tracing a function once for each signature of its items."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from numbers import Number
from typing import Any, NamedTuple

import jax
import numpy as np

from derivant._backends.devices import Device, speeds
from derivant._backends.jax.core import internals, selftest
from derivant._backends.jax.core.internals import CUSTOM
from derivant._backends.jax.core.values import NEEDS_VALUES
from derivant._backends.jax.ragged.outline import Op, Outline
from derivant._backends.jax.ragged.program import ARRAYS, MaskedProgram, Traced
from derivant._backends.jax.ragged.resize import placement
from derivant._backends.jax.ragged.rules import RULES
from derivant._backends.ragged import CostPolynomial, Sketch, Unsuited, Variation
from derivant._ir.specs import Array, Shape
from derivant._util.randomness import Randomness
from derivant._util.reachable import reachable
from derivant._util.source import raised_at

_ONE_LEAF = jax.tree.structure(0)


class Leaf(NamedTuple):
    shape: Shape
    dtype: Any
    weak: bool
    where: Any


class Signature(NamedTuple):
    tree: Any
    leaves: tuple[Any, ...]
    """A `Leaf` for each array. Any other comes with its type."""
    orders: Any
    """Of the keys of its dicts, which JAX would sort."""

    @classmethod
    def of(cls, tree: Any, leaf: Callable[[Any], Any] | None = None) -> "Signature":
        if isinstance(tree, ARRAYS):
            return cls(_ONE_LEAF, ((leaf or _leaf)(tree),), ())
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(map(leaf or _leaf, leaves)), _orders(tree))

    @property
    def arrays(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Leaf)]

    def filled(self, arrays: Sequence[Array]) -> Any:
        given = iter(arrays)
        leaves = [next(given) if isinstance(x, Leaf) else x[1] for x in self.leaves]
        return _reordered(self.tree.unflatten(leaves), self.orders)


def _dicts(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree, lambda x: type(x) is dict) if type(x) is dict]


def _orders(tree: Any) -> Any:
    return tuple((tuple(found), _orders([*found.values()])) for found in _dicts(tree))


def _reordered(tree: Any, orders: Any) -> Any:
    for found, (keys, inner) in zip(_dicts(tree) if orders else (), orders, strict=True):
        for key in keys:
            found[key] = found.pop(key)
        _reordered([*found.values()], inner)
    return tree


def _leaf(x: Any) -> Any:
    """Python's numbers stay as they are, since `f` may compute with all their digits."""
    if not isinstance(x, ARRAYS):
        return type(x), x, isinstance(x, float) and repr(x)
    if isinstance(x, jax.Array):
        return Leaf(x.shape, x.dtype, x.aval.weak_type, placement(x))
    return Leaf(x.shape, x.dtype, False, None)


class JaxTracing:
    """The arrays of a `partial`, or of a function that is a pytree, are read at each call."""

    def __init__(self, f: Callable[[Any], Any], device: Device) -> None:
        parts = (f.func, f.args, f.keywords) if type(f) is partial else (f, (), {})
        try:
            hash(signature := Signature.of(parts))
            self.shared = [x for x in jax.tree.leaves(parts) if isinstance(x, ARRAYS)]
        except (TypeError, ValueError):
            signature, self.shared = Signature.of((lambda item: f(item), (), {})), []
        self._f, self._function, self._speeds = f, signature, speeds(device)
        self.key: Hashable = signature, internals.trace_context(), self._speeds

    @cached_property
    def _reached(self) -> list[Any]:
        return list(reachable({"f": self._f}).values())

    def sketch(self, signature: Any, shapes: Sequence[Shape] | None = None) -> Sketch:
        if not selftest.JAXPRS.works():
            raise Unsuited(selftest.JAXPRS.problem)
        leaves, count, results = signature.arrays, len(self.shared), list[Signature]()
        if shapes is not None:
            leaves = [leaf._replace(shape=s) for leaf, s in zip(leaves, shapes, strict=True)]

        def flat(*arrays: Array) -> list[Array]:
            given = self._function.filled(arrays[:count]), signature.filled(arrays[count:])
            (f, args, kwargs), item = given
            before = jax.tree.leaves(given)
            result = f(*args, item, **kwargs)
            if [*map(id, before)] != [*map(id, jax.tree.leaves(given))]:
                raise Unsuited("f changes its own state, or its item")
            results.append(Signature.of(result, _result))
            return [y for y in jax.tree.leaves(result) if isinstance(y, jax.Array)]

        for leaf in (*self._function.arrays, *leaves):
            if leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True):
                raise Unsuited(f"tracing would narrow NumPy's {leaf.dtype}: convert it first")
        randomness = Randomness(self._reached)
        like = (
            jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak)
            for x in (*self._function.arrays, *leaves)
        )
        with randomness.replay():
            try:
                closed = jax.make_jaxpr(flat)(*like)
            except Unsuited:
                raise
            except Exception as error:
                what = "reads a value" if isinstance(error, NEEDS_VALUES) else "cannot be traced"
                line = raised_at(error)
                raise Unsuited(f"f {what}" + (f" at {line}" if line else "")) from None
            drew = randomness.has_moved()
        if drew:
            raise Unsuited("f draws random numbers in Python")
        if closed.effects:
            raise Unsuited("f has effects, which keep their order")
        outline, places = Outline(closed), tuple(leaf.where for leaf in leaves)
        ops = list(filter(None, outline.ops))
        seconds = {False: 4 / self._speeds.cached_bytes, True: 2 / self._speeds.small_flops}
        sharded = any(where is not None and len(where.device_set) > 1 for where in places)
        return Sketch(
            (tuple(outline.tokens), places, tuple(leaf.weak for leaf in leaves)),
            np.array(outline.numbers, np.int64),
            np.array(outline.is_size),
            list(outline.given.values()),
            len(ops),
            CostPolynomial.of([(seconds[is_product], slots) for is_product, slots in outline.work]),
            CostPolynomial.of(list(outline.nbytes)),
            not sharded and all(map(_is_batchable, ops)),
            any(map(internals.is_tracer, outline.given.values())),
            Traced(outline, count, results[0].filled, sharded),
        )

    def program(self, template: Sketch, layout: Variation, batch: int) -> MaskedProgram:
        return MaskedProgram(template, layout, batch)

    def same(self, first: Any, second: Any) -> bool:
        if first is second or isinstance(first, jax.Array) or isinstance(second, jax.Array):
            return first is second
        first, second = np.asarray(first), np.asarray(second)
        return first.shape == second.shape and first.tobytes() == second.tobytes()

    def difference(self, first: Sketch, second: Sketch) -> tuple[str, bool]:
        ours, theirs = first.native.outline, second.native.outline
        for a, b, op, other in zip(ours.tokens, theirs.tokens, ours.ops, theirs.ops, strict=False):
            if a != b and op and other and op.name == other.name and a[2] == b[2]:
                what = "its custom rule" if op.name in CUSTOM else "it"
                return f"{op} changes with the size, and {what} cannot be masked", True
            if a != b and (op or other):
                return f"f does other operations at other sizes, from {op or other}", False
            if a != b:
                break
        return "f takes or returns other things at other sizes", False


def _is_batchable(op: Op) -> bool:
    """A custom backward need not be linear, and would be given the sum over a batch."""
    opened = op.name in CUSTOM and bool(op.bodies)
    return (op.elementwise or opened or op.name in RULES) and op.name != "custom_vjp_call"


def _result(y: Any) -> Any:
    if isinstance(y, jax.Array):
        return Leaf(y.shape, y.dtype, False, None)
    if not isinstance(y, Number | str | bytes | np.generic):
        raise Unsuited(f"f returns a {type(y).__name__}, which is no JAX array")
    return type(y), y
