"""Shallow copies of modules, which compute with other tensors in place of their parameters.

`functional_call` swaps the tensors in the module itself. Other threads would see that, and a
checkpoint would find the parameters back in place when it runs the module again.
"""

from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.torch.core import internals
from derivant._util.substitution import Substitution

_NOT_HANDED_BACK = frozenset({"training", "_parameters", "_modules", "_buffers"})


def is_lazy(module: Module) -> bool:
    """Whether its first call is still to complete it."""
    return "_initialize_hook" in vars(module)


class ModuleCopies:
    """They share the modules' buffers and hooks, and all else that leads to no parameter."""

    def __init__(self, modules: Sequence[Module], tensors: Sequence[tuple[Tensor, Tensor]]) -> None:
        """`modules` include all their descendants. `tensors` are parameters and replacements."""
        # TorchScript keeps a module's state in C++, so one that trains nothing is shared whole.
        copied = [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]
        self._pairs = [(module, object.__new__(type(module))) for module in copied]
        self._tensors = tensors
        self.of = Substitution([*self._pairs, *tensors])
        self._initial = []
        for module, twin in self._pairs:
            state = dict(vars(module))
            state.update(self.of.among(state))
            # Always copies, so that a layer or a parameter that is added stays with the copy.
            for name in "_parameters", "_modules":
                state[name] = dict(state[name])
            state["_buffers"] = module._buffers
            vars(twin).update(state)
            self._initial.append(state)

    def hand_back(self) -> None:
        """Give the modules what was assigned to plain attributes, such as a count of steps."""
        original_of = None
        for (module, twin), initial in zip(self._pairs, self._initial, strict=True):
            state = vars(twin)
            if len(state) == len(initial) and all(map(is_, state.values(), initial.values())):
                continue
            original_of = original_of or Substitution(
                (new, old) for old, new in (*self._pairs, *self._tensors)
            )
            for name in _assigned(module, initial, state):
                vars(module)[name] = original_of(state[name])
            for name in initial.keys() - state.keys():
                if name not in twin._parameters and name not in twin._modules:
                    vars(module).pop(name, None)


def _assigned(module: Module, initial: dict[str, Any], state: dict[str, Any]) -> list[str]:
    derived = internals.derived_attributes(module)
    return [
        name
        for name, value in state.items()
        if (name not in initial or initial[name] is not value)
        and name not in _NOT_HANDED_BACK
        and name not in module._parameters
        and name not in module._modules
        and not (isinstance(value, Tensor) and name in derived)
    ]
