"""The steps of `derivant svd`. What the headers show to be wrong is refused before any work."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from derivant._backends.layers import Architecture
from derivant._cli.inputs import UsageError
from derivant._cli.svd import adapter, adapter_notes, architectures, factors_file, kinship, pairs
from derivant._cli.svd.adapter_plan import plan_adapter
from derivant._cli.svd.architectures import NoArchitectureError
from derivant._cli.svd.changes import ChangeKind, compare
from derivant._cli.svd.checkpoints import Checkpoint
from derivant._cli.svd.factoring import CALL, FactorLimits
from derivant._cli.svd.locations import locate
from derivant._cli.svd.plan import Action, Decision, retentions_without_factors
from derivant._cli.svd.request import Request, require_inputs_safe, require_valid
from derivant._cli.svd.settings import changed_settings
from derivant._cli.svd.summary import summary
from derivant._util.arguments import parse_budget
from derivant._util.files import Output, OutputFolder
from derivant._util.text import counted, for_stdout, format_bytes, printable

_INDEPENDENT = "the two models have the same layout, but their weights are unrelated"


def run(request: Request) -> None:
    require_valid(request)
    limits = FactorLimits(request.rank, request.energy, parse_budget(request.memory, CALL))
    given = [path for path in (request.model, request.base) if path is not None]
    checkpoints = [Checkpoint(locate(path, factors_file.holds_factors)) for path in given]
    require_inputs_safe(request, *checkpoints)
    model, base = checkpoints[0], checkpoints[1] if request.base else None
    with _interruptible():
        if request.peft and base:
            lines = _write_adapter(request, limits, model, base)
        else:
            lines = _write_factors(request, limits, model, base)
    print(for_stdout("\n".join(lines)))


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


def _write_factors(
    request: Request, limits: FactorLimits, model: Checkpoint, base: Checkpoint | None
) -> list[str]:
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
    for location in tuned.location, base.location:
        if location.shards[0].name in adapter.FILES:
            raise UsageError(f"{location.name!r} holds an adapter: name a whole model")
    target = OutputFolder(CALL, folder, adapter.FILES, adapter.holds_our_adapter, request.force)
    architecture, advice = _architecture(request, tuned, base)
    paired = pairs.pairs_by_architecture(tuned, base, architecture)
    request.selection.require_matches(paired)
    architectures.require_fit(paired, architecture)
    kinship.require_same_layout(paired)
    if not request.force and kinship.are_independent(paired):
        raise UsageError(f"{_INDEPENDENT}. {kinship.NAME_THE_BASE}, or pass --force")
    plan = plan_adapter([*map(compare, paired)], architecture, request.selection)
    if unknown := plan.unknown:
        others = f" or {counted(len(unknown) - 1, 'other')}" if len(unknown) > 1 else ""
        problem = f"the file does not show what kind of layer holds {unknown[0]!r}{others}"
        raise UsageError(f"{problem}. {advice}")
    _require_output(plan.decisions, request)
    settings = changed_settings(tuned, base, architecture)
    retentions = retentions_without_factors(plan.decisions)
    # Under any other name, `AutoPeftModel` would load other weights than the base's.
    base_name = base.location.name if base.location.is_the_default else None
    with target.drafted() as draft:
        retentions |= adapter.write(draft, plan, limits, base_name)
    nbytes = sum((folder / name).stat().st_size for name in adapter.FILES)
    notes = [
        *adapter_notes.on_use(plan, request.selection),
        *adapter_notes.on_size(plan, nbytes),
        *adapter_notes.on_loading(plan, settings, tuned.location, base.location),
        f"Wrote {request.output}: an adapter of {format_bytes(nbytes)} for "
        f"{architecture.class_name or 'the base model'}",
    ]
    return [*summary(plan.decisions, retentions, has_base=True), *map(printable, notes)]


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
    elif all(each.action is Action.PASS_OVER for each in differing):
        problem = f"the two models are as good as identical ({examples})"
    else:
        problem = f"nothing that differs can be kept ({examples})"
    raise UsageError(f"{problem}, so nothing was written")
