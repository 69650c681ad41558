"""A product with a wide result, followed by a cross-entropy: the head of a language model.

A checkpoint round it lowers no peak, since the backward pass needs all the logits at once. But
each row has its own loss. So the rows can go through in chunks, each under its own checkpoint.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from derivant._backends.explain import Wrapped
from derivant._explain.effects import Effects, SiteEffect
from derivant._explain.sites import CheckpointSite, SiteCall
from derivant._ir.execution import BACKWARD, Buffer, Execution, Op
from derivant._ir.lifetimes import Lifetime
from derivant._ir.specs import Spec
from derivant._util.source import is_plumbing
from derivant._util.text import format_place

_PRODUCTS = ("mm", "addmm", "dot_general")
_MIXING = (*_PRODUCTS, "bmm", "baddbmm", "convolution", "conv_general_dilated")
_NORMALISERS = ("_log_softmax", "logsumexp", "reduce_max")
"""JAX's softmax and logsumexp start by taking the maximum."""
_CHUNK_COUNTS = (2, 4, 8, 16, 32)
_LEAST_WIDENING = 2
"""How many times wider than the product's input the logits have to be."""


class _Head(NamedTuple):
    call: SiteCall
    normaliser: Op
    wide: set[Buffer]
    """The logits, and all of their size that the two passes make from them."""

    @property
    def product(self) -> Op:
        return self.call.forward[0]

    @property
    def rows(self) -> int:
        spec = self.product.outputs[0].spec
        return spec.size // spec.shape[-1]


def chunked_heads(effects: Effects) -> list[SiteEffect]:
    """One alternative for each number of chunks. They are for the head with the most logits."""
    by_name: dict[str, list[_Head]] = {}
    for head in _heads(effects.execution):
        by_name.setdefault(_name(head), []).append(head)
    if not by_name:
        return []
    name, heads = max(by_name.items(), key=lambda item: item[1][0].product.outputs[0].spec.size)
    site = CheckpointSite(name, "chunks", heads[0].normaliser.line, [head.call for head in heads])
    site.in_library = _is_in_library(heads[0])
    counts = [count for count in _CHUNK_COUNTS if count <= heads[0].rows]
    return [_in_chunks(effects, site, heads, count) for count in counts]


def _name(head: _Head) -> str:
    product, line = head.product, head.normaliser.line
    module = product.region.parent
    if module is not None and module.kind == "module" and module.rule == "Linear":
        start = module.scope
    elif product.line is not None and product.line != line:
        start = f"the product at {format_place(*product.line)}"
    else:
        start = "the product"
    place = "" if line is None else f" at {format_place(*line)}"
    if _is_in_library(head):
        place = f" inside the model called{place}"
    return f"{start} and the cross-entropy{place}"


def _is_in_library(head: _Head) -> bool:
    """Whether one call of a library's function does both, so that the user has no line to edit."""
    if head.product.line != head.normaliser.line:
        return False
    pairs = zip(head.product.region.frames, head.normaliser.region.frames, strict=False)
    shared = takewhile(lambda pair: pair[0] == pair[1], pairs)
    return any(not is_plumbing(frame.file) for frame, _ in shared)


def _heads(execution: Execution) -> Iterator[_Head]:
    forward = execution.forward
    if not any(op.name in _NORMALISERS for op in forward):
        return
    readers: dict[Buffer, list[Op]] = {}
    for op in forward:
        for x in op.inputs:
            readers.setdefault(x.buffer, []).append(op)
    for product in filter(_widens, forward):
        least = product.outputs[0].spec.size / 2  # a shift by one position drops some rows
        ops = _downstream(product, readers, least)
        normalisers = [op for op in ops if op.name in _NORMALISERS]
        if not normalisers or any(op.name in _MIXING for op in ops[1:]):
            continue
        if not _are_by_row(normalisers, product.outputs[0].spec):
            continue
        regions = dict.fromkeys(op.region for op in ops)
        backward = [op for op in execution.ops if op.phase in BACKWARD and op.region in regions]
        if backward:
            makers = [*ops, *(op for op in backward if op.region is not product.region)]
            made = (y.buffer for op in makers for y in op.outputs if y.spec.size >= least)
            wide = {b for b in made if b.value and b.value.spec.size >= least and not b.given}
            yield _Head(SiteCall(Wrapped(tuple(regions)), ops, backward), normalisers[0], wide)


def _widens(op: Op) -> bool:
    """Whether it is a product with a wide result, which is not in chunks already."""
    if op.name not in _PRODUCTS or not op.outputs[0].spec.shape or not op.outputs[0].spec.size:
        return False
    for region in op.region.lineage():
        if region.kind in ("checkpoint", "custom", "while", "scan") and region.is_differentiated:
            return False
    result = op.outputs[0].spec
    depth = op.inputs[-1].spec.size // result.shape[-1]
    return result.shape[-1] >= _LEAST_WIDENING * depth


def _downstream(product: Op, readers: dict[Buffer, list[Op]], least: float) -> list[Op]:
    """The product, and all that reads what follows from it, while that has `least` entries."""
    ops, pending = {product}, [product]
    while pending:
        op = pending.pop()
        if op is not product and op.name in _MIXING:
            continue
        for y in op.outputs:
            if y.spec.size >= least:
                fresh = set(readers.get(y.buffer, ())) - ops
                ops |= fresh
                pending += fresh
    return sorted(ops, key=lambda op: op.index)


def _are_by_row(normalisers: list[Op], logits: Spec) -> bool:
    width = logits.shape[-1]
    # Of square logits, sizes do not tell rows from columns. A contrastive loss normalises both.
    if logits.size == width**2 and len({op.region for op in normalisers}) > 1:
        return False
    lengths = (
        op.normalised or op.inputs[0].spec.size // op.outputs[0].spec.size for op in normalisers
    )
    return all(length == width for length in lengths)


def _in_chunks(
    effects: Effects, site: CheckpointSite, heads: list[_Head], count: int
) -> SiteEffect:
    checkpoint = SiteEffect(site, chunks=count)
    for head in heads:
        call = head.call
        first, stop = call.backward[0].index, call.backward[-1].index + 1
        checkpoint.flops += sum(op.flops for op in call.forward)
        for buffer in head.wide:
            whole = effects.span(buffer)
            # What outlives the forward pass but is not saved, such as the logits returned, goes.
            is_forward_only = buffer.born < first and not buffer.saved
            end = min(whole.stop, call.forward[-1].index + 1 if is_forward_only else stop)
            checkpoint.changes.append(whole._replace(nbytes=-buffer.nbytes))
            checkpoint.changes.append(Lifetime(buffer.nbytes // count, whole.start, end))
            if buffer.saved:
                checkpoint.private[buffer] = []
        computed = (x.buffer for x in head.product.inputs if not x.buffer.given)
        checkpoint.inputs.update(dict.fromkeys(computed, stop))
        # The sum of the earlier chunks' gradients for the weights exists beside each new one.
        weights = head.product.inputs[-1].spec
        outputs = (y for op in call.backward for y in op.outputs if y.buffer not in head.wide)
        if gradient := next((y.buffer for y in outputs if y.spec.size == weights.size), None):
            checkpoint.changes.append(Lifetime(weights.nbytes, first, stop))
            if effects.prunes:  # JAX adds the two into a third
                checkpoint.changes.append(Lifetime(weights.nbytes, gradient.born, stop))
    return checkpoint
