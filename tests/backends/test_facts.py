"""One record describes an operation to every feature, and one that has no record is still right."""

from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from kits import JAX
from oracles import close

import derivant as dv
from derivant._backends.jax.ops.table import FACTS as JAX_FACTS
from derivant._backends.torch.ops.table import FACTS as TORCH_FACTS

SOURCE = Path(dv.__file__).parent


def test_softplus_is_described_in_one_file_for_each_framework():
    files = [path for path in SOURCE.rglob("*.py") if "softplus" in path.read_text("utf-8")]
    assert sorted(path.relative_to(SOURCE).as_posix() for path in files) == [
        "_backends/jax/ops/elementwise.py",
        "_backends/torch/ops/elementwise.py",
    ]


@pytest.mark.parametrize("described", [True, False])
def test_its_record_changes_the_route_and_no_number(kit, described, monkeypatch):
    if kit is JAX:
        softplus, table, names = jax.nn.softplus, JAX_FACTS, ["_logaddexp_jvp"]
    else:
        softplus, table = torch.nn.functional.softplus, TORCH_FACTS
        names = ["softplus", "softplus_backward"]
    for name in [] if described else names:
        monkeypatch.delitem(table.entries, name)
    x = kit.random(5 if described else 7)  # so that no cached plan serves both cases
    first = 1 / (1 + np.exp(-kit.numpy(x)))
    second = first * (1 - first)
    close(kit.numpy(dv.jacobian(softplus, x).diagonal()), first)
    close(kit.numpy(dv.laplacian(softplus, x).laplacian), second)

    # Taylor mode may take a root only of what is known to drop no entries.
    root = dv.derivative(lambda t: kit.xp.sqrt(softplus(t)), 3)
    y, third = np.logaddexp(0, kit.numpy(x)), second * (1 - 2 * first)
    wanted = third / 2 / y**0.5 - 3 * first * second / 4 / y**1.5 + 3 * first**3 / 8 / y**2.5
    close(kit.numpy(root(x)), wanted)
    assert root.plan(x).route.startswith("Taylor mode" if described else "reverse mode")


def test_every_torch_record_names_an_operator():
    assert [name for name in TORCH_FACTS.entries if not hasattr(torch.ops.aten, name)] == []
