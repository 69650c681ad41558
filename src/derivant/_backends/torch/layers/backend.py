"""Building a model without its weights, from a function or from a library's config."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import nn

from derivant._backends.layers import Architecture, LayersBackend
from derivant._backends.torch.layers.describe import describe


@contextmanager
def _without_weights() -> Iterator[None]:
    """Only parameters go to the meta device, since constructors read other tensors' values."""

    def emptied(module: nn.Module, name: str, parameter: Any) -> Any:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return None  # one that is tied to another stays the same object
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield


def _pretrained() -> Any:
    """Imported when it is needed, since it imports `transformers`."""
    return import_module("derivant._backends.torch.layers.pretrained")


def _described(model: nn.Module) -> Architecture:
    library = type(model).__module__.partition(".")[0]
    architecture = describe(model)
    if library in ("transformers", "diffusers"):
        architecture = architecture._replace(library=library, class_name=type(model).__name__)
    if any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        return _pretrained().with_heads_and_names(architecture, model)
    return architecture


class TorchLayers(LayersBackend):
    def from_function(self, build: Callable[[], Any]) -> Architecture | None:
        with _without_weights():
            model = build()
        return _described(model) if isinstance(model, nn.Module) else None

    def from_transformers(self, class_name: str, config: Mapping[str, Any]) -> Architecture | None:
        kind = _model_class("transformers", class_name)
        if kind is None:
            return None
        settings = _pretrained().parsed_config(kind.config_class, config)
        with torch.device("meta"):
            model = kind(settings)
        return _described(model)

    def from_diffusers(self, class_name: str, config: Mapping[str, Any]) -> Architecture | None:
        kind = _model_class("diffusers", class_name)
        return None if kind is None else self.from_function(lambda: kind.from_config(dict(config)))

    def transformers_settings(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        kinds = import_module("transformers").CONFIG_MAPPING
        if config.get("model_type") not in kinds:
            return config
        return _pretrained().parsed_config(kinds[config["model_type"]], config).to_dict()


def _model_class(library: str, name: str) -> Any:
    """Only the library's own: a config never has us run code that came with a checkpoint."""
    kind = getattr(import_module(library), name, None)
    return kind if isinstance(kind, type) and issubclass(kind, nn.Module) else None


BACKEND = TorchLayers()
