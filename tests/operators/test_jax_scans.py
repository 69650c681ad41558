"""Samples are followed through JAX's scans, loops and branches, and scans of layers are split."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from kits import JAX
from oracles import check_candidates, close, recipe_of

import derivant as dv
from derivant._backends.jax.core.jaxprs import equations
from derivant._operators import coupling
from derivant._operators.routes import offers
from derivant._operators.tasks import Candidate, Kind, Task


def is_split(plan):
    """Whether one backward pass serves all samples."""
    return "split along the first axis of f(x)" in plan.method or "layer by layer" in plan.method


def normal(seed, *shape):
    scale = shape[-2] ** -0.5 if len(shape) > 1 else 1
    return jnp.asarray(scale * np.random.default_rng(seed).normal(size=shape))


def weights(**shapes):
    return {name: normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}


def flat_rows(tree, count):
    return jnp.concatenate([leaf.reshape(count, -1) for leaf in jax.tree.leaves(tree)], 1)


def rows_one_by_one(f, params, x):
    """Each sample's gradients, from that sample alone."""
    one = lambda sample: jax.jacrev(lambda p: f(p, sample[None])[0])(params)
    return flat_rows(jax.vmap(one)(x), jax.eval_shape(f, params, x).size)


def rows_of_the_batch(f, params, x):
    return flat_rows(jax.jacrev(f)(params, x), jax.eval_shape(f, params, x).size)


def jacobian(f, params, x, **options):
    return dv.jacobian(lambda p: f(p, x), params, **options)


def plan_of(f, params, x, quantity="squared_norm", memory=None, **options):
    """Without running f."""
    plans = []
    options |= {"per": "output"} if quantity == "squared_norm" else {}
    plan = lambda p, x: plans.append(jacobian(f, p, x, memory=memory).plan(quantity, **options))
    jax.eval_shape(plan, params, x)
    return plans[0]


def norms(f, params, x, route="contract", **options):
    return jacobian(f, params, x, **options).squared_norm(per="output", route=route).ravel()


def is_proven(plan):
    return not any("apart" in claim for claim in plan.tested)


def split_results(f, params, x, kind=Kind.ROW_NORMS, route="contract"):
    """Of the candidates that split by sample, in ragged chunks and with no fallback.

    For models as small as these, the planner would not always pick one.
    """
    matrix, task = jacobian(f, params, x)._matrix, Task(kind, False)
    results = []
    for offer in offers.candidates(matrix.structure, task):
        if isinstance(offer, Candidate) and is_split(offer) and offer.route.name == route:
            if offer.checks or any("mixed" in note.text for note in offer.notes):
                continue
            recipe = recipe_of(matrix.structure, task, offer, chunked=True)
            results.append(recipe(matrix.linearization.slots, None, None)[0][0])
    return results


def assert_split_and_right(f, params, x, oracle=rows_one_by_one, route="contract"):
    wanted = (jax.jit(partial(oracle, f))(params, x) ** 2).sum(1)
    results = jax.jit(partial(split_results, f, route=route))(params, x)
    assert results
    for result in results:
        close(result, wanted)


@pytest.fixture
def no_independence_test(monkeypatch):
    def measure(*args):
        raise AssertionError("independence was left to a numerical test")

    monkeypatch.setattr(coupling, "_measure", measure)


# Models. Each is `f, params, x`, where `f(params, x)` has a number or a row for each sample.


def mlp_block(h, w):
    return h + jnp.tanh(h @ w["up"] + w["bias"]) @ w["down"]


def attention_block(h, w):
    qkv = (jax.nn.standardize(h) * w["gain"]) @ w["qkv"]
    q, k, v = (part.reshape(*h.shape[:2], 2, -1) for part in jnp.split(qkv, 3, -1))
    scores = jax.nn.softmax(jnp.einsum("bshd,bthd->bhst", q, k))
    return mlp_block(h + jnp.einsum("bhst,bthd->bshd", scores, v).reshape(h.shape), w)


def stacked(block=mlp_block, layers=3, batch=3, width=4, tokens=(), scan=lax.scan, **more):
    def f(params, x):
        h, _ = scan(lambda h, w: (block(h, w), None), x, params)
        return jnp.sin(h).reshape(len(x), -1).sum(1)

    square = layers, width, width
    params = weights(up=square, bias=(layers, width), down=square, **more)
    return f, params, normal(9, batch, *tokens, width)


def transformer(block=attention_block, layers=2, width=4, tokens=2, **options):
    more = {"gain": (layers, width), "qkv": (layers, width, 3 * width)}
    return stacked(block, layers, width=width, tokens=(tokens,), **options, **more)


def unrolled(step, state, stacks):
    for i in range(len(jax.tree.leaves(stacks)[0])):
        state, _ = step(state, jax.tree.map(lambda stack, i=i: stack[i], stacks))
    return state, None


def recurrent(steps=3, batch=3, width=4, wrap=lambda step: step):
    def f(w, x):
        def step(h, u):
            h = jnp.tanh(h @ w["state"] + u @ w["input"] + w["bias"])
            return h, h

        start = jnp.broadcast_to(w["start"], (len(x), width))
        _, history = lax.scan(wrap(step), start, x.swapaxes(0, 1))
        return jnp.sin(history @ w["state"]).sum((0, 2))  # tied to the weight in the loop

    square = width, width
    params = weights(state=square, input=square, bias=(width,), start=(width,))
    return f, params, normal(9, batch, steps, width)


def lstm():
    def f(w, x):
        def step(state, u):
            h, c = state
            i, g, o, keep = jnp.split(jnp.concatenate([h, u], 1) @ w["gates"], 4, 1)
            c = jax.nn.sigmoid(keep) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(c), c), h  # the state before the step

        start = jnp.zeros_like(x[:, 0])
        return jnp.sin(lax.scan(step, (start, start), x.swapaxes(0, 1))[1]).sum((0, 2))

    return f, weights(gates=(8, 16)), normal(9, 3, 3, 4)


def in_groups(wrap):
    """A scan of scans."""

    def scan(step, state, stacks):
        groups = jax.tree.map(lambda stack: stack.reshape(2, -1, *stack.shape[1:]), stacks)
        return lax.scan(wrap(lambda state, group: lax.scan(step, state, group)), state, groups)

    return scan


def layers_of_recurrences():
    def block(h, w):
        step = lambda state, u: (jnp.tanh(state @ w["up"] + u @ w["down"] + w["bias"]),) * 2
        return lax.scan(step, jnp.zeros_like(h[:, 0]), h.swapaxes(0, 1))[1].swapaxes(0, 1)

    return stacked(block, tokens=(3,))


def with_a_counter(step, state, stacks):
    @jax.checkpoint
    def counting(both, w):
        h, i = both
        return (step(h * jnp.cos(i), w)[0], i + 1), None

    return lax.scan(counting, (state, 0), stacks)[0][0], None


def complex_state():
    def f(w, x):
        def step(h, u):
            h = h * jnp.exp(1j * w["angle"]) + u @ w["input"]
            return h, None

        h, _ = lax.scan(step, jnp.zeros((len(x), 4), complex), x.swapaxes(0, 1))
        return jnp.sin(h.real * h.imag).sum(1)

    return f, weights(angle=(4,), input=(4, 4)), normal(9, 3, 3, 4)


def logits(**sizes):
    def f(params, x):
        return lax.scan(lambda h, w: (mlp_block(h, w), None), x, params)[0][:, :3]

    return f, *stacked(**sizes)[1:]


def convolution_block(h, w):
    kernel = jnp.stack([w["up"], w["down"]])
    numbers = "NWC", "WIO", "NWC"
    return jnp.tanh(lax.conv_general_dilated(h, kernel, (1,), "SAME", None, None, numbers))


def branching_block(h, w):
    h = mlp_block(h, w)
    return lax.cond(w["bias"][0] > 0, jnp.sin, lambda h: 2 * h[:, ::-1], h)


MODELS = {
    "layers": stacked,
    "layers backwards": lambda: stacked(scan=partial(lax.scan, reverse=True)),
    "one layer": lambda: stacked(layers=1),
    "checkpointed layers": lambda: stacked(jax.checkpoint(mlp_block)),
    "a weight used twice": lambda: stacked(lambda h, w: mlp_block(h, w) @ w["up"].T),
    "logits": logits,
    "transformer": transformer,
    "checkpointed transformer": lambda: transformer(jax.checkpoint(attention_block)),
    "recurrent": recurrent,
    "checkpointed recurrent": lambda: recurrent(wrap=jax.checkpoint),
    "lstm": lstm,
    "nested": lambda: stacked(layers=4, scan=in_groups(lambda group: group)),
    "nested checkpoints": lambda: stacked(
        jax.checkpoint(mlp_block), layers=4, scan=in_groups(jax.checkpoint)
    ),
    "layers of recurrences": layers_of_recurrences,
    "a counter": lambda: stacked(scan=with_a_counter),
    "a complex state": complex_state,
    "a branch in the body": lambda: stacked(branching_block),
}


@pytest.mark.parametrize("name", MODELS)
def test_per_sample_norms(name):
    assert_split_and_right(*MODELS[name]())


def test_gradients_that_are_no_matrix_product_are_formed_for_each_sample():
    assert_split_and_right(*stacked(convolution_block, tokens=(3,)), route="stream")


@pytest.mark.parametrize("model", [logits, recurrent])
def test_the_tangent_kernel_in_eager_code(model):
    f, params, x = model(batch=48, width=24)
    J, rows = jacobian(f, params, x), jax.jit(partial(rows_one_by_one, f))(params, x)
    plan = J.plan("gram", route="contract")
    assert is_split(plan) and is_proven(plan)
    close(J.gram(route="contract"), rows @ rows.T)


@pytest.mark.parametrize("name", ["checkpointed layers", "recurrent"])
def test_the_gradient_of_the_norms(name):
    f, params, x = MODELS[name]()
    ours = lambda p, x: jnp.log(split_results(f, p, x)[0]).sum()
    plain = lambda p, x: jnp.log((rows_one_by_one(f, p, x) ** 2).sum(1)).sum()
    found, wanted = (jax.jit(jax.grad(way, (0, 1)))(params, x) for way in (ours, plain))
    close(flat_rows(found, 1), flat_rows(wanted, 1))


def test_under_vmap():
    f, params, x = stacked()
    xs = jnp.stack([x, 2 * x])
    wanted = jax.jit(jax.vmap(lambda x: (rows_one_by_one(f, params, x) ** 2).sum(1)))(xs)
    close(jax.jit(jax.vmap(lambda x: split_results(f, params, x)[0]))(xs), wanted)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_recomputed_dropout_has_the_masks_of_the_forward_pass(impl):
    @jax.checkpoint
    def block(h, w):
        return jnp.where(jax.random.bernoulli(w["key"], 0.7, h.shape), mlp_block(h, w), 0)

    def scan(step, state, stacks):
        keys = jax.random.split(jax.random.key(0, impl=impl), 4)
        return in_groups(lambda group: group)(step, state, stacks | {"key": keys})

    assert_split_and_right(*stacked(block, layers=4, scan=scan), oracle=rows_of_the_batch)


def test_a_masked_infinite_slope_on_another_trip_is_dropped():
    def f(params, x):
        def step(h, w):
            return jnp.where(w["bias"] > 0, jnp.sqrt(h) @ w["up"] ** 2, 0), None

        return lax.scan(step, x, params)[0].sum(1)

    _, params, x = stacked(batch=48, width=24)
    params["bias"] = jnp.ones((3, 24)).at[:, 1].set(-1)
    wanted = (rows_of_the_batch(f, params, x**2) ** 2).sum(1)
    assert np.isfinite(wanted).all()
    for route in ("contract", "stream"):
        assert is_split(plan_of(f, params, x, route=route))
        close(jax.jit(partial(norms, f, route=route))(params, x**2), wanted)


def test_flax_linen_scan():
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, h, _):
            attention = nn.MultiHeadDotProductAttention(2, param_dtype=float)
            return h + nn.gelu(attention(nn.LayerNorm(param_dtype=float)(h))), None

    layers = nn.scan(
        nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
    )()
    x = normal(0, 3, 2, 4)
    shapes = jax.tree.flatten(jax.eval_shape(layers.init, jax.random.key(0), x, None))
    params = shapes[1].unflatten(normal(i, *leaf.shape) for i, leaf in enumerate(shapes[0]))
    assert_split_and_right(lambda p, x: jnp.sin(layers.apply(p, x, None)[0]).sum((1, 2)), params, x)


def test_jax_with_nnx_scan():
    from flax import nnx

    make = nnx.vmap(lambda key: nnx.Linear(4, 4, param_dtype=float, rngs=nnx.Rngs(key)))
    graph, params = nnx.split(make(jax.random.split(jax.random.key(0), 3)))

    def f(params, x):
        run = nnx.scan(lambda h, layer: jnp.tanh(layer(h)), out_axes=nnx.Carry)
        return run(x, nnx.merge(graph, params)).sum(1)

    assert_split_and_right(f, params, normal(0, 3, 4))


def test_equinox_layers_under_vmap():
    eqx = pytest.importorskip("equinox")
    make = eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 4, key=key))
    params, static = eqx.partition(make(jax.random.split(jax.random.key(0), 3)), eqx.is_array)

    def f(params, x):
        step = lambda h, layer: (jnp.tanh(eqx.combine(layer, static)(h)), None)
        return jax.vmap(lambda sample: lax.scan(step, sample, params)[0].sum())(x)

    assert_split_and_right(f, params, normal(0, 3, 4))


# Cost.


@pytest.mark.parametrize("wrap", [lambda block: block, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("quantity", ["squared_norm", "gram"])
def test_scanned_layers_cost_less_than_one_gradient(wrap, quantity):
    layers, batch, width = 6, 32, 256
    plan = plan_of(*stacked(wrap(mlp_block), layers, batch, width), quantity)
    gradient = 2 * (2 * layers) * 2 * batch * width**2  # two products for each matrix
    assert plan.route == "contract" and is_proven(plan)
    assert gradient / 2 < plan.flops < gradient


def test_a_scanned_transformer_costs_what_the_unrolled_one_does():
    model = partial(transformer, layers=2, batch=8, width=128, tokens=8)
    scanned, plain = plan_of(*model()), plan_of(*model(scan=unrolled))
    assert scanned.route == "contract" and scanned.flops < 1.1 * plain.flops


@pytest.mark.parametrize("steps", [8, 512])
def test_a_recurrent_network_costs_about_one_gradient(steps):
    batch, width = 16, 64
    plan = plan_of(*recurrent(steps, batch, width))
    gradient = 5 * 2 * steps * batch * width**2  # three for the weights, two for the state
    assert is_split(plan) and is_proven(plan) and plan.flops < 1.5 * gradient


def test_the_traced_program_does_not_grow_with_the_layers():
    def size(layers):
        f, params, x = stacked(jax.checkpoint(mlp_block), layers)
        return sum(
            len(list(equations(e))) for e in jax.make_jaxpr(partial(norms, f))(params, x).eqns
        )

    assert size(40) <= size(5)


def test_a_small_budget_takes_the_samples_in_chunks():
    f, params, x = stacked(batch=203, width=16)
    plan = plan_of(f, params, x, memory="1MB", route="contract")
    assert is_split(plan) and any("samples" in loop for loop in plan.chunks)
    wanted = (jax.jit(partial(rows_one_by_one, f))(params, x) ** 2).sum(1)
    close(jax.jit(partial(norms, f, memory="1MB"))(params, x), wanted)


def test_only_per_sample_gradients_hold_what_a_checkpoint_recomputes():
    layers, batch, hidden = 5, 64, 37
    params = weights(up=(layers, 2, hidden), bias=(layers, hidden), down=(layers, hidden, 2))
    f, x = stacked(jax.checkpoint(mlp_block))[0], normal(9, batch, 2)

    def holds_every_layer(function):
        found = (eqn for top in jax.make_jaxpr(function)(params, x).eqns for eqn in equations(top))
        shapes = (set(var.aval.shape) for eqn in found for var in eqn.outvars)
        return any({layers, batch, hidden} <= shape for shape in shapes)

    assert holds_every_layer(partial(split_results, f))
    assert not holds_every_layer(lambda p, x: jacobian(f, p, x).T @ jnp.ones(batch))
    assert not holds_every_layer(lambda p, x: dv.jacobian(partial(f, p), x, batched=True).dense())


# Batches.

W = normal(0, 3, 3, 3)


def scanned(step, **options):
    return lambda x: lax.scan(lambda h, w: (step(h, w), None), x, W, **options)[0]


def repeated(step):
    return lambda x: lax.while_loop(
        lambda state: state[0] < 2, lambda state: (state[0] + 1, step(state[1], W[0])), (0, x)
    )[1]


def chosen(step):
    return lambda x: lax.cond(W[0, 0, 0] > 0, lambda x: step(x, W[0]), jnp.sin, x)


def layer(h, w):
    return jnp.tanh(h @ w)


def over_features(x):
    step = lambda h, u: (jnp.sin(h + u + x[:, 0]), h * u)
    return lax.scan(step, jnp.zeros(len(x)), x.T, reverse=True)[1].T


APART = {
    "scan": scanned(layer),
    "checkpointed scan": scanned(jax.checkpoint(lambda h, w: layer(layer(h, w), w))),
    "scan over features": over_features,
    "samples on the last axis": lambda x: scanned(lambda h, w: layer(w, h))(x.T).T,
    "while": repeated(layer),
    "cond": chosen(layer),
    "cond in a scan": scanned(lambda h, w: lax.cond(w[0, 0] > 0, jnp.sin, jnp.cos, h @ w)),
}


def blocks(f, x):
    return jax.vmap(jax.jacfwd(lambda sample: f(sample[None])[0]))(x)


@pytest.mark.parametrize("name", APART)
def test_independence_is_proven(name, no_independence_test):
    f, x = APART[name], normal(1, 3, 3)

    @jax.jit
    def dense(x):
        J = dv.jacobian(f, x, batched=True)
        plan = J.plan("dense", route="stream")
        assert is_proven(plan) and "whole batch" not in plan.method
        return J.dense(route="stream")

    close(dense(x), jax.jit(partial(blocks, f))(x))


@pytest.mark.parametrize("name", [name for name in APART if name != "while"])
def test_forward_mode_needs_no_test_either(name, no_independence_test):
    f, x = lambda x: jnp.tile(APART[name](x), (1, 20)), normal(1, 3, 3)

    @jax.jit
    def dense(x):
        J = dv.jacobian(f, x, batched=True)
        plan = J.plan("dense", route="stream")
        assert plan.method == "columns in forward mode" and is_proven(plan)
        return J.dense(route="stream")

    close(dense(x), jax.jit(partial(blocks, f))(x))


def test_a_split_scan_can_be_transposed(no_independence_test):
    def f(x):
        step = lambda h, w: (layer(h, w) * x[:, :3], h)
        wide = lax.scan(step, x[:, 3:6], W)[1].sum(0)
        narrow = scanned(layer)(wide)[:, :2]
        return jnp.tile(scanned(layer)(narrow @ W[0, :2]), (1, 2))

    x = normal(1, 3, 6)
    J = dv.jacobian(f, x, batched=True)
    names = check_candidates(JAX, J, np.asarray(blocks(f, x)), Kind.NORM, chunked=True)
    assert any("both ways" in name for name in names)


@pytest.mark.parametrize("name", ["scan", "cond in a scan", "while"])
def test_a_batch_within_a_small_budget(name):
    f, x = APART[name], normal(1, 1001, 3)
    memory = "300kB" if name == "scan" else "2MB"
    J = dv.jacobian(f, x, batched=True, memory=memory)
    chunks = J.plan("squared_norm", route="stream").chunks
    assert any("samples" in loop for loop in chunks) == (name == "scan")
    close(J.squared_norm(route="stream"), (jax.jit(partial(blocks, f))(x) ** 2).sum((1, 2)))


def swapping(x):
    """The samples are kept apart on the first trip, and meet on the second."""
    step = lambda both, w: ((layer(both[0], w) + both[1], both[0].T), None)
    return lax.scan(step, (x, jnp.zeros_like(x)), W)[0][0]


MIXED = {
    "a mean": scanned(lambda h, w: layer(h - h.mean(0), w)),
    "a product along the batch": scanned(lambda h, w: layer(w, h)),
    "a transposed state": scanned(lambda h, w: layer(h, w).T),
    "a second state": swapping,
    "a scan over the batch": lambda x: lax.scan(lambda h, u: (h + u, h * u), x[0], x)[1],
    "while": repeated(lambda h, w: layer(jnp.roll(h, 1, 0), w)),
    "cond": chosen(lambda h, w: layer(jnp.roll(h, 1, 0), w)),
}


@pytest.mark.parametrize("name", MIXED)
def test_mixing_is_refused_though_all_sizes_are_equal(name):
    with pytest.raises(dv.CoupledBatchError):
        dv.jacobian(MIXED[name], normal(1, 3, 3), batched=True)


def test_a_body_that_mixes_samples_falls_back_and_says_so():
    f, params, x = stacked(lambda h, w: mlp_block(h - h.mean(0), w), width=3)
    plan = plan_of(f, params, x)
    reasons = [*plan.notes, *(why for _, why in plan.rejected)]
    assert any("the first axis of f(x) is mixed by `scan`" in reason for reason in reasons)
    wanted = (jax.jit(partial(rows_of_the_batch, f))(params, x) ** 2).sum(1)
    close(jax.jit(partial(norms, f, route=None))(params, x), wanted)


# Every axis has length 3, so that a wrong place for the samples gives wrong numbers and no error.
KEEPING = [
    lambda a, b, w, s: (jnp.tanh(a @ w), b),
    lambda a, b, w, s: (a, b + jnp.sin(a @ s)),
    lambda a, b, w, s: (b, a),
    lambda a, b, w, s: (a * b + w[0], b),
    lambda a, b, w, s: (a + s[1], jnp.zeros_like(b)),
    lambda a, b, w, s: (a, b @ (w @ s)),
    lambda a, b, w, s: (jax.nn.relu(a @ s.T), b),
]
MIXING = [
    lambda a, b, w, s: (a, b.T),
    lambda a, b, w, s: (a - b.mean(0), b),
    lambda a, b, w, s: (a, b + w),  # each sample has its own row of a weight that all may share
]
UPDATES = KEEPING + MIXING


@settings(max_examples=8)
@given(st.lists(st.sampled_from(UPDATES), min_size=2, max_size=4), st.booleans(), st.booleans())
def test_random_bodies_agree_with_reverse_mode(updates, reverse, checkpoint):
    def f(params, x):
        def step(state, w):
            for update in updates:
                state = update(*state, w, params["shared"])
            return state, state[0]

        start = x @ params["first"], x
        step = jax.checkpoint(step) if checkpoint else step
        (a, b), history = lax.scan(step, start, params["own"], reverse=reverse)
        return jnp.sin(a + b + history.sum(0)).sum(1)

    params, x = weights(own=(3, 3, 3), shared=(3, 3), first=(3, 3)), normal(9, 3, 3)
    rows = jax.jit(partial(rows_of_the_batch, f))(params, x)
    results = [
        result
        for route in ("stream", "contract")
        for result in jax.jit(partial(split_results, f, kind=Kind.GRAM, route=route))(params, x)
    ]
    assert results or any(update in MIXING for update in updates)
    for result in results:
        close(result, rows @ rows.T)
