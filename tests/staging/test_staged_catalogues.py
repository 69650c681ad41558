"""`dv.simplify` and `dv.derivative` on every catalogued construct, against plain reverse mode."""

import jax
import jax_catalogue
import pytest
import torch
import torch_catalogue
from expressions import nested
from kits import JAX, TORCH
from oracles import close
from torch.nn.attention import SDPBackend, sdpa_kernel

import derivant as dv

UNTRACEABLE = torch_catalogue.UNTRACEABLE | {"numpy backward"}
NO_ORACLE = {"reentrant checkpoint", "Hardsigmoid", "callback"}
"""The framework gives these no second derivative."""
LOST = {"backward through .data", "once differentiable"}
"""PyTorch would silently drop part of the second derivative."""


def loss_of(model):
    return lambda x: model(x).abs().square().sum()


@pytest.mark.parametrize("name", sorted(UNTRACEABLE))
def test_what_cannot_be_traced_is_refused(name):
    model, x = torch_catalogue.build(name)
    with pytest.raises(dv.DerivantError, match="cannot be traced once"):
        dv.simplify(lambda x: torch.autograd.grad(loss_of(model)(x), x))(x)


@pytest.mark.parametrize("name", sorted({*torch_catalogue.CATALOGUE} - UNTRACEABLE - NO_ORACLE))
def test_torch(name):
    model, x = torch_catalogue.build(name)
    loss, v = loss_of(model), torch.randn_like(x)
    both = lambda x: (y := loss(x), torch.autograd.grad(y, x)[0])
    (g := dv.simplify(loss))(x), (h := dv.simplify(both))(x)
    inputs = [other := (x + 0.3 * v).requires_grad_(), *model.parameters()]
    found, wanted = (
        torch.autograd.grad(k(other), inputs, materialize_grads=True) for k in (g, loss)
    )
    close(TORCH.flat([found, h(other)]), TORCH.flat([wanted, both(other)]))

    along, t = lambda t: loss(x + t * v), TORCH.array(0.1)
    if name in LOST:
        with pytest.raises(dv.DerivantError, match="the backward leaves autograd"):
            dv.derivative(along, 2)(t)
        return
    (d := dv.derivative(along, 2))(-t)
    with sdpa_kernel(SDPBackend.MATH):
        wanted = nested(TORCH, along, 2)(t)
    close(TORCH.numpy(d(t)), TORCH.numpy(wanted), 1e-7)


@pytest.mark.parametrize("name", sorted({*jax_catalogue.CATALOGUE} - UNTRACEABLE - NO_ORACLE))
def test_jax(name):
    model, weights, x = jax_catalogue.build(name)
    v = JAX.random(*x.shape, seed=1)
    f = lambda t: sum((abs(y) ** 2).sum() for y in jax.tree.leaves(model(weights, x + t * v)))
    both = jax.value_and_grad(jax.grad(f))
    first, second = jax.jit(both)(0.1)
    close(dv.simplify(jax.grad(f))(0.1), first)
    close(dv.derivative(f, 2)(0.1), second, 1e-8)
