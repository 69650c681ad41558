"""The steps of `derivant svd`. What the headers show to be wrong is refused before any work."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from derivant._backends.layers import Architecture
from derivant._cli.inputs import UsageError
from derivant._cli.svd import adapter, architectures, factors_file, kinship, pairs
from derivant._cli.svd.adapter_plan import plan_adapter
from derivant._cli.svd.architectures import NoArchitectureError
from derivant._cli.svd.changes import ChangeKind, compare
from derivant._cli.svd.checkpoints import Checkpoint
from derivant._cli.svd.factoring import CALL, FactorLimits
from derivant._cli.svd.locations import locate
from derivant._cli.svd.plan import Action, Decision, Selection, retentions_without_factors
from derivant._cli.svd.summary import adapter_notes, summary
from derivant._util.arguments import parse_budget
from derivant._util.files import Output, OutputFolder
from derivant._util.text import counted, for_stdout, printable

_INDEPENDENT = "the two models have the same layout, but their weights are unrelated"


class Request(NamedTuple):
    """The command's arguments."""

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


def run(request: Request) -> None:
    _require_valid(request)
    limits = FactorLimits(request.rank, request.energy, parse_budget(request.memory, CALL))
    model = _checkpoint(request.model)
    base = None if request.base is None else _checkpoint(request.base)
    with _interruptible():
        if request.peft and base:
            lines = _write_adapter(request, limits, model, base)
        else:
            lines = _write_factors(request, limits, model, base)
    print(for_stdout("\n".join(lines)))


def _require_valid(request: Request) -> None:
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


def _checkpoint(given: str) -> Checkpoint:
    def is_output(path: Path) -> bool:
        return factors_file.holds_factors(path) or adapter.holds_our_adapter(path)

    return Checkpoint(locate(given, is_output))


@contextmanager
def _interruptible() -> Iterator[None]:
    """Being told to terminate unwinds as Ctrl-C does, so that the draft is removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _require_not_an_input(output: Path, *checkpoints: Checkpoint | None) -> None:
    inputs = [
        file for checkpoint in checkpoints if checkpoint for file in checkpoint.location.files
    ]
    if output.exists() and any(map(output.samefile, inputs)):
        raise UsageError(f"{str(output)!r} is one of the inputs")


def _write_factors(
    request: Request, limits: FactorLimits, model: Checkpoint, base: Checkpoint | None
) -> list[str]:
    _require_not_an_input(request.output_path, model, base)
    target = Output(CALL, request.output_path, factors_file.holds_factors, request.force, "--force")
    paired = pairs.pairs_by_name(model, base) if base else pairs.unpaired(model)
    request.selection.require_matches(paired)
    if base:
        kinship.require_same_layout(paired)
    decide = factors_file.decide if base else factors_file.decide_without_base
    decisions = [decide(compare(pair), request.selection) for pair in paired]
    _require_output(decisions, request)
    retentions = retentions_without_factors(decisions) if base else {}
    with target.drafted() as draft:
        retentions |= factors_file.write(draft, decisions, limits, is_difference=bool(base))
    lines = summary(decisions, retentions, has_base=bool(base))
    if kinship.are_independent(paired):  # their difference is still what was asked for
        lines.append(f"Check --base: {_INDEPENDENT}")
    return [*lines, f"Wrote {printable(request.output)}"]


def _write_adapter(
    request: Request, limits: FactorLimits, tuned: Checkpoint, base: Checkpoint
) -> list[str]:
    folder = request.output_path
    for name in adapter.FILES:
        _require_not_an_input(folder / name, tuned, base)
    _require_no_model_in(folder, tuned, base)
    target = OutputFolder(CALL, folder, adapter.FILES, adapter.holds_our_adapter, request.force)
    architecture, advice = _architecture(request, tuned, base)
    paired = pairs.pairs_by_architecture(tuned, base, architecture)
    request.selection.require_matches(paired)
    kinship.require_same_layout(paired)
    if not request.force and kinship.are_independent(paired):
        raise UsageError(
            f"{_INDEPENDENT}. Give the model that was tuned as --base, or pass --force"
        )
    plan = plan_adapter([*map(compare, paired)], architecture, request.selection)
    if unknown := plan.unknown:
        others = f" or {counted(len(unknown) - 1, 'other')}" if len(unknown) > 1 else ""
        problem = f"the file does not show what kind of layer holds {unknown[0]!r}{others}"
        raise UsageError(f"{problem}. {advice}")
    _require_output(plan.decisions, request)
    settings = architectures.changed_settings(tuned, base, architecture)
    retentions = retentions_without_factors(plan.decisions)
    with target.drafted() as draft:
        retentions |= adapter.write(draft, plan, limits, base.location.name)
    model = f", an adapter for {architecture.class_name}" if architecture.class_name else ""
    return [
        *summary(plan.decisions, retentions, has_base=True),
        *adapter_notes(plan, settings),
        printable(f"Wrote {request.output}{model}"),
    ]


def _require_no_model_in(folder: Path, *checkpoints: Checkpoint) -> None:
    """`from_pretrained` would from then on load the adapter in place of that model."""
    for checkpoint in checkpoints:
        if folder.is_dir() and folder.samefile(checkpoint.location.folder):
            raise UsageError(f"{str(folder)!r} holds one of the inputs: name a new folder")


def _architecture(
    request: Request, tuned: Checkpoint, base: Checkpoint
) -> tuple[Architecture, str]:
    """Also what to tell the user if it turns out to say too little."""
    if request.architecture is not None:
        return architectures.from_function(request.architecture), ""
    try:
        return architectures.from_config(tuned, base), ""
    except NoArchitectureError as advice:
        if prefix := "".join(pairs.prefix_between(*map(pairs.plainly_named, (tuned, base)))):
            problem = f"the files do not show whether the model's names start with {prefix!r}"
            raise UsageError(f"{problem}. {advice}") from None
        return architectures.from_file(tuned), str(advice)


def _require_output(decisions: Sequence[Decision], request: Request) -> None:
    differing = [each for each in decisions if each.change.kind is not ChangeKind.NONE]
    if any(each.action in (Action.FACTOR, Action.KEEP_WHOLE) for each in differing):
        return
    reasons = {each.reason: each.change.name for each in reversed(differing)}
    examples = "; ".join(f"{name!r} {reason}" for reason, name in reversed(reasons.items()))
    if request.base is None:
        problem = f"{request.model!r} holds no matrix in 16, 32 or 64 floating-point bits"
        problem = "no matrix is selected" if request.only or request.skip else problem
    elif not differing:
        problem = "the two models are identical"
    elif all(each.action is Action.NOTHING for each in differing):
        problem = f"the two models are as good as identical ({examples})"
    else:
        problem = f"nothing that differs can be kept ({examples})"
    raise UsageError(f"{problem}, so nothing was written")
