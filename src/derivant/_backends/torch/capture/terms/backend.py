"""PyTorch, for `simplify` and `derivative`."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.staging import Flat, StagingBackend
from derivant._backends.torch.capture.terms.emit import emit
from derivant._backends.torch.capture.terms.losses import guard
from derivant._backends.torch.capture.terms.pointwise import pointwise
from derivant._backends.torch.capture.terms.tracer import Tracer
from derivant._backends.torch.core import internals, layouts
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.sandbox import Sandbox
from derivant._backends.torch.core.tensors import is_floating
from derivant._backends.torch.ops.elementary import Elementary
from derivant._backends.torch.ops.fused import Respelling
from derivant._ir.specs import Spec
from derivant._ir.terms import Expression, unused


def _device(arrays: Sequence[Tensor]) -> torch.device:
    devices = [x.device for x in arrays]
    return next(
        (d for d in devices if d.type != "cpu"), devices[0] if devices else torch.empty(0).device
    )


def _metadata(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


def _currency_test(modules: Sequence[Module], tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Parameters are read live. Replacing or converting one, or `eval()`, needs a new trace."""
    flags = [(module, module.training) for module in modules]
    tables = [table for module in modules for table in internals.members_of(module)]
    entries = [(table, key, value) for table in tables for key, value in table.items()]
    metadata = [(tensor, _metadata(tensor)) for tensor in tensors]

    def is_current() -> bool:
        return (
            all(module.training is flag for module, flag in flags)
            and all(table.get(key) is value for table, key, value in entries)
            and all(_metadata(tensor) == known for tensor, known in metadata)
        )

    return is_current if flags or metadata else lambda: True


def _without_autocast(function: Flat) -> Flat:
    """The trace holds the casts already."""

    def run(*arrays: Tensor) -> Sequence[Tensor]:
        with internals.no_autocast():
            return function(*arrays)

    return run if internals.any_autocast() else function


@contextmanager
def _uncached_casts() -> Iterator[None]:
    """A weight that autocast has cast before would be taken for a constant."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _fused_kernels_respelled(results: Sequence[Tensor]) -> AbstractContextManager[None]:
    """`Elementary` sees only layers. A simplified function, for one, calls their kernels."""
    return Respelling(blind=True).of(autograd.walk(results, 0))


def _gradient(y: Tensor, x: Tensor) -> Tensor:
    if y.is_complex():
        return torch.complex(_gradient(y.real, x), _gradient(y.imag, x))
    if y.ndim:
        entries = [_gradient(entry, x) for entry in y.flatten()]
        return torch.stack(entries).view(y.shape) if entries else torch.zeros_like(y)
    (gradient,) = autograd.differentiate([y], [torch.ones_like(y)], [x], True)
    return torch.zeros_like(y) if gradient is None else gradient.to(y.dtype)


class _TorchStaging:
    def is_array(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor)

    def signature(self, arrays: Sequence[Tensor], *, shapes: bool = True) -> Hashable:
        key: list[Any] = [(x.dtype, x.device, x.layout, shapes and x.shape) for x in arrays]
        if internals.any_autocast():
            kinds = "cpu", _device(arrays).type
            key += [torch.is_autocast_enabled(k) and torch.get_autocast_dtype(k) for k in kinds]
        return *key, torch.get_default_dtype()

    def trace(
        self,
        function: Flat,
        arrays: Sequence[Tensor],
        call: str,
        reachable: Mapping[str, Any],
        *,
        smooth: bool = False,
    ) -> Expression:
        sandbox = Sandbox(call, reachable.items())
        with internals.at_top_level(), sandbox.entered(), _uncached_casts():
            copies = [layouts.copy(internals.first_sample(x).detach()) for x in arrays]
            copies = [x.requires_grad_(is_floating(x)) for x in copies]
            tracer = Tracer(call, sandbox, copies, _device(arrays))
            with tracer.installed(), Elementary(blind=True) if smooth else nullcontext():
                results = function(*copies)
            outputs = list(map(tracer.read, results))
        tracer.require_sound([*tracer.effects, *outputs])
        is_current = _currency_test(sandbox.snapshot.modules, tracer.aliases.constants)
        dead = unused(tracer.aliases.terms, [*tracer.effects, *outputs])
        return Expression(tracer.inputs, outputs, tracer.effects, is_current, dead)

    def runner(self, expression: Expression, like: Sequence[Tensor]) -> Flat:
        with internals.at_top_level():
            return _without_autocast(emit(expression, _device(like), separate=False))

    def compiled(self, expression: Expression, like: Sequence[Tensor], *, native: bool) -> Flat:
        with internals.at_top_level():
            function = emit(expression, _device(like), separate=True)
        return _without_autocast(torch.compile(function) if native else function)

    def evaluate(self, expression: Expression, like: Sequence[Tensor]) -> Sequence[Tensor]:
        with internals.at_top_level(), torch.inference_mode(False):
            return self.runner(expression, like)()

    def example(self, spec: Spec, like: Sequence[Tensor]) -> Tensor:
        with internals.at_top_level():
            zeros = torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype), device=_device(like))
            return zeros + 0.5 if is_floating(zeros) else zeros

    def push(
        self, function: Flat, arrays: Sequence[Tensor], tangents: Mapping[int, Tensor]
    ) -> Sequence[Tensor]:
        """The transpose of the backward pass, which is linear in its cotangents."""
        results = function(*arrays)
        moving = [i for i, y in enumerate(results) if y.requires_grad]
        dummies = [torch.zeros_like(results[i]).requires_grad_() for i in moving]
        inputs = [arrays[i] for i in tangents]
        with _fused_kernels_respelled(results):
            pulled = autograd.backward([results[i] for i in moving], dummies, inputs, (), True)
        pairs = [(g, t) for g, t in zip(pulled, tangents.values(), strict=True) if g is not None]
        pushed = autograd.backward([g for g, _ in pairs], [t for _, t in pairs], dummies, (), True)
        by_result = {i: t for i, t in zip(moving, pushed, strict=True) if t is not None}
        return [*results, *(by_result.get(i, torch.zeros_like(y)) for i, y in enumerate(results))]

    def derivative(
        self, function: Flat, arrays: Sequence[Tensor], position: int
    ) -> Sequence[Tensor]:
        results = function(*arrays)
        with _fused_kernels_respelled(results):
            return [_gradient(y, arrays[position]) for y in results]

    def points(self, given: Sequence[Any]) -> list[Tensor]:
        tensors = [x for x in given if isinstance(x, Tensor)]
        if len(tensors) == len(given):
            return tensors
        dtype = next((x.dtype for x in tensors if x.is_floating_point()), torch.get_default_dtype())
        return [
            torch.as_tensor(
                x, dtype=dtype if type(x) in (int, float) else None, device=_device(tensors)
            )
            if not isinstance(x, Tensor)
            else x
            for x in given
        ]

    def first(self, array: Tensor) -> Tensor:
        with internals.at_top_level():
            values = internals.first_sample(array).detach().flatten()
            return values[0] if len(values) else values.new_ones(())

    guard = staticmethod(guard)
    pointwise = pointwise


BACKEND: StagingBackend = _TorchStaging()
