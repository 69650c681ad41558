"""The user's function and point, checked, as a function from real arrays to real arrays."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

from derivant import _backends
from derivant._backends.core import Backend
from derivant._backends.devices import default_budget
from derivant._backends.distributed import DeviceGroup, ShardingAdapter, agree, announcing
from derivant._backends.numpy_check import is_host_array
from derivant._backends.operators import Linearization, RecordingChangedError
from derivant._ir.specs import Array, is_complex
from derivant._operators.constant_coupling import with_constant_statistics
from derivant._operators.coupling import require_independence
from derivant._operators.layout import Layout, Side
from derivant._operators.matrix import Matrix
from derivant._operators.structure import structure_of
from derivant._operators.trees import Leaves, how_to_pass, refuse_iterators, take_apart
from derivant._util.arguments import parse_budget, require_flags
from derivant._util.errors import BadTypeError, BadValueError, DerivantError

T = TypeVar("T")


class Subject:
    outputs: Leaves
    """Known once it has been called."""

    def __init__(
        self,
        call: str,
        backend: Backend,
        f: Callable[[Any], Any],
        x: Any,
        batched: bool,
        budget: int | None,
        has_aux: bool,
        device_group: DeviceGroup | None,
    ) -> None:
        self.call, self.backend, self._f, self._has_aux = call, backend, f, has_aux
        self.operators = _backends.for_operators(backend.name)
        self.inputs, self._leaves = take_apart(backend, x, "x")
        _check_inputs(self.inputs, x, self._leaves, call)
        self.batch = _batch_size(self.inputs, None, call) if batched else None
        point = [self._leaves[position] for position in self.inputs.positions]
        self.sharding_adapter = self.operators.sharding_adapter(point, self.batch, call)
        self.point = self.sharding_adapter.inward(point)
        if self.point is not point:
            self.inputs = replace(self.inputs, specs=take_apart(backend, self.point, "x")[0].specs)
            self.batch = self.batch and self.inputs.specs[0].shape[0]
        self.xp, self.shared_xp = (
            backend.arrays(self.point),
            backend.arrays(self.point, device_group),
        )
        self.budget_is_given = budget is not None
        self.budget = default_budget(self.shared_xp.device) if budget is None else budget
        if device_group is not None:
            with self.sharding_adapter.inside():
                self.point = device_group.placed(self.point)
            facts = ", ".join(map(str, self.inputs.specs)) + (" as a batch" if batched else "")
            self.budget = agree(
                device_group, call, "x", facts, device_group.digest(self.point), self.budget
            )

    def with_function(self, f: Callable[[Any], Any], point: Sequence[Array]) -> "Subject":
        """With the same options, for a function of ours that takes a list and gives an aux too."""
        other = copy(self)
        other._f, other._has_aux, other.point = f, True, list(point)
        other.inputs, other._leaves = take_apart(self.backend, other.point, "x")
        other.sharding_adapter = ShardingAdapter()
        return other

    def shared(self, linearization: Linearization) -> Linearization:
        """With its chunk loops shared among the devices."""
        alone = self.shared_xp.device.workers == 1
        return linearization if alone else replace(linearization, arrays=self.shared_xp)

    def __call__(self, arrays: Sequence[Array]) -> tuple[list[Array], tuple[list[Any], Any]]:
        """The real and imaginary parts of f(x); and beside them all its leaves, and `aux`."""
        value, aux = self.sharding_adapter.theirs(self._run, arrays)
        self.outputs, leaves = take_apart(
            self.backend, own := self.sharding_adapter.inward(value), "f(x)", self.xp
        )
        _check_outputs(self.outputs, value, self.call)
        if self.batch is not None:
            _batch_size(self.outputs, self.batch, self.call)
        parts = []
        for position, spec in zip(self.outputs.positions, self.outputs.specs, strict=True):
            y = leaves[position]
            parts += [y.real, y.imag] if is_complex(spec.dtype) else [y]
        return parts, (leaves if own is value else self.backend.flatten(value)[0], aux)

    def _run(self, arrays: Sequence[Array]) -> tuple[Any, Any]:
        x = self.inputs.build(arrays, self._leaves)
        return _call(self.backend, self._f, x, self._has_aux, self.call)

    def floating_leaves(self, parts: Sequence[Array]) -> list[Array]:
        """Like those of f(x), from real and imaginary parts."""
        given = iter(parts)
        return [
            next(given) + 1j * next(given) if is_complex(spec.dtype) else next(given)
            for spec in self.outputs.specs
        ]

    def layout(self, outputs: Leaves) -> Layout:
        batched = self.batch is not None
        return Layout(Side(outputs.specs, batched), Side(self.inputs.specs, batched), self.batch)

    def matrix(
        self,
        linearization: Linearization,
        outputs: Leaves,
        symmetric: bool = False,
        *,
        holds_statistics: bool = False,
    ) -> Matrix:
        """Raises if the samples are not independent."""
        structure = structure_of(linearization, self.layout(outputs), symmetric)
        try:
            if holds_statistics:
                structure, linearization = with_constant_statistics(
                    structure, linearization, self.call
                )
            elif self.batch is not None:
                require_independence(structure, linearization, self.call)
        except RecordingChangedError:
            return self.matrix(
                linearization.recorded(), outputs, symmetric, holds_statistics=holds_statistics
            )
        return Matrix(
            linearization, structure, self.budget, self.sharding_adapter, self.budget_is_given
        )


def with_subject(
    use: Callable[[Subject], T],
    call: str,
    f: Any,
    x: Any,
    batched: bool,
    memory: Any,
    has_aux: bool,
    devices: Any,
) -> T:
    if not callable(f):
        problem = f"f is a {type(f).__name__}, which cannot be called"
        raise BadTypeError._at(call, problem, f"pass the function first: {call}(f, x).")
    require_flags(call, batched=batched, has_aux=has_aux)
    refuse_iterators(x, call)
    budget = parse_budget(memory, call)
    for backend in _backends.imported():
        f, x = backend.adapt_models(f, x, batched, call) or (f, x)
    possible = _backends.candidates(x, call, "x")
    *others, last = [b for b in possible if type(devices).__module__.startswith(b.name)] or possible

    def using(backend: Backend) -> T:
        device_group = None
        if devices is not None:
            operators = _backends.for_operators(backend.name)
            device_group = operators.device_group(devices, backend.flatten(x)[0], call)
        with announcing(device_group):
            subject = Subject(call, backend, f, x, batched, budget, has_aux, device_group)
            with subject.sharding_adapter.inside():
                result: Any = use(subject)
            result = subject.sharding_adapter.outward(result)
        if device_group is not None:
            leaves = backend.flatten(result.value)[0]
            digest = device_group.digest(
                [leaves[position] for position in subject.outputs.positions]
            )
            agree(device_group, call, "f(x)", ", ".join(map(str, subject.outputs.specs)), digest)
        return result

    # With NumPy arguments, the framework is the first whose arrays f accepts.
    for backend in others:
        try:
            return using(backend)
        except WrongFrameworkError:
            continue
    try:
        return using(last)
    except WrongFrameworkError as error:
        problem = f"x is given to {_backends.title(last)}, but f uses {error.args[0]}"
        raise _backends.mixed(call, problem) from error.__cause__


class WrongFrameworkError(Exception):
    """f belongs to the framework named by the argument."""


def _call(
    backend: Backend, f: Callable[[Any], Any], x: Any, has_aux: bool, call: str
) -> tuple[Any, Any]:
    try:
        result = f(x)
    except DerivantError:
        raise
    except Exception as error:  # whatever f raises goes on, unless the cause is a mix-up
        if other := _backends.foreign_framework(error, backend):
            raise WrongFrameworkError(other) from error
        raise
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        problem = f"has_aux=True, but f returned a {type(result).__name__}, not a pair"
        raise BadTypeError._at(call, problem, "return (value, aux) from f, or leave out has_aux.")
    value, aux = result if has_aux else (result, None)
    owners = _backends.owners(value)
    for owner in owners:
        if owner is not backend:
            raise WrongFrameworkError(_backends.title(owner))
    if not owners and any(map(is_host_array, backend.flatten(value)[0])):
        raise BadTypeError._at(
            call,
            f"f returned a {type(value).__name__} that holds no {_backends.title(backend)} array",
            "compute the result in the framework: what leaves it has no derivative.",
        )
    return value, aux


def _check_inputs(inputs: Leaves, x: Any, leaves: Sequence[Any], call: str) -> None:
    for leaf, spec in enumerate(inputs.specs):
        if is_complex(spec.dtype):
            raise BadTypeError._at(
                call,
                f"{inputs.path(leaf)} is complex ({spec.dtype}), and x has to be real",
                "differentiate with respect to its two parts:\n"
                f"    {call}(lambda p: f(p[0] + 1j * p[1]), (z.real, z.imag))",
            )
    if not inputs.specs and any(hasattr(leaf, "named_parameters") for leaf in leaves):
        raise BadValueError._at(
            call,
            f"x has no trainable parameter: it is {_kind(x)}",
            "call requires_grad_() on the module, or on the parameters to differentiate in. To "
            f"differentiate in its inputs, pass those as x: {call}(model, inputs).",
        )
    if not inputs.specs:
        fixes = filter(None, map(how_to_pass, leaves))
        fix = next(fixes, "convert it to a floating dtype, as in x * 1.0.")
        raise BadTypeError._at(call, f"x has no real floating leaf: it is {_kind(x)}", fix)


def _check_outputs(outputs: Leaves, value: Any, call: str) -> None:
    if not outputs.specs:
        problem = f"f(x) has no floating leaf: it is {_kind(value)}"
        raise BadTypeError._at(call, problem, "return a floating array, or a pytree of them.")


def _kind(tree: Any) -> str:
    return (
        f"an array of {tree.dtype}" if hasattr(tree, "dtype") else f"of type {type(tree).__name__}"
    )


def _batch_size(leaves: Leaves, expected: int | None, call: str) -> int:
    for leaf, spec in enumerate(leaves.specs):
        if not spec.shape or expected not in (None, spec.shape[0]):
            wanted = "the batch" if expected is None else f"the batch of {expected}"
            raise BadValueError._at(
                call,
                f"batched=True needs {wanted} on axis 0 of every floating leaf, but "
                f"{leaves.path(leaf)} has shape {spec.shape}",
                "keep the batch axis in f's result (wrap a per-sample function in vmap), and "
                "close over what is shared; or leave out batched=True.",
            )
        expected = spec.shape[0]
    assert expected is not None
    return expected
