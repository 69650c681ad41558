"""Constraints, saturation, bad conditioning, checkpoints and solvers."""

import numpy as np
import pytest
import torch
from kits import TORCH, random
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchdiffeq import odeint

import derivant as dv
from derivant.testing import assert_gradients


def test_torch_ctc_loss_holds_on_log_probabilities():
    targets = torch.tensor([[1, 2], [3, 1]])
    loss = lambda scores: nn.functional.ctc_loss(scores, targets, [6, 6], [2, 2])
    logits = TORCH.random(6, 2, 4)
    report = dv.check(loss, logits.log_softmax(-1))
    (finding,) = report.findings
    assert (report.verdict, finding.kind, finding.op) == ("undecided", "constraint", "ctc_loss")
    assert dv.check(lambda logits: loss(logits.log_softmax(-1)), logits).ok


@pytest.mark.parametrize(("factor", "kind"), [(1, "constraint"), (2, "rule")])
def test_a_rule_that_drops_what_is_constant_on_probabilities(kit, factor, kind):
    xp, weights = kit.xp, np.exp(random(2, 3))
    entropy = kit.custom(lambda p: (p * xp.log(p)).sum(), lambda p, u: (factor * u * xp.log(p),))
    report = dv.check(entropy, kit.array(weights / weights.sum(-1, keepdims=True)))
    assert [finding.kind for finding in report.findings] == [kind]


def test_a_saturated_function_cannot_be_resolved(kit):
    report = dv.check(kit.xp.expm1, kit.array([-40.0], "float64"))
    assert report.verdict == "undecided" and "cannot resolve" in str(report)
    assert report.sensitivity == np.inf


def test_a_closed_gate_is_noted_and_the_rest_is_checked(kit):
    gated = lambda x, gate: x.sum() + kit.xp.tanh(gate).sum()
    report = dv.check(gated, kit.random(2), kit.array([-40.0], "float64"))
    assert report.ok and "cannot resolve the derivative in gate" in str(report)


def test_torch_a_confident_cross_entropy():
    loss = lambda logits: nn.functional.cross_entropy(logits, torch.tensor([0]))
    assert dv.check(loss, TORCH.array([[60.0, 0, 1]], "float64")).verdict != "wrong"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_torch_a_cut_that_goes_on_in_float32(dtype):
    def f(x):
        squares = x.numpy(force=True).astype("float32") ** 2
        return x.sum() + torch.as_tensor(squares).sum()

    report = dv.check(f, TORCH.random(4, dtype=dtype))
    assert [finding.kind for finding in report.findings] == ["cut"]


def test_torch_cuts_that_lose_nothing():
    x = TORCH.random(4)
    assert dv.check(lambda x: (x - x.max().detach().float()).softmax(0), x).ok
    assert dv.check(lambda x: 2**20 * x - (2**20 * x).floor().detach(), x).ok


def test_a_plateau_is_still_correct(kit):
    x = kit.array([-40.3, 35.6], "float64")
    assert dv.check(lambda x: kit.xp.clip(x, -1, 1), x).ok and dv.check(kit.xp.floor, x).ok


@pytest.mark.parametrize("seed", range(3))
def test_close_singular_values_name_the_svd(kit, seed):
    left, right = (np.linalg.qr(random(3, 3, seed=seed + i))[0] for i in range(2))
    matrix = kit.array(left @ np.diag([2, 1 + 1e-15, 1]) @ right)
    report = dv.check(lambda a: kit.xp.linalg.svd(a)[0].sum(), matrix)
    assert not report.ok and "svd" in report.findings[0].op


def test_a_second_derivative_says_what_it_is_contracted_with(kit):
    cube = kit.custom(lambda x: x**3, lambda x, u: (3 * u * kit.stop_gradient(x * x),))
    finding = dv.check(cube, kit.array([2.0], "float64"), order=2).findings[0]
    cotangent = float(finding.message.partition("a cotangent of f that is ")[2])
    assert finding.numeric / cotangent == pytest.approx(12, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torch_an_inner_gradient_through_a_checkpoint(dtype):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1, bias=False)).to(dtype)

    def force(x):
        energy = checkpoint(model, x, use_reentrant=False).sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    report = dv.check(force, TORCH.random(2).to(dtype), order=2)
    assert report.ok and {"0.weight", "reverse over reverse"} <= set(report.checked)


def solution(activation=torch.tanh, **tolerances):
    """A function of three inputs, their values, and a list that grows by one with each run."""
    runs = []

    def f(start, matrix, bias):
        runs.append(None)
        field = lambda t, y: activation(y @ matrix + bias)
        return odeint(field, start, torch.tensor([0.0, 0.5]), **tolerances)[-1]

    return f, [TORCH.random(*shape, dtype="float32") for shape in ((8, 4), (4, 4), (4,))], runs


def test_torch_an_adaptive_solver_takes_few_runs():
    f, args, runs = solution()
    report = dv.check(f, *args)
    assert report.ok and "choice of steps" in str(report) and report.sensitivity < 1e-3
    assert len(runs) < 150


def test_torch_a_loose_solver_has_a_cut_that_can_be_allowed():
    f, args, _ = solution(lambda h: 8 * h.sin(), rtol=1e-2, atol=1e-2)
    assert {finding.kind for finding in dv.check(f, *args, wrt=2).findings} == {"cut"}
    assert_gradients(f, *args, wrt=2, allow={"cut"})


def test_torch_a_long_function_with_a_cut_and_a_bug():
    flipped = TORCH.custom(torch.sin, lambda x, u: (-u * x.cos(),))

    def f(x, y):
        for _ in range(140):
            x = x - x.sin() / 256
        return x * x.detach() + flipped(y - y.max().detach()) + flipped(y.max().detach() - y + 1)

    report = dv.check(f, TORCH.random(2), TORCH.random(2, seed=1))
    found = {(finding.input, finding.op) for finding in report.findings}
    assert {("x", "detach"), ("y", "Planted")} <= found and ("x", "Planted") not in found


@pytest.mark.parametrize(
    ("last", "verdict"),
    [
        (lambda y, cut: 1e9 + (y * cut).sum(), "wrong"),
        (lambda y, cut: (1e5 * y.sum(), cut.square().sum() + 0 * y.sum()), "wrong"),
        (lambda y, cut: y.sum() + (cut - 8).abs().sum(), "nonsmooth"),
    ],
)
def test_torch_what_a_repeated_cut_loses_is_not_hidden(last, verdict):
    def f(x):
        cut = sum(x.detach() for _ in range(8))
        for _ in range(400):
            x = x * 1.0
        return last(x, cut)

    assert dv.check(f, torch.ones(1, dtype=torch.float64)).verdict == verdict


@pytest.mark.parametrize("iterations", [40, 150])
@pytest.mark.parametrize(("sign", "kinds"), [(1, set()), (-1, {"rule"})])
def test_torch_an_implicit_rule_makes_up_for_the_cut_of_its_solver(iterations, sign, kinds):
    def backward(x, z, u):
        slope = 1 - z**2
        return sign * u * slope / (1 - slope / 4), None

    attach = TORCH.custom(lambda x, z: z + 0, backward)

    def fixed_point(x):
        z = torch.zeros_like(x)
        with torch.no_grad():
            for _ in range(iterations):
                z = torch.tanh(z / 4 + x)
        return attach(x, z)

    found = {finding.kind for finding in dv.check(fixed_point, TORCH.random(2)).findings}
    assert found >= kinds and bool(found) == bool(kinds)
