"""The recorder: the forward and backward passes of PyTorch code, as they run, as one `Graph`."""

import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from derivant._backends.torch.capture.inner_passes import InnerPasses
from derivant._backends.torch.capture.numbering import Values
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import (
    ESCAPES,
    POINTER_ESCAPES,
    STOPS,
    resolves_view,
    tensors_in,
    tensors_within,
    updated_statistics,
)
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.tensors import is_plain, spec_of
from derivant._backends.torch.ops.operation import (
    CallSite,
    Hole,
    HostCall,
    Number,
    Operator,
    template,
)
from derivant._backends.torch.ops.recurrent import RECURRENT, twice_differentiable
from derivant._backends.torch.ops.sparse import is_sparse_product, sparse_product
from derivant._backends.torch.ops.table import FACTS
from derivant._ir.graph import Graph, Mark, Node, needed
from derivant._ir.operations import Operation
from derivant._util.source import Line, calling_line, is_users

aten = torch.ops.aten

_COPIES = {"clone", "copy", "_to_copy"}
_TRACKED = {*FACTS.where(lambda facts: facts.fill not in (None, 1)), *_COPIES}
"""What may make zeros, which are followed although they do not depend on a cotangent."""
_ESCAPES = ESCAPES | POINTER_ESCAPES
_SCALINGS = {
    overload: packet.Tensor
    for packet in (aten.mul, aten.div)
    for overload in (packet.Tensor, packet.Scalar)
}
_SKIPPED = {aten.mm.default, aten.bmm.default}


class Recorder:
    """Only what depends on the cotangents gets a node.

    The forward pass leaves just its source lines, and the tensors that it read.
    """

    def __init__(self, *, forward: bool = False) -> None:
        self._sees_forward = forward
        self.nodes: list[Node] = []
        self.values = Values(self.nodes)
        self.read: dict[int, tuple[ref[Tensor], int]] = {}
        """The tensors that the forward pass read, and their versions then."""
        self.updated: set[int] = set()
        """The identities of the running statistics that it wrote to, on which nothing depends."""
        self.met_checkpoint = False
        self.held: dict[int, Any] = {}
        """The arrays that the backward pass combines with the cotangents."""
        self.versions: dict[int, int] = {}
        self.obstacles: list[str] = []
        """What makes the recording unfaithful."""
        self.ran_python = False
        self.skipped_work = False
        """Whether the gradients that the recorded pass gave are meaningless."""
        self._severed: dict[int | None, Node] = {}
        """Backward values that are cut off from autograd, and by what. `None` is any value."""
        self._detached: dict[int, tuple[Tensor, Node]] = {}
        self.second_rule: Node | None = None
        """A backward node whose own derivative is a custom rule."""
        self._originals: dict[int, Tensor] = {}
        self._numbers: list[int] = []
        """For each step of the forward pass, the first autograd node that may be its own."""
        self._origins: list[CallSite] = []
        self._steps: list[tuple[int, Node]] = []
        """For each node of the backward pass, the first autograd node that was made after it."""
        self.backward = False
        self._call = calling_line()
        self._base: FrameType | None = None
        self._in_callers_forward = internals.in_custom_forward()

    @contextmanager
    def recording(self, inner: InnerPasses | None = None, *, backward: bool) -> Iterator[None]:
        """If `inner` is given, it makes the calls of the forward pass."""
        self.backward, self._base = backward, sys._getframe(2)
        operators = (
            internals.Operators(self._handle) if backward or self._sees_forward else nullcontext()
        )
        try:
            with _RecorderMode(self, inner), operators:
                yield
        finally:
            self._base = None

    def successor(self) -> "Recorder":
        """A fresh recorder, which knows the lines of this forward pass and what it read."""
        recorder = Recorder()
        recorder._numbers, recorder._origins = list(self._numbers), list(self._origins)
        recorder.read, recorder.updated = dict(self.read), set(self.updated)
        recorder.met_checkpoint = self.met_checkpoint
        return recorder

    def line_of(self, custom: Any) -> Line | None:
        """Where the custom function with this autograd node was applied."""
        position = bisect_right(self._numbers, autograd.sequence_number(custom))
        return self._origins[min(position, len(self._origins) - 1)].line if self._origins else None

    def line_of_built_in(self, autograd_node: Any) -> Line | None:
        """The line of the call of the forward pass that made this autograd node."""
        position = bisect_right(self._numbers, autograd.sequence_number(autograd_node)) - 1
        return self._origins[max(position, 0)].line if self._origins else None

    def step_of(self, autograd_node: Any) -> Node | None:
        """The node of the backward pass that made this autograd node, or else the next one."""
        number = autograd.sequence_number(autograd_node)
        return next((node for after, node in self._steps if after > number), None)

    def attribute(self, name: str, caller: FrameType) -> None:
        """Note the name of any function, method or property that is used."""

    def graph(self, inputs: Sequence[int], outputs: Sequence[Tensor | None]) -> Graph:
        values = self.values
        results = tuple(None if y is None else self._operand(y, values.read(y)) for y in outputs)
        if values.untracked:
            write = self._last_write
            culprit = write.describe() if write else "the backward pass"
            self.obstacles.append(f"{culprit} writes in place through a view")
        return Graph(values.specs, self.nodes, tuple(inputs), results, frozenset(values.zeros))

    def severed(self, graph: Graph, gradients: Sequence[Tensor | None]) -> Node | None:
        """The node, if any, at which the way to `gradients` leaves autograd."""
        if not self._severed and not self._detached:
            return None
        used = (v for i in needed(graph.nodes, graph.outputs) for v in graph.nodes[i].outputs)
        culprits = (self._severed.get(value) for value in (None, *used))
        return next(filter(None, culprits), None) or self._detacher(gradients)

    def _detacher(self, arrays: Sequence[Any]) -> Node | None:
        return next((self._detached[id(x)][1] for x in arrays if id(x) in self._detached), None)

    @property
    def _last_write(self) -> Node | None:
        writes = (node for node in reversed(self.nodes) if Mark.EFFECT in node.marks)
        return next(writes, None)

    def _operand(self, array: Any, value: int) -> int:
        """`value`, as an operand of the derivative."""
        if value in self.values.varying or value in self.values.zeros:
            return value
        array = self._originals.get(value, array)
        # Views of the same memory can have different autograd histories, so each is kept.
        if self.held.setdefault(value, array) is not array:
            value = self.values.new(self.values.specs[value])
            self.held[value] = array
        if isinstance(array, Tensor):
            self.versions.setdefault(value, internals.version(array))
        return value

    def _handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        return self.dispatch(func, args, kwargs, sys._getframe(1).f_back)

    def dispatch(self, func: Any, args: Any, kwargs: Any, caller: FrameType | None) -> Any:
        values, schema = self.values, internals.schema(func)
        if schema.name == "as_strided" and self.backward:
            return func(*args, **kwargs)  # a view is placed in its storage when it is read
        built_in = caller is None or caller.f_code is autograd.ENGINE_CODE
        self.ran_python |= self.backward and not built_in
        if self.backward and "c10d" in schema.name:
            # Under create_graph, PyTorch drops the history of what ranks exchange, without a word.
            self._severed[None] = self._append(
                HostCall(schema.name), (), (), Mark.NONE, caller, built_in
            )
        if not (schema.written or schema.name in _TRACKED or values.may_vary(args, kwargs)):
            return func(*args, **kwargs)
        if self.backward and FACTS.fixed(schema.name).only_validates:
            return func(*args, **kwargs)
        if self.backward and is_sparse_product(func, args):
            with internals.Operators(partial(self.dispatch, caller=caller)):
                return sparse_product(*args)
        given = schema.bound(args, kwargs)
        op, arrays = _operator(func, schema, given, self.backward)
        inputs = [values.read(x) if isinstance(x, Tensor) else values.new(x.spec) for x in arrays]
        varying = not values.varying.isdisjoint(inputs)
        if varying:
            inputs = list(map(self._operand, arrays, inputs))

        if varying and func in _SKIPPED and not self.ran_python and all(map(is_plain, args)):
            # Built-in formulas do not look at the cotangent's value, so its shape is enough.
            result, self.skipped_work = (
                args[0].new_zeros(*args[0].shape[:-1], args[1].shape[-1]),
                True,
            )
        else:
            result = func(*args, **kwargs)

        written = [tensor for name in schema.written for tensor in tensors_within(given.get(name))]
        results = written or tensors_within(result)
        if schema.views and len(results) == 1 and values.is_known(results[0]):
            if culprit := self._detacher(arrays):
                self._detached[id(results[0])] = results[0], culprit
            return result  # only an alias
        if isinstance(result, tuple | list) and len(tensors_within(result)) < len(result):
            op = op._replace(returned=tuple(isinstance(y, Tensor) for y in result))
        zero = self.backward and _makes_zeros(schema.name, given, inputs, values)
        if written:
            outputs = [values.new(spec_of(y), zero=zero, varying=varying) for y in written]
        else:
            outputs = [values.define(y, zero=zero, varying=varying) for y in results]
        if resolves_view(schema.name, args):
            self._originals[outputs[0]] = args[0]

        draws = schema.draws(given)
        marks = Mark.EFFECT if written or draws else Mark.NONE
        marks |= Mark.NONE if results or not arrays else Mark.ESCAPES
        if self.backward and built_in:
            op = op._replace(built_in=True)
        node = self._append(op, inputs, outputs, marks, caller, built_in)
        for tensor, value in zip(written, outputs, strict=False):
            values.overwrite(tensor, value)
        if varying:
            self._audit(node, draws or schema.functional is None, [*arrays, *results])
        return result

    def function(self, args: Sequence[Any], kwargs: dict[str, Any], caller: FrameType) -> None:
        """Note a call of the forward pass."""
        self._numbers.append(autograd.next_sequence_number())
        self._origins.append(self.site(caller))
        self.met_checkpoint = self.met_checkpoint or autograd.has_saved_tensor_hooks()
        for tensor in tensors_in(args, kwargs):
            seen = self.read.get(id(tensor))
            if seen is None or seen[0]() is None:
                self.read[id(tensor)] = ref(tensor), internals.version(tensor)

    def method(self, name: str, tensor: Tensor, result: Any, caller: FrameType) -> None:
        """Note a call that leaves autograd or PyTorch."""
        self.ran_python |= self.backward
        if not self.backward:
            return
        mark = Mark.ESCAPES if name in _ESCAPES else Mark.STOPS_GRADIENT
        node = self._append(HostCall(name), [self.values.read(tensor)], (), mark, caller, False)
        if node.inputs[0] not in self.values.varying:
            return
        if mark is Mark.ESCAPES:
            self.obstacles.append(f"{node.describe()} takes the cotangent out of PyTorch")
            self._sever([None], node)
        else:
            self._detached[id(result)] = result, node

    def _append(
        self,
        op: Operation,
        inputs: Sequence[int],
        outputs: Sequence[int],
        marks: Mark,
        caller: FrameType | None,
        built_in: bool,
    ) -> Node:
        if not self.backward:
            site = self.site(caller)
            number = autograd.next_sequence_number() - 1
            if not self._numbers or number > self._numbers[-1]:
                self._numbers.append(number)
                self._origins.append(site)
        else:
            running = autograd.current_node()
            custom = running is not None and autograd.is_custom(running)
            self.ran_python |= custom or not built_in
            marks |= Mark.CUSTOM_RULE if custom else Mark.NONE
            site = CallSite(self._call)
            if running is not None and self._numbers:
                number = autograd.sequence_number(running)
                # A custom function's node is made before the calls of its forward.
                following = bisect_right(self._numbers, number)
                position = following if custom else following - 1
                site = self._origins[min(max(position, 0), len(self._origins) - 1)]
            line = site.line if built_in else self.site(caller, site.line).line
            site = CallSite(line, site.modules, "" if running is None else running.name())
        self.nodes.append(node := Node(op, tuple(inputs), tuple(outputs), site, marks))
        if self.backward:
            self._steps.append((autograd.next_sequence_number(), node))
        return node

    def _frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and frame is not self._base:
            yield frame
            frame = frame.f_back

    def site(self, caller: FrameType | None, default: Line | None = None) -> CallSite:
        line, modules, home = None, [], self._call and self._call.file
        for frame in self._frames(caller):
            if frame.f_code is internals.MODULE_CALL_CODE:
                modules.append(frame.f_locals["self"])
            elif line is None and is_users(frame.f_code.co_filename, home):
                line = Line(frame.f_code.co_filename, frame.f_lineno)
        return CallSite(line or default or self._call, tuple(modules))

    def _audit(self, node: Node, has_effects: bool, arrays: list[Any]) -> None:
        """Note what keeps a node that depends on the cotangent from being run again."""
        tensors = [x for x in arrays if isinstance(x, Tensor)]
        problem = None
        if Mark.ESCAPES in node.marks:
            problem = "reads the cotangent's value"
        elif has_effects:
            problem = "has side effects"
        elif not all(map(is_plain, tensors)):
            problem = "takes a tensor subclass, or a sparse tensor other than a constant matrix"
        elif len({x.device for x in tensors if x.ndim}) > 1:
            problem = "spans devices"
        if problem:
            self.obstacles.append(f"{node.describe()} {problem}")
        culprit = self._detacher(arrays) if torch.is_grad_enabled() else node
        if culprit and self.ran_python:
            self._sever(node.outputs, culprit)

    def _sever(self, values: Sequence[int | None], culprit: Node) -> None:
        if internals.in_custom_forward() and not self._in_callers_forward:
            self.second_rule = self.second_rule or culprit
        else:
            self._severed.update(dict.fromkeys(values, culprit))


def _makes_zeros(name: str, given: dict[str, Any], inputs: Sequence[int], values: Values) -> bool:
    fill = FACTS.fixed(name).fill
    number = given.get(fill) if isinstance(fill, str) else fill
    if isinstance(number, int | float | complex):
        return number == 0
    return name in _COPIES and values.zeros.issuperset(inputs)


def _operator(
    func: Any, schema: internals.Schema, given: dict[str, Any], backward: bool
) -> tuple[Operator, list[Any]]:
    """The operator that overwrites nothing, and the arrays whose values it reads."""
    arrays: list[Any] = []
    func = schema.functional or func
    if FACTS.fixed(schema.name).shape_only:
        return Operator(func, ()), []
    if schema.name == "copy":
        func, given = aten.expand.default, {"self": given["src"], "size": given["self"].shape}
    if backward and func in _SCALINGS and type(given["other"]) is float:
        # The factor is data, not structure: it may be a time or a step size that keeps changing.
        arguments = ("self", template(given["self"], arrays)), ("other", Hole(len(arrays)))
        return Operator(_SCALINGS[func], arguments), [
            *arrays,
            Number.beside(given["self"], given["other"]),
        ]
    return Operator.of(func, given)


class _RecorderMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder, inner: InnerPasses | None) -> None:
        super().__init__()
        self.recorder, self._inner = recorder, inner

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs, name = self.recorder, kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        elif not recorder.backward:
            recorder.function(args, kwargs, sys._getframe(1))
            if name.endswith("_norm"):
                recorder.updated.update(map(id, updated_statistics(func, name, args, kwargs)))
        recorder.attribute(name, sys._getframe(1))
        if name.startswith(RECURRENT):
            func = twice_differentiable(func, args)
        if self._inner is None:
            result = func(*args, **kwargs)
        else:
            result = self._inner.call(func, types, name, args, kwargs)
        if (name in _ESCAPES or name in STOPS) and args and isinstance(args[0], Tensor):
            recorder.method(name, args[0], result, sys._getframe(1))
        return result
