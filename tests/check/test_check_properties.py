"""What is checked beside the numbers, and what a check leaves as it found it."""

import random as python_random
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from kits import JAX, TORCH, random
from torch import nn

import derivant as dv


def kinds(report):
    return {finding.kind for finding in report.findings}


def test_a_plain_function_is_tested_for_everything(kit):
    report = dv.check(lambda x: (kit.xp.sin(x), x.sum()), kit.random(3))
    expected = {"x", "reverse mode", "forward mode", "agreement of modes"}
    expected |= {"determinism", "linearity", "undefined", "vmap", "forward vmap"}
    assert set(report.checked) == expected | ({"strides"} if kit is TORCH else set())


def test_a_missing_mode_is_named_and_not_counted(kit):
    report = dv.check(kit.custom(kit.xp.sin, lambda x, u: (u * kit.xp.cos(x),)), kit.random(2))
    assert report.ok and "forward mode" not in report.checked
    assert "not available: forward mode" in str(report)


def test_a_while_loop_has_forward_mode_only():
    f = lambda x: jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: y * y + 1, x)
    report = dv.check(f, JAX.random(2))
    assert report.ok and "forward mode" in report.checked and "reverse mode" not in report.checked


def test_a_wrong_jvp_beside_a_right_backward():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, u: 2 * u)
        jvp = staticmethod(lambda ctx, v: 3 * v)

    (finding,) = dv.check(Double.apply, TORCH.random(3)).findings
    assert (finding.kind, finding.op, finding.mode) == ("rule", "Double", "forward mode")


def test_a_backward_that_overwrites_what_it_saved():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.y = x.exp()
            return x.exp()

        @staticmethod
        def backward(ctx, u):
            return ctx.y.mul_(u)

    report = dv.check(Exp.apply, TORCH.random(3))
    assert (report.findings[0].kind, report.findings[0].op) == ("determinism", "Exp")
    assert "reentrant" not in str(report)


@pytest.mark.parametrize("fault", ["ignores", "clips"])
def test_linearity(kit, fault):
    backward = {"ignores": lambda x, u: (0 * u + 2,), "clips": lambda x, u: (2 * u.clip(-9, 9),)}
    report = dv.check(kit.custom(lambda x: 2 * x, backward[fault]), kit.random(1))
    assert report.verdict == "wrong"
    assert (report.findings[0].kind, report.findings[0].op) == ("linearity", "Planted")


def test_undefined_cotangents():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, u, v):
            return None if u is None or v is None else 2 * u + 3 * v

    (finding,) = dv.check(Pair.apply, TORCH.random(2)).findings
    assert (finding.kind, finding.op) == ("undefined", "Pair")


def test_a_faulty_batching_rule():
    @jax.custom_batching.custom_vmap
    def double(u):
        return 2 * u

    double.def_vmap(lambda size, batched, u: (2 * u[::-1], True))
    (finding,) = dv.check(JAX.custom(lambda x: 2 * x, lambda x, u: (double(u),)), 1.0).findings
    assert (finding.kind, finding.op) == ("vmap", "Planted")


def test_a_backward_that_assumes_a_layout():
    def backward(x, u):
        return (2 * u.as_strided(u.shape, (3, 1)),)

    (finding,) = dv.check(TORCH.custom(lambda x: 2 * x, backward), TORCH.random(2, 3)).findings
    assert (finding.kind, finding.op) == ("strides", "Planted")


def test_a_non_contiguous_argument_keeps_its_strides():
    seen = set()

    def f(x):
        seen.add(x.stride())
        return x.sin()

    assert dv.check(f, TORCH.random(2, 3).T).ok and (1, 3) in seen


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_tensors(layout):
    a, x = TORCH.random(3, 3).tril().to_sparse(layout=layout), TORCH.random(3, 2)
    report = dv.check(torch.sparse.mm, a, x)
    assert report.ok and "args[0].values()" in report.checked
    doubled = TORCH.custom(lambda a: a.to_dense(), lambda a, u: ((2 * u).sparse_mask(a),))
    assert dv.check(doubled, a).verdict == "wrong"


def test_a_jax_sparse_matrix():
    from jax.experimental import sparse

    a = sparse.BCOO.fromdense(jnp.tril(JAX.random(3, 3)))
    assert dv.check(lambda a, x: jnp.sin(a @ x), a, JAX.random(3)).ok


def test_outputs_that_are_not_differentiable():
    class Sorted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            size = x.abs()
            ctx.mark_non_differentiable(size)
            return 2 * x, size, x.argmax()

        @staticmethod
        def backward(ctx, u, *_):
            return 2 * u

    report = dv.check(Sorted.apply, TORCH.random(3))
    assert report.ok and "left out: f[1]" in str(report)


def test_closed_over_parameters_and_wrt():
    body, head = nn.Linear(2, 3), nn.Linear(3, 1)
    body.bias.requires_grad_(False)
    f = lambda x: head(body(x).tanh().detach())
    x = torch.randn(2)
    report = dv.check(f, x)
    assert {finding.input for finding in report.findings} == {"x", "body.weight"}
    report = dv.check(f, x, wrt=head)
    assert report.ok and report.checked[:3] == ("head.weight", "head.bias", "reverse mode")
    assert dv.check(f, x, wrt=(head.bias,)).checked[:2] == ("head.bias", "reverse mode")
    assert {finding.input for finding in dv.check(f, x, wrt=(0, head)).findings} == {"x"}


def test_wrt_positions(kit):
    f = lambda x, y: kit.xp.sin(x) * kit.stop_gradient(y)
    assert dv.check(f, kit.random(2), kit.random(2), wrt=0).ok
    assert not dv.check(f, kit.random(2), kit.random(2), wrt=-1).ok


def test_an_equinox_module():
    model = eqx.nn.MLP(3, 2, 4, 1, jax.nn.softplus, key=jax.random.key(0))
    report = dv.check(lambda model, x: model(x), model, JAX.random(3))
    assert report.ok and "model.layers[1].bias" in report.checked


def test_jax_without_float64():
    with jax.enable_x64(False):
        x = jnp.linspace(1, 2, 3)
        report = dv.check(lambda x: 100 + jnp.sin(x), x)
        assert report.ok and report.sensitivity < 1e-4
        assert jnp.zeros(1).dtype == jnp.float32


def test_python_control_flow(kit):
    def f(x):
        while x.sum() < 10:
            x = x * x + 1
        return x

    assert dv.check(f, kit.random(2, dtype="float32")).ok


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_reference(kit, dtype):
    x, xp = kit.random(300, dtype=dtype), kit.xp
    slopes = kit.array(np.where(np.arange(300) == 7, 1.25, 1), dtype)
    good = kit.custom(xp.exp, lambda x, u: (u * xp.exp(x),))
    assert dv.check(good, x, reference=xp.exp).ok
    bad = kit.custom(xp.exp, lambda x, u: (u * xp.exp(x) * slopes,))
    (finding,) = dv.check(bad, x, reference=xp.exp).findings
    assert (finding.op, finding.index) == ("Planted", (7,))
    assert finding.analytic == pytest.approx(1.25 * finding.numeric, rel=0.01)
    assert kinds(dv.check(good, x, reference=xp.expm1)) == {"value"}


def test_a_reference_can_vouch_for_a_surrogate(kit):
    rounded = kit.custom(kit.xp.round, lambda x, u: (u,))
    through = lambda x: x + kit.stop_gradient(kit.xp.round(x) - x)
    assert "surrogate" in dv.check(rounded, kit.random(3)).findings[0].hint
    assert dv.check(rounded, kit.random(3), reference=through).ok


def test_state_is_left_as_found():
    generator, own = np.random.default_rng(0), torch.Generator(torch.get_default_device())
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    x, scratch = torch.randn(5, 3, requires_grad=True), torch.zeros(5, 1)
    model(x).sum().backward()

    def f(x):
        noise = python_random.random() + np.random.rand() + generator.random()
        return scratch.add_(1) * model(x) * (noise + torch.rand(1, generator=own))

    def state():
        tensors = [*model.state_dict().values(), x, x.grad, scratch, own.get_state()]
        tensors += [torch.get_rng_state(), *(p.grad for p in model.parameters())]
        return (
            [(t.tolist(), t._version if t.is_floating_point() else 0) for t in tensors],
            python_random.getstate(),
            np.random.get_state()[1:3][0].tolist(),
            np.random.get_state()[2],
            generator.bit_generator.state,
            dict(vars(torch.autograd.function._SingleLevelFunction)),
        )

    before = state()
    assert dv.check(f, x).ok
    assert not dv.check(lambda x: f(x.detach()), x).ok
    assert state() == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_ambient_grad_mode_does_not_matter(mode):
    bad = TORCH.custom(torch.sin, lambda x, u: (u,))
    with mode():
        assert dv.check(nn.Linear(2, 2), torch.randn(2)).ok
        assert kinds(dv.check(bad, torch.randn(2))) == {"rule"}


def test_no_warnings_of_our_making():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert dv.check(lambda x: torch.cummax(x.unfold(0, 2, 1), 0)[0], TORCH.random(4)).ok
        assert dv.check(np.log, np.array([1e-3]), vjp=lambda xs, u: u / xs[0]).ok
    assert [str(w.message) for w in caught if w.category is not DeprecationWarning] == []


def test_the_seed_decides_the_projections():
    f = lambda x: np.sin(x)
    check = lambda seed: dv.check(f, random(200), vjp=lambda xs, u: u, seed=seed).findings[0].index
    assert check(1) == check(1)
    assert len({check(seed) for seed in range(4)}) > 1


@pytest.mark.parametrize("call", [dv.check, dv.memory])
def test_a_lazy_module_is_refused_and_stays_lazy(call):
    layer = nn.LazyLinear(1)
    with pytest.raises(RuntimeError, match="lazy module") as caught:
        call(lambda x: layer(x).sum(), torch.randn(2))
    assert isinstance(caught.value, dv.DerivantError)
    assert layer.has_uninitialized_params() and layer.in_features == 0


def test_a_bug_of_ours_is_not_taken_for_a_failure_of_f(monkeypatch):
    monkeypatch.setattr("derivant._check.properties.Baseline.judge", lambda *args: {}["ours"])
    with pytest.raises(KeyError, match="ours"):
        dv.check(torch.sin, TORCH.random(2))
