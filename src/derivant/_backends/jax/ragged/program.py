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
from derivant._backends.jax.ragged.masks import PaddedCall, Size, varies
from derivant._backends.jax.ragged.outline import Body, Op, Outline
from derivant._backends.jax.ragged.resize import resize, stacked
from derivant._backends.ragged import Sketch, Unsuited, Variation
from derivant._ir.specs import Array

ARRAYS = (jax.Array, np.ndarray, np.generic)


class Traced(NamedTuple):
    """What only this back end reads of a sketch."""

    outline: Outline
    shared: int
    """How many inputs come before the item's arrays."""
    rebuild: Callable[[Sequence[Array]], Any]
    sharded: bool


class _Interpreter:
    def __init__(self, outline: Outline, numbers: Sequence[Size], given: dict[int, Array]) -> None:
        self._outline, self._numbers, self._given = outline, numbers, given

    def run(self, body: Body, inputs: Sequence[Array]) -> list[Array]:
        values = self._given | dict(zip(body.inputs, inputs, strict=True))
        for op in body.ops:
            results = self._apply(op, [values[x] for x in op.inputs])
            values.update(zip(op.outputs, results, strict=True))
        return [jnp.asarray(values[y]) for y in body.outputs]

    def _custom(self, op: Op, operands: list[Array]) -> Sequence[Array]:
        """A rule may be traced long after, so the tracers that it needs are its arguments."""
        outline, moving = self._outline, [is_floating(var.aval) for var in op.eqn.invars]
        tree: Any
        known, tree = jax.tree.flatten((self._numbers, self._given))
        traced = list({id(x): x for x in known if internals.is_tracer(x)}.values())
        places = {id(x): i for i, x in enumerate(traced)}
        parts = [(places.get(id(x)), None if id(x) in places else x) for x in known]

        def run(body: int, traced: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
            numbers, given = tree.unflatten([x if i is None else traced[i] for i, x in parts])
            return _Interpreter(outline, numbers, given).run(op.bodies[body], inputs)

        def rule(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
            found = run(1, primals[0], [*primals[1], *compress(tangents[1], moving)])
            return found[: len(op.outputs)], found[len(op.outputs) :]

        function = jax.custom_jvp(lambda traced, inputs: run(0, traced, inputs))
        function.defjvp(rule)
        return function(traced, operands)

    def _read(self, slots: Any) -> Any:
        many = isinstance(slots, range | np.ndarray)
        return [*map(self._read, slots)] if many else self._numbers[slots]

    def _apply(self, op: Op, operands: list[Array]) -> Sequence[Array]:
        outline, params = self._outline, op.eqn.params
        sizes, results = ([self._read(outline.slots[x]) for x in xs] for xs in op[2:4])
        settings = {name: self._read(slots[()]) for name, slots in op.settings.items()}
        c = PaddedCall(
            op.eqn, operands, sizes, results, settings, [x in outline.literals for x in op.inputs]
        )
        if op.name in CHECKPOINTS:
            run = partial(self.run, *op.bodies.values())
            return jax.checkpoint(run, policy=params["policy"])(operands)
        if op.bodies and op.name in CUSTOM:
            return self._custom(op, operands)
        if op.bodies:
            flow = TRACED._replace(scan=partial(rules.scan, settings.get("length")))
            found = open_up(
                op.name, params, operands, lambda b, xs: self.run(op.bodies[id(b)], xs), flow
            )
            assert found is not None
            return found
        chosen = [self._numbers[slot] for slots in op.settings.values() for slot in slots.flat]
        if not varies(*chosen, *(size for shape in (*sizes, *results) for size in shape)):
            return c.bind()
        rule = rules.RULES.get(op.name)
        if op.elementwise:
            rule = rules.custom_elementwise if op.name in CUSTOM else rules.elementwise
        try:
            if rule is None or any(str(v.aval.dtype).startswith("key") for v in op.eqn.invars):
                raise Unsuited("has no rule for a padded axis")
            return rule(c)
        except Unsuited as reason:
            raise Unsuited(f"{op} {reason}") from None
        except Exception as error:
            raise Unsuited(f"{op} cannot be masked: its rule raised {error!r:.80}") from error


class _Form:
    """A template and a layout. Equal forms share one compiled function, whatever their weights."""

    def __init__(self, template: Sketch, layout: Variation, batch: int) -> None:
        self.outline, self.shared = template.native[:2]
        self.batch, self.columns, self.numbers = batch, layout.columns, template.numbers
        self.literals: dict[int, Any] = {}
        self.constants: list[int] = []
        """Positions among a sketch's values, as are the next two."""
        self.arrays: list[int] = []
        self.scalars: dict[Any, list[int]] = {}
        self.ids = list(self.outline.given)
        for i, (value, varying) in enumerate(zip(self.ids, layout.varying, strict=True)):
            if value not in self.outline.literals:
                (self.arrays if varying else self.constants).append(i)
            elif varying:
                self.scalars.setdefault(self.outline.avals[value].dtype, []).append(i)
            else:
                self.literals[value] = template.values[i]
        literals = tuple(np.asarray(x).tobytes() for x in self.literals.values())
        sizes = self.numbers.tobytes(), self.columns.tobytes()
        self._key = template.skeleton, sizes, layout.varying, literals, self.shared, batch

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Form) and self._key == other._key

    def one(self, shared: Any, constants: Any, arrays: Any, table: Any) -> list[Array]:
        sizes, *scalars = table
        places = list(sizes)
        pairs = zip(self.columns.tolist(), self.numbers.tolist(), strict=True)
        numbers = [number if column < 0 else places[column] for column, number in pairs]
        count = len(arrays) - len(self.arrays)
        order = [*self.constants, *self.arrays, *(i for row in self.scalars.values() for i in row)]
        values = [*constants, *arrays[count:], *(x for row in scalars for x in row)]
        given = self.literals | {self.ids[i]: x for i, x in zip(order, values, strict=True)}
        interpreter = _Interpreter(self.outline, numbers, given)
        return interpreter.run(self.outline.body, [*shared, *arrays[:count]])


@lru_cache(maxsize=4096)
def _compiled(form: _Form) -> Any:
    def ragged(shared: Any, constants: Any, arrays: Any, table: Any) -> list[list[Array]]:
        one = partial(form.one, shared, constants)
        if form.batch == 1:
            return [one([x[0] for x in arrays], [x[0] for x in table])]
        arrays = [jnp.stack(x) if isinstance(x, list) else x for x in arrays]
        results = [jnp.unstack(y) for y in jax.vmap(one, axis_size=form.batch)(arrays, table)]
        return [[ys[i] for ys in results] for i in range(form.batch)]

    return jax.jit(ragged)


class MaskedProgram:
    def __init__(self, template: Sketch, layout: Variation, batch: int) -> None:
        self._template, self._form = template, (form := _Form(template, layout, batch))
        self._run, outline = _compiled(form), form.outline
        self._constants = [_resident(template.values[i]) for i in form.constants]
        values = [*outline.body.inputs[form.shared :], *(form.ids[i] for i in form.arrays)]
        self._avals = [outline.avals[value] for value in values]
        places, self._slots = np.unique(layout.columns, return_index=True)
        self._slots = self._slots[places >= 0]
        self._rows: WeakKeyDictionary[Sketch, Any] = WeakKeyDictionary()

    def verify(self) -> None:
        form, outline = self._form, self._form.outline
        if self._template.native.sharded:
            raise Unsuited("the items are sharded over devices")
        if any(str(aval.dtype).startswith("key") and aval.shape for aval in self._avals):
            raise Unsuited("an item holds an array of random keys")
        shared = [outline.avals[x] for x in outline.body.inputs[: form.shared]]
        table = self._row(self._template)[0]
        jax.eval_shape(form.one, shared, self._constants, self._avals, table)

    def _row(self, sketch: Sketch) -> tuple[list[Any], list[Any]]:
        """What the program is told about an item, and the true shapes of its results."""
        if sketch not in self._rows:
            table = [sketch.numbers[self._slots].astype(np.int32)]
            for dtype, row in self._form.scalars.items():
                table.append(np.array([np.asarray(sketch.values[i]) for i in row]).astype(dtype))
            outline = sketch.native.outline
            self._rows[sketch] = table, [outline.avals[y].shape for y in outline.body.outputs]
        return self._rows[sketch]

    def __call__(
        self, shared: Sequence[Array], items: Sequence[Any], sketches: Sequence[Sketch]
    ) -> list[Any]:
        batch, own = self._form.batch, self._form.arrays
        leaves = [
            [x for x in jax.tree.leaves(item) if isinstance(x, ARRAYS)]
            + [sketch.values[i] for i in own]
            for item, sketch in zip(items, sketches, strict=True)
        ]
        columns = zip(zip(*leaves, strict=True), self._avals, strict=True)
        arrays = [stacked(column, aval.shape, batch) for column, aval in columns]
        rows = list(map(self._row, sketches))
        tables = [row[0] for row in rows] + [rows[-1][0]] * (batch - len(rows))
        table = [np.array(column) for column in zip(*tables, strict=True)]
        results = self._run(shared, self._constants, arrays, table)
        return [
            sketch.native.rebuild(list(map(resize, ys, row[1])))
            for sketch, row, ys in zip(sketches, rows, results, strict=False)
        ]


def _resident(value: Any) -> Array:
    if isinstance(value, jax.Array):
        return value
    with internals.eagerly():
        return jax.device_put(np.asarray(value))
