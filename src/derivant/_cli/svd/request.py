"""The arguments of `derivant svd`, and what can be wrong with them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from derivant._cli.inputs import UsageError
from derivant._cli.svd.checkpoints import Checkpoint
from derivant._cli.svd.locations import USUAL_NAMES
from derivant._cli.svd.selection import Selection


class Request(NamedTuple):
    model: str
    base: str | None
    output: str
    rank: int | None
    energy: float | None
    only: Sequence[str]
    skip: Sequence[str]
    peft: bool
    architecture: str | None
    factor: Sequence[str]
    memory: str | None
    force: bool

    @property
    def selection(self) -> Selection:
        return Selection(self.only, self.skip, self.factor)

    @property
    def output_path(self) -> Path:
        return Path(self.output).expanduser()


def require_valid(request: Request) -> None:
    paths = {"MODEL": request.model, "--base": request.base, "--output": request.output}
    for option, path in paths.items():
        if path == "":  # as from a shell variable that is not set
            raise UsageError(f"{option} is empty")
    if request.rank is None and request.energy is None:
        raise UsageError("give --rank, --energy or both")
    if request.rank is not None and request.rank < 1:
        raise UsageError(f"the rank is {request.rank}, and must be at least 1")
    if request.energy is not None and not 0 < request.energy <= 1:
        raise UsageError(f"--energy is {request.energy:g}, and must be a share such as 0.95")
    if request.peft and request.base is None:
        raise UsageError("--peft needs --base, since an adapter is a difference from a base model")
    if not request.peft and (request.architecture is not None or request.factor):
        raise UsageError("--architecture and --factor are options of --peft")
    if not request.peft and request.output.endswith(("/", os.sep)):
        raise UsageError(
            f"{request.output!r} is a folder: pass --peft for an adapter, or name a file"
        )


def require_inputs_safe(request: Request, *checkpoints: Checkpoint) -> None:
    """The output may neither replace an input, nor be what `from_pretrained` loads in its place."""
    output = request.output_path
    for checkpoint in checkpoints:
        location = checkpoint.location
        if output.exists() and any(map(output.samefile, location.files)):
            raise UsageError(f"{request.output!r} is one of the inputs")
        folder = output if request.peft else output.parent
        is_beside = folder.is_dir() and folder.samefile(location.folder)
        if is_beside and request.peft:
            raise UsageError(f"{request.output!r} holds one of the inputs: name a new folder")
        if is_beside and output.name in USUAL_NAMES and location.index_file:
            problem = f"{request.output!r} would be loaded in place of the shards beside it"
            raise UsageError(f"{problem}: choose another name")
