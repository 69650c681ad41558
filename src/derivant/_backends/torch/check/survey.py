"""One run of a PyTorch function, to learn which tensors it closes over, and where it rounds."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from derivant._backends.torch.check.intercept import MAY_CUT
from derivant._backends.torch.check.stand_ins import InnerPassStandIns
from derivant._backends.torch.core import internals, layouts
from derivant._backends.torch.core.calls import name_of, tensors_within
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.precision import product_dtype
from derivant._backends.torch.core.sandbox import Sandbox
from derivant._backends.torch.core.tensors import spec_of

_PRODUCTS = re.compile(r"mm(_|$)|mv$|dot|attention|transformer|linear$|linalg|dist")
_LAYERS = re.compile(r"conv(?!ert)|rnn")


class Survey(InnerPassStandIns):
    """Copies each tensor that the run did not make, so `replacements` is what f closes over."""

    def __init__(self, sandbox: Sandbox, inputs: Sequence[Tensor]) -> None:
        super().__init__(sandbox, self._copy_if_closed_over)
        self._local = {id(x): x for x in inputs}
        """The inputs, the stand-ins, and all that the run has computed."""
        self.operations = 0
        self.has_cuts = False
        self.dtypes: set[str] = set()
        self.undifferentiable: set[int] = set()
        """The identities of results that their operation declares to have no derivative."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        devices = {torch.device("cpu"), torch.accelerator.current_accelerator(True)}
        may_round = any(
            product_dtype(device, "float32", layers=True) != "float32"
            for device in devices
            if device
        )
        products = internals.Operators(self._note_rounding, self._note_rounding)
        with super().installed(), products if may_round else nullcontext():
            yield

    def _copy_if_closed_over(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._local:
            return tensor
        stand_in = layouts.copy(tensor.detach()).requires_grad_(tensor.requires_grad)
        self._local[id(stand_in)] = stand_in
        return stand_in

    def call(self, func: Any, args: Any, kwargs: Any, *, custom: bool) -> Any:
        result = func(*args, **kwargs)
        inputs, outputs = tensors_within((args, kwargs)), tensors_within(result)
        self.operations += bool(outputs)
        self._local.update((id(y), y) for y in outputs)
        with internals.no_function_modes():
            if name_of(func) in MAY_CUT or not torch.is_grad_enabled():
                self.has_cuts |= any(x.requires_grad for x in inputs)
            tracked = [y for y in outputs if y.requires_grad]
            self.dtypes.update(spec_of(y).dtype for y in tracked)
            # A custom function may mark all of its results as not differentiable.
            is_differentiated = bool(tracked) or (
                custom and torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
            )
            if is_differentiated:
                self.undifferentiable.update(id(y) for y in outputs if not y.requires_grad)
        return result

    def _note_rounding(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator, and note if it multiplies at less than its dtype's precision."""
        result = func(*args, **kwargs)
        name = func.__name__.partition(".")[0]
        is_layer = bool(_LAYERS.search(name))
        is_unknown = func.namespace not in ("aten", "prim", "profiler")
        if is_layer or is_unknown or _PRODUCTS.search(name):
            for y in tensors_within(result):
                dtype = spec_of(y).dtype
                rounded = product_dtype(y.device, dtype, layers=is_layer)
                if rounded != dtype:
                    self.dtypes.add(rounded)
        return result

    def unreplaced_leaves(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The leaves behind `outputs` that reached PyTorch where no mode could replace them."""
        leaves = (getattr(node, "variable", None) for node in autograd.walk(outputs, 0))
        return [leaf for leaf in leaves if leaf is not None and id(leaf) not in self._local]
