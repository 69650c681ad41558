"""A kept trace gives what running f now would give."""

import copy
import dataclasses
import gc
import io
import itertools
import os
import random
import sys
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kits import JAX, TORCH
from oracles import close
from torch import nn

import derivant as dv

PLAIN_WAY = "the plain way, because"
GAIN, BIAS = 1.0, None


def slope(kit, f, x):
    """Of an elementwise function, by the framework."""
    return kit.grad(lambda x: f(x).sum(), x)


FEATURES = {
    "simplify": (dv.simplify, lambda kit, f, x: f(x)),
    "derivative": (dv.derivative, slope),
    "map": (
        lambda f: lambda x: sum(dv.ragged.map(f, [x, x[:2], x[:1]])[:1]),
        lambda kit, f, x: f(x),
    ),
}


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class World:
    """A function that reads one value in each of the ways in which Python can hold it."""

    shared = 1.0

    def __init__(self, kit):
        global GAIN, BIAS
        self.kit, GAIN, BIAS, World.shared = kit, 1.0, kit.array(0.5), 1.0
        self.attribute, self.unread, self.layer_1 = 1.0, 0, 1.0
        self.table, self.items = {"w": kit.array(1.0), "deep": [{"k": 1.0}]}, [kit.array(0.3)]
        self.slotted, self.flags, self.host = Slotted(1.0), set(), np.ones(2)
        self.module, self.local = types.ModuleType("settings"), threading.local()
        self.module.rate = self.local.rate = 1.0
        self.activation, self.bound = kit.xp.sin, partial(lambda scale, x: scale * x, 1.0)
        cell = 1.0

        def assign(value):
            nonlocal cell
            cell = value

        self.read_cell, self.assign_cell = lambda: cell, assign

    @property
    def computed(self):
        return 2 * self.attribute

    def __call__(self, x):
        y = self.activation(self.computed * x + BIAS) * self.table["w"] + self.read_cell() * x
        for item in self.items:
            y = y + item * x**2
        y = y * self.table["deep"][0]["k"] + self.bound(x) * self.slotted.value
        y = y + x * self.shared * self.module.rate * self.local.rate * float(self.host[0])
        y = y * getattr(self, "optional", 1.0) * getattr(self, f"layer_{len(self.table) - 1}")
        return GAIN * (-y if "negative" in self.flags else y)


def _set_global(name, value):
    globals()[name] = value


CHANGES = {
    "attribute": lambda w, v: setattr(w, "attribute", v),
    "new attribute": lambda w, v: setattr(w, "optional", v),
    "computed name": lambda w, v: setattr(w, "layer_1", v),
    "class attribute": lambda w, v: setattr(World, "shared", v),
    "shadowing": lambda w, v: setattr(w, "shared", v),
    "global": lambda w, v: _set_global("GAIN", v),
    "global array": lambda w, v: _set_global("BIAS", w.kit.array(v)),
    "cell": lambda w, v: w.assign_cell(v),
    "array in a cell": lambda w, v: w.assign_cell(w.kit.array(v)),
    "item": lambda w, v: w.table.update(w=w.kit.array(v)),
    "one array twice": lambda w, v: w.table.update(w=w.items[0]),
    "deep item": lambda w, v: w.table["deep"][0].update(k=v),
    "new container": lambda w, v: w.table.update(deep=[{"k": v}]),
    "appended": lambda w, v: w.items.append(w.kit.array(v)),
    "slot": lambda w, v: setattr(w.slotted, "value", v),
    "set": lambda w, v: w.flags.symmetric_difference_update({"negative"}),
    "NumPy entry": lambda w, v: w.host.__setitem__(0, v),
    "module": lambda w, v: setattr(w.module, "rate", v),
    "thread-local": lambda w, v: setattr(w.local, "rate", v),
    "function": lambda w, v: setattr(w, "activation", w.kit.xp.cos),
    "partial": lambda w, v: setattr(w, "bound", partial(w.bound.func, v)),
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("change", CHANGES)
def test_each_kind_of_change(kit, feature, change):
    (wrap, plain), world, x = FEATURES[feature], World(kit), kit.random(3)
    g = wrap(world)
    before = kit.numpy(g(x))
    CHANGES[change](world, 1.7)
    wanted = kit.numpy(plain(kit, world, x))
    assert not np.allclose(before, wanted)
    close(kit.numpy(g(x)), wanted)


@pytest.mark.filterwarnings("ignore:derivant")
@pytest.mark.parametrize("feature", FEATURES)
@settings(max_examples=8)
@given(
    st.lists(
        st.lists(
            st.tuples(st.sampled_from(sorted(CHANGES)), st.sampled_from([0.5, 1.0, 1.5, -2.0])),
            max_size=3,
        ),
        min_size=4,
        max_size=8,
    )
)
def test_random_changes(kit, feature, steps):
    (wrap, plain), world, x = FEATURES[feature], World(kit), kit.random(3)
    g = wrap(world)
    for changes in steps:
        for change, value in changes:
            CHANGES[change](world, value)
        close(kit.numpy(g(x)), kit.numpy(plain(kit, world, x)))


@pytest.mark.parametrize("wrap", [dv.simplify, dv.derivative])
def test_arrays_are_inputs_and_what_is_not_read_is_ignored(kit, traces, wrap):
    class Trainer:
        def loss(self, x):
            return np.pi * kit.xp.sin(x * self.weights[0][0]) * self.scale

    trainer, x = Trainer(), kit.random(3)
    g, trainer.history = wrap(trainer.loss), []
    for step in range(8):
        trainer.step, trainer.scale = step, kit.array(step + 0.5)
        trainer.weights = [(kit.array(step / 7),)]
        trainer.history.append(step)
        wanted = trainer.loss(x) if wrap is dv.simplify else slope(kit, trainer.loss, x)
        close(kit.numpy(g(x)), kit.numpy(wanted))
    assert len(traces) == 1


def test_gradients_reach_the_arrays_that_are_there_now(kit, traces):
    state, x = {}, kit.random(3)
    d = dv.derivative(lambda x: kit.xp.sin(state["w"] * x))

    def loss(w):
        state["w"] = w
        return d(x).sum()

    for w in 0.5, 2.0:
        wanted = kit.grad(lambda w: (w * kit.xp.cos(w * x)).sum(), kit.array(w))
        close(kit.numpy(kit.grad(loss, kit.array(w))), kit.numpy(wanted))
    assert len(traces) == 1


def test_the_state_of_an_argument(kit, traces):
    g = dv.simplify(lambda x, options: x * options.gain * options.weight + len(options.tags))
    x = kit.random(2)
    for gain, weight in (2, 1.0), (2, 3.0), (5, 3.0):
        options = types.SimpleNamespace(gain=gain, weight=kit.array(weight), tags={1, 2})
        close(kit.numpy(g(x, options)), kit.numpy(x) * gain * weight + 2)
    assert len(traces) == 2


def test_the_environment(kit, monkeypatch):
    g, x = dv.simplify(lambda x: x * float(os.environ["GAIN"])), kit.array(1.0)
    for gain in "2", "3":
        monkeypatch.setenv("GAIN", gain)
        assert g(x) == float(gain)


def test_a_trace_within_a_trace(kit):
    state, x = {"k": 2.0}, kit.random(3)
    inner = dv.derivative(lambda x: kit.xp.sin(state["k"] * x) * state["w"])
    state["w"] = kit.array(1.0)
    inner(x)
    outer = dv.simplify(lambda x: inner(x) + 1)
    for k, w in (2.0, 1.0), (3.0, 1.0), (3.0, 4.0):
        state.update(k=k, w=kit.array(w))
        close(kit.numpy(outer(x)), k * w * np.cos(k * kit.numpy(x)) + 1)


def test_what_only_a_backward_pass_reads(kit):
    state, x = {"k": 2.0}, kit.random(3)
    d = dv.derivative(kit.custom(lambda x: x * 2, lambda x, u: (u * state["k"],)))
    for state["k"] in 2.0, 3.0:
        close(kit.numpy(d(x)), [state["k"]] * 3)


def test_what_a_custom_rule_reads(kit):
    state, x = {"k": 2.0, "w": kit.array(1.0)}, kit.random(3)
    rule = kit.custom(lambda x: x * state["w"], lambda x, u: (u * state["k"] * state["w"],))
    g, d = dv.simplify(lambda x: rule(x).sum()), dv.derivative(rule)
    for k, w in (2.0, 1.0), (3.0, 1.0), (3.0, 4.0):
        state.update(k=k, w=kit.array(w))
        close(kit.numpy(kit.grad(g, x)), [k * w] * 3)
        close(kit.numpy(d(x)), [k * w] * 3)


@pytest.mark.parametrize("read", [float, lambda w: w.item(), lambda w: np.asarray(w)[()], np.abs])
def test_a_jax_array_that_python_reads(read):
    state = {}
    g = dv.simplify(lambda x: x * state["w"] + read(state["w"]))
    for w in 2.0, 3.0:
        state["w"] = jnp.array(w)
        assert g(1.0) == 2 * w


def test_a_jax_array_that_sets_a_shape():
    state, x = {}, jnp.arange(3.0)
    g = dv.simplify(lambda x: x[state["mask"]].sum() + jnp.where(state["mask"], x, 0).sum())
    for mask, total in ([True, False, True], 4), ([False, True, False], 2):
        state["mask"] = jnp.array(mask)
        assert g(x) == total


def test_jax_nnx_after_an_optimiser_step(traces):
    import optax
    from flax import nnx

    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0), param_dtype=jnp.float64)
    optimiser = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    f = lambda x: jnp.tanh(model(x[None]))[0]
    d, x = dv.derivative(f), JAX.random(3)
    for _ in range(6):
        close(d(x), jax.vmap(jax.grad(f))(x))
        optimiser.update(model, nnx.grad(lambda m: m(jnp.ones(1)).sum())(model))
    assert len(traces) == 1


def test_jax_nnx_layers_that_change_themselves():
    from flax import nnx

    ours, theirs = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))
    g, x = dv.simplify(ours), jnp.ones(20)
    with pytest.warns(RuntimeWarning, match=PLAIN_WAY):
        for _ in range(3):
            close(g(x), theirs(x))


def _double(module, args, output):
    return 2 * output


MODULE_CHANGES = {
    "eval": lambda m: m["net"].eval(),
    "rate": lambda m: setattr(m["net"][2], "p", 0.0),
    "setting": lambda m: setattr(m["net"][1], "beta", 3.0),
    "appended": lambda m: m["net"].append(nn.Tanh()),
    "replaced": lambda m: m["net"].__setitem__(1, nn.SiLU()),
    "hook": lambda m: m["net"][0].register_forward_hook(_double),
    "method": lambda m: setattr(m["net"][1], "forward", torch.sin),
    "data": lambda m: setattr(m["net"][0].weight, "data", torch.ones(1, 1)),
    "parameter": lambda m: setattr(m["net"][0], "bias", nn.Parameter(torch.ones(1))),
    "no bias": lambda m: setattr(m["net"][0], "bias", None),
    "parametrised": lambda m: nn.utils.parametrize.register_parametrization(
        m["net"][0], "weight", nn.Sigmoid()
    ),
}


@pytest.mark.parametrize("wrap", [dv.simplify, dv.derivative])
@pytest.mark.parametrize("change", MODULE_CHANGES)
def test_modules(change, wrap):
    rate = float(change in ("eval", "rate"))
    models = {"net": nn.Sequential(nn.Linear(1, 1), nn.Softplus(), nn.Dropout(rate))}
    f = lambda x: models["net"](x[..., None])[..., 0] * models["net"][0].weight.data[0, 0]
    g, x = wrap(f), torch.randn(3)
    before = g(x)
    MODULE_CHANGES[change](models)
    wanted = f(x) if wrap is dv.simplify else slope(TORCH, f, x)
    assert not torch.allclose(before, wanted)
    torch.testing.assert_close(g(x), wanted)


def test_a_global_hook_and_a_scripted_module():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(nn.Dropout(1.0))
    g = dv.simplify(lambda x: scripted(layer(x)))
    assert not g(x).any()
    scripted.eval()
    torch.testing.assert_close(g(x), plain := layer(x))
    with nn.modules.module.register_module_forward_hook(_double):
        torch.testing.assert_close(g(x), 4 * plain)


def test_a_weight_that_a_hook_assigns(traces):
    with warnings.catch_warnings(action="ignore"):
        layer = nn.utils.weight_norm(nn.Linear(2, 2))
    g, x = dv.simplify(layer), torch.ones(2)
    for _ in range(3):
        layer.weight_g.data += 1
        torch.testing.assert_close(g(x), layer(x))
    assert len(traces) == 1


def test_two_tensors_in_one_memory():
    a = torch.ones(2)
    state = {"a": a, "b": a.detach()}
    g = dv.simplify(lambda x: x * state["a"] + state["b"])
    assert g(a).tolist() == [2, 2]
    state["b"] = torch.zeros(2)
    assert g(a).tolist() == [1, 1]


def test_attributes_of_tensors():
    weight, x = nn.Parameter(torch.ones(())), torch.ones(())
    g = dv.simplify(lambda x: x * weight * getattr(weight, "decay", 1) * getattr(x, "gain", 1))
    assert g(x) == 1
    for decay in 2, torch.tensor(3.0), torch.tensor(4.0):
        weight.decay = decay
        assert g(x) == decay
    x.gain = 2
    with pytest.warns(RuntimeWarning, match="attribute `gain` of an argument"):
        assert g(x) == 8


def test_a_private_attribute_that_a_hook_assigns():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda module, args, y: setattr(module, "_last", y))
    g = dv.simplify(layer)
    with pytest.warns(RuntimeWarning, match="_last"):
        assert all(g(torch.randn(2)) is layer._last for _ in range(3))


def test_a_network_that_f_freezes_for_a_while():
    critic, x = nn.Linear(2, 1), torch.ones(2, requires_grad=True)

    def loss(x):
        critic.requires_grad_(False)
        score = critic(x).sum()
        critic.requires_grad_(True)
        return score

    g = dv.simplify(loss)
    with pytest.warns(RuntimeWarning, match="sets `requires_grad`"):
        (g(x) + g(x)).backward()
    assert critic.weight.grad is None and critic.weight.requires_grad


def test_a_gradient_through_the_history_of_an_argument():
    x = TORCH.random(3).requires_grad_()
    g = dv.simplify(lambda u, x: torch.autograd.grad((u * x).sum(), x, create_graph=True)[0])
    unrelated = 2 * TORCH.random(3, seed=1).requires_grad_()
    torch.testing.assert_close(g(unrelated, x), unrelated)
    torch.testing.assert_close(g(x, x), 2 * x)
    with pytest.warns(RuntimeWarning, match="from which another was computed outside"):
        torch.testing.assert_close(g(x**3, x), 4 * x**3)


def test_a_tensor_that_is_made_of_tensors():
    g = dv.simplify(lambda x: torch.tensor([[x.sum(), 1.0], [2, x[0]]]) + x.new_tensor([x[1]]))
    assert g(torch.tensor([1.0, 2.0])).tolist() == [[5, 3], [4, 3]]
    assert g(torch.tensor([0.0, 1.0])).tolist() == [[2, 2], [3, 1]]
    with pytest.raises(dv.DerivantError, match="reads a value"):
        dv.simplify(lambda x: torch.Tensor([x.detach().sum()]))(torch.ones(2))


def test_a_librarys_tests_of_values_stay(traces):
    def f(x, scale, labels):
        density = torch.distributions.Normal(0.0, scale, validate_args=True).log_prob(x)
        return density * nn.functional.one_hot(labels, 2)

    g, x, labels = dv.simplify(f), torch.randn(2), torch.tensor([0, 1, 1])
    for scale in torch.tensor([1.0, 2.0]):
        torch.testing.assert_close(g(x, scale, labels), f(x, scale, labels))
    assert len(traces) == 1
    with pytest.raises(ValueError, match="Expected parameter scale"):
        g(x, -scale, labels)
    if x.is_cpu:  # on CUDA it is a device-side assertion, which no process survives
        with pytest.raises(RuntimeError, match="smaller than num_classes"):
            g(x, scale, labels + 1)


@pytest.mark.parametrize("name", ["deep copy", "of the argument", "of a weight"])
def test_what_reads_a_raw_storage_runs_the_plain_way(name):
    w = torch.ones(3, requires_grad=True)
    read = {
        "deep copy": lambda x: copy.deepcopy(x.detach()),
        "of the argument": lambda x: x.new_empty(0).set_(x.untyped_storage()),
        "of a weight": lambda x: x.new_empty(0).set_(w.untyped_storage()),
    }[name]
    f = lambda x: (read(x) * x * w).sum()
    with pytest.warns(RuntimeWarning, match="raw storage"):
        (g := dv.simplify(f))(torch.ones(3))
    results = [(y := k(torch.arange(3.0)), torch.autograd.grad(y, w)) for k in (g, f)]
    torch.testing.assert_close(*results)


def test_draws_keep_their_order():
    beta = torch.distributions.Beta(torch.tensor(1.0), torch.tensor(2.0))
    f, results = lambda x: beta.sample() * x[torch.randperm(len(x))], []
    for function in f, dv.simplify(f):
        torch.manual_seed(0)
        results.append(function(torch.arange(5.0)))
    assert torch.equal(*results)


def test_the_order_of_a_dict(kit):
    first = dv.simplify(lambda d: {"z": next(iter(d.values())), "a": d["a"]})
    a, b = kit.array(1.0), kit.array(2.0)
    assert list(first({"b": b, "a": a}).values()) == [2, 1]
    assert list(first({"a": a, "b": b}).values()) == [1, 1]
    queue = {"b": 1.0, "c": 2.0, "a": 3.0}
    g = dv.simplify(lambda x: x * queue.pop(next(iter(queue))))
    with pytest.warns(RuntimeWarning, match="f changes `queue"):
        assert [g(a) for _ in range(3)] == [1, 2, 3]


def test_a_relative_import(monkeypatch):
    package, config = types.ModuleType("experiment"), types.ModuleType("experiment.config")
    for module in package, config:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    scope = {"__package__": "experiment", "__name__": "experiment.loss"}
    exec("def f(x):\n    from .config import BETA\n    return BETA * x", scope)
    g = dv.simplify(scope["f"])
    for config.BETA in 1.0, 2.0:
        assert g(torch.ones(())) == config.BETA


def test_another_threads_writes_are_not_undone():
    log, asked, done = [0], threading.Lock(), threading.Lock()
    asked.acquire(), done.acquire()

    def write():
        with asked:
            log.append(1)
        done.release()

    def f(x):
        if len(log) == 1:
            asked.release(), done.acquire()
        return x * log[-1]

    (thread := threading.Thread(target=write)).start()
    assert dv.simplify(f)(torch.ones(())) == 1
    thread.join()
    assert log == [0, 1]


def test_jax_nnx_models_as_arguments_and_in_an_eager_step(traces):
    from flax import nnx

    model, x = nnx.Linear(1, 1, rngs=nnx.Rngs(0), param_dtype=jnp.float64), JAX.random(3)
    close(dv.simplify(lambda m, x: m(x))(model, x[:1]), model(x[:1]))
    loss = lambda m: dv.derivative(lambda x: m(x[None])[0])(x).sum()
    for _ in range(3):
        assert nnx.grad(loss)(model)["kernel"][...] == 3
    assert len(traces) == 2


def test_a_branch_on_a_mode(traces):
    g = dv.simplify(lambda x: x * (2 if torch.is_grad_enabled() else 3) + x.requires_grad)
    for _ in range(2):
        assert g(torch.ones(())) == 2 and g(torch.ones((), requires_grad=True)) == 3
        with torch.no_grad():
            assert g(torch.ones(())) == 3
    assert len(traces) <= 4


def test_hooks_on_tensors():
    weight, x = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    g = dv.simplify(lambda x: (x * weight).sum())
    inner = dv.simplify(lambda x: torch.autograd.grad(x.square().sum(), x)[0])
    g(x), inner(x)
    weight.register_hook(lambda gradient: 5 * gradient), x.register_hook(torch.neg)
    assert torch.autograd.grad(g(x), weight)[0].tolist() == [5, 5]
    with pytest.raises(dv.DerivantError, match=r"a hook may change.*test_state\.py"):
        inner(x)


def test_a_backward_hook_that_comes_later():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    (g := dv.simplify(layer))(x)
    layer.register_full_backward_hook(lambda *_: None)
    with pytest.raises(dv.DerivantError, match=r"has a backward hook.*test_state\.py"):
        g(x)


def _drawing(source):
    random.seed(0), np.random.seed(0)
    generator, private, counter = np.random.default_rng(0), random.Random(0), itertools.count()
    alias = random.gauss
    return {
        "random": lambda x: x * random.random(),
        "np.random": lambda x: x * np.random.rand(),
        "generator": lambda x: x * generator.normal(),
        "private": lambda x: x * private.random(),
        "alias": lambda x: x * alias(0, 1),
        "counter": lambda x: x * next(counter),
    }[source]


@pytest.mark.parametrize("wrap", [dv.simplify, dv.derivative])
@pytest.mark.parametrize(
    "source", ["random", "np.random", "generator", "private", "alias", "counter"]
)
def test_draws_outside_the_framework(kit, source, wrap):
    x, plain = kit.array(1.0), _drawing(source)
    wanted = [float(plain(x)) for _ in range(6)]
    g = wrap(_drawing(source))
    with pytest.warns(RuntimeWarning, match=PLAIN_WAY) as said:
        found = [float(g(x)) for _ in range(6)]
    close(found, wanted)
    assert len(said) == 1 and said[0].filename == __file__
    assert f"`{'random' if source == 'alias' else source}`" in str(said[0].message)


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random])
def test_a_generator_that_f_makes(kit, make):
    x = kit.array(1.0)
    assert dv.simplify(lambda x: x * make(3).random())(x) == make(3).random()
    g = dv.simplify(lambda x: x * make().random())
    with pytest.warns(RuntimeWarning, match="a generator that has no seed"):
        assert g(x) != g(x)


def test_work_that_f_hands_to_another_thread():
    with ThreadPoolExecutor(1) as executor:
        g = dv.simplify(lambda x: executor.submit(torch.neg, x).result())
        with pytest.warns(RuntimeWarning, match="`executor`"):
            assert [g(torch.tensor(k)) for k in (1.0, 2.0)] == [-1, -2]


def test_a_generator_that_f_seeds():
    def f(x):
        return x * torch.rand((), generator=torch.Generator().manual_seed(3))

    g, x = dv.simplify(f), torch.ones(())
    with pytest.warns(RuntimeWarning, match="sets the state of a random generator"):
        assert g(x) == g(x) == f(x)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.ema, self.calls, self.seen = 0.0, 0, []

    def forward(self, x):
        if self.training:
            self.ema = 0.5 * self.ema + 0.5 * x.sum()
            self.calls += 1
            self.seen.append(self.calls)
        return x - self.ema


def test_changes_of_python_state_happen_once_a_call(kit):
    ours, theirs, x = Averaging(), Averaging(), kit.random(3)
    g = dv.simplify(ours)
    assert "the plain way" in repr(g.plan(x)) and ours.calls == 0
    with pytest.warns(RuntimeWarning, match=r"f changes `f\.ema`.*To regain the speed") as said:
        for _ in range(9):
            close(kit.numpy(g(x)), kit.numpy(theirs(x)))
    assert len(said) == 1 and ours.seen == theirs.seen and ours.ema == theirs.ema


def test_a_derivative_of_a_function_that_counts(kit):
    calls = []

    def f(x):
        calls.append(1)
        return kit.xp.stack([x**3 * len(calls), x])

    d, x = dv.derivative(f, 2), kit.random(3)
    with pytest.warns(RuntimeWarning, match="f changes `calls`"):
        for count in range(1, 5):
            close(kit.numpy(d(x))[:, 0], 6 * count * kit.numpy(x))
    assert len(calls) == 4


def test_a_change_to_an_argument(kit):
    def f(batch):
        batch["y"] = 2 * batch["x"]
        return batch["y"]

    with pytest.warns(RuntimeWarning, match="changes a container among its arguments"):
        dv.simplify(f)(batch := {"x": kit.array(1.0)})
    assert batch["y"] == 2


def test_what_only_a_first_call_does_is_no_obstacle(traces):
    cache, lazy = {}, nn.LazyLinear(2)
    g = dv.simplify(lambda x: x * cache.setdefault("scale", 2.0))
    h, x = dv.simplify(lazy), torch.ones(3)
    for _ in range(4):
        assert g(x).tolist() == [2] * 3
        torch.testing.assert_close(h(x), lazy(x))
    assert len(traces) == 4


@pytest.mark.parametrize("wrap", [dv.simplify, dv.derivative])
def test_a_number_that_keeps_changing(kit, traces, wrap):
    schedule, x = types.SimpleNamespace(), kit.array(1.0)
    g = wrap(lambda x: schedule.beta * x)
    with pytest.warns(RuntimeWarning, match=r"`schedule\.beta` keeps changing.*array") as said:
        for step in range(30):
            schedule.beta = step / 8
            assert g(x) == step / 8
    assert len(said) == 1 and len(traces) == 5
    for _ in range(10):  # it has settled
        assert g(x) == schedule.beta
    assert len(traces) == 6


def test_a_changing_number_costs_a_pytorch_derivative_no_new_simplification(monkeypatch):
    from derivant._staging import tracing

    counted, original = [], tracing.differentiate
    monkeypatch.setattr(tracing, "differentiate", lambda *a: counted.append(1) or original(*a))
    weight, x = TORCH.array(2.0).requires_grad_(), TORCH.random(3)
    d = dv.derivative(lambda x: weight * torch.sin(nu * x), 2)
    with pytest.warns(RuntimeWarning, match="`nu` keeps changing"):
        for nu in np.linspace(1.1, 2, 20).tolist():
            wanted = -(nu**2) * torch.sin(nu * x)
            torch.testing.assert_close(torch.autograd.grad(d(x).sum(), weight)[0], wanted.sum())
    assert len(counted) <= 7


def test_a_derivative_that_is_built_at_each_step(kit, traces):
    x = kit.random(3)

    def residual(w):
        return dv.derivative(lambda x: kit.xp.sin(w * x), 2)(x).sum()

    for w in 0.5, 1.0, 2.0:
        wanted = kit.grad(lambda w: -(w**2 * kit.xp.sin(w * x)).sum(), kit.array(w))
        close(kit.numpy(kit.grad(residual, kit.array(w))), kit.numpy(wanted))
    assert len(traces) == 1


class Pinn(nn.Module):
    def __init__(self, closure):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        self.slope = dv.derivative((lambda x: self.u(x)) if closure else self.u)

    def u(self, x):
        return self.layer(x[..., None])[..., 0].tanh()


def _reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    ("closure", "copied"), [(False, copy.deepcopy), (True, copy.deepcopy), (False, _reloaded)]
)
def test_copies_use_their_own_weights(closure, copied, traces):
    model, x = Pinn(closure), torch.randn(3)
    model.slope(x)
    twin = copied(model)
    twin.layer.weight.data += 1
    twin.slope(x).sum().backward()
    assert model.layer.weight.grad is None and twin.layer.weight.grad is not None
    torch.testing.assert_close(twin.slope(x), slope(TORCH, twin.u, x))
    assert len(traces) == 1


def test_a_copy_has_its_own_weights_and_shares_the_settings():
    model, settings = nn.Linear(1, 1), {"gain": 1.0}
    weights = [model.weight]
    holder = [dv.derivative(lambda x: settings["gain"] * weights[0][0, 0] * x), model]
    slope, twin = copy.deepcopy(holder)
    settings["gain"] = 3.0
    slope(torch.ones(())).backward()
    assert model.weight.grad is None and twin.weight.grad == 3


def test_shared_traces_keep_no_model_alive():
    model, x = Pinn(True), torch.randn(3, 1)
    model.slope(x[:, 0])
    dv.simplify(lambda x, m: dv.jacobian(m.layer, x, batched=True).trace())(x, model)
    alive = [weakref.ref(model), weakref.ref(model.layer.weight)]
    del model
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_too_much_state_is_refused_quickly():
    values = list(range(10**6))
    with pytest.warns(RuntimeWarning, match="more than 200,000 values"):
        assert dv.simplify(lambda x: x * values[3])(torch.ones(())) == 3


def test_a_debuggers_hook_stays(kit):
    state, events, before = {"k": 2.0}, [], sys.gettrace()
    g = dv.simplify(lambda x: x * state["k"])
    sys.settrace(hook := lambda frame, event, arg: events.append(event))
    try:
        g(kit.array(1.0))
        assert sys.gettrace() is hook and sys.getprofile() is None
    finally:
        sys.settrace(before)
    state["k"] = 3.0
    assert g(kit.array(1.0)) == 3 and events


class Scratch:
    def __init__(self, *, aliased):
        self.cache = {}
        self.other = self.cache if aliased else {}

    def __call__(self, x):
        self.cache["square"] = x * x
        result, self.cache = self.cache["square"] + len(self.other), {}
        return result


def test_a_cache_that_each_call_throws_away_is_no_change(kit, traces):
    f, x = Scratch(aliased=False), kit.array([1.0, 2.0])
    g = dv.simplify(f)
    assert [kit.numpy(g(k * x)).tolist() for k in (1, 2)] == [[1, 4], [4, 16]]
    assert len(traces) == 1 and not g.plan(x).plain and f.cache == {}
    f = Scratch(aliased=True)
    assert kit.numpy(dv.simplify(f)(x)).tolist() == [2, 5] and list(f.other) == ["square"]
