"""Attention, normalisation and cross-entropy as kernel authors write them, sound or with a bug.

Each takes arrays of low precision, computes in float32, and rounds where a fused kernel does.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from benchmarks.check.sides import Function, Side


class Kernels:
    def __init__(self, side: Side, *, ignore_strides: bool = False) -> None:
        self.side, self.xp, self._ignore_strides = side, side.xp, ignore_strides

    def custom(self, name: str, forward: Function, backward: Function) -> Function:
        if not self._ignore_strides:
            return self.side.custom(name, forward, backward)
        return self.side.custom(
            name,
            lambda *inputs: forward(*map(as_if_contiguous, inputs)),
            lambda *arrays: backward(*map(as_if_contiguous, arrays[:-1]), arrays[-1]),
        )

    def cast(self, x: Any, dtype: Any) -> Any:
        return x.astype(dtype) if self.side.name == "jax" else x.to(dtype)

    def wide(self, x: Any) -> Any:
        return self.cast(x, self.xp.promote_types(x.dtype, self.xp.float32))

    def upcast(self, reference: Function) -> Function:
        """A reference that computes in float32, and rounds only its result."""
        return lambda *xs: self.cast(reference(*map(self.wide, xs)), xs[0].dtype)

    def softmax(self, scores: Any) -> Any:
        exponentials = self.xp.exp(scores - self.xp.amax(scores, -1)[..., None])
        return exponentials / exponentials.sum(-1)[..., None]

    def running_sum(self, rows: Any) -> Any:
        """It is rounded to the dtype of the rows after each."""
        if self.side.name == "torch":
            return sum(rows.unbind())
        return jax.lax.scan(lambda total, row: (total + row, None), 0 * rows[0], rows)[0]

    def plain_rms_norm(self, x: Any, w: Any) -> Any:
        return x * ((x * x).mean(-1)[:, None] + 1e-6) ** -0.5 * w

    def rms_norm(self, *, narrow_sum: bool = False) -> Function:
        def normalised(x: Any) -> tuple[Any, Any]:
            inverse = ((self.wide(x) ** 2).mean(-1)[:, None] + 1e-6) ** -0.5
            return self.wide(x) * inverse, inverse

        def forward(x: Any, w: Any) -> Any:
            return self.cast(normalised(x)[0] * self.wide(w), x.dtype)

        def backward(x: Any, w: Any, u: Any) -> tuple[Any, Any]:
            h, inverse = normalised(x)
            g = self.wide(u) * self.wide(w)
            dx = (g - h * (g * h).mean(-1)[:, None]) * inverse
            terms = self.wide(u) * h
            dw = self.running_sum(self.cast(terms, w.dtype)) if narrow_sum else terms.sum(0)
            return self.cast(dx, x.dtype), self.cast(dw, w.dtype)

        return self.custom("RMSNorm", forward, backward)

    def plain_attention(self, q: Any, k: Any, v: Any) -> Any:
        return self.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v

    def attention(self, *, key_factor: float = 1.0) -> Function:
        def weights(q: Any, k: Any) -> Any:
            return self.softmax(self.wide(q) @ self.wide(k).mT / q.shape[-1] ** 0.5)

        def matmul(a: Any, b: Any) -> Any:
            return self.wide(self.cast(a, b.dtype)) @ self.wide(b)

        def forward(q: Any, k: Any, v: Any) -> Any:
            return self.cast(matmul(weights(q, k), v), q.dtype)

        def backward(q: Any, k: Any, v: Any, u: Any) -> tuple[Any, ...]:
            p = weights(q, k)
            delta = (self.wide(u) * self.wide(forward(q, k, v))).sum(-1)[..., None]
            ds = p * (matmul(u, v.mT) - delta) / q.shape[-1] ** 0.5
            gradients = matmul(ds, k), key_factor * matmul(ds.mT, q), matmul(p.mT, u)
            return tuple(self.cast(gradient, q.dtype) for gradient in gradients)

        return self.custom("Attention", forward, backward)

    def plain_cross_entropy(self, logits: Any) -> Any:
        """The label of row i is i."""
        shifted = logits - self.xp.amax(logits, -1)[:, None]
        return (self.xp.log(self.xp.exp(shifted).sum(-1)) - shifted.diagonal()).mean()

    def cross_entropy(self, *, factor: float = 1.0) -> Function:
        def forward(logits: Any) -> Any:
            return self.cast(self.plain_cross_entropy(self.wide(logits)), logits.dtype)

        def backward(logits: Any, u: Any) -> tuple[Any]:
            labels = self.xp.eye(*logits.shape, dtype=self.xp.float32)
            gradient = (self.softmax(self.wide(logits)) - labels) * self.wide(u) / len(logits)
            return (self.cast(factor * gradient, logits.dtype),)

        return self.custom("CrossEntropy", forward, backward)


def as_if_contiguous(x: Any) -> Any:
    """What a kernel reads that takes only a tensor's address and shape."""
    return torch.as_strided(x, x.shape, torch.empty(x.shape, device="meta").stride())


_SHAPES = {
    "RMSNorm": ([(512, 128), (128,)], [(2048, 64), (64,)]),
    "Attention": ([(2, 64, 32)] * 3, [(1, 256, 64)] * 3),
    "CrossEntropy": ([(64, 500)], [(256, 2000)]),
}


class KernelCase(NamedTuple):
    bug: str
    """"none", "strides", or the kernel's own: a narrow sum, or a factor of 1.02."""
    kernel: str
    dtype: str
    shapes: list[tuple[int, ...]]
    upcast: bool
    """Whether the reference computes in float32."""


def cases(side: Side) -> Iterator[KernelCase]:
    for kernel, sizes in _SHAPES.items():
        bugs = ["none", "narrow sum" if kernel == "RMSNorm" else "factor"]
        if side.name == "torch":  # JAX's arrays have no strides
            bugs.append("strides")
        for bug, dtype, shapes, upcast in product(
            bugs, ("bfloat16", "float16"), sizes, (False, True)
        ):
            yield KernelCase(bug, kernel, dtype, shapes, upcast)


def build(side: Side, case: KernelCase) -> tuple[Function, tuple[Any, ...], Function]:
    """The kernel, its arguments and its reference."""
    kernels = Kernels(side, ignore_strides=case.bug == "strides")
    factor = 1.02 if case.bug == "factor" else 1.0
    kernel, plain = {
        "RMSNorm": (kernels.rms_norm(narrow_sum=case.bug == "narrow sum"), kernels.plain_rms_norm),
        "Attention": (kernels.attention(key_factor=factor), kernels.plain_attention),
        "CrossEntropy": (kernels.cross_entropy(factor=factor), kernels.plain_cross_entropy),
    }[case.kernel]
    rng, dtype = np.random.default_rng(0), getattr(side.xp, case.dtype)
    args = tuple(kernels.cast(side.array(rng.standard_normal(s)), dtype) for s in case.shapes)
    return kernel, args, kernels.upcast(plain) if case.upcast else plain
