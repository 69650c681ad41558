"""The backward passes and optimiser steps that `f` runs itself, which may make it a whole step."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from derivant._backends.explain import loss_in
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import tensors_within
from derivant._backends.torch.core.internals import autograd, hooks
from derivant._backends.torch.explain.ledger import Ledger
from derivant._backends.torch.explain.run import ExplainRun, UnforeseenStep, spec_or_none
from derivant._ir.dataflow import after_backward
from derivant._ir.execution import Execution


def can_be_differentiated(call: hooks.BackwardPass) -> bool:
    """Whether a later pass may go through this one, which is then a part of a forward pass."""
    if call.accumulates or not call.creates_graph:
        return False
    # `torch.func.grad` always creates a graph, even if nothing outside it is tracked.
    outputs = map(internals.unwrapped, tensors_within(call.outputs))
    return internals.reverse_transforms() != 1 or any(y.requires_grad for y in outputs)


class OwnPasses:
    def __init__(self, run: ExplainRun, execution: Execution, ledger: Ledger) -> None:
        self._run, self._execution, self._ledger = run, execution, ledger
        self._has_stepped = self._has_accumulated = False
        self._spent_nodes: set[int] | None = None
        """By sequence number, the nodes that `f` has finished with. `None` before any pass."""

    @property
    def have_begun(self) -> bool:
        """A pass that is refused, as one is for an argument that is not tracked, has not."""
        return self._has_stepped or bool(self._execution.backward_starts)

    def note_backward(self, call: hooks.BackwardPass) -> None:
        """One that keeps its graph and writes to no `.grad` is just a part of a loss."""
        if call.accumulates or not call.keeps_graph:
            if not self._run.may_train:
                raise UnforeseenStep
            self._has_accumulated |= call.accumulates
            # It stops at its inputs, and the copying of an argument saves nothing to be freed.
            intact = self._nodes_behind([*call.inputs, *self._run.argument_copies.values()])
            spent = self._nodes_behind(call.outputs) - intact
            self._spent_nodes = spent | (self._spent_nodes or set())
            if call.accumulates:
                self._run.tensors.keep_trained(self._run.parameters)

    def note_optimiser(self, optimiser: Any) -> None:
        if self._run.training is None or not self._run.may_train:
            raise UnforeseenStep
        self._has_stepped = True
        self._run.training.keep(optimiser)
        for group in optimiser.param_groups:
            self._run.tensors.keep_trained(group["params"])

    def make_a_step(self, result: Any) -> bool:
        """They do not if they only help to make the loss that `f` returns, as an attack does."""
        if self._has_stepped or self._spent_nodes is None:
            return self._has_stepped
        loss = loss_in(result, spec_or_none)
        if loss is None:
            return True
        if loss.requires_grad:
            return not self._spent_nodes.isdisjoint(self._nodes_behind([loss]))
        return self._has_accumulated or not self._only_help_to_make(loss)

    def _only_help_to_make(self, loss: Tensor) -> bool:
        """Whether it follows from the passes, and no input does.

        A step's arguments are not tracked, so a loss of those alone has no graph to show this.
        """
        derived = after_backward(self._execution)
        return self._ledger.read(loss).buffer in derived and not any(b.given for b in derived)

    def _nodes_behind(self, outputs: Sequence[Any]) -> set[int]:
        """Their sequence numbers. The leaves are kept too, as no mode sees TorchScript's."""
        numbers = set()
        for node in autograd.walk([y for y in outputs if isinstance(y, Tensor)], 0):
            if hasattr(node, "variable"):
                self._run.tensors.keep_leaf(node.variable)
            else:
                numbers.add(autograd.sequence_number(node))
        return numbers
