"""A model as x: a PyTorch module, and its equivalents in JAX."""

import copy
import threading
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import equinox as eqx
import flax.linen as linen
import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kits import JAX, TORCH
from oracles import check_members, check_products, close
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import derivant as dv
from derivant._operators.tasks import Kind

X = TORCH.random(4, 3)


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def by_backward(f, model):
    """The Jacobian, from `backward()` through the module itself."""
    parameters, rows = trainable(model).values(), []
    for y in f(model).reshape(-1):
        y.backward(retain_graph=True)
        rows.append(TORCH.flat([0 * p if p.grad is None else p.grad for p in parameters]))
        model.zero_grad()
    return np.stack(rows)


def state_of(model):
    """The identity of all that its modules hold."""
    held = [(vars(m), m._parameters, m._buffers, m._modules) for m in model.modules()]
    return [{name: id(x) for name, x in state.items()} for states in held for state in states]


def mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()


class Net(nn.Module):
    def __init__(self, run=lambda self, x: self.b(self.a(x).tanh())):
        super().__init__()
        self.a, self.b, self.run = nn.Linear(3, 3).double(), nn.Linear(3, 3).double(), run

    def forward(self, x):
        return self.run(self, x)

    def encode(self, x):
        return self.a(x).sin()

    def shift(self, module, inputs, output):
        return output * self.b.bias


def changed(model, change):
    change(model)
    return model


def with_attribute(make, run):
    """A network that uses its first layer both directly and through a plain attribute."""
    model = Net(lambda self, x: self.b(run(self.extra, self.a(x).tanh())))
    model.extra = make(model)
    return model


def recurrent(kind):
    model = Net(lambda self, x: self.b(self.rnn(self.a(x)[:, None])[0][:, 0]))
    model.rnn = kind(3, 3).double()
    return model


def checkpointed(reentrant):
    def run(self, x):
        return checkpoint(lambda h: self.b(h).sin(), self.a(x), use_reentrant=reentrant)

    return Net(run)


MODELS = {
    "sequential": mlp,
    "tied weights": lambda: changed(Net(), lambda m: setattr(m.b, "weight", m.a.weight)),
    "one layer twice": lambda: changed(Net(), lambda m: setattr(m, "b", m.a)),
    "partly frozen": lambda: changed(Net(), lambda m: m.a.weight.requires_grad_(False)),
    "an unused layer": lambda: Net(Net.encode),
    "weight norm": lambda: changed(Net(), lambda m: parametrizations.weight_norm(m.a)),
    "spectral norm": lambda: changed(Net(), lambda m: parametrizations.spectral_norm(m.a)).eval(),
    "pruned": lambda: changed(Net(), lambda m: prune.l1_unstructured(m.a, "weight", 0.3)),
    "lstm": partial(recurrent, nn.LSTM),
    "gru": partial(recurrent, nn.GRU),
    "a method as a hook": lambda: changed(Net(), lambda m: m.a.register_forward_hook(m.shift)),
    "a closure as a hook": lambda: changed(
        Net(), lambda m: m.a.register_forward_hook(lambda _, x, y: y * m.b.bias)
    ),
    "a plain list": partial(with_attribute, lambda m: [m.a], lambda layers, x: layers[0](x)),
    "a plain dict": partial(with_attribute, lambda m: {"w": m.a.weight}, lambda d, x: x @ d["w"]),
    "a bound method": partial(with_attribute, lambda m: m.encode, lambda g, x: g(x)),
    "a partial": partial(with_attribute, lambda m: partial(Net.encode, m), lambda g, x: g(x)),
    "a frozen script": partial(
        with_attribute,
        lambda m: torch.jit.script(nn.Linear(3, 3).double().requires_grad_(False)),
        lambda g, x: g(x),
    ),
    "checkpoint": partial(checkpointed, False),
    "reentrant checkpoint": partial(checkpointed, True),
    "nested reentrant checkpoints": lambda: Net(
        lambda self, x: checkpoint(
            lambda h: checkpoint(self.b, h.sin(), use_reentrant=True).sin(),
            self.a(x),
            use_reentrant=True,
        )
    ),
    "compiled": lambda: torch.compile(Net(), backend="eager"),
    "compiled sequential": lambda: torch.compile(mlp(), backend="eager"),
    "compiled in place": lambda: changed(Net(), lambda m: m.compile(backend="eager")),
    "fx": lambda: torch.fx.symbolic_trace(mlp()),
}


@pytest.mark.parametrize("name", MODELS)
def test_torch_modules(name):
    model, f = MODELS[name](), lambda m: m(X)
    before = state_of(model)
    J = dv.jacobian(f, model)
    dense, columns = J.dense(), J.squared_norm(per="input")
    by_loop = J.dense(route="loop")
    assert state_of(model) == before
    assert all(p.grad is None for p in model.parameters())
    assert list(columns) == list(trainable(model))
    with torch.compiler.set_stance("force_eager") if "compiled" in name else nullcontext():
        matrix = by_backward(f, model)
    close(TORCH.numpy(dense), matrix)
    close(TORCH.numpy(by_loop), matrix)
    close(TORCH.flat(columns), (matrix**2).sum(0))


@pytest.mark.parametrize(
    "f",
    [
        lambda m: m.encode(X),
        lambda m: m.b(X) @ m.a.weight,
        lambda m: sum((p**2).sum() for p in m.parameters()),
    ],
)
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_torch_methods_and_parts(f, mode):
    model = Net()
    matrix = by_backward(f, model)
    with mode():
        J = dv.jacobian(f, model)
        check_members(TORCH, J, matrix, [Kind.ROW_NORMS, Kind.GRAM])
        check_products(TORCH, J, matrix, trainable(model))


@settings(max_examples=12)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=4), st.sets(st.integers(1, 7)))
def test_torch_any_sharing_and_freezing(choices, frozen):
    layers = [nn.Linear(3, 3).double() for _ in range(3)]
    model = nn.Sequential(*(part for i in choices for part in (layers[i], nn.Tanh())))
    for position, parameter in enumerate(model.parameters()):
        parameter.requires_grad_(position not in frozen)
    f = lambda m: m(X).sum(1)
    check_members(TORCH, dv.jacobian(f, model), by_backward(f, model), [Kind.ROW_NORMS, Kind.DENSE])


@pytest.mark.parametrize("name", ["tied weights", "checkpoint", "lstm"])
def test_torch_results_train_the_module(name):
    model, f = MODELS[name](), lambda m: m(X).sum(1)
    parameters = list(model.parameters())
    rows = [torch.autograd.grad(y, parameters, create_graph=True) for y in f(model)]
    expected = sum((g**2).sum() for row in rows for g in row) + f(model).sum()
    J = dv.jacobian(f, model)
    actual = J.squared_norm() + J.value.sum()
    close(*(TORCH.flat(torch.autograd.grad(y, parameters)) for y in (actual, expected)))


def test_torch_second_derivatives():
    model, f = MODELS["tied weights"](), lambda m: m(X).sin().sum()

    def gradient(m):
        parts = torch.autograd.grad(f(m), list(m.parameters()), create_graph=True)
        return torch.cat([part.reshape(-1) for part in parts])

    matrix, H = by_backward(gradient, model), dv.hessian(f, model)
    check_members(TORCH, H, matrix, [Kind.DENSE, Kind.TRACE, Kind.DIAGONAL])
    result = dv.laplacian(f, model)
    close(TORCH.numpy(result.laplacian), np.trace(matrix))
    assert list(result.gradient) == list(H.diagonal()) == list(trainable(model))
    close(TORCH.flat(result.gradient), TORCH.numpy(gradient(model)))
    nested = dv.jacobian(lambda m: dv.jacobian(f, m).dense(), model)
    close(TORCH.numpy(nested.dense()), matrix)


def test_torch_modules_and_tensors_in_one_tree():
    first, second, frozen = Net(), Net(), Net().requires_grad_(False)
    second.a = first.a
    both = nn.ModuleList([first, second])
    f = lambda x: x["nets"][1](x["nets"][0](x["frozen"](x["inputs"])))
    J = dv.jacobian(f, {"nets": (first, second), "frozen": frozen, "inputs": X})
    columns = J.squared_norm(per="input")
    assert list(columns["nets"][1]) == ["b.weight", "b.bias"] and columns["frozen"] is None
    matrix = by_backward(lambda m: m[1](m[0](frozen(X))), both)
    inputs = TORCH.jacobian(lambda x: second(first(frozen(x))), X)
    close(TORCH.numpy(J.dense()), np.concatenate([matrix, inputs], 1))


def test_torch_parameter_lists_and_dicts():
    for x, key in (nn.ParameterList([X[0]]), 0), (nn.ParameterDict({"w": X[0]}), "w"):
        diagonal = dv.jacobian(lambda p, key=key: p[key] ** 2, x).diagonal()
        close(TORCH.numpy(diagonal[str(key)]), 2 * TORCH.numpy(X[0]))


def test_torch_state_advances_once():
    def run(self, x):
        self.steps += 1
        self.total = self.total + x.sum()
        self.last = [self.a]
        return self.norm(self.a(x))

    model = Net(run)
    model.norm, model.steps = nn.BatchNorm1d(3).double(), 0
    model.register_buffer("total", torch.zeros(()))
    twin = copy.deepcopy(model)
    dv.jacobian(lambda m: m(X), model).squared_norm().backward()
    twin(X)
    assert model.steps == 1 and model.last == [model.a]
    assert list(model.state_dict()) == list(twin.state_dict())
    for ours, theirs in zip(model.buffers(), twin.buffers(), strict=True):
        assert torch.equal(ours, theirs)


def test_torch_hooks_collect_where_the_user_looks():
    model, seen = Net(), []
    model.a.register_forward_hook(lambda module, x, y: seen.append((module, y)))
    f = lambda m: (m(X), seen[-1][1])[1]
    matrix = by_backward(f, model)
    close(TORCH.numpy(dv.jacobian(f, model).dense()), matrix)
    assert len(seen) == 2


def test_torch_module_is_unchanged_meanwhile_and_after_an_error():
    model, seen = Net(), []
    before = state_of(model)

    def f(m):
        m.eval()
        thread = threading.Thread(target=lambda: seen.append(state_of(model)))
        thread.start()
        thread.join()
        raise KeyError

    with pytest.raises(KeyError):
        dv.jacobian(f, model)
    dv.jacobian(lambda m: m.eval()(X), model)
    assert seen == [before] and state_of(model) == before and model.training


def test_torch_operator_is_stale_after_a_step():
    model = Net()
    J = dv.jacobian(lambda m: m(X), model)
    with torch.no_grad():
        model.b.weight.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        J.dense()


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad])
def test_torch_closed_over_module_is_constant_but_never_by_mistake(mode):
    model = Net()
    matrix = by_backward(lambda m: m(X) * m(X).detach(), model)
    with mode():
        close(TORCH.numpy(dv.jacobian(lambda m: m(X) * model(X), model).dense()), matrix)
        for f in lambda m: model(X), lambda m: m.b(model.a(X)):
            with pytest.raises(ValueError, match=r"not use its argument for .* 'a\.weight'"):
                dv.jacobian(f, model)
        hidden = with_attribute(lambda m: SimpleNamespace(layer=m.a), lambda o, x: o.layer(x))
        with pytest.raises(ValueError, match="through an object that is not a module"):
            dv.jacobian(lambda m: m(X), hidden)


def test_torch_module_inside_simplify(traces):
    model = Net(lambda self, x: self.scale * self.b(self.a(x).tanh()))
    step = lambda x: dv.jacobian(lambda m: m(x).sum(1), model).squared_norm(per="output")
    simplified, parameters = dv.simplify(step), list(model.parameters())
    for model.scale in 1, 1, 2:
        with torch.no_grad():
            model.b.weight.add_(0.1)
        results = simplified(X), step(X)
        close(*map(TORCH.numpy, results))
        close(*(TORCH.flat(torch.autograd.grad(y.sum(), parameters[:3])) for y in results))
    assert len(traces) == 2


@pytest.mark.parametrize("checkpoints", [False, True])
def test_torch_language_model_with_tied_embeddings(checkpoints):
    from transformers import GPT2Config, GPT2LMHeadModel

    drops = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = GPT2Config(vocab_size=7, n_positions=4, n_embd=4, n_layer=1, n_head=2, **drops)
    model, tokens = GPT2LMHeadModel(config).double(), torch.randint(7, (3, 4))
    if checkpoints:
        model.gradient_checkpointing_enable()
    f = lambda m: m(tokens, use_cache=False).logits.logsumexp(2).sum(1)
    J = dv.jacobian(f, model)
    check_members(TORCH, J, by_backward(f, model), [Kind.ROW_NORMS, Kind.DENSE])


def check_per_sample_norms(f, x):
    """`x` is a pytree, and `f` gives a number for each sample."""
    norms = lambda x: dv.jacobian(f, x).squared_norm(per="output")
    expected = (JAX.jacobian(f, x) ** 2).sum(1)
    close(norms(x), expected, 1e-5)
    close(eqx.filter_jit(norms)(x), expected, 1e-5)


def test_jax_linen_variables_and_equinox_models():
    x, module = JAX.random(4, 3), linen.Sequential([linen.Dense(3), linen.tanh, linen.Dense(2)])
    variables = module.init(jax.random.key(0), x)
    check_per_sample_norms(lambda v: module.apply(v, x).sum(1), variables)
    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    check_per_sample_norms(lambda m: jax.vmap(m)(x).sum(1), model)


def test_jax_nnx_models():
    from flax import nnx

    x, rngs = JAX.random(4, 3), nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.tanh, nnx.Linear(3, 2, rngs=rngs))
    check_per_sample_norms(lambda m: m(x).sum(1), model)
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)
    check_per_sample_norms(lambda p: nnx.merge(graph, p, rest)(x).sum(1), parameters)
