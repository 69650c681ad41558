"""An ATen operator with its non-tensor arguments bound, and where it was called."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import tensors_within
from derivant._backends.torch.core.tensors import spec_of
from derivant._backends.torch.ops.table import FACTS
from derivant._ir.operations import UNKNOWN, AnyCall, Call, Facts, LinearPart, Positional
from derivant._ir.specs import Array, Spec, working_dtype
from derivant._linear.builder import Linear
from derivant._linear.rules import LinearCall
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


_hole = cache(Hole)
"""Equal holes are then one object, and compare at once."""


def _fill(argument: Any, inputs: Sequence[Any]) -> Any:
    if isinstance(argument, tuple):
        return [_fill(item, inputs) for item in argument]
    return inputs[argument.position] if isinstance(argument, Hole) else argument


def template(argument: Any, arrays: list[Any], kind: type = Tensor) -> Any:
    """`argument` with holes for its tensors, which are added to `arrays`."""
    if isinstance(argument, kind):
        arrays.append(argument)
        return _hole(len(arrays) - 1)
    if isinstance(argument, (list, tuple)):
        return tuple([template(item, arrays, kind) for item in argument])
    return argument


class _ByName(dict[str, Any]):
    """Overloads differ in their arguments, so one that an overload lacks reads as `None`."""

    def __missing__(self, name: str) -> None:
        return None


def _opaque_kernel(call: LinearCall) -> list[Linear]:
    return call.native(transposable=False, work=10, axes=None)


_POINTWISE = Facts(elementwise=True)


@cache
def _unknown_facts(func: Any, built_in: bool) -> Facts:
    """What PyTorch's own tags and habits say of an operator that the table lacks."""
    schema = internals.schema(func)
    facts = _POINTWISE if torch.Tag.pointwise in func.tags else UNKNOWN
    # A backward kernel that PyTorch's own formula calls is linear in its gradient arguments.
    # Recurrent kernels overwrite their workspace, so they cannot be run twice.
    if built_in and schema.name.endswith("_backward") and "rnn" not in schema.name:
        gradients = tuple(name for name in schema.arguments if name.startswith("grad"))
        return replace(facts, linear_in=(gradients,), lowering=_opaque_kernel)
    return facts


class Operator(NamedTuple):
    func: Any
    bound: tuple[tuple[str, Any], ...]
    """Its arguments by name, with a `Hole` for each input."""
    returned: tuple[bool, ...] = ()
    """For several results, which of them are tensors, and so are outputs of the node."""
    built_in: bool = False
    """Whether one of PyTorch's own derivative formulas called it."""

    @staticmethod
    def of(
        func: Any, given: Mapping[str, Any], kind: type = Tensor
    ) -> tuple["Operator", list[Any]]:
        """From arguments by name. Its inputs, which it gives too, are those of a `kind`."""
        inputs: list[Any] = []
        bound = tuple([(name, template(x, inputs, kind)) for name, x in given.items()])
        return Operator(func, bound), inputs

    @property
    def name(self) -> str:
        return internals.schema(self.func).name

    @property
    def facts(self) -> Facts:
        return FACTS.of(self.name, self) or _unknown_facts(self.func, self.built_in)

    @property
    def key(self) -> Hashable:
        return self

    def _filled(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return {name: _fill(argument, inputs) for name, argument in self.bound}

    def arguments(self, inputs: Sequence[Any]) -> Mapping[str, Any]:
        return _ByName(internals.schema(self.func).defaults | self._filled(inputs))

    def setting(self, name: str) -> Any:
        """An argument that is not an input."""
        return dict(self.bound).get(name, internals.schema(self.func).defaults.get(name))

    def with_settings(self, **settings: Any) -> "Operator":
        return self._replace(bound=tuple((dict(self.bound) | settings).items()))

    def only(self, wanted: Sequence[bool]) -> "Operator | None":
        if (mask := self.setting("output_mask")) is None:
            return None
        given = iter(wanted)
        mask = tuple(
            [is_output and next(given) for is_output in self.returned or [True] * len(mask)]
        )
        return self.with_settings(output_mask=mask)._replace(returned=mask)

    def positions(self, name: str) -> list[int]:
        """Which of the node's inputs make up the argument `name`."""
        argument = dict(self.bound).get(name)
        items = argument if isinstance(argument, tuple) else [argument]
        return [item.position for item in items if isinstance(item, Hole)]

    def linear_parts(self, count: int) -> Iterator[LinearPart]:
        """An argument of a group that is a Python number, as in `x + 1`, is an offset."""
        every_name = internals.schema(self.func).arguments
        for group in self.facts.linear_in:
            names = [every_name[name] if isinstance(name, int) else str(name) for name in group]
            inputs = tuple(i for name in names for i in self.positions(name))
            settings = {name: self.setting(name) for name in names}
            offsets = [n for n, x in settings.items() if isinstance(x, int | float | complex) and x]
            if inputs:
                linear = self.with_settings(**dict.fromkeys(offsets, 0))
                yield LinearPart(inputs, linear, has_offset=bool(offsets))

    def __call__(self, *inputs: Array, **changes: Any) -> Sequence[Array]:
        results = self.func(**self._filled(inputs) | changes)
        if self.returned:
            return [y for y, wanted in zip(results, self.returned, strict=True) if wanted]
        return tensors_within(results)


def returned(call: LinearCall, results: Sequence[Linear | None]) -> Sequence[Linear | None]:
    """Of all the gradients that a backward kernel can give, those that this call asks for."""
    if len(results) != len(call.op.returned):
        return results
    return [y for y, wanted in zip(results, call.op.returned, strict=True) if wanted]


def call_of(func: Any, args: Any, kwargs: Any, outputs: Sequence[Tensor]) -> AnyCall:
    """A call that the dispatcher has shown, with specs in the places of its tensors."""
    op, inputs = Operator.of(func, internals.schema(func).bound(args, kwargs))
    return Call(op, list(map(_spec, inputs)), list(map(_spec, outputs)))


def _spec(tensor: Tensor) -> Spec:
    return spec_of(tensor.values() if tensor.is_nested else tensor)


@dataclass(frozen=True)
class HostCall(Positional):
    """A tensor method that the dispatcher does not see, such as `.numpy()`."""

    name: str
    facts = UNKNOWN

    def __call__(self, *inputs: Array, **changes: Any) -> Sequence[Array]:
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
            if name:
                path += f".{name}"
            else:
                path += f"/{type(module).__name__}" if path else type(module).__name__
            parent = module
        return path

    @property
    def layer(self) -> str:
        return type(self.modules[0]).__name__ if self.modules else ""
