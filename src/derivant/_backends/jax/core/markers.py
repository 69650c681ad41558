"""Names that travel through JAX's transforms, as scopes in each equation's name stack."""

from contextlib import AbstractContextManager
from typing import Any

import jax

from derivant._backends.jax.core import internals
from derivant._ir.specs import Array

PREFIX = "dv:"
TAG = PREFIX + "tag:"
LABEL = PREFIX + "label:"
FORWARD = PREFIX + "forward"
RESIDUAL = PREFIX + "residual"
BACKWARD = PREFIX + "backward"


def tagged(number: int) -> AbstractContextManager[Any]:
    return jax.named_scope(f"{TAG}{number}")


def labelled(array: Array, name: str, position: int = 0) -> Array:
    """The marker's transpose has the same name stack, which finds the value's adjoint."""
    with jax.named_scope(f"{LABEL}{position}:{name.encode().hex()}"):
        return internals.marker(array)


def label_in(scope: str) -> str:
    return bytes.fromhex(scope.rpartition(":")[2]).decode()
