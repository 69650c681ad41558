"""`dv.laplacian` and `dv.hessian`: closed forms, routes, promises and bad input."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental.ode import odeint
from kits import JAX, TORCH, line_of, random
from oracles import check_candidates, check_members, close, every_laplacian, second_differences
from test_properties import LAYERS
from torch import nn

import derivant as dv
from benchmarks import laplacians
from benchmarks.workloads import WORKLOADS
from derivant._operators.tasks import Kind


def test_a_plane_wave_solves_the_wave_equation(kit):
    k, x = kit.array([2.0, 0.6, 0.8]), kit.random(5, 3)
    f = lambda x: kit.xp.exp(1j * (x @ k))
    value, gradient, wave = dv.laplacian(f, x, batched=True, weights=np.array([-0.25, 1, 1]))
    close(kit.numpy(gradient), 1j * kit.numpy(value)[:, None] * kit.numpy(k))
    close(kit.numpy(wave), np.zeros(5), floor=1e-14)
    close(kit.numpy(dv.laplacian(f, x, batched=True).laplacian), -5 * kit.numpy(value))


def test_pytrees(kit):
    x = {"a": kit.random(2, 3), "n": 3, "t": kit.random(2)}
    f = lambda p: (p["a"] ** p["n"] * p["t"][:, None] ** 2, {"s": kit.xp.sin(p["t"])})
    found = dv.laplacian(f, x, batched=True, weights={"a": np.ones(3), "n": None, "t": 0.5})
    a, t = kit.numpy(x["a"]), kit.numpy(x["t"])
    close(kit.numpy(found.laplacian[0]), 6 * a * t[:, None] ** 2 + a**3)
    close(kit.numpy(found.laplacian[1]["s"]), -0.5 * np.sin(t))
    blocks = dv.jacobian(f, x, batched=True).blocks()
    close(kit.flat(found.gradient), kit.flat(blocks))
    assert found.gradient[0]["a"].shape == (2, 3, 3) and found.gradient[0]["n"] is None


def test_linear_constant_and_empty_functions(kit):
    for f in (lambda x: 2 * x.sum(), lambda x: kit.array(1.0)):
        assert float(dv.laplacian(f, kit.random(3)).laplacian) == 0
        assert not kit.numpy(dv.hessian(f, kit.random(3)).dense()).any()
    found = dv.laplacian(lambda x: kit.xp.sin(x).sum(1), kit.random(0, 3), batched=True)
    assert (found.gradient.shape, found.laplacian.shape) == ((0, 3), (0,))


def test_half_precision_gives_float32(kit):
    x = kit.random(4, 3, dtype="bfloat16")
    found = dv.laplacian(lambda x: kit.xp.sin(x).sum(1), x, batched=True)
    assert [kit.dtype(part) for part in found] == ["bfloat16", "float32", "float32"]
    close(kit.numpy(found.laplacian), -np.sin(kit.numpy(x)).sum(1), 1e-5)


def test_the_log_determinant_is_right_for_every_sample(kit):
    t = np.array([1.0, 2.0, 4.0])
    found = dv.laplacian(
        lambda a: kit.xp.linalg.slogdet(a)[1], kit.array(t[:, None, None] * np.eye(4)), batched=True
    )
    close(kit.numpy(found.gradient), np.eye(4) / t[:, None, None])
    close(kit.numpy(found.laplacian), -4 / t**2)


MATRIX_FUNCTIONS = {
    "complex slogdet": lambda xp, a: xp.linalg.slogdet(a + 1j * xp.sin(a.mT))[1],
    "complex det": lambda xp, a: xp.linalg.det(a + 1j * a**2),
    "det": lambda xp, a: xp.linalg.det(a),
    "inv": lambda xp, a: xp.linalg.inv(a),
    "solve for a vector": lambda xp, a: xp.linalg.solve(a, xp.sin(a[:, 0, :, None])),
    "cholesky": lambda xp, a: xp.linalg.cholesky(a @ a.mT),
    "eigenvalues": lambda xp, a: xp.linalg.eigvalsh(a + a.mT),
}


@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
@pytest.mark.parametrize("shape", [(3, 3, 3), (4, 2, 2)])
def test_torch_matrix_functions_are_right_for_every_sample(name, shape):
    pivots = [np.roll(np.eye(shape[1]), sample, 0) for sample in range(shape[0])]
    f, x = (
        partial(MATRIX_FUNCTIONS[name], torch),
        TORCH.array(random(*shape) + 4 * np.array(pivots)),
    )
    for _, laplacian, _ in every_laplacian(f, x):
        close(
            TORCH.numpy(laplacian), second_differences(TORCH, f, x).reshape(len(x), -1), 1e-6, 1e-6
        )


@pytest.mark.filterwarnings("ignore:derivant")
def by_cofactors(a):
    minors = (torch.cat([a[1:, :j], a[1:, j + 1 :]], 1) for j in range(len(a)))
    terms = ((-1) ** j * a[0, j] * by_cofactors(minor) for j, minor in enumerate(minors))
    return sum(terms) if len(a) else 1


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
@pytest.mark.parametrize("distance", [0, 1e-13, 1e-7])
def test_torch_determinants_near_singular_matrices(rank, distance):
    scales = torch.tensor([1e-6, 1, 1e3, 1]).double()[:, None]
    base = TORCH.random(4, rank) @ TORCH.random(rank, 4)
    w, x = TORCH.random(4, 4, 3).requires_grad_(), distance * TORCH.random(3)
    matrix = lambda x: scales * (base + w @ x.sin())
    wanted = torch.autograd.functional.hessian(lambda x: by_cofactors(matrix(x)), x, True)
    found = dv.laplacian(lambda x: matrix(x).det(), x).laplacian
    hessian = dv.hessian(lambda x: torch.linalg.det(matrix(x)), x).dense()
    slopes = [torch.autograd.grad(y, w)[0] for y in (found, wanted.trace())]
    for a, b in (found, wanted.trace()), (hessian, wanted), slopes:
        np.testing.assert_allclose(TORCH.numpy(a), TORCH.numpy(b), 1e-7, 1e-10)


def test_a_torch_determinant_at_the_identity():
    x = torch.eye(3).double()
    wanted = torch.autograd.functional.hessian(by_cofactors, x).reshape(9, 9)
    close(TORCH.numpy(dv.hessian(torch.det, x).dense()), TORCH.numpy(wanted))


def filled(x):
    y = x.clone()
    y[1:] = x[0] ** 2
    return y


def weight_normed(x):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2, dtype=x.dtype, bias=False))
    names = [name for name, _ in layer.named_parameters()]
    weights = dict(zip(names, [x[:2, None], x.view(2, 3)], strict=True))
    return torch.func.functional_call(layer, weights, x[3:])


@pytest.mark.parametrize(
    "f",
    [
        *(filled, weight_normed, lambda x: x.logcumsumexp(0)),
        lambda x: torch.layer_norm(x, [6], cudnn_enable=False),
    ],
)
@pytest.mark.filterwarnings("ignore:derivant.*nested route")
def test_torch_kernels_with_awkward_second_derivatives(f):
    g, x = lambda x: f(x[0]).sin()[None], TORCH.random(1, 6)
    close(
        TORCH.numpy(dv.laplacian(g, x, batched=True).laplacian),
        second_differences(TORCH, g, x),
        1e-5,
    )


@pytest.mark.parametrize(
    "f",
    [
        lambda x: nn.functional.interpolate(x[None, None], scale_factor=2.1),
        lambda x: nn.functional.interpolate(x.view(1, 1, 2, 3), scale_factor=1.1, mode="bicubic"),
        lambda x: torch.complex(x * 0, x.relu()).abs(),
    ],
)
@pytest.mark.filterwarnings("ignore:derivant.*dense pattern")
def test_a_torch_backward_that_is_no_transpose_defines_the_derivative(f):
    x, total = TORCH.random(6), lambda x: f(x).sin().sum()
    matrix, hessian = TORCH.jacobian(f, x), TORCH.numpy(torch.autograd.functional.hessian(total, x))
    close(TORCH.numpy(dv.jacobian(f, x).sparse(route="colour").to_dense()), matrix)
    close(TORCH.numpy(dv.hessian(total, x).sparse().to_dense()), hessian)
    with warnings.catch_warnings(action="ignore"):
        _, gradient, laplacian = dv.laplacian(total, x)
    close(TORCH.numpy(gradient), TORCH.jacobian(total, x)[0])
    close(TORCH.numpy(laplacian), hessian.trace())


@pytest.mark.filterwarnings("ignore:derivant")
def test_a_gradient_that_is_scaled_by_frequency_has_no_second_derivative():
    tokens, x = torch.tensor([0, 0, 1]), TORCH.random(6)
    f = lambda x: nn.functional.embedding(tokens, x.view(3, 2), scale_grad_by_freq=True)
    close(TORCH.numpy(dv.jacobian(f, x).sparse(route="colour").to_dense()), TORCH.jacobian(f, x))
    for second in lambda g: dv.hessian(g, x).dense(), lambda g: dv.laplacian(g, x):
        with pytest.raises(dv.DerivantError, match="is not the derivative"):
            second(lambda x: f(x).sin().sum())


def test_an_infinite_slope_that_reverse_mode_drops(kit):
    f, x = (
        lambda x: kit.xp.sqrt(kit.xp.where(x > 0, x, 0 * kit.stop_gradient(x))).sum(),
        kit.array([4.0, -1.0]),
    )
    run = lambda x: (dv.laplacian(f, x).laplacian, dv.hessian(f, x).trace())
    if kit is JAX:
        close(kit.flat(jax.jit(run)(x)), [-1 / 32] * 2)
    else:
        with pytest.warns(RuntimeWarning, match="could not show that the result is finite"):
            close(kit.flat(run(x)), [-1 / 32] * 2)


def wavefunction(kit):
    workload = next(w for w in WORKLOADS if w.name == "wavefunction")._replace(batch=2)
    f, layers, x = laplacians.problem(workload, kit.xp, lambda a: kit.array(a, "float64"))
    return (jax.vmap if kit is JAX else torch.vmap)(partial(f, layers)), x


def test_sparsity_saves_most_of_the_work_on_a_wavefunction(kit):
    f, x = wavefunction(kit)
    plan = dv.hessian(lambda x: f(x), x, batched=True).plan("trace") if kit is TORCH else None
    run = lambda x: dv.laplacian(f, x, batched=True).laplacian
    found = (jax.jit(run) if kit is JAX else run)(x)
    close(kit.numpy(found), second_differences(kit, jax.jit(f) if kit is JAX else f, x), 1e-6)
    if plan is not None:
        assert plan.route == "laplacian" and not plan.notes
        assert plan.flops < 2 * 10e6  # dense directions take 35 MFLOP for each walker


@pytest.mark.parametrize("rank", [0, 4])
def test_a_wide_input_costs_what_its_first_layer_is_wide(kit, rank):
    weights, apply = kit.mlp(300, 4, 50, 50, 1)
    weights[0] = weights[0][0] * rank / 4, weights[0][1]
    f, x, signs = lambda x: apply(weights, x), kit.random(64, 300), kit.random(300)
    plan = dv.hessian(f, x, batched=True).plan("trace")
    assert "the 4 directions" in plan.method and plan.flops < 64 * 2e5
    (name, *first), *others = every_laplacian(f, x[:2], weights=signs)[:3]
    assert "all directions" in name and "the 4 directions" in others[0][0]
    for _, *results in others:
        close(kit.flat(results), kit.flat(first))


def test_a_small_budget_splits_the_directions(kit):
    weights, apply = kit.mlp(60, 200, 200, 1)
    f, x = lambda x: apply(weights, x), kit.random(2, 60)
    plan = dv.hessian(f, x, batched=True, memory="400kB").plan("trace", route="laplacian")
    assert "groups" in plan.method and plan.peak_bytes <= 4e5
    small, large = (dv.laplacian(f, x, batched=True, memory=memory) for memory in ("400kB", None))
    close(kit.flat(tuple(small)), kit.flat(tuple(large)))
    with pytest.raises(dv.MemoryBudgetError, match="the least that would do"):
        dv.laplacian(f, x, batched=True, memory=100)


def test_a_separable_function_of_many_inputs_takes_linear_work(kit):
    H = dv.hessian(lambda x: kit.xp.cos(x[1:] - x[:-1]).sum(), kit.array(np.zeros(50_000)))
    assert H.plan("trace").flops < 100 * 50_000
    close(float(H.trace()), -2.0 * 49_999)


def test_the_laplacian_of_a_laplacian(kit):
    f, x = lambda x: (x**2).sum(1) ** 3, kit.random(4, 2)
    twice = dv.laplacian(lambda x: dv.laplacian(f, x, batched=True).laplacian, x, batched=True)
    close(kit.numpy(twice.laplacian), 36 * 16 * (kit.numpy(x) ** 2).sum(1))


def test_weights_can_be_learned(kit):
    x = kit.random(3)
    slope = kit.grad(lambda w: dv.laplacian(lambda x: (x**3).sum(), x, weights=w).laplacian, x)
    close(kit.numpy(slope), 6 * kit.numpy(x))


@pytest.mark.parametrize("call", [dv.laplacian, dv.hessian])
def test_coupled_samples_raise(kit, call):
    def f(x):
        return (x**2).sum(1) + (x**2).mean()

    with pytest.raises(dv.CoupledBatchError, match=rf"test_laplacian\.py:{line_of(f, 1)}"):
        call(f, kit.random(3, 2), batched=True)


def test_a_stopped_gradient_makes_the_hessian_asymmetric(kit):
    f = lambda x: x[0] ** 2 * x[1] + x[0] * kit.stop_gradient(x[1]) ** 2
    H = dv.hessian(lambda x: (f(x), "aux"), kit.array([2.0, 3.0]), has_aux=True)
    check_members(kit, H, np.array([[6.0, 4], [4, 0]]))
    assert (float(H.value), H.aux) == (30, "aux")
    swap = kit.custom(lambda x: x.sum(), lambda x, u: (u * kit.xp.stack([x[1], 0 * x[0]]),))
    check_members(kit, dv.hessian(swap, kit.array([2.0, 3.0])), np.array([[0.0, 1], [0, 0]]))


def test_a_complex_hessian(kit):
    x = kit.random(3)
    H, z = dv.hessian(lambda x: kit.xp.exp(1j * x).sum(), x), np.exp(1j * kit.numpy(x))
    check_members(kit, H, np.diag(-z), [Kind.DENSE, Kind.TRACE])


def test_the_plan_says_why_a_custom_backward_is_nested(kit):
    cube = kit.custom(lambda x: x**3, lambda x, u: (3 * x**2 * u,))
    f = lambda x: cube(x).sum()
    reasons = dict(dv.hessian(f, kit.random(3)).plan("trace").rejected)
    assert "custom" in reasons["laplacian"] and "test_laplacian.py:" in reasons["laplacian"]
    x = kit.random(2, 3)
    found = dv.laplacian(lambda x: cube(x) + 1j * x**2, x, batched=True, weights=np.arange(3.0))
    close(kit.numpy(found.laplacian), (6 * kit.numpy(x) + 2j) * np.arange(3))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda x: dv.hessian(lambda x: x, x), r"one number, but f\(x\) has shape \(2, 3\)"),
        (lambda x: dv.hessian(lambda x: x, x, batched=True), "one number for each sample"),
        (
            lambda x: dv.laplacian(abs, x, batched=True, weights=x),
            r"one sample of x has shape \(3,\)",
        ),
        (lambda x: dv.laplacian(abs, x, weights=[1.0, 2.0]), r"weights has shape \(2,\)"),
        (lambda x: dv.laplacian(abs, x, weights=[[1.0], [2.0, 3.0]]), "weights has a list"),
        (lambda x: dv.laplacian(abs, x, weights=1j * x), "weights is complex"),
        (lambda x: dv.laplacian(abs, 1j * x), "x has to be real"),
        (lambda x: dv.hessian(lambda x: x.sum(), x).plan("curl"), "unknown quantity 'curl'"),
    ],
)
def test_bad_input(kit, run, message):
    with pytest.raises(dv.DerivantError, match=rf"(?s){message}.*test_laplacian\.py:\d+"):
        run(kit.random(2, 3))


def test_closure_values_are_never_stale(kit):
    x, scale = kit.random(3), [1.5]
    f = lambda x: (scale[0] * x**2).sum()
    H = dv.hessian(f, x)
    for scale[0] in (2.5, 3.5):
        assert float(dv.laplacian(f, x).laplacian) == 6 * scale[0]
    assert float(H.trace()) == 9


def test_torch_effects_happen_once_and_one_mask_serves_all():
    norm, calls, x = nn.BatchNorm1d(3).double(), [], TORCH.random(4, 3)

    def f(x):
        calls.append(norm(x))
        return nn.functional.dropout(x**2)

    value, _, laplacian = dv.laplacian(f, x)
    close(TORCH.numpy(laplacian), 4.0 * (TORCH.numpy(value) != 0))
    assert len(calls) == int(norm.num_batches_tracked) == 1
    close(TORCH.numpy(norm.running_mean), 0.1 * TORCH.numpy(x).mean(0))
    assert not laplacian.requires_grad and not value.requires_grad


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")]
)
def test_torch_modes(mode):
    model = nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 1))
    x = torch.randn(5, 3)
    wanted = TORCH.numpy(dv.laplacian(model, x, batched=True).laplacian[:, 0])
    with mode():
        x = x.clone()
        found = dv.laplacian(model, x, batched=True), dv.hessian(model, x, batched=True)
        results = found[0].laplacian[:, 0], found[1].trace(), found[1].diagonal().sum(1)
        assert {y.requires_grad for y in (*results, found[0].value)} == {torch.is_grad_enabled()}
    for result in results:
        close(TORCH.numpy(result), wanted, 0.1 if isinstance(mode, partial) else 1e-5)
    assert all(p.grad is None for p in model.parameters()) and torch.backends.mkldnn.enabled


def test_a_torch_hessian_raises_after_a_step():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    H = dv.hessian(model, torch.randn(3))
    with torch.no_grad():
        model[0].weight.add_(1)
    with pytest.raises(dv.DerivantError, match="changed in place"):
        H.trace()


def test_fused_float32_kernels_have_hessians():
    lstm, layer = nn.LSTM(4, 4), nn.TransformerEncoderLayer(4, 2, 6, 0.0).eval()
    f, x = lambda x: layer(lstm(x)[0]).sin().sum(), torch.randn(3, 1, 4)
    found = dv.hessian(f, x).dense()
    lstm.double(), layer.double()
    close(TORCH.numpy(found), TORCH.numpy(dv.hessian(f, x.double()).dense()), 1e-4)


def test_a_write_into_a_tensor_of_the_weights():
    bias, x = TORCH.random(2, 3).requires_grad_(), TORCH.random(2, 2)

    def f(x):
        h = bias * 1
        h[:, 1:] += x**2
        return h.exp().sum(1)

    (_, found, _), *_ = every_laplacian(f, x)
    wanted = ((2 + 4 * x**2) * (bias[:, 1:] + x**2).exp()).sum()
    close(*(TORCH.numpy(torch.autograd.grad(y, bias)[0]) for y in (found.sum(), wanted)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_that_differentiates_itself_is_not_taken_for_a_constant():
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1)).double()
    scripted, x = torch.jit._script.script(model), TORCH.random(5, 3)
    for _ in range(4):  # it fuses once it has profiled a few runs
        found = dv.laplacian(scripted, x, batched=True).laplacian
        close(TORCH.numpy(found), second_differences(TORCH, model, x), 1e-6)


def test_a_custom_vjp_beside_a_while_loop():
    def twice(step, x):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, step(s[1])), (0, x))[1]

    def with_backward(backward):
        square = jax.custom_vjp(jnp.square)
        square.defvjp(lambda x: (square(x), x), lambda x, u: (backward(x, u),))
        return square

    x, plain = jnp.array([0.5, 1.5]), with_backward(lambda x, u: 2 * x * u)
    close(dv.hessian(lambda x: twice(plain, x).sum(), x).dense(), np.diag(12 * x**2))
    looping = with_backward(lambda x, u: twice(lambda v: 2 * v, x * u) / 2)
    with pytest.raises(dv.DerivantError, match=r"cannot be differentiated.*laplacian\.py:\d+"):
        dv.hessian(lambda x: jnp.sin(looping(x)).sum(), x)


def test_jax_loops_and_solvers():
    def doubling(x):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] ** 2), (0, x))[1].sum()

    def concrete(x):
        return (x**4).sum() if x[0] > 0 else x.sum()

    def decay(rate):
        return odeint(
            lambda y, t, k: -k * y, jnp.ones(2), jnp.arange(2.0), rate, rtol=1e-10, atol=1e-10
        )[1].sum()

    x = jnp.array([0.5, 1.5])
    for f, wanted in (doubling, 12 * x**2), (concrete, 12 * x**2), (decay, jnp.exp(-x)):
        close(dv.hessian(f, x).dense(), np.diag(wanted), 1e-6)
        close(dv.laplacian(f, x).laplacian, wanted.sum(), 1e-6)


def test_a_jax_rule_is_differentiated_in_place_of_its_body():
    close(dv.laplacian(jax.nn.softplus, 0.0).gradient, 0.5)
    close(dv.laplacian(jax.nn.softplus, 0.0).laplacian, 0.25)
    for calls_itself in True, False:
        rounded = jax.custom_jvp(lambda x: jnp.round(x))
        value = rounded if calls_itself else jnp.round
        rounded.defjvp(lambda x, t, value=value: (value(x[0]), t[0] * x[0]))
        f = lambda x, rounded=rounded: jnp.sin(rounded(x))
        close(dv.laplacian(f, 1.2).laplacian, jax.grad(jax.grad(f))(1.2))
        assert (dv.hessian(f, 1.2).plan("trace").route == "laplacian") == calls_itself


def test_inside_jax_transforms_and_with_no_new_compiles():
    weights, apply = JAX.mlp(3, 5, 1, activation=jax.nn.softplus)
    one, x = lambda x: dv.laplacian(partial(apply, weights), x).laplacian, JAX.random(4, 3)
    wanted = second_differences(JAX, partial(apply, weights), x)
    close(jax.jit(jax.vmap(one))(x), wanted, 1e-7)
    close(lax.map(one, x), wanted, 1e-7)
    first, second = x[:2]
    one(first)
    with dv._backends.owners(x)[0].compile_counter() as count:
        one(second)
    assert count() == 0


SECOND = LAYERS | {
    "pairs": lambda kit, w, h, old, n: kit.xp.cos(h[:, :, None] - h[:, None]).mean(2),
    "quotient": lambda kit, w, h, old, n: h / (2 + kit.xp.sin(h[:, :1])),
    "gather": lambda kit, w, h, old, n: h[:, :, np.arange(n) % h.shape[2]] * h[:, :, -1:],
    "maximum": lambda kit, w, h, old, n: h * kit.xp.amax(h, 2)[:, :, None],
    "determinant": lambda kit, w, h, old, n: (
        h
        + kit.xp.linalg.slogdet(h @ h.swapaxes(1, 2) + kit.array(np.eye(h.shape[1])))[1][
            :, None, None
        ]
    ),
}
PROGRAMS = st.fixed_dictionaries(
    {
        "layers": st.lists(
            st.tuples(st.sampled_from(list(SECOND)), st.integers(1, 6)), min_size=1, max_size=6
        ),
        "shape": st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 6)),
        "weighted": st.booleans(),
        "kind": st.sampled_from([Kind.TRACE, Kind.DENSE, Kind.ROW_NORMS]),
    }
)


def check(kit, layers, shape, weighted, kind):
    w, x = [kit.random(6, 6, seed=i) / 3 for i in range(2)], kit.random(*shape)
    weights = kit.random(*shape[1:]) if weighted else None

    def f(x):
        h = x
        for position, (name, n) in enumerate(layers):
            h = SECOND[name](kit, w[position % 2], h, x, n)
        return kit.xp.sin(h / 4).sum((1, 2))

    total = lambda x: f(x).sum()
    if kit is JAX:
        whole = jax.jit(jax.jacrev(jax.grad(total)))(x)
    else:
        whole = torch.autograd.functional.hessian(total, x)
    matrix = np.einsum(
        "bibj->bij",
        kit.numpy(whole).reshape(len(x), x[0].size if kit is JAX else x[0].numel(), len(x), -1),
    )
    wanted = np.einsum(
        "bii,i->b", matrix, kit.flat(weights) if weighted else np.ones(matrix.shape[1])
    )
    for _, laplacian, gradient in every_laplacian(f, x, weights=weights):
        close(kit.numpy(laplacian)[:, 0], wanted, 1e-9, floor=1e-11)
        close(kit.numpy(gradient), kit.jacobian(f, x, True), floor=1e-12)
    if not {"stop", "relu", "maximum"} & {name for name, _ in layers}:
        differences = second_differences(kit, f, x, kit.flat(weights) if weighted else None)
        close(differences, wanted, 1e-4, floor=1e-6)
    check_candidates(kit, dv.hessian(f, x, batched=True), matrix, kind, True, floor=1e-11)


@settings(max_examples=80)
@given(PROGRAMS)
def test_random_torch_programs(program):
    check(TORCH, **program)


@settings(max_examples=2, phases=[Phase.generate])
@given(PROGRAMS)
def test_random_jax_programs(program):
    check(JAX, **program)
