"""Just enough of each framework, under common names, to write a test once for both."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import _pytree


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def line_of(function, offset=0):
    return function.__code__.co_firstlineno + offset


class Kit:
    def random(self, *shape, seed=0, dtype="float64"):
        return self.array(random(*shape, seed=seed), dtype)

    def flat(self, tree, batched=False):
        """The floating leaves of a tree as one NumPy vector, or one per sample."""
        leaves = [self.numpy(leaf) for leaf in self.floating(tree)]
        return np.concatenate([a.reshape(*a.shape[:batched], -1) for a in leaves], -1)

    def mlp(self, *widths, activation=None, dtype="float64"):
        """Weights, and a function of weights and inputs."""
        weights = [
            (self.array(random(a, b, seed=i) / a**0.5, dtype), self.random(b, seed=i, dtype=dtype))
            for i, (a, b) in enumerate(pairwise(widths))
        ]

        def apply(weights, x):
            for w, b in weights[:-1]:
                x = (activation or self.xp.tanh)(x @ w + b)
            return x @ weights[-1][0] + weights[-1][1]

        return weights, apply

    def jacobian(self, f, x, batched=False):
        """The definition: row i is the framework's backward pass of unit cotangent i."""
        outputs, backward = self.pullback(f, x)
        rows = []
        for position, y in enumerate(outputs):
            size = int(np.prod(y.shape))
            for unit in np.eye(size):
                seeds = [np.zeros(other.shape) for other in outputs]
                seeds[position] = unit.reshape(y.shape)
                rows.append(backward(seeds, batched))
        rows = np.stack(rows)
        if not batched:
            return rows
        count = outputs[0].shape[0]
        owner = np.concatenate(
            [np.repeat(range(count), np.prod(y.shape[1:], dtype=int)) for y in outputs]
        )
        return np.stack([rows[owner == sample, sample] for sample in range(count)])


class Jax(Kit):
    name, xp = "jax", jnp
    stop_gradient = staticmethod(jax.lax.stop_gradient)
    relu = staticmethod(jax.nn.relu)
    map = staticmethod(jax.tree.map)

    def copy(self, array):
        return array

    def add_at(self, vector, places, entries):
        return vector.at[places].add(entries)

    def array(self, values, dtype=None):
        return jnp.asarray(values, dtype)

    def numpy(self, array):
        return np.asarray(array.astype("float32") if array.dtype == "bfloat16" else array)

    def dtype(self, array):
        return str(array.dtype)

    def is_floating(self, leaf):
        return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)

    def floating(self, tree):
        return list(filter(self.is_floating, jax.tree.leaves(tree)))

    def grad(self, f, x):
        return jax.grad(f)(x)

    def custom(self, forward, backward, name="Planted"):
        """`backward(*inputs, cotangent)` gives a tuple of gradients."""

        def function(*inputs):
            return forward(*inputs)

        function.__name__ = function.__qualname__ = name
        rule = jax.custom_vjp(function)
        rule.defvjp(lambda *xs: (forward(*xs), xs), lambda xs, u: backward(*xs, u))
        return rule

    def pullback(self, f, x):
        leaves, tree = jax.tree.flatten(x)

        def of_floating(floating):
            given = iter(floating)
            point = tree.unflatten([next(given) if self.is_floating(a) else a for a in leaves])
            return [(y.real, y.imag) for y in self.floating(f(point))]

        outputs, pull = jax.vjp(of_floating, self.floating(x))

        def backward(seeds, batched):
            pairs = [
                (jnp.asarray(u, y.dtype), jnp.zeros_like(y))
                for u, (y, _) in zip(seeds, outputs, strict=True)
            ]
            row = self.flat(pull(pairs), batched)
            if complex_output:
                return row + 1j * self.flat(pull([pair[::-1] for pair in pairs]), batched)
            return row

        complex_output = any(np.any(np.asarray(imag)) for _, imag in outputs)
        return [y for y, _ in outputs], backward


class Torch(Kit):
    name, xp = "torch", torch
    stop_gradient = staticmethod(torch.Tensor.detach)
    relu = staticmethod(torch.relu)
    map = staticmethod(_pytree.tree_map)
    copy = staticmethod(torch.clone)

    def add_at(self, vector, places, entries):
        return vector.index_add(0, places, entries)

    def array(self, values, dtype=None):
        return torch.tensor(np.asarray(values), dtype=dtype and getattr(torch, dtype))

    def numpy(self, array):
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def dtype(self, array):
        return str(array.dtype).removeprefix("torch.")

    def is_floating(self, leaf):
        return isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())

    def floating(self, tree):
        return list(filter(self.is_floating, _pytree.tree_leaves(tree)))

    def tracked(self, tree):
        return self.map(lambda a: a.detach().requires_grad_() if self.is_floating(a) else a, tree)

    def custom(self, forward, backward, name="Planted"):
        def save(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        def pull(ctx, cotangent):
            return backward(*ctx.saved_tensors, cotangent)

        members = {"forward": staticmethod(save), "backward": staticmethod(pull)}
        return type(name, (torch.autograd.Function,), members).apply

    def grad(self, f, x):
        x = self.tracked(x)
        f(x).backward()
        return self.map(lambda a: torch.zeros_like(a) if a.grad is None else a.grad, x)

    def pullback(self, f, x):
        x = self.tracked(x)
        inputs = self.floating(x)
        outputs = self.floating(f(self.map(lambda a: a.clone() if self.is_floating(a) else a, x)))

        def part(ys, seeds, batched):
            pairs = [
                (y, torch.tensor(u).to(y))
                for y, u in zip(ys, seeds, strict=True)
                if y.requires_grad
            ]
            for leaf in inputs:
                leaf.grad = torch.zeros_like(leaf)
            if pairs:
                torch.autograd.backward(*zip(*pairs, strict=True), retain_graph=True)
            return self.flat([leaf.grad for leaf in inputs], batched)

        def backward(seeds, batched):
            row = part([y.real for y in outputs], seeds, batched)
            if any(y.is_complex() for y in outputs):
                imaginary = [y.imag if y.is_complex() else y.detach() for y in outputs]
                return row + 1j * part(imaginary, seeds, batched)
            return row

        return outputs, backward


JAX, TORCH = KITS = Jax(), Torch()
