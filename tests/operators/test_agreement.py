"""Constructs on which forward and reverse mode differ. Every route has to follow reverse mode."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from jax.scipy.linalg import solve
from jax.scipy.sparse.linalg import cg
from kits import JAX, TORCH, random
from oracles import check_candidates, close, every_laplacian, second_differences

import derivant as dv
from derivant._operators.tasks import Kind

pytestmark = pytest.mark.filterwarnings("ignore:derivant")

INDICES = np.array([2, 0, 0, 4])
"""Into four entries: with a repeat, and one out of bounds."""
PROMISE = "promise_in_bounds"


def mixed(y):
    """A scalar in which every entry meets every other."""
    return (y * y).sum() + (y.sum() / 2) ** 3


def nested(kit, f, x):
    if kit is JAX:
        return jax.jacrev(jax.grad(f))(x)
    return torch.autograd.functional.hessian(f, x)


def reason(f, x):
    return dict(dv.hessian(f, x).plan("trace").rejected).get("laplacian")


INDEXING = {
    "index": lambda x, i: x[i],
    "clipped index": lambda x, i: x.at[i].get(mode="clip"),
    "filled index": lambda x, i: x.at[i].get(mode="fill", fill_value=0.5),
    "mapped dynamic slice": lambda x, i: jax.vmap(lambda k: lax.dynamic_slice(x, [k], [1])[0])(i),
    "index in a scan": lambda x, i: lax.scan(lambda y, _: (jnp.sin(y[i]), None), x, length=2)[0],
    "set": lambda x, i: x.at[i].set(x * x),
    "clipped set": lambda x, i: x.at[i].set(x * x, mode="clip"),
    "promised add": lambda x, i: x.at[i].add(x * x, mode=PROMISE),
}


@pytest.mark.parametrize("name", INDEXING)
def test_jax_second_derivatives_with_an_index_out_of_bounds(name):
    @jax.jit
    def both(x, indices):
        f = lambda x: mixed(INDEXING[name](jnp.sin(x), indices))
        hessian, (_, gradient, laplacian) = nested(JAX, f, x), dv.laplacian(f, x)
        return (dv.hessian(f, x).dense(), gradient, laplacian), (
            hessian,
            jax.grad(f)(x),
            hessian.trace(),
        )

    for indices in INDICES, INDICES % 4:
        for actual, wanted in zip(*both(JAX.random(4), indices), strict=True):
            close(actual, wanted)


@pytest.mark.parametrize("name", ["index", "index in a scan", "promised add"])
def test_jax_jacobians_with_an_index_out_of_bounds(name):
    f, x = jax.jit(lambda x: INDEXING[name](jnp.sin(x), INDICES)), JAX.random(4)
    matrix, J = np.asarray(jax.jit(jax.jacrev(f))(x)), dv.jacobian(f, x)
    check_candidates(JAX, J, matrix, Kind.DENSE, False, false=["{op} keeps the samples apart"])
    close(J @ x, matrix @ x)


def test_a_read_out_of_bounds_adds_nothing_to_a_weight_gradient():
    def norm(route, w):
        return dv.jacobian(lambda x: w * x[INDICES], jnp.ones(4)).squared_norm(route=route)

    w = JAX.random(4)
    slopes = jax.jit(lambda w: [jax.grad(partial(norm, r))(w) for r in ("loop", "stream")])(w)
    for slope in slopes:
        close(slope, 2 * w * (INDICES < 4))


def test_only_an_index_out_of_bounds_that_counts_loses_the_forward_laplacian():
    x, f = jnp.linspace(0.1, 1, 6), lambda x: jnp.sum(x[np.arange(6) + 1] ** 3)
    close(dv.laplacian(f, x).laplacian, 19.2)
    assert "out of bounds" in reason(f, x) and "test_agreement.py:" in reason(f, x)
    padded = lambda x: jnp.where(np.arange(6) < 5, x[np.arange(6) + 1] ** 3, 0).sum()
    assert dv.hessian(padded, x).plan("trace").route == "laplacian"

    @jax.jit
    def traced(x):
        assert not dv.hessian(lambda x: jnp.sum(x[jnp.arange(6)] ** 3), x).plan("trace").tested

    traced(x)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: jnp.where(i < 4, jnp.take(jnp.sin(x), i), 0).sum(),
        lambda x, i: jnp.where(i < 4, jnp.sin(jnp.take(x, i)) * jnp.take(x, i), 0).sum(),
        lambda x, i: jnp.exp(-(jnp.where(i < 4, x, jnp.inf) ** 2)).sum(),
    ],
)
def test_a_jax_fill_that_is_not_finite(f):
    @jax.jit
    def both(x, indices):
        g = lambda x: f(x, indices)
        return dv.laplacian(g, x).laplacian, dv.hessian(g, x).trace(), nested(JAX, g, x).trace()

    *results, wanted = both(JAX.random(4), INDICES)
    assert np.isfinite(wanted)
    close(np.array(results), [wanted] * 2)


HIDDEN = np.array([[False, True], [True, True]])


@pytest.mark.parametrize(
    "f",
    [
        lambda masked: masked.softmax(1).nan_to_num(),
        lambda masked: masked.softmax(1).masked_fill(TORCH.array(HIDDEN), 0),
        lambda masked: masked.logsumexp(1).exp(),
        lambda masked: (-masked.square()).exp(),
    ],
)
def test_a_torch_row_that_is_wholly_masked(f):
    x = TORCH.random(4)
    g = lambda x: mixed(f(x.view(2, 2).masked_fill(TORCH.array(HIDDEN), -np.inf)) * x[:2].detach())
    wanted = nested(TORCH, g, x).trace()
    for result in dv.laplacian(g, x).laplacian, dv.hessian(g, x).trace():
        np.testing.assert_allclose(TORCH.numpy(result), TORCH.numpy(wanted), 1e-10, 1e-14)


WRITES = {
    "index_put": lambda x, i, values: x.index_put((i,), values),
    "one value": lambda x, i, values: x.index_put((i,), values[0]),
    "into zeros": lambda x, i, values: torch.zeros_like(x).index_put_((i,), values),
    "scatter": lambda x, i, values: x.scatter(0, i, values),
    "index_copy": lambda x, i, values: x.index_copy(0, i, values),
    "put": lambda x, i, values: x.put(i, values),
}


@pytest.mark.parametrize("name", WRITES)
def test_torch_writes_at_repeated_indices(name):
    x, indices = TORCH.random(4), TORCH.array(INDICES % 4)
    f = lambda x: mixed(WRITES[name](x.sin(), indices, x * x))
    for _, laplacian, gradient in every_laplacian(f, x, batched=False):
        close(TORCH.numpy(laplacian[0, 0]), TORCH.numpy(nested(TORCH, f, x).trace()))
        close(TORCH.numpy(gradient[0]), TORCH.jacobian(f, x))


def test_a_torch_backward_that_writes_at_repeated_indices():
    indices, x = TORCH.array(INDICES % 4), TORCH.random(4)
    f = TORCH.custom(lambda x: x[indices], lambda x, u: (x.new_zeros(4).index_put((indices,), u),))
    check_candidates(TORCH, dv.jacobian(f, x), TORCH.jacobian(f, x), Kind.DENSE, chunked=False)


def triangle(x):
    return 3 * np.eye(2) + jnp.triu(jnp.sin(x).reshape(2, 2))


DEFINITE = np.array([[3.0, 1], [1, 2]])


@pytest.mark.parametrize(
    ("f", "is_forward"),
    [
        (lambda x: solve(triangle(x), x[:2], assume_a="pos"), False),
        (lambda x: solve(np.triu(DEFINITE), jnp.sin(x[:2]), assume_a="pos"), False),
        (lambda x: jax.vmap(partial(solve, triangle(x)))(x.reshape(2, 2)), True),
        (lambda x: cg(DEFINITE, jnp.sin(x[:2]), maxiter=1)[0], False),
    ],
)
def test_jax_solvers(f, is_forward):
    @jax.jit
    def both(x):
        g = lambda x: mixed(f(x))
        why = reason(g, x)
        assert why is None if is_forward else "solver" in why
        return dv.laplacian(g, x).laplacian, nested(JAX, g, x).trace()

    close(*both(JAX.random(4)))


def positive_solve(matrix, x):
    return jnp.tanh(np.array([[1.0, 2], [-1, 3]]) @ solve(matrix, jnp.sin(x), assume_a="pos"))


def positive_solves(matrix, x):
    return lax.scan(lambda x, _: (positive_solve(matrix, x), None), x, length=2)[0]


@pytest.mark.parametrize(
    ("f", "order"), [(positive_solve, 1), (positive_solves, 1), (positive_solve, 2)]
)
def test_a_learned_symmetric_matrix_gets_the_gradient_of_reverse_mode(f, order):
    """JAX's transposed solve would give it the transpose of that gradient."""
    x, v = jnp.array([0.3, -0.7]), jnp.array([1.0, 2])

    def ours(matrix):
        g = partial(f, matrix)
        J, laplacian = dv.jacobian(g, x), dv.laplacian(lambda x: g(x).sum(), x).laplacian
        return jnp.array([*(J @ v), J.squared_norm(), laplacian])

    def plain(matrix):
        J = jax.jacrev(f, 1)(matrix, x)
        H = jax.jacrev(jax.grad(lambda x: f(matrix, x).sum()))(x)
        return jnp.array([*(J @ v), (J**2).sum(), H.trace()])

    def slopes(quantities):
        for _ in range(order):
            quantities = lambda matrix, lower=quantities: (
                jax.jacrev(lower)(matrix) * np.array([[1, 2], [-3, 1]])
            ).sum((1, 2))
        return jax.jit(quantities)(DEFINITE)

    close(slopes(ours), slopes(plain))


def test_nested_products_through_a_symmetric_matrix_that_depends_on_x():
    x, v = jnp.array([0.3, -0.7]), jnp.array([1.0, 2])

    def gradient(product):
        def nested(matrix):
            f = lambda x: positive_solve(matrix + jnp.outer(x, x), x)
            return product(partial(product, f), x).sum()

        return jax.jit(jax.grad(nested))(DEFINITE)

    ours, plain = lambda f, x: dv.jacobian(f, x) @ v, lambda f, x: jax.jacrev(f)(x) @ v
    close(gradient(ours), gradient(plain))


def test_conjugate_gradients_whose_cotangent_is_constant():
    x, f = JAX.random(2), lambda x: cg(DEFINITE, jnp.sin(x), tol=1e-14)[0].sum()
    wanted = -np.linalg.solve(DEFINITE, np.sin(x)).sum()
    close(jax.jit(lambda x: dv.laplacian(f, x).laplacian)(x), wanted)


def test_a_jax_rule_with_an_integer_result():
    """As in Diffrax's forward mode."""
    counted = jax.custom_jvp(lambda x: (x**3, jnp.int32(1)))
    counted.defjvp(lambda x, t: (counted(*x), (3 * x[0] ** 2 * t[0], np.zeros((), jax.float0))))
    close(jax.jit(lambda x: dv.laplacian(lambda x: counted(x)[0], x).laplacian)(2.0), 12.0)


@pytest.mark.parametrize(
    "decompose",
    [
        lambda z: torch.linalg.eig(z).eigenvectors,
        lambda z: torch.linalg.eigh(z + z.mH).eigenvectors,
        lambda z: torch.linalg.svd(z).U,
    ],
)
def test_torch_vectors_that_are_defined_up_to_a_phase(decompose):
    f = lambda x: (decompose(x + 1j * x.sin().mT).abs() ** 3 * TORCH.random(2, 2)).sum((1, 2))
    x = TORCH.random(1, 2, 2)
    result = dv.laplacian(f, x, batched=True).laplacian
    close(TORCH.numpy(result), second_differences(TORCH, f, x), 1e-6)


def test_a_torch_kernel_without_a_second_derivative_is_named():
    f = lambda x: torch.nn.functional.multi_margin_loss(x.sin(), torch.tensor(1)) ** 2
    with pytest.raises(dv.DerivantError, match=r"cannot be differentiated.*agreement\.py:\d+"):
        dv.laplacian(f, TORCH.random(3))


@pytest.mark.parametrize("inner", [lambda x: x, torch.square])
def test_a_torch_norm_at_zero_is_never_taken_for_flat(inner):
    f, x = lambda x: torch.exp(-(inner(x).norm() ** 2)) + inner(x).norm(), TORCH.array([0.0, 0.0])
    H = dv.hessian(f, x)
    for result in dv.laplacian(f, x).laplacian, H.trace(), H.dense().trace():
        assert result.isnan()


def test_the_torch_distance_of_a_point_from_itself_stays_flat():
    x = TORCH.random(3, 2).sin()
    with warnings.catch_warnings(action="error"):
        result = dv.laplacian(lambda x: (x[:, None] - x).norm(dim=2).sum(), x).laplacian
    close(TORCH.numpy(result), TORCH.numpy(4 / torch.pdist(x)).sum())


@pytest.mark.parametrize("batched", [False, True])
def test_an_empty_leaf(kit, batched):
    def f(p):
        empty = p["none"] @ kit.random(0, 3) + p["none"].sum(1)[:, None]
        return (kit.xp.concatenate([p["x"] + empty, p["none"]], 1) ** 3).sum(1)

    def run(p):
        return dv.laplacian(f, p, batched=batched)

    p = {"none": kit.random(2, 0), "x": kit.random(2, 3)}
    result = (jax.jit(run) if kit is JAX else run)(p)
    close(kit.numpy(result.laplacian), 6 * kit.numpy(p["x"]).sum(1))
    assert result.gradient["none"].shape[-1] == 0


def test_weights_may_be_lists_and_numbers(kit):
    x, t = random(2), random()
    f = lambda p: (p[0] ** 3).sum() + p[1] ** 3
    total = lambda weights: dv.laplacian(f, (kit.array(x), kit.array(t)), weights=weights).laplacian
    close(kit.numpy(total(([0, 1], 0.1))), 6 * x[1] + 0.6 * t, 1e-14)
    close(kit.numpy(kit.grad(lambda w: total(([0.5, w], 0)), kit.array(2.0))), 6 * x[1])


def test_a_jitted_jax_laplacian_survives_a_fill_that_overflows():
    mask, x = np.array([False, True]), jnp.array([0.3, 0.5])
    f = lambda x: jnp.exp(-jnp.exp(jnp.where(mask, 1e9, x))).sum()
    e = np.exp(0.3)
    close(jax.jit(lambda x: dv.laplacian(f, x).laplacian)(x), (e * e - e) * np.exp(-e))


def test_a_torch_distance_has_no_laplacian_at_zero():
    centre = torch.tensor([1.0, 2.0, 2.0], dtype=torch.float64)
    laplacian = lambda x: dv.laplacian(lambda x: torch.dist(x, centre), x).laplacian
    close(laplacian(0 * centre).item(), 2 / 3)
    assert not laplacian(centre).isfinite()


@pytest.mark.parametrize("operator", [dv.jacobian, dv.laplacian])
def test_every_torch_operator_names_batch_normalisation(operator):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Tanh())
    with pytest.raises(dv.CoupledBatchError, match="evaluation mode"):
        operator(model, torch.randn(4, 2), batched=True)
