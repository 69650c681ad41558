"""Chains of `torch.autograd.grad` inside `dv.simplify`, against the same code run the plain way."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from kits import TORCH, line_of
from operator_oracles import products_in
from oracles import close
from torch import nn

import derivant as dv
from benchmarks.pdes import in_torch, problems

POINTS = 600
"""Enough for the arithmetic to outweigh the launches."""


def mlp(inputs, outputs, activation=nn.Tanh):
    layers = [nn.Linear(inputs, 32), activation(), nn.Linear(32, 32), activation()]
    return nn.Sequential(*layers, nn.Linear(32, outputs)).double()


def grad(y, x, **options):
    return torch.autograd.grad(y, x, torch.ones_like(y), **{"create_graph": True} | options)[0]


def assert_same(loss, net, *args, staged=None):
    """Gives what the plan says of the derivatives."""
    staged, found = staged or dv.simplify(loss), []
    for function in loss, staged:
        torch.manual_seed(1)
        given = [x.detach().requires_grad_() for x in args]
        value = function(*given)
        wrt = [*net.parameters(), *given]
        gradients = (
            torch.autograd.grad(value.sum(), wrt, materialize_grads=True)
            if value.requires_grad
            else ()
        )
        found.append(TORCH.flat([value, gradients]))
    close(*found, 1e-9)
    plan = staged.plan(*args)
    assert not plan.plain
    return "\n".join(plan.operators)


@pytest.mark.parametrize(
    ("name", "streams"),
    [("navier-stokes", 4), ("stream-function", 9), ("kuramoto", 5), ("plate", 9)],
)
def test_the_benchmarks_share_one_pass(name, streams):
    equation = problems.EQUATIONS[name]
    net, x = mlp(equation.inputs, equation.outputs), TORCH.random(POINTS, equation.inputs)
    loss = partial(in_torch.loss_by, in_torch.by_autograd, equation, net)
    staged = dv.simplify(loss)
    assert f"by jets in {streams} streams" in assert_same(loss, net, x, staged=staged)
    assert products_in(staged, x) <= 3 * streams


def jets_at_any_cost():
    return mock.patch.multiple("derivant._staging.recognition", _GAIN=100, _HOPELESS=100)


def laplace(u, x):
    gradient = grad(u, x)
    return sum(grad(gradient[:, i : i + 1], x)[:, i : i + 1] for i in range(x.shape[1]))


def _separate_columns(net, x):
    a, b = x[:, :1].clone(), x[:, 1:].clone()
    u = net(torch.cat([a, b], 1))
    u_a, u_b = torch.autograd.grad(u.sum(), (a, b), create_graph=True)
    return laplace(grad(u_a, a) + grad(u_b, b), a)


def _drawn_points(net, x):
    x = torch.rand_like(x).requires_grad_()
    return laplace(laplace(net(x) * x[:, :1].detach(), x), x)


def _variable_coefficient(net, x):
    flux = (1 + x[:, :1] ** 2) * grad(laplace(net(x), x), x)
    return sum(grad(column, x)[:, i] for i, column in enumerate(flux.unbind(1)))


def _nonlinear_flux(net, x):
    gradient = grad(net(x), x)
    flux = gradient / (1 + gradient.square().sum(1, keepdim=True)).sqrt()
    return laplace(flux[:, :1] + flux[:, 1:].abs(), x)


def _mean_and_weights(net, x):
    u = -net(x).mean()
    (gradient,) = torch.autograd.grad(u, x, create_graph=True)
    (product,) = torch.autograd.grad(gradient, x, x.sin(), create_graph=True)
    return laplace(product[:, :1], x) * len(x)


def _last_without_graph(net, x):
    u_xx = laplace(net(x), x)
    return grad(grad(u_xx, x)[:, 0], x, create_graph=False, retain_graph=True)[:, :1] * u_xx


def _copy_beside_its_source(net, x):
    copy = x.clone()
    return laplace(laplace(net(copy) * x[:, :1].sin(), copy), copy)


def _equal_views(net, x):
    first, second = x[:, :], x.view(len(x), 2)
    return laplace(laplace(net(first) * net(second), first), second)


def _leaf_beside_a_detached_use(net, x):
    leaf = x.detach().requires_grad_()
    return laplace(laplace(net(leaf) * (x.detach() + (leaf * 2).detach()).sum(1, True), leaf), leaf)


def _whole_gradient(net, x):
    gradient = grad(laplace(laplace(net(x), x), x), x)
    return gradient[5:] @ x[:2].T


def _two_batches(net, x):
    inner, edge = x[:400].clone(), x[400:].clone()
    return laplace(laplace(net(inner), inner), inner).mean() + grad(net(edge), edge).square().mean()


def _moved_points(net, x):
    moved = x + 0.1 * laplace(laplace(net(x), x), x)
    return laplace(net(moved), moved) + grad(net(moved), x)[:, :1]


def _written_in_place(net, x):
    gradient = grad(net(x), x).clone()
    gradient[:, 0] *= 2
    return laplace(gradient[:, :1], x) + laplace(laplace(net(x), x), x)


def _written_columns(net, x):
    z, y = x.clone(), torch.zeros_like(x[:, :1])
    z[:, 1] = x[:, 1].sin()
    y[:, 0] = net(z)[:, 0]
    y = y.sum(1).unsqueeze(1)
    y += x[:, :1]
    return laplace(laplace(y, x), x)


def _box_and_distance(net, x):
    distance = (x - 5).square().sum(1, True).clamp_min(1e-12).sqrt()
    # No point is near a wall, where autograd's `prod` divides by a small factor and loses digits.
    return laplace(laplace(net(x) * (1 - x * x / 36).prod(1, True) * distance, x), x)


def _cancelling_sum(net, x):
    kinetic, total = net(x) ** 2, net(2 * x)
    return laplace(grad(net(x), x)[:, :1] + (total - kinetic) + kinetic, x)


def _cotangent_handed_back(net, x):
    v = x * net(x)
    return laplace(v[:, :1], x) + torch.autograd.grad(x + 1, x, v)[0]


SPELLINGS = [
    *(_written_columns, _box_and_distance, _cancelling_sum, _cotangent_handed_back),
    *(_separate_columns, _drawn_points, _variable_coefficient, _nonlinear_flux, _mean_and_weights),
    *(_last_without_graph, _copy_beside_its_source, _equal_views, _leaf_beside_a_detached_use),
    *(_whole_gradient, _two_batches, _moved_points, _written_in_place),
]


@pytest.mark.parametrize("residual", SPELLINGS, ids=lambda f: f.__name__)
def test_spellings(residual):
    net = mlp(2, 1)
    loss = lambda x: residual(net, x).square().mean()
    with jets_at_any_cost():
        assert "by jets" in assert_same(loss, net, TORCH.random(POINTS, 2))


STEPS = st.lists(
    st.tuples(
        st.sampled_from(["grad", "grad", "add", "multiply", "tanh", "detach"]),
        st.integers(0, 9),
        st.integers(0, 1),
    ),
    min_size=2,
    max_size=6,
).filter(lambda steps: 0 < sum(step[0] == "grad" for step in steps) < 4)


@settings(max_examples=30, phases=[Phase.generate])
@given(STEPS)
def test_random_chains(steps):
    net = mlp(2, 2)

    def loss(x):
        fields = [*x.split(1, 1), *net(x).split(1, 1)]
        for name, other, column in steps:
            a, b = fields[-1], fields[other % len(fields)]
            if name == "grad":
                fields.append(grad(a + 0 * x[:, :1], x)[:, column, None])
            else:
                results = {
                    "add": a - 0.5 * b,
                    "multiply": a * b,
                    "tanh": a.tanh(),
                    "detach": a * b.detach(),
                }
                fields.append(results[name])
        return fields[-1].square().mean()

    with jets_at_any_cost():
        assert "by jets" in assert_same(loss, net, TORCH.random(7, 2))


def test_only_the_columns_that_are_read_are_computed():
    net, nu = mlp(6, 2), nn.Parameter(TORCH.array(0.1))

    def loss(x):
        u, v = net(x).unbind(1)
        second = lambda w, i: grad(grad(w, x)[:, i], x)[:, i]
        return sum((w - nu * second(w, 1) - second(w, 4) * nu).square().mean() for w in (u, v))

    assert assert_same(loss, net, TORCH.random(POINTS, 6)).startswith(
        "[-D(1)**2 - D(4)**2] by jets in 4 streams"
    )


@pytest.mark.parametrize(
    "activation", [nn.SiLU, nn.GELU, nn.Softplus, lambda: nn.Sequential(nn.Dropout(0.2), nn.Tanh())]
)
def test_layers(activation):
    net = mlp(2, 1, activation)
    loss = lambda x: laplace(laplace(net(x), x), x).square().mean()
    assert "by jets in 9 streams" in assert_same(loss, net, TORCH.random(POINTS, 2))


def test_layer_norm_gives_the_derivatives_of_its_formula():
    class Written(nn.Module):
        def forward(self, h):
            return (
                (h - h.mean(1, True)) / (h.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
            ).tanh()

    fused = mlp(2, 1, lambda: nn.Sequential(nn.LayerNorm(32, elementwise_affine=False), nn.Tanh()))
    written = nn.Sequential(fused[0], Written(), fused[2], Written(), fused[4])
    loss = lambda net, x: laplace(grad(net(x), x)[:, :1], x).square().mean()
    staged = dv.simplify(partial(loss, fused))
    assert "by jets" in assert_same(
        partial(loss, written), fused, TORCH.random(POINTS, 2), staged=staged
    )


def _centred(x):
    return x - x.mean(0)


def _masked(x):
    return x.relu().sqrt()


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (_centred, f"test_unchanged_torch.py:{line_of(_centred, 1)} may mix the points"),
        (_masked, f"test_unchanged_torch.py:{line_of(_masked, 1)} may have an infinite slope"),
    ],
)
def test_the_plan_names_the_line_that_stopped_it(before, reason):
    net = mlp(2, 1)
    notes = assert_same(
        lambda x: laplace(net(before(x)), x).square().mean(), net, TORCH.random(POINTS, 2)
    )
    assert "stays in reverse mode" in notes and reason in notes and "by jets" not in notes


@pytest.mark.parametrize("molecules", [(), (40,)])
def test_a_force_field_keeps_reverse_mode(molecules):
    net = mlp(1, 1, nn.SiLU)

    def loss(positions, forces):
        squares = (positions[..., None, :] - positions[..., None, :, :]).square().sum(-1, True)
        energy = net((squares + 1).sqrt()).sum((-1, -2, -3))
        return (grad(energy, positions) + forces).square().mean()

    args = TORCH.random(*molecules, 6, 3), TORCH.random(*molecules, 6, 3, seed=1)
    notes = assert_same(loss, net, *args)
    assert "stays in reverse mode" in notes and "by jets" not in notes
    assert products_in(dv.simplify(loss), *args) <= 2 * 3


def test_exact_leaves_the_gradients_as_they_are():
    net = mlp(2, 1)
    loss = lambda x: laplace(laplace(net(x), x), x)
    assert not dv.simplify(loss, exact=True).plan(TORCH.random(POINTS, 2)).operators


@pytest.mark.parametrize("way", [in_torch.by_autograd, problems.by_partials])
def test_one_program_serves_every_number_of_points(way, traces):
    net = mlp(3, 3)
    loss = partial(in_torch.loss_by, way, problems.EQUATIONS["navier-stokes"], net)
    staged = dv.simplify(loss)
    for count in 500, 600, 700, 811, 1500:
        assert "by jets" in assert_same(loss, net, TORCH.random(count, 3), staged=staged)
    assert len(traces) == 3


def test_a_size_that_f_reads_is_followed_through_partials():
    f = lambda x: (x**3 if len(x) < 20 else x**4) / x.shape[0]
    staged = dv.simplify(lambda x: dv.partials(f, x, [dv.D(0) ** 3], batched=True)[0])
    for count in 5, 6, 7, 8, 30:
        wanted = (6 if count < 20 else 24) / count
        close(TORCH.numpy(staged(torch.ones(count, 1).double())), [[wanted]] * count)


def test_calls_of_our_own_share_one_pass():
    net = mlp(2, 1)
    u = lambda x, y: net(torch.stack([x, y], -1))[..., 0]
    u_xx, u_yy = dv.derivative(u, 2), dv.derivative(u, 2, wrt=1)

    def by_partials(x):
        a, b = (dv.partials(net, x, [dv.D(i) ** 2], batched=True)[0] for i in range(2))
        return (a + b).square().mean()

    def by_derivative(x):
        a, b = x.unbind(1)
        return (u_xx(a, b) + u_yy(a, b)).square().mean()

    for loss in by_partials, by_derivative:
        assert "[D(0)**2 + D(1)**2] by jets in 4 streams" in assert_same(
            loss, net, TORCH.random(POINTS, 2)
        )


def test_a_closure_over_the_points_is_no_argument():
    net = mlp(2, 1)

    def loss(x):
        f = lambda y: net(y) * x[:, :1].sin()
        a, b = (dv.partials(f, x, [dv.D(i) ** 2], batched=True)[0] for i in range(2))
        return (a + b).square().mean()

    assert_same(loss, net, TORCH.random(POINTS, 2))


def test_closure_data_that_equals_the_points_is_no_argument():
    net = mlp(2, 1)

    def loss(z):
        f, x = lambda x: (2 * z - 1)[:, :1] * net(x), 2 * z - 1
        return sum(dv.partials(f, x, [dv.D(i) ** 2], batched=True)[0] for i in range(2))

    assert "in place of 2 calls" in assert_same(loss, net, TORCH.random(POINTS, 2))


def test_an_inner_call_at_the_outer_calls_point():
    net = mlp(2, 1)

    def loss(x):
        def f(y):
            return dv.partials(lambda z: net(z) * net(y), x, [dv.D(0) ** 2], batched=True)[0]

        return dv.partials(f, x, [dv.D(1) ** 2], batched=True)[0]

    with jets_at_any_cost():
        assert_same(loss, net, TORCH.random(9, 2))


def test_a_grid_of_points_is_left_alone_quickly():
    net = mlp(2, 1)
    loss = lambda x: grad(grad(net(x), x)[..., 1], x)
    assert "only axis 0 counts as points" in assert_same(loss, net, TORCH.random(16, 16, 2))


@pytest.fixture
def dde(monkeypatch, tmp_path):
    monkeypatch.setenv("DDE_BACKEND", "pytorch")
    monkeypatch.setitem(os.environ, "HOME", str(tmp_path))
    import deepxde

    return deepxde


def _kovasznay(dde, x, y):
    u, v = y[:, 0:1], y[:, 1:2]
    d = lambda i, j: dde.grad.jacobian(y, x, i=i, j=j)
    viscous = lambda c: sum(dde.grad.hessian(y, x, component=c, i=i, j=i) for i in range(2))
    momenta = [u * d(c, 0) + v * d(c, 1) + d(2, c) - viscous(c) / 20 for c in range(2)]
    return [*momenta, d(0, 0) + d(1, 1)]


def _beam(dde, x, y):
    return [dde.grad.hessian(dde.grad.hessian(y, x), x) + 1]


@pytest.mark.parametrize(
    ("pde", "widths", "streams"), [(_kovasznay, [2, 32, 32, 3], 4), (_beam, [1, 32, 32, 1], 5)]
)
def test_residuals_written_for_deepxde(dde, pde, widths, streams):
    net = dde.nn.FNN(widths, "tanh", "Glorot normal").double()
    net.apply_output_transform(lambda x, y: x[:, :1] * y)

    def loss(x):
        residuals = pde(dde, x, net(x))
        dde.grad.clear()
        return sum(residual[10:].square().mean() for residual in residuals)

    assert f"by jets in {streams} streams" in assert_same(
        loss, net, TORCH.random(POINTS, widths[0])
    )
