"""`dv.check`, and the validation of its options."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from derivant._backends.compiler import outside_compiler
from derivant._check.report import Report
from derivant._check.request import CheckRequest, Options
from derivant._check.run import run_check
from derivant._util.arguments import (
    argument_position,
    refuse_parameter_generators,
    require_callable,
    split_wrt,
    whole_number,
)
from derivant._util.errors import BadTypeError

_OPTIONS = ("wrt", "order", "vjp", "jvp", "reference", "project", "seed")

Projection = Callable[[Any], Any] | Mapping[int, Callable[[Any], Any]]


@outside_compiler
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
        order: Derivatives are checked up to this order, at most 4, in every nesting of the two
            modes.
        vjp: `vjp(args, cotangent)` gives a gradient per argument, in place of the framework.
        jvp: `jvp(args, tangents)` gives the tangent of the result, in place of the framework.
        reference: A trusted function of the same arguments, to compare with in place of
            differences.
        project: A linear map of one argument's direction onto its constraint, such as
            `lambda v: (v + v.T) / 2`; or a dict of them by argument position.
        seed: Of the random projections.
    """
    options = {"wrt": wrt, "order": order, "vjp": vjp, "jvp": jvp, "reference": reference}
    options |= {"project": project, "seed": seed}
    return check_with_options("dv.check", f, args, options | unknown)


def check_with_options(
    call: str, f: Callable[..., Any], args: Sequence[Any], given: dict[str, Any]
) -> Report:
    """`check`, for any public function `call` that takes its options."""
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
    refuse_parameter_generators(call, "args", args)
    positions, targets = split_wrt(call, given.get("wrt"), len(args))
    project = _projections(call, given.get("project"), len(args))
    return run_check(
        CheckRequest(f, tuple(args), options, positions, targets, project=project, **functions)
    )


def _projections(call: str, project: Any, count: int) -> dict[int, Callable[[Any], Any]]:
    """By argument position. A single function is for all `count` arguments."""
    if project is None:
        return {}
    functions = project if isinstance(project, Mapping) else dict.fromkeys(range(count), project)
    for function in functions.values():
        require_callable(call, {"project": function})
    return {
        argument_position(call, "project", key, count): function
        for key, function in functions.items()
    }
