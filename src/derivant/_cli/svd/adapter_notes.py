"""What the user has to know in order to load an adapter, and to use it."""

from collections.abc import Iterator, Sequence
from math import prod

from derivant._cli.svd.adapter_plan import IS_A_HEAD, IS_TIED, AdapterPlan, module_of
from derivant._cli.svd.architectures import BUILD_IT
from derivant._cli.svd.changes import ChangeKind
from derivant._cli.svd.plan import NOT_SELECTED, Action
from derivant._cli.svd.selection import Selection
from derivant._cli.svd.settings import ChangedSetting
from derivant._ir.specs import itemsize
from derivant._util.text import counted, format_bytes

_LONGEST_VALUES = 80


def on_loading(
    plan: AdapterPlan, settings: Sequence[ChangedSetting], tuned: str, base: str
) -> Iterator[str]:
    """`tuned` and `base` are what `from_pretrained` would be given."""
    architecture = plan.architecture
    resized = [
        change
        for change in plan.changes(Action.KEEP_WHOLE)
        if change.pair.base and change.pair.base.shape != change.tuned.shape
    ]
    if settings:
        yield "The configs differ, and an adapter holds no config:"
        for name, ours, theirs in settings:
            values = f" = {ours!r} (the base has {theirs!r})"
            yield f"  {name}{values if len(values) <= _LONGEST_VALUES else ' differs'}"
    if settings and architecture.library == "transformers":
        option = ", ignore_mismatched_sizes=True" if resized else ""
        yield "So load the base with the tuned model's config:"
        yield f"  config = AutoConfig.from_pretrained({tuned!r})"
        yield f"  base = {architecture.class_name}.from_pretrained({base!r}, config=config{option})"
    else:
        for change in resized:
            if change.name.endswith(".weight"):
                yield f"Before loading, resize the base's {change.name} to {change.tuned.size_text}"
    if architecture.is_from_file:
        yield (
            "The layers are known only from the file. This assumes that the model has the file's "
            f"names, and calls each layer. To have that checked, {BUILD_IT}"
        )


def on_use(plan: AdapterPlan, selection: Selection) -> Iterator[str]:
    for change, action, reason in plan.decisions:
        is_new = change.kind in (ChangeKind.NEW, ChangeKind.GROWN)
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
