"""What a case's derivatives must be, from plain reverse mode and from float64 differences."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from kits import JAX, random

_STEP = 1e-5
_ROUNDING, _DIFFERENCES = 1e-7, 2e-4
"""Errors allowed, as shares of the largest entry. Some kernels hold a constant in float32."""


def evaluated(kit, function):
    """From arrays to NumPy. Each run draws the same random numbers."""
    function = jax.jit(function) if kit is JAX else function

    def run(*arrays):
        torch.default_generator.manual_seed(0)
        return kit.map(kit.numpy, function(*arrays))

    return run


def rows(kit, function):
    """The Jacobian by one backward pass for each row, which can be differentiated again."""
    if kit is JAX:
        return partial(_jax_rows, function)

    def jacobian(x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        y = function(x)
        if not y.requires_grad:
            return x.new_zeros(*y.shape, *x.shape)
        gradients = [
            torch.autograd.grad(y, x, seed.view(y.shape), True, True, materialize_grads=True)[0]
            for seed in torch.eye(y.numel(), dtype=y.dtype)
        ]
        return torch.stack(gradients).view((*y.shape, *x.shape))

    return jacobian


def _jax_rows(function, x):
    y, pull = jax.vjp(function, x)
    # XLA turns a product with seeds that it can see into a choice, and so 0 × ∞ into 0.
    seeds = jax.lax.optimization_barrier(np.eye(y.size, dtype=y.dtype)).reshape(-1, *y.shape)
    if jax.config.jax_disable_jit:  # a backward pass may need real values
        return jax.numpy.stack([pull(seed)[0] for seed in seeds]).reshape((*y.shape, *x.shape))
    return jax.vmap(pull)(seeds)[0].reshape((*y.shape, *x.shape))


def differences(function, step):
    """The slope at 0 of a function of a number. `None` if it is not smooth there."""
    try:
        values = np.stack([function(offset * step) for offset in range(-2, 3)])
    except (RuntimeError, ValueError):  # the step leaves the domain, or changes a shape
        return None
    near, far = (values[3] - values[1]) / (2 * step), (values[4] - values[0]) / (4 * step)
    kink = np.tensordot([1, -4, 6, -4, 1], values, 1) / step
    allowed = _DIFFERENCES / 8 * (np.abs(near).max(initial=0) + 1e-2)
    is_smooth = (np.abs(near - far) <= allowed).all() and (np.abs(kink) <= allowed).all()
    return near if is_smooth else None


def is_near(actual, wanted, tolerance):
    """Entry by entry."""
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return np.abs(actual - wanted) <= tolerance * (scale + 1e-2)


class Expected(NamedTuple):
    reverse: Any
    """By nested reverse mode. `None` if the framework raises."""
    differences: Any
    """`None` at a kink, and where a custom rule or a stopped gradient defines the derivative."""

    def mapped(self, function):
        return Expected(*(None if part is None else function(part) for part in self))

    @property
    def framework_is_right(self):
        if self.reverse is None or self.differences is None:
            return self.reverse is not None
        wrong = ~is_near(self.reverse, self.differences, _DIFFERENCES)
        return not (wrong & np.isfinite(self.reverse)).any()

    def accepts(self, actual):
        """Where reverse mode gives NaN, so may we. A finite number has to be the right one."""
        if not self.framework_is_right:
            if self.differences is None:
                return True
            return bool(is_near(actual, self.differences, _DIFFERENCES).all())
        defined = np.isfinite(self.reverse)
        right = is_near(actual, self.reverse, _ROUNDING)
        if self.differences is not None:  # the framework may be wrong by less than they can show
            right |= is_near(actual, self.differences, _ROUNDING)
        if defined.ndim == 2:
            # An infinite entry spoils its column in reverse mode, and its row in forward mode.
            right |= np.isnan(actual) & ~defined.all(1, keepdims=True) & defined.any()
        excused = ~np.isfinite(actual)
        if self.differences is not None:
            excused |= is_near(actual, self.differences, _DIFFERENCES)
        else:
            excused |= np.isnan(self.reverse)  # 0 × ∞ in one order need not arise in another
        return bool(np.where(defined, right, excused).all())


class Reference:
    def __init__(self, case):
        self.case, self.kit = case, case.kit
        self.direction = self.kit.array(random(len(case.x), seed=2))
        self.step = _STEP

    def _reverse(self, function, *arrays):
        try:
            return evaluated(self.kit, function)(*arrays)
        except (RuntimeError, NotImplementedError, ValueError, TypeError):
            return None

    def _along(self, function, start, direction):
        return differences(lambda step: function(start + step * direction), self.step)

    def _each_direction(self, function):
        x, columns = self.case.x, []
        for unit in np.eye(len(x)):
            columns.append(self._along(function, x, self.kit.array(unit)))
            if columns[-1] is None:
                return None
        return np.stack(columns, -1)

    @cached_property
    def _jacobian(self):
        case = self.case
        return evaluated(self.kit, lambda w, x: rows(self.kit, partial(case.f, w))(x))

    @cached_property
    def jacobian(self):
        """Reverse mode defines it, whatever differences say."""
        return Expected(self._jacobian(self.case.weights, self.case.x), None)

    @cached_property
    def is_true(self):
        """Whether the gradient is that of the values, so that differences of it mean something."""
        case = self.case
        value = evaluated(self.kit, partial(case.f, case.weights))
        slope = self._along(value, case.x, self.direction)
        product = self.jacobian.reverse @ self.kit.numpy(self.direction)
        return slope is not None and bool(is_near(product, slope, _DIFFERENCES).all())

    @cached_property
    def _gradient(self):
        return rows(self.kit, partial(self.case.energy, self.case.weights))

    @cached_property
    def gradient(self):
        return Expected(evaluated(self.kit, self._gradient)(self.case.x), None)

    @cached_property
    def hessian(self):
        reverse = self._reverse(rows(self.kit, self._gradient), self.case.x)
        gradient = evaluated(self.kit, self._gradient)
        return Expected(reverse, self._each_direction(gradient) if self.is_true else None)

    def weight_slope(self, by_reverse_mode, value):
        """Of a scalar function of the weights, along `direction`. `value` gives it in NumPy."""
        weights, direction = self.case.weights, self.direction
        reverse = self._reverse(lambda w: rows(self.kit, by_reverse_mode)(w) @ direction, weights)
        return Expected(reverse, self._along(value, weights, direction) if self.is_true else None)

    @cached_property
    def norm_slope(self):
        case = self.case
        return self.weight_slope(
            lambda w: (rows(self.kit, partial(case.f, w))(case.x) ** 2).sum(),
            lambda w: (self._jacobian(w, case.x) ** 2).sum(),
        )

    def laplacian_slope(self, laplacian):
        """`laplacian` is our own, whose value has been checked. The framework's may be wrong."""
        kit, case = self.kit, self.case
        return self.weight_slope(
            lambda w: rows(kit, rows(kit, partial(case.energy, w)))(case.x).trace(), laplacian
        )

    def on_line(self, t):
        return self.case.energy(self.case.weights, self.case.x + t * self.direction)

    def derivative(self, order, previous):
        """Of `on_line` at 0. `previous` is our own derivative of one order less."""
        nested = self.on_line
        for _ in range(order):
            nested = rows(self.kit, nested)
        zero = self.kit.array(0.0)
        by_differences = self._along(previous, zero, 1) if self.is_true else None
        return Expected(self._reverse(nested, zero), by_differences)
