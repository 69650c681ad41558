"""Handing each operation of a JAX function to a handler, inside jit, scan and cond too."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import jax

from derivant._backends.check import FlatFunction, Handler, InterceptedCall, Role
from derivant._backends.jax.core import internals
from derivant._backends.jax.core.jaxprs import UNROLLED, evaluate, open_up
from derivant._backends.jax.core.values import is_floating
from derivant._ir.specs import Array
from derivant._util.source import Line, calling_line, in_package, is_plumbing


def intercept(function: FlatFunction, handler: Handler, only_cuts: bool) -> FlatFunction:
    """Every operation is handled, since only so is it known which arrays carry a derivative."""

    def intercepted(inputs: Sequence[Array]) -> Sequence[Array]:
        interceptor = _Interceptor(handler, inputs)
        with ExitStack() as stack:
            for patch in internals.item_patches():
                stack.enter_context(patch.listening(interceptor.item))
            stack.enter_context(interceptor.trace.installed())
            return function(inputs)

    return intercepted


def _is_floating(value: Any) -> bool:
    return is_floating(jax.typeof(value))


class _Interceptor:
    def __init__(self, handler: Handler, inputs: Sequence[Array]) -> None:
        self.trace = internals.Listening(self._operation)
        self._handler = handler
        self._active = {id(x): x for x in inputs}
        """The arrays that carry a derivative, by identity."""
        self._line: Line | None = None
        """The line of the equation being run, once inside a jaxpr."""
        self._in_library = False

    def item(self, proceed: Callable[..., Any], array: Array, *args: Any) -> Any:
        """`.item()` binds no primitive, and silently drops the derivative."""
        if id(array) in self._active and self.trace.is_current():
            with self.trace.suspended():
                stop = InterceptedCall(
                    "item", Role.CUT, calling_line(), [array], [True], jax.lax.stop_gradient
                )
                (array,) = self._handler(stop)
        return proceed(array, *args)

    def _run(self, closed: Any, inputs: Sequence[Array]) -> Sequence[Array]:
        outer = self._line, self._in_library
        line = self._line or calling_line()
        file = internals.file_of(closed)
        # A library's cached jaxpr remembers its first caller's lines.
        if file is not None and not is_plumbing(file):
            self._in_library = False
        elif file is not None and in_package(file, "jax") and internals.is_jitted(closed):
            self._in_library = True

        def step(eqn: Any, operands: Sequence[Array]) -> Sequence[Array]:
            self._line = line if self._in_library else internals.users_line(eqn, closed) or line
            return internals.bind_equation(eqn, operands)

        try:
            return evaluate(*internals.opened(closed), inputs, step)
        finally:
            self._line, self._in_library = outer

    def _operation(self, primitive: Any, operands: Sequence[Array], params: dict[str, Any]) -> Any:
        results = open_up(primitive.name, params, operands, self._run, UNROLLED)
        if results is not None:
            return list(results)
        positions = [i for i, x in enumerate(operands) if _is_floating(x)]
        # Both are filled by the first run, which the handler has to make.
        results = []
        floating_outputs: list[int] = []

        def run(arrays: Sequence[Array]) -> Sequence[Array]:
            given = dict(zip(positions, arrays, strict=True))
            outputs = primitive.bind(*(given.get(i, x) for i, x in enumerate(operands)), **params)
            outputs = list(outputs) if primitive.multiple_results else [outputs]
            if not results:
                results.extend(outputs)
                floating_outputs.extend(i for i, y in enumerate(outputs) if _is_floating(y))
            return [outputs[i] for i in floating_outputs]

        inputs = [operands[i] for i in positions]
        name, role, defined = primitive.name, Role.BUILT_IN, None
        if name == "stop_gradient":
            role = Role.CUT
        elif rule := internals.custom_rule(params):
            name, defined = rule
            role = Role.BUILT_IN if defined and in_package(defined.file, "jax") else Role.CUSTOM
        active = [id(x) in self._active for x in inputs]
        call = InterceptedCall(
            name, role, self._line or calling_line(), inputs, active, run, defined
        )
        with self.trace.suspended():
            outputs = self._handler(call)
            if role is Role.CUT:
                outputs = [y.copy() if isinstance(y, jax.Array) else y for y in outputs]
        for position, y in zip(floating_outputs, outputs, strict=True):
            results[position] = y
            if any(active) and role is not Role.CUT:
                self._active[id(y)] = y
        return results if primitive.multiple_results else results[0]
