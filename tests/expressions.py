"""Random scalar functions, in any of JAX, PyTorch and mpmath, and plain nested autodiff."""

from functools import reduce

import jax
import mpmath
import numpy as np
import torch
from hypothesis import strategies as st
from kits import JAX

UNARY = {
    "sin": lambda xp, a: xp.sin(a),
    "tanh": lambda xp, a: xp.tanh(a),
    "gauss": lambda xp, a: xp.exp(-(a**2)),
    "log": lambda xp, a: xp.log1p(a * a),
    "root": lambda xp, a: xp.sqrt(2 + a**2),
    "bump": lambda xp, a: 1 / (1 + a**2),
    "cube": lambda xp, a: (a - 1) ** 3,
    "half": lambda xp, a: -0.5 * a,
}
BINARY = {"+": lambda a, b: a + b, "-": lambda a, b: a - b, "*": lambda a, b: a * b}
PROGRAMS = st.lists(
    st.tuples(st.sampled_from([*UNARY, *BINARY]), st.integers(0, 5)), min_size=1, max_size=6
)


def run(program, xp, x):
    values = [x]
    for name, other in program:
        a, b = values[-1], values[other % len(values)]
        values.append(UNARY[name](xp, a) if name in UNARY else BINARY[name](a, b))
    return values[-1]


def gaussian(xp, x):
    return xp.exp(-(x**2))


def bumpy(xp, x):
    return xp.tanh(x) * xp.exp(-(x**2)) / (1 + x**2)


def nested(kit, f, order):
    """For a function that acts on each entry alone."""

    def slope(g):
        if kit is JAX:
            return jax.grad(lambda x: g(x).sum())

        def once(x):
            with torch.enable_grad():
                x = x if x.requires_grad else x.detach().requires_grad_()
                y = g(x).sum()
                if not y.requires_grad:
                    return torch.zeros_like(x)
                return torch.autograd.grad(y, x, create_graph=True, materialize_grads=True)[0]

        return once

    return reduce(lambda g, _: slope(g), range(order), f)


def exactly(f, order, points):
    with mpmath.workdps(60):
        found = [
            mpmath.diff(lambda x: f(mpmath, x), mpmath.mpf(float(p)), order) for p in points.flat
        ]
    return np.array(found, float).reshape(points.shape)


def clusters(dtype, reach):
    """Rows of neighbouring points, whose largest value is the function's local scale."""
    centres = np.concatenate([np.linspace(0.2, reach, 9), [1e-6, 1e-3, 0.03]])
    return (np.concatenate([centres, -centres[::3]])[:, None] * np.linspace(0.85, 1.15, 7)).astype(
        dtype
    )


def worst_error(found, true):
    scales = np.abs(true).max(1, keepdims=True)
    usable = scales[:, 0] > 1e-25
    return (np.abs(found - true)[usable] / scales[usable]).max(initial=0)
