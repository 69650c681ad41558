"""Every candidate of every route against plain reverse mode, on each PyTorch construct."""

import pytest
import torch
from kits import TORCH
from oracles import (
    LINEAR,
    check_candidates,
    check_members,
    check_products,
    close,
    every_result,
    kinds_of,
)
from torch_catalogue import (
    CATALOGUE,
    NO_SECOND_DERIVATIVE,
    NONLINEAR,
    PRODUCTS,
    STREAMED,
    SURROGATES,
    build,
)

import derivant as dv
from derivant._operators.tasks import Kind

pytestmark = pytest.mark.filterwarnings("ignore:derivant")


def false_of(name):
    return [LINEAR] if name in NONLINEAR else []


@pytest.mark.parametrize("name", CATALOGUE)
def test_per_sample_jacobians(name):
    model, x = build(name)
    matrix = TORCH.jacobian(model, x, batched=True)
    with torch.no_grad():
        J = dv.jacobian(model, x, batched=True)
    check_members(TORCH, J, matrix)
    check_products(TORCH, J, matrix, x)
    for kind in kinds_of(J):
        names = check_candidates(TORCH, J, matrix, kind, chunked=True, false=false_of(name))
        if kind is Kind.NORM and name in PRODUCTS and name != "complex output":
            assert "contract: every path as a tensor network" in names
        if name in PRODUCTS or name in STREAMED:
            assert any(found.startswith("stream") for found in names)


@pytest.mark.parametrize("name", CATALOGUE)
def test_whole_batch_jacobian(name):
    model, x = build(name)
    matrix = TORCH.jacobian(model, x)
    J = dv.jacobian(model, x)
    for kind in {Kind.DENSE, Kind.COLUMN_NORMS, Kind.DIAGONAL} & set(kinds_of(J)):
        check_candidates(TORCH, J, matrix, kind, chunked=False, false=false_of(name))


@pytest.mark.parametrize("name", [name for name in CATALOGUE if name != "reentrant checkpoint"])
def test_jacobian_in_the_parameters(name):
    model, x = build(name)
    parameters = dict(model.named_parameters())
    f = lambda p: torch.func.functional_call(model, p, (x,)).flatten(1)[:, :2]
    if "checkpoint" in name:  # recomputed after functional_call has put the parameters back
        parameters = {key: p for key, p in parameters.items() if not key.startswith("1.")}
    matrix = TORCH.jacobian(f, parameters)
    J = dv.jacobian(f, parameters)
    for kind in (Kind.ROW_NORMS, Kind.GRAM):
        check_candidates(TORCH, J, matrix, kind, chunked=kind is Kind.GRAM, false=false_of(name))


@pytest.mark.parametrize("name", sorted(CATALOGUE.keys() - NO_SECOND_DERIVATIVE - SURROGATES))
def test_gradients_of_the_norm_match_differences(name):
    model, x = build(name)
    leaves = [x.requires_grad_(), *model.parameters()]
    steps = [torch.randn_like(leaf) for leaf in leaves]

    def moved(amount):
        with torch.no_grad():
            for leaf, step in zip(leaves, steps, strict=True):
                leaf.add_(amount * step)
        return (abs(TORCH.jacobian(model, x, batched=True)) ** 2).sum()

    slope = (moved(1e-6) - moved(-2e-6)) / 2e-6
    moved(1e-6)
    J = dv.jacobian(model, x, batched=True)
    for chunked in False, True:
        for _, result in every_result(J, Kind.NORM, chunked):
            gradients = torch.autograd.grad(
                result.sum(), leaves, retain_graph=True, materialize_grads=True
            )
            found = sum((a * b).sum() for a, b in zip(gradients, steps, strict=True))
            close(float(found), slope, 1e-5)


@pytest.mark.parametrize("name", sorted(SURROGATES))
def test_gradients_of_the_norm_match_double_backward(name):
    model, x = build(name)
    weights, x = list(model.parameters()), x[:1].requires_grad_()
    y = model(x)
    rows = [torch.autograd.grad(entry, x, create_graph=True)[0] for entry in y.flatten()]
    wanted = torch.autograd.grad(
        sum(row.square().sum() for row in rows), weights, materialize_grads=True
    )
    norm = dv.jacobian(model, x, batched=True).squared_norm()
    found = torch.autograd.grad(norm.sum(), weights, materialize_grads=True)
    close(TORCH.flat(found), TORCH.flat(wanted))


@pytest.mark.parametrize("name", sorted(NO_SECOND_DERIVATIVE))
def test_a_backward_without_a_derivative_raises_in_place_of_a_wrong_gradient(name):
    model, x = build(name)
    norm = dv.jacobian(model, x, batched=True).squared_norm()
    with pytest.raises(
        dv.DerivantError, match=r"cannot be differentiated.*torch_catalogue\.py:\d+"
    ):
        torch.autograd.grad(norm.sum(), model[0].weight)


@pytest.mark.parametrize("name", ["solve", "det and slogdet"])
def test_batched_linear_algebra_when_a_graph_is_kept(name):
    """PyTorch's backward pass then calls `solve`, and not `lu_solve`."""
    model, x = build(name)
    J, matrix = dv.jacobian(model, x, batched=True), TORCH.jacobian(model, x, batched=True)
    check_candidates(TORCH, J, matrix, Kind.NORM, chunked=True)
