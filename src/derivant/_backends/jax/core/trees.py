"""The order of the keys in a pytree's dicts, which JAX would sort."""

from typing import Any, NamedTuple

import jax


def _outermost_dicts(tree: Any) -> list[dict[Any, Any]]:
    return [x for x in jax.tree.leaves(tree, lambda x: type(x) is dict) if type(x) is dict]


def key_orders(tree: Any) -> Any:
    """For each outermost dict, its keys and the key orders of its values."""
    return tuple((tuple(d), key_orders(list(d.values()))) for d in _outermost_dicts(tree))


def restore_key_orders(tree: Any, orders: Any) -> None:
    if not orders:
        return
    for dictionary, (keys, inner_orders) in zip(_outermost_dicts(tree), orders, strict=True):
        for key in keys:
            dictionary[key] = dictionary.pop(key)
        restore_key_orders(list(dictionary.values()), inner_orders)


class OrderedTree(NamedTuple):
    structure: Any
    orders: Any

    def unflatten(self, leaves: Any) -> Any:
        tree = self.structure.unflatten(leaves)
        restore_key_orders(tree, self.orders)
        return tree


def flatten_in_order(tree: Any) -> tuple[list[Any], OrderedTree]:
    leaves, structure = jax.tree.flatten(tree)
    return leaves, OrderedTree(structure, key_orders(tree))
