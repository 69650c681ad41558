"""What every feature needs of a framework: its trees, its arrays' specs, and copies on the host.

Each feature has a small protocol of its own beside this one. Everything above these protocols is
written once, for every framework.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from derivant._backends.arrays import Arrays
from derivant._ir.specs import Array, Spec
from derivant._util.state.reads import Habits


class Tree(Protocol):
    """The structure of a pytree."""

    def unflatten(self, leaves: Any, /) -> Any: ...

    def flatten_up_to(self, tree: Any, /) -> list[Any]: ...


class Adapted(NamedTuple):
    """A function of a model and that model, as a function of a pytree and that pytree."""

    f: Callable[[Any], Any]
    x: Any


class Core(Protocol):
    """Plain NumPy has one too, for the checker."""

    name: str

    def owns(self, leaf: Any) -> bool:
        """Whether a leaf is one of the framework's arrays."""

    def flatten(self, tree: Any) -> tuple[list[Any], Tree]: ...

    def paths(self, tree: Any) -> list[str]:
        """The key path of each leaf, such as `['w'][0]`."""

    def spec(self, array: Array) -> Spec: ...

    def to_numpy(self, array: Array) -> Any:
        """The same values on the host. They must not be written to."""


class Backend(Core, Protocol):
    """The core of a framework that has devices and a compiler."""

    habits: Habits

    def arrays(self, leaves: Sequence[Any], device_group: Any = None) -> Arrays:
        """Operations on the device of `leaves`, whose chunk loops `device_group` shares."""

    def adapt_models(
        self, f: Callable[[Any], Any], x: Any, batched: bool, call: str
    ) -> Adapted | None:
        """`None` unless `x` holds a model that is more than a plain pytree."""

    def wait(self, leaves: Sequence[Array]) -> None:
        """Return once the work that was launched for `leaves` is done."""

    def compile_counter(self) -> AbstractContextManager[Callable[[], int]]:
        """Gives a function that says how many compiles there have been so far."""

    def environment(self) -> dict[str, Any]:
        """Versions and thread counts, for benchmark records."""
