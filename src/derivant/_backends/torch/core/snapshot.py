"""Putting back the modules, generators and tensors that a run of a function changed."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.internals import generators
from derivant._backends.torch.core.tensors import is_plain


class _ModuleState:
    """The attributes of a module and all its children, which a forward pass may rebind."""

    def __init__(self, module: Module) -> None:
        self.root = module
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


class Snapshot:
    """Each thing is kept as it was when it was first met. It can be restored again and again."""

    def __init__(self) -> None:
        self._states: list[_ModuleState] = []
        self._kept_modules: set[int] = set()
        self._contents: dict[int, tuple[Tensor, Tensor]] = {}
        self._generators: dict[torch.Generator, Tensor] = {}

    @property
    def roots(self) -> list[Module]:
        return [state.root for state in self._states]

    @property
    def modules(self) -> list[Module]:
        return [child for state in self._states for child in state.children]

    def keep_module(self, module: Module) -> bool:
        """Returns whether it was new, and not already kept as a part of another module."""
        if id(module) in self._kept_modules:
            return False
        with internals.no_function_modes():
            state = _ModuleState(module)
        self._states.append(state)
        self._kept_modules.update(map(id, state.children))
        return True

    def keep_tensor(self, tensor: Tensor) -> None:
        if is_plain(tensor) and not tensor.is_meta and id(tensor) not in self._contents:
            self._contents[id(tensor)] = tensor, tensor.detach().clone()

    def keep_generator(self, value: Any) -> None:
        """Ignores other values, and the default generator, of which each run has its own copy."""
        if not isinstance(value, torch.Generator) or generators.is_default(value):
            return
        if value not in self._generators:
            self._generators[value] = value.get_state()

    def restore(self) -> None:
        for tensor, contents in reversed(self._contents.values()):
            tensor.data.copy_(contents)
        for state in reversed(self._states):
            state.restore()
        for generator, before in self._generators.items():
            generator.set_state(before)
