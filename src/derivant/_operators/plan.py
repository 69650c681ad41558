"""The printable account of a choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from textwrap import TextWrapper

from derivant._ir.derivative import Reason
from derivant._ir.graph import Graph
from derivant._linear.steps import Native
from derivant._operators.planner import Choice
from derivant._operators.routes.traits import ROUTES
from derivant._util.text import Printed, counted, format_bytes, format_flops

_wrapped = TextWrapper(
    100, subsequent_indent=" " * 14, break_long_words=False, break_on_hyphens=False
).fill


@dataclass(frozen=True, repr=False)
class Plan(Printed):
    """How a quantity would be computed. Its fields and wording are diagnostics, free to change."""

    quantity: str
    shape: tuple[int, ...]
    route: str
    method: str
    flops: int
    peak_bytes: int
    """The planner's bound on working memory, which covers one outer reverse pass."""
    budget: int
    chunks: Sequence[Mapping[str, tuple[int, int]]]
    """For each loop and each thing that it runs over: the size of a chunk, and of the whole."""
    tested: Sequence[str]
    fallback: str | None
    notes: Sequence[str]
    rejected: Sequence[tuple[str, str]]

    def __repr__(self) -> str:
        *batch, m, n = self.shape
        each = f", for each of {counted(batch[0], 'sample')}" if batch else ""
        tests = f"that {' and that '.join(self.tested)}; if not, it falls back to {self.fallback}"
        fields = [
            ("route", [f"{self.route}: {self.method}"]),
            ("work", [format_flops(self.flops)]),
            ("memory", [f"at most {format_bytes(self.peak_bytes)} of {format_bytes(self.budget)}"]),
            ("chunks", [_describe(loop) for loop in self.chunks] or ["none: all at once"]),
            ("tests", [tests] if self.tested else []),
            ("notes", self.notes),
            ("rejected", [f"{name}: {why}" for name, why in self.rejected]),
        ]
        lines = [f"Plan for the {self.quantity} of a {m:,} × {n:,} Jacobian{each}"]
        for name, texts in fields:
            for position, text in enumerate(texts):
                lines.append(_wrapped(f"  {'' if position else name:<10}{text}"))
        return "\n".join(lines)


def _describe(loop: Mapping[str, tuple[int, int]]) -> str:
    parts = " × ".join(f"{chunk:,} of {size:,} {role}" for role, (chunk, size) in loop.items())
    return f"{parts} at a time ({counted(prod(-(-n // c) for c, n in loop.values()), 'chunk')})"


def explain(
    choice: Choice, shape: tuple[int, ...], graph: Graph | None, remarks: Sequence[Reason] = ()
) -> Plan:
    recipe = choice.recipe
    assert recipe is not None
    chunks = []
    for chunking in recipe.chunkings:
        loop: dict[str, tuple[int, int]] = {}
        for label, size in chunking.chunk.items():
            role = "inner entries" if label.role == "inner" else label.role
            while role in loop:
                role = f"other {role}"
            loop[role] = size, label.size
        if loop:
            chunks.append(loop)
    notes = [note.explain(graph) for note in (*remarks, *recipe.candidate.notes)]
    if choice.task.differentiated and chunks:
        kept = all(chunking.kept for chunking in recipe.chunkings if chunking.chunk)
        notes.append(f"an outer gradient {'keeps' if kept else 'recomputes'} each chunk")
    workers = choice.structure.xp.device.workers
    for role in dict.fromkeys(c.split.role for c in recipe.chunkings if c.split):
        notes.append(f"{workers} devices share the {role}; work and memory are for each")
    program = choice.structure.program(choice.structure.forward)
    if graph is not None and recipe.candidate.route.streams and not recipe.candidate.by_layers:
        origins = {s.origin for s in getattr(program, "steps", ()) if isinstance(s, Native)}
        general = [node for i, node in enumerate(graph.nodes) if i in origins]
        if general:
            first, *others = general
            more = f" and {counted(len(others), 'other operation')}" if others else ""
            notes.append(f"no contraction rule, so streamed through: {first.describe()}{more}")
    rejected = sorted(choice.rejections, key=lambda rejection: ROUTES.index(rejection.route))
    return Plan(
        choice.task.kind.value,
        shape,
        recipe.candidate.route.name,
        recipe.candidate.method,
        round(recipe.cost.flops),
        round(recipe.cost.peak_bytes),
        choice.budget,
        chunks,
        [claim.explain(graph) for claim in recipe.claims],
        f"{choice.fallback.candidate.route.name} ({choice.fallback.candidate.method})"
        if recipe.claims
        else None,
        list(dict.fromkeys(notes)),
        [(rejection.title, rejection.reason.explain(graph)) for rejection in rejected],
    )
