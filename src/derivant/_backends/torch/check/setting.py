"""Running a PyTorch function again and again, and leaving all that it touches as it was."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from derivant._backends.check import FlatFunction
from derivant._backends.torch.check.survey import Survey
from derivant._backends.torch.core import internals, layouts
from derivant._backends.torch.core.isolation import isolated
from derivant._backends.torch.core.snapshot import Snapshot
from derivant._backends.torch.core.substitute import Substitution
from derivant._backends.torch.core.tensors import is_floating, spec_of
from derivant._ir.specs import Spec
from derivant._util.text import counted


class TorchSetting:
    connected = False
    widenings = 1

    def __init__(self, reachable: Mapping[str, Any]) -> None:
        self._reachable = reachable
        self._closed: dict[int, Tensor] | None = None
        self._written: set[int] = set()
        self._snapshot = Snapshot()
        self._mode: Substitution | None = None
        self.dtypes: set[str] = set()
        self.undifferentiable: set[int] = set()
        self.untracked: set[int] = set()
        self.notes: list[str] = []

    @property
    def parameters(self) -> Sequence[tuple[str, Tensor]]:
        found = (self._closed or {}).values()
        return self._named([x for x in found if x.requires_grad and x.is_leaf])

    def _named(self, tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
        variables = {id(value): name for name, value in reversed(list(self._reachable.items()))}
        names: dict[int, str] = {}
        roots = [root for root in self._snapshot.roots if next(root.parameters(), None) is not None]
        for root in roots:
            prefix = variables.get(id(root), type(root).__name__) if len(roots) > 1 else ""
            for name, x in (*root.named_parameters(prefix), *root.named_buffers(prefix)):
                names.setdefault(id(x), name)
        names = variables | names
        return [(names.get(id(x), f"parameter {spec_of(x)}"), x) for x in tensors]

    def resolve(self, target: Any) -> Sequence[tuple[str, Tensor]] | None:
        if isinstance(target, Module):
            tensors: list[Tensor] = [x for x in target.parameters() if x.requires_grad]
        elif isinstance(target, Tensor):
            tensors = [target] if is_floating(target) else []
        else:
            return None
        return self._named([x for x in tensors if id(x) in (self._closed or {})])

    def survey(self, function: FlatFunction, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        modules = [value for value in self._reachable.values() if isinstance(value, Module)]
        with isolated("dv.check"):
            inputs = _tracked(inputs)
            survey = Survey(inputs, modules)
            with survey.installed():
                outputs = list(map(survey.replace, function(inputs)))
        seen = {key: pair[0] for key, pair in survey.table.items()}
        self._written |= {key for key, pair in survey.table.items() if _differ(*pair)}
        kept = seen if self._closed is None else self._closed
        self._closed = {key: x for key, x in seen.items() if key in kept}
        self._snapshot, self.dtypes = survey.snapshot, survey.dtypes
        self.untracked = {i for i, y in enumerate(outputs) if not y.requires_grad}
        self.connected = len(self.untracked) < len(outputs)
        self.undifferentiable = {
            i for i in self.untracked if id(outputs[i]) in survey.undifferentiable
        }
        self.notes = []
        if unseen := survey.unseen(outputs):
            self.notes.append(
                f"not tested: {counted(len(unseen), 'parameter')} that only TorchScript or C++ "
                "reads. Pass them as arguments."
            )
        if hooked := next(filter(internals.has_backward_hooks, self._snapshot.modules), None):
            self.notes.append(f"a {type(hooked).__name__} module has a backward hook")
        return outputs

    def bind(self, originals: Sequence[Any], arrays: Sequence[Tensor]) -> None:
        if self._mode is None:
            return
        for original, array in zip(originals, arrays, strict=True):
            if id(original) not in (self._closed or {}):
                continue
            with internals.no_function_modes():
                if id(original) in self._written:
                    array = layouts.copy(array)
                if original.is_leaf and array.requires_grad:
                    internals.copy_hooks(original, array)
            self._mode.table[id(original)] = original, array

    def stand_ins(self, arrays: Sequence[Tensor]) -> Sequence[Tensor]:
        return arrays if self._mode is None else list(map(self._mode.replace, arrays))

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in (self._closed or {}):
            return tensor
        found = tensor.detach()
        if id(tensor) in self._written or tensor.is_inference() or type(tensor) is not Parameter:
            found = layouts.copy(found)
        if tensor.requires_grad and not internals.in_functorch():
            found.requires_grad_()
        return found

    def prepare(
        self, program: FlatFunction, specs: Sequence[Spec], widening: int, compiled: bool
    ) -> FlatFunction:
        def run(arrays: Sequence[Tensor]) -> Sequence[Tensor]:
            needed = widening or self._closed
            self._mode = mode = (
                Substitution(self._stand_in, wide=bool(widening)) if needed else None
            )
            try:
                with isolated("dv.check"):
                    inputs = _tracked(arrays)
                    with mode.installed() if mode else nullcontext():
                        return [y.detach() for y in program(inputs)]
            finally:
                self._mode = None
                self._snapshot.restore()

        return run


def _tracked(arrays: Sequence[Tensor]) -> list[Tensor]:
    """Values too are computed as in training: some modules take other paths without autograd."""
    return [x.detach().requires_grad_() for x in arrays]


def _differ(a: Tensor, b: Tensor) -> bool:
    return a.layout is torch.strided and not (a.shape == b.shape and torch.equal(a, b))
