"""What `transformers` adds to a model: heads, and other names for its tensors in files.

The renaming is not in its documented interface. This is the only file that uses it.
"""

from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from derivant._backends.layers import Architecture


def with_heads_and_names(architecture: Architecture, model: Any) -> Architecture:
    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    layers = {
        path: layer._replace(is_head=model.get_submodule(path) not in body)
        for path, layer in architecture.layers.items()
    }
    state, prefix = model.state_dict(), model.base_model_prefix
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def rename(name: str) -> str:
        renamed, converter = rename_source_key(name, renamings, converters, prefix, state)
        # A converter fuses, splits or permutes, so the model has no tensor with these values.
        if converter is not None and renamed in state:
            return f"{name} (converted on loading)" if name in state else name
        if renamed not in state:
            renamed, _ = rename_source_key(name, [], [], prefix, state)
        return renamed

    return architecture._replace(layers=layers, rename=rename)
