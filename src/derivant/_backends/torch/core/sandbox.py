"""Running a user's function on stand-ins for its tensors, and undoing what it changed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from derivant._backends.torch.core import internals
from derivant._backends.torch.core.calls import (
    mapped,
    name_of,
    overwritten,
    tensors_in,
    tensors_within,
    works_in_place,
)
from derivant._backends.torch.core.internals import functions, hooks
from derivant._backends.torch.core.isolation import isolated, private_draws
from derivant._backends.torch.core.snapshot import Snapshot
from derivant._backends.torch.core.tensors import address, is_plain
from derivant._util.errors import BadStateError


class Names:
    """What modules and tensors are called in reports. Each keeps the first name that it gets."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._named: list[Module | Tensor] = []
        """Kept alive, so that no other object takes their identities."""
        self.roots: list[Module] = []
        """The modules that were named in their own right, and not as a part of another."""

    def add(self, name: str, value: Any) -> None:
        """Name a tensor, or a module and all its parts. Any other value is ignored."""
        if not isinstance(value, Module | Tensor) or value in self:
            return
        parts: list[tuple[str, Module | Tensor]] = [(name, value)]
        if isinstance(value, Module):
            self.roots.append(value)
            parts += value.named_modules(prefix=name)
            parts += value.named_parameters(name)
            parts += value.named_buffers(name)
        for path, part in parts:
            self._names.setdefault(id(part), path)
            self._named.append(part)

    def __contains__(self, value: Module | Tensor) -> bool:
        return id(value) in self._names

    def get(self, value: Module | Tensor, default: str = "") -> str:
        return self._names.get(id(value), default)

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in self._named if isinstance(value, Tensor)]


class Sandbox:
    """What a function reaches: the names of those things, and their state before it first ran.

    Modules and generators are discovered as the function uses them, and restored after each run.
    A tensor that it overwrites needs either a copy as its stand-in, or `snapshot.keep_tensor`.
    """

    def __init__(
        self, call: str, reached: Iterable[tuple[str, Any]], *, restores_modules: bool = True
    ) -> None:
        """`reached` has the values that the function is known to reach, with their names."""
        self._call, self._restores_modules = call, restores_modules
        self._discovering = False
        self.snapshot = Snapshot()
        self.names = Names()
        for name, value in reached:
            self.names.add(name, value)

    @contextmanager
    def entered(self, *, discover: bool = True) -> Iterator[None]:
        """One eager run. Without `discover`, only what earlier runs discovered is restored."""
        follows_calls = discover and self._restores_modules
        with (
            isolated(self._call),  # which first tests the interfaces that the others use
            self._restoring(),
            hooks.around_modules(self._enter_module, self.snapshot.leave_module)
            if follows_calls
            else nullcontext(),
        ):
            self._discovering = discover
            for module in list(self.names.roots):
                self._keep_module(module)
            yield

    @contextmanager
    def entered_for_compiler(self) -> Iterator[None]:
        """One run under `torch.compile`. It hides calls and writes, so all buffers are kept."""
        with private_draws(self._call), self._restoring():
            for module in list(self.names.roots):
                self._keep_module(module)
                for tensor in (*module.parameters(), *module.buffers()):
                    self.refuse_lazy(tensor)
                for buffer in module.buffers():
                    self.snapshot.keep_tensor(buffer)
            yield

    def undoing_writes(self) -> AbstractContextManager[Any]:
        """For a run without stand-ins: keeps each older tensor that it overwrites."""
        return self.before_writes(self.snapshot.keep_tensor)

    def before_writes(self, keep: Callable[[Tensor], None]) -> AbstractContextManager[Any]:
        """`keep` gets each tensor from before the run that an operator is about to overwrite."""
        made: set[int] = set()

        def handle(func: Any, args: Any, kwargs: Any) -> Any:
            for argument in (*args, *kwargs.values()):
                self.keep_generator(argument)
            for tensor in overwritten(func, args, kwargs):
                if is_plain(tensor) and address(tensor) not in made:
                    keep(tensor)
            result = func(*args, **kwargs)
            given = {address(x) for x in tensors_in(args, kwargs) if is_plain(x)}
            made.update({address(y) for y in tensors_within(result) if is_plain(y)} - given)
            return result

        return internals.Operators(handle)

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.snapshot.restore()

    def _keep_module(self, module: Module) -> None:
        if self._restores_modules:
            self.snapshot.keep_module(module)

    def _enter_module(self, module: Module) -> None:
        if self.snapshot.enter_module(module):
            with internals.no_function_modes():
                self.names.add(type(module).__name__, module)

    def keep_generator(self, value: Any) -> None:
        if self._discovering:
            self.snapshot.keep_generator(value)

    def refuse_lazy(self, tensor: Tensor) -> None:
        """A lazy module makes its parameters in its first call, which cannot be undone."""
        if torch.nn.parameter.is_lazy(tensor):
            problem = "a lazy module has no parameters yet"
            raise BadStateError._at(self._call, problem, "run it once first.")


class Replacement(NamedTuple):
    original: Tensor
    stand_in: Tensor


class StandIns(TorchFunctionMode):
    """Replaces tensors wherever PyTorch is given them, for one run in a sandbox."""

    def __init__(self, sandbox: Sandbox, choose: Callable[[Tensor], Tensor]) -> None:
        """`choose` gives the stand-in for a tensor, or the tensor itself if it needs none."""
        super().__init__()
        self._sandbox, self._choose = sandbox, choose
        self.replacements: dict[int, Replacement] = {}
        """By the identity of the original."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self, functions.listening(self._apply_custom):
            yield

    def assign(self, original: Tensor, stand_in: Tensor) -> None:
        self.replacements[id(original)] = Replacement(original, stand_in)

    def replace(self, value: Any) -> Any:
        """What PyTorch is given in place of one argument."""
        if not isinstance(value, Tensor):
            self._sandbox.keep_generator(value)
            return value
        if id(value) not in self.replacements:
            self._sandbox.refuse_lazy(value)
            with internals.no_function_modes():
                stand_in = self._choose(value)
            if stand_in is value:
                return value
            self.assign(value, stand_in)
        return self.replacements[id(value)].stand_in

    def call(self, func: Any, args: Any, kwargs: Any, *, custom: bool) -> Any:
        """Run a function on replaced arguments. `custom` is true for an `autograd.Function`."""
        return func(*args, **kwargs)

    def _apply_custom(
        self, proceed: Callable[..., Any], cls: type, *args: Any, **kwargs: Any
    ) -> Any:
        if args:
            args, kwargs = mapped(self.replace, (args, kwargs))
        return self.call(partial(proceed, cls), args, kwargs, custom=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == internals.SET_HOOKS:
            return func(*args)
        replaced, kwargs = mapped(self.replace, args), mapped(self.replace, kwargs or {})
        result = self.call(func, replaced, kwargs, custom=False)
        if args and result is replaced[0] and works_in_place(name_of(func), kwargs):
            return args[0]  # so that `state += 1` keeps its name bound to the original
        return result
