"""JAX functions of weights and a batch, each with its weights and the shape of one sample."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from kits import JAX

BATCH = 3


def around(middle, width=4):
    weights = [JAX.random(5, 4) / 2, JAX.random(width, 5) / 2]
    return (lambda w, x: middle(x @ w[0]) @ w[1]), weights, (5,)


def images(middle):
    def f(w, x):
        return middle(jnp.tanh(lax.conv_general_dilated(x, w, (1, 1), "SAME")))

    return f, JAX.random(2, 2, 2, 2), (2, 3, 3)


def flax_model(module, shape):
    variables = module.init(jax.random.key(0), jnp.ones((BATCH, *shape)))
    variables = jax.tree.map(lambda a: a + 0.1 * abs(JAX.random(*a.shape)), variables)
    rest = {name: value for name, value in variables.items() if name != "params"}
    return (lambda w, x: module.apply({"params": w, **rest}, x)), variables["params"], shape


def nnx_model():
    from flax import nnx  # which may lag behind the newest JAX

    rngs = nnx.Rngs(0)
    options = {"rngs": rngs, "param_dtype": jnp.float64}
    graph, state = nnx.split(
        nnx.Sequential(nnx.Linear(4, 3, **options), nnx.gelu, nnx.Linear(3, 4, **options))
    )
    return (lambda w, x: nnx.merge(graph, w)(x)), state, (4,)


def equinox_model():
    model = eqx.nn.MLP(4, 4, 3, 2, activation=jax.nn.silu, key=jax.random.key(0))
    weights, static = eqx.partition(model, eqx.is_array)
    return (lambda w, x: jax.vmap(eqx.combine(w, static))(x)), weights, (4,)


def with_backward(backward):
    function = jax.custom_vjp(lambda x: jnp.sin(x))
    function.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (backward(x, g),))
    return lambda x: x + function(x)


def called_back(x, g):
    like = jax.ShapeDtypeStruct(g.shape, g.dtype)
    return jax.pure_callback(lambda x, g: np.cos(x) * g, like, x, g)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvps(lambda t, y, x: t * jnp.cos(x))


@jax.jit
def relu(x):
    """Not what its name says."""
    return jnp.sin(x)


def recurrent(x, step=jnp.tanh):
    def advance(h, u):
        h = step(h @ JAX.random(2, 2) + u)
        return h, h

    steps = x.reshape(len(x), 2, 2).swapaxes(0, 1)
    return lax.scan(advance, jnp.zeros((len(x), 2)), steps)[1].swapaxes(0, 1).reshape(x.shape)


def matrices(x):
    return x.reshape(-1, 2, 2) + 3 * jnp.eye(2)


def attend(x):
    q = x.reshape(-1, 2, 1, 2)
    scores = jnp.where(
        jnp.tri(2, dtype=bool), jnp.einsum("bqhd,bkhd->bhqk", q, jnp.sin(q)), -jnp.inf
    )
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), q).reshape(x.shape)


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 1, 1), "VALID")


def mean_pool(x):
    return lax.reduce_window(x, 0.0, lax.add, (1, 1, 2, 2), (1, 1, 2, 1), "SAME") / 4


dense = linen.Dense

PRODUCTS = {
    "activations": lambda: around(
        lambda x: jax.nn.gelu(x) + jax.nn.relu(x) * jax.nn.elu(x) - jax.nn.mish(x)
    ),
    "softplus at zero": lambda: around(lambda x: jax.nn.softplus(x - lax.stop_gradient(x))),
    "glu": lambda: around(jax.nn.glu, 2),
    "softmax": lambda: around(jax.nn.softmax),
    "einsum and reshape": lambda: around(
        lambda x: jnp.einsum("bij,jk->bki", jnp.sin(x).reshape(-1, 2, 2), JAX.random(2, 2)).reshape(
            -1, 4
        )
    ),
    "concatenation": lambda: around(lambda x: jnp.concatenate([jnp.sin(x), x[:, :2]], 1), 6),
    "custom_jvp and jit": lambda: around(lambda x: straight_through(x) + relu(x)),
    "custom_vjp": lambda: around(with_backward(lambda x, g: 3 * g * x)),
    "checkpoint": lambda: around(
        jax.checkpoint(lambda x: jax.nn.relu(jnp.sin(x) @ JAX.random(4, 4)))
    ),
    "flax": lambda: flax_model(
        linen.Sequential(
            [dense(4), linen.BatchNorm(use_running_average=True), linen.tanh, dense(2), dense(5)]
        ),
        (5,),
    ),
    "flax layer norm": lambda: flax_model(
        linen.Sequential([dense(3), linen.LayerNorm(), dense(2)]), (2, 2)
    ),
    "nnx": nnx_model,
    "equinox": equinox_model,
}

STREAMED = {
    "convolution": lambda: images(jnp.sin),
    "pooling": lambda: images(lambda x: mean_pool(max_pool(x))),
    "flax convolutions": lambda: flax_model(
        linen.Sequential(
            [
                linen.Conv(2, (2,), 2, feature_group_count=2),
                linen.tanh,
                linen.ConvTranspose(2, (2,), (2,)),
            ]
        ),
        (4, 2),
    ),
    "attention": lambda: around(attend),
    "scan": lambda: around(recurrent),
    "cond": lambda: around(lambda x: lax.cond(x[0, 0] > 0, jnp.sin, lambda x: 2 * x[:, ::-1], x)),
    "index maps": lambda: around(
        lambda x: jnp.pad(jnp.cumsum(x, 1)[:, ::2], ((0, 0), (1, 1)), "edge").at[:, 1].set(x[:, 3])
    ),
    "gathers": lambda: around(
        lambda x: (
            jnp.sort(x, 1) * x[:, jnp.array([3, 0, 0, 1])]
            + lax.dynamic_slice_in_dim(x, jnp.array(1), 1, 1)
        )
    ),
    "one entry of each sample": lambda: around(
        lambda x: jnp.sin(x) * x[jnp.arange(BATCH), jnp.array([2, 0, 3])][:, None]
    ),
    "fft": lambda: around(lambda x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2)),
    "complex output": lambda: around(lambda x: jnp.exp(1j * x) * x),
    "linear algebra": lambda: around(
        lambda x: (
            jnp.linalg.solve(matrices(x), matrices(jnp.sin(x))).reshape(-1, 4)
            * jnp.linalg.slogdet(matrices(x))[1][:, None]
        )
    ),
}

LOOPED = {
    "clipping backward": lambda: around(with_backward(lambda x, g: jnp.clip(g, -0.1, 0.1))),
    "normalising backward": lambda: around(with_backward(lambda x, g: g / jnp.linalg.norm(g))),
    "clipping inside scan": lambda: around(
        lambda x: recurrent(x, with_backward(lambda x, g: jnp.clip(g, -0.1, 0.1)))
    ),
    "callback": lambda: around(with_backward(called_back)),
    "numpy backward": lambda: around(
        with_backward(lambda x, g: jnp.asarray(np.cos(x) * np.asarray(g)))
    ),
}

CATALOGUE = PRODUCTS | STREAMED | LOOPED


def build(name):
    f, weights, shape = CATALOGUE[name]()
    return f, weights, JAX.random(BATCH, *shape)
