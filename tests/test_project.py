"""The shape of the package: its public names, and what it needs of the frameworks."""

import re
from pathlib import Path

import pytest
from subprocesses import python

import derivant as dv
from derivant import testing

SOURCE = Path(dv.__file__).parent
FILES = sorted(SOURCE.rglob("*.py"))


def test_private_framework_interfaces_stay_in_one_place():
    private = re.compile(r"(?<![\w.])((torch|jax)(\.\w+)*\._[A-Za-z]|jax\.extend|jax\.core)")
    users = {
        str(path.relative_to(SOURCE))
        for path in FILES
        if private.search(path.read_text(encoding="utf-8"))
    }
    homes = ("_backends/jax/core/internals.py", "_backends/torch/core/internals/")
    homes += ("_backends/compiler.py",)  # which has to work before PyTorch is imported
    assert users and all(user.startswith(homes) for user in users), users


def test_public_names():
    assert sorted(dv.__all__) == [
        "CoupledBatchError",
        "D",
        "DerivantError",
        "MemoryBudgetError",
        "bench",
        "check",
        "derivative",
        "enable_compile_cache",
        "formula",
        "grad_graph",
        "graph",
        "hessian",
        "jacobian",
        "label",
        "laplacian",
        "memory",
        "memory_ratio",
        "partials",
        "ragged",
        "scope",
        "simplify",
    ]
    assert {name for name in dir(dv) if not name.startswith("_")} == {*dv.__all__, "testing"}
    assert testing.__all__ == ["assert_gradients", "check_grads", "gradcheck", "gradgradcheck"]
    assert [name for name in dir(testing) if not name.startswith("_")] == testing.__all__
    assert [name for name in dir(dv.ragged) if not name.startswith("_")] == ["map", "plan", "svd"]
    assert (SOURCE / "py.typed").exists()


def test_importing_loads_no_framework():
    assert python("import sys, derivant; print({'jax', 'torch'} & set(sys.modules))") == "set()\n"


@pytest.mark.parametrize(("wanted", "missing"), [("jax.numpy", "torch"), ("torch", "jax")])
def test_either_framework_alone_suffices(wanted, missing):
    code = f"""
import sys; sys.modules["{missing}"] = None
import derivant as dv, {wanted} as xp
print(float(dv.jacobian(xp.sin, xp.zeros(3)).trace()), dv.check(xp.sin, xp.zeros(3)).verdict)
"""
    assert python(code) == "3.0 correct\n"


def test_numpy_is_checked_with_no_framework():
    code = """
import sys; sys.modules["jax"] = sys.modules["torch"] = None
import numpy as np
from derivant.testing import assert_gradients
print(assert_gradients(np.exp, np.ones(2), vjp=lambda xs, u: u * np.exp(xs[0])).verdict)
"""
    assert python(code) == "correct\n"
