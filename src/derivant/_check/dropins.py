"""The built-in checkers' interfaces, on top of `dv.check`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from derivant import _backends
from derivant._check.api import answer
from derivant._check.asserting import GradientError
from derivant._check.findings import Mode
from derivant._check.options import Options
from derivant._check.report import Report
from derivant._check.request import CheckRequest, RaisedError
from derivant._util.arguments import require_callable, require_flags, whole_number
from derivant._util.errors import BadValueError, DerivantError

_ALWAYS = frozenset({"determinism", "linearity", "modes"})
_JAX_MODES = {"rev": Mode.REVERSE, "fwd": Mode.FORWARD, "lin": Mode.FORWARD}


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
    _require(
        "gradcheck",
        {
            "check_forward_ad or check_backward_ad": check_forward_ad or check_backward_ad,
            "check_backward_ad, for check_batched_grad": check_backward_ad
            or not check_batched_grad,
            "check_forward_ad, for check_batched_forward_grad": check_forward_ad
            or not check_batched_forward_grad,
        },
    )
    flags = {"undefined": check_undefined_grad, "vmap": check_batched_grad}
    options = Options(
        "gradcheck",
        modes=_modes(check_backward_ad, check_forward_ad),
        properties=_ALWAYS | _chosen(flags | {"forward vmap": check_batched_forward_grad}),
        atol=atol or 0.0,
        rtol=rtol or 0.0,
        jitter=nondet_tol,
        masked=bool(masked),
    )
    return _in_torch(func, inputs, options, raise_exception)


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
    _require(
        "gradgradcheck",
        {
            "check_fwd_over_rev or check_rev_over_rev": check_fwd_over_rev or check_rev_over_rev,
            "check_rev_over_rev, for check_undefined_grad": check_rev_over_rev
            or not check_undefined_grad,
            "check_rev_over_rev, for check_batched_grad": check_rev_over_rev
            or not check_batched_grad,
        },
    )
    flags = {"undefined": check_undefined_grad, "vmap": check_batched_grad}
    options = Options(
        "gradgradcheck",
        orders=range(2, 3),
        modes=_modes(check_rev_over_rev, check_fwd_over_rev),
        inner_modes=(Mode.REVERSE,),
        properties=_ALWAYS | _chosen(flags | {"strides": gen_non_contig_grad_outputs}),
        atol=atol or 0.0,
        rtol=rtol or 0.0,
        jitter=nondet_tol,
        masked=bool(masked),
        cotangents=None if grad_outputs is None else _as_tuple(grad_outputs),
    )
    return _in_torch(func, inputs, options, raise_exception)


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
    call, names = "check_grads", [modes] if isinstance(modes, str) else list(modes)
    if not names or not set(names) <= set(_JAX_MODES):
        raise BadValueError._at(call, f"modes is {modes!r}", "choose among 'fwd', 'rev' and 'lin'.")
    require_callable(call, {"f": f})
    chosen = tuple(mode for mode in Mode if mode in map(_JAX_MODES.get, names))
    options = Options(
        call,
        orders=range(1, whole_number(call, "order", order, least=1) + 1),
        modes=chosen,
        inner_modes=chosen,
        properties=_ALWAYS,
        atol=_tolerance(atol),
        rtol=_tolerance(rtol),
    )
    _backends.for_check("jax")  # so that NumPy arguments mean JAX
    report = _answered(CheckRequest(f, tuple(args), options))
    if report.ok and report._skipped:
        raise next(iter(report._skipped.values()))
    if objection := report._objection(()):
        raise GradientError(objection)


def _tolerance(value: Any) -> float:
    """JAX's may be a dict by dtype."""
    return float(max(value.values(), default=0) if isinstance(value, dict) else value or 0)


def _modes(reverse: bool, forward: bool) -> tuple[Mode, ...]:
    return (Mode.REVERSE,) * bool(reverse) + (Mode.FORWARD,) * bool(forward)


def _chosen(flags: dict[str, bool]) -> set[str]:
    return {name for name, wanted in flags.items() if wanted}


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _require(call: str, conditions: dict[str, bool]) -> None:
    for flags, holds in conditions.items():
        if not holds:
            raise GradientError._at(call, "these flags would check nothing", f"set {flags}.")


def _answered(request: CheckRequest) -> Report:
    """With the exception of a function that raises as it was, for callers who catch it."""
    try:
        return answer(request)
    except RaisedError as error:
        cause = error.__cause__
    assert cause is not None
    raise cause


@cache
def _gradcheck_error() -> type[Exception]:
    bases = DerivantError, _backends.for_check("torch").failure
    return type("GradcheckError", bases, {"__module__": "derivant.testing"})


def _in_torch(func: Callable[..., Any], inputs: Any, options: Options, raising: bool) -> bool:
    __tracebackhide__ = True
    require_callable(options.call, {"func": func})
    args = _as_tuple(inputs)
    positions = tuple(i for i, x in enumerate(args) if getattr(x, "requires_grad", False) is True)
    if not positions:
        problem = "no input is a tensor that requires grad"
        raise BadValueError._at(options.call, problem, "call .requires_grad_() on those to check.")
    report = _answered(
        CheckRequest(func, args, replace(options, tracked_outputs_only=True), positions)
    )
    objection = report._objection(())
    for name, error in report._skipped.items() if report.verdict != "wrong" else ():
        if "vmap" not in name:
            raise error  # the mode that was asked for does not exist
        objection = objection or f"{name} raises {error}"
    if objection and raising:
        raise _gradcheck_error()(objection)
    return not objection
