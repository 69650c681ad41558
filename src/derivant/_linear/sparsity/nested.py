"""The pattern of a scan, a loop or a branch, from the patterns of its bodies."""

from collections.abc import Sequence
from math import prod

import numpy as np
from scipy import sparse

from derivant._ir.specs import Shape
from derivant._linear.reach import Body, Nested, Pairs
from derivant._linear.sparsity.sets import Links, Unions, links


def pairs(
    reach: Nested,
    bodies: Sequence[Sequence[Links | None]],
    inputs: Sequence[Shape],
    outputs: Sequence[Shape],
    unions: Unions,
) -> list[Pairs]:
    """For each output, the entries of all inputs that it reads."""
    by_body = [
        _Unrolling(reach, body, matrices, inputs, unions).outputs(outputs)
        for body, matrices in zip(reach.bodies, bodies, strict=True)
    ]
    return [sum(choices[1:], choices[0]).nonzero() for choices in zip(*by_body, strict=True)]


def _zeros(rows: int, columns: int) -> Links:
    return sparse.csr_array((rows, columns), dtype=bool)


class _Unrolling:
    """Matrices have a block of rows for each trip, so no trip is visited in Python."""

    def __init__(
        self,
        reach: Nested,
        body: Body,
        matrices: Sequence[Links | None],
        inputs: Sequence[Shape],
        unions: Unions,
    ) -> None:
        self.reach, self.unions, program = reach, unions, body.program
        self.trips = 1 if reach.trips is None else reach.trips
        self.sizes = dict(zip(body.inputs, map(program.size, program.sources), strict=True))
        self.starts = dict(zip(reach.inputs, np.cumsum([0, *map(prod, inputs)]), strict=False))
        self.total, self.width = sum(map(prod, inputs)), sum(self.sizes.values())
        self.sinks = dict(zip(body.outputs, matrices, strict=True))
        self.carried = [i for i in body.inputs if 0 <= i - reach.fixed < reach.carried]
        positions = np.repeat(body.inputs, list(self.sizes.values()))
        self.state = np.flatnonzero(np.isin(positions, self.carried))

    def _sink(self, position: int, size: int) -> Links:
        matrix = self.sinks.get(position)
        return _zeros(size, self.width) if matrix is None else matrix

    def _given(self, *, state: bool) -> Links:
        """What the body's inputs read from outside: the first state, or the rest on every trip."""
        rows, columns, offset = [np.zeros(0, int)], [np.zeros(0, int)], 0
        for position, size in self.sizes.items():
            if position in self.starts and (position in self.carried) == state:
                trip, entry = np.indices((1 if state else self.trips, size)).reshape(2, -1)
                sliced = position >= self.reach.fixed + self.reach.carried
                layer = self.trips - 1 - trip if self.reach.reverse else trip
                rows.append(trip * self.width + offset + entry)
                columns.append(self.starts[position] + entry + sliced * layer * size)
            offset += size
        shape = (1 if state else self.trips) * self.width, self.total
        return links((np.concatenate(rows), np.concatenate(columns)), shape)

    def _each_trip(self, matrix: Links, rows: Links, delay: int = 0) -> Links:
        """`matrix` times each trip's block of `rows`, put `delay` trips later."""
        self.unions.spend(self.trips * matrix.nnz)
        shift = sparse.eye_array(self.trips, k=-delay, dtype=bool)
        return self.unions.product(sparse.kron(shift, matrix, "csr").astype(bool), rows)

    def _states(self, given: Links) -> tuple[Links, Links]:
        """The state before each trip, and after the last."""
        size, first = len(self.state), self._given(state=True)[self.state]
        parts = [self._sink(i - self.reach.fixed, self.sizes[i]) for i in self.carried]
        update = sparse.vstack([_zeros(0, self.width), *parts], "csr")
        power = update[:, self.state]
        after = self._each_trip(update, given)
        start = self.unions.product(power, first)
        after += sparse.vstack([start, _zeros((self.trips - 1) * size, self.total)], "csr")
        if self.reach.trips is None:
            after, count = after + first, -1
            while after.nnz != count:
                count, after = after.nnz, after + self.unions.product(power, after)
                power = power + self.unions.product(power, power)
            return after, after
        delay = 1
        while delay < self.trips and power.nnz:
            after, delay = after + self._each_trip(power, after, delay), 2 * delay
            power = self.unions.product(power, power) if delay < self.trips else power
        last = (self.trips - 1) * size
        return sparse.vstack([first, after[:last]], "csr"), after[last:]

    def outputs(self, shapes: Sequence[Shape]) -> list[Links]:
        given = self._given(state=False)
        before, last = self._states(given)
        ends = np.cumsum([0, *(self.sizes[i] for i in self.carried)])
        matrices = []
        for position, shape in zip(self.reach.outputs, shapes, strict=True):
            if position < self.reach.carried:
                place = self.carried.index(position + self.reach.fixed)
                matrices.append(last[ends[place] : ends[place + 1]])
                continue
            sink = self._sink(position, prod(shape) // self.trips)
            rows = self._each_trip(sink, given) + self._each_trip(sink[:, self.state], before)
            order = np.arange(prod(shape)).reshape(self.trips, -1)
            matrices.append(rows[order[::-1].ravel()] if self.reach.reverse else rows)
        return matrices
