"""`dv.jacobian`, `dv.hessian` and `dv.laplacian` inside `dv.simplify`, in PyTorch."""

import copy
from itertools import pairwise

import pytest
import torch
import torch_catalogue
from kits import TORCH
from oracles import close
from torch import nn

import derivant as dv
from benchmarks.allocator import torch_peak
from derivant._operators import planner


def mlp(*widths):
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).double()


def step(loss, model, *args):
    """The results, and the gradient in the weights of the sum of their squares."""
    results = TORCH.floating(loss(*args))
    model.zero_grad()
    sum(y.abs().square().sum() for y in results).backward()
    gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters()]
    return TORCH.flat([results, gradients])


def assert_same_steps(loss, model, like, tolerance=1e-9, **options):
    """At a point other than the one that was traced, and after the weights have changed."""
    traced = dv.simplify(loss, **options)
    for _ in range(2):
        x = like + 0.2 * torch.randn_like(like)
        close(step(traced, model, x), step(loss, model, x), tolerance)
        for weight in model.parameters():
            weight.data *= 0.9
    return traced


MEMBERS = {
    "norm": lambda J, x: J.squared_norm(),
    "columns' norms": lambda J, x: J.squared_norm(per="input"),
    "rows' norms": lambda J, x: J.T.squared_norm(per="input"),
    "trace": lambda J, x: J.trace(),
    "diagonal": lambda J, x: J.diagonal(),
    "gram": lambda J, x: (J.gram(), J.gram(center=True)),
    "dense": lambda J, x: (J.dense(), J.H.blocks()),
    "products": lambda J, x: (J @ x, J.T @ x),
    "columns": lambda J, x: [block for _, block in J.columns()],
    "sparse": lambda J, x: J.sparse().to_dense(),
    "estimate": lambda J, x: J.estimate("trace", probes=13, seed=1).value,
    **{
        route: lambda J, x, r=route: J.squared_norm(route=r)
        for route in ("stream", "contract", "loop")
    },
}


@pytest.mark.parametrize("memory", [None, "6kB"])
@pytest.mark.parametrize("operator", ["jacobian", "hessian"])
@pytest.mark.parametrize("member", MEMBERS)
def test_members(member, operator, memory, traces):
    model = mlp(5, 7, 5 if operator == "jacobian" else 1)
    if memory and operator == "hessian":
        memory = "24kB"

    def loss(x):
        J = getattr(dv, operator)(model, x, batched=True, memory=memory)
        return J.value, MEMBERS[member](J, x)

    assert_same_steps(loss, model, TORCH.random(6, 5))
    assert len(traces) == 1


@pytest.mark.filterwarnings("ignore:derivant.*slower")
@pytest.mark.parametrize("name", sorted({*torch_catalogue.CATALOGUE} - torch_catalogue.UNTRACEABLE))
def test_the_catalogue(name):
    model, x = torch_catalogue.build(name)
    norm = lambda x: dv.jacobian(model, x, batched=True).squared_norm()
    laplacian = lambda x: dv.laplacian(lambda x: model(x).flatten(1)[:, 0], x, batched=True)
    for loss in norm, laplacian:
        try:
            step(loss, model, x)
        except dv.DerivantError:
            with pytest.raises(dv.DerivantError):
                step(dv.simplify(loss), model, x)
        else:
            assert_same_steps(loss, model, x, 1e-8)


def test_beside_the_users_own_gradient_and_in_the_parameters():
    model = mlp(3, 4, 1)

    def loss(x):
        x = x.detach().requires_grad_()
        (force,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        weights = dict(model.named_parameters())
        J = dv.jacobian(lambda p: torch.func.functional_call(model, p, (x,)), weights)
        return force, dv.laplacian(model, x, batched=True, weights=[1, 2, 0]), J.gram()

    assert_same_steps(loss, model, TORCH.random(4, 3))


def test_nothing_is_recorded_or_planned_again(monkeypatch):
    model, x = mlp(2, 8, 2), TORCH.random(4, 2)
    loss = dv.simplify(lambda x: dv.jacobian(model, x, batched=True).trace().sum())
    wanted = loss(x)
    monkeypatch.setattr(planner.Structure, "remember", None)
    monkeypatch.setattr(nn.Linear, "forward", None)
    assert loss(x) == wanted and loss.plan(x).after < 30


@pytest.mark.parametrize("route", ["stream", "loop"])
def test_chunk_loops_stay_loops_within_the_budget(route):
    model, x, budget = mlp(96, 96, 96).float(), torch.randn(64, 96), 1_000_000
    norm = lambda x: dv.jacobian(model, x, batched=True, memory=budget).squared_norm(route=route)
    loss = dv.simplify(lambda x: norm(x).sum())
    plain = torch_peak(lambda: model(x).sum().backward())
    matrices = 4 * 64 * 96 * 96
    assert torch_peak(lambda: loss(x).backward()) < 1.5 * budget + 4 * plain < matrices
    assert torch_peak(lambda: loss(x).backward()) < budget + 2 * plain
    assert loss.plan(x).after < 40
    torch.testing.assert_close(loss(x), norm(x).sum())


def cancelling():
    """Its two hidden units cancel at the first points, and do not at the second."""
    model = mlp(24, 2, 24).float()
    with torch.no_grad():
        model[0].weight[1], model[0].bias[:] = model[0].weight[0], 0
        model[2].weight[:, 1] = -model[2].weight[:, 0] * (1 + 1e-4)
    return model


def test_a_guard_that_fails_later_falls_back(traces):
    model, x = mlp(24, 2, 24).float(), torch.randn(5, 24)
    statistics, dropout = nn.BatchNorm1d(24), nn.Dropout()

    def loss(x):
        noise = dropout(statistics(x))
        return dv.jacobian(model, x, batched=True).squared_norm(route="contract"), noise

    traced, sound = dv.simplify(loss), copy.deepcopy(model.state_dict())
    traced(x)
    model.load_state_dict(cancelling().state_dict())
    exact = TORCH.jacobian(copy.deepcopy(model).double(), x.double(), batched=True)
    with pytest.warns(RuntimeWarning, match="took the slower"):
        for seed in range(3):
            torch.manual_seed(seed)
            (norms, noise), following = traced(x), torch.rand(2)
            close(TORCH.numpy(norms), (exact**2).sum((1, 2)), 1e-2)
            torch.manual_seed(seed)
            assert torch.equal(noise == 0, dropout(x) == 0) and torch.equal(
                following, torch.rand(2)
            )
    assert statistics.num_batches_tracked == 4
    model.load_state_dict(sound)
    torch.testing.assert_close(traced(x)[0], loss(x)[0])
    assert len(traces) == 2


def test_a_masked_infinity_that_comes_later():
    weight = nn.Parameter(TORCH.array([1.0, 2.0]))
    f = lambda x: torch.relu(x * weight).sqrt().sum(1)
    traced = dv.simplify(lambda x: dv.laplacian(f, x, batched=True).laplacian)
    traced(TORCH.array([[1.0, 1.0]] * 2))
    x = TORCH.array([[1.0, -1.0], [4.0, 2.0]])
    with torch.no_grad(), pytest.warns(RuntimeWarning, match="slower"):
        close(TORCH.numpy(traced(x)), [-0.25, -1 / 32 - 1 / 8])


def test_samples_that_come_to_be_coupled():
    state = {"order": torch.arange(4)}
    traced = dv.simplify(
        lambda x: dv.jacobian(lambda x: x.sin()[state["order"]], x, batched=True).trace()
    )
    x = TORCH.random(4, 2)
    close(TORCH.numpy(traced(x)), TORCH.numpy(x.cos().sum(1)))
    state["order"] = torch.tensor([1, 0, 2, 3])
    with pytest.raises(dv.CoupledBatchError):
        traced(x)


def test_draws_statistics_and_probes_are_those_of_the_plain_step(traces):
    results, x = [], TORCH.random(6, 4)
    for wrap in (lambda f: f), dv.simplify:
        torch.manual_seed(0)
        norm, model = nn.BatchNorm1d(4).double(), nn.Sequential(mlp(4, 8, 4), nn.Dropout())
        generator = torch.Generator().manual_seed(1)

        def loss(x, norm=norm, model=model, generator=generator):
            J = dv.jacobian(model, norm(x), batched=True)
            return J.value, J.trace(), J.estimate("trace", probes=1, seed=generator).value

        loss = wrap(loss)
        steps = [step(loss, model, x) for _ in range(3)]
        results.append([*steps[0], *steps[1], *steps[2], *TORCH.flat(norm.state_dict())])
        assert norm.num_batches_tracked == 3 and abs(steps[0] - steps[1]).max() > 0.01
    close(*results)
    assert len(traces) == 1


def test_what_has_no_trace():
    model, x = mlp(2, 3, 2), TORCH.random(2)
    J = dv.jacobian(model, x)
    with pytest.warns(RuntimeWarning, match="an operator that was made outside"):
        assert torch.equal(dv.simplify(lambda v: J @ v)(x), J @ x)
    with pytest.raises(dv.DerivantError, match="SciPy needs values"):
        dv.simplify(lambda x: dv.jacobian(model, x).as_linear_operator() and x)(x)
    branching = lambda x: x if x.sum() > 0 else -x
    with pytest.raises(dv.DerivantError, match=r"reads a value at .*test_traced_operators\.py"):
        dv.simplify(lambda x: dv.jacobian(branching, x).trace())(x)


@pytest.mark.parametrize("memory", [None, "3kB"])
@pytest.mark.parametrize("is_traced_first", [False, True])
def test_under_transforms(memory, is_traced_first):
    class Penalised(nn.Module):
        def __init__(self, wrap):
            super().__init__()
            torch.manual_seed(0)
            self.net, self.loss = mlp(3, 6, 3), wrap(self._loss)

        def _loss(self, x):
            J = dv.jacobian(self.net, x, batched=True, memory=memory)
            return (J.squared_norm() * J.value.detach().sum(1)).sum()

        def forward(self, x):
            return self.loss(x)

    ours, plain, xs = Penalised(dv.simplify), Penalised(lambda f: f), TORCH.random(2, 4, 3)
    if is_traced_first:
        ours(xs[0])
    weights = {name: x.detach() for name, x in ours.named_parameters()}
    of_weights = torch.func.grad(lambda w, x: torch.func.functional_call(ours, w, (x,)))
    wanted = [
        torch.autograd.grad(plain(x), [*plain.parameters()], materialize_grads=True) for x in xs
    ]
    close(TORCH.flat(of_weights(weights, xs[0])), TORCH.flat(wanted[0]))
    close(
        TORCH.flat(torch.vmap(of_weights, (None, 0))(weights, xs), True),
        [TORCH.flat(w) for w in wanted],
    )
    close(TORCH.numpy(torch.func.grad(ours)(xs[0])), TORCH.numpy(TORCH.grad(plain, xs[0])))
    ensemble = {name: torch.stack([x, x]) for name, x in weights.items()}
    total = lambda w: torch.vmap(lambda w, x: torch.func.functional_call(ours, w, (x,)))(
        w, xs
    ).sum()
    close(TORCH.flat(torch.func.grad(total)(ensemble), True), [TORCH.flat(w) for w in wanted])


def test_under_autocast(traces):
    model, x = mlp(4, 8, 4).float(), torch.randn(6, 4)
    loss = lambda x: dv.jacobian(model, x, batched=True).squared_norm().float()
    traced = dv.simplify(loss)
    for enabled in False, True, False, True:
        with torch.autocast("cpu", enabled=enabled):
            found, wanted = traced(x), loss(x)
        gradients = [torch.autograd.grad(y.sum(), model[0].weight) for y in (found, wanted)]
        close(
            TORCH.flat([found, gradients[0]]),
            TORCH.flat([wanted, gradients[1]]),
            2e-2 if enabled else 1e-5,
        )
    assert len(traces) == 2


def test_batch_norm_in_eval_mode_stores_nothing_under_a_torch_transform():
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)).eval()
    model[1].running_var += 2
    f, x = lambda x: model(x).tanh().sum(), torch.linspace(-1, 1, 20).view(5, 4)
    torch.testing.assert_close(torch.func.grad(dv.simplify(f))(x), torch.func.grad(f)(x))
