"""From the user's call to a subject: which framework, and which inputs are differentiated."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from derivant import _backends
from derivant._backends import numpy_check
from derivant._backends.check import CheckBackend, Setting
from derivant._check import given
from derivant._check.arguments import Arguments, Results, Variable, variable
from derivant._check.options import Options
from derivant._check.subject import Subject
from derivant._ir.specs import Array
from derivant._util.arguments import argument_names
from derivant._util.errors import BadTypeError, BadValueError, DerivantError
from derivant._util.randomness import Randomness
from derivant._util.reachable import reachable
from derivant._util.text import described


class RaisedError(BadValueError):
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


def subject_of(request: CheckRequest) -> tuple[Subject, list[str]]:
    """Also gives notes for the report."""
    errors: list[DerivantError] = []
    for calculus, scalars in _attempts(request):
        try:
            with np.errstate(all="ignore"):
                return _Builder(request, calculus, scalars).subject()
        except DerivantError as error:
            errors.append(error)
    if not request.has_rules and not _backends.owners(request.args) and _is_numpy(request):
        raise BadTypeError._at(
            request.options.call,
            "f computes with NumPy or Python numbers, which have no derivative to check",
            "pass the derivative as vjp= or jvp=, or write f in JAX or PyTorch.",
        )
    if not errors:
        _backends.candidates(request.args, request.options.call, "the arguments")
        return subject_of(request)
    raise next((error for error in errors if not isinstance(error, RaisedError)), errors[0])


def _attempts(request: CheckRequest) -> Iterator[tuple[CheckBackend, bool]]:
    """Each framework that f may be written in, and whether Python floats are differentiated."""
    owners = _backends.owners(request.args)
    if len(owners) > 1:
        problem = "the arguments hold both JAX arrays and PyTorch tensors"
        raise _backends.mixed(request.options.call, problem)
    if not owners and request.has_rules:
        yield numpy_check.BACKEND, True
    for backend in owners or _backends.imported():
        calculus = _backends.for_check(backend.name)
        floats = any(
            type(leaf) in (float, complex) for leaf in calculus.core.flatten(request.args)[0]
        )
        expected = calculus.differentiates_scalars or not owners or request.positions is not None
        yield calculus, expected
        if expected and floats and request.positions is None:
            yield calculus, False  # it may be a static argument


def _is_numpy(request: CheckRequest) -> bool:
    with suppress(DerivantError):
        builder = _Builder(request, numpy_check.BACKEND, True)
        return bool(
            builder.arguments.variables and builder.survey(request.f, "f").results.positions
        )
    return False


class _Surveyed(NamedTuple):
    f: Callable[..., Any]
    setting: Setting
    randomness: Randomness
    results: Results


class _Builder:
    def __init__(self, request: CheckRequest, calculus: CheckBackend, scalars: bool) -> None:
        self._request, self._calculus, self._call = request, calculus, request.options.call
        self._notes: list[str] = []
        alone = not _backends.owners(request.args)

        def chosen(argument: int, leaf: Any) -> bool:
            if request.positions is not None:
                return argument in request.positions or any(leaf is t for t in request.targets)
            if type(leaf) in (float, complex):
                return scalars
            return calculus.core.owns(leaf) or alone or calculus.differentiates_scalars

        names = argument_names(request.f, len(request.args))
        self.arguments = Arguments(
            calculus, self._call, request.args, names, chosen, masked=request.options.masked
        )

    def survey(self, f: Callable[..., Any], label: str) -> _Surveyed:
        request, arguments = self._request, self.arguments
        roots = {label: f, **dict(zip(arguments.names, request.args, strict=True))}
        objects = reachable(roots | {"vjp": request.vjp, "jvp": request.jvp})
        setting, randomness = self._calculus.setting(objects), Randomness(list(objects.values()))
        seen: list[Results] = []

        def function(arrays: Sequence[Array]) -> Sequence[Array]:
            value = f(*arguments.build(arrays))
            seen[:] = seen or [Results(self._calculus, self._call, value)]
            return seen[0].arrays(value)

        survey = randomness.replaying(lambda arrays: setting.survey(function, arrays))
        for _ in range(2):  # the second tells what f closes over from what it makes
            try:
                survey([v.values for v in arguments.variables])
            except DerivantError:
                raise
            except Exception as error:
                raise RaisedError._at(
                    self._call,
                    f"{label} raised {described(error)}",
                    f"make {label}(*args) run; its traceback is above. If an argument must not "
                    "be differentiated, name the others in wrt=.",
                ) from error
        return _Surveyed(f, setting, randomness, seen[0])

    def subject(self) -> tuple[Subject, list[str]]:
        request, calculus, arguments = self._request, self._calculus, self.arguments
        main = self.survey(request.f, "f")
        dropped = self._require_outputs(main)
        trusted = request.reference and self.survey(request.reference, "reference")
        variables = [*arguments.variables, *self._parameters(main, trusted)]
        self._require_inputs(variables)
        subject = replace(
            self._bound(main, variables),
            rules=given.rules(calculus, arguments, main.results, request.vjp, request.jvp),
        )
        if request.project:
            subject = replace(
                subject, project=given.projection(calculus, self._call, arguments, request.project)
            )
        if trusted:
            trusted.results.drop(dropped)
            shapes = [[spec.shape for spec in side.results.specs] for side in (main, trusted)]
            if shapes[0] != shapes[1]:
                problem = f"f returns arrays of shapes {shapes[0]}, and reference {shapes[1]}"
                raise BadValueError._at(self._call, problem, "make both return the same.")
            reference = replace(self._bound(trusted, variables), project=subject.project)
            subject = replace(subject, reference=reference)
        return subject, [*self._notes, *main.setting.notes]

    def _bound(self, surveyed: _Surveyed, variables: Sequence[Variable]) -> Subject:
        f, setting, randomness, results = surveyed
        arguments, count = self.arguments, len(self.arguments.variables)
        # An argument that is also a parameter which f closes over is one input.
        closed = {id(x) for _, x in setting.parameters}
        originals = [
            v.original if v.argument is None or id(v.original) in closed else None
            for v in variables
        ]

        def function(arrays: Sequence[Array]) -> Sequence[Array]:
            setting.bind(originals, arrays)
            return setting.stand_ins(results.arrays(f(*arguments.build(arrays[:count]))))

        inputs, names = [v.values for v in variables], [v.name for v in variables]
        return Subject(
            self._calculus,
            setting,
            randomness,
            function,
            inputs,
            names,
            results.names,
            results.specs,
        )

    def _parameters(self, main: _Surveyed, trusted: _Surveyed | None) -> list[Variable]:
        request, setting = self._request, main.setting
        taken = {id(v.original) for v in self.arguments.variables}
        found = [] if request.positions is not None or request.has_rules else [*setting.parameters]
        for target in request.targets:
            found += [] if id(target) in taken else self._resolved(setting, target)
        if trusted and request.positions is None:
            shared = {id(x) for _, x in trusted.setting.parameters}
            if missing := [name for name, x in found if id(x) not in shared]:
                self._notes.append(f"not tested, as the reference lacks them: {', '.join(missing)}")
            found = [(name, x) for name, x in found if id(x) in shared]
        distinct = {id(x): (name, x) for name, x in found if id(x) not in taken}
        return [variable(self._calculus, self._call, *pair) for pair in distinct.values()]

    def _resolved(self, setting: Setting, target: Any) -> Sequence[tuple[str, Array]]:
        resolved, kind = setting.resolve(target), type(target).__name__
        if resolved is None or self._request.has_rules:
            raise BadTypeError._at(
                self._call,
                f"wrt holds a {kind}" + " beside vjp= or jvp=" * self._request.has_rules,
                "give argument positions, or PyTorch modules and tensors that f closes over.",
            )
        if not resolved:
            problem = f"wrt holds a {kind}, but f reads no floating, trainable tensor of it"
            raise BadValueError._at(self._call, problem, "name one that f uses.")
        return resolved

    def _require_outputs(self, main: _Surveyed) -> set[int]:
        results, setting = main.results, main.setting
        if not any(spec.size for spec in results.specs):
            found = "no floating array with any entry" if results.has_arrays else "no array"
            raise BadTypeError._at(
                self._call,
                f"f returned a {results.kind} that holds {found} of {self._calculus.core.name}",
                "return a floating array, or a pytree of them, computed in the framework.",
            )
        tracked_only = self._request.options.tracked_outputs_only
        dropped = setting.untracked if tracked_only else setting.undifferentiable
        kept = [spec for i, spec in enumerate(results.specs) if i not in dropped]
        if self._request.has_rules or not dropped or not any(spec.size for spec in kept):
            return set()
        self._notes.append(f"not differentiable, so left out: {', '.join(results.drop(dropped))}")
        return dropped

    def _require_inputs(self, variables: Sequence[Variable]) -> None:
        for position in self._request.positions or ():
            if not any(v.argument == position for v in variables):
                name = self.arguments.names[position]
                problem = f"wrt names argument {position} ({name}), which holds no floating array"
                raise BadTypeError._at(self._call, problem, "name a floating argument.")
        if not any(self._calculus.core.spec(v.values).size for v in variables):
            raise BadTypeError._at(
                self._call,
                "there is nothing to differentiate: no argument holds a floating array with any "
                "entry, and f reaches no trainable parameter",
                "pass floating arrays, as in x * 1.0.",
            )
