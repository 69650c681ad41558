"""How much arithmetic and memory the steps of a linear program need."""

from collections.abc import Sequence
from math import prod

from derivant._ir.specs import Shape
from derivant._linear.program import Program
from derivant._linear.steps import Einsum, Native, Pair, Rearrange, Reshape, Slice, Step


def is_view(step: Step) -> bool:
    return isinstance(step, Reshape | Slice)


def multiplies_matrices(step: Step, shapes: Sequence[Shape]) -> bool:
    """Whether `step` is a product with a matrix, as opposed to a scaling, sum or transpose."""
    if not isinstance(step, Einsum) or step.weight is None:
        return False
    sizes = zip(step.after, shapes[step.outputs[0]], strict=True)
    return any(n > 1 and label in step.labels and label not in step.before for label, n in sizes)


def flops(step: Step, shapes: Sequence[Shape]) -> float:
    touched = [shapes[value] for value in step.inputs + step.outputs]
    if isinstance(step, Native):
        return step.work * sum(map(prod, touched))
    if isinstance(step, Pair):
        return 2 * prod(
            dict(zip(step.left + step.right, touched[0] + touched[1], strict=True)).values()
        )
    if isinstance(step, Einsum):
        sizes = dict(zip(step.before + step.after, touched[0] + touched[1], strict=True))
        return prod(sizes.values()) * (2 if multiplies_matrices(step, shapes) else 1)
    return 0 if is_view(step) else sum(map(prod, touched[:-1]))


def entries(step: Step, shapes: Sequence[Shape]) -> float:
    """The entries that `step` writes, temporary ones included."""
    written = sum(prod(shapes[value]) for value in step.outputs)
    if isinstance(step, Native):
        complex_values = any("complex" in dtype for dtype in step.output_dtypes)
        read = sum(prod(shapes[value]) for value in step.inputs)
        return (written + step.scratch * (read + written)) * (2 if complex_values else 1)
    if isinstance(step, Pair | Rearrange):
        return written + max(prod(shapes[value]) for value in step.inputs)
    return 0 if is_view(step) else written


def totals(program: Program) -> tuple[float, float]:
    """The FLOPs and entries of one run, in real numbers."""
    complex_values, total_flops, total_entries = program.complex_values(), 0.0, 0.0
    for step in program.steps:
        # A native step has its own estimate. A complex product takes four real ones.
        is_complex = not isinstance(step, Native) and step.outputs[0] in complex_values
        multiplies = isinstance(step, Pair) or bool(step.uses)
        total_flops += flops(step, program.shapes) * ((4 if multiplies else 2) if is_complex else 1)
        total_entries += entries(step, program.shapes) * (2 if is_complex else 1)
    return total_flops, total_entries
