"""Chunk loops in PyTorch, whose backward pass recomputes one chunk at a time."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from derivant._backends.arrays import Tick
from derivant._backends.chunk_loop import MOST_UNROLLED, ChunkLoop
from derivant._backends.compiler import outside_compiler
from derivant._backends.torch.core import following, internals, tracing
from derivant._backends.torch.core.distributed import ProcessGroup
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.precision import full_precision
from derivant._util.errors import BadStateError
from derivant._util.heap import HeapTrimmer


def _window(tensor: Tensor, cuts: Iterable[tuple[int, int, int]]) -> Tensor:
    for axis, start, size in cuts:
        if size != tensor.shape[axis]:
            tensor = tensor.narrow(axis, start, size)
    return tensor


def _under(total: Tensor, starts: Sequence[int], piece: Tensor) -> Tensor:
    return _window(total, zip(range(total.ndim), starts, piece.shape, strict=True))


def add_at(total: Tensor, starts: Sequence[Any], piece: Tensor) -> Tensor:
    _under(total, starts, piece).add_(piece)
    return total


def windows(
    chunk_loop: ChunkLoop, operands: Sequence[Any], starts: Sequence[int], sizes: Sequence[int]
) -> list[Any]:
    return [
        x if x is None else _window(x, ((axis, starts[loop], sizes[loop]) for axis, loop in reads))
        for x, reads in zip(operands, chunk_loop.reads, strict=True)
    ]


def _run(
    chunk_loop: ChunkLoop, operands: Sequence[Tensor], totals: Sequence[Tensor], tick: Tick | None
) -> None:
    trim = HeapTrimmer()

    def body(sizes: tuple[int, ...], parts: Sequence[Tensor]) -> Sequence[Tensor]:
        trim()  # also when a checkpoint runs it again
        return chunk_loop.body(sizes, parts)

    for starts, sizes in chunk_loop.chunks():
        parts = windows(chunk_loop, operands, starts, sizes)
        pieces: Any
        if torch.is_grad_enabled() and not chunk_loop.pure:
            pieces = checkpoint(body, sizes, parts, use_reentrant=False)
        else:
            pieces = body(sizes, parts)
        for write, piece in zip(chunk_loop.writes, pieces, strict=True):
            add_at(totals[write.total], write.starts(starts), piece)
        del pieces, piece
        if tick is not None:
            tick()


def _unrolled(
    chunk_loop: ChunkLoop,
    operands: Sequence[Tensor],
    totals: Sequence[Tensor],
    tick: Tick | None = None,
) -> list[Tensor]:
    """With the graph of every chunk, and without writes in place, which `vmap` refuses.

    Operands are split and pieces joined once. The gradient of a window takes a whole array.
    """
    grids = [
        _split(chunk_loop, x, reads) for x, reads in zip(operands, chunk_loop.reads, strict=True)
    ]
    sums: list[dict[tuple[int, ...], Tensor]] = [{} for _ in chunk_loop.writes]
    for starts, sizes in chunk_loop.chunks():
        parts = [
            grid[tuple(starts[loop] for _, loop in reads)]
            for grid, reads in zip(grids, chunk_loop.reads, strict=True)
        ]
        pieces = chunk_loop.body(sizes, parts)
        for write, piece, placed in zip(chunk_loop.writes, pieces, sums, strict=True):
            place = tuple(write.starts(starts))
            placed[place] = placed[place] + piece if place in placed else piece
        if tick is not None:
            tick()
    totals = list(totals)
    for write, placed in zip(chunk_loop.writes, sums, strict=True):
        total, piece = totals[write.total], _joined(sorted(placed.items()), 0)
        ends = zip(min(placed), piece.shape, total.shape, strict=True)
        margins = [side for i, n, size in reversed(list(ends)) for side in (i, size - i - n)]
        padded = torch.constant_pad_nd(piece, margins) if any(margins) else piece
        totals[write.total] = (total + padded).to(total.dtype)
    return totals


def _split(
    chunk_loop: ChunkLoop, operand: Tensor, reads: Sequence[tuple[int, int]]
) -> dict[tuple[int, ...], Tensor]:
    """Its windows, by where they start in each loop that it is read along."""
    grid: dict[tuple[int, ...], Tensor] = {(): operand}
    for axis, loop in reads:
        size, chunk, _ = chunk_loop.loops[loop]
        grid = {
            (*starts, number * chunk): part
            for starts, whole in grid.items()
            for number, part in enumerate(whole.split(chunk, axis) if chunk < size else [whole])
        }
    return grid


def _joined(placed: Sequence[tuple[tuple[int, ...], Tensor]], axis: int) -> Tensor:
    """Pieces that tile a box, in the order of their starts, which agree before `axis`."""
    if len(placed) == 1:
        return placed[0][1]
    slabs = [_joined(list(some), axis + 1) for _, some in groupby(placed, lambda p: p[0][axis])]
    return slabs[0] if len(slabs) == 1 else torch.cat(slabs, axis)


def _run_shared(
    chunk_loop: ChunkLoop,
    operands: Sequence[Tensor],
    totals: Sequence[Tensor],
    tick: Any,
    device_group: ProcessGroup | None,
) -> None:
    if device_group is None:
        return _run(chunk_loop, operands, totals, tick)
    parts = list(map(torch.zeros_like, totals))
    _run(chunk_loop, operands, parts, tick)
    device_group.add_up(parts)
    for total, part in zip(totals, parts, strict=True):
        total.add_(part)


def chunk_loop(
    chunk_loop: ChunkLoop,
    operands: Sequence[Tensor],
    totals: Sequence[Tensor],
    tick: Tick | None,
    device_group: ProcessGroup | None,
) -> list[Tensor]:
    trace = tracing.enclosing()
    # Unrolled, a short loop is not computed again in the backward pass, and a compiler sees it.
    is_short = chunk_loop.trips <= (MOST_UNROLLED if chunk_loop.kept else 1)
    if internals.in_functorch() or (trace is not None and is_short):
        return _unrolled(chunk_loop, operands, totals)
    if trace is not None:
        return trace.loop(chunk_loop, operands, totals)
    if torch.is_grad_enabled() and device_group is None and following.is_followed(operands):
        # A second derivative keeps the values of all the chunks, so they would save no memory. In
        # one piece, the outer call can also prove that the samples stay apart, and chunk them.
        return _unrolled(chunk_loop.whole(), operands, totals)
    if torch.is_grad_enabled() and chunk_loop.kept:
        return _unrolled(chunk_loop, operands, totals, tick)
    if torch.is_grad_enabled() and not chunk_loop.pure:
        device_group = (
            None  # its gradient does not pass through its operands, so it could not be summed
        )
    chunk_loop = device_group.share(chunk_loop, totals) if device_group else chunk_loop
    if chunk_loop.pure and torch.is_grad_enabled() and any(x.requires_grad for x in operands):
        return list(_Recomputed.apply((chunk_loop, device_group), tick, *totals, *operands))
    _run_shared(chunk_loop, operands, totals, tick, device_group)
    return list(totals)


class _Recomputed(torch.autograd.Function):
    """A whole loop as one autograd node, which keeps only the operands."""

    @staticmethod
    def forward(ctx: Any, work: Any, tick: Tick | None, *tensors: Tensor) -> Any:
        ctx.chunk_loop, ctx.device_group = work
        count = len(tensors) - len(ctx.chunk_loop.reads)
        totals, operands = tensors[:count], tensors[count:]
        _run_shared(ctx.chunk_loop, operands, totals, tick, ctx.device_group)
        ctx.save_for_backward(*operands)
        ctx.mark_dirty(*totals)
        ctx.set_materialize_grads(False)
        return totals

    @staticmethod
    @outside_compiler
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        chunk_loop, operands = ctx.chunk_loop, ctx.saved_tensors
        wanted = ctx.needs_input_grad[-len(operands) :]
        sums = [torch.zeros_like(x) if w else None for x, w in zip(operands, wanted, strict=True)]
        if device_group := ctx.device_group:
            if torch.is_grad_enabled():
                problem = "a result that ranks have shared can be differentiated only once"
                raise BadStateError._at("backward", problem, "leave out devices=, or create_graph.")
            cotangents = tuple(u if u is None else u / device_group.size for u in cotangents)
            device_group.add_up(cotangents)
        trim = HeapTrimmer()
        with full_precision():
            for starts, sizes in chunk_loop.chunks():
                gradients = _chunk_gradients(
                    chunk_loop, operands, wanted, cotangents, starts, sizes
                )
                for window, gradient in zip(
                    windows(chunk_loop, sums, starts, sizes), gradients, strict=True
                ):
                    if gradient is not None:
                        window.add_(gradient)
                del gradients, gradient
                trim()
        if device_group:
            device_group.add_up(sums)
        return None, None, *cotangents, *sums


def is_chunk_loop(autograd_node: Any) -> bool:
    return autograd.function_of(autograd_node) is _Recomputed


def _chunk_gradients(
    chunk_loop: ChunkLoop,
    operands: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangents: Sequence[Tensor | None],
    starts: tuple[int, ...],
    sizes: tuple[int, ...],
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that an operand computed from another does not pass its gradient on twice.
        aliases = [x.view_as(x) for x in windows(chunk_loop, operands, starts, sizes)]
        pieces = chunk_loop.body(sizes, aliases)
    pairs = [
        (piece, _under(total, write.starts(starts), piece))
        for write, piece in zip(chunk_loop.writes, pieces, strict=True)
        if piece.requires_grad and (total := cotangents[write.total]) is not None
    ]
    inputs = {i: window for i, window in enumerate(aliases) if wanted[i]}
    if not pairs:
        return [None] * len(aliases)
    gradients = torch.autograd.grad(
        [piece for piece, _ in pairs],
        list(inputs.values()),
        [u if piece.is_complex() or not u.is_complex() else u.real for piece, u in pairs],
        create_graph=create_graph,
        allow_unused=True,
    )
    by_operand = dict(zip(inputs, gradients, strict=True))
    return [by_operand.get(i) for i in range(len(aliases))]
