"""Reading safetensors checkpoints, one tensor at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from derivant._cli.inputs import UsageError
from derivant._ir.specs import Spec

FLOATING = ("F16", "BF16", "F32", "F64", "C64")
_INDEX = ".index.json"


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise UsageError(f"there is no file {str(path)!r}")
    try:
        with safe_open(path, "np") as file:
            yield file
    except SafetensorError as error:
        problem = f"{str(path)!r} is truncated, or is not a safetensors file ({error})"
        raise UsageError(problem) from None


def _entry_file(path: Path) -> Path:
    """The one file of a checkpoint, or the index of its shards."""
    if path.is_dir():
        indexes = sorted(path.glob(f"*.safetensors{_INDEX}"))
        candidates = indexes or sorted(path.glob("*.safetensors"))
        if len(candidates) != 1:
            names = ", ".join(file.name for file in candidates) or "no safetensors file"
            raise UsageError(f"{str(path)!r} holds {names}: name one file, or an index of shards")
        path = candidates[0]
    return path


def _shards(path: Path) -> list[Path]:
    if path.suffix.lower() != ".json":
        for index in path.parent.glob(f"*.safetensors{_INDEX}"):
            shards = _listed_shards(index)
            if path in shards and len(shards) > 1:
                raise UsageError(f"{str(path)!r} is one shard of several: name {str(index)!r}")
        return [path]
    return _listed_shards(path)


def _listed_shards(index: Path) -> list[Path]:
    try:
        names = dict.fromkeys(json.loads(index.read_bytes())["weight_map"].values())
        return [index.parent / name for name in names]
    except ValueError as error:
        raise UsageError(f"{str(index)!r} is not JSON ({error})") from None
    except (KeyError, TypeError, AttributeError):
        raise UsageError(f"{str(index)!r} is not an index of safetensors shards") from None


class Checkpoint:
    """A file, an index of shards, or a folder that holds either."""

    def __init__(self, path: str) -> None:
        entry = _entry_file(Path(path))
        shards = _shards(entry)
        self.files = {entry, *shards}
        self.specs: dict[str, Spec] = {}
        self._shard_of: dict[str, Path] = {}
        for shard in shards:
            with _opened(shard) as file:
                for name in file.keys():  # noqa: SIM118
                    if name in self.specs:
                        raise UsageError(f"{name!r} is in two shards of {path!r}")
                    part = file.get_slice(name)
                    self.specs[name] = Spec(tuple(part.get_shape()), part.get_dtype())
                    self._shard_of[name] = shard

    def matrix(self, name: str) -> Any:
        """In at least single precision. The file is opened anew, so its pages do not add up."""
        with _opened(self._shard_of[name]) as file:
            tensor = file.get_tensor(name)
        matrix = tensor.reshape(len(tensor), -1)
        return matrix.astype(np.float32) if matrix.itemsize < 4 else matrix
