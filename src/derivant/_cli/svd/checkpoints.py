"""Reading a safetensors checkpoint, a block of rows at a time."""

import json
import re
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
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
HALF_PRECISION = "F16", "BF16"
DTYPES = FLOATING | {"BOOL": "bool"}
DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
HEADER_SIZE_BYTES = 8
_BLOCK_ENTRIES = 2**20
_QUANTIZATION_STATE = re.compile(r"scale|zero|absmax|quant|g_idx|SCB|^weight[._]")


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """Also the position of the data.

    The library checks the file, but tells no offsets. Reading through it would keep the mapped
    pages of a whole shard in memory, or else parse the header again for every block.
    """
    if not path.is_file():
        raise UsageError(f"there is no file {str(path)!r}")
    try:
        with safe_open(path, "np"), path.open("rb") as file:
            size = int.from_bytes(file.read(HEADER_SIZE_BYTES), "little")
            return json.loads(file.read(size)), HEADER_SIZE_BYTES + size
    except SafetensorError as error:
        if path.suffix in (".bin", ".pt", ".pth", ".ckpt"):
            fix = "save its state dict with safetensors.torch.save_file"
            raise UsageError(f"{str(path)!r} is not a safetensors file: {fix}") from None
        problem = f"{str(path)!r} is truncated, or is not a safetensors file ({error})"
        raise UsageError(problem) from None


def metadata_of(path: Path) -> dict[str, str]:
    """Empty for a file of any other kind."""
    try:
        return _header(path)[0].get("__metadata__") or {}
    except UsageError:
        return {}


class StoredTensor(NamedTuple):
    shard: Path
    offset: int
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

    def row_blocks(self, start: int = 0) -> list[slice]:
        rows, columns = self.matrix_shape
        if not columns:
            return []
        step = max(1, _BLOCK_ENTRIES // columns)
        return [slice(first, min(first + step, rows)) for first in range(start, rows, step)]

    def read(self, rows: slice) -> Any:
        """As a matrix."""
        block = np.empty((rows.stop - rows.start, self.matrix_shape[1]), DTYPES[self.dtype])
        with self.shard.open("rb") as file:
            file.seek(self.offset + rows.start * block[0].nbytes)
            if file.readinto(block.view(np.uint8).data) != block.nbytes:
                raise UsageError(f"{str(self.shard)!r} was cut short while it was being read")
        return block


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
        header, start = _header(shard)
        self._metadata |= header.pop("__metadata__", None) or {}
        for name, entry in header.items():
            if name in self.tensors:
                raise UsageError(f"{name!r} is in two shards of {self.location.name!r}")
            offset, shape = start + entry["data_offsets"][0], tuple(entry["shape"])
            self.tensors[name] = StoredTensor(shard, offset, name, shape, entry["dtype"])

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
    if tensor.dtype not in DTYPES:  # floating point in 8 bits or fewer
        return True
    is_integer = tensor.dtype.startswith(("I", "U"))
    return is_integer and len(tensor.shape) > 1 and "weight" in tensor.name.split(".")[-1]
