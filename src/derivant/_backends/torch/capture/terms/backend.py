"""PyTorch, for `simplify` and `derivative`."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from derivant._backends.staging import Flat, StagingBackend, TraceOptions
from derivant._backends.torch.capture.terms import trials
from derivant._backends.torch.capture.terms.function_mode import TracedFunctions
from derivant._backends.torch.capture.terms.listing import Listing, listing_of
from derivant._backends.torch.capture.terms.losses import guard
from derivant._backends.torch.capture.terms.own_calls import OwnCalls
from derivant._backends.torch.capture.terms.pointwise import pointwise
from derivant._backends.torch.capture.terms.running import program
from derivant._backends.torch.capture.terms.sizes.study import new_study
from derivant._backends.torch.capture.terms.tracer import Tracer
from derivant._backends.torch.core import internals, tracing
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.sandbox import Sandbox
from derivant._backends.torch.core.tensors import is_floating, main_device
from derivant._backends.torch.ops.elementary import Elementary
from derivant._backends.torch.ops.fused import Respelling
from derivant._ir.specs import Spec
from derivant._ir.terms import Expression, unused
from derivant._util.state.reads import CannotKeep

_KIND = attrgetter("dtype", "device", "layout")
_KIND_AND_RANK = attrgetter("dtype", "device", "layout", "ndim")
_KIND_IN_STATE = attrgetter("dtype", "device", "layout", "ndim", "requires_grad")
_SHAPE = attrgetter("shape")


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


def _listing(expression: Expression, like: Sequence[Tensor], *, separate: bool) -> Listing:
    return listing_of(expression, expression.place or main_device(like), separate=separate)


def _peculiarities(arrays: Sequence[Tensor]) -> Hashable:
    """Which of them are the same tensor, and which have attributes. Most calls have neither."""
    identities = list(map(id, arrays))
    attributes = tuple(map(_attribute_names, arrays)) if any(map(vars, arrays)) else ()
    if len(set(identities)) == len(identities) and not any(attributes):
        return None
    return tuple(map(identities.index, identities)), attributes


def _attribute_names(tensor: Tensor) -> tuple[str, ...]:
    marks = internals.derived_attributes(tensor)
    return tuple(name for name in vars(tensor) if name not in marks)


class _TorchStaging:
    mode_names = frozenset({"is_grad_enabled", "is_inference_mode_enabled", "requires_grad"})
    static_parts = staticmethod(internals.static_parts)
    flatten = staticmethod(internals.flatten)
    size_study = staticmethod(new_study)

    def is_array(self, leaf: Any) -> bool:
        return isinstance(leaf, Tensor)

    def signature(
        self, arrays: Sequence[Tensor], points: int, state: Sequence[Tensor]
    ) -> tuple[Hashable, Hashable]:
        """This runs at every call, so it keeps to functions written in C."""
        kinds: tuple[Any, ...] = *map(_KIND, arrays[:points]), torch.get_default_dtype()
        shapes: tuple[Any, ...] = ()
        if shaped := [*arrays[points:], *state]:
            kinds += *map(_KIND_AND_RANK, arrays[points:]), *map(_KIND_IN_STATE, state)
            kinds += (_peculiarities(arrays[points:]),)
            shapes = tuple(map(_SHAPE, shaped))
            if any(map(internals.has_hooks, shaped)):
                kinds += tuple(map(bool, map(internals.has_hooks, shaped)))
            if self.in_transform():
                kinds += (tuple(map(trials.is_in_transform, state)),)
        if internals.any_autocast():
            devices = "cpu", main_device([*arrays, *state]).type
            kinds += tuple(
                torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in devices
            )
        return kinds, shapes

    def modes(self, arrays: Sequence[Tensor]) -> Hashable:
        tracked = tuple(
            x.requires_grad or not is_floating(x) or self.in_transform() for x in arrays
        )
        if torch.is_grad_enabled() and all(tracked):
            return None
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), tracked

    def in_transform(self) -> bool:
        return internals.active_transform() is not None

    def is_tracing(self) -> bool:
        return tracing.enclosing() is not None

    def anchors(self, arrays: Sequence[Tensor]) -> list[Tensor]:
        return [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in arrays]

    def note_operators(self, *request: Any) -> None:
        if (trace := tracing.enclosing()) is not None:
            trace.note_operators(*request)

    def trace(
        self, function: Flat, arrays: Sequence[Tensor], call: str, options: TraceOptions
    ) -> Expression:
        sandbox = Sandbox(
            call,
            options.reached.items(),
            restores_modules=not options.keeps_effects,
        )
        modes: Any = self.modes(arrays) if options.mirrors_modes else None
        enabled, is_inference, tracked = modes or (True, False, [True] * len(arrays))
        if is_inference and options.watch and "is_inference_mode_enabled" in options.watch.names:
            raise CannotKeep("f asks whether it runs in inference mode", "use torch.no_grad")
        with internals.at_top_level(), sandbox.entered(), _uncached_casts():
            copies = [trials.example_of(x, tracked=t) for x, t in zip(arrays, tracked, strict=True)]
            if options.watch is not None:
                firsts = {id(x): copy for x, copy in zip(arrays, copies, strict=True)}
                copies = [firsts[id(x)] for x in arrays]
            tracer = Tracer(call, sandbox, copies, main_device(arrays), options)
            with (
                torch.set_grad_enabled(enabled),
                tracer.installed(TracedFunctions(tracer, options.sizes)),
                tracing.enclosed_by(OwnCalls(tracer, options.caution)),
                Elementary(blind=True) if options.smooth else nullcontext(),
                trials.outside_transforms(options, sandbox),
            ):
                results = function(*copies)
            outputs = [tracer.read(options.held_for(y)) for y in results]
            tracer.require_sound([*tracer.effects, *outputs])
            dead = unused(tracer.aliases.terms, [*tracer.effects, *outputs])
            requests = tracer.notes.requests if tracer.notes else ()
            expression = Expression(
                tracer.inputs, outputs, tracer.effects, dead, tracer.device, requests
            )
            if options.watch is not None:
                trials.audit(options.watch, expression, tracer.aliases, options)
                trials.refuse_attributes(options.watch, [*arrays, *copies])
        return expression

    def untraced(self, *_: Any) -> Any:
        """Only a trace has the repairs that PyTorch's higher derivatives need."""
        return NotImplemented

    def scalar(self, value: Any, spec: Spec, like: Sequence[Tensor]) -> Tensor:
        with internals.at_top_level():
            return torch.tensor(value, dtype=getattr(torch, spec.dtype), device=main_device(like))

    def runner(self, expression: Expression, like: Sequence[Tensor]) -> Flat:
        return program(_listing(expression, like, separate=False))

    def compiled(self, expression: Expression, like: Sequence[Tensor], *, native: bool) -> Flat:
        return program(_listing(expression, like, separate=True), compiled=native)

    def thrifty(self, function: Flat) -> Flat:
        """Without fusion it is not faster, and the compiler makes that choice itself."""
        return function

    def evaluate(self, expression: Expression, like: Sequence[Tensor]) -> Sequence[Tensor]:
        with internals.at_top_level(), torch.inference_mode(False):
            return self.runner(expression, like)()

    def example(self, spec: Spec, like: Sequence[Tensor]) -> Tensor:
        with internals.at_top_level():
            zeros = torch.zeros(
                spec.shape, dtype=getattr(torch, spec.dtype), device=main_device(like)
            )
            if not is_floating(zeros):
                return zeros
            if zeros.ndim > 1:  # so that it can be inverted and factored
                zeros.diagonal(0, -2, -1).fill_(1)
            return zeros + 0.5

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

    def gradients(
        self, function: Flat, arrays: Sequence[Tensor], variables: int, kept: int
    ) -> tuple[Sequence[Tensor], Sequence[Sequence[Tensor]]]:
        results, point = function(*arrays), arrays[:variables]

        def gradient(y: Tensor) -> list[Tensor]:
            parts = autograd.differentiate([y], [torch.ones_like(y)], point, True)
            return [
                torch.zeros_like(x) if g is None else g for g, x in zip(parts, point, strict=True)
            ]

        with _fused_kernels_respelled(results):
            return results[:kept], list(map(gradient, results[kept:]))

    def points(self, given: Sequence[Any]) -> list[Tensor]:
        tensors = [x for x in given if isinstance(x, Tensor)]
        if len(tensors) == len(given):
            return tensors
        dtype = next((x.dtype for x in tensors if x.is_floating_point()), torch.get_default_dtype())
        return [
            torch.as_tensor(
                x, dtype=dtype if type(x) in (int, float) else None, device=main_device(tensors)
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
