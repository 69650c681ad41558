"""Checks as assertions: `assert_gradients`, and drop-ins for the frameworks' own checkers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from derivant import _backends
from derivant._backends.compiler import outside_compiler
from derivant._check.api import check_with_options
from derivant._check.findings import KINDS, STRIDED_INPUTS, VMAP_OVER_INPUTS, Mode
from derivant._check.report import Report
from derivant._check.request import CheckRequest, FunctionRaisedError, Options
from derivant._check.run import run_check
from derivant._util.arguments import require_callable, require_flags, whole_number
from derivant._util.errors import BadValueError, DerivantError

_ALWAYS_TESTED = frozenset({"determinism", "linearity", "modes"})
"""The properties for which the drop-ins have no flag."""
_JAX_MODES = {"rev": Mode.REVERSE, "fwd": Mode.FORWARD, "lin": Mode.FORWARD}


class GradientError(DerivantError, AssertionError):
    """A check did not give "correct"."""


@outside_compiler
def assert_gradients(
    f: Callable[..., Any], *args: Any, allow: Collection[str] = (), **options: Any
) -> Report:
    """Run `dv.check(f, *args, **options)`, and raise `AssertionError` unless it is "correct".

    Args:
        allow: Kinds of finding that are intended, such as `{"cut"}` for a `detach`. The rest of
            the derivative still has to be shown correct.
    """
    __tracebackhide__ = True
    call = "assert_gradients"
    allowed = {allow} if isinstance(allow, str) else set(allow or ())
    known = [kind for kind in KINDS if kind != "undecided"]
    for kind in allowed - set(known):
        problem = f"allow holds {kind!r}, which is not a kind of finding that can be allowed"
        raise BadValueError._at(call, problem, f"choose among {', '.join(known)}.")
    report = check_with_options(call, f, args, options)
    if objection := report._objection(allowed):
        raise GradientError(objection)
    return report


@outside_compiler
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Stands in for `torch.autograd.gradcheck`, and raises its `GradcheckError`.

    Steps and methods are chosen automatically, so `eps` and `fast_mode` have no effect, and dtypes
    are always checked. `atol`, `rtol` and `nondet_tol`, if given, excuse gaps up to that size.
    """
    __tracebackhide__ = True
    require_flags(
        "gradcheck",
        raise_exception=raise_exception,
        check_undefined_grad=check_undefined_grad,
        check_grad_dtypes=check_grad_dtypes,
        check_batched_grad=check_batched_grad,
        check_batched_forward_grad=check_batched_forward_grad,
        check_forward_ad=check_forward_ad,
        check_backward_ad=check_backward_ad,
        fast_mode=fast_mode,
    )
    require_flags("gradcheck", allow_none=True, masked=masked)
    if not (check_forward_ad or check_backward_ad):
        raise _checks_nothing("gradcheck", "check_forward_ad or check_backward_ad")
    if check_batched_grad and not check_backward_ad:
        raise _checks_nothing("gradcheck", "check_backward_ad, for check_batched_grad")
    if check_batched_forward_grad and not check_forward_ad:
        raise _checks_nothing("gradcheck", "check_forward_ad, for check_batched_forward_grad")
    flags = {
        "undefined": check_undefined_grad,
        "vmap": check_batched_grad,
        "forward vmap": check_batched_forward_grad,
    }
    options = Options(
        "gradcheck",
        modes=_modes(check_backward_ad, check_forward_ad),
        properties=_properties(flags),
        atol=atol or 0.0,
        rtol=rtol or 0.0,
        nondet_tol=nondet_tol,
        masked=bool(masked),
    )
    return _torch_verdict(func, inputs, options, raise_exception)


@outside_compiler
def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """Stands in for `torch.autograd.gradgradcheck`. Like it, it checks the second order only."""
    __tracebackhide__ = True
    require_flags(
        "gradgradcheck",
        gen_non_contig_grad_outputs=gen_non_contig_grad_outputs,
        raise_exception=raise_exception,
        check_undefined_grad=check_undefined_grad,
        check_grad_dtypes=check_grad_dtypes,
        check_batched_grad=check_batched_grad,
        check_fwd_over_rev=check_fwd_over_rev,
        check_rev_over_rev=check_rev_over_rev,
        fast_mode=fast_mode,
    )
    require_flags("gradgradcheck", allow_none=True, masked=masked)
    if not (check_fwd_over_rev or check_rev_over_rev):
        raise _checks_nothing("gradgradcheck", "check_fwd_over_rev or check_rev_over_rev")
    if check_undefined_grad and not check_rev_over_rev:
        raise _checks_nothing("gradgradcheck", "check_rev_over_rev, for check_undefined_grad")
    if check_batched_grad and not check_rev_over_rev:
        raise _checks_nothing("gradgradcheck", "check_rev_over_rev, for check_batched_grad")
    flags = {
        "undefined": check_undefined_grad,
        "vmap": check_batched_grad,
        "strides": gen_non_contig_grad_outputs,
    }
    options = Options(
        "gradgradcheck",
        orders=range(2, 3),
        modes=_modes(check_rev_over_rev, check_fwd_over_rev),
        inner_modes=(Mode.REVERSE,),
        properties=_properties(flags),
        atol=atol or 0.0,
        rtol=rtol or 0.0,
        nondet_tol=nondet_tol,
        masked=bool(masked),
        cotangents=None if grad_outputs is None else _as_tuple(grad_outputs),
    )
    return _torch_verdict(func, inputs, options, raise_exception)


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Collection[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Stands in for `jax.test_util.check_grads`, and raises `AssertionError`.

    `eps` has no effect. `atol` and `rtol`, if given, excuse gaps up to that size. The mode "lin"
    is checked as "fwd".
    """
    __tracebackhide__ = True
    call = "check_grads"
    names = [modes] if isinstance(modes, str) else list(modes)
    if not names or not set(names) <= set(_JAX_MODES):
        raise BadValueError._at(call, f"modes is {modes!r}", "choose among 'fwd', 'rev' and 'lin'.")
    require_callable(call, {"f": f})
    chosen = tuple(mode for mode in Mode if mode in map(_JAX_MODES.get, names))
    options = Options(
        call,
        orders=range(1, whole_number(call, "order", order, least=1) + 1),
        modes=chosen,
        inner_modes=chosen,
        properties=_ALWAYS_TESTED,
        atol=_tolerance(atol),
        rtol=_tolerance(rtol),
    )
    _backends.for_check("jax")  # so that NumPy arguments mean JAX
    report = _run_drop_in(CheckRequest(f, tuple(args), options))
    if report.ok and report._skipped:
        raise next(iter(report._skipped.values()))
    if objection := report._objection(()):
        raise GradientError(objection)


def _tolerance(value: Any) -> float:
    """JAX's may be a dict by dtype."""
    if isinstance(value, dict):
        return float(max(value.values(), default=0))
    return float(value or 0)


def _modes(reverse: bool, forward: bool) -> tuple[Mode, ...]:
    wanted = {Mode.REVERSE: reverse, Mode.FORWARD: forward}
    return tuple(mode for mode in Mode if wanted[mode])


def _properties(flags: dict[str, bool]) -> frozenset[str]:
    return _ALWAYS_TESTED | {name for name, wanted in flags.items() if wanted}


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _checks_nothing(call: str, missing_flags: str) -> GradientError:
    return GradientError._at(call, "these flags would check nothing", f"set {missing_flags}.")


def _run_drop_in(request: CheckRequest) -> Report:
    """If f raises, so does this, with f's own exception, as the frameworks' checkers do."""
    try:
        return run_check(request)
    except FunctionRaisedError as error:
        cause = error.__cause__
    assert cause is not None
    raise cause


@cache
def _gradcheck_error() -> type[Exception]:
    bases = DerivantError, _backends.for_check("torch").failure
    return type("GradcheckError", bases, {"__module__": "derivant.testing"})


def _torch_verdict(func: Callable[..., Any], inputs: Any, options: Options, raising: bool) -> bool:
    __tracebackhide__ = True
    require_callable(options.call, {"func": func})
    args = _as_tuple(inputs)
    positions = tuple(i for i, x in enumerate(args) if getattr(x, "requires_grad", False) is True)
    if not positions:
        problem = "no input is a tensor that requires grad"
        raise BadValueError._at(options.call, problem, "call .requires_grad_() on those to check.")
    report = _run_drop_in(
        CheckRequest(func, args, replace(options, tracked_outputs_only=True), positions)
    )
    objection = report._objection(())
    if report.verdict != "wrong":
        for name, error in report._skipped.items():
            if name in (VMAP_OVER_INPUTS, STRIDED_INPUTS):
                continue
            if "vmap" not in name:
                raise error  # the mode that was asked for does not exist
            objection = objection or f"{name} raises {error}"
    if objection and raising:
        raise _gradcheck_error()(objection)
    return not objection
