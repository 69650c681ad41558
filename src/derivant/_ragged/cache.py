"""`dv.enable_compile_cache`."""

import os
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path

from derivant import _backends
from derivant._backends.budget import parse_budget
from derivant._errors import BadStateError, BadValueError

_CALL = "dv.enable_compile_cache"


def enable_compile_cache(
    path: str | os.PathLike[str] | None = None, *, limit: int | str = "2GB"
) -> Path:
    """Keep compiled programs on disk, small ones too, so that another process compiles nothing.

    It sets up the cache of each framework that has been imported, and gives the folder.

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
    for name in names or [name for name in ("jax", "torch") if find_spec(name)]:
        try:
            for each in folder, folder / name:
                each.mkdir(0o700, parents=True, exist_ok=True)
                _require_private(each)
            tempfile.TemporaryFile(dir=folder / name).close()
            writable = True
        except (FileExistsError, NotADirectoryError):
            problem = f"{str(folder)!r} is not a folder"
            raise BadValueError._at(_CALL, problem, "name a folder.") from None
        except OSError as error:
            message = f"derivant: {_CALL} cannot write to {str(folder)!r} ({error.strerror})"
            warnings.warn(f"{message}, so new programs are not kept", RuntimeWarning, stacklevel=2)
            writable = False
        if os.access(folder / name, os.R_OK):
            _backends.grouping(name).use_cache(folder / name, nbytes, writable=writable)
    return folder


def _require_private(folder: Path) -> None:
    """Whoever can write a compiled program can run code as this user."""
    found = folder.stat()
    if hasattr(os, "geteuid") and (found.st_uid not in (0, os.geteuid()) or found.st_mode & 0o022):
        problem = f"other users can write to {str(folder)!r}, and so could plant code there"
        raise BadStateError._at(_CALL, problem, "name a folder of your own, with mode 700.")
