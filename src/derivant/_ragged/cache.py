"""`dv.enable_compile_cache`."""

import os
import re
import stat
import warnings
from importlib.util import find_spec
from pathlib import Path

from derivant import _backends
from derivant._util.arguments import parse_budget
from derivant._util.errors import BadStateError, BadValueError, ForeignFileError

_CALL = "dv.enable_compile_cache"
_TAG = "made-by-derivant.txt"
_OUR_NAMES = re.compile(r"inductor|lock|total|.*\.program|xla_gpu_.*")
"""What a running process writes again, without the tag, after the cache has been deleted."""
_TAG_TEXT = "Derivant keeps compiled programs here, and may delete anything in this folder.\n"


def enable_compile_cache(
    path: str | os.PathLike[str] | None = None, *, limit: int | str = "2GB"
) -> Path:
    """Keep compiled programs on disk, small ones too, so that another process compiles nothing.

    It sets up the cache of each framework that has been imported, and gives the folder.
    Each cache is a folder of its own in there, and nothing else is touched.

    Args:
        path: A folder that only you can write to. By default, one in your cache folder.
        limit: The most that each framework may keep there.
    """
    from platformdirs import user_cache_path

    nbytes = parse_budget(limit, _CALL, "limit")
    if not nbytes:
        raise BadValueError._at(_CALL, f"limit is {limit!r}", 'give an amount, such as "2GB".')
    folder = user_cache_path("derivant") if path is None else Path(path).expanduser().absolute()
    names = [backend.name for backend in _backends.imported()]
    names = names or [name for name in ("jax", "torch") if find_spec(name)]
    for name in names:
        own = folder / f"derivant-{name}"
        try:
            _make_private(folder)
            _make_private(own)
            _claim(own)
            writable = True
        except ForeignFileError:
            raise
        except OSError as error:
            message = f"derivant: {_CALL} cannot write to {str(folder)!r} ({error.strerror})"
            warnings.warn(f"{message}, so new programs are not kept", RuntimeWarning, stacklevel=2)
            writable = False
        if os.access(own, os.R_OK):
            _backends.for_ragged(name).use_cache(own, nbytes, writable=writable)
    return folder


def _claim(folder: Path) -> None:
    """Tag an empty folder as ours. Only in a tagged one is anything ever deleted."""
    names = os.listdir(folder)
    if _TAG not in names and not all(map(_OUR_NAMES.fullmatch, names)):
        problem = f"{str(folder)!r} holds files that Derivant did not put there"
        raise ForeignFileError._at(_CALL, problem, "move them, or name another folder.")
    (folder / _TAG).write_text(_TAG_TEXT, "ascii")


def _make_private(folder: Path) -> None:
    """Whoever can write a compiled program can run code as this user."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        problem = f"{str(folder)!r} is not a folder"
        raise BadValueError._at(_CALL, problem, "name a folder.") from None
    if not hasattr(os, "geteuid"):  # Windows
        return
    status = folder.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        problem = f"other users can write to {str(folder)!r}, and so could plant code there"
        raise BadStateError._at(_CALL, problem, "name a folder of your own, with mode 700.")
