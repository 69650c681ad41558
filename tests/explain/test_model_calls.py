"""Pictures and memory reports take models as their users call them."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from kits import JAX

import derivant as dv
from benchmarks import allocator

ONE = 8 * 1000


def test_keyword_inputs(kit):
    def f(a, *, b, scale=1.0):
        return (scale * (a + a) * (b + b)).sum()

    a = kit.random(1000)
    m = dv.memory(f, a, b=a + 1)
    assert (m.saved_bytes, [x.name for x in m.inputs][:2]) == (2 * ONE, ["a", "b"])
    assert dv.memory(f, a=a, b=a + 1, wrt="b").saved_bytes == ONE
    assert dv.memory_ratio(f, a, b=a + 1) == m.ratio
    for look in dv.grad_graph, dv.graph, lambda *a, **k: dv.graph(*a, stage="compiled", **k):
        assert "b" in [x.name for x in look(f, a, b=a + 1)._execution.inputs]
    with pytest.raises(dv.DerivantError, match=r"value= is neither an option of dv\.grad_graph"):
        dv.grad_graph(f, a, b=a, value=True)


@pytest.mark.parametrize(
    "pack",
    [
        lambda loss, aux: (loss, {"aux": aux, "text": "any"}),
        lambda loss, aux: {"aux": aux, "loss": loss},
    ],
    ids=["tuple", "dict"],
)
def test_a_loss_among_other_results(kit, pack):
    x = kit.random(1000)
    alone = dv.memory(lambda x: kit.xp.exp(x).sum(), x)
    f = lambda x: pack(kit.xp.exp(x).sum(), x + x)
    m = dv.memory(f, x)
    assert m.saved_bytes == alone.saved_bytes == ONE
    assert m.peak_bytes == alone.peak_bytes + ONE  # the caller holds the other result
    assert dv.grad_graph(f, x)._execution.inputs[0].adjoint.spec.shape == (1000,)


def test_a_loss_that_is_an_attribute(kit):
    f = lambda x: SimpleNamespace(loss=kit.xp.exp(x).sum())
    assert dv.memory(f, kit.random(1000)).saved_bytes == ONE


def test_the_error_shows_how_to_pick_out_the_loss(kit):
    x = kit.random(3)
    for result, fix in (lambda x: (x, x.sum()), r"\[1\]"), (lambda x: {"l": x.sum()}, r"\['l'\]"):
        with pytest.raises(dv.DerivantError, match=r"f\(\*a, \*\*k\)" + fix):
            dv.memory(result, x)


def test_two_labels_on_one_value(kit):
    constant = kit.random(3, seed=1)

    def f(x):
        h = dv.label(dv.label(dv.label(kit.xp.exp(x), "first"), "second"), "first")
        return (h * dv.label(dv.label(constant, "c"), "d")).sum()

    m = dv.memory(f, kit.random(3))
    assert [r.label for r in m.residuals] == ["first, second"]
    assert "c, d" in [x.label for x in m._footprint.execution.inputs]


def hugging_face(name):
    import transformers

    sizes = {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if name == "bert":
        config = transformers.BertConfig(**sizes, intermediate_size=32)
        return transformers.BertForMaskedLM(config)
    config = transformers.LlamaConfig(**sizes, intermediate_size=32, attention_dropout=0.1)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_torch_hugging_face_model(name):
    model, tokens = hugging_face(name), torch.randint(100, (4, 16))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    m = dv.memory(model, **batch)

    def step():
        outputs = model(**batch)
        outputs.loss.backward()

    assert m.peak_bytes == pytest.approx(allocator.torch_peak(step), rel=0.1)
    assert dv.grad_graph(model, **batch)._execution.saved_bytes == m.saved_bytes
    with pytest.raises(dv.DerivantError, match=r"whose loss is None(.|\n)*labels=labels"):
        dv.memory(model, input_ids=tokens)

    padded = batch | {"attention_mask": torch.ones_like(tokens).tril(12)}
    wanted = [m.saved_bytes, dv.memory(model, **padded).saved_bytes]
    model.to("meta")
    assert [dv.memory(model, **each).saved_bytes for each in (batch, padded)] == wanted
    shapes = {key: tensor.to("meta") for key, tensor in batch.items()}
    on_meta = dv.memory(model, **shapes)
    assert on_meta.saved_bytes == m.saved_bytes
    assert "attention_mask is taken to mask nothing" in repr(on_meta)
    assert dv.memory_ratio(model, **shapes) == on_meta.ratio
    assert dv.graph(model, **shapes)._execution.results[0].spec.shape == ()


def test_torch_reads_real_inputs_beside_meta_weights():
    w = torch.empty(5, 5, device="meta", requires_grad=True)

    def f(lengths, spoiled):
        counts = lengths.clone()
        counts[1:] += torch.arange(2)
        if spoiled:
            counts += w[0, :3].long()
        return (
            w.repeat(int(counts.max()), 1)[: len(counts.nonzero())].repeat(counts[2], 1).exp().sum()
        )

    assert dv.memory(f, torch.tensor([0, 1, 3]), False).saved_bytes == 2 * 4 * 5 * 4
    with pytest.raises(dv.DerivantError, match="shapes alone are not enough"):
        dv.memory(f, torch.tensor([0, 1, 3]), True)


@pytest.fixture
def flax():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.norm = nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
            self.dropout, self.tied = nnx.Dropout(0.1, rngs=rngs), self.linear

        def __call__(self, x):
            return self.tied(self.dropout(self.norm(self.linear(x))))

    def loss(model, x):
        return (model(x) ** 2).mean()

    def step(model, optimiser, x):
        value, gradients = nnx.value_and_grad(loss)(model, x)
        optimiser.update(model, gradients)
        return value

    model = Net(nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    before = jax.tree.leaves([model, optimiser])
    x = JAX.random(50, 8, dtype="float32")
    yield SimpleNamespace(nnx=nnx, model=model, optimiser=optimiser, loss=loss, step=step, x=x)
    assert list(map(id, jax.tree.leaves([model, optimiser]))) == list(map(id, before))


def test_a_jax_nnx_model_is_differentiated_as_nnx_grad_does(flax):
    model, x = flax.model, flax.x
    execution = dv.grad_graph(flax.loss, model, x, wrt=0, values=True)._execution
    gradients = flax.nnx.grad(flax.loss)(flax.nnx.clone(model), x)
    adjoints = [value.adjoint.spec.shape for value in execution.inputs if value.adjoint]
    assert adjoints == [gradient.shape for gradient in jax.tree.leaves(gradients)]
    assert dv.memory(flax.loss, model, x, wrt=0).saved_bytes == execution.saved_bytes
    closed = dv.memory(lambda x: flax.loss(model, x), x)
    assert closed.saved_bytes == dv.memory(flax.loss, model, x, wrt=1).saved_bytes
    for stage in "traced", "compiled":
        assert dv.graph(flax.loss, model, x, stage=stage)._execution.ops


@pytest.mark.parametrize("closed", [False, True], ids=["arguments", "closure"])
@pytest.mark.parametrize("jitted", [False, True], ids=["plain", "jitted"])
def test_a_jax_nnx_step(flax, jitted, closed):
    step = flax.nnx.jit(flax.step) if jitted else flax.step
    args = flax.model, flax.optimiser, flax.x
    m = dv.memory(lambda: step(*args)) if closed else dv.memory(step, *args)
    assert m.is_step
    assert m.saved_bytes == dv.memory(flax.loss, flax.model, flax.x, wrt=0).saved_bytes
    state = sum(jnp.asarray(leaf).nbytes for leaf in jax.tree.leaves(flax.optimiser))
    assert m.optimiser_bytes == state
