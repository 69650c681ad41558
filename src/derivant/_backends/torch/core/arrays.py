"""Array operations in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from math import prod
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from derivant._backends.arrays import Arrays, T, Tested, Tick
from derivant._backends.chunk_loop import ChunkLoop
from derivant._backends.devices import Device
from derivant._backends.torch.core import (
    chunk_loops,
    first_order,
    following,
    internals,
    late_graph,
    reads,
    tracing,
)
from derivant._backends.torch.core.distributed import ProcessGroup
from derivant._backends.torch.core.einsum import einsum
from derivant._backends.torch.core.positions import stored_positions
from derivant._backends.torch.core.precision import full_precision, product_dtype
from derivant._backends.torch.core.quiet import quiet
from derivant._backends.torch.core.tensors import device_of, spec_of
from derivant._ir.specs import Array, Shape, Spec, epsilon, with_size
from derivant._util.state.reads import CannotKeep


def vmap(
    function: Callable[..., Sequence[Array]], mapped: Sequence[bool]
) -> Callable[..., Sequence[Array]]:
    """`torch.vmap` where it works, and a loop where it does not."""

    def vectorised(*args: Tensor) -> Sequence[Tensor]:
        count = len(args[mapped.index(True)])
        if count > 1:
            try:
                with quiet():
                    return torch.vmap(function, tuple(0 if m else None for m in mapped))(*args)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError):
                pass  # A fault of the function's own comes up again in the loop.
        rows = [
            function(*(x[i] if m else x for x, m in zip(args, mapped, strict=True)))
            for i in range(count)
        ]
        if count == 1:
            return [y[None] for y in rows[0]]  # a stack would copy it
        return [torch.stack(parts) for parts in zip(*rows, strict=True)]

    return vectorised


def _noise(shape: Shape, dtype: torch.dtype, place: torch.device, seed: int) -> Tensor:
    generator = torch.Generator(place).manual_seed(seed)
    with internals.outside_transforms():  # `vmap` refuses draws, although these are constants
        return torch.randn(shape, generator=generator, dtype=dtype, device=place)


def _words(seed: Any) -> Tensor:
    return torch.tensor(np.random.SeedSequence(int(seed)).generate_state(4).tolist(), device="cpu")


def _signs(
    seed: Tensor, stream: int, draws: Tensor, shape: Shape, dtype: torch.dtype, place: torch.device
) -> Tensor:
    # PyTorch's own generator keeps 32 bits of a seed, too few for a stream for each draw.
    words, count = seed.tolist(), prod(shape)
    size = -(-count // 8)
    drawn = [np.random.default_rng([*words, stream, i]).bytes(size) for i in draws.tolist()]
    packed = torch.as_tensor(np.frombuffer(b"".join(drawn), np.uint8).copy(), device="cpu")
    packed = packed.to(place, non_blocking=True).view(len(drawn), size, 1)
    bits = (packed >> torch.arange(8, dtype=torch.uint8, device=place) & 1).flatten(1)
    return bits[:, :count].to(dtype).reshape(len(drawn), *shape) * 2 - 1


@dataclass(frozen=True, eq=False)
class _TorchArrays:
    device: Device
    place: torch.device
    device_group: ProcessGroup | None = None

    spec = staticmethod(spec_of)
    einsum = staticmethod(einsum)
    vmap = staticmethod(vmap)
    exp = staticmethod(torch.exp)
    largest = staticmethod(torch.amax)
    stored_positions = staticmethod(stored_positions)
    differentiable_once = staticmethod(first_order.differentiable_once)
    holds = staticmethod(reads.holds)
    add_at = staticmethod(chunk_loops.add_at)
    is_differentiated = staticmethod(late_graph.is_differentiated)
    can_defer_graph = staticmethod(late_graph.can_defer)
    with_late_graph = staticmethod(late_graph.with_late_graph)

    def chunk_loop(
        self,
        chunk_loop: ChunkLoop,
        operands: Sequence[Array],
        totals: Sequence[Array],
        tick: Tick | None,
    ) -> list[Array]:
        return chunk_loops.chunk_loop(
            chunk_loop,
            operands,
            totals,
            tick,
            None if chunk_loop.split is None else self.device_group,
        )

    def product_epsilon(self, dtype: str, *, native: bool) -> float:
        return epsilon(product_dtype(self.place, dtype, layers=native))

    def asarray(self, value: Any) -> Array:
        if isinstance(value, Tensor):
            return value.to(self.place)
        if isinstance(value, np.ndarray | np.generic):
            value = np.array(value)
        # A plain copy to an accelerator would wait for all the work before it.
        return torch.as_tensor(value, device="cpu").to(self.place, non_blocking=True)

    def full(self, shape: Shape, value: complex, dtype: str) -> Array:
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=self.place)

    def arange(self, start: int, stop: int) -> Array:
        return torch.arange(start, stop, device=self.place)

    def draws(self, count: int) -> Array:
        return torch.arange(count, device="cpu")

    def noise(self, spec: Spec, seed: int) -> Array:
        return tracing.whole(_noise, spec.shape, getattr(torch, spec.dtype), self.place, seed)

    def seed(self, seed: Any) -> Array | None:
        if isinstance(seed, torch.Generator):
            return tracing.whole(
                _words, torch.randint(2**62, (), generator=seed, device=seed.device)
            )
        return _words(seed) if isinstance(seed, Integral) else None

    def signs(self, seed: Array, stream: int, draws: Array, spec: Spec) -> Array:
        dtype = getattr(torch, spec.dtype)
        return tracing.whole(_signs, seed, stream, draws, spec.shape, dtype, self.place)

    def cast(self, array: Array, dtype: str) -> Array:
        wanted = getattr(torch, dtype)
        return (array.real if array.is_complex() and not wanted.is_complex else array).to(wanted)

    def permute(self, array: Array, order: Sequence[int]) -> Array:
        return array.permute(tuple(order))

    def broadcast(self, array: Array, shape: Shape) -> Array:
        return array if array.shape == shape else array.expand(shape)

    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array:
        return torch.cat(list(arrays), axis)

    def where(self, condition: Array, yes: Array, no: Array) -> Array:
        return torch.where(condition, yes, no)

    def take(self, array: Array, index: Any, axis: int) -> Array:
        return array.index_select(axis, self.asarray(index))

    def put(self, array: Array, index: Any, axis: int, size: int) -> Array:
        zeros = array.new_zeros(with_size(tuple(array.shape), axis, size))
        return zeros.index_add_(axis, self.asarray(index), array)

    def sparse(self, values: Array, rows: Any, columns: Any, shape: Shape) -> Any:
        places = np.stack([rows, columns]).astype("int64")
        if len(shape) == 3:
            places = np.vstack([np.arange(shape[0]).repeat(len(rows)), np.tile(places, shape[0])])
        return torch.sparse_coo_tensor(
            self.asarray(places), values.flatten(), shape, is_coalesced=True, check_invariants=False
        )

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        values, vectors = torch.linalg.eigh(matrices, UPLO="L")
        return values, vectors

    def orthonormal(self, matrices: Array) -> Array:
        return torch.linalg.qr(matrices)[0]

    def inverse(self, matrices: Array) -> Array:
        return torch.linalg.inv_ex(matrices)[0]

    def any_nonzero(self, array: Array, axes: tuple[int, ...]) -> Array:
        return (array.amax(axes) != 0) | (array.amin(axes) != 0)  # four times faster than `any`

    def stop_gradient(self, array: Array) -> Array:
        return array.detach()

    def no_graph(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def iterative(
        self, function: Callable[[Sequence[Array]], Array], arrays: Sequence[Array], *, pure: bool
    ) -> Array:
        def iteration(*tensors: Tensor) -> Tensor:
            if self.is_traced():  # now, or when a traced program is itself traced
                return tracing.whole(iteration, *tensors)
            with torch.no_grad(), full_precision():
                return function(tensors)

        if self.is_traced() and not pure:
            why = "an iteration has to run PyTorch's own backward pass at each step"
            raise CannotKeep(why, "compute that quantity outside it", may_pass=True)
        return iteration(*arrays)

    def while_loop(
        self, proceeds: Callable[[Any], Any], body: Callable[[Any], Any], state: Any
    ) -> Any:
        def is_true(test: Any) -> bool:
            """Under `vmap`, for any element."""
            return not tracing.peek(~test) if isinstance(test, Tensor) else bool(test)

        while is_true(proceeds(state)):
            state = body(state)
        return state

    def each(self, function: Callable[..., Sequence[Array]], *stacked: Array) -> Sequence[Array]:
        rows = [function(*args) for args in zip(*stacked, strict=True)]
        return [torch.stack(parts) for parts in zip(*rows, strict=True)]

    def adjoint(
        self,
        function: Callable[..., Sequence[Array]],
        zeros: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> Sequence[Array]:
        return torch.func.vjp(lambda *args: list(function(*args)), *zeros)[1](list(cotangents))

    def push(
        self,
        function: Callable[..., Sequence[Array]],
        point: Sequence[Array],
        tangents: Sequence[Array],
    ) -> Sequence[Array]:
        # Reverse mode twice: derivatives of forward mode are wrong for several operators.
        outputs, pull = torch.func.vjp(lambda *args: list(function(*args)), *point)[:2]
        ones = [torch.ones_like(y) for y in outputs]
        return torch.func.vjp(lambda u: list(pull(u)), ones)[1](list(tangents))[0]

    def slope(self, function: Callable[..., Array], args: Sequence[Array], position: int) -> Array:
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in args)
        args = args if tracked else [x.detach() for x in args]
        with torch.enable_grad():
            x = args[position]
            x = x.view_as(x) if x.requires_grad else following.new_leaf(x)
            y = function(*args[:position], x, *args[position + 1 :])
            if not y.requires_grad:
                return torch.zeros_like(x)
            ones = y.new_ones(()).expand_as(y)
            slope = torch.autograd.grad(y, x, ones, True, tracked, materialize_grads=True)[0]
            # The gradient of a holomorphic function is the conjugate of its slope.
            return slope.conj().resolve_conj() if slope.is_complex() else slope

    def is_traced(self) -> bool:
        return tracing.enclosing() is not None

    def known(self, array: Array) -> Any | None:
        trace = tracing.enclosing()
        if array.is_meta or (trace is not None and not trace.is_fixed([array])):
            return None
        with tracing.unseen():
            return array.numpy(force=True)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        with torch.no_grad(), tracing.unseen():
            yield

    def within_budget(self, peak: float, budget: float, batch: int | None) -> None:
        if (trace := tracing.enclosing()) is not None:
            trace.within_budget(peak, budget, batch)

    def reveal(self, shape: Shape) -> None:
        if (trace := tracing.enclosing()) is not None:
            trace.reveal([shape])

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def is_concrete(self, arrays: Sequence[Array]) -> bool:
        return True

    def guarded(
        self,
        fast: Tested[T],
        safe: Callable[[Sequence[Array]], T],
        arrays: Sequence[Array],
    ) -> T:
        trace = tracing.enclosing()
        if trace is None or trace.tries_fast_routes():
            result, sound = fast(arrays)
            if reads.holds(sound) if trace is None else trace.accepts(sound):
                return result
            del result
        return safe(arrays)

    def with_one_read(self, work: Callable[[], Any]) -> Any:
        return work() if self.place.type == "cpu" else reads.with_one_read(work)

    def assume_equal(self, arrays: Sequence[Array], values: Sequence[Any]) -> bool:
        pairs = zip(arrays, values, strict=True)
        return reads.attempt() is not None and all(
            reads.holds((self.asarray(x) == self.asarray(known)).all()) for x, known in pairs
        )

    def require(self, size: Array, error: Callable[[float], Exception]) -> None:
        if not reads.holds(size == 0):
            with tracing.unseen():
                raise error(float(size))


def arrays_for(leaves: Sequence[Any], device_group: ProcessGroup | None = None) -> Arrays:
    return _on(device_of(leaves), device_group if device_group and device_group.size > 1 else None)


@cache
def _on(place: torch.device, device_group: ProcessGroup | None) -> Arrays:
    name, memory = place.type, None
    if place.type == "cuda":
        properties = torch.cuda.get_device_properties(place)
        name, memory = properties.name, properties.total_memory
    return _TorchArrays(
        Device(place.type, name, memory, False, device_group.size if device_group else 1),
        place,
        device_group,
    )
