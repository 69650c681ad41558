"""Which operation and line a fault is put down to, and the slip that is recognised."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from kits import JAX, TORCH, line_of
from torch.utils.checkpoint import checkpoint

import derivant as dv


def culprit(report):
    assert report.verdict in ("wrong", "nonfinite"), report
    (place,) = {(f.kind, f.op, f.line) for f in report.findings}
    assert {f.file for f in report.findings} == {__file__}
    return place


def flipped(kit):
    return kit.custom(kit.xp.sin, lambda x, u: (-u * kit.xp.cos(x),), "Flipped")


@pytest.mark.parametrize("width", [3, 40])
def test_one_faulty_rule_among_sound_ones(kit, width):
    bad, good = flipped(kit), kit.custom(kit.xp.exp, lambda x, u: (u * kit.xp.exp(x),), "Sound")

    def f(w, x):
        h = good(kit.xp.tanh(x @ w))
        h = bad(h)
        return good(h @ w / width).sum()

    report = dv.check(f, kit.random(width, width), kit.random(2, width))
    assert culprit(report) == ("rule", "Flipped", line_of(f, 2))


def test_a_rule_that_is_wrong_only_at_the_values_that_it_saw(kit):
    size = kit.custom(kit.xp.abs, lambda x, u: (u,), "Size")

    def f(x):
        y = size(x * x + 1)
        return size(-y)

    assert culprit(dv.check(f, kit.random(3))) == ("rule", "Size", line_of(f, 2))


def test_a_faulty_rule_that_is_not_used_is_not_blamed(kit):
    bad, worse = flipped(kit), kit.custom(kit.xp.exp, lambda x, u: (0 * u,), "Unused")

    def f(x):
        worse(x)
        return bad(x)

    assert culprit(dv.check(f, kit.random(3))) == ("rule", "Flipped", line_of(f, 2))


def test_inside_jit_and_scan():
    bad = flipped(JAX)

    def step(h, x):
        h = jnp.tanh(h + x)
        return bad(h), h

    f = jax.jit(lambda xs: jax.lax.scan(step, jnp.zeros(2), xs)[0])
    assert culprit(dv.check(f, JAX.random(4, 2))) == ("rule", "Flipped", line_of(step, 2))


def test_inside_cond_vmap_and_checkpoint():
    bad = flipped(JAX)

    def branch(x):
        return bad(x) * 2

    f = jax.checkpoint(lambda x: jax.lax.cond(x.sum() < 99, jax.vmap(branch), jnp.cos, x))
    assert culprit(dv.check(f, JAX.random(2, 2))) == ("rule", "Flipped", line_of(branch, 1))


def test_a_custom_jvp():
    softplus = jax.custom_jvp(lambda x: jnp.logaddexp(x, 0.0))
    softplus.defjvp(lambda xs, vs: (softplus(*xs), vs[0] * jax.nn.sigmoid(-xs[0])))
    f = lambda x: softplus(2 * x)
    report = dv.check(f, JAX.random(3))
    assert culprit(report)[::2] == ("rule", line_of(f))
    assert report.findings[0].mode == "reverse mode and forward mode"


def test_a_nan_inside_a_scan():
    def step(total, x):
        size = jnp.sqrt(jnp.sum(x * x))
        return total + size, None

    f = jax.jit(lambda xs: jax.lax.scan(step, 0.0, xs)[0])
    xs = JAX.random(3, 2).at[1].set(0)
    assert culprit(dv.check(f, xs)) == ("nonfinite", "sqrt", line_of(step, 1))


def test_a_stopped_gradient_but_not_a_harmless_one(kit):
    def f(x):
        e = kit.xp.exp(x - kit.stop_gradient(x.max()))
        return e / e.sum() * kit.stop_gradient(x)

    name = "stop_gradient" if kit is JAX else "detach"
    assert culprit(dv.check(f, kit.random(3))) == ("cut", name, line_of(f, 2))


def test_a_stopped_gradient_inside_a_scan():
    def step(h, x):
        return jax.lax.stop_gradient(h) * x + h, None

    f = jax.jit(lambda xs: jax.lax.scan(step, xs[0], xs)[0])
    assert culprit(dv.check(f, JAX.random(3))) == ("cut", "stop_gradient", line_of(step, 1))


def test_item(kit):
    f = lambda x: x * x.sum().item()
    assert culprit(dv.check(f, kit.random(3)))[::2] == ("cut", line_of(f))


def test_a_trip_through_numpy(kit):
    def f(x):
        y = np.sin(np.asarray(x) if kit is JAX else x.detach().cpu().numpy())
        return x + kit.array(y)

    assert culprit(dv.check(f, kit.random(3)))[::2] == ("cut", line_of(f, 1))


@pytest.mark.parametrize("name", ["data", "tensor", "no_grad"])
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_other_cuts_in_torch(name):
    def f(x):
        with torch.set_grad_enabled(name != "no_grad"):
            y = x.data if name == "data" else torch.tensor(x) if name == "tensor" else x.sin()
        return x * y

    assert culprit(dv.check(f, TORCH.random(3))) == ("cut", name, line_of(f, 2))


def test_a_cut_hides_no_bug(kit):
    bad = flipped(kit)
    report = dv.check(lambda x: bad(x) * kit.stop_gradient(x), kit.random(3))
    assert {finding.kind for finding in report.findings} == {"cut", "rule"}


def test_a_hook():
    def f(x):
        y = x.sin()
        if y.requires_grad:
            y.register_hook(lambda u: u if u is None else u / 2)
        return y * 3

    assert culprit(dv.check(f, TORCH.random(3))) == ("hook", "register_hook", line_of(f, 3))


@pytest.mark.parametrize("reentrant", [True, False])
def test_inside_a_torch_checkpoint(reentrant):
    layer, bad = torch.nn.Linear(3, 3).double(), flipped(TORCH)
    inner = lambda x: bad(layer(x))
    assert dv.check(lambda x: checkpoint(layer, x, use_reentrant=reentrant), TORCH.random(3)).ok
    report = dv.check(lambda x: checkpoint(inner, x, use_reentrant=reentrant), TORCH.random(3))
    assert culprit(report) == ("rule", "Flipped", line_of(inner))


def test_a_library_operator():
    @torch.library.custom_op("derivant_tests::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_autograd(
        lambda ctx, u: 2 * u * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    f = lambda x: cube(x).sin()
    report = dv.check(f, TORCH.random(3))
    assert culprit(report) == ("rule", "derivant_tests.cube", line_of(f))
    assert "0.6667 times" in report.findings[0].hint


def test_a_built_in_operation():
    f = lambda a: torch.linalg.cholesky(a * 2).sin()  # it reads one triangle of this matrix
    a = torch.eye(3) * 3 + TORCH.random(3, 3) / 4
    assert culprit(dv.check(f, a)) == ("built-in", "linalg_cholesky", line_of(f))


SLIPS = {
    "is transposed": lambda a, b, u: ((u @ b.T).T, a.T @ u),
    "swapped": lambda a, b, u: (a.T @ u, u @ b.T),
    "lacks a transpose": lambda a, b, u: (u @ b, a.T @ u),
    "is missing": lambda a, b, u: (0 * a, a.T @ u),
    "0.5 times": lambda a, b, u: (u @ b.T / 2, a.T @ u),
}


@pytest.mark.parametrize("words", SLIPS)
def test_slips(words):
    f = TORCH.custom(torch.matmul, SLIPS[words])
    report = dv.check(f, TORCH.random(3, 3), TORCH.random(3, 3, seed=1))
    assert words in report.findings[0].hint


def test_no_slip_is_made_up():
    f = TORCH.custom(torch.sin, lambda x, u: (u * x.exp(),))
    assert dv.check(f, TORCH.random(5)).findings[0].hint is None
