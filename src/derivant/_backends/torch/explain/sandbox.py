"""Running a PyTorch function and its backward pass, and then undoing what they changed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.explain import ExplainRequest
from derivant._backends.torch.core import internals, layouts
from derivant._backends.torch.core.internals import hooks
from derivant._backends.torch.core.isolation import isolated
from derivant._backends.torch.core.snapshot import Snapshot
from derivant._backends.torch.core.tensors import is_floating, spec_of
from derivant._util.errors import BadStateError, BadTypeError
from derivant._util.settings import no_collection


class Sandbox:
    def __init__(self, request: ExplainRequest) -> None:
        self.request = request
        self.names: dict[int, str] = {}
        """Of modules and tensors, by identity."""
        self._named: list[Any] = []
        self.snapshot = Snapshot()
        self._first = 0
        self.leaves: dict[int, Tensor] = {}
        """What this run has met that has a gradient of its own."""
        self.anchors: dict[int, Tensor] = {}
        """For the leaf behind an argument, what `f` is given."""
        self.modules: list[Module] = []
        reached = [*zip(request.names, request.args, strict=True), *request.reachable.items()]
        if isinstance(owner := getattr(request.f, "__self__", request.f), Module):
            reached.insert(0, ("", owner))
        for name, value in reached:
            leaves = internals.flatten(value)[0]
            if any(isinstance(leaf, Module | Tensor) for leaf in leaves):
                for leaf, path in zip(leaves, internals.paths(value), strict=True):
                    self._name(leaf, name + path)
        self.meta = any(isinstance(x, Tensor) and x.is_meta for x in self._named)
        self._wanted = self._chosen()

    def _name(self, thing: Any, name: str) -> None:
        if not isinstance(thing, Module | Tensor) or id(thing) in self.names:
            return
        named: list[tuple[str, Any]] = [(name, thing)]
        if isinstance(thing, Module):
            self.modules.append(thing)
            named += [*thing.named_modules(prefix=name), *thing.named_parameters(name)]
            named += thing.named_buffers(name)
        for path, part in named:
            self.names.setdefault(id(part), path)
            self._named.append(part)

    def _chosen(self) -> set[int] | None:
        request = self.request
        if request.positions is None:
            return None
        chosen = [x for i in request.positions for x in internals.flatten(request.args[i])[0]]
        for target in request.targets:
            if not isinstance(target, Module | Tensor):
                problem = f"wrt holds a {type(target).__name__}"
                raise BadTypeError._at(request.call, problem, "give positions, modules or tensors.")
        chosen += request.targets
        trained = [p for x in chosen if isinstance(x, Module) for p in x.parameters()]
        return set(map(id, chosen)) | {id(p) for p in trained if p.requires_grad}

    def _meet(self, module: Module) -> None:
        if self.snapshot.keep_module(module):
            with internals.no_function_modes():
                self._name(module, type(module).__name__)
                if any(map(torch.nn.parameter.is_lazy, module.parameters())):
                    problem = "a lazy module has no parameters yet"
                    raise BadStateError._at(self.request.call, problem, "run it once first.")

    def preserve_modules(self) -> None:
        """For a run whose writes cannot all be seen."""
        for module in list(self.modules):
            self._meet(module)
            for buffer in module.buffers():
                self.snapshot.keep_tensor(buffer)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Cycles are not collected meanwhile, so that only autograd frees memory."""
        self._first, self.leaves, self.anchors = internals.next_sequence_number(), {}, {}

        try:
            with ExitStack() as stack:
                stack.enter_context(no_collection())
                stack.enter_context(isolated(self.request.call))
                stack.enter_context(hooks.around_modules(self._meet))
                for module in list(self.modules):
                    self._meet(module)
                if self.meta:
                    stack.enter_context(torch.device("meta"))
                yield
        finally:
            self.snapshot.restore()

    def arguments(self, *, tracked: bool) -> list[Any]:
        """Copies, which `f` may overwrite."""
        copies: dict[int, Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                leaf = self._detached(tensor)
                wanted = tracked and (self._wanted is None or id(tensor) in self._wanted)
                if is_floating(leaf) and (wanted or (tensor.requires_grad and not tracked)):
                    self.leaves[id(leaf)] = leaf.requires_grad_()
                self.anchors[id(leaf)] = copies[id(tensor)] = found = layouts.copy(leaf)
                self._name(found, self.names.get(id(tensor), ""))
            return copies[id(tensor)]

        return [internals.map_tensors(copy, tree) for tree in self.request.args]

    def _detached(self, tensor: Tensor) -> Tensor:
        found = torch.empty_like(tensor, device="meta") if self.meta else tensor.detach()
        return found.clone() if found.is_inference() else found

    def stand_in(self, tensor: Tensor) -> Tensor:
        """Cuts off what `wrt` leaves out, and the history that a tensor had before this run."""
        if id(tensor) in self.leaves or internals.is_transformed(tensor):
            return tensor
        # Each thread counts its own nodes, so an older one may have any number outside this range.
        made = range(self._first, internals.next_sequence_number())
        if tensor.grad_fn is not None and internals.sequence_number(tensor.grad_fn) in made:
            return tensor
        asked = self._wanted is not None and id(tensor) in self._wanted and is_floating(tensor)
        # A leaf that has no name may be one that f made for a derivative of its own.
        left_out = self._wanted is not None and not asked
        left_out &= id(tensor) in self.names or isinstance(tensor, torch.nn.Parameter)
        wanted = asked or (tensor.requires_grad and not left_out)
        found = tensor
        moved = self.meta and not tensor.is_meta and (tensor.ndim > 0 or wanted)
        changed = moved or wanted != tensor.requires_grad or not tensor.is_leaf
        if changed and not (wanted and internals.in_functorch()):
            found = self._detached(tensor)
            found = found.requires_grad_() if wanted else found
            if id(tensor) in self.names:
                self._name(found, self.names[id(tensor)])
        if wanted and found.is_leaf:
            self.leaves[id(found)] = found
        return found

    def backward(self, loss: Tensor, seed: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each leaf that has a gradient, and that gradient. It holds on to no autograd node."""
        if not loss.requires_grad:
            return []
        leaves, reentrant = {id(loss): loss} if loss.is_leaf else {}, False
        for node in internals.walk([loss], self._first):
            reentrant |= internals.is_reentrant_checkpoint(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                leaves[id(leaf)] = leaf
        inputs = list((leaves | self.leaves if reentrant else leaves).values())
        if not inputs:
            return []
        if reentrant:  # it reaches its parameters only in a pass that accumulates
            gradients = _accumulated(inputs, lambda: internals.consume(loss, seed, None))
        else:
            gradients = internals.consume(loss, seed, inputs)
        return [(x, g) for x, g in zip(inputs, gradients, strict=True) if g is not None]

    def require_scalar(self, result: Any) -> None:
        spec = spec_of(result) if isinstance(result, Tensor) else None
        self.request.require_scalar(result, spec)


def _accumulated(leaves: Sequence[Tensor], run: Callable[[], Any]) -> list[Tensor | None]:
    with internals.no_function_modes():
        before = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
    try:
        run()
        with internals.no_function_modes():
            return [leaf.grad for leaf in leaves]
    finally:
        with internals.no_function_modes():
            for leaf, gradient in zip(leaves, before, strict=True):
                leaf.grad = gradient
