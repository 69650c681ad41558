"""One run of a PyTorch function, to learn which tensors, modules and generators it reaches."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.torch.core import internals, layouts
from derivant._backends.torch.core.calls import tensors_within
from derivant._backends.torch.core.internals import hooks
from derivant._backends.torch.core.precision import product_dtype
from derivant._backends.torch.core.snapshot import Snapshot
from derivant._backends.torch.core.substitute import Substitution
from derivant._backends.torch.core.tensors import spec_of

_PRODUCTS = re.compile(r"mm(_|$)|mv$|dot|attention|transformer|linear$|linalg|dist")
_LAYERS = re.compile(r"conv(?!ert)|rnn")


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
        devices = {torch.device("cpu"), torch.accelerator.current_accelerator(True)}
        rounds = any(product_dtype(d, "float32", layers=True) != "float32" for d in devices if d)
        products = internals.Operators(self._note_rounding, self._note_rounding)
        try:
            with (
                hooks.around_modules(self.snapshot.keep_module),
                super().installed(),
                products if rounds else nullcontext(),
            ):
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

    def _note_rounding(self, func: Any, args: Any, kwargs: Any) -> Any:
        result, name = func(*args, **kwargs), func.__name__.partition(".")[0]
        layers = bool(_LAYERS.search(name))
        # What another library's operator does is not known.
        if layers or _PRODUCTS.search(name) or func.namespace not in ("aten", "prim", "profiler"):
            for y in tensors_within(result):
                dtype = spec_of(y).dtype
                self.dtypes |= {product_dtype(y.device, dtype, layers=layers)} - {dtype}
        return result

    def unseen(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The leaves behind `outputs` that reached PyTorch where no mode could replace them."""
        leaves = (getattr(node, "variable", None) for node in internals.walk(outputs, 0))
        return [leaf for leaf in leaves if leaf is not None and id(leaf) not in self._own]
