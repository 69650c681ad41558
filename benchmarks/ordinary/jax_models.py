"""The ordinary models in Flax. Each comes with a batch of inputs and labels."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.ordinary.cases import Model

_FEATURES, _HEADS, _GROUPS = 32, 4, 8
_MINILM_WORDS, _MINILM_HEADS, _MINILM_POSITIONS = 30_522, 12, 512


def _perceptron(m: Model, x: Array) -> Array:
    for _ in range(m.depth):
        x = (nn.relu if m.kind == "mlp" else nn.tanh)(nn.Dense(m.width)(x))
    return nn.Dense(m.outputs)(x)


def _cnn(m: Model, x: Array) -> Array:
    for i in range(m.depth):
        x = nn.GroupNorm(_GROUPS)(nn.Conv(m.width * 2**i, (3, 3))(x))
        x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
    return nn.Dense(m.outputs)(x.reshape(len(x), -1))


def _resnet(m: Model, x: Array) -> Array:
    x = nn.Conv(m.width, (3, 3))(x)
    for _ in range(m.depth):
        x = nn.relu(x + nn.Conv(m.width, (3, 3))(nn.silu(nn.Conv(m.width, (3, 3))(x))))
    return nn.Dense(m.outputs)(x.mean((1, 2)))


def _blocks(m: Model, x: Array, heads: int = _HEADS, mask: Array | None = None) -> Array:
    for _ in range(m.depth):
        x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(heads)(x, mask=mask))
        x = nn.LayerNorm()(x + nn.Dense(m.width)(nn.gelu(nn.Dense(4 * m.width)(x))))
    return x


def _transformer(m: Model, x: Array) -> Array:
    return nn.Dense(m.outputs)(_blocks(m, nn.Dense(m.width)(x)).mean(1))


def _recurrent(m: Model, x: Array) -> Array:
    for _ in range(m.depth):
        x = nn.RNN(nn.GRUCell(m.width))(x)
    return nn.Dense(m.outputs)(x[:, -1])


def _gpt(m: Model, tokens: Array) -> Array:
    words = nn.Embed(m.outputs, m.width)
    x = words(tokens) + nn.Embed(m.length, m.width)(jnp.arange(m.length))
    return words.attend(_blocks(m, x, mask=nn.make_causal_mask(tokens)))


def _minilm(m: Model, tokens: Array) -> Array:
    positions = nn.Embed(_MINILM_POSITIONS, m.width)(jnp.arange(m.length))
    x = nn.LayerNorm()(nn.Embed(_MINILM_WORDS, m.width)(tokens) + positions)
    return nn.Dense(m.outputs)(nn.tanh(nn.Dense(m.width)(_blocks(m, x, _MINILM_HEADS)[:, 0])))


_KINDS = {
    "mlp": _perceptron,
    "field": _perceptron,
    "cnn": _cnn,
    "resnet": _resnet,
    "transformer": _transformer,
    "gru": _recurrent,
    "gpt": _gpt,
    "minilm": _minilm,
}


class Network(nn.Module):
    model: Model

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return _KINDS[self.model.kind](self.model, x)


def build(m: Model) -> tuple[Network, Any, Array, Array]:
    first, second, third = jax.random.split(jax.random.key(0), 3)
    shape = (m.batch, m.length)
    labels = jax.random.randint(first, shape if m.kind == "gpt" else shape[:1], 0, m.outputs)
    if m.kind in ("gpt", "minilm"):
        x = jax.random.randint(second, shape, 0, m.outputs if m.kind == "gpt" else _MINILM_WORDS)
    else:
        image, sequence = (m.length, 3), (_FEATURES,)
        rest = {"cnn": image, "resnet": image, "transformer": sequence, "gru": sequence}
        x = jax.random.normal(second, shape + rest.get(m.kind, ()))
    network = Network(m)
    return network, jax.jit(network.init)(third, x), x, labels
