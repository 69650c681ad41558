"""Never stale, and no side effects of ours."""

import gc
import weakref

import jax
import numpy as np
import pytest
import torch
from kits import JAX, TORCH, random
from oracles import close
from torch import nn

import derivant as dv
from derivant._backends import owners


def test_closure_values_are_read_at_each_call(kit):
    state = {}
    f = lambda x: kit.xp.sin(x @ state["w"]) * state["scale"]
    structures = set()
    for seed, scale in enumerate([2.0, 3.5, -1.0]):
        state.update(w=kit.random(3, 3, seed=seed), scale=scale)
        J = dv.jacobian(f, kit.random(3))
        close(kit.numpy(J.dense()), kit.jacobian(f, kit.random(3)))
        structures.add(id(J._matrix.structure))
    assert len(structures) == 1


def test_a_constant_inside_a_scan_is_not_stale():
    for scale in 2.0, 3.0:
        f = lambda x, s=scale: jax.lax.scan(lambda h, _: (h * s, None), x, length=2)[0]
        close(dv.jacobian(f, JAX.random(2)).diagonal(), [scale**2] * 2)


def test_an_eager_jax_call_compiles_nothing_new():
    weights, apply = JAX.mlp(8, 4, 8, activation=jax.nn.relu)
    call = lambda x: dv.jacobian(lambda x: apply(weights, x), x, batched=True).squared_norm()
    x, other = JAX.random(3, 8), JAX.random(3, 8, seed=1)
    with owners(x)[0].compile_counter() as compiles:
        call(x)
        first = compiles()
        call(other)
        assert compiles() == first > 0


def test_module_modes_are_read_at_each_call():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Dropout(1.0)), torch.randn(3)
    assert dv.jacobian(model, x).squared_norm() == 0
    close(TORCH.numpy(dv.jacobian(model.eval(), x).dense()), TORCH.numpy(model[0].weight), 1e-6)


@pytest.mark.parametrize(
    "changed", ["weight", "bias", "x", "value", "optimiser", "fused optimiser", "data", "new data"]
)
def test_members_raise_after_an_in_place_change(changed):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)
    J = dv.jacobian(model, x, batched=True)
    blocks = J.columns()
    if "optimiser" in changed:
        model(x).sum().backward()
        torch.optim.Adam(model.parameters(), fused="fused" in changed).step()
    elif changed == "data":
        model[0].weight.data.mul_(2)
    elif changed == "new data":
        model[0].weight.data = torch.randn(3, 3)
    else:
        with torch.no_grad():
            {"weight": model[0].weight, "bias": model[0].bias, "x": x, "value": J.value}[
                changed
            ].add_(1)
    for member in J.squared_norm, J.T.dense, lambda: J @ x, lambda: next(blocks):
        with pytest.raises(RuntimeError, match=r"changed in place(.|\n)*dv\.jacobian again"):
            member()


@pytest.mark.parametrize("route", ["stream", "contract", "loop"])
def test_f_runs_once(kit, route):
    calls = []

    def f(x):
        calls.append(1)
        return kit.xp.sin(x)

    J = dv.jacobian(f, kit.random(40), memory="8kB")
    J.squared_norm(route=route), J @ J.value, J.T @ J.value
    assert len(calls) == 1


@pytest.mark.parametrize("route", ["stream", "contract", "loop"])
def test_one_dropout_mask_serves_every_column(route):
    x, dropout = torch.ones(2, 50), nn.Dropout(0.5)
    torch.manual_seed(1)
    wanted, following = dropout(x), torch.rand(3)
    torch.manual_seed(1)
    J = dv.jacobian(dropout, x, batched=True, memory="20kB")
    assert torch.equal(J.value, wanted)
    assert torch.equal(J.diagonal(route=route), wanted)
    assert torch.equal(torch.rand(3), following)


def test_running_statistics_are_updated_once():
    ours, theirs, x = nn.BatchNorm1d(3).double(), nn.BatchNorm1d(3).double(), TORCH.random(4, 3)
    J, matrix = dv.jacobian(ours, x), TORCH.jacobian(theirs, x)
    for route in "stream", "contract", "loop":
        close(TORCH.numpy(J.dense(route=route)), matrix)
    assert ours.num_batches_tracked == 1
    assert torch.equal(ours.running_mean, theirs.running_mean)


def test_inputs_and_grads_are_left_alone():
    layer, x = nn.Linear(3, 3).double(), TORCH.random(2, 3).requires_grad_()
    J = dv.jacobian(lambda x: layer(x.mul_(2)), x, batched=True)
    J.squared_norm(), J.trace(route="loop")
    close(TORCH.numpy(x), random(2, 3))
    assert x.grad is None
    assert layer.weight.grad is None


def test_no_mode_is_left_behind_when_f_raises():
    def f(x):
        raise KeyboardInterrupt

    before = len(torch.overrides._get_current_function_mode_stack())
    with torch.no_grad():
        with pytest.raises(KeyboardInterrupt):
            dv.jacobian(f, torch.ones(2))
        assert not torch.is_grad_enabled()
    assert len(torch.overrides._get_current_function_mode_stack()) == before
    assert torch._C._len_torch_dispatch_stack() == 0


def test_nothing_keeps_the_model_or_its_activations():
    model, x = nn.Sequential(nn.Linear(3, 7), nn.Tanh()), torch.randn(2, 3)
    dv.jacobian(model, x)  # imports and caches have their own cycles
    gc.collect()
    gc.disable()
    try:
        J = dv.jacobian(model, x, batched=True)
        J.squared_norm(), J.plan()
        alive = [
            weakref.ref(item) for item in (model, model[0].weight, *J._matrix.linearization.slots)
        ]
        del J, model
        assert [item() for item in alive] == [None] * len(alive)
    finally:
        gc.enable()


def test_jax_traces_do_not_leak():
    weights, apply = JAX.mlp(5, 4, 5)
    norm = lambda w, x: dv.jacobian(lambda x: apply(w, x), x, batched=True).squared_norm(
        route="contract"
    )
    with jax.checking_leaks():
        assert np.all(jax.jit(norm)(weights, JAX.random(3, 5)) > 0)
