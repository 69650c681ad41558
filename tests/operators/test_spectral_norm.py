"""`J.spectral_norm`, against NumPy's singular values and the frameworks' own SVD gradients."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kits import JAX, TORCH, random
from oracles import close
from torch import nn

import derivant as dv
from derivant._operators.spectral import lanczos, search

ROUTES = {"direct": 7, "lanczos": 40}
"""A size of the smaller side that takes each."""
both_routes = pytest.mark.parametrize("route", ROUTES)


def cases(name, values, in_jax):
    """JAX compiles each case, so it takes a few. The algorithm is the same in both."""
    pairs = [(TORCH, value) for value in values] + [(JAX, value) for value in in_jax]
    params = [pytest.param(kit, value, id=f"{kit.name}-{value}") for kit, value in pairs]
    return pytest.mark.parametrize(f"kit, {name}", params)


def top(matrices):
    return np.linalg.svd(matrices, compute_uv=False)[..., 0]


def with_values(values, columns=45, seed=0):
    left = np.linalg.qr(random(len(values), len(values), seed=seed))[0]
    return (left * values) @ np.linalg.qr(random(columns, len(values), seed=seed + 1))[0].T


def operator_of(matrices, kit, **options):
    """Each sample has a matrix of its own."""
    x = kit.array(np.ones(matrices.shape[::2]), kit.dtype(matrices))
    return dv.jacobian(lambda x: (matrices * x[:, None]).sum(2), x, batched=True, **options)


def by_svd(kit, J):
    return kit.xp.linalg.svdvals(J.dense())[..., 0]


@pytest.fixture
def steps(monkeypatch):
    """Grows by one for each Lanczos step that PyTorch takes."""
    taken, step = [], lanczos.Lanczos._step
    monkeypatch.setattr(lanczos.Lanczos, "_step", lambda *args: taken.append(1) or step(*args))
    return taken


@cases("widths", [(50, 45, 6), (6, 45, 50), (50, 45, 40), (40, 45, 50)], in_jax=[(40, 45, 50)])
def test_values_and_gradients_of_a_network(kit, widths):
    (weights, apply), x = kit.mlp(*widths), kit.random(3, widths[0])
    operator = lambda point: dv.jacobian(lambda x: apply(point[0], x), point[1], batched=True)
    J = operator((weights, x))
    assert J.plan("spectral_norm").route == ("direct" if 6 in widths else "lanczos")
    expected = top(kit.numpy(J.dense()))
    for norm in J.spectral_norm(), J.T.spectral_norm(seed=1), J.H.spectral_norm(seed=2):
        close(kit.numpy(norm), expected, 1e-13)
    ours = kit.grad(lambda point: operator(point).spectral_norm().sum(), (weights, x))
    theirs = kit.grad(lambda point: by_svd(kit, operator(point)).sum(), (weights, x))
    close(kit.flat(ours), kit.flat(theirs), 1e-8)


@settings(max_examples=40)
@given(st.integers(1, 70), st.integers(0, 30), st.floats(0, 8), st.integers(0, 99), st.booleans())
def test_any_spectrum_in_torch(rows, more, decay, seed, tall):
    values = np.abs(random(rows, seed=seed)) ** decay
    matrix = with_values(values, rows + more, seed)
    J = operator_of(TORCH.array((matrix.T if tall else matrix)[None]), TORCH)
    close(TORCH.numpy(J.spectral_norm(seed=seed)), [values.max()], 1e-10)


@both_routes
@cases("dtype", ["float32", "float64"], in_jax=["float32"])
@pytest.mark.filterwarnings("ignore:derivant.*result is finite")
def test_hard_matrices_share_a_batch(kit, route, dtype):
    size, scale = ROUTES[route], 1e30 if dtype == "float32" else 1e200
    spread, rest = np.linspace(1, 0.1, size), np.zeros(size - 2)
    spectra = [0 * spread, [3, 0, *rest], [2, 2, *rest], [2, 2, *spread[2:]], np.ones(size)]
    spectra += [[1, 1 - 1e-4, *spread[2:]], scale * spread, spread / scale, spread, spread, spread]
    matrices = np.stack([with_values(values) for values in spectra])
    matrices[-3] = np.outer(np.eye(size)[0] - np.eye(size)[1], np.eye(45)[0] - np.eye(45)[1])
    matrices[-2:, 1, 2] = np.nan, np.inf
    matrices = kit.array(matrices, dtype)
    norms = operator_of(matrices, kit).spectral_norm()
    assert operator_of(matrices, kit).plan("spectral_norm").route == route
    assert kit.dtype(norms) == dtype
    expected = [0, 3, 2, 2, 1, 1, scale, 1 / scale, 2, np.nan, np.nan]
    np.testing.assert_allclose(kit.numpy(norms), expected, 1e-5 if dtype == "float32" else 1e-10)

    # Even where the norm has a kink, its gradient is some u vᵀ that attains it.
    slopes = kit.numpy(kit.grad(lambda a: operator_of(a, kit).spectral_norm().sum(), matrices))[:-2]
    close(np.linalg.norm(slopes, axis=(1, 2)), [0] + [1] * 8, 1e-5)
    attained = (slopes * kit.numpy(matrices)[:-2]).sum((1, 2))
    np.testing.assert_allclose(attained, expected[:-2], 1e-5)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=str)
def test_empty_sides(kit, shape):
    J = operator_of(kit.array(np.ones(shape)), kit)
    close(kit.numpy(J.spectral_norm()), np.zeros(shape[0]))
    assert J.plan("spectral_norm").quantity == "spectral norm"


@cases("shape", [(4, 9), (9, 4), (34, 50), (50, 34)], in_jax=[(50, 34)])
def test_complex_outputs_and_pytrees(kit, shape):
    m, n = shape
    x, weights = {"a": kit.random(n - 1), "b": kit.random(1)}, kit.random(3, m - 1, n - 1)

    def operator(w):
        f = lambda x: (kit.xp.sin(w[0] @ x["a"]) + 1j * (w[1] @ x["a"]) * x["b"], x["b"] ** 2)
        return dv.jacobian(f, x)

    norm = operator(weights).spectral_norm()
    assert norm.shape == () and kit.dtype(norm) == "float64"
    close(kit.numpy(norm), top(kit.numpy(operator(weights).dense())))
    ours = kit.grad(lambda w: operator(w).H.spectral_norm(), weights)
    close(kit.numpy(ours), kit.numpy(kit.grad(lambda w: by_svd(kit, operator(w)), weights)), 1e-8)


@cases("symmetric", [True, False], in_jax=[True])
def test_a_hessian_whose_largest_eigenvalue_is_negative(kit, symmetric):
    w, x = kit.random(40, 40), kit.random(2, 40)
    other = (lambda x: x) if symmetric else kit.stop_gradient
    f = lambda x: (kit.xp.sin(x @ w) * other(x) - 30 * x * x).sum(1)
    H = dv.hessian(f, x, batched=True)
    close(kit.numpy(H.spectral_norm()), top(kit.numpy(H.dense())))
    assert H.plan("spectral_norm").route == "lanczos"


@pytest.mark.parametrize("memory, route", [(None, "direct"), ("70kB", "lanczos")])
@pytest.mark.filterwarnings("ignore:derivant.*backward pass is linear")
def test_a_nonlinear_backward_counts_by_its_rows(kit, memory, route):
    clipped = kit.custom(lambda x: x, lambda x, u: (kit.xp.clip(u, -0.1, 0.1),))
    w, x = kit.random(40, 36), kit.random(2, 40)
    f = lambda x: kit.xp.sin(clipped(x) @ w / 6)
    J = dv.jacobian(f, x, batched=True, memory=memory)
    assert J.plan("spectral_norm").route == route
    close(kit.numpy(J.spectral_norm()), top(kit.jacobian(f, x, batched=True)))


def test_a_jax_derivative_with_forward_mode_only():
    w, x = JAX.random(40, 40) / 6, JAX.random(40)
    body = lambda state: (state[0] + 1, jnp.tanh(w @ state[1]))
    f = lambda x: jax.lax.while_loop(lambda state: state[0] < 2, body, (0, x))[1]
    close(dv.jacobian(f, x).spectral_norm(), top(jax.jacfwd(f)(x)))


def test_an_infinite_slope_that_reverse_mode_masks(kit):
    w, x = kit.random(36, 36), kit.random(36)
    f = lambda x: w @ kit.xp.sqrt(kit.relu(x))
    close(kit.numpy(dv.jacobian(f, x).spectral_norm()), top(kit.jacobian(f, x)))


@cases("dtype", ["float16", "bfloat16"], in_jax=["bfloat16"])
def test_half_precision(kit, dtype):
    (weights, apply), x = kit.mlp(40, 45, 50, dtype=dtype), kit.random(2, 40, dtype=dtype)
    J = dv.jacobian(lambda x: apply(weights, x), x, batched=True)
    assert kit.dtype(J.spectral_norm()) == "float32"
    close(kit.numpy(J.spectral_norm()), top(kit.numpy(J.dense())), 1e-2)


def test_clustered_values_converge(kit):
    size = 500
    second_difference = lambda u: kit.xp.roll(u, 1) - 2 * u + kit.xp.roll(u, -1)
    close(kit.numpy(dv.jacobian(second_difference, kit.random(size)).spectral_norm()), 4)


def test_no_convergence_is_an_error_whose_fix_works(kit, monkeypatch):
    monkeypatch.setattr(search, "MOST_STEPS", 30)
    slopes = kit.array(np.linspace(0, 1, 301))
    norm = lambda x, **options: dv.jacobian(lambda x: slopes * x, x, memory="110kB").spectral_norm(
        **options
    )
    with pytest.raises(dv.DerivantError, match="not converged in 30 steps") as error:
        norm(slopes)
    tolerance = float(re.search(r"tolerance=([\d.e-]+),", str(error.value))[1])
    close(kit.numpy(norm(slopes, tolerance=tolerance)), 1, tolerance)
    if kit is JAX:
        with pytest.raises(Exception, match="not converged"):
            jax.block_until_ready(jax.jit(norm)(slopes))
            jax.effects_barrier()


def test_torch_stops_when_every_sample_has_converged(steps):
    low_rank, full = with_values([2, 1, *[0] * 38]), with_values(np.linspace(1, 0, 40))
    operator_of(TORCH.array(low_rank[None]), TORCH).spectral_norm()
    assert len(steps) == 6
    operator_of(TORCH.array(np.stack([low_rank, full])), TORCH).spectral_norm()
    assert 12 < len(steps) - 6 <= 48  # a power iteration takes over 400


def test_the_torch_graph_does_not_grow_with_the_steps(steps):
    def saved(tolerance):
        matrix, sizes = TORCH.random(1, 40, 45).requires_grad_(), []
        J = operator_of(matrix, TORCH)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(1) or x, lambda x: x):
            assert J.spectral_norm(tolerance=tolerance).requires_grad
        return len(sizes), len(steps)

    (few, short), (many, total) = saved(0.1), saved(1e-14)
    assert few == many and total > 3 * short


def test_the_least_budget_does(kit):
    matrices = kit.random(2, 40, 45)
    with pytest.raises(dv.MemoryBudgetError) as error:
        operator_of(matrices, kit, memory=1000).spectral_norm()
    J = operator_of(matrices, kit, memory=re.search('memory="(.*)"', str(error.value))[1])
    plan = J.plan("spectral_norm")
    assert plan.peak_bytes <= plan.budget and "at most 5 vectors" in str(plan)
    close(kit.numpy(J.spectral_norm()), top(kit.numpy(matrices)))


@cases("route", ROUTES, in_jax=["direct"])
def test_a_second_derivative_raises(kit, route):
    w = kit.random(1, ROUTES[route], 45)
    norm = lambda w: operator_of(w, kit).spectral_norm().sum()
    if kit is JAX:
        ways = [lambda: jax.jvp(jax.grad(norm), (w,), (w,))]
        ways.append(lambda: jax.grad(lambda w: (jax.jit(jax.grad(norm))(w) ** 2).sum())(w))
        ways.append(lambda: jax.grad(lambda w: jax.jvp(norm, (w,), (w,))[1])(w))
        # Differentiating a scan drops custom rules from what it hoists out of the loop.
        body = lambda t: lambda total, _: (total + norm(w + t), None)
        ways.append(lambda: jax.hessian(lambda t: jax.lax.scan(body(t), 0.0, length=2)[0])(0.5))
    else:
        slope = lambda f, w: torch.autograd.grad(f(w), w, create_graph=True)[0]
        functions = norm, dv.simplify(norm)
        ways = [lambda f=f: kit.grad(lambda w: slope(f, w).square().sum(), w) for f in functions]
    ways.append(lambda: dv.hessian(norm, w) @ w)
    ways.append(lambda: dv.derivative(lambda t: norm(w + t), 2)(kit.array(0.5)))
    ways.append(lambda: dv.laplacian(lambda t: norm(w + t), kit.array([0.5])))
    for way in ways:
        with pytest.raises(dv.DerivantError, match="differentiated only once"):
            way()


@both_routes
def test_jax_transforms(route):
    weights, apply = JAX.mlp(45, 50, ROUTES[route], activation=jax.nn.relu)
    operator = lambda weights, x: dv.jacobian(lambda x: apply(weights, x), x)
    x, keys = JAX.random(3, 45), jax.random.split(jax.random.key(0), 3)

    def step(norm):
        mapped = lambda w: jax.vmap(lambda x, key: norm(operator(w, x), key))(x, keys).sum()
        return JAX.flat(jax.jit(jax.value_and_grad(mapped))(weights))

    close(step(lambda J, key: J.spectral_norm(seed=key)), step(lambda J, _: by_svd(JAX, J)), 1e-8)


@pytest.mark.parametrize("channels, route", [(1, "direct"), (3, "lanczos")])
@pytest.mark.filterwarnings("error")
def test_torch_modes_and_simplify(channels, route):
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, channels, 1)
    model, x = nn.Sequential(*layers), torch.randn(5, 2, 8, 8)
    operator = lambda x: dv.jacobian(model, x, batched=True)
    assert operator(x).plan("spectral_norm").route == route
    expected = TORCH.numpy(by_svd(TORCH, operator(x)))
    J, state = operator(x), torch.get_rng_state()
    for mode in torch.no_grad(), torch.inference_mode(), torch.autocast(x.device.type):
        with mode:
            close(TORCH.numpy(J.spectral_norm(seed=torch.Generator())), expected, 1e-5)
    with torch.inference_mode():
        close(TORCH.numpy(operator(x).spectral_norm()), expected, 1e-5)
    assert torch.equal(state, torch.get_rng_state())

    traced, weights = dv.simplify(lambda x: operator(x).spectral_norm()), model[0].weight
    step = lambda norms: TORCH.flat([norms, *torch.autograd.grad(norms.sum(), weights)])
    for batch in 5, 5, 4, 3, 7:
        x = torch.randn(batch, 2, 8, 8)
        close(step(traced(x)), step(by_svd(TORCH, operator(x))), 1e-3)
        weights.data.add_(torch.randn_like(weights) / 10)


@both_routes
def test_torch_func_transforms_of_a_simplified_norm(route):
    matrices = TORCH.random(2, 1, ROUTES[route], 45)
    norm = dv.simplify(lambda a: operator_of(a, TORCH).spectral_norm().sum())
    slopes, norms = torch.func.vmap(torch.func.grad_and_value(norm))(matrices)
    close(TORCH.numpy(norms), top(TORCH.numpy(matrices))[:, 0])
    expected = TORCH.grad(lambda a: torch.linalg.svdvals(a)[..., 0].sum(), matrices)
    close(TORCH.numpy(slopes), TORCH.numpy(expected), 1e-8)


def test_bad_options(kit):
    J = operator_of(kit.random(1, 2, 3), kit)
    for options in {"tolerance": 0}, {"tolerance": 1}, {"tolerance": np.nan}, {"seed": -1}:
        with pytest.raises(ValueError, match=f"J.spectral_norm: {next(iter(options))} is"):
            J.spectral_norm(**options)
    for options in {"tolerance": "1e-3"}, {"tolerance": True}, {"seed": None}:
        with pytest.raises(TypeError, match=f"J.spectral_norm: {next(iter(options))} is"):
            J.spectral_norm(**options)
    with pytest.raises(ValueError, match="spectral_norm does not take route="):
        J.plan("spectral_norm", route="loop")
