"""Choosing, by cost, among the candidates that the routes offer."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from derivant._backends.devices import speeds
from derivant._engine.cost import STEP
from derivant._engine.jobs import Job, group
from derivant._engine.network import MismatchError
from derivant._ir.derivative import Reason
from derivant._operators.quantities import summands_of
from derivant._operators.recipe import Recipe, reserved_bytes
from derivant._operators.routes import colour, offers
from derivant._operators.routes.traits import ROUTES, Route
from derivant._operators.structure import Structure
from derivant._operators.tasks import Candidate, Kind, Rejection, Task
from derivant._util.text import format_bytes, format_flops

_GUARD_LAUNCHES = 8
_RECORDING, _RECORDING_A_NODE = 3e-4, 4.5e-5
"""Seconds of Python."""
_SLOT_COPIES, _LEAST_SHARE = 6, 0.25
"""Chunks leave room for the slots' cotangents, in case of an outer gradient that `jit` hides."""


@dataclass(frozen=True)
class Choice:
    structure: Structure
    task: Task
    budget: int
    recipe: Recipe | None
    """If none fits the budget, the one that needs the least memory. `None` if no route applies."""
    rejections: list[Rejection]

    @property
    def fits(self) -> bool:
        return self.recipe is not None and self.recipe.cost.peak_bytes <= self.budget

    @cached_property
    def fallback(self) -> Recipe:
        """The best recipe that takes nothing for granted."""
        # Only the framework's own order of operations is sure to drop an infinity as it does.
        safe = [r for r in ROUTES if r.is_plain and (r.native or not self.structure.discards)]
        choice = _choose(self.structure, self.task, self.budget, safe, sure=True)
        assert choice.recipe is not None
        return choice.recipe


def choose(structure: Structure, task: Task, budget: int, route: Route | None) -> Choice:
    return (task.indices or structure).remember(
        (task, budget, route),
        lambda: _choose(structure, task, budget, ROUTES if route is None else [route]),
    )


def _choose(
    structure: Structure, task: Task, budget: int, allowed: Collection[Route], *, sure: bool = False
) -> Choice:
    """Among the routes `allowed`; and if `sure`, among candidates that assume nothing."""

    def is_allowed(candidate: Candidate) -> bool:
        lacks_gradient = task.differentiated and candidate.only_values
        return candidate.route in allowed and not (sure and candidate.checks) and not lacks_gradient

    contest = _Contest(structure, task, budget, is_allowed)
    contest.enter(offers.candidates(structure, task, patient=all(r.expands for r in allowed)))
    may_colour = any(route.uses_pattern for route in allowed)
    if may_colour or task.kind is Kind.SPARSE:
        rival = min(map(contest.seconds, contest.recipes), default=None)
        contest.enter(colour.candidates(structure, task, rival, natively=not may_colour))
    return contest.choice()


def _jobs(structure: Structure, task: Task, candidate: Candidate) -> list[Job]:
    summands = summands_of(structure, task, candidate)
    return group(summands, structure.dtype, structure.xp.device, task.differentiated)


def in_one_piece(structure: Structure, task: Task, candidate: Candidate) -> Recipe:
    chunkings = [job.chunked({}) for job in _jobs(structure, task, candidate)]
    return Recipe(structure, task, candidate, chunkings)


@dataclass
class _Contest:
    structure: Structure
    task: Task
    budget: int
    allowed: Callable[[Candidate], bool]
    recipes: list[Recipe] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)

    def seconds(self, recipe: Recipe) -> float:
        device, seconds = self.structure.xp.device, recipe.cost.seconds
        if recipe.claims and self.task.differentiated and device.fuses:
            seconds += seconds / STEP  # a compiled branch is run again for its gradient
        if self.task.overhead.records and recipe.reads_slots:
            assert self.structure.derivative is not None
            seconds += _RECORDING + _RECORDING_A_NODE * len(self.structure.derivative.graph.nodes)
        seconds += _GUARD_LAUNCHES * len(recipe.claims) * speeds(device).launch
        return seconds * recipe.candidate.route.handicap

    def _reject(self, candidate: Candidate, text: str) -> None:
        self.rejections.append(Rejection(candidate.route, candidate.method, Reason(text)))

    def enter(self, offered: Iterable[Candidate | Rejection]) -> None:
        structure, task, budget = self.structure, self.task, self.budget
        drafts: list[tuple[float, Candidate, list[Job]]] = []
        for offer in offered:
            if isinstance(offer, Rejection):
                self.rejections.append(offer)
            elif self.allowed(offer):
                try:
                    jobs = _jobs(structure, task, offer)
                except MismatchError:
                    self._reject(offer, offers.MISMATCH.text)
                else:
                    drafts.append((sum(job.chunked({}).cost.flops for job in jobs), offer, jobs))

        for flops, candidate, jobs in sorted(drafts, key=lambda draft: draft[0]):
            fitting = (self.seconds(r) for r in self.recipes if r.cost.peak_bytes <= budget)
            device = structure.xp.device
            least = (
                flops / speeds(device).flops / device.workers * (STEP if task.differentiated else 1)
            )
            if least > min(fitting, default=inf):
                self._reject(candidate, f"slower, with at least {format_flops(flops)}")
                continue
            # Under an outer gradient each job keeps what it hoisted, so the jobs share the budget.
            share = (budget - reserved_bytes(structure, task, candidate)) / max(1, len(jobs))
            room = 1.0
            if device.fuses and not task.differentiated:
                room = max(1 - _SLOT_COPIES * structure.slot_bytes / max(budget, 1), _LEAST_SHARE)
            chunkings = [job.fit(share * room, share) for job in jobs]
            self.recipes.append(Recipe(structure, task, candidate, chunkings))

    def choice(self) -> Choice:
        budget, launch = self.budget, speeds(self.structure.xp.device).launch

        def badness(recipe: Recipe) -> tuple[float, float]:
            fits = recipe.cost.peak_bytes <= budget
            return budget if fits else least_budget(recipe), self.seconds(recipe)

        recipes = sorted(self.recipes, key=badness)
        for other in recipes[1:]:
            ratio = self.seconds(other) / max(self.seconds(recipes[0]), launch)
            text = f"about {ratio:.1f}× the time, with {format_flops(other.cost.flops)}"
            if other.cost.peak_bytes > budget:
                text = f"needs {format_bytes(least_budget(other))}"
            self._reject(other.candidate, text)
        return Choice(self.structure, self.task, budget, next(iter(recipes), None), self.rejections)


def least_budget(recipe: Recipe) -> float:
    """The budget at which a recipe that was fitted to too small a one is found to fit."""
    largest = max((chunking.cost.peak_bytes for chunking in recipe.chunkings), default=0)
    reserved = reserved_bytes(recipe.structure, recipe.task, recipe.candidate)
    return reserved + largest * len(recipe.chunkings)
