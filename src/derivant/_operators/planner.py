"""Choosing, by cost, among the candidates that the routes offer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import inf

from derivant._graph.derivative import Reason
from derivant._operators import routes
from derivant._operators.engine.cost import speeds
from derivant._operators.engine.jobs import Job, group
from derivant._operators.engine.network import MismatchError
from derivant._operators.quantities import Quantity
from derivant._operators.recipe import Recipe, reserved_bytes
from derivant._operators.structure import Structure
from derivant._operators.tasks import Candidate, Rejection, Task
from derivant._text import format_bytes, format_flops

_GUARD_LAUNCHES = 8
_SLOT_COPIES, _LEAST_SHARE = 3, 0.25
"""An outer gradient sums a cotangent for each slot, and copies it. Chunks leave room for that."""
_HANDICAPS = {"stream": 1.0, "loop": 1.05, "contract": 1.1}
"""Where the costs are close, the route whose cost is best known is the safer guess."""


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
        safe = {"loop"} if self.structure.discards else {"loop", "stream"}
        choice = _choose(
            self.structure, self.task, self.budget, lambda c: c.route in safe and not c.checks
        )
        assert choice.recipe is not None
        return choice.recipe


def choose(structure: Structure, task: Task, budget: int, route: str | None) -> Choice:
    return structure.remember(
        (task, budget, route),
        lambda: _choose(structure, task, budget, lambda c: route in (None, c.route)),
    )


def _choose(
    structure: Structure, task: Task, budget: int, allowed: Callable[[Candidate], bool]
) -> Choice:
    speed = speeds(structure.xp.device)
    rejections: list[Rejection] = []

    def reject(candidate: Candidate, text: str) -> None:
        rejections.append(Rejection(candidate.route, candidate.method, Reason(text)))

    drafts: list[tuple[float, Candidate, list[Job]]] = []
    for candidate in routes.candidates(structure, task):
        if isinstance(candidate, Rejection):
            rejections.append(candidate)
        elif allowed(candidate):
            quantity = Quantity(structure, task, candidate.route == "contract")
            try:
                jobs = group(
                    quantity.summands(candidate.terms), structure.dtype, structure.xp.device
                )
            except MismatchError:
                reject(candidate, "two paths split an axis in different ways")
            else:
                drafts.append((sum(job.chunked({}).cost.flops for job in jobs), candidate, jobs))

    def seconds(recipe: Recipe) -> float:
        guards = _GUARD_LAUNCHES * len(recipe.claims) * speed.launch
        return (recipe.cost.seconds + guards) * _HANDICAPS[recipe.candidate.route]

    recipes: list[Recipe] = []
    for flops, candidate, jobs in sorted(drafts, key=lambda draft: draft[0]):
        fitting = (seconds(recipe) for recipe in recipes if recipe.cost.peak_bytes <= budget)
        if flops / speed.flops > min(fitting, default=inf):
            reject(candidate, f"slower, with at least {format_flops(flops)}")
            continue
        # Under an outer gradient each job keeps what it hoisted, so the jobs share the budget.
        share = (budget - reserved_bytes(structure, task, candidate)) / max(1, len(jobs))
        modest = share * max(1 - _SLOT_COPIES * structure.slot_bytes / max(budget, 1), _LEAST_SHARE)
        recipes.append(Recipe(structure, task, candidate, [job.fit(modest, share) for job in jobs]))

    def badness(recipe: Recipe) -> tuple[float, float]:
        return budget if recipe.cost.peak_bytes <= budget else least_budget(recipe), seconds(recipe)

    recipes.sort(key=badness)
    for other in recipes[1:]:
        if other.cost.peak_bytes > budget:
            reject(other.candidate, f"needs {format_bytes(least_budget(other))}")
        else:
            ratio = seconds(other) / max(seconds(recipes[0]), speed.launch)
            reject(
                other.candidate,
                f"about {ratio:.1f}× the time, with {format_flops(other.cost.flops)}",
            )
    return Choice(structure, task, budget, next(iter(recipes), None), rejections)


def least_budget(recipe: Recipe) -> float:
    """The budget at which a recipe that was fitted to too small a one is found to fit."""
    largest = max((chunking.cost.peak_bytes for chunking in recipe.chunkings), default=0)
    reserved = reserved_bytes(recipe.structure, recipe.task, recipe.candidate)
    return reserved + largest * len(recipe.chunkings)
