"""A linearised function as a matrix of flat arrays: plans, runs and guards each quantity."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil, floor, log10

from derivant._backends.arrays import Arrays
from derivant._backends.devices import capacity
from derivant._backends.distributed import ShardingAdapter
from derivant._backends.operators import Linearization
from derivant._engine.passes import Pull
from derivant._ir.derivative import Reason
from derivant._ir.specs import Array, Spec
from derivant._operators.coupling import require_independence
from derivant._operators.overhead import Overhead, overhead_of
from derivant._operators.pattern import indices_of
from derivant._operators.planner import Choice, choose, least_budget
from derivant._operators.quantities import result_spec
from derivant._operators.recipe import Recipe
from derivant._operators.routes.layers import sums_over_columns
from derivant._operators.routes.traits import ROUTES, Route
from derivant._operators.structure import Structure, structure_of
from derivant._operators.tasks import Kind, Task
from derivant._util.arguments import require_flags
from derivant._util.errors import BadValueError, MemoryBudgetError, warn_at_callers_line
from derivant._util.progress import progress_bar
from derivant._util.text import format_bytes

_BLOCK_BYTES = 32 * 2**20


@dataclass(frozen=True)
class MemberCall:
    """A member's call, with the options that every member takes."""

    call: str
    route: str | None = None
    progress: bool | None = None

    @property
    def forced(self) -> Route | None:
        """The route that `route=` names."""
        if self.route is None:
            return None
        for route in ROUTES:
            if route.name == self.route:
                return route
        fix = f"use one of {', '.join(repr(route.name) for route in ROUTES)}."
        raise BadValueError._at(self.call, f"unknown route {self.route!r}", fix)

    def __post_init__(self) -> None:
        require_flags(self.call, allow_none=True, progress=self.progress)


@dataclass(frozen=True)
class Matrix:
    """Results have a first axis for the samples, of size 1 if there is no batch."""

    linearization: Linearization
    structure: Structure
    budget: int
    sharding_adapter: ShardingAdapter = field(default_factory=ShardingAdapter)
    budget_is_given: bool = False
    """If not, it bounds only what a plan can change."""
    reserved: int = 0
    """Bytes of the budget that the caller needs for work of its own."""

    @property
    def xp(self) -> Arrays:
        return self.structure.xp

    @property
    def is_differentiated(self) -> bool:
        if self.linearization.deferred:
            return self.linearization.builds_graph()
        return self.xp.is_differentiated(self.linearization.slots)

    @property
    def needs_graph_now(self) -> bool:
        """Whether a result's gradient cannot be left to a later run."""
        if self.linearization.deferred:
            return self.is_differentiated and not self.xp.can_defer_graph(
                self.linearization.outputs
            )
        return self.is_differentiated and not self.xp.can_defer_graph(self.linearization.slots)

    def at(self, slots: Sequence[Array]) -> "Matrix":
        """With other arrays in its slots, such as those that a traced branch is given."""
        return replace(self, linearization=replace(self.linearization, slots=slots))

    def as_recorded(self, call: str) -> "Matrix":
        """The matrix to go on with after a `RecordingChangedError`."""
        linearization, layout = self.linearization.recorded(), self.structure.layout
        structure = structure_of(linearization, layout, self.structure.symmetric)
        if layout.batch is not None:
            require_independence(structure, linearization, call)
        return replace(self, linearization=linearization, structure=structure)

    def slots(self, *, native: bool) -> list[Array]:
        """If only the `native` derivative will run, deferred slots are left unread, as `None`."""
        if native and self.linearization.deferred and self.structure.linear:
            return [None] * self.structure.slot_count
        return list(self.linearization.slots)

    def overhead(self, *, differentiated: bool) -> Overhead:
        given = self.structure, self.linearization, self.budget
        found = overhead_of(*given, differentiated=differentiated, strict=self.budget_is_given)
        return found._replace(held=found.held + self.reserved)

    def _for_a_step(self, task: Task, differentiated: bool) -> Task:
        overhead = self.overhead(differentiated=differentiated)
        return task._replace(differentiated=differentiated, overhead=overhead)

    def choose(self, task: Task, request: MemberCall) -> Choice:
        differentiated = self.is_differentiated
        # Per-sample gradients are seldom differentiated, although PyTorch's grad mode allows it.
        if differentiated and self._may_be_per_sample(task) and not self.needs_graph_now:
            self._require_room(result_spec(self.structure.layout, task), task, request)
            for_value = self._for_a_step(task, False)
            choice = choose(self.structure, for_value, self.budget, request.forced)
            if choice.recipe is not None and choice.recipe.candidate.route.streams:
                return self._choose(for_value, request)
        return self._choose(self._for_a_step(task, differentiated), request)

    def _may_be_per_sample(self, task: Task) -> bool:
        structure = self.structure
        return structure.layout.batch is None and not structure.pure and sums_over_columns(task)

    def _choose(self, task: Task, request: MemberCall) -> Choice:
        forced = request.forced
        self._require_room(result_spec(self.structure.layout, task), task, request)
        choice = choose(self.structure, task, self.budget, forced)
        if task.indices is None and (forced is None or forced.uses_pattern):
            needed = forced is not None
            if indices := indices_of(self.structure, self.linearization.slots, needed=needed):
                task = task._replace(indices=indices)
                choice = choose(self.structure, task, self.budget, forced)
        if choice.recipe is None:
            reasons = [
                r.reason.explain(self.linearization.graph)
                for r in choice.rejections
                if r.route is forced
            ]
            why = "; ".join(dict.fromkeys(reasons)) or f"it does not give the {task.kind.value}"
            raise BadValueError._at(
                request.call,
                f"route={request.route!r} does not apply: {why}",
                "leave out route=, and the planner will pick one that does.",
            )
        if not choice.fits:
            raise over_budget(
                request.call, task.kind.value, self.budget, least_budget(choice.recipe)
            )
        return choice

    def compute(self, task: Task, request: MemberCall, extras: Sequence[Array] = ()) -> Array:
        """Must be called inside a session of the linearization."""
        choice, pull = self.choose(task, request), self.linearization.pull
        recipe = choice.recipe
        assert recipe is not None
        slots = [*self.slots(native=not recipe.reads_slots), *extras]
        fits = self.budget_note
        fits(recipe.cost.peak_bytes)
        fast = runner(recipe, pull, request)
        if self.is_differentiated and not choice.task.differentiated:
            task = self._for_a_step(task, True)
            given = self.structure, task, self.budget, recipe.candidate.route
            again = partial(_differentiably, *given, request.call)
            fast = partial(self.xp.with_late_graph, fast, again)
        if not recipe.claims:
            return fast(slots)[0]
        # A traced branch outlives this call, so it must not hold this call's arrays.
        warn = partial(self._warn, recipe, request) if self.xp.is_concrete(slots) else None

        def safe(slots: Sequence[Array]) -> Array:
            if warn is not None:
                warn(choice.fallback)
            fits(choice.fallback.cost.peak_bytes)
            return runner(choice.fallback, pull, request)(slots)[0]

        return self.xp.guarded(fast, safe, slots)

    @property
    def budget_note(self) -> Callable[[float], None]:
        """Takes the bytes of a plan that is about to run. It holds none of this call's arrays."""
        return partial(self.xp.within_budget, budget=self.budget, batch=self.structure.layout.batch)

    def column_tasks(self, transposed: bool, request: MemberCall) -> Iterator[tuple[int, Task]]:
        """The first column within its leaf, and the task, of each block of columns."""
        layout = self.structure.layout
        column_bytes = result_spec(layout, Task(Kind.COLUMNS, transposed, 0, 1)).nbytes
        # A block of a mode that the derivative lacks costs a pass over all rows, so take few.
        one_mode = request.forced is not None and request.forced.native
        lacking = one_mode or isinstance(self.structure.program(not transposed), Reason)
        needs_all_rows = lacking and transposed == self.structure.forward
        room = self.budget // 4 if needs_all_rows else min(self.budget // 4, _BLOCK_BYTES)
        width = max(1, room // max(1, column_bytes))
        for leaf, size in enumerate(layout.sides(transposed)[1].sizes):
            for start in range(0, size, width):
                yield start, Task(Kind.COLUMNS, transposed, leaf, min(width, size - start))

    def _require_room(self, spec: Spec, task: Task, request: MemberCall) -> None:
        room = capacity(self.xp.device)
        if spec.nbytes > room:
            sizes = spec.shape[1:] if self.structure.layout.batch is None else spec.shape
            shape = " × ".join(f"{n:,}" for n in sizes)
            raise MemoryBudgetError._at(
                request.call,
                f"the {task.kind.value} itself, {shape} in {spec.dtype}, takes "
                f"{format_bytes(spec.nbytes)}, and this device has {format_bytes(room)}",
                "ask for what you need of it (J.squared_norm(), J.trace(), J @ v), or reduce it "
                "block by block with J.columns().",
            )

    def claims_of(self, recipe: Recipe) -> str:
        return " and that ".join(claim.explain(self.linearization.graph) for claim in recipe.claims)

    def _warn(self, recipe: Recipe, request: MemberCall, fallback: Recipe) -> None:
        slow, fast = fallback.candidate.route.name, recipe.candidate.route.name
        warn_of_fallback(self.structure, request, slow, fast, self.claims_of(recipe))


def _differentiably(
    structure: Structure, task: Task, budget: int, route: Route, call: str, slots: Sequence[Array]
) -> tuple[Array, Array]:
    """The result again, for its gradient, by a plan that counts the backward pass."""
    choice = choose(structure, task, budget, route)
    assert choice.recipe is not None
    if not choice.fits:
        raise over_budget(
            call, f"gradient of the {task.kind.value}", budget, least_budget(choice.recipe)
        )
    return choice.recipe(slots, None, None)


def warn_of_fallback(
    structure: Structure, request: MemberCall, slow: str, fast: str, claim: str
) -> None:
    because = f"the {fast} route could not show that {claim}"
    warn_once(structure, f"{request.call} took the slower {slow} route, because {because}")


def warn_once(structure: Structure, problem: str) -> None:
    """At the user's line, and once for each structure, however many calls share it."""
    warn_at_callers_line(f"{problem}.", structure.remember("warned", dict))


def over_budget(call: str, what: str, budget: int, least: float) -> MemoryBudgetError:
    step = 10 ** max(0, floor(log10(least)) - 2)
    amount = format_bytes(ceil(least / step) * step)
    return MemoryBudgetError._at(
        call,
        f"the {what} cannot be computed in {format_bytes(budget)} of working memory; the least "
        f"that would do is {amount}",
        f'pass memory="{amount}" or more.',
    )


def runner(
    recipe: Recipe, pull: Pull, request: MemberCall
) -> Callable[[Sequence[Array]], tuple[Array, Array]]:
    """The recipe as a function of the slots, with a progress bar where one is due."""

    def run(slots: Sequence[Array]) -> tuple[Array, Array]:
        xp = recipe.structure.xp
        wanted = request.progress if xp.is_concrete(slots) and xp.device.workers == 1 else False
        with progress_bar(wanted, request.call, recipe.trips, recipe.cost.seconds) as tick:
            return recipe(slots, pull, tick)

    return run
