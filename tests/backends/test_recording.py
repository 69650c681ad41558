"""The recorded backward pass: its operations, lines and scopes."""

import jax
import torch
from kits import JAX
from torch import nn
from torch_catalogue import Model

import derivant as dv
from derivant._backends import for_operators, owners


def record(f, x):
    backend = for_operators(owners(x)[0].name)
    graph = backend.linearize(lambda xs: ([f(xs[0])], None), [x], "test")().derivative.graph
    pending = [value for node in graph.nodes for value in node.outputs]
    assert len({*pending, *graph.inputs}) == len(pending) + len(graph.inputs)
    for node in graph.nodes:
        assert set(pending).isdisjoint(node.inputs)
        del pending[: len(node.outputs)]
    return graph


def test_backward_nodes_have_their_forward_line(kit):
    w = kit.random(3, 4)

    def f(x):
        h = x @ w
        return kit.xp.sin(h)

    graph = record(f, kit.random(2, 3))
    (product,) = (node for node in graph.nodes if node.op.facts.multiply_adds)
    assert product.site.line == (__file__, f.__code__.co_firstlineno + 1)
    assert f"float64[2,3] = {product.op.name}(%" in str(graph)


def test_scopes_reach_the_backward_pass():
    model = nn.Sequential(nn.Tanh(), Model(lambda x, layer: layer(x), nn.Linear(2, 2)))
    products = [n for n in record(model, torch.ones(3, 2)).nodes if n.op.name == "mm"]
    assert [node.site.scope for node in products] == ["Sequential.1.layers.0"]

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


def test_a_long_chain_needs_no_recursion():
    def f(x):
        for _ in range(1500):
            x = x + 1e-3 * x.sin()
        return x

    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    assert torch.allclose(
        dv.jacobian(f, x).diagonal(route="stream"), torch.autograd.grad(f(x).sum(), x)[0]
    )
