"""Finding the files of a checkpoint, in the order in which `transformers` looks for them."""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from derivant._cli.inputs import UsageError

CONFIG = "config.json"
USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
)
_INDEXES = "*.safetensors*.index*.json"
"""A variant, such as fp16, may stand before "index" or after it."""
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})(.*\.safetensors)")
_VARIANT = re.compile(
    r"(?:diffusion_pytorch_)?model\.(?:(\w+)\.safetensors|safetensors\.index\.(\w+)\.json)"
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Location(NamedTuple):
    shards: list[Path]
    index_file: Path | None
    listed: Mapping[str, str]
    """The shard of each tensor, as the index has it."""
    name: str
    """What `from_pretrained` would be given."""
    config_file: Path | None = None
    """If the user named the whole folder."""

    @property
    def folder(self) -> Path:
        return self.entry.parent

    @property
    def entry(self) -> Path:
        return self.index_file or self.shards[0]

    @property
    def is_the_default(self) -> bool:
        """Whether `from_pretrained(name)` reads these very files."""
        return self.entry == _usual_entry(self.folder, is_output=lambda _: False)

    @property
    def variant(self) -> str | None:
        """What `from_pretrained` needs as its `variant` to read these files."""
        match = _VARIANT.fullmatch(self.entry.name)
        return match and (match[1] or match[2])

    @property
    def files(self) -> list[Path]:
        """All that belong to the model, whether or not they are read."""
        beside = [self.index_file, self.config_file, *_visible(self.folder, _INDEXES)]
        return self.shards + [file for file in beside if file and file.exists()]


def locate(given: str, is_output: Callable[[Path], bool]) -> Location:
    """`is_output` tells our own files, which are passed over in a folder."""
    path, name = Path(given).expanduser(), given
    if not path.exists():
        path = _cached_by_name(given)
    elif (path / "snapshots").is_dir() and not (path / CONFIG).exists():
        path = _main_snapshot(path)
        name = str(path)
    if path.is_dir():
        return _in_folder(path, is_output)._replace(name=name, config_file=path / CONFIG)
    if path.suffix.lower() == ".json":
        return _indexed(path)
    _require_whole(path)
    return Location([path], None, {}, str(path.parent))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{str(path)!r} is not JSON ({error})") from None


def read_config(folder: Path) -> dict[str, Any]:
    """Empty if there is none."""
    path = folder / CONFIG
    config = read_json(path) if path.is_file() else {}
    if not isinstance(config, dict):
        raise UsageError(f"{str(path)!r} is not a model's config")
    return config


def _cached_by_name(name: str) -> Path:
    """The folder in which `huggingface_hub` keeps a model. Nothing is downloaded."""
    problem = f"there is no file or folder {name!r}"
    if not _HUB_NAME.fullmatch(name) or name.endswith((".safetensors", ".json")):
        raise UsageError(problem)
    if not find_spec("huggingface_hub"):
        raise UsageError(f"{problem}. To name a model of the hub, pip install huggingface_hub")
    hub = import_module("huggingface_hub")
    with suppress(ValueError):  # it is no valid name there
        for file in CONFIG, *USUAL_NAMES:
            if isinstance(cached := hub.try_to_load_from_cache(name, file), str):
                return Path(cached).parent
    raise UsageError(
        f"{problem}, and the Hugging Face cache has no such model. "
        f"If it is on the hub, first run: hf download {name}"
    )


def _main_snapshot(repository: Path) -> Path:
    snapshots = sorted(path for path in (repository / "snapshots").iterdir() if path.is_dir())
    if (main := repository / "refs" / "main").is_file():
        commit = main.read_text("utf-8").strip()
        snapshots = [path for path in snapshots if path.name == commit] or snapshots
    if len(snapshots) != 1:
        names = ", ".join(path.name for path in snapshots) or "none"
        problem = f"{str(repository)!r} does not say which snapshot is the main one"
        raise UsageError(f"{problem}: name one of the folders in snapshots ({names})")
    return snapshots[0]


def _usual_entry(folder: Path, is_output: Callable[[Path], bool]) -> Path | None:
    named = None
    with suppress(UsageError):  # the weights can be read beside a damaged config
        named = read_config(folder).get("transformers_weights")
    if isinstance(named, str):
        return _inside(folder, named, folder / CONFIG)
    present = (folder / name for name in USUAL_NAMES if os.path.lexists(folder / name))
    return next((path for path in present if not is_output(path)), None)


def _in_folder(folder: Path, is_output: Callable[[Path], bool]) -> Location:
    if entry := _usual_entry(folder, is_output):
        return _at(entry)
    candidates = _visible(folder, "*.safetensors.index.json") or _models_in(folder, is_output)
    if len(candidates) != 1:
        raise UsageError(f"{str(folder)!r} {_why_no_model(folder, candidates)}")
    return _at(candidates[0])


def _models_in(folder: Path, is_output: Callable[[Path], bool]) -> list[Path]:
    """One file for each: its index, or else its first shard."""
    models = _visible(folder, _INDEXES)
    seen = {shard for index in models for shard in _indexed(index).shards}
    for file in _visible(folder, "*.safetensors"):
        if file not in seen and not is_output(file):
            models.append(file)
            seen.update(_numbered_shards(file))
    return models


def _visible(folder: Path, pattern: str) -> list[Path]:
    """macOS leaves a "._" file beside each one that it copies."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _why_no_model(folder: Path, candidates: list[Path]) -> str:
    if candidates:
        return f"holds {', '.join(path.name for path in candidates)}: name one of them"
    if parts := sorted({path.parent.name for path in _visible(folder, "*/*.safetensors")}):
        return f"holds no model itself: name one of its folders ({', '.join(parts)})"
    if pickles := _visible(folder, "*.bin") + _visible(folder, "*.pt*"):
        return f"holds {pickles[0].name}, but no safetensors file: save the model as safetensors"
    return "holds no safetensors file"


def _at(path: Path) -> Location:
    if path.suffix == ".json":
        return _indexed(path)
    return Location(_numbered_shards(path), None, {}, str(path.parent))


def _numbered_shards(file: Path) -> list[Path]:
    """All the shards that a name such as model-00001-of-00003.safetensors implies."""
    if not (match := _NUMBERED.fullmatch(file.name)):
        return [file]
    stem, _, count, ending = match.groups()
    first = 0 if file.with_name(f"{stem}-00000-of-{count}{ending}").exists() else 1
    names = (f"{stem}-{number:05}-of-{count}{ending}" for number in range(first, int(count) + 1))
    shards = [file.with_name(name) for name in names]
    # Of the sets that count from 0, some end at the count and some just before it.
    return shards[:-1] if first == 0 and not shards[-1].exists() else shards


def _require_whole(file: Path) -> None:
    problem = f"{str(file)!r} is one shard of several"
    for index in _visible(file.parent, _INDEXES):
        try:
            shards = _indexed(index).shards
        except UsageError:  # it says nothing about this file
            continue
        if file in shards and len(shards) > 1:
            raise UsageError(f"{problem}: name {str(index)!r}")
    if len(_numbered_shards(file)) > 1:
        raise UsageError(f"{problem}: put them all in one folder, and name the folder")


def _indexed(index: Path) -> Location:
    if not index.is_file():
        raise UsageError(f"there is no file {str(index)!r}")
    content = read_json(index)
    listed = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(listed, dict) or {type(name) for name in listed.values()} != {str}:
        raise UsageError(f"{str(index)!r} is not an index of safetensors shards")
    shards = [_inside(index.parent, name, index) for name in sorted(set(listed.values()))]
    return Location(shards, index, listed, str(index.parent))


def _inside(folder: Path, name: str, named_in: Path) -> Path:
    """A downloaded index must not have us copy the user's other files into the output."""
    if Path(name).anchor or ".." in Path(name).parts:
        raise UsageError(f"{str(named_in)!r} names {name!r}, which is outside its folder")
    return folder / name
