"""PyTorch functions that do more than compute. An operator runs each once, as it is."""

import numpy as np
import pytest
import torch
from kits import TORCH
from oracles import close

import derivant as dv

X = [[0.3, 0.2]]


def by_partials(f):
    operator = dv.D(0) ** 2 + dv.D(1) ** 2
    return dv.partials(f, TORCH.array(X), [operator], batched=True)[0].sum()


def by_laplacian(f):
    return dv.laplacian(f, TORCH.array(X), batched=True).laplacian.sum()


@pytest.fixture(params=[by_partials, by_laplacian])
def laplacian(request):
    return request.param


def bowl(x):
    """Its Laplacian is 4."""
    return (x**2).sum(1)


def test_a_seeded_draw(laplacian):
    def factor():
        with torch.random.fork_rng():
            torch.manual_seed(7)
            return torch.rand(())

    for _ in range(2):
        close(float(laplacian(lambda x: factor() * bowl(x))), 4 * float(factor()), 1e-6)


def test_writes_through_numpy_and_views(laplacian):
    base = torch.ones(4, device="cpu")
    view = base[:2]

    def f(x):
        k = torch.ones(1, device="cpu")
        k.numpy()[:] = 3
        view.add_(1)
        return (k * base[1]).to(x.device) * bowl(x)

    assert [float(laplacian(f)) for _ in range(2)] == [24, 36]


def test_a_leaf_that_f_makes_gets_its_gradient(laplacian):
    made = []

    def f(x):
        made.append(TORCH.array(2.0).requires_grad_())
        return made[-1] * bowl(x)

    laplacian(f).backward()
    assert len(made) == 1 and made[0].grad == 4


@pytest.mark.parametrize("on_node", [False, True])
def test_a_hook_counts_and_f_runs_once(laplacian, on_node):
    factors = iter([1.0, 100.0])

    def f(x):
        y = x * next(factors)
        if on_node:
            y.grad_fn.register_prehook(lambda given: (2 * given[0],))
        else:
            y.register_hook(lambda u: 2 * u)
        return bowl(y)

    assert float(laplacian(f)) == 16  # both backward passes go through the hook


def test_an_activation_that_f_keeps_is_behind_the_laplacians_value():
    w, kept = TORCH.array(2.0).requires_grad_(), []
    f = lambda x: bowl(kept.append(w * x) or kept[-1])
    value = dv.laplacian(f, TORCH.array(X), batched=True).value
    close(TORCH.numpy(torch.autograd.grad(value.sum(), kept)[0]), 4 * np.array(X))
