"""Running a function and its backward pass in a sandbox, differentiating what `wrt` chooses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.explain import ExplainRequest
from derivant._backends.torch.core import internals, layouts
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.sandbox import Sandbox, StandIns
from derivant._backends.torch.core.tensors import is_floating, spec_of
from derivant._util.errors import BadTypeError
from derivant._util.settings import no_collection


def _reached(request: ExplainRequest) -> Iterator[tuple[str, Any]]:
    """The leaves of the arguments and of what f closes over. If f is a module, it has no name."""
    owner = getattr(request.f, "__self__", request.f)
    if isinstance(owner, Module):
        yield "", owner
    for name, tree in (*zip(request.names, request.args, strict=True), *request.reachable.items()):
        leaves = internals.flatten(tree)[0]
        if any(isinstance(leaf, Module | Tensor) for leaf in leaves):
            for leaf, path in zip(leaves, internals.paths(tree), strict=True):
                yield name + path, leaf


def _chosen_by_wrt(request: ExplainRequest) -> set[int] | None:
    """The identities of what is to be differentiated. `None` without `wrt`."""
    if request.positions is None:
        return None
    chosen = [x for i in request.positions for x in internals.flatten(request.args[i])[0]]
    for target in request.targets:
        if not isinstance(target, Module | Tensor):
            problem = f"wrt holds a {type(target).__name__}"
            raise BadTypeError._at(request.call, problem, "give positions, modules or tensors.")
    chosen += request.targets
    parameters = [p for x in chosen if isinstance(x, Module) for p in x.parameters()]
    return set(map(id, chosen)) | {id(p) for p in parameters if p.requires_grad}


class ExplainRun:
    """It can be entered more than once."""

    def __init__(self, request: ExplainRequest) -> None:
        self.request = request
        self.sandbox = Sandbox(request.call, _reached(request))
        self.meta = any(tensor.is_meta for tensor in self.sandbox.names.tensors)
        self._wrt = _chosen_by_wrt(request)
        self._first_node = 0
        """The sequence number of the first autograd node of this run."""
        self.leaves: dict[int, Tensor] = {}
        """The tensors that this run differentiates, by identity."""
        self.argument_copies: dict[int, Tensor] = {}
        """What `f` is given for each argument, by the identity of the leaf behind it."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Cycles are not collected meanwhile, so that only autograd frees memory."""
        self._first_node = autograd.next_sequence_number()
        self.leaves, self.argument_copies = {}, {}
        device = torch.device("meta") if self.meta else nullcontext()
        with no_collection(), self.sandbox.entered(), device:
            yield

    def arguments(self, *, tracked: bool) -> list[Any]:
        """Copies, which `f` may overwrite. Unless `tracked`, each keeps its `requires_grad`."""
        names = self.sandbox.names
        copies: dict[int, Tensor] = {}

        def copy_of(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                leaf = self._detached(tensor)
                is_chosen = self._wrt is None or id(tensor) in self._wrt
                needs_grad = is_chosen if tracked else tensor.requires_grad
                if needs_grad and is_floating(leaf):
                    self.leaves[id(leaf)] = leaf.requires_grad_()
                copy = layouts.copy(leaf)
                self.argument_copies[id(leaf)] = copies[id(tensor)] = copy
                names.add(names.get(tensor), copy)
            return copies[id(tensor)]

        return [internals.map_tensors(copy_of, tree) for tree in self.request.args]

    def _detached(self, tensor: Tensor) -> Tensor:
        detached = torch.empty_like(tensor, device="meta") if self.meta else tensor.detach()
        return detached.clone() if detached.is_inference() else detached

    def choose_stand_in(self, tensor: Tensor) -> Tensor:
        """Cuts off what `wrt` leaves out, and the history that a tensor had before this run."""
        if id(tensor) in self.leaves or internals.is_transformed(tensor) or self._computed(tensor):
            return tensor
        names, needs_grad = self.sandbox.names, self._needs_grad(tensor)
        moves_to_meta = self.meta and not tensor.is_meta and (tensor.ndim > 0 or needs_grad)
        differs = moves_to_meta or needs_grad != tensor.requires_grad or not tensor.is_leaf
        stand_in = tensor
        # Inside a torch.func transform, `requires_grad_` raises.
        if differs and not (needs_grad and internals.in_functorch()):
            stand_in = self._detached(tensor)
            if needs_grad:
                stand_in.requires_grad_()
            if tensor in names:
                names.add(names.get(tensor), stand_in)
        if needs_grad and stand_in.is_leaf:
            self.leaves[id(stand_in)] = stand_in
        return stand_in

    def _computed(self, tensor: Tensor) -> bool:
        """Whether the tensor's autograd node belongs to this run."""
        # Each thread counts its own nodes, so an older one may have any number outside this range.
        numbers = range(self._first_node, autograd.next_sequence_number())
        return tensor.grad_fn is not None and autograd.sequence_number(tensor.grad_fn) in numbers

    def _needs_grad(self, tensor: Tensor) -> bool:
        if self._wrt is None:
            return tensor.requires_grad
        if id(tensor) in self._wrt and is_floating(tensor):
            return True
        # A leaf that has no name may be one that f made for a derivative of its own.
        is_left_out = tensor in self.sandbox.names or isinstance(tensor, torch.nn.Parameter)
        return tensor.requires_grad and not is_left_out

    def backward(self, loss: Tensor, seed: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each leaf that has a gradient, and that gradient. It holds on to no autograd node."""
        if not loss.requires_grad:
            return []
        leaves = {id(loss): loss} if loss.is_leaf else {}
        reentrant = False
        for node in autograd.walk([loss], self._first_node):
            reentrant |= autograd.is_reentrant_checkpoint(node)
            if (leaf := getattr(node, "variable", None)) is not None:
                leaves[id(leaf)] = leaf
        if reentrant:  # such a checkpoint keeps its parameters out of the graph
            leaves |= self.leaves
        inputs = list(leaves.values())
        if not inputs:
            return []
        if reentrant:  # and reaches them only in a pass that accumulates
            gradients = _accumulated(inputs, lambda: autograd.consume(loss, seed, None))
        else:
            gradients = autograd.consume(loss, seed, inputs)
        return [(x, g) for x, g in zip(inputs, gradients, strict=True) if g is not None]

    def require_scalar(self, result: Any) -> None:
        spec = spec_of(result) if isinstance(result, Tensor) else None
        self.request.require_scalar(result, spec)


def _accumulated(leaves: Sequence[Tensor], backward: Callable[[], Any]) -> list[Tensor | None]:
    """What `backward` leaves in each `.grad`, which is then put back as it was."""
    with internals.no_function_modes():
        before = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
    try:
        backward()
        with internals.no_function_modes():
            return [leaf.grad for leaf in leaves]
    finally:
        with internals.no_function_modes():
            for leaf, gradient in zip(leaves, before, strict=True):
                leaf.grad = gradient


class ExplainStandIns(StandIns):
    """The stand-ins of one run. They also give an eager `torch.cond` a backward pass."""

    def __init__(self, run: ExplainRun) -> None:
        super().__init__(run.sandbox, run.choose_stand_in)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not internals.is_higher_order(func) or func.__name__ != "cond":
            return super().__torch_function__(func, types, args, kwargs)
        # Uncompiled, it has a backward pass only if its branches return flat tuples.
        trees = []

        def flat(branch: Callable[..., Any], *operands: Any) -> tuple[Any, ...]:
            leaves, tree = internals.flatten(branch(*operands))
            trees.append(tree)
            return tuple(leaves)

        predicate, if_true, if_false, operands = args
        flat_args = predicate, partial(flat, if_true), partial(flat, if_false), operands
        leaves = super().__torch_function__(func, types, flat_args, kwargs)
        return trees[0].unflatten(list(leaves))
