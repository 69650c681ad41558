"""Mesh axes that are part of an array's type.

Inside `shard_map`, an array's type says along which axes of the mesh it varies. JAX makes types
agree in its functions, but not in primitives, carries, branches or tangents.

On a mesh with explicit axes, the type says how the array is sharded. Such types forbid most gathers
and reshapes. So `f` runs as it was written, and the operator on the same mesh with its axes made
automatic. No data moves in between.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import AxisType, NamedSharding, get_abstract_mesh, reshard, use_abstract_mesh
from jax.sharding import PartitionSpec as P

from derivant._backends.distributed import ShardingAdapter
from derivant._backends.jax.core import internals
from derivant._ir.specs import Array


def axes_of(*arrays: Any) -> frozenset[Any]:
    return frozenset().union(*(internals.varying_axes(jax.typeof(x)) for x in arrays))


def varying(x: Array, axes: frozenset[Any]) -> Array:
    if not axes or x.dtype == jax.dtypes.float0 or not (missing := axes - axes_of(x)):
        return x
    return jax.lax.pcast(x, tuple(missing), to="varying")


def alike(arrays: Sequence[Array], *others: Array) -> list[Array]:
    """`arrays`, each varying wherever any of them or of `others` does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(arrays)
    axes = axes_of(*arrays, *others)
    return [varying(x, axes) for x in arrays]


T = TypeVar("T")
_PLACEMENTS = ("sharding", "out_sharding")


def _automatic(mesh: Any) -> Any:
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


def type_of(aval: Any) -> Any | None:
    sharding = getattr(aval, "sharding", None)
    return sharding if sharding is not None and sharding.mesh.explicit_axes else None


def untyped(x: Any) -> Any:
    if isinstance(x, jax.Array) and (sharding := type_of(jax.typeof(x))):
        return reshard(x, NamedSharding(_automatic(sharding.mesh), P()))
    return x


def typed(x: Array, sharding: Any) -> Array:
    return x if sharding is None or x.dtype == jax.dtypes.float0 else reshard(x, sharding)


def replicated(x: Array) -> Array:
    sharding = type_of(jax.typeof(x))
    return typed(x, sharding and NamedSharding(sharding.mesh, P()))


class Types(NamedTuple):
    """What it takes to run an equation that was recorded on explicit axes."""

    mesh: Any
    operands: tuple[Any, ...]

    @classmethod
    def of(cls, eqn: Any) -> "Types | None":
        types = [type_of(var.aval) for var in (*eqn.invars, *eqn.outvars)]
        if (first := next(filter(None, types), None)) is None:
            return None
        operands, automatic = types[: len(eqn.invars)], _automatic(first.mesh)
        shardings = (getattr(var.aval, "sharding", None) for var in (*eqn.invars, *eqn.outvars))
        if any(each is not None and each.mesh == automatic for each in shardings):
            # An operator's own loop or branch: only what it saves of f has explicit types.
            return cls(automatic, tuple(operands))
        replicated = NamedSharding(first.mesh, P())
        return cls(first.mesh, tuple(each or replicated for each in operands))

    def bind(
        self, primitive: Any, params: dict[str, Any], inputs: Sequence[Array]
    ) -> Sequence[Array]:
        if primitive.name in ("reshard", "sharding_constraint", "device_put"):
            return inputs
        if primitive.name.startswith("scatter") or not internals.bodies(params):
            plain = params | {name: None for name in _PLACEMENTS if name in params}
            return internals.bind(primitive, plain, inputs)
        with use_abstract_mesh(self.mesh):  # its bodies keep their types
            results = internals.bind(primitive, params, list(map(typed, inputs, self.operands)))
        return list(map(untyped, results))


class ExplicitAxes(ShardingAdapter):
    """A result with the batch on axis 0 is sharded along it as x is. Any other is replicated."""

    def __init__(self, point: Sequence[Array], batch: int | None, call: str) -> None:
        self._ambient, self._batch = get_abstract_mesh(), batch
        self._types = [type_of(jax.typeof(x)) for x in point]
        self._result = next(filter(None, self._types), None)
        self._unset = None
        if self._result is not None and self._ambient.empty:
            # JAX's own eager derivatives fail unless the mesh has been set.
            self._ambient, placed = (
                self._result.mesh,
                (x for x in point if not internals.is_tracer(x)),
            )
            self._unset = next((x.sharding.mesh for x in placed if type_of(jax.typeof(x))), None)
        if self._result is None and self._ambient.explicit_axes:
            self._result = NamedSharding(self._ambient, P())

    @property
    def has_types(self) -> bool:
        return self._result is not None

    def inside(self) -> AbstractContextManager[Any]:
        return self._automatically() if self._ambient.explicit_axes else nullcontext()

    @contextmanager
    def _automatically(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._unset is not None and internals.is_eager():
                stack.enter_context(jax.set_mesh(self._unset))
            stack.enter_context(use_abstract_mesh(_automatic(self._ambient)))
            yield

    def inward(self, tree: T) -> T:
        return tree if self._result is None else jax.tree.map(untyped, tree)

    def outward(self, tree: T) -> T:
        if (like := self._result) is None:
            return tree

        def placed(y: Any) -> Any:
            if not isinstance(y, jax.Array) or type_of(jax.typeof(y)):
                return y
            has_batch = y.shape[:1] == (self._batch,)
            return typed(y, like.update(spec=P(*like.spec[:1]) if has_batch else P()))

        return jax.tree.map(placed, tree)

    def theirs(self, function: Callable[[Sequence[Array]], T], inputs: Sequence[Array]) -> T:
        with use_abstract_mesh(self._ambient) if self._ambient.explicit_axes else nullcontext():
            result = function(list(map(typed, inputs, self._types)))
        if self._result is None:  # only what f closes over may be on such a mesh
            arrays = (y for y in jax.tree.leaves(result) if isinstance(y, jax.Array))
            self._result = next(filter(None, (type_of(jax.typeof(y)) for y in arrays)), None)
        return result
