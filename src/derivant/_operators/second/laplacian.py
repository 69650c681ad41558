"""`dv.laplacian`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from derivant._backends.arrays import Arrays
from derivant._backends.compiler import outside_compiler
from derivant._backends.numpy_check import is_host_array
from derivant._backends.operators import Trace
from derivant._ir.specs import Array, Spec, is_complex, working_dtype
from derivant._operators.matrix import Matrix, MemberCall
from derivant._operators.routes.laplacian import split_program
from derivant._operators.second.few_inputs import MOST_INPUTS, by_jets
from derivant._operators.second.forward import ForwardLaplacian
from derivant._operators.second.nested import Nesting
from derivant._operators.subject import Subject, with_subject
from derivant._operators.tasks import Kind, Task
from derivant._operators.trees import Leaves, nested
from derivant._util.errors import BadTypeError

_CALL = "dv.laplacian"


class Laplacian(NamedTuple):
    value: Any
    """f(x)."""
    gradient: Any
    """The Jacobian, nested as by `J.blocks()`. It is not weighted."""
    laplacian: Any
    """Shaped like f(x)."""


@outside_compiler
def laplacian(
    f: Callable[[Any], Any],
    x: Any,
    *,
    batched: bool = False,
    memory: int | str | None = None,
    weights: Any = None,
    progress: bool | None = None,
    devices: Any = None,
) -> Laplacian:
    """The value, the gradient and the Laplacian Σ ∂²f/∂xᵢ² of each entry of f(x).

    `f`, `x`, `batched`, `memory` and `devices` are as for `jacobian`.

    Args:
        weights: Shaped like one sample of `x`, to give Σ wᵢ ∂²f/∂xᵢ² instead. A list may stand
            for an array.
        progress: Whether to show a progress bar. By default, for long runs in a terminal.
    """
    use = partial(_laplacian, weights=weights, request=MemberCall(_CALL, None, progress))
    return with_subject(use, _CALL, f, x, batched, memory, False, devices)


def _laplacian(subject: Subject, weights: Any, request: MemberCall) -> Laplacian:
    extras = _weights(subject, subject.sharding_adapter.inward(weights))
    trace = subject.operators.trace(subject, subject.point, _CALL)
    is_small = 0 < subject.layout(subject.inputs).inputs.size <= MOST_INPUTS
    tries_jets = is_small and not request.progress

    def work() -> Laplacian:
        rows = by_jets(subject, trace, weights, extras) if tries_jets else None
        if rows is None:
            return _from_trace(subject, trace, extras, request)
        _, (results, _) = trace.again(subject.point, trace.closure)
        return _result(subject, rows, results)

    return subject.xp.with_one_read(work)


def _from_trace(
    subject: Subject, trace: Trace, extras: Sequence[Array], request: MemberCall
) -> Laplacian:
    point = subject.point
    nesting = Nesting(subject, trace, point)
    if trace.forward is None or subject.layout(subject.outputs).is_empty:
        rows, (results, _) = _by_nesting(nesting, extras, request)
    else:
        forward = ForwardLaplacian.of(subject, trace)
        if split_program(forward.structure) is None:
            nesting.first_order(point)  # tests that the samples are independent
        others = [*point, *extras, *trace.closure]
        point_end, extras_end = len(point), len(point) + len(extras)

        def safe(arrays: Sequence[Array]) -> Array:
            rebound = trace._replace(closure=arrays[extras_end:])
            moved = Nesting(subject, rebound, arrays[:point_end])
            return _by_nesting(moved, arrays[point_end:extras_end], request)[0]

        _, (results, _) = trace.again(point, trace.closure)
        with trace.forward.session(_CALL, extras):
            task = forward.task(gradient=True, weighted=bool(extras))
            rows = forward.compute(task, request, extras, safe, others)
    return _result(subject, rows, results)


def _result(subject: Subject, rows: Array, results: Sequence[Any]) -> Laplacian:
    outputs, layout = subject.outputs, subject.layout(subject.outputs)
    gradient = subject.xp.permute(rows[:, 1:], (0, 2, 1))
    return Laplacian(
        outputs.tree.unflatten(results),
        nested(gradient, outputs, subject.inputs, layout.outputs, layout.inputs),
        outputs.split(rows[:, 0], layout.outputs),
    )


def _weights(subject: Subject, weights: Any) -> list[Array]:
    """As one flat vector, if there are any."""
    if weights is None:
        return []
    xp, inputs, batched = subject.xp, subject.inputs, subject.batch is not None
    specs = tuple(Spec(shape[1:] if batched else shape, dtype) for shape, dtype in inputs.specs)
    sample = replace(inputs, specs=specs)
    part = "one sample of " if batched else ""
    leaves = sample.read(xp, _with_arrays(xp, sample, weights), _CALL, "weights", part)
    if any(is_complex(xp.spec(leaf).dtype) for leaf in leaves):
        raise BadTypeError._at(_CALL, "weights is complex", "give real weights.")
    dtype = subject.layout(inputs).real_dtype
    return [xp.concatenate([xp.cast(leaf, dtype).reshape(-1) for leaf in leaves], 0)]


def _with_arrays(xp: Arrays, sample: Leaves, weights: Any) -> Any:
    """`weights`, with an array for each number or list that stands where `sample` has an array."""

    def stacked(item: Any, dtype: str) -> Any:
        if isinstance(item, Real):
            return xp.full((), float(item), dtype)
        if not isinstance(item, list | tuple):
            return item
        rows = [stacked(row, dtype) for row in item]
        rows = [xp.asarray(row) if is_host_array(row) else row for row in rows]
        if not all(map(sample.backend.owns, rows)) or len({row.shape for row in rows}) > 1:
            return item
        return xp.concatenate([row[None] for row in rows], 0) if rows else xp.full((0,), 0, dtype)

    try:
        leaves = list(sample.tree.flatten_up_to(weights))
    except (ValueError, TypeError, KeyError):
        return weights  # `Leaves.read` says what is wrong with it
    for position, spec in zip(sample.positions, sample.specs, strict=True):
        leaves[position] = stacked(leaves[position], working_dtype(spec.dtype))
    return sample.tree.unflatten(leaves)


def _by_nesting(
    nesting: Nesting, weights: Sequence[Array], request: MemberCall
) -> tuple[Array, Any]:
    """What `ForwardLaplacian.compute` gives, from a Hessian for each entry of f(x); and the aux."""
    subject, xp = nesting.subject, nesting.subject.xp
    known = hasattr(subject, "outputs") and subject.layout(subject.outputs).is_empty
    if known:
        layout = subject.layout(subject.outputs)
        shape = layout.samples, 1 + layout.inputs.size, layout.outputs.size
        return xp.full(shape, 0, layout.dtype), nesting.first_order(nesting.point).linearization.aux

    def column(hessian: Matrix) -> Array:
        linearization, layout = hessian.linearization, subject.layout(subject.outputs)
        side, parts = hessian.structure.layout.outputs, [0] * len(subject.inputs.specs)
        with linearization.session(request.call, weights) as finish:
            if weights:
                total = (hessian.compute(Task(Kind.DIAGONAL), request) * weights[0]).sum(1)
            else:
                total = hessian.compute(Task(Kind.TRACE), request)
            for (leaf, unit, _), g in zip(side.components, linearization.outputs, strict=True):
                parts[leaf] += unit * xp.cast(g, layout.dtype).reshape(
                    (layout.samples, side.sizes[leaf])
                )
            rows = xp.concatenate([xp.cast(total, layout.dtype)[:, None], *parts], 1)
            return finish(rows[:, :, None])

    first = nesting.hessian(0)
    rest = map(nesting.hessian, range(1, subject.layout(subject.outputs).outputs.size))
    return xp.concatenate([column(first), *map(column, rest)], 2), first.linearization.aux
