"""Running a chunked job: its hoisted instructions once, and the rest in the back end's loop."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from derivant._backends.arrays import Arrays, Tick
from derivant._backends.chunk_loop import ChunkLoop, Loop, Write
from derivant._engine.jobs import Chunking
from derivant._engine.network import Label, extent
from derivant._engine.passes import Pull
from derivant._engine.schedule import Frame
from derivant._ir.graph import last_uses
from derivant._ir.specs import Array


class _Wiring(NamedTuple):
    inputs: tuple[int, ...]
    outputs: tuple[int]


class Executable:
    def __init__(self, xp: Arrays, chunking: Chunking) -> None:
        self._xp, self._summands = xp, chunking.job.summands
        self._labels: list[Label] = list(chunking.chunk)
        schedule = self._schedule = chunking.job.schedule(frozenset(self._labels))
        lines = [_Wiring(step.inputs, (i,)) for i, step in enumerate(schedule.instructions)]
        outside = [line for line in lines if not schedule.in_loop[line.outputs[0]]]
        inside = [line for line in lines if schedule.in_loop[line.outputs[0]]]

        # Summands that go to the same place are added to each other first.
        self._once: dict[Any, list[int]] = {}
        self._each: dict[Any, list[int]] = {}
        for position, (network, total, offsets) in enumerate(self._summands):
            looped = schedule.varies(schedule.results[position][0]) or any(
                label in chunking.chunk for index in network.indices for label in index
            )
            leads = [
                index[0] if index and index[0] in chunking.chunk else None
                for index in network.indices
            ]
            write = Write(
                total,
                offsets,
                tuple(None if lead is None else self._labels.index(lead) for lead in leads),
                tuple(
                    extent(index[1:]) if lead else 0
                    for lead, index in zip(leads, network.indices, strict=True)
                ),
            )
            place = write, tuple(map(extent, network.indices))
            (self._each if looped else self._once).setdefault(place, []).append(position)

        results = {schedule.results[i][0] for some in self._each.values() for i in some}
        read = results.union(*(line.inputs for line in inside))
        self._operands = sorted(value for value in read if not schedule.in_loop[value])
        kept = [*self._operands, *(value for value, _ in schedule.results)]
        self._outside = list(zip(outside, last_uses(outside, kept), strict=True))
        self._inside = list(zip(inside, last_uses(inside, results), strict=True))
        self._chunk_loop = ChunkLoop(
            tuple(Loop(label.size, chunking.chunk[label]) for label in self._labels),
            tuple(self._reads(value) for value in self._operands),
            tuple(write for write, _ in self._each),
            partial(self._body, None),
            chunking.job.pure,
            None if chunking.split is None else self._labels.index(chunking.split),
            chunking.kept,
        )

    @property
    def trips(self) -> int:
        return self._chunk_loop.trips if self._each else 0

    def __call__(
        self, slots: Sequence[Array], pull: Pull, totals: list[Array], tick: Tick | None
    ) -> list[Array]:
        frame = Frame(self._xp, slots, pull, {})
        values = self._run(self._outside, frame, {})
        for (write, _), positions in self._once.items():
            piece = self._piece(positions, frame, values)
            totals[write.total] = self._xp.add_at(totals[write.total], write.offsets, piece)
        if not self._each:
            return totals
        operands = [values[value] for value in self._operands]
        del values
        chunk_loop = self._chunk_loop
        if not chunk_loop.pure:
            chunk_loop = replace(chunk_loop, body=partial(self._body, pull))
        return self._xp.chunk_loop(chunk_loop, operands, totals, tick)

    def _reads(self, value: int) -> tuple[tuple[int, int], ...]:
        dims = enumerate(self._schedule.instructions[value].dims)
        return tuple((axis, self._labels.index(a)) for axis, a in dims if a and a in self._labels)

    def _body(self, pull: Pull, sizes: tuple[int, ...], operands: Sequence[Array]) -> list[Array]:
        frame = Frame(self._xp, (), pull, dict(zip(self._labels, sizes, strict=True)))
        values = self._run(self._inside, frame, dict(zip(self._operands, operands, strict=True)))
        return [self._piece(positions, frame, values) for positions in self._each.values()]

    def _run(
        self, lines: Sequence[tuple[_Wiring, set[int]]], frame: Frame, values: dict[int, Any]
    ) -> dict[int, Any]:
        for (inputs, (output,)), dead in lines:
            run = self._schedule.instructions[output].run
            values[output] = run(frame, *(values[value] for value in inputs))
            for value in dead:
                del values[value]
        return values

    def _piece(self, positions: Sequence[int], frame: Frame, values: dict[int, Any]) -> Array:
        total = None
        for position in positions:
            network = self._summands[position].network
            value, labels = self._schedule.results[position]
            dims = tuple(label for index in network.indices for label in index)
            piece = values[value]
            if labels != dims:
                piece = piece.reshape(frame.shape(tuple(a if a in labels else None for a in dims)))
                piece = self._xp.broadcast(piece, frame.shape(dims))
            piece = piece.reshape(tuple(prod(frame.shape(index)) for index in network.indices))
            # A summand that lacks a looped label comes up in each of its chunks, and is shared out.
            own = set(dims).union(*(factor.labels for factor in network.factors))
            share = prod(size / a.size for a, size in frame.chunk.items() if a not in own)
            scale = network.scale * share
            if scale != 1:
                piece = piece * (scale if scale.imag else scale.real)
            total = piece if total is None else total + piece
        return total
