"""One run of a PyTorch function, to learn which tensors, modules and generators it reaches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.torch import internals, layouts
from derivant._backends.torch.calls import name_of, tensors_within
from derivant._backends.torch.internals import hooks
from derivant._backends.torch.precision import product_dtype
from derivant._backends.torch.snapshot import Snapshot
from derivant._backends.torch.substitute import Substitution
from derivant._backends.torch.tensors import spec_of


class Survey(Substitution):
    def __init__(self, inputs: Sequence[Tensor], modules: Sequence[Module]) -> None:
        super().__init__(self._first_sight, wide=False)
        self._own = {id(x): x for x in inputs}
        self.snapshot = Snapshot()
        self.dtypes: set[str] = set()
        self.undifferentiable: set[int] = set()
        """The identities of results that have no derivative, by their operation's own account."""
        for module in modules:
            self.snapshot.keep_module(module)

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with hooks.around_modules(self.snapshot.keep_module), super().installed():
                yield
        finally:
            self.snapshot.restore()

    def _first_sight(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._own:
            return tensor
        if torch.nn.parameter.is_lazy(tensor):
            raise RuntimeError("a lazy module has no parameters yet: run it once first")
        stand_in = layouts.copy(tensor.detach()).requires_grad_(tensor.requires_grad)
        self._own[id(stand_in)] = stand_in
        return stand_in

    def replace(self, value: Any) -> Any:
        self.snapshot.keep_generator(value)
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        layers = any(word in name_of(func) for word in ("conv", "rnn", "lstm", "gru"))
        with internals.no_function_modes():
            for y in tensors_within(result):
                dtype = spec_of(y).dtype
                if (rounded := product_dtype(y.device, dtype, layers=layers)) != dtype:
                    self.dtypes.add(rounded)
        return result

    def unseen(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The leaves behind `outputs` that reached PyTorch where no mode could replace them."""
        leaves = (getattr(node, "variable", None) for node in internals.walk(outputs, 0))
        return [leaf for leaf in leaves if leaf is not None and id(leaf) not in self._own]
