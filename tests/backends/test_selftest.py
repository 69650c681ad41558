"""If a framework's private interface stops working, the features that need it refuse."""

import ast
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import jax
import pytest
import torch
from features import FEATURES
from kits import JAX, TORCH
from oracles import close
from torch.utils.checkpoint import CheckpointFunction

import derivant as dv
from derivant import _backends
from derivant._backends.jax.core import internals as jax_internals
from derivant._backends.jax.core import selftest as jax_selftest
from derivant._backends.selftest import SelfTest
from derivant._backends.torch.core import internals, selftest
from derivant._backends.torch.core.internals import autograd, functions, generators, hooks

HOOKS = [
    pytest.param(hook, id=f"{module.__name__.split('.')[-2]}-{name}")
    for module in (jax_selftest, selftest)
    for name, hook in vars(module).items()
    if isinstance(hook, SelfTest)
]
WATCHING = {"check", "memory", "simplify", "derivative"}
OPERATORS = {"jacobian", "sparse", "laplacian", "partials"}


def nothing(*args, **kwargs):
    return nullcontext()


@pytest.fixture
def untested(monkeypatch):
    for hook in HOOKS:
        monkeypatch.setattr(hook.values[0], "_failure", None)


@pytest.mark.parametrize("hook", HOOKS)
def test_each_passes_whatever_modes_the_caller_is_in(hook, untested):
    with torch.inference_mode(), torch.device("meta"), jax.disable_jit():
        assert hook.works(), hook.problem


@pytest.mark.parametrize(
    ("kit", "owner", "name", "broken", "refusing"),
    [
        (TORCH, functions, "_patched", nothing, WATCHING),
        (TORCH, functions, "_is_heard", lambda cls: False, WATCHING),
        (TORCH, hooks, "_module_calls", None, WATCHING),
        (TORCH, hooks, "around_checkpoints", nothing, {"memory"}),
        (TORCH, hooks, "eager_stance", nothing, WATCHING | OPERATORS),
        (TORCH, generators, "_key", lambda: torch.DispatchKey.BackendSelect, WATCHING),
        (TORCH, autograd, "current_node", lambda: None, WATCHING | OPERATORS),
        (TORCH, autograd, "ENGINE_CODE", None, WATCHING | OPERATORS),
        (JAX, jax_internals.Listening, "installed", nothing, {"check", "memory"}),
        (JAX, jax_internals, "item_patches", list, {"check"}),
        (JAX, jax_internals, "is_staging", lambda: False, {"memory"}),
        (JAX, jax_internals, "scopes", lambda eqn: [], WATCHING | {"laplacian", "partials"}),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "name", ""),
)
def test_features_refuse_or_are_right(
    kit, owner, name, broken, refusing, untested, monkeypatch, forget_traces
):
    import torch._dynamo

    x, f = kit.random(2, 3), lambda x: kit.xp.sin(x) * 2
    wanted = {key: kit.flat(feature(f, x)) for key, feature in FEATURES.items()}
    for hook in HOOKS:
        hook.values[0]._failure = None
    forget_traces()
    monkeypatch.setattr(owner, name, broken)
    version = (torch if kit is TORCH else jax).__version__
    for key, feature in FEATURES.items():
        if key in refusing:
            with pytest.raises(dv.DerivantError, match=re.escape(f"{version}, Derivant cannot")):
                feature(f, x)
        else:
            close(kit.flat(feature(f, x)), wanted[key])


def test_a_torch_checkpoint_that_has_changed_is_refused(untested, monkeypatch):
    monkeypatch.setattr(autograd, "_recomputing", nothing)
    apply = CheckpointFunction.apply  # an alias stays reentrant
    with pytest.raises(dv.DerivantError, match="cannot differentiate a reentrant checkpoint"):
        dv.jacobian(lambda x: apply(torch.sin, True, x), TORCH.random(3))


def test_torch_memory_is_not_measured_by_a_profiler_that_sees_nothing(untested, monkeypatch):
    monkeypatch.setattr(internals, "allocations", lambda run: [])
    assert (
        dv.memory(lambda x: x.sin().sum(), torch.ones(3, device="cpu")).measured_peak_bytes is None
    )


def test_a_torch_interface_that_is_gone_names_the_version(monkeypatch):
    monkeypatch.delitem(sys.modules, autograd.__name__)
    monkeypatch.setattr(internals, "autograd", autograd)  # to undo
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    with pytest.raises(dv.DerivantError, match=re.escape(f"PyTorch {torch.__version__} lacks")):
        _backends._import("torch", "core.internals.autograd")


def test_the_manual_lists_every_private_name():
    source = Path(dv.__file__).parent / "_backends"
    files = [*source.glob("torch/core/internals/*.py"), source / "jax/core/internals.py"]
    page = (Path(__file__).parents[2] / "docs/internals.md").read_text("utf-8")
    used = set()
    for tree in (ast.parse(file.read_text("utf-8")) for file in files):
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
                used.add(node.attr)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith(("torch", "jax")):
                used.update([*node.module.split("."), *(alias.name for alias in node.names)])
    private = {name for name in used if re.match("_[A-Za-z]", name)} - {"_at"}
    assert private - set(re.findall(r"\w+", page)) == set()


def test_torch_probes_do_not_run_the_users_global_hooks(untested):
    calls = []
    with torch.nn.modules.module.register_module_forward_hook(lambda *args: calls.append(args)):
        assert dv.memory(lambda x: x.sin().sum(), TORCH.random(3)).peak_bytes
    assert not calls
