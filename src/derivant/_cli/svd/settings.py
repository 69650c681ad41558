"""The settings in which two models' configs differ. No adapter holds them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from derivant._backends import for_layers
from derivant._backends.layers import Architecture
from derivant._cli.svd.checkpoints import Checkpoint
from derivant._cli.svd.locations import read_config

_BOOKKEEPING = {"architectures", "dtype", "torch_dtype", "transformers_version", "use_cache"}
_BOOKKEEPING |= {"label2id", "gradient_checkpointing"}
_COMPARED_WHOLE = {"id2label", "task_specific_params"}


class ChangedSetting(NamedTuple):
    name: str
    tuned: Any
    base: Any


def changed_settings(
    tuned: Checkpoint, base: Checkpoint, architecture: Architecture
) -> list[ChangedSetting]:
    configs: list[Mapping[str, Any]] = [read_config(side.location.folder) for side in (tuned, base)]
    if not all(configs):
        return []
    if architecture.library == "transformers":
        # It may refuse the base's config, with any error. Then the two files are compared.
        with suppress(Exception):
            configs = [for_layers().transformers_settings(config) for config in configs]
    return list(_differing(configs[0], configs[1], ""))


def _differing(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], prefix: str
) -> Iterator[ChangedSetting]:
    for key in sorted({*ours, *theirs}, key=str):
        a, b = ours.get(key), theirs.get(key)
        if str(key).startswith("_") or key in _BOOKKEEPING or a == b:
            continue
        are_dicts = isinstance(a, dict) and isinstance(b, dict)
        if are_dicts and key not in _COMPARED_WHOLE:
            yield from _differing(ours[key], theirs[key], f"{prefix}{key}.")
            continue
        if are_dicts and key == "id2label" and len(ours[key]) != len(theirs[key]):
            yield ChangedSetting(f"{prefix}num_labels", len(ours[key]), len(theirs[key]))
        yield ChangedSetting(f"{prefix}{key}", a, b)
