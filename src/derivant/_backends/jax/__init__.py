"""The JAX back end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from derivant._backends.jax import selftest
from derivant._backends.jax.arrays import arrays_for
from derivant._backends.jax.explicit import Explicit
from derivant._backends.jax.linearize import linearize
from derivant._backends.jax.team import Devices
from derivant._backends.jax.trace import trace
from derivant._backends.protocol import Backend, Linearization, Traced, Tree
from derivant._graph.specs import Array

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


class _Jax:
    name = "jax"
    arrays = staticmethod(arrays_for)
    trace = staticmethod(trace)
    team = Devices.of
    border = Explicit

    def linearize(
        self, function: Traced, inputs: Sequence[Array], call: str
    ) -> Callable[[], Linearization]:
        linearization = linearize(function, inputs, call)
        return lambda: linearization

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
        return np.asarray(array.astype("float32") if array.dtype == "bfloat16" else array)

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

    def checking(self, call: str) -> AbstractContextManager[Any]:
        """TF32 would leave float32 with three digits."""
        for hook in selftest.JAXPRS, selftest.LISTENING, selftest.ITEMS:
            hook.require(call)
        return jax.default_matmul_precision("highest")

    def environment(self) -> dict[str, Any]:
        return {"versions": {"jax": jax.__version__, "jaxlib": version("jaxlib")}}


BACKEND: Backend = _Jax()
