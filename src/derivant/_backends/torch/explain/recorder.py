"""Watching eager PyTorch, forward and backward, and writing down an `Execution`."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.explain import recorded_by
from derivant._backends.torch.core import internals, selftest
from derivant._backends.torch.core.calls import ESCAPES, name_of, overwritten, tensors_within
from derivant._backends.torch.core.internals import functions, hooks
from derivant._backends.torch.explain.guarded import Guarded
from derivant._backends.torch.explain.ledger import Ledger
from derivant._backends.torch.explain.sandbox import Sandbox
from derivant._backends.torch.ops.operation import call_of
from derivant._ir.execution import NAMED, Execution, Op, Phase, Region, Value, summary
from derivant._util.source import calling_line

_CUTS = ("detach", "data")
_UNFUSED = (
    "On meta tensors PyTorch uses no fused attention or recurrent kernel, and a fused one saves "
    "different values."
)


class ExecutionRecorder:
    def __init__(self, sandbox: Sandbox) -> None:
        self.execution = Execution()
        self.ledger = Ledger(self.execution)
        self.sandbox = sandbox
        self.backward = False
        self.paused = False
        self.sums: list[Op] = []
        """Backward additions, which autograd may do in place when no mode is watching."""
        self._stack: list[tuple[Region, str]] = []
        """The open regions, and the path of the innermost module at each."""
        self._call: str | None = None
        self._step: Region | None = None
        """The region of the framework's function `_call`, once it has run an operator."""
        self._numbers: list[int] = []
        self._owners: list[Region] = []
        """The region that made the autograd nodes from each of `_numbers` on."""
        self._number = 0
        self._home = calling_line()
        self._hooks = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            self._hooks,
            recorded_by(self),
            hooks.around_modules(self._enter_module, self._leave),
            hooks.around_checkpoints(lambda: self._enter("checkpoint", "checkpoint"), self._leave),
            functions.listening(self._apply),
            _Functions(self).installed(),
            self._operators(),
        ):
            yield
        # A checkpoint imports the compiler, and so would this probe, which takes seconds.
        if hooks.has_compiler():
            selftest.CHECKPOINTS.require(self.sandbox.request.call)

    @contextmanager
    def aside(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            with internals.no_function_modes():
                yield
        finally:
            self.paused = before

    def _running(self) -> Region:
        """The region whose backward pass autograd is in."""
        node = internals.current_node()
        if node is None or hasattr(node, "variable"):
            return self.execution.root
        position = bisect_right(self._numbers, internals.sequence_number(node))
        return self._owners[position - 1] if position else self.execution.root

    def _top(self) -> tuple[Region, str]:
        if self._stack:
            return self._stack[-1]
        if not self.backward:
            return self.execution.root, ""
        running = self._running()
        checkpoint = next((r for r in running.lineage() if r.kind == "checkpoint"), None)
        if checkpoint is None or not torch.is_grad_enabled():
            return running, ""
        return checkpoint.child("again", "recompute", "recomputed", checkpoint.line), ""

    def _enter(self, kind: str, name: str) -> Region:
        parent, path = self._top()
        self._stack.append((region := parent.new(kind, name, calling_line()), path))
        return region

    def _leave(self) -> None:
        if self._stack:
            self._stack.pop()

    def _enter_module(self, module: Module) -> None:
        parent, outer = self._top()
        path = self.sandbox.names.get(id(module), type(module).__name__)
        if path:
            inside = bool(outer) and path.startswith(outer + ".")
            name = path[len(outer) + 1 :] if inside else path
            named = next((r for r in parent.lineage() if r.kind in NAMED), parent)
            joint = "." if inside and named.kind == "module" else "/"
            parent = parent.new("module", name, calling_line(), joint)
            parent.rule = type(module).__name__
        self._stack.append((parent, path))

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        self._enter("scope", name)
        try:
            yield
        finally:
            self._leave()

    def _own(self, region: Region, number: int) -> None:
        if not self._numbers or number >= self._numbers[-1]:
            self._numbers.append(number)
            self._owners.append(region)

    def _apply(self, proceed: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
        reentrant = cls is torch.utils.checkpoint.CheckpointFunction
        kind, name = ("checkpoint", "checkpoint") if reentrant else ("custom", cls.__name__)
        region = self._enter(kind, name)
        self._own(region, internals.next_sequence_number())
        try:
            result = proceed(cls, *args, **kwargs)
        finally:
            self._leave()
        if not self.execution.ops or region not in self.execution.ops[-1].region.lineage():
            self._unseen(name, region, tensors_within(args), tensors_within(result))
        self._finish(region, result)
        return result

    def _unseen(self, name: str, region: Region, inputs: Any, outputs: Any) -> None:
        """An operation that runs no operator."""
        with self.aside():
            values = [self.ledger.read(internals.unwrapped(x)) for x in inputs]
            op = self.execution.op(name, region, region.line, self._phase(), values)
            op.outputs = [self.ledger.define(internals.unwrapped(y), op) for y in outputs]
            self._show(op, outputs)

    def _phase(self) -> Phase:
        if not self.backward:
            return "forward"
        again = torch.is_grad_enabled() or any(r.kind == "custom" for r, _ in self._stack)
        return "recompute" if again else "backward"

    def function(self, name: str, run: Callable[[], Any], args: Any) -> Any:
        """Gives the operators of one call of the framework a region of their own."""
        if self._call is not None or self.paused or self._phase() == "backward":
            return run()
        self._call, self._number = name.strip("_"), internals.next_sequence_number()
        fused = name in ("scaled_dot_product_attention", "multi_head_attention_forward", "lstm")
        if fused and self.sandbox.meta and _UNFUSED not in self.execution.notes:
            self.execution.notes.append(_UNFUSED)
        try:
            result = run()
            if name in (*_CUTS, *ESCAPES) and args and isinstance(args[0], Tensor):
                outputs = [result] if isinstance(result, Tensor) else []
                self._unseen(name, self._region(name), args[:1], outputs)
            if self._step is not None:
                self._finish(self._step, result)
            return result
        finally:
            self._call = self._step = None

    def _finish(self, region: Region, result: Any) -> None:
        if outputs := tensors_within(result):
            with self.aside():
                region.result = self.ledger.read(tensor := internals.unwrapped(outputs[0]))
                if self.sandbox.request.values:
                    self._follow(tensor, region.result)

    def _region(self, name: str) -> Region:
        if self._step is not None:
            return self._step
        region = self._top()[0].new("op", self._call or name, calling_line())
        number = self._number if self._call else internals.next_sequence_number() - 1
        if self._call:
            self._step = region
        if torch.is_grad_enabled() and (self._call or self._numbers[-1:] < [number]):
            self._own(region, number)
        return region

    def _follow(self, tensor: Tensor, value: Value) -> None:
        def note(gradient: Tensor | None) -> None:
            if gradient is not None and self.backward:
                with self.aside():
                    value.adjoint = self.ledger.read(gradient)

        if tensor.requires_grad:
            self._hooks.callback(tensor.register_hook(note).remove)

    def label(self, tensor: Tensor, name: str) -> None:
        with self.aside():
            tensor = internals.unwrapped(tensor)
            value = self.ledger.read(tensor)
            value.origin.label = value.label = name
            self._follow(tensor, value)

    def _show(self, op: Op, tensors: Any) -> None:
        if self.sandbox.request.values:
            for value, tensor in zip(op.outputs, tensors, strict=True):
                value.numbers = numbers(internals.unwrapped(tensor))

    def _operators(self) -> internals.Operators:
        return internals.Operators(self._operator, self._higher_order)

    def _higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        """`torch.cond` opens into the branch that it takes. Any other is one operation."""
        backward = self._phase() == "backward"
        region = self._top()[0] if backward else self._region(func.__name__)
        if func.__name__ != "cond":
            result = func(*args, **kwargs)
            self._unseen(func.__name__, region, tensors_within(args), tensors_within(result))
            return result
        taken, outer = bool(args[0]), (self._call, self._step)
        region.kind, region.name, self._call, self._step = "cond", "cond", None, None
        self._unseen("choose", region, tensors_within(args[0]), ())
        branch = region.child(taken, "branch", f"branch {taken}", region.line)
        self._stack.append((branch, ""))
        try:
            with self._operators():
                return args[1 if taken else 2](*args[3])
        finally:
            self._leave()
            self._call, self._step = outer

    def _operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self.paused:
            return func(*args, **kwargs)
        schema, ledger = internals.schema(func), self.ledger
        if schema.name == "detach" or func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)  # autograd detaches what it saves
        tensors = tensors_within((args, kwargs))
        fresh = schema.name == "lift_fresh" and not ledger.knows(args[0])
        inputs = [] if fresh else list(map(ledger.read, tensors))
        written = overwritten(func, args, kwargs)
        for tensor in written:
            if ledger.read(tensor).buffer.given:
                self.sandbox.snapshot.keep_tensor(tensor)
        result = func(*args, **kwargs)

        phase = self._phase()
        if phase == "backward":
            region = self._top()[0]
            line = calling_line()
            line = region.line if line == self._home else line
            if not region.rule and (node := internals.current_node()) is not None:
                region.rule = node.name().rpartition("::")[2]
        else:
            region = self._region(schema.name)
            line = region.line
        op = self.execution.op(schema.name, region, line, phase, inputs)
        outputs = tensors_within(result)
        outputs = outputs or written
        op.outputs = [ledger.define(y, op, written=any(y is x for x in written)) for y in outputs]
        op.flops = 0 if schema.views else call_of(func, args, kwargs, outputs).flops
        if phase == "backward" and func is torch.ops.aten.add.Tensor and len(inputs) == 2:
            self.sums.append(op)
        self._show(op, outputs)
        return result


def numbers(tensor: Tensor) -> str:
    if tensor.is_nested or tensor.is_meta:
        return ""
    tensor = tensor.detach().to_dense()
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return summary(tensor.cpu().to(wide).numpy(force=True))


class _Functions(Guarded):
    def __init__(self, recorder: ExecutionRecorder) -> None:
        super().__init__(recorder.sandbox)
        self._recorder = recorder

    def replace(self, value: Any) -> Any:
        recorder = self._recorder
        before, recorder.paused = recorder.paused, True
        try:
            return super().replace(value)
        finally:
            recorder.paused = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = super().__torch_function__
        return self._recorder.function(name_of(func), lambda: run(func, types, args, kwargs), args)
