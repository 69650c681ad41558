"""What the user has to know in order to load an adapter, and to use it."""

from collections.abc import Iterator, Sequence
from math import prod

from derivant._cli.svd.adapter_plan import (
    IS_A_HEAD,
    IS_TIED,
    NOT_IN_THE_BASE,
    AdapterPlan,
    module_of,
)
from derivant._cli.svd.architectures import BUILD_IT
from derivant._cli.svd.changes import ChangeKind
from derivant._cli.svd.checkpoints import HALF_PRECISION
from derivant._cli.svd.locations import Location
from derivant._cli.svd.plan import NOT_SELECTED, Action
from derivant._cli.svd.selection import Selection
from derivant._cli.svd.settings import ChangedSetting
from derivant._ir.specs import itemsize
from derivant._util.text import counted, format_bytes

_LONGEST_VALUES = 80


def on_loading(
    plan: AdapterPlan, settings: Sequence[ChangedSetting], tuned: Location, base: Location
) -> Iterator[str]:
    architecture = plan.architecture
    if settings:
        yield "The configs differ, and an adapter holds no config:"
        for name, ours, theirs in settings:
            values = f" = {ours!r} (the base has {theirs!r})"
            yield f"  {name}{values if len(values) <= _LONGEST_VALUES else ' differs'}"
    resized = [
        change
        for change, _, _ in plan.decisions
        if change.kind in NOT_IN_THE_BASE
        and change.pair.base
        and architecture.layer_of(change.name)
    ]
    kept = set(plan.changes(Action.KEEP_WHOLE))
    # With the tuned model's config, a resized tensor that is left out would be drawn at random.
    can_take_config = architecture.library == "transformers" and kept.issuperset(resized)
    if settings and can_take_config and (base.is_the_default or base.variant):
        options = f", variant={base.variant!r}" if base.variant else ""
        options += ", ignore_mismatched_sizes=True" if resized else ""
        loader = f"{architecture.class_name}.from_pretrained"
        yield "So load the base with the tuned model's config:"
        yield f"  config = AutoConfig.from_pretrained({tuned.name!r})"
        yield f"  base = {loader}({base.name!r}, config=config{options})"
    else:
        for change in resized:
            if change in kept:
                yield f"Before loading, resize the base's {change.name} to {change.tuned.size_text}"
        if architecture.library and not base.is_the_default:
            how = f"pass variant={base.variant!r}" if base.variant else "load that file's tensors"
            yield f"The base is {base.entry}, which from_pretrained does not read by default: {how}"
    yield from _on_precision(plan)
    if architecture.is_from_file:
        yield (
            "The layers are known only from the file. This assumes that the model has the file's "
            f"names, and calls each layer. To have that checked, {BUILD_IT}"
        )


def _on_precision(plan: AdapterPlan) -> Iterator[str]:
    for change in plan.changes(Action.KEEP_WHOLE) + plan.changes(Action.FACTOR):
        tuned, base = change.tuned, change.pair.base
        if (
            base
            and base.dtype in HALF_PRECISION
            and tuned.is_floating
            and tuned.dtype != base.dtype
        ):
            yield (
                f"The base is stored in {base.dtype}, which may round away a change in "
                f"{tuned.dtype}. Load it with dtype=torch.float32"
            )
            return


def on_use(plan: AdapterPlan, selection: Selection) -> Iterator[str]:
    for change, action, reason in plan.decisions:
        is_new = change.kind is ChangeKind.NEW and change.pair.base is None
        if is_new and reason == NOT_SELECTED and plan.architecture.layer_of(change.name):
            yield f"The base cannot supply {change.name}, so it will be untrained"
        is_matrix = action is Action.KEEP_WHOLE and change.tuned.is_matrix
        if is_matrix and selection.insists_on_factors(change.pair):
            yield f"--factor does not apply to {change.name}, which {reason}"
    if overwriting := plan.overwriting:
        yield (
            f"Loading overwrites {counted(len(overwriting), 'tensor')} of the base, such as "
            f"{overwriting[0].name}. Disabling the adapter does not bring them back"
        )
    if unsaved := [change.name for change in overwriting if not change.name.endswith("bias")]:
        yield (
            f"If peft saves this adapter again, it drops {counted(len(unsaved), 'tensor')}, "
            f"such as {unsaved[0]}"
        )
    factored = {change.name for change in plan.changes(Action.FACTOR)}
    for group in plan.architecture.tied:
        if _would_merge_wrongly(group, factored, plan):
            yield f"Do not merge this adapter, since these weights are tied: {', '.join(group)}"


def _would_merge_wrongly(group: Sequence[str], factored: set[str], plan: AdapterPlan) -> bool:
    sharing = [name for name in group if name.rpartition(".")[0] not in plan.copies]
    return len(sharing) > 1 and not factored.isdisjoint(sharing)


def on_size(plan: AdapterPlan, nbytes: int) -> Iterator[str]:
    """If most of the adapter is heads and tied weights that could be factored."""
    large = [change for change, _, reason in plan.decisions if reason in (IS_A_HEAD, IS_TIED)]
    sizes = {change: prod(change.tuned.shape) * itemsize(change.tuned.dtype) for change in large}
    if 2 * sum(sizes.values()) > nbytes:
        largest = max(sizes, key=lambda change: sizes[change])
        yield (
            f"Heads and tied weights take {format_bytes(sum(sizes.values()))}. "
            f"For a smaller adapter, pass --factor {module_of(largest)}"
        )
