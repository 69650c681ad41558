"""The route and the work of each benchmark, pinned. A change here has to be a deliberate one."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
import torch

import derivant as dv
from benchmarks import formulas, jax_side, laplacians, stencil, torch_side
from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has other costs")

MEMORY = "2GB"
"""The default depends on the machine."""
BY_NAME = {workload.name: workload for workload in WORKLOADS}

PLANS = {
    ("wide", "jax"): ("contract", "every path as a tensor network", 4594),
    ("wide", "torch"): ("contract", "every path as a tensor network", 4594),
    ("square", "jax"): ("stream", "rows in reverse mode", 34444),
    ("square", "torch"): ("stream", "rows in reverse mode", 34444),
    ("classifier", "jax"): (
        "contract",
        "streamed up to the last matrix products (rows in reverse mode)",
        272,
    ),
    ("classifier", "torch"): (
        "contract",
        "streamed up to the last matrix products (rows in reverse mode)",
        272,
    ),
    ("divergence", "jax"): ("contract", "every path as a tensor network", 77),
    ("divergence", "torch"): ("contract", "every path as a tensor network", 76),
    ("gpt2-block", "torch"): ("contract", "every path as a tensor network", 30264),
    ("conv", "jax"): ("colour", "147 colours of columns in forward mode", 12239),
    ("conv", "torch"): ("colour", "147 colours of columns in forward mode", 12235),
    ("resnet-stem", "torch"): ("colour", "363 colours of columns in forward mode", 14120),
    ("stencil", "jax"): ("colour", "12 colours of rows in reverse mode", 16),
    ("pinn", "jax"): ("laplacian", "all directions at once, sparse where they can be", 3457),
    ("pinn", "torch"): ("laplacian", "all directions at once, sparse where they can be", 3457),
    ("wavefunction", "jax"): ("laplacian", "all directions at once, sparse where they can be", 451),
    ("wavefunction", "torch"): (
        "laplacian",
        "all directions at once, sparse where they can be",
        451,
    ),
    ("slater", "jax"): ("laplacian", "all directions at once, sparse where they can be", 54),
}
"""The route, its method, and millions of FLOPs."""
OPERATIONS = {
    ("gaussian-point", "jax"): 7,
    ("gaussian-point", "torch"): 7,
    ("gaussian", "jax"): 7,
    ("gaussian", "torch"): 7,
    ("sixth", "jax"): 140,
    ("sixth", "torch"): 140,
}


def torch_operator(workload):
    if workload.quantity == "laplacian":
        f, layers, x = laplacians.problem(workload, torch, torch.tensor)
        return dv.hessian(torch.vmap(partial(f, layers)), x, batched=True, memory=MEMORY)
    return dv.jacobian(*torch_side.problem(workload), batched=True, memory=MEMORY)


def jax_operator(workload):
    if workload.quantity == "sparse":
        return dv.jacobian(stencil.brusselator, stencil.point(stencil.SIDE), memory=MEMORY)
    if workload.quantity == "laplacian":
        f, layers, x = laplacians.problem(workload, jnp, jnp.asarray)
        return dv.hessian(jax.vmap(partial(f, layers)), x, batched=True, memory=MEMORY)
    f, weights, x = jax_side.problem(workload)
    return dv.jacobian(partial(f, weights), x, batched=True, memory=MEMORY)


def plan_of(name, framework):
    workload, plans = BY_NAME[name], []
    quantity = "trace" if workload.quantity == "laplacian" else workload.quantity
    if framework == "torch":
        with torch.no_grad():
            return torch_operator(workload).plan(quantity)
    with jax.enable_x64(False):  # traced, as in the benchmark, so that nothing is compiled
        jax.eval_shape(lambda: plans.append(jax_operator(workload).plan(quantity)))
    return plans[0]


def _marked(name, framework):
    pretrained = name in ("gpt2-block", "resnet-stem")
    return pytest.param(name, framework, marks=[pytest.mark.downloads] if pretrained else [])


@pytest.mark.parametrize(("name", "framework"), [_marked(*key) for key in PLANS])
def test_plan(name, framework):
    plan = plan_of(name, framework)
    assert (plan.route, plan.method, round(plan.flops / 1e6)) == PLANS[name, framework]


def operations_of(name, framework):
    xp = {"jax": jnp, "torch": torch}[framework]
    f, order = (formulas.bumpy, 6) if name == "sixth" else (formulas.gaussian, 2)
    return dv.derivative(partial(f, xp), order).plan(xp.ones(3, dtype=xp.float32)).after


@pytest.mark.parametrize(("name", "framework"), OPERATIONS)
def test_operations(name, framework):
    assert operations_of(name, framework) == OPERATIONS[name, framework]


def test_every_workload_is_pinned():
    timed = {(w.name, framework) for w in WORKLOADS for framework in w.frameworks}
    assert timed == PLANS.keys() | OPERATIONS.keys()
