"""What can be known about a derivative without its values. It is cached, with its plans."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from derivant._backends.arrays import Arrays
from derivant._backends.operators import Linearization
from derivant._engine.evaluate import Evaluator, compute_constants
from derivant._engine.passes import Pull
from derivant._ir.derivative import Derivative, Reason
from derivant._ir.specs import Array, Spec, is_complex, working_dtype
from derivant._linear.constants import ancestry
from derivant._linear.jets.expansion import expand
from derivant._linear.lowering import Lowered, lower
from derivant._linear.masking import with_masks
from derivant._linear.program import Program
from derivant._linear.samples import PerSample, per_sample
from derivant._operators.layout import Layout

T = TypeVar("T")
_STRUCTURES_KEPT = 128


@dataclass(eq=False)
class _Memo:
    _memo: dict[Hashable, Any] = field(default_factory=dict, compare=False, kw_only=True)

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def knows(self, key: Hashable) -> bool:
        return key in self._memo


@dataclass(eq=False)
class Indices(_Memo):
    """The values of the slots that index maps read, and what follows from them."""

    arrays: dict[int, Any]


@dataclass(unsafe_hash=True)
class Structure(_Memo):
    xp: Arrays
    layout: Layout
    key: Hashable
    obstacle: Reason | None
    built_linear: bool
    forward: bool
    """Whether the derivative was recorded in forward mode."""
    pure: bool
    """Whether the recording stands in for the framework's backward pass."""
    derivative: Derivative | None = field(compare=False)
    symmetric: bool = False
    """Whether the matrix is known to be symmetric."""
    definition: Lowered | None = None
    """The program, in reverse mode, where that defines the matrix and the recording does not."""

    @property
    def matches_framework(self) -> bool:
        """Whether the framework's own derivative, and so the recorded graph, is this matrix.

        If not, neither may be run. `natively` then runs the program.
        """
        return self.definition is None

    def defined_by(self, program: Program) -> "Structure":
        """That of another matrix, whose program in reverse mode reads the same slots."""
        assert isinstance(self.lowered, Lowered)
        definition = self.lowered._replace(program=program)
        return replace(self, forward=False, pure=True, definition=definition, _memo={})

    @cached_property
    def lowered(self) -> Lowered | Reason:
        if self.definition is not None:
            return self.definition
        if self.obstacle is not None:
            return self.obstacle
        if self.layout.is_empty:
            return Reason("the Jacobian is empty")
        assert self.derivative is not None
        return lower(self.derivative)

    @property
    def linear(self) -> bool:
        return self.built_linear or isinstance(self.lowered, Lowered)

    @property
    def discards(self) -> bool:
        return isinstance(self.lowered, Lowered) and self.lowered.discards

    @cached_property
    def has_complex_values(self) -> bool:
        specs = () if self.derivative is None else self.derivative.graph.specs
        return any(is_complex(spec.dtype) for spec in specs)

    @property
    def dtype(self) -> str:
        """The real dtype in which the work is done."""
        inner = [self.lowered.program.dtype] if isinstance(self.lowered, Lowered) else []
        return working_dtype(self.layout.real_dtype, *inner)

    @property
    def slot_count(self) -> int:
        return 0 if self.derivative is None else len(self.derivative.slots)

    @property
    def slot_specs(self) -> list[Spec]:
        derivative = self.derivative
        return [derivative.graph.specs[value] for value in derivative.slots] if derivative else []

    @property
    def slot_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.slot_specs)

    def program(self, forward: bool) -> Program | Reason:
        """The derivative in forward or reverse mode, between the components of the layout."""
        if isinstance(self.lowered, Reason):
            return self.lowered
        recorded = self.lowered.program
        if forward == self.forward:
            return recorded
        shapes = [part.spec.shape for part in self.layout.sides(forward)[0].components]
        return recorded.obstacle_to_transposing() or self.remember(
            "transposed", lambda: recorded.transposed(shapes)
        )

    def subprogram(self, forward: bool, source: int) -> Program:
        """The program from one source."""
        program = self.program(forward)
        assert isinstance(program, Program)
        return self.remember(
            ("subprogram", forward, source),
            lambda: program.between([program.sources[source]], program.sinks),
        )

    def per_sample(self, forward: bool, source: int) -> PerSample:
        """The program from one sample's part of one source, whose first axis counts samples."""
        subprogram = self.subprogram(forward, source)
        count = subprogram.shapes[subprogram.sources[0]][0]
        return self.remember(("samples", forward, source), lambda: per_sample(subprogram, count))

    def natively(
        self, slots: Sequence[Array], pull: Pull, stacked: Sequence[Array]
    ) -> Sequence[Array]:
        """The framework's own derivative, in the recorded mode, of stacked seeds."""
        if not self.matches_framework:
            return self._by_definition(slots, stacked)
        if pull is not None:
            return pull(stacked)
        assert self.derivative is not None
        xp, derivative = self.xp, self.derivative
        specs = [part.spec for part in self.layout.sides(self.forward)[1].components]

        def once(*seeds: Array) -> list[Array]:
            results = zip(derivative.run(xp, slots, seeds), specs, strict=True)
            return [xp.full(spec.shape, 0, spec.dtype) if y is None else y for y, spec in results]

        return xp.vmap(once, [True] * len(stacked))(*stacked)

    def _by_definition(self, slots: Sequence[Array], stacked: Sequence[Array]) -> list[Array]:
        assert self.definition is not None
        xp, program = self.xp, self.definition.program
        evaluator = self.remember(
            "definition", lambda: Evaluator(xp, with_masks(program) if self.discards else program)
        )
        seeds = [xp.cast(u, program.dtype)[None] for u in stacked]
        results = evaluator(seeds, 1, compute_constants(xp, evaluator.uses, slots))
        shapes = [(len(stacked[0]), *part.spec.shape) for part in self.layout.inputs.components]
        return [
            xp.full(shape, 0, program.dtype) if y is None else y[0]
            for y, shape in zip(results, shapes, strict=True)
        ]


class JetStructure(Structure):
    """A forward graph. Its program gives tangents and Laplacians. Its slots are its values."""

    @cached_property
    def lowered(self) -> Lowered:
        assert self.derivative is not None
        return expand(self.derivative)

    @property
    def discards(self) -> bool:
        return False  # its fallback is no plan of this structure

    @cached_property
    def read(self) -> list[int]:
        """The slots that the program reads."""
        uses = (use.constant for step in self.lowered.program.steps for use in step.uses)
        return sorted({constant.slot for constant in ancestry(uses) if constant.slot is not None})

    @property
    def slot_count(self) -> int:
        assert self.derivative is not None
        return len(self.derivative.graph.specs)

    @property
    def slot_specs(self) -> list[Spec]:
        assert self.derivative is not None
        return [self.derivative.graph.specs[value] for value in self.read]


def structure_of(
    linearization: Linearization,
    layout: Layout,
    symmetric: bool = False,
    kind: type[Structure] = Structure,
) -> Structure:
    derivative = linearization.derivative
    return _canonical(
        kind(
            linearization.arrays,
            layout,
            derivative and derivative.key,
            linearization.obstacle,
            linearization.linear,
            linearization.forward,
            linearization.pull is None,
            derivative,
            symmetric,
        )
    )


@lru_cache(maxsize=_STRUCTURES_KEPT)
def _canonical(structure: Structure) -> Structure:
    """The first structure that was equal to this one."""
    structure.derivative = structure.derivative and structure.derivative.without_sites()
    return structure
