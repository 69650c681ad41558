"""Each feature once, against closed forms, in the framework that DERIVANT_FRAMEWORK names.

`run` runs this on an installed copy, where the other one is absent.
"""

import os
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import derivant as dv

NAME = os.environ["DERIVANT_FRAMEWORK"]
xp = import_module("jax.numpy" if NAME == "jax" else NAME)
rng = np.random.default_rng(0)
W, X = (rng.standard_normal(shape, np.float32) / 2 for shape in [(6, 6), (4, 6)])
w, x, T = xp.asarray(W), xp.asarray(X), np.tanh(X @ W)
DENSE = (1 - T**2)[:, :, None] * W.T
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def f(x):
    return dv.label(xp.tanh(x @ w), "hidden")


def test_it_is_installed_and_alone():
    assert "site-packages" in dv.__file__
    with pytest.raises(ImportError):
        import_module({"jax": "torch", "torch": "jax"}[NAME])


@pytest.mark.parametrize("route", [None, "stream", "contract", "loop"])
def test_jacobians(route):
    J = dv.jacobian(f, x, batched=True)
    close(J.squared_norm(route=route), (DENSE**2).sum((1, 2)))
    close(J.dense(route=route), DENSE)


def test_sparsity_and_laplacians():
    assert dv.jacobian(lambda v: v[1:] * v[:-1], x.reshape(-1)).plan("sparse").route == "colour"
    close(dv.laplacian(f, x, batched=True).laplacian, -2 * T * (1 - T**2) * (W**2).sum(0))


def test_checking():
    stop = sys.modules["jax"].lax.stop_gradient if NAME == "jax" else xp.Tensor.detach
    assert dv.check(f, x).ok and dv.check(lambda x: x * stop(x), x).verdict == "wrong"


@pytest.mark.parametrize("suffix", ["html", "svg", "png", "json"])
def test_pictures(tmp_path, suffix):
    dv.grad_graph(lambda x: f(x).sum(), x).save(path := tmp_path / f"g.{suffix}")
    assert (b"PNG" if suffix == "png" else b"hidden") in path.read_bytes()
    assert dv.memory(lambda x: f(x).sum(), x).saved_bytes >= T.nbytes


def test_formulas():
    d = dv.derivative(lambda x: xp.exp(-(x**2)), 2)
    close(d(x), (4 * X**2 - 2) * np.exp(-(X**2)))
    assert str(dv.formula(d, x)) == "(4*x**2 - 2)*exp(-x**2)"
    close(dv.simplify(f)(x), T)


def test_many_shapes():
    found = dv.ragged.map(lambda x: f(x).mean(0), [x, x[:2]] * 150, pad=True)
    close(np.array(found[-2:]), [T.mean(0), T[:2].mean(0)])
    close(dv.ragged.svd([w], 2)[0].S, np.linalg.svd(W)[1][:2])


def test_control_flow():
    lax = getattr(sys.modules.get("jax"), "lax", None)

    def recurrent(x):
        step = lambda h, row: (h / 2 + xp.sin(row), None)
        if lax:
            return lax.scan(step, 0 * x[0], x)[0]
        return sum(xp.sin(row) / 2**i for i, row in enumerate(x.flip(0)))

    weights = 0.5 ** np.arange(3, -1, -1)[:, None]
    close(dv.jacobian(recurrent, x).squared_norm(), ((weights * np.cos(X)) ** 2).sum())
    close(dv.laplacian(recurrent, x).laplacian, -(weights * np.sin(X)).sum(0))
    close(dv.ragged.map(recurrent, [x, x[:2]], pad=True)[1], [0.5, 1] @ np.sin(X[:2]))
    assert dv.check(recurrent, x).ok and dv.memory(lambda x: recurrent(x).sum(), x).saved_bytes


def test_the_command_says_what_to_install(tmp_path):
    (tmp_path / "model.py").write_text("def f(x):\n    return x * x\n")
    command = [Path(sys.executable).with_name("derivant"), "check", f"{tmp_path}/model.py:f"]
    run = lambda name: subprocess.run(
        [*command, "--arg", "3", "--framework", name], capture_output=True, text=True
    )
    assert run(NAME).returncode == 0
    other = {"jax": "torch", "torch": "jax"}[NAME]
    assert f"pip install {other}" in run(other).stderr
