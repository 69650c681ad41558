"""The recorders: forward and backward in one graph, with meanings, lines, scopes and marks."""

import jax
import jax.numpy as jnp
import pytest
import torch
from kits import JAX
from torch import nn
from torch_catalogue import Cube, Model, hooked

from derivant._backends import owners
from derivant._graph.graph import Graph, Mark, Meaning


def record(f, x):
    graph = owners(x)[0].record(lambda xs: [f(xs[0])], [x])
    graph.validate()
    return graph


def test_backward_nodes_point_to_their_forward_node_and_line(kit):
    w = kit.random(3, 4)

    def f(x):
        h = x @ w
        return kit.xp.sin(h)

    graph = record(f, kit.random(2, 3))
    forward, backward = (node for node in graph.nodes if node.meaning is Meaning.CONTRACTION)
    assert (Mark.BACKWARD in forward.marks, Mark.BACKWARD in backward.marks) == (False, True)
    assert graph.nodes[backward.origin] is forward
    assert forward.site.line == backward.site.line == (__file__, f.__code__.co_firstlineno + 1)
    assert [graph.specs[value].shape for value in graph.inputs + graph.outputs] == [
        (2, 3),
        (2, 4),
        (2, 4),
        (2, 3),
    ]
    assert f"float64[2,4] = contraction(%{graph.inputs[0]}, " in str(graph)


def test_a_recorded_graph_runs_again(kit):
    graph = record(lambda x: kit.xp.sin(x) * x, kit.random(3))
    x, u = kit.random(3, seed=1), kit.random(3, seed=2)
    y, gradient = graph.run(dict(zip(graph.inputs, (x, u), strict=True)))
    assert kit.xp.allclose(y, kit.xp.sin(x) * x)
    assert kit.xp.allclose(gradient, u * (kit.xp.cos(x) * x + kit.xp.sin(x)))


def test_scopes_reach_the_backward_pass():
    model = nn.Sequential(nn.Tanh(), Model(lambda x, layer: layer(x), nn.Linear(2, 2)))
    products = [n for n in record(model, torch.ones(3, 2)).nodes if n.op.name in ("mm", "addmm")]
    assert [node.site.scope for node in products] == ["Sequential.1.layers.0"] * 2

    def f(x):
        with jax.named_scope("outer"), jax.named_scope("inner"):
            return jax.nn.softplus(x)

    assert {node.site.scope for node in record(f, JAX.random(2)).nodes} == {"outer/inner"}


def test_library_functions_take_the_line_of_their_call():
    for f in (
        lambda x: jax.nn.silu(x),
        lambda x: jax.nn.silu(x),
    ):
        assert {node.site.line.number for node in record(f, JAX.random(2)).nodes} == {
            f.__code__.co_firstlineno
        }


@pytest.mark.parametrize(
    ("f", "mark"),
    [
        (Cube.apply, Mark.CUSTOM_RULE),
        (hooked(lambda g: 2 * g), Mark.HOOK),
        (lambda x: x * x.detach(), Mark.STOPS_GRADIENT),
        (lambda x: x * x[0].item(), Mark.ESCAPES),
        (lambda x: x * x.tolist()[0], Mark.ESCAPES),
        (nn.Dropout(), Mark.EFFECT),
    ],
)
def test_torch_marks(f, mark):
    marked = lambda f: any(mark in node.marks for node in record(f, torch.ones(2)).nodes)
    assert marked(f)
    assert not marked(torch.sin)


def with_rule():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))
    return f


@pytest.mark.parametrize(
    ("f", "mark"),
    [
        (with_rule(), Mark.CUSTOM_RULE),
        (lambda x: x * jax.pure_callback(abs, x, jax.lax.stop_gradient(x)), Mark.ESCAPES),
        (lambda x: (jax.debug.print("{}", x), x)[1], Mark.EFFECT),
    ],
)
def test_jax_marks(f, mark):
    marked = lambda f: any(mark in node.marks for node in record(f, JAX.random(2)).nodes)
    assert marked(f)
    assert not marked(jnp.sin)


def test_validation_finds_nodes_out_of_order():
    graph = record(lambda x: x.sin().sin(), torch.ones(2))
    with pytest.raises(AssertionError, match="before it is computed"):
        Graph(graph.specs, graph.nodes[::-1], graph.inputs, graph.outputs).validate()


def test_a_long_chain_needs_no_recursion():
    import derivant as dv

    def f(x):
        for _ in range(1500):
            x = x + 1e-3 * x.sin()
        return x

    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    assert torch.allclose(
        dv.jacobian(f, x).diagonal(route="stream"), torch.autograd.grad(f(x).sum(), x)[0]
    )
