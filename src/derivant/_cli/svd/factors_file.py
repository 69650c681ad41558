"""The default output: one safetensors file in the format `derivant-svd`, version 1."""

import json
from collections.abc import Sequence
from pathlib import Path

from derivant._cli.svd.changes import Change, ChangeKind
from derivant._cli.svd.checkpoints import metadata_of
from derivant._cli.svd.factoring import FactorLimits, factor_each
from derivant._cli.svd.plan import (
    IS_A_VECTOR,
    Action,
    Decision,
    Retention,
    why_new,
    why_not_real,
    why_unusable,
)
from derivant._cli.svd.selection import Selection
from derivant._cli.svd.tensor_file import tensor_writer
from derivant._ragged.svd.api import Factors

_FORMAT, _VERSION = "derivant-svd", "1"


def holds_factors(path: Path) -> bool:
    return metadata_of(path).get("format") == _FORMAT


def decide_without_base(change: Change, selection: Selection) -> Decision:
    if reason := why_unusable(change, is_selected=selection.has(change.pair)):
        return Decision(change, Action.LEAVE_OUT, reason)
    if not change.tuned.is_matrix:
        return Decision(change, Action.LEAVE_OUT, IS_A_VECTOR)
    if not change.tuned.is_floating:
        return Decision(change, Action.LEAVE_OUT, f"is {change.tuned.dtype}")
    return Decision(change, Action.FACTOR)


def decide(change: Change, selection: Selection) -> Decision:
    is_same = change.kind is ChangeKind.NONE
    if reason := why_unusable(change, is_selected=selection.has(change.pair)):
        return Decision(change, Action.PASS_OVER if is_same else Action.LEAVE_OUT, reason)
    if change.kind is ChangeKind.NEW:
        return Decision(change, Action.KEEP_WHOLE, why_new(change))
    if change.tuned.is_matrix and change.tuned.is_floating:
        return Decision(change, Action.FACTOR)  # if unchanged too: readers look up every matrix
    if is_same:
        return Decision(change, Action.PASS_OVER)
    reason = IS_A_VECTOR if change.tuned.is_floating else why_not_real(change)
    return Decision(change, Action.KEEP_WHOLE, reason)


def write(
    path: Path, decisions: Sequence[Decision], limits: FactorLimits, *, is_difference: bool
) -> dict[str, Retention]:
    factored = [change for change, action, _ in decisions if action is Action.FACTOR]
    whole = [change for change, action, _ in decisions if action is Action.KEEP_WHOLE]
    base_names = {
        change.name: base.name
        for change, _, _ in decisions
        if change.pair.tuned and (base := change.pair.base) and base.name != change.name
    }
    metadata = {
        "format": _FORMAT,
        "version": _VERSION,
        "shapes": json.dumps({change.name: change.compared.shape for change in factored}),
        "difference": json.dumps(is_difference),
        "base_names": json.dumps(base_names),
    }
    with tensor_writer(path.parent) as writer:

        def add(change: Change, factors: Factors) -> None:
            for part, array in factors._asdict().items():
                writer.add(f"{change.name}.{part}", array)
            if change.kind is ChangeKind.GROWN:
                writer.copy(f"{change.name}.added", change.tuned, first_row=len(factors.U))

        retentions = factor_each(factored, limits, add)
        for change in whole:
            writer.copy(f"{change.name}.whole", change.tuned)
        writer.save(path, metadata)
    return retentions
