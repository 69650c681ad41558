"""Where each change goes in a peft adapter.

A layer gets factors if they act as a change of its weight. Any other change is kept whole: in a
copy of its module if peft can make one, and otherwise under the base's own key, which peft loads
over the base's tensor.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from derivant._backends.layers import Architecture, LayerKind, ModuleFacts
from derivant._cli.svd.changes import Change, ChangeKind
from derivant._cli.svd.checkpoints import StoredTensor
from derivant._cli.svd.plan import (
    IS_A_VECTOR,
    Action,
    Decision,
    why_new,
    why_not_real,
    why_unusable,
)
from derivant._cli.svd.selection import Selection

BATCH_COUNT = "num_batches_tracked"
"""Older checkpoints lack this buffer of BatchNorm, and PyTorch starts it at 0."""
NOT_IN_THE_BASE = ChangeKind.NEW, ChangeKind.GROWN
IS_A_HEAD, IS_TIED = "is in a head", "is tied to another layer's weight"


class AdapterPlan(NamedTuple):
    architecture: Architecture
    decisions: Sequence[Decision]
    copies: Mapping[str, Mapping[str, StoredTensor | None]]
    """The whole state of each module that peft is to copy. `None` is a missing `BATCH_COUNT`."""

    def changes(self, action: Action) -> list[Change]:
        return [decision.change for decision in self.decisions if decision.action is action]

    @property
    def overwriting(self) -> list[Change]:
        whole = self.changes(Action.KEEP_WHOLE)
        return [change for change in whole if module_of(change) not in self.copies]

    @property
    def unknown(self) -> list[str]:
        """The matrices for which it would take a guess to write factors."""
        layers, factored = self.architecture.layers, self.changes(Action.FACTOR)
        return [c.name for c in factored if layers[module_of(c)].kind is LayerKind.UNKNOWN]


def module_of(change: Change) -> str:
    return change.name.rpartition(".")[0]


def plan_adapter(
    changes: Sequence[Change], architecture: Architecture, selection: Selection
) -> AdapterPlan:
    # The base has no value for a new tensor, so only skipping its whole module leaves it out.
    wanted_modules = {module_of(change) for change in changes if not selection.skips(change.pair)}
    decisions = {}
    for change in changes:
        is_needed = change.kind in NOT_IN_THE_BASE and module_of(change) in wanted_modules
        is_selected = is_needed or selection.has(change.pair)
        decisions[change.name] = _decide(change, architecture, selection, is_selected)
    _keep_ties_mergeable(decisions, architecture, selection)
    while True:
        plan = AdapterPlan(architecture, [*decisions.values()], _copies(decisions, architecture))
        # An overwritten tensor changes under all its names, so factors would add the change again.
        overwritten = {change.name for change in plan.overwriting}
        doubled = [
            name
            for group in architecture.tied
            if not overwritten.isdisjoint(group)
            for name in _with_action(Action.FACTOR, group, decisions)
        ]
        if not doubled:
            return plan
        for name in doubled:
            decisions[name] = _tied_and_whole(decisions[name])


def _decide(
    change: Change, architecture: Architecture, selection: Selection, is_selected: bool
) -> Decision:
    layer = architecture.layer_of(change.name)
    if change.kind is ChangeKind.NONE:
        return Decision(change, Action.PASS_OVER)
    if change.kind is ChangeKind.ROUNDING:
        return Decision(change, Action.PASS_OVER, f"is the base's, rounded to {change.tuned.dtype}")
    if layer is None and not architecture.is_from_file:
        if change.kind is ChangeKind.MISSING:
            return Decision(change, Action.PASS_OVER, "is only in the base, and is not used")
        if any(re.search(pattern, change.name) for pattern in architecture.ignored):
            return Decision(change, Action.PASS_OVER, "is ignored as the model is loaded")
    if reason := why_unusable(change, is_selected=is_selected):
        return Decision(change, Action.LEAVE_OUT, reason)
    if architecture.rename(change.tuned.name) is None:
        return Decision(change, Action.LEAVE_OUT, "is fused or split as the model is loaded")
    if layer is None:
        model = architecture.class_name or "the model"
        return Decision(change, Action.LEAVE_OUT, f"is not a tensor of {model}")
    if reason := _why_no_factors(change, layer):
        return Decision(change, Action.KEEP_WHOLE, reason)
    if layer.is_head and not selection.insists_on_factors(change.pair):
        return Decision(change, Action.KEEP_WHOLE, IS_A_HEAD)
    return Decision(change, Action.FACTOR)


def _why_no_factors(change: Change, layer: ModuleFacts) -> str:
    if change.kind in NOT_IN_THE_BASE:
        return why_new(change)
    if not change.tuned.is_floating or change.dtype.startswith("complex"):
        return why_not_real(change)
    if sum(size > 1 for size in change.tuned.shape) < 2:
        return IS_A_VECTOR
    if not change.name.endswith(".weight") or not change.tuned.is_matrix:
        return "is no weight that peft has factors for"
    return layer.why_other


def _with_action(
    action: Action, names: Sequence[str], decisions: Mapping[str, Decision]
) -> list[str]:
    return [name for name in names if name in decisions and decisions[name].action is action]


def _tied_and_whole(decision: Decision) -> Decision:
    return Decision(decision.change, Action.KEEP_WHOLE, IS_TIED)


def _keep_ties_mergeable(
    decisions: dict[str, Decision], architecture: Architecture, selection: Selection
) -> None:
    """`merge_and_unload` adds each layer's factors to its weight, and so to every tied layer's.

    That is right only if all the others are copies.
    """
    for group in architecture.tied:
        factored = _with_action(Action.FACTOR, group, decisions)
        if not factored or selection.insists_on_factors(decisions[factored[0]].change.pair):
            continue
        has_unchanged_name = bool(_with_action(Action.PASS_OVER, group, decisions))
        for name in factored if has_unchanged_name else factored[1:]:
            decisions[name] = _tied_and_whole(decisions[name])


def _copies(
    decisions: Mapping[str, Decision], architecture: Architecture
) -> dict[str, dict[str, StoredTensor | None]]:
    whole = defaultdict(set)
    for name in _with_action(Action.KEEP_WHOLE, [*decisions], decisions):
        path, _, attribute = name.rpartition(".")
        whole[path].add(attribute)
    copies = {}
    for path, attributes in whole.items():
        layer = architecture.layers[path]
        own = {attribute: decisions.get(f"{path}.{attribute}") for attribute in layer.state}
        state = {attribute: _value(decision) for attribute, decision in own.items()}
        is_complete = all(tensor or attribute == BATCH_COUNT for attribute, tensor in state.items())
        has_factors = any(each and each.action is Action.FACTOR for each in own.values())
        # A bias alone is no reason to store the unchanged matrix beside it.
        has_matrix = any(tensor and tensor.is_matrix for tensor in state.values())
        is_needless = has_matrix and attributes == {"bias"}
        if layer.is_leaf and is_complete and not (has_factors or is_needless):
            copies[path] = state
    return _without_namesakes(copies, architecture)


def _value(decision: Decision | None) -> StoredTensor | None:
    """What a copy of its module is to hold: the base's tensor, unless the tuned one is kept."""
    if decision is None:
        return None
    tuned, base = decision.change.pair.sources
    if decision.action is Action.KEEP_WHOLE:
        return tuned
    fits = base and not base.quantization and (tuned is None or tuned.shape == base.shape)
    return base if fits else None


def namesakes(architecture: Architecture) -> defaultdict[str, set[str]]:
    """The other paths that peft takes a path to mean: "norm" is "layers.0.norm" too."""
    longer = defaultdict(set)
    for path in architecture.layers:
        for dot in re.finditer(r"\.", path):
            longer[path[dot.end() :]].add(path)
    return longer


def is_literal(path: str) -> bool:
    """Whether it keeps its meaning where peft reads it as a regular expression."""
    return re.fullmatch(r"[\w.-]+", path) is not None


def _without_namesakes(
    copies: dict[str, dict[str, StoredTensor | None]], architecture: Architecture
) -> dict[str, dict[str, StoredTensor | None]]:
    """Those that `modules_to_save` can name without naming a module that is not to be copied."""
    longer = namesakes(architecture)
    kept: dict[str, dict[str, StoredTensor | None]] = {}
    for path in sorted(copies, key=len, reverse=True):  # a namesake is longer, so it comes first
        is_inside_another = any(f".{path}." in other for other in architecture.layers)
        if longer[path] <= kept.keys() and not is_inside_another and is_literal(path):
            kept[path] = copies[path]
    return kept
