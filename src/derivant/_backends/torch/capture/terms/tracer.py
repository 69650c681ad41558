"""Running a PyTorch function once, and writing it down as terms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from derivant._backends.explain import recorded_by
from derivant._backends.staging import TraceOptions, UntraceableError
from derivant._backends.torch.capture.terms import kernels, lift, replicas
from derivant._backends.torch.capture.terms.aliases import Aliases, Held, straight_through
from derivant._backends.torch.capture.terms.dependence import require_independent
from derivant._backends.torch.capture.terms.requests import RequestNotes
from derivant._backends.torch.capture.terms.sizes.observer import SizeObserver
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import (
    mapped,
    overwritten,
    resolves_view,
    scalar_indices,
    tensors_within,
)
from derivant._backends.torch.core.internals import functions, hooks
from derivant._backends.torch.core.sandbox import Sandbox
from derivant._backends.torch.core.tensors import address, spec_of
from derivant._backends.torch.ops.table import FACTS
from derivant._ir.specs import is_inexact
from derivant._ir.terms import (
    NativeOp,
    Term,
    aliased,
    called,
    filled,
    in_order,
    mark_line,
    next_id,
)
from derivant._util.errors import BadStateError
from derivant._util.source import calling_line, innermost_file, is_users
from derivant._util.state.reads import CannotKeep
from derivant._util.state.watch import is_reached, pin

aten = torch.ops.aten
_BELOW_AUTOGRAD = ("clone", "expand", "_to_copy")
"""PyTorch resolves a lazy conjugate, or adds a lazy zero, by these, and records no history."""
_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne", "logical_and", "logical_or", "logical_not")
_ABOUT_TYPES = ("is_same", "sym_", "_has", "result_type")
"""These give no tensor, but read no value."""
_MOST_TESTS = 32
"""More are the steps of a solver, which will not come out the same way twice."""
_RAW_STORAGE = "f reads a tensor's raw storage, as `deepcopy` and cuDNN's recurrent layers do"
NO_HOOKS = "write the hook as a torch.autograd.Function, or remove it."


class Tracer:
    def __init__(
        self,
        call: str,
        sandbox: Sandbox,
        arrays: Sequence[Tensor],
        device: torch.device,
        options: TraceOptions,
    ) -> None:
        sizes: SizeObserver | None = options.sizes
        self._line = options.line or (calling_line if options.notes_requests else None)
        self._is_whole = not options.smooth
        """Whether its program is run once for a call, as a derivative's need not be."""
        self._call, self.device, self.sizes = call, device, sizes
        self.aliases = Aliases()
        self.effects: list[Term] = []
        self._sandbox = sandbox
        self._live: set[Term] = set()
        """What a gradient can flow to, and all that has been found to lead there."""
        self._examined: set[Term] = set()
        self._leaves = set(map(id, arrays))
        self._tracked_copies: set[int] = set()
        """The ids of copies that pass gradients on, whether or not they require grad."""
        self._spoilt: dict[Term, UntraceableError] = {}
        """What cannot be computed again outside the custom function that made it."""
        self._inside: tuple[int, set[Held]] | None = None
        """In a custom function: the first term made there, and its arguments."""
        self._trouble: UntraceableError | None = None
        self._refusal: UntraceableError | None = None
        """It stands even if it was caught, since what follows is not what `f` would do."""
        self._tests = 0
        self._is_paused = False
        self._unseen: set[int] = set()
        """The addresses of what was made while it was paused."""
        self._mode = internals.Operators(self._operator, self._higher_order)
        self.notes = RequestNotes(self.aliases, self.read) if options.notes_requests else None
        self.inputs = self.add_inputs(arrays)

    def add_inputs(self, tensors: Sequence[Tensor]) -> list[Term]:
        terms = [Term("input", (), spec_of(x), i) for i, x in enumerate(tensors)]
        for tensor, term in zip(tensors, terms, strict=True):
            self.aliases.define(tensor, term, given=True)
            if tensor.requires_grad:
                self._live.add(term)
        self._examined.update(terms)
        return terms

    def is_hearing(self) -> bool:
        return not self._is_paused and internals.is_on(self._mode)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    @contextmanager
    def installed(self, function_mode: TorchFunctionMode) -> Iterator[None]:
        with (
            recorded_by(self),
            hooks.around_modules(self._enter_module),
            functions.listening(self._apply),
            function_mode,
            self._mode,
        ):
            yield

    def _call_wrapped(self, wrapper: Module, /, *args: Any, **kwargs: Any) -> Any:
        is_first = all(term.attr.run is not wrapper for term in self.effects)
        with self.paused():
            module = replicas.wrapped_module(
                wrapper, args, kwargs, is_first=is_first and self._is_whole
            )
        pin(wrapper, deep=False)
        self.effects.append(kernels.replication(wrapper))
        return module(*args, **kwargs)

    def _enter_module(self, module: Module) -> Callable[..., Any] | None:
        name = type(module).__name__
        if replicas.is_distributed(module):
            return partial(self._call_wrapped, module)
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            raise CannotKeep(f"{name} has no parameters yet", "run it once first", may_pass=True)
        if internals.has_backward_hooks(module):
            self.refuse(f"{name} has a backward hook", NO_HOOKS)
        return None

    def refuse(self, what: str, fix: str | None = None) -> None:
        error = UntraceableError.because(self._call, what, calling_line(), fix)
        if self._inside is None:
            self._refusal = self._refusal or error
            raise error
        self._trouble = self._trouble or error

    def require_sound(self, roots: Sequence[Term]) -> None:
        if self._refusal is not None:
            raise self._refusal
        for term in in_order(roots) if self._unseen else ():
            if (
                term.op == "constant"
                and self.aliases.is_closed_over(term.attr)
                and address(term.attr) in self._unseen
            ):
                why = "an operator reads what it has computed outside the trace"
                raise CannotKeep(why, "give it a larger memory=", may_pass=True)
        for term in in_order(roots) if self._spoilt else ():
            if term in self._spoilt:
                raise self._spoilt[term]

    def _is_live(self, term: Term) -> bool:
        for part in in_order([term], lambda part: part not in self._examined):
            if part not in self._examined:
                self._examined.add(part)
                carries = part.op != "stop" and (part.op == "call" or is_inexact(part.spec.dtype))
                source = part.op == "constant" and part.attr.requires_grad
                if source or (carries and not self._live.isdisjoint(part.args)):
                    self._live.add(part)
        return term in self._live

    def _is_tracked(self, tensor: Tensor, held: Held) -> bool:
        """Autograd passes nothing back through what is detached, or read without grad mode."""
        own = id(tensor) in self._leaves or held.term.op == "constant"
        has_history = tensor.requires_grad and (own or not tensor.is_leaf)
        return torch.is_grad_enabled() and (has_history or id(tensor) in self._tracked_copies)

    def detached(self, tensor: Tensor) -> None:
        self._tracked_copies.discard(id(internals.unwrapped(tensor)))

    def _stopper(self, tensor: Tensor, held: Held) -> Callable[[Term], Term]:
        if self._is_tracked(tensor, held):
            return _unchanged
        if self.notes is not None and torch.is_grad_enabled() and tensor.requires_grad:
            return partial(self._inner_leaf, self.notes, tensor)
        return self._stopped

    def _stopped(self, term: Term) -> Term:
        return Term("stop", [term], term.spec) if self._is_live(term) else term

    def _inner_leaf(self, notes: RequestNotes, tensor: Tensor, term: Term) -> Term:
        """It is live, so that the terms show where a gradient in it is stopped."""
        leaf = notes.leaf(tensor, term, self._stopped(term))
        self._live.add(leaf)
        return leaf

    def _copy_of(self, term: Term) -> Term:
        return aliased(term) if self.notes is not None and self._is_live(term) else term

    def read(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        held = self.aliases.find(tensor)
        term = held.current()
        earlier = self._inside and term.id < self._inside[0] and term.op != "constant"
        if earlier and self._inside and held.base not in self._inside[1]:
            problem = "a custom function reads a computed tensor that is not its argument"
            raise BadStateError._at(self._call, problem, "pass that tensor to apply.")
        return self._stopper(tensor, held)(term)

    def is_argument(self, tensor: Tensor) -> bool:
        return id(tensor) in self._leaves

    def note_gradient(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """A pass of `f`'s own is about to run."""
        targets = [x for x in inputs if self.is_argument(x) or is_reached(x)]
        if not targets or not self._is_whole or internals.in_functorch():
            return
        with internals.no_dispatch_modes():
            roots = [self.aliases.find(y).current() for y in outputs]
            wanted = [self.aliases.find(x).base.first for x in targets]
        sources = [term for term in in_order(roots) if term.op in ("input", "constant")]
        for target in targets:
            outside = (term.attr for term in sources if term.op == "constant")
            require_independent([target], [x for x in outside if x is not target])
        self.effects.append(kernels.independence(wanted, sources))

    def meet(self, tensor: Tensor) -> None:
        with internals.no_dispatch_modes():
            self.aliases.find(internals.unwrapped(tensor))

    def label(self, tensor: Tensor, name: str) -> None:
        held = self.aliases.find(internals.unwrapped(tensor))
        held.term = Term("label", [held.current()], held.term.spec, name)

    def is_fixed(self, tensors: Sequence[Tensor]) -> bool:
        """Whether their values are the same at every call."""
        terms = in_order(self.aliases.find(internals.unwrapped(x)).current() for x in tensors)
        return not any(
            term.op == "input"
            or (term.op == "constant" and self.aliases.is_closed_over(term.attr))
            or (term.op == "call" and (term.attr.effect or term.attr.custom))
            for term in terms
        )

    def subscript(self, table: Tensor, index: Any) -> Tensor:
        """`table[index]`, where PyTorch would read each scalar tensor of the index in Python."""
        items, source = list(index) if isinstance(index, tuple) else [index], table
        for position, axis in scalar_indices(items, table.ndim):
            if not self.is_fixed([items[position]]):
                table = table[(*[slice(None)] * axis, items[position].long()[None])]
                items[position] = 0
        if table is source:
            return table[index]
        for tensor in source, table:  # PyTorch would have given a view, and this is a copy
            held = self.aliases.find(internals.unwrapped(tensor))
            held.base.sealed = "a tensor that shares memory with one indexed by a scalar tensor"
        return table[tuple(items)]

    def _apply(self, proceed: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
        if self._inside is not None or self._is_paused or internals.in_functorch():
            return proceed(cls, *args, **kwargs)
        if self.sizes is not None and self.sizes.follows:
            args, kwargs = self.sizes.uses.unwrapped((args, kwargs), None)
        given = mapped(self.read, (args, kwargs))
        mapped(_pin_object, (args, kwargs))
        bases = {self.aliases.find(x).base for x in tensors_within((args, kwargs))}
        self._inside, self._trouble, effects = (next_id(), bases), None, len(self.effects)
        versions = {base: base.version for base in bases}
        try:
            result = proceed(cls, *args, **kwargs)
        finally:
            self._inside = None
        if any(base.version != version for base, version in versions.items()):
            self.refuse(f"{cls.__name__} overwrites its argument")
        inner = self.effects[effects:]
        del self.effects[effects:]
        problem = f"its backward pass reads what {cls.__name__} drew or wrote"
        error = UntraceableError.because(self._call, problem, calling_line())
        self._spoilt.update(dict.fromkeys(inner, error))
        outputs, since, line = tensors_within(result), next_id(), calling_line()
        traits = {"effect": bool(inner), "custom": True, "forward": False, "views": True}
        op = lift.native(
            cls.__name__,
            functions.real_apply(cls),
            given,
            list(map(spec_of, outputs)),
            tensors_within((args, kwargs)),
            **traits,
        )
        for tensor, term in zip(outputs, self._called(op, given), strict=True):
            mark_line([term], lambda: line, since)
            self.aliases.define(tensor, term, shared=True)
        return result

    def _called(self, native: NativeOp, args: Any) -> list[Term]:
        call, results = called(native, kernels.terms_within(args))
        if native.effect:
            self.effects.append(call)
        return results

    def _terms(
        self,
        func: Any,
        name: str,
        given: Any,
        operands: Sequence[Tensor],
        outputs: Sequence[Tensor],
        **traits: bool,
    ) -> list[Term]:
        """`given` is the call's arguments and keywords, with a term for each of `operands`."""
        args, specs = given[0], list(map(spec_of, outputs))
        if len(specs) == 1 and not traits.get("effect") and func.namespace == "aten":
            # Numbers are made on one device. Autograd's `detach` must be seen through on any.
            is_home = outputs[0].device == self.device or name == "detach"
            plain = outputs[0].layout is torch.strided and is_home
            plain = plain and not resolves_view(name, operands)
            if plain and (term := lift.common(func, given, specs[0])):
                return [self._copy_of(term) if term in args and name != "detach" else term]
        if name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
            func = aten.reshape.default
        return self._called(lift.native(name, func, given, specs, operands, **traits), given)

    def _higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        self.refuse(f"it uses torch's `{func.__name__}`")
        return func(*args, **kwargs)

    def _operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            raise CannotKeep("f exchanges tensors with other processes", "do that outside it")
        if self._is_paused:
            result = func(*args, **kwargs)
            if not internals.schema(func).views and not internals.schema(func).written:
                self._unseen.update(map(address, tensors_within(result)))
            return result
        since, result = next_id(), self._traced(func, args, kwargs)
        if self._line is not None:
            line = self._line()
            made = (self.aliases.find(y).term for y in tensors_within(result))
            mark_line(made, lambda: line, since)
        if self.sizes is not None:
            self.sizes.operator(func, args, kwargs)
        return result

    def _traced(self, func: Any, args: Any, kwargs: Any) -> Any:
        schema, aliases = internals.schema(func), self.aliases
        name, tensors = schema.name, tensors_within((args, kwargs))
        if name == "set" and any(isinstance(x, torch.UntypedStorage) for x in args):
            raise CannotKeep(_RAW_STORAGE, "use `clone`, and keep recurrent layers outside it")
        if name == "lift_fresh" and not aliases.knows(args[0]):
            return self._literal(func(*args))
        for argument in (*args, *kwargs.values()):
            self._sandbox.keep_generator(argument)
        selects = name != "index" or any(x.dtype == torch.bool for x in tensors[1:])
        deciding = tensors[1:] if name in ("index", "masked_select") else tensors
        if torch.Tag.dynamic_output_shape in func.tags and selects and not self.is_fixed(deciding):
            self.refuse(f"the shape of what `{name}` gives depends on values")
        given = mapped(self.read, (args, kwargs))
        if schema.random and FACTS.fixed(name).shape_only:
            given = (filled(0, given[0][0].spec), *given[0][1:]), given[1]
        if written := overwritten(func, args, kwargs):
            return self._write(func, args, kwargs, given, written)
        # Found before the call, since an operator such as `squeeze_` changes the layout.
        helds = list(map(aliases.find, tensors))
        stopper = self._stopper(tensors[0], helds[0]) if schema.views and tensors else None
        result = func(*args, **kwargs)
        outputs = tensors_within(result)
        if not outputs and result is not None:
            if not name.startswith(_ABOUT_TYPES) and not self.is_fixed(tensors):
                self._read_in_python(name, tensors[0], result)
            return result
        if name in _BELOW_AUTOGRAD and self._is_tracked(tensors[0], helds[0]):
            self._tracked_copies.add(id(result))
        if stopper is not None and all(map(aliases.knows, outputs)):
            self._views(func, given, tensors, outputs, helds[0], stopper)
            return result
        if name == "index" and self._takes_all(*args):
            aliases.define(result, self._checked(self._copy_of(given[0][0])))
            return result
        draws = schema.draws(schema.bound(args, kwargs))
        terms = self._terms(func, name, given, tensors, outputs, effect=draws or not outputs)
        for tensor, term in zip(outputs, terms, strict=True):
            aliases.define(tensor, self._checked(term), shared=aliases.knows(tensor))
        return result

    def _read_in_python(self, name: str, tensor: Tensor, value: Any) -> None:
        """A library's test, as of a distribution's arguments or a mask, becomes an assumption."""
        is_test = name == "_local_scalar_dense" and tensor.dtype == torch.bool
        may_assume = self._is_whole and self._inside is None and self._tests < _MOST_TESTS
        if not is_test or not may_assume or is_users(innermost_file()):
            return self.refuse("Python reads a value")
        self._tests += 1
        self.effects.append(kernels.assumption(self.read(tensor), value))

    def _takes_all(self, table: Tensor, indices: Sequence[Tensor | None]) -> bool:
        """Whether it always picks a whole axis in order, as the rows of an identity matrix do."""
        *whole, index = indices
        if index is None or any(x is not None for x in whole) or index.dtype != torch.long:
            return False
        size = table.shape[len(whole)]
        return (
            index.shape == (size,)
            and self.is_fixed([index])
            and torch.equal(index, torch.arange(size, device=index.device))
        )

    def _checked(self, term: Term) -> Term:
        if self._inside is not None and self._trouble is not None:
            term = Term("reshape", [term], term.spec)
            self._spoilt[term] = self._trouble
        return term

    def _literal(self, tensor: Tensor) -> Tensor:
        spec = spec_of(tensor)
        if tensor.ndim or tensor.device != self.device:
            term = Term("constant", (), spec, tensor.clone())
        else:
            term = filled(tensor.item(), spec)
        self.aliases.define(tensor, self._checked(term))
        return tensor

    def _views(
        self, func: Any, given: Any, operands: Any, outputs: Any, parent: Held, stopper: Any
    ) -> None:
        name = internals.schema(func).name
        if name == "as_strided":
            self.aliases.strided(outputs[0], parent.base)
            return
        # Each use is judged instead: autograd saves by `detach`, and a write may bring a gradient.
        is_idle = not operands[0].requires_grad or self.notes is None
        is_idle = is_idle and torch.is_grad_enabled() and not self._is_live(parent.current())
        if name == "detach" or is_idle:
            stopper = _unchanged
        functional = internals.schema(func).functional

        def derive(term: Term) -> list[Term]:
            args = stopper(term), *given[0][1:]
            return self._terms(functional, name, (args, given[1]), operands, outputs, views=True)

        index = None
        if name in ("select", "slice") and len(given[0]) > 1:
            defaults = (None, None, 1)[len(given[0]) - 2 :] if name == "slice" else ()
            index = (*given[0][1:], *defaults)
        for i, (tensor, term) in enumerate(zip(outputs, derive(parent.current()), strict=True)):
            self.aliases.view(tensor, parent, lambda term, i=i: derive(term)[i], term, index)  # type: ignore[misc]

    def _kept_histories(
        self, name: str, written: Sequence[Tensor], helds: Sequence[Held]
    ) -> dict[Held, Term]:
        """The bases that get new values but keep their gradients, each with its present term."""
        histories = {}
        for tensor, held in zip(written, helds, strict=True):
            base, seen = held.base, torch.is_grad_enabled() and tensor.requires_grad
            if seen or not base.tensor.requires_grad or not self._is_live(base.term):
                continue
            # Under `no_grad`, autograd raises if it had saved the old value. A write through
            # `.data` changes what it saved, which terms cannot express.
            if base.given or not tensor.requires_grad:
                problem = f"`{name}` overwrites a tensor without autograd's knowledge"
                raise BadStateError._at(
                    self._call, problem, "work on a detached clone, or write outside f."
                )
            histories[base] = base.term
        return histories

    def _write(self, func: Any, args: Any, kwargs: Any, given: Any, written: list[Tensor]) -> Any:
        schema, helds = internals.schema(func), list(map(self.aliases.find, written))
        operands = tensors_within((args, kwargs))
        outside = [held for held in helds if held.base.given]
        for held in helds:
            if held.base.sealed:
                self.refuse(f"`{schema.name}` overwrites {held.base.sealed}", "work on a clone.")
        histories = self._kept_histories(schema.name, written, helds)
        for held in outside:
            if held.base.term.op == "input" or held.layout != held.base.layout:
                problem = (
                    f"`{schema.name}` overwrites an argument, or part of a tensor from outside"
                )
                raise BadStateError._at(self._call, problem, "work on a clone.")
            self._sandbox.snapshot.keep_tensor(held.tensor)
        result = func(*args, **kwargs)
        fresh = [y for y in tensors_within(result) if not any(y is x for x in written)]
        simple = not outside and schema.written == ("self",) and not fresh and not schema.random
        dtypes = {x.dtype for x in operands if x.is_floating_point()}
        if (
            simple
            and schema.functional is not None
            and len(dtypes) <= 1
            and written[0].dtype in dtypes
            and schema.name not in _COMPARISONS
        ):
            terms = self._terms(schema.functional, schema.name, given, operands, written)
        else:
            effect, returned = bool(outside) or schema.random, tensors_within(result)
            op = lift.overwriting(func, given, operands, written, returned, effect=effect)
            terms = self._called(op, given)
        for held, term in zip(helds, terms, strict=False):
            self.aliases.write(held, self._checked(term))
        for base, before in histories.items():
            base.term = straight_through(before, base.term)
        for held in outside:
            self.effects.append(kernels.store(held.base.first, held.base.term))
        for tensor, term in zip(fresh, terms[len(written) :], strict=True):
            self.aliases.define(tensor, self._checked(term))
        return result


def _unchanged(term: Term) -> Term:
    return term


def _pin_object(argument: Any) -> None:
    """A custom function is applied again to the very objects that it was given."""
    if not isinstance(argument, Tensor | int | float | str | None):
        pin(argument)
