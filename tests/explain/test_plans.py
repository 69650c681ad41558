"""Plans of checkpoints and advice on lines: each is applied, and its peak is measured."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from kits import JAX, TORCH, line_of
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import derivant as dv
from benchmarks import allocator, models


def unwrapped(f):
    return f


def remat(kit, f):
    return jax.checkpoint(f) if kit is JAX else partial(checkpoint, f, use_reentrant=False)


def wrap_modules(model, plan):
    for advice in plan.checkpoints:
        if advice.kind == "scope":
            module = model.get_submodule(advice.scope.removeprefix("model."))
            module.forward = remat(TORCH, module.forward)


def measured_step(model, loss, *args):
    """The allocator's peak over the first two steps, of which the second has Adam's state."""
    model.zero_grad()
    step = step_of(model, loss)
    return allocator.torch_peak(lambda: [step(*args) for _ in range(2)])


def step_of(model, loss):
    optimiser = torch.optim.Adam(model.parameters())

    def step(*args):
        optimiser.zero_grad()
        loss(model, *args).backward()
        optimiser.step()

    return step


def residual_network():
    model = nn.Sequential(*(models.Block(32, 32) for _ in range(5)))
    return model, torch.randn(8, 32, 16, 16)


def transformer():
    layers = (nn.TransformerEncoderLayer(32, 2, 128, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers), torch.randn(8, 64, 32)


def nested():
    def stage(width):
        blocks = ((nn.Linear(16, width), nn.GELU(), nn.Linear(width, 16)) for _ in range(3))
        return nn.Sequential(*(nn.Sequential(*block) for block in blocks))

    return nn.Sequential(stage(128), stage(64), stage(32)), torch.randn(1024, 16)


@pytest.mark.parametrize("build", [residual_network, transformer, nested])
def test_a_plan_for_torch_modules_gives_its_peak(build):
    model, x = build()
    loss = lambda model, x: model(x).square().mean()
    m = dv.memory(step_of(model, loss), x)
    assert {advice.kind for advice in m.plan.checkpoints} == {"scope"}
    assert m.plan.peak_bytes < 0.6 * m.peak_bytes
    assert m.plan.peak_bytes < min(advice.peak_bytes for advice in m.advice)
    wrap_modules(model, m.plan)
    assert m.plan.peak_bytes == pytest.approx(measured_step(model, loss, x), rel=0.05)
    after = dv.memory(step_of(model, loss), x)
    assert after.saved_bytes == pytest.approx(m.plan.saved_bytes, rel=0.02)
    wrapped = [advice.scope for advice in m.plan.checkpoints]
    for advice in (*after.advice, *after.plan.checkpoints):
        assert not any(f"{scope}.".startswith(f"{advice.scope}.") for scope in wrapped)


def block(xp, w, h):
    wide = xp.sin(h @ w)
    return h + xp.sin(wide) @ w.T


def stack(xp, wrap, w, h):
    for _ in range(5):
        h = wrap(partial(block, xp))(w, h)
    return h.sum()


def test_a_plan_on_a_line_gives_its_peak(kit):
    w, x = kit.random(16, 64), kit.random(300, 16)
    m = dv.memory(partial(stack, kit.xp, unwrapped), w, x)
    (advice,) = m.plan.checkpoints
    line = line_of(stack, 2)
    assert (advice.kind, advice.file, advice.line, advice.calls) == ("line", __file__, line, 5)
    assert advice == m.line_advice[0] and not m.advice
    assert f"the line test_plans.py:{line}, each of 5 calls" in repr(m)

    f = partial(stack, kit.xp, partial(remat, kit))
    after = dv.memory(f, w, x)
    assert after.saved_bytes == m.plan.saved_bytes
    assert not after.line_advice and not after.plan.checkpoints
    if kit is TORCH:
        peak = allocator.torch_peak(lambda: f(w.requires_grad_(), x.requires_grad_()).backward())
        assert m.plan.peak_bytes == pytest.approx(peak, rel=0.05)
    else:
        assert m.plan.peak_bytes == pytest.approx(after.peak_bytes, rel=0.1)
        compiled = allocator.jax_peak(jax.value_and_grad(f, (0, 1)), w, x)
        assert m.plan.compiled_peak_bytes == compiled
        falls = compiled < 0.98 * m.compiled_peak_bytes
        assert ("the compiled peak would not fall" in repr(m)) != falls


def test_a_line_is_not_taken_for_the_loop_inside_it(kit):
    def layers(h):
        for _ in range(4):
            h = kit.xp.sin(kit.xp.exp(h))
            h = kit.xp.exp(kit.xp.sin(h))
        return h

    def f(x):
        h = layers(x)
        return layers(h).sum()

    calls = {a.line: a.calls for a in dv.memory(f, kit.random(1000)).line_advice}
    assert calls[line_of(f, 1)] == 1
    assert calls.get(line_of(layers, 2), 8) == calls[line_of(layers, 3)] == 8


def test_advice_frees_what_jax_saves_and_never_reads():
    def f(wrap, x):
        for _ in range(3):
            x = wrap(lambda x: jnp.sin(jax.nn.relu(jnp.sin(x))))(x)
        return x.sum()

    x = JAX.random(1000)
    before, after = (dv.memory(partial(f, wrap), x) for wrap in (unwrapped, jax.checkpoint))
    assert before.line_advice[0].bytes == before.saved_bytes - after.saved_bytes


def test_a_torch_module_that_overwrites_its_input_is_not_advised():
    tail = nn.Sequential(nn.ReLU(inplace=True), nn.Tanh(), nn.Tanh(), nn.Tanh())
    model = nn.Sequential(nn.Linear(8, 8), tail, nn.Linear(8, 64), nn.GELU())
    m = dv.memory(lambda x: model(x).sum(), torch.ones(100, 8))
    assert m.scopes["model.1"] and "model.1" not in [advice.scope for advice in m.advice]


def test_no_plan_if_a_torch_steps_peak_is_in_the_update():
    model, _ = nested()
    m = dv.memory(step_of(model, lambda model, x: model(x).sum()), torch.ones(2, 16))
    assert (m.plan.checkpoints, m.plan.peak_bytes) == ((), m.peak_bytes)
    assert "Alive at the peak, in the update" in repr(m) and "no checkpoint" in repr(m)


def scanned_step(wrap, weights, state, x):
    def loss(weights):
        layer = wrap(lambda h, w: (block(jnp, w, h), None))
        return jax.lax.scan(layer, x, weights)[0].sum()

    changes, state = optax.adam(0.1).update(jax.grad(loss)(weights), state)
    return optax.apply_updates(weights, changes), state


def test_a_plan_for_a_jax_step_gives_xlas_peak():
    weights = JAX.random(8, 16, 64)
    args = weights, optax.adam(0.1).init(weights), JAX.random(300, 16)
    m = dv.memory(jax.jit(partial(scanned_step, unwrapped)), *args)
    assert [(a.scope, a.calls) for a in m.plan.checkpoints] == [
        (f"scan at test_plans.py:{line_of(scanned_step, 3)}", 8)
    ]
    assert m.ratio > 2 and line_of(scanned_step, 3) not in [a.line for a in m.line_advice]
    wrapped = partial(scanned_step, jax.checkpoint)
    after = dv.memory(wrapped, *args)
    assert m.plan.peak_bytes == pytest.approx(after.peak_bytes, rel=0.15)
    assert m.plan.compiled_peak_bytes == allocator.jax_peak(wrapped, *args) + m.optimiser_bytes
    assert m.plan.compiled_peak_bytes < m.compiled_peak_bytes / 2
    assert "the compiled peak falls" in repr(m)
    assert not after.plan.checkpoints


def test_jax_says_when_the_compiled_peak_would_not_fall():
    def waves(x):
        return jnp.sin(jnp.sin(jnp.sin(jnp.sin(x))))

    def f(wrap, x):
        for _ in range(3):
            x = wrap(waves)(x)
        return x.sum()

    x = JAX.random(1000)
    m = dv.memory(partial(f, unwrapped), x)
    assert m.plan.peak_bytes < 0.8 * m.peak_bytes
    compiled = allocator.jax_peak(jax.value_and_grad(partial(f, jax.checkpoint)), x)
    assert m.plan.compiled_peak_bytes == compiled >= m.compiled_peak_bytes
    assert "the compiled peak would not fall" in repr(m)


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 3, "n_embd": 32, "n_head": 2, "vocab_size": 2000, "n_positions": 64}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    return GPT2LMHeadModel(config).train(), torch.randint(2000, (8, 64))


def as_its_users_call_it(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def in_chunks(count, model, tokens):
    def part(h, targets):
        return functional.cross_entropy(model.lm_head(h), targets, reduction="sum")

    h = model.transformer(tokens).last_hidden_state.flatten(0, 1)
    targets = functional.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
    parts = zip(h.chunk(count), targets.chunk(count), strict=True)
    return sum(remat(TORCH, part)(*each) for each in parts) / (targets >= 0).sum()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_plan_for_a_torch_language_model_gives_its_peak(checkpointed):
    model, tokens = language_model()
    for layer in model.transformer.h if checkpointed else ():
        layer.forward = remat(TORCH, layer.forward)
    m = dv.memory(step_of(model, as_its_users_call_it), tokens)
    *blocks, head = m.plan.checkpoints
    assert (head.kind, head.line) == ("chunks", line_of(as_its_users_call_it, 1))
    assert head.scope.startswith("model.lm_head and the cross-entropy")
    assert head.in_library and "leave out labels=" in repr(m)
    assert m.plan.peak_bytes < 0.4 * m.peak_bytes
    if checkpointed:
        assert (
            m.residuals[0].call == "cross_entropy" and m.residuals[0].bytes > 0.84 * m.saved_bytes
        )
        assert not blocks and not m.advice
        assert [advice.kind for advice in m.line_advice] == ["chunks"]
    wrap_modules(model, m.plan)
    loss = partial(in_chunks, head.chunks)
    assert m.plan.peak_bytes == pytest.approx(measured_step(model, loss, tokens), rel=0.1)
    assert "chunks" not in [a.kind for a in dv.memory(step_of(model, loss), tokens).line_advice]


def test_chunks_for_a_jax_cross_entropy_give_their_peak():
    def head(w, h, targets):
        return optax.softmax_cross_entropy_with_integer_labels(h @ w, targets).sum()

    def chunked(count, w, h, targets):
        parts = h.reshape(count, -1, 16), targets.reshape(count, -1)
        return jax.lax.map(lambda part: jax.checkpoint(head)(w, *part), parts).sum()

    args = JAX.random(16, 1000), JAX.random(512, 16), jnp.zeros(512, int)
    m = dv.memory(head, *args)
    (advice,) = m.plan.checkpoints
    assert (advice.kind, advice.line) == ("chunks", line_of(head, 1))
    assert not advice.in_library
    after = dv.memory(partial(chunked, advice.chunks), *args)
    assert m.plan.peak_bytes == pytest.approx(after.peak_bytes, rel=0.15)
    assert after.compiled_peak_bytes < m.compiled_peak_bytes / 4


def test_chunks_are_not_advised_where_rows_meet(kit):
    softmax = jax.nn.log_softmax if kit is JAX else torch.log_softmax
    q, k = kit.random(300, 4), kit.random(4, 200)

    def chunks(f):
        return [a.chunks for a in dv.memory(f, q, k).line_advice if a.kind == "chunks"]

    assert chunks(lambda q, k: softmax(q @ k, 1).sum())
    assert not chunks(lambda q, k: (softmax(q @ k, 1) @ k.T).sum())
    assert not chunks(lambda q, k: softmax(q @ k, 0).sum())
    assert not chunks(lambda q, k: (softmax(s := q @ k, 1) + softmax(s, 0)).sum())
