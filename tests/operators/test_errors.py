"""Bad input gets an error that names the call, the cause, the user's line and the fix."""

import pickle
import re
from contextlib import contextmanager

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from kits import JAX, TORCH
from oracles import close
from torch import nn

import derivant as dv
from derivant._util.arguments import parse_budget


@contextmanager
def raises(builtin, call, cause, fix):
    with pytest.raises(builtin) as caught:
        yield caught
    assert isinstance(caught.value, dv.DerivantError)
    first, place, advice = str(caught.value).split("\n", 2)
    assert first.startswith(f"{call}: ")
    assert re.search(cause, first)
    assert re.fullmatch(r"  Called at .*test_errors\.py:\d+", place)
    assert fix in advice


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: x[0], (jnp.ones(2), torch.ones(2))),
        (nn.Linear(2, 2), jnp.ones(2)),
        (torch.sin, jnp.ones(2)),
        (jnp.sin, torch.ones(2)),
        (lambda x: x * jnp.ones(2), torch.ones(2)),
        (lambda x: x @ torch.ones(2), jnp.ones(2)),
        (lambda x: jnp.ones(2), torch.ones(2)),
    ],
)
def test_mixed_frameworks(f, x):
    with raises(TypeError, "dv.jacobian", "mixed frameworks", "one framework"):
        dv.jacobian(f, x)


def test_a_vector_of_the_other_framework():
    with raises(TypeError, "J @ v", "mixed frameworks", "one framework"):
        dv.jacobian(torch.sin, torch.ones(2)) @ jnp.ones(2)


def test_the_errors_of_f_are_its_own(kit):
    with pytest.raises(ZeroDivisionError):
        dv.jacobian(lambda x: 1 / 0, kit.random(2))


def test_no_floating_input(kit):
    for x in kit.array([1, 2]), {"a": kit.array([True])}, (), 3, None:
        with raises(TypeError, "dv.jacobian", "no real floating leaf", "floating dtype"):
            dv.jacobian(lambda x: x, x)


def test_a_complex_input_shows_the_split(kit):
    with raises(TypeError, "dv.jacobian", r"x\['z'\] is complex", "(z.real, z.imag)"):
        dv.jacobian(lambda x: x, {"z": kit.array([1j])})


def test_bad_results(kit):
    x = kit.random(2)
    with raises(TypeError, "dv.jacobian", "no floating leaf", "return a floating array"):
        dv.jacobian(lambda x: x > 0, x)
    with raises(TypeError, "dv.jacobian", "returned a float that holds no", "in the framework"):
        dv.jacobian(lambda x: 1.0, x)
    with raises(TypeError, "dv.jacobian", "not a pair", "(value, aux)"):
        dv.jacobian(lambda x: x, x, has_aux=True)
    with raises(TypeError, "dv.jacobian", "cannot be called", "function first"):
        dv.jacobian(x, kit.xp.sin)


def test_parameters_that_f_ignores():
    model, inputs = nn.Linear(2, 2), torch.ones(2)
    with raises(ValueError, "dv.jacobian", "does not use its argument", "functional_call"):
        dv.jacobian(lambda p: model(inputs), dict(model.named_parameters()))
    with raises(TypeError, "dv.jacobian", "of type Linear", "functional_call"):
        dv.jacobian(lambda m: m(inputs), model)


def test_a_missing_batch_axis(kit):
    with raises(ValueError, "dv.jacobian", r"batch of 2 .* f\(x\) has shape \(\)", "vmap"):
        dv.jacobian(lambda x: x.sum(), kit.random(2, 3), batched=True)
    with raises(ValueError, "dv.jacobian", r"x\[1\] has shape \(3,\)", "close over"):
        dv.jacobian(lambda x: x[0], [kit.random(2, 3), kit.random(3)], batched=True)


@pytest.mark.parametrize("member", ["trace", "diagonal"])
def test_a_trace_needs_a_square(kit, member):
    with raises(ValueError, f"J.{member}", "square Jacobian.*2 × 3", "squared_norm"):
        getattr(dv.jacobian(lambda x: x[:2], kit.random(3)), member)()


def test_misshapen_vectors(kit):
    J = dv.jacobian(lambda x: x["a"][:2], {"a": kit.random(3)})
    with raises(ValueError, "J @ v", r"shape \(1,\) where x\['a'\] has shape \(3,\)", "like x"):
        J @ {"a": kit.random(1)}
    with raises(ValueError, "J @ v", "not the same tree", "like x"):
        J @ kit.random(3)
    with raises(ValueError, "J.T @ u", r"shape \(3,\) where f\(x\) has", "like f(x)"):
        J.T @ kit.random(3)
    with raises(TypeError, "J.T @ u", "a Jacobian where", "like f(x)"):
        J.T @ J


def test_unknown_options(kit):
    J = dv.jacobian(kit.xp.sin, kit.random(3))
    with raises(ValueError, "J.squared_norm", "unknown per 'row'", "'output'"):
        J.squared_norm(per="row")
    with raises(ValueError, "J.dense", "unknown route 'fast'", "'stream'"):
        J.dense(route="fast")
    with raises(ValueError, "J.plan", "unknown quantity 'norm'", "'squared_norm'"):
        J.plan("norm")
    with raises(ValueError, "J.plan", "does not take per=", "leave"):
        J.plan("trace", per="input")


def test_a_forced_route_that_does_not_apply():
    def f(x):
        y = x.sin()
        y.register_hook(lambda g: g.clamp(-1, 1))
        return y

    with raises(
        ValueError, "J.trace", r"`clamp`.*test_errors\.py:\d+ is not known to be linear", "route="
    ):
        dv.jacobian(f, torch.ones(2)).trace(route="stream")


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("512MB", 512e6),
        ("2GiB", 2**31),
        (" 1.5 gb ", 1.5e9),
        ("64k", 64e3),
        ("1e6", 1e6),
        (1e6, 1e6),
        (np.int64(7), 7),
    ],
)
def test_budgets(text, count):
    assert parse_budget(text, "") == count


@pytest.mark.parametrize(
    "memory", ["lots", "", "1,5GB", "5 bits", -1, float("nan"), float("inf"), True, [1]]
)
def test_unreadable_budgets(memory):
    with raises(ValueError, "dv.jacobian", "cannot read memory=", "512MB"):
        dv.jacobian(torch.sin, torch.ones(2), memory=memory)


@pytest.mark.parametrize("member", ["squared_norm", "gram", "dense"])
def test_an_impossible_budget_says_the_least_that_would_do(kit, member):
    (weights, apply), x = kit.mlp(20, 9, 20), kit.random(3, 20)
    compute = lambda memory: getattr(
        dv.jacobian(lambda x: apply(weights, x), x, batched=True, memory=memory), member
    )()
    with raises(
        dv.MemoryBudgetError, f"J.{member}", "the least that would do", "memory="
    ) as caught:
        compute(10)
    least = re.search(r'memory="(.*)"', str(caught.value))[1]
    close(kit.numpy(compute(least)), kit.numpy(compute(None)))
    with pytest.raises(dv.MemoryBudgetError):
        compute(parse_budget(least, "") * 0.9)


@pytest.mark.parametrize("kit", [JAX, TORCH])
def test_a_result_larger_than_the_machine(kit):
    J = dv.jacobian(kit.xp.sin, kit.random(10**6))
    with raises(
        MemoryError, "J.dense", "1,000,000 × 1,000,000 in float64, takes 8 TB", "J.columns()"
    ):
        J.dense()


def test_errors_pickle_and_keep_control_characters_out():
    with pytest.raises(dv.DerivantError) as caught:
        dv.jacobian(lambda x: x, {"\x1b[31m": torch.tensor([1j])})
    assert "\x1b" not in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
