"""Writing a file whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from derivant._errors import BadValueError


def writable(call: str, path: str | os.PathLike[str]) -> Path:
    target = Path(path)
    if not target.parent.is_dir() or target.is_dir():
        problem = f"cannot write a file at {str(target)!r}"
        raise BadValueError._at(call, problem, "name a file in a folder that exists.")
    return target.resolve()


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """Gives a path to write. If that fails, a file already at `target` is left as it was."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        yield (draft := Path(folder, "draft"))
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def write_whole(target: Path, content: bytes) -> None:
    with drafted(target) as draft:
        draft.write_bytes(content)
