"""Bad input gets an error that names the call, the cause, the user's line and the fix."""

import inspect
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
from derivant import testing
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
    with raises(ValueError, "dv.jacobian", "does not use its argument", "lambda m: m(inputs)"):
        dv.jacobian(lambda m: model(inputs), model)


@pytest.mark.parametrize("call", [dv.jacobian, dv.hessian, dv.laplacian])
def test_a_generator_of_parameters_or_a_module_that_cannot_be_x(call):
    model, name = nn.Linear(2, 2), f"dv.{call.__name__}"
    advice = f"{name}(lambda m: m(inputs), model)"
    for x in model.parameters(), model.named_parameters(), (torch.ones(2), model.parameters()):
        with raises(TypeError, name, r"the generator model\.\w*parameters\(\)", advice):
            call(lambda x: x, x)
    with raises(ValueError, name, "x holds a module", "leave out batched=True"):
        call(lambda m: m(torch.ones(2, 2)), model, batched=True)
    with raises(RuntimeError, name, "LazyLinear, which is not complete", "one batch first"):
        call(lambda m: m(torch.ones(2)), nn.Sequential(model, nn.LazyLinear(1)))
    with raises(TypeError, name, "TorchScript", "from which it was scripted"):
        call(lambda m: m(torch.ones(2)), torch.jit.script(model))
    for x in model.requires_grad_(False), [model], nn.Tanh():
        with raises(ValueError, name, "no trainable parameter", "requires_grad_()"):
            call(lambda x: x, x)


def test_arrays_in_a_container_that_is_no_pytree():
    arrays = {"a": torch.ones(2)}
    for x, kind in (arrays.values(), "list"), (iter([1.0]), "list"), (arrays.items(), "dict"):
        with raises(TypeError, "dv.jacobian", "not a pytree", f"in {kind}(...)"):
            dv.jacobian(lambda x: x, x)
    with raises(TypeError, "dv.jacobian", "no real floating leaf", "in list(...)"):
        dv.jacobian(lambda x: x, [arrays.values()])


@pytest.mark.parametrize("call", [dv.check, dv.memory, dv.grad_graph])
def test_a_generator_of_parameters_for_a_call_that_takes_modules(call):
    model, x = nn.Linear(2, 2), torch.ones(2)
    with raises(TypeError, f"dv.{call.__name__}", "wrt holds the generator", "wrt=model"):
        call(lambda x: model(x).sum(), x, wrt=model.parameters())
    with raises(TypeError, f"dv.{call.__name__}", "args holds the generator", "wrt=model"):
        call(lambda parameters: model(x).sum(), model.parameters())


BOOLEAN = bool, bool | None, "bool", "bool | None"


@pytest.fixture(scope="module")
def public_calls(tmp_path_factory):
    """Each public function and method, with arguments for those that have a boolean option."""
    f, x, folder = lambda x: x.sin().sum(), TORCH.random(2), tmp_path_factory.mktemp("saved")
    results = [
        dv.jacobian(torch.sin, x),
        dv.hessian(f, x),
        dv.check(f, x),
        dv.formula(f, x),
        dv.bench({"f": f}, x, seconds=0.01),
        dv.grad_graph(f, x),
        dv.memory(f, x),
        dv.ragged.plan(f, [x]),
    ]
    calls = [getattr(m, name) for m in (dv, dv.ragged, testing) for name in m.__all__]
    calls += [getattr(r, name) for r in results for name in dir(type(r)) if name[0] != "_"]
    required = {
        **dict.fromkeys(["f", "func"], f),
        **dict.fromkeys(["x", "args"], x),
        "inputs": x.clone().requires_grad_(),
        "items": [x],
        "max_norm": 1.0,
        "operators": [1],
        "matrices": [x[None]],
        "candidates": {"f": f},
        "quantity": "trace",
        "seed": 0,
        "path": folder / "saved.json",
    }
    return [c for c in calls if inspect.isfunction(c) or inspect.ismethod(c)], required


def test_every_boolean_option_takes_only_booleans(public_calls):
    (calls, required), tried = public_calls, set()
    for call in calls:
        parameters = inspect.signature(call).parameters.values()
        flags = [p.name for p in parameters if p.annotation in BOOLEAN or p.name == "pad"]
        needed = [p for p in parameters if flags and p.default is p.empty and p.name in required]
        args = [required[p.name] for p in needed if p.kind is not p.KEYWORD_ONLY]
        options = {p.name: required[p.name] for p in needed if p.kind is p.KEYWORD_ONLY}
        for flag in flags:
            tried.add(flag)
            for value in 2, 0, "no":
                with pytest.raises(dv.DerivantError, match=f"{flag} is {value!r}"):
                    call(*args, **options, **{flag: value})
    assert tried >= {"batched", "progress", "center", "force", "exact", "pad", "values", "masked"}


def test_numpys_booleans_are_booleans(kit):
    x, yes, no = kit.random(2, 3), np.True_, np.False_
    J = dv.jacobian(lambda x: (x**2, None), x, batched=yes, has_aux=yes)
    close(kit.numpy(J.trace(progress=no)), 2 * kit.numpy(x).sum(1))
    close(kit.numpy(J.gram(center=yes)), kit.numpy(J.gram(center=True)))
    for batched, weights in (yes, np.ones(3)), (no, np.ones((2, 3))):
        result = dv.laplacian(lambda x: (x**2).sum(1), x, batched=batched, weights=weights)
        close(kit.numpy(result.laplacian), [6, 6])
    close(kit.numpy(dv.simplify(kit.xp.sin, exact=yes, compile=no)(x)), np.sin(kit.numpy(x)))
    close(kit.numpy(dv.ragged.map(kit.xp.sin, [x], pad=no)[0]), np.sin(kit.numpy(x)))
    assert dv.ragged.svd([x], full_matrices=yes)[0].Vh.shape == (3, 3)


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
