"""Writing a file whole or not at all."""

import os
import shutil
import tempfile
from pathlib import Path

from derivant._errors import BadValueError


def writable(call: str, path: str | os.PathLike[str]) -> Path:
    target = Path(path)
    if not target.parent.is_dir() or target.is_dir():
        problem = f"cannot write a file at {str(target)!r}"
        raise BadValueError._at(call, problem, "name a file in a folder that exists.")
    return target.resolve()


def write_whole(target: Path, content: bytes) -> None:
    """If this fails, a file already at `target` is left as it was."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, "draft")
        draft.write_bytes(content)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
