"""Kernels of low precision against a reference, whose own error sets the allowance."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kits import TORCH, random
from torch.nn import functional

import derivant as dv
from benchmarks.check.kernels import Kernels
from benchmarks.check.sides import SIDES
from derivant._check.reference.allowance import FourWays, Rounding, judge, least_error


@pytest.fixture
def kernels(kit):
    return Kernels(SIDES[kit.name])


def arrays(kit, *shapes, dtype="bfloat16"):
    return [kit.random(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


def the_fault(report):
    """The only finding, whose evidence has to lie outside its own error bar."""
    (finding,) = report.findings
    assert report.verdict == "wrong"
    assert abs(finding.analytic - finding.numeric) > 2 * finding.error > 0
    return finding


def test_a_sum_kept_in_bfloat16(kit, kernels):
    args, reference = arrays(kit, (512, 32), (32,)), kernels.plain_rms_norm
    sound = dv.check(kernels.rms_norm(), *args, reference=reference)
    faulty = dv.check(kernels.rms_norm(narrow_sum=True), *args, reference=reference)
    finding = the_fault(faulty)
    assert sound.ok and (finding.op, finding.input) == ("RMSNorm", faulty.errors[1].input)
    assert "wider dtype" in finding.hint
    # The bug leaves the reference's error, and so the allowance, where they were.
    assert faulty.errors[1].reference_error == sound.errors[1].reference_error
    assert sound.errors[1].error < 0.003 and faulty.errors[1].error > 0.02
    assert faulty.errors[0] == sound.errors[0]


def test_the_errors_are_those_against_float64():
    (x,) = arrays(TORCH, (4096,))
    slope = lambda x: torch.cos(x.double()) * 1.004
    f = TORCH.custom(torch.sin, lambda x, u: ((u * slope(x)).to(x.dtype),))
    report = dv.check(f, x, reference=torch.sin)
    (errors,) = report.errors
    rounding = 2.0**-7 * 0.21  # the root mean square of one rounding
    assert errors.error == pytest.approx(np.hypot(0.004, rounding), rel=0.1)
    assert rounding < errors.reference_error < 2**0.5 * rounding  # the slope, and the product
    assert str(report).splitlines()[-1].split()[1:] == ["0.43%", "0.2%", "1.6%"]


@pytest.mark.parametrize("upcast", [False, True])
def test_attention_with_one_gradient_two_per_cent_off(kit, kernels, upcast):
    args = arrays(kit, *[(2, 32, 16)] * 3)
    reference = kernels.upcast(kernels.plain_attention) if upcast else kernels.plain_attention
    assert dv.check(kernels.attention(), *args, reference=reference).ok
    report = dv.check(kernels.attention(key_factor=1.02), *args, reference=reference)
    finding = the_fault(report)
    assert (finding.op, finding.input) == ("Attention", report.errors[1].input)


def test_cross_entropy(kit, kernels):
    args = [4 * kit.random(32, 50, dtype="bfloat16")]
    options = {"reference": kernels.plain_cross_entropy}
    assert dv.check(kernels.cross_entropy(), *args, **options).ok
    assert the_fault(dv.check(kernels.cross_entropy(factor=0.98), *args, **options)).op


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("scale", [1, 3])
def test_torch_fused_attention_is_sound_and_serves_as_a_reference(dtype, scale):
    args = [scale * x for x in arrays(TORCH, *[(1, 2, 32, 16)] * 3, dtype=dtype)]
    future = torch.ones(32, 32).triu(1).bool()
    plain = lambda q, k, v: (q @ k.mT / 4).masked_fill(future, -torch.inf).softmax(-1) @ v
    fused = lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert dv.check(fused, *args, reference=plain).ok
    if scale == 1:  # larger scores lose too much when they are rounded
        assert "forward mode" in dv.check(plain, *args, reference=fused).checked
        assert dv.check(plain, *args, reference=fused).ok


def test_torch_a_kernel_that_runs_only_at_its_own_precision_is_named():
    def backward(x, u):
        assert x.dtype == torch.bfloat16
        return ((1.02 * u.float() * x.float().cos()).bfloat16(),)

    kernel = TORCH.custom(torch.sin, backward)
    (x,) = arrays(TORCH, (256,))
    report = dv.check(lambda x: kernel(x).tanh(), x, reference=lambda x: x.sin().tanh())
    assert the_fault(report).op == "Planted"


def test_a_float32_kernel_may_not_round_to_bfloat16(kit, kernels):
    xp = kit.xp
    rounded = lambda x: kernels.wide(kernels.cast(x, xp.bfloat16))
    f = kit.custom(xp.sin, lambda x, u: (rounded(u * xp.cos(x)),))
    report = dv.check(f, kit.random(256, dtype="float32"), reference=xp.sin)
    assert report.verdict == "wrong"


def test_torch_autocast_against_float32():
    layer = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))
    x = TORCH.random(64, 16, dtype="float32")
    report = dv.check(torch.autocast(x.device.type, torch.bfloat16)(layer), x, reference=layer)
    assert report.ok and report.errors[0].reference_error is None


def test_a_value_summed_in_bfloat16(kit, kernels):
    (x,) = arrays(kit, (512, 32))
    report = dv.check(kernels.running_sum, x, reference=lambda x: x.sum(0))
    assert [finding.kind for finding in report.findings] == ["value"]


def test_a_gradient_that_is_zero_is_measured_against_the_others(kit, kernels):
    shifted = lambda x, c: kernels.softmax(x + c)
    args = arrays(kit, (16, 16), (16, 1))
    assert dv.check(shifted, *args, reference=kernels.upcast(shifted)).ok
    leaky = kit.custom(lambda c: c + 0, lambda c, u: (u + c / 16,))
    assert not dv.check(lambda x, c: shifted(x, leaky(c)), *args, reference=shifted).ok


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 500), st.integers(-30, 30), st.integers(0, 1000), st.floats(0.002, 0.006))
def test_noise_like_the_references_passes_and_a_factor_does_not(size, exponent, seed, noise):
    rng, exact = np.random.default_rng(seed), 10.0**exponent * random(size, seed=seed)
    rounding = Rounding(2.0**-7, 2.0**-133, least_error(2.0**-7), True, 2.0**-52)

    def excess(factor):
        def results():
            checked, *rest = (exact * (1 + noise * rng.standard_normal(size)) for _ in range(3))
            return FourWays(factor * checked, exact, *rest)

        return judge(results(), lambda: [results() for _ in range(4)], rounding, 0.0).excess

    assert excess(1.0) is None
    assert excess(1.02 if size >= 50 else 1.15) is not None


@pytest.mark.parametrize(
    ("dtype", "scale", "factor"), [("bfloat16", 8, 1.05), ("float32", 1e6, 1.15)]
)
def test_bad_conditioning_excuses_no_factor(kit, kernels, dtype, scale, factor):
    xp = kit.xp
    slope = lambda x, u: (
        kernels.cast(factor * kernels.wide(u) * xp.cos(kernels.wide(x)), u.dtype),
    )
    x = scale * kit.random(4, dtype=dtype)
    assert dv.check(kit.custom(xp.sin, slope), x, reference=xp.sin).verdict == "wrong"


def test_torch_a_copy_of_a_module_as_the_reference():
    layer, x = torch.nn.Linear(8, 8), TORCH.random(16, 8, dtype="float32")
    reference = copy.deepcopy(layer)
    assert {"weight", "bias"} <= set(dv.check(layer, x, reference=reference).checked)
    layer.weight.register_hook(lambda gradient: None if gradient is None else 1.02 * gradient)
    assert [finding.input for finding in dv.check(layer, x, reference=reference).findings] == [
        "weight"
    ]


def test_torch_a_reference_that_is_not_finite_convicts_nothing():
    report = dv.check(torch.abs, -TORCH.random(3).abs(), reference=lambda x: x.sqrt() ** 2)
    assert report.verdict == "undecided" and "reference is not finite" in str(report)


def test_torch_a_few_wrong_entries_are_laid_to_their_rule_without_a_reference():
    def backward(z, u):
        weights = z.float().softmax(-1)
        weights[:, -1] = 0
        return ((u * (weights - torch.eye(*z.shape))).to(z.dtype),)

    loss = TORCH.custom(lambda z: (z.float().logsumexp(-1) - z.diagonal()).sum(), backward)
    assert dv.check(loss, *arrays(TORCH, (16, 500))).findings[0].op == "Planted"
