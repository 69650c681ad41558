"""A warm call waits for the device at most once, and its tests still act."""

import pytest
import torch
from constructs import CATALOGUE, build, energy
from kits import TORCH
from oracles import close
from stand_in import DEVICE, reads_in
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch_catalogue import NO_SECOND_DERIVATIVE, NONLINEAR

import derivant as dv

pytestmark = pytest.mark.filterwarnings("ignore:derivant", "error:derivant.*the plain way")

READ_BY_THEMSELVES = {"item and branch", "numpy and tolist", "numpy backward", "branching hook"}
READ_BY_THEMSELVES |= {"boolean mask", "det and slogdet", "solve"}
"""Their own code, or PyTorch's kernels for them, read values."""


def warm_reads(call):
    call()
    return reads_in(call)


def on_device(name):
    return [part.to(DEVICE) for part in build(name, torch.float64)]


@pytest.mark.parametrize("name", sorted(CATALOGUE.keys() - READ_BY_THEMSELVES - NONLINEAR))
def test_each_call_reads_at_most_one_value(name):
    model, x = on_device(name)
    J = dv.jacobian(model, x, batched=True)
    mapped = lambda f: dv.ragged.map(lambda x: (y := f(x), y.real > 0), [x] * 256)
    calls = {
        "jacobian": lambda: dv.jacobian(model, x, batched=True),
        "norm": J.squared_norm,
        "dense": J.dense,
        "centred gram": lambda: J.gram(center=True),
        "product": lambda: J @ x,
        "transposed product": lambda: J.T @ J.value,
        "estimate": lambda: J.estimate("squared_norm", probes=4, seed=0),
        "map": lambda: mapped(lambda x: model(x).detach()),
    }
    if name not in NO_SECOND_DERIVATIVE:
        H = dv.hessian(energy(model), x, batched=True)
        calls["hessian"] = lambda: dv.hessian(energy(model), x, batched=True)
        calls["trace"] = H.trace
        calls["laplacian"] = lambda: dv.laplacian(
            lambda x: model(x).flatten(1)[:, :2], x, batched=True
        )
    reads = {key: warm_reads(call) for key, call in calls.items()}
    assert max(reads.values()) <= 1, str(reads)
    # With a gradient, its one batch is also tested for a NaN that would reach the other items.
    assert warm_reads(lambda: mapped(model)) <= 2


@pytest.mark.parametrize("memory", [None, "20kB"])
def test_a_whole_training_step_reads_one(memory):
    model = nn.Sequential(nn.Linear(20, 8), nn.GELU(), nn.Linear(8, 20)).to(DEVICE)
    f, x = lambda x: model(x)[:, 0], torch.randn(16, 20).to(DEVICE)
    penalties = [
        lambda: dv.jacobian(model, x, batched=True, memory=memory).squared_norm(),
        lambda: dv.hessian(f, x, batched=True, memory=memory).trace(),
        lambda: dv.laplacian(f, x, batched=True, memory=memory).laplacian,
        lambda: dv.partials(f, x, [dv.D(0) ** 2], batched=True, memory=memory)[0],
    ]
    assert all(warm_reads(lambda p=p: p().sum().backward()) <= 1 for p in penalties)
    traced = dv.simplify(lambda: [penalty() for penalty in penalties])
    assert warm_reads(lambda: sum(traced()).sum().backward()) <= 1
    simplified, slope = dv.simplify(model), dv.derivative(torch.tanh, 3)
    assert warm_reads(lambda: slope(simplified(x)).sum().backward()) == 0


def test_indices_are_compared_on_the_device():
    x, order = TORCH.random(300).to(DEVICE), torch.randperm(300).to(DEVICE)
    f = lambda v: v[order].sin() * v + v[order.flip(0)]
    dense = lambda: dv.jacobian(f, x).dense(route="colour")
    assert warm_reads(dense) == 1
    order.copy_(order.roll(1))
    close(TORCH.numpy(dense()), TORCH.numpy(dv.jacobian(f, x).dense(route="loop")))


def test_a_test_that_fails_is_acted_on_and_f_runs_once():
    x, calls = TORCH.random(4, 3).to(DEVICE), []
    with pytest.raises(dv.CoupledBatchError):
        dv.jacobian(lambda x: calls.append(1) or x - x.mean(0), x, batched=True)
    assert calls == [1]

    def unseen(x, u):
        """It writes as an extension's kernel does, where no mode sees it."""
        gradient = torch.zeros_like(u)
        with _disable_current_modes():
            gradient.data.copy_(3 * u)
        return (gradient,)

    close(TORCH.numpy(dv.jacobian(TORCH.custom(torch.sin, unseen), x[0]).trace()), 9)


def test_a_write_that_counts_no_version_is_noticed():
    model = nn.Sequential(nn.Linear(30, 4), nn.Tanh(), nn.Linear(4, 30)).to(DEVICE)
    J = dv.jacobian(model, torch.randn(2, 30).to(DEVICE), batched=True)
    model[0].weight.data.mul_(2)
    for call in J.squared_norm, lambda: next(J.columns()):
        with pytest.raises(dv.DerivantError, match="changed in place"):
            call()


def test_a_spectral_norm_reads_once_for_each_cycle_of_steps():
    x = torch.randn(4, 40).to(DEVICE)
    few, many = (nn.Sequential(nn.Linear(40, n), nn.ReLU()).to(DEVICE) for n in (10, 50))
    direct, lanczos = (dv.jacobian(f, x, batched=True) for f in (few, many))
    for J in direct, lanczos:
        close(
            TORCH.numpy(J.spectral_norm()),
            torch.linalg.svdvals(J.dense().detach().cpu())[:, 0],
            1e-5,
        )
    assert warm_reads(direct.spectral_norm) <= 2
    assert warm_reads(lanczos.spectral_norm) <= 14
