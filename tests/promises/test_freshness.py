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
from torch.utils.checkpoint import checkpoint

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


def _fused_step(state):
    state["leaf"].grad = torch.ones_like(state["leaf"])
    torch.optim.Adam([state["leaf"]], fused=True).step()


WRITES = {
    "fused optimiser on a plain leaf": _fused_step,
    "one entry": lambda state: state["layer"].weight.data[13, 7].add_(1e-6),
    "two entries swapped": lambda state: state["leaf"].data[:2].copy_(state["leaf"].flip(0)[-2:]),
    "running statistics": lambda state: state["norm"].train()(torch.randn(4, 20)),
    "NumPy": lambda state: state["host"].__setitem__(3, 5.0),
    "result": lambda state: state["J"].value.data.zero_(),
}


@pytest.mark.parametrize("write", WRITES)
def test_writes_that_no_version_shows(write):
    state = {"layer": nn.Linear(20, 20), "norm": nn.BatchNorm1d(20).eval()}
    state |= {"leaf": torch.randn(20).requires_grad_(), "host": np.ones(20, "float32")}
    scale = torch.from_numpy(state["host"])
    f = lambda x: (state["norm"](state["layer"](x)) * state["leaf"] * scale).tanh()
    state["J"] = J = dv.jacobian(f, torch.randn(2, 20), batched=True)
    J.trace()
    WRITES[write](state)
    with pytest.raises(dv.DerivantError, match="changed in place"):
        J.trace()


def test_a_checkpoint_reads_what_no_slot_shows():
    layer, x = nn.Linear(3, 3), torch.randn(3)
    J = dv.jacobian(lambda x: checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False), x)
    layer.bias.data += 1
    with pytest.raises(dv.DerivantError, match="changed in place"):
        J.dense(route="loop")


def test_an_operator_outlives_the_statistics_that_it_only_wrote_to():
    norm, x = nn.BatchNorm1d(3).double(), TORCH.random(4, 3)
    J, address = dv.jacobian(norm, x), norm.weight.data_ptr()
    close(TORCH.numpy(J.dense()), TORCH.jacobian(norm, x))
    norm.weight.data.mul_(2)
    assert norm.weight.data_ptr() == address


@pytest.mark.parametrize("operator", [dv.jacobian, dv.hessian])
@pytest.mark.parametrize("convert", [np.asarray, jax.numpy.asarray, jax.device_put])
def test_jax_operators_hold_numpy_arrays_of_their_own(operator, convert):
    spare = np.zeros(40)
    matrix = spare[-spare.ctypes.data % 64 // 8 :][:16].reshape(4, 4)  # JAX would not copy this
    matrix[:] = random(4, 4)
    J = operator(lambda x: jax.numpy.tanh(convert(matrix) @ x).sum()[None], JAX.random(4))
    before = np.array(J.dense())
    matrix *= 2
    close(J.dense(), before)


def test_a_map_reads_rebound_arrays_with_no_new_trace(monkeypatch):
    from derivant._backends.jax.ragged.tracing import JaxTracedFunction

    items, state = [JAX.random(n) for n in range(2, 8)], {"w": JAX.array(1.0)}
    encode = lambda z: (z * state["w"] + state["b"][0]).sum()
    state["b"] = JAX.random(2)
    dv.ragged.map(encode, items[:3])
    state["w"] = JAX.array(2.0)
    close(dv.ragged.map(encode, items), list(map(encode, items)))
    monkeypatch.setattr(JaxTracedFunction, "trace", None)
    state.update(w=JAX.array(3.0), b=JAX.random(2, seed=1))
    remade = type(encode)(encode.__code__, globals(), closure=encode.__closure__)
    close(dv.ragged.map(remade, items), list(map(encode, items)))


def test_a_map_of_a_changing_number_stops_compiling():
    items, counts = [JAX.random(n) for n in range(2, 5)], []
    with (
        owners(items)[0].compile_counter() as compiles,
        pytest.warns(RuntimeWarning, match="`i` keeps changing") as said,
    ):
        for i in range(12):
            f = lambda z: jax.numpy.tanh(z).sum() * 0.99**i  # noqa: B023
            close(dv.ragged.map(f, items), list(map(f, items)))
            counts.append(compiles())
    assert counts[-1] == counts[4] and len(said) == 1


def test_a_map_reads_the_objects_in_its_items():
    class Options:
        gain = 1.0

    options, f = Options(), lambda item: item[0].sum() * item[1].gain
    items = [(JAX.random(n), options) for n in range(2, 8)]
    dv.ragged.map(f, items[:3])
    options.gain = 2.0
    close(dv.ragged.map(f, items), list(map(f, items)))


def test_an_effect_at_one_size_of_a_map():
    seen = []

    def f(x):
        if len(x) == 3:
            seen.append(1)
        return x.sin().cos().sum()

    dv.ragged.map(f, [torch.ones(n) for n in (2, 3, 4)] * 300)
    assert len(seen) == 300


@pytest.mark.parametrize("effect", ["hook", "counter", "print"])
def test_effects_in_a_map_happen_for_each_item(effect, capsys):
    layer, seen, count = nn.Linear(2, 2), [], 0
    if effect == "hook":
        layer.register_forward_hook(lambda *args: seen.append(1))

    def counting(x):
        nonlocal count
        count += 1
        return layer(x).tanh().sum()

    functions = {
        "hook": lambda x: layer(x).tanh().sum(),
        "counter": counting,
        "print": lambda x: print("!") or layer(x).tanh().sum(),
    }
    dv.ragged.map(functions[effect], list(torch.randn(900, 2)))
    assert len(seen) + count + capsys.readouterr().out.count("!") == 900


@pytest.mark.parametrize("bad", [np.nan, 0.0])
def test_an_unused_item_does_not_reach_the_gradient(kit, bad):
    """Its result is NaN, or finite with an infinite slope."""
    values = np.abs(random(300 if kit is TORCH else 6, 2)) + 0.1
    values[2] = bad
    items = list(kit.array(values))

    def loss(w):
        results = dv.ragged.map(lambda z: kit.xp.sqrt(kit.xp.tanh(z * w)).sum(), items)
        return sum(results[:2] + results[3:])

    kept = kit.array(np.delete(values, 2, 0))
    wanted = kit.grad(lambda w: kit.xp.sqrt(kit.xp.tanh(kept * w)).sum(), kit.array(1.5))
    close(kit.numpy(kit.grad(loss, kit.array(1.5))), kit.numpy(wanted))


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
