"""Adding checkpoints to a function as it is traced, to learn what XLA makes of a plan."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import jax

from derivant._backends.explain import Wrapped
from derivant._backends.jax.core import internals, markers
from derivant._backends.jax.core.jaxprs import TRACED, equations, open_up
from derivant._ir.execution import Region
from derivant._ir.specs import Array


class Checkpointing:
    """Tags are numbered in the order of tracing, so a new trace has those of the recorded one."""

    def __init__(self, tagged: Sequence[Region], checkpoints: Sequence[Wrapped]) -> None:
        """`tagged` are the regions of the recorded trace, by the numbers in their tags."""
        self._tagged = tagged
        self._around = {region: each for each in checkpoints for region in each.regions}

    def call(self, function: Callable[[], Any]) -> Any:
        """`function` tags its operations. It has no arguments, but closes over tracers."""
        leaves: list[Any] = []
        trees: list[Any] = []

        def flat() -> list[Array]:
            leaves[:], tree = jax.tree.flatten(function())
            trees.append(tree)
            return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

        arrays = iter(self._run(jax.make_jaxpr(flat)(), ()))
        return trees[0].unflatten(next(arrays) if isinstance(x, jax.Array) else x for x in leaves)

    def _checkpoint_of(self, eqn: Any) -> Wrapped | None:
        tags = [scope for scope in internals.scopes(eqn) if scope.startswith(markers.TAG)]
        if not tags:
            return None
        own = self._tagged[int(tags[-1].removeprefix(markers.TAG))]
        for region in own.lineage():
            wrapped = self._around.get(region)
            if wrapped is not None and not (wrapped.is_body and region is own):
                return wrapped
        return None

    def _run(self, closed: Any, inputs: Sequence[Array]) -> list[Array]:
        jaxpr, consts = internals.opened(closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))
        checkpoints = list(map(self._checkpoint_of, jaxpr.eqns))
        # What belongs to no checkpoint, such as a constant, may lie between the parts of one.
        last_part = {wrapped: i for i, wrapped in enumerate(checkpoints) if wrapped is not None}
        for i in range(1, len(checkpoints)):
            before = checkpoints[i - 1]
            if checkpoints[i] is None and before is not None and last_part[before] > i:
                checkpoints[i] = before
        last_read = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in _variables(eqn.invars)}
        last_read |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))

        for wrapped, group in groupby(range(len(checkpoints)), checkpoints.__getitem__):
            indices = list(group)
            eqns = [jaxpr.eqns[i] for i in indices]
            if wrapped is None:
                for eqn in eqns:
                    values.update(zip(eqn.outvars, self._opened(eqn, values), strict=True))
            else:
                made = (var for eqn in eqns for var in eqn.outvars)
                results = [var for var in made if last_read.get(var, -1) > indices[-1]]
                values.update(zip(results, _checkpointed(eqns, values, results), strict=True))
        return _read(jaxpr.outvars, values)

    def _opened(self, eqn: Any, values: dict[Any, Array]) -> Sequence[Array]:
        operands, results = _read(eqn.invars, values), None
        if any(self._checkpoint_of(inner) for inner in equations(eqn)):
            results = open_up(eqn.primitive.name, eqn.params, operands, self._run, TRACED)
        return internals.bind_equation(eqn, operands) if results is None else results


def _checkpointed(
    eqns: Sequence[Any], outer: dict[Any, Array], results: Sequence[Any]
) -> Sequence[Array]:
    def run(inputs: Sequence[Array]) -> list[Array]:
        values = dict(zip(needed, inputs, strict=True))
        for eqn in eqns:
            outputs = internals.bind_equation(eqn, _read(eqn.invars, values))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return _read(results, values)

    read = dict.fromkeys(var for eqn in eqns for var in _variables(eqn.invars))
    needed = [var for var in read if var in outer]
    return jax.checkpoint(run)(_read(needed, outer))


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not internals.is_literal(atom)]


def _read(atoms: Sequence[Any], values: dict[Any, Array]) -> list[Array]:
    return [atom.val if internals.is_literal(atom) else values[atom] for atom in atoms]
