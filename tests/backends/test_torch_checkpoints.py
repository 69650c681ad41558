"""What a checkpoint closes over is differentiated, as it was in the forward pass."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import functional
from torch.utils.checkpoint import checkpoint

import derivant as dv

pytestmark = pytest.mark.filterwarnings("ignore:derivant")
reentrant = partial(checkpoint, use_reentrant=True)
H = torch.tensor([[0.3, -1.0, 0.5], [0.7, 0.2, -0.4]], dtype=torch.float64)
LEAF = H.clone().requires_grad_()

FUNCTIONS = {
    "only closed over": lambda w, run: run(lambda h: (h @ w).sin(), H),
    "also an argument": lambda w, run: run(lambda h: (h @ w).sin(), H * w),
    "computed from x": lambda w, run: run(partial(torch.mul, w.exp()), LEAF),
    "nested": lambda w, run: run(lambda h: run(lambda g: (g @ w).sin(), h * w).exp(), H),
}


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_a_checkpoint_closes_over_is_differentiated(name, grad):
    w = torch.tensor([0.2, -0.5, 0.9], dtype=torch.float64)
    f = lambda w: FUNCTIONS[name](w, reentrant).sum()
    plain = lambda w: FUNCTIONS[name](w, lambda block, h: block(h)).sum()
    gradient, hessian = functional.jacobian(plain, w), functional.hessian(plain, w)
    with torch.set_grad_enabled(grad):
        torch.testing.assert_close(dv.jacobian(f, w).dense()[0], gradient)
        torch.testing.assert_close(dv.hessian(f, w).dense(), hessian)
        torch.testing.assert_close(dv.laplacian(f, w)[2], hessian.trace())


def test_a_penalty_reaches_the_weights_inside_a_checkpoint():
    w = torch.tensor([0.2, -0.5, 0.9], dtype=torch.float64, requires_grad=True)
    J = dv.jacobian(lambda h: reentrant(lambda h: h * w, h), H)
    torch.testing.assert_close(torch.autograd.grad(J.squared_norm(), w)[0], 4 * w)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3).double(), nn.Linear(3, 3).double()

    def forward(self, x, run):
        inner = lambda h: self.second(h).tanh()
        return run(lambda h: run(inner, h @ self.first.weight).sin(), x).sum()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_runs_again_on_the_parameters_of_functional_call(use_reentrant):
    model, w = Block(), torch.randn(3, 3, dtype=torch.float64)
    own = list(model.parameters())

    def f(w, run=partial(checkpoint, use_reentrant=use_reentrant)):  # noqa: B008
        given = {"first.weight": w, "second.weight": w.cos()}
        return torch.func.functional_call(model, given, (H, run))

    plain = partial(f, run=lambda block, h: block(h))
    for route in "loop", "stream":
        ours = dv.jacobian(f, w).dense(route=route).view(3, 3)
        torch.testing.assert_close(ours, functional.jacobian(plain, w))
    torch.testing.assert_close(dv.hessian(f, w).dense(), functional.hessian(plain, w).view(9, 9))
    assert all(now is before for now, before in zip(model.parameters(), own, strict=True))
