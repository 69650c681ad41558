"""Every feature on every construct of the catalogue: the stand-in gives what the CPU gives."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from constructs import CATALOGUE, build, energy
from kits import TORCH
from oracles import close
from stand_in import DEVICE, without_float64
from torch_catalogue import NO_SECOND_DERIVATIVE, UNTRACEABLE

import derivant as dv

pytestmark = pytest.mark.filterwarnings("ignore:derivant", "error:derivant.*the plain way")


def loss(model):
    return lambda x: energy(model)(x).sum()


def trained(model, value):
    if not value.requires_grad:
        return value
    value.abs().sum().backward()
    return value, [0 * p if p.grad is None else p.grad for p in model.parameters()]


def operator(model, x):
    J = dv.jacobian(model, x, batched=True)
    estimate = J.estimate("squared_norm", probes=3, seed=0).value
    return J.dense(), J.gram(route="loop"), J @ x, J.T @ J.value.real, estimate


def checked(model, x):
    print(report := dv.check(model, x))
    return x.new_tensor([report.ok, report.verdict == "wrong"])


def pictured(model, x):
    saved = dv.memory(loss(model), x).saved_bytes
    assert repr(dv.grad_graph(loss(model), x, values=True)) and repr(dv.graph(model, x))
    return x.new_tensor(saved > 0)


def derivative(model, x):
    return dv.derivative(lambda t: loss(model)(t * x), 2)(x.new_ones(()))


def traced_penalty(model, x):
    return trained(
        model, dv.simplify(lambda x: dv.jacobian(model, x, batched=True).squared_norm())(x)
    )


FEATURES = {
    "operator": operator,
    "penalty": lambda m, x: trained(m, dv.jacobian(m, x, batched=True).squared_norm()),
    "laplacian": lambda m, x: trained(m, dv.laplacian(energy(m), x, batched=True).laplacian),
    "hessian": lambda m, x: dv.hessian(energy(m), x, batched=True).dense(),
    "check": checked,
    "pictures": pictured,
    "simplify": lambda m, x: trained(m, dv.simplify(m)(x)),
    "traced penalty": traced_penalty,
    "derivative": derivative,
    "map": lambda m, x: dv.ragged.map(m, [x, -x]),
}


REFUSED = dict.fromkeys(["penalty", "laplacian", "hessian"], NO_SECOND_DERIVATIVE)
REFUSED |= {"simplify": UNTRACEABLE, "derivative": UNTRACEABLE | NO_SECOND_DERIVATIVE}
REFUSED["traced penalty"] = REFUSED["derivative"]
"""As they are on the CPU."""


def agree(feature, name, dtype, tolerance):
    on_device = partial(FEATURES[feature], *(part.to(DEVICE) for part in build(name, dtype)))
    if name in REFUSED.get(feature, ()):
        with pytest.raises(dv.DerivantError, match=r"cannot be (differentiated|traced)"):
            on_device()
        return
    wanted = FEATURES[feature](*build(name, dtype))
    with without_float64() if dtype == torch.float32 else nullcontext():
        found = on_device()
    assert {y.device for y in TORCH.floating(found)} == {DEVICE}
    close(TORCH.flat(found), TORCH.flat(wanted), tolerance, floor=tolerance)


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", CATALOGUE)
def test_each_feature_on_each_construct(name, feature):
    traces_cudnn = feature == "simplify" and name in ("gru", "lstm", "plain recurrence")
    with pytest.warns(RuntimeWarning, match="raw storage") if traces_cudnn else nullcontext():
        agree(feature, name, torch.float64, 1e-8)


def test_a_traced_loss_that_moves_its_batch_to_the_device():
    model, x = build("scaled", torch.float64)
    wanted = FEATURES["penalty"](model, x)
    moved = build("scaled", torch.float64)[0].to(DEVICE)
    norm = dv.simplify(lambda x: dv.jacobian(moved, x.to(DEVICE), batched=True).squared_norm())
    close(TORCH.flat(trained(moved, norm(x))), TORCH.flat(wanted))


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", ["scaled", "layer norm", "convolution", "attention", "forces"])
def test_without_float64(name, feature):
    agree(feature, name, torch.float32, 1e-4)
