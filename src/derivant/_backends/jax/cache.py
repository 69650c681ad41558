"""Setting up JAX's cache of compiled programs on disk."""

from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from derivant._backends.jax import internals


def use_cache(folder: Path, limit: int, *, writable: bool) -> None:
    # To keep to a limit JAX takes a lock and notes each read, which both need to write.
    settings = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": limit if writable else -1,
        "jax_persistent_cache_min_compile_time_secs": 0 if writable else float("inf"),
        "jax_persistent_cache_min_entry_size_bytes": -1,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
    if writable:
        _mend(folder)


def _mend(folder: Path) -> None:
    """Remove what a killed writer left. JAX would never replace it, or write any other entry."""
    from filelock import FileLock

    with FileLock(folder / ".lockfile", timeout=60):
        for entry in folder.glob("*-cache"):
            stamp, mended = entry.with_name(entry.name[:-5] + "atime"), folder / ".mended"
            if stamp.exists() and mended.exists() and _is_older(entry, mended):
                continue
            try:
                internals.decompress(entry.read_bytes())
                stamp.touch()
            except Exception:  # each compressor has errors of its own
                entry.unlink()
                stamp.unlink(missing_ok=True)
        (folder / ".mended").touch()


def _is_older(first: Path, second: Path) -> bool:
    return first.stat().st_mtime_ns < second.stat().st_mtime_ns
