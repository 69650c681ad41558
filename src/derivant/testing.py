"""Gradient checks for test suites. Each raises on every verdict other than "correct".

`gradcheck`, `gradgradcheck` and `check_grads` take the arguments of their namesakes in PyTorch
and JAX, and raise what those raise, so that switching is one import.
"""

from derivant._check.assertions import assert_gradients, check_grads, gradcheck, gradgradcheck

__all__ = ["assert_gradients", "check_grads", "gradcheck", "gradgradcheck"]
