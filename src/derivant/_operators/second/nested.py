"""Second derivatives as the framework defines them: the Jacobian of a gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from derivant._backends.operators import Trace
from derivant._ir.graph import Graph, Mark
from derivant._ir.specs import Array, Spec, complex_dtype, is_complex, working_dtype
from derivant._operators.matrix import Matrix, MemberCall
from derivant._operators.products import product
from derivant._operators.subject import Subject, WrongFrameworkError
from derivant._operators.trees import Leaves
from derivant._util.errors import BadStateError, CoupledBatchError, DerivantError
from derivant._util.source import raised_at
from derivant._util.text import first_line


@dataclass(frozen=True)
class Nesting:
    subject: Subject
    trace: Trace
    point: Sequence[Array]

    def first_order(self, point: Sequence[Array]) -> Matrix:
        """Raises if the samples are not independent."""
        trace = self.trace
        linearization = trace.linearize(lambda xs: trace.again(xs, trace.closure), point)
        return self.subject.matrix(linearization, self.subject.outputs)

    def gradient_leaves(self, entry: int) -> Leaves:
        """Like x, but complex if that entry of f(x) is."""
        inputs, side = self.subject.inputs, self.subject.layout(self.subject.outputs).outputs
        leaf = next(leaf for leaf, end in enumerate(side.offsets[1:]) if entry < end)
        if not is_complex(side.specs[leaf].dtype):
            return inputs
        specs = (Spec(shape, complex_dtype(working_dtype(dtype))) for shape, dtype in inputs.specs)
        return replace(inputs, specs=tuple(specs))

    def hessian(self, entry: int, check: Callable[[], None] | None = None) -> Matrix:
        """Of one entry of each sample's f(x). `check()` is called once f has run.

        Its linearization's outputs are the gradient, and its `aux` is that of the subject.
        """
        firsts: list[Matrix] = []

        def gradient(point: Sequence[Array]) -> tuple[list[Array], Any]:
            firsts.append(first := self.first_order(point))
            if check is not None:
                check()
            return self._gradient(first, entry), first.linearization.aux

        try:
            linearization = self.trace.linearize(gradient, self.point)
        except CoupledBatchError:
            if not self.trace.ran and self.subject.xp.is_concrete(self.point):
                self.first_order(self.point)  # not traced, so its error gives the coupling's size
            raise
        except (DerivantError, WrongFrameworkError, MemoryError):
            raise
        except Exception as error:  # a custom rule is the user's code, and may raise anything
            if not (firsts or self.trace.ran):
                raise
            graph = firsts[0].linearization.graph if firsts else None
            raise no_second_derivative(self.subject.call, error, graph) from error
        leaves = self.gradient_leaves(entry)
        symmetric = self.trace.symmetric and leaves is self.subject.inputs
        return self.subject.matrix(self.subject.shared(linearization), leaves, symmetric)

    def _gradient(self, first: Matrix, entry: int) -> list[Array]:
        """As real arrays, one for each component."""
        xp, structure, linearization = first.xp, first.structure, first.linearization
        (rows, columns), samples = structure.layout.sides(False), structure.layout.samples
        wanted, call = self.gradient_leaves(entry), self.subject.call
        with linearization.session(call) as finish:
            unit = xp.broadcast(xp.arange(0, rows.size) == entry, (samples, rows.size))
            seeds = [
                xp.cast(unit[:, rows.window(i)], structure.dtype) for i in range(len(rows.specs))
            ]
            flat = finish(product(first, True, seeds, MemberCall(call), differentiated=True))
        parts = []
        for leaf, (shape, dtype) in enumerate(wanted.specs):
            part = flat[:, columns.window(leaf)].reshape(shape)
            real = working_dtype(dtype) if is_complex(dtype) else dtype
            parts.append(xp.cast(part.real, real))
            if is_complex(dtype):
                parts.append(xp.cast(part.imag, real))
        return parts


def no_second_derivative(call: str, error: Exception, graph: Graph | None) -> BadStateError:
    cause = first_line(error)
    line = raised_at(error)
    place = f" at {line}" if line else ""
    for node in graph.nodes if graph and not line else ():
        loops = node.op.name == "while" and "while_loop" in cause
        if loops or Mark.ESCAPES in node.marks or f"::{node.op.name} " in cause:
            place = f" at {node.describe()}"
    return BadStateError._at(
        call,
        f"the backward pass of f cannot be differentiated{place}: {cause}",
        "write that rule in differentiable operations, or give it a derivative rule of its own.",
    )
