"""The order in which the factors of a network are multiplied, and the layout of each product."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from opt_einsum import paths

from derivant._engine.network import Index, Label

_EXHAUSTIVE_UP_TO = 12
_FLOPS_PER_ENTRY_WRITTEN = 32


class Product(NamedTuple):
    """One or two operands, numbered after the factors in order of creation, and their product."""

    operands: tuple[int, ...]
    labels: Index


def order(factors: Sequence[Index], result: Index) -> list[Product]:
    """The products that turn `factors` into an array with the labels `result`."""
    labels = list(dict.fromkeys(label for index in (result, *factors) for label in index))
    number = {label: position for position, label in enumerate(labels)}
    signature = tuple(frozenset(number[label] for label in index) for index in factors)
    pairs = _pairs(signature, len(result), tuple(label.size for label in labels))

    held = dict(enumerate(map(set, factors)))
    kept: list[set[Label]] = []
    for step, operands in enumerate(pairs):
        merged = set().union(*(held.pop(operand) for operand in operands))
        kept.append(merged & set(result).union(*held.values()))
        held[len(factors) + step] = kept[-1]

    # From the last product back, each asks for its operands in the layout that suits it.
    sets = [*map(set, factors), *kept]
    layouts = {len(sets) - 1: result}
    for step in reversed(range(len(pairs))):
        wanted = layouts[len(factors) + step]
        summed = sorted(
            set().union(*(sets[i] for i in pairs[step])) - set(wanted), key=number.__getitem__
        )
        ranked = sorted([*wanted, *summed], key=lambda label: label.role != "samples")
        for operand in pairs[step]:
            layouts[operand] = tuple(label for label in ranked if label in sets[operand])
    return [Product(pair, layouts[len(factors) + step]) for step, pair in enumerate(pairs)]


@lru_cache(maxsize=4096)
def _pairs(
    factors: tuple[frozenset[int], ...], kept: int, sizes: tuple[int, ...]
) -> list[tuple[int, ...]]:
    if len(factors) == 1:
        return [(0,)]
    pairs: list[tuple[int, ...]] = []

    def multiply(first: int, *others: int) -> int:
        for other in others:
            pairs.append((first, other))
            first = len(factors) + len(pairs) - 1
        return first

    # Factors over the same labels are always best multiplied first, which shortens the search.
    alike: dict[frozenset[int], list[int]] = {}
    uses = Counter(chain(range(kept), *factors))
    for position, labels in enumerate(factors):
        shared = frozenset(label for label in labels if uses[label] > 1)
        if shared != labels:  # a sum of its own can be hoisted out of a loop
            pairs.append((position,))
            position = len(factors) + len(pairs) - 1
        alike.setdefault(shared, []).append(position)
    live = [multiply(*positions) for positions in alike.values()]
    if len(live) > 2:
        problem = (
            [frozenset(map(str, labels)) for labels in alike],
            frozenset(map(str, range(kept))),
            {str(label): size for label, size in enumerate(sizes)},
        )
        search = paths.greedy
        if len(live) <= _EXHAUSTIVE_UP_TO:
            search = paths.DynamicProgramming(f"combo-{_FLOPS_PER_ENTRY_WRITTEN}", cost_cap=False)
        for chosen in search(*problem):
            operands = [live.pop(position) for position in sorted(chosen, reverse=True)]
            live.append(multiply(*operands[::-1]))
    multiply(*live)
    return pairs
