"""Terms as a list of calls of PyTorch, in the order in which they run."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor

from derivant._backends.torch.capture.terms import kernels
from derivant._backends.torch.capture.terms.aliases import IN_PLACE
from derivant._backends.torch.capture.terms.kernels import Arrangement, Invocation
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import mapped, tensors_within
from derivant._backends.torch.ops.operation import Hole
from derivant._backends.torch.ops.table import FACTS
from derivant._ir.functions import PLAIN_FLOATS
from derivant._ir.terms import LEAVES, STORE, Expression, Term

_MOVES = {"reshape": "reshape", "broadcast": "expand", "transpose": "permute"}
_OPERATORS = {facts.common: name for name, facts in FACTS.where(lambda f: f.common).items()}
"""The operator behind each common name. One whose facts vary has that very name."""
_SHARING = (*_MOVES, "stop", "label", "alias", "pick")


@dataclass(frozen=True, slots=True)
class Register:
    """A value: first come the inputs, then the constants, then each call's result."""

    number: int


class ListedCall(NamedTuple):
    function: Callable[..., Any] | str
    """A string names a method of the first argument."""
    args: Sequence[Any]
    kwargs: dict[str, Any]
    compiles: bool = True


class Listing(NamedTuple):
    input_count: int
    constants: Sequence[Tensor]
    calls: Sequence[ListedCall]
    results: Sequence[Register]
    assumptions: Sequence[tuple[Register, bool]]
    """Tests, each with the outcome for which the results are right."""
    stores: Sequence[tuple[Register, Register]]
    """Tensors from outside, each with the value that it gets if the assumptions hold."""
    generators: Sequence[Any]
    """What it draws from: generators, and devices for their default ones."""
    wrappers: Sequence[Any]
    """Each DistributedDataParallel whose module it runs."""
    gradients: Sequence[tuple[Sequence[int], Sequence[int]]]
    """As `if_independent` takes them."""


def listing_of(expression: Expression, device: torch.device, *, separate: bool) -> Listing:
    """If `separate`, no result shares memory with an input, a constant or another result."""
    lister = _Lister(expression, device)
    registers, results, seen = lister.registers, [], set[Term]()
    for term in expression.outputs:
        memory, overlaps = _memory(term)
        shared = separate and (memory.op in LEAVES or overlaps or memory in seen)
        results.append(lister.add("clone", registers[term]) if shared else registers[term])
        seen.add(memory)
    return Listing(
        len(expression.inputs),
        [term.attr for term in lister.constants],
        lister.calls,
        results,
        [(registers[x.args[0]], x.attr.run) for x in _effects(expression, kernels.ASSUME)],
        [(lister.given[x.args[0]], registers[x.args[1]]) for x in _effects(expression, STORE)],
        _generators(expression, device),
        [x.attr.run for x in _effects(expression, kernels.REPLICATE)],
        [
            (numbers[: x.attr.run], numbers[x.attr.run :])
            for x in _effects(expression, kernels.INDEPENDENT)
            for numbers in [[lister.given[arg].number for arg in x.args]]
        ],
    )


def _effects(expression: Expression, name: str) -> list[Term]:
    return [x for x in expression.effects if kernels.is_deferred(x) and x.attr.name == name]


def draws(expression: Expression) -> list[Invocation]:
    """The calls that may draw random numbers."""
    calls = (term.attr for term in expression.effects if not kernels.is_deferred(term))
    return [
        op.run
        for op in calls
        if op.custom
        or (internals.is_operator(op.run.function) and internals.schema(op.run.function).random)
    ]


def _generators(expression: Expression, device: torch.device) -> list[Any]:
    sources: list[Any] = []
    for kernel in draws(expression):
        given = [x for x in (*kernel.args, *kernel.kwargs.values()) if type(x) is torch.Generator]
        sources += [*given, torch.device("cpu"), device]
    return list(dict.fromkeys(sources))


class _Lister:
    def __init__(self, expression: Expression, device: torch.device) -> None:
        terms, self._device = expression.terms, device
        self._uses = Counter(x for term in terms for x in term.args) + Counter(expression.outputs)
        self.constants = expression.constants
        leaves = [*expression.inputs, *self.constants]
        self.given = {term: Register(i) for i, term in enumerate(leaves)}
        self.registers = dict(self.given)
        self.calls: list[ListedCall] = []
        self._results: dict[Term, Sequence[Register] | Register] = {}
        """Of each call: its results, or one register that lists them."""
        # A backward pass needs the values that these had before they were stored to.
        for target in dict.fromkeys(x.args[0] for x in _effects(expression, STORE)):
            self.registers[target] = self.add("clone", self.given[target])
        sums, absorbed = self._scaled_sums(terms)
        for term in terms:
            if term.op == "call":
                if not kernels.is_deferred(term):
                    self._results[term] = self._call(term)
            elif term in sums:
                x, y, alpha = sums[term]
                args = self.registers[x], self.registers[y]
                self.registers[term] = self._append(ListedCall(torch.add, args, {"alpha": alpha}))
            elif term not in self.given and term not in absorbed:
                self.registers[term] = self._operation(term)

    def _scaled_sums(
        self, terms: Sequence[Term]
    ) -> tuple[dict[Term, tuple[Term, Term, float]], set[Term]]:
        """Each x ± c y that one kernel computes with the same rounding; and those products."""
        sums, absorbed = {}, set()
        for term in terms:
            if term.op not in ("add", "sub") or term.spec.dtype not in PLAIN_FLOATS:
                continue
            for x, product in (term.args, term.args[::-1]) if term.op == "add" else (term.args,):
                if product.op == "mul" and self._uses[product] == 1 and term not in sums:
                    c, y = product.args
                    if c.op == "number" and abs(c.attr) in kernels.EXACT_ALPHAS:
                        sums[term] = x, y, c.attr if term.op == "add" else -c.attr
                        absorbed.add(product)
        return sums, absorbed

    def add(self, function: Callable[..., Any] | str, *args: Any) -> Register:
        return self._append(ListedCall(function, args, {}))

    def _append(self, call: ListedCall) -> Register:
        self.calls.append(call)
        return Register(len(self.given) + len(self.calls) - 1)

    def _operation(self, term: Term) -> Register:
        op, dtype = term.op, getattr(torch, term.spec.dtype)
        if op == "pick":
            results = self._results[term.args[0]]
            is_listed = isinstance(results, Register)
            return self.add(getitem, results, term.attr) if is_listed else results[term.attr]  # type: ignore[index]
        args = [self.registers[x] for x in term.args]
        if op in _MOVES:
            return self.add(
                _MOVES[op], args[0], term.attr if op == "transpose" else term.spec.shape
            )
        match op:
            case "number":
                return self.add(kernels.scalar, term.attr, dtype, self._device)
            case "label" | "alias":
                return args[0]
            case "stop":
                return self.add("detach", *args)
            case "saturate":
                return self.add(torch.clamp, *args, torch.finfo(dtype).min, torch.finfo(dtype).max)
            case "power" if term.attr == 2:
                return self.add(torch.mul, *args, *args)
            case "power":
                return self.add(torch.pow, *args, term.attr)
            case "pow" if term.args[1].op == "number":
                return self.add(torch.pow, args[0], term.args[1].attr)
        name = _OPERATORS.get(op, op)
        return self.add(getattr(torch, name, None) or getattr(torch.ops.aten, name).default, *args)

    def _call(self, term: Term) -> Sequence[Register] | Register:
        kernel: Invocation = term.attr.run
        operands = [self.registers[x] for x in term.args]
        for i, arrangement in enumerate(kernel.arrangements):
            operands[i] = self._arranged(operands[i], arrangement)
        for i in kernel.written:
            operands[i] = self.add("clone", operands[i])  # whose layout orders the draws
        args, kwargs = mapped(
            lambda x: operands[x.position] if isinstance(x, Hole) else x,
            (kernel.args, kernel.kwargs),
        )
        function = IN_PLACE[kernel.function] if self._continues(term) else kernel.function
        result = self._append(ListedCall(function, args, kwargs, kernel.compiles))
        if kernel.written:
            listed = self.add(tensors_within, result) if kernel.fresh else None
            others = [self.add(getitem, listed, i) for i in kernel.fresh]
            return [*(operands[i] for i in kernel.written), *others]
        return [result] if kernel.single else self.add(tensors_within, result)

    def _arranged(self, x: Register, arrangement: Arrangement | None) -> Register:
        if arrangement is None:
            return x
        axes, is_complex = arrangement
        x = self.add("resolve_conj", x) if is_complex else x
        if axes is None:
            return x
        if list(axes) == sorted(axes):
            return self.add("contiguous", x)
        inverse = tuple(axes.index(axis) for axis in range(len(axes)))
        return self.add("permute", self.add("contiguous", self.add("permute", x, axes)), inverse)

    def _continues(self, term: Term) -> bool:
        """Whether it writes into the result of another such write, which nothing else reads."""
        if not _is_write(term):
            return False
        base = term.args[0]
        return base.op == "pick" and _is_write(base.args[0]) and self._uses[base] == 1


def _is_write(call: Term) -> bool:
    return not kernels.is_deferred(call) and call.attr.run.function in IN_PLACE


def _memory(term: Term) -> tuple[Term, bool]:
    """The term whose memory it may lie in, and whether its entries may overlap."""
    overlaps = False
    while term.op in _SHARING:
        source = term.args[0]
        if term.op == "pick":
            if not source.attr.views or not source.args:
                break
            source = source.args[0]
        overlaps, term = overlaps or term.op == "broadcast", source
    return term, overlaps
