"""Results can be differentiated, calls nest, and the frameworks' own modes are respected."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from kits import JAX, TORCH, random
from oracles import close, differences
from torch import nn

import derivant as dv

QUANTITIES = {
    "norm": lambda J, route: J.squared_norm(route=route),
    "diagonal": lambda J, route: J.diagonal(route=route),
    "gram": lambda J, route: J.gram(center=True, route=route),
    "product": lambda J, route: J @ (J.T @ J.value),
}


@pytest.mark.parametrize(
    ("quantity", "route"),
    [(q, r) for q in ("norm", "diagonal", "gram") for r in ("stream", "contract", "loop")]
    + [("product", None)],
)
def test_chunked_results_have_the_right_gradient(kit, quantity, route):
    (weights, apply), x = kit.mlp(9, 7, 9), kit.random(5, 9)
    step = kit.map(lambda a: kit.random(*a.shape, seed=9), (weights, x))

    def loss(point):
        J = dv.jacobian(partial(apply, point[0]), point[1], batched=True, memory="24kB")
        return kit.xp.sin(QUANTITIES[quantity](J, route)).sum() + (J.value**2).sum()

    def along(t):
        return kit.numpy(loss(kit.map(lambda a, b: a + float(t[0]) * b, (weights, x), step)))

    slope = kit.flat(kit.grad(loss, (weights, x))) @ kit.flat(step)
    close(slope, differences(along, np.zeros(1))[0], 1e-6)


@pytest.mark.filterwarnings("ignore:derivant")
@pytest.mark.parametrize("route", ["stream", "contract", "loop"])
def test_calls_nest(kit, route):
    def inner(x):
        J = dv.jacobian(lambda z: z**3 / 3, x, batched=True, memory="3kB")
        return J.diagonal(route=route) * J.squared_norm(route=route)[:, None]

    x = random(3, 6)
    slopes = 2 * x * (x**4).sum(1, keepdims=True) + 4 * x**5
    close(kit.numpy(dv.jacobian(inner, kit.array(x), batched=True).diagonal()), slopes)


def test_products_are_differentiable_in_the_vector(kit):
    w = kit.random(3, 4)
    J = dv.jacobian(lambda x: x @ w, kit.random(3))
    close(kit.numpy(kit.grad(lambda v: (J @ v).sum(), kit.random(3))), random(3, 4).sum(1))
    close(kit.numpy(kit.grad(lambda u: (J.T @ u).sum(), kit.random(4))), random(3, 4).sum(0))


@pytest.mark.parametrize("route", ["stream", "contract", "loop"])
def test_inside_jit_vmap_scan_and_forward_mode(route):
    (weights, apply), xs = JAX.mlp(6, 4, 6), JAX.random(2, 5, 6)

    def ours(x):
        J = dv.jacobian(partial(apply, weights), x, batched=True, memory="6kB")
        return J.squared_norm(route=route)

    def theirs(x):
        return (jax.vmap(jax.jacrev(partial(apply, weights)))(x) ** 2).sum((1, 2))

    wanted = jax.vmap(theirs)(xs)
    close(jax.jit(jax.vmap(ours))(xs), wanted)
    close(jax.lax.scan(lambda _, x: (None, ours(x)), None, xs)[1], wanted)
    second = lambda f: jax.jit(lambda x, v: jax.jvp(jax.grad(lambda x: f(x).sum()), (x,), (v,))[1])(
        *xs
    )
    close(second(ours), second(theirs), 1e-9)


def test_an_operator_made_outside_jit_can_be_used_inside():
    J = dv.jacobian(lambda x: jnp.sqrt(jax.nn.relu(x[::-1])), jnp.array([1.0, 4.0]))
    close(
        jax.jit(lambda v: (J @ v) * J.squared_norm())(jnp.ones(2)), np.array([0.25, 0.5]) * 0.3125
    )


def test_columns_inside_jit():
    total = jax.jit(lambda x: sum(abs(b).sum() for _, b in dv.jacobian(jnp.sin, x).columns()))
    close(total(JAX.random(4)), abs(np.cos(random(4))).sum())


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(6, 5), nn.SiLU(), nn.LayerNorm(5), nn.Linear(5, 6))


@pytest.mark.parametrize("route", ["stream", "contract", "loop"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad(model, mode, route):
    x, scale = torch.randn(3, 6), torch.randn(6)
    wanted = (TORCH.jacobian(lambda x: model(x) * (2 * scale), x, True) ** 2).sum((1, 2))
    with mode():
        x, doubled = x + 0, 2 * scale
        J = dv.jacobian(lambda x: model(x) * doubled, x, batched=True)
        norm = J.squared_norm(route=route)
        assert torch.is_inference_mode_enabled() == (mode is torch.inference_mode)
        assert not torch.is_grad_enabled()
    assert not norm.requires_grad
    assert not J.value.requires_grad
    close(TORCH.numpy(norm), wanted, 1e-4)


def test_a_model_built_under_inference_mode():
    with torch.inference_mode():
        layer = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
        J = dv.jacobian(layer, torch.randn(4, 3))
        assert J.squared_norm() > 0
        assert layer[1].num_batches_tracked == 1
        assert layer[1].running_mean.abs().sum() > 0


def test_members_follow_the_grad_mode_of_their_own_call(model):
    J = dv.jacobian(model, torch.randn(3, 6), batched=True)
    assert J.squared_norm().requires_grad
    with torch.no_grad():
        assert not J.squared_norm().requires_grad


def test_nothing_requires_grad_unless_something_of_the_users_does(model):
    J = dv.jacobian(model.requires_grad_(False), torch.randn(3, 6), batched=True)
    assert not any(
        y.requires_grad for y in (J.value, J.trace(), J.trace(route="loop"), J.T @ J.value)
    )


@pytest.mark.parametrize("route", ["stream", "contract", "loop"])
def test_autocast(model, route):
    x = torch.randn(3, 6)
    wanted = (TORCH.jacobian(model, x, True) ** 2).sum((1, 2))
    with torch.autocast(x.device.type, torch.bfloat16):
        J = dv.jacobian(model, x, batched=True)
        norm = J.squared_norm(route=route)
    assert (J.value.dtype, norm.dtype) == (torch.bfloat16, torch.float32)
    close(TORCH.numpy(norm), wanted, 0.05)
    norm.sum().backward()
    assert model[0].weight.grad.abs().sum() > 0


@pytest.mark.parametrize(
    "transform", [torch.vmap, torch.func.jacrev, lambda f: lambda x: torch.func.jvp(f, (x,), (x,))]
)
def test_torch_func_transforms_are_refused_clearly(transform):
    with pytest.raises(dv.DerivantError, match=r"under a torch\.func transform(.|\n)*batched=True"):
        transform(lambda x: dv.jacobian(torch.sin, x).trace())(torch.randn(2, 3))


def test_torch_func_inside_f(model):
    x = torch.randn(3, 6)
    f = torch.vmap(torch.func.grad(lambda x: model[:2](x).square().sum()))
    J = dv.jacobian(f, x, batched=True)
    close(TORCH.numpy(J.dense()), TORCH.jacobian(f, x, True), 1e-5)


def test_a_compiled_module(model):
    x = torch.randn(3, 6)
    J = dv.jacobian(torch.compile(model, backend="aot_eager"), x, batched=True)
    close(TORCH.numpy(J.dense()), TORCH.jacobian(model, x, True), 1e-5)
    J.squared_norm().sum().backward()
    assert model[0].weight.grad.abs().sum() > 0


def test_with_the_compiler_disabled_by_the_user(model):
    x, norm = torch.randn(3, 6), lambda x: dv.jacobian(model, x, batched=True).squared_norm()
    outside = torch.compiler.disable(norm)
    assert torch.allclose(torch.compile(lambda x: 2 * outside(x), backend="eager")(x), 2 * norm(x))
