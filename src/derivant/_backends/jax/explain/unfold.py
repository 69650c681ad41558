"""A tagged jaxpr as an `Execution`. The body of a loop is held once."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np

from derivant._backends.jax.core import internals, markers
from derivant._backends.jax.core.backend import CORE
from derivant._backends.jax.core.jaxprs import walk
from derivant._backends.jax.core.values import spec_of
from derivant._backends.jax.explain.tags import KINDS, Tagger, branch, is_librarys
from derivant._backends.jax.ops.primitive import call_of
from derivant._ir.execution import Execution, Op, Phase, Region, Value, summary
from derivant._ir.specs import Array, Spec
from derivant._util.source import Line

Operand = Value | None
"""`None` is a literal number."""
_FILLERS = ("broadcast_in_dim", "empty", "empty2")
_RECOMPUTED = "rematted_computation"


class _Place(NamedTuple):
    region: Region
    phase: Phase = "forward"
    times: int = 1
    evaluated: bool = False
    caller: Line | None = None
    """Inside a library's function, whose cached jaxpr remembers its first caller's lines."""


def _nbytes(aval: Any) -> int:
    return prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


class Unfolding:
    def __init__(self, execution: Execution, tagger: Tagger, names: Mapping[int, str]) -> None:
        """`names` are those of arrays that the function may close over, by identity."""
        self._execution, self._tagger, self._names = execution, tagger, names
        self._constants: dict[int, tuple[Array, Value]] = {}
        self._arrays: dict[Value, Array] = {}
        self._marked: dict[tuple[Region, str], Value] = {}

    def given(self, aval: Any, name: str, array: Array | None) -> Value:
        value = self._execution.value(spec_of(aval), _nbytes(aval), None, given=True)
        value.name = name
        if array is not None:
            self._show(value, array)
        return value

    def run(self, closed: Any, inputs: Sequence[Value], *, evaluated: bool) -> list[Operand]:
        return self._jaxpr(closed, inputs, _Place(self._execution.root, evaluated=evaluated))

    def _show(self, value: Value, array: Array) -> None:
        self._arrays[value] = array
        if value.spec.dtype not in ("float0", "token"):
            host = CORE.to_numpy(array) if isinstance(array, jax.Array) else np.asarray(array)
            value.numbers = summary(host)

    def _constant(self, aval: Any, array: Array, place: _Place) -> Value:
        if id(array) not in self._constants:
            name = self._names.get(id(array), "")
            value = self.given(aval, name, array if place.evaluated else None)
            value.label = self._tagger.labels.get(id(array), (None, ""))[1]
            self._constants[id(array)] = array, value
        return self._constants[id(array)][1]

    def _jaxpr(self, closed: Any, inputs: Sequence[Operand], place: _Place) -> list[Operand]:
        def given(var: Any, array: Array) -> Operand:
            if var.aval.shape or not internals.is_literal(var):
                return self._constant(var.aval, array, place)
            if not place.evaluated:
                return None
            number = Value(spec_of(var.aval), _NOWHERE)
            self._arrays[number] = array
            return number

        return walk(closed, inputs, lambda eqn, xs: self._equation(eqn, xs, place), given)

    def _equation(self, eqn: Any, operands: list[Operand], place: _Place) -> Sequence[Operand]:
        name, params = eqn.primitive.name, eqn.params
        region, phase, marker, after = place.region, place.phase, "", list[Any]()
        for entry in internals.scope_entries(eqn.source_info):
            if entry.name.startswith(markers.TAG):
                region, after = self._tagger.regions[int(entry.name[len(markers.TAG) :])], []
            elif entry.name.startswith(markers.LABEL):
                marker = entry.name
            elif entry.name == markers.BACKWARD:
                phase = "backward"
            elif entry.name == _RECOMPUTED and phase != "forward":
                phase = "recompute"
            elif region.kind != "root":
                after.append(entry)
        own = region is not place.region and region.kind == KINDS.get(name)
        place = place._replace(region=self._tagger.within(region, after), phase=phase)
        if marker and name == "copy":
            self._mark(operands[0], region, marker, phase)
            return operands
        if name == "clamp" and region.kind == "cond":
            return operands[1:2]  # the tagger's own `switch` added it
        if name in KINDS and not own:
            inner = place.region.new(KINDS[name], KINDS[name], self._line(eqn, place))
            place = place._replace(region=inner)

        body = internals.called(eqn) or params.get("call_jaxpr")
        if body is not None and len(internals.opened(body)[0].invars) == len(operands):
            if name not in KINDS:
                caller = self._line(eqn, place) if is_librarys(body) else None
                place = place._replace(caller=caller)
            return self._jaxpr(body, operands, place)
        inside = place._replace(evaluated=False)
        if name == "scan":
            results = self._scan(eqn, operands, inside)
        elif name == "while":
            results = self._while(eqn, operands, inside)
        elif name == "cond":
            results = self._cond(eqn, operands, inside)
        else:
            op = self._op(name, eqn, operands, place)
            op.flops = call_of(eqn).flops * place.times
            results = op.outputs = [self._new(var.aval, op, place.times) for var in eqn.outvars]
        if place.evaluated and results:
            arrays = [self._arrays[x] for x in operands if x is not None]
            for value, array in zip(results, internals.bind_equation(eqn, arrays), strict=True):
                self._show(value, array)
        return results

    def _mark(self, value: Operand, region: Region, marker: str, phase: Phase) -> None:
        if not _is_held(value) or value is None:
            return
        if phase == "forward":
            self._marked[region, marker] = value
            if label := markers.label_in(marker):
                value.label, value.origin.label = label, value.origin.label or label
        elif phase == "backward" and (primal := self._marked.get((region, marker))):
            primal.adjoint = value

    def _line(self, eqn: Any, place: _Place) -> Line | None:
        known = next((r.line for r in place.region.lineage() if r.line), None)
        if place.region.kind == "op":
            return known
        if place.caller:
            return place.caller
        line = internals.users_line(eqn)
        return known if line in (None, self._tagger.home) else line

    def _op(self, name: str, eqn: Any, operands: Iterable[Operand], place: _Place) -> Op:
        inputs = [x for x in operands if x is not None and _is_held(x)]
        return self._execution.op(name, place.region, self._line(eqn, place), place.phase, inputs)

    def _new(self, aval: Any, maker: Op | None, times: int) -> Value:
        value = self._execution.value(spec_of(aval), _nbytes(aval), maker)
        value.buffer.times = times
        return value

    def _hold(self, values: Iterable[Operand], index: int) -> None:
        self._execution.holds += [(x.buffer, index) for x in values if x and _is_held(x)]

    def _carried(self, variables: Any, starts: Sequence[Operand], place: _Place) -> list[Value]:
        self._hold(starts, len(self._execution.ops))
        carried = [self._new(var.aval, None, place.times) for var in variables]
        for value, start in zip(carried, starts, strict=True):
            value.stands_for, value.buffer.loop = start, place.region
        return carried

    def _left(self, eqn: Any, aval: Any, last: Operand, times: int, place: _Place) -> Value:
        """What a loop leaves behind, made from `last`."""
        if last is None or last.origin.maker is None:
            op = self._op("copy", eqn, [last], place)
            op.outputs = [value := self._new(aval, op, times)]
        else:
            value = self._new(aval, last.origin.maker, times)
            value.stands_for, value.label = last, last.label
        value.buffer.born = len(self._execution.ops) - 1
        return value

    def _scan(self, eqn: Any, operands: list[Operand], outer: _Place) -> list[Value]:
        (fixed, count), length = internals.scan_counts(eqn.params), eqn.params["length"]
        outer.region.times, start = length, len(self._execution.ops)
        place, body = outer._replace(times=outer.times * length), eqn.params["jaxpr"]
        variables = internals.opened(body)[0].invars[fixed:]
        carried = self._carried(variables[:count], operands[fixed : fixed + count], place)
        slices = [
            None if xs is None else Value(spec_of(var.aval), xs.buffer, xs.maker, xs)
            for var, xs in zip(variables[count:], operands[fixed + count :], strict=True)
        ]
        ends = self._jaxpr(body, [*operands[:fixed], *carried, *slices], place)
        following = dict(zip(carried, ends, strict=False))
        results = []
        for position, (var, end) in enumerate(zip(eqn.outvars, ends, strict=True)):
            made = following.get(end, end) if end is not None and position >= count else end
            results.append(value := self._left(eqn, var.aval, made, outer.times, place))
            if position >= count:
                value.buffer.born, value.buffer.source = start, end.buffer if end else None
        self._hold([*operands[:fixed], *slices, *ends, *results], len(self._execution.ops) - 1)
        return results

    def _while(self, eqn: Any, operands: list[Operand], place: _Place) -> list[Value]:
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]
        carried = self._carried(eqn.outvars, operands[second:], place)
        self._jaxpr(eqn.params["cond_jaxpr"], [*operands[:first], *carried], place)
        ends = self._jaxpr(eqn.params["body_jaxpr"], [*operands[first:second], *carried], place)
        pairs = zip(eqn.outvars, ends, strict=True)
        results = [self._left(eqn, var.aval, end, place.times, place) for var, end in pairs]
        self._hold([*operands[:second], *ends], len(self._execution.ops) - 1)
        return results

    def _cond(self, eqn: Any, operands: list[Operand], place: _Place) -> list[Value]:
        outcomes = []
        for number, body in enumerate(eqn.params["branches"]):
            inside = place._replace(region=branch(place.region, number))
            outcomes.append(ends := self._jaxpr(body, operands[1:], inside))
            self._hold(ends, len(self._execution.ops) - 1)
        op = self._op("cond", eqn, [operands[0], *(y for ends in outcomes for y in ends)], place)
        op.merges = True
        op.outputs = results = [self._new(var.aval, op, place.times) for var in eqn.outvars]
        for value, *ends in zip(results, *outcomes, strict=True):
            made = (y for y in ends if y and y.maker and y.maker.name not in _FILLERS)
            value.buffer.source = next((y.buffer for y in made), None)
        return results


_NOWHERE = Execution().value(Spec((), "float32"), 0, None, given=True).buffer
"""Where literal numbers live, when their values are wanted."""


def _is_held(value: Operand) -> bool:
    return value is not None and value.buffer is not _NOWHERE
