"""Several threads, interruptions, and long training runs."""

import gc
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import jax
import numpy as np
import pytest
import torch
from features import FEATURES
from kits import JAX, TORCH
from oracles import close
from torch.utils._python_dispatch import TorchDispatchMode

import derivant as dv
from derivant._backends.jax.core.backend import CORE


def live_objects():
    """Each collection stops tracking only one level of nested tuples, so it takes several."""
    for _ in range(6):
        gc.collect()
    return len(gc.get_objects())


def settings():
    """All that a call changes for a while."""
    modules = torch.nn.modules.module
    return [
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        [
            len(v)
            for k, v in vars(modules).items()
            if k.startswith("_global") and hasattr(v, "keys")
        ],
        [torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled()],
        [torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled()],
        [torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32],
        [dict(vars(type(torch.autograd.Function))), dict(vars(torch.autograd.Function.__base__))],
        [vars(torch.nn.Module)["_compiled_call_impl"], torch.random.default_generator],
        [type(warnings), type(random), type(np.random), torch._C._dispatch_tls_local_include_set()],
        jax.core.Tracer.item,
        [jax.extend.core.find_top_trace(()), jax._src.config.trace_context()],
        list(warnings.filters),
    ]


def test_threads(kit):
    weights, apply = kit.mlp(3, 4, 3)
    f, x = partial(apply, weights), kit.random(2, 3)
    wanted = {name: kit.flat(feature(f, x)) for name, feature in FEATURES.items()}
    before, interval, together = (
        settings(),
        sys.getswitchinterval(),
        threading.Barrier(3, timeout=200),
    )

    def run(shift):
        names = [*FEATURES][shift:] + [*FEATURES][:shift]
        for name in names:
            together.wait()
            try:
                close(kit.flat(FEATURES[name](f, x)), wanted[name])
            except BaseException:
                together.abort()
                raise

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as executor:
            errors = [future.exception() for future in [executor.submit(run, i) for i in (0, 0, 3)]]
    finally:
        sys.setswitchinterval(interval)
    assert errors == [None] * 3 and settings() == before


@pytest.mark.parametrize("name", FEATURES)
def test_ctrl_c_leaves_nothing_installed(kit, name):
    """It comes in f, and then in f's backward pass."""

    def interrupt(*args):
        raise KeyboardInterrupt

    x = kit.random(2, 3)
    wanted = kit.flat(FEATURES[name](kit.xp.sin, x))
    before = settings()
    with pytest.raises(KeyboardInterrupt):
        FEATURES[name](lambda x: interrupt(x * 2), x)
    with (
        suppress(KeyboardInterrupt)
        if name in ("simplify", "map")
        else pytest.raises(KeyboardInterrupt)
    ):
        FEATURES[name](kit.custom(kit.xp.sin, interrupt), x)
    assert settings() == before
    close(kit.flat(FEATURES[name](kit.xp.sin, x)), wanted)


def test_a_thousand_steps(kit):
    weights, apply = kit.mlp(2, 4, 2)
    x = kit.random(3, 2)

    def loss(weights):
        f = partial(apply, weights)
        return (
            dv.jacobian(f, x, batched=True).squared_norm()
            + dv.laplacian(f, x, batched=True)[2][:, 0] ** 2
        ).sum()

    step = lambda weights: kit.map(
        lambda w, g: kit.stop_gradient(w - 1e-3 * g), weights, kit.grad(loss, weights)
    )
    step, counts = jax.jit(step) if kit is JAX else step, []
    first = (jax.jit(loss) if kit is JAX else loss)(weights)
    with CORE.compile_counter() as compiles:
        for i in range(1000):
            weights = step(weights)
            if i in (50, 999):
                counts.append((compiles(), live_objects(), len(jax.live_arrays())))
    early, now = counts
    assert now[0] == early[0] and now[1] < early[1] + 200 and now[2] <= early[2]
    assert loss(weights) < first / 2


@pytest.mark.parametrize("is_resampled", [False, True])
def test_a_thousand_traced_steps(is_resampled, traces):
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    state, optimiser, counts = {}, torch.optim.SGD(model.parameters(), 0.01), []

    def penalty(x):
        slope = dv.derivative(lambda t: torch.sin(state["rate"] * t))
        return dv.jacobian(model, x, batched=True).squared_norm().mean() + slope(x).mean()

    loss = dv.simplify(penalty)
    for i in range(1000):
        state["rate"] = torch.tensor(i / 1000)
        optimiser.zero_grad()
        loss(torch.randn(2 + i if is_resampled else 5, 2)).backward()
        optimiser.step()
        if i in (600, 999):  # by then, the cache of sizes is full
            counts.append(live_objects())
    assert counts[1] < counts[0] + 200 and len(traces) <= 5


def test_eager_jax_steps_compile_nothing_new():
    weights, apply = JAX.mlp(2, 4, 2)
    x, counts = JAX.random(3, 2), []
    loss = lambda w: dv.jacobian(partial(apply, w), x, batched=True).squared_norm().sum()
    with CORE.compile_counter() as compiles:
        for _ in range(5):
            weights = jax.tree.map(lambda w, g: w - 0.01 * g, weights, jax.grad(loss)(weights))
            counts.append(compiles())
    assert counts[1] == counts[-1]


def test_no_chunk_loop_reads_a_value():
    """On an accelerator, each read would wait for the device."""

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return func(*args, **kwargs or {})

    weights, apply = TORCH.mlp(30, 30, 30)
    f, x, counts = partial(apply, weights), TORCH.random(16, 30), []
    for memory in None, "100kB":
        J, names = dv.jacobian(f, x, batched=True, memory=memory), []
        H = dv.hessian(lambda x: f(x)[:, 0], x, batched=True, memory=memory)
        with Reads():
            J.squared_norm(), J.dense(route="stream"), J.estimate("trace", seed=0), H.trace()
        counts.append(
            (sum(name.startswith(("_local_scalar", "nonzero")) for name in names), len(names))
        )
    assert counts[1][0] <= counts[0][0] + 2 and counts[1][1] > 3 * counts[0][1]


def test_the_checker_turns_tf32_off_in_jax():
    seen = set()
    f = lambda x: (seen.add(jax.default_matmul_precision.value), x @ x)[1]
    with jax.default_matmul_precision("tensorfloat32"):
        assert dv.check(f, JAX.random(3, 3, dtype="float32")).ok
        assert jax.default_matmul_precision.value == "tensorfloat32"
    assert seen == {"highest"}


@pytest.mark.parametrize("name", FEATURES)
def test_flags_that_pytorchs_test_utilities_froze_are_no_obstacle(name, monkeypatch):
    attend, x = torch.nn.functional.scaled_dot_product_attention, TORCH.random(2, 3)
    f = lambda x: attend(*[x[:, None, :, None]] * 3).flatten(1)
    wanted, before = TORCH.flat(FEATURES[name](f, x)), settings()
    # So that it is undone afterwards. The flag is in the module that `torch.backends` wraps.
    monkeypatch.setattr(torch.backends.m, "__allow_nonbracketed_mutation_flag", True)
    torch.backends.disable_global_flags()
    close(TORCH.flat(FEATURES[name](f, x)), wanted)
    assert torch.backends.flags_frozen() and settings()[:-1] == before[:-1]
