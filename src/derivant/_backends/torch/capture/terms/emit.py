"""A listing as one flat `torch.fx` graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from derivant._backends.staging import Flat
from derivant._backends.torch.capture.terms import kernels
from derivant._backends.torch.capture.terms.listing import ListedCall, Listing, Register
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import instances_within, mapped

_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device)


def emit(listing: Listing, *, for_compiler: bool = False) -> tuple[Flat, list[Any]]:
    """A function, and the arguments that it takes before the listing's inputs.

    It gives the results, then the assumptions' tests, then the values to store.
    """
    emitter = _Emitter(listing, for_compiler)
    outputs = [
        *listing.results,
        *(test for test, _ in listing.assumptions),
        *(value for _, value in listing.stores),
    ]
    emitter.graph.output([emitter.nodes[register.number] for register in outputs])
    module = fx.GraphModule(torch.nn.Module(), emitter.graph)
    internals.forget_source(module)
    return module.forward, emitter.bound


class _Emitter:
    def __init__(self, listing: Listing, for_compiler: bool) -> None:
        self.graph, self._for_compiler = fx.Graph(), for_compiler
        self.bound: list[Any] = []
        self._start = self.graph.placeholder("start")
        self.nodes = [self.graph.placeholder(f"x{i}") for i in range(listing.input_count)]
        self.nodes += map(self._bind, listing.constants)
        self._numbers: dict[int, Tensor] = {}
        """Numbers and views of them, by register. They are made once, unless a compiler does."""
        for call in listing.calls:
            self.nodes.append(self._number(call) or self._call(call))
        self.graph.erase_node(self._start)

    def _bind(self, value: Any) -> fx.Node:
        self.bound.append(value)
        with self.graph.inserting_before(self._start):
            return self.graph.placeholder(f"c{len(self.bound)}")

    def _number(self, call: ListedCall) -> fx.Node | None:
        function, args, *_ = call
        if self._for_compiler or not args or instances_within(Register, args[1:]):
            return None
        first = args[0]
        with torch.inference_mode(False):
            if function is kernels.scalar and not isinstance(first, Register):
                tensor = kernels.scalar(*args)
                kernels.NUMBERS[tensor] = first
            elif function == "expand" and first.number in self._numbers:
                tensor = self._numbers[first.number].expand(*args[1:])
                kernels.NUMBERS[tensor] = kernels.NUMBERS[self._numbers[first.number]]
            else:
                return None
        self._numbers[len(self.nodes)] = tensor
        return self._bind(tensor)

    def _argument(self, value: Any) -> Any:
        """What `torch.fx` cannot write as text, such as a generator, is passed in."""
        if isinstance(value, Register):
            return self.nodes[value.number]
        if type(value) in (list, tuple, torch.Size):
            return (list if type(value) is list else tuple)(map(self._argument, value))
        if type(value) in _LITERALS and value == value:
            return value
        if registers := instances_within(Register, value):
            operands = [self.nodes[x.number] for x in registers]
            return self.graph.call_function(_named(partial(_filled, value)), tuple(operands))
        return self._bind(value)

    def _call(self, call: ListedCall) -> fx.Node:
        function, args, kwargs, compiles = call
        given = tuple(map(self._argument, args)), {k: self._argument(x) for k, x in kwargs.items()}
        if isinstance(function, str):
            return self.graph.call_method(function, *given)
        if self._for_compiler and not compiles:
            function = torch.compiler.disable(function)
        elif not self._for_compiler:
            function = internals.callable_of(function)
        return self.graph.call_function(_named(function), *given)


def _filled(container: Any, *values: Any) -> Any:
    given = iter(values)
    return mapped(lambda x: next(given) if isinstance(x, Register) else x, container)


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.fx` refers to a function by its name, which a closure or a partial may lack."""
    named: Any = partial(function)
    named.__name__, named.__module__ = "native", __name__
    return named
