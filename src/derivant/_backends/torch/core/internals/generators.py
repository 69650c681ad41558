"""Giving one thread copies of PyTorch's default generators.

Saving and restoring the real ones would make other threads' draws repeat. Random operators get a
kernel under a dispatch key that PyTorch leaves unused, and that only this thread switches on.
Unlike a dispatch mode, that reaches inside other operators, and changes nothing else.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from derivant._util.override import Override, module_class
from derivant._util.settings import process_wide

_KEY = "TESTING_ONLY_GenericMode"
"""Not `CustomRNGKeyId`, which counts as a device, and so would divert composite kernels."""
_CPU = torch.device("cpu")
SAMPLERS = (
    *("uniform_", "normal_", "normal", "bernoulli_", "bernoulli", "random_", "exponential_"),
    *("geometric_", "cauchy_", "log_normal_", "multinomial", "poisson", "binomial", "randperm"),
    *("_standard_gamma", "_sample_dirichlet", "rrelu_with_noise", "rrelu_with_noise_"),
    "_fused_dropout",
)
"""Every other operator that takes a generator is written in terms of these."""
_FUSED = (
    *(f"_scaled_dot_product_{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")),
    *(f"_{kernel}_attention_forward" for kernel in ("flash", "efficient", "cudnn")),
)
"""These take no generator for their dropout."""


@cache
def _key() -> Any:
    return torch._C._parse_dispatch_key(_KEY)


def _real(device: torch.device, name: str) -> Callable[..., Any]:
    """A function of the device's own module, such as `torch.cuda`, past our override."""
    return vars(torch.get_device_module(device))[name]


def _indexed(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return _CPU
    if device.index is None:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


class _Copies:
    """Each is made when it is first used, from the enclosing copies or else the real generator."""

    def __init__(self, outer: "_Copies | None") -> None:
        self._outer, self._generators = outer, dict[torch.device, torch.Generator]()
        self._seed: int | None = None

    def of(self, device: torch.device) -> torch.Generator:
        if (device := _indexed(device)) not in self._generators:
            generator = torch.Generator(device)
            if device != _CPU and self._seed is not None:
                generator.manual_seed(self._seed)
            elif self._outer is not None:
                generator.set_state(self._outer.of(device).get_state())
            elif device == _CPU:
                generator.set_state(torch.default_generator.get_state())
            else:
                generator.set_state(_real(device, "get_rng_state")(device))
            self._generators[device] = generator
        return self._generators[device]

    def _on_accelerator(self, device: Any) -> torch.Generator:
        if not isinstance(device, str | torch.device):
            device = torch.device(str(torch.accelerator.current_accelerator()), device)
        return self.of(torch.device(device))

    # These four stand in for the functions of an accelerator's module.

    def get_rng_state(self, device: Any = None) -> Tensor:
        return self._on_accelerator(device).get_state()

    def set_rng_state(self, new_state: Tensor, device: Any = None) -> None:
        self._on_accelerator(device).set_state(new_state)

    def manual_seed_all(self, seed: int) -> None:
        self._seed = int(seed)
        self._generators = {key: x for key, x in self._generators.items() if key == _CPU}

    manual_seed = manual_seed_all


class _PrivateGenerators(threading.local):
    copies: _Copies | None = None


_thread = _PrivateGenerators()


class Deferring:
    """A dispatch mode that must not see the copies, since a trace would keep them.

    They are put in when it runs the operator, which it has to do inside `below_mode`.
    """


def below_mode() -> AbstractContextManager[Any]:
    """PyTorch switches our key off inside a dispatch mode."""
    if _thread.copies is None:
        return nullcontext()
    return torch._C._SetExcludeDispatchKeyGuard(_key(), False)


def _device_of(given: dict[str, Any]) -> torch.device:
    devices = (x.device for x in given.values() if isinstance(x, Tensor))
    return given.get("device") or next(devices, _CPU)


def is_default(generator: Any) -> bool:
    """The dispatcher wraps a generator anew each time, so identity does not tell."""
    default: Any = torch.default_generator
    return generator is None or generator._cdata == default._cdata


def _kernel(body: Callable[..., Any], op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """`body` gets the arguments by name, this thread's generator, and the operator itself."""
    with torch._C.DisableTorchFunction():
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        run, device = partial(op.redispatch, keys.remove(_key())), _device_of(given)
        deferred = any(isinstance(mode, Deferring) for mode in _get_current_dispatch_mode_stack())
        if _thread.copies is None or deferred or device.type == "meta":
            return run(**given)
        return body(run, given, _thread.copies, device)


def _sample(run: Any, given: dict[str, Any], copies: _Copies, device: torch.device) -> Any:
    if is_default(given.get("generator")):
        given["generator"] = copies.of(device)
    return run(**given)


def _dropout(run: Any, given: dict[str, Any], copies: _Copies, device: torch.device) -> Any:
    """An accelerator's fused kernel takes no generator."""
    if device.type == "cpu" or given["train"] is False:
        return run(**given)
    x, kept = given["input"], 1 - given["p"]
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(kept)
    return (x * mask).mul_(1 / kept if kept else 0), mask


def _attend(run: Any, given: dict[str, Any], copies: _Copies, device: torch.device) -> Any:
    """With dropout, the real generator holds the copy's state while the kernel is launched."""
    if device.type == "cpu" or not given.get("dropout_p"):
        return run(**given)
    read, write = _real(device, "get_rng_state"), _real(device, "set_rng_state")
    copy, before = copies.of(device), read(device)
    try:
        write(copy.get_state(), device)
        result = run(**given)
        copy.set_state(read(device))
        return result
    finally:
        write(before, device)


@cache
def _libraries() -> tuple[Any, Any]:
    """Registrations last as long as these objects."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    # Operators such as `cond` dispatch in Python, where each has its own list of keys to pass by.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_key())
    for higher_order in list(torch._ops._higher_order_ops.values()):
        higher_order.fallthrough(_key())
    bodies = dict.fromkeys(SAMPLERS, _sample) | dict.fromkeys(_FUSED, _attend)
    for name, body in (bodies | {"native_dropout": _dropout}).items():
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            takes_generator = any(a.name == "generator" for a in op._schema.arguments)
            if takes_generator if body is _sample else op is packet.default:
                aten.impl(op, partial(_kernel, body, op), _KEY, with_keyset=True)
    return others, aten


class _DefaultGenerator:
    """What `torch.manual_seed` and `torch.set_rng_state`, and so checkpoints, act on."""

    def __getattr__(self, name: str) -> Any:
        copies = _thread.copies
        return getattr(torch.default_generator if copies is None else copies.of(_CPU), name)


_SHOWS_REAL_GENERATOR = module_class(
    {"default_generator": property(lambda _: torch.default_generator)}
)
"""For `torch.random`, so that only its own functions meet the stand-in."""


@process_wide
@contextmanager
def _installed() -> Iterator[None]:
    _libraries()
    module: Any = torch.random
    real, real_class = module.default_generator, type(module)
    try:
        module.__class__ = _SHOWS_REAL_GENERATOR
        vars(module)["default_generator"] = _DefaultGenerator()
        yield
    finally:
        vars(module)["default_generator"], module.__class__ = real, real_class


@cache
def _state_functions(accelerator: torch.device) -> Override:
    module = torch.get_device_module(accelerator)
    names = "get_rng_state", "set_rng_state", "manual_seed", "manual_seed_all"
    return Override(module, *(name for name in names if hasattr(module, name)))


def _redirect(module: Any, name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    """`f` may keep the function, so it looks for the copies when it is called."""

    def call(*args: Any, **kwargs: Any) -> Any:
        copies = _thread.copies
        return (real if copies is None else getattr(copies, name))(*args, **kwargs)

    return call


@contextmanager
def private_draws() -> Iterator[None]:
    """This thread draws what it would have drawn, but no generator moves."""
    with ExitStack() as stack:
        stack.enter_context(_installed())
        if (accelerator := torch.accelerator.current_accelerator()) is not None:
            stack.enter_context(_state_functions(accelerator).reading(_redirect))
        stack.callback(setattr, _thread, "copies", _thread.copies)
        _thread.copies = _Copies(_thread.copies)
        stack.enter_context(torch._C._IncludeDispatchKeyGuard(_key()))
        yield


def _generator(source: Any) -> Any:
    """The generator itself, or the one in use for a device. `None` for an accelerator's own."""
    if not isinstance(source, torch.device):
        if not is_default(source):
            return source
        source = _CPU
    if _thread.copies is not None:
        return _thread.copies.of(source)
    return torch.default_generator if source.type == "cpu" else None


def state_of(source: Any) -> Tensor:
    """Of a generator, or of the default one of a device."""
    generator = _generator(source)
    return _real(source, "get_rng_state")(source) if generator is None else generator.get_state()


def set_state(source: Any, state: Tensor) -> None:
    """Only inside `private_draws`."""
    _generator(source).set_state(state)
