"""Estimates with standard errors, and the SciPy operator."""

import jax
import numpy as np
import pytest
import torch
from kits import JAX, TORCH, random
from oracles import close, expected
from scipy.sparse.linalg import cg, eigsh, svds

import derivant as dv
from derivant._operators.tasks import Kind

KINDS = {"squared_norm": Kind.NORM, "trace": Kind.TRACE, "diagonal": Kind.DIAGONAL}
SIZE, COPIES = 40, 600
ROTATION = np.linalg.qr(random(SIZE, SIZE))[0]
MATRICES = {
    "flat": random(SIZE, SIZE),
    "decaying": ROTATION * np.arange(1, SIZE + 1.0) ** -2 @ ROTATION.T,
    "nearly diagonal": np.diag(np.arange(1.0, SIZE + 1)) + 0.01 * random(SIZE, SIZE),
    "complex": random(SIZE, SIZE) + 1j * random(SIZE, SIZE, seed=1),
}


def copies(kit, matrix):
    """One matrix for many samples, each of which is an independent trial."""
    real, imag = kit.array(matrix.real.T), kit.array(matrix.imag.T)
    f = lambda x: x @ real + 1j * (x @ imag) if np.iscomplexobj(matrix) else x @ real
    return dv.jacobian(f, kit.random(COPIES, SIZE), batched=True)


@pytest.mark.parametrize(
    ("kit", "name", "quantity"),
    [(TORCH, name, quantity) for name in MATRICES for quantity in KINDS]
    + [(JAX, *case) for case in zip(["decaying", "flat", "complex"], KINDS, strict=True)],
)
def test_estimates_are_unbiased_and_their_errors_honest(kit, name, quantity):
    J = copies(kit, MATRICES[name])
    value, stderr = map(kit.numpy, J.estimate(quantity, probes=32, seed=0))
    error = value - expected(KINDS[quantity], MATRICES[name])
    spread = np.sqrt((abs(error) ** 2).mean(0))
    assert (abs(error.mean(0)) < 4 * spread / COPIES**0.5).all()
    assert 0.91 < (abs(error) < 2.04 * stderr).mean() < 0.995
    assert 0.9 < np.sqrt((abs(error / stderr) ** 2).mean()) < 1.2


@pytest.mark.parametrize(
    ("name", "gain"), [("decaying", 10), ("flat", 0.9), ("nearly diagonal", 0.9)]
)
def test_deflation_reduces_the_variance_only_where_it_helps(name, gain):
    matrix = MATRICES[name]
    both = (matrix + matrix.T) / 2
    plain = np.sqrt(2 * ((both**2).sum() - (np.diag(both) ** 2).sum()) / 32)
    value = TORCH.numpy(copies(TORCH, matrix).estimate("trace", probes=32, seed=1).value)
    assert 0.6745 * plain / np.median(abs(value - np.trace(matrix))) > gain


def test_results_do_not_depend_on_the_chunks(kit):
    weights, apply = kit.mlp(12, 300, 12)
    f, x = lambda x: apply(weights, x), kit.random(3, 12)
    whole, chunked = (
        dv.jacobian(f, x, batched=True, memory=memory).estimate("diagonal", probes=21, seed=3)
        for memory in (None, 80_000)
    )
    close(kit.flat(tuple(chunked)), kit.flat(tuple(whole)))


def test_one_probe_has_no_standard_error_and_seeds_matter(kit):
    J = dv.jacobian(lambda x: x @ kit.random(9, 9), kit.random(9))
    first, again, other = (J.estimate("trace", probes=1, seed=seed) for seed in (0, 0, 2**40))
    assert np.isnan(float(first.stderr))
    assert float(first.value) == float(again.value) != float(other.value)


def test_the_gradient_is_unbiased(kit):
    x, w = kit.random(COPIES, SIZE), kit.array(MATRICES["decaying"])
    loss = lambda w: dv.jacobian(lambda x: x @ w, x, batched=True).estimate("squared_norm", seed=0)
    close(kit.numpy(kit.grad(lambda w: loss(w).value.mean(), w)), 2 * MATRICES["decaying"], 0.01)


def test_a_traced_key():
    w = JAX.random(8, 8)
    run = lambda key: dv.jacobian(lambda x: x @ w, w[0]).estimate("trace", probes=4, seed=key).value
    keys = jax.random.split(jax.random.key(0), 3)
    found = jax.jit(jax.vmap(run))(keys)
    close(found[1], run(jax.random.key_data(keys[1])))
    assert len(set(found.tolist())) == 3


def test_a_generator_advances_and_the_global_state_does_not():
    J, state = dv.jacobian(torch.nn.Linear(8, 8), torch.ones(8)), torch.get_rng_state()
    generator = torch.Generator().manual_seed(0)
    first, second = (J.estimate("trace", probes=4, seed=generator).value for _ in range(2))
    assert first != second
    assert first == J.estimate("trace", probes=4, seed=generator.manual_seed(0)).value
    assert torch.equal(state, torch.get_rng_state())


def test_a_nonlinear_backward_gets_the_exact_value(kit):
    f = kit.custom(lambda x: x * 1, lambda x, u: (u * u,))
    found = dv.jacobian(f, kit.random(5)).estimate("trace", seed=0)
    assert (float(found.value), float(found.stderr)) == (5, 0)


@pytest.mark.parametrize(
    ("quantity", "options", "error", "message"),
    [
        ("determinant", {}, ValueError, "unknown quantity 'determinant'"),
        ("trace", {}, ValueError, "needs a square Jacobian"),
        ("squared_norm", {"probes": 0}, ValueError, "probes is 0"),
        ("squared_norm", {"probes": 2.5}, TypeError, "probes is 2.5"),
        ("squared_norm", {"seed": None}, TypeError, "seed is None"),
        ("squared_norm", {"seed": -1}, ValueError, "seed is -1"),
    ],
)
def test_bad_input(kit, quantity, options, error, message):
    J = dv.jacobian(lambda x: x[1:], kit.random(4))
    with pytest.raises(error, match=rf"(?s){message}.*test_estimate\.py:\d+"):
        J.estimate(quantity, **{"seed": 0} | options)


def test_scipy_solvers(kit):
    weights, apply = kit.mlp(9, 20, 7)
    f, x = lambda x: apply(weights, x), kit.random(9)
    found = svds(dv.jacobian(f, x).as_linear_operator(), 2, return_singular_vectors=False)
    close(np.sort(found), np.linalg.svd(kit.jacobian(f, x))[1][1::-1], 1e-8)
    H = dv.hessian(lambda x: (f(x) ** 2).sum() + 20 * (x * x).sum(), x)
    matrix, operator = kit.numpy(H.dense()), H.as_linear_operator()
    close(eigsh(operator, 1)[0], np.linalg.eigvalsh(matrix)[-1:], 1e-8)
    close(matrix @ cg(operator, np.ones(9), rtol=1e-12)[0], np.ones(9), 1e-9)


def test_a_complex_batch_is_block_diagonal(kit):
    f, x = (
        lambda p: kit.xp.exp(1j * p["a"]) * p["b"],
        {"a": kit.random(2, 3), "b": kit.random(2, 1)},
    )
    blocks, operator = (
        kit.jacobian(f, x, True),
        dv.jacobian(f, x, batched=True).H.as_linear_operator(),
    )
    matrix = np.block([[blocks[0], 0 * blocks[0]], [0 * blocks[1], blocks[1]]]).conj().T
    close(operator @ (1j * np.eye(6)), 1j * matrix)
    close(operator.H @ np.eye(8), matrix.conj().T)
