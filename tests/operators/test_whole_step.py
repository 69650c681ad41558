"""The planner counts the backward pass of a step, and recomputes only what the budget demands."""

import re
from functools import partial

import jax
import pytest
import torch
from kits import JAX, TORCH
from oracles import close
from subprocesses import python
from torch import nn

import derivant as dv
from benchmarks import stencil
from benchmarks.ordinary import cases, jax_ways, torch_ways

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the costs are those of a CPU")


@pytest.mark.parametrize("ways", [torch_ways, jax_ways], ids=["torch", "jax"])
def test_a_classifier_takes_the_loop_over_rows_with_its_graph_kept(ways):
    with jax.enable_x64(False):
        plan = ways.Problem(cases.NAMED["cnn-penalty"]).plan(memory="3GB")
    assert (plan.route, plan.chunks) == ("loop", [{"rows": (1, 10)}])
    assert "an outer gradient keeps each chunk" in plan.notes


@pytest.mark.parametrize("mixed", [False, True])
def test_the_colours_of_a_stencil_are_one_chunk_in_jax(mixed):
    """XLA fuses a pass under `vmap` too, and a loop over colours takes several times as long."""

    def f(state):
        species = stencil.brusselator(state).reshape(2, -1)
        return jax.numpy.array([[2.0, 1.0], [1.0, 3.0]]) @ species if mixed else species

    with jax.enable_x64(False):
        plan = dv.jacobian(f, stencil.point(stencil.SIDE), memory="3GB").plan("sparse")
    assert plan.route == "colour"
    assert not any(plan.chunks)


@pytest.mark.parametrize("quantity", ["penalty", "probe"])
def test_a_step_does_the_work_of_the_plain_way_in_torch(quantity):
    task = torch_ways.Problem(cases.NAMED[f"cnn-{quantity}"])
    ours, plain = task.ours(memory="3GB"), next(iter(task.plain_ways().values()))
    ours()
    kernels = []
    for work in ours, plain:
        with torch.profiler.profile() as profile:
            work()
        kernels.append(
            sum(event.name.startswith("aten::convolution") for event in profile.events())
        )
    assert 0 < kernels[0] <= kernels[1]
    if quantity == "penalty":
        close(TORCH.flat(ours()), TORCH.flat(plain()), 1e-4)


@pytest.mark.parametrize("route", ["stream", "loop"])
def test_chunks_are_recomputed_only_if_the_budget_demands_it(kit, route):
    weights, apply = kit.mlp(32, 256, 256, 32, dtype="float32")
    x, plans = kit.random(256, 32, dtype="float32"), {}

    def penalty(memory, weights):
        J = dv.jacobian(partial(apply, weights), x, batched=True, memory=memory)
        plans[memory] = J.plan(route=route)
        return J.squared_norm(route=route).mean()

    roomy, tight = (kit.grad(partial(penalty, memory), weights) for memory in ("1GB", "12MB"))
    close(kit.flat(tight), kit.flat(roomy), 1e-4)
    assert "an outer gradient keeps each chunk" in plans["1GB"].notes
    assert "an outer gradient recomputes each chunk" in plans["12MB"].notes
    assert plans["12MB"].peak_bytes <= 12e6


def test_convolutions_in_the_gradient_of_a_loop_have_channels_last_in_jax():
    """Inside a loop, XLA is ten times slower in any other layout."""
    x, w = JAX.random(2, 3, 6, 6), JAX.random(3, 3, 3, 3)
    convolve = partial(jax.lax.conv, window_strides=(1, 1), padding="SAME")

    def penalty(w):
        f = lambda x: jax.numpy.tanh(convolve(convolve(x, w) ** 2, w))
        return dv.jacobian(f, x, batched=True, memory="200kB").squared_norm(route="loop").sum()

    program = str(jax.make_jaxpr(jax.grad(penalty))(w))
    layouts = re.findall(r"ConvDimensionNumbers\((.*)\)", program[program.index("scan[") :])
    last = "lhs_spec=(0, 3, 1, 2), rhs_spec=(3, 2, 0, 1), out_spec=(0, 3, 1, 2)"
    assert layouts.count(last) >= 6
    matrices = lambda w: jax.vmap(
        jax.jacrev(lambda x: jax.numpy.tanh(convolve(convolve(x[None], w) ** 2, w)))
    )(x)
    close(jax.grad(penalty)(w), jax.grad(lambda w: (matrices(w) ** 2).sum())(w))


def test_the_default_budget_does_not_refuse_a_large_model_in_torch(monkeypatch):
    model, x = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 2)), torch.randn(4, 300)
    with pytest.raises(dv.MemoryBudgetError):
        dv.jacobian(model, x, batched=True, memory="200kB").squared_norm()
    monkeypatch.setattr("derivant._operators.subject.default_budget", lambda device: 200_000)
    dv.jacobian(model, x, batched=True).squared_norm().sum().backward()


RESIDENT = """
import re, resource, torch, derivant as dv
from torch import nn
from torch.utils.checkpoint import checkpoint

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
{setup}
work(small, None)
f(x).sum().backward()
before, memory = peak(), 32_000_000
try:
    work(x, memory)
except dv.MemoryBudgetError as error:
    print(peak() - before, memory)
    memory = float(re.search('memory="(.*) MB"', str(error))[1]) * 1e6
    work(x, int(memory))
print(peak() - before, memory)
"""
FOURIER = """
f = lambda x: torch.fft.irfft(torch.fft.rfft(x).roll(1)).tanh()
small, x = (torch.randn(n, requires_grad=True) for n in (64, 4096))
def work(x, memory):
    dv.jacobian(f, x, memory=memory).squared_norm(route={route}).backward()
"""
CHECKPOINTED = """
blocks = [nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 8)) for _ in range(8)]
def f(x):
    for block in blocks:
        x = x + checkpoint(block, x, use_reentrant=False)
    return x
small, x = torch.randn(2, 8), torch.randn(256, 8)
def work(x, memory):
    with torch.set_grad_enabled({trains}):
        total = dv.jacobian(f, x, batched=True, memory=memory).trace().sum()
    if total.requires_grad:
        total.backward()
"""


@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(FOURIER.format(route=None), id="many chunks"),
        pytest.param(FOURIER.format(route="'loop'"), id="many chunks, each with a graph"),
        pytest.param(CHECKPOINTED.format(trains=False), id="checkpoints"),
        pytest.param(CHECKPOINTED.format(trains=True), id="checkpoints, in a step"),
    ],
)
def test_resident_memory_of_a_fresh_process_in_torch(setup):
    """It stays within the budget, or raises with a budget that it stays within."""
    for line in python(RESIDENT.format(setup=setup)).splitlines():
        growth, budget = map(float, line.split())
        assert growth <= budget


def test_resident_memory_of_a_fresh_process_in_jax():
    code = """
import resource, jax, jax.numpy as jnp, derivant as dv
f = lambda x: jnp.tanh(jnp.fft.irfft(jnp.roll(jnp.fft.rfft(x), 1)))
x = jnp.linspace(0, 1, 8192)
norm = lambda x: dv.jacobian(f, x, memory="64MB").squared_norm()
step = jax.jit(jax.grad(norm)).lower(x).compile()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
step(x).block_until_ready()
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024)
"""
    assert float(python(code)) <= 64e6
