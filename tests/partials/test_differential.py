"""`dv.D`, and the streams that a set of operators needs."""

import copy
import pickle
from fractions import Fraction

import numpy as np
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import derivant as dv
from derivant._symbolic.streams import Streams

D = dv.D
Dt, Dx, Dy = map(D, range(3))
MONOMIALS = st.lists(st.integers(0, 2), max_size=4)
OPERATORS = st.lists(
    st.tuples(st.sampled_from([1, -1, 2, 0.5, -3]), MONOMIALS), min_size=1, max_size=3
).map(lambda terms: sum(c * np.prod([D(0) ** 0, *map(D, columns)]) for c, columns in terms))


def laplace(count):
    return sum(D(i) ** 2 for i in range(count))


def test_arithmetic_and_printing():
    heat = Dt - 0.25 * (Dx**2 + Dy * Dy)
    assert repr(heat) == "D(0) - 0.25*D(1)**2 - 0.25*D(2)**2" and eval(repr(heat)) == heat
    assert repr((1 - Dx) ** 2 / 2) == "0.5 - D(1) + 0.5*D(1)**2"
    assert repr(-Dx * Dt) == "-D(0)*D(1)" and repr(Dx - Dx) == "0"
    assert Dx**0 == 1 and hash(Dx**0) == hash(1) and Dx**2.0 == +Dx * Dx != Dx
    assert np.float32(2) * Dx == Dx * np.int64(2) == D(np.int8(1)) + Dx
    assert pickle.loads(pickle.dumps(heat)) == copy.deepcopy(heat) == heat


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: D(-1), ValueError, "the column is -1"),
        (lambda: D(0.5), TypeError, "the column is 0.5"),
        (lambda: D("x"), TypeError, "the column is 'x'"),
        (lambda: Dx**-1, ValueError, "the power is -1"),
        (lambda: Dx**0.5, ValueError, "the power is 0.5"),
        (lambda: Dx**Dx, TypeError, "the power is D"),
        (lambda: Dx**10**9, ValueError, "order is 1,000,000,000, and the limit is 100"),
        (lambda: Dx**60 * Dy**60, ValueError, "order is 120"),
        (lambda: laplace(30) ** 50, ValueError, "terms, and the limit is 100,000"),
        (lambda: 1j * Dx, TypeError, "complex is neither"),
        (lambda: torch.ones(()) * Dx, TypeError, "Tensor is neither.*\n.*\n.*multiply the results"),
        (lambda: np.ones(2) * Dx, TypeError, "ndarray is neither"),
        (lambda: float("nan") * Dx, ValueError, "not finite"),
        (lambda: Dx / Dy, ValueError, "divided by D"),
        (lambda: Dx / 0, ValueError, "divided by 0"),
    ],
)
def test_bad_operators(make, kind, message):
    with pytest.raises(kind, match=message) as raised:
        make()
    assert isinstance(raised.value, dv.DerivantError)


@pytest.mark.parametrize(
    ("operators", "count"),
    [
        ([Dt, Dx, Dy, Dx**2 + Dy**2], 5),
        ([Dx**2, Dy**2], 5),
        ([laplace(2) ** 2], 9),
        ([laplace(5) ** 2], 27),
        ([laplace(50)], 52),
        ([(Dx + 2 * Dy) ** 6], 7),
    ],
)
def test_the_number_of_streams(operators, count):
    assert len(Streams(operators)) == count


@settings(max_examples=30)
@given(st.lists(OPERATORS, min_size=1, max_size=3))
def test_leibniz_and_the_chain_rule_hold_in_sympy(operators):
    xs, streams = sympy.symbols("t x y"), Streams(operators)
    t, x, y = xs
    u, v = (1 + t + 2 * x * y - y) ** 2 + x**3 * t, (2 - x + t * y) ** 2 + y**4 + 3 * t * x

    def jet(f):
        f = sympy.Poly(f, *xs)

        def at_zero(index):
            powers = [dict(index).get(i, 0) for i in range(3)]
            return Fraction(int(f.nth(*powers) * sympy.prod(map(sympy.factorial, powers))))

        return [sum(c * at_zero(index) for index, c in form.items()) for form in streams.forms]

    of_u, of_v, product, cube, slope = map(jet, (u, v, u * v, u**3, 3 * u**2))
    for c in range(1, len(streams)):
        assert product[c] == sum(w * of_u[a] * of_v[b] for a, b, w in streams.leibniz(c))
        assert cube[c] == sum(w * of_u[a] * slope[b] for a, b, w in streams.chain(c))
