"""Patterns, colourings and sparse Jacobians."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from kits import JAX, TORCH, line_of
from oracles import check_members, close
from scipy import sparse
from torch import nn
from torch.nn import functional as F

import derivant as dv
from derivant._linear.sparsity.colouring import cover
from derivant._operators import pattern as patterns
from derivant._operators.tasks import Kind


def dense(matrix):
    return (
        TORCH.numpy(matrix.to_dense()) if torch.is_tensor(matrix) else np.asarray(matrix.todense())
    )


def stored(matrix):
    return matrix.values().numel() if torch.is_tensor(matrix) else matrix.data.size


def products(plan):
    return sum(int(part.split()[0]) for part in plan.method.split(" and "))


def ring(kit):
    return lambda x: kit.xp.sin(kit.xp.roll(x, 1, -1)) * x - kit.xp.roll(x, -1, -1) ** 2


def arrow(kit):
    return lambda x: kit.xp.concatenate([(x**3).sum()[None], kit.xp.sin(x[1:]) * x[0]])


def assert_tight(kit, f, x, batched=False):
    """Right, and with no more entries than random values make nonzero."""
    matrix, J = kit.jacobian(f, x, batched), dv.jacobian(f, x, batched=batched)
    found = J.sparse(route="colour")
    close(dense(found), matrix)
    assert stored(found) == np.count_nonzero(matrix)


def scanned(step, **options):
    def f(x):
        carry, ys = lax.scan(step, jnp.sin(x[0]), x, **options)
        return jnp.concatenate([carry[None], ys])

    return f


ORDER = np.array([4, 0, 0, 2, 5, 1, 4])
KERNEL = JAX.random(4, 1, 2, 3)
JAX_TIGHT = {
    "strides and padding": lambda x: jnp.pad(jnp.sin(x[::2, 1::3]), 1, "reflect")[::-1],
    "gather": lambda x: jnp.sin(x)[ORDER] * jnp.take(x, ORDER[::-1], 0),
    "scatter": lambda x: x.at[ORDER[:6]].add(x**2).at[3, 1:3].set(x[0, :2]),
    "segment sum": lambda x: jax.ops.segment_sum(x**2, ORDER[:6], 5),
    "convolution": lambda x: lax.conv_general_dilated(
        x.reshape(1, 2, 3, 6),
        KERNEL,
        (1, 2),
        [(1, 0), (2, 1)],
        (2, 1),
        (1, 2),
        feature_group_count=2,
    ),
    "pooling": lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 3), (2, 1), "SAME"),
    "scan": scanned(lambda h, u: (jnp.roll(h, 1) * jnp.cos(u), h * u)),
    "backward scan": scanned(lambda h, u: (jnp.sin(u), h + u[::-1]), reverse=True),
    "time steps": lambda x: lax.fori_loop(0, 2, lambda _, u: u + ring(JAX)(u), x),
    "map": lambda x: lax.map(lambda row: row * row[0] + x[1, 1], x),
    "cond": lambda x: lax.cond(x[0, 0] > 0, ring(JAX), lambda x: 2 * ring(JAX)(x), x),
    "while": lambda x: lax.while_loop(
        lambda s: s[0] < 9, lambda s: (s[0] + 1, s[1] + jnp.roll(s[1], 2, 1)), (0, x)
    )[1],
}
TORCH_TIGHT = {
    "strides and padding": lambda x: F.pad(x[None, ::2, 1::2].sin(), (1, 1, 1, 0), "reflect").flip(
        1
    ),
    "gather": lambda x: x.sin()[ORDER] * x.index_select(0, torch.tensor(ORDER).flip(0)),
    "scatter": lambda x: x.index_add(0, torch.tensor(ORDER[:6]), x**2),
    "convolution": lambda x: F.conv2d(
        x.view(1, 2, 3, 6), TORCH.array(KERNEL), None, (1, 2), (1, 2), (1, 2), 2
    ),
    "transposed convolution": lambda x: F.conv_transpose2d(
        x.view(1, 4, 3, 3), TORCH.array(KERNEL), None, 2, 1, 1, 2
    ),
    "pooling": lambda x: F.avg_pool2d(x[None], (2, 3), (2, 2), 1, ceil_mode=True),
    "adaptive pooling": lambda x: F.adaptive_avg_pool2d(x[None], (4, 5)),
    "upsampling": lambda x: F.interpolate(x[None, None], scale_factor=2),
    "unfold and triangle": lambda x: x.tril().unfold(1, 3, 2),
    "per token": lambda x: F.layer_norm(x @ TORCH.random(6, 4), (4,)).softmax(1),
}


@pytest.mark.parametrize("name", JAX_TIGHT)
def test_tight_jax_patterns(name):
    f, x = JAX_TIGHT[name], JAX.random(6, 6)
    found = jax.jit(lambda x: dv.jacobian(f, x).sparse(route="colour"))(x)
    matrix = jax.jit(jax.jacfwd(f))(x).reshape(-1, x.size)
    close(dense(found), matrix)
    assert stored(found) == np.count_nonzero(matrix)


@pytest.mark.parametrize("name", TORCH_TIGHT)
def test_tight_torch_patterns(name):
    assert_tight(TORCH, TORCH_TIGHT[name], TORCH.random(6, 6))


def sparse_matrix():
    return (torch.eye(12) + torch.eye(12).roll(3, 0) * 2).double()


def systems(x):
    return x + 3 * (torch.eye(3) if torch.is_tensor(x) else jnp.eye(3))


BLOCKWISE = {
    "cross": (TORCH, lambda x: torch.linalg.cross(x[:, 0], x[:, 1].sin())),
    "det": (TORCH, lambda x: torch.linalg.det(systems(x))),
    "slogdet": (TORCH, lambda x: torch.linalg.slogdet(systems(x))[1]),
    "inv": (TORCH, lambda x: torch.linalg.inv(systems(x))),
    "solve": (TORCH, lambda x: torch.linalg.solve(systems(x), x.sin())),
    "solve for vectors": (TORCH, lambda x: torch.linalg.solve(systems(x), x[:, 0].sin())),
    "cholesky": (TORCH, lambda x: torch.linalg.cholesky(systems(x @ x.mT))),
    "cholesky_solve": (TORCH, lambda x: torch.cholesky_solve(x.sin(), systems(x).tril())),
    "matrix_exp": (TORCH, lambda x: torch.linalg.matrix_exp(x * torch.arange(12)[:, None, None])),
    "JAX cross": (JAX, lambda x: jnp.cross(x[:, 0], jnp.sin(x[:, 1]))),
    "JAX inv": (JAX, lambda x: jnp.linalg.inv(systems(x))),
    "JAX slogdet": (JAX, lambda x: jnp.linalg.slogdet(systems(x))[1]),
    "JAX solve": (JAX, jax.vmap(lambda x: jnp.linalg.solve(systems(x), jnp.sin(x[0])))),
}


@pytest.mark.parametrize("name", BLOCKWISE)
def test_batched_linear_algebra_gives_blocks(name):
    kit, f = BLOCKWISE[name]
    x = kit.random(12, 3, 3) / 2
    expected = kit.jacobian(f, x)
    for point in [x, x.clone().requires_grad_()] if kit is TORCH else [x]:
        matrix = dv.jacobian(f, point).sparse()
        close(dense(matrix), expected)
        assert stored(matrix) <= expected.size / 12


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize(
    "product",
    [torch.sparse.mm, lambda a, x: a @ x[:, 0], lambda a, x: x.T @ a],
    ids=["sparse.mm", "vector", "from the right"],
)
def test_a_product_with_a_sparse_matrix_has_its_pattern(layout, product):
    x, matrix = TORCH.random(12, 2).requires_grad_(), sparse_matrix()
    compressed = matrix.to_sparse(layout=layout)
    plain = torch.mm if product is torch.sparse.mm else product
    expected = torch.func.jacrev(lambda x: plain(matrix, x.sin()))(x)
    result = dv.jacobian(lambda x: product(compressed, x.sin()), x).sparse()
    close(dense(result), TORCH.numpy(expected).reshape(result.shape))
    assert stored(result) == expected.count_nonzero()
    gradients = [torch.autograd.grad(y.square().sum(), x)[0] for y in (result.values(), expected)]
    close(*map(TORCH.numpy, gradients))


def test_a_learned_sparse_matrix_keeps_its_gradient():
    x, values = TORCH.random(12, 2), TORCH.random(12).requires_grad_()
    matrix = torch.diag(values).to_sparse()
    norm = dv.jacobian(lambda x: torch.sparse.mm(matrix, x), x).squared_norm()
    close(TORCH.numpy(torch.autograd.grad(norm, values)[0]), 4 * TORCH.numpy(values))


def test_a_pattern_that_is_dense_for_want_of_a_rule_warns_with_the_line():
    def f(x):
        return jax.scipy.linalg.solve(3 * jnp.eye(8), x, assume_a="pos")

    with pytest.warns(RuntimeWarning, match="dense pattern.*custom_linear_solve") as caught:
        dv.jacobian(f, JAX.random(8)).sparse()
    assert f"test_sparse.py:{line_of(f, 1)}" in str(caught[0].message)


def test_traced_indices_give_a_pattern_that_holds_for_any():
    run, x = jax.jit(lambda x, i: dv.jacobian(lambda x: x[i] ** 2, x).sparse()), JAX.random(6, 2)
    for order in ORDER, ORDER[::-1]:
        close(dense(run(x, order)), JAX.jacobian(lambda x, i=order: x[i] ** 2, x))


def test_a_pattern_follows_indices_that_change(kit):
    x = kit.random(40)
    for seed in range(3):
        order = np.random.default_rng(seed).integers(40, size=40)
        assert_tight(kit, lambda x, i=order: x[i] ** 2, x)


def test_zeros_in_values_are_not_structure(kit):
    x, sizes = kit.random(24), set()
    for scale in (0, 1, -1):
        f = lambda x, scale=scale: kit.relu(ring(kit)(x) * kit.array(np.full(24, 1.0 * scale)))
        found = dv.jacobian(f, x).sparse()
        close(dense(found), kit.jacobian(f, x))
        sizes.add(stored(found))
    assert sizes == {72}


def test_max_pooling_keeps_its_whole_window():
    J = dv.jacobian(lambda x: F.max_pool2d(x, 3, 2, 1), torch.randn(1, 8, 8))
    assert stored(J.sparse()) == (2 + 3 * 3) ** 2


def test_every_member_by_colour(kit):
    f = lambda p: {"a": ring(kit)(p[0]), "b": kit.xp.exp(1j * p[1]) * p[0][:, :3]}
    x = kit.random(2, 9), kit.random(2, 3)
    J, matrix = dv.jacobian(f, x, batched=True), kit.jacobian(f, x, True)
    kinds = [Kind.NORM, Kind.ROW_NORMS, Kind.COLUMN_NORMS, Kind.TRACE, Kind.DIAGONAL, Kind.DENSE]
    check_members(kit, J, matrix, kinds, route="colour")
    check_members(kit, J.H, matrix.conj().swapaxes(1, 2), kinds[1::2], route="colour")
    close(dense(J.sparse()), matrix)
    close(dense(J.H.sparse(route="stream")), matrix.conj().swapaxes(1, 2))


def test_a_dense_row_and_column_take_three_products(kit):
    x = kit.random(60)
    J, matrix = dv.jacobian(arrow(kit), x), kit.jacobian(arrow(kit), x)
    assert products(J.plan("sparse")) == 3
    close(dense(J.sparse()), matrix)
    check_members(kit, J, matrix, [Kind.NORM, Kind.ROW_NORMS, Kind.DIAGONAL], route="colour")


@pytest.mark.parametrize("stopped", [False, True])
def test_symmetry_is_used_only_where_it_holds(kit, stopped):
    f = lambda x: (
        kit.xp.sin(x[1:]) * (kit.stop_gradient(x[0]) * x[0] if stopped else x[0] ** 2)
    ).sum()
    x = kit.random(30)
    H, sine, cosine = dv.hessian(f, x), np.sin(kit.numpy(x)), np.cos(kit.numpy(x))
    first, slope = float(x[0]), 1 if stopped else 2
    wanted = np.diag(-sine * first**2)
    wanted[0] = wanted[:, 0] = slope * first * cosine
    wanted[0, 0] = 0 if stopped else 2 * sine[1:].sum()
    close(dense(H.sparse()), wanted)
    assert ("symmetry" in H.plan("sparse").method) != stopped
    assert products(H.plan("sparse")) <= (3 if stopped else 2)


def test_convolutions_take_the_colour_route_with_the_fewest_colours():
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.GELU(), nn.Conv2d(4, 4, 3, padding=1))
    J = dv.jacobian(model.double(), TORCH.random(2, 2, 20, 20), batched=True, memory="3MB")
    plan = J.plan("squared_norm")
    assert (plan.route, products(plan)) == ("colour", 2 * 5 * 5)
    assert plan.peak_bytes <= 3e6
    found, wanted = (
        torch.autograd.grad(J.squared_norm(route=route).sum(), model[0].weight, retain_graph=True)[
            0
        ]
        for route in (None, "stream")
    )
    close(TORCH.numpy(found), TORCH.numpy(wanted))


def test_the_plan_names_where_sparsity_is_lost(kit):
    def f(x):
        h = ring(kit)(x)
        return kit.xp.tanh(h - h.mean(1)[:, None])

    J = dv.jacobian(f, kit.random(64, 512), batched=True)
    reasons = dict(J.plan("dense").rejected)
    assert f"test_sparse.py:{line_of(f, 2)}" in reasons["colour"]
    assert "sparsity is lost at" in reasons["colour"]


def test_a_dense_pattern_is_abandoned_at_the_first_dense_layer(kit, monkeypatch):
    steps, step = [], patterns.Detector._step
    monkeypatch.setattr(patterns.Detector, "_step", lambda *args: steps.append(1) or step(*args))
    weights, apply = kit.mlp(300, 301, 302, 303, 304)
    dv.jacobian(lambda x: apply(weights, x), kit.random(16, 300), batched=True).plan()
    assert len(steps) == 1


def test_patterns_are_cached_by_structure(kit, monkeypatch):
    dv.jacobian(ring(kit), kit.random(33)).sparse()
    monkeypatch.setattr(patterns, "Detector", None)
    x = kit.random(33, seed=1)
    close(dense(dv.jacobian(ring(kit), x).sparse()), kit.jacobian(ring(kit), x))


def test_detection_work_is_linear(monkeypatch):
    spent, spend = [], patterns.Unions.spend
    monkeypatch.setattr(
        patterns.Unions, "spend", lambda s, work: spent.append(work) or spend(s, work)
    )
    totals = []
    for size in 2000, 20000:
        spent.clear()
        assert stored(dv.jacobian(ring(TORCH), torch.randn(size)).sparse()) == 3 * size
        totals.append(sum(spent))
    assert totals[1] <= 10.1 * totals[0]


def test_a_sparse_matrix_can_be_differentiated(kit):
    def loss(w):
        found = dv.jacobian(lambda x: kit.xp.sin(w * kit.xp.roll(x, 1, 0)), x).sparse()
        return (found.values() if kit is TORCH else found.data).sum()

    x, w = kit.random(12), kit.random(12, seed=1)
    z = kit.numpy(w) * np.roll(kit.numpy(x), 1)
    close(kit.numpy(kit.grad(loss, w)), np.cos(z) - z * np.sin(z))


def test_a_masked_infinity_stays_out_of_a_sparse_matrix(kit):
    f, x = lambda x: kit.xp.sqrt(kit.relu(x)), kit.random(20)
    close(dense(dv.jacobian(f, x).sparse()), kit.jacobian(f, x))


def test_without_a_pattern_every_entry_is_stored(kit):
    f, x = kit.custom(lambda x: x * 1, lambda x, u: (kit.xp.tanh(u),)), kit.random(4)
    J = dv.jacobian(f, x)
    with pytest.warns(RuntimeWarning, match="dense pattern.*not known to be linear"):
        close(dense(J.sparse()), np.tanh(1) * np.eye(4))
    assert "not known to be linear" in J.plan("sparse").notes[0]


@settings(max_examples=150)
@given(
    st.integers(1, 30),
    st.integers(0, 3),
    st.booleans(),
    st.sampled_from([[True], [False], [False, True]]),
    st.integers(0, 99),
)
def test_a_cover_recovers_every_entry(size, lines, symmetric, modes, seed):
    rng = np.random.default_rng(seed)
    mask = rng.random((size, size)) < 0.08
    mask[rng.integers(size, size=lines)] = mask[:, rng.integers(size, size=lines // 2)] = True
    matrix = mask * rng.random(mask.shape)
    matrix = matrix + matrix.T if symmetric else matrix
    found = cover(sparse.csr_array(matrix != 0), modes, symmetric, np.inf)
    assert {part.forward for part in found.parts} <= set(modes)
    compressed = [
        (np.arange(part.products)[:, None] == part.colours) @ (matrix.T if part.forward else matrix)
        for part in found.parts
    ]
    read = [compressed[p][c, s] for p, c, s in zip(*found.locate(*matrix.nonzero()), strict=True)]
    close(read, matrix[matrix != 0])
