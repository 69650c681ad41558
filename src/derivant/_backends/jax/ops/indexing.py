"""Reshapes, slices, gathers and scatters: the primitives that only move entries."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import isnan
from typing import Any

import numpy as np
from jax import lax

from derivant._backends.jax.ops.table import FACTS, INDEX_MAP
from derivant._ir.axes import Labels, mixing_along, without_axes
from derivant._ir.operations import ALL, AnyCall, Facts
from derivant._ir.specs import Array, Shape, itemsize
from derivant._linear import constants
from derivant._linear.builder import Linear, NotLinearError, ProgramBuilder
from derivant._linear.rules import LinearCall
from derivant._linear.steps import Use


def _along(mixed: Callable[[AnyCall], Iterable[int]]) -> Callable[[AnyCall], list[Labels]]:
    """It keeps apart every axis but those, and any whose length it changes."""
    return lambda call: mixing_along(call.inputs, call.shape, mixed(call))


_ALONG_CUTS = _along(lambda call: ())


def _outside_axis(call: AnyCall) -> list[Labels]:
    """For operands and results that may have the axis `axis`, or lack it."""
    largest = max(call.arrays, key=lambda x: len(x.shape))
    return [without_axes(largest, x, [call["axis"]])[1] for x in call.arrays]


@FACTS.lowering("reshape", INDEX_MAP)
def _reshape(call: LinearCall) -> Linear:
    builder, order = call.builder, call["dimensions"]
    return builder.reshape(call.x if order is None else builder.permute(call.x, order), call.shape)


@FACTS.lowering("squeeze", INDEX_MAP)
def _squeeze(call: LinearCall) -> Linear:
    return call.builder.reshape(call.x, call.shape)


@FACTS.lowering("transpose", INDEX_MAP)
def _transpose(call: LinearCall) -> Linear:
    return call.builder.permute(call.x, call["permutation"])


@FACTS.lowering("broadcast_in_dim", INDEX_MAP)
def _broadcast(call: LinearCall) -> Linear:
    builder, axes = call.builder, call["broadcast_dimensions"]
    sizes = dict(zip(axes, call.x.shape, strict=True))
    ordered = builder.permute(call.x, sorted(range(len(axes)), key=axes.__getitem__))
    spaced = builder.reshape(ordered, tuple(sizes.get(axis, 1) for axis in range(len(call.shape))))
    return builder.broadcast(spaced, call.shape)


@FACTS.lowering("slice", INDEX_MAP, apart=_ALONG_CUTS)
def _slice(call: LinearCall) -> Linear | list[Linear]:
    x, starts, limits = call.x, call["start_indices"], call["limit_indices"]
    if any(stride != 1 for stride in call["strides"] or ()):
        cut = [axis for axis, size in enumerate(call.shape) if size != x.shape[axis]]

        def resize(arrays: Sequence[Array], shape: Shape) -> dict[str, Any]:
            ends = (limits[axis] if axis in cut else size for axis, size in enumerate(shape))
            return {"limit_indices": tuple(ends)}

        return call.native(resize)
    for axis, (start, size) in enumerate(zip(starts, call.shape, strict=True)):
        x = call.builder.slice(x, axis, start, size)
    return x


def _padded_axes(call: AnyCall) -> list[int]:
    return [axis for axis, amounts in enumerate(call["padding_config"]) if any(amounts)]


@FACTS.lowering("pad", INDEX_MAP, linear_in=ALL, drops=True, apart=_along(_padded_axes))
def _pad(call: LinearCall) -> Linear | list[Linear]:
    x, config = call.x, call["padding_config"]
    if isinstance(call.inputs[1], Linear):
        return call.native(axes=None)  # one value reaches every sample
    for (low, high, interior), size in zip(config, x.shape, strict=True):
        if interior or -min(low, 0) - min(high, 0) > size:
            return call.native()
    for axis, (low, high, _) in enumerate(config):
        x = call.builder.pad(x, axis, low, high)
    return x


@FACTS.lowering(
    "concatenate", INDEX_MAP, linear_in=ALL, apart=_along(lambda call: [call["dimension"]])
)
def _concatenate(call: LinearCall) -> Linear:
    return call.builder.concatenate(call.inputs, call["dimension"])


@FACTS.lowering("stack", INDEX_MAP, linear_in=ALL, apart=_outside_axis)
def _stack(call: LinearCall) -> Linear:
    return call.builder.stack(call.inputs, call["axis"])


@FACTS.lowering("split", INDEX_MAP, apart=_outside_axis)
def _split(call: LinearCall) -> list[Linear]:
    return call.builder.split(call.x, call["axis"], [int(size) for size in call["sizes"]])


@FACTS.lowering("unstack", INDEX_MAP, apart=_outside_axis)
def _unstack(call: LinearCall) -> list[Linear]:
    return call.builder.unstack(call.x, call["axis"])


@FACTS.lowering("dynamic_slice", INDEX_MAP, apart=_ALONG_CUTS)
def _dynamic_slice(call: LinearCall) -> list[Linear]:
    return call.native(lambda arrays, shape: {"slice_sizes": tuple(shape)})


FACTS.declare("dynamic_update_slice", INDEX_MAP, linear_in=((0, 1),), apart=_ALONG_CUTS)
FACTS.declare("tile", INDEX_MAP, apart=_ALONG_CUTS)
FACTS.declare("rev", INDEX_MAP, apart=_along(lambda call: call["dimensions"]))


def _indexing_axes(
    operand: Shape,
    indices: Shape,
    pieces: Shape,
    window_axes: Sequence[int],
    dropped: Sequence[int],
    indexed: Sequence[int],
    batching: Sequence[tuple[int, int]],
) -> tuple[Labels, Labels, Labels]:
    """Axis labels for the operand, the indices and the gathered or scattered pieces."""
    per_index = [("index", axis) for axis in range(len(indices) - 1)]
    whole: dict[int, Any] = {axis: per_index[index_axis] for axis, index_axis in batching}
    spanned = [axis for axis in range(len(operand)) if axis not in dropped and axis not in whole]
    windows: dict[int, Any] = {}
    for piece_axis, axis in zip(window_axes, spanned, strict=True):
        free = pieces[piece_axis] == operand[axis] and axis not in indexed
        windows[piece_axis] = whole[axis] = axis if free else None
    remaining = iter(per_index)
    return (
        tuple(whole.get(axis) for axis in range(len(operand))),
        (*per_index, None),
        tuple(windows[a] if a in windows else next(remaining) for a in range(len(pieces))),
    )


def _gather_axes(call: AnyCall) -> Sequence[Labels]:
    numbers = call["dimension_numbers"]
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    return _indexing_axes(
        call.inputs[0].shape,
        call.inputs[1].shape,
        call.shape,
        numbers.offset_dims,
        numbers.collapsed_slice_dims,
        numbers.start_index_map,
        list(batching),
    )


def _gather(call: LinearCall) -> list[Linear]:
    fill = call["fill_value"]
    if fill and not isnan(abs(fill)):  # a NaN stands for an index that is never out of bounds
        raise NotLinearError
    labels, sizes = _gather_axes(call)[0], call["slice_sizes"]

    def resize(arrays: Sequence[Array], shape: Shape) -> dict[str, Any]:
        axes = zip(labels, arrays[0].shape, sizes, strict=True)
        return {"slice_sizes": tuple(n if isinstance(a, int) else size for a, n, size in axes)}

    return call.native(resize)


def _tangent_of_gather(call: LinearCall) -> list[Linear]:
    """What it fills in is a constant, whose derivatives are zero."""
    return _gather(replace(call, op=replace(call.op, params=call.op.params | {"fill_value": 0})))


_GATHER = replace(INDEX_MAP, apart=_gather_axes, lowering=_gather)
_FILLING_GATHER = replace(_GATHER, drops=True, tangent_lowering=_tangent_of_gather)


@FACTS.by_arguments("gather")
def _gather_facts(op: Any) -> Facts:
    return _FILLING_GATHER if op.params["mode"] is lax.GatherScatterMode.FILL_OR_DROP else _GATHER


def _scatter_axes(call: AnyCall) -> Sequence[Labels]:
    numbers = call["dimension_numbers"]
    batching = zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    )
    operand, indices, updates = _indexing_axes(
        call.shape,
        call.inputs[1].shape,
        call.inputs[2].shape,
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        list(batching),
    )
    return [operand, indices, updates, operand]


def _overwrite_axes(call: AnyCall) -> Sequence[Labels]:
    """Writes overwrite each other, so the result is no sum over the indices."""
    axes = _scatter_axes(call)
    return [tuple(label if label in axes[0] else None for label in labels) for labels in axes]


def _is_gradient_of_table(call: LinearCall) -> bool:
    """Whether it adds whole rows to zeros, as the transpose of an embedding does."""
    (table, indices, updates), numbers = call.inputs, call["dimension_numbers"]
    tokens = len(indices.shape) - 1
    return (
        not isinstance(table, Linear)
        and call.is_real
        and numbers == (tuple(range(tokens, len(updates.shape))), (0,), (0,), (), ())
        and updates.shape[tokens:] == table.shape[1:]
        # Otherwise XLA's own bounds wrap round, and only its kernel gives what reverse mode does.
        and table.shape[0] - 1 <= np.iinfo(indices.dtype).max
    )


def _scatter_add(call: LinearCall) -> list[Linear]:
    if not _is_gradient_of_table(call):
        return call.native()
    rows, clips = call.shape[0], call["mode"] is lax.GatherScatterMode.CLIP

    def as_product(builder: ProgramBuilder, g: Linear, uses: Sequence[Use]) -> Linear:
        indices, samples = uses[1]
        if itemsize(indices.dtype) < itemsize("int32"):  # it may not hold the number of rows
            indices = constants.cast(indices, "int32")
        flat = constants.pointwise(
            lambda xp, index: index.clip(0, rows - 1) if clips else index,
            indices.dtype,
            constants.reshaped(indices, indices.shape[:-1]),
        )
        return builder.scatter(g, flat, rows, samples)

    return call.native(as_product=as_product)


_SCATTER = replace(INDEX_MAP, linear_in=((0, 2),), apart=_scatter_axes)
FACTS.declare("scatter-add", _SCATTER, lowering=_scatter_add)
FACTS.declare("scatter-sub", _SCATTER, moves=False, drops=True)
FACTS.declare("scatter", _SCATTER, apart=_overwrite_axes, drops=True)
