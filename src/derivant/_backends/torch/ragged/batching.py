"""Profiling one call of a function, and running many as one under `vmap`."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from derivant._backends.ragged import CallProfile, CannotGroupError, UserFunctionError
from derivant._backends.results import ROUNDINGS
from derivant._backends.torch.core import internals, selftest
from derivant._backends.torch.core.backend import CORE
from derivant._backends.torch.core.calls import overwritten, tensors_within
from derivant._backends.torch.core.internals import autograd, functions
from derivant._backends.torch.core.precision import product_dtype
from derivant._backends.torch.core.quiet import quiet
from derivant._backends.torch.core.tensors import device_of, is_plain, spec_of
from derivant._backends.torch.ops.operation import call_of
from derivant._backends.torch.ops.table import FACTS
from derivant._ir.specs import ROUNDED_FLOAT32, epsilon
from derivant._util.source import calling_line
from derivant._util.state.reads import CannotKeep
from derivant._util.state.values import as_token
from derivant._util.state.watch import Watch
from derivant._util.text import described

_ONE_LEAF = internals.flatten(torch.empty(0))[1]
_CUSTOM = "f has a custom backward or a hook, which would see a whole batch,"


class _CallProfiler(TorchFunctionMode):
    """Counts the work of a call, and notes the first thing in it that `vmap` would change."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = self.flops = self.nbytes = 0
        self.obstacle = ""
        self._own_storages: set[int] = set()
        """The addresses of the memory that the call allocated, and so may overwrite."""

    def _note_obstacle(self, what: str) -> None:
        if not self.obstacle:
            line = calling_line()
            self.obstacle = f"{what} at {line}" if line else what

    def custom_function(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._note_obstacle(_CUSTOM)
        return proceed(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.register_hook:
            self._note_obstacle(_CUSTOM)
        return func(*args, **kwargs or {})

    def higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        self._note_obstacle(f"f uses `{func.__name__}`")
        return func(*args, **kwargs)

    def operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        schema, outputs = internals.schema(func), tensors_within(result)
        inputs = tensors_within((args, kwargs))
        if not all(map(is_plain, (*inputs, *outputs))):
            self._note_obstacle("f uses sparse, nested or subclassed tensors")
            return result
        written = overwritten(func, args, kwargs)
        given = schema.defaults | schema.bound(args, kwargs)
        if schema.draws(given):
            self._note_obstacle("f draws random numbers")
        elif torch.Tag.dynamic_output_shape in func.tags and schema.name != "index":
            self._note_obstacle("a shape depends on values")
        elif torch.Tag.data_dependent_output in func.tags:
            self._note_obstacle("f reads a value")
        elif given.get("scale_grad_by_freq") or given.get("sparse"):
            self._note_obstacle("a gradient would be counted over a whole batch")
        elif FACTS.fixed(schema.name).false_under_vmap:
            self._note_obstacle(f"f uses `{schema.name}`, which `vmap` can get wrong,")
        elif _promotes_by_rank(inputs):
            self._note_obstacle(
                "a scalar tensor is rounded to a narrower dtype, as a batch would not be,"
            )
        elif not self._own_storages.issuperset(map(internals.storage_address, written)):
            self._note_obstacle("f overwrites its item, or state of its own,")
        self.operations += 1
        if not schema.views or schema.name == "lift_fresh":
            self._own_storages.update(map(internals.storage_address, outputs))
            self.nbytes += sum(y.nbytes for y in outputs)
            self.flops += call_of(func, args, kwargs, outputs).flops
        return result


def _promotes_by_rank(tensors: Sequence[Tensor]) -> bool:
    """A tensor without axes counts for less in type promotion. Under `vmap` it would have one."""
    scalars = [x for x in tensors if not x.ndim]
    return any(
        y.ndim and torch.result_type(x, y) != torch.promote_types(x.dtype, y.dtype)
        for x in scalars
        for y in tensors
    )


class TorchEagerFunction:
    def __init__(self, f: Callable[[Any], Any]) -> None:
        self._f = f
        self._watched_shapes: set[Hashable] = set()

    def _call(self, item: Any) -> Any:
        try:
            return self._f(item)
        except Exception as error:  # the user's function may raise anything
            raise UserFunctionError(described(error)) from error

    def profile(self, item: Any) -> CallProfile:
        for interface in selftest.OPERATORS, selftest.FUNCTIONS:
            if not interface.works():
                return CallProfile(self._call(item), 0, 0, 0, interface.problem)
        try:
            watch = Watch(CORE.habits, [self._f, item])
        except CannotKeep as obstacle:
            return CallProfile(self._call(item), 0, 0, 0, obstacle.why)
        profiler = _CallProfiler()
        with (
            watch.real_run(),
            internals.Operators(profiler.operator, profiler.higher_order),
            functions.listening(profiler.custom_function),
            torch.autograd.set_multithreading_enabled(False),
            profiler,
        ):
            result = self._call(item)
        reason = profiler.obstacle or (watch.obstacle.why if watch.obstacle else "")
        reason = reason or ("f prints" if "print" in watch.names else "")
        return CallProfile(result, profiler.operations, profiler.flops, profiler.nbytes, reason)

    @contextmanager
    def _watching(self, leaves: Sequence[Any]) -> Iterator[None]:
        """At a shape that was not profiled, `f` may take another branch."""
        shapes = tuple(x.shape if isinstance(x, Tensor) else as_token(x) for x in leaves)
        if shapes in self._watched_shapes:
            yield
            return
        watch = Watch(CORE.habits, [self._f])
        with watch.active(), watch.trial_run():
            yield
        self._watched_shapes.add(shapes)

    def batched(self, items: Sequence[Any]) -> list[Any]:
        first_leaves, item_tree = internals.flatten(items[0])
        by_leaf: Iterable[Sequence[Any]] = [items]
        if item_tree is not _ONE_LEAF:
            by_leaf = zip(*(internals.flatten(item)[0] for item in items), strict=True)
        stacks = [torch.stack(list(leaves)) for leaves in by_leaf if isinstance(leaves[0], Tensor)]
        versions = list(map(internals.version, stacks))
        result_leaves: list[Any] = []
        result_tree: Any = None

        def on_tensors(*tensors: Tensor) -> list[Tensor]:
            nonlocal result_leaves, result_tree
            given = iter(tensors)
            leaves = [next(given) if isinstance(x, Tensor) else x for x in first_leaves]
            result_leaves, result_tree = internals.flatten(self._f(item_tree.unflatten(leaves)))
            if not all(isinstance(y, Tensor | int | float | str | None) for y in result_leaves):
                raise CannotGroupError("f returns something other than tensors")
            return [y for y in result_leaves if isinstance(y, Tensor)]

        first = autograd.next_sequence_number()
        try:
            with quiet(), self._watching(first_leaves):
                outputs = torch.vmap(on_tensors)(*stacks)
        except CannotKeep:  # and what it did has been undone
            return list(map(self._f, items))
        except CannotGroupError:
            raise
        except Exception as error:  # the user's function may raise anything under `vmap`
            raise CannotGroupError(described(error)) from error
        if versions != list(map(internals.version, stacks)):
            raise CannotGroupError("f overwrites its item")
        if _may_spread_nan(outputs, first):
            return list(map(self._f, items))
        batches = iter(outputs)
        columns = [
            next(batches).contiguous().unbind() if isinstance(y, Tensor) else [y] * len(items)
            for y in result_leaves
        ]
        if result_tree is _ONE_LEAF:
            return list(columns[0])
        return [result_tree.unflatten(row) for row in zip(*columns, strict=True)]

    def batch_tolerance(self, results: Any) -> float | None:
        if internals.any_autocast():
            return epsilon("bfloat16") ** 0.5
        tensors = _tensor_leaves(results)
        device = device_of(tensors)
        dtypes = {product_dtype(device, spec_of(y).dtype, layers=True) for y in tensors}
        rounded = dtypes & ROUNDED_FLOAT32
        return ROUNDINGS * epsilon(*rounded) if rounded else None

    def to_host(self, results: Any) -> Any:
        tensors = _tensor_leaves(results)
        device = device_of(tensors)
        if device.type == "cpu" or not tensors:
            return results
        as_bytes = [
            y.new_empty(y.numel()).copy_(y.flatten()).view(torch.uint8).to(device) for y in tensors
        ]
        received = iter(torch.cat(as_bytes).cpu().split(list(map(len, as_bytes))))

        def copy(y: Tensor) -> Tensor:
            return next(received).clone().view(y.dtype).view(y.shape)

        return internals.map_tensors(copy, results)


def _may_spread_nan(outputs: Sequence[Tensor], first: int) -> bool:
    """Whether an item whose result is not used would reach a gradient, as 0 × NaN or 0 × ∞.

    `first` is the number of the batch's first autograd node.
    """
    tracked = [y for y in outputs if y.requires_grad]
    sources = autograd.edges_into(tracked, first)
    if not sources:
        return False
    leaves = (getattr(edge.node, "variable", None) for edge in sources)
    if any(leaf is not None and internals.has_hooks(leaf) for leaf in leaves):
        return True  # the test would call them
    zeros = list(map(torch.zeros_like, tracked))
    gradients = torch.autograd.grad(tracked, sources, zeros, retain_graph=True, allow_unused=True)
    sums = [g.sum().abs().to(tracked[0].device) for g in gradients if g is not None]
    return bool(sums) and bool(torch.stack(sums).sum().isnan())


def _tensor_leaves(tree: Any) -> list[Tensor]:
    leaves, _ = internals.flatten(tree)
    return [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
