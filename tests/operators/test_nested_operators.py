"""Derivant's own operators inside `dv.laplacian`, in PyTorch."""

import pytest
import torch
from kits import TORCH, line_of
from oracles import close, second_differences
from torch import nn
from torch.autograd.function import once_differentiable

import derivant as dv
from derivant._backends.torch.core import chunk_loops


def gradient(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True, materialize_grads=True)[0]


def matrices(y, x):
    """Each sample's Jacobian, by reverse mode."""
    return torch.stack([gradient(column, x) for column in y.unbind(1)], 1)


def laplacians(y, x):
    return matrices(gradient(y, x), x).diagonal(0, 1, 2).sum(1)


def network(activation=nn.Tanh, width=8):
    layers = nn.Linear(3, width), activation(), nn.Linear(width, width), activation()
    return nn.Sequential(*layers, nn.Linear(width, 3)).double()


def check(ours, plain, x, weights, route="laplacian", forced=None):
    """The route, the Laplacian and its weight gradients, against nested reverse mode."""
    plan = dv.hessian(ours, x, batched=True).plan("trace", route=forced)
    assert (plan.route == "laplacian") == (route == "laplacian"), dict(plan.rejected)["laplacian"]
    point = x.clone().requires_grad_()
    results = dv.laplacian(ours, x, batched=True).laplacian, laplacians(plain(point), point)
    close(*map(TORCH.numpy, results), 1e-9)
    slopes = [
        torch.autograd.grad(y.square().sum(), weights, materialize_grads=True) for y in results
    ]
    close(*map(TORCH.flat, slopes), 1e-9)
    return plan


MEMBERS = {
    "trace": (lambda J, **options: J.trace(**options), lambda m: m.diagonal(0, 1, 2).sum(1)),
    "squared_norm": (lambda J, **options: J.squared_norm(**options), lambda m: (m * m).sum((1, 2))),
    "dense": (
        lambda J, **options: J.dense(**options).sin().sum((1, 2)),
        lambda m: m.sin().sum((1, 2)),
    ),
    "diagonal": (
        lambda J, **options: J.diagonal(**options).sin().sum(1),
        lambda m: m.diagonal(0, 1, 2).sin().sum(1),
    ),
}


@pytest.mark.parametrize("route", [None, "stream", "contract", "loop"])
@pytest.mark.parametrize("member", MEMBERS)
def test_a_jacobian_keeps_the_forward_route(member, route):
    v, (ours, plain) = network(), MEMBERS[member]
    check(
        lambda x: ours(dv.jacobian(v, x, batched=True), route=route),
        lambda x: plain(matrices(v(x), x)),
        TORCH.random(5, 3),
        list(v.parameters()),
    )


@pytest.mark.parametrize("activation", [nn.Sigmoid, nn.SiLU, nn.GELU, nn.Softplus, nn.Mish, nn.ELU])
def test_the_slopes_of_activations_are_followed(activation):
    v = network(activation)
    check(
        lambda x: dv.jacobian(v, x, batched=True).squared_norm(),
        lambda x: matrices(v(x), x).square().sum((1, 2)),
        TORCH.random(5, 3),
        list(v.parameters()),
    )


def test_products_with_a_jacobian():
    v = network()

    def ours(x):
        J = dv.jacobian(v, x, batched=True)
        return ((J @ J.value) * (J.T @ x)).sum(1)

    def plain(x):
        m = matrices(y := v(x), x)
        return (torch.einsum("sij,sj->si", m, y) * torch.einsum("sij,si->sj", m, x)).sum(1)

    check(ours, plain, TORCH.random(5, 3), list(v.parameters()))


@pytest.mark.parametrize("activation", [nn.Tanh, nn.SiLU])
@pytest.mark.parametrize("inner", ["laplacian", "trace", "diagonal"])
def test_a_second_derivative_keeps_the_forward_route(inner, activation):
    v = network(activation)
    u = lambda x: v(x).sin().sum(1)
    ours = {
        "laplacian": lambda x: dv.laplacian(u, x, batched=True).laplacian,
        "trace": lambda x: dv.hessian(u, x, batched=True).trace(),
        "diagonal": lambda x: dv.hessian(u, x, batched=True).diagonal().sum(1),
    }[inner]
    check(ours, lambda x: laplacians(u(x), x), TORCH.random(5, 3), list(v.parameters()))


@pytest.fixture
def recomputed(monkeypatch):
    """Grows by one for each chunk loop that becomes one autograd node."""
    loops, apply = [], chunk_loops._Recomputed.apply
    monkeypatch.setattr(chunk_loops._Recomputed, "apply", lambda *a: loops.append(1) or apply(*a))
    return loops


@pytest.mark.parametrize("route", ["stream", "loop"])
def test_an_inner_budget_costs_the_outer_call_nothing(recomputed, route):
    v, x = network(width=32), TORCH.random(64, 3)
    J = lambda x, memory="200kB": dv.jacobian(v, x, batched=True, memory=memory)
    norms = lambda x, *memory: J(x, *memory).squared_norm(route=route)
    norms(x)
    assert "at a time" in str(J(x).plan("squared_norm", route=route))
    assert bool(recomputed) == (route == "stream")
    plan = check(norms, lambda x: matrices(v(x), x).square().sum((1, 2)), x, list(v.parameters()))
    roomy = dv.hessian(lambda x: norms(x, None), x, batched=True).plan("trace")
    assert plan.flops <= 3 * roomy.flops


@pytest.mark.parametrize("inside", [True, False])
def test_a_chunked_operator_that_x_does_not_reach_is_a_constant(recomputed, inside):
    v, others = network(width=32), TORCH.random(64, 3, seed=1)
    norms = lambda: dv.jacobian(v, others, batched=True, memory="140kB").squared_norm(
        route="stream"
    )
    before = norms()
    check(
        lambda x: (x.sum(1) * (norms() if inside else before)).sin(),
        lambda x: (
            x.sum(1) * matrices(v(z := others.clone().requires_grad_()), z).square().sum((1, 2))
        ).sin(),
        TORCH.random(64, 3),
        list(v.parameters()),
    )
    assert len(recomputed) > inside


@pytest.mark.parametrize("how", ["no_grad", "point", "result"])
def test_an_operator_that_is_held_constant(how):
    v = network(nn.SiLU)
    u = lambda x: v(x).sum(1)

    def ours(x):
        with torch.set_grad_enabled(how != "no_grad"):
            factor = dv.laplacian(u, x.detach() if how == "point" else x, batched=True).laplacian
        return (factor.detach() if how == "result" else factor) * u(x)

    def plain(x):
        factor = laplacians(u(z := x.detach().requires_grad_()), z)
        return (factor if how == "point" else factor.detach()) * u(x)

    check(ours, plain, TORCH.random(5, 3), list(v.parameters()))


@pytest.mark.parametrize("on_node", [False, True])
def test_a_hook_of_the_users_in_the_inner_function_still_counts(on_node):
    v = network()

    def hooked(x):
        h = x.sin()
        if on_node:
            h.grad_fn.register_hook(lambda given, _: (2 * given[0],))
        else:
            h.register_hook(lambda g: 2 * g)
        return v(h)

    ours = lambda x: dv.jacobian(hooked, x, batched=True).squared_norm()
    reasons = dict(dv.hessian(ours, x := TORCH.random(5, 3), batched=True).plan("trace").rejected)
    assert "backward hook" in reasons["laplacian"]
    assert (
        f"test_nested_operators.py:{line_of(hooked, 3 if on_node else 5)}" in reasons["laplacian"]
    )
    plain = lambda x: matrices(hooked(x), x).square().sum((1, 2))
    point = x.clone().requires_grad_()
    wanted = laplacians(plain(point), point)
    close(TORCH.numpy(dv.laplacian(ours, x, batched=True).laplacian), TORCH.numpy(wanted), 1e-9)


def test_a_custom_backward_in_the_inner_function_still_counts():
    v, surrogate = network(), TORCH.custom(torch.sin, lambda x, u: (u * x.tanh(),))
    f = lambda x: v(surrogate(x))
    check(
        lambda x: dv.jacobian(f, x, batched=True).squared_norm(),
        lambda x: matrices(f(x), x).square().sum((1, 2)),
        TORCH.random(5, 3),
        list(v.parameters()),
        route="nested",
    )


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**4

    @staticmethod
    @once_differentiable
    def backward(ctx, u):
        return 4 * ctx.saved_tensors[0] ** 3 * u


class Kept(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 4 * x**3
        return x**4

    @staticmethod
    def backward(ctx, u):
        return ctx.slope * u


@pytest.mark.parametrize("function", [Once, Kept])
def test_a_derivative_that_is_lost_is_still_refused(function):
    ours = lambda x: dv.jacobian(function.apply, x, batched=True).trace()
    with pytest.raises(dv.DerivantError, match="cannot be differentiated"):
        dv.laplacian(ours, TORCH.random(5, 3), batched=True)


def test_coupled_samples_are_still_refused():
    ours = lambda x: dv.jacobian(torch.sin, x - x.mean(0), batched=True).trace()
    with pytest.raises(dv.CoupledBatchError):
        dv.laplacian(ours, TORCH.random(5, 3), batched=True)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.inward, self.layer = (
            nn.Linear(3, 8),
            nn.TransformerEncoderLayer(4, 2, 6, 0.0, "gelu", batch_first=True),
        )

    def forward(self, x):
        return self.layer(self.inward(x).view(-1, 2, 4)).flatten(1)[:, :3]


def test_fused_layers_in_the_inner_function():
    """PyTorch's own third derivative of a layer norm is wrong, so the oracle is differences."""
    v, x = Attending().double(), TORCH.random(2, 3)
    f = lambda x: dv.jacobian(v, x, batched=True).trace()
    assert dv.hessian(f, x, batched=True).plan("trace").route == "laplacian"
    found = dv.laplacian(f, x, batched=True).laplacian
    close(TORCH.numpy(found), second_differences(TORCH, f, x), 1e-5)


def test_a_complex_inner_function():
    v = network()
    psi = lambda x: (torch.exp(1j * v(x)) * x).tanh()
    check(
        lambda x: dv.jacobian(psi, x, batched=True).squared_norm(),
        lambda x: matrices(torch.view_as_real(psi(x)).flatten(1), x).square().sum((1, 2)),
        TORCH.random(5, 3) / 2,
        list(v.parameters()),
        forced="laplacian",  # the loop costs about the same here, and less in some versions
    )
