"""Custom rules, stopped gradients and the built-in checker of each framework, under one name."""

import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import torch

Function = Callable[..., Any]

MOST_FOR_FULL_MODE = 2048
"""Inputs. Beyond that, `gradcheck` in full mode takes too much time or memory to be scored."""


class Jax:
    name, xp, cut = "jax", jnp, "stop_gradient"
    checkers = ("check_grads",)
    stop = staticmethod(jax.lax.stop_gradient)
    array = staticmethod(jnp.asarray)

    def custom(self, name: str, forward: Function, backward: Function) -> Function:
        """`backward(*inputs, cotangent)` gives a tuple of gradients."""

        def function(*inputs: Any) -> Any:
            return forward(*inputs)

        function.__name__ = function.__qualname__ = name
        rule = jax.custom_vjp(function)
        rule.defvjp(lambda *xs: (forward(*xs), xs), lambda xs, u: backward(*xs, u))
        return rule

    def gradients(self, f: Function, args: tuple[Any, ...], cotangent: Any) -> list[Any]:
        return list(map(np.asarray, jax.vjp(f, *args)[1](cotangent)))

    def passes(self, checker: str, f: Function, args: tuple[Any, ...]) -> bool:
        try:
            jax.test_util.check_grads(f, args, 1, modes=["rev"])
        except AssertionError:
            return False
        return True


class Torch:
    name, xp, cut = "torch", torch, "detach"
    checkers = ("gradcheck", "gradcheck, fast mode")
    array = staticmethod(torch.tensor)

    def stop(self, x: Any) -> Any:
        return x.detach()

    def custom(self, name: str, forward: Function, backward: Function) -> Function:
        def save(ctx: Any, *inputs: Any) -> Any:
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        def pull(ctx: Any, cotangent: Any) -> Any:
            return backward(*ctx.saved_tensors, cotangent)

        members = {"forward": staticmethod(save), "backward": staticmethod(pull)}
        return type(name, (torch.autograd.Function,), members).apply

    def gradients(self, f: Function, args: tuple[Any, ...], cotangent: Any) -> list[Any]:
        args = tuple(x.detach().requires_grad_() for x in args)
        found = torch.autograd.grad(f(*args), args, cotangent, materialize_grads=True)
        return [gradient.numpy(force=True) for gradient in found]

    def passes(self, checker: str, f: Function, args: tuple[Any, ...]) -> bool:
        args = tuple(x.detach().clone().requires_grad_() for x in args)
        # To word a failure, fast mode would build the full Jacobian, which may not fit.
        module = sys.modules["torch.autograd.gradcheck"]
        with mock.patch.object(module, "_run_slow_mode_and_get_error", return_value=""):
            fast = "fast" in checker
            return torch.autograd.gradcheck(f, args, fast_mode=fast, raise_exception=False)


Side = Jax | Torch
SIDES: dict[str, Side] = {"torch": Torch(), "jax": Jax()}
