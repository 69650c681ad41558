"""The tracer's side of `core/tracing.py`: Derivant's own calls inside a trace."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from derivant._backends.chunk_loop import ChunkLoop
from derivant._backends.staging import Caution
from derivant._backends.torch.capture.terms import kernels
from derivant._backends.torch.capture.terms.loops import Sizes, loop_terms
from derivant._backends.torch.capture.terms.tracer import Tracer
from derivant._backends.torch.core import chunk_loops, internals, tracing
from derivant._backends.torch.core.calls import mapped
from derivant._backends.torch.core.tensors import spec_of
from derivant._ir.specs import Shape
from derivant._ir.terms import Expression
from derivant._util.state.reads import CannotKeep


class OwnCalls:
    def __init__(self, tracer: Tracer, caution: Caution) -> None:
        self._tracer, self._caution = tracer, caution

    def note_operators(self, *request: Any) -> None:
        if self._tracer.notes is not None:
            with internals.no_modes():
                self._tracer.notes.operators(*request)

    def is_hearing(self) -> bool:
        return self._tracer.is_hearing()

    def paused(self) -> AbstractContextManager[Any]:
        return self._tracer.paused()

    def is_fixed(self, tensors: Sequence[Tensor]) -> bool:
        with internals.no_modes():
            return self._tracer.is_fixed(tensors)

    def _read(self, value: Any) -> Any:
        with internals.no_modes():
            return mapped(self._tracer.read, value)

    def assume(self, condition: Tensor, outcome: bool) -> None:
        if internals.in_functorch():
            condition = (condition if outcome else ~condition).logical_not()
            with internals.outside_transforms():
                return self.assume(internals.unwrapped(condition).any(), False)
        if not self.is_fixed([condition]):
            self._tracer.effects.append(kernels.assumption(self._read(condition), outcome))

    def tries_fast_routes(self) -> bool:
        return self._caution is not Caution.SAFE

    def accepts(self, sound: Tensor) -> bool:
        is_trusted = self._caution is Caution.TRUSTING and not self.is_fixed([sound])
        if not self.tries_fast_routes() or not (is_trusted or tracing.peek(sound)):
            return False
        self.assume(sound, True)
        return True

    def whole(self, function: Callable[..., Tensor], args: Sequence[Any]) -> Tensor:
        given = self._read(args)
        with self.paused():
            result = function(*args)
        with internals.no_modes():
            name, spec = function.__name__.strip("_"), spec_of(result)
            term = kernels.applied(name, function, given, spec, compiles=False, forward=False)
            self._tracer.aliases.define(result, term)
        return result

    def loop(
        self, loop: ChunkLoop, operands: Sequence[Tensor], totals: Sequence[Tensor]
    ) -> list[Tensor]:
        (before, given), bodies = self._read((totals, operands)), dict[Sizes, Expression]()
        for starts, sizes in loop.chunks():
            if sizes not in bodies:
                bodies[sizes] = self._body(loop, operands, starts, sizes)
        with self.paused():
            results = chunk_loops.chunk_loop(loop, operands, totals, None, None)
        terms = loop_terms(loop, bodies, before, given, self._tracer.device)
        with internals.no_modes():
            for total, term in zip(results, terms, strict=True):
                self._tracer.aliases.write(self._tracer.aliases.find(total), term)
        return results

    def _body(
        self, loop: ChunkLoop, operands: Sequence[Tensor], starts: Sizes, sizes: Sizes
    ) -> Expression:
        tracer, effects = self._tracer, len(self._tracer.effects)
        with self.paused():
            windows = [x.clone() for x in chunk_loops.windows(loop, operands, starts, sizes)]
        with internals.no_modes():
            inputs = tracer.add_inputs(windows)
        outputs = self._read(list(loop.body(sizes, windows)))
        if len(tracer.effects) > effects:
            why = "a backward pass that is run in chunks draws, writes or tests values"
            raise CannotKeep(why, "give the operator a larger memory=")
        tracer.aliases.forget(inputs)
        return Expression(inputs, outputs)

    def within_budget(self, peak: float, budget: float, batch: int | None) -> None:
        if self._tracer.sizes is not None:
            self._tracer.sizes.budgets.append((peak, budget, batch))

    def reveal(self, shapes: Sequence[Shape]) -> None:
        if self._tracer.sizes is not None:
            with internals.no_modes():
                self._tracer.sizes.lose(shapes)
