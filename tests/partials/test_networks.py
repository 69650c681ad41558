"""The networks that solvers of PDEs use, in each library of layers."""

import jax
import jax.numpy as jnp
import pytest
import torch
from kits import JAX, TORCH
from operator_oracles import assert_as_by_reverse_mode, route_of
from torch import nn

import derivant as dv

Dx, Dy = dv.D(0), dv.D(1)
OPERATORS = [1, Dx, Dx**2 + Dy**2, Dy**3]
WIDTH = 6


def fourier(xp, layers, x):
    angles = layers[0](x)
    return layers[3](
        xp.tanh(layers[2](xp.concatenate([xp.sin(angles), xp.cos(angles)], -1)[..., 3:9]))
    )


def siren(xp, layers, x):
    return layers[3](xp.sin(layers[2](xp.sin(3 * layers[0](x)))))


def gated(xp, layers, x):
    u, v = xp.tanh(layers[0](x)), xp.tanh(layers[1](x))
    gate = xp.tanh(layers[2](u))
    return layers[3]((1 - gate) * u + gate * v)


def constrained(xp, layers, x):
    """It is sin(y) on the boundary of the unit square."""
    bubble = (x[..., :1] * (1 - x[..., :1])) * (x[..., 1:] * (1 - x[..., 1:]))
    return xp.sin(x[..., 1:]) + bubble * layers[3](xp.tanh(layers[0](x)))


BODIES = pytest.mark.parametrize("body", [fourier, siren, gated, constrained])
SHAPES = [(2, WIDTH), (2, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)]


def assert_by_jets(kit, apply, weights):
    x = kit.random(5, 2)
    assert route_of(lambda x: apply(weights, x), x, OPERATORS) == "jets in 6 streams"
    assert_as_by_reverse_mode(kit, apply, weights, x, OPERATORS)


class Network(nn.ModuleList):
    def forward(self, body, x):
        return body(torch, self, x)


@BODIES
@pytest.mark.parametrize(
    "wrap",
    [lambda layer: layer, nn.utils.parametrizations.weight_norm],
    ids=["plain", "normalised"],
)
def test_torch_modules(body, wrap):
    net = Network(wrap(nn.Linear(*shape)) for shape in SHAPES).double()
    apply = lambda weights, x: torch.func.functional_call(net, weights, (body, x))
    assert_by_jets(TORCH, apply, {name: w.detach() for name, w in net.named_parameters()})


@BODIES
def test_jax_equinox(body):
    import equinox as eqx

    layers = [eqx.nn.Linear(*shape, key=jax.random.key(i)) for i, shape in enumerate(SHAPES)]
    layers[2] = eqx.nn.WeightNorm(layers[2])
    weights, rest = eqx.partition(layers, eqx.is_array)
    apply = lambda weights, x: jax.vmap(lambda x: body(jnp, eqx.combine(weights, rest), x))(x)
    assert_by_jets(JAX, apply, weights)


@BODIES
def test_jax_flax_nnx(body):
    from flax import nnx

    rngs = nnx.Rngs(0)
    layers = nnx.List([nnx.Linear(*shape, param_dtype=jnp.float64, rngs=rngs) for shape in SHAPES])
    graph, weights = nnx.split(layers)
    assert_by_jets(JAX, lambda weights, x: body(jnp, nnx.merge(graph, weights), x), weights)
