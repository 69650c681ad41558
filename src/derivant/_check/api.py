"""`dv.check`, and the validation of its options."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from numbers import Integral
from typing import Any

from derivant._check.options import Options
from derivant._check.report import Report
from derivant._check.request import Request, subject_of
from derivant._check.run import run
from derivant._errors import BadTypeError, BadValueError

_OPTIONS = ("wrt", "order", "vjp", "jvp", "reference", "project", "seed")

Projection = Callable[[Any], Any] | Mapping[int, Callable[[Any], Any]]


def check(
    f: Callable[..., Any],
    *args: Any,
    wrt: Any = None,
    order: int = 1,
    vjp: Callable[[tuple[Any, ...], Any], Any] | None = None,
    jvp: Callable[[tuple[Any, ...], tuple[Any, ...]], Any] | None = None,
    reference: Callable[..., Any] | None = None,
    project: Projection | None = None,
    seed: int = 0,
    **unknown: Any,
) -> Report:
    """Whether the derivatives of `f` at `args` are right, and if not, which line is wrong.

    There are no tolerances to set. Arguments, modules and random state are left as they were.

    Args:
        f: A JAX or PyTorch function or module; or, with `vjp` or `jvp`, a NumPy function.
        args: Arrays, pytrees or anything else. Only floating leaves are differentiated.
        wrt: An argument position, a PyTorch module or tensor that `f` closes over, or a tuple of
            these. By default, every floating argument and trainable parameter that `f` reaches.
        order: Derivatives are checked up to this order, in every nesting of the two modes.
        vjp: `vjp(args, cotangent)` gives a gradient per argument, in place of the framework.
        jvp: `jvp(args, tangents)` gives the tangent of the result, in place of the framework.
        reference: A trusted function of the same arguments, to compare with in place of
            differences.
        project: A linear map of one argument's direction onto its constraint, such as
            `lambda v: (v + v.T) / 2`; or a dict of them by argument position.
        seed: Of the random projections.
    """
    options = {"wrt": wrt, "order": order, "vjp": vjp, "jvp": jvp, "reference": reference}
    return checked("dv.check", f, args, options | {"project": project, "seed": seed} | unknown)


def checked(call: str, f: Callable[..., Any], args: Sequence[Any], given: dict[str, Any]) -> Report:
    for name in given.keys() - set(_OPTIONS):
        fix = f"the options are {', '.join(_OPTIONS)}. Give f its keywords by functools.partial."
        if name in ("atol", "rtol", "eps", "tol"):
            fix = "leave it out. Steps and error bars are measured, so there are no tolerances."
        elif close := get_close_matches(name, _OPTIONS, 1):
            fix = f"did you mean {close[0]}?"
        raise BadTypeError._at(call, f"there is no option {name!r}", fix)
    order = whole_number(call, "order", given.get("order", 1), least=1)
    seed = whole_number(call, "seed", given.get("seed", 0), least=0)
    functions = {name: given.get(name) for name in ("vjp", "jvp", "reference")}
    require_callable(call, {"f": f} | {k: v for k, v in functions.items() if v is not None})
    options = Options(call, seed, range(1, order + 1))
    positions, targets = _wrt(call, given.get("wrt"), len(args))
    project = _projections(call, given.get("project"), len(args))
    return answer(
        Request(f, tuple(args), options, positions, targets, project=project, **functions)
    )


def answer(request: Request) -> Report:
    subject, notes = subject_of(request)
    if not subject.calculus.transforms and request.options.orders.stop > 2:
        raise BadValueError._at(
            request.options.call,
            "a NumPy function has no derivative of higher order to check",
            "check the gradient as a function of its own, with its own vjp=.",
        )
    return run(subject, request.options, notes)


def whole_number(call: str, name: str, value: Any, *, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        kind = BadValueError if isinstance(value, Integral) else BadTypeError
        raise kind._at(call, f"{name} is {value!r}", f"give an integer of at least {least}.")
    return int(value)


def require_callable(call: str, functions: Mapping[str, Any]) -> None:
    for name, function in functions.items():
        if not callable(function):
            problem = f"{name} is a {type(function).__name__}, which cannot be called"
            raise BadTypeError._at(call, problem, f"pass a function as {name}.")


def _position(call: str, name: str, position: Any, count: int) -> int:
    if isinstance(position, bool) or not isinstance(position, Integral):
        raise BadTypeError._at(call, f"{name} holds {position!r}", "give argument positions.")
    if not -count <= int(position) < count:
        problem = f"{name} names argument {position}, but f is given {count}"
        raise BadValueError._at(call, problem, "count the arguments from 0.")
    return int(position) % count


def _wrt(call: str, wrt: Any, count: int) -> tuple[tuple[int, ...] | None, tuple[Any, ...]]:
    if wrt is None:
        return None, ()
    items = tuple(wrt) if isinstance(wrt, tuple | list | range) else (wrt,)
    if not items:
        raise BadValueError._at(call, "wrt is empty", "name an input, or leave wrt out.")
    positions = tuple(_position(call, "wrt", x, count) for x in items if isinstance(x, Integral))
    return positions, tuple(x for x in items if not isinstance(x, Integral))


def _projections(call: str, project: Any, count: int) -> dict[int, Callable[[Any], Any]]:
    if project is None:
        return {}
    found = project if isinstance(project, Mapping) else dict.fromkeys(range(count), project)
    for function in found.values():
        require_callable(call, {"project": function})
    return {_position(call, "project", key, count): function for key, function in found.items()}
