"""Seeded random JAX programs. Each step takes two 3 × 3 arrays, and gives any array."""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax, nn
from kits import JAX

from sweep.cases import case_of

_SHAPE = (3, 3)
_INDICES = np.array([2, 0, 0, 3, -1])
"""With a repeat, and one out of bounds."""
_MASK = np.array([[True, False, True]])


def _positive(a):
    return a * a + 0.5


def _definite(a):
    return a @ a.T + 2 * np.eye(3)


def _regular(a):
    return jnp.tanh(a) + 3 * np.eye(3)


def _of_first(function, prepare=lambda a: a):
    return lambda a, b: function(prepare(a))


def _named(module, names, prepare=lambda a: a):
    return {name: _of_first(getattr(module, name), prepare) for name in names.split()}


def _window(combine, start):
    return lambda a, b: lax.reduce_window(a, start, combine, (2, 2), (1, 1), "SAME")


STEPS = {
    **_named(jnp, "sin cos tanh arctan arcsinh exp expm1 exp2 sinh cosh square abs sinc floor i0"),
    **_named(jnp, "sqrt cbrt log log1p reciprocal", _positive),
    **_named(jnp, "tan arcsin arccos arctanh", lambda a: 0.8 * jnp.tanh(a)),
    **_named(nn, "relu relu6 leaky_relu elu selu gelu silu softplus sigmoid log_sigmoid mish"),
    **_named(nn, "hard_tanh hard_swish softmax log_softmax standardize logsumexp"),
    **_named(jsp.special, "erf erfc ndtr log_ndtr i1e"),
    **_named(jsp.special, "gammaln digamma entr", _positive),
    **_named(jnp, "sum mean var std prod max min median cumsum cumprod sort flip tril diff"),
    **_named(jnp, "trace diag transpose"),
    **_named(jnp.fft, "fft rfft ifft2"),
    **_named(jnp.linalg, "det inv pinv slogdet qr norm svdvals", _regular),
    **_named(jnp.linalg, "cholesky eigvalsh", _definite),
    **{
        name: getattr(jnp, name)
        for name in "multiply subtract maximum minimum hypot arctan2 logaddexp matmul cross".split()  # noqa: SIM905
    },
    "divide": lambda a, b: a / _positive(b),
    "power": lambda a, b: _positive(a) ** jnp.tanh(b),
    "integer powers": lambda a, b: a ** np.arange(3),
    "remainder": lambda a, b: a % _positive(b),
    "clip": lambda a, b: jnp.clip(a, -0.3, _positive(b)),
    "clamp": lambda a, b: lax.clamp(-0.3, a, 0.4),
    "where": lambda a, b: jnp.where(a > b, a, 0),
    "xlogy": lambda a, b: jsp.special.xlogy(a, _positive(b)),
    "masked softmax": lambda a, b: nn.softmax(a, where=_MASK),
    "stop_gradient": lambda a, b: a * lax.stop_gradient(b),
    "pad": lambda a, b: jnp.pad(a[0], (1, 2)),
    "interior pad": lambda a, b: lax.pad(a, b[0, 0], [(-1, 0, 1), (0, 0, 0)]),
    "reflect": lambda a, b: jnp.pad(a[0], 2, "reflect"),
    "concatenate": lambda a, b: jnp.concatenate([a[:1], 0 * b[:1], jnp.zeros((1, 3))]),
    "strided slice": lambda a, b: a[::2, ::-1],
    "roll": lambda a, b: jnp.roll(a, 1, 1),
    "tile": lambda a, b: jnp.tile(a[0], 2),
    "diagonal matrix": lambda a, b: jnp.diag(a[0]),
    "dynamic slice": lambda a, b: lax.dynamic_slice(a, (jnp.argmax(b[0]), 2), (2, 2)),
    "dynamic update": lambda a, b: lax.dynamic_update_slice(a, b[:2, :2], (2, 0)),
    "index": lambda a, b: a[_INDICES],
    "take with a fill": lambda a, b: jnp.take(a, _INDICES, 0, fill_value=0.5),
    "take along an axis": lambda a, b: jnp.take_along_axis(a, jnp.argsort(b), 1),
    "set": lambda a, b: a.at[_INDICES[:3]].set(b),
    "add at": lambda a, b: a.at[_INDICES[1:4]].add(b),
    "max at": lambda a, b: a.at[_INDICES[:3]].max(b),
    "segment sum": lambda a, b: jax.ops.segment_sum(a, _INDICES[:3], 3),
    "top_k": lambda a, b: lax.top_k(a, 2)[0],
    "cummax": lambda a, b: lax.cummax(a, 1),
    "cumlogsumexp": lambda a, b: lax.cumlogsumexp(a, 1),
    "interp": lambda a, b: jnp.interp(a[0], np.arange(3.0) - 1, b[1]),
    "max pool": _window(lax.max, -np.inf),
    "sum pool": _window(lax.add, 0.0),
    "convolution": lambda a, b: jsp.signal.convolve2d(a, b[:2, :2], "same"),
    "resize": lambda a, b: jax.image.resize(a, (2, 4), "cubic"),
    "einsum": lambda a, b: jnp.einsum("ij,ik,jj->ik", a, b, a),
    "complex": lambda a, b: jnp.exp(a + 1j * b) / (2j + a),
    "modulus": lambda a, b: abs(a + 1j * _positive(b)),
    "solve": lambda a, b: jnp.linalg.solve(_regular(a), b),
    "positive solve": lambda a, b: jsp.linalg.solve(
        _definite(a) + jnp.tril(b, -1) / 10, b, assume_a="pos"
    ),
    "triangular solve": lambda a, b: jsp.linalg.solve_triangular(_regular(a), b),
    "conjugate gradients": lambda a, b: jsp.sparse.linalg.cg(_definite(a), b[0], tol=1e-14)[0],
    "eigenvectors": lambda a, b: jnp.linalg.eigh(_definite(a))[1] ** 2,
    "lu": lambda a, b: jsp.linalg.lu(_regular(a))[2],
    "scan": lambda a, b: lax.scan(lambda c, row: (jnp.tanh(c * row), c), b[0], a)[1],
    "fori_loop": lambda a, b: lax.fori_loop(0, 2, lambda i, c: nn.relu(c @ b), a),
    "cond": lambda a, b: lax.cond(a[0, 0] > 0, jnp.sin, jnp.zeros_like, b),
    "checkpoint": lambda a, b: jax.checkpoint(lambda a: nn.relu(a) * b)(a),
    "associative scan": lambda a, b: lax.associative_scan(jnp.multiply, a),
}


def _fitted(y):
    """Any result as a real 3 × 3 array, by repeating or dropping entries."""
    leaves = [part for leaf in jax.tree.leaves(y) for part in _real_parts(leaf)]
    return jnp.resize(jnp.concatenate([leaf.ravel() for leaf in leaves]), _SHAPE)


def _real_parts(y):
    return [y.real, y.imag] if jnp.iscomplexobj(y) else [y]


def program_cases(name):
    """The step `name` comes after a random one, so that the infinite slope follows it."""
    generator = np.random.default_rng(list(name.encode()))
    earlier = STEPS[generator.choice(sorted(STEPS))]

    def program(x):
        # Adding x keeps entries from tying, where derivatives would be a matter of rounding.
        return STEPS[name](jnp.tanh(_fitted(earlier(x, x.T))) + x, x.T)

    return [case_of(JAX, program, [JAX.array(generator.standard_normal(_SHAPE))])]
