"""The weighted sum of all samples' gradients, from their cotangents, with none of them formed."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

from derivant._backends.arrays import Arrays
from derivant._engine.evaluate import Evaluator, constants_by_sample
from derivant._ir.specs import Array
from derivant._linear.constants import in_range
from derivant._linear.program import Program
from derivant._linear.steps import Add, Einsum, Join, Step, Use

_SAMPLE, _DIRECTION = object(), object()


class WeightedSum(Evaluator):
    """Runs the program of one sample, for one direction, and adds up the samples at `products`.

    A value whose first axis has size 1 is such a sum. No later step may differ between samples.
    """

    def __init__(
        self, xp: Arrays, program: Program, products: Collection[Step], weights: Array
    ) -> None:
        super().__init__(xp, program)
        self._products, self._weights = products, weights

    def total(self, seeds: Sequence[Array], slots: Sequence[Array]) -> list[Array]:
        """Each sink, in its own shape. A zero sink gives `None`."""
        # One-hot rows are given as their indices.
        uses = [Use(use.constant.indices or use.constant, use.samples) for use in self.uses]
        constants = constants_by_sample(self.xp, uses, slots, len(self._weights))
        values = self._values(seeds, 1, constants)
        return [
            None if sink is None else self._summed(values[sink])[0, 0]
            for sink in self.program.sinks
        ]

    def _weighted(self, x: Array) -> Array:
        return x * self._weights.reshape((-1, *(1,) * (len(x.shape) - 1)))

    def _summed(self, x: Array) -> Array:
        if len(x) == 1:
            return x
        axes = tuple(range(1, len(x.shape)))
        return self.xp.einsum([(self._weights, (0,)), (x, (0, *axes))], axes)[None]

    def _step(
        self, step: Step, values: dict[int, Any], constants: Sequence[Array], samples: int
    ) -> Sequence[Array]:
        if isinstance(step, Add | Join):
            values = {value: self._summed(values[value]) for value in step.inputs}
        if not isinstance(step, Einsum) or step not in self._products:
            return super()._step(step, values, constants, samples)
        assert step.weight is not None
        x, is_lookup = values[step.inputs[0]], step.weight.constant.indices is not None
        if step.weight.samples is None:
            x, constant = self._summed(x), constants[0][None]
        elif is_lookup or prod(x.shape) <= prod(constants[0].shape):
            x, constant = self._weighted(x), constants[0]
        else:
            constant = self._weighted(constants[0])
        if is_lookup:
            return [self._scattered(step, x, constant)[None, None]]
        operands = [(x, (_SAMPLE, _DIRECTION, *step.before)), (constant, (_SAMPLE, *step.labels))]
        present = {*step.before, *step.labels}
        y = self.xp.einsum(operands, tuple(label for label in step.after if label in present))
        shape = self.program.shapes[step.outputs[0]]
        sizes = [n if label in present else 1 for label, n in zip(step.after, shape, strict=True)]
        return [self.xp.broadcast(y.reshape(sizes), shape)[None, None]]

    def _scattered(self, step: Einsum, x: Array, indices: Array) -> Array:
        """Of a step that `ProgramBuilder.scatter` made."""
        xp, (rows, *rest) = self.xp, self.program.shapes[step.outputs[0]]
        indices = indices.reshape(-1)
        inside = in_range(indices, rows)
        x = xp.where(inside[:, None], x.reshape((len(indices), -1)), 0)
        return xp.put(x, xp.where(inside, indices, 0), 0, rows).reshape((rows, *rest))
