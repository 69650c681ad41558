"""JAX, for Jacobians, Hessians and Laplacians."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from derivant._backends.jax.capture.linearize import linearize
from derivant._backends.jax.capture.second_order import trace
from derivant._backends.jax.core.mesh import MeshGroup
from derivant._backends.jax.core.nnx import VariableUpdates
from derivant._backends.jax.core.typed_axes import ExplicitAxes
from derivant._backends.operators import Linearization, OperatorBackend, Traced
from derivant._ir.specs import Array


class _JaxOperators:
    trace = staticmethod(trace)
    device_group = MeshGroup.of
    sharding_adapter = ExplicitAxes

    def linearize(
        self, function: Traced, inputs: Sequence[Array], call: str
    ) -> Callable[[], Linearization]:
        updates = VariableUpdates()

        def with_updates(point: Sequence[Array]) -> tuple[Sequence[Array], Any]:
            (outputs, aux), values = updates.during(lambda: function(point))
            return outputs, (aux, values)

        both = linearize(with_updates, inputs, call)
        aux, values = both.aux
        updates.apply(values)
        linearization = replace(both, aux=aux)
        return lambda: linearization


BACKEND: OperatorBackend = _JaxOperators()
