"""`dv.memory` on whole PyTorch steps: what it counts, and that it leaves all as it was."""

import copy
import random
from types import SimpleNamespace

import pytest
import torch
from kits import line_of
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

import derivant as dv
from benchmarks import allocator


def network():
    return nn.Sequential(nn.Linear(32, 96), nn.BatchNorm1d(96), nn.Dropout(), nn.Linear(96, 8))


def frozen(value):
    """A copy that compares by value."""
    return _pytree.tree_map_only(torch.Tensor, lambda x: x.to_dense().tolist(), value)


def nbytes(tensors):
    return sum(x.nbytes for x in _pytree.tree_leaves(tensors) if isinstance(x, torch.Tensor))


class Training:
    """A step with all that a training loop may have."""

    def __init__(self, optimiser=torch.optim.Adam, returns=lambda loss: loss, **options):
        torch.manual_seed(0)
        self.model, self.returns = network(), returns
        self.optimiser = optimiser(self.model.parameters(), lr=0.1, **options)
        self.scheduler, self.scaler = StepLR(self.optimiser, 1), torch.amp.GradScaler("cpu")
        self.average = [p.detach().clone() for p in self.model.parameters()]
        self.losses, self.count = [], 0

    def step(self, x):
        self.count += 1
        self.optimiser.zero_grad()
        for part in x.chunk(2):
            loss = self.model(part + random.random()).square().mean()
            self.scaler.scale(loss / 2).backward()
        self.scaler.unscale_(self.optimiser)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.scheduler.step()
        for average, parameter in zip(self.average, self.model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.1)
        self.losses.append(loss.item())
        return self.returns(loss)

    def state(self):
        parts = self.model, self.optimiser, self.scheduler, self.scaler
        parameters = list(self.model.parameters())
        held = [x for state in self.optimiser.state.values() for x in state.values()]
        return frozen(
            [
                [dict(part.state_dict()) for part in parts],
                [(p.grad, id(p.grad), p._version, p.data_ptr()) for p in parameters],
                list(map(id, held)),
                [self.average, self.losses, self.count, torch.get_rng_state(), random.getstate()],
            ]
        )


OPTIMISERS = {
    "adam": (torch.optim.Adam, {"foreach": False}),
    "fused": (torch.optim.AdamW, {"fused": True}),
    "foreach": (torch.optim.AdamW, {"foreach": True}),
    "momentum": (torch.optim.SGD, {"momentum": 0.9}),
    "stateless": (torch.optim.SGD, {}),
}


@pytest.mark.parametrize("batch", [512, 8], ids=["activations", "update"])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_torch_step_is_counted_and_undone(name, batch):
    kind, options = OPTIMISERS[name]
    training, twin, x = Training(kind, **options), Training(kind, **options), torch.randn(batch, 32)
    wanted = allocator.torch_peak(lambda: [twin.step(x).item() for _ in range(2)])
    for has_state in False, True:
        before = training.state()
        m = dv.memory(training.step, x)
        assert training.state() == before
        assert m.is_step and ("the step after it" in " ".join(repr(m).split())) != has_state
        assert m.optimiser_bytes == nbytes(list(twin.optimiser.state.values()))
        assert m.peak_bytes == pytest.approx(wanted, rel=0.05)
        assert m.measured_peak_bytes == pytest.approx(wanted, rel=0.02)
        assert sum(buffer.bytes for buffer in m.at_peak) == m.peak_bytes
        training.step(x)


def test_torch_training_goes_on_as_if_nothing_had_happened():
    x, ends = torch.randn(16, 32), []
    for look in dv.memory, dv.memory_ratio, dv.graph, lambda f, x: None:
        training = Training()
        random.seed(0)
        for _ in range(2):
            look(training.step, x)
            training.step(x)
        ends.append(frozen([dict(training.model.state_dict()), training.losses]))
    assert ends[:3] == [ends[3]] * 3


@pytest.mark.parametrize(
    "returns", [torch.Tensor.item, lambda loss: None, lambda loss: {"l": loss}]
)
def test_a_torch_step_may_return_anything(returns):
    x = torch.randn(16, 32)
    wanted = dv.memory(Training().step, x)
    assert dv.memory(Training(returns=returns).step, x).saved_bytes == wanted.saved_bytes > 0


def test_a_torch_step_that_raises_is_undone():
    training, x = Training(), torch.randn(16, 32)
    training.step(x)
    training.returns, before = lambda loss: 1 // 0, training.state()
    with pytest.raises(ZeroDivisionError):
        dv.memory(training.step, x)
    assert training.state() == before


def test_what_cannot_take_a_torch_step_says_so():
    def backward_only(x):
        training.model.zero_grad()
        training.model(x).sum().backward()

    training, x = Training(), torch.randn(16, 32)
    training.step(x)
    before = training.state()
    with pytest.raises(dv.DerivantError, match=r"is a training step(.|\n)*dv\.memory"):
        dv.grad_graph(training.step, x)
    with pytest.raises(dv.DerivantError, match="is a training step"):
        dv.graph(backward_only, x, stage="compiled")
    with pytest.raises(dv.DerivantError, match="leave wrt out"):
        dv.memory(training.step, x, wrt=training.model)
    assert training.state() == before


def test_what_is_alive_at_a_torch_steps_peak():
    w = nn.Parameter(torch.ones(100, 100))
    optimiser = torch.optim.SGD([w], lr=0.1, momentum=0.9)

    def step(x):
        loss = (x @ w).exp().sum()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad(set_to_none=False)

    m = dv.memory(step, torch.ones(1000, 100))
    assert {(b.kind, b.op, b.bytes, b.line) for b in m.at_peak if b.bytes > 4} == {
        ("saved", "exp", 400_000, line_of(step, 1)),
        ("temporary", "mul", 400_000, line_of(step, 1)),
        ("gradient", "", 40_000, None),
        ("optimiser state", "", 40_000, None),
    }
    assert [x.name for x in m.inputs] == ["x", "w"]
    place = f"test_torch_steps.py:{line_of(step, 1)}"
    assert f"Alive at the peak, in the backward pass of exp ({place})" in repr(m)


def test_torch_accumulation_saves_for_one_pass_at_a_time():
    model, x = network(), torch.randn(64, 32)
    one = dv.memory(lambda x: model(x).square().sum(), x[:16], wrt=model)

    def accumulate(x):
        for part in x.chunk(4):
            model(part).square().sum().backward()

    assert dv.memory(accumulate, x).saved_bytes == one.saved_bytes
    assert all(p.grad is None for p in model.parameters())


def by_assigning_data(w, x):
    (x @ w).exp().sum().backward()
    w.data = w.data - w.grad
    w.requires_grad_(False)


def through_data(w, x):
    (x @ w).exp().sum().backward()
    w.data -= w.grad
    w.grad.zero_()


def with_autograd_grad(w, x):
    loss = (x @ w).exp().sum()
    (gradient,) = torch.autograd.grad(loss, w)
    with torch.no_grad():
        w -= gradient
    return loss


def with_a_closure(w, x):
    def closure():
        w.grad = None
        loss = (x @ w).exp().sum()
        loss.backward()
        return loss

    return torch.optim.LBFGS([w], max_iter=3).step(closure)


@pytest.mark.parametrize(
    "step", [by_assigning_data, through_data, with_autograd_grad, with_a_closure]
)
def test_a_torch_update_written_by_hand(step):
    w, x = torch.full((4, 4), 0.1, requires_grad=True), torch.ones(50, 4)
    w.grad = gradient = torch.ones(4, 4)
    earlier = w.square().sum()

    def call(w, x):
        return step(w.requires_grad_(), x)

    m = dv.memory(call, w, x)
    assert (m.is_step, m.saved_bytes) == (True, x.nbytes)
    assert w.requires_grad and w.grad is gradient and (gradient == 1).all() and (w == 0.1).all()
    earlier.backward()  # which checks that w has not been written to


def test_a_torch_optimiser_that_is_hard_to_find():
    training, x = Training(), torch.randn(16, 32)
    training.step(x)
    far = SimpleNamespace(a=SimpleNamespace(b=SimpleNamespace(c=SimpleNamespace())))
    far.a.b.c.model, far.a.b.c.optimiser = training.model, training.optimiser

    def step(x):
        far.a.b.c.optimiser.zero_grad()
        getattr(far.a.b.c.model(x).sum(), "back" + "ward")()
        far.a.b.c.optimiser.step()

    before = training.state()
    assert dv.memory(step, x).optimiser_bytes == nbytes(list(training.optimiser.state.values()))
    assert training.state() == before


def test_a_torch_step_that_is_hard_to_spot_leaves_its_counters():
    training, x = Training(), torch.randn(16, 32)
    far = SimpleNamespace(one=SimpleNamespace(two=SimpleNamespace(three=training)))
    before = training.state()
    assert dv.memory(lambda x: far.one.two.three.step(x), x).is_step
    assert training.state() == before


@pytest.mark.parametrize("has_history", [False, True])
def test_a_torch_step_that_sums_its_losses_in_a_tensor(has_history):
    model, total = nn.Linear(8, 8), torch.zeros(())

    def step(x):
        loss = model(x).sum()
        loss.backward()
        total.add_(loss)

    if has_history:
        step(torch.ones(4, 8))
    before = total.item(), total.grad_fn
    assert dv.memory(step, torch.ones(4, 8)).is_step
    assert (total.item(), total.grad_fn) == before


def test_a_torch_step_that_reshapes_tensors_in_place():
    model, kept = nn.Linear(2, 2), [*(torch.eye(2, 3) for _ in range(3)), torch.empty(0)]

    def step(x):
        model(x).sum().backward()
        kept[0].resize_(10).fill_(7)
        kept[1].unsqueeze_(0)
        kept[2].set_(torch.ones(7))
        torch.add(x, 1, out=kept[3])

    before = frozen(kept)
    dv.memory(step, torch.ones(4, 2))
    assert frozen(kept) == before


def test_a_torch_step_leaves_no_hooks_on_tensors():
    model, calls = nn.Linear(8, 8), []

    def step(x):
        model.weight.register_hook(calls.append)
        model.bias.register_post_accumulate_grad_hook(calls.append)
        model(x).sum().backward()

    dv.memory(step, torch.ones(4, 8))
    model(torch.ones(4, 8)).sum().backward()
    assert not calls


def test_a_torch_update_in_numpy_is_undone():
    model = nn.Linear(8, 8)

    def step(x):
        model(x).sum().backward()
        model.weight.detach().numpy()[...] -= model.weight.grad.numpy()

    before = model.weight.tolist()
    dv.memory(step, torch.ones(4, 8))
    assert model.weight.tolist() == before


def test_a_torch_step_that_writes_elsewhere_with_each_batch():
    training, slots, x = Training(), torch.zeros(9), torch.randn(16, 32)
    training.step(x)
    numbers = iter(range(9))

    def step(x):
        number = next(numbers)
        slots[number] = 1
        training.model(x).sum().backward()
        if number:
            training.optimiser.step()
            training.average[0].zero_()

    before = training.state()
    assert dv.memory(step, x).measured_peak_bytes
    assert training.state() == before and not slots.any()


def tanh_loss(w, x):
    return (x @ w).tanh().sum()


def returning_new_weights(w, x):
    gradient, loss = torch.func.grad_and_value(tanh_loss)(w, x)
    return loss, w - gradient


def returning_a_norm(w, x):
    w -= sum(torch.func.grad(tanh_loss)(w, part) for part in (x, x))
    return w.norm()


@pytest.mark.parametrize("step", [returning_new_weights, returning_a_norm])
def test_a_step_with_torch_func_grad(step):
    w, x = torch.ones(8, 64), torch.randn(256, 8)
    m = dv.memory(step, w, x)
    assert m.is_step and m.saved_bytes == dv.memory(tanh_loss, w, x, wrt=0).saved_bytes > 0
    assert m.peak_bytes == pytest.approx(allocator.torch_peak(step, w.clone(), x), rel=0.02)
    assert (w == 1).all()


def test_a_torch_loss_may_differentiate_an_argument_that_requires_no_grad():
    w = torch.ones(8, 64, requires_grad=True)

    def attacked(x):
        (slope,) = torch.autograd.grad(tanh_loss(w, x), x)
        return tanh_loss(w, x + slope.sign())

    m = dv.memory(attacked, torch.ones(256, 8))
    assert (m.is_step, m.saved_bytes) == (False, 256 * (8 + 64) * 4)
    assert not dv.memory(lambda x: attacked(x.sin()), torch.ones(256, 8)).is_step


def test_a_loss_with_torch_func_grad_inside_is_no_step():
    def residual(w, x):
        return torch.func.grad(tanh_loss, argnums=1)(w, x).square().sum()

    w, x = torch.ones(8, 64), torch.randn(256, 8)
    for wrt in None, 0:
        m = dv.memory(residual, w, x, wrt=wrt)
        assert not m.is_step and m.saved_bytes > 256 * 64 * 4


def test_torch_optimisers_that_step_inside_the_backward_pass():
    model, optimisers = network(), []
    for parameter in model.parameters():
        optimisers.append(optimiser := torch.optim.Adam([parameter]))
        parameter.register_post_accumulate_grad_hook(
            lambda _, optimiser=optimiser: (optimiser.step(), optimiser.zero_grad())[0]
        )
    before = copy.deepcopy(frozen(dict(model.state_dict())))
    m = dv.memory(lambda x: model(x).sum().backward(), torch.randn(16, 32))
    assert m.optimiser_bytes == 2 * nbytes(list(model.parameters())) + 4 * len(optimisers)
    assert frozen(dict(model.state_dict())) == before
    assert not any(optimiser.state for optimiser in optimisers)


def test_a_torch_step_with_sparse_gradients():
    table, rows = nn.Embedding(50, 4, sparse=True), torch.arange(5)
    optimiser = torch.optim.SparseAdam(list(table.parameters()))

    def step():
        table(rows).square().sum().backward()
        optimiser.step()

    step()
    state = lambda: frozen([table.weight, table.weight.grad, optimiser.state_dict()])
    before = state()
    assert dv.memory(step).optimiser_bytes == 2 * table.weight.nbytes
    assert state() == before


def test_a_torch_loss_with_a_backward_pass_inside_is_no_step():
    model, x = nn.Linear(8, 8), torch.ones(100, 8)

    def attacked(x):
        shift = torch.zeros(100, 8, requires_grad=True)
        model(x.detach() + shift).sum().backward()
        return model(x + shift.grad.sign()).exp().sum()

    m = dv.memory(attacked, x)
    assert (m.is_step, m.saved_bytes) == (False, 2 * x.nbytes)
    assert model.weight.grad is None


def test_a_torch_loss_beside_an_optimiser_is_no_step():
    class Trainer:
        def __init__(self):
            self.model = nn.Linear(8, 1)
            self.optimiser = torch.optim.Adam(self.model.parameters())

        def loss(self, x):
            (slope,) = torch.autograd.grad(self.model(x).tanh().sum(), x, create_graph=True)
            return slope.square().sum()

    assert not dv.memory(Trainer().loss, torch.ones(10, 8)).is_step


def test_a_torch_step_that_takes_from_an_iterator_is_told_so():
    model, batches = nn.Linear(8, 8), iter(torch.ones(9, 4, 8))
    m = dv.memory(lambda: model(next(batches)).sum().backward())
    assert "Not all could be put back: f can use `batches`" in repr(m)


def test_a_torch_step_on_meta_counts_as_the_real_one():
    def report(device):
        with torch.device(device):
            model, x = nn.Sequential(nn.Linear(32, 96), nn.GELU()), torch.ones(64, 32)
        optimiser = torch.optim.AdamW(model.parameters(), foreach=False)

        def step(x):
            model(x).sum().backward()
            optimiser.step()

        m = dv.memory(step, x)
        return m.saved_bytes, m.optimiser_bytes, m.peak_bytes

    assert report("meta") == report("cpu")


@pytest.mark.parametrize("as_step", [False, True])
def test_the_peak_of_twelve_reentrant_torch_checkpoints(as_step):
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(12))

    def loss(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return x.sum()

    def step(x):
        blocks.zero_grad()
        x.grad = None
        loss(x).backward()

    x = torch.randn(2048, 64, requires_grad=True)
    m = dv.memory(step if as_step else loss, x)
    wanted = allocator.torch_peak(step, x)
    assert m.measured_peak_bytes == pytest.approx(wanted, rel=0.02)
    assert m.peak_bytes == pytest.approx(wanted, rel=0.02)
    assert not m.advice and not m.line_advice


@pytest.mark.parametrize(
    ("layers", "length", "batch", "width", "hidden"), [(2, 50, 32, 32, 64), (1, 20, 16, 128, 128)]
)
def test_the_peak_of_a_torch_lstm(layers, length, batch, width, hidden):
    model, x = nn.LSTM(width, hidden, layers), torch.randn(length, batch, width)
    f = lambda x: model(x)[0].square().mean()
    predicted = dv.memory(f, x, wrt=model).peak_bytes
    assert predicted == pytest.approx(allocator.torch_peak(lambda: f(x).backward()), rel=0.1)
