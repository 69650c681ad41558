"""Padded buckets in JAX: values and gradients against unpadded calls."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax
from kits import JAX, line_of
from oracles import close

import derivant as dv

W = JAX.random(3, 3)
double = JAX.custom(lambda x: x * 1, lambda x, u: (2 * jnp.clip(u, -1, 1),))


@jax.custom_jvp
def centred(x):
    return jnp.exp(x - x.mean(0))


centred.defjvp(lambda xs, ts: (y := centred(*xs), y * (ts[0] + ts[0].sum(0) / len(y) ** 2)))


def convolve(w, x, stride, padding, **options):
    kernel, layout = jnp.stack([w, w.T, w * w]), ("NHC", "HIO", "NHC")
    return lax.conv_general_dilated(
        jnp.log(x * x)[None], kernel, [stride], padding, dimension_numbers=layout, **options
    )


def recurrent(w, x, reverse):
    step = lambda h, row: (h := jnp.tanh(h @ w + jnp.log(row * row)), h / row)
    return lax.scan(step, w[0], x, reverse=reverse)


def written(w, x):
    y = (x @ w).at[-1].set(w[0]).at[jnp.argmax(x[:, 0])].add(1.0).at[5].add(w[1])
    index = (x[:, 0] > 0).astype(int)
    return (
        y.at[:, 1].set(x[:, 0]),
        jax.ops.segment_sum(1 / y, index, 2),
        jnp.bincount(index, length=2),
    )


# Many of these are NaN or infinite on zeros, as are their slopes.
FUNCTIONS = {
    "attention": lambda w, x: (jax.nn.softmax((h := jnp.tanh(x @ w)) @ h.T / 4) @ h).mean(0),
    "singular": lambda w, x: jnp.log(x * x) * w[0] / jnp.linalg.norm(x @ w, axis=1)[:, None],
    "scalars": lambda w, x: (jnp.sqrt(abs(x)) ** w[0, 0] / x * w[0, 1]).sum(),
    "sizes": lambda w, x: (
        x.var(0, ddof=1) * w / len(x) ** 0.5,
        jnp.linspace(0, 1, len(x)),
        len(x),
    ),
    "constants": lambda w, x: (
        np.tril(np.ones((len(x),) * 2)) @ (x * np.hanning(len(x))[:, None]) @ w
    ),
    "reductions": lambda w, x: (
        [(x @ w - 9).max(0), (x @ w + 9).min(), (1 / x).prod(0), jax.nn.logsumexp(x @ w, 0)],
        [(x - 9).argmax(0), (x + 9).argmin(), (x != 0).all(), (x == 0).any(), (x > 0).sum()],
    ),
    "running": lambda w, x: [
        scan(w[0] / x, axis=0, reverse=reverse)
        for scan in (lax.cumsum, lax.cumprod, lax.cummax, lax.cumlogsumexp)
        for reverse in (False, True)
    ],
    "slices": lambda w, x: [
        jnp.sqrt(abs(y)) for h in [x @ w] for y in (h[:-1], h[-2:], h[::2], h[::-1], h[-1], h[1])
    ],
    "joins": lambda w, x: (
        [jnp.concatenate([1 / x, w, x]), jnp.concatenate([x, x], 1), jnp.stack([x, x @ w])],
        [
            jnp.roll(x @ w, 1, 0),
            jnp.diff(x, axis=0),
            *jnp.array_split(1 / x, 2),
            jnp.tile(x, (2, 2)),
        ],
    ),
    "pads": lambda w, x: (
        [jnp.pad(1 / x, 1, constant_values=w[0, 0]), jnp.pad(x, ((len(x), 0), (0, 0)))],
        [jnp.pad(x @ w, 1, "edge"), lax.pad(x, 2.0, [(-1, 2, 1), (0, 0, 0)])],
    ),
    "reshapes": lambda w, x: [(x @ w).ravel(), (w[0] / x).T.ravel(), x.reshape(3, -1).sum(1)],
    "windows": lambda w, x: [
        lax.dynamic_slice_in_dim(x @ w, x[:, 0].argmax() + 2, 2),
        lax.dynamic_update_slice(1 / x, w[:2], (x[:, 1].argmax() + 2, 0)),
    ],
    "gathers": lambda w, x: [
        w[(1 / x[:, 0] > 0).astype(int)],
        (x @ w)[jnp.array([0, 6, -1])],
        jnp.take(x, jnp.array([1, 4]), 0, fill_value=7.0),
        jnp.take_along_axis(x @ w, x.argmax(1)[:, None], 1),
    ],
    "scatters": written,
    "convolutions": lambda w, x: [
        convolve(w, x, 1, "VALID"),
        convolve(w, x, 2, "SAME"),
        convolve(w, x, 1, [(2, 1)], lhs_dilation=[2], rhs_dilation=[2]),
    ],
    "pools": lambda w, x: [
        nn.max_pool(x @ w - 9, (3,), (2,), "SAME"),
        nn.avg_pool(w[0] / x, (2,), (1,), "SAME", count_include_pad=False),
    ],
    "orders": lambda w, x: [jnp.sort(x @ w, 0), jnp.median(x @ w, 0), lax.top_k(x.T - 9, 2)],
    "custom rules": lambda w, x: [
        jax.nn.softplus(jax.nn.relu(x @ w)) + double(x @ w),
        jnp.logaddexp(x / x, w[0]) + double(w).sum(),
    ],
    "a forward rule that mixes entries": lambda w, x: centred(jnp.log(abs(x @ w))),
    "recurrences": lambda w, x: [recurrent(w, x, False), recurrent(w, x, True)],
    "control flow": lambda w, x: [
        lax.scan(lambda h, row: (jnp.sin(h * row - h.mean(0)), h.sum()), 1 / x, w),
        lax.cond(x.sum() > 0, lambda: (x @ w).mean(), lambda: x.max()),
        jax.checkpoint(lambda h: (h @ w).std(0))(x),
        lax.while_loop(lambda h: h.mean() < 9, lambda h: h + 1, lax.stop_gradient(x)),
    ],
    "a gradient": lambda w, x: jax.grad(lambda w: jnp.log(abs(x @ w)).mean())(w),
    "a row's transform": lambda w, x: abs(jnp.fft.rfft(x @ w)),
}


def assert_masked(f, items, programs=1):
    ours = lambda w, items: dv.ragged.map(partial(f, w), items, pad=True)
    plain = lambda w, items: [f(w, x) for x in items]

    def total(mapper, w, items):
        mapped = mapper(w, items)
        return sum(jnp.sin(y).sum() for y in JAX.floating(mapped)), mapped

    assert dv.ragged.plan(partial(f, W), items, pad=True).programs == programs
    wanted = jax.jit(jax.grad(partial(total, plain), (0, 1), has_aux=True))(W, items)
    gradients = jax.jit(jax.grad(partial(total, ours), (0, 1), has_aux=True))(W, items)[0]
    mapped = gradients, ours(W, items)
    assert jax.tree.structure(mapped) == jax.tree.structure(wanted)
    for a, b in zip(*map(jax.tree.leaves, (mapped, wanted)), strict=True):
        assert np.shape(a) == b.shape and np.isfinite(a).all()
        np.testing.assert_allclose(a, b, 1e-8, 1e-9)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_kind_of_operation(name):
    assert_masked(FUNCTIONS[name], [JAX.random(n, 3) for n in (4, 7)])


STEPS = [
    lambda w, h: jnp.tanh(h @ w),
    lambda w, h: h - h.mean(0) + w[0],
    lambda w, h: jnp.log(h * h)[::-1],
    lambda w, h: jax.nn.softmax(h @ h.T) @ h,
    lambda w, h: jnp.concatenate([h[1:], h[:2] * w[1]]),
    lambda w, h: h.T.reshape(-1, 3),
    lambda w, h: h.cumsum(0) / h.max(0),
    lambda w, h: convolve(w, h, 1, "SAME")[0] / 9,
]


@settings(max_examples=5, phases=[Phase.generate])
@given(st.lists(st.sampled_from(STEPS), min_size=3, max_size=4), st.integers(3, 6))
def test_random_chains(steps, n):
    def f(w, h):
        for step in steps:
            h = step(w, h)
        return h

    assert_masked(f, [JAX.random(n, 3), JAX.random(n + 3, 3)])


def test_several_ragged_axes():
    def f(w, item):
        scores = jnp.log(abs(item["q"] @ w @ item["k"].T))
        return scores.reshape(-1), jax.nn.softmax(scores) @ item["k"], scores.mean()

    sizes = (2, 5), (6, 3), (4, 4)
    assert_masked(f, [{"q": JAX.random(n, 3), "k": JAX.random(m, 3, seed=1)} for n, m in sizes])


def test_ties_at_infinity_share_the_gradient_among_real_entries():
    f, items = lambda x: x.max(), [jnp.full(n, -jnp.inf) for n in (2, 4)]
    mapped = jax.grad(lambda items: sum(dv.ragged.map(f, items, pad=True)))(items)
    assert [x.tolist() for x in mapped] == [[0.5] * 2, [0.25] * 4]


def test_a_forward_rule_holds_at_second_order():
    items = [JAX.random(n, 3) for n in (2, 4)]
    total = lambda m, a: sum((y**2).sum() for y in m(lambda x: centred(a * x), items))
    mappers = partial(dv.ragged.map, pad=True), map
    close(*(jax.jit(jax.grad(jax.grad(partial(total, m))))(0.7) for m in mappers))


def test_padding_loses_to_nan_in_top_k():
    items = [jnp.asarray(np.copysign(np.full(n, np.nan), -1)) for n in (2, 5)]
    assert dv.ragged.map(lambda x: lax.top_k(x, 2)[1], items, pad=True)[0].tolist() == [0, 1]


def test_a_branch_on_the_size_is_never_missed():
    def f(x):
        if len(x) == 7:
            return x.max()
        return x.sum() / (4 if len(x) % 3 else len(x))

    items = [JAX.random(n) for n in range(2, 12)]
    for part in items[:4], items:
        close(np.array(dv.ragged.map(f, part)), [f(np.asarray(x)) for x in part])
    plan = dv.ragged.plan(f, items, pad=True)
    assert f"`reduce_max` at {__file__}:{line_of(f, 2)}" in plan.reasons[0]


by_norm = JAX.custom(lambda x: x * 1, lambda x, u: (u / abs(u).mean(),), "by_norm")
by_length = JAX.custom(lambda x: x * 1, lambda x, u: (u / len(u),), "by_length")
UNMASKED = {
    "fft": lambda x: jnp.fft.fft(x).real,
    "random_bits": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    "cholesky": lambda x: lax.linalg.cholesky(jnp.eye(len(x)) * (1 + x * x)),
    "by_norm": by_norm,
    "by_length": by_length,
}


@pytest.mark.parametrize("name", UNMASKED)
def test_what_cannot_be_masked_gets_exact_groups(name):
    f, items = UNMASKED[name], [JAX.random(3), JAX.random(5), JAX.random(3, seed=1)]
    plan = dv.ragged.plan(f, items)
    assert {group.route for group in plan.groups} == {"exact"} and f"`{name}`" in repr(plan)
    close(JAX.flat(dv.ragged.map(f, items)), JAX.flat(jax.jit(lambda: [*map(f, items)])()))
    for _ in range(2):
        with pytest.raises(ValueError, match=f"pad=True.*`{name}`"):
            dv.ragged.map(f, items, pad=True)


def test_a_transformer_block():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            h = nn.Embed(9, 4)(tokens) + jnp.sin(jnp.arange(len(tokens)))[:, None]
            mask = nn.make_causal_mask(tokens)
            h = h + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(h), mask=mask)
            return nn.log_softmax(nn.Dense(9)(nn.gelu(h)))[jnp.arange(len(tokens)), tokens].mean()

    items = [jnp.arange(n) % 9 for n in (3, 6)]
    weights = jax.jit(Block().init)(jax.random.key(0), items[0])
    mappers = partial(dv.ragged.map, pad=True), map
    mapped, wanted = (
        jax.jit(jax.value_and_grad(lambda w, m=m: sum(m(partial(Block().apply, w), items))))(
            weights
        )
        for m in mappers
    )
    close(JAX.flat(mapped), JAX.flat(wanted), 1e-5)
