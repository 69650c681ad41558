"""The backward pass on stacked cotangents, also after the user's own has freed the graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from derivant._backends.torch.capture.backward import Tape
from derivant._backends.torch.capture.refusal import Refusal, refusing
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.arrays import arrays_for
from derivant._backends.torch.core.internals import autograd
from derivant._ir.derivative import Derivative
from derivant._util.errors import BadStateError

_FREED = "a backward pass has freed the graph of f(x)"
_KEEP_THE_GRAPH = "use the operator before that pass, or give the pass retain_graph=True."


class Pull:
    """Autograd's own pass while its graph lasts, and after that the recording of it."""

    def __init__(
        self,
        tape: Tape,
        connected: bool,
        call: str,
        recorded: Callable[[], tuple[Derivative, Sequence[Tensor]]] | None,
    ) -> None:
        """`recorded` gives the recording and its slots, if those can stand in for the pass."""
        self._tape, self._connected, self._call, self._recorded = tape, connected, call, recorded
        self._is_freed = False

    def __call__(self, stacked: Sequence[Tensor]) -> Sequence[Tensor]:
        # A chunk that runs again for its gradient must take the steps that it took at first.
        is_for_gradient = torch.is_grad_enabled() and autograd.current_node() is not None
        if is_for_gradient or not self._is_freed:
            with naming_a_freed_graph(self._call):
                try:
                    return self._tape.pull(stacked, self._connected)
                except RuntimeError as error:
                    if is_for_gradient or self._recorded is None or not _met_a_freed_graph(error):
                        raise
            self._is_freed = True
        return self._replay(stacked)

    def _replay(self, stacked: Sequence[Tensor]) -> Sequence[Tensor]:
        assert self._recorded is not None
        (derivative, slots), tape = self._recorded(), self._tape
        xp, constants = arrays_for(tape.inputs), [slot.detach() for slot in slots]
        rows = tape.by_rows(lambda seeds: derivative.run(xp, constants, seeds), stacked)
        if not torch.is_grad_enabled():
            return rows
        sources = [x for x in (*tape.outputs, *slots) if x.requires_grad]
        refusal = Refusal(_FREED, _KEEP_THE_GRAPH, sources)
        with internals.outside_transforms():
            zero = refusing(self._call, [refusal], xp.full((), 0, "float32"))
        return [gradients + zero for gradients in rows]


def _met_a_freed_graph(error: RuntimeError) -> bool:
    return "backward through the graph a second time" in str(error)


@contextmanager
def naming_a_freed_graph(call: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _met_a_freed_graph(error):
            raise
        problem = f"{_FREED}, which this operator still needs"
        raise BadStateError._at(call, problem, _KEEP_THE_GRAPH) from error
