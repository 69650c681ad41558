"""`derivant svd`: low-rank factors of every matrix in a checkpoint."""

import json
import re
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from derivant._cli.checkpoints import FLOATING, Checkpoint
from derivant._cli.inputs import UsageError
from derivant._ir.specs import Spec
from derivant._ragged.items import Items
from derivant._ragged.svd.api import factor_all
from derivant._util.arguments import parse_budget
from derivant._util.files import Output
from derivant._util.text import aligned, counted, printable

_CALL, _FORMAT, _VERSION = "derivant svd", "derivant-svd", "1"


def _is_matrix(spec: Spec) -> bool:
    return len(spec.shape) > 1 and min(spec.shape[0], prod(spec.shape[1:])) > 1


def _natural(name: str) -> list[Any]:
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


class _Matrices(Mapping[str, Any]):
    def __init__(self, model: Checkpoint, base: Checkpoint | None) -> None:
        self._model, self._base = model, base
        shaped = sorted((n for n, spec in model.specs.items() if _is_matrix(spec)), key=_natural)
        self.unreadable = [name for name in shaped if model.specs[name].dtype not in FLOATING]
        self.norms = {name: 0.0 for name in shaped if model.specs[name].dtype in FLOATING}
        for name in self.norms if base else ():
            ours, theirs = model.specs[name], base and base.specs.get(name)
            if not theirs or theirs.shape != ours.shape or theirs.dtype not in FLOATING:
                there = f"{theirs} there" if theirs else "missing there"
                raise UsageError(f"the base does not match: {name!r} is {ours} here, and {there}")

    def __iter__(self) -> Iterator[str]:
        return iter(self.norms)

    def __len__(self) -> int:
        return len(self.norms)

    def __getitem__(self, name: str) -> Any:
        matrix = self._model.matrix(name)
        with np.errstate(all="ignore"):
            if self._base is not None:
                matrix = matrix - self._base.matrix(name)
            rows = range(0, len(matrix), 256)
            norms = [np.linalg.norm(abs(matrix[i : i + 256]).astype(float)) for i in rows]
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


def _share(kept: float, whole: float) -> str:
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
    model, base = Checkpoint(path), Checkpoint(base_path) if base_path else None
    read = [*model.files, *(base or model).files]
    if Path(output).exists() and any(map(Path(output).samefile, read)):
        raise UsageError(f"{output!r} is one of the inputs")
    target = Output(_CALL, Path(output), _holds_factors, force, "--force")
    matrices = _Matrices(model, base)
    if not matrices:
        raise UsageError(f"{path!r} holds no matrix in 16, 32 or 64 floating-point bits")
    with _interruptible(), target.drafted() as draft:
        items = Items(matrices, _CALL, "checkpoint")
        factors = items.like(factor_all(items, rank, budget=budget))
        tensors = {
            f"{name}.{part}": np.ascontiguousarray(array)
            for name, found in factors.items()
            for part, array in found._asdict().items()
        }
        shapes = {name: model.specs[name].shape for name in matrices}
        metadata = {"format": _FORMAT, "version": _VERSION, "shapes": json.dumps(shapes)}
        draft.touch()
        mode = draft.stat().st_mode  # the usual one, where safetensors would make it private
        try:
            save_file(tensors, draft, metadata | {"difference": json.dumps(base is not None)})
        except SafetensorError as error:
            raise UsageError(f"cannot write {output!r} ({error})") from None
        draft.chmod(mode)
    kept = {name: float(np.linalg.norm(found.S.astype(float))) for name, found in factors.items()}
    rows = [("tensor", "shape", "rank", "energy kept")]
    for name, norm in matrices.norms.items():
        shape = "×".join(map(str, shapes[name]))
        rows.append((printable(name), shape, str(len(factors[name].S)), _share(kept[name], norm)))
    totals = (float(np.linalg.norm([*found.values()])) for found in (kept, matrices.norms))
    print(*aligned([*rows, ("all", "", "", _share(*totals))], " rrr"), sep="\n")
    for name in matrices.unreadable:
        print(f"Left out {printable(name)}, which is {model.specs[name].dtype}")
    others = len(model.specs) - len(matrices) - len(matrices.unreadable)
    if others:
        print(f"Left out {counted(others, 'vector')}, such as biases")
    print(f"Wrote {printable(output)}")
