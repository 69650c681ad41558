"""The contract route: leave parts of the linear program as tensor networks, and stream the rest.

A subprogram is cut into a head, a body and a tail. The head and tail stay symbolic, so their wide
matrices can be multiplied with each other, once, in place of with every direction.
"""

from collections.abc import Callable, Iterator, Sequence

from derivant._engine.network import Block, Factor, Index, Network, extent, new_index
from derivant._engine.passes import NumberedPass
from derivant._ir.graph import last_uses
from derivant._linear import constants
from derivant._linear.program import Program
from derivant._linear.steps import Native
from derivant._linear.work import multiplies_matrices
from derivant._operators.routes.expand import MOST_TERMS, NoExpansionError, expand
from derivant._operators.routes.stream import streamed
from derivant._operators.routes.subprograms import Subprogram
from derivant._operators.tasks import BlockTerm

Method = Callable[[Subprogram], Sequence[BlockTerm]]
_SAMPLES, _DIRECTIONS, _ENTRIES = range(3)
"""The open indices of a network."""
_HEAD = 3
"""Where those of a head start, once it stands beside a tail."""


def whole(subprogram: Subprogram) -> list[BlockTerm]:
    """One network for each path through the program."""
    return _terms(subprogram, _symbolic(subprogram, subprogram.program))


def last_products(subprogram: Subprogram) -> list[BlockTerm]:
    """Stream up to the last matrix product before each sink."""
    program = subprogram.program
    if _frontier(program) == [sink for sink in dict.fromkeys(program.sinks) if sink is not None]:
        raise NoExpansionError("no matrix product comes last", None)
    return _terms(subprogram, _streamed_with_tail(subprogram, program, _directions(subprogram)))


def cut_after_products(subprogram: Subprogram) -> list[BlockTerm]:
    """Cut at the narrowest value; what comes before it stays symbolic."""
    head, rest, bottleneck = _cut(subprogram.program)
    return _joined(subprogram, _symbolic(subprogram, head)[0], rest, bottleneck)


def cut_between_streams(subprogram: Subprogram) -> list[BlockTerm]:
    """Cut at the narrowest value, and stream outwards from it in both directions."""
    head, rest, bottleneck = _cut(subprogram.program)
    if (obstacle := head.obstacle_to_transposing()) is not None:
        raise NoExpansionError(*obstacle)
    backwards = head.transposed([head.shapes[rest.sources[0]]])
    (networks,) = _streamed_with_tail(subprogram, backwards, bottleneck)
    turned = [_select(network, _SAMPLES, _ENTRIES, _DIRECTIONS) for network in networks]
    return _joined(subprogram, turned, rest, bottleneck)


def _directions(subprogram: Subprogram) -> Index:
    return subprogram.ends.directions(subprogram.program.size(subprogram.program.sources[0]))[0]


def _terms(subprogram: Subprogram, sinks: Sequence[Sequence[Network]]) -> list[BlockTerm]:
    pairs = zip(subprogram.sinks, sinks, strict=True)
    return [subprogram.term(sink, network) for sink, networks in pairs for network in networks]


def _symbolic(subprogram: Subprogram, program: Program) -> list[list[Network]]:
    directions = _directions(subprogram)
    return expand(
        program, {program.sources[0]: Network((subprogram.samples, directions, directions))}
    )


def _streamed_with_tail(
    subprogram: Subprogram, program: Program, directions: Index
) -> list[list[Network]]:
    frontier = _frontier(program)
    sizes = [program.size(value) for value in frontier]
    body = streamed(subprogram.ends.structure, program.between(program.sources, frontier), sizes)
    return _tail(subprogram, body, program.between(frontier, program.sinks), directions)


def terms_from(subprogram: Subprogram, body: NumberedPass, tail: Program) -> list[BlockTerm]:
    """`body` gives the sources of `tail`, which stays symbolic."""
    return _terms(subprogram, _tail(subprogram, body, tail, _directions(subprogram)))


def _tail(
    subprogram: Subprogram, body: NumberedPass, tail: Program, directions: Index
) -> list[list[Network]]:
    which, seeds = constants.counting(extent(directions)), {}
    for result, value in enumerate(tail.sources):
        entries = new_index("inner", ("frontier", value), tail.size(value))
        indices = subprogram.samples, directions, entries
        seeds[value] = Network(indices, (Factor(Block(body, which, result), indices),))
    return expand(tail, seeds)


def _joined(
    subprogram: Subprogram, heads: Sequence[Network], rest: Program, bottleneck: Index
) -> list[BlockTerm]:
    sinks = []
    for tails in _streamed_with_tail(subprogram, rest, bottleneck):
        if len(heads) * len(tails) > MOST_TERMS:
            raise NoExpansionError("too many paths cross the narrowest point", None)
        sinks.append([_composed(head, tail) for head in heads for tail in tails])
    return _terms(subprogram, sinks)


def _composed(head: Network, tail: Network) -> Network:
    """The entries of `head` are the directions of `tail`."""
    both = tail.beside(head, "head")
    both = both.joined(_SAMPLES, _HEAD + _SAMPLES).joined(_DIRECTIONS, _HEAD + _ENTRIES)
    return _select(both, _SAMPLES, _HEAD + _DIRECTIONS, _ENTRIES)


def _select(network: Network, *positions: int) -> Network:
    return network.with_indices([network.indices[position] for position in positions])


def _cut(program: Program) -> tuple[Program, Program, Index]:
    bottleneck = min(_bottlenecks(program), key=program.size, default=None)
    if bottleneck is None or program.size(bottleneck) >= program.size(program.sources[0]):
        raise NoExpansionError("no narrower value lies on every path", None)
    head, rest = (
        program.between(program.sources, [bottleneck]),
        program.between([bottleneck], program.sinks),
    )
    return head, rest, new_index("inner", "bottleneck", program.size(bottleneck))


def _bottlenecks(program: Program) -> Iterator[int]:
    """The real values that every path from the source passes through."""
    live, complex_values = set(program.sources), program.complex_values()
    read = {value for step in program.steps for value in step.inputs}
    read.update(sink for sink in program.sinks if sink is not None)
    for step, dead in zip(program.steps, last_uses(program.steps, program.sinks), strict=True):
        live = (live - dead) | (read & set(step.outputs))
        if len(live) == 1 and not live & complex_values:
            yield from live


def _frontier(program: Program) -> list[int]:
    """The values at which streaming stops: for each sink, the inputs of its last matrix products.

    A value that feeds several sinks is streamed, since their tails would each repeat its work.
    """
    makers = {value: step for step in program.steps for value in step.outputs}
    feeds = {sink: {sink} for sink in program.sinks}
    for step in reversed(program.steps):
        reached = set().union(*(feeds.get(value, ()) for value in step.outputs))
        for value in step.inputs:
            feeds[value] = feeds.get(value, set()) | reached
    frontier: dict[int, None] = {}
    for sink in program.sinks:
        if sink is None:
            continue
        starts: list[int] = []
        stack, useful = [sink], False
        while stack and len(starts) + len(stack) <= MOST_TERMS // 2:
            value = stack.pop()
            maker = makers.get(value)
            if maker is None or isinstance(maker, Native) or len(feeds[value]) > 1:
                starts.append(value)
            elif multiplies_matrices(maker, program.shapes):
                starts, useful = [*starts, *maker.inputs], True
            else:
                stack += maker.inputs
        frontier.update(dict.fromkeys(starts if useful and not stack else [sink]))
    return list(frontier)


METHODS: dict[str, Method] = {
    "every path as a tensor network": whole,
    "streamed up to the last matrix products": last_products,
    "cut at the narrowest point": cut_after_products,
    "streamed both ways from the narrowest point": cut_between_streams,
}
