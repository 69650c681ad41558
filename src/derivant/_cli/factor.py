"""`derivant svd`: low-rank factors of every matrix in a checkpoint."""

import json
import re
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import hypot, prod
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from derivant._cli.checkpoints import FLOATING, Checkpoint
from derivant._cli.inputs import UsageError
from derivant._ir.specs import Spec
from derivant._ragged.items import Items
from derivant._ragged.svd.api import Factors, factor_all
from derivant._util.arguments import parse_budget
from derivant._util.files import Output
from derivant._util.text import aligned, counted, printable

_CALL, _FORMAT, _VERSION = "derivant svd", "derivant-svd", "1"
_ROWS_AT_A_TIME = 256


def _is_matrix(spec: Spec) -> bool:
    return len(spec.shape) > 1 and min(spec.shape[0], prod(spec.shape[1:])) > 1


def _natural_order(name: str) -> list[Any]:
    """A key that sorts "layer2" before "layer10"."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def _require_match(name: str, spec: Spec, in_base: Spec | None) -> None:
    if in_base is None or in_base.shape != spec.shape or in_base.dtype not in FLOATING:
        there = "missing there" if in_base is None else f"{in_base} there"
        raise UsageError(f"the base does not match: {name!r} is {spec} here, and {there}")


class _Matrices(Mapping[str, Any]):
    """A checkpoint's floating matrices, less those of the base. Each is read when asked for."""

    def __init__(self, model: Checkpoint, base: Checkpoint | None) -> None:
        self._model, self._base = model, base
        names = sorted(
            (n for n, spec in model.specs.items() if _is_matrix(spec)), key=_natural_order
        )
        self.unreadable = [name for name in names if model.specs[name].dtype not in FLOATING]
        self.norms = {name: 0.0 for name in names if model.specs[name].dtype in FLOATING}
        """The Frobenius norm of each matrix, once it has been read."""
        if base is not None:
            for name in self.norms:
                _require_match(name, model.specs[name], base.specs.get(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.norms)

    def __len__(self) -> int:
        return len(self.norms)

    def __getitem__(self, name: str) -> Any:
        matrix = self._model.matrix(name)
        with np.errstate(all="ignore"):
            if self._base is not None:
                matrix = matrix - self._base.matrix(name)
            # In double precision, without a wide copy of the whole matrix.
            blocks = np.split(matrix, range(_ROWS_AT_A_TIME, len(matrix), _ROWS_AT_A_TIME))
            norms = [np.linalg.norm(abs(block).astype(float)) for block in blocks]
        self.norms[name] = float(np.linalg.norm(norms))
        return matrix


@contextmanager
def _interruptible() -> Iterator[None]:
    """Being told to terminate unwinds as Ctrl-C does, so that the draft is removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _energy_kept(kept: float, whole: float) -> str:
    return f"{min(1, kept / whole) ** 2:.1%}" if whole else "all zero"


def _holds_factors(path: Path) -> bool:
    try:
        with safe_open(path, "np") as file:
            return (file.metadata() or {}).get("format") == _FORMAT
    except SafetensorError:
        return False


def run(
    path: str, base_path: str | None, rank: int, output: str, memory: str | None, *, force: bool
) -> None:
    if rank < 1:
        raise UsageError(f"the rank is {rank}, and must be at least 1")
    budget = parse_budget(memory, _CALL)
    model = Checkpoint(path)
    base = Checkpoint(base_path) if base_path else None
    input_files = model.files | base.files if base else model.files
    if Path(output).exists() and any(map(Path(output).samefile, input_files)):
        raise UsageError(f"{output!r} is one of the inputs")
    target = Output(_CALL, Path(output), _holds_factors, force, "--force")
    matrices = _Matrices(model, base)
    if not matrices:
        raise UsageError(f"{path!r} holds no matrix in 16, 32 or 64 floating-point bits")
    with _interruptible(), target.drafted() as draft:
        items = Items(matrices, _CALL, "checkpoint")
        factors = items.with_keys(factor_all(items, rank, budget=budget))
        try:
            _write(draft, factors, model, is_difference=base is not None)
        except SafetensorError as error:
            raise UsageError(f"cannot write {output!r} ({error})") from None
    print(*_summary(factors, matrices, model), f"Wrote {printable(output)}", sep="\n")


def _write(
    path: Path, factors: Mapping[str, Factors], model: Checkpoint, *, is_difference: bool
) -> None:
    tensors = {
        f"{name}.{part}": np.ascontiguousarray(array)
        for name in factors
        for part, array in factors[name]._asdict().items()
    }
    metadata = {
        "format": _FORMAT,
        "version": _VERSION,
        "shapes": json.dumps({name: model.specs[name].shape for name in factors}),
        "difference": json.dumps(is_difference),
    }
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors would make the file private
    save_file(tensors, path, metadata)
    path.chmod(usual_mode)


def _summary(factors: Mapping[str, Factors], matrices: _Matrices, model: Checkpoint) -> list[str]:
    rows, kept_norms = [("tensor", "shape", "rank", "energy kept")], []
    for name, norm in matrices.norms.items():
        singular_values = factors[name].S
        kept = float(np.linalg.norm(singular_values.astype(float)))
        kept_norms.append(kept)
        shape = "×".join(map(str, model.specs[name].shape))
        rows.append((printable(name), shape, str(len(singular_values)), _energy_kept(kept, norm)))
    rows.append(("all", "", "", _energy_kept(hypot(*kept_norms), hypot(*matrices.norms.values()))))
    lines = aligned(rows, " rrr")
    for name in matrices.unreadable:
        lines.append(f"Left out {printable(name)}, which is {model.specs[name].dtype}")
    if vectors := len(model.specs) - len(matrices) - len(matrices.unreadable):
        lines.append(f"Left out {counted(vectors, 'vector')}, such as biases")
    return lines
