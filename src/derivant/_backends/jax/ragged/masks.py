"""What the masking rules are written with.

Padding may hold anything, NaN included, and so may its cotangent. Elementwise operations leave both
where they are. Any operation that mixes entries masks its operands, to protect values, and its
results, to protect gradients. A mask is a `select`, which drops NaN in both directions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from derivant._backends.jax.core import internals
from derivant._backends.ragged import CannotGroupError
from derivant._ir.specs import Array, Shape

Size = Any
"""An `int` if it is the same for all items, and otherwise a traced scalar.

Sizes that are equal in every item are the same tracer.
"""


def varies(*sizes: Size) -> bool:
    return not all(isinstance(size, int) for size in sizes)


def same(first: Size, second: Size) -> bool:
    """Whether they are equal in every item."""
    return first is second if varies(first, second) else first == second


def positions(shape: Shape, axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, shape, axis)


def valid(shape: Shape, sizes: Sequence[Size]) -> Array:
    """True at the real entries of a padded array. Some size must vary."""
    tests = [positions(shape, axis) < size for axis, size in enumerate(sizes) if varies(size)]
    return reduce(lax.bitwise_and, tests)


def choose(condition: Array, x: Array, fill: Any) -> Array:
    return lax.select(condition, x, jnp.broadcast_to(jnp.asarray(fill, x.dtype), x.shape))


def masked(x: Array, sizes: Sequence[Size], fill: Any = 0) -> Array:
    return choose(valid(x.shape, sizes), x, fill) if varies(*sizes) else x


def taken(x: Array, axis: int, index: Array) -> Array:
    return jnp.take(x, index, axis, mode="clip")


def window(x: Array, axis: int, start: Size, count: int, step: int = 1) -> Array:
    """`count` entries along an axis, from `start` on. Any past the end repeat the last."""
    if not varies(start):
        stop = start + (count - 1) * step + 1
        if stop <= x.shape[axis]:
            return lax.slice_in_dim(x, start, stop, step, axis)
    return taken(x, axis, start + step * np.arange(count, dtype=np.int32))


def spread(
    x: Array, axis: int, size: Size, start: Size, step: Size, count: int, fill: Any
) -> Array:
    """`count` entries along an axis, with those of `x` at `start`, `start + step` and so on."""
    if not varies(start, step) and not np.ndim(fill):
        x = choose(positions(x.shape, axis) < size, x, fill) if varies(size) else x
        config = [(0, 0, 0)] * x.ndim
        config[axis] = start, count - start - (x.shape[axis] - 1) * step - 1, step - 1
        return lax.pad(x, jnp.asarray(fill, x.dtype), config)
    x = taken(x, axis, (np.arange(count, dtype=np.int32) - start) // step)
    offsets = positions(x.shape, axis) - start
    return choose((offsets >= 0) & (offsets % step == 0) & (offsets // step < size), x, fill)


def neutral(kind: str, dtype: Any) -> Any:
    """What a sum, a maximum or the like ignores."""
    if kind in ("sum", "or", "xor"):
        return 0
    if kind == "prod":
        return 1
    if kind == "and":
        return ~np.zeros((), dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise CannotGroupError("orders complex numbers along a padded axis")
    if jnp.issubdtype(dtype, jnp.floating):
        return np.inf if kind == "min" else -np.inf
    if dtype == np.bool_:
        return kind == "min"
    return np.asarray(jnp.iinfo(dtype).max if kind == "min" else jnp.iinfo(dtype).min, dtype)


@dataclass
class PaddedCall:
    """One equation of the template, on padded operands."""

    eqn: Any
    operands: list[Array]
    sizes: list[Sequence[Size]]
    """The true shape of each operand."""
    results: list[Sequence[Size]]
    """The true shape of each result."""
    settings: dict[str, Any]
    """The true values of the parameters that may change with a size."""
    is_literal: list[bool]
    """For each operand. A literal has no gradient."""

    def __getitem__(self, name: str) -> Any:
        """The true value of a parameter."""
        return self.settings[name] if name in self.settings else self.eqn.params[name]

    @property
    def shape(self) -> Shape:
        """The padded shape of the first result."""
        return self.eqn.outvars[0].aval.shape

    def bind(self, *operands: Array, **changes: Any) -> Sequence[Array]:
        """Run the equation, with other operands or parameters if they are given."""
        params = self.eqn.params | changes
        return internals.bind_equation(self.eqn, operands or self.operands, params)

    def masked_operand(self, position: int = 0, fill: Any = 0) -> Array:
        return masked(self.operands[position], self.sizes[position], fill)

    def mask_results(self, results: Sequence[Array]) -> list[Array]:
        """So that the cotangent of their padding reaches no operand."""
        return [
            masked(y, sizes) if jnp.issubdtype(y.dtype, jnp.inexact) else y
            for y, sizes in zip(results, self.results, strict=True)
        ]
