"""JAX's trees and arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from derivant._backends.core import Adapted, Backend, Tree
from derivant._backends.jax.core.arrays import arrays_for
from derivant._backends.jax.core.equinox import without_settings
from derivant._backends.jax.core.nnx import with_updates
from derivant._backends.jax.core.state import HABITS
from derivant._backends.jax.core.values import spec_of
from derivant._ir.specs import Array

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


class _JaxCore:
    name = "jax"
    habits = HABITS
    arrays = staticmethod(arrays_for)
    spec = staticmethod(spec_of)

    def adapt_models(
        self, f: Callable[[Any], Any], x: Any, batched: bool, call: str
    ) -> Adapted | None:
        return with_updates(f, x) or without_settings(f, x)

    def owns(self, leaf: Any) -> bool:
        return isinstance(leaf, jax.Array)

    def flatten(self, tree: Any) -> tuple[list[Any], Tree]:
        return jax.tree.flatten(tree)

    def paths(self, tree: Any) -> list[str]:
        return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]

    def wait(self, leaves: Sequence[Array]) -> None:
        for leaf in leaves:
            leaf.block_until_ready()

    def to_numpy(self, array: Array) -> Any:
        if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        values = np.asarray(array)  # NumPy widens it, because JAX would compile for each shape
        return values.astype(np.float32) if values.dtype == "bfloat16" else values

    @contextmanager
    def compile_counter(self) -> Iterator[Callable[[], int]]:
        events = []

        def listen(event: str, duration_secs: float, **details: Any) -> None:
            if event == _COMPILE_EVENT:
                events.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield events.__len__
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    def environment(self) -> dict[str, Any]:
        return {"versions": {"jax": jax.__version__, "jaxlib": version("jaxlib")}}


CORE: Backend = _JaxCore()
