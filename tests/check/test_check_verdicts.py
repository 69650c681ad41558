"""The cases that the built-in checkers get wrong, and others on which a verdict could slip."""

import jax
import numpy as np
import pytest
import torch
from kits import JAX, TORCH, line_of, random

import derivant as dv


def assert_correct(report, sensitivity=0.2):
    assert report.verdict == "correct", report
    assert report.ok and report and not report.findings
    assert 0 <= report.sensitivity <= sensitivity


def only(report, verdict):
    assert report.verdict == verdict, report
    assert not report.ok and not report
    (finding,) = report.findings
    return finding


def cast(kit, x, dtype):
    return x.astype(dtype) if kit is JAX else x.to(getattr(torch, dtype))


def test_float32_linear(kit):
    weights, apply = kit.mlp(5, 4, dtype="float32")
    assert_correct(dv.check(apply, weights, kit.random(3, 5, dtype="float32")), 1e-4)


def test_float32_hidden_in_float64(kit):
    f = lambda x: cast(kit, kit.xp.sin(cast(kit, x, "float32")), "float64")
    assert_correct(dv.check(f, kit.random(4)), 1e-4)


def test_a_large_offset(kit):
    assert_correct(dv.check(lambda x: 100 + kit.xp.sin(x), kit.random(4, dtype="float32")), 1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(kit, dtype):
    x = kit.random(6, dtype=dtype)
    assert dv.check(kit.xp.tanh, x).verdict in ("correct", "undecided")
    flipped = kit.custom(kit.xp.sin, lambda x, u: (-u * kit.xp.cos(x),))
    assert dv.check(flipped, x).verdict == "wrong"


@pytest.mark.parametrize(("name", "x"), [("square", 1e12), ("reciprocal", 3e-6), ("log", 5e-7)])
def test_extreme_points(kit, name, x):
    assert_correct(dv.check(getattr(kit.xp, name), kit.array([x], "float64")), 1e-6)


def test_entries_of_many_scales_in_a_large_input(kit):
    x = kit.array(10.0 ** np.linspace(-8, 8, 300))
    assert_correct(dv.check(kit.xp.log, x))


def test_the_edge_of_a_domain(kit):
    assert_correct(dv.check(lambda x: x**2.5 + x, kit.array([0.0, 1.0], "float64")))


def test_dropout():
    x = TORCH.random(20)
    assert_correct(dv.check(lambda x: torch.dropout(x.sin(), 0.5, True), x), 1e-6)


def test_numpy_draws_inside_jax():
    assert_correct(dv.check(lambda x: x * np.random.randn(3), JAX.random(3)), 1e-6)


def test_last_bit_jitter_is_reported():
    signs = iter([1, -1] * 1000)
    f = TORCH.custom(torch.sin, lambda x, u: (u * x.cos() * (1 + 2.0**-52 * next(signs)),))
    report = dv.check(f, TORCH.random(3))
    assert_correct(report)
    assert "jitter" in str(report)


def test_an_input_changed_in_place():
    x = TORCH.random(4)
    assert_correct(dv.check(lambda x: x.mul_(2).sin(), x))
    np.testing.assert_array_equal(x.cpu(), random(4))


def test_dict_and_integer_arguments(kit):
    def f(params, index, power):
        return {"y": params["w"][index] ** power * params["b"], "index": index}

    params = {"w": kit.random(4), "b": kit.random(2)}
    report = dv.check(f, params, kit.array([0, 3]), 3)
    assert_correct(report)
    assert {"params['w']", "params['b']"} <= set(report.checked)
    assert "index" not in report.checked


def test_an_expanded_argument():
    x = TORCH.random(3).expand(2, 3)
    report = dv.check(lambda x: (x * x.flip(0)).sin(), x)
    assert_correct(report)
    assert "forward mode" in report.checked and x.stride() == (0, 1)


@pytest.mark.parametrize(("name", "slopes"), [("relu", (0, 1)), ("abs", (-1, 1))])
@pytest.mark.parametrize("size", [3, 500])
def test_a_kink(kit, name, slopes, size):
    op = kit.relu if name == "relu" else kit.xp.abs
    f = lambda x: op(x)
    x = random(size)
    x[1] = 0
    finding = only(dv.check(f, kit.array(x)), "nonsmooth")
    assert (finding.kind, finding.index, finding.op) == ("kink", (1,), name)
    assert finding.slopes == pytest.approx(slopes)
    assert finding.line == line_of(f)


def test_close_to_a_kink(kit):
    assert_correct(dv.check(kit.relu, kit.array([1e-7, -1e-7, 1.0], "float64")))


def test_a_jump(kit):
    f = lambda x: kit.xp.floor(x) + x
    assert only(dv.check(f, kit.array([0.5, 2.0], "float64")), "nonsmooth").kind == "jump"


def test_cholesky_holds_on_symmetric_directions():
    a = TORCH.random(3, 3)
    a = a @ a.T + torch.eye(3)
    finding = only(dv.check(torch.linalg.cholesky, a), "undecided")
    assert finding.kind == "constraint" and "symmetric" in finding.message
    assert "project=" in finding.hint
    assert_correct(dv.check(torch.linalg.cholesky, a, project=lambda v: (v + v.T) / 2), 1e-6)


def test_a_constraint_hides_no_bug(kit):
    f = kit.custom(lambda a: a @ a, lambda a, u: (u @ a.T,))
    a = kit.random(3, 3)
    assert dv.check(f, a + a.T, project=lambda v: (v + v.T) / 2).verdict == "wrong"


def test_one_wrong_sign_in_a_thousand(kit):
    signs = kit.array(np.where(np.arange(1000) == 617, -1.0, 1.0))
    f = kit.custom(lambda x: 2 * x, lambda x, u: (2 * u * signs,))
    finding = only(dv.check(f, kit.random(1000)), "wrong")
    assert finding.index == finding.output_index == (617,)
    assert (finding.analytic, finding.numeric) == pytest.approx((-2, 2))
    assert finding.error < 1e-9


def test_a_zero_backward_at_a_million(kit):
    f = kit.custom(lambda x: 2 * x, lambda x, u: (0 * u,))
    finding = only(dv.check(f, kit.random(10**6)), "wrong")
    assert finding.index == finding.output_index and len(finding.index) == 1
    assert (finding.analytic, finding.numeric) == pytest.approx((0, 2))


def test_a_wrong_sign_on_a_small_function(kit):
    f = kit.custom(lambda x: 1e-6 * kit.xp.sin(x), lambda x, u: (-1e-6 * u * kit.xp.cos(x),))
    assert "wrong sign" in only(dv.check(f, kit.random(3)), "wrong").hint


def test_a_rule_slightly_off(kit):
    f = kit.custom(kit.xp.sin, lambda x, u: (1.0005 * u * kit.xp.cos(x),))
    assert "1.0005 times" in only(dv.check(f, kit.random(3)), "wrong").hint


def test_a_lost_leaf_among_larger_ones(kit):
    f = lambda p: (1e3 * p["big"] ** 2).sum() + 1e-3 * kit.stop_gradient(p["small"]).sum()
    finding = only(dv.check(f, {"big": kit.random(300), "small": kit.random(2)}), "wrong")
    assert (finding.kind, finding.input) == ("cut", "p['small']")


def test_a_missing_conjugate(kit):
    right = (lambda z: 2 * z.conj()) if kit is JAX else (lambda z: 2 * z)
    square = lambda z: z.real**2 + z.imag**2
    z = kit.array(1 + 2j, "complex128")
    assert_correct(dv.check(kit.custom(square, lambda z, u: (u * right(z),)), z))
    finding = only(dv.check(kit.custom(square, lambda z, u: (u * right(z.conj()),)), z), "wrong")
    assert "conjugate" in finding.hint
    assert finding.numeric == pytest.approx(2 - 4j if kit is JAX else 2 + 4j)


@pytest.mark.parametrize("size", [2, 200])
def test_complex_inputs_and_outputs(kit, size):
    z = kit.array(random(size) + 1j * random(size, seed=1))
    f = lambda z, t: (kit.xp.exp(z * t) + z.conj() ** 2, kit.xp.abs(z))
    assert_correct(dv.check(f, z, kit.random(size)), 1e-5)


def test_an_intermediate_kept_on_ctx():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.y = x.exp()
            return ctx.y.clone()

        @staticmethod
        def backward(ctx, u):
            return u * ctx.y

    x = TORCH.random(3)
    assert_correct(dv.check(Exp.apply, x))
    finding = only(dv.check(Exp.apply, x, order=2), "wrong")
    assert (finding.op, finding.mode) == ("Exp", "reverse over reverse")
    assert "ctx" in finding.hint


def test_a_stopped_residual_in_jax():
    f = JAX.custom(JAX.xp.exp, lambda x, u: (u * jax.lax.stop_gradient(JAX.xp.exp(x)),))
    report = dv.check(f, JAX.random(2), order=2)
    assert report.verdict == "wrong" and report.findings[0].op == "Planted"
    assert "reverse over reverse" in report.findings[0].mode


def test_forward_over_forward_of_slogdet():
    """PyTorch 2.13 has it wrong, and later releases have it right."""
    f, a = lambda a: torch.linalg.slogdet(a)[1], TORCH.random(3, 3)
    closed_form = -torch.einsum("li,jk->ijkl", a.inverse(), a.inverse())
    is_right = torch.allclose(torch.func.jacfwd(torch.func.jacfwd(f))(a), closed_form)
    assert not (is_right and torch.__version__.startswith("2.13."))
    report = dv.check(f, a, order=2)
    assert report.verdict == ("correct" if is_right else "wrong")
    for finding in report.findings:
        assert "forward over forward" in finding.mode and "over reverse" not in finding.mode
        assert "slogdet" in finding.op


def test_all_four_nestings(kit):
    report = dv.check(lambda x: kit.xp.sin(x) * x[0], kit.random(2), order=2)
    assert_correct(report, 1e-6)
    modes = ("forward", "reverse")
    assert {f"{a} over {b}" for a in modes for b in modes} <= set(report.checked)


def test_the_third_order():
    assert_correct(dv.check(torch.tanh, TORCH.random(2), order=3))
    cosine = TORCH.custom(torch.cos, lambda x, u: (-u * x.detach().sin(),))
    f = TORCH.custom(torch.sin, lambda x, u: (u * cosine(x),))
    assert_correct(dv.check(f, TORCH.random(2), order=2))
    assert dv.check(f, TORCH.random(2), order=3).verdict == "wrong"


def test_a_value_that_is_not_finite(kit):
    finding = only(dv.check(lambda x: kit.xp.sqrt(x) * 2, kit.array([1.0, -1.0])), "nonfinite")
    assert (finding.op, finding.output_index) == ("sqrt", (1,))


def test_a_nan_behind_a_where(kit):
    def f(x):
        root = kit.xp.sqrt(x)
        return kit.xp.where(x > 0, root, x)

    finding = only(dv.check(f, kit.array([2.0, -1.0])), "nonfinite")
    assert (finding.op, finding.file, finding.line) == ("sqrt", __file__, line_of(f, 1))


def test_the_norm_of_zero(kit):
    def f(x):
        total = (x * x).sum()
        return kit.xp.sqrt(total)

    finding = only(dv.check(f, kit.array([0.0, 0.0])), "nonfinite")
    assert (finding.op, finding.line) == ("sqrt", line_of(f, 2))


def test_a_nan_that_never_reaches_the_result(kit):
    def f(x):
        kit.xp.log(-(x**2))
        return x * x

    assert_correct(dv.check(f, kit.random(2)))


def test_noise_gives_undecided_with_the_reason():
    def f(x):
        return (1e8 + np.sin(x).astype(np.float32)).astype(np.float32) + 1e4 * np.sign(x)

    report = dv.check(f, random(3), vjp=lambda args, u: (u * np.cos(args[0]),))
    assert "uncertainty" in only(report, "undecided").message


def test_a_function_that_ignores_its_input_does_not_pass(kit):
    constant = kit.random(2)
    assert (
        "nothing to check" in only(dv.check(lambda x: constant, constant + 1), "undecided").message
    )


def test_a_derivative_that_is_rightly_zero(kit):
    report = dv.check(lambda x: 0 * x, kit.random(2))
    assert report.ok and "zero in: x" in str(report)


def test_a_derivative_that_is_all_rounding_error():
    for seed in range(8):
        assert_correct(dv.check(lambda x: x / (x * x).sqrt(), TORCH.random(1, seed=seed)))


@pytest.mark.parametrize("width", [4, 24])
def test_rules_with_rounded_constants_or_series(width):
    weights, apply = TORCH.mlp(width, width, width, 1, activation=torch.nn.functional.hardsigmoid)
    assert_correct(dv.check(apply, weights, TORCH.random(width)), 1e-4)
    assert_correct(dv.check(torch.digamma, TORCH.random(width).exp()), 1e-4)


def test_a_tail_that_f_rounds_away():
    assert_correct(dv.check(torch.special.ndtr, TORCH.array([-7.6, -7.9, -8.2, -9, 0.5])))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [3, 3000])
def test_an_error_just_above_the_sensitivity_is_seen(dtype, size):
    def check(error):
        bump = TORCH.array(error * (np.arange(size) == 2), dtype)
        f = TORCH.custom(torch.sin, lambda x, u: (u * (x.cos() + bump),))
        return dv.check(f, TORCH.random(size, dtype=dtype))

    assert check(2 * check(0).sensitivity).findings[0].index == (2,)


def test_a_complex_output_after_a_real_one():
    z = TORCH.array(random(5, 5) + 1j * random(5, 5, seed=1))
    assert_correct(dv.check(lambda z: torch.var_mean(z, 0), z))


def test_tails_beside_ordinary_entries():
    assert_correct(dv.check(jax.nn.gelu, JAX.array([-7.0, -6.9, -7.1, -6.5, 1.0])))


def test_a_small_entry_is_held_to_its_own_size():
    weights = TORCH.array([1e6, 1e-6])
    f = TORCH.custom(lambda x: weights * x, lambda x, u: (u * weights * TORCH.array([1, -1]),))
    assert only(dv.check(f, TORCH.random(2)), "wrong").index == (1,)


@pytest.mark.parametrize(("precision", "slip"), [("tf32", 1.003), ("bf16", 1.02)])
@pytest.mark.parametrize("multiplies", [False, True])
def test_torch_flags_for_products_hide_no_wrong_rule(set_precision, precision, slip, multiplies):
    set_precision(torch.backends.mkldnn.matmul, precision)

    def sine(x):
        assert multiplies or x.dtype == torch.float32  # so that it cannot be widened
        return x.sin()

    rule = TORCH.custom(sine, lambda x, u: (slip * u * x.cos(),))
    f = (lambda x: rule(x.outer(x) @ x)) if multiplies else rule
    assert dv.check(f, TORCH.random(4, dtype="float32") / 2).verdict == "wrong"
