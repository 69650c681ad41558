"""An ATen operator with its non-tensor arguments bound, and where it was called."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import tensors_within
from derivant._backends.torch.ops import expansions
from derivant._backends.torch.ops.rules import RULES, apply_rule
from derivant._ir.graph import Meaning
from derivant._ir.specs import Array, Spec, working_dtype
from derivant._linear.builder import Linear, Operand, ProgramBuilder
from derivant._linear.constants import Constant
from derivant._linear.jets.builder import Jet, JetBuilder, JetOperand
from derivant._util.source import Line


@dataclass(frozen=True, slots=True)
class Hole:
    """The place of a node's input among an operator's arguments."""

    position: int


@dataclass(frozen=True, slots=True)
class Number:
    """A Python float among a node's inputs. Some devices have no float64 to hold it in."""

    value: float
    spec: Spec

    @staticmethod
    def beside(tensor: Tensor, value: float) -> "Number":
        """In the precision in which PyTorch would combine it with `tensor`."""
        dtype = torch.result_type(tensor, value)
        return Number(value, Spec((), working_dtype(str(dtype).removeprefix("torch."))))


def _fill(argument: Any, inputs: Sequence[Any]) -> Any:
    if isinstance(argument, tuple):
        return [_fill(item, inputs) for item in argument]
    return inputs[argument.position] if isinstance(argument, Hole) else argument


def template(argument: Any, arrays: list[Any]) -> Any:
    """`argument` with holes for its tensors, which are added to `arrays`."""
    if isinstance(argument, Tensor):
        arrays.append(argument)
        return Hole(len(arrays) - 1)
    if isinstance(argument, list | tuple):
        return tuple([template(item, arrays) for item in argument])
    return argument


class Operator(NamedTuple):
    func: Any
    arguments: tuple[tuple[str, Any], ...]
    returned: tuple[bool, ...] = ()
    """For several results, which of them are tensors, and so are outputs of the node."""
    built_in: bool = True
    """Whether one of PyTorch's own derivative formulas called it."""

    @property
    def name(self) -> str:
        return internals.schema(self.func).name

    @property
    def meaning(self) -> Meaning:
        return RULES[self.name].meaning if self.name in RULES else Meaning.OPAQUE

    @property
    def key(self) -> Hashable:
        return self

    def bind(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return {name: _fill(argument, inputs) for name, argument in self.arguments}

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Every argument, with defaults."""
        return internals.schema(self.func).defaults | self.bind(inputs)

    def positions(self, name: str) -> list[int]:
        """Which of the node's inputs make up the argument `name`."""
        argument = dict(self.arguments).get(name)
        items = argument if isinstance(argument, tuple) else [argument]
        return [item.position for item in items if isinstance(item, Hole)]

    def __call__(self, *inputs: Array, **changes: Any) -> Sequence[Array]:
        results = self.func(**self.bind(inputs) | changes)
        if self.returned:
            return [y for y, wanted in zip(results, self.returned, strict=True) if wanted]
        return tensors_within(results)

    def lower(
        self, builder: ProgramBuilder, inputs: Sequence[Operand], outputs: Sequence[Spec]
    ) -> Sequence[Linear | None]:
        return apply_rule(builder, self, inputs, outputs)

    def expand(
        self, jets: JetBuilder, inputs: Sequence[JetOperand], outputs: Sequence[Constant]
    ) -> Sequence[Jet | None]:
        return expansions.expand(self, jets, inputs, outputs)


class HostCall(NamedTuple):
    """A tensor method that the dispatcher does not see, such as `.numpy()`."""

    name: str
    meaning: Meaning = Meaning.OPAQUE

    @property
    def key(self) -> Hashable:
        return self

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        return []

    def lower(
        self, builder: ProgramBuilder, inputs: Sequence[Operand], outputs: Sequence[Spec]
    ) -> Sequence[Linear | None]:
        return []

    def expand(
        self, jets: JetBuilder, inputs: Sequence[JetOperand], outputs: Sequence[Constant]
    ) -> Sequence[Jet | None]:
        return []


class CallSite(NamedTuple):
    line: Line | None
    modules: tuple[Module, ...] = ()
    """The modules being called, innermost first."""
    rule: str = ""

    @property
    def scope(self) -> str:
        path, parent = "", None
        for module in reversed(self.modules):
            children: Any = () if parent is None else parent.named_modules()
            name = next((name for name, child in children if child is module), None)
            path += f".{name}" if name else f"{'/' * bool(path)}{type(module).__name__}"
            parent = module
        return path
