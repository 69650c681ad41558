"""Each way in which an accelerator is unlike the CPU: threads, kernels, precision and reads."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from cuda_kernels import CHOICE
from kits import TORCH
from oracles import close
from stand_in import DEVICE, moved, without_float64
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_catalogue import Cube, Model

import derivant as dv
from derivant._backends.torch.core.distributed import ProcessGroup

aten = torch.ops.aten


def on_device(*shape, dtype="float64", seed=0):
    return TORCH.random(*shape, dtype=dtype, seed=seed).to(DEVICE)


def same(found, wanted, tolerance=1e-10):
    close(TORCH.flat(found), TORCH.flat(wanted), tolerance)


def plain_penalty(f, x):
    """Each sample's ‖J‖², by plain reverse mode, with its graph."""
    y = f(x := x.detach().requires_grad_()).flatten(1)
    rows = (torch.autograd.grad(column.sum(), x, create_graph=True)[0] for column in y.T)
    return sum(row.flatten(1).square().sum(1) for row in rows)


def with_gradients(penalty, model):
    weights = list(model.parameters())
    return penalty, torch.autograd.grad(penalty.sum(), weights, materialize_grads=True)


# Autograd's worker thread


def forces(x, weight):
    return torch.autograd.grad(Cube.apply(x @ weight).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("inference", [False, True])
def test_a_backward_pass_inside_f(inference):
    def results(x, weight):
        for _ in range(20):  # so that the two threads' counts differ
            forces(x.detach().requires_grad_(), weight).sum().backward()
        f, parameter = lambda x: forces(x, weight).sin().sum(), nn.Parameter(x)
        with torch.inference_mode(inference):
            laplacian = dv.laplacian(f, x).laplacian
            return [laplacian, dv.jacobian(f, parameter).dense()], dv.memory(f, x).saved_bytes

    point = TORCH.random(8, 3), TORCH.random(3, 5)
    (found, saved), (wanted, saved_on_cpu) = results(*moved(point)), results(*point)
    same(found, wanted)
    assert saved == saved_on_cpu


def test_a_graph_from_the_worker_thread_is_not_consumed():
    x = on_device(3).requires_grad_()
    for _ in range(50):
        (slope,) = torch.autograd.grad(x.sin().sum(), x, create_graph=True)

    def report():  # on a thread that has made fewer nodes
        return dv.memory(lambda y: (y * slope).sum(), x.detach())

    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(report).result().saved_bytes == 0
    same(torch.autograd.grad(slope.sum(), x), -x.sin())


@pytest.mark.parametrize("default", [True, False])
def test_an_executors_threads_get_the_default_device_and_autocast(default):
    f = lambda x: (x + torch.ones(3, device=None if default else DEVICE)) @ x.T
    items = [on_device(n, 3, dtype="float32") for n in (1, 2, 3)]
    with (
        ThreadPoolExecutor(2) as executor,
        DEVICE if default else torch.autocast(DEVICE.type, torch.bfloat16),
    ):
        found, wanted = dv.ragged.map(f, items, executor=executor), list(map(f, items))
    assert [y.dtype for y in found] == [y.dtype for y in wanted]
    same(found, wanted)


def test_ranks_send_messages_from_the_device_of_x(monkeypatch):
    group = mock.Mock(torch.distributed.ProcessGroup, size=lambda: 1, rank=lambda: 0)
    sent = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("meta"))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(torch.distributed, "all_gather", lambda rows, x, _: sent.append(x.device))
    ProcessGroup.of(group, [3, on_device(2)], "test").gathered([1])
    assert sent == [DEVICE]


# CUDA's kernels


class Attention(nn.Module):
    """Two queries, and more keys."""

    def __init__(self, attend):
        super().__init__()
        self.project, self.attend = nn.Linear(4, 12).double(), attend

    def forward(self, x):
        q, k, v = self.project(x)[:, None].chunk(3, -1)
        return self.attend(q[:, :, :2], k, v)


def written_out(diagonal):
    def attend(q, k, v):
        seen = torch.ones(2, 5, dtype=torch.bool).tril(diagonal)
        return (q @ k.mT / 2).masked_fill(~seen, -torch.inf).softmax(-1) @ v

    return attend


@pytest.mark.parametrize(
    ("kernel", "causal", "diagonal"),
    [("flash", True, 3), ("efficient", True, 0), ("cudnn", True, 0)]
    + [(kernel, False, 5) for kernel in ("flash", "efficient", "cudnn")],
)
@pytest.mark.parametrize("route", ["stream", "contract", "loop"])
def test_each_attention_kernel_has_its_rule(kernel, causal, diagonal, route):
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    extras = () if kernel == "flash" else (None, True)
    plain, x = Attention(written_out(diagonal)), TORCH.random(3, 5, 4)
    fused = copy.deepcopy(plain).to(DEVICE)
    fused.attend = lambda *inputs: op(*inputs, *extras, 0.0, causal)[0]
    found = dv.jacobian(fused, x.to(DEVICE), batched=True).squared_norm(route=route)
    same(with_gradients(found, fused), with_gradients(plain_penalty(plain, x), plain))


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_attention_with_dropout(kernel, monkeypatch):
    monkeypatch.setattr(CHOICE, "attention", kernel)
    model = Attention(lambda *inputs: F.scaled_dot_product_attention(*inputs, dropout_p=0.3))
    model, x = model.to(DEVICE), on_device(2, 5, 4)
    before = torch.get_rng_state()
    for f in model, lambda x: checkpoint(model, x, use_reentrant=False):
        assert (report := dv.check(f, x)).ok, report
    assert torch.equal(torch.get_rng_state(), before)
    with torch.no_grad():
        found = dv.jacobian(model, x, batched=True).dense()
    torch.set_rng_state(before)
    close(TORCH.numpy(found), TORCH.jacobian(model, x, batched=True))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("make", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_penalty_through_cudnns_recurrent_layers(make, training):
    layer = make(3, 2, 2, batch_first=True, bidirectional=True).double().train(training)
    plain, x = Model(lambda x, f: f(x)[0], layer), TORCH.random(2, 3, 3)
    fused = copy.deepcopy(plain).to(DEVICE)
    found = dv.jacobian(fused, x.to(DEVICE), batched=True).squared_norm()
    same(with_gradients(found, fused), with_gradients(plain_penalty(plain, x), plain))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recurrent_layer_inside_a_checkpoint(reentrant):
    plain = Model(lambda x, f: f(x)[0].sin(), nn.LSTM(3, 2, batch_first=True).double())
    fused, x = copy.deepcopy(plain).to(DEVICE), TORCH.random(2, 3, 3)
    J = dv.jacobian(
        lambda x: checkpoint(fused, x, use_reentrant=reentrant), x.to(DEVICE), batched=True
    )
    (J.squared_norm().sum() + J.value.sum()).backward()
    (plain_penalty(plain, x).sum() + plain(x).sum()).backward()
    same(*([weight.grad for weight in model.parameters()] for model in (fused, plain)))


@pytest.mark.parametrize("op", [torch._cudnn_rnn, aten._cudnn_rnn.default])
def test_cudnns_operator_called_by_name(op):
    layer, x = nn.RNN(3, 2, batch_first=True).double(), TORCH.random(2, 3, 3)
    wanted = with_gradients(plain_penalty(lambda x: layer(x)[0], x), layer)
    weights, hidden = list(layer.to(DEVICE).parameters()), on_device(1, 2, 2) * 0
    options = 1, 2, 0, 1, True, 0.0, True, False, [], None
    f = lambda x: op(x, weights, 4, None, hidden, None, *options)[0]
    same(with_gradients(dv.jacobian(f, x.to(DEVICE), batched=True).squared_norm(), layer), wanted)


def test_fused_dropout_keeps_the_forward_laplacian():
    weight, x = on_device(3, 6).requires_grad_(), on_device(4, 3)
    f = lambda x: F.dropout((x @ weight).tanh(), 0.4).square().sum(1)
    assert "native_dropout" in dv.graph(f, x.detach().requires_grad_())._content("json").decode()
    assert dv.hessian(f, x, batched=True).plan("trace").route == "laplacian"
    torch.manual_seed(1)
    found = dv.laplacian(f, x, batched=True).laplacian
    torch.manual_seed(1)
    wanted = torch.autograd.functional.hessian(lambda x: f(x).sum(), x, create_graph=True)
    wanted = torch.einsum("bibi->b", wanted)
    same(
        [found, *torch.autograd.grad(found.sum(), weight)],
        [wanted, *torch.autograd.grad(wanted.sum(), weight)],
    )


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_dropout_is_replayed_and_the_generator_left_alone(reentrant):
    drop = lambda x: F.dropout(x.sin()) * torch.rand_like(x)
    f = drop if reentrant is None else lambda x: checkpoint(drop, x, use_reentrant=reentrant)
    x, before = on_device(20), torch.get_rng_state()
    assert (report := dv.check(f, x)).ok, report
    assert dv.memory(lambda x: f(x).sum(), x).peak_bytes
    assert torch.equal(torch.get_rng_state(), before)
    g = dv.simplify(drop)
    assert not torch.equal(g(x), g(x))


def test_cudnns_batch_norm_in_training():
    plain = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh()).double()
    fused, x = copy.deepcopy(plain).to(DEVICE), TORCH.random(5, 3)
    found = dv.jacobian(fused, x.to(DEVICE)).squared_norm(route="stream")
    wanted = dv.jacobian(plain, x).squared_norm(route="stream")
    close(TORCH.numpy(found), (TORCH.jacobian(plain, x) ** 2).sum())
    same(with_gradients(found, fused), with_gradients(wanted, plain))


def test_sparse_patterns_svds_batched_maps_and_timing():
    x, matrix = on_device(40), on_device(6, 4)
    J = dv.jacobian(lambda v: v[1:] * v[:-1].sin(), x)
    same(J.dense(route="colour"), J.dense(route="loop"))
    same(dv.ragged.svd([matrix], 2)[0], dv.ragged.svd([matrix.cpu()], 2)[0])
    f, items = lambda v: v.sin().exp().sum(), list(on_device(300, 2))
    same(dv.ragged.map(f, items), list(map(f, items)))
    assert "standin" in repr(dv.bench({"f": f}, x, seconds=0))


# TF32


def test_the_guard_of_a_gram_form_uses_the_precision_in_force(tf32):
    first, second = on_device(60, 8, dtype="float32"), on_device(8, 60, dtype="float32", seed=1)
    # Each hidden unit has a twin, whose effect on the output nearly undoes its own.
    first, second = torch.cat([first, first], 1) / 8, torch.cat([second, -0.9 * second])
    f, x = lambda x: (x @ first.to(x)).tanh() @ second.to(x), on_device(4, 60, dtype="float32")
    with pytest.warns(RuntimeWarning, match="have not cancelled"):
        found = dv.jacobian(f, x, batched=True).squared_norm(route="contract")
    close(TORCH.numpy(found), TORCH.numpy(plain_penalty(f, x.cpu().double())), 4e-3)


def test_an_ordinary_network_keeps_its_gram_form_under_tf32(tf32):
    model = nn.Sequential(
        nn.Linear(60, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 60)
    )
    x = TORCH.random(32, 60, dtype="float32")
    wanted = plain_penalty(model, x)
    same(
        dv.jacobian(model.to(DEVICE), x.to(DEVICE), batched=True).squared_norm(route="contract"),
        wanted,
        4e-3,
    )


@pytest.mark.filterwarnings("ignore:derivant")
@pytest.mark.parametrize("clipped", [False, True])
def test_the_linearity_test_allows_for_tf32(tf32, clipped):
    weight, passes = on_device(64, 64, dtype="float32"), []

    def backward(x, u):
        passes.append(1)
        gradient = u @ weight.T
        gradient = gradient.clamp(-9, 9) if clipped else gradient
        return (torch.from_numpy(gradient.numpy(force=True)).to(DEVICE),)

    x, u = on_device(64, dtype="float32")[None], 3 * on_device(64, dtype="float32", seed=1)[None]
    with torch.no_grad():
        J = dv.jacobian(TORCH.custom(lambda x: x @ weight, backward), x)
        passes.clear()
        same(J.T @ u, u @ weight.T, 4e-3)
    assert len(passes) > 64 if clipped else len(passes) < 10


@pytest.mark.parametrize("widened", [True, False])
@pytest.mark.parametrize("convolving", [False, True])
def test_the_checker_allows_for_tf32(tf32, set_precision, widened, convolving):
    """By default CUDA rounds convolutions alone."""
    model, x = (
        nn.Sequential(nn.Linear(30, 30), nn.Tanh(), nn.Linear(30, 3)),
        on_device(2, 30, dtype="float32"),
    )
    if convolving:
        set_precision(torch.backends.cuda.matmul, "ieee")
        model = nn.Sequential(nn.Conv1d(2, 4, 5), nn.Tanh(), nn.Conv1d(4, 1, 5))
    model, slipped = model.to(DEVICE), TORCH.custom(lambda x: x * 1, lambda x, u: (-u,))
    with nullcontext() if widened else without_float64():
        report = dv.check(model, x)
        assert report.ok if widened else report.verdict != "wrong", report
        assert dv.check(lambda x: slipped(model(x)), x).verdict == "wrong"


def test_candidates_that_round_differently_agree(tf32):
    a, b = on_device(30, 30, dtype="float32"), on_device(30, 30, dtype="float32", seed=1)
    candidates = {"product": lambda: a @ b, "sum": lambda: (a[..., None] * b).sum(1)}
    assert dv.bench(candidates, seconds=0).checked
