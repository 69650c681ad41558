"""Which tensor of the base goes with which of the tuned model."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from derivant._backends.layers import Architecture
from derivant._cli.inputs import UsageError
from derivant._cli.svd.checkpoints import Checkpoint, StoredTensor

Named = Mapping[str, StoredTensor]
_OLD_SPELLINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class TensorPair(NamedTuple):
    name: str
    tuned: StoredTensor | None
    base: StoredTensor | None
    tied_names: tuple[str, ...] = ()
    """All the names that the model has for it."""

    @property
    def sources(self) -> tuple[StoredTensor | None, StoredTensor | None]:
        """The same for every name of a tied weight that is stored once."""
        return self.tuned, self.base


def _natural_order(name: str) -> list[Any]:
    """A key that sorts "layer2" before "layer10"."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


def _in_order(pairs: Iterable[TensorPair]) -> list[TensorPair]:
    return sorted(pairs, key=lambda pair: _natural_order(pair.name))


def unpaired(model: Checkpoint) -> list[TensorPair]:
    return _in_order([TensorPair(name, tensor, None) for name, tensor in model.tensors.items()])


def pairs_by_architecture(
    tuned: Checkpoint, base: Checkpoint, architecture: Architecture
) -> list[TensorPair]:
    """Under the names that the model has, with a pair for each name of a tied weight."""
    ours, theirs = (_as_loaded(side, architecture) for side in (tuned, base))
    tied = {name: tuple(group) for group in architecture.tied for name in group}
    return _in_order(
        TensorPair(name, ours.get(name), theirs.get(name), tied.get(name, ()))
        for name in {*ours, *theirs}
    )


def _as_loaded(checkpoint: Checkpoint, architecture: Architecture) -> Named:
    def renamed(prefix: str) -> Named:
        bare = {name.removeprefix(prefix): tensor for name, tensor in named.items()}
        return {architecture.rename(name) or name: tensor for name, tensor in bare.items()}

    def known(names: Named) -> int:
        return sum(architecture.layer_of(name) is not None for name in names)

    named = plainly_named(checkpoint)
    # A training harness saves the model under an attribute of its own, such as "model.".
    wrappers = sorted({prefix for name in named for prefix in list(_prefixes(name))[:2]}, key=len)
    common = [p for p in wrappers if 2 * sum(name.startswith(p) for name in named) > len(named)]
    best = max(map(renamed, ["", *common]), key=known)
    loaded = dict(best)
    for group in architecture.tied:
        if stored := [loaded[name] for name in group if name in loaded]:
            for name in group:
                loaded.setdefault(name, stored[0])
    return loaded


def plainly_named(checkpoint: Checkpoint) -> Named:
    named = checkpoint.by_every_name()
    return {plain: named[name] for name, plain in _plain_names(named).items()}


def _plain_names(names: Collection[str]) -> dict[str, str]:
    """Without what `torch.compile` and `DistributedDataParallel` add, and in today's spelling."""
    plain = {name: name.replace("_orig_mod.", "") for name in names}
    if all(name.startswith("module.") for name in plain.values()):
        plain = {name: new.removeprefix("module.") for name, new in plain.items()}
    for old, new in _OLD_SPELLINGS.items():
        plain = {name: re.sub(rf"{old}$", new, spelled) for name, spelled in plain.items()}
    return plain if len(set(plain.values())) == len(plain) else {name: name for name in names}


def pairs_by_name(tuned: Checkpoint, base: Checkpoint) -> list[TensorPair]:
    """Under the names in the tuned model's file, for when nothing else is known of the model."""
    stored, theirs = tuned.by_every_name(), plainly_named(base)
    plain = _plain_names(stored)
    removed, added = prefix_between(plain.values(), theirs)
    pairs, unused = [], dict(theirs)
    for name, tensor in stored.items():
        moved = added + plain[name].removeprefix(removed)
        in_base = moved if moved in theirs else plain[name]
        pairs.append(TensorPair(name, tensor, theirs.get(in_base)))
        unused.pop(in_base, None)
    pairs += [TensorPair(name, None, tensor) for name, tensor in unused.items()]
    return _in_order(_tied_where_equal(pairs))


def _prefixes(name: str) -> Iterator[str]:
    return (name[: dot.end()] for dot in re.finditer(r"\.", name))


def prefix_between(ours: Collection[str], theirs: Collection[str]) -> tuple[str, str]:
    """What to remove from our names and what to add, to match the most of theirs."""
    ours, theirs = set(ours), set(theirs)
    votes = Counter({("", ""): len(ours & theirs)})
    for name in ours - theirs:
        votes.update((p, "") for p in _prefixes(name) if name.removeprefix(p) in theirs)
    for name in theirs - ours:
        votes.update(("", p) for p in _prefixes(name) if name.removeprefix(p) in ours)
    by_count = defaultdict(list)
    for change, count in votes.items():
        by_count[count].append(change)
    best = by_count[max(by_count)]
    if len(best) > 1 and ("", "") not in best:
        prefixes = " and ".join(sorted(repr("".join(change)) for change in best))
        problem = f"one model's names match the other's under {prefixes} alike"
        raise UsageError(f"{problem}: save the part that you mean in a file of its own")
    return best[0]


def _tied_where_equal(pairs: Sequence[TensorPair]) -> list[TensorPair]:
    """A matrix that only one side has is tied if that side holds its values a second time."""
    matched = [pair for pair in pairs if pair.tuned and pair.base]
    lone = {pair: tensor for pair in pairs if (tensor := _lone_matrix(pair))}
    shapes = {tensor.shape for tensor in lone.values()}
    alike = defaultdict(list)
    for pair in matched:
        for is_tuned, tensor in (True, pair.tuned), (False, pair.base):
            if tensor and tensor.shape in shapes and tensor.is_floating:
                alike[is_tuned, _fingerprint(tensor)].append((pair, tensor))
    tied = {}
    for pair, tensor in lone.items():
        candidates = alike[pair.tuned is not None, _fingerprint(tensor)]
        if twin := next((other for other, its in candidates if _are_equal(tensor, its)), None):
            tied[pair] = twin._replace(name=pair.name)
    return [tied.get(pair, pair) for pair in pairs]


def _lone_matrix(pair: TensorPair) -> StoredTensor | None:
    tensor = None if pair.tuned and pair.base else pair.tuned or pair.base
    return tensor if tensor and tensor.is_matrix and tensor.is_floating else None


def _fingerprint(tensor: StoredTensor) -> Hashable:
    return tensor.shape, tensor.dtype, hash(tensor.read(slice(0, 1)).tobytes())


def _are_equal(a: StoredTensor, b: StoredTensor) -> bool:
    """Matrices of zeros are equal by chance, and do not count."""
    blocks = a.row_blocks()
    if not any(a.read(rows).any() for rows in blocks):
        return False
    return a == b or all(np.array_equal(a.read(rows), b.read(rows)) for rows in blocks)
