"""Equinox models, whose Python numbers are settings and not weights, as `filter_grad` has it."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from derivant._backends.core import Adapted
from derivant._backends.jax.core.trees import flatten_in_order


def without_settings(f: Callable[[Any], Any], x: Any) -> Adapted | None:
    """With `None` in the place of each float of a model. `f` gets them back."""
    module = getattr(sys.modules.get("equinox"), "Module", None)
    if module is None:
        return None
    is_setting = [
        isinstance(part, module) and type(leaf) in (float, complex)
        for part in jax.tree.leaves(x, is_leaf=lambda part: isinstance(part, module))
        for leaf in jax.tree.leaves(part)
    ]
    if not any(is_setting):
        return None
    leaves, tree = flatten_in_order(x)
    pairs = list(zip(leaves, is_setting, strict=True))

    def with_settings(given: Any) -> Any:
        others = iter(jax.tree.leaves(given))
        return f(tree.unflatten(leaf if setting else next(others) for leaf, setting in pairs))

    return Adapted(
        with_settings, tree.unflatten(None if setting else leaf for leaf, setting in pairs)
    )
