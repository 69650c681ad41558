"""`dv.ragged.svd`, against LAPACK."""

import threading
from collections.abc import Mapping

import numpy as np
import pytest
import threadpoolctl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kits import JAX, TORCH, random
from oracles import close
from scipy import linalg
from subprocesses import python

import derivant as dv
from derivant._ragged.svd import eigen, methods

SPECTRA = {
    "flat": lambda n: np.linspace(1, 0.5, n),
    "falling": lambda n: 1 / np.arange(1, n + 1),
    "ill-conditioned": lambda n: np.logspace(0, -18, n),
    "deficient": lambda n: (np.arange(n) < 3) * 1.0,
    "cliff": lambda n: np.where(np.arange(n) < n - 2, 1, 1e-5),
    "zero": np.zeros,
}
DTYPES = ["float32", "float64", "complex64", "complex128"]


def matrix(m, n, spectrum, dtype):
    imaginary, k = 1j * dtype.startswith("complex") or 0, min(m, n)
    u, v = (
        np.linalg.qr(random(s, k) + imaginary * random(s, k, seed=i))[0]
        for i, s in ((1, m), (2, n))
    )
    return ((u * SPECTRA[spectrum](k)) @ v[::-1].T).astype(dtype)


def errors(a, factors, rank):
    """Of the values, of orthogonality, and of Av = σu and Aᴴu = σv, in units of σ₁."""
    a, (u, s, vh) = a.astype(complex), (x.astype(complex) for x in factors)
    u, s, v, true = u[:, :rank], s[:rank], vh[:rank].conj().T, np.linalg.svd(a, compute_uv=False)
    scale, eye = true.max(initial=0) or 1, np.eye(len(s))
    residuals = [(s - true[:rank]) / scale, u.conj().T @ u - eye, v.conj().T @ v - eye]
    residuals += [a / scale @ v - u * (s / scale), a.conj().T / scale @ u - v * (s / scale)]
    return np.array([np.linalg.norm(np.atleast_2d(x), 2) if x.size else 0 for x in residuals])


def assert_accurate(a, rank):
    (factors,) = dv.ragged.svd([a], rank)
    k = min(a.shape) if rank is None else min(*a.shape, rank)
    assert [x.shape for x in factors] == [(len(a), k), (k,), (k, a.shape[1])]
    assert factors.U.dtype == factors.Vh.dtype == a.dtype and (np.diff(factors.S) <= 0).all()
    theirs = errors(a, linalg.svd(a, False), k).max() if a.size else 0
    # LAPACK's own residuals jump between a few ulps and 50, with the last bits of its input.
    ulps = 20 if factors.S.dtype == np.float32 else 100
    assert errors(a, factors, k).max() <= max(3 * theirs, ulps * np.finfo(a.dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_accuracy(spectrum, dtype):
    for shape in (60, 60), (50, 130):
        for rank in None, 5, 20, 45:
            assert_accurate(matrix(*shape, spectrum, dtype), rank)


@settings(max_examples=60)
@given(
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
    st.sampled_from([*SPECTRA]),
    st.sampled_from(DTYPES),
    st.none() | st.integers(0, 80),
    st.sampled_from([-25, -3, 0, 25]),
)
def test_random_matrices(shape, spectrum, dtype, rank, power):
    power *= 11 if dtype in ("float64", "complex128") else 1
    assert_accurate(matrix(*shape, spectrum, dtype) * 10.0**power, rank)


def test_columns_of_exact_zeros():
    a = random(50, 50).astype("float32")
    a[:, 10:30] = 0
    a[40:] = a[:10]
    assert_accurate(a, None), assert_accurate(a.T, None), assert_accurate(a[:0], 3)


def test_the_method_follows_shape_rank_and_precision():
    for spectrum, dtype, size, rank, method in [
        ("flat", "float32", 80, 4, methods.GRAM),
        ("flat", "float64", 80, 4, methods.GRAM),
        ("falling", "float32", 80, 10, methods.WIDE_GRAM),
        ("falling", "float64", 80, 10, methods.DIRECT),
        ("flat", "float32", 80, None, methods.WIDE_GRAM),
        ("flat", "float32", 20, 4, methods.DIRECT),
    ]:
        assert methods.factor(matrix(size, size, spectrum, dtype), rank, False).method == method
    assert eigen._routine("ssyevr") and eigen._routine("dsyevr")


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_signs_agree_on_every_route(kit, dtype):
    a = matrix(40, 36, "falling", dtype)
    (full,), (thin,) = dv.ragged.svd([a], full_matrices=True), dv.ragged.svd([a], 4)
    assert full.U.shape == (40, 40) and abs(full.U.conj().T @ full.U - np.eye(40)).max() < 1e-13
    device = kit.array(a).device
    for options in {}, {"devices": [device, device]}:
        for factors in dv.ragged.svd([kit.array(a)] * 3, 4, **options):
            assert kit.is_floating(factors.U)
            close(kit.flat(factors), np.concatenate([x.ravel() for x in thin]), 1e-9)
    (narrow,) = dv.ragged.svd([a.astype("complex64" if a.dtype.kind == "c" else "float32")], 4)
    close(narrow.Vh, full.Vh[:4], 1e-4)


def test_gradients(kit):
    a = kit.random(4, 3)
    gradient = kit.grad(lambda a: dv.ragged.svd({"a": a}, 2)["a"].S.sum(), a)
    u, _, vh = np.linalg.svd(kit.numpy(a))
    close(kit.numpy(gradient), u[:, :2] @ vh[:2])


def test_half_precision_and_integers(kit):
    for dtype in "bfloat16", "float16", "int32":
        (factors,) = dv.ragged.svd([kit.array(np.diag([2.0, 3.0]), dtype)])
        assert kit.dtype(factors.U) == "float32" and factors.S.tolist() == [3, 2]


def test_cores_are_shared_and_restored(monkeypatch):
    seen, factor, both = [], methods.factor, threading.Barrier(2, timeout=60)
    counts = lambda: {
        p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"
    }
    spy = lambda *args: (both.wait(), seen.append(counts()), factor(*args))[2]
    monkeypatch.setattr(methods, "factor", spy)
    with threadpoolctl.threadpool_limits(2, "blas"):
        dv.ragged.svd([random(3, 3)] * 4)
        assert seen == [{1}] * 4 and counts() == {2}
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("derivant")]


@pytest.mark.parametrize(("rank", "dtype"), [(None, "float32"), (8, "float32"), (8, "float64")])
def test_a_lazy_mapping_stays_within_the_budget(rank, dtype):
    import tracemalloc

    class Lazy(Mapping):
        __len__, __iter__ = lambda self: 8, lambda self: iter(range(8))
        __getitem__ = lambda self, key: a.copy()

    a = matrix(600, 100, "ill-conditioned", dtype)
    budget = methods.working_bytes(methods.Spec(a.shape, dtype), rank, False) + a.nbytes
    tracemalloc.start()
    try:
        factors = dv.ragged.svd(Lazy(), rank, memory=budget)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(factors) == 8 and peak - kept <= budget
    with pytest.raises(dv.MemoryBudgetError, match=r"matrices\[0\] needs"):
        dv.ragged.svd(Lazy(), rank, memory=budget - 1)


def test_no_framework_and_no_main_guard_is_needed():
    code = """
import sys; sys.modules["jax"] = sys.modules["torch"] = None
import numpy as np, derivant as dv
items = [np.eye(2), np.eye(1)]
print([f.S.tolist() for f in dv.ragged.svd(items)], dv.ragged.map(len, items))
"""
    assert python(code) == "[[1.0, 1.0], [1.0]] [2, 1]\n"


def test_bad_input():
    a, bad = random(3, 3), np.array([[1, np.nan]])
    assert dv.ragged.svd([]) == [] and dv.ragged.svd({}) == {}
    for matrices, options, kind, message in [
        ({"a": a, "b": bad}, {}, ValueError, r"matrices\['b'\] holds NaN"),
        ([a, JAX.array(bad)], {}, ValueError, r"matrices\[1\] holds NaN"),
        ([TORCH.array(bad).requires_grad_()], {}, ValueError, r"matrices\[0\] holds NaN"),
        ([a, a[0]], {}, ValueError, r"matrices\[1\] has shape \(3,\)"),
        ([[[1.0]]], {}, TypeError, "is a list"),
        ([a.astype(str)], {}, TypeError, "convert it"),
        ([a], {"rank": -1}, ValueError, "rank is -1"),
        ([a], {"rank": 1, "full_matrices": True}, ValueError, "contradicts"),
        ([a], {"devices": [torch.device("cpu")]}, TypeError, "has no device"),
    ]:
        with pytest.raises(kind, match=message) as raised:
            dv.ragged.svd(matrices, **options)
        assert isinstance(raised.value, dv.DerivantError)
