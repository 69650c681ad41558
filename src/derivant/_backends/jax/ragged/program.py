"""One compiled program for all the items that fit a template."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from derivant._backends.jax.core import internals
from derivant._backends.jax.core.internals import CHECKPOINTS, CUSTOM
from derivant._backends.jax.core.jaxprs import TRACED, open_up
from derivant._backends.jax.core.values import is_floating
from derivant._backends.jax.ragged import rules
from derivant._backends.jax.ragged.history import StateSlot
from derivant._backends.jax.ragged.masks import PaddedCall, Size, varies
from derivant._backends.jax.ragged.numbering import (
    FUNCTION,
    JVP_RULE,
    NumberedBody,
    NumberedEquation,
    NumberedJaxpr,
)
from derivant._backends.jax.ragged.resize import resize, stacked
from derivant._backends.ragged import CannotGroupError, ItemTrace, Variation
from derivant._ir.specs import Array, Shape
from derivant._util.text import described

ARRAYS = (jax.Array, np.ndarray, np.generic)
_REJECTIONS = (TypeError, ValueError, IndexError, NotImplementedError)
"""What JAX raises if a masking rule gives it a shape or dtype that it does not take."""


class JaxItemTrace(NamedTuple):
    """The `native` part of an `ItemTrace`."""

    jaxpr: NumberedJaxpr
    shared_count: int
    """How many inputs come before the item's arrays."""
    rebuild: Callable[[Sequence[Array]], Any]
    """From the jaxpr's outputs to the result of `f`."""
    sharded: bool


def _is_key(aval: Any) -> bool:
    return str(aval.dtype).startswith("key")


class _MaskingInterpreter:
    """Runs a template's equations on padded arrays, given one item's numbers and values."""

    def __init__(
        self, jaxpr: NumberedJaxpr, numbers: Sequence[Size], given: dict[int, Array]
    ) -> None:
        self._jaxpr, self._numbers, self._given = jaxpr, numbers, given

    def run(self, body: NumberedBody, inputs: Sequence[Array]) -> list[Array]:
        values = self._given | dict(zip(body.inputs, inputs, strict=True))
        for equation in body.equations:
            results = self._apply(equation, [values[x] for x in equation.inputs])
            values.update(zip(equation.outputs, results, strict=True))
        return [jnp.asarray(values[y]) for y in body.outputs]

    def _apply(self, equation: NumberedEquation, operands: list[Array]) -> Sequence[Array]:
        if equation.name in CHECKPOINTS:
            (body,) = equation.bodies.values()
            policy = equation.eqn.params["policy"]
            return jax.checkpoint(partial(self.run, body), policy=policy)(operands)
        if not equation.bodies:
            return self._primitive(equation, operands)
        if equation.name in CUSTOM:
            return self._custom_jvp(equation, operands)
        return self._control_flow(equation, operands)

    def _read(self, slots: Any) -> Any:
        """The number in a slot, or nested lists of those in a range or array of slots."""
        if isinstance(slots, range | np.ndarray):
            return [self._read(slot) for slot in slots]
        return self._numbers[slots]

    def _settings(self, equation: NumberedEquation) -> dict[str, Any]:
        # Indexing by () turns an array without axes into a single slot.
        return {name: self._read(slots[()]) for name, slots in equation.settings.items()}

    def _primitive(self, equation: NumberedEquation, operands: list[Array]) -> Sequence[Array]:
        jaxpr = self._jaxpr
        call = PaddedCall(
            equation.eqn,
            operands,
            sizes=[self._read(jaxpr.slots[x]) for x in equation.inputs],
            results=[self._read(jaxpr.slots[y]) for y in equation.outputs],
            settings=self._settings(equation),
            is_literal=[x in jaxpr.literals for x in equation.inputs],
        )
        settings = [self._numbers[i] for slots in equation.settings.values() for i in slots.flat]
        sizes = [size for shape in (*call.sizes, *call.results) for size in shape]
        if not varies(*settings, *sizes):
            return call.bind()
        rule = rules.RULES.get(equation.name)
        if equation.elementwise:
            rule = rules.custom_elementwise if equation.name in CUSTOM else rules.elementwise
        if rule is None or any(_is_key(var.aval) for var in equation.eqn.invars):
            raise CannotGroupError(f"{equation} has no rule for a padded axis")
        try:
            return rule(call)
        except CannotGroupError as reason:
            raise CannotGroupError(f"{equation} {reason}") from None
        except _REJECTIONS as error:
            problem = f"{equation} cannot be masked: its rule raised {error!r:.80}"
            raise CannotGroupError(problem) from error

    def _control_flow(self, equation: NumberedEquation, operands: list[Array]) -> Sequence[Array]:
        def run_body(closed: Any, inputs: Sequence[Array]) -> list[Array]:
            return self.run(equation.bodies[id(closed)], inputs)

        flow = TRACED._replace(scan=partial(rules.scan, self._settings(equation).get("length")))
        results = open_up(equation.name, equation.eqn.params, operands, run_body, flow)
        assert results is not None
        return results

    def _custom_jvp(self, call: NumberedEquation, operands: list[Array]) -> Sequence[Array]:
        """Its rule may be traced long after this trace ends, so it must close over no tracer.

        The tracers among the numbers and values are therefore passed as an argument.
        """
        jaxpr, result_count = self._jaxpr, len(call.outputs)
        has_tangent = [is_floating(var.aval) for var in call.eqn.invars]
        tree: Any
        leaves, tree = jax.tree.flatten((self._numbers, self._given))
        # Each tracer is passed once, because `same` tells equal sizes by their identity.
        distinct = {id(leaf): leaf for leaf in leaves if internals.is_tracer(leaf)}
        position_of = {identity: i for i, identity in enumerate(distinct)}
        positions = [position_of.get(id(leaf)) for leaf in leaves]
        untraced = [None if id(leaf) in distinct else leaf for leaf in leaves]

        def run(body: str, tracers: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
            pairs = zip(untraced, positions, strict=True)
            numbers, given = tree.unflatten([x if i is None else tracers[i] for x, i in pairs])
            return _MaskingInterpreter(jaxpr, numbers, given).run(call.bodies[body], inputs)

        def rule(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
            tracers, inputs = primals
            _, input_tangents = tangents
            outputs = run(JVP_RULE, tracers, [*inputs, *compress(input_tangents, has_tangent)])
            return outputs[:result_count], outputs[result_count:]

        function = jax.custom_jvp(lambda tracers, inputs: run(FUNCTION, tracers, inputs))
        function.defjvp(rule)
        return function(list(distinct.values()), operands)


class _ProgramLayout:
    """How a program gets each of its template's values: built in, or by which argument.

    Equal layouts share one compiled function, whatever arrays their functions close over. The
    lists hold positions in `ItemTrace.values`.
    """

    def __init__(self, template: ItemTrace, variation: Variation, batch: int) -> None:
        self.jaxpr: NumberedJaxpr = template.native.jaxpr
        self.shared_count: int = template.native.shared_count
        self.batch = batch
        self.value_numbers = list(self.jaxpr.given)
        """For each of the trace's values, its number in the jaxpr."""
        self.constants: list[int] = []
        """Arrays that are the same for all items."""
        self.varying_arrays: list[int] = []
        self.varying_scalars: dict[Any, list[int]] = {}
        """By dtype. Those of one dtype are passed as one vector."""
        self._literals: dict[int, Any] = {}
        """Those that are built in, by their numbers in the jaxpr."""
        self._columns, self._numbers = variation.columns, template.numbers
        for i, value in enumerate(self.value_numbers):
            is_literal, is_varying = value in self.jaxpr.literals, variation.varying[i]
            if is_literal and is_varying:
                self.varying_scalars.setdefault(self.jaxpr.avals[value].dtype, []).append(i)
            elif is_literal:
                self._literals[value] = template.values[i]
            elif is_varying:
                self.varying_arrays.append(i)
            else:
                self.constants.append(i)
        literals = tuple(np.asarray(x).tobytes() for x in self._literals.values())
        sizes = self._numbers.tobytes(), self._columns.tobytes()
        self._key = template.skeleton, sizes, variation.varying, literals, self.shared_count, batch

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ProgramLayout) and self._key == other._key

    def run_item(self, shared: Any, constants: Any, arrays: Any, vectors: Any) -> list[Array]:
        """`arrays` are the item's own, then `varying_arrays`. For `vectors`, see `_ItemData`."""
        number_vector, *scalar_vectors = vectors
        varying_numbers = list(number_vector)
        pairs = zip(self._columns.tolist(), self._numbers.tolist(), strict=True)
        numbers = [number if column < 0 else varying_numbers[column] for column, number in pairs]
        own_count = len(arrays) - len(self.varying_arrays)
        passed = dict(zip(self.constants, constants, strict=True))
        passed.update(zip(self.varying_arrays, arrays[own_count:], strict=True))
        for positions, vector in zip(self.varying_scalars.values(), scalar_vectors, strict=True):
            passed.update(zip(positions, vector, strict=True))
        given = self._literals | {self.value_numbers[i]: x for i, x in passed.items()}
        interpreter = _MaskingInterpreter(self.jaxpr, numbers, given)
        return interpreter.run(self.jaxpr.body, [*shared, *arrays[:own_count]])


@lru_cache(maxsize=4096)
def _compiled(layout: _ProgramLayout) -> Any:
    """Takes `arrays` and `vectors` for a whole batch, and gives a list of outputs for each item."""

    def ragged(shared: Any, constants: Any, arrays: Any, vectors: Any) -> list[list[Array]]:
        run_item = partial(layout.run_item, shared, constants)
        if layout.batch == 1:
            return [run_item([x[0] for x in arrays], [x[0] for x in vectors])]
        arrays = [jnp.stack(x) if isinstance(x, list) else x for x in arrays]
        batched = jax.vmap(run_item, axis_size=layout.batch)(arrays, vectors)
        outputs = [jnp.unstack(y) for y in batched]
        return [[ys[i] for ys in outputs] for i in range(layout.batch)]

    return jax.jit(ragged)


class _ItemData(NamedTuple):
    """What is the same for all items of one signature."""

    vectors: list[Any]
    """The numbers that vary, and then the varying scalars of each dtype."""
    output_shapes: list[Shape]
    """Without padding."""


class MaskedProgram:
    def __init__(self, template: ItemTrace, variation: Variation, batch: int) -> None:
        layout = _ProgramLayout(template, variation, batch)
        self._template, self._layout, self._run = template, layout, _compiled(layout)
        self._constants = [_on_device(template.values[i]) for i in layout.constants]
        own = layout.jaxpr.body.inputs[layout.shared_count :]
        varying = [layout.value_numbers[i] for i in layout.varying_arrays]
        self._padded_avals = [layout.jaxpr.avals[value] for value in (*own, *varying)]
        columns, first_slots = np.unique(variation.columns, return_index=True)
        self._varying_slots = first_slots[columns >= 0]
        """One for each of the numbers that vary."""
        self._item_data: WeakKeyDictionary[ItemTrace, _ItemData] = WeakKeyDictionary()

    def verify(self) -> None:
        layout, jaxpr = self._layout, self._layout.jaxpr
        if self._template.native.sharded:
            raise CannotGroupError("the items are sharded over devices")
        if any(_is_key(aval) and aval.shape for aval in self._padded_avals):
            raise CannotGroupError("an item holds an array of random keys")
        shared = [jaxpr.avals[x] for x in jaxpr.body.inputs[: layout.shared_count]]
        vectors = self._data_of(self._template).vectors
        constants = [jaxpr.avals[layout.value_numbers[i]] for i in layout.constants]
        jax.eval_shape(layout.run_item, shared, constants, self._padded_avals, vectors)

    def _data_of(self, trace: ItemTrace) -> _ItemData:
        if trace not in self._item_data:
            vectors = [trace.numbers[self._varying_slots].astype(np.int32)]
            for dtype, positions in self._layout.varying_scalars.items():
                scalars = [np.asarray(trace.values[i]) for i in positions]
                vectors.append(np.array(scalars).astype(dtype))
            jaxpr = trace.native.jaxpr
            shapes = [jaxpr.avals[y].shape for y in jaxpr.body.outputs]
            self._item_data[trace] = _ItemData(vectors, shapes)
        return self._item_data[trace]

    def __call__(
        self, shared: Sequence[Array], items: Sequence[Any], traces: Sequence[ItemTrace]
    ) -> list[Any]:
        """A short batch is filled up with copies of its last item, whose results are dropped."""
        batch, count = self._layout.batch, self._layout.shared_count

        def present(value: Any) -> Array:
            return shared[count + value.number] if isinstance(value, StateSlot) else value

        by_item = [
            [x for x in jax.tree.leaves(item) if isinstance(x, ARRAYS)]
            + [present(trace.values[i]) for i in self._layout.varying_arrays]
            for item, trace in zip(items, traces, strict=True)
        ]
        by_array = zip(zip(*by_item, strict=True), self._padded_avals, strict=True)
        arrays = [stacked(column, aval.shape, batch) for column, aval in by_array]
        data = list(map(self._data_of, traces))
        filled = data + [data[-1]] * (batch - len(data))
        vectors = [np.array(column) for column in zip(*(d.vectors for d in filled), strict=True)]
        try:
            outputs = self._run(
                shared[:count], list(map(present, self._constants)), arrays, vectors
            )
        except CannotGroupError:
            raise
        except Exception as error:  # under an outer transform, this runs the user's custom rules
            raise CannotGroupError(described(error)) from error
        return [
            trace.native.rebuild(list(map(resize, padded, own.output_shapes)))
            for trace, own, padded in zip(traces, data, outputs, strict=False)
        ]


def _on_device(value: Any) -> Array:
    """So that a NumPy constant is copied once, and not at each call."""
    if isinstance(value, jax.Array | StateSlot):
        return value
    with internals.eagerly():
        return jax.device_put(np.array(value))
