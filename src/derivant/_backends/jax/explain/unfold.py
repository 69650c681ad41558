"""A tagged jaxpr as an `Execution`. The body of a loop is held once."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, TypeGuard

import jax
import numpy as np

from derivant._backends.jax.core import internals, markers
from derivant._backends.jax.core.backend import CORE
from derivant._backends.jax.core.jaxprs import walk
from derivant._backends.jax.core.values import spec_of
from derivant._backends.jax.explain.tags import CONTROL_KINDS, Tagger, branch_region, is_jaxs_own
from derivant._backends.jax.ops.primitive import call_of
from derivant._ir.execution import BACKWARD, Buffer, Execution, Op, Phase, Region, Value, summary
from derivant._ir.specs import Array
from derivant._util.source import Line

_ValueOrLiteral = Value | None
"""`None` is a literal number."""
_LITERALS = Buffer(0, 0, given=True)
"""If numbers are to be shown, each literal needs a value. They all share this buffer."""
_FILLERS = ("broadcast_in_dim", "empty", "empty2")
"""With these, JAX gives one branch of a `cond` stand-ins for the residuals of the others."""
_RECOMPUTED = "rematted_computation"
"""The scope that JAX puts round what a checkpoint computes again."""


class _Context(NamedTuple):
    """Where an equation is being read."""

    region: Region
    phase: Phase = "forward"
    times: int = 1
    """How often the enclosing scans run it for one backward pass."""
    runs: int = 1
    """How often they run it in all."""
    evaluated: bool = False
    """Whether it is also run, to show its numbers."""
    caller: Line | None = None
    """The line to use inside a function of JAX's, whose cached jaxpr has its first caller's."""


class _Marks(NamedTuple):
    """What an equation's name stack says about it."""

    region: Region
    """That of its last tag."""
    scopes: list[Any]
    """The entries after that tag."""
    phase: Phase
    label: str
    """The marker of a label, if it has one."""


def _nbytes(aval: Any) -> int:
    return prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


class Unfolding:
    def __init__(self, execution: Execution, tagger: Tagger, names: Mapping[int, str]) -> None:
        """`names` are those of arrays that the function may close over, by identity."""
        self._execution, self._tagger, self._names = execution, tagger, names
        self._constants: dict[int, tuple[Array, Value]] = {}
        """By identity. The array is kept alive, so that no other gets its id."""
        self._arrays: dict[Value, Array] = {}
        """The entries of each value, if numbers are to be shown."""
        self._labelled: dict[tuple[Region, str], Value] = {}
        """By region and marker."""
        self.donated: list[Value] = []
        """The arguments whose memory a jitted step may use for its results."""

    def given(self, aval: Any, name: str, array: Array | None) -> Value:
        value = self._execution.value(spec_of(aval), _nbytes(aval), None, given=True)
        value.name = name
        if array is not None:
            self._show(value, array)
        return value

    def run(
        self, closed: Any, inputs: Sequence[Value], *, evaluated: bool, unmarked: Phase
    ) -> list[_ValueOrLiteral]:
        """`unmarked` is the phase of what lies outside the passes that are marked."""
        context = _Context(self._execution.root, unmarked, evaluated=evaluated)
        return self._jaxpr(closed, inputs, context)

    def _show(self, value: Value, array: Array) -> None:
        self._arrays[value] = array
        if value.spec.dtype not in ("float0", "token"):
            host = CORE.to_numpy(array) if isinstance(array, jax.Array) else np.asarray(array)
            value.numbers = summary(host)

    def _constant(self, aval: Any, array: Array, context: _Context) -> Value:
        if id(array) not in self._constants:
            name = self._names.get(id(array), "")
            value = self.given(aval, name, array if context.evaluated else None)
            for label in self._tagger.labels_of_constant(array):
                value.add_label(label)
            self._constants[id(array)] = array, value
        _, value = self._constants[id(array)]
        return value

    def _jaxpr(
        self, closed: Any, inputs: Sequence[_ValueOrLiteral], context: _Context
    ) -> list[_ValueOrLiteral]:
        def given(var: Any, array: Array) -> _ValueOrLiteral:
            if var.aval.shape or not internals.is_literal(var):
                return self._constant(var.aval, array, context)
            if not context.evaluated:
                return None
            number = Value(spec_of(var.aval), _LITERALS)
            self._arrays[number] = array
            return number

        return walk(closed, inputs, lambda eqn, xs: self._equation(eqn, xs, context), given)

    def _marks(self, eqn: Any, context: _Context) -> _Marks:
        region, phase, label = context.region, context.phase, ""
        scopes: list[Any] = []
        for entry in internals.scope_entries(eqn.source_info):
            if entry.name.startswith(markers.TAG):
                region = self._tagger.regions[int(entry.name.removeprefix(markers.TAG))]
                scopes = []
                if not context.region.is_differentiated and context.region.kind == "scan":
                    _move_into(context.region, region)
            elif entry.name.startswith(markers.LABEL):
                label = entry.name
            elif entry.name == markers.BACKWARD:
                phase = "backward"
            elif entry.name == markers.FORWARD:
                phase = "forward" if phase == "update" else phase
            elif entry.name == _RECOMPUTED and phase in BACKWARD:
                phase = "recompute"
            elif region.kind != "root" and region.is_differentiated:
                scopes.append(entry)
        return _Marks(region, scopes, phase, label)

    def _equation(
        self, eqn: Any, operands: list[_ValueOrLiteral], context: _Context
    ) -> Sequence[_ValueOrLiteral]:
        name, marks = eqn.primitive.name, self._marks(eqn, context)
        kind = CONTROL_KINDS.get(name)
        has_own_tag = marks.region is not context.region and marks.region.kind == kind
        region = self._tagger.within(marks.region, marks.scopes)
        context = context._replace(region=region, phase=marks.phase)
        if name == "copy" and markers.RESIDUAL in internals.scopes(eqn):
            if _is_array(operands[0]):
                operands[0].buffer.saved = True
            return operands
        if marks.label and name == "copy":
            self._apply_label(operands[0], marks)
            return operands
        if name == "clamp" and marks.region.kind == "cond":
            _, index, _ = operands  # the tagger's own `switch` added this clamp
            return [index]
        if kind is not None and not has_own_tag:
            context = context._replace(region=region.new(kind, kind, self._line(eqn, context)))
            context.region.is_differentiated = context.phase != "update"
        if context.phase == "update":
            flags = zip(operands, eqn.params.get("donated_invars", ()), strict=False)
            self.donated += [x for x, is_donated in flags if is_donated and x and x.buffer.given]

        body = internals.called(eqn) or eqn.params.get("call_jaxpr")
        if body is not None and len(internals.opened(body)[0].invars) == len(operands):
            if kind is None:
                caller = self._line(eqn, context) if is_jaxs_own(body) else None
                context = context._replace(caller=caller)
            return self._jaxpr(body, operands, context)
        inside = context._replace(evaluated=False)
        if name == "scan":
            results = self._scan(eqn, operands, inside)
        elif name == "while":
            results = self._while(eqn, operands, inside)
        elif name == "cond":
            results = self._cond(eqn, operands, inside)
        else:
            op = self._op(name, eqn, operands, context)
            op.flops = call_of(eqn).flops * context.runs
            op.outputs = results = [self._new(var.aval, op, context.times) for var in eqn.outvars]
        if context.evaluated and results:
            arrays = [self._arrays[x] for x in operands if x is not None]
            for value, array in zip(results, internals.bind_equation(eqn, arrays), strict=True):
                self._show(value, array)
        return results

    def _apply_label(self, value: _ValueOrLiteral, marks: _Marks) -> None:
        """A label is a marked copy. Its transpose has the same marks, and copies the adjoint."""
        if not _is_array(value):
            return
        key = marks.region, marks.label
        if marks.phase == "forward":
            self._labelled[key] = value
            if label := markers.label_in(marks.label):
                value.add_label(label)
                value.origin.add_label(label)
        elif marks.phase == "backward" and key in self._labelled:
            self._labelled[key].adjoint = value

    def _line(self, eqn: Any, context: _Context) -> Line | None:
        enclosing = next((r.line for r in context.region.lineage() if r.line), None)
        if context.region.kind == "op":
            return enclosing
        if context.caller:
            return context.caller
        line = internals.users_line(eqn)
        return enclosing if line in (None, self._tagger.call_line) else line

    def _op(
        self, name: str, eqn: Any, operands: Iterable[_ValueOrLiteral], context: _Context
    ) -> Op:
        inputs = [x for x in operands if _is_array(x)]
        return self._execution.op(
            name, context.region, self._line(eqn, context), context.phase, inputs
        )

    def _new(self, aval: Any, maker: Op | None, times: int) -> Value:
        value = self._execution.value(spec_of(aval), _nbytes(aval), maker)
        value.buffer.times = times
        return value

    def _hold(self, values: Iterable[_ValueOrLiteral], index: int) -> None:
        self._execution.holds += [(x.buffer, index) for x in values if _is_array(x)]

    def _hold_until_last_op(self, values: Iterable[_ValueOrLiteral]) -> None:
        self._hold(values, len(self._execution.ops) - 1)

    def _carried(
        self, variables: Any, starts: Sequence[_ValueOrLiteral], context: _Context
    ) -> list[Value]:
        """The values of a loop's carry, as its body reads them."""
        self._hold(starts, len(self._execution.ops))
        carried = [self._new(var.aval, None, context.times) for var in variables]
        for value, start in zip(carried, starts, strict=True):
            value.stands_for = start
            value.buffer.loop = context.region
        return carried

    def _loop_result(
        self, eqn: Any, aval: Any, last: _ValueOrLiteral, times: int, context: _Context
    ) -> Value:
        """A result of the whole loop, made from the value `last` of its body."""
        if last is None or last.origin.maker is None:
            op = self._op("copy", eqn, [last], context)
            value = self._new(aval, op, times)
            op.outputs = [value]
        else:
            value = self._new(aval, last.origin.maker, times)
            value.stands_for, value.label = last, last.label
        value.buffer.born = len(self._execution.ops) - 1
        return value

    def _scan(self, eqn: Any, operands: list[_ValueOrLiteral], outer: _Context) -> list[Value]:
        const_count, carry_count = internals.scan_counts(eqn.params)
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        outer.region.times = length
        # A step's own loop saves nothing from one pass for the next.
        context = outer._replace(runs=outer.runs * length)
        if outer.region.is_differentiated:
            context = context._replace(times=outer.times * length)
        first_op = len(self._execution.ops)

        consts, rest = operands[:const_count], operands[const_count:]
        variables = internals.opened(body)[0].invars[const_count:]
        carried = self._carried(variables[:carry_count], rest[:carry_count], context)
        slices = [
            None if xs is None else Value(spec_of(var.aval), xs.buffer, xs.maker, stands_for=xs)
            for var, xs in zip(variables[carry_count:], rest[carry_count:], strict=True)
        ]
        ends = self._jaxpr(body, [*consts, *carried, *slices], context)

        next_carry = dict(zip(carried, ends[:carry_count], strict=True))
        results = []
        for position, (var, end) in enumerate(zip(eqn.outvars, ends, strict=True)):
            if position < carry_count:
                result = self._loop_result(eqn, var.aval, end, outer.times, context)
            else:
                # A carry that is stacked is credited to the operation that computes the next one.
                credited = None if end is None else next_carry.get(end, end)
                result = self._loop_result(eqn, var.aval, credited, outer.times, context)
                result.buffer.born = first_op
                result.buffer.source = end.buffer if end else None
            results.append(result)
        self._hold_until_last_op([*consts, *slices, *ends, *results])
        return results

    def _while(self, eqn: Any, operands: list[_ValueOrLiteral], context: _Context) -> list[Value]:
        body_start = eqn.params["cond_nconsts"]
        carry_start = body_start + eqn.params["body_nconsts"]
        cond_consts, body_consts = operands[:body_start], operands[body_start:carry_start]
        carried = self._carried(eqn.outvars, operands[carry_start:], context)
        self._jaxpr(eqn.params["cond_jaxpr"], [*cond_consts, *carried], context)
        ends = self._jaxpr(eqn.params["body_jaxpr"], [*body_consts, *carried], context)
        results = [
            self._loop_result(eqn, var.aval, end, context.times, context)
            for var, end in zip(eqn.outvars, ends, strict=True)
        ]
        self._hold_until_last_op([*cond_consts, *body_consts, *ends])
        return results

    def _cond(self, eqn: Any, operands: list[_ValueOrLiteral], context: _Context) -> list[Value]:
        index, *arguments = operands
        outcomes = []
        for number, body in enumerate(eqn.params["branches"]):
            inside = context._replace(region=branch_region(context.region, number))
            ends = self._jaxpr(body, arguments, inside)
            outcomes.append(ends)
            self._hold_until_last_op(ends)
        op = self._op("cond", eqn, [index, *(y for ends in outcomes for y in ends)], context)
        op.merges = True
        op.outputs = results = [self._new(var.aval, op, context.times) for var in eqn.outvars]
        for value, *alternatives in zip(results, *outcomes, strict=True):
            computed = (y for y in alternatives if y and y.maker and y.maker.name not in _FILLERS)
            value.buffer.source = next((y.buffer for y in computed), None)
        return results


def _move_into(scan: Region, tagged: Region) -> None:
    """The tagger starts each pass at the root, though a step may run its passes in a scan."""
    *inner, _ = tagged.lineage()
    if inner[-1].is_differentiated:
        inner[-1].parent = scan


def _is_array(value: _ValueOrLiteral) -> TypeGuard[Value]:
    """Whether it takes memory, as a literal does not."""
    return value is not None and value.buffer is not _LITERALS
