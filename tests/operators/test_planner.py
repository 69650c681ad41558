"""The routes that the planner takes, the work that they do, and what the plan says."""

import io
import sys
from functools import partial

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from kits import JAX, TORCH
from oracles import check_members, close
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torch_catalogue import Model, evaluating, through_numpy, with_backward

import derivant as dv
from benchmarks.allocator import torch_peak
from derivant._operators.tasks import Kind

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the costs are those of a CPU")


def operator(kit, widths, batch, **options):
    weights, apply = kit.mlp(*widths, dtype="float32")
    x = kit.random(batch, widths[0], dtype="float32")
    return dv.jacobian(partial(apply, weights), x, batched=True, **options)


@pytest.mark.parametrize(
    ("widths", "batch", "quantity", "route", "most_flops"),
    [
        ((1024, 256, 256, 1024), 64, "squared_norm", "contract", 4.8e9),
        ((900, 200, 300, 1100), 50, "squared_norm", "contract", 3.5e9),
        ((512, 512, 512, 512), 64, "squared_norm", None, 35.5e9),
        ((784, 256, 256, 10), 64, "squared_norm", None, 0.35e9),
        ((64, 256, 256, 64), 512, "trace", "contract", 0.08e9),
        ((768, 3072, 768), 64, "squared_norm", "contract", 31e9),
        ((1024, *[128] * 9, 1024), 64, "squared_norm", "contract", 2.9e9),
        ((512, *[256] * 6, 4, *[256] * 6, 512), 64, "squared_norm", "contract", 0.7e9),
    ],
)
def test_routes_and_operation_counts(kit, widths, batch, quantity, route, most_flops):
    plan = operator(kit, widths, batch).plan(quantity)
    assert route in (None, plan.route)
    assert plan.flops < most_flops


def test_the_mode_with_fewer_directions_is_streamed(kit):
    assert "forward" in operator(kit, (3, 64, 200), 8).plan("dense", route="stream").method
    assert "reverse" in operator(kit, (200, 64, 3), 8).plan("dense", route="stream").method


@pytest.mark.parametrize("route", ["contract", "stream"])
def test_the_plan_counts_the_flops_that_run(route):
    J = operator(TORCH, (200, 48, 48, 200), 16)
    with FlopCounterMode(display=False) as counter:
        J.squared_norm(route=route)
    assert 0.9 < counter.get_total_flops() / J.plan(route=route).flops <= 1
    # Streaming takes rows of the last layer, and does not multiply an identity by it.
    assert counter.get_total_flops() <= 2 * 16 * 200 * (48 * 48 + 48 * 200)


def wide(*middle, width=32):
    return nn.Sequential(nn.Linear(512, 32), *middle, nn.Linear(width, 512))


SPELLINGS = {
    "gelu and batch norm": lambda: wide(evaluating(nn.BatchNorm1d(32)), nn.GELU()),
    "glu": lambda: wide(nn.GLU(), width=16),
    "layer norm": lambda: wide(nn.LayerNorm(32), nn.ReLU()),
    "skip": lambda: Model(lambda x, f: x + f(x), wide(nn.SiLU())),
    "pre-norm block": lambda: Model(
        lambda x, n, f: x + f(n(x)), nn.LayerNorm(512), wide(nn.SiLU())
    ),
    "image": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 16, 16)),
        nn.Flatten(),
        wide(nn.Tanh()),
        nn.Unflatten(1, (8, 64)),
        nn.Sigmoid(),
    ),
    "opaque middle": lambda: wide(Model(lambda x: x.sin().cumsum(1).sort(1).values)),
    "residual middle": lambda: wide(
        *(Model(lambda x, a: x + a(x).tanh(), nn.Linear(32, 32)) for _ in range(8))
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_contraction_is_general(name):
    J = dv.jacobian(SPELLINGS[name](), torch.randn(32, 512), batched=True)
    assert J.plan().route == "contract"
    assert J.plan().flops < J.plan(route="stream").flops / 5
    close(TORCH.numpy(J.squared_norm()), TORCH.numpy(J.squared_norm(route="loop")), 1e-4)


def test_flax_and_equinox_contract_alike():
    x, key = JAX.random(32, 512), jax.random.key(0)
    flax = linen.Sequential([linen.Dense(32), linen.gelu, linen.Dense(512)])
    for f in partial(flax.apply, flax.init(key, x)), jax.vmap(eqx.nn.MLP(512, 512, 32, 1, key=key)):
        J = dv.jacobian(f, x, batched=True)
        assert J.plan().route == "contract"
        assert J.plan().flops < J.plan(route="stream").flops / 100


def torch_losses(spelling):
    model = nn.Sequential(nn.Linear(300, 300), nn.LayerNorm(300), nn.ReLU(), nn.Linear(300, 10))
    x, labels = torch.randn(64, 300), torch.randint(10, (64,))

    def losses(parameters):
        logits = torch.func.functional_call(model, parameters, (x,))
        if spelling == "indexing":
            return -logits.log_softmax(1)[torch.arange(64), labels]
        return logits if spelling == "logits" else F.cross_entropy(logits, labels, reduction="none")

    return losses, dict(model.named_parameters())


@pytest.mark.parametrize("spelling", ["cross_entropy", "indexing", "logits"])
@pytest.mark.parametrize("quantity", ["norms", "kernel"])
def test_per_sample_gradients_of_a_dense_layer_are_never_formed(spelling, quantity):
    with torch.no_grad():
        J = dv.jacobian(*torch_losses(spelling))
    compute = J.gram if quantity == "kernel" else partial(J.squared_norm, per="output")
    plan = J.plan("gram") if quantity == "kernel" else J.plan(per="output")
    assert plan.route == "contract"
    assert torch_peak(compute) < J.shape[0] * 300 * 300 * 4 / 4
    close(TORCH.numpy(compute()), TORCH.numpy(compute(route="loop")), 1e-4)


@pytest.mark.parametrize("spelling", ["take_along_axis", "indexing", "vmap"])
def test_per_sample_gradient_norms_in_jax(spelling):
    (weights, apply), x, labels = JAX.mlp(200, 200, 10), JAX.random(32, 200), jnp.arange(32) % 10

    def losses(weights):
        if spelling == "vmap":
            return jax.vmap(lambda x, y: jax.nn.log_softmax(apply(weights, x))[y])(x, labels)
        scores = jax.nn.log_softmax(apply(weights, x))
        if spelling == "indexing":
            return scores[jnp.arange(32), labels]
        return jnp.take_along_axis(scores, labels[:, None], 1)[:, 0]

    J = dv.jacobian(losses, weights)
    assert J.plan(per="output").route == "contract"
    assert J.plan(per="output").flops < 32 * 200 * 200
    close(J.squared_norm(per="output"), J.squared_norm(per="output", route="loop"))


def test_the_plan_names_the_operation_without_a_rule():
    J = dv.jacobian(SPELLINGS["opaque middle"](), torch.randn(32, 512), batched=True)
    assert any("SortBackward0" in note and "test_planner.py:" in note for note in J.plan().notes)


def test_the_plan_says_why_it_loops():
    plan = dv.jacobian(with_backward(through_numpy), torch.randn(3)).plan()
    assert plan.route == "loop"
    assert all("`numpy`" in why and "torch_catalogue.py:" in why for _, why in plan.rejected)


def test_a_cached_plan_names_the_lines_of_the_current_call(kit):
    first = lambda x: kit.xp.cumsum(x, 0)
    second = lambda x: kit.xp.cumsum(x, 0)
    for f in first, second:
        plan = dv.jacobian(f, kit.random(3)).plan(route="stream")
        assert f"test_planner.py:{f.__code__.co_firstlineno}" in plan.notes[0]


def test_the_printed_plan(kit):
    text = str(operator(kit, (300, 64, 64, 300), 40, memory="2MB").plan())
    assert text.startswith(
        "Plan for the squared norm of a 300 × 300 Jacobian, for each of 40 samples"
    )
    for part in (
        "route     contract",
        "MFLOP",
        "of 2 MB",
        "at a time",
        "rejected  stream",
        "cancelled",
    ):
        assert part in text


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_shows_on_a_terminal_for_long_runs_only(kit, monkeypatch):
    J = operator(kit, (30, 8, 30), 4, memory="8kB")
    wanted = kit.numpy(J.trace())

    def shown(stream, long_seconds, **options):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr("derivant._util.progress._LONG_SECONDS", long_seconds)
        close(kit.numpy(J.trace(route="stream", **options)), wanted, 1e-4)
        return "J.trace" in stream.getvalue() and "100%" in stream.getvalue()

    assert shown(Terminal(), 0)
    assert shown(io.StringIO(), 9, progress=True)
    assert not shown(Terminal(), 9)
    assert not shown(io.StringIO(), 0)
    assert not shown(Terminal(), 0, progress=False)


@pytest.mark.parametrize("batched", [False, True])
def test_many_leaves_are_planned_as_one_block(kit, batched):
    xs = [kit.random(2, 1 + leaf % 2, seed=leaf) for leaf in range(10)]
    f = lambda xs: [kit.xp.sin(x * xs[leaf - 2]) for leaf, x in enumerate(xs)]
    J, matrix = dv.jacobian(f, xs, batched=batched), kit.jacobian(f, xs, batched)
    assert "all the leaves at once" in J.plan().method
    check_members(kit, J, matrix)
    check_members(kit, J.T, matrix.swapaxes(-2, -1), [Kind.ROW_NORMS], route="stream")
    assert "all the leaves at once" not in J.plan(route="contract").method
