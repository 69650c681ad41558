"""PyTorch kernels that ignore strides, and sparse tensors."""

import pytest
import torch
from kits import TORCH
from torch import nn

import derivant as dv
from benchmarks.check import kernels
from benchmarks.check.kernels import as_if_contiguous
from benchmarks.check.sides import SIDES
from derivant.testing import gradcheck

square = TORCH.custom(
    lambda x: as_if_contiguous(x) ** 2, lambda x, u: (2 * as_if_contiguous(x) * u,), "Square"
)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("before", [lambda x: x, lambda x: 2 * x])
def test_a_kernel_that_ignores_strides_in_both_passes(dtype, before):
    report = dv.check(lambda x: square(before(x)), TORCH.random(4, 5, dtype=dtype))
    (finding,) = report.findings
    assert (report.verdict, finding.kind, finding.op) == ("wrong", "strides", "Square")


@pytest.mark.parametrize("has_reference", [False, True])
def test_a_kernel_that_f_itself_hands_a_slice(has_reference):
    layer = nn.Linear(3, 8).double()
    reference = (lambda x: layer(x)[:, 4:] ** 2) if has_reference else None
    report = dv.check(lambda x: square(layer(x)[:, 4:]), TORCH.random(5, 3), reference=reference)
    assert {finding.op for finding in report.findings} == {"Square"}
    assert "contiguous" in report.findings[0].hint


def test_a_loss_that_hardly_changes_when_it_misreads():
    case = kernels.KernelCase("strides", "CrossEntropy", "float16", [(64, 500)], upcast=False)
    kernel, args, reference = kernels.build(SIDES["torch"], case)
    assert dv.check(kernel, *args, reference=reference).findings[0].kind == "strides"


def test_a_wrapper_that_makes_the_input_contiguous():
    report = dv.check(lambda x: square(x.contiguous()), TORCH.random(4, 5))
    assert report.ok and "strides" in report.checked


def test_a_raw_kernel_with_a_given_rule():
    vjp = lambda args, u: (2 * as_if_contiguous(args[0]) * u,)
    report = dv.check(lambda x: as_if_contiguous(x) ** 2, TORCH.random(6), vjp=vjp)
    assert [finding.kind for finding in report.findings] == ["strides"]


class Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = torch.rand_like(x) < 0.5
        return x * ctx.mask

    @staticmethod
    def backward(ctx, u):
        return u * ctx.mask


@pytest.mark.parametrize("f", [Drop.apply, as_if_contiguous, lambda x: x.view(-1)])
def test_a_layout_that_may_matter_is_not_listed_as_tested(f):
    x = TORCH.random(4, 5)
    report = dv.check(f, x)
    assert report.ok and "strides" not in report.checked
    assert "non-contiguous cotangents" in report.checked
    assert "not available: non-contiguous inputs" in str(report)
    assert gradcheck(f, x.requires_grad_())


def test_single_numbers_have_no_strides_to_test():
    assert "strides" not in dv.check(torch.sin, TORCH.random(1)).checked


def test_vmap_over_inputs_is_not_listed_unless_it_ran():
    report = dv.check(lambda x: x * (x.sum().item() > -100), TORCH.random(3))
    assert "vmap over cotangents" in report.checked and "vmap" not in report.checked


def test_parameters_keep_their_layout():
    """The CPU's backward pass of batch normalisation misreads a strided weight."""
    layer = nn.BatchNorm1d(4).double()
    nn.init.normal_(layer.weight)
    assert dv.check(layer, TORCH.random(5, 4)).ok


def sparse(layout=torch.sparse_coo):
    return TORCH.random(4, 4).relu().to_sparse(layout=layout)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.to_dense().sin(),
        lambda x: x.values() ** 3,
        lambda x: torch.sparse.mm(x, TORCH.random(4, 3)).sin(),
    ],
)
def test_second_derivatives_in_a_coo_tensor(f):
    report = dv.check(f, sparse(), order=2)
    assert report.ok and "reverse over reverse" in report.checked


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_parameter(layout):
    weight, x = nn.Parameter(sparse(layout)), TORCH.random(4, 3)
    report = dv.check(lambda x: torch.sparse.mm(weight, x).sin(), x)
    assert report.ok and "weight.values()" in report.checked and weight.grad is None
    doubled = TORCH.custom(lambda y: y + 0, lambda y, u: (2 * u,))
    report = dv.check(lambda x: doubled(torch.sparse.mm(weight, x)), x)
    assert {finding.input for finding in report.findings} == {"x", "weight.values()"}
