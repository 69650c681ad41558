"""Each source of operations through the trials."""

from functools import partial

import jax_catalogue
import pytest
import torch_catalogue
from kits import JAX, TORCH

from sweep import jax_programs, torch_databases
from sweep.cases import case_of
from sweep.trials import Trials

pytestmark = pytest.mark.filterwarnings("ignore")

READ_VALUES = set()
"""What `simplify` and `derivative` refuse, since one trace cannot serve for all values."""


def require_no_fault(name, cases):
    faults = []
    for number, case in enumerate(cases):
        for variant, varied in case.variants():
            trials = Trials(varied, traceable=name not in READ_VALUES)
            faults += [f"sample {number}, {variant}: {fault}" for fault in trials.run()]
    assert not faults, "\n".join(faults)


@pytest.mark.sampled(12, torch_databases.OPERATORS)
def test_torch_operator(name):
    require_no_fault(name, torch_databases.operator_cases(name))


@pytest.mark.sampled(3, torch_databases.MODULES)
def test_torch_module(name):
    require_no_fault(name, torch_databases.module_cases(name))


@pytest.mark.sampled(3, torch_catalogue.CATALOGUE)
def test_torch_catalogue(name):
    model, x = torch_catalogue.build(name)
    require_no_fault(name, [case_of(TORCH, model.requires_grad_(False), [x])])


@pytest.mark.sampled(1, jax_programs.STEPS)
def test_jax_program(name):
    require_no_fault(name, jax_programs.program_cases(name))


@pytest.mark.sampled(1, jax_catalogue.CATALOGUE)
def test_jax_catalogue(name):
    f, weights, x = jax_catalogue.build(name)
    require_no_fault(name, [case_of(JAX, partial(f, weights), [x])])
