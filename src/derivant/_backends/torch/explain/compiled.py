"""The graphs that `torch.compile` hands its compiler."""

import re
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from derivant._backends.explain import ExplainRequest, active_recorder, recorded_by
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import overwritten, tensors_within
from derivant._backends.torch.core.internals import hooks
from derivant._backends.torch.explain.ledger import Ledger
from derivant._backends.torch.explain.run import ExplainRun
from derivant._backends.torch.explain.state import may_train
from derivant._ir.execution import Execution, Region
from derivant._util.source import Line, line_behind
from derivant._util.text import counted, printable

_FRAME = re.compile(r'File "(.*)", line (\d+)')


class _GraphRecorder:
    """What the graphs of one compiled call write to."""

    def __init__(self, run: ExplainRun) -> None:
        self._snapshot = run.sandbox.snapshot
        self.execution = Execution()
        self.ledger = Ledger(self.execution)
        self.graphs = 0

    def run_operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        """First keeps a copy of any tensor from outside that it overwrites."""
        for tensor in overwritten(func, args, kwargs):
            if self.ledger.knows(tensor) and self.ledger.read(tensor).buffer.given:
                self._snapshot.keep_tensor(tensor)
        return func(*args, **kwargs)


def _module_path(path: str) -> str:
    """From the way in which Dynamo spells an access, such as L['self']._modules['0']."""
    return ".".join(re.findall(r"\w+", re.sub(r"^[LG]\b|\._modules\b", "", path)))


class _GraphInterpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, recorder: _GraphRecorder) -> None:
        super().__init__(module)
        recorder.graphs += 1
        self._recorder = recorder
        self._region = recorder.execution.root.new("jit", f"graph {recorder.graphs}")

    def _enclosing(self, node: fx.Node, line: Line | None) -> Region:
        """The region of the innermost module that the node belongs to."""
        region, outer = self._region, ""
        for instance, (access, _) in node.meta.get("nn_module_stack", {}).items():
            path = re.sub(r"^(f|self|args\.\d+)(\.|$)", "", _module_path(access))
            if path:
                region = region.child(instance, "module", path.removeprefix(outer + "."), line)
                region.scope, outer = printable(path), path
        return region

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call"):
            return super().run_node(node)
        execution, ledger = self._recorder.execution, self._recorder.ledger
        tensors = tensors_within(self.fetch_args_kwargs_from_env(node))
        inputs = [ledger.read(internals.unwrapped(x)) for x in tensors]
        versions = list(map(internals.version, tensors))
        with internals.Operators(self._recorder.run_operator):
            result = super().run_node(node)
        changed = [x for x, v in zip(tensors, versions, strict=True) if internals.version(x) != v]
        outputs = tensors_within(result) or changed
        if outputs:
            frames = reversed(_FRAME.findall(node.meta.get("stack_trace") or ""))
            line = line_behind([Line(file, int(number)) for file, number in frames])
            name = getattr(node.target, "__name__", str(node.target))
            region = self._enclosing(node, line).new("op", name, line)
            op = execution.op(name, region, line, "forward", inputs)
            op.outputs = [
                ledger.define(internals.unwrapped(y), op, written=any(y is x for x in changed))
                for y in outputs
            ]
        return result


def _backend(module: fx.GraphModule, examples: Any) -> Callable[..., Any]:
    """One function for all calls, since Dynamo keeps a limited cache for each back end."""
    return lambda *inputs: _GraphInterpreter(module, active_recorder()).run(*inputs)


def compiled(request: ExplainRequest) -> Execution:
    run = ExplainRun(request, may_train=False)
    recorder, f = _GraphRecorder(run), request.f

    def call(*args: Any, **kwargs: Any) -> Any:
        return f(*args, **kwargs)

    # Dynamo caches on the code object, and gives up on one that it has compiled too often.
    fresh = FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)

    refusal = request.not_a_loss()  # made here, where the compiler does not look

    def refuse_step(backward: hooks.BackwardPass) -> Any:
        """Under the compiler, what an optimiser goes on to change could not be undone."""
        if backward.accumulates:
            raise refusal
        return backward.run()

    for tensor in run.sandbox.names.tensors if may_train(request) else ():
        run.tensors.keep_leaf(tensor)
    try:
        with (
            run.sandbox.entered_for_compiler(),
            recorded_by(recorder),
            hooks.around_backward(refuse_step),
        ):
            function = torch.compile(fresh, backend=_backend, dynamic=False)
            result = replace(request, f=function).apply(run.arguments(tracked=False))
            leaves = [y for y in internals.flatten(result)[0] if isinstance(y, Tensor)]
            execution, ledger = recorder.execution, recorder.ledger
            execution.results = [ledger.read(y) for y in leaves if ledger.knows(y)]
    finally:
        recorder.ledger.close()
        run.tensors.restore()
    for value, tensor in ledger.given.items():
        value.name = printable(run.sandbox.names.get(tensor, ""))
    if recorder.graphs != 1:
        made = counted(recorder.graphs, "graph")
        execution.notes.append(f"torch.compile made {made}. Whatever lies outside runs eagerly.")
    return execution
