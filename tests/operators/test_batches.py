"""`batched=True` needs independent samples."""

import re

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from kits import JAX, TORCH, line_of
from oracles import check_members, close
from torch import nn
from torch_catalogue import hooked

import derivant as dv
from derivant._operators.tasks import Kind


def test_training_batch_norm_is_named_with_its_module_and_line():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    f = lambda x: model(x)
    where = rf"batch_norm.* in Sequential\.1 at .*test_batches\.py:{f.__code__.co_firstlineno}\n"
    with pytest.raises(dv.CoupledBatchError, match=where) as caught:
        dv.jacobian(f, torch.randn(4, 3), batched=True)
    assert isinstance(caught.value, ValueError)
    assert "evaluation mode" in str(caught.value)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_flax_batch_norm_is_named(transform):
    module, x = linen.BatchNorm(use_running_average=False), JAX.random(4, 3)
    variables = module.init(jax.random.key(0), x)
    f = lambda x: module.apply(variables, x, mutable=["batch_stats"])[0]
    with pytest.raises(dv.CoupledBatchError, match=r"in BatchNorm at .*test_batches") as caught:
        transform(lambda x: dv.jacobian(f, x, batched=True).trace())(x)
    assert "evaluation mode" in str(caught.value)


def refusal(call, f, x):
    """The first line of the error, and its advice."""
    with pytest.raises(dv.CoupledBatchError) as caught:
        call(f, x, batched=True)
    problem, _, fix = str(caught.value).split("\n")
    return problem, fix


def adaptive_step(xp, y):
    slope = xp.sin(y)
    error_norm = xp.sqrt((slope**2).mean())
    return y + (0.1 + 1e-8 * error_norm) * slope


@pytest.mark.parametrize("call", [dv.jacobian, dv.laplacian])
def test_an_adaptive_step_is_refused_with_its_size_and_source(kit, call):
    f, x = lambda y: adaptive_step(kit.xp, y), kit.random(4, 2)
    problem, fix = refusal(call, f, x)
    y = kit.numpy(x)
    slope = np.sin(y)
    of_norm = slope * np.cos(y) / (y.size * np.sqrt((slope**2).mean()))
    largest = 1e-8 * abs(slope).max() * abs(of_norm).max()
    size = float(re.search(r"about (\S+) times as much as on its own", problem)[1])
    assert largest / 10 < size < largest * 10
    assert "a reduction to one number" in problem
    assert problem.endswith(f"test_batches.py:{line_of(adaptive_step, 2)}")
    assert "step size" in fix and "normalisation" not in fix


def test_while_tracing_the_source_is_named_without_a_size():
    jacobian = lambda f, x, **options: jax.jit(lambda x: dv.jacobian(f, x, **options).trace())(x)
    problem, _ = refusal(jacobian, lambda y: adaptive_step(jnp, y), JAX.random(4, 2))
    assert "not known while tracing" in problem
    assert problem.endswith(f"test_batches.py:{line_of(adaptive_step, 2)}")


def test_a_harmless_doubt_is_not_blamed(kit):
    def f(x):
        y = kit.xp.roll(kit.xp.roll(x, 1, 0) ** 2, -1, 0)
        mean = y.mean(0)
        return y - mean

    problem, _ = refusal(dv.jacobian, f, kit.random(4, 2))
    assert problem.endswith(f"test_batches.py:{line_of(f, 2)}")


def test_batch_norm_in_evaluation_mode_is_not_blamed():
    norm = nn.BatchNorm1d(3).eval()
    problem, fix = refusal(dv.jacobian, lambda x: norm(x) - norm(x).mean(0), torch.randn(4, 3))
    assert "MeanBackward" in problem and "normalisation" not in fix


COUPLED = {
    "mean": lambda xp, x: x - x.mean(0),
    "weak": lambda xp, x: x + 1e-9 * x.sum(0),
    "roll": lambda xp, x: xp.roll(x, 1, 0),
    "cumsum": lambda xp, x: xp.cumsum(x, 0),
    "transpose": lambda xp, x: x.T,
    "pairwise": lambda xp, x: x @ x.T,
    "one pair": lambda xp, x: xp.concatenate([x[:3], x[3:] + x[1:2]]),
    "scrambled": lambda xp, x: x.reshape(2, 8).T.reshape(4, 4),
    "gather": lambda xp, x: xp.sin(x)[np.array([0, 1, 3, 2])],
}


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_samples(kit, name):
    f = lambda x: COUPLED[name](kit.xp, kit.xp.sin(x))
    problem, fix = refusal(dv.jacobian, f, kit.random(4, 4))
    assert "as much as on its own" in problem and "normalisation" not in fix


INDEPENDENT = {
    "stopped mean": lambda kit, x: x - kit.stop_gradient(x.mean(0)),
    "halves": lambda kit, x: kit.xp.concatenate([x[:2] * 2, x[2:] ** 2]),
    "there and back": lambda kit, x: kit.xp.roll(kit.xp.roll(x, 1, 0) ** 2, -1, 0),
    "diagonal mixing": lambda kit, x: kit.array(np.diag([1.0, 2, 3, 4])) @ x,
}


@pytest.mark.filterwarnings("ignore:derivant")
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independence_that_the_graph_may_not_show(kit, name):
    f, x = lambda x: INDEPENDENT[name](kit, kit.xp.sin(x)), kit.random(4, 4)
    check_members(
        kit, dv.jacobian(f, x, batched=True), kit.jacobian(f, x, True), [Kind.NORM, Kind.DENSE]
    )


def test_under_jit_the_numerical_test_runs_with_the_program():
    @jax.jit
    def trace(mixing, x):
        return dv.jacobian(lambda x: mixing @ x, x, batched=True).trace()

    close(trace(2 * jnp.eye(3), JAX.random(3, 2)), [4, 4, 4])
    with pytest.raises(Exception, match="independent samples"):
        trace(jnp.ones((3, 3)), JAX.random(3, 2)).block_until_ready()
        jax.effects_barrier()
    jax._src.dispatch.runtime_tokens.clear()


def test_coupling_behind_a_nonlinear_backward():
    with pytest.raises(dv.CoupledBatchError):
        f = lambda x: hooked(lambda g: g.clamp(-1, 1))(x - x.mean(0))
        dv.jacobian(f, torch.randn(4, 3), batched=True)


def test_a_wrong_guess_about_the_samples_falls_back():
    x, order = TORCH.random(200, 90), torch.arange(200).flip(0)
    f, w = lambda w: torch.tanh(x @ w)[order], TORCH.random(90, 2)
    J = dv.jacobian(f, w)
    assert "keeps the samples apart" in " ".join(J.plan("gram", route="contract").tested)
    with pytest.warns(RuntimeWarning, match="keeps the samples apart"):
        check_members(TORCH, J, TORCH.jacobian(f, w), [Kind.GRAM], route="contract")
