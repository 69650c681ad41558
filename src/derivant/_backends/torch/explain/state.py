"""What a training step changes beyond its modules, and putting all of it back."""

import inspect
from collections.abc import Hashable, Iterable, Iterator, Reversible
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from derivant._backends.explain import ExplainRequest
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.backend import CORE
from derivant._backends.torch.core.calls import tensors_within
from derivant._backends.torch.core.tensors import MemoryLayout, address, is_plain
from derivant._util.reachable import codes_within
from derivant._util.state.copying import CopyingWalk
from derivant._util.state.reads import CannotKeep
from derivant._util.state.watch import Watch


def training_objects(request: ExplainRequest) -> list[Any]:
    """The optimisers, schedulers and loss scalers that `f` is known to reach."""
    leaves = (leaf for tree in request.reachable.values() for leaf in internals.flatten(tree)[0])
    return [x for x in leaves if isinstance(x, Optimizer | LRScheduler | torch.amp.GradScaler)]


def may_train(request: ExplainRequest) -> bool:
    """A guess, made before `f` runs, at whether it is a training step."""
    functions = filter(inspect.isfunction, request.reachable.values())
    codes = (code for function in functions for code in codes_within(function.__code__))
    return any("backward" in code.co_names for code in codes) or bool(training_objects(request))


class _Leaf(NamedTuple):
    tensor: ref[Tensor]
    """Weak, since `f` may have made it, and its memory is being measured."""
    grad: Tensor | None
    requires_grad: bool


class TensorState:
    """The entries, versions and gradients of tensors, each as it was when it was first met."""

    def __init__(self) -> None:
        self._leaves: dict[int, _Leaf] = {}
        self._contents: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._versions: dict[int, tuple[Tensor, int]] = {}
        self._storages: dict[int, tuple[Tensor, Tensor]] = {}
        self._untracked: dict[int, Tensor] = {}
        """Those that are written to and had no history, as a running sum of losses has none."""
        self.hooks: list[RemovableHandle] = []
        """Those that this run has put on tensors."""

    @property
    def leaves(self) -> list[Tensor]:
        tensors = (leaf.tensor() for leaf in self._leaves.values())
        return [tensor for tensor in tensors if tensor is not None and tensor.is_leaf]

    def keep_leaf(self, tensor: Tensor) -> None:
        known = self._leaves.get(id(tensor))
        if (known and known.tensor() is tensor) or internals.is_transformed(tensor):
            return
        if tensor.is_leaf:
            self._leaves[id(tensor)] = _Leaf(ref(tensor), tensor.grad, tensor.requires_grad)

    def keep_contents(self, tensor: Tensor) -> None:
        """Before an operator writes to it."""
        if not tensor.is_inference():
            self._versions.setdefault(id(tensor), (tensor, internals.version(tensor)))
        if not (base := internals.base_of(tensor)).requires_grad:
            self._untracked[id(base)] = base
        if is_plain(tensor) and not tensor.numel():  # as `out`, it is resized
            self.keep_storage(tensor)
        # Each read of `.data` gives another tensor for the same memory.
        key = (address(tensor), MemoryLayout.of(tensor)) if is_plain(tensor) else id(tensor)
        if not tensor.is_meta and key not in self._contents:
            self._contents[key] = tensor.data if is_plain(tensor) else tensor, tensor.data.clone()

    def keep_trained(self, tensors: Iterable[Tensor]) -> None:
        """An update may run where no mode sees it: in NumPy, a foreign kernel or another thread."""
        for tensor in tensors:
            if is_plain(tensor) and tensor.is_leaf and tensor.requires_grad:
                self.keep_contents(tensor)

    def keep_storage(self, tensor: Tensor) -> None:
        """Before its `.data` is assigned, or an operator changes its shape."""
        self._storages.setdefault(id(tensor), (tensor, tensor.data))

    def restore(self) -> None:
        """It can be restored again after another run."""
        while self.hooks:
            self.hooks.pop().remove()
        for tensor in self._untracked.values():
            if not tensor.is_leaf:
                tensor.detach_()
        with torch.no_grad():
            for tensor, data in self._storages.values():
                tensor.data = data
            for tensor, contents in reversed(self._contents.values()):
                tensor.copy_(contents)
        for tensor, version in self._versions.values():
            internals.set_version(tensor, version)
        for reference, grad, requires_grad in self._leaves.values():
            if (leaf := reference()) is None or not leaf.is_leaf:
                continue
            if leaf.requires_grad != requires_grad:
                leaf.requires_grad_(requires_grad)
            if leaf.grad is not grad:
                leaf.grad = grad


class TrainingState:
    """Optimisers, schedulers, counters, and whatever else a step changes in Python."""

    def __init__(self, request: ExplainRequest, tensors: TensorState) -> None:
        self._tensors = tensors
        self.optimisers: list[Optimizer] = []
        self._copies: dict[int, CopyingWalk] = {}
        self.obstacle = ""
        """What `f` reaches that cannot be put back, if anything."""
        self._has_run = False
        self._watch: Watch | None = None
        try:
            self._watch = Watch(CORE.habits, [request.f, *request.args])
        except CannotKeep as obstacle:
            self.obstacle = obstacle.why
        for value in training_objects(request):
            self.keep(value)
        self._known_from_the_start = list(self._copies.values())

    def keep(self, value: Any) -> None:
        """The watch may miss it: it gives up on much data, and does not look into hooks."""
        if id(value) in self._copies:
            return
        self._copies[id(value)] = CopyingWalk(CORE.habits, [value])
        if isinstance(value, Optimizer):
            self.optimisers.append(value)
            for group in value.param_groups:
                for parameter in group["params"]:
                    self._tensors.keep_leaf(parameter)

    @contextmanager
    def undone(self) -> Iterator[None]:
        is_first_run, self._has_run = not self._has_run, True
        with ExitStack() as stack:
            # The earliest copy of each thing is put back last. The watch copies as `f` runs.
            stack.callback(_restore, self._known_from_the_start)
            if self._watch is not None:
                stack.enter_context(self._watch.active())
                stack.enter_context(self._watch.trial_run(stops=False))
            stack.callback(_restore, self._copies.values())
            yield
            # Once a run has ended, the watch counts even the changes that it undoes as obstacles.
            if self._watch is not None and self._watch.obstacle and is_first_run:
                self.obstacle = self._watch.obstacle.why

    def gradients(self) -> list[Tensor]:
        return [leaf.grad for leaf in self._tensors.leaves if leaf.grad is not None]

    def optimiser_state(self) -> list[Tensor]:
        return tensors_within([optimiser.state for optimiser in self.optimisers])

    def lend_copies(self) -> list[Tensor]:
        """Gives the step copies of the gradients and the optimisers' state. Returns the originals.

        The originals have to be kept, so only a copy is really freed when the step lets go of it.
        """
        originals = [*self.gradients(), *self.optimiser_state()]
        for leaf in self._tensors.leaves:
            if leaf.grad is not None:
                leaf.grad = _copy(leaf.grad)
        for optimiser in self.optimisers:
            for key, state in optimiser.state.items():
                optimiser.state[key] = internals.map_tensors(_copy, state)
        return originals


def _restore(copies: Reversible[CopyingWalk]) -> None:
    for walk in reversed(copies):
        for place in walk.saved:
            place.saved.restore()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
