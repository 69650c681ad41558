"""`dv.simplify` and `dv.formula`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
import torch
from expressions import PROGRAMS, bumpy, gaussian, nested, run
from hypothesis import given, settings
from hypothesis import strategies as st
from kits import JAX, TORCH
from oracles import close
from test_derivative import UNSHRUNK, assert_accurate
from torch import nn

import derivant as dv
from derivant._staging import pipeline
from derivant._symbolic.rewrites import RULES


def names(g, *args):
    terms = g._trace(args, {}).expression.terms
    return [t.attr.name if t.op == "call" else t.op for t in terms]


CASES = {
    "common subexpressions": (lambda xp, x, y: xp.sin(x) / xp.cos(xp.sin(x)), 3),
    "dead code": (lambda xp, x, y: (xp.exp(y), x + y)[1], 1),
    "constant arrays": (lambda xp, x, y: x + xp.tril(xp.ones_like(x)), 1),
    "broadcast last": (lambda xp, x, y: xp.sin(xp.broadcast_to(x[0, 0], (2, 3))) + y, None),
    "constant arithmetic": (lambda xp, x, y: x + (xp.ones_like(x) + 2), 1),
    "constant functions": (lambda xp, x, y: x + xp.exp(xp.ones_like(x)), 1),
    "zeros": (lambda xp, x, y: xp.sin(x + xp.zeros_like(x) * y), 1),
    "ones": (lambda xp, x, y: xp.sin(x * xp.ones_like(x) / 1), 1),
    "signs": (lambda xp, x, y: (-x) * (-y), 1),
    "squares": (lambda xp, x, y: x * x / xp.cos(x**2), 3),
    "merge coefficients": (lambda xp, x, y: 3 * (x * 0.1), 1),
    "fixed choices": (lambda xp, x, y: xp.where(y > 0, x, x) + y, 1),
    "cancel reshapes": (lambda xp, x, y: x.reshape(6).reshape(3, 2).reshape(2, 3) + y, 1),
    "cancel transposes": (lambda xp, x, y: x.T.T + y, 1),
    "cancel broadcasts": (
        lambda xp, x, y: xp.broadcast_to(xp.broadcast_to(x.sum(), (2, 3)), (2, 3)) * 1,
        2,
    ),
    "collect and factor": (lambda xp, x, y: (x * y + 1) ** 5 * x * y + x * y * 3, None),
    "expand, collect and factor": (lambda xp, x, y: x * y + xp.sin(x) * y + 2 * y * x, 4),
}


@pytest.mark.parametrize("rule", CASES)
def test_each_rule(kit, rule):
    (f, count), args = CASES[rule], (kit.random(2, 3), kit.random(2, 3, seed=1))
    f, exact = partial(f, kit.xp), {r.name: r.exact for r in RULES}[rule]
    g = dv.simplify(f, exact=exact)
    plan, found, wanted = g.plan(*args), kit.numpy(g(*args)), kit.numpy(f(*args))
    assert plan.after == count or (count is None and plan.after <= plan.before)
    assert f"{plan.before} operation" in repr(g) and f"{plan.after} after" in repr(g)
    close(found, wanted, 1e-14)
    if exact and kit is TORCH:  # XLA may fuse a product and a sum
        assert plan.exact and np.array_equal(found, wanted)


def test_the_gaussian_comes_out_as_by_hand(kit):
    f, x = partial(gaussian, kit.xp), kit.random(5)
    for g in dv.simplify(nested(kit, f, 2)), dv.derivative(f, 2):
        assert g.plan(x).after <= 7
        assert str(dv.formula(g, x)) == "(4*x**2 - 2)*exp(-x**2)"
        assert dv.formula(g, x).latex() == r"\left(4 x^{2} - 2\right) e^{- x^{2}}"
        assert kit.numpy(g(kit.array([1e200, 1e30]))).tolist() == [0, 0]


def test_a_column_loop_runs_the_forward_pass_once(kit):
    weights, apply = kit.mlp(4, 8, 5)
    grad = jax.grad if kit is JAX else torch.func.grad
    f = lambda x: kit.xp.stack([grad(lambda x, i=i: apply(weights, x)[i])(x) for i in range(5)])
    g, x = dv.simplify(f), kit.random(4)
    close(kit.numpy(g(x)), kit.numpy(f(x)))
    assert names(g, x).count("tanh") == 1


def test_equal_custom_rules_are_shared_and_unequal_ones_are_not():
    def scaled(factor):
        f = jax.custom_jvp(lambda x: x + 0.0)
        f.defjvp(lambda xs, ts: (f(*xs), factor * ts[0]))
        return f

    g = dv.simplify(lambda x: jax.nn.relu(x) * jax.nn.relu(x) + scaled(2)(x) + scaled(5)(x))
    assert names(g, 1.0).count("relu") == 1
    assert jax.grad(g)(1.0) == 9
    assert jax.grad(dv.simplify(jax.nn.softplus))(0.0) == 0.5


def test_custom_rules_and_stops_are_kept(kit):
    rule = kit.custom(lambda x: x * 1, lambda x, u: (7 * u,))
    g = dv.simplify(lambda x: (rule(x) - x + x * kit.stop_gradient(x)).sum())
    close(kit.numpy(kit.grad(g, kit.array([2.0]))), [8])


EDGES = [0.0, -1.0, 1.0, 1 + 1e-6, 1e-20, -1e-20, 1e-6, 3.0, 90.0, -90.0, 1e20, -1e20]
DELICATE = {
    "x / x": lambda xp, x: x / x,
    "exp log": lambda xp, x: xp.exp(xp.log(x)),
    "root squared": lambda xp, x: xp.sqrt(x) * xp.sqrt(x),
    "zero log": lambda xp, x: 0 * xp.log(x) + x,
    "log - log": lambda xp, x: xp.log(x) - xp.log(x),
    "pole": lambda xp, x: x * x / x + 1 / x - 1 / x,
    "log1p": lambda xp, x: xp.log1p(x) + xp.expm1(x),
    "softplus": lambda xp, x: xp.logaddexp(x, 0 * x),
    "guard": lambda xp, x: xp.where(x > 0, xp.log(xp.where(x > 0, x, 1.0)) * x, 0.0),
    "near a root": lambda xp, x: (x - 1) * (x - 1) * (x - 1) * (x + 1),
    "rounding error": lambda xp, x: (xp.sin(x) + x) - x,
    "range": lambda xp, x: (x * xp.exp(-x * x)) * x * x * x,
}


@pytest.mark.parametrize("name", DELICATE)
def test_numerics_are_never_traded(kit, name):
    f, x = partial(DELICATE[name], kit.xp), kit.array(EDGES, "float32")
    wanted = (jax.jit(f) if kit is JAX else f)(x)
    np.testing.assert_allclose(kit.numpy(dv.simplify(f)(x)), kit.numpy(wanted), 1e-6)


@settings(max_examples=20, phases=UNSHRUNK)
@given(PROGRAMS, st.integers(0, 3), st.sampled_from(["float32", "float64"]))
def test_random_gradients(kit, program, order, dtype):
    def make(f, order):
        g = dv.simplify(plain := nested(kit, f, order))
        x = kit.array(np.outer([1, -1], 10.0 ** np.linspace(-25, 25, 56)).reshape(16, 7), dtype)
        assert g.plan(x).after <= g.plan(x).before
        assert np.isfinite(kit.numpy(g(x)))[np.isfinite(kit.numpy(plain(x)))].all()
        return g

    assert_accurate(kit, partial(run, program), order, dtype, 4, make)


def test_the_work_limit(kit, monkeypatch):
    f, x = nested(kit, partial(bumpy, kit.xp), 3), kit.random(3)
    monkeypatch.setattr(pipeline, "WORK", 50)
    plan = (g := dv.simplify(f)).plan(x)
    assert not plan.finished and plan.after < plan.before and "work limit" in repr(plan)
    close(kit.numpy(g(x)), kit.numpy(f(x)))


def test_writes_and_views():
    def f(x):
        out = torch.zeros(3, 4, dtype=x.dtype)
        column, before = out[:, 1], x.clone()
        for i in range(3):
            out[i] = x * i
        before.mul_(2)[::2].sin_()
        out.T[0].add_(column)
        return out, column * 1, before, out.T.reshape(-1), torch.ones_like(x), out.diagonal()

    g = dv.simplify(f)
    for seed in range(2):
        x = TORCH.random(4, seed=seed)
        close(TORCH.flat(found := g(x)), TORCH.flat(f(x)))
        for y in found:
            y.zero_()  # which must spoil neither x nor the next call
        assert x.all()
    total = lambda k: TORCH.grad(lambda x: sum(y.square().sum() for y in k(x)), x)
    close(TORCH.numpy(total(g)), TORCH.numpy(total(f)))


def test_writes_that_autograd_does_not_see_are_refused():
    def through_data(x):
        (y := x * 2).data.clamp_(0, 1)
        return y

    def into_detached(x):
        y = (x * 2).detach()
        y[0] = x[0]
        return y

    for f in through_data, into_detached:
        with pytest.raises(dv.DerivantError, match="without autograd"):
            dv.simplify(f)(TORCH.random(3))
    with pytest.raises(dv.DerivantError, match="overwrites an argument"):
        dv.simplify(lambda x: x.mul_(2))(torch.arange(3))


def test_gradients_with_slices_of_numpy_sizes():
    f = lambda x: jnp.diag(jnp.cumprod(jnp.pad(x, 1, constant_values=2))).sum()
    x = JAX.random(3)
    close(dv.simplify(jax.grad(f))(x), jax.jit(jax.grad(f))(x))


def test_kernels_get_the_layouts_that_they_were_traced_with():
    weight, indices, offsets = TORCH.random(6, 2), torch.arange(6), torch.tensor([0, 2])
    bag = lambda w, i: nn.functional.embedding_bag(i[::2], w, offsets)
    assert torch.equal(dv.simplify(bag)(weight, indices), bag(weight, indices))

    in_memory = TORCH.custom(lambda x: x.as_strided([x.numel()], [1]).clone(), None)
    x = TORCH.random(2, 3)
    for f in (
        lambda x: in_memory(x.T.contiguous()),
        lambda x: in_memory(x.T.contiguous().T),
        lambda x: in_memory(x.contiguous()),
        lambda x: in_memory(x[0].expand(2, 3) + 1),
        lambda x: torch.view_as_complex(x.T.contiguous()),
    ):
        g = dv.simplify(f)
        for point in x, x.T.contiguous().T:
            assert torch.equal(g(point), f(point))


def test_lazy_conjugates_stay_resolved():
    f = lambda x: torch.view_as_real(torch.fft.ifft(x).resolve_conj())
    x = TORCH.random(4)
    close(TORCH.numpy(dv.simplify(f)(x)), TORCH.numpy(f(x)))
    loss = lambda k: TORCH.numpy(TORCH.grad(lambda x: k(x).sin().sum(), x))
    close(loss(dv.simplify(f)), loss(f))
    assert not dv.simplify(lambda x: (x * 1j).conj().resolve_conj())(x).is_conj()


def test_gradients_pass_through_sums_with_lazy_zeros():
    """The derivative of `sgn`, and so the second of `abs`, is such a zero."""
    f, x = (lambda x: (x * x).abs().exp()), TORCH.array(0.5)
    close(TORCH.numpy(TORCH.grad(dv.simplify(nested(TORCH, f, 2)), x)), 7 * np.exp(0.25))
    assert TORCH.grad(dv.simplify(lambda x: x.clone().detach_() * x), x) == 0.5


def test_kernels_that_save_only_for_autograd():
    lstm, matrix = nn.LSTM(2, 2), torch.eye(3).to_sparse_csr()
    for f in (lambda x: lstm(x)[0]), (lambda x: torch.sparse.mm(matrix, x, "amax")):
        gradient, x = nested(TORCH, f, 1), torch.randn(3, 2)
        g = dv.simplify(gradient)
        with torch.no_grad():
            close(TORCH.numpy(g(x)), TORCH.numpy(gradient(x)), 1e-6)


def test_scalar_tensors_as_indices():
    x, mask = TORCH.random(2, 3, 4), torch.tensor([[True, False, True]] * 2).tolist()
    for f in (
        lambda x, k: x[k],
        lambda x, k: x[None, ..., k],
        lambda x, k: x[k, :, k + 1],
        lambda x, k: x[k, :, [0, 3]],
        lambda x, k: x[mask, k],
    ):
        g = dv.simplify(f)
        for k in torch.tensor([0, 1, -2]):
            assert torch.equal(g(x, k), f(x, k))
    with pytest.raises(dv.DerivantError, match="indexed by a scalar tensor"):
        dv.simplify(lambda x, k: ((y := x * 2)[k].zero_(), y))(x, k)


def test_backward_passes_inside():
    def slope(x, layer):
        x = x.detach().requires_grad_()
        layer(x).sum().backward()
        return x.grad

    x, layer = TORCH.random(3), nn.Linear(3, 3).double()
    g = dv.simplify(lambda x: slope(x, torch.sin))
    assert torch.equal(g(x), x.cos()) and torch.equal(g(-2 * x), (2 * x).cos())
    with pytest.raises(dv.DerivantError, match=r"writes to the parameters' `\.grad`"):
        dv.simplify(lambda x: slope(x, layer))(x)
    layer.register_full_backward_hook(lambda *_: None)
    with pytest.raises(dv.DerivantError, match="Linear has a backward hook"):
        dv.simplify(layer)(x)
    assert layer.weight.grad is None


def test_random_draws_and_running_statistics_happen_once_a_call():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        return model, lambda x: (
            torch.rand(2),
            model(x) + torch.randn_like(x) - torch.randn_like(x),
        )[1]

    x, results = torch.randn(8, 3), []
    for wrap in (lambda f: f), dv.simplify:
        model, f = make()
        f = wrap(f)
        results.append(TORCH.flat([f(x), f(x), model.state_dict(), model.eval() and f(x)]))
        assert model[1].num_batches_tracked == 2
    close(*results, 1e-6)


def test_jax_effects_are_kept():
    seen = []

    def f(x):
        for _ in range(2):
            jax.debug.callback(seen.append, x, ordered=True)
        return x

    g = dv.simplify(f)
    jax.block_until_ready([g(1.0), g(2.0)])
    jax.effects_barrier()
    assert seen == [1, 1, 2, 2]


def test_parameters_are_live():
    model, x = nn.Linear(2, 2), torch.ones(2)
    g = dv.simplify(model)
    changes = [
        lambda: model.weight.data.mul_(2),
        lambda: setattr(model, "bias", nn.Parameter(torch.ones(2))),
        lambda: model.load_state_dict(nn.Linear(2, 2).state_dict(), assign=True),
        lambda: model.weight.requires_grad_(False),
    ]
    for change in changes:
        g(x), change()
        assert torch.equal(g(x), model(x))
    for mode in torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu"):
        fresh = dv.simplify(model)
        with mode():
            assert torch.equal(fresh(x), model(x)) and torch.equal(g(x), model(x))
        assert fresh(x).requires_grad and fresh(x).dtype == torch.float32


def test_one_trace_for_each_signature(kit, traces):
    def f(x, mode, *, scale):
        return {"y": x["a"] * scale if mode == "scale" else x["a"], "mode": mode}

    g = dv.simplify(f)
    for size, mode in (2, "scale"), (2, "scale"), (3, "scale"), (3, "same"):
        found = g({"a": (a := kit.random(size, seed=len(traces)))}, mode, scale=kit.array(2.0))
        close(kit.numpy(found["y"]), kit.numpy(a) * (1 + (mode == "scale")))
        assert found["mode"] == mode
    assert len(traces) == 3


def test_torch_compile_is_opt_in(monkeypatch):
    compiled, original = [], torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda f, options: compiled.append(f) or original(f, backend="eager", fullgraph=True),
    )
    x, f = TORCH.random(3), lambda x: (x.sin() * 1).cumsum(0)
    dv.simplify(f)(x)
    assert not compiled
    assert torch.equal(dv.simplify(f, compile=True)(x), f(x)) and compiled


def test_what_depends_on_values_is_refused(kit):
    x = kit.array([1.0, -1.0])
    for f in (
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x[0].item(),
        lambda x: x * x.tolist()[0],
        lambda x: x[x > 0],
        lambda x: kit.array(np.asarray(kit.stop_gradient(x))),
    ):
        with pytest.raises(dv.DerivantError, match=r"cannot be traced once.*test_simplify\.py"):
            dv.simplify(f)(x)


def test_a_default_device_does_not_hide_a_branch():
    with torch.device("cpu"), pytest.raises(dv.DerivantError, match="Python reads a value"):
        dv.simplify(lambda x: x if x.sum() > 0 else -x)(torch.ones(2))


def test_formulas(kit):
    xp, x, w = kit.xp, kit.array(0.5), kit.random(3)

    def f(rate, params):
        decay = dv.label(xp.exp(-rate * params["t"]), "decay")
        return decay * decay + xp.log1p(rate) / 3

    shown = dv.formula(f, x, {"t": x})
    assert str(shown) == "decay = exp(-params['t']*rate)\nresult = decay**2 + log1p(rate)/3"
    assert shown._repr_latex_().startswith("$") and r"\mathrm{decay} &=" in shown.latex()
    value = shown.sympy().subs({sympy.Symbol(name): 0.5 for name in ("rate", "params['t']")})
    assert float(value) == pytest.approx(float(f(x, {"t": x})))
    assert str(dv.formula(lambda y: xp.cumsum(y * w, 0), w)).startswith("cumsum(w*y")
    assert str(dv.formula(lambda y: y / y + xp.exp(xp.log(y)), x)).count("y") == 3
    assert str(dv.formula(lambda y: xp.where(y > 0, y, -0.1 * y), x)).startswith(
        "Piecewise((y, y > 0)"
    )


def test_different_operations_look_different(kit):
    x = kit.random(3, 3)
    assert str(dv.formula(lambda p: p[0] * p[2] ** 2, x[0])) == "p[0]*p[2]**2"
    assert str(dv.formula(lambda p: p[1:] - p[:-1], x[0])) == "-p[0:2] + p[1:3]"
    assert str(dv.formula(lambda p: p[:, None] * p, x[0])) == "p*reshape(p, 3, 1)"
    for f in (lambda p: p.sum(0) * p.sum(1)), (lambda p: (p + 1)[0] * (p + 1)[1]):
        assert len(set(dv.formula(f, x).sympy().args)) == 2 and dv.formula(f, x).sympy().is_Mul


def test_a_long_formula_has_names(kit):
    x = kit.array(0.5)
    shown = dv.formula(d := dv.derivative(partial(bumpy, kit.xp), 4), x)
    lines, scope = str(shown).splitlines(), {"x": 0.5, "tanh": np.tanh, "exp": np.exp}
    assert len(lines) > 3 and max(map(len, lines)) < 100
    exec(str(shown), scope)
    assert scope["result"] == pytest.approx(float(d(x)))
    assert float(shown.sympy().subs("x", 0.5)) == pytest.approx(float(d(x)))


def test_labels_stay_text_in_formulas(kit):
    shown = dv.formula(lambda x: dv.label(x + 1, "$\\input{a}<b>\x1b") * x, kit.array(1.0))
    assert "\x1b" not in str(shown)
    assert r"\mathrm{\$\backslash input\{a\}\lt b\gt \backslash x1b}" in shown.latex()


def test_torch_dropout_draws_in_the_order_of_its_inputs_layout():
    f, x = lambda x: torch.nn.functional.dropout(x.T, 0.5), torch.ones(4, 6)
    masks = []
    for function in f, dv.simplify(f, exact=True):
        torch.manual_seed(0)
        masks.append(function(x))
    assert torch.equal(*masks)
