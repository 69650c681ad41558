"""The graphs that `torch.compile` hands its compiler."""

import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from derivant._backends.explain import ExplainRequest, active_recorder, recorded_by
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import overwritten, tensors_within
from derivant._backends.torch.core.isolation import private_draws
from derivant._backends.torch.explain.ledger import Ledger
from derivant._backends.torch.explain.sandbox import Sandbox
from derivant._ir.execution import Execution, Region
from derivant._util.source import Line, line_behind
from derivant._util.text import counted, printable

_FRAME = re.compile(r'File "(.*)", line (\d+)')


class _Session:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self.execution, self.graphs = sandbox, Execution(), 0
        self.ledger = Ledger(self.execution)

    def preserving(self, func: Any, args: Any, kwargs: Any) -> Any:
        for tensor in overwritten(func, args, kwargs):
            if self.ledger.knows(tensor) and self.ledger.read(tensor).buffer.given:
                self.sandbox.snapshot.keep_tensor(tensor)
        return func(*args, **kwargs)


def _module_path(path: str) -> str:
    """From the way in which Dynamo spells an access, such as L['self']._modules['0']."""
    return ".".join(re.findall(r"\w+", re.sub(r"^[LG]\b|\._modules\b", "", path)))


class _Reader(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, session: _Session) -> None:
        super().__init__(module)
        session.graphs += 1
        self._session = session
        self._region = session.execution.root.new("jit", f"graph {session.graphs}")

    def _enclosing(self, node: fx.Node, line: Line | None) -> Region:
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
        execution, ledger = self._session.execution, self._session.ledger
        tensors = tensors_within(self.fetch_args_kwargs_from_env(node))
        inputs = [ledger.read(internals.unwrapped(x)) for x in tensors]
        versions = list(map(internals.version, tensors))
        with internals.Operators(self._session.preserving):
            result = super().run_node(node)
        changed = [x for x, v in zip(tensors, versions, strict=True) if internals.version(x) != v]
        if outputs := tensors_within(result) or changed:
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
    return lambda *inputs: _Reader(module, active_recorder()).run(*inputs)


def compiled(request: ExplainRequest) -> Execution:
    sandbox = Sandbox(request)
    session, f = _Session(sandbox), request.f

    def call(*args: Any) -> Any:
        return f(*args)

    # Dynamo caches on the code object, and gives up on one that it has compiled too often.
    fresh = FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    try:
        with private_draws(request.call), recorded_by(session):
            sandbox.preserve_modules()
            args = sandbox.arguments(tracked=False)
            result = torch.compile(fresh, backend=_backend, dynamic=False)(*args)
            leaves = [y for y in internals.flatten(result)[0] if isinstance(y, Tensor)]
            execution, ledger = session.execution, session.ledger
            execution.results = [ledger.read(y) for y in leaves if ledger.knows(y)]
    finally:
        session.ledger.close()
        sandbox.snapshot.restore()
    for value, tensor in ledger.given.items():
        value.name = printable(sandbox.names.get(id(tensor), ""))
    if session.graphs != 1:
        made = counted(session.graphs, "graph")
        execution.notes.append(f"torch.compile made {made}. Whatever lies outside runs eagerly.")
    return execution
