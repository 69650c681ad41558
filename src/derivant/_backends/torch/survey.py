"""One run of a PyTorch function, to learn which tensors, modules and generators it reaches."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.torch import internals, layouts
from derivant._backends.torch.substitute import Substitution, tensors_within
from derivant._backends.torch.values import spec_of


class ModuleState:
    """The attributes of a module and all its children, which a forward pass may rebind."""

    def __init__(self, module: Module) -> None:
        self.children = list(module.modules())
        states = [state for child in self.children for state in internals.state_of(child)]
        self._states = [(state, dict(state)) for state in states]
        # No mode sees what TorchScript writes.
        scripted = [child for child in self.children if isinstance(child, torch.jit.ScriptModule)]
        self._buffers = [(x, x.clone()) for child in scripted for x in child.buffers(False)]

    def restore(self) -> None:
        for state, before in self._states:
            if len(state) != len(before):
                state.clear()
            state.update(before)
        for buffer, values in self._buffers:
            buffer.data.copy_(values)


class Survey(Substitution):
    def __init__(self, inputs: Sequence[Tensor], modules: Sequence[Module]) -> None:
        super().__init__(self._first_sight, wide=False)
        self._own = {id(x): x for x in inputs}
        self.modules: dict[int, ModuleState] = {}
        """By outermost module, as it was before the run."""
        self._covered: set[int] = set()
        self.generators: dict[torch.Generator, Tensor] = {}
        self.dtypes: set[str] = set()
        self.undifferentiable: set[int] = set()
        """The identities of results that have no derivative, by their operation's own account."""
        self._thread = threading.get_ident()
        for module in modules:
            self._meet(module)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with torch.nn.modules.module.register_module_forward_pre_hook(self._meet):
            try:
                with super().installed():
                    yield
            finally:
                for state in reversed(self.modules.values()):
                    state.restore()
                for generator, before in self.generators.items():
                    generator.set_state(before)

    def _meet(self, module: Module, args: Any = None) -> None:
        if id(module) not in self._covered and threading.get_ident() == self._thread:
            with internals.no_function_modes():
                self.modules[id(module)] = state = ModuleState(module)
            self._covered.update(map(id, state.children))

    def _first_sight(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._own:
            return tensor
        if torch.nn.parameter.is_lazy(tensor):
            raise RuntimeError("a lazy module has no parameters yet: run it once first")
        stand_in = layouts.copy(tensor.detach()).requires_grad_(tensor.requires_grad)
        self._own[id(stand_in)] = stand_in
        return stand_in

    def replace(self, value: Any) -> Any:
        if isinstance(value, torch.Generator):
            self.generators.setdefault(value, value.get_state())
        return super().replace(value)

    def observe(self, args: Any, kwargs: Any, result: Any, *, custom: bool) -> Any:
        inputs, outputs = tensors_within((args, kwargs)), tensors_within(result)
        self._own.update((id(y), y) for y in outputs)
        with internals.no_function_modes():
            tracked = [y for y in outputs if y.requires_grad]
            self.dtypes.update(spec_of(y).dtype for y in tracked)
            if tracked or (
                custom and torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
            ):
                self.undifferentiable.update(id(y) for y in outputs if not y.requires_grad)
        return result

    def unseen(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The leaves behind `outputs` that reached PyTorch where no mode could replace them."""
        leaves = (getattr(node, "variable", None) for node in internals.walk(outputs, 0))
        return [leaf for leaf in leaves if leaf is not None and id(leaf) not in self._own]
