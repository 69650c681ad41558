"""Watching eager PyTorch, forward and backward, and writing down an `Execution`."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.explain import ExplainRequest, recorded_by, running_lines
from derivant._backends.torch.core import internals, selftest
from derivant._backends.torch.core.calls import (
    ESCAPES,
    STOPS,
    name_of,
    overwritten,
    tensors_within,
)
from derivant._backends.torch.core.internals import autograd, functions, hooks
from derivant._backends.torch.explain.ledger import Ledger
from derivant._backends.torch.explain.passes import OwnPasses, can_be_differentiated
from derivant._backends.torch.explain.run import (
    ExplainRun,
    ExplainStandIns,
)
from derivant._backends.torch.explain.workspace import workspace_bytes
from derivant._backends.torch.ops.operation import call_of
from derivant._ir.execution import (
    NAMED,
    Buffer,
    Execution,
    Op,
    Phase,
    Region,
    Value,
    summary,
)
from derivant._ir.specs import Spec
from derivant._util.source import calling_line, library_frames

_WITHOUT_OPERATOR = STOPS | ESCAPES
"""Calls that belong in a picture, though no operator is recorded for them."""
_FUSED = ("scaled_dot_product_attention", "multi_head_attention_forward", "lstm")
_UNFUSED = (
    "On meta tensors PyTorch uses no fused attention or recurrent kernel, and a fused one saves "
    "different values."
)


class _OpenRegion(NamedTuple):
    region: Region
    module_path: str = ""
    """That of the innermost module around it."""


class ExecutionRecorder:
    def __init__(self, run: ExplainRun) -> None:
        self.execution = Execution()
        self.ledger = Ledger(self.execution)
        self.run = run
        self.own_passes = OwnPasses(run, self.execution, self.ledger)
        self.backward = False
        self.paused = False
        self.sums: list[Op] = []
        """Backward additions, which autograd may do in place when no mode is watching."""
        self._updating = False
        """Whether a step is between a backward pass and its next forward pass."""
        self._creates_graph = False
        """Whether the backward pass does, so that grad mode is no sign of a recomputation."""
        self._stack: list[_OpenRegion] = []
        self._call_name: str | None = None
        """The PyTorch function that is being called, such as `linear`."""
        self._call_region: Region | None = None
        """The region of that call, once it has run an operator."""
        self._call_first_node = 0
        self._first_nodes: list[int] = []
        self._node_regions: list[Region] = []
        """The region that made the autograd nodes from each of `_first_nodes` on."""
        self._entry_line = calling_line()
        """The user's line that leads to the backward pass."""
        self._hooks = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            self._hooks,
            recorded_by(self),
            hooks.around_modules(self._enter_module, self._leave),
            hooks.around_checkpoints(lambda: self._enter("checkpoint", "checkpoint"), self._leave),
            functions.listening(self._apply),
            _RecordingStandIns(self).installed(),
            hooks.around_backward(self._backward_pass),
            hooks.before_optimisers(self._optimiser_step),
            self._operators(),
        ):
            yield
        # A checkpoint imports the compiler, and so would this probe, which takes seconds.
        if hooks.has_compiler():
            selftest.CHECKPOINTS.require(self.run.request.call)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            with internals.no_function_modes():
                yield
        finally:
            self.paused = before

    def _optimiser_step(self, optimiser: Any) -> None:
        with self.unrecorded():
            self.own_passes.note_optimiser(optimiser)

    def _backward_pass(self, call: hooks.BackwardPass) -> Any:
        """One that `f` runs. Unless `f` is a step, it is a part of the forward pass."""
        if self.backward or autograd.current_node() is not None:
            return call.run()
        with self.unrecorded():
            self.own_passes.note_backward(call)
            is_forward = not self.run.is_step or can_be_differentiated(call)
        if is_forward:
            return call.run()

        forward = [op for op in self.execution.ops if op.phase == "forward"]
        # The seed, which the call of `backward` itself has made, is not a saved value.
        made = {
            y.buffer for op in forward if op.region is not self._call_region for y in op.outputs
        }
        outer = self._stack, self._call_name, self._call_region
        self._stack, self._call_name, self._call_region = [], None, None
        self._entry_line, self._creates_graph = calling_line(), call.creates_graph
        try:
            with self.backward_pass(made):
                gradients = call.run()
        finally:
            self._stack, self._call_name, self._call_region = outer
            self.backward, self._creates_graph, self._updating = False, False, True
        with self.unrecorded():
            leaves = self.run.tensors.leaves if call.accumulates else []
            for gradient in tensors_within([gradients, [leaf.grad for leaf in leaves]]):
                self.ledger.assign_role(internals.unwrapped(gradient), "gradient")
        return gradients

    @contextmanager
    def backward_pass(self, candidates: Iterable[Buffer]) -> Iterator[None]:
        """Marks as saved those of the `candidates` that are read or freed inside it."""
        alive = [buffer for buffer in candidates if buffer not in self.ledger.freed]
        start, self.backward = len(self.execution.ops), True
        yield
        read = {x.buffer for op in self.execution.ops[start:] for x in op.inputs}
        for buffer in alive:
            if not buffer.role and (buffer in read or buffer in self.ledger.freed):
                buffer.saved = True

    def _backward_region(self) -> Region:
        """The region whose backward pass autograd is in."""
        node = autograd.current_node()
        if node is None or hasattr(node, "variable"):
            return self.execution.root
        position = bisect_right(self._first_nodes, autograd.sequence_number(node))
        return self._node_regions[position - 1] if position else self.execution.root

    def _top(self) -> _OpenRegion:
        if self._stack:
            return self._stack[-1]
        if not self.backward:
            return _OpenRegion(self.execution.root)
        running = self._backward_region()
        checkpoint = next((r for r in running.lineage() if r.kind == "checkpoint"), None)
        if checkpoint is None or not torch.is_grad_enabled():
            return _OpenRegion(running)
        return _OpenRegion(checkpoint.child("again", "recompute", "recomputed", checkpoint.line))

    def _enter(self, kind: str, name: str) -> Region:
        parent, path = self._top()
        region = parent.new(kind, name, calling_line())
        _note_stack(region)
        self._stack.append(_OpenRegion(region, path))
        return region

    def _leave(self) -> None:
        if self._stack:
            self._stack.pop()

    def _enter_module(self, module: Module) -> None:
        self._updating = False
        parent, outer = self._top()
        path = self.run.sandbox.names.get(module, type(module).__name__)
        if path:
            inside = bool(outer) and path.startswith(outer + ".")
            name = path[len(outer) + 1 :] if inside else path
            named = next((r for r in parent.lineage() if r.kind in NAMED), parent)
            separator = "." if inside and named.kind == "module" else "/"
            parent = parent.new("module", name, calling_line(), separator)
            parent.rule = type(module).__name__
        self._stack.append(_OpenRegion(parent, path))

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        self._enter("scope", name)
        try:
            yield
        finally:
            self._leave()

    def _claim_nodes(self, region: Region, number: int) -> None:
        """Autograd's nodes from this sequence number on belong to `region`."""
        if not self._first_nodes or number >= self._first_nodes[-1]:
            self._first_nodes.append(number)
            self._node_regions.append(region)

    def _apply(self, proceed: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
        reentrant = cls is torch.utils.checkpoint.CheckpointFunction
        kind, name = ("checkpoint", "checkpoint") if reentrant else ("custom", cls.__name__)
        region = self._enter(kind, name)
        self._claim_nodes(region, autograd.next_sequence_number())
        try:
            result = proceed(cls, *args, **kwargs)
        finally:
            self._leave()
        if not self.execution.ops or region not in self.execution.ops[-1].region.lineage():
            self._add_op(name, region, tensors_within(args), tensors_within(result))
        self._record_result(region, result)
        return result

    def _add_op(self, name: str, region: Region, inputs: Any, outputs: Any) -> None:
        """Record an operation that runs no operator."""
        with self.unrecorded():
            values = [self.ledger.read(internals.unwrapped(x)) for x in inputs]
            op = self.execution.op(name, region, region.line, self._phase(), values)
            op.outputs = [self.ledger.define(internals.unwrapped(y), op) for y in outputs]
            self._record_numbers(op, outputs)

    def _phase(self) -> Phase:
        if not self.backward:
            return "update" if self._updating else "forward"
        in_custom_forward = any(entry.region.kind == "custom" for entry in self._stack)
        is_tracked = torch.is_grad_enabled() and not self._creates_graph
        return "recompute" if is_tracked or in_custom_forward else "backward"

    def function(self, name: str, call: Callable[[], Any], args: Any) -> Any:
        """Gives the operators of one call of the framework a region of their own."""
        if self._call_name is not None or self.paused or self._phase() == "backward":
            return call()
        if self._updating and internals.reverse_transforms():
            self._updating = False
        self._call_name = name.strip("_")
        self._call_first_node = autograd.next_sequence_number()
        if name in _FUSED and self.run.meta and _UNFUSED not in self.execution.notes:
            self.execution.notes.append(_UNFUSED)
        try:
            result = call()
            if name in _WITHOUT_OPERATOR and args and isinstance(args[0], Tensor):
                outputs = [result] if isinstance(result, Tensor) else []
                self._add_op(name, self._op_region(name), args[:1], outputs)
            if self._call_region is not None:
                self._record_result(self._call_region, result)
            return result
        finally:
            self._call_name = self._call_region = None

    def _record_result(self, region: Region, result: Any) -> None:
        if outputs := tensors_within(result):
            with self.unrecorded():
                tensor = internals.unwrapped(outputs[0])
                region.result = self.ledger.read(tensor)
                if self.run.request.values:
                    self._record_gradient(tensor, region.result)

    def _op_region(self, name: str) -> Region:
        """That of the call in progress. An operator outside any call gets its own."""
        if self._call_region is not None:
            return self._call_region
        region = self._top().region.new("op", self._call_name or name, calling_line())
        _note_stack(region)
        if self._call_name:
            self._call_region = region
            if torch.is_grad_enabled():
                self._claim_nodes(region, self._call_first_node)
            return region
        # Autograd has made the operator's node already, if it has one.
        latest_node = autograd.next_sequence_number() - 1
        is_unclaimed = not self._first_nodes or self._first_nodes[-1] < latest_node
        if is_unclaimed and torch.is_grad_enabled():
            self._claim_nodes(region, latest_node)
        return region

    def _record_gradient(self, tensor: Tensor, value: Value) -> None:
        def note(gradient: Tensor | None) -> None:
            if gradient is not None and self.backward:
                with self.unrecorded():
                    value.adjoint = self.ledger.read(gradient)

        if tensor.requires_grad:
            self._hooks.callback(tensor.register_hook(note).remove)

    def label(self, tensor: Tensor, name: str) -> None:
        with self.unrecorded():
            tensor = internals.unwrapped(tensor)
            value = self.ledger.read(tensor)
            value.add_label(name)
            value.origin.add_label(name)
            self._record_gradient(tensor, value)

    def _record_numbers(self, op: Op, tensors: Any) -> None:
        if self.run.request.values:
            for value, tensor in zip(op.outputs, tensors, strict=True):
                value.numbers = numbers(internals.unwrapped(tensor))

    def _operators(self) -> internals.Operators:
        return internals.Operators(self._operator, self._higher_order)

    def _higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        """`torch.cond` opens into the branch that it takes. Any other is one operation."""
        backward = self._phase() == "backward"
        region = self._top().region if backward else self._op_region(func.__name__)
        if func.__name__ != "cond":
            result = func(*args, **kwargs)
            self._add_op(func.__name__, region, tensors_within(args), tensors_within(result))
            return result
        predicate, if_true, if_false, operands = args
        taken = bool(predicate)
        outer = self._call_name, self._call_region
        self._call_name = self._call_region = None
        region.kind = region.name = "cond"
        self._add_op("choose", region, tensors_within(predicate), ())
        branch = region.child(taken, "branch", f"branch {taken}", region.line)
        self._stack.append(_OpenRegion(branch))
        try:
            with self._operators():
                return if_true(*operands) if taken else if_false(*operands)
        finally:
            self._leave()
            self._call_name, self._call_region = outer

    def _operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.paused:
            return func(*args, **kwargs)
        schema, ledger = internals.schema(func), self.ledger
        if schema.name == "detach" or func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)  # autograd detaches what it saves
        tensors = tensors_within((args, kwargs))
        is_literal = schema.name == "lift_fresh" and not ledger.knows(args[0])
        inputs = [] if is_literal else list(map(ledger.read, tensors))
        written = overwritten(func, args, kwargs)
        for tensor in written:
            if ledger.read(tensor).buffer.given:
                self.run.tensors.keep_contents(tensor)
        if torch.Tag.inplace_view in func.tags and inputs[0].buffer.given:
            self.run.tensors.keep_storage(args[0])
        if self.run.meta:
            result = self.run.known_entries.run(func, args, kwargs)
        else:
            result = func(*args, **kwargs)

        if self._updating and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            self._updating = False
        phase = self._phase()
        if phase == "backward":
            region = self._top().region
            line = calling_line()
            if line == self._entry_line:  # no backward code of the user's is running
                line = region.line
            if not region.rule and (node := autograd.current_node()) is not None:
                region.rule = node.name().rpartition("::")[2]
        else:
            region = self._op_region(schema.name)
            line = region.line
        op = self.execution.op(schema.name, region, line, phase, inputs)
        outputs = tensors_within(result) or written
        written_ids = set(map(id, written))
        op.outputs = [ledger.define(y, op, written=id(y) in written_ids) for y in outputs]
        if scratch := workspace_bytes(schema.name, args, outputs):
            workspace = self.execution.value(Spec((scratch,), "uint8"), scratch, op)
            workspace.label, workspace.buffer.died = "workspace", op.index + 1
        op.flops = 0 if schema.views else call_of(func, args, kwargs, outputs).flops
        if schema.name == "_log_softmax" and args[0].ndim:
            op.normalised = args[0].shape[args[1]]
        if phase == "backward" and func is torch.ops.aten.add.Tensor and len(inputs) == 2:
            self.sums.append(op)
        self._record_numbers(op, outputs)
        return result


def _note_stack(region: Region) -> None:
    region.frames = library_frames(region.line)
    region.lines = running_lines(region.line, ExplainRequest.apply.__code__)


def numbers(tensor: Tensor) -> str:
    if tensor.is_nested or tensor.is_meta:
        return ""
    tensor = tensor.detach().to_dense()
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return summary(tensor.cpu().to(wide).numpy(force=True))


class _RecordingStandIns(ExplainStandIns):
    """Shows the recorder each call, and hides from it the making of stand-ins."""

    def __init__(self, recorder: ExecutionRecorder) -> None:
        super().__init__(recorder.run)
        self._recorder = recorder

    def replace(self, value: Any) -> Any:
        recorder = self._recorder
        before, recorder.paused = recorder.paused, True
        try:
            return super().replace(value)
        finally:
            recorder.paused = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(super().__torch_function__, func, types, args, kwargs)
        return self._recorder.function(name_of(func), call, args)
