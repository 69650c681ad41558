"""Running a function and its backward pass in a sandbox, differentiating what `wrt` chooses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.explain import ExplainRequest
from derivant._backends.torch.core import internals, layouts, selftest
from derivant._backends.torch.core.calls import name_of, tensors_within, works_in_place
from derivant._backends.torch.core.internals import autograd, hooks
from derivant._backends.torch.core.sandbox import Sandbox, StandIns
from derivant._backends.torch.core.tensors import is_floating, spec_of
from derivant._backends.torch.explain.meta import KnownEntries
from derivant._backends.torch.explain.state import TensorState, TrainingState
from derivant._ir.specs import Spec
from derivant._util.errors import BadTypeError
from derivant._util.settings import no_collection

_REGISTERS_HOOK = ("register_hook", "register_post_accumulate_grad_hook")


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


class UnforeseenStep(BaseException):
    """Ends a run that is about to train, but was not prepared to. It has to pass through `f`."""


class ExplainRun:
    """It can be entered more than once."""

    def __init__(self, request: ExplainRequest, *, may_train: bool, guarded: bool = False) -> None:
        """If either is true, all that `f` changes in Python is undone too. That slows it down."""
        self.request, self.may_train = request, may_train
        guarded |= may_train
        self.sandbox = Sandbox(request.call, _reached(request))
        self.meta = any(tensor.is_meta for tensor in self.sandbox.names.tensors)
        self.known_entries = KnownEntries()
        self.assumed_masks: list[str] = []
        """The names of the meta arguments that are taken to hold ones."""
        self.tensors = TensorState()
        for tensor in self.sandbox.names.tensors if guarded else ():
            self.tensors.keep_leaf(tensor)
        self.training = TrainingState(request, self.tensors) if guarded else None
        self.is_step = False
        """Whether `f` is being run as a step, which itself chooses what it differentiates."""
        self.warms_up = False
        """Whether the step is run once before the call that counts."""
        self._wrt = _chosen_by_wrt(request)
        self._first_node = 0
        """The sequence number of the first autograd node of this run."""
        self.leaves = WeakValueDictionary[int, Tensor]()
        """The tensors that this run differentiates, by identity. A checkpoint makes some."""
        self.argument_copies: dict[int, Tensor] = {}
        """What `f` is given for each argument, by the identity of the leaf behind it."""

    @property
    def parameters(self) -> list[Tensor]:
        """Those of the modules that `f` is known to reach."""
        return [p for module in self.sandbox.names.roots for p in module.parameters()]

    @contextmanager
    def entered(self, *, as_step: bool = False) -> Iterator[None]:
        """Cycles are not collected meanwhile, so that only autograd frees memory."""
        self._first_node = autograd.next_sequence_number()
        self.leaves, self.argument_copies = WeakValueDictionary(), {}
        self.is_step = as_step
        with ExitStack() as stack:
            stack.enter_context(no_collection())
            stack.enter_context(self.sandbox.entered())
            stack.callback(self.tensors.restore)
            if self.training is not None:
                selftest.STEPS.require(self.request.call)
                stack.enter_context(self.training.undone())
            if self.meta:
                stack.enter_context(torch.device("meta"))
            yield

    def arguments(self, *, tracked: bool) -> list[Any]:
        """Copies, which `f` may overwrite. Unless `tracked`, each keeps its `requires_grad`.

        A step gets the tensors themselves, since its optimiser may hold them.
        """
        names = self.sandbox.names
        copies: dict[int, Tensor] = {}

        def copy_of(tensor: Tensor) -> Tensor:
            if self.is_step:
                self._note_entries(tensor, tensor)
                return tensor
            if id(tensor) not in copies:
                leaf = self._detached(tensor)
                is_chosen = self._wrt is None or id(tensor) in self._wrt
                needs_grad = is_chosen if tracked else tensor.requires_grad
                if needs_grad and is_floating(leaf):
                    self.leaves[id(leaf)] = leaf.requires_grad_()
                copy = layouts.copy(leaf)
                self.argument_copies[id(leaf)] = copies[id(tensor)] = copy
                self._note_entries(copy, tensor)
                names.add(names.get(tensor), copy)
            return copies[id(tensor)]

        return [internals.map_tensors(copy_of, tree) for tree in self.request.args]

    def _note_entries(self, stand_in: Tensor, original: Tensor) -> None:
        """In a run on meta tensors, lets Python read what it can of an input."""
        name = self.sandbox.names.get(original)
        if not original.is_meta:
            if not isinstance(original, torch.nn.Parameter):
                self.known_entries.assign(stand_in, original)
        elif "attention_mask" in name:
            ones = torch.ones((), dtype=original.dtype, device="cpu")
            self.known_entries.assign(stand_in, ones)
            if name not in self.assumed_masks:
                self.assumed_masks.append(name)

    def _detached(self, tensor: Tensor) -> Tensor:
        detached = torch.empty_like(tensor, device="meta") if self.meta else tensor.detach()
        return detached.clone() if detached.is_inference() else detached

    def choose_stand_in(self, tensor: Tensor) -> Tensor:
        """Cuts off what `wrt` leaves out, and the history that a tensor had before this run."""
        if tensor.requires_grad and self.training is not None:
            self.tensors.keep_leaf(tensor)
        if id(tensor) in self.leaves or internals.is_transformed(tensor) or self._computed(tensor):
            return tensor
        names, needs_grad = self.sandbox.names, self._needs_grad(tensor)
        moves_to_meta = self.meta and not tensor.is_meta and (tensor.ndim > 0 or needs_grad)
        differs = moves_to_meta or needs_grad != tensor.requires_grad or not tensor.is_leaf
        stand_in = tensor
        # Inside a torch.func transform, `requires_grad_` raises.
        if differs and not (needs_grad and internals.in_functorch()):
            stand_in = self._detached(tensor)
            self._note_entries(stand_in, tensor)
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
        if self._wrt is None or self.is_step:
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
            leaves.update(self.leaves)
        inputs = list(leaves.values())
        if not inputs:
            return []
        if reentrant:  # and reaches them only in a pass that accumulates
            gradients = _accumulated(inputs, lambda: autograd.consume(loss, seed, None))
        else:
            gradients = autograd.consume(loss, seed, inputs)
        return [(x, g) for x, g in zip(inputs, gradients, strict=True) if g is not None]


def spec_or_none(value: Any) -> Spec | None:
    return spec_of(value) if isinstance(value, Tensor) else None


def split_result(request: ExplainRequest, result: Any) -> tuple[Tensor, list[Tensor]]:
    """The loss, and the memory of all that `f` returns, which its caller would hold on to."""
    loss = request.require_loss(result, spec_or_none)
    leaves = [loss, *internals.flatten(result)[0]]
    return loss, [y.detach() for y in leaves if isinstance(y, Tensor)]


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
        self._run = run

    @contextmanager
    def installed(self) -> Iterator[None]:
        with super().installed(), hooks.around_backward(self._backward_pass):
            yield

    def _backward_pass(self, call: hooks.BackwardPass) -> Any:
        """What a checkpoint computes again needs the same stand-ins."""
        with internals.with_function_mode(self):
            return call.run()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        assigned = func.__self__.__name__ if name in ("__set__", "__delete__") else ""
        if assigned in ("grad", "data", "requires_grad") or name == "requires_grad_":
            with internals.no_function_modes():
                self._run.tensors.keep_leaf(args[0])
                if assigned == "data":
                    self._run.tensors.keep_storage(args[0])
        if name in _REGISTERS_HOOK and self._run.training is not None:
            self._run.tensors.hooks.append(super().__torch_function__(func, types, args, kwargs))
            return self._run.tensors.hooks[-1]
        if args and isinstance(args[0], Tensor) and works_in_place(name, kwargs or {}):
            self._make_writable(args[0])
        if name == "tensor" and self._run.meta and args and not tensors_within(args):
            return self._literal(super().__torch_function__(func, types, args, kwargs), args[0])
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

    def _make_writable(self, tensor: Tensor) -> None:
        """A tensor with an earlier history has a leaf as its stand-in, which takes no writes."""
        stand_in = self.replace(tensor)
        with internals.no_function_modes():
            if torch.is_grad_enabled() and stand_in.is_leaf and not tensor.is_leaf:
                self.assign(tensor, stand_in.clone())

    def _literal(self, tensor: Tensor, data: Any) -> Tensor:
        """No operator shows the entries that `torch.tensor` is given."""
        with internals.no_modes():
            real = torch.tensor(data, dtype=tensor.dtype, device="cpu")
            self._run.known_entries.assign(tensor, real)
        return tensor
