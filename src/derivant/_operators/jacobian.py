"""`dv.jacobian`: checks its arguments, and runs and linearises the user's function once."""

from collections.abc import Callable, Sequence
from typing import Any

from derivant import _backends
from derivant._backends.host import is_host_array
from derivant._backends.protocol import Backend
from derivant._errors import BadTypeError, BadValueError, DerivantError
from derivant._graph.specs import Array, is_complex
from derivant._operators.budget import default_budget, parse_budget
from derivant._operators.independence import require_independence
from derivant._operators.layout import Layout, Side
from derivant._operators.matrix import Matrix
from derivant._operators.operator import Jacobian
from derivant._operators.structure import structure_of
from derivant._operators.trees import Leaves, take_apart

_CALL = "dv.jacobian"


def jacobian(
    f: Callable[[Any], Any],
    x: Any,
    *,
    batched: bool = False,
    memory: int | str | None = None,
    has_aux: bool = False,
) -> Jacobian:
    """The Jacobian of `f` at `x`, as an operator. `f` runs once, and no matrix is formed.

    Args:
        f: A JAX or PyTorch function, or module, of one argument. What it closes over is constant.
        x: A real array, or a pytree. Leaves that are not floating point are carried along.
        batched: Whether axis 0 of every floating leaf of `x` and `f(x)` counts independent
            samples. The operator is then the stack of each sample's own Jacobian.
        memory: The most working memory of one call, in bytes or as a string such as "512MB", on
            top of one ordinary gradient and the result. By default an eighth of the device's.
        has_aux: Whether `f` returns a pair, whose second part goes to `J.aux` untouched.

    Raises:
        CoupledBatchError: If `batched` is true and samples depend on each other.
    """
    if not callable(f):
        problem = f"f is a {type(f).__name__}, which cannot be called"
        raise BadTypeError._at(_CALL, problem, "pass the function first: dv.jacobian(f, x).")
    budget = parse_budget(memory, _CALL)
    *others, last = _backends.candidates(x, _CALL, "x")
    # With NumPy arguments, the framework is the first whose arrays f accepts.
    for backend in others:
        try:
            return _linearize(backend, f, x, batched, budget, has_aux)
        except _WrongFrameworkError:
            continue
    try:
        return _linearize(last, f, x, batched, budget, has_aux)
    except _WrongFrameworkError as error:
        problem = f"x is given to {_backends.title(last)}, but f uses {error.args[0]}"
        raise _backends.mixed(_CALL, problem) from error.__cause__


class _WrongFrameworkError(Exception):
    """f belongs to the framework named by the argument."""


def _linearize(
    backend: Backend,
    f: Callable[[Any], Any],
    x: Any,
    batched: bool,
    budget: int | None,
    has_aux: bool,
) -> Jacobian:
    inputs, leaves = take_apart(backend, x, "x")
    _check_inputs(inputs, x)
    batch = _batch_size(inputs, None) if batched else None
    xp = backend.arrays([leaves[position] for position in inputs.positions])
    found: list[Leaves] = []

    def real_function(arrays: Sequence[Array]) -> tuple[list[Array], Any]:
        value, aux = _call(backend, f, inputs.build(arrays, leaves), has_aux)
        outputs, results = take_apart(backend, value, "f(x)", xp)
        _check_outputs(outputs, value)
        if batched:
            _batch_size(outputs, batch)
        found.append(outputs)
        parts = []
        for position, spec in zip(outputs.positions, outputs.specs, strict=True):
            y = results[position]
            parts += [y.real, y.imag] if is_complex(spec.dtype) else [y]
        return parts, (results, aux)

    floating = [leaves[position] for position in inputs.positions]
    linearization = backend.linearize(real_function, floating, _CALL)
    outputs, (results, aux) = found[0], linearization.aux
    layout = Layout(Side(outputs.specs, batched), Side(inputs.specs, batched), batch)
    structure = structure_of(linearization, layout)
    if batched:
        require_independence(structure, linearization, _CALL)
    matrix = Matrix(
        linearization, structure, default_budget(xp.device) if budget is None else budget
    )
    return Jacobian(matrix, outputs, inputs, outputs.tree.unflatten(results), aux)


def _call(backend: Backend, f: Callable[[Any], Any], x: Any, has_aux: bool) -> tuple[Any, Any]:
    try:
        result = f(x)
    except DerivantError:
        raise
    except Exception as error:
        if other := _backends.foreign_framework(error, backend):
            raise _WrongFrameworkError(other) from error
        raise
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        problem = f"has_aux=True, but f returned a {type(result).__name__}, not a pair"
        raise BadTypeError._at(_CALL, problem, "return (value, aux) from f, or leave out has_aux.")
    value, aux = result if has_aux else (result, None)
    owners = _backends.owners(value)
    for owner in owners:
        if owner is not backend:
            raise _WrongFrameworkError(_backends.title(owner))
    if not owners and any(map(is_host_array, backend.flatten(value)[0])):
        raise BadTypeError._at(
            _CALL,
            f"f returned a {type(value).__name__} that holds no {_backends.title(backend)} array",
            "compute the result in the framework: what leaves it has no derivative.",
        )
    return value, aux


def _check_inputs(inputs: Leaves, x: Any) -> None:
    for leaf, spec in enumerate(inputs.specs):
        if is_complex(spec.dtype):
            raise BadTypeError._at(
                _CALL,
                f"{inputs.path(leaf)} is complex ({spec.dtype}), and x has to be real",
                "differentiate with respect to its two parts:\n"
                "    dv.jacobian(lambda p: f(p[0] + 1j * p[1]), (z.real, z.imag))",
            )
    if not inputs.specs:
        fix = "convert it to a floating dtype, as in x * 1.0."
        if hasattr(x, "named_parameters"):
            fix = (
                "for a module's parameters, pass x = dict(model.named_parameters()) and\n"
                "    f = lambda params: torch.func.functional_call(model, params, (inputs,))"
            )
        raise BadTypeError._at(_CALL, f"x has no real floating leaf: it is {_kind(x)}", fix)


def _check_outputs(outputs: Leaves, value: Any) -> None:
    if not outputs.specs:
        problem = f"f(x) has no floating leaf: it is {_kind(value)}"
        raise BadTypeError._at(_CALL, problem, "return a floating array, or a pytree of them.")


def _kind(tree: Any) -> str:
    return (
        f"an array of {tree.dtype}" if hasattr(tree, "dtype") else f"of type {type(tree).__name__}"
    )


def _batch_size(leaves: Leaves, expected: int | None) -> int:
    for leaf, spec in enumerate(leaves.specs):
        if not spec.shape or expected not in (None, spec.shape[0]):
            wanted = "the batch" if expected is None else f"the batch of {expected}"
            raise BadValueError._at(
                _CALL,
                f"batched=True needs {wanted} on axis 0 of every floating leaf, but "
                f"{leaves.path(leaf)} has shape {spec.shape}",
                "keep the batch axis in f's result (wrap a per-sample function in vmap), and "
                "close over what is shared; or leave out batched=True.",
            )
        expected = spec.shape[0]
    assert expected is not None
    return expected
