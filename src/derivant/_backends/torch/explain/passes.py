"""The backward passes and optimiser steps that `f` runs itself, which may make it a whole step."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from derivant._backends.explain import loss_in
from derivant._backends.torch.core.internals import autograd, hooks
from derivant._backends.torch.explain.run import ExplainRun, Unguarded, spec_or_none


class OwnPasses:
    def __init__(self, run: ExplainRun) -> None:
        self._run = run
        self._has_stepped = False
        self._spent_nodes: set[int] | None = None
        """By sequence number, the nodes that `f` has finished with. `None` before any pass."""

    @property
    def have_begun(self) -> bool:
        return self._has_stepped or self._spent_nodes is not None

    def note_backward(self, call: hooks.BackwardPass) -> None:
        """One that keeps its graph and writes to no `.grad` is just a part of a loss."""
        if call.accumulates or not call.keeps_graph:
            if self._run.training is None:
                raise Unguarded
            self._spent_nodes = self._nodes_behind(call.outputs) | (self._spent_nodes or set())

    def note_optimiser(self, optimiser: Any) -> None:
        if self._run.training is None:
            raise Unguarded
        self._has_stepped = True
        self._run.training.keep(optimiser)

    def make_a_step(self, result: Any) -> bool:
        """They do not if they only help to make the loss that `f` returns, as an attack does."""
        if self._has_stepped or self._spent_nodes is None:
            return self._has_stepped
        loss = loss_in(result, spec_or_none)
        if loss is None or not loss.requires_grad:
            return True
        return not self._spent_nodes.isdisjoint(self._nodes_behind([loss]))

    def _nodes_behind(self, outputs: Sequence[Any]) -> set[int]:
        """Their sequence numbers. The leaves are kept too, as no mode sees TorchScript's."""
        numbers = set()
        for node in autograd.walk([y for y in outputs if isinstance(y, Tensor)], 0):
            if hasattr(node, "variable"):
                self._run.tensors.keep_leaf(node.variable)
            else:
                numbers.add(autograd.sequence_number(node))
        return numbers
