"""What an adapter has to know of a model: its modules, and which tensors they share."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol


class LayerKind(Enum):
    """How a module uses its `weight`."""

    LINEAR = auto()
    """Stored as outputs × inputs."""
    TRANSPOSED_LINEAR = auto()
    """GPT-2's `Conv1D`, stored as inputs × outputs."""
    CONVOLUTION = auto()
    EMBEDDING = auto()
    OTHER = auto()
    UNKNOWN = auto()


class ModuleFacts(NamedTuple):
    kind: LayerKind
    state: Sequence[str]
    """The names of its own parameters and saved buffers."""
    is_leaf: bool
    """Whether a copy of it holds no other tensors than those, and can stand in its place."""
    why_other: str = ""
    """If its kind is `OTHER`: why factors would not act as a change of its weight."""
    is_head: bool = False


class Architecture(NamedTuple):
    layers: Mapping[str, ModuleFacts]
    """By the module's path."""
    tied: Sequence[Sequence[str]]
    """Groups of names that are one tensor."""
    rename: Callable[[str], str | None]
    """From a name in a file to that in the model, or `None` if loading fuses or splits it."""
    ignored: Sequence[str] = ()
    """Regular expressions for what older files hold, and the model no longer reads."""
    library: str = ""
    class_name: str = ""
    is_from_file: bool = False
    """Whether it is only what the names and shapes of the tensors show."""

    def layer_of(self, name: str) -> ModuleFacts | None:
        """The module that holds a tensor, if the model has that tensor."""
        path, _, attribute = name.rpartition(".")
        layer = self.layers.get(path)
        return layer if layer and attribute in layer.state else None


class LayersBackend(Protocol):
    """Each builds the model without its weights."""

    def from_function(self, build: Callable[[], Any]) -> Architecture | None:
        """`None` if `build` gives no module."""

    def from_transformers(self, class_name: str, config: Mapping[str, Any]) -> Architecture | None:
        """`None` if the library has no such class."""

    def from_diffusers(self, class_name: str, config: Mapping[str, Any]) -> Architecture | None:
        """`None` if the library has no such class."""

    def transformers_settings(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """With defaults filled in and old spellings replaced, so that two can be compared."""
