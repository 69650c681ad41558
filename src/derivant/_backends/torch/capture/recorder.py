"""The recorder: the forward and backward passes of PyTorch code, as they run, as one `Graph`."""

import sys
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType, FunctionType
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from derivant._backends.torch.capture.inner_passes import InnerPasses
from derivant._backends.torch.capture.numbering import Values
from derivant._backends.torch.capture.skipping import Skipper
from derivant._backends.torch.capture.slot_program import SlotTracer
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
from derivant._backends.torch.core.tensors import address, is_plain, spec_of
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
from derivant._util.heap import HeapTrimmer
from derivant._util.source import Line, calling_line, is_plumbing, is_users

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
_HOOKS = frozenset({"register_hook", "grad_fn", "retain_grad", "_backward_hooks"})
"""The methods and properties that may put a hook on the backward pass."""


class Recorder:
    """Only what depends on the cotangents gets a node.

    The forward pass leaves just its source lines, and the tensors that it read.
    """

    def __init__(self, *, forward: bool = False, keeps_slots: bool = True) -> None:
        self._sees_forward, self.keeps_slots = forward, keeps_slots
        self.nodes: list[Node] = []
        self.values = Values(self.nodes)
        self.read: dict[int, tuple[ref[Tensor], int]] = {}
        """The tensors that the forward pass read, and their versions then."""
        self.updated: set[int] = set()
        """The identities of the running statistics that it wrote to, on which nothing depends."""
        self.met_checkpoint = False
        self.may_have_hooks = False
        """Whether `f` may have put a hook on the backward pass, or run code that no mode hears."""
        self.calls: list[Hashable] = []
        """The calls of the forward pass that made autograd nodes, and their operands' shapes."""
        self.nodes_made = 0
        """By those calls."""
        self.met_subclass = False
        self.held: dict[int, Any] = {}
        """The arrays that the backward pass combines with the cotangents.

        Without `keeps_slots`, weak references to them.
        """
        self._allocated: dict[int, int] = {}
        """By address, the bytes of each constant that the backward pass has computed."""
        self.cotangent_bytes = 0
        """Of all the cotangents that it has computed."""
        self._storages: dict[int, int] = {}
        """The address of each value in `held`."""
        self.versions: dict[int, int] = {}
        self.obstacles: list[str] = []
        """What makes the recording unfaithful."""
        self.ran_python = False
        self.ran_custom_rule = False
        """Whether a cotangent went through a custom Function, other than a checkpoint."""
        self.read_values = False
        """Whether the backward pass may have branched on a value."""
        self.skipper: Skipper | None = None
        self.tracer: SlotTracer | None = None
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
        self._running: tuple[Any, bool, CallSite] | None = None
        """The autograd node of the last step, whether it is custom, and its site."""
        self.backward = False
        self._trim = None if keeps_slots else HeapTrimmer()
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
            self._base = self._running = None

    def successor(self, *, keeps_slots: bool = True) -> "Recorder":
        """A fresh recorder, which knows the lines of this forward pass and what it read."""
        recorder = Recorder(keeps_slots=keeps_slots)
        recorder._call = self._call
        recorder._numbers, recorder._origins = list(self._numbers), list(self._origins)
        recorder.read, recorder.updated = dict(self.read), set(self.updated)
        recorder.met_checkpoint, recorder.may_have_hooks = self.met_checkpoint, self.may_have_hooks
        return recorder

    def allocated_bytes(self, values: Sequence[int]) -> int:
        """Of the memory behind these held values, what the backward pass has allocated."""
        addresses = {self._storages[value] for value in values if value in self._storages}
        return sum(self._allocated.get(key, 0) for key in addresses)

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
        if not self._detached:
            return None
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
        is_weak = isinstance(array, Tensor) and not self.keeps_slots
        kept = ref(array) if is_weak else array
        first = self.held.setdefault(value, kept)
        if (first() if is_weak else first) is not array:
            value = self.values.new(self.values.specs[value])
            self.held[value] = kept
        if isinstance(array, Tensor):
            self._storages[value] = address(array)
            if self.keeps_slots:
                self.versions.setdefault(value, internals.version(array))
        return value

    def _handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._trim is not None:
            self._trim()
        result = self.dispatch(func, args, kwargs, sys._getframe(1).f_back)
        if self.tracer is not None:
            self.tracer.hear(func, args, kwargs, result)
        return result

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
        self.read_values |= schema.reads_values
        if not (schema.written or schema.name in _TRACKED or values.may_vary(args, kwargs)):
            return self._constant_result(schema, func(*args, **kwargs))
        facts, skipper = FACTS.fixed(schema.name), self.skipper
        if self.backward and facts.only_validates:
            return func(*args, **kwargs) if skipper is None else skipper.run(func, args, kwargs)
        if self.backward and is_sparse_product(func, args):
            with internals.Operators(partial(self.dispatch, caller=caller)):
                return sparse_product(*args)
        given = schema.bound(args, kwargs)
        op, arrays = _operator(func, schema, given, self.backward)
        inputs = [values.read(x) if isinstance(x, Tensor) else values.new(x.spec) for x in arrays]
        varying = not values.varying.isdisjoint(inputs)
        if varying:
            inputs = list(map(self._operand, arrays, inputs))
            if self.tracer is not None and isinstance(arrays[-1], Number):
                self.tracer.factor(arrays[-1])

        draws = schema.draws(given)
        if skipper is None or schema.views or (facts.shape_only and not schema.written):
            result = func(*args, **kwargs)
        elif not varying or self.ran_python or draws:
            result = skipper.run(func, args, kwargs)
        elif schema.written:
            result = skipper.write(func, args, kwargs, op)
        else:
            result = skipper.call(func, args, kwargs, op, arrays)
        if not varying:
            self._constant_result(schema, result)

        written = [tensor for name in schema.written for tensor in tensors_within(given.get(name))]
        results = written or tensors_within(result)
        if schema.views and len(results) == 1 and values.is_known(results[0]):
            if culprit := self._detacher(arrays):
                self._detached[id(results[0])] = results[0], culprit
            return result  # only an alias
        returned: tuple[bool, ...] = ()
        if isinstance(result, (tuple, list)) and len(tensors_within(result)) < len(result):
            returned = tuple(isinstance(y, Tensor) for y in result)
        op = Operator(op.func, op.bound, returned, self.backward and built_in)
        zero = (
            self.backward
            and schema.name in _TRACKED
            and _makes_zeros(schema.name, given, inputs, values)
        )
        if written:
            outputs = [values.new(spec_of(y), zero=zero, varying=varying) for y in written]
        else:
            outputs = [values.define(y, zero=zero, varying=varying) for y in results]
            if varying and not schema.views:
                self.cotangent_bytes += sum([values.specs[value].nbytes for value in outputs])
        if resolves_view(schema.name, args):
            self._originals[outputs[0]] = args[0]

        marks = Mark.EFFECT if written or draws else Mark.NONE
        if arrays and not results:
            marks |= Mark.ESCAPES
        node = self._append(op, inputs, outputs, marks, caller, built_in)
        for tensor, value in zip(written, outputs, strict=False):
            values.overwrite(tensor, value)
        if varying:
            self._audit(node, draws or schema.functional is None, [*arrays, *results])
        return result

    def _constant_result(self, schema: internals.Schema, result: Any) -> Any:
        """Note the result of an operator that reads no cotangent."""
        if not (schema.views or schema.written):
            for tensor in filter(is_plain, tensors_within(result)):
                self._allocated[address(tensor)] = tensor.untyped_storage().nbytes()
        return result

    def function(self, func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> None:
        """Note a call of the forward pass, before it is made."""
        self._numbers.append(autograd.next_sequence_number())
        self._origins.append(self.site(caller))
        self.met_checkpoint = self.met_checkpoint or autograd.has_saved_tensor_hooks()
        if type(func) is FunctionType and not is_plumbing(func.__code__.co_filename):
            self.may_have_hooks = True  # the calls inside it are not heard
        with internals.no_function_modes():
            for tensor in tensors_in(args, kwargs):
                seen = self.read.get(id(tensor))
                if seen is None or seen[0]() is None:
                    self.read[id(tensor)] = ref(tensor), internals.version(tensor)
                    self.met_subclass = self.met_subclass or not is_plain(tensor)

    def returned(self, name: str, args: Any, kwargs: dict[str, Any], first: int) -> None:
        """Note that a call of the forward pass has made the autograd nodes from `first` on."""
        made = autograd.next_sequence_number() - first
        if made and not self.met_subclass:
            self.nodes_made += made
            with internals.no_function_modes():
                self.calls += name, *[x.shape for x in tensors_in(args, kwargs)]
            if name.startswith("native_dropout"):  # its node does not show `train`
                self.calls.append(args[2] if len(args) > 2 else kwargs.get("train"))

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
            if self._running is None or self._running[0] is not running:
                self._running = running, *self._origin_of(running)
            _, custom, site = self._running
            self.ran_python |= custom or not built_in
            if custom:
                marks |= Mark.CUSTOM_RULE
                self.ran_custom_rule |= not autograd.is_recomputing(running)
            if not built_in:
                site = site._replace(line=self.site(caller, site.line).line)
        self.nodes.append(node := Node(op, tuple(inputs), tuple(outputs), site, marks))
        if self.backward:
            self._steps.append((autograd.next_sequence_number(), node))
        return node

    def _origin_of(self, autograd_node: Any) -> tuple[bool, CallSite]:
        """Whether it is custom, and the call of the forward pass that made it."""
        if autograd_node is None:
            return False, CallSite(self._call)
        custom, site = autograd.is_custom(autograd_node), CallSite(self._call)
        if self._numbers:
            # A custom function's node is made before the calls of its forward.
            following = bisect_right(self._numbers, autograd.sequence_number(autograd_node))
            position = following if custom else following - 1
            site = self._origins[min(max(position, 0), len(self._origins) - 1)]
        return custom, CallSite(site.line, site.modules, autograd_node.name())

    def site(self, caller: FrameType | None, default: Line | None = None) -> CallSite:
        line, modules, home = None, [], self._call and self._call.file
        frame, base = caller, self._base
        while frame is not None and frame is not base:
            code = frame.f_code
            if code is internals.MODULE_CALL_CODE:
                modules.append(frame.f_locals["self"])
            elif line is None and is_users(code.co_filename, home):
                line = Line(code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return CallSite(line or default or self._call, tuple(modules))

    def _audit(self, node: Node, has_effects: bool, arrays: list[Any]) -> None:
        """Note what keeps a node that depends on the cotangent from being run again."""
        tensors = [x for x in arrays if isinstance(x, Tensor)]
        problem = None
        if node.marks is not Mark.NONE and Mark.ESCAPES in node.marks:
            problem = "reads the cotangent's value"
        elif has_effects:
            problem = "has side effects"
        elif not all(map(is_plain, tensors)):
            problem = "takes a tensor subclass, or a sparse tensor other than a constant matrix"
        elif len({x.device for x in tensors if x.ndim}) > 1:
            problem = "spans devices"
        if problem:
            self.obstacles.append(f"{node.describe()} {problem}")
        if self.ran_python:
            culprit = self._detacher(arrays) if torch.is_grad_enabled() else node
            if culprit:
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
        first = autograd.next_sequence_number()
        if recorder.skipper is not None and tensors_within([args, kwargs]):
            recorder.skipper.initialise()  # Python is running, and may read a cotangent
        if name == "__get__":
            name = getattr(func.__self__, "__name__", name)
        elif not recorder.backward:
            recorder.function(func, args, kwargs, sys._getframe(1))
            if name.endswith("_norm"):
                recorder.updated.update(map(id, updated_statistics(func, name, args, kwargs)))
        if name in _HOOKS or name == "__set__":
            recorder.may_have_hooks |= name in _HOOKS or func.__self__.__name__ != "requires_grad"
        recorder.attribute(name, sys._getframe(1))
        if name.startswith(RECURRENT):
            func = twice_differentiable(func, args)
        if self._inner is None:
            result = func(*args, **kwargs)
        else:
            result = self._inner.call(func, types, name, args, kwargs)
        if not recorder.backward:
            recorder.returned(name, args, kwargs, first)
        if (name in _ESCAPES or name in STOPS) and args and isinstance(args[0], Tensor):
            recorder.method(name, args[0], result, sys._getframe(1))
        return result
