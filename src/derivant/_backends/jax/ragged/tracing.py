"""Tracing a function once for each signature of its items."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import jax
import numpy as np

from derivant._backends.devices import Device, speeds
from derivant._backends.jax.core import internals, selftest
from derivant._backends.jax.core.internals import CUSTOM
from derivant._backends.jax.core.state import pin_frozen_arrays, static_parts
from derivant._backends.jax.core.trees import key_orders, restore_key_orders
from derivant._backends.jax.core.values import NEEDS_VALUES
from derivant._backends.jax.ragged.history import PresentState, StateSlot
from derivant._backends.jax.ragged.numbering import NumberedEquation, NumberedJaxpr
from derivant._backends.jax.ragged.program import ARRAYS, JaxItemTrace, MaskedProgram
from derivant._backends.jax.ragged.resize import placement
from derivant._backends.jax.ragged.rules import RULES
from derivant._backends.ragged import (
    CannotGroupError,
    CostPolynomial,
    ItemTrace,
    TraceDifference,
    Variation,
)
from derivant._ir.specs import Array, Shape
from derivant._util.arguments import code_of, function_name
from derivant._util.source import raised_at
from derivant._util.state.reads import CannotKeep, SameObject
from derivant._util.state.values import is_mutable

_ONE_LEAF = jax.tree.structure(0)


class _ArrayLeaf(NamedTuple):
    shape: Shape
    dtype: Any
    weak_type: bool = False
    placement: Any = None


class _StaticLeaf(NamedTuple):
    """Python's numbers are kept as they are, since `f` may compute with all their digits."""

    kind: type
    value: Any
    float_repr: str = ""
    """It tells 0.0 from -0.0."""


def _input_leaf(x: Any) -> _ArrayLeaf | _StaticLeaf:
    if isinstance(x, jax.Array):
        return _ArrayLeaf(x.shape, x.dtype, x.aval.weak_type, placement(x))
    if isinstance(x, ARRAYS):
        return _ArrayLeaf(x.shape, x.dtype)
    return _StaticLeaf(type(x), x, repr(x) if isinstance(x, float) else "")


def _result_leaf(y: Any) -> _ArrayLeaf | _StaticLeaf:
    if isinstance(y, jax.Array):
        return _ArrayLeaf(y.shape, y.dtype)
    if not isinstance(y, Number | str | bytes | np.generic):
        raise CannotGroupError(f"f returns a {type(y).__name__}, which is no JAX array")
    return _StaticLeaf(type(y), y)


class Signature(NamedTuple):
    """A pytree without the entries of its arrays."""

    tree: Any
    leaves: tuple[_ArrayLeaf | _StaticLeaf, ...]
    key_orders: Any
    """The order of the keys in its dicts, which JAX would sort."""

    @classmethod
    def of(cls, tree: Any, describe: Callable[[Any], Any] = _input_leaf) -> "Signature":
        if isinstance(tree, ARRAYS):
            return cls(_ONE_LEAF, (describe(tree),), ())
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(map(describe, leaves)), key_orders(tree))

    @property
    def arrays(self) -> list[_ArrayLeaf]:
        return [leaf for leaf in self.leaves if isinstance(leaf, _ArrayLeaf)]

    def filled(self, arrays: Sequence[Array]) -> Any:
        """The pytree, with these arrays in it."""
        given = iter(arrays)
        leaves = [next(given) if isinstance(x, _ArrayLeaf) else x.value for x in self.leaves]
        tree = self.tree.unflatten(leaves)
        restore_key_orders(tree, self.key_orders)
        return tree


class JaxTracedFunction:
    """The arrays of a `partial`, or of a function that is a pytree, are arguments of its traces.

    So are the JAX arrays in its state.
    """

    def __init__(self, f: Callable[[Any], Any], device: Device) -> None:
        parts = (f.func, f.args, f.keywords) if type(f) is partial else (f, (), {})
        try:
            signature = Signature.of(parts)
            hash(signature.tree)
            self._given = [x for x in jax.tree.leaves(parts) if isinstance(x, ARRAYS)]
        except (TypeError, ValueError):  # it cannot be a key, so a function stands in for it
            signature = Signature.of((lambda item: f(item), (), {}))
            self._given = []
        self._signature_of_f, self._speeds = signature, speeds(device)
        # The items of a batch share a backward pass, where an unused one would add 0 × NaN.
        self._may_batch = selftest.TRANSFORMS.works() and internals.is_eager()
        self._name = code_of(parts[0]), function_name(f)

    def prepare(self, signatures: Iterable[Any]) -> None:
        own, (code, name) = self._signature_of_f, self._name
        roots = [leaf.value for leaf in own.leaves if isinstance(leaf, _StaticLeaf)]
        # A signature holds such an object by its identity, and says nothing of its state.
        leaves = (x for each in signatures for x in each.leaves if isinstance(x, _StaticLeaf))
        objects = {SameObject(x.value): x.value for x in leaves if is_mutable(x.value)}
        outline = tuple(x if isinstance(x, _ArrayLeaf) else x.kind for x in own.leaves)
        family = code, own.tree, own.key_orders, outline, tuple(objects)
        self._state = PresentState(
            family, [*roots, *objects.values()], static_parts(own.tree), name
        )
        context = internals.trace_context()
        self.key: Hashable = self._state.known, context, self._speeds, self._may_batch

    @property
    def shared(self) -> Sequence[Array]:
        return [*self._given, *self._state.arrays]

    def planning(self) -> AbstractContextManager[None]:
        return self._state.in_use()

    def trace(self, signature: Any, shapes: Sequence[Shape] | None = None) -> ItemTrace:
        if not selftest.JAXPRS.works():
            raise CannotGroupError(selftest.JAXPRS.problem)
        leaves = signature.arrays
        if shapes is not None:
            leaves = [leaf._replace(shape=s) for leaf, s in zip(leaves, shapes, strict=True)]
        closed, result = self._make_jaxpr(signature, leaves)
        jaxpr = NumberedJaxpr(closed)
        for value in sorted(jaxpr.given.keys() - jaxpr.literals):
            jaxpr.given[value] = self._state.slot_of(jaxpr.given[value]) or jaxpr.given[value]
        equations = jaxpr.equations
        placements = tuple(leaf.placement for leaf in leaves)
        sharded = any(where is not None and len(where.device_set) > 1 for where in placements)
        per_multiply_add, per_entry = 2 / self._speeds.small_flops, 4 / self._speeds.cached_bytes
        work = [(per_multiply_add if w.is_contraction else per_entry, w.slots) for w in jaxpr.work]
        return ItemTrace(
            skeleton=(tuple(jaxpr.tokens), placements, tuple(leaf.weak_type for leaf in leaves)),
            numbers=np.array(jaxpr.numbers, np.int64),
            is_size=np.array(jaxpr.is_size),
            values=list(jaxpr.given.values()),
            operations=len(equations),
            seconds=CostPolynomial.of(work),
            nbytes=CostPolynomial.of(list(jaxpr.memory_terms())),
            batchable=self._may_batch and not sharded and all(map(_is_batchable, equations)),
            holds_tracers=any(map(internals.is_tracer, jaxpr.given.values())),
            native=JaxItemTrace(jaxpr, len(self._given), result.filled, sharded),
        )

    def _make_jaxpr(
        self, signature: Signature, item_leaves: Sequence[_ArrayLeaf]
    ) -> tuple[Any, Signature]:
        """A jaxpr of the shared arrays and the item's, and the signature of the result."""
        shared_count, results, watch = len(self._given), list[Signature](), self._state.watch

        def flat(*arrays: Array) -> list[Array]:
            parts = self._signature_of_f.filled(arrays[:shared_count])
            item = signature.filled(arrays[shared_count:])
            before = jax.tree.leaves((parts, item))
            f, args, kwargs = parts
            with watch.trial_run():
                result = f(*args, item, **kwargs)
            if list(map(id, before)) != list(map(id, jax.tree.leaves((parts, item)))):
                raise CannotGroupError("f changes its own state, or its item")
            results.append(Signature.of(result, _result_leaf))
            return [y for y in jax.tree.leaves(result) if isinstance(y, jax.Array)]

        inputs = [_abstract(leaf) for leaf in (*self._signature_of_f.arrays, *item_leaves)]
        try:
            with watch.active():
                closed = jax.make_jaxpr(flat)(*inputs)
        except CannotGroupError:
            raise
        except CannotKeep as obstacle:
            raise CannotGroupError(obstacle.why) from None
        except Exception as error:  # the user's function may raise anything on a tracer
            what = "reads a value" if isinstance(error, NEEDS_VALUES) else "cannot be traced"
            line = raised_at(error)
            raise CannotGroupError(f"f {what} at {line}" if line else f"f {what}") from None
        pin_frozen_arrays(watch, closed)
        if closed.effects:
            raise CannotGroupError("f has effects, which keep their order")
        return closed, results[0]

    def program(self, template: ItemTrace, variation: Variation, batch: int) -> MaskedProgram:
        return MaskedProgram(template, variation, batch)

    def are_equal(self, first: Any, second: Any) -> bool:
        if isinstance(first, StateSlot) or isinstance(second, StateSlot):
            return type(first) is type(second) and first == second
        if first is second or isinstance(first, jax.Array) or isinstance(second, jax.Array):
            return first is second
        first, second = np.asarray(first), np.asarray(second)
        return first.shape == second.shape and first.tobytes() == second.tobytes()

    def difference(self, first: ItemTrace, second: ItemTrace) -> TraceDifference:
        ours, theirs = first.native.jaxpr, second.native.jaxpr
        for i, (our_token, their_token) in enumerate(zip(ours.tokens, theirs.tokens, strict=False)):
            if our_token == their_token:
                continue
            one, other = ours.token_sources[i], theirs.token_sources[i]
            if one and other and one.name == other.name and our_token.wiring == their_token.wiring:
                what = "its custom rule" if one.name in CUSTOM else "it"
                reason = f"{one} changes with the size, and {what} cannot be masked"
                return TraceDifference(reason, is_unmaskable=True)
            if one or other:
                reason = f"f does other operations at other sizes, from {one or other}"
                return TraceDifference(reason, is_unmaskable=False)
            break
        reason = "f takes or returns other things at other sizes"
        return TraceDifference(reason, is_unmaskable=False)


def _abstract(leaf: _ArrayLeaf) -> jax.ShapeDtypeStruct:
    if leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True):
        raise CannotGroupError(f"tracing would narrow NumPy's {leaf.dtype}: convert it first")
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type)


def _is_batchable(equation: NumberedEquation) -> bool:
    if equation.name == "custom_vjp_call":
        return False  # its backward need not be linear, and would be given the sum over a batch
    is_opened = equation.name in CUSTOM and bool(equation.bodies)
    return equation.elementwise or is_opened or equation.name in RULES
