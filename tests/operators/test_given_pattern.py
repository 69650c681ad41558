"""`J.sparse(pattern=)`: the entries are those of the dense matrix, or the call raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR
from kits import JAX, TORCH, random
from oracles import close

import derivant as dv
from derivant._operators.routes import colour

MISSED = "outside the pattern that was given"
SIZE = 24


def dense(kit, matrix):
    return kit.numpy(matrix.todense() if kit is JAX else matrix.to_dense())


def stored(kit, matrix):
    return matrix.data.size if kit is JAX else matrix.values().numel()


def band(*offsets):
    return sum(np.roll(np.eye(SIZE), offset, 1) for offset in offsets)


def sparse(mask):
    return scipy.sparse.coo_array(mask)


def stencil(kit):
    return lambda u: kit.xp.sin(kit.xp.roll(u, -1, -1)) * u


def energy(x, pairs):
    return (((x[pairs[:, 0]] - x[pairs[:, 1]]) ** 2).sum(1) ** 1.5).sum()


def test_a_neighbour_list_that_is_an_argument_of_jax_jit():
    x, pairs = JAX.random(40, 3), jnp.array([(i, (i + 1) % 40) for i in range(40)])
    earlier = dv.hessian(lambda x: energy(x, pairs), x).sparse()

    @jax.jit
    def hessian(x, pairs):
        H = dv.hessian(lambda x: energy(x, pairs), x)
        assert H.plan("sparse", pattern=earlier).method.startswith("12 colours")
        return H.sparse(pattern=earlier)

    for listed in pairs, pairs[::-1, ::-1], pairs.at[0].set(pairs[1]):
        matrix = hessian(2 * x, listed)
        assert matrix.nse == earlier.nse == 40 * 27
        close(matrix.todense(), jax.hessian(energy)(2 * x, listed).reshape(120, 120))
    with pytest.raises(Exception, match=MISSED):
        jax.block_until_ready(hessian(x, pairs.at[0, 1].set(7)))
        jax.effects_barrier()


@pytest.mark.parametrize("batched", [False, True])
def test_transposes_batches_complex_outputs_and_gradients(kit, batched):
    f = lambda u: {"a": stencil(kit)(u)[..., 2:], "b": 1j * u[..., :3] ** 2 + u[..., 5:8]}
    x = kit.random(*[2] * batched, SIZE)
    for side in (lambda J: J), (lambda J: J.H):
        operator = lambda x, side=side: side(dv.jacobian(f, x, batched=batched))
        earlier, J = operator(0 * x).sparse(), operator(x)  # it stores explicit zeros
        assert J.plan("sparse", pattern=earlier).route == "colour"
        assert stored(kit, J.sparse(pattern=earlier)) == stored(kit, earlier)
        close(dense(kit, J.sparse(pattern=earlier)), kit.numpy(J.dense()))

    def size(x):
        matrix = operator(x).sparse(pattern=earlier)
        return (abs(matrix.data if kit is JAX else matrix.values()) ** 2).sum()

    expected = kit.grad(lambda x: operator(x).squared_norm().sum(), x)
    close(kit.numpy(kit.grad(size, x)), kit.numpy(expected))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_form_of_a_pattern(kit):
    mask = band(0, 1, 5)
    rows, columns = np.tile(np.nonzero(mask), 2)[:, ::-1]
    places, zeros = np.stack([rows, columns]), np.zeros(len(rows))
    untidy = scipy.sparse.coo_matrix((zeros, places), mask.shape)
    forms = [untidy, untidy.tocsr(), untidy.tocsc(), sparse(mask).todok()]
    if kit is JAX:
        forms += [BCOO((zeros, places.T), shape=mask.shape), BCOO.fromdense(mask, n_batch=1)]
        forms += [BCOO.fromdense(mask, nse=100), BCSR.fromdense(mask, nse=100)]
        full = BCOO.fromdense(mask, n_dense=1)
    else:
        forms.append(torch.sparse_coo_tensor(places, zeros, mask.shape, check_invariants=True))
        forms += [kit.array(mask).to_sparse_csr(), kit.array(mask).to_sparse_csc()]
        full = kit.array(mask).to_sparse(1)
    J = dv.jacobian(stencil(kit), kit.random(SIZE))
    for pattern, count in [*((form, 3 * SIZE) for form in forms), (full, SIZE**2)]:
        assert stored(kit, J.sparse(pattern=pattern)) == count
        close(dense(kit, J.sparse(pattern=pattern)), kit.numpy(J.dense()))


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([0.05, 0.5]), st.sampled_from(["float32", "float64"]))
def test_any_missed_entry_is_noticed_in_torch(seed, density, dtype):
    rng = np.random.default_rng(seed)
    mask = (rng.random((30, 20)) < density) | np.eye(30, 20, dtype=bool)
    # The columns differ by twelve orders of magnitude.
    weights = mask * rng.uniform(0.1, 1, mask.shape) * 10 ** rng.uniform(-6, 6, 20)
    matrix = TORCH.array(weights, dtype)
    J = dv.jacobian(lambda x: matrix @ x, TORCH.random(20, dtype=dtype))
    close(dense(TORCH, J.sparse(pattern=sparse(mask))), weights, 1e-6)
    mask[tuple(rng.choice(np.argwhere(mask)))] = False
    with pytest.raises(dv.DerivantError, match=MISSED):
        J.sparse(pattern=sparse(mask))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rounding_is_not_taken_for_a_missed_entry(kit, dtype):
    x, large = kit.random(SIZE, dtype=dtype), 1e4 if dtype == "float32" else 4
    cancelling = lambda u: stencil(kit)(u) + large * kit.xp.tanh(u) - large * kit.xp.tanh(u + 0)
    J = dv.jacobian(cancelling, x)
    close(dense(kit, J.sparse(pattern=sparse(band(0, 1)))), kit.numpy(J.dense()), 0.05)
    for wrong in band(0), band(0, 2), 0 * band(0):
        with pytest.raises(ValueError, match=MISSED):
            J.sparse(pattern=sparse(wrong))


@pytest.mark.filterwarnings("ignore:derivant.*result is finite")
def test_entries_that_are_not_finite(kit):
    slopes = kit.array(np.where(np.arange(SIZE) == 3, np.inf, 1.0))
    J = dv.jacobian(lambda u: slopes * u, kit.random(SIZE))
    assert dense(kit, J.sparse(pattern=sparse(band(0))))[3, 3] == np.inf
    with pytest.raises(ValueError, match="entry that is not finite outside"):
        J.sparse(pattern=sparse(np.diag(np.arange(SIZE) != 3)))


def test_a_hessian_with_a_pattern_that_is_not_symmetric(kit):
    H = dv.hessian(lambda u: (u[0] * u**2).sum(), kit.random(SIZE))
    arrow = band(0)
    arrow[0] = arrow[:, 0] = 1
    assert "mirrored" in H.plan("sparse", pattern=sparse(arrow)).method
    for mask in arrow, arrow + band(1):
        close(dense(kit, H.sparse(pattern=sparse(mask))), kit.numpy(H.dense()))
    with pytest.raises(ValueError, match=MISSED):
        H.sparse(pattern=sparse(np.triu(arrow)))


@pytest.mark.filterwarnings("ignore:derivant.*backward pass is linear")
@pytest.mark.parametrize("backward", ["numpy", "nonlinear"])
def test_a_derivative_without_a_program(kit, backward):
    def pull(x, u):
        return (kit.array(2 * kit.numpy(u)) if backward == "numpy" else kit.xp.tanh(u),)

    rule, x = kit.custom(lambda x: 2 * x, pull), kit.random(2, SIZE)
    f = lambda u: stencil(kit)(rule(u))
    matrix = lambda x, mask: dv.jacobian(f, x, batched=True).sparse(pattern=sparse(mask))
    plan = dv.jacobian(f, x, batched=True).plan("sparse", pattern=sparse(band(0, 1)))
    assert plan.method == "2 colours of rows in reverse mode"
    expected = kit.jacobian(f, x, batched=True)
    close(dense(kit, matrix(x, band(0, 1))), expected)
    if kit is JAX and backward == "nonlinear":
        close(jax.jit(lambda x: matrix(x, band(0, 1)))(x).todense(), expected)
    with pytest.raises(ValueError, match=MISSED):
        matrix(x, band(0))


def test_a_pattern_is_coloured_once(kit, monkeypatch):
    coloured, cover = [], colour.cover
    monkeypatch.setattr(colour, "cover", lambda *args: coloured.append(1) or cover(*args))
    f = lambda u: 3 * stencil(kit)(u)
    for seed, offset in enumerate([2, 2, 3, 2, 3]):
        dv.jacobian(f, kit.random(SIZE, seed=seed)).sparse(pattern=sparse(band(0, 1, offset)))
    assert len(coloured) == 2


def test_empty_patterns(kit):
    for f, rows in (lambda u: u[:0], 0), (lambda u: 0 * u, SIZE):
        pattern = scipy.sparse.coo_array((rows, SIZE))
        assert stored(kit, dv.jacobian(f, kit.random(SIZE)).sparse(pattern=pattern)) == 0


def test_bad_patterns(kit):
    J, other = dv.jacobian(lambda u: u[1:], kit.random(5)), JAX if kit is TORCH else TORCH
    with pytest.raises(ValueError, match=r"shape \(4, 5\), but the matrix has shape \(5, 4\)"):
        J.T.sparse(pattern=J.sparse())
    foreign = dv.jacobian(lambda u: u[1:], other.random(5)).sparse()
    for pattern in J.dense(), np.ones((4, 5)), "band", foreign:
        with pytest.raises(TypeError, match="not a sparse matrix of f's framework or SciPy"):
            J.sparse(pattern=pattern)
    with pytest.raises(ValueError, match="dense does not take pattern="):
        J.plan("dense", pattern=J.sparse())
    if kit is JAX:
        with pytest.raises(dv.DerivantError, match="indices of pattern are traced"):
            jax.jit(lambda pattern: J.sparse(pattern=pattern))(J.sparse())


def test_jax_vmap_and_grad():
    x, pattern = JAX.random(3, SIZE), sparse(band(0, 1))
    size = lambda x: (dv.jacobian(stencil(JAX), x).sparse(pattern=pattern).data ** 2).sum()
    expected = jax.vmap(jax.grad(lambda x: (jax.jacobian(stencil(JAX))(x) ** 2).sum()))(x)
    close(jax.jit(jax.vmap(jax.grad(size)))(x), expected)


def test_torch_simplify_tests_the_pattern_at_each_call():
    x, order = TORCH.random(SIZE), torch.arange(SIZE).roll(-1)
    operator = lambda x, order: dv.jacobian(lambda u: u[order].sin() * u, x)
    earlier, pattern = operator(x, order).sparse(), sparse(band(0, 1))
    traced = dv.simplify(lambda x, order: operator(x, order).sparse(pattern=pattern).values())
    for point in x, TORCH.array(random(SIZE, seed=1)):
        close(
            TORCH.numpy(traced(point, order)), TORCH.numpy(operator(point, order).sparse().values())
        )
    with pytest.raises(dv.DerivantError, match=MISSED):
        traced(x, order.roll(3))
    with pytest.warns(RuntimeWarning, match="plain way.*SciPy"):
        values = dv.simplify(lambda x: operator(x, order).sparse(pattern=earlier).values())(x)
    close(TORCH.numpy(values), TORCH.numpy(earlier.values()))
