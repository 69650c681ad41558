"""Slots that are computed from saved tensors are those of a recording, and outlive the graph."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch_catalogue import CATALOGUE, build

import derivant as dv
from derivant._backends.torch.capture import deferral, slot_program
from derivant._util.cache import BoundedCache

pytestmark = pytest.mark.filterwarnings("ignore:derivant")


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(deferral, "_REMEMBERED", BoundedCache(128))


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


def plain(f, x, **options):
    return torch.autograd.functional.jacobian(f, x, **options).reshape(-1, x.numel())


def is_derived(J):
    linearization = J._matrix.linearization
    return linearization.deferred and linearization.derives_slots


def assert_slots_are_as_recorded(J, leaves):
    linearization = J._matrix.linearization
    derived = list(linearization.slots)
    recorded = linearization.late.recorded()
    assert recorded.derivative.key == linearization.derivative.key
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True, "check_stride": True}
    torch.testing.assert_close(derived, list(recorded.slots), **exactly)

    def gradients(slots):
        terms = [x.nan_to_num(0, 0, 0).sin().real.sum() for x in slots if x.requires_grad]
        options = {"retain_graph": True, "materialize_grads": True}
        return torch.autograd.grad(terms, leaves, **options) if terms else None

    torch.testing.assert_close(gradients(derived), gradients(recorded.slots), equal_nan=True)


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("name", CATALOGUE)
def test_slots_at_a_new_point_are_as_recorded(name, grad):
    model, x = build(name)
    leaves = [x.requires_grad_(), *model.parameters()]
    with torch.set_grad_enabled(grad):
        first = dv.jacobian(model, x)._matrix.linearization
        for leaf in leaves:
            leaf.detach().mul_(1 + 0.01 * torch.rand_like(leaf))
        J = dv.jacobian(model, x)
    assert first.derives_slots == J._matrix.linearization.derives_slots
    if is_derived(J):
        assert_slots_are_as_recorded(J, leaves)


STEPS = [
    lambda x, t, c: x * t,
    lambda x, t, c: x / t,
    lambda x, t, c: t / (x.abs() + 1),
    lambda x, t, c: x * torch.tensor(t, dtype=torch.float64),
    lambda x, t, c: (x * t) * (x + t),
    lambda x, t, c: x @ c[0] + c[1] @ x,
    lambda x, t, c: torch.addcmul(x, x.sin(), c[0]) * c[1],
    lambda x, t, c: torch.where(c[0] > 0, x, t).clamp(-1, 1),
    lambda x, t, c: x.clone().mul_(c[1]).tanh_(),
    lambda x, t, c: x.sin().T,
    lambda x, t, c: x**2 + x.norm(dim=0) + x.var(1) + x.amax(0),
    lambda x, t, c: functional.silu(functional.layer_norm(x, [3], c[0][0], c[1][0])),
    lambda x, t, c: functional.dropout(x, 0.5),
    lambda x, t, c: x[c[0][0].argsort()].logsumexp(0) + x,
]


@settings(max_examples=80)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3), st.booleans())
def test_no_call_leaves_its_data_in_a_program(steps, grad):
    """The first call has coincidences: factors that formulas have too, and one tensor twice."""
    torch.manual_seed(0)
    same = random(3, 3)
    others = [(2.0, [same, same]), (-0.3, [random(3, 3)] * 2)]
    others += [(t, [random(3, 3), random(3, 3).T]) for t in (1.0, 0.7)]
    for call, (t, constants) in enumerate(others):

        def f(x, t=t, constants=constants, call=call):
            torch.manual_seed(call)
            for step in steps:
                x = step(x, t, constants)
            return x

        x = random(3, 3).requires_grad_(grad)
        J = dv.jacobian(f, x)
        assert is_derived(J) or call % 2 == 0
        torch.testing.assert_close(J.dense(route="stream"), plain(f, x))
        if call % 2:
            assert_slots_are_as_recorded(dv.jacobian(f, x), [x])


def test_a_float_is_told_from_a_tensor_that_holds_it():
    x, factor = random(3), torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    for other in 0.25, factor.detach(), factor, 0.75, factor:
        trace = dv.jacobian(lambda x, other=other: x * other, x).trace(route="stream")
        torch.testing.assert_close(trace.item(), 3 * torch.as_tensor(other).item())
    assert torch.autograd.grad(trace, factor)[0] == 3


def test_a_float_that_cannot_be_followed_means_a_recording():
    x = random(3)
    for t in 2.0, 3.0:
        J = dv.jacobian(lambda x, t=t: torch.div(t, x), x)
        assert not is_derived(J)
        torch.testing.assert_close(J.diagonal(route="stream"), -t / x**2)


@pytest.mark.parametrize("fault", [lambda y: 2 * y, torch.Tensor.detach])
def test_a_program_that_differs_from_its_recording_is_not_kept(fault, monkeypatch):
    original = slot_program.SlotProgram._slots
    faulty = lambda self, saved: ((origin, fault(y)) for origin, y in original(self, saved))
    monkeypatch.setattr(slot_program.SlotProgram, "_slots", faulty)
    x = random(3).requires_grad_()
    assert not any(is_derived(dv.jacobian(torch.sin, x)) for _ in range(2))


def test_third_derivatives_of_a_warm_call():
    for _ in range(2):
        x = random(3).requires_grad_()
        J = dv.jacobian(lambda x: (0.5 * x).sin() + x.exp(), x)
    assert is_derived(J)
    (second,) = torch.autograd.grad(J.trace(route="stream"), x, create_graph=True)
    (third,) = torch.autograd.grad(second.sum(), x)
    torch.testing.assert_close(third, x.exp() - (0.5 * x).cos() / 8)


def test_a_warm_call_under_autocast_agrees_with_the_first():
    model, x = network().float(), torch.randn(3, 4)
    with torch.autocast("cpu"):
        first, _, third = (dv.jacobian(model, x, batched=True) for _ in range(3))
        assert is_derived(third)
        assert first.dense(route="stream").equal(third.dense(route="stream"))


def test_a_saved_tensor_that_f_overwrites_is_refused_on_every_call():
    dv.jacobian(lambda x: x.exp().clone().add_(1), x := random(3))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="inplace operation"):
            dv.jacobian(lambda x: x.exp().add_(1), x)


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 4)).double()


MEMBERS = {
    "loop": lambda J: J.squared_norm(route="loop"),
    "contract": lambda J: J.squared_norm(route="contract"),
    "stream": lambda J: J.trace(route="stream"),
    "product": lambda J: J.T @ torch.arange(12.0).double().view(3, 4),
    "estimate": lambda J: J.estimate("squared_norm", probes=2, seed=0).value,
}


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("name", MEMBERS)
def test_values_outlive_a_training_step(name, calls):
    model, x, member = network(), random(3, 4), MEMBERS[name]
    for _ in range(calls):
        J = dv.jacobian(model, x, batched=True)
    (J.value.sum() + J.squared_norm(route="loop").sum()).backward()
    wanted = member(dv.jacobian(model, x, batched=True))
    with torch.no_grad():
        torch.testing.assert_close(member(J), wanted)
    torch.testing.assert_close(result := member(J), wanted)
    with pytest.raises((RuntimeError, dv.DerivantError), match="retain_graph=True"):
        torch.autograd.grad(result.sum(), model[0].weight)
    model[0].weight.detach().mul_(2)
    with pytest.raises(dv.DerivantError, match="changed in place"):
        member(J)


@pytest.mark.parametrize("before", [False, True])
def test_a_chunk_that_runs_again_after_the_graph_is_freed_gives_no_gradient(before):
    model, x = nn.Sequential(nn.Linear(4, 40), nn.Tanh(), nn.Linear(40, 200)).double(), random(8, 4)
    for _ in range(2):
        J = dv.jacobian(model, x, batched=True, memory="600KB")
    norms = J.squared_norm(route="loop") if before else None
    J.value.sum().backward()
    norms = norms if before else J.squared_norm(route="loop")
    with pytest.raises((RuntimeError, dv.DerivantError), match="retain_graph=True"):
        norms.sum().backward()
