"""Letting a function update the variables of a Flax NNX model while it is differentiated.

NNX refuses a write from another trace than the variable's own, since a tracer would escape. So the
variable is lent to our trace, and its new value leaves that as an auxiliary result.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import jax

from derivant._backends.core import Adapted
from derivant._backends.jax.core import internals
from derivant._util.patch import Patch


class _Lending(threading.local):
    trace: Any = None
    """The trace to which this thread lends variables."""


_thread = _Lending()


def _variable_class() -> type | None:
    return getattr(sys.modules.get("flax.nnx"), "Variable", None)


def is_variable(value: Any) -> bool:
    kind = _variable_class()
    return kind is not None and isinstance(value, kind)


def is_untrained(value: Any) -> bool:
    """Whether it is a variable that `nnx.grad` leaves out, such as a batch statistic."""
    return is_variable(value) and not isinstance(value, sys.modules["flax.nnx"].Param)


def is_model(value: Any) -> bool:
    """Or an optimiser, a variable, or anything else of NNX's that can be updated in place."""
    module = sys.modules.get("flax.nnx")
    return module is not None and isinstance(value, module.Pytree | module.Variable)


def adopting_models() -> AbstractContextManager[None]:
    """All objects count as the current trace's own. The caller has to undo what is written."""
    if _variable_class() is None:
        return nullcontext()
    trace = internals.nnx_trace()

    def is_valid(proceed: Callable[[Any], bool], state: Any) -> bool:
        return proceed(state) or internals.nnx_trace() == trace

    return internals.nnx_trace_checks().listening(is_valid)


@cache
def _write_check() -> Patch:
    return Patch(_variable_class(), internals.NNX_WRITE_CHECK)


class VariableUpdates:
    def __init__(self) -> None:
        self._variables: list[Any] = []

    def during(self, function: Callable[[], Any]) -> tuple[Any, list[Any]]:
        """The result of `function`, and the values that it gave to variables from outside."""
        if _variable_class() is None:
            return function(), []
        with self._lending():
            return function(), [variable.get_raw_value() for variable in self._variables]

    @contextmanager
    def _lending(self) -> Iterator[None]:
        trace, returns = internals.nnx_trace(), []

        def check(proceed: Callable[[Any], None], variable: Any) -> None:
            if not internals.nnx_can_write(variable) and internals.nnx_trace() == trace:
                self._variables.append(variable)
                returns.append(internals.nnx_lend(variable))
            proceed(variable)

        outer, _thread.trace = _thread.trace, trace
        try:
            with _write_check().listening(check):
                yield
        finally:
            _thread.trace = outer
            for give_back in returns:
                give_back()

    def apply(self, values: Sequence[Any]) -> None:
        """In the caller's trace, where NNX decides whether the write is allowed."""
        for variable, value in zip(self._variables, values, strict=True):
            variable.set_raw_value(value)


def with_updates(f: Callable[[Any], Any], x: Any) -> Adapted | None:
    """A model is a pytree, so `f` gets a copy. Its updates go to the model, as in `nnx.grad`."""
    kind = _variable_class()
    if kind is None or isinstance(x, jax.Array):
        return None

    def variables_of(tree: Any) -> list[Any]:
        leaves = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, kind))
        return [leaf for leaf in leaves if isinstance(leaf, kind)]

    originals = variables_of(x)
    writable = list(map(internals.nnx_can_write, originals))
    if not any(writable):
        return None

    def updating(given: Any) -> Any:
        copies = variables_of(given)
        before = [variable.get_raw_value() for variable in copies]
        result = f(given)
        if _thread.trace is not None and _thread.trace == internals.nnx_trace():
            for i, variable in enumerate(copies):
                if writable[i] and variable.get_raw_value() is not before[i]:
                    originals[i].set_raw_value(variable.get_raw_value())
        return result

    return Adapted(updating, x)
