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

    def copies(self) -> list[dict[str, Any]]:
        return [dict(state) for state, _ in self._states]

    def accept_changes_since(self, copies: list[dict[str, Any]]) -> None:
        for (state, before), then in zip(self._states, copies, strict=True):
            for name in then.keys() - state.keys():
                before.pop(name, None)
            before.update({k: x for k, x in state.items() if k not in then or then[k] is not x})

    def restore(self) -> None:
        for state, before in self._states:
            if len(state) != len(before):
                state.clear()
            state.update(before)
        for buffer, values in self._buffers:
            buffer.data.copy_(values)


class _LateState:
    """Of a module that is first met in one of its calls, when it may not be its usual self.

    `functional_call` has swapped its weights by then, or f has set `eval()` for a moment. So only
    what changes within its calls is undone. What f changes between them counts as how it was.
    """

    def __init__(self, state: _ModuleState) -> None:
        self._state, self._depth = state, 0
        self._last = state.copies()

    def enter(self) -> None:
        self.settle()
        self._depth += 1

    def leave(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._last = self._state.copies()

    def settle(self) -> None:
        if not self._depth:
            self._state.accept_changes_since(self._last)


class Snapshot:
    """Each thing is kept as it was when it was first met. It can be restored again and again."""

    def __init__(self) -> None:
        self._states: list[_ModuleState] = []
        self._kept_modules: set[int] = set()
        self._late: dict[int, list[_LateState]] = {}
        """By the identities of their modules, until the run that met them ends."""
        self._calls: list[list[_LateState]] = []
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

    def enter_module(self, module: Module) -> bool:
        """At the start of its call. Returns what `keep_module` does."""
        if is_new := self.keep_module(module):
            late = _LateState(self._states[-1])
            for child in self._states[-1].children:
                self._late.setdefault(id(child), []).append(late)
        self._calls.append(list(self._late.get(id(module), ())))
        for late in self._calls[-1]:
            late.enter()
        return is_new

    def leave_module(self) -> None:
        for late in self._calls.pop():
            late.leave()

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
        for late in {late for some in self._late.values() for late in some}:
            late.settle()
        self._late.clear()
        for tensor, contents in reversed(self._contents.values()):
            tensor.data.copy_(contents)
        for state in reversed(self._states):
            state.restore()
        for generator, before in self._generators.items():
            generator.set_state(before)
