"""Every candidate of every route against plain reverse mode, on each JAX construct."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax_catalogue import CATALOGUE, LOOPED, PRODUCTS, build
from kits import JAX
from oracles import LINEAR, check_candidates, check_members, check_products, close, differences

import derivant as dv
from derivant._operators.tasks import Kind

pytestmark = pytest.mark.filterwarnings("ignore:derivant")
NONLINEAR = {"clipping backward", "normalising backward", "clipping inside scan"}


@pytest.mark.parametrize("name", CATALOGUE)
def test_per_sample_jacobians(name):
    f, weights, x = build(name)
    matrix = JAX.jacobian(partial(f, weights), x, batched=True)
    J = dv.jacobian(partial(f, weights), x, batched=True)
    check_members(JAX, J, matrix, [Kind.DENSE])
    check_products(JAX, J, matrix, x)
    false = [LINEAR] if name in NONLINEAR else []
    check_candidates(JAX, J, matrix, Kind.COLUMN_NORMS, chunked=False, false=false)
    names = check_candidates(JAX, J, matrix, Kind.COLUMN_NORMS, chunked=True, false=false)
    assert ("contract: every path as a tensor network" in names) or name not in PRODUCTS
    assert any(found.startswith("stream") for found in names) == (name not in LOOPED)


@pytest.mark.parametrize(
    "name",
    [
        *("flax", "flax layer norm", "nnx", "equinox", "flax convolutions", "attention"),
        *("scan", "one entry of each sample", "complex output", "linear algebra"),
    ],
)
def test_tangent_kernel(name):
    f, weights, x = build(name)
    outputs = lambda w: f(w, x).reshape(len(x), -1)[:, :2]
    check_candidates(
        JAX, dv.jacobian(outputs, weights), JAX.jacobian(outputs, weights), Kind.GRAM, False
    )


@pytest.mark.parametrize(
    "name", ["activations", "flax", "convolution", "scan", "fft", "clipping backward"]
)
def test_jitted_weight_gradients_match_double_backward(name):
    f, weights, x = build(name)

    def ours(w):
        return dv.jacobian(partial(f, w), x, batched=True).squared_norm().sum()

    def theirs(w):
        return jnp.sum(jax.jacrev(partial(f, w))(x) ** 2)

    close(
        JAX.flat(jax.jit(jax.grad(ours))(weights)),
        JAX.flat(jax.jit(jax.grad(theirs))(weights)),
        1e-9,
    )


@pytest.mark.parametrize("batched", [False, True])
def test_forward_mode_defines_the_derivative_of_a_while_loop(batched):
    W, calls = JAX.random(3, 3), []

    def f(x):
        calls.append(1)
        step = lambda state: (state[0] + 1, jnp.tanh(state[1] @ W) + x)
        return lax.while_loop(lambda state: state[0] < 4, step, (0, x))[1]

    x = JAX.random(2, 3)
    J = dv.jacobian(f, x, batched=batched)
    assert len(calls) == 1
    matrix = differences(lambda v: np.ravel(f(jnp.asarray(v).reshape(2, 3))), np.ravel(x))
    matrix = np.stack([matrix[:3, :3], matrix[3:, 3:]]) if batched else matrix
    check_members(JAX, J, matrix, tolerance=1e-7)
    check_products(JAX, J, matrix, x, tolerance=1e-7)


def test_a_python_loop_on_concrete_values():
    def f(x):
        while jnp.abs(x).max() < 5:
            x = 2 * x
        return x

    close(dv.jacobian(f, jnp.ones(2)).dense(), 8 * np.eye(2))


def test_softplus_keeps_its_custom_slope_at_zero():
    close(dv.jacobian(jax.nn.softplus, jnp.zeros(2)).diagonal(), [0.5, 0.5])
