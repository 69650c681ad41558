"""`dv.memory` on whole JAX steps, with optax."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from kits import JAX

import derivant as dv
from benchmarks import allocator

ADAM = optax.adam(0.1)
WEIGHTS = [JAX.random(16, 16, seed=seed) for seed in range(3)]
X = JAX.random(200, 16)


def nbytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def loss(weights, x):
    for i, w in enumerate(weights):
        with dv.scope(f"layer{i}"):
            x = jnp.sin(jnp.sin(x @ w))
    return x.sum()


def update(weights, state, gradients):
    changes, state = ADAM.update(gradients, state, weights)
    return optax.apply_updates(weights, changes), state


def step(weights, state, x):
    value, gradients = jax.value_and_grad(loss)(weights, x)
    return *update(weights, state, gradients), value


def loss_first(weights, state, x):
    weights, state, value = step(weights, state, x)
    return value, (weights, state)


def with_vjp(weights, state, x):
    value, pullback = jax.vjp(lambda weights: loss(weights, x), weights)
    return update(weights, state, *pullback(jnp.ones_like(value)))


@pytest.mark.parametrize("f", [step, jax.jit(step), loss_first, with_vjp], ids=lambda f: f.__name__)
def test_a_jax_step_saves_what_its_loss_does(f):
    state = ADAM.init(WEIGHTS)
    jax.eval_shape(f, WEIGHTS, state, X)  # so that a jitted one has a trace without our marks
    m, alone = dv.memory(f, WEIGHTS, state, X), dv.memory(loss, WEIGHTS, X, wrt=0)
    assert m.is_step and not alone.is_step
    assert (m.residuals, m.scopes) == (alone.residuals, alone.scopes)
    assert [(a.scope, a.bytes) for a in m.advice] == [(a.scope, a.bytes) for a in alone.advice]
    assert m.optimiser_bytes == nbytes(state)
    assert sum(x.bytes for x in m.inputs) == nbytes([WEIGHTS, X])
    assert m.peak_bytes == pytest.approx(alone.peak_bytes + nbytes(state), abs=16)
    assert sum(b.bytes for b in m.at_peak if b.kind == "optimiser state") == nbytes(state)


def test_a_jax_steps_results_count_unless_they_take_donated_memory():
    state, x = ADAM.init(WEIGHTS), X[:1]
    donating = jax.jit(step, donate_argnums=(0, 1))
    plain, donated = (dv.memory(f, WEIGHTS, state, x) for f in (step, donating))
    assert plain.timeline[-1] - donated.timeline[-1] == nbytes([WEIGHTS, state])
    assert plain.compiled_peak_bytes == allocator.jax_peak(step, WEIGHTS, state, x) + nbytes(state)
    sizes = donating.lower(WEIGHTS, state, x).compile().memory_analysis()
    fresh = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    assert donated.compiled_peak_bytes == fresh + nbytes(state)


@pytest.mark.parametrize("returns", [float, lambda value: None], ids=["float", "none"])
def test_a_jax_step_that_stores_its_results_is_undone(returns):
    class Trainer:
        jitted = staticmethod(jax.jit(step, donate_argnums=(0, 1)))

        def __init__(self):
            self.weights, self.state = [w + 0 for w in WEIGHTS], ADAM.init(WEIGHTS)

        def train(self, x):
            self.weights, self.state, value = self.jitted(self.weights, self.state, x)
            return returns(value)

    trainer = Trainer()
    weights, state = trainer.weights, trainer.state
    m = dv.memory(trainer.train, X)
    dv.graph(trainer.train, X)
    assert trainer.weights is weights and trainer.state is state
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves([weights, state]))
    wanted = dv.memory(Trainer.jitted, weights, state, X)
    assert (m.saved_bytes, m.optimiser_bytes) == (wanted.saved_bytes, nbytes(state))

    trainer.train(X)
    trained = trainer.weights
    assert (m.compiled_peak_bytes is None) == (returns is float)  # which traces the step again
    assert trainer.weights is trained


@pytest.mark.parametrize("scanned", [False, True])
def test_jax_accumulation_saves_for_one_pass_at_a_time(scanned):
    def accumulate(weights, state, xs):
        def add(total, x):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(weights, 2 * x)), None

        total = jax.tree.map(jnp.zeros_like, weights)
        if scanned:
            total, _ = jax.lax.scan(add, total, xs)
        else:
            for x in xs:
                total, _ = add(total, x)
        return update(weights, state, total)

    state = ADAM.init(WEIGHTS)
    m = dv.memory(accumulate, WEIGHTS, state, jnp.stack([X] * 3))
    one = dv.memory(lambda weights, x: loss(weights, 2 * x), WEIGHTS, X, wrt=0)
    assert (m.saved_bytes, m.optimiser_bytes) == (one.saved_bytes, nbytes(state))
    assert [(a.scope, a.bytes, a.calls) for a in m.advice] == [
        (a.scope, a.bytes, 3) for a in one.advice
    ]


def test_a_jax_loss_with_a_gradient_inside_is_no_step():
    def residual(weights, x):
        slopes = jax.grad(partial(loss, weights))(x)
        return (slopes**2).sum(), slopes

    def train(weights, state, x):
        gradients, _ = jax.grad(residual, has_aux=True)(weights, x)
        return update(weights, state, gradients)

    assert not dv.memory(residual, WEIGHTS, X).is_step
    alone = dv.memory(residual, WEIGHTS, X, wrt=0)
    m = dv.memory(train, WEIGHTS, ADAM.init(WEIGHTS), X)
    assert m.is_step and m.saved_bytes == pytest.approx(alone.saved_bytes, abs=16)
    with pytest.raises(dv.DerivantError, match="leave wrt out"):
        dv.memory(train, WEIGHTS, ADAM.init(WEIGHTS), X, wrt=0)


def test_a_jax_step_from_shapes_alone():
    state = ADAM.init(WEIGHTS)
    shapes = jax.eval_shape(lambda: (WEIGHTS, state, X))
    assert dv.memory(step, *shapes).timeline == dv.memory(step, WEIGHTS, state, X).timeline


@pytest.mark.parametrize("look", [dv.memory, dv.graph])
def test_a_jax_trainer_that_is_an_argument_keeps_its_weights(look):
    class Trainer:
        def __init__(self):
            self.weights, self.state, self.count = WEIGHTS, ADAM.init(WEIGHTS), 0

        def train(self, x):
            self.count += 1
            self.weights, self.state, value = step(self.weights, self.state, x)
            return value

    trainer = Trainer()
    state = trainer.state
    look(lambda trainer, x: trainer.train(x), trainer, X)
    assert trainer.weights is WEIGHTS and trainer.state is state and trainer.count == 0
