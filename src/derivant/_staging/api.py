"""`dv.simplify`, `dv.derivative` and `dv.formula`."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from derivant._backends.compiler import outside_compiler
from derivant._ir.differential import require_order
from derivant._staging.request import StagingRequest
from derivant._staging.staged import Staged
from derivant._util.arguments import require_callable, require_flags, whole_number
from derivant._util.errors import BadTypeError, BadValueError

if TYPE_CHECKING:
    from derivant._staging.formula import Formula


@outside_compiler
def simplify(f: Callable[..., Any], *, exact: bool = False, compile: bool = False) -> Staged:
    """A function with the values and derivatives of `f`, in fewer operations.

    A call gives what running `f` now would give. The arrays that `f` can reach are inputs of its
    trace, and a change to any other value traces again. If no trace can stand for `f`, it runs the
    plain way, and one warning says why.

    Args:
        f: A JAX or PyTorch function or module, such as a gradient or a loss with a penalty.
        exact: Whether to apply only the rules that change no rounding.
        compile: In PyTorch, whether to give the result to `torch.compile`. JAX always uses `jit`.
    """
    require_callable("dv.simplify", {"f": f})
    require_flags("dv.simplify", exact=exact, compile=compile)
    return Staged(StagingRequest("dv.simplify", f, None, exact, compile))


@outside_compiler
def derivative(
    f: Callable[..., Any], order: int = 1, wrt: int = 0, *, compile: bool = False
) -> Staged:
    """The derivative of a function of scalars, at any order, as a function that broadcasts.

    Numbers and arrays among its positional arguments are points, and broadcast together. Anything
    else, such as a pytree of weights, is passed whole. Nest calls for mixed derivatives.

    Args:
        f: Takes scalars, and returns an array or a pytree of arrays.
        order: How often to differentiate. 0 gives `f` itself.
        wrt: The position of the argument to differentiate in.
        compile: As for `simplify`.
    """
    call = "dv.derivative"
    require_callable(call, {"f": f})
    require_flags(call, compile=compile)
    if isinstance(order, Real) and not isinstance(order, Integral):
        raise BadValueError._at(call, f"order is {order!r}", "give an integer of at least 0.")
    order = whole_number(call, "order", order, least=0)
    if isinstance(wrt, bool) or not isinstance(wrt, Integral):
        raise BadTypeError._at(call, f"wrt is {wrt!r}", "give one position, and nest for more.")
    orders = [(int(wrt), order)]
    if isinstance(f, Staged) and (inner := f._request.orders) is not None:
        *earlier, (position, before) = inner
        orders = [*earlier, (position, before + order)] if position == wrt else [*inner, *orders]
        f = f._request.f
    require_order(call, sum(order for _, order in orders))
    return Staged(StagingRequest(call, f, tuple(orders), exact=False, native=compile))


@outside_compiler
def formula(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Formula:
    """The simplified `f`, for arguments like these, as text, `latex()` or `sympy()`.

    `f` is any function, or what `simplify` or `derivative` returned.
    """
    from derivant._staging.formula import Formula

    require_callable("dv.formula", {"f": f})
    if not isinstance(f, Staged):
        f = Staged(StagingRequest("dv.formula", f, None, exact=False, native=False))
    return Formula(*f._labelled(args, kwargs))
