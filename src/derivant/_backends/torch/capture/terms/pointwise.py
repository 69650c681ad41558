"""Running a program of scalars on arrays."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from derivant._backends.staging import (
    Applies,
    Flat,
    SizeStudy,
    StagingBackend,
    TraceOptions,
    compiled_later,
)
from derivant._backends.torch.capture.terms.sizes.study import new_study
from derivant._backends.torch.capture.terms.trials import example_of
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.tensors import spec_of
from derivant._ir.terms import STORE, Expression, in_order
from derivant._util.cache import BoundedCache
from derivant._util.errors import warn_at_callers_line
from derivant._util.text import first_line

_MOST_SHAPES, _MOST_GENERAL = 64, 4


class _Mapped:
    def __init__(
        self,
        staging: StagingBackend,
        expression: Expression,
        like: Sequence[Tensor],
        count: int,
        call: str,
        native: bool,
    ) -> None:
        self._staging, self._count, self._call, self._native = staging, count, call, native
        self._scalar = staging.compiled(expression, like, native=False)
        natives = (term.attr for term in expression.terms if term.op == "call")
        self._unmappable = next((op.name for op in natives if op.facts.false_under_vmap), None)
        self._programs = BoundedCache[Hashable, Flat](_MOST_SHAPES)
        self._studies: dict[tuple[int, ...], SizeStudy] = {}
        self._general = deque[tuple[tuple[int, ...], Applies, Flat]](maxlen=_MOST_GENERAL)
        """Programs for many sizes. Like the studies, each is for points of certain ranks."""
        used = set(expression.terms)
        written = {x.args[0] for x in expression.effects if x.attr.name == STORE}
        self._others = [(x in used, x not in written) for x in expression.inputs[count:]]
        """For each input that is passed whole: whether it is used, and whether only read."""

    def __call__(self, *arrays: Tensor) -> Sequence[Tensor]:
        key = tuple(x.shape for x in arrays[: self._count])
        if not any(key):
            return self._scalar(*arrays)
        if (program := self._programs.get(key)) is None:
            ranks = tuple(map(len, key))
            general = (
                run
                for known, applies, run in list(self._general)
                if known == ranks and applies(arrays)
            )
            program = next(general, None) or self._program(arrays, ranks)
            self._programs.put(key, program)
        return program(*arrays)

    def _mapped(self, mapper: Callable[..., Flat], *arrays: Tensor) -> list[Tensor]:
        shape = torch.broadcast_tensors(*arrays[: self._count])[0].shape
        axes = tuple(0 if i < self._count and x.ndim else None for i, x in enumerate(arrays))
        pairs = zip(arrays, axes, strict=True)
        flat = [x if axis is None else x.expand(shape).flatten() for x, axis in pairs]
        if not shape.numel():
            ones = [
                x if axis is None else x.new_ones(()) for x, axis in zip(flat, axes, strict=True)
            ]
            return [y.expand(*shape, *y.shape).clone() for y in self._scalar(*ones)]
        return [y.reshape((*shape, *y.shape[1:])) for y in mapper(self._scalar, axes)(*flat)]

    def _program(self, arrays: Sequence[Tensor], ranks: tuple[int, ...]) -> Flat:
        if self._unmappable:
            return self._looping(f"vmap can get `{self._unmappable}` wrong")
        study = self._studies.setdefault(ranks, new_study())
        observer = study.observer(arrays, follows=True)
        try:
            expression = self._trace(arrays, observer)
        except RuntimeError as error:
            return self._looping(f"vmap fails: {first_line(error)}")
        if general := study.generalised(observer, expression, arrays, None, native=self._native):
            self._general.appendleft((ranks, *general))
            return general[1]
        run = self._staging.compiled(expression, arrays, native=self._native)
        if self._native and len(self._programs):
            return compiled_later(self._staging.compiled(expression, arrays, native=False), run)
        return run

    def _trace(self, arrays: Sequence[Tensor], observer: Any) -> Expression:
        """The other inputs are closed over, since a trace may write only to what is outside it."""
        with internals.at_top_level(), torch.inference_mode(False):
            others = [
                example_of(x, tracked=only_read) if is_used else x
                for x, (is_used, only_read) in zip(arrays[self._count :], self._others, strict=True)
            ]
        vmap = partial(torch.vmap, randomness="different")

        def batched(*points: Tensor) -> list[Tensor]:
            return self._mapped(vmap, *points, *others)

        options = TraceOptions(sizes=observer)
        expression = self._staging.trace(batched, arrays[: self._count], self._call, options)
        return expression.with_arrays(others, list(map(spec_of, others)))

    def _looping(self, reason: str) -> Flat:
        warn_at_callers_line(f"{self._call} loops over the points, because {reason}")
        return partial(self._mapped, _loop)


def _loop(function: Flat, axes: Sequence[int | None]) -> Flat:
    def run(*arrays: Tensor) -> list[Tensor]:
        pairs = list(zip(arrays, axes, strict=True))
        size = next(len(x) for x, axis in pairs if axis == 0)
        rows = [function(*(x if axis is None else x[i] for x, axis in pairs)) for i in range(size)]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    return run


def _broadcasting(function: Flat, expression: Expression, count: int) -> Flat:
    """Elementwise operations broadcast by themselves, but a result need not read every point."""
    points = set(expression.inputs[:count])
    if count == 1 and all(points <= set(in_order([y])) for y in expression.outputs):
        return function

    def run(*arrays: Tensor) -> list[Tensor]:
        shape = torch.broadcast_tensors(*arrays[:count])[0].shape
        return [y if y.shape == shape else y.expand(shape).clone() for y in function(*arrays)]

    return run


def _is_elementwise(expression: Expression) -> bool:
    """Whether it is all scalars, and gives the pointwise result when it is fed arrays."""
    others = ("call", "reshape", "broadcast", "transpose")
    return all(not term.spec.shape and term.op not in others for term in expression.terms)


def pointwise(
    staging: StagingBackend,
    expression: Expression,
    like: Sequence[Tensor],
    count: int,
    call: str,
    *,
    native: bool,
) -> Flat:
    if _is_elementwise(expression):
        return _broadcasting(staging.compiled(expression, like, native=native), expression, count)
    return _Mapped(staging, expression, like, count, call, native)
