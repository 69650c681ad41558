"""A chunk loop as one term, whose body is traced once for each size of chunk."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from derivant._backends.chunk_loop import ChunkLoop
from derivant._backends.staging import Flat
from derivant._backends.torch.capture.terms.kernels import Invocation
from derivant._backends.torch.capture.terms.listing import listing_of
from derivant._backends.torch.capture.terms.running import program
from derivant._backends.torch.core import chunk_loops
from derivant._ir.terms import Expression, NativeOp, Term, called, in_order

Sizes = tuple[int, ...]


class TracedLoop:
    """Its operands are those of the loop, and then all else that a body reads from outside."""

    def __init__(self, loop: ChunkLoop, bodies: dict[Sizes, Flat], outside: int) -> None:
        reads = (*loop.reads, *[()] * outside)
        self._loop = replace(loop, reads=reads, body=self._body, pure=True, kept=False, compiled={})
        self._bodies = bodies

    def _body(self, sizes: Sizes, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._bodies[sizes](*operands)

    def __call__(self, totals: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
        copies = [total.clone(memory_format=torch.contiguous_format) for total in totals]
        return chunk_loops.chunk_loop(self._loop, operands, copies, None, None)


def loop_terms(
    loop: ChunkLoop,
    bodies: dict[Sizes, Expression],
    totals: Sequence[Term],
    operands: Sequence[Term],
    device: torch.device,
) -> list[Term]:
    """The new totals. A body's inputs are its windows, and it may read any older term."""
    outside = list(dict.fromkeys(term for body in bodies.values() for term in _outside(body)))
    programs = {}
    for sizes, body in bodies.items():
        closed = body.with_inputs([[term] for term in outside], [x.spec for x in outside])
        programs[sizes] = program(listing_of(closed, device, separate=False))
    given: Any = (list(totals), [*operands, *outside]), {}
    kernel = Invocation.of(
        TracedLoop(loop, programs, len(outside)), given, single=False, compiles=False
    )
    native = NativeOp("chunk loop", object(), kernel, [x.spec for x in totals], forward=False)
    return called(native, [*totals, *operands, *outside])[1]


def _outside(body: Expression) -> list[Term]:
    """What it reads that was computed before it, or that may be rebound."""
    first = body.inputs[0].id

    def is_inside(term: Term) -> bool:
        # A call has several results, and cannot be an operand, so its picks stand for it.
        made = term.args[0] if term.op == "pick" else term
        return term.op == "number" or (made.id >= first and term.op != "constant")

    return [term for term in in_order(body.outputs, is_inside) if not is_inside(term)]
