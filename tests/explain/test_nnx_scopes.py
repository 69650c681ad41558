"""The modules of Flax NNX are scopes, named by their attribute paths."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import derivant as dv

BLOCK_BYTES = 2 * 5 * 4 * 4
"""The result of its sine, and the cosine."""


@pytest.fixture
def nnx():
    from flax import nnx

    return nnx


@pytest.fixture
def model(nnx):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(4, 4, rngs=rngs)

        def __call__(self, x):
            return jnp.sin(self.linear(x))

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.blocks = nnx.List([Block(rngs) for _ in range(2)])

    return Net(nnx.Rngs(0))


def loss(model, x):
    for block in model.blocks:
        x = block(x)
    return (x * x).sum()


@pytest.mark.parametrize("form", ["argument", "closure", "merged", "jitted before", "step"])
def test_jax_nnx_modules_are_scopes(nnx, model, form):
    x, jitted = jnp.ones((5, 4), "float32"), nnx.jit(loss)
    structure, state = nnx.split(model)
    if form == "jitted before":
        jitted(model, x)
    call = {
        "argument": (loss, model, x),
        "closure": (lambda x: loss(model, x), x),
        "merged": (lambda state: loss(nnx.merge(structure, state), x), state),
        "jitted before": (jitted, model, x),
        "step": (nnx.jit(nnx.grad(loss)), model, x),
    }[form]
    m = dv.memory(*call)
    assert m.scopes.keys() == {"blocks.0", "blocks.1"} and m.scopes["blocks.1"] == BLOCK_BYTES
    assert "blocks.0" in [advice.scope for advice in m.advice]
    assert "blocks.1.linear" in {op.region.scope for op in m._footprint.execution.ops}


def test_jax_nnx_classes_and_other_threads_are_left_alone(nnx, model):
    x, block = jnp.ones((5, 4), "float32"), type(model.blocks[0])

    def with_thread(model, h):
        with ThreadPoolExecutor(1) as pool:
            jaxpr = pool.submit(jax.make_jaxpr(loss), nnx.clone(outer), x).result()
        assert not any(str(eqn.source_info.name_stack) for eqn in jaxpr.eqns)
        return loss(model, h)

    outer, plain = model, block.__call__
    assert "blocks.0 (Block)" in repr(dv.grad_graph(with_thread, model, x))
    assert block.__call__ is plain
    block.__call__ = checkpointed = nnx.remat(plain)
    scopes = {op.region.scope for op in dv.graph(loss, model, x)._execution.ops}
    assert "blocks.1.linear" in scopes and block.__call__ is checkpointed
