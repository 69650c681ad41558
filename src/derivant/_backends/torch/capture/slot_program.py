"""How the slots of a derivative follow from the tensors that autograd has saved.

A built-in formula has nothing to work on but its cotangents and what its node has saved. So what
it computes without a cotangent can be noted during one recording, and computed again for any graph
with the same signature. Whatever cannot be traced back to a saved tensor leaves no program.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from derivant._backends.torch.capture.signature import Signature, is_python_float
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import tensors_in, tensors_within
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.tensors import address, is_alias, is_plain
from derivant._backends.torch.ops.operation import Number, Operator
from derivant._ir.specs import Spec

_SCALING_NODES = ("MulBackward", "DivBackward")
"""Their formulas use no float other than the saved one."""


class _SlotStep(NamedTuple):
    """Tensors are numbered: first the saved ones, and then the results of steps."""

    op: Operator
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    written: int | None
    """The tensor whose memory it overwrites."""


class _SavedFloat(NamedTuple):
    position: int
    spec: Spec


_Origin = int | _SavedFloat | Number
"""Of a slot. A `Number` is kept as recorded, so the signature must hold whatever decides it."""


@dataclass(frozen=True)
class SlotProgram:
    """It holds no tensor."""

    steps: Sequence[_SlotStep]
    released: Sequence[Sequence[int]]
    """For each step, the computed tensors that no later one reads or overwrites."""
    origins: Sequence[_Origin]

    def run(self, saved: Sequence[Tensor]) -> list[Tensor | Number]:
        """In the grad mode of the recording, it gives the slots the history that they had there."""
        slots = dict(self._slots(saved))
        return [slots[origin] for origin in self.origins]

    def _slots(self, saved: Sequence[Tensor]) -> Iterator[tuple[_Origin, Tensor | Number]]:
        """Each as soon as it is final, so that a reader need not hold them all."""
        wanted, tensors = set(self.origins), dict(enumerate(saved))
        for origin in wanted:
            if isinstance(origin, Number):
                yield origin, origin
            elif isinstance(origin, _SavedFloat):
                yield origin, Number(saved[origin.position].item(), origin.spec)
            elif origin < len(saved):
                yield origin, saved[origin]
        for step, released in zip(self.steps, self.released, strict=True):
            operands = [tensors[i] for i in step.inputs]
            tensors.update(zip(step.outputs, step.op(*operands), strict=True))
            yield from ((i, tensors[i]) for i in released if i in wanted)
            for i in released:
                del tensors[i]

    def gives(self, saved: Sequence[Tensor], held: Sequence[Tensor | Number]) -> bool:
        """Whether it gives what a recording holds: the same values, layouts and histories."""
        recorded: dict[_Origin, list[Any]] = {}
        for origin, slot in zip(self.origins, held, strict=True):
            recorded.setdefault(origin, []).append(slot)
        verdicts: dict[torch.device, list[Tensor]] = {}
        for origin, ours in self._slots(saved):
            for theirs in recorded[origin]:
                if isinstance(ours, Number):
                    if repr(ours) != repr(theirs):  # NaN is not equal to itself
                        return False
                elif _layout(ours) != _layout(theirs) or not _have_one_history(ours, theirs):
                    return False
                elif not (is_alias(ours, theirs) or ours.is_meta):
                    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
                    verdicts.setdefault(ours.device, []).append(same.all())
        return all(torch.stack(some).all() for some in verdicts.values())


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.is_neg(), x.requires_grad


def _have_one_history(first: Tensor, second: Tensor) -> bool:
    """Whether like autograd nodes lead from both to the very same older ones."""
    pairs: list[Any] = [((first.grad_fn, first.output_nr), (second.grad_fn, second.output_nr))]
    seen = set()
    while pairs:
        (ours, position), (theirs, their_position) = pairs.pop()
        if position != their_position:
            return False
        if ours is theirs or (ours, theirs) in seen:
            continue
        if type(ours) is not type(theirs) or not ours.next_functions:
            return False
        seen.add((ours, theirs))
        pairs += zip(ours.next_functions, theirs.next_functions, strict=True)
    return True


class SlotTracer:
    """Hears the operators of one backward pass, and notes those that read no cotangent."""

    def __init__(self, signature: Signature) -> None:
        self._saved, self._positions = signature.saved, signature.positions
        self._floats = {i for i, x in enumerate(self._saved) if is_python_float(x)}
        self._steps: list[_SlotStep] = []
        self._known: dict[int, tuple[ref[Tensor], int]] = {}
        """By identity, each tensor that has a number."""
        self._owners = list(range(len(self._saved)))
        """For each numbered tensor, the first that lay in its memory."""
        self._spoiled: set[int] = set()
        """The owners that something has changed which is not a step."""
        self._numbers: dict[int, tuple[Number, _Origin]] = {}
        self._factor: Number | None = None
        self._is_complete = True

    def factor(self, number: Number) -> None:
        """The operator that is heard next has this float as a slot."""
        self._factor = number

    def hear(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        node = autograd.current_node()
        own = self._positions.get(node, ())
        self._account_for_floats(node, own, [*args, *kwargs.values()])
        operands, schema = list(tensors_in(args, kwargs)), internals.schema(func)
        numbers = {id(x): self._number_of(x, own) for x in operands}
        known = {key: number for key, number in numbers.items() if number is not None}
        if operands and not known:
            return
        given, results = schema.bound(args, kwargs), tensors_within(result)
        # A result that is an operand has been overwritten, or given another layout.
        written = tensors_within([given.get(name) for name in schema.written])
        changed = {id(x) for x in [*written, *results]} & known.keys()
        is_step = (
            len(known) == len(numbers)
            and all(map(is_plain, results))
            and not (schema.random or schema.name == "as_strided")
            and (not changed or (len(changed) == 1 and schema.written == ("self",)))
        )
        if not is_step:
            self._spoiled.update(self._owners[known[key]] for key in changed)
            return
        op, arrays = Operator.of(func, given)
        owners = {address(x): self._owners[known[id(x)]] for x in operands}
        outputs = [known[id(y)] if id(y) in changed else self._define(y, owners) for y in results]
        target = self._owners[known[changed.pop()]] if changed else None
        inputs = tuple([known[id(x)] for x in arrays])
        self._steps.append(_SlotStep(op, inputs, tuple(outputs), target))

    def _account_for_floats(self, node: Any, own: Sequence[int], arguments: Sequence[Any]) -> None:
        """A saved float reaches an operator as a Python number, which does not show its origin."""
        factor, self._factor = self._factor, None
        saved = list(self._floats.intersection(own))
        if not saved:
            if factor is not None:
                self._numbers[id(factor)] = factor, factor
        elif factor is not None and len(saved) == 1 and node.name().startswith(_SCALING_NODES):
            self._numbers[id(factor)] = factor, _SavedFloat(saved[0], factor.spec)
        elif any(isinstance(x, float) for x in arguments):
            self._is_complete = False

    def _number_of(self, tensor: Tensor, own: Sequence[int]) -> int | None:
        """`own` are the positions of what the running node has saved."""
        reference, number = self._known.get(id(tensor), (None, None))
        if reference is not None and reference() is tensor:
            return number
        # A saved operand is unpacked as itself, and a saved result as a new tensor each time.
        matches = [i for i in own if self._saved[i] is tensor][:1] or [
            i for i in own if _is_unpacked_from(tensor, self._saved[i])
        ]
        if len(matches) != 1:
            return None
        self._known[id(tensor)] = ref(tensor), matches[0]
        return matches[0]

    def _define(self, tensor: Tensor, owners: dict[int, int]) -> int:
        number = len(self._owners)
        self._owners.append(owners.get(address(tensor), number))
        self._known[id(tensor)] = ref(tensor), number
        return number

    def program(self, held: Sequence[Tensor | Number]) -> SlotProgram | None:
        """`held` fills the slots of the recording. Run it in the grad mode of that pass."""
        origins = [origin for origin in map(self._origin, held) if origin is not None]
        if not self._is_complete or len(origins) < len(held):
            return None
        steps = self._needed({origin for origin in origins if isinstance(origin, int)})
        if steps is None:
            return None
        program = SlotProgram(steps, self._released(steps), origins)
        return program if program.gives(self._saved, held) else None

    def _origin(self, slot: Tensor | Number) -> _Origin | None:
        if isinstance(slot, Number):
            return self._numbers.get(id(slot), (None, None))[1]
        return self._number_of(slot, ())

    def _needed(self, live: set[int]) -> list[_SlotStep] | None:
        """The steps that lead to these tensors, unless something else has changed one of them."""
        owners, steps = {self._owners[i] for i in live}, []
        for step in reversed(self._steps):
            if step.written in owners or not live.isdisjoint(step.outputs):
                if step.written is not None and step.written < len(self._saved):
                    return None
                steps.append(step)
                live.update(step.inputs)
                owners.update(self._owners[i] for i in step.inputs)
        return steps[::-1] if owners.isdisjoint(self._spoiled) else None

    def _released(self, steps: Sequence[_SlotStep]) -> list[list[int]]:
        last_write = {step.written: index for index, step in enumerate(steps)}
        last_use = {i: index for index, s in enumerate(steps) for i in (*s.inputs, *s.outputs)}
        released: list[list[int]] = [[] for _ in steps]
        for i, index in last_use.items():
            if i >= len(self._saved):
                released[max(index, last_write.get(self._owners[i], 0))].append(i)
        return released


def _is_unpacked_from(tensor: Tensor, saved: Tensor) -> bool:
    return (
        is_alias(tensor, saved)
        and tensor.grad_fn is saved.grad_fn
        and (tensor.requires_grad, tensor.output_nr) == (saved.requires_grad, saved.output_nr)
    )
