"""What `transformers` adds to a model: heads, and other names for its tensors in files.

These are not in its documented interface, and this is the only file that uses them.
"""

import re
from collections.abc import Mapping
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from derivant._backends.layers import Architecture, LayerKind

_MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
_REFUSED_IN_MAMBAS = (".conv1d", ".out_proj")
"""peft raises if these layers have factors, since fused kernels read their weights."""
_ALWAYS_IGNORED = r"rotary_emb\.inv_freq$", r"\.position_ids$", r"\.masked_bias$"


def parsed_config(kind: Any, config: Mapping[str, Any]) -> Any:
    # The attention kernel changes no tensor, and the one that is named may not be installed.
    return kind.from_dict(kind._decode_special_floats(dict(config)), attn_implementation="eager")


def with_heads_and_names(architecture: Architecture, model: Any) -> Architecture:
    state, prefix = model.state_dict(), model.base_model_prefix
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def rename(name: str) -> str | None:
        renamed, converter = rename_source_key(name, renamings, converters, prefix, state)
        if renamed not in state:
            as_it_is, _ = rename_source_key(name, [], [], prefix, state)
            if as_it_is in state or converter is None:
                return architecture.rename(as_it_is)
        return architecture.rename(renamed) if converter is None else None

    def peft_loads_factors(path: str) -> bool:
        """It renames an adapter's keys as if they were an old file's, which may spoil them."""
        key = f"base_model.model.{path}.lora_A.weight"
        is_refused = model.config.model_type in _MAMBAS and path.endswith(_REFUSED_IN_MAMBAS)
        return not is_refused and key.endswith(rename_source_key(key, renamings, [])[0])

    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    layers = {}
    for path, layer in architecture.layers.items():
        if layer.kind is not LayerKind.OTHER and not peft_loads_factors(path):
            why = "is in a layer whose factors peft cannot load in this model"
            layer = layer._replace(kind=LayerKind.OTHER, why_other=why)
        layers[path] = layer._replace(is_head=model.get_submodule(path) not in body)
    unsaved = [f"^{re.escape(name)}$" for name, _ in model.named_buffers() if name not in state]
    ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), *unsaved, *_ALWAYS_IGNORED]
    return architecture._replace(layers=layers, rename=rename, ignored=ignored)
