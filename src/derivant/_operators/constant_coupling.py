"""`coupling="constant"`: the Jacobian in which whatever is reduced over the batch is constant."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from derivant._backends.operators import Linearization
from derivant._engine.evaluate import compute_constants
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array, Spec
from derivant._linear.program import Program
from derivant._linear.statistics import Guess, HeldStatistics, broadcast_size, hold_statistics
from derivant._operators.coupling import is_batch_norm_module, known_doubt, require_independence
from derivant._operators.probes import coupling_size
from derivant._operators.structure import Structure
from derivant._util.errors import BadValueError, CoupledBatchError
from derivant._util.source import calling_line

_CANNOT = 'coupling="constant" cannot hold what is reduced over the batch'
_ONLY_REDUCTIONS = (
    "keep the samples along one axis, let them meet only in reductions such as a mean, outside "
    "any scan or cond; or stop the gradient of those statistics yourself, and leave out coupling=."
)
_PICK = "scatter"
"""The derivative of a maximum that keeps its index. That of indexing adds, and has another name."""


def with_constant_statistics(
    structure: Structure, linearization: Linearization, call: str
) -> tuple[Structure, Linearization]:
    """They are returned as they are if nothing is reduced. Raises if the samples stay coupled."""
    if structure.layout.is_empty:
        return structure, linearization
    batched, count = structure.layout.batch is not None, _sample_count(structure, call)
    if batched and count > 1 and known_doubt(structure) is None:
        return structure, linearization
    program = structure.program(False)
    if isinstance(program, Reason):
        _require_no_coupling(structure, linearization, program, call)
        return structure, linearization

    held, changed = structure.remember("held", lambda: _hold(structure, program, count))
    if held.doubt is not None:
        problem = f"{_CANNOT}: {held.doubt.explain(linearization.graph)}"
        raise CoupledBatchError._at(call, problem, _ONLY_REDUCTIONS)
    for guess in held.guesses:
        _require_apart(structure, linearization, guess, count, call)
    if changed is not None:
        structure, linearization = changed, replace(linearization, pull=None, deferrable=False)
    if count == 1 or not batched:
        _refuse_live_batch_norm(structure, linearization, count, call)
    if batched:
        require_independence(structure, linearization, call, _ONLY_REDUCTIONS)
    return structure, linearization


def _sample_count(structure: Structure, call: str) -> int:
    shapes = [spec.shape for spec in structure.layout.outputs.specs]
    if not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise BadValueError._at(
            call,
            'coupling="constant" takes the first axis of f(x) for the batch, but f(x) has shape '
            + ", ".join(map(str, shapes)),
            "return a result for each sample, such as a loss with no reduction.",
        )
    return shapes[0][0]


def _require_no_coupling(
    structure: Structure, linearization: Linearization, obstacle: Reason, call: str
) -> None:
    """Without a program nothing can be held, and only a batch can be tested for coupling."""
    fix = (
        "stop the gradient of the statistics yourself, and leave out coupling=. It needs a "
        f"backward pass that it can read, but {obstacle.explain(linearization.graph)}."
    )
    if structure.layout.batch is None:
        raise CoupledBatchError._at(call, _CANNOT, fix)
    require_independence(structure, linearization, call, fix)


def _hold(
    structure: Structure, program: Program, count: int
) -> tuple[HeldStatistics, Structure | None]:
    if count == 1:
        return HeldStatistics(None, [], None), None
    assert structure.derivative is not None
    picks = {i for i, node in enumerate(structure.derivative.graph.nodes) if node.op.name == _PICK}
    held = hold_statistics(program, count, picks, batched=structure.layout.batch is not None)
    return held, None if held.program is None else structure.defined_by(held.program)


def _require_apart(
    structure: Structure, linearization: Linearization, guess: Guess, count: int, call: str
) -> None:
    """A wrong guess would take another axis for the batch, and hold a layer norm's statistics."""
    xp, line = structure.xp, calling_line()
    reason = Reason("the samples cannot be followed through {op}", guess.step.origin)
    problem = f"{_CANNOT}: {reason.explain(linearization.graph)}"
    measure = structure.remember(
        ("apart", guess.step), lambda: xp.compile(partial(_leak, structure, guess, count))
    )
    with linearization.session(call):
        size = measure([xp.stop_gradient(slot) for slot in linearization.slots])
        xp.require(
            size, lambda _: CoupledBatchError._called_at(line, call, problem, _ONLY_REDUCTIONS)
        )


def _leak(structure: Structure, guess: Guess, count: int, slots: Sequence[Array]) -> Array:
    xp, step, program = structure.xp, guess.step, structure.program(False)
    assert isinstance(program, Program)
    constants = compute_constants(xp, step.uses, slots)
    specs = [
        Spec(program.shapes[v], dtype)
        for v, dtype in zip(step.inputs, step.input_dtypes, strict=True)
    ]
    shapes = [program.shapes[value] for value in step.outputs]

    def apply(seeds: Sequence[Array]) -> list[Array]:
        given = dict(zip(guess.inputs, seeds, strict=True))
        inputs = [
            given[i] if i in given else xp.full(shape, 0, dtype)
            for i, (shape, dtype) in enumerate(specs)
        ]
        results = step.call(xp, inputs, constants, shapes)
        return [results[i] for i in guess.outputs]

    seeded = [(specs[i], at) for i, at in guess.inputs.items()]
    return coupling_size(xp, apply, seeded, list(guess.outputs.values()), count)


def _refuse_live_batch_norm(
    structure: Structure, linearization: Linearization, count: int, call: str
) -> None:
    """The graph cannot tell its sums from others, if the first axis of f(x) is not its batch."""
    program, graph = structure.program(False), linearization.graph
    assert isinstance(program, Program) and graph is not None
    origins = structure.remember(
        "broadcasts", lambda: [s.origin for s in program.steps if broadcast_size(s, program) > 1]
    )
    nodes = (graph.nodes[origin] for origin in origins if origin is not None)
    node = next(filter(is_batch_norm_module, nodes), None)
    if node is None:
        return
    if count == 1:
        why = f"with one sample, the batch of {node.describe()} is not known from its other axes"
        fix = "give it two samples or more, as a loader does with drop_last=True."
    else:
        why = f"the first axis of f(x) is not the batch of {node.describe()}"
        fix = "return a result for each sample, along the first axis."
    raise CoupledBatchError._at(call, f"{_CANNOT}: {why}", fix)
