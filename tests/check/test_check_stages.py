"""The stages one by one, against closed forms; and rules that are plugged in, in plain NumPy."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kits import TORCH, line_of, random

import derivant as dv
from derivant._check.differences import SIGNIFICANCE, Precision, differentiate
from derivant._check.numerics import jacobian_blocks

DOUBLE, SINGLE = Precision(2.0**-52, 2.0**-1022), Precision(2.0**-23, 2.0**-126)
FORMS = [
    (np.sin, np.cos),
    (np.exp, np.exp),
    (np.arctan, lambda x: 1 / (1 + x * x)),
    (lambda x: np.sin(40 * x), lambda x: 40 * np.cos(40 * x)),
    (lambda x: 1000 + x**3, lambda x: 3 * x * x),
]


@given(st.sampled_from(FORMS), st.floats(-3, 3), st.booleans(), st.booleans())
def test_error_bars_cover_the_truth(form, x, single, thorough):
    (f, slope), dtype = form, np.float32 if single else np.float64
    x = float(dtype(x))
    along = lambda t: np.array([f(dtype(x + t))], float)
    difference = differentiate(
        along, along(0), SINGLE if single else DOUBLE, (1, 1) if thorough else None
    )
    gaps = [
        abs(value[0] - slope(x)) / error[0]
        for value, error in (difference.derivative, difference.trend)
    ]
    assert min(gaps) <= SIGNIFICANCE
    assert single or difference.derivative.error[0] < 1e-7 * (1 + abs(slope(x)))
    assert not difference.kinks.any()


def test_each_entry_of_a_long_vector_gets_its_own_step():
    rates = np.geomspace(1e-3, 1e5, 20_000)
    value, error = differentiate(
        lambda t: np.sin(1 + rates * t), np.sin(1 + 0 * rates), DOUBLE
    ).derivative
    np.testing.assert_allclose(value, rates * np.cos(1), rtol=1e-6)
    assert (np.abs(value - rates * np.cos(1)) <= SIGNIFICANCE * error).all()


def test_one_side_does_at_an_edge():
    along = lambda t: np.array([np.exp(t) if t >= 0 else np.nan])
    assert differentiate(along, along(0), DOUBLE).derivative.value == pytest.approx([1], rel=1e-8)


def test_rows_come_from_any_function():
    a, b = random(4, 2), random(4, 3)
    blocks = jacobian_blocks(lambda u: [u @ a, u @ b], 4)
    np.testing.assert_array_equal(np.hstack(blocks), np.hstack([a, b]))


def product(a, x):
    return np.tanh(a @ x)


def product_vjp(args, u):
    a, x = args
    u = u / np.cosh(a @ x) ** 2
    return np.outer(u, x), a.T @ u


def product_jvp(args, tangents):
    (a, x), (da, dx) = args, tangents
    return (da @ x + a @ dx) / np.cosh(a @ x) ** 2


@pytest.mark.parametrize("size", [3, 30])
def test_plugged_in_rules(size):
    args = random(size, size) / size, random(size)
    report = dv.check(product, *args, vjp=product_vjp, jvp=product_jvp)
    assert report.ok and {"reverse mode", "forward mode"} <= set(report.checked)
    assert "reverse mode" not in dv.check(product, *args, jvp=product_jvp).checked

    def halved(args, tangents):
        return product_jvp(args, (tangents[0], tangents[1] / 2))

    (finding,) = dv.check(product, *args, vjp=product_vjp, jvp=halved).findings
    assert (finding.mode, finding.input, finding.op) == ("forward mode", "x", "halved")
    assert (finding.file, finding.line) == (__file__, line_of(halved))


def test_a_given_rule_stands_in_for_the_frameworks(kit):
    f, x = lambda x: kit.stop_gradient(kit.xp.sin(x)), kit.random(3)
    assert dv.check(f, x, vjp=lambda args, u: (u * kit.xp.cos(args[0]),)).ok
    assert not dv.check(kit.xp.sin, x, vjp=lambda args, u: (u * kit.xp.sin(args[0]),)).ok


@pytest.mark.parametrize(
    ("kind", "vjp"),
    [
        ("size", lambda args, u: (u, u)),
        ("size", lambda args, u: (u[0],)),
        ("shape", lambda args, u: (u.T,)),
        ("dtype", lambda args, u: (u.float(),)),
        ("dtype", lambda args, u: ("u",)),
        ("device", lambda args, u: (u.to("meta"),)),
        ("raises", lambda args, u: 1 / 0),
    ],
)
def test_malformed_gradients(kind, vjp):
    report = dv.check(torch.clone, TORCH.random(2, 3), vjp=vjp)
    assert (report.verdict, report.findings[0].kind) == ("wrong", kind)


def test_a_malformed_gradient_that_the_framework_catches(kit):
    f = kit.custom(lambda x: 2 * x, lambda x, u: (u[:2],))
    (finding,) = dv.check(f, kit.random(3)).findings
    assert (finding.kind, finding.op) == ("shape", "Planted")


@settings(max_examples=40)
@given(
    size=st.sampled_from([1, 7, 150, 3000]),
    scales=st.tuples(st.integers(-8, 8), st.integers(-8, 8)),
    single=st.booleans(),
    summed=st.booleans(),
    digits=st.integers(0, 12),
    seed=st.integers(0, 99),
)
def test_a_missed_error_is_below_the_stated_sensitivity(size, scales, single, summed, digits, seed):
    dtype, (inner, outer) = np.float32 if single else np.float64, (10.0**s for s in scales)
    x, index = (random(size, seed=seed) * inner).astype(dtype), seed % size
    f = lambda x: (np.sum if summed else np.positive)(outer * np.sin(x / inner))
    slopes = np.cos(x.astype(float) / inner)
    error = 10.0**-digits * max(abs(slopes[index]), np.mean(slopes**2) ** 0.5)

    def rule(error):
        bump = error * (np.arange(size) == index)
        return lambda xs, u: (u * outer / inner * (np.cos(xs[0] / inner) + bump)).astype(u.dtype)

    assert dv.check(f, x, vjp=rule(0)).ok
    report = dv.check(f, x, vjp=rule(error))
    if report.ok:
        assert 10.0**-digits <= report.sensitivity < 1e-3
    else:
        assert report.verdict == "wrong" and report.findings[0].index in ((index,), None)


def test_calls_do_not_grow_with_size_and_memory_is_linear():
    def cost(size):
        calls, x = [], random(size)
        tracemalloc.start()
        f = lambda x: calls.append(1) or np.sin(x)
        report = dv.check(f, x, vjp=lambda xs, u: u * np.cos(xs[0]))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert report.ok and report.sensitivity < 1e-6
        return len(calls), peak / x.nbytes

    (few, _), (many, copies) = cost(1000), cost(100_000)
    assert many <= 2 * few < 200 and copies < 50
