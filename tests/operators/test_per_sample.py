"""Per-sample gradients: their norms, kernel and clipped sum, against plain reverse mode."""

import re
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from kits import JAX, TORCH
from oracles import check_candidates, close, differences
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import derivant as dv
from benchmarks.allocator import torch_peak
from benchmarks.ordinary import cases, torch_ways
from derivant._operators.tasks import Kind

BATCH = 4


def clipped(matrix, bound):
    norms = np.linalg.norm(matrix, axis=-1)
    return np.einsum("...i,...ij->...j", bound / np.maximum(norms, bound), matrix), norms


def check_clipped_sum(kit, J, matrix, **options):
    """With a bound that clips some rows and not others."""
    bound, batched = float(np.median(np.linalg.norm(matrix, axis=-1))), matrix.ndim == 3
    result = J.clipped_sum(bound, **options)
    for found, wanted in zip(result, clipped(matrix, bound), strict=True):
        close(kit.flat(found, batched), wanted)


def tokens(kit, words, length):
    """With repeats, within samples and between them."""
    return kit.array(np.random.default_rng(0).integers(0, 6, (BATCH, length)) * 7 % words)


def convolve(kit, x, w, stride=1, padding=1, dilation=1, groups=1):
    if kit is TORCH:
        return F.conv2d(x, w, None, stride, padding, dilation, groups)
    sides, steps = [(padding, padding)] * 2, (dilation, dilation)
    return jax.lax.conv_general_dilated(
        x, w, (stride, stride), sides, rhs_dilation=steps, feature_group_count=groups
    )


def dense(kit, length=3):
    x = kit.random(BATCH, length, 24)
    weights = [kit.random(24, 24) / 5, kit.random(24), kit.random(24, 30) / 5]
    return weights, lambda w: kit.xp.tanh(kit.xp.tanh(x @ w[0] + w[1]) @ w[2])


def embedding(kit, tied=False):
    words, positions = tokens(kit, 40, 5), kit.array(np.arange(5))
    read = F.embedding if kit is TORCH else lambda index, table: table[index]

    def f(w):
        h = kit.xp.tanh(read(words, w[0]) + read(positions, w[1]))
        return kit.xp.sin(h @ w[0].T if tied else h)

    return [kit.random(40, 24) / 3, kit.random(30, 24)], f


def convolution(kit, side=2, groups=1, **options):
    x, w = kit.random(BATCH, 8, side, side + 1), kit.random(12, 8 // groups, 3, 2) / 5
    return [w], lambda w: kit.xp.tanh(convolve(kit, x, w[0], groups=groups, **options))


def recurrent(kit):
    x = kit.random(BATCH, 5, 24)

    def f(w):
        h = x[:, 0]
        for step in range(1, 5):
            h = kit.xp.tanh(h @ w[0] + x[:, step])
        return h

    return [kit.random(24, 24) / 5], f


def used_both_ways(kit):
    x = kit.random(BATCH, 2, 24)
    return [kit.random(24, 30) / 5], lambda w: kit.xp.sin(kit.xp.tanh(x @ w[0]) @ w[0].T)


def time_first(kit):
    x = kit.random(3, BATCH, 24)
    return [kit.random(24, 24) / 5], lambda w: kit.xp.tanh(x @ w[0]).swapaxes(0, 1)


def sliced_and_unused(kit):
    x = kit.random(BATCH, 2, 24)
    weights = [kit.random(24, 48) / 5, kit.random(3)]
    return weights, lambda w: kit.xp.tanh(x @ w[0][:, :24]) * (x @ w[0][:, 24:])


def decayed(kit):
    weights, f = dense(kit)
    return weights, lambda w: f(w) + (w[0] ** 2).sum() / 50


NETWORKS = {
    "dense": (dense, 2),
    "dense, at many positions": (partial(dense, length=40), 0),
    "embedding": (embedding, 2),
    "tied embedding": (partial(embedding, tied=True), 2),
    "convolution": (partial(convolution, padding=0, side=3), 1),
    "strided convolution": (partial(convolution, side=4, stride=3, dilation=2), 1),
    "large image": (partial(convolution, side=9), 0),
    "grouped convolution": (partial(convolution, groups=2, side=6), 0),
    "recurrent": (recurrent, 1),
    "used both ways": (used_both_ways, 1),
    "time first": (time_first, 1),
    "sliced and unused": (sliced_and_unused, 1),
    "weight decay": (decayed, None),
}
"""And how many of their gradients are left to Gram matrices."""


def problem(kit, name, outputs=None):
    weights, f = NETWORKS[name][0](kit)

    def losses(weights):
        y = f(weights).reshape(BATCH, -1)
        return (y**2).sum(1) if outputs is None else y[:, :outputs]

    return losses, weights


@pytest.mark.parametrize("name", NETWORKS)
def test_norms_kernel_and_clipped_sum(kit, name):
    losses, weights = problem(kit, name)
    J, matrix = dv.jacobian(losses, weights), kit.jacobian(losses, weights)
    close(kit.numpy(J.squared_norm(per="output", route="contract")), (matrix**2).sum(1))
    close(kit.numpy(J.gram(route="contract")), matrix @ matrix.T)
    check_clipped_sum(kit, J, matrix)
    if (factored := NETWORKS[name][1]) is not None:
        plan = J.plan("clipped_sum")
        assert f"({factored} gradient" in plan.method and "one backward pass" in str(plan)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("kind", [Kind.ROW_NORMS, Kind.CENTRED_GRAM], ids=lambda kind: kind.name)
def test_every_candidate_in_chunks_in_torch(name, kind):
    losses, weights = problem(TORCH, name, outputs=2)
    J, matrix = dv.jacobian(losses, weights), TORCH.jacobian(losses, weights)
    check_candidates(TORCH, J, matrix, kind, chunked=True)


@pytest.mark.parametrize("name", ["tied embedding", "strided convolution"])
def test_every_candidate_in_chunks_in_jax(name):
    losses, weights = problem(JAX, name, outputs=2)
    J, matrix = dv.jacobian(losses, weights), JAX.jacobian(losses, weights)
    check_candidates(JAX, J, matrix, Kind.ROW_NORMS, chunked=True)


@settings(max_examples=25)
@given(
    side=st.integers(3, 6),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    groups=st.sampled_from([1, 2, 4]),
)
def test_any_convolution_in_torch(side, stride, padding, groups):
    weights, f = convolution(TORCH, side, groups, stride=stride, padding=padding)
    losses = lambda w: f(w).square().sum((1, 2, 3))
    check_clipped_sum(TORCH, dv.jacobian(losses, weights), TORCH.jacobian(losses, weights))


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_indices_out_of_range_in_jax(mode):
    words = jnp.array([[0, 41, 39], [39, 39, 50], [45, 45, 1]])
    take = lambda table: jnp.take(table, words, 0, mode=mode, fill_value=0)
    losses, table = lambda w: jnp.sin(take(w) @ w.T + 1).sum((1, 2)), JAX.random(40, 24)
    check_clipped_sum(JAX, dv.jacobian(losses, table), JAX.jacobian(losses, table))


def test_a_padding_index_gets_no_gradient_in_torch():
    words, table = tokens(TORCH, 40, 5), TORCH.random(40, 24)
    losses = lambda w: (F.embedding(words, w, padding_idx=7) @ w.T).sin().sum((1, 2))
    J, matrix = dv.jacobian(losses, table), TORCH.jacobian(losses, table)
    check_clipped_sum(TORCH, J, matrix)
    close(TORCH.numpy(J.dense()), matrix)


def test_an_embedding_is_never_one_hot_in_torch():
    table, words = torch.randn(50_000, 16), torch.randint(50_000, (8, 32))
    J = dv.jacobian(lambda w: F.embedding(words, w).sin().sum((1, 2)), table)
    assert J.plan(per="output").flops < 8 * 32 * 32 * 16 * 4
    assert torch_peak(lambda: J.squared_norm(per="output")) < table.nbytes / 8
    assert torch_peak(lambda: J.clipped_sum(1.0)) < 1.2 * table.nbytes


def test_one_backward_pass_serves_norms_and_sum_in_torch():
    weights, apply = TORCH.mlp(200, 200, 200, 200, 10, dtype="float32")
    x = TORCH.random(32, 200, dtype="float32")
    losses = lambda w: apply(w, x).square().sum(1)
    J = dv.jacobian(losses, weights)
    J.clipped_sum(1.0)
    with FlopCounterMode(display=False) as ours:
        J.clipped_sum(1.0)
    with FlopCounterMode(display=False) as forward:
        losses(weights)
    assert ours.get_total_flops() < 2 * forward.get_total_flops()


@pytest.mark.parametrize("route", ["stream", "loop"])
def test_other_routes_take_two_passes(kit, route):
    losses, weights = problem(kit, "dense")
    J = dv.jacobian(losses, weights)
    check_clipped_sum(kit, J, kit.jacobian(losses, weights), route=route)
    assert "second backward pass" in str(J.plan("clipped_sum", route=route))


def test_any_matrix_can_be_clipped(kit):
    (weights, apply), x = kit.mlp(3, 5, 4), kit.random(2, 3)
    for f in partial(apply, weights), lambda x: kit.xp.exp(1j * apply(weights, x)):
        J, matrix = dv.jacobian(f, x, batched=True), kit.jacobian(f, x, batched=True)
        check_clipped_sum(kit, J, matrix)
    check_clipped_sum(kit, J.H, matrix.conj().swapaxes(1, 2))


def test_zero_rows_and_an_infinite_bound(kit):
    (weights, f), mask = dense(kit), kit.array([1.0, 0.0, 1.0, 0.0], "float64")
    losses = lambda w: f(w).sum((1, 2)) * mask
    value, norms = dv.jacobian(losses, weights).clipped_sum(np.inf)
    close(kit.flat(value), kit.jacobian(losses, weights).sum(0))
    assert kit.numpy(norms)[1] == 0
    gradient = kit.grad(lambda w: dv.jacobian(losses, w).clipped_sum(1.0).norms.sum(), weights)
    assert np.isfinite(kit.flat(gradient)).all()


def test_gradients_that_cancel_between_positions_are_clipped_by_their_true_norm(kit):
    row, signs = kit.random(BATCH, 1, 64, dtype="float32"), kit.array([1, -1], "float32")
    x = kit.xp.concatenate([row, 1.0005 * row], 1)
    losses = lambda w: (x @ w).sum(2) @ signs
    with pytest.warns(RuntimeWarning, match="cancelled"):
        norms = dv.jacobian(losses, kit.random(64, 30, dtype="float32")).clipped_sum(1.0).norms
    wanted = np.linalg.norm(kit.numpy(x[:, 0] - x[:, 1]), axis=1) * 30**0.5
    close(kit.numpy(norms), wanted, 1e-3)


@pytest.mark.parametrize("bound", [0, -1.0, np.nan, "1", None, True, np.ones(2), np.array(-1.0)])
def test_a_bad_bound(kit, bound):
    with pytest.raises(dv.DerivantError, match=r"(?s)J\.clipped_sum: max_norm.*positive number"):
        dv.jacobian(kit.xp.sin, kit.random(3)).clipped_sum(bound)


def test_the_bound_may_be_traced_in_jax():
    losses, weights = problem(JAX, "tied embedding")
    result = jax.jit(lambda w, bound: dv.jacobian(losses, w).clipped_sum(bound))(weights, 3.0)
    close(JAX.flat(result.value), clipped(JAX.jacobian(losses, weights), 3.0)[0])


def test_the_clipped_sum_can_be_differentiated(kit):
    losses, weights = problem(kit, "tied embedding")
    step = kit.map(lambda a: kit.random(*a.shape, seed=9), weights)

    def objective(weights):
        value, norms = dv.jacobian(losses, weights).clipped_sum(2.0)
        return kit.xp.sin(value[0]).sum() + norms.sum()

    def along(t):
        moved = kit.map(lambda a, b: a + float(t[0]) * b, weights, step)
        value, norms = clipped(kit.jacobian(losses, moved), 2.0)
        return np.sin(value[: 40 * 24]).sum() + norms.sum()

    slope = kit.flat(kit.grad(objective, weights)) @ kit.flat(step)
    close(slope, differences(along, np.zeros(1))[0], 1e-6)


@pytest.mark.parametrize("member", ["squared_norm", "clipped_sum"])
def test_gradients_through_fused_kernels_in_torch(member):
    """The kernels give the values. PyTorch's own derivatives of them are wrong, or missing."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True).double()
    x, weights = TORCH.random(3, 4, 8), list(layer.parameters())
    losses = lambda m: m(x).sin().sum((1, 2))
    step = [TORCH.random(*w.shape, seed=9) for w in weights]

    def along(t):
        given = {
            n: w + float(t[0]) * s for (n, w), s in zip(layer.named_parameters(), step, strict=True)
        }
        f = lambda p: losses(lambda x: torch.func.functional_call(layer, p, (x,)))
        return (TORCH.jacobian(f, given) ** 2).sum()

    J = dv.jacobian(losses, layer)
    assert "kernels" in J.plan("clipped_sum").method
    if member == "clipped_sum":
        total = J.clipped_sum(1.0).norms.square().sum()
    else:
        total = J.squared_norm(per="output", route="contract").sum()
    slope = TORCH.flat(torch.autograd.grad(total, weights)) @ TORCH.flat(step)
    close(slope, differences(along, np.zeros(1))[0], 1e-6)


def test_a_traced_step_clips_alike_in_torch():
    model = nn.Sequential(nn.Embedding(40, 24), nn.LayerNorm(24), nn.Linear(24, 30))
    step = lambda x: dv.jacobian(lambda m: m(x).sin().sum((1, 2)), model).clipped_sum(1.0).value
    traced = dv.simplify(step)
    for _ in range(2):
        words = torch.randint(40, (BATCH, 3))
        torch.testing.assert_close(traced(words), step(words))


@pytest.mark.parametrize(
    "model",
    [
        cases.Model("cnn", 8, 2, 3, 8),
        cases.Model("transformer", 32, 1, 3, 4),
        cases.Model("gru", 16, 1, 3, 4),
        cases.Model("gpt", 32, 1, 3, 4, 100),
    ],
    ids=lambda model: model.kind,
)
@pytest.mark.parametrize("quantity", ["norms", "clipped"])
def test_real_networks_agree_with_vmap_in_torch(model, quantity):
    task = torch_ways.Problem(cases.Case(model, quantity))
    (plain,) = task.plain_ways().values()
    close(TORCH.flat(task.ours()()), TORCH.flat(plain()), 1e-4)


@pytest.mark.parametrize("member", ["squared_norm", "clipped_sum"])
def test_ten_times_the_batch_takes_no_more_memory_in_torch(member):
    model, budget = nn.Sequential(nn.Conv1d(4, 32, 3), nn.Tanh(), nn.Conv1d(32, 32, 3)), 2_000_000
    flops = []
    for batch in 40, 400:
        x = torch.randn(batch, 4, 16)
        losses = lambda m, x=x: m(x).sin().sum((1, 2))
        operator = partial(dv.jacobian, losses, model, memory=budget)

        def work(operator=operator):
            J = operator()
            return J.clipped_sum(1.0) if member == "clipped_sum" else J.squared_norm(per="output")

        with torch.no_grad():
            flops.append(operator().plan(per="output").flops)
            ours = torch_peak(work)
        assert ours - torch_peak(lambda f=losses: f(model).sum().backward()) <= budget
    assert flops[1] <= 11 * flops[0]


def test_the_floats_of_an_equinox_model_are_settings_in_jax():
    class Scaled(eqx.Module):
        attention: eqx.nn.MultiheadAttention
        scale: float = 0.5

    model, x = Scaled(eqx.nn.MultiheadAttention(1, 4, key=jax.random.key(0))), JAX.random(3, 2, 4)
    losses = lambda m: jax.vmap(lambda x: m.scale * m.attention(x, x, x))(x).sum((1, 2))
    rows = JAX.flat(eqx.filter_jacrev(losses)(model), batched=True)
    J = dv.jacobian(losses, model)
    check_clipped_sum(JAX, J, rows)
    assert eqx.apply_updates(model, J.clipped_sum(1.0).value).scale == 0.5


@pytest.mark.parametrize("grad_mode", [False, True])
def test_an_lstm_is_taken_layer_by_layer_in_torch(grad_mode):
    model, x = nn.LSTM(8, 32, 2, batch_first=True), torch.randn(BATCH, 5, 8)
    losses = lambda m: m(x)[0].sum((1, 2))
    with torch.set_grad_enabled(grad_mode):
        J = dv.jacobian(losses, model)
        assert "one backward pass" in str(J.plan("clipped_sum"))
        norms = J.clipped_sum(1.0).norms
    rows = [torch.autograd.grad(losses(model)[i], list(model.parameters())) for i in range(BATCH)]
    close(TORCH.numpy(norms), [np.linalg.norm(TORCH.flat(row)) for row in rows], 1e-4)


def test_a_mean_loss_is_not_clipped_as_one_row(kit):
    with pytest.raises(dv.DerivantError, match=r"(?s)is a single number.*for each sample"):
        dv.jacobian(lambda w: kit.xp.sin(w).mean(), kit.random(3)).clipped_sum(1.0)


def test_the_least_budget_is_that_of_the_values_in_torch():
    """Grad mode is on, but the result need not be differentiated."""
    model, x = (
        nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)),
        torch.randn(32, 4, 64),
    )
    gram = lambda memory: dv.jacobian(lambda m: m(x).sum((1, 2)), model, memory=memory).gram()
    with pytest.raises(dv.MemoryBudgetError) as error:
        gram(1000)
    least = float(re.search('memory="(.*) kB"', str(error.value))[1]) * 1000
    gram(int(least))
    with pytest.raises(dv.MemoryBudgetError):
        gram(int(0.9 * least))


@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize(("dtype", "rows"), [("uint8", 256), ("uint8", 300), ("int8", 128)])
def test_indices_too_narrow_to_count_the_rows_in_jax(dtype, rows, mode):
    words, table = jnp.array([[0, 127, 99], [99, 99, 50]], dtype), JAX.random(rows, 8)
    losses = lambda w: jnp.sin(jnp.take(w, words, 0, mode=mode)).sum((1, 2))
    check_clipped_sum(JAX, dv.jacobian(losses, table), JAX.jacobian(losses, table))


def test_a_layer_before_a_scan_over_layers_in_jax():
    """The state that the scan gives back is in the recording, but its cotangents are not."""
    words, weights = tokens(JAX, 40, 3), [JAX.random(40, 24), JAX.random(3, 24, 24) / 5]

    def losses(w):
        h, _ = jax.lax.scan(lambda h, layer: (h + jnp.tanh(h @ layer), None), w[0][words], w[1])
        return jnp.sin(h).sum((1, 2))

    J, matrix = dv.jacobian(losses, weights), JAX.jacobian(losses, weights)
    check_clipped_sum(JAX, J, matrix)
    check_candidates(JAX, J, matrix, Kind.ROW_NORMS, chunked=False)
