"""Names that travel through JAX's transforms, as scopes in each equation's name stack."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax

from derivant._backends.jax.core import internals
from derivant._ir.specs import Array

PREFIX = "dv:"
TAG = PREFIX + "tag:"
LABEL = PREFIX + "label:"
MODULE = PREFIX + "module:"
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


class ModuleName(NamedTuple):
    name: str
    class_name: str
    is_part: bool
    """Whether its name continues the attribute path of the module that calls it."""


def in_module(module: ModuleName) -> AbstractContextManager[Any]:
    name, class_name = module.name.encode().hex(), module.class_name.encode().hex()
    return jax.named_scope(f"{MODULE}{name}:{class_name}:{module.is_part:d}")


def module_in(scope: str) -> ModuleName | None:
    if not scope.startswith(MODULE):
        return None
    name, class_name, is_part = scope.removeprefix(MODULE).split(":")
    return ModuleName(
        bytes.fromhex(name).decode(), bytes.fromhex(class_name).decode(), is_part == "1"
    )
