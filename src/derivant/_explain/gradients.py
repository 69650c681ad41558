"""Which of its gradients a closed group shows: that of its input, not that of a parameter."""

from collections.abc import Iterator, Mapping

from derivant._explain.rows import Row
from derivant._ir.execution import Execution, Op, Value
from derivant._ir.specs import is_inexact


def find_input_gradients(execution: Execution, row_of: Mapping[Op | Value, Row]) -> None:
    """Sets each group's `input_gradient`. The rows must be numbered.

    An execution does not say whose gradient a value is. So it is the one that leaves the group's
    backward pass with the shape of the input or, since `vmap` moves axes, with its size.
    """
    gradients = _leaving_gradients(execution, row_of)
    for row, inputs in _entering_values(execution, row_of).items():
        leaving = gradients.get(row, [])[::-1]
        for x in sorted(inputs, key=lambda x: x.buffer.given):
            alike = [y for y in leaving if y.spec.shape == x.spec.shape]
            alike += [y for y in leaving if y.spec.size == x.spec.size and not x.buffer.given]
            if alike:
                row.input_gradient = alike[0]
                break


def _groups_around(row: Row, without: Row | None) -> Iterator[Row]:
    group = row.parent
    while group and not (without and group.number <= without.number < group.end):
        yield group
        group = group.parent


def _entering_values(
    execution: Execution, row_of: Mapping[Op | Value, Row]
) -> dict[Row, list[Value]]:
    """The floating results and plain arguments that each group reads from outside, in order."""
    entering: dict[Row, list[Value]] = {}
    for op in execution.forward:
        for x in op.inputs:
            maker = x.origin.maker
            if is_inexact(x.spec.dtype) and (maker or x.origin.name.isidentifier()):
                for group in _groups_around(row_of[op], row_of[maker] if maker else None):
                    entering.setdefault(group, []).append(x)
    return entering


def _leaving_gradients(
    execution: Execution, row_of: Mapping[Op | Value, Row]
) -> dict[Row, list[Value]]:
    """What each group's backward pass makes, and either hands on or does not read itself."""
    readers: dict[Value, list[Row | None]] = {}
    for op in execution.ops:
        for x in op.inputs:
            readers.setdefault(x.origin, []).append(row_of[op])
    leaving: dict[Row, list[Value]] = {}
    for op in execution.ops:
        for y in op.outputs if op.phase == "backward" else ():
            for reader in readers.get(y, [None]) if is_inexact(y.spec.dtype) else ():
                for group in _groups_around(row_of[op], reader):
                    leaving.setdefault(group, []).append(y)
    return leaving
