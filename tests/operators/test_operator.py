"""The members of `dv.jacobian`, against closed forms and plain reverse mode."""

import jax
import numpy as np
import pytest
import torch
from kits import JAX, TORCH, random
from oracles import check_candidates, check_members, check_products, close, differences

import derivant as dv
from derivant._operators.tasks import Kind

ROUTES = ["stream", "contract", "loop"]


def test_closed_form(kit):
    A, B, x = random(4, 3), random(3, 5), random(2, 4)
    a, b = kit.array(A), kit.array(B)
    J = dv.jacobian(lambda x: kit.xp.tanh(x @ a) @ b, kit.array(x), batched=True)
    matrix = np.einsum("hm,bh,nh->bmn", B, 1 - np.tanh(x @ A) ** 2, A)
    close(kit.numpy(J.value), np.tanh(x @ A) @ B)
    assert J.aux is None
    check_members(kit, J, matrix)


def test_float64_differences(kit):
    weights, apply = kit.mlp(3, 4, 3)
    f = lambda x: kit.xp.cumsum(apply(weights, x), 0) * x
    matrix = differences(lambda x: kit.numpy(f(kit.array(x))), random(3))
    check_members(kit, dv.jacobian(f, kit.random(3)), matrix, tolerance=1e-8)


def tree_problem(kit, complex_output=False):
    """Square, with leaves that do not line up, and leaves that are not floating."""
    w, xp = kit.random(3, 4), kit.xp
    x = {
        "a": kit.random(2, 3),
        "b": [kit.array([[1], [0]]), kit.random(2, 1, 2)],
        "c": kit.random(2),
    }

    def f(x):
        h = xp.tanh(x["a"] @ w) * x["b"][0] + x["b"][1].sum((1, 2))[:, None]
        return [xp.exp(1j * h) if complex_output else h, x["b"][0] + 1, xp.sin(x["b"][1][:, 0])]

    return f, x


@pytest.mark.parametrize("complex_output", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_pytrees(kit, batched, complex_output):
    f, x = tree_problem(kit, complex_output)
    J, matrix = dv.jacobian(f, x, batched=batched), kit.jacobian(f, x, batched)
    check_members(kit, J, matrix)
    check_products(kit, J, matrix, x)
    close(kit.numpy(J.value[1]), [[2], [1]])
    norms = J.squared_norm(per="input")
    assert norms["b"][0] is None
    assert norms["b"][1].shape == (2, 1, 2)
    assert kit.dtype(norms["a"]) == "float64"


@pytest.mark.parametrize("kind", [Kind.DIAGONAL, Kind.CENTRED_GRAM, Kind.ROW_NORMS])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("complex_output", [False, True])
def test_every_candidate_on_pytrees(kind, batched, complex_output):
    f, x = tree_problem(TORCH, complex_output)
    J, matrix = dv.jacobian(f, x, batched=batched), TORCH.jacobian(f, x, batched)
    check_candidates(TORCH, J, matrix, kind, chunked=True)
    check_candidates(TORCH, J.T, matrix.swapaxes(-1, -2), kind, chunked=True)


def test_only_h_conjugates(kit):
    w = kit.random(3, 2)
    f, x = lambda x: kit.xp.exp(1j * x) @ (w + 0j), kit.random(3)
    J, matrix = dv.jacobian(f, x), (1j * np.exp(1j * random(3)) * random(3, 2).T)
    u = random(2) + 1j * random(2, seed=1)
    for operator, dense in (
        (J.T, matrix.T),
        (J.H, matrix.conj().T),
        (J.H.T, matrix.conj()),
        (J.H.H, matrix),
    ):
        check_members(kit, operator, dense, [Kind.DENSE, Kind.GRAM, Kind.ROW_NORMS])
        v = u if dense.shape[1] == 2 else random(3) * (1 + 2j)
        close(kit.numpy(operator @ kit.array(v)), dense @ v)


def test_blocks_have_the_frameworks_layout(kit):
    f = lambda x: {"p": kit.xp.sin(x[0]) * x[1], "q": (x[0] ** 2).sum()}
    x = kit.random(2, 3), kit.random(3)
    theirs = (jax.jacobian if kit is JAX else torch.func.jacrev)(f)(x)
    kit.map(lambda a, b: close(kit.numpy(a), kit.numpy(b)), dv.jacobian(f, x).blocks(), theirs)


def test_batched_blocks(kit):
    x = kit.random(2, 3, 2)
    blocks = dv.jacobian(lambda x: (x**2).sum(2), x, batched=True).blocks()
    close(kit.numpy(blocks), np.einsum("ij,bjk->bijk", np.eye(3), 2 * random(2, 3, 2)))


@pytest.mark.parametrize("route", ["stream", "loop"])
@pytest.mark.parametrize("transposed", [False, True])
def test_columns_tile_the_matrix(kit, route, transposed):
    weights, apply = kit.mlp(30, 3, 40)
    f, x = (
        lambda x: (apply(weights, x[0]), x[1] * x[0][:, :2]),
        (kit.random(2, 30), kit.random(2, 2)),
    )
    J, matrix = dv.jacobian(f, x, batched=True, memory="40kB"), kit.jacobian(f, x, True)
    J, matrix = (J.T, matrix.swapaxes(1, 2)) if transposed else (J, matrix)
    end, count = 0, 0
    for where, block in J.columns(route=route):
        assert where.start == end
        close(kit.numpy(block), matrix[..., where])
        end, count = where.stop, count + 1
    assert end == matrix.shape[-1]
    assert count > 2


def test_aux_may_hold_anything(kit):
    J = dv.jacobian(lambda x: (2 * x, {"name": "a", "sum": x.sum()}), kit.random(3), has_aux=True)
    assert J.aux["name"] == "a"
    close(kit.numpy(J.aux["sum"]), random(3).sum())
    close(kit.numpy(J.trace()), 6.0)


@pytest.mark.parametrize("route", ROUTES)
def test_scalars(kit, route):
    J = dv.jacobian(kit.xp.sin, kit.array(0.5, "float64"))
    check_members(kit, J, np.cos([[0.5]]), route=route, kinds=[Kind.NORM, Kind.TRACE, Kind.DENSE])
    assert J.diagonal().shape == J.blocks().shape == (J @ 1.0).shape == ()


@pytest.mark.parametrize("route", ROUTES)
def test_a_batch_of_scalars_and_a_batch_of_one(kit, route):
    close(
        kit.numpy(dv.jacobian(kit.xp.sin, kit.random(4), batched=True).trace(route=route)),
        np.cos(random(4)),
    )
    J = dv.jacobian(lambda x: x - x.mean(0) + x**2, kit.random(1, 3), batched=True)
    close(kit.numpy(J.diagonal(route=route)), 2 * random(1, 3))


def test_an_empty_batch(kit):
    weights, apply = kit.mlp(3, 4, 3)
    x = kit.random(0, 3)
    J = dv.jacobian(lambda x: apply(weights, x), x, batched=True)
    assert J.shape == J.dense().shape == J.gram(center=True).shape == J.blocks().shape == (0, 3, 3)
    assert J.squared_norm().shape == J.trace().shape == (0,)
    assert (J @ x).shape == (J.T @ x).shape == J.diagonal().shape == (0, 3)
    assert [block.shape for _, block in J.columns()] == [(0, 3, 3)]
    assert "nothing to compute" in str(J.plan())


def test_empty_leaves(kit):
    f = lambda x: (kit.xp.concatenate([x[0], x[1]]) ** 2, x[0])
    J = dv.jacobian(f, (kit.random(0), kit.random(2)))
    check_members(kit, J, np.diag(2 * random(2)))
    close(kit.flat(J @ (kit.random(0), kit.random(2))), 2 * random(2) ** 2)


@pytest.mark.parametrize("route", ROUTES)
def test_constant_and_identity_functions(kit, route):
    x, c, kinds = (
        kit.random(2, 3),
        kit.random(2, 3, seed=1),
        [Kind.NORM, Kind.TRACE, Kind.GRAM, Kind.DENSE],
    )
    check_members(
        kit, dv.jacobian(lambda x: c, x, batched=True), np.zeros((2, 3, 3)), kinds, route=route
    )
    check_members(kit, dv.jacobian(lambda x: x, x), np.eye(6), kinds, route=route)


def test_closure_uses_of_x_are_constants(kit):
    x = kit.random(3)
    x = x.requires_grad_() if kit is TORCH else x
    close(kit.numpy(dv.jacobian(lambda z: z * x, x).diagonal()), random(3))


def test_numpy_arguments_take_the_framework_of_f(kit):
    weights, apply = kit.mlp(3, 4, 2)
    J = dv.jacobian(lambda x: apply(weights, x), random(3))
    assert kit.is_floating(J.value)
    close(
        kit.numpy(J @ random(3)),
        kit.jacobian(lambda x: apply(weights, x), kit.random(3)) @ random(3),
    )
    close(kit.numpy(dv.jacobian(kit.xp.sin, 0.5).trace()), np.cos(0.5), 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("route", ROUTES)
def test_half_precision_accumulates_in_float32(kit, dtype, route):
    w = kit.array(np.full((40, 40), 16.0), dtype)
    J = dv.jacobian(lambda x: x @ w, kit.random(2, 40, dtype=dtype), batched=True)
    norm = J.squared_norm(route=route)
    assert (kit.dtype(J.value), kit.dtype(norm)) == (dtype, "float32")
    close(kit.numpy(norm), [1600 * 256] * 2, 1e-6)
