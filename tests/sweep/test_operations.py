"""Each source of operations through the trials."""

from functools import partial

import jax
import jax_catalogue
import pytest
import torch_catalogue
from kits import JAX, TORCH

from sweep import jax_programs, torch_databases
from sweep.cases import case_of
from sweep.trials import Trials

pytestmark = pytest.mark.filterwarnings("ignore", "error:derivant.*the plain way")

READ_VALUES = {
    *("index_put", "index_fill", "index_reduce.prod", "scatter_reduce.prod", "combinations"),
    *("narrow", "cov", "masked_select", "repeat_interleave", "to_sparse", "sparse.sampled_addmm"),
    *("linalg.lstsq", "linalg.lstsq.grad_oriented", "nn.functional.ctc_loss"),
    *("nn.functional.gaussian_nll_loss", "nn_CTCLoss", "nn_GaussianNLLLoss"),
    *(f"nn_BatchNorm{axes}d in training" for axes in (1, 2, 3)),  # with `momentum=None`
    *("nn_Transformer", "nn_TransformerEncoder", "nn_TransformerEncoder in training"),
    *torch_catalogue.UNTRACEABLE,
    "numpy backward",
}
"""What `simplify` and `derivative` refuse, since one trace cannot serve for all values."""

FALSE_GRADIENTS = {"cholesky_inverse"}
"""PyTorch gives a gradient to entries that the kernel never reads, so differences are no guide."""
NO_REFERENCE = {"reentrant checkpoint"}
"""It refuses `autograd.grad`, on which the reference is built."""
STEEP = {"logcumsumexp"}
"""Reverse mode is wrong for these, and a sample is too steep for differences at the usual step."""
ON_THE_HOST = {"callback", "numpy backward"}
"""JAX cannot batch or differentiate these backward passes, so the reference is not compiled."""
MISCOMPILED = {"linear algebra"} if jax.__version__.startswith("0.10.") else set()
"""XLA gets even `jit(grad(grad(f)))` wrong here. See "Versions" in docs/versions.md."""


def _is_excused(name, variant, fault):
    if name in torch_catalogue.NO_SECOND_DERIVATIVE:
        return "is refused" in fault and "the backward leaves autograd" in fault
    # Whether a NaN at a transform's imaginary zero stays there is up to the kernel.
    is_fourier = "fft" in name or "stft" in name
    return is_fourier and variant == "root of its zeros" and "order 3 is nan" in fault


def require_no_fault(name, cases):
    faults = []
    for number, case in enumerate(cases):
        for variant, varied in case.variants():
            trials = Trials(varied, traceable=name not in READ_VALUES)
            if name in FALSE_GRADIENTS:
                trials.reference.is_true = False
            if name in STEEP:
                trials.reference.step /= 30
            found = (fault for fault in trials.run() if not _is_excused(name, variant, fault))
            faults += [f"sample {number}, {variant}: {fault}" for fault in found]
    assert not faults, "\n".join(faults)


@pytest.mark.sampled(12, torch_databases.OPERATORS)
def test_torch_operator(name):
    require_no_fault(name, torch_databases.operator_cases(name))


def test_an_infinite_slope_at_an_imaginary_zero():
    variants = dict(torch_databases.operator_cases("cdouble")[0].variants())
    trials = Trials(variants["root of its zeros"], traceable=True)
    trials.second_derivatives()
    assert not trials.faults


@pytest.mark.sampled(3, torch_databases.MODULES)
def test_torch_module(name):
    require_no_fault(name, torch_databases.module_cases(name))


@pytest.mark.sampled(3, torch_catalogue.CATALOGUE.keys() - NO_REFERENCE)
def test_torch_catalogue(name):
    model, x = torch_catalogue.build(name)
    model.requires_grad_(False)

    def tracked(x):
        return model(x if x.requires_grad else x.requires_grad_())  # a hook needs it to be

    require_no_fault(name, [case_of(TORCH, tracked, [x])])


@pytest.mark.sampled(1, jax_programs.STEPS)
def test_jax_program(name):
    require_no_fault(name, jax_programs.program_cases(name))


@pytest.mark.sampled(1, jax_catalogue.CATALOGUE)
def test_jax_catalogue(name):
    f, weights, x = jax_catalogue.build(name)
    with jax.disable_jit(name in ON_THE_HOST | MISCOMPILED):
        require_no_fault(name, [case_of(JAX, partial(f, weights), [x])])
