"""Reading a safetensors checkpoint, a block of rows at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
from safetensors import SafetensorError, safe_open

from derivant._cli.inputs import UsageError
from derivant._cli.svd.locations import Location
from derivant._ir.specs import Shape

FLOATING = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
_BLOCK_ENTRIES = 2**20
_QUANTIZATION_STATE = re.compile(r"scale|zero|absmax|quant|g_idx|SCB|^weight[._]")


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise UsageError(f"there is no file {str(path)!r}")
    try:
        with safe_open(path, "np") as file:
            yield file
    except SafetensorError as error:
        problem = f"{str(path)!r} is truncated, or is not a safetensors file ({error})"
        raise UsageError(problem) from None


def metadata_of(path: Path) -> dict[str, str]:
    """Empty for a file of any other kind."""
    try:
        with opened(path) as file:
            return file.metadata() or {}
    except UsageError:
        return {}


class StoredTensor(NamedTuple):
    shard: Path
    name: str
    shape: Shape
    dtype: str
    """As safetensors spells it, such as BF16."""
    quantization: str = ""
    """The dtype of the quantized weight that it is, or is a scale of."""

    @property
    def is_floating(self) -> bool:
        return self.dtype in FLOATING and not self.quantization

    @property
    def size_text(self) -> str:
        return "×".join(map(str, self.shape)) or "a scalar"

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """With all axes but the first flattened."""
        return prod(self.shape[:1]), prod(self.shape[1:])

    @property
    def is_matrix(self) -> bool:
        return min(self.matrix_shape) > 1

    def row_blocks(self, start: int = 0, stop: int | None = None) -> list[slice]:
        rows, columns = self.matrix_shape
        if not columns:
            return []
        stop, step = rows if stop is None else stop, max(1, _BLOCK_ENTRIES // columns)
        return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]

    def read(self, rows: slice) -> Any:
        """As a matrix. The file is opened anew, so that its mapped pages do not add up."""
        with opened(self.shard) as file:
            block = file.get_slice(self.name)[rows] if self.shape else file.get_tensor(self.name)
        return block.reshape(-1, self.matrix_shape[1])


class Checkpoint:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.tensors: dict[str, StoredTensor] = {}
        self._metadata: dict[str, str] = {}
        for shard in location.shards:
            self._add(shard)
        for name, shard_name in location.listed.items():
            if name not in self.tensors:
                problem = f"{str(location.index_file)!r} lists {name!r} in {shard_name}"
                raise UsageError(f"{problem}, but no shard holds it")
        self._mark_quantized()

    def _add(self, shard: Path) -> None:
        with opened(shard) as file:
            self._metadata |= file.metadata() or {}
            for name in file.keys():  # noqa: SIM118
                if name in self.tensors:
                    raise UsageError(f"{name!r} is in two shards of {self.location.name!r}")
                part = file.get_slice(name)
                shape = tuple(part.get_shape())
                self.tensors[name] = StoredTensor(shard, name, shape, part.get_dtype())

    def _mark_quantized(self) -> None:
        """Scales are floating matrices too, but mean nothing without the weight that they scale."""
        dtype_of_module = {}
        for name, tensor in self.tensors.items():
            if _is_quantized_weight(tensor):
                self.tensors[name] = tensor._replace(quantization=tensor.dtype)
                dtype_of_module[name.rpartition(".")[0]] = tensor.dtype
        for name, tensor in self.tensors.items():
            # bitsandbytes keeps its state one level further down, as in "fc.weight.absmax".
            module = name.partition(".weight.")[0] if ".weight." in name else None
            module = module or name.rpartition(".")[0]
            is_state = _QUANTIZATION_STATE.search(name.removeprefix(module).lstrip("."))
            if module in dtype_of_module and is_state and not tensor.quantization:
                self.tensors[name] = tensor._replace(quantization=dtype_of_module[module])

    def by_every_name(self) -> dict[str, StoredTensor]:
        """`safetensors.torch.save_model` stores a tied weight once, and notes its other names."""
        aliases = {
            alias: self.tensors[name]
            for alias, name in self._metadata.items()
            if name in self.tensors and alias != "format"
        }
        return aliases | self.tensors


def _is_quantized_weight(tensor: StoredTensor) -> bool:
    if tensor.dtype in FLOATING:
        return False
    is_narrow_float = tensor.dtype.startswith("F")
    return is_narrow_float or (len(tensor.shape) > 1 and "weight" in tensor.name.split(".")[-1])
