"""Writing a safetensors file as its tensors arrive.

The library's own writer takes them all at once, which may be more than a model's size. Here they
wait in a temporary file, because the header comes first and has to give every shape.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from derivant._cli.svd.checkpoints import DTYPES, HEADER_SIZE_BYTES, StoredTensor
from derivant._ir.specs import Shape, itemsize

_CODES = {name: code for code, name in DTYPES.items()}
_COPIED_AT_A_TIME = 2**22
_ALIGNMENT = 8


class _Spooled(NamedTuple):
    name: str
    shape: Shape
    dtype: str
    start: int
    nbytes: int


class TensorWriter:
    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._entries: list[_Spooled] = []

    def add(self, name: str, array: Any) -> None:
        self._add(name, array.shape, _CODES[array.dtype.name], [array])

    def copy(self, name: str, tensor: StoredTensor, first_row: int = 0) -> None:
        shape = (tensor.shape[0] - first_row, *tensor.shape[1:]) if first_row else tensor.shape
        self._add(name, shape, tensor.dtype, map(tensor.read, tensor.row_blocks(first_row)))

    def _add(self, name: str, shape: Shape, dtype: str, blocks: Iterable[Any]) -> None:
        start = self._spool.tell()
        for block in blocks:
            self._spool.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
        self._entries.append(_Spooled(name, shape, dtype, start, self._spool.tell() - start))

    def save(self, path: Path, metadata: Mapping[str, str]) -> None:
        # With the widest first, every tensor starts at a multiple of its own width.
        entries = sorted(self._entries, key=lambda entry: (-itemsize(entry.dtype), entry.name))
        header: dict[str, Any] = {"__metadata__": metadata}
        offset = 0
        for name, shape, dtype, _, nbytes in entries:
            offsets = [offset, offset + nbytes]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
            offset += nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _ALIGNMENT)
        with path.open("wb") as file:
            file.write(len(text).to_bytes(HEADER_SIZE_BYTES, "little") + text)
            for entry in entries:
                self._spool.seek(entry.start)
                for left in range(entry.nbytes, 0, -_COPIED_AT_A_TIME):
                    file.write(self._spool.read(min(left, _COPIED_AT_A_TIME)))


@contextmanager
def tensor_writer(folder: Path) -> Iterator[TensorWriter]:
    """The spool is in the output's `folder`, since the system's may be small, or in memory."""
    with tempfile.TemporaryFile(dir=folder) as spool:
        yield TensorWriter(spool)
