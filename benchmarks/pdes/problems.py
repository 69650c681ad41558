"""Each residual, as the derivatives that it reads and its arithmetic on them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

import derivant as dv

Factor = int | tuple[int, ...]
"""A first derivative along a column, or the Laplacian in some columns."""
Need = tuple[int, tuple[Factor, ...]]
"""An output of the network, and the factors that are applied to it in turn."""
HIDDEN = (64, 64, 64, 64)
T, X, Y = 0, 1, 2
PLANE = (X, Y)
NU = 0.01


class Equation(NamedTuple):
    inputs: int
    outputs: int
    needs: Sequence[Need]
    residuals: Callable[..., Sequence[Any]]
    """From one vector over the points for each need."""
    points: int = 2048


def _flow(u: Sequence[Any], v: Sequence[Any], p_x: Any, p_y: Any) -> list[Any]:
    """Each velocity comes with its derivatives in t, x and y, and its Laplacian."""
    return [
        w[1] + u[0] * w[2] + v[0] * w[3] + pressure - NU * w[4]
        for w, pressure in ((u, p_x), (v, p_y))
    ]


def _navier_stokes(*w: Any) -> list[Any]:
    return [*_flow(w[:5], w[5:10], *w[10:]), w[2] + w[8]]


def _stream_function(*w: Any) -> list[Any]:
    return _flow(w[:5], [-part for part in w[5:10]], *w[10:])


def _biharmonic(inputs: int, points: int) -> Equation:
    every = tuple(range(inputs))
    return Equation(inputs, 1, [(0, (every, every))], lambda w: [w - 1], points)


_OF_VELOCITY: list[tuple[Factor, ...]] = [(), (T,), (X,), (Y,), (PLANE,)]
_OF_LINE: list[Need] = [(0, ()), (0, (T,)), (0, (X,)), (0, (X, X))]
EQUATIONS = {
    "burgers": Equation(2, 1, _OF_LINE, lambda u, u_t, u_x, u_xx: [u_t + u * u_x - NU * u_xx]),
    "navier-stokes": Equation(
        3,
        3,
        [*((w, factors) for w in (0, 1) for factors in _OF_VELOCITY), (2, (X,)), (2, (Y,))],
        _navier_stokes,
    ),
    "stream-function": Equation(
        3,
        2,
        [*((0, (i, *factors)) for i in (Y, X) for factors in _OF_VELOCITY), (1, (X,)), (1, (Y,))],
        _stream_function,
    ),
    "kuramoto": Equation(
        2,
        1,
        [*_OF_LINE, (0, (X, X, X, X))],
        lambda u, u_t, u_x, u_xx, u_xxxx: [u_t + u * u_x + u_xx + u_xxxx],
    ),
    "plate": _biharmonic(2, 2048),
    "biharmonic-5": _biharmonic(5, 512),
}


def arrays(equation: Equation) -> tuple[list[tuple[Any, Any]], Any]:
    """Weights and biases, and the points, in NumPy."""
    rng, widths = np.random.default_rng(0), (equation.inputs, *HIDDEN, equation.outputs)
    layers = [
        (rng.normal(0, a**-0.5, (a, b)).astype("float32"), rng.normal(0, 0.1, b).astype("float32"))
        for a, b in pairwise(widths)
    ]
    return layers, rng.uniform(-1, 1, (equation.points, equation.inputs)).astype("float32")


def loss_of(equation: Equation, values: Sequence[Any]) -> Any:
    return sum((residual**2).mean() for residual in equation.residuals(*values))


def by_partials(equation: Equation, net: Callable[[Any], Any], x: Any, **options: Any) -> list[Any]:
    def operator(factor: Factor) -> Any:
        return dv.D(factor) if isinstance(factor, int) else sum(dv.D(i) ** 2 for i in factor)

    wanted = [prod(map(operator, factors)) for _, factors in equation.needs]
    operators = list(dict.fromkeys(wanted))
    found = dict(
        zip(operators, dv.partials(net, x, operators, batched=True, **options), strict=True)
    )
    return [found[op][:, output] for op, (output, _) in zip(wanted, equation.needs, strict=True)]


def by_nesting(
    equation: Equation,
    outputs: Sequence[Any],
    slope: Callable[[Any, int], Any],
    add: Callable[[list[Any]], Any],
) -> list[Any]:
    """As an expert nests first derivatives: each is taken once, and a Laplacian is summed first."""
    fields: dict[Need, Any] = {(i, ()): y for i, y in enumerate(outputs)}

    def field(output: int, factors: tuple[Factor, ...]) -> Any:
        if (output, factors) not in fields:
            inner, last = factors[:-1], factors[-1]
            if isinstance(last, int):
                fields[output, factors] = slope(field(output, inner), last)
            else:
                fields[output, factors] = add([field(output, (*inner, i, i)) for i in last])
        return fields[output, factors]

    return [field(*need) for need in equation.needs]
