"""Writing files whole or not at all, and never over a file that someone else wrote."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from derivant._util.errors import BadValueError, ForeignFileError

Recogniser = Callable[[Path], bool]
"""Whether Derivant wrote a file, as output of the kind that is about to be written."""

_HEAD_BYTES = 2**16


def starts_like(pattern: bytes) -> Recogniser:
    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(_HEAD_BYTES), re.DOTALL) is not None

    return matches


class Output:
    """A file to write. The constructor raises if it may not be, so make one before the work."""

    def __init__(
        self,
        call: str,
        path: Path,
        is_ours: Recogniser,
        force: bool,
        force_option: str = "force=True",
    ) -> None:
        """`force_option` is how the user would ask for `force`."""
        self.call, self.path, self.is_ours = call, path, is_ours
        self.force, self.force_option = force, force_option
        self._require_free()

    def _require_free(self) -> None:
        path = self.path
        is_device = path.is_char_device() or path.is_block_device()
        if not path.parent.is_dir() or path.is_dir() or is_device:
            problem = f"cannot write a file at {str(path)!r}"
            raise BadValueError._at(self.call, problem, "name a file in a folder that exists.")
        if self.force or not path.exists():
            return
        # An empty file, such as `tempfile` makes, holds nothing to lose. A pipe is never opened.
        if not path.is_file() or (path.stat().st_size and not self.is_ours(path)):
            raise ForeignFileError._at(
                self.call,
                f"{str(path)!r} exists, and is not an earlier output of {self.call}",
                f"choose another name, or pass {self.force_option} to replace it.",
            )

    @contextmanager
    def drafted(self) -> Iterator[Path]:
        """Gives a path to write. If that fails, a file already in place is left as it was."""
        target = self.path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, "draft")
            yield draft
            self._require_free()  # again, since the work may have taken long
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)

    def write(self, content: bytes) -> None:
        with self.drafted() as draft:
            draft.write_bytes(content)


class OutputFolder:
    """Files that belong together. As with `Output`, make one before the work.

    No other file in the folder is ever changed, with or without `force`.
    """

    def __init__(
        self, call: str, path: Path, names: Sequence[str], is_ours: Recogniser, force: bool
    ) -> None:
        """`is_ours` is given the first of the files."""
        self.call, self.path, self.names = call, path, names
        self.is_ours, self.force = is_ours, force
        self._require_free()

    def _require_free(self) -> None:
        path = self.path
        if not path.exists() and path.resolve().parent.is_dir():
            return
        if not path.is_dir() or any((path / name).is_dir() for name in self.names):
            problem = f"cannot write {' and '.join(self.names)} in {str(path)!r}"
            raise BadValueError._at(self.call, problem, "name a folder, in a folder that exists.")
        # Hidden files are a file manager's or git's, or our own draft.
        foreign = {file.name for file in path.iterdir() if not file.name.startswith(".")}
        if self.is_ours(path / self.names[0]):
            foreign -= set(self.names)
        if foreign and not self.force:
            more = f" and {len(foreign) - 1} more" if len(foreign) > 1 else ""
            raise ForeignFileError._at(
                self.call,
                f"{str(path)!r} holds other files ({min(foreign)}{more})",
                f"name a new folder, or pass --force to write {' and '.join(self.names)} in it.",
            )

    @contextmanager
    def drafted(self) -> Iterator[Path]:
        """Gives a folder to write the files in. If that fails, nothing is changed."""
        target = self.path.resolve()
        beside = target if target.exists() else target.parent
        with tempfile.TemporaryDirectory(prefix=".", dir=beside) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            yield draft
            self._require_free()
            if target.exists():
                self._move_all(draft, target)
            else:
                draft.rename(target)

    def _move_all(self, draft: Path, target: Path) -> None:
        try:
            for name in self.names:
                (draft / name).replace(target / name)
        except KeyboardInterrupt:  # new files must not be left beside old ones
            if not (draft / self.names[0]).exists():
                for file in list(draft.iterdir()):
                    file.replace(target / file.name)
            raise
