"""Flax, Equinox and Diffrax, and pretrained networks, against plain reverse mode."""

from functools import partial

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from kits import JAX, TORCH
from oracles import close

import derivant as dv


def flax_network():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = nn.Dense(4)(x[:, None])
            h = h + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(h))
            return nn.Dense(1)(nn.gelu(h))[:, 0]

    weights = jax.jit(Block().init)(jax.random.key(0), jnp.ones(3))
    return Block().apply, jax.tree.map(lambda w: w.astype(float), weights)


def equinox_network():
    keys = jax.random.split(jax.random.key(0))
    model = eqx.nn.Conv1d(1, 2, 3, padding=1, key=keys[0]), eqx.nn.GRUCell(2, 2, key=keys[1])

    def apply(model, x):
        step = lambda h, row: (model[1](row, h),) * 2
        return jax.lax.scan(step, jnp.zeros(2), jax.nn.silu(model[0](x[None])).T)[1][:, 0]

    return apply, model


def solve(adjoint):
    def apply(w, x):
        term = diffrax.ODETerm(lambda t, y, w: jnp.tanh(w[0] * y + w[1] * y.mean()))
        options = {"args": w, "max_steps": 16, "adjoint": adjoint}
        options["stepsize_controller"] = diffrax.PIDController(1e-2, 1e-2)
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 0.5, 0.2, x, **options).ys[0]

    return apply, jnp.array([-0.7, 0.4])


JAX_MODELS = {
    "flax": flax_network,
    "equinox": equinox_network,
    "diffrax": lambda: solve(diffrax.RecursiveCheckpointAdjoint()),
}


@pytest.fixture(scope="module", params=JAX_MODELS)
def in_jax(request):
    apply, weights = JAX_MODELS[request.param]()
    return apply, weights, JAX.random(3)


@pytest.mark.filterwarnings("ignore:derivant.*dense pattern, because `while`")
def test_jax_operators(in_jax):
    apply, w, x = in_jax
    f, xs = partial(apply, w), jnp.stack([x, -2 * x])
    dense = jax.jit(jax.vmap(jax.jacrev(f)))(xs)
    J = dv.jacobian(jax.vmap(f), xs, batched=True)
    close(J.squared_norm(), (dense**2).sum((1, 2)))
    close(J.trace(), np.trace(dense, 0, 1, 2))
    close(dv.jacobian(f, x).sparse().todense(), dense[0])


def test_jax_second_derivatives(in_jax):
    apply, w, x = in_jax
    if "solve" in apply.__qualname__:
        with pytest.raises(dv.DerivantError, match="cannot be differentiated"):
            dv.laplacian(partial(apply, w), x)
        apply, w = solve(diffrax.DirectAdjoint())  # the default has no second derivative
    hessians = jax.jit(jax.jacrev(jax.jacrev(partial(apply, w))))(x)
    close(dv.laplacian(partial(apply, w), x).laplacian, np.trace(hessians, 0, 1, 2), 1e-8)
    close(dv.derivative(lambda t: apply(w, t * x), 2)(1.0), hessians @ x @ x, 1e-8)
    found = jax.jit(jax.grad(lambda w: dv.jacobian(partial(apply, w), x).squared_norm()))(w)
    wanted = jax.jit(jax.grad(lambda w: (jax.jacrev(partial(apply, w))(x) ** 2).sum()))(w)
    close(JAX.flat(found), JAX.flat(wanted), 1e-8)


def test_jax_checks_and_pictures(in_jax, tmp_path):
    apply, w, x = in_jax
    loss = lambda w, x: (apply(w, x) ** 2).sum()
    assert dv.check(loss, w, x).ok, dv.check(loss, w, x)
    assert dv.memory(loss, w, x).saved_bytes > 0
    dv.grad_graph(loss, w, x).save(tmp_path / "g.svg")
    assert "<svg" in (tmp_path / "g.svg").read_text("utf-8")


def test_jax_simplifying_and_mapping(in_jax):
    apply, w, x = in_jax
    slope = jax.grad(lambda w, x: (apply(w, x) ** 2).sum())
    close(JAX.flat(dv.simplify(slope)(w, x)), JAX.flat(jax.jit(slope)(w, x)))
    items = [x, x[:2]]
    close(
        JAX.flat(dv.ragged.map(partial(apply, w), items)),
        JAX.flat([jax.jit(apply)(w, x) for x in items]),
    )


def pretrained(name):
    """A function of a batch, whose few inputs and outputs pass through the whole network."""
    model = transformers.AutoModel.from_pretrained(name).eval().requires_grad_(False)
    if "gpt2" in name:
        basis = model.wte.weight[1000:1009].view(3, 3, -1)
        run = lambda x: model(inputs_embeds=x, use_cache=False).last_hidden_state[:, -1]
    else:
        basis, options = torch.randn(3, 3, 32, 32), {"interpolate_pos_encoding": True}
        run = lambda x: model(x, **options if "vit" in name else {}).last_hidden_state.flatten(1)
    return model, lambda x: run(torch.tensordot(x, basis, 1))[:, :300].view(-1, 3, 100).mean(2)


NAMES = ["distilbert/distilgpt2", "microsoft/resnet-50", "google/vit-base-patch16-224"]


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.downloads) for name in NAMES]
)
def in_torch(request):
    torch.manual_seed(0)
    return *pretrained(request.param), TORCH.random(2, 3, dtype="float32")


def near(found, wanted):
    close(TORCH.flat(found), TORCH.flat(wanted), 2e-3)


def test_torch_operators(in_torch):
    _, f, x = in_torch
    dense = TORCH.array(TORCH.jacobian(f, x, batched=True))
    J = dv.jacobian(f, x, batched=True)
    near(J.squared_norm(), dense.square().sum((1, 2)))
    near(J.trace(), torch.einsum("bii", dense))


def test_torch_second_derivatives(in_torch):
    model, f, x = in_torch
    weight = next(w for w in [*model.parameters()][4:] if w.ndim == 1).requires_grad_()
    try:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            plain = torch.autograd.functional.jacobian(f, x[:1], create_graph=True)
            wanted = torch.autograd.grad(plain.square().sum(), weight)
            near(torch.autograd.grad(dv.jacobian(f, x[:1]).squared_norm(), weight), wanted)
            hessian = torch.autograd.functional.hessian(lambda x: f(x[None])[0, 0] ** 2, x[0])
    finally:
        weight.requires_grad_(False)
    near(dv.laplacian(lambda x: f(x)[:, 0] ** 2, x[:1], batched=True).laplacian, hessian.trace())
    d = dv.derivative(lambda t: f(t * x[:1])[0, 0] ** 2, 2)
    near(d(x.new_ones(())), x[0] @ hessian @ x[0])


def test_torch_checks_and_pictures(in_torch, tmp_path):
    _, f, x = in_torch
    loss = lambda x: f(x).square().sum()
    assert (report := dv.check(loss, x[:1])).ok, report
    assert dv.memory(loss, x).saved_bytes > 0
    dv.grad_graph(loss, x).save(tmp_path / "g.svg")
    assert "<svg" in (tmp_path / "g.svg").read_text("utf-8")


def test_torch_simplifying_and_mapping(in_torch):
    model, f, x = in_torch
    (g := dv.simplify(f))(-x)
    near(TORCH.grad(lambda x: g(x).square().sum(), x), TORCH.grad(lambda x: f(x).square().sum(), x))
    near(dv.ragged.map(f, [x, x[:1]]), [f(x), f(x[:1])])
    weight = [w for w in model.parameters() if w.ndim > 1][4].flatten(1)
    near(dv.ragged.svd([weight], 8)[0].S, torch.linalg.svdvals(weight)[:8])
