"""What a check is asked to do, and the way from that request to the function under check."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from derivant import _backends
from derivant._backends import numpy_check
from derivant._backends.check import CheckBackend, Harness, NamedArray
from derivant._check.arguments import (
    Arguments,
    ResultTree,
    Variable,
    as_variable,
    given_projection,
    given_rules,
)
from derivant._check.findings import PROPERTIES, Mode
from derivant._check.problem import CheckedFunction
from derivant._ir.specs import Array
from derivant._util.arguments import argument_names
from derivant._util.errors import BadTypeError, BadValueError, DerivantError
from derivant._util.randomness import Randomness
from derivant._util.reachable import reachable
from derivant._util.text import described


@dataclass(frozen=True)
class Options:
    call: str = "dv.check"
    seed: int = 0
    orders: range = range(1, 2)
    modes: tuple[Mode, ...] = tuple(Mode)
    inner_modes: tuple[Mode, ...] = tuple(Mode)
    """Those of the derivatives that are differentiated again."""
    properties: frozenset[str] = frozenset({*PROPERTIES, "forward vmap"})
    explain: bool = True
    """Whether to find the entry and the operation behind a fault."""

    # Only the drop-ins for the frameworks' checkers set the rest.
    atol: float = 0.0
    rtol: float = 0.0
    nondet_tol: float = 0.0
    masked: bool = True
    """Whether the entries that a sparse input leaves out are constants."""
    tracked_outputs_only: bool = False
    """Whether to leave out the outputs that do not require grad."""
    cotangents: tuple[Any, ...] | None = None
    """Those at which the backward pass is differentiated, in place of random ones."""


class FunctionRaisedError(BadValueError):
    """f raised at the point itself. The cause is its own exception."""


@dataclass(frozen=True)
class CheckRequest:
    f: Callable[..., Any]
    args: tuple[Any, ...]
    options: Options
    positions: tuple[int, ...] | None = None
    """The arguments in `wrt`, if it was given."""
    targets: tuple[Any, ...] = ()
    """The modules and tensors in `wrt`."""
    vjp: Callable[..., Any] | None = None
    jvp: Callable[..., Any] | None = None
    reference: Callable[..., Any] | None = None
    project: Mapping[int, Callable[[Any], Any]] = field(default_factory=dict)

    @property
    def has_rules(self) -> bool:
        return self.vjp is not None or self.jvp is not None


def checked_function(request: CheckRequest) -> tuple[CheckedFunction, list[str]]:
    """The function in the first framework in which it runs, and notes for the report."""
    errors: list[DerivantError] = []
    for backend, scalars in _attempts(request):
        try:
            with np.errstate(all="ignore"):
                return _Builder(request, backend, scalars).build()
        except DerivantError as error:
            errors.append(error)
    if not request.has_rules and not _backends.owners(request.args) and _is_numpy(request):
        raise BadTypeError._at(
            request.options.call,
            "f computes with NumPy or Python numbers, which have no derivative to check",
            "pass the derivative as vjp= or jvp=, or write f in JAX or PyTorch.",
        )
    if not errors:  # no framework is imported yet: load one, or raise
        _backends.candidates(request.args, request.options.call, "the arguments")
        return checked_function(request)
    raise next((error for error in errors if not isinstance(error, FunctionRaisedError)), errors[0])


def _attempts(request: CheckRequest) -> Iterator[tuple[CheckBackend, bool]]:
    """Each framework that f may be written in, and whether Python floats are differentiated."""
    owners = _backends.owners(request.args)
    if len(owners) > 1:
        problem = "the arguments hold both JAX arrays and PyTorch tensors"
        raise _backends.mixed(request.options.call, problem)
    if not owners and request.has_rules:
        yield numpy_check.BACKEND, True
    for framework in owners or _backends.imported():
        backend = _backends.for_check(framework.name)
        leaves = backend.core.flatten(request.args)[0]
        has_floats = any(type(leaf) in (float, complex) for leaf in leaves)
        scalars = backend.differentiates_scalars or not owners or request.positions is not None
        yield backend, scalars
        if scalars and has_floats and request.positions is None:
            yield backend, False  # it may be a static argument


def _is_numpy(request: CheckRequest) -> bool:
    """Whether f takes and returns floating NumPy arrays or Python numbers."""
    try:
        builder = _Builder(request, numpy_check.BACKEND, scalars=True)
        if not builder.arguments.variables:
            return False
        return bool(builder.survey(request.f, "f").results.positions)
    except DerivantError:
        return False


class _Surveyed(NamedTuple):
    """f or the reference, with what its first runs showed."""

    f: Callable[..., Any]
    harness: Harness
    randomness: Randomness
    results: ResultTree


class _Builder:
    def __init__(self, request: CheckRequest, backend: CheckBackend, scalars: bool) -> None:
        self._request, self._backend, self._call = request, backend, request.options.call
        self._notes: list[str] = []
        self._twins: dict[int, Array] = {}
        only_host_arguments = not _backends.owners(request.args)

        def chosen(argument: int, leaf: Any) -> bool:
            if request.positions is not None:
                return argument in request.positions or any(leaf is t for t in request.targets)
            if type(leaf) in (float, complex):
                return scalars
            return backend.core.owns(leaf) or only_host_arguments or backend.differentiates_scalars

        names = argument_names(request.f, len(request.args))
        self.arguments = Arguments(
            backend, self._call, request.args, names, chosen, masked=request.options.masked
        )

    def survey(self, f: Callable[..., Any], label: str) -> _Surveyed:
        request, arguments = self._request, self.arguments
        roots = {label: f, **dict(zip(arguments.names, request.args, strict=True))}
        objects = reachable(roots | {"vjp": request.vjp, "jvp": request.jvp})
        harness = self._backend.harness(self._call, objects)
        randomness = Randomness(list(objects.values()))
        results: ResultTree | None = None

        def function(arrays: Sequence[Array]) -> Sequence[Array]:
            nonlocal results
            value = f(*arguments.build(arrays))
            if results is None:
                results = ResultTree(self._backend, self._call, value)
            return results.arrays(value)

        survey = randomness.replaying(lambda arrays: harness.survey(function, arrays))
        for _ in range(2):  # the second tells what f closes over from what it makes
            try:
                survey([v.values for v in arguments.variables])
            except DerivantError:
                raise
            except Exception as error:  # the user's code
                raise FunctionRaisedError._at(
                    self._call,
                    f"{label} raised {described(error)}",
                    f"make {label}(*args) run. If an argument must not "
                    "be differentiated, name the others in wrt=.",
                ) from error
        assert results is not None
        return _Surveyed(f, harness, randomness, results)

    def build(self) -> tuple[CheckedFunction, list[str]]:
        request, backend, arguments = self._request, self._backend, self.arguments
        main = self.survey(request.f, "f")
        self._require_outputs(main.results)
        dropped = self._drop_constant_outputs(main)
        trusted = request.reference and self.survey(request.reference, "reference")
        variables = [*arguments.variables, *self._parameters(main, trusted)]
        self._require_inputs(variables)
        rules = given_rules(backend, arguments, main.results, request.vjp, request.jvp)
        project = reference = None
        if request.project:
            project = given_projection(backend, self._call, arguments, request.project)
        if trusted:
            trusted.results.drop(dropped)
            self._require_same_shapes(main.results, trusted.results)
            twins = [
                v._replace(original=self._twins.get(id(v.original), v.original)) for v in variables
            ]
            reference = replace(self._flattened(trusted, twins), project=project)
        checked = replace(
            self._flattened(main, variables), rules=rules, project=project, reference=reference
        )
        return checked, [*self._notes, *main.harness.notes]

    def _flattened(self, surveyed: _Surveyed, variables: Sequence[Variable]) -> CheckedFunction:
        """As a function of `variables`: the arguments' leaves, and then the parameters."""
        f, harness, randomness, results = surveyed
        arguments, count = self.arguments, len(self.arguments.variables)
        # An argument that is also a parameter which f closes over is one input.
        closed_over = {id(parameter.array) for parameter in harness.parameters}
        originals = [
            v.original if v.argument is None or id(v.original) in closed_over else None
            for v in variables
        ]

        def primal(arrays: Sequence[Array]) -> Sequence[Array]:
            bound = [
                v.rebuild(x) if v.is_packed and original is not None else x
                for v, original, x in zip(variables, originals, arrays, strict=True)
            ]
            harness.bind(originals, bound)
            return harness.stand_ins(results.arrays(f(*arguments.build(arrays[:count]))))

        return CheckedFunction(
            self._backend,
            harness,
            randomness,
            primal,
            inputs=[v.values for v in variables],
            input_names=[v.name for v in variables],
            output_names=results.names,
            output_specs=results.specs,
            parameters=range(count, len(variables)),
            operations=harness.operations,
        )

    def _parameters(self, main: _Surveyed, trusted: _Surveyed | None) -> list[Variable]:
        """The arrays that f closes over and that are differentiated."""
        request = self._request
        in_arguments = {id(v.original) for v in self.arguments.variables}
        parameters: list[NamedArray] = []
        if request.positions is None and not request.has_rules:
            parameters += main.harness.parameters
        for target in request.targets:
            if id(target) not in in_arguments:
                parameters += self._resolved(main.harness, target)
        if trusted:
            self._twins = self._twins_in(trusted.harness.parameters, parameters)
        if trusted and request.positions is None:
            shared = {id(p.array) for p in trusted.harness.parameters} | self._twins.keys()
            if missing := [p.name for p in parameters if id(p.array) not in shared]:
                self._notes.append(f"not tested, as the reference lacks them: {', '.join(missing)}")
            parameters = [p for p in parameters if id(p.array) in shared]
        distinct = {id(p.array): p for p in parameters if id(p.array) not in in_arguments}
        return [as_variable(self._backend, self._call, p.name, p.array) for p in distinct.values()]

    def _twins_in(
        self, trusted: Sequence[NamedArray], parameters: Sequence[NamedArray]
    ) -> dict[int, Array]:
        """For a reference that is a module of its own: its copy of each parameter, by identity."""
        core, own = self._backend.core, {id(p.array) for p in parameters}
        by_name = {name: array for name, array in trusted if id(array) not in own}
        return {
            id(array): by_name[name]
            for name, array in parameters
            if name in by_name
            and core.spec(array) == core.spec(by_name[name])
            and self._backend.is_dense(array)
            and np.array_equal(core.to_numpy(array), core.to_numpy(by_name[name]))
        }

    def _resolved(self, harness: Harness, target: Any) -> Sequence[NamedArray]:
        resolved, kind = harness.resolve(target), type(target).__name__
        if resolved is None or self._request.has_rules:
            beside = " beside vjp= or jvp=" if self._request.has_rules else ""
            raise BadTypeError._at(
                self._call,
                f"wrt holds a {kind}{beside}",
                "give argument positions, or PyTorch modules and tensors that f closes over.",
            )
        if not resolved:
            problem = f"wrt holds a {kind}, but f reads no floating, trainable tensor of it"
            raise BadValueError._at(self._call, problem, "name one that f uses.")
        return resolved

    def _drop_constant_outputs(self, main: _Surveyed) -> set[int]:
        """Leave out the outputs that have no derivative, unless nothing would remain."""
        results, harness = main.results, main.harness
        tracked_only = self._request.options.tracked_outputs_only
        dropped = harness.untracked if tracked_only else harness.undifferentiable
        kept = [spec for i, spec in enumerate(results.specs) if i not in dropped]
        if self._request.has_rules or not dropped or not any(spec.size for spec in kept):
            return set()
        names = results.drop(dropped)
        self._notes.append(f"not differentiable, so left out: {', '.join(names)}")
        return dropped

    def _require_outputs(self, results: ResultTree) -> None:
        if not any(spec.size for spec in results.specs):
            contents = "no floating array with any entry" if results.has_arrays else "no array"
            raise BadTypeError._at(
                self._call,
                f"f returned a {results.kind} that holds {contents} of {self._backend.core.name}",
                "return a floating array, or a pytree of them, computed in the framework.",
            )

    def _require_same_shapes(self, results: ResultTree, trusted: ResultTree) -> None:
        shapes = [spec.shape for spec in results.specs]
        trusted_shapes = [spec.shape for spec in trusted.specs]
        if shapes != trusted_shapes:
            problem = f"f returns arrays of shapes {shapes}, and reference {trusted_shapes}"
            raise BadValueError._at(self._call, problem, "make both return the same.")

    def _require_inputs(self, variables: Sequence[Variable]) -> None:
        for position in self._request.positions or ():
            if not any(v.argument == position for v in variables):
                name = self.arguments.names[position]
                problem = f"wrt names argument {position} ({name}), which holds no floating array"
                raise BadTypeError._at(self._call, problem, "name a floating argument.")
        if not any(self._backend.core.spec(v.values).size for v in variables):
            raise BadTypeError._at(
                self._call,
                "there is nothing to differentiate: no argument holds a floating array with any "
                "entry, and f reaches no trainable parameter",
                "pass floating arrays, as in x * 1.0.",
            )
