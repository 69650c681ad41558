"""Running a PyTorch function again and again, with other values for what it closes over."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from derivant._backends.check import FlatFunction, NamedArray
from derivant._backends.torch.check.stand_ins import ClosureStandIns
from derivant._backends.torch.check.survey import Survey
from derivant._backends.torch.check.widen import WideStandIns
from derivant._backends.torch.core import internals, layouts
from derivant._backends.torch.core.sandbox import Names, Sandbox, StandIns
from derivant._backends.torch.core.tensors import is_floating, spec_of
from derivant._ir.specs import Spec
from derivant._util.text import counted


class TorchHarness:
    connected = has_cuts = False
    widenings = 1

    def __init__(self, call: str, reachable: Mapping[str, Any]) -> None:
        self._call, self._reachable = call, reachable
        self._sandbox = Sandbox(call, ())
        """That of the latest survey."""
        self._is_surveyed = False
        self._closed_over: dict[int, Tensor] = {}
        self._overwritten: set[int] = set()
        """The identities of the closed-over tensors that the function writes to."""
        self._stand_ins: StandIns | None = None
        """Those of the run in progress, if it needs any."""
        self.operations = 0
        self.dtypes: set[str] = set()
        self.undifferentiable: set[int] = set()
        self.untracked: set[int] = set()
        self.notes: list[str] = []

    @property
    def parameters(self) -> Sequence[NamedArray]:
        return self._named([x for x in self._closed_over.values() if x.requires_grad and x.is_leaf])

    def _named(self, tensors: Sequence[Tensor]) -> list[NamedArray]:
        """By the path in a module, if there is one. The only model needs no prefix."""
        names, paths = self._sandbox.names, Names()
        models = [root for root in self._sandbox.snapshot.roots if list(root.parameters())]
        for model in models:
            paths.add(names.get(model) if len(models) > 1 else "", model)
        return [
            NamedArray(paths.get(x) or names.get(x, f"parameter {spec_of(x)}"), x) for x in tensors
        ]

    def resolve(self, target: Any) -> Sequence[NamedArray] | None:
        if isinstance(target, Module):
            tensors: list[Tensor] = [x for x in target.parameters() if x.requires_grad]
        elif isinstance(target, Tensor):
            tensors = [target] if is_floating(target) else []
        else:
            return None
        return self._named([x for x in tensors if id(x) in self._closed_over])

    def survey(self, function: FlatFunction, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._sandbox = Sandbox(self._call, self._reachable.items())
        with self._sandbox.entered():
            inputs = _tracked(inputs)
            survey = Survey(self._sandbox, inputs)
            with survey.installed():
                outputs = [survey.replace(y) for y in function(inputs)]
        self._learn_closure(survey)
        self.dtypes, self.operations = survey.dtypes, survey.operations
        self.has_cuts = survey.has_cuts
        self.untracked = {i for i, y in enumerate(outputs) if not y.requires_grad}
        self.connected = len(self.untracked) < len(outputs)
        self.undifferentiable = {
            i for i in self.untracked if id(outputs[i]) in survey.undifferentiable
        }
        self.notes = self._notes_on(survey, outputs)
        return outputs

    def _learn_closure(self, survey: Survey) -> None:
        """A tensor that only one survey saw was made during that run, where no mode could see."""
        closed_over = {}
        for key, (original, stand_in) in survey.replacements.items():
            if _differ(original, stand_in):
                self._overwritten.add(key)
            if key in self._closed_over or not self._is_surveyed:
                closed_over[key] = original
        self._closed_over, self._is_surveyed = closed_over, True

    def _notes_on(self, survey: Survey, outputs: Sequence[Tensor]) -> list[str]:
        notes = []
        if leaves := survey.unreplaced_leaves(outputs):
            notes.append(
                f"not tested: {counted(len(leaves), 'parameter')} that only TorchScript or C++ "
                "reads. Pass them as arguments."
            )
        modules = self._sandbox.snapshot.modules
        if hooked := next(filter(internals.has_backward_hooks, modules), None):
            notes.append(f"a {type(hooked).__name__} module has a backward hook")
        return notes

    def bind(self, originals: Sequence[Any], arrays: Sequence[Tensor]) -> None:
        if self._stand_ins is None:
            return
        for original, array in zip(originals, arrays, strict=True):
            if id(original) not in self._closed_over:
                continue
            with internals.no_function_modes():
                if id(original) in self._overwritten:
                    array = layouts.copy(array)
                if original.is_leaf and array.requires_grad:
                    internals.copy_hooks(original, array)
            self._stand_ins.assign(original, array)

    def stand_ins(self, arrays: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._stand_ins is None:
            return arrays
        return [self._stand_ins.replace(x) for x in arrays]

    def _choose_stand_in(self, tensor: Tensor) -> Tensor:
        """For a tensor that `bind` was not given. A parameter that f only reads is not copied."""
        if id(tensor) not in self._closed_over:
            return tensor
        stand_in = tensor.detach()
        if (
            id(tensor) in self._overwritten
            or tensor.is_inference()
            or type(tensor) is not Parameter
        ):
            stand_in = layouts.copy(stand_in)
        if tensor.requires_grad and not internals.in_functorch():
            stand_in.requires_grad_()
        return stand_in

    def prepare(
        self, program: FlatFunction, specs: Sequence[Spec], widening: int, compiled: bool
    ) -> FlatFunction:
        def run(arrays: Sequence[Tensor]) -> Sequence[Tensor]:
            if widening or self._closed_over:
                kind = WideStandIns if widening else ClosureStandIns
                self._stand_ins = kind(self._sandbox, self._choose_stand_in, self._closed_over)
            try:
                with self._sandbox.entered(discover=False):
                    inputs = _tracked(arrays)
                    with self._stand_ins.installed() if self._stand_ins else nullcontext():
                        return [y.detach() for y in program(inputs)]
            finally:
                self._stand_ins = None

        return run


def _tracked(arrays: Sequence[Tensor]) -> list[Tensor]:
    """Values too are computed as in training: some modules take other paths without autograd."""
    return [x.detach().requires_grad_() for x in arrays]


def _differ(a: Tensor, b: Tensor) -> bool:
    return a.layout is torch.strided and not (a.shape == b.shape and torch.equal(a, b))
