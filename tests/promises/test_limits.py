"""A request that could not end, or could not fit, is refused before the work starts."""

import tracemalloc

import numpy as np
import pytest
from kits import JAX
from oracles import close

import derivant as dv
from derivant._cli import inputs
from derivant._cli.main import main
from derivant._staging import orders
from derivant.testing import assert_gradients, check_grads


def never(*args):
    pytest.fail("the work has started")


def test_probes(kit):
    J = dv.jacobian(kit.xp.sin, kit.random(3))
    for probes in 10**6 + 1, 10**9, 10**30:
        with pytest.raises(dv.DerivantError, match=f"is {probes:,}, and the limit is 1,000,000"):
            J.estimate("trace", probes=probes, seed=0)


def test_orders_of_derivatives():
    requests = [
        lambda: dv.derivative(never, 1000),
        lambda: dv.formula(dv.derivative(dv.derivative(never, 60), 60), 1.0),
        lambda: dv.D(0) ** 1000,
        lambda: (dv.D(0) ** 10) ** 10**9,
        lambda: dv.D(0) ** 60 * dv.D(1) ** 60,
    ]
    for request in requests:
        with pytest.raises(dv.DerivantError, match=r"the order is [\d,]+, and the limit is 100\n"):
            request()


def test_a_power_with_too_many_terms():
    with pytest.raises(dv.DerivantError, match=r"a power multiplies out .* limit is 100,000"):
        (sum(map(dv.D, range(20))) + 1) ** 100
    assert len(((dv.D(0) + dv.D(1)) ** 100).terms) == 101


def test_orders_in_reverse_mode(kit, monkeypatch):
    f, x = lambda x: kit.xp.sqrt(kit.relu(x)), kit.array(1.0, "float64")
    close(kit.numpy(dv.derivative(f, 10)(x)), np.prod(0.5 - np.arange(10)))
    monkeypatch.setattr(orders, "_nested", never)
    for order in 11, 100:
        for request in (
            dv.derivative(f, order),
            lambda x, k=order: dv.formula(dv.derivative(f, k), x),
        ):
            with pytest.raises(dv.DerivantError, match=r"limit is 10 in nested .* because `sqrt`"):
                request(x)


@pytest.mark.filterwarnings("ignore:derivant")
def test_orders_of_a_jax_function_that_cannot_be_traced():
    calls = []
    f = lambda x: calls.append(1) or JAX.xp.tanh(x)
    with pytest.raises(dv.DerivantError, match=r"limit is 10 in nested .* no trace can stand"):
        dv.derivative(f, 30)(JAX.array(1.0))


@pytest.mark.parametrize("check", [dv.check, assert_gradients, check_grads])
def test_orders_of_a_check(check):
    for order in 5, 10, 10**9:
        with pytest.raises(dv.DerivantError, match=f"order is {order:,}, and the limit is 4"):
            check(never, (np.ones(2),), order=order)


@pytest.mark.parametrize("command", ["check", "explain"])
@pytest.mark.parametrize(
    "arguments", [["40000x40000"], ["i8[3000,3000]"], ["2000x2000"] * 2, ["large.npy"]], ids=str
)
def test_arguments_of_the_command(command, arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inputs, "host_memory", lambda: 10**9)
    np.lib.format.open_memmap("large.npy", "w+", "float32", (3000, 3000)).flush()
    tracemalloc.start()
    try:
        status = main([command, "model.py:f", *(f"--arg={text}" for text in arguments)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert status == 2 and peak < 10**6
    assert "this machine's 1 GB holds 5,000,000" in capsys.readouterr().err
