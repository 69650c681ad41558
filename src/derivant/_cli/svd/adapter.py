"""The files of a LoRA adapter, as `peft` reads them."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from derivant._backends.layers import LayerKind
from derivant._cli.svd.adapter_plan import AdapterPlan, is_literal, module_of, namesakes
from derivant._cli.svd.changes import Change
from derivant._cli.svd.checkpoints import metadata_of
from derivant._cli.svd.factoring import CALL, FactorLimits, factor_each
from derivant._cli.svd.plan import Action, Retention
from derivant._cli.svd.tensor_file import tensor_writer
from derivant._ragged.svd.api import Factors

FILES = _WEIGHTS, _CONFIG = "adapter_model.safetensors", "adapter_config.json"
_PREFIX = "base_model.model."
_NO_TARGETS = "dummy-target-modules"
"""peft's word for an adapter without factors. It refuses an empty list."""
_MOST_PATTERNS = 256
"""peft tries each on every module, and is ten times slower once they outgrow `re`'s cache."""


def holds_our_adapter(weights: Path) -> bool:
    return metadata_of(weights).get("producer") == CALL


def write(
    folder: Path, plan: AdapterPlan, limits: FactorLimits, base_name: str | None
) -> dict[str, Retention]:
    factored = {module_of(change): change for change in plan.changes(Action.FACTOR)}
    with tensor_writer(folder) as writer:

        def add(change: Change, factors: Factors) -> None:
            path = module_of(change)
            kind = plan.architecture.layers[path].kind
            for key, array in _lora_tensors(kind, change, factors):
                writer.add(f"{_PREFIX}{path}.{key}", array)

        retentions = factor_each([*factored.values()], limits, add)
        for path, state in plan.copies.items():
            for attribute, tensor in state.items():
                if tensor is None:
                    writer.add(f"{_PREFIX}{path}.{attribute}", np.zeros((), np.int64))
                else:
                    writer.copy(f"{_PREFIX}{path}.{attribute}", tensor)
        for change in plan.overwriting:
            path, _, attribute = change.name.rpartition(".")
            key = f"{path}.base_layer.{attribute}" if path in factored else change.name
            writer.copy(_PREFIX + key, change.tuned)
        writer.save(folder / _WEIGHTS, {"format": "pt", "producer": CALL})
    ranks = {path: retentions[change.name].rank for path, change in factored.items()}
    config = _config(plan, ranks, base_name)
    (folder / _CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
    return retentions


def _lora_tensors(kind: LayerKind, change: Change, factors: Factors) -> Iterator[tuple[str, Any]]:
    """B @ A is the change from inputs to outputs. Each has the square root of the singular values.

    That keeps both within the range of half precision, and of like size for further training.
    """
    root = np.sqrt(factors.S)
    left, right = factors.U * root, root[:, None] * factors.Vh
    if kind is LayerKind.EMBEDDING:
        yield from {"lora_embedding_A": left.T, "lora_embedding_B": right.T}.items()
    elif kind is LayerKind.TRANSPOSED_LINEAR:
        yield from {"lora_A.weight": left.T, "lora_B.weight": right.T}.items()
    else:  # in a convolution, A has the kernel's extent, and B is pointwise
        _, inputs, *kernel = change.tuned.shape
        yield "lora_A.weight", right.reshape(-1, inputs, *kernel)
        yield "lora_B.weight", left.reshape(*left.shape, *[1 for _ in kernel])


def _config(plan: AdapterPlan, ranks: Mapping[str, int], base_name: str | None) -> dict[str, Any]:
    """Alpha equals the rank in every module, so the factors are not scaled."""
    architecture = plan.architecture
    longer = namesakes(architecture)
    # A file alone does not show the modules that have no tensors, which may be namesakes too.
    is_exact = not architecture.is_from_file and all(
        is_literal(path) and not longer[path] for path in ranks
    )
    targets: str | list[str] = [*ranks] if is_exact else "|".join(map(re.escape, ranks))
    rank = max(ranks.values(), default=1)
    others = {path: own for path, own in ranks.items() if own != rank}
    patterns = others if is_exact and len(others) <= _MOST_PATTERNS else _grouped_by_rank(others)
    kinds = {architecture.layers[path].kind for path in ranks}
    loader = {"base_model_class": architecture.class_name, "parent_library": architecture.library}
    return {
        "peft_type": "LORA",
        "base_model_name_or_path": base_name,
        # With a task, peft would demand a copy of the head, changed or not.
        "task_type": None,
        "auto_mapping": loader if architecture.library else None,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": patterns,
        "alpha_pattern": patterns,
        "lora_dropout": 0.0,
        "target_modules": targets or _NO_TARGETS,
        "fan_in_fan_out": LayerKind.TRANSPOSED_LINEAR in kinds,
        "bias": _bias_setting(plan, ranks),
        "modules_to_save": sorted(plan.copies) or None,
    }


def _grouped_by_rank(ranks: Mapping[str, int]) -> dict[str, int]:
    """A regular expression for each rank, which matches only whole paths."""
    paths = defaultdict(list)
    for path, rank in ranks.items():
        paths[rank].append(re.escape(path))
    return {f"^(?:{'|'.join(paths[rank])})": rank for rank in sorted(paths)}


def _bias_setting(plan: AdapterPlan, factored: Collection[str]) -> str:
    """Which biases peft trains and saves again. With any, it warns that the base was changed."""
    if not (overwriting := plan.overwriting):
        return "none"
    return "lora_only" if all(module_of(change) in factored for change in overwriting) else "all"
