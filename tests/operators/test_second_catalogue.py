"""Laplacians and Hessians of each construct, against differences and nested reverse mode."""

from functools import partial

import jax
import jax.numpy as jnp
import jax_catalogue
import numpy as np
import pytest
import torch
from kits import JAX, TORCH
from oracles import close, every_laplacian, second_differences
from torch_catalogue import CATALOGUE, NO_SECOND_DERIVATIVE, NONLINEAR, SURROGATES, build

import derivant as dv

NESTED = {"custom op", "gru", "logging hook", "reentrant checkpoint", "sparse weights"}
SMOOTH = sorted(CATALOGUE.keys() - NO_SECOND_DERIVATIVE - SURROGATES)


@pytest.mark.parametrize("name", SMOOTH)
def test_torch_laplacians_match_differences(name):
    model, x = build(name)
    weights = torch.randn_like(x[0])
    with torch.no_grad():
        value, gradient, laplacian = dv.laplacian(model, x, batched=True, weights=weights)
        others = [] if name in NESTED else every_laplacian(model, x, weights=weights)
    matrix = TORCH.jacobian(model, x, batched=True)
    close(TORCH.numpy(value), TORCH.numpy(model(x)))
    tolerance = 1e-7 if name == "Hardsigmoid" else 1e-10  # its backward holds 1/6 in float32
    close(TORCH.numpy(gradient).reshape(matrix.shape), matrix, tolerance)
    wanted = second_differences(TORCH, model, x, weights.numpy(force=True), 2e-4)
    close(TORCH.numpy(laplacian), wanted, 1e-5, floor=1e-5)
    for _, flat, rows in others:
        close(TORCH.numpy(flat), TORCH.numpy(laplacian.flatten(1)), floor=1e-12)
        close(TORCH.numpy(rows), matrix, tolerance)


def along(model, x, quantity):
    """The slope of `quantity()` along a random step of all weights, in two ways."""
    leaves = [x.requires_grad_(), *model.parameters()]
    steps = [torch.randn_like(leaf) for leaf in leaves]
    total = quantity()
    gradients = (
        torch.autograd.grad(total, leaves, materialize_grads=True) if total.requires_grad else []
    )

    @torch.no_grad()
    def moved(amount):
        for leaf, step in zip(leaves, steps, strict=True):
            leaf.add_(amount * step)
        return float(quantity())

    found = sum(float((g * step).sum()) for g, step in zip(gradients, steps, strict=False))
    return found, (moved(1e-6) - moved(-2e-6)) / 2e-6


@pytest.mark.parametrize("name", [name for name in SMOOTH if name != "reentrant checkpoint"])
def test_torch_weight_gradients_of_the_laplacian(name):
    model, x = build(name)

    def loss():
        _, gradient, laplacian = dv.laplacian(model, x, batched=True)
        return (laplacian.abs() ** 2).sum() + (gradient.abs() ** 2).sum()

    close(*along(model, x, loss), 1e-5, floor=1e-7)


def energy(model):
    return lambda x: model(x).flatten(1).real.sin().sum(1)


@pytest.mark.parametrize("name", SMOOTH)
def test_torch_hessians_match_differences(name):
    model, x = build(name)
    f, v = energy(model), torch.randn_like(x)
    gradients = [TORCH.jacobian(f, x + step * v, batched=True)[:, 0] for step in (1e-6, -1e-6)]
    H = dv.hessian(f, x, batched=True)
    dense = H.dense()
    close(
        TORCH.numpy(dense @ v.flatten(1)[..., None])[..., 0], np.subtract(*gradients) / 2e-6, 1e-6
    )
    close(TORCH.numpy(H.trace()), TORCH.numpy(dense.diagonal(0, 1, 2).sum(1)), 1e-9)
    assert H.plan("trace").route == "laplacian" or name in NESTED


@pytest.mark.parametrize(
    "name",
    [
        *("layer norm", "group norm", "instance norm", "det and slogdet", "solve"),
        *("transformer layer", "lstm", "convolution", "custom op"),
    ],
)
@pytest.mark.parametrize("route", ["stream", "loop"])
def test_torch_weight_gradients_of_the_hessian(name, route):
    model, x = build(name)
    if route == "stream" and name in ("lstm", "det and slogdet", "solve"):
        route = None
    loss = lambda: dv.hessian(energy(model), x, batched=True).trace(route=route).square().sum()
    close(*along(model, x, loss), 1e-5)


@pytest.mark.parametrize("name", sorted(SURROGATES - NONLINEAR))
def test_torch_surrogates_match_nested_reverse_mode(name):
    model, x = build(name)
    f, x = energy(model), x[:1]
    wanted = torch.autograd.functional.hessian(f, x).reshape(5, 5)
    close(TORCH.numpy(dv.hessian(f, x).dense()), TORCH.numpy(wanted))
    close(TORCH.numpy(dv.laplacian(f, x).laplacian[0]), TORCH.numpy(wanted.trace()))


@pytest.mark.parametrize("call", [dv.hessian, dv.laplacian])
@pytest.mark.parametrize("name", sorted(NO_SECOND_DERIVATIVE))
def test_a_torch_backward_without_a_derivative_raises(name, call):
    model, x = build(name)
    with pytest.raises(dv.DerivantError, match=r"cannot be differentiated.*catalogue\.py:\d+"):
        call(energy(model), x, batched=True)


@pytest.mark.parametrize("name", jax_catalogue.PRODUCTS | jax_catalogue.STREAMED)
def test_jax_laplacians_match_nested_reverse_mode(name):
    apply, w, x = jax_catalogue.build(name)
    weights, mix = JAX.random(*x.shape[1:]), JAX.random(*jax.eval_shape(apply, w, x).shape[1:])
    f = lambda x: (apply(w, x) * mix).reshape(len(x), -1).sum(1).real

    @jax.jit
    def both(x):
        total = lambda x: f(x).sum()
        diagonal = jnp.diagonal(jax.jacrev(jax.grad(total))(x).reshape(x.size, -1)).reshape(x.shape)
        wanted = f(x), jax.grad(total)(x), (diagonal * weights).reshape(len(x), -1).sum(1)
        return dv.laplacian(f, x, batched=True, weights=weights), wanted

    for found, wanted in zip(*both(x), strict=True):
        close(found, wanted, 1e-9, floor=1e-12)


@pytest.mark.parametrize("name", ["activations", "linear algebra", "custom_vjp", "scan"])
def test_jax_weight_gradients_of_the_laplacian(name):
    apply, w, x = jax_catalogue.build(name)
    f = lambda w, x: jnp.sin(apply(w, x)).sum(1)
    ours = lambda w: dv.laplacian(partial(f, w), x, batched=True).laplacian.sum()
    nested = lambda w: jax.jacrev(jax.grad(lambda x: f(w, x).sum()))(x).reshape(x.size, -1).trace()
    found, wanted = jax.jit(lambda w: (jax.grad(ours)(w), jax.grad(nested)(w)))(w)
    close(JAX.flat(found), JAX.flat(wanted), 1e-9)


@pytest.mark.parametrize("name", ["callback", "numpy backward"])
def test_a_jax_backward_without_a_derivative_raises(name):
    apply, w, x = jax_catalogue.build(name)
    with pytest.raises(dv.DerivantError, match=r"cannot be differentiated.*catalogue\.py:\d+"):
        dv.hessian(lambda x: jnp.sin(apply(w, x)).sum(), x)
    with pytest.raises(dv.DerivantError, match=r"cannot be differentiated.*catalogue\.py:\d+"):
        jax.grad(lambda w: dv.jacobian(partial(apply, w), x).squared_norm())(w)
