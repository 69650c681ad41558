"""In PyTorch, a batch size that changes costs no new trace, and is never guessed at."""

import math

import pytest
import torch
from kits import TORCH
from oracles import close
from test_traced_operators import mlp, step
from torch import nn
from torch.nn import functional

import derivant as dv

SIZES = [40, 36, 44, 9, 64, 7, 5, 3, 2, 100, 41, 33, 257]


def assert_right(f, sizes=SIZES, width=4):
    g = dv.simplify(f)
    for size in sizes:
        x = TORCH.random(size, width).requires_grad_()
        found, wanted = g(x), f(x)
        assert found.shape == wanted.shape
        close(*(TORCH.flat([y, torch.autograd.grad(y.square().sum(), x)]) for y in (found, wanted)))
    return g


def with_gradient(f):
    """Its backward pass has sizes of its own, such as the divisor of a mean."""
    return lambda x: torch.autograd.grad(f(x).sin().sum(), x, create_graph=True)[0]


def assigns(x):
    out = torch.zeros(len(x), 2, dtype=x.dtype)
    out[:, 0], out[:, 1] = x[:, 1], x.sum(1)
    return out


def checks(x):
    batch, width = x.shape
    assert isinstance(batch, int) and batch > 0 and x.shape == (batch, width)
    return x.reshape(x.shape[:1] + torch.Size([2, 2])).sum(1) / x.shape.numel()


GENERAL = {
    "mean": with_gradient(lambda x: x.sin().mean(0)),
    "variance": with_gradient(lambda x: x.var(0)),
    "len": lambda x: x.sum(0) / len(x) + torch.ones(len(x), 1, dtype=x.dtype),
    "reciprocal": lambda x: (0.3 / x.size(0)) * x.view(x.size(0), -1, 2),
    "pairs": with_gradient(lambda x: (x @ x.T).softmax(1).mean()),
    "joined": with_gradient(lambda x: torch.cat([x, x.flip(0), x[:1].exp()]).mean(0)),
    "arange": lambda x: x * torch.arange(x.shape[0], dtype=x.dtype)[:, None],
    "layer norm": with_gradient(lambda x: functional.layer_norm(x, (4,))),
    "assignment": assigns,
    "checks": checks,
}
PARTICULAR = {
    "branch": lambda x: x * 2 if x.shape[0] < 8 else x,
    "equality": lambda x: -x if x.size(0) == 33 else x,
    "branch on len": lambda x: x * 2 if len(x) > 99 else x,
    "min": lambda x: x / min(len(x), 50),
    "parity": lambda x: x * (len(x) % 2 + 1),
    "half": with_gradient(lambda x: x[: len(x) // 2].mean(0)),
    "root": lambda x: x / math.sqrt(x.numel()),
    "look-up": lambda x: x * {33: 2.0}.get(x.shape[0], 1.0),
    "range": lambda x: x * (1 + sum(i > 50 for i in range(len(x)))),
    "short slice": with_gradient(lambda x: x[:8].mean(0)),
    "long slice": with_gradient(lambda x: x[:50].mean(0)),
    "stride": with_gradient(lambda x: x[::2].mean(0)),
    "split": lambda x: x.split(50)[-1].mean(0),
    "operator's shape": lambda x: (
        x * (2 if dv.jacobian(torch.sin, x, batched=True).shape[0] > 50 else 1)
    ),
    "inner trace": lambda x: dv.simplify(lambda x: x * 2 if len(x) < 8 else x)(x),
    "derivative": lambda x: dv.derivative(lambda t, xs: t * t * (1 + (len(xs[0]) > 50)))(x, (x,)),
}


@pytest.mark.parametrize("name", GENERAL)
def test_one_program_for_all_sizes(name, traces):
    g = assert_right(GENERAL[name])
    assert len(traces) == 3 and g.plan(TORCH.random(77, 4).requires_grad_()).resizes


@pytest.mark.filterwarnings("ignore:derivant")
@pytest.mark.parametrize("name", PARTICULAR)
def test_what_depends_on_the_size_is_followed(name):
    assert_right(PARTICULAR[name])


@pytest.mark.parametrize(
    ("f", "sizes"),
    [
        (lambda x: sum(part.mean(0).sin() for part in x.chunk(4)), [64, 63, 62, 50]),
        (lambda x: functional.interpolate(x.T[None], scale_factor=0.25), [40, 41, 42, 80]),
        (lambda x: x[1:].squeeze().sum(0), [4, 8, 12, 2]),
    ],
)
def test_sizes_that_pytorch_computes(f, sizes):
    assert_right(f, sizes)


def test_a_batch_in_a_container(traces):
    g = dv.simplify(lambda batch, *, scale: batch["x"][0].mean(0) * scale.sum())
    for size in SIZES:
        x = TORCH.random(size, 2)
        torch.testing.assert_close(g({"x": (x,)}, scale=x), x.mean(0) * x.sum())
    assert len(traces) == 3


@pytest.mark.filterwarnings("ignore:.*torch.cross without")
def test_an_axis_that_pytorch_guesses():
    assert_right(lambda x: torch.cross(x, x.exp()), [5, 6, 7, 3], 3)


@pytest.mark.parametrize("quantity", ["trace", "squared_norm", "estimate", "laplacian"])
def test_a_training_step(quantity, traces):
    model = mlp(4, 16, 16, 4)

    def loss(x, y):
        if quantity == "laplacian":
            return dv.laplacian(model, x, batched=True).laplacian.mean()
        J = dv.jacobian(model, x, batched=True)
        if quantity == "estimate":
            return J.estimate("trace", probes=1, seed=0).value.mean()
        return functional.cross_entropy(J.value, y) + getattr(J, quantity)().mean()

    traced = dv.simplify(loss)
    for size in *SIZES, 1, 16, 4:
        batch = TORCH.random(size, 4), torch.arange(size) % 4
        close(step(traced, model, *batch), step(loss, model, *batch))
    assert len(traces) <= 5


def test_two_sizes_that_vary_apart(traces):
    f = lambda x, y: torch.cat([x, y]).mean(0) + (x @ y.T).sum() / (len(x) * len(y))
    g = dv.simplify(f)
    for n, m in (4, 8), (5, 10), (6, 12), (7, 3), (9, 4), (3, 11), (20, 2), (2, 20), (13, 13):
        x, y = TORCH.random(n, 2), TORCH.random(m, 2, seed=1)
        close(TORCH.numpy(g(x, y)), TORCH.numpy(f(x, y)))
    assert len(traces) <= 5


def test_a_size_in_the_state_and_running_statistics(traces):
    ours, theirs, state = nn.BatchNorm1d(4).double(), nn.BatchNorm1d(4).double(), {}
    g = dv.simplify(lambda: ours(state["points"]))
    for size in SIZES:
        state["points"] = TORCH.random(size, 4)
        close(TORCH.numpy(g()), TORCH.numpy(theirs(state["points"])))
    close(TORCH.flat(ours.state_dict()), TORCH.flat(theirs.state_dict()))
    assert len(traces) <= 4


def test_a_larger_batch_is_planned_again_if_it_may_not_fit(traces):
    model = mlp(16, 16, 16)
    g = dv.simplify(
        lambda x: dv.jacobian(model, x, batched=True, memory="300kB").squared_norm(route="stream")
    )
    for size in 2, 3, 4, 5:
        g(TORCH.random(size, 16))
    assert len(traces) == 3 and not g.plan(TORCH.random(500, 16)).resizes


def test_sizes_that_cannot_be_followed_run_the_plain_way(traces):
    with pytest.warns(RuntimeWarning, match="the shapes keep changing") as said:
        assert_right(lambda x: sum(row for row in x), range(2, 30))
    assert len(said) == 1 and len(traces) < 26 and "len" not in globals()


def test_the_points_of_a_derivative(monkeypatch):
    from derivant._backends.torch.capture.terms.pointwise import _Mapped

    made, original = [], _Mapped._trace
    monkeypatch.setattr(_Mapped, "_trace", lambda *args: made.append(1) or original(*args))
    model = mlp(1, 8, 1)
    u = lambda x: model(x[..., None])[..., 0]
    d = dv.derivative(u)
    for size in SIZES:
        x = TORCH.random(size)
        close(TORCH.numpy(d(x)), TORCH.numpy(TORCH.grad(lambda x: u(x).sum(), x)))
    assert len(made) == 3
