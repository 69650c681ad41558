"""Measured peak memory stays within the budget, on top of one gradient and the result."""

import re
from functools import partial

import jax
import pytest
import torch
from kits import JAX
from torch_catalogue import Model

import derivant as dv
from benchmarks.allocator import jax_peak, torch_peak
from benchmarks.ordinary import jax_ways
from benchmarks.ordinary.cases import Case
from benchmarks.ordinary.cases import Model as Network

BUDGET = 2_000_000


def overshoot(kit, function, apply, weights, x, differentiate):
    """The peak of `function(weights, x)`, less that of one gradient and the result."""
    peak = jax_peak if kit is JAX else torch_peak
    ordinary = peak(lambda w, x: kit.grad(lambda p: (apply(*p) ** 2).sum(), (w, x)), weights, x)
    result = jax.eval_shape(function, weights, x) if kit is JAX else function(weights, x)
    gradient = lambda w, x: kit.grad(lambda w: function(w, x).sum(), w)
    work = gradient if differentiate else function
    return peak(work, weights, x) - ordinary - 4 * int(torch.Size(result.shape).numel())


@pytest.mark.parametrize("differentiate", [False, True])
@pytest.mark.parametrize(
    ("member", "route"),
    [(m, r) for m in ("squared_norm", "trace") for r in ("stream", "contract", "loop")]
    + [("gram", "stream")],
)
def test_within_the_budget(kit, member, route, differentiate):
    weights, apply = kit.mlp(150, 90, 90, 150, dtype="float32")
    x = kit.random(13 if member == "gram" else 45, 150, dtype="float32")

    def function(weights, x):
        J = dv.jacobian(partial(apply, weights), x, batched=True, memory=BUDGET)
        return getattr(J, member)(route=route)

    allowed = BUDGET + (4 * 13 * 150 * 150 if member == "gram" and differentiate else 0)
    assert overshoot(kit, function, apply, weights, x, differentiate) <= allowed


@pytest.mark.parametrize("route", ["stream", None])
def test_a_dense_result_is_not_copied(kit, route):
    weights, apply = kit.mlp(300, 20, 300, dtype="float32")
    dense = lambda w, x: dv.jacobian(partial(apply, w), x, batched=True, memory=BUDGET).dense(
        route=route
    )
    assert (
        overshoot(kit, dense, apply, weights, kit.random(30, 300, dtype="float32"), False) <= BUDGET
    )


@pytest.mark.parametrize("differentiate", [False, True])
@pytest.mark.parametrize("route", ["stream", "contract"])
def test_ten_times_the_batch_takes_no_more(kit, route, differentiate):
    weights, apply = kit.mlp(40, 40, 40, 40, dtype="float32")

    def norm(weights, x):
        return dv.jacobian(partial(apply, weights), x, batched=True, memory=BUDGET).squared_norm(
            route=route
        )

    flops = []
    for batch in 50, 500:
        x = kit.random(batch, 40, dtype="float32")
        assert overshoot(kit, norm, apply, weights, x, differentiate) <= BUDGET
        flops.append(
            dv.jacobian(partial(apply, weights), x, batched=True, memory=BUDGET)
            .plan(route=route)
            .flops
        )
    assert flops[1] <= 10.1 * flops[0]


@pytest.mark.parametrize("differentiate", [False, True])
@pytest.mark.parametrize("quantity", ["laplacian", "estimate", "colour"])
def test_laplacians_estimates_and_colours(kit, quantity, differentiate):
    weights, mlp = kit.mlp(150, 90, 90, 1, dtype="float32")
    x = kit.random(45, 150, dtype="float32")

    def apply(weights, x):
        if quantity != "colour":
            return mlp(weights, x)
        return kit.xp.tanh(x.reshape(45, 5, 30) @ weights[0][0][:30])

    def function(weights, x):
        f = partial(apply, weights)
        if quantity == "laplacian":
            return dv.laplacian(f, x, batched=True, memory=BUDGET).laplacian
        J = dv.jacobian(f, x, batched=True, memory=BUDGET)
        if quantity == "colour":
            return J.squared_norm(route="colour")
        return J.estimate("squared_norm", probes=200, seed=0).value

    assert overshoot(kit, function, apply, weights, x, differentiate) <= BUDGET


def test_a_hoisted_gram_matrix_is_cut_to_fit(kit):
    weights, apply = kit.mlp(200, 900, 200, dtype="float32")
    x = kit.random(40, 200, dtype="float32")
    operator = lambda w, x: dv.jacobian(partial(apply, w), x, batched=True, memory=2 * BUDGET)
    assert operator(weights, x).plan().route == "contract"
    assert (
        overshoot(kit, lambda w, x: operator(w, x).squared_norm(), apply, weights, x, True)
        <= 2 * BUDGET
    )


@pytest.mark.parametrize("differentiate", [False, True])
def test_convolutions_and_attention_in_torch(differentiate):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    model = Model(lambda x, c, t: t(c(x).flatten(2).mT), torch.nn.Conv2d(2, 16, 3), layer)
    x = torch.randn(6, 2, 7, 7)

    def work():
        with torch.set_grad_enabled(differentiate):
            norm = dv.jacobian(model, x, batched=True, memory=BUDGET).squared_norm()
        if differentiate:
            norm.sum().backward()

    ordinary = torch_peak(lambda: model(x).sum().backward())
    assert torch_peak(work) - ordinary <= BUDGET


def test_a_clipped_sum_in_two_passes_keeps_to_its_least_budget():
    problem = jax_ways.Problem(Case(Network("resnet", 16, 2, 64, 16), "clipped"))
    with pytest.raises(dv.MemoryBudgetError) as caught:
        problem.plan("1kB")
    least = re.search(r"would do is ([\d.]+) MB", str(caught.value))[1]
    budget = round(1.2e6 * float(least))
    assert "second backward pass" in str(problem.plan(budget))
    ours, ordinary = (
        jax_peak(f.func, *f.args) for f in (problem.ours(memory=budget), problem.gradient)
    )
    assert ours - ordinary <= budget
