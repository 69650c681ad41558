"""Setting up JAX's cache of compiled programs on disk."""

from pathlib import Path

import jax

from derivant._backends.jax.core import internals, selftest
from derivant._backends.selftest import SelfTest
from derivant._util.store import Store


def use_cache(folder: Path, limit: int, *, writable: bool) -> None:
    """JAX's own store reads every entry's date at each write, if it has a limit to keep."""
    settings = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0 if writable else float("inf"),
        "jax_persistent_cache_min_entry_size_bytes": -1,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
    store = Store(folder, limit, writable=writable)
    if writable:
        store.reserve(0)
    internals.store_programs_in(store)
    purpose = "keep compiled programs within a limit"
    probe = SelfTest(selftest.FRAMEWORK, purpose, lambda: internals.stores_programs_in(store))
    if not probe.works():
        jax.config.update("jax_compilation_cache_dir", None)
    probe.require("dv.enable_compile_cache")
