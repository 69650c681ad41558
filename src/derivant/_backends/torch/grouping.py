"""PyTorch, for `dv.ragged`."""

import os
import shutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from derivant._backends.grouping import Grouping, Survey, Unsuited
from derivant._backends.patch import Patch
from derivant._backends.torch import BACKEND, internals
from derivant._backends.torch.flops import flops
from derivant._backends.torch.sandbox import overwritten
from derivant._backends.torch.substitute import tensors_within
from derivant._backends.torch.switches import quiet
from derivant._backends.torch.values import is_floating, is_plain
from derivant._graph.specs import Shape
from derivant._reach import Randomness, reachable
from derivant._source import calling_line

_ONE_LEAF = internals.flatten(torch.empty(0))[1]
_hooks = Patch(Tensor, "register_hook")


class _Surveyor(internals.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.operations = self.flops = self.nbytes = 0
        self.obstacle, self._made = "", set[int]()

    def _object(self, what: str) -> None:
        self.obstacle = self.obstacle or what + (f" at {line}" if (line := calling_line()) else "")

    def custom(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._object("f has a custom backward or a hook, which would see a whole batch,")
        return proceed(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if internals.is_higher_order(func):
            self._object(f"f uses `{func.__name__}`")
            return result
        schema, outputs = internals.schema(func), tensors_within(result)
        inputs = tensors_within((args, kwargs))
        if not all(map(is_plain, (*inputs, *outputs))):
            self._object("f uses sparse, nested or subclassed tensors")
            return result
        written = overwritten(func, args, kwargs)
        given = schema.defaults | schema.bound(args, kwargs)
        if schema.random and given.get("dropout_p") != 0:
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
            self.flops += flops(schema.name, args, inputs, outputs)
        return result


def _promotes_by_rank(tensors: Sequence[Tensor]) -> bool:
    return any(
        not x.ndim and y.ndim and torch.result_type(x, y) != torch.promote_types(x.dtype, y.dtype)
        for x in tensors
        for y in (tensors if not x.ndim else ())
    )


internals.never_compile(_Surveyor.__torch_dispatch__)


class _Eager:
    def __init__(self, f: Callable[[Any], Any]) -> None:
        self._f = f

    def survey(self, item: Any) -> Survey:
        randomness = Randomness(list(reachable({"f": self._f}).values()))
        with (
            _Surveyor() as seen,
            internals.function_applications.listening(seen.custom),
            _hooks.listening(seen.custom),
        ):
            result = self._f(item)
        obstacle = "f draws random numbers in Python" if randomness.has_moved() else seen.obstacle
        return Survey(result, seen.operations, seen.flops, seen.nbytes, obstacle)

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

    def agree(self, first: Any, second: Any) -> bool:
        (xs, tree), (ys, other) = internals.flatten(first), internals.flatten(second)
        return tree == other and all(map(_close, xs, ys))


def _close(x: Any, y: Any) -> bool:
    if not isinstance(x, Tensor) or not isinstance(y, Tensor):
        return type(x) is type(y) and x == y
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        return False
    if not is_floating(x) or not x.numel():
        return torch.equal(x, y)
    x, y = x.detach(), y.detach()
    allowed = (
        torch.finfo(torch.bfloat16 if internals.any_autocast() else x.dtype).eps ** 0.5
        * x.abs().nan_to_num(0, 0).max().item()
    )
    return torch.allclose(x, y, 0, allowed, equal_nan=True)


def _exact(x: Any) -> Any:
    return repr(x) if isinstance(x, float) else x  # which tells 0.0 from -0.0


def _leaf(x: Any) -> Any:
    return (
        (x.shape, x.dtype, x.device, x.requires_grad)
        if isinstance(x, Tensor)
        else (type(x), _exact(x))
    )


class _Torch:
    eager = _Eager

    def signature(self, item: Any) -> Hashable:
        if type(item) is Tensor:
            return item.shape, item.dtype, item.device, item.requires_grad
        leaves, tree = internals.flatten(item)
        return tree, tuple(map(_leaf, leaves))

    def shapes(self, signature: Any) -> list[Shape]:
        leaves = signature[1] if len(signature) == 2 else [signature]
        return [tuple(leaf[0]) for leaf in leaves if len(leaf) > 2]

    def tracing(self, f: Callable[[Any], Any]) -> None:
        return None

    def mode(self) -> Hashable:
        if transform := internals.active_transform():
            raise Unsuited(f"{transform} cannot follow work into it")
        casts = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        return torch.is_grad_enabled(), tuple((k, torch.get_autocast_dtype(k)) for k in casts)

    @contextmanager
    def in_mode(self, mode: Any) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(mode[0]))
            for kind, dtype in mode[1]:
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    def is_followed(self, array: Tensor) -> bool:
        return bool(
            (array.requires_grad and torch.is_grad_enabled()) or internals.active_transform()
        )

    def on_host(self, array: Tensor) -> bool:
        return array.device.type == "cpu"

    def to_numpy(self, array: Tensor) -> Any:
        narrow = array.is_floating_point() and array.itemsize < 4
        return BACKEND.to_numpy(array.float() if narrow else array)

    def placer(self, like: Tensor) -> Callable[[Any], Tensor]:
        device = like.device
        return lambda x: torch.as_tensor(x, device=device)

    def svd(
        self, matrix: Tensor, dtype: str, rank: int | None, full: bool, signs: Any, device: Any
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        matrix = matrix if device is None else matrix.detach().to(device)
        matrix = matrix.to(getattr(torch, dtype))
        if not internals.in_functorch() and not matrix.isfinite().all():
            return None
        u, s, vh = torch.linalg.svd(matrix, full_matrices=full)
        u, s, vh = u[:, :rank], s[:rank].clone(), vh[:rank]
        u, vh = signs(u, vh, len(s), torch.cat)
        return u, s, vh

    def use_cache(self, folder: Path, limit: int, *, writable: bool) -> None:
        """`torch.compile` builds in its cache, and sets no limit. Its files name each other."""
        if writable:
            if _nbytes(folder) > limit:
                shutil.rmtree(folder, ignore_errors=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def _nbytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.stat().st_size
    return total


GROUPING: Grouping = _Torch()
