"""Watching one call of a function, and running many as one under `vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from derivant._backends.ragged import CallProfile, Unsuited
from derivant._backends.results import ROUNDINGS
from derivant._backends.torch.core import internals, selftest
from derivant._backends.torch.core.calls import overwritten, tensors_within
from derivant._backends.torch.core.internals import functions
from derivant._backends.torch.core.precision import product_dtype
from derivant._backends.torch.core.quiet import quiet
from derivant._backends.torch.core.tensors import device_of, is_plain, spec_of
from derivant._backends.torch.ops.operation import call_of
from derivant._ir.specs import ROUNDED_FLOAT32, epsilon
from derivant._util.randomness import Randomness
from derivant._util.reachable import reachable
from derivant._util.source import calling_line

_ONE_LEAF = internals.flatten(torch.empty(0))[1]


_CUSTOM = "f has a custom backward or a hook, which would see a whole batch,"


class _Surveyor(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations = self.flops = self.nbytes = 0
        self.obstacle, self._made = "", set[int]()

    def _object(self, what: str) -> None:
        self.obstacle = self.obstacle or what + (f" at {line}" if (line := calling_line()) else "")

    def custom(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._object(_CUSTOM)
        return proceed(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.register_hook:
            self._object(_CUSTOM)
        return func(*args, **kwargs or {})

    def higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        self._object(f"f uses `{func.__name__}`")
        return func(*args, **kwargs)

    def operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        schema, outputs = internals.schema(func), tensors_within(result)
        inputs = tensors_within((args, kwargs))
        if not all(map(is_plain, (*inputs, *outputs))):
            self._object("f uses sparse, nested or subclassed tensors")
            return result
        written = overwritten(func, args, kwargs)
        given = schema.defaults | schema.bound(args, kwargs)
        if schema.draws(given):
            self._object("f draws random numbers")
        elif torch.Tag.dynamic_output_shape in func.tags and schema.name != "index":
            self._object("a shape depends on values")
        elif torch.Tag.data_dependent_output in func.tags:
            self._object("f reads a value")
        elif given.get("scale_grad_by_freq") or given.get("sparse"):
            self._object("a gradient would be counted over a whole batch")
        elif _promotes_by_rank(inputs):
            self._object("a scalar tensor is rounded to a narrower dtype, as a batch would not be,")
        elif not self._made.issuperset(map(internals.storage_address, written)):
            self._object("f overwrites its item, or state of its own,")
        self.operations += 1
        if not schema.views or schema.name == "lift_fresh":
            self._made.update(map(internals.storage_address, outputs))
            self.nbytes += sum(y.nbytes for y in outputs)
            self.flops += call_of(func, args, kwargs, outputs).flops
        return result


def _promotes_by_rank(tensors: Sequence[Tensor]) -> bool:
    return any(
        not x.ndim and y.ndim and torch.result_type(x, y) != torch.promote_types(x.dtype, y.dtype)
        for x in tensors
        for y in (tensors if not x.ndim else ())
    )


class Batching:
    def __init__(self, f: Callable[[Any], Any]) -> None:
        self._f = f

    def survey(self, item: Any) -> CallProfile:
        for hook in selftest.OPERATORS, selftest.FUNCTIONS:
            if not hook.works():
                return CallProfile(self._f(item), 0, 0, 0, hook.problem)
        randomness = Randomness(list(reachable({"f": self._f}).values()))
        seen = _Surveyor()
        with (
            internals.Operators(seen.operator, seen.higher_order),
            functions.listening(seen.custom),
            torch.autograd.set_multithreading_enabled(False),
            seen,
        ):
            result = self._f(item)
        obstacle = "f draws random numbers in Python" if randomness.has_moved() else seen.obstacle
        return CallProfile(result, seen.operations, seen.flops, seen.nbytes, obstacle)

    def batched(self, items: Sequence[Any]) -> list[Any]:
        leaves, tree = internals.flatten(items[0])
        rows = (
            [items]
            if tree is _ONE_LEAF
            else [*zip(*(internals.flatten(x)[0] for x in items), strict=True)]
        )
        stacks = [torch.stack(list(row)) for row in rows if isinstance(row[0], Tensor)]
        versions, found = list(map(internals.version, stacks)), list[Any]()

        def flat(*tensors: Tensor) -> list[Tensor]:
            given = iter(tensors)
            item = [next(given) if isinstance(x, Tensor) else x for x in leaves]
            found.extend(internals.flatten(self._f(tree.unflatten(item))))
            if not all(isinstance(y, Tensor | int | float | str | None) for y in found[0]):
                raise Unsuited("f returns something other than tensors")
            return [y for y in found[0] if isinstance(y, Tensor)]

        with quiet():
            batches = iter(torch.vmap(flat)(*stacks))
        if versions != list(map(internals.version, stacks)):
            raise Unsuited("f overwrites its item")
        columns = [
            next(batches).contiguous().unbind() if isinstance(y, Tensor) else [y] * len(items)
            for y in found[0]
        ]
        if found[1] is _ONE_LEAF:
            return list(columns[0])
        return [found[1].unflatten(row) for row in zip(*columns, strict=True)]

    def on_host(self, results: Any) -> tuple[Any, float | None]:
        leaves = internals.flatten(results)[0]
        tensors = [y.detach() for y in leaves if isinstance(y, Tensor)]
        device = device_of(tensors)
        tolerance = epsilon("bfloat16") ** 0.5 if internals.any_autocast() else None
        rounded = {product_dtype(device, spec_of(y).dtype, layers=True) for y in tensors}
        if tolerance is None and (rounded := rounded & ROUNDED_FLOAT32):
            tolerance = ROUNDINGS * epsilon(*rounded)
        if device.type == "cpu" or not tensors:
            return results, tolerance
        parts = [
            y.new_empty(y.numel()).copy_(y.flatten()).view(torch.uint8).to(device) for y in tensors
        ]
        received = iter(torch.cat(parts).cpu().split(list(map(len, parts))))

        def copy(y: Tensor) -> Tensor:
            return next(received).clone().view(y.dtype).view(y.shape)

        return internals.map_tensors(copy, results), tolerance
