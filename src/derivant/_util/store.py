"""Compiled programs in a folder, within a limit, shared between processes."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

_CHECKSUM_BYTES = 4
_KEPT_SHARE = 0.9
"""Eviction lists every entry, so it frees enough for many writes to follow without one."""


class Store:
    """The least recently used entries go first. A write costs the same however many there are."""

    def __init__(self, folder: Path, limit: int, *, writable: bool) -> None:
        self.folder, self._limit, self._writable = folder, limit, writable
        self._lock = FileLock(folder / "lock", timeout=60)
        self._total_file = folder / "total"
        """A file that holds an upper bound on the bytes of all entries."""

    def _entry(self, key: str) -> Path:
        return self.folder / f"{key}.program"

    def get(self, key: str) -> bytes | None:
        """A damaged entry counts as missing, so the next write replaces it."""
        entry = self._entry(key)
        try:
            content = entry.read_bytes()
        except FileNotFoundError:
            return None
        program = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(program):
            return None
        with suppress(OSError):  # it is read-only, or has just been evicted
            os.utime(entry)
        return program

    def put(self, key: str, value: bytes) -> None:
        content = _checksum(value) + value
        if self._writable and len(content) <= self._limit:
            with self._lock:
                self.reserve(len(content))
                self._entry(key).write_bytes(content)

    def reserve(self, nbytes: int) -> None:
        """Evict until `nbytes` more fit, and count them as written."""
        with self._lock:
            try:
                total = int(self._total_file.read_text("ascii"))
            except (FileNotFoundError, ValueError):  # a new folder, or a writer was killed
                total = None
            if total is None or total + nbytes > self._limit:
                total = self._evict_to(int(_KEPT_SHARE * self._limit) - nbytes)
            self._total_file.write_text(str(total + nbytes), "ascii")

    def _evict_to(self, room: int) -> int:
        entries = [(path, path.stat()) for path in self.folder.glob("*.program")]
        total = sum(status.st_size for _, status in entries)
        for path, status in sorted(entries, key=lambda entry: entry[1].st_mtime_ns):
            if total <= room:
                break
            path.unlink()
            total -= status.st_size
        return total


def _checksum(program: bytes) -> bytes:
    return zlib.crc32(program).to_bytes(_CHECKSUM_BYTES)
