"""`J.spectral_norm()` beside a power iteration that is told how many steps it needs."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

import derivant as dv
from derivant._util.text import format_seconds

HEADER = "Model | Framework | Computes | Derivant | Power iteration | Its steps | Speed-up"
ACCURACY = 1e-5
"""Both ways are this close to float64 singular values, for every sample."""
_MOST_STEPS = 5000


class Model(NamedTuple):
    sample: tuple[int, ...]
    channels: tuple[int, ...]
    """Of 3 × 3 convolutions."""
    widths: tuple[int, ...]
    """Of the dense layers that follow."""
    batch: int


MODELS = {
    "mlp-classifier": Model((784,), (), (256, 256, 10), 64),
    "mlp-square": Model((128,), (), (256, 256, 128), 64),
    "cnn-classifier": Model((3, 16, 16), (16, 16), (10,), 16),
    "cnn-denoiser": Model((3, 16, 16), (16, 16, 3), (), 16),
}
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
"""From each sample's norm, as a function of the weights and more, to what is timed."""


def arrays_of(model: Model) -> tuple[list[Any], Any]:
    """The weights and a batch, in NumPy."""
    rng, (first, *pixels) = np.random.default_rng(0), model.sample
    channels = first, *model.channels
    shapes = [(after, before, 3, 3) for before, after in pairwise(channels)]
    flat = channels[-1] * int(np.prod(pixels))
    shapes += [(after, before) for before, after in pairwise((flat, *model.widths))]
    weights = [rng.standard_normal(shape) * (2 / np.prod(shape[1:])) ** 0.5 for shape in shapes]
    x = rng.standard_normal((model.batch, *model.sample))
    return [w.astype("float32") for w in weights], x.astype("float32")


def network(convolve: Any, relu: Any, weights: list[Any], x: Any) -> Any:
    for number, w in enumerate(weights):
        x = relu(x) if number else x
        x = convolve(x, w) if w.ndim == 4 else x.reshape(len(x), -1) @ w.T
    return x


def lengths(v: Any) -> Any:
    return (v * v).sum(tuple(range(1, v.ndim))) ** 0.5


def unit(v: Any) -> Any:
    return v / lengths(v).reshape((-1,) + (1,) * (v.ndim - 1))


def steps_needed(dense: Any, start: Any, exact: Any) -> int:
    """Of the power iteration on J Jᵀ, for its worst sample."""
    gram, u = dense @ dense.swapaxes(1, 2), start.reshape(len(start), -1)
    for steps in range(_MOST_STEPS):
        image = (gram @ unit(u)[:, :, None])[:, :, 0]
        if np.abs((unit(u) * image).sum(1) ** 0.5 / exact - 1).max() <= ACCURACY:
            return steps
        u = image
    return _MOST_STEPS


class TorchSide:
    def __init__(self) -> None:
        import torch

        self.torch, self.array = torch, torch.as_tensor
        self.f = partial(network, partial(torch.nn.functional.conv2d, padding=1), torch.relu)

    def power(self, wrap: Wrap, steps: int, start: Any) -> Callable[..., Any]:
        return wrap(partial(self._power, steps, start))

    def _power(self, steps: int, u: Any, weights: list[Any], x: Any) -> Any:
        """One forward pass. J v comes from differentiating a backward pass that is kept."""
        grad, training = self.torch.autograd.grad, self.torch.is_grad_enabled()
        with self.torch.enable_grad():
            x, dummy = x.detach().requires_grad_(), u.clone().requires_grad_()
            y = self.f(weights, x)
            (back,) = grad(y, x, dummy, create_graph=True)
        for _ in range(steps):
            (v,) = grad(y, x, u, retain_graph=True)
            u = unit(grad(back, dummy, v, retain_graph=True)[0])
        return lengths(grad(y, x, u, create_graph=training)[0])

    def value(self, norm: Callable[..., Any]) -> Callable[..., Any]:
        return self.torch.no_grad()(norm)

    def step(self, norm: Callable[..., Any]) -> Callable[..., Any]:
        def gradient(weights: list[Any], x: Any) -> Any:
            weights = [w.detach().requires_grad_() for w in weights]
            return self.torch.autograd.grad(norm(weights, x).mean(), weights)

        return gradient


class JaxSide:
    def __init__(self) -> None:
        import jax

        self.jax, self.array = jax, jax.numpy.asarray
        convolve = partial(jax.lax.conv, window_strides=(1, 1), padding="SAME")
        self.f = partial(network, convolve, jax.nn.relu)

    def power(self, wrap: Wrap, steps: int, start: Any) -> Callable[..., Any]:
        """On a CPU, XLA runs a convolution ten times slower in a loop, so Python loops there."""
        jax = self.jax
        linearized = jax.jit(lambda weights, x: jax.linearize(partial(self.f, weights), x)[1])
        once = jax.jit(lambda push, x, u: unit(push(*jax.linear_transpose(push, x)(u))))
        compiled = jax.jit(
            lambda push, x, u: jax.lax.fori_loop(0, steps, lambda _, u: once(push, x, u), u)
        )
        last = wrap(lambda weights, x, u: lengths(*jax.vjp(partial(self.f, weights), x)[1](u)))

        def norms(weights: list[Any], x: Any) -> Any:
            push, u = linearized(weights, x), start
            if x.ndim == 2:
                return last(weights, x, compiled(push, x, u))
            for _ in range(steps):
                u = once(push, x, u)
            return last(weights, x, u)

        return norms

    def value(self, norm: Callable[..., Any]) -> Callable[..., Any]:
        return self.jax.jit(norm)

    def step(self, norm: Callable[..., Any]) -> Callable[..., Any]:
        return self.jax.jit(self.jax.grad(lambda *args: norm(*args).mean()))


def rows(framework: str, name: str) -> Iterator[str]:
    side = JaxSide() if framework == "jax" else TorchSide()
    weights, x = arrays_of(MODELS[name])
    weights, x = list(map(side.array, weights)), side.array(x)

    def ours(weights: list[Any], x: Any) -> Any:
        return dv.jacobian(partial(side.f, weights), x, batched=True).spectral_norm()

    J = dv.jacobian(partial(side.f, weights), x, batched=True)
    dense = np.asarray(J.dense()).astype("float64")
    exact = np.linalg.eigvalsh(dense @ dense.swapaxes(1, 2))[:, -1] ** 0.5
    start = np.random.default_rng(1).standard_normal(J.value.shape, "float32")
    steps = steps_needed(dense, start, exact)
    np.testing.assert_allclose(np.asarray(side.value(ours)(weights, x)), exact, rtol=ACCURACY)
    for computes, wrap in ("value", side.value), ("step", side.step):
        ways = {"derivant": wrap(ours), "power": side.power(wrap, steps, side.array(unit(start)))}
        results = dv.bench(ways, weights, x, seconds=4, check=computes == "value")
        times = [format_seconds(results[way].median) for way in ways]
        ratio = f"{results.ratio('power', 'derivant').value:.3g}×"
        yield f"| {' | '.join([name, framework, computes, *times, f'{steps:,}', ratio])} |"


if __name__ == "__main__":
    for model in sys.argv[2:] or MODELS:
        print(*rows(sys.argv[1], model), sep="\n", flush=True)
