"""A warm `dv.jacobian` does little beyond the forward pass, and notices all that matters."""

import gc
import threading
import weakref
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import derivant as dv
from derivant._backends.torch.capture import deferral, linearize, signature, skipping, slot_program
from derivant._util.cache import BoundedCache


@pytest.fixture(autouse=True)
def recordings(monkeypatch):
    """For each recording of a backward pass, whether it kept its slots."""
    made, original = [], linearize.record_backward

    def counting(recorder, *args, **kwargs):
        made.append(recorder.keeps_slots)
        return original(recorder, *args, **kwargs)

    monkeypatch.setattr(linearize, "record_backward", counting)
    monkeypatch.setattr(deferral, "_REMEMBERED", BoundedCache(128))
    return made


@pytest.fixture
def no_programs(monkeypatch):
    """Slots cannot be traced back to saved tensors, so reading them records."""
    monkeypatch.setattr(slot_program.SlotTracer, "program", lambda self, held: None)


def point(*shape):
    generator = torch.Generator(torch.get_default_device()).manual_seed(len(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def plain(f, x):
    return torch.autograd.functional.jacobian(f, x).reshape(-1, x.numel())


def warm(f, x, **options):
    dv.jacobian(f, x, **options)
    return dv.jacobian(f, x, **options)


def is_deferred(J):
    return J._matrix.linearization.deferred


def as_recorded(linearization):
    return linearization.late.recorded() if linearization.deferred else linearization


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)).double()


def cnn():
    block = nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*block, nn.Flatten(), nn.Linear(16, 3)).double()


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


MODELS = {
    "mlp": (mlp, (3, 4)),
    "cnn": (cnn, (3, 2, 4, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), (3, 2, 4)),
    "lstm": (lambda: Recurrent(2, 3, batch_first=True), (3, 4, 2)),
}


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_warm_call_records_nothing(name, grad, recordings):
    model, x = MODELS[name][0]().double(), point(*MODELS[name][1])
    wanted = plain(model, x).square().sum(1).view(3, -1).sum(1)
    with torch.set_grad_enabled(grad):
        J = warm(model, x, batched=True)
        norms = J.squared_norm(route="loop")
        assert len(recordings) == 1 and is_deferred(J)
        assert J._matrix.linearization.connected == norms.requires_grad == grad
        torch.testing.assert_close(norms, wanted)
        torch.testing.assert_close(J.squared_norm(route="stream"), wanted)
        J.dense(route="stream")
    assert len(recordings) == 1 and not is_deferred(J)


@pytest.mark.parametrize("route", ["loop", "contract"])
def test_weight_gradients_do_not_depend_on_when_slots_are_recorded(route):
    model, x = mlp(), point(3, 4)
    matrix = torch.autograd.functional.jacobian(model, x, create_graph=True)
    J = warm(model, x, batched=True)
    with torch.inference_mode():
        J.trace(route=route)
    ours, theirs = (
        torch.autograd.grad(y.sum(), model[0].weight)
        for y in (J.squared_norm(route=route), matrix.square())
    )
    torch.testing.assert_close(ours, theirs)


def test_a_warm_recording_runs_no_kernel_on_cotangents(no_programs):
    model, x = cnn(), point(3, 2, 4, 4)
    parameters = dict(model.named_parameters())
    f = lambda p: torch.func.functional_call(model, p, (x,))
    J = warm(f, parameters)
    with torch.profiler.profile() as profile:
        J._matrix.linearization.recorded()
    # The profiler shows an operator once on its way to the recorder, and again if it runs.
    counts = Counter(event.name.removeprefix("aten::") for event in profile.events())
    once = "convolution_backward", "threshold_backward", "max_pool2d_with_indices_backward"
    assert [counts[name] for name in once] == [1, 1, 1]
    assert counts["mm"] == 2


@pytest.fixture
def poisoned(monkeypatch):
    """Uninitialised memory holds NaN."""
    original = skipping.Skipper._noted
    noted = lambda self, tensor: original(self, tensor).fill_(torch.nan)
    monkeypatch.setattr(skipping.Skipper, "_noted", noted)


@pytest.mark.parametrize("unheard", [False, True])
def test_a_hook_sees_no_uninitialised_memory(unheard, poisoned):
    model, seen = mlp(), []

    def f(x):
        h = model(x)
        with torch._C.DisableTorchFunction() if unheard else torch.enable_grad():
            h.register_hook(lambda g: seen.extend(g.flatten().tolist()))
        return model(h).prod(1)

    J = dv.jacobian(f, x := point(3, 4))
    assert seen and torch.tensor(seen).isfinite().all()
    torch.testing.assert_close(J.dense(), plain(f, x))


def test_a_kernel_that_runs_sees_no_uninitialised_memory(poisoned, no_programs, monkeypatch):
    model, original, finite = cnn(), skipping.Skipper.run, []

    def run(self, *call):
        result = original(self, *call)
        finite.extend(bool(y.isfinite().all()) for y in skipping.tensors_within(result))
        return result

    monkeypatch.setattr(skipping.Skipper, "run", run)
    monkeypatch.setattr(skipping, "_LAYOUTS", BoundedCache(64))
    warm(model, point(3, 2, 4, 4)).dense(route="stream")
    assert finite and all(finite)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_sees_no_uninitialised_memory(poisoned):
    model, x = mlp(), point(3, 4)
    warm(model, x).dense(route="stream")
    with torch.autograd.detect_anomaly():
        torch.testing.assert_close(dv.jacobian(model, x).dense(), plain(model, x))


def hooked(x, coupled):
    h = x.sin()
    if coupled:
        h.register_hook(lambda g: g.flip(0))
    return h * 2


def on_another_thread(x, coupled):
    results = [torch.ones(4, 4, dtype=x.dtype, requires_grad=True).flip(0)]
    if coupled:
        thread = threading.Thread(target=lambda: results.append(x.flip(0)))
        thread.start()
        thread.join()
    return x + results[-1]


def written_through_a_view(x, coupled):
    y = x.clone()
    y[torch.tensor(int(coupled))] += x[0]
    return y


def concatenated(x, coupled):
    pad = lambda n: x.new_zeros(n, 4)
    return torch.cat([pad(1 + coupled), x, pad(2 - coupled)])[1:5]


COUPLINGS = {
    "softmax": lambda x, coupled: x.softmax(0 if coupled else 1),
    "axis in a tensor": lambda x, coupled: x.cumsum(torch.tensor(0 if coupled else 1)),
    "training": lambda x, coupled: functional.batch_norm(
        x, x.new_zeros(4), x.new_ones(4), training=coupled
    ),
    "data flow": lambda x, coupled: [h := x.sin(), h.flip(0)][coupled] + x,
    "detach": lambda x, coupled: x - (x.mean(0) if coupled else x.mean(0).detach()),
    "integer factor": lambda x, coupled: x - int(coupled) * x.mean(0),
    "hook": hooked,
    "thread": on_another_thread,
    "write": written_through_a_view,
    "constant's size": concatenated,
}


@pytest.mark.parametrize("name", COUPLINGS)
def test_a_change_that_couples_samples_is_noticed(name):
    x = point(4, 4)
    apart = lambda x: COUPLINGS[name](x, False)
    warm(apart, x, batched=True)
    with pytest.raises(dv.CoupledBatchError):
        dv.jacobian(lambda x: COUPLINGS[name](x, True), x, batched=True)


def test_a_changing_float_shares_the_recording(recordings):
    x = point(3)
    for time in 0.5, 1.0, 0.0, -2.5:
        f = lambda x, t=time: (x * t + t).sin() / (t + 3)
        torch.testing.assert_close(dv.jacobian(f, x).dense(route="loop"), plain(f, x))
    assert len(recordings) == 1


UNARY = [
    torch.tanh,
    torch.relu,
    functional.silu,
    lambda x: x.softmax(0),
    lambda x: x.softmax(1),
    lambda x: x.T,
    lambda x: x * 2,
    lambda x: x * 3,
    lambda x: x * 0.5,
    lambda x: x @ x,
    lambda x: x + x.detach(),
    lambda x: x[torch.tensor(0)] + x,
    lambda x: x[torch.tensor(1)] + x,
    lambda x: x.prod(0) + x,
    lambda x: x.clone().mul_(2),
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(UNARY), min_size=1, max_size=2), st.booleans())
def test_a_remembered_derivative_is_the_one_that_is_recorded(steps, grad):
    def f(x):
        for step in steps:
            x = step(x)
        return x

    x = point(3, 3).requires_grad_(grad)
    for _ in range(2):
        J = dv.jacobian(f, x)
        linearization = J._matrix.linearization
        assert as_recorded(linearization).derivative.key == linearization.derivative.key
    torch.testing.assert_close(J.dense(route="stream"), plain(f, x))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, u: 2 * u)


@pytest.mark.parametrize(
    "f",
    [
        Doubled.apply,
        lambda x: x.prod(0),
        lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0],
    ],
)
def test_what_a_signature_cannot_show_is_recorded_each_time(f, recordings):
    assert not is_deferred(warm(f, point(2, 2)))
    assert len(recordings) == 2


def test_a_late_recording_corrects_a_mistaken_signature(monkeypatch, no_programs):
    monkeypatch.setattr(signature, "Hashed", lambda parts: 0)
    x, f = point(3, 3), lambda x: (x.sin() @ x).softmax(1)
    members = [
        lambda J: J.dense(route="contract"),
        lambda J: torch.cat([block for _, block in J.columns()], 1),
        lambda J: torch.stack([(J.T @ u.view(3, 3)).flatten() for u in torch.eye(9).double()]),
    ]
    for member in members:
        dv.jacobian(torch.exp, x)
        J = dv.jacobian(f, x)
        assert is_deferred(J)
        torch.testing.assert_close(member(J), plain(f, x))
        torch.testing.assert_close(J.dense(route="loop"), plain(f, x))


def test_a_plan_names_the_lines_of_this_call():
    x = point(3)
    dv.jacobian(lambda x: x.sin(), x)
    J = dv.jacobian(f := lambda x: x.sin(), x)
    assert is_deferred(J)
    lines = {node.site.line.number for node in J._matrix.linearization.graph.nodes}
    assert lines == {f.__code__.co_firstlineno}


WRITES = {
    "version": lambda model, J: model[0].weight.detach().mul_(2),
    "data": lambda model, J: model[2].weight.data.mul_(2),
    "result": lambda model, J: J.value.data.zero_(),
}


@pytest.mark.parametrize("route", ["loop", "contract"])
@pytest.mark.parametrize("write", WRITES)
def test_deferred_slots_are_never_stale(write, route):
    model = mlp().append(nn.Tanh())
    J = warm(model, point(3, 4), batched=True)
    WRITES[write](model, J)
    assert J.plan("trace")
    with pytest.raises(dv.DerivantError, match="changed in place"):
        J.trace(route=route)


@pytest.mark.parametrize("dropout", [torch.native_dropout, torch.ops.aten.native_dropout.default])
def test_a_setting_that_only_the_call_shows(dropout):
    w, x = point(6, 6).requires_grad_(), point(6)
    for train in True, True, False, False, None:
        f = lambda x, train=train: dropout((w @ x).tanh(), 0.5, train=train)[0]
        torch.manual_seed(1)
        wanted = plain(f, x).square().sum()
        torch.manual_seed(1)
        torch.testing.assert_close(dv.jacobian(f, x).squared_norm(route="contract"), wanted)


def test_a_weight_that_is_frozen_meanwhile_keeps_its_gradient():
    w, x = point(5, 5).requires_grad_(), point(5)
    f = lambda x: (x[None] @ w).tanh()
    wanted = torch.autograd.functional.jacobian(f, x, create_graph=True).square().sum()
    J = warm(f, x)
    w.requires_grad_(False)
    found = J.squared_norm(route="contract")
    assert not w.requires_grad
    w.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(y, w) for y in (found, wanted)))


def test_an_activation_that_is_detached_meanwhile_is_noticed():
    w, kept = point(5, 5).requires_grad_(), []
    J = warm(lambda x: (kept.append(w @ x) or kept[-1]).sin(), point(5))
    kept[-1].detach_()
    with pytest.raises(dv.DerivantError, match="detached in place"):
        J.squared_norm(route="contract")


def test_a_buffer_that_f_updates_and_then_reads_is_never_stale():
    w, buffer = point(5, 5).requires_grad_(), point(5).abs()
    for _ in "recorded", "remembered":
        J = dv.jacobian(lambda x: (w @ x) / buffer.mul_(2), point(5))
        buffer.data.mul_(2)
        with pytest.raises(dv.DerivantError, match="changed in place"):
            J.squared_norm()


@pytest.mark.parametrize("route", ["loop", None])
def test_a_gradient_scaled_by_frequency_has_no_outer_gradient(route):
    tokens, w, x = torch.tensor([1, 1, 2]), point(3, 3).requires_grad_(), point(3, 3)
    f = lambda x: functional.embedding(tokens, x, scale_grad_by_freq=True) * w
    norm = warm(f, x).squared_norm(route=route)
    torch.testing.assert_close(norm, plain(f, x).square().sum())
    with pytest.raises(dv.DerivantError, match="is not the derivative"):
        norm.backward()


def test_a_later_hook_is_no_part_of_a_deferred_recording(no_programs):
    model, x = mlp(), point(3, 4)
    J = warm(model, x)
    J.value.register_hook(lambda g: 2 * g)
    torch.testing.assert_close(J.dense(route="stream"), plain(model, x))
    assert torch.autograd.grad(J.value.sum(), model[2].bias)[0].tolist() == [6] * 4


@pytest.mark.parametrize("route", ["loop", "stream"])
def test_a_later_write_to_the_value_is_no_part_of_the_derivative(route):
    model, x = mlp(), point(3, 4)
    J = warm(model, x)
    J.value.mul_(2)
    torch.testing.assert_close(J.dense(route=route), plain(model, x))


def test_a_recording_is_made_before_a_backward_pass_frees_the_graph(no_programs):
    model, x = mlp(), point(3, 4)
    J = warm(model, x)
    J.value.sum().backward()
    with torch.no_grad():
        torch.testing.assert_close(J.dense(route="stream"), plain(model, x))


def test_a_training_step_on_the_loop_route_records_nothing(recordings, no_programs):
    J = warm(mlp(), point(3, 4), batched=True)
    (J.value.sum() + J.squared_norm(route="loop").sum()).backward()
    assert len(recordings) == 1
    with pytest.raises(dv.DerivantError, match="retain_graph=True"):
        J.trace(route="contract")


def test_a_deferred_operator_keeps_nothing_alive():
    model = mlp()
    J = warm(model, point(3, 4))
    gc.disable()
    try:
        value, alive = J.value, [weakref.ref(model), weakref.ref(J._matrix.linearization.slots)]
        del J, model
        assert [item() for item in alive] == [None, None] and value.requires_grad
    finally:
        gc.enable()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recording_keeps_nothing_that_a_checkpoint_recomputes(reentrant, recordings):
    first, second, hidden, most = nn.Linear(2, 50).double(), nn.Linear(50, 2).double(), [], []

    def block(x):
        most.append(sum(storage() is not None for storage in hidden))
        h = first(x).tanh()
        hidden.append(weakref.ref(h.untyped_storage()))
        return second(h)

    def f(x, apply=lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        for _ in range(5):
            x = apply(x)
        return x

    J = dv.jacobian(f, x := point(3, 2), batched=True)
    norms = J.squared_norm(route="loop").detach()
    assert recordings == [False] and is_deferred(J) and max(most[:10]) <= 1
    assert 5 * 3 * 50 * 8 <= J._matrix.linearization.extra_bytes < 6 * 3 * 50 * 8
    assert J._matrix.linearization.scratch_bytes >= 2 * 5 * 3 * 50 * 8
    wanted = plain(lambda x: f(x, block), x).square().view(3, -1).sum(1)
    torch.testing.assert_close(norms, wanted)
    torch.testing.assert_close(J.squared_norm(route="contract"), wanted)


def test_a_checkpoint_that_has_changed_is_not_recorded():
    state = {"scale": 2.0}
    block = lambda x: (x * state["scale"]).sin()
    J = dv.jacobian(lambda x: checkpoint(block, x, use_reentrant=False), point(3))
    state["scale"] = 3.0
    with pytest.raises(dv.DerivantError, match="checkpointed part"):
        J.dense(route="stream")


def test_extra_bytes_leave_out_what_autograd_has_saved():
    x = point(100)
    extra = lambda f: {dv.jacobian(f, x)._matrix.linearization.extra_bytes for _ in range(2)}
    assert extra(torch.tanh) == {0}
    assert extra(torch.sin) == {800}
