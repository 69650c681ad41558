"""The truncated SVD of `derivant svd`, on matrices that are built from their singular values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from derivant._ragged.svd import methods, quick

RANK = 8


def factored(values, rows, scale=1.0, is_wide=False):
    """Checks the factors, and gives the method."""
    rng, columns = np.random.default_rng(rows), len(values)
    left, right = (np.linalg.qr(rng.normal(size=(n, columns))).Q for n in (rows, columns))
    exact = left * values @ right.T
    exact = exact.T if is_wide else exact
    u, s, vh, method = quick.factor(
        (scale * exact).astype("f"), RANK, scale * np.linalg.norm(values)
    )
    assert u.dtype == s.dtype == vh.dtype == np.float32
    s = s.astype(float) / scale
    assert np.linalg.norm(exact - u * s @ vh) < np.linalg.norm(values[RANK:]) + 1e-4
    np.testing.assert_allclose(s, values[:RANK], atol=1e-4, rtol=0)
    for vectors in u, vh.T:
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(RANK), atol=1e-6)
    return method


@pytest.mark.parametrize(
    ("values", "method"),
    [
        (np.geomspace(1, 0.01, 100), methods.GRAM),
        (np.r_[1, 0.5, 0.1, np.full(97, 1e-6)], quick.SUBSPACE),
        (np.r_[1, np.zeros(99)], quick.SUBSPACE),
        (np.r_[1, np.zeros(59)], methods.WIDE_GRAM),
    ],
)
def test_the_method_follows_the_spectrum(values, method):
    assert factored(values, 300) == factored(values, 300, is_wide=True) == method


def test_an_iteration_that_has_not_converged_is_not_used(monkeypatch):
    monkeypatch.setattr(quick, "_looks_steep", lambda *_: True)
    assert factored(np.linspace(1, 0.5, 100), 300) == methods.GRAM


@settings(max_examples=40)
@given(st.integers(1, 12), st.floats(0, 7), st.floats(0.5, 1), st.integers(-25, 25), st.booleans())
def test_any_spectrum(large, gap, decay, exponent, is_wide):
    values = decay ** np.arange(100.0)
    values[large:] *= 10**-gap
    factored(values, 200, 10.0**exponent, is_wide)
