"""Refusing, for `derivative`, the derivatives that PyTorch would silently take to be zero.

A trace shows where a gradient stops, but not whether the user meant it to. So a function with a
stop or a custom rule is run once more, as the operators run it, and they are asked.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from derivant._backends.staging import Flat, Guard, Orders, TraceOptions, unguarded
from derivant._backends.torch.capture.linearize import Run
from derivant._backends.torch.capture.recorder import Recorder
from derivant._backends.torch.capture.refusal import Refusal, refusing
from derivant._backends.torch.capture.terms.trials import example_of, outside_transforms
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.sandbox import Sandbox
from derivant._backends.torch.ops.elementary import Elementary
from derivant._ir.terms import Expression
from derivant._util.state.watch import pin


def guard(
    function: Flat,
    traced: Expression,
    like: Sequence[Tensor],
    orders: Orders,
    call: str,
    options: TraceOptions,
) -> Guard:
    variables = sorted({position for position, order in orders if order})
    may_lose = any(x.op == "stop" or (x.op == "call" and x.attr.custom) for x in traced.terms)
    if not variables or not may_lose:
        return unguarded
    with internals.at_top_level():
        copies = [example_of(x, tracked=True) for x in like]
        refusals = _refusals(function, copies, variables, call, options)
    if not refusals:
        return unguarded

    sources = [source for refusal in refusals for source in refusal.sources]
    nodes = [*autograd.walk(sources, 0), *(x for x in sources if x.is_leaf)]
    lost_inputs = [i for i, x in enumerate(copies) if autograd.reaches(nodes, [x])]
    if sum(order for _, order in orders) > 1 and not set(variables).isdisjoint(lost_inputs):
        raise refusals[0].error(call)
    constants = [term.attr for term in traced.terms if term.op == "constant"]
    lost_constants = [x for x in constants if autograd.reaches(nodes, [x])]
    for constant in lost_constants:
        pin(constant)
    why, fix, _ = refusals[0]

    def guarded(arrays: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Tensor]:
        lost = [x for x in (*(arrays[i] for i in lost_inputs), *lost_constants) if x.requires_grad]
        if not lost or not torch.is_grad_enabled():
            return results
        return [refusing(call, [Refusal(why, fix, lost)], y) for y in results]

    return guarded


def _refusals(
    function: Flat,
    arrays: Sequence[Tensor],
    variables: Sequence[int],
    call: str,
    options: TraceOptions,
) -> list[Refusal]:
    """Where the gradient in the `variables` lacks a derivative. Raises if it is wrong itself."""
    sandbox = Sandbox(call, options.reached.items())

    def of_variables(values: Sequence[Tensor]) -> tuple[Sequence[Tensor], None]:
        given = dict(zip(variables, values, strict=True))
        with Elementary(), outside_transforms(options, sandbox):
            return function(*(given.get(i, x) for i, x in enumerate(arrays))), None

    with sandbox.entered(), sandbox.undoing_writes():
        run = Run.start(of_variables, [arrays[i] for i in variables], call, lambda _: Recorder())
        return run.refusals(run.recording())
