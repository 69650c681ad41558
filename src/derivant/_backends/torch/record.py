"""The recorder: the forward and backward passes of PyTorch code, as they run, as one `Graph`."""

import sys
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from derivant._backends.torch import internals
from derivant._backends.torch.operation import Hole, HostCall, Operator, Site, tensors_of
from derivant._graph.graph import Graph, Mark, Node, Operation
from derivant._graph.specs import Spec
from derivant._source import Line, calling_line, is_users

aten = torch.ops.aten

_READ_SHAPE_ONLY = {
    *("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "zero"),
    *("new_zeros", "new_ones", "new_empty", "new_empty_strided", "new_full", "is_same_size"),
}
_MAKE_ZEROS = {"zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"}
_FILL = {
    "scalar_tensor": "s",
    "full": "fill_value",
    "full_like": "fill_value",
    "new_full": "fill_value",
}
_ESCAPES = {"numpy", "__array__", "tolist", "data_ptr", "__dlpack__", "__cuda_array_interface__"}
_STOPS = {"detach", "detach_", "data"}
_SCALINGS = {
    overload: packet.Tensor
    for packet in (aten.mul, aten.div)
    for overload in (packet.Tensor, packet.Scalar)
}
_PLAIN = (Tensor, torch.nn.Parameter)


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), dtype_name(tensor.dtype))


@dataclass(slots=True)
class _Memory:
    """What is known about one storage."""

    views: dict[Hashable, int] = field(default_factory=dict)
    """The graph's value for each way of looking at it. A write forgets the others."""
    varying: bool = False
    zero: bool = False
    span: tuple[Hashable, int] | None = None
    """The extent and value of the last write, if it was contiguous."""


class Recorder:
    """Values are told apart by memory and layout, so the recorder keeps no activation alive."""

    def __init__(self) -> None:
        self.specs: list[Spec] = []
        self.nodes: list[Node] = []
        self.zeros: set[int] = set()
        self.varying: set[int] = set()
        """The values that depend on the cotangents."""
        self.held: dict[int, Any] = {}
        """The other arrays that the backward pass combines with them."""
        self.versions: dict[int, int] = {}
        self.outside: dict[Hashable, Tensor] = {}
        """The tensors that the forward pass read, and did not make or change."""
        self.obstacles: list[tuple[str, Node]] = []
        """What makes the recording of the backward pass unfaithful."""
        self.ran_python = False
        self.severed: Node | None = None
        """A backward node whose result has been cut off from autograd."""
        self.second_rule: Node | None = None
        """A backward node whose own derivative is a custom rule."""
        self._memory: dict[Hashable, _Memory] = {}
        self._numbers: list[int] = []
        self._backward = False
        self._call = calling_line()
        self._base: FrameType | None = None

    @contextmanager
    def recording(self, *, backward: bool) -> Iterator[None]:
        self._backward, self._base = backward, sys._getframe(2)
        try:
            with _Methods(self), _Operators(self):
                yield
        finally:
            self._base = None

    def vary(self, cotangent: Tensor) -> int:
        value = self.value(cotangent)
        self.varying.add(value)
        self._locate(cotangent)[0].varying = True
        return value

    def graph(self, inputs: Sequence[int], outputs: Sequence[Tensor | None]) -> Graph:
        values = tuple(None if y is None else self._operand(y, self.value(y)) for y in outputs)
        return Graph(self.specs, self.nodes, tuple(inputs), values, frozenset(self.zeros))

    def value(self, tensor: Tensor) -> int:
        memory, layout = self._locate(tensor)
        if layout not in memory.views:
            value = memory.views[layout] = self._new(spec_of(tensor), memory.zero)
            if memory.varying:
                self._read_overwritten(tensor, memory, value)
            elif not self._backward and len(memory.views) == 1:
                self.outside[id(memory)] = tensor
        return memory.views[layout]

    def _locate(self, tensor: Tensor) -> tuple[_Memory, Hashable]:
        layout: Hashable = None
        if _is_plain(tensor):
            key = internals.storage(tensor)
            layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
            layout = layout, tensor.is_conj(), tensor.is_neg()
        else:
            key = tensor  # hashed by identity, and kept alive
        if key not in self._memory:
            self._memory[key] = _Memory()
        return self._memory[key], layout

    def _new(self, spec: Spec, zero: bool = False) -> int:
        self.specs.append(spec)
        if zero:
            self.zeros.add(len(self.specs) - 1)
        return len(self.specs) - 1

    def _read_overwritten(self, tensor: Tensor, memory: _Memory, value: int) -> None:
        """Read memory that was written through another view."""
        if memory.span is None or memory.span[0] != _extent(tensor):
            self.obstacles.append(("{op} writes to part of a tensor in place", self.nodes[-1]))
            return
        op = Operator(aten.reshape.default, (("self", Hole(0)), ("shape", tuple(tensor.shape))))
        self.nodes.append(
            self.nodes[-1]._replace(op=op, inputs=(memory.span[1],), outputs=(value,))
        )
        if memory.span[1] in self.varying:
            self.varying.add(value)

    def _operand(self, array: Any, value: int) -> int:
        """`value`, as an operand of the derivative."""
        if value in self.varying or value in self.zeros:
            return value
        # Views of the same memory can have different autograd histories, so each is kept.
        if self.held.setdefault(value, array) is not array:
            value = self._new(self.specs[value])
            self.held[value] = array
        if isinstance(array, Tensor):
            self.versions.setdefault(value, internals.version(array))
        return value

    def dispatch(self, func: Any, args: Any, kwargs: Any, caller: FrameType | None) -> Any:
        schema = internals.schema(func)
        given = dict(zip(schema.arguments, args, strict=False)) | kwargs
        op, arrays = _operator(func, schema, given, self._backward)
        inputs = [self.value(x) if isinstance(x, Tensor) else self._new(_SCALAR) for x in arrays]
        varies = not self.varying.isdisjoint(inputs)
        if varies:
            inputs = list(map(self._operand, arrays, inputs))
        covers = schema.name == "as_strided" and _extent(args[0])

        result = func(*args, **kwargs)

        written = [tensor for name in schema.written for tensor in tensors_of(given.get(name))]
        results = written if written and result is None else tensors_of(result)
        if isinstance(result, tuple | list) and len(results) < len(result):
            op = op._replace(returned=tuple(isinstance(y, Tensor) for y in result))
        if covers and covers == _extent(result):
            op = Operator(aten.reshape.default, (("self", Hole(0)), ("shape", tuple(result.shape))))
        zero = self._backward and (
            schema.name in _MAKE_ZEROS or given.get(_FILL.get(schema.name)) == 0
        )
        for tensor in written:
            self._overwrite(tensor)
        outputs = self._define(results, bool(written), varies, zero)
        if results and not outputs:
            return result  # only an alias

        marks = Mark.EFFECT if written or schema.random else Mark.NONE
        marks |= Mark.NONE if results or not arrays else Mark.ESCAPES
        built_in = caller is None or caller.f_code is internals.ENGINE_CODE
        if self._backward and not built_in:
            op = op._replace(built_in=False)
        node = self._append(op, inputs, outputs, marks, caller, built_in)
        if varies:
            self._audit(node, schema, [*arrays, *results], caller)
        return result

    def method(self, name: str, tensor: Tensor, caller: FrameType) -> None:
        """Note a call that leaves autograd or PyTorch."""
        if self._backward:
            self.ran_python = True
        mark = Mark.ESCAPES if name in _ESCAPES else Mark.STOPS_GRADIENT
        node = self._append(HostCall(name), [self.value(tensor)], (), mark, caller, False)
        if node.inputs[0] in self.varying:
            self._note_severed(node, caller)
            if mark is Mark.ESCAPES:
                self.obstacles.append(("{op} takes the cotangent out of PyTorch", node))

    def _overwrite(self, tensor: Tensor) -> None:
        memory, _ = self._locate(tensor)
        memory.views, memory.zero, memory.span = {}, False, None
        self.outside.pop(id(memory), None)

    def _define(self, results: list[Tensor], in_place: bool, varies: bool, zero: bool) -> list[int]:
        located = [self._locate(tensor) for tensor in results]
        if len(located) == 1 and located[0][1] in located[0][0].views:
            return []
        outputs = []
        for tensor, (memory, layout) in zip(results, located, strict=True):
            memory.zero |= zero and not in_place
            memory.varying |= varies
            value = memory.views[layout] = self._new(spec_of(tensor), zero or memory.zero)
            if in_place and (extent := _extent(tensor)):
                memory.span = extent, value
            outputs.append(value)
        if varies:
            self.varying.update(outputs)
        return outputs

    def _append(
        self,
        op: Operation,
        inputs: Sequence[int],
        outputs: Sequence[int],
        marks: Mark,
        caller: FrameType | None,
        built_in: bool,
    ) -> Node:
        origin = None
        if not self._backward:
            site = self._site(caller)
            self._numbers.append(internals.next_sequence_number() - 1)
        else:
            running = internals.current_node()
            custom = running is not None and internals.is_custom(running)
            self.ran_python |= custom or not built_in
            marks |= Mark.BACKWARD
            marks |= Mark.CUSTOM_RULE if custom else Mark.NONE if built_in else Mark.HOOK
            site = Site(self._call)
            if running is not None and self._numbers:
                found = bisect_left(self._numbers, internals.sequence_number(running))
                origin = min(found, len(self._numbers) - 1)
                site = self.nodes[origin].site  # type: ignore[assignment]
            line = site.line if built_in else self._site(caller, site.line).line
            site = Site(line, site.modules, "" if running is None else running.name())
        self.nodes.append(Node(op, tuple(inputs), tuple(outputs), site, marks, origin))
        return self.nodes[-1]

    def _frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and frame is not self._base:
            yield frame
            frame = frame.f_back

    def _site(self, caller: FrameType | None, default: Line | None = None) -> Site:
        line, modules = None, []
        for frame in self._frames(caller):
            if frame.f_code is internals.MODULE_CALL_CODE:
                modules.append(frame.f_locals["self"])
            elif line is None and is_users(frame.f_code.co_filename):
                line = Line(frame.f_code.co_filename, frame.f_lineno)
        return Site(line or default or self._call, tuple(modules))

    def _audit(
        self, node: Node, schema: internals.Schema, arrays: list[Any], caller: FrameType | None
    ) -> None:
        """Note what keeps a node that depends on the cotangent from being run again."""
        tensors = [x for x in arrays if isinstance(x, Tensor)]
        problem = None
        if Mark.ESCAPES in node.marks:
            problem = "{op} reads the cotangent's value"
        elif schema.functional is None or schema.random:
            problem = "{op} has side effects"
        elif not all(map(_is_plain, tensors)):
            problem = "{op} takes a sparse tensor or a tensor subclass"
        elif len({x.device for x in tensors if x.ndim}) > 1:
            problem = "{op} spans devices"
        if problem:
            self.obstacles.append((problem, node))
        if not torch.is_grad_enabled() and self.ran_python:
            self._note_severed(node, caller)

    def _note_severed(self, node: Node, caller: FrameType | None) -> None:
        if any(frame.f_code is internals.FUNCTION_APPLY_CODE for frame in self._frames(caller)):
            self.second_rule = self.second_rule or node
        else:
            self.severed = self.severed or node


_SCALAR = Spec((), "float64")


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested


def _extent(tensor: Tensor) -> Hashable:
    """The stretch of memory that a contiguous tensor covers."""
    contiguous = _is_plain(tensor) and tensor.is_contiguous()
    return contiguous and (tensor.storage_offset(), tensor.numel(), tensor.dtype)


def _operator(
    func: Any, schema: internals.Schema, given: dict[str, Any], backward: bool
) -> tuple[Operator, list[Any]]:
    """The operator that overwrites nothing, and the arrays whose values it reads."""
    arrays: list[Any] = []

    def hole(array: Any) -> Hole:
        arrays.append(array)
        return Hole(len(arrays) - 1)

    def template(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return hole(argument)
        return tuple(map(template, argument)) if isinstance(argument, list | tuple) else argument

    func = schema.functional or func
    if schema.name in _READ_SHAPE_ONLY:
        return Operator(func, ()), []
    if schema.name == "copy":
        func, given = aten.expand.default, {"self": given["src"], "size": given["self"].shape}
    if backward and func in _SCALINGS and type(given["other"]) is float:
        # The factor is data, not structure: it may be a time or a step size that keeps changing.
        arguments = ("self", template(given["self"])), ("other", hole(given["other"]))
        return Operator(_SCALINGS[func], arguments), arrays
    return Operator(func, tuple([(name, template(x)) for name, x in given.items()])), arrays


class _Operators(internals.DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.no_function_modes():
            return self.recorder.dispatch(func, args, kwargs or {}, sys._getframe().f_back)


class _Methods(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = (
            func.__self__.__name__
            if name == "__get__" and hasattr(func.__self__, "__name__")
            else name
        )
        if (name in _ESCAPES or name in _STOPS) and args and isinstance(args[0], Tensor):
            self.recorder.method(name, args[0], sys._getframe(1))
        return func(*args, **kwargs or {})
