"""Bad input, the report as people see it, and `derivant.testing`."""

import inspect
import re
from html.parser import HTMLParser

import jax
import jax.test_util
import numpy as np
import pytest
import torch
from kits import JAX, TORCH, line_of, random
from torch.autograd.gradcheck import GradcheckError

import derivant as dv
from derivant import testing
from derivant.testing import assert_gradients, check_grads, gradcheck, gradgradcheck


def refusal(kind, words, *args, **options):
    with pytest.raises(kind, match=words) as caught:
        dv.check(*args, **options)
    assert isinstance(caught.value, dv.DerivantError)
    assert __file__ in str(caught.value) and "Fix:" in str(caught.value)
    return caught.value


def test_a_function_that_raises(kit):
    error = refusal(ValueError, "f raised KeyError", lambda x: {}["a"], kit.random(2))
    assert isinstance(error.__cause__, KeyError)


def test_no_arrays_come_back(kit):
    for f in (lambda x: None, lambda x: "x", lambda x: x > 0, lambda x: x[:0], lambda x: 1.0):
        refusal(TypeError, "f returned", f, kit.random(2))


def test_a_result_that_changes_shape(kit):
    refusal(ValueError, "changes shape", lambda x: x[x > 0], kit.array([0.0, 1.0], "float64"))
    sizes = iter(range(1, 99))
    refusal(ValueError, "changes shape", lambda x: x[: next(sizes)], kit.random(99))


def test_nothing_to_differentiate(kit):
    refusal(TypeError, "nothing to differentiate", lambda n: n * 1.5, kit.array([1, 2]))
    refusal(TypeError, "no floating", lambda x, n: x * n, kit.random(2), kit.array(2), wrt=1)


@pytest.mark.parametrize(
    ("kind", "words", "options"),
    [
        (TypeError, "no option 'modes'", {"modes": ("fwdd",)}),
        (TypeError, "did you mean order", {"ordr": 2}),
        (TypeError, "no tolerances", {"atol": 1e-3}),
        (ValueError, "order is 0", {"order": 0}),
        (TypeError, "order is 1.5", {"order": 1.5}),
        (TypeError, "seed is None", {"seed": None}),
        (ValueError, "wrt is empty", {"wrt": ()}),
        (ValueError, "names argument 3", {"wrt": 3}),
        (TypeError, "wrt holds a str", {"wrt": "x"}),
        (ValueError, "reads no", {"wrt": torch.nn.Linear(1, 1)}),
        (TypeError, "vjp is a int", {"vjp": 1}),
        (ValueError, "project failed", {"project": lambda v: v[:1]}),
        (ValueError, "shapes", {"reference": lambda x: x[:1]}),
    ],
)
def test_bad_options(kind, words, options):
    refusal(kind, words, torch.sin, TORCH.random(2), **options)


def test_numpy_needs_a_rule():
    refusal(TypeError, "vjp=", lambda x: np.sin(x), random(2))
    refusal(ValueError, "higher order", np.sin, random(2), vjp=lambda xs, u: u, order=2)


def test_mixed_frameworks():
    refusal(TypeError, "mixed", lambda a, b: a, JAX.random(1), TORCH.random(1))


def test_under_a_transform():
    with pytest.raises(RuntimeError, match="outside any transform"):
        jax.jit(lambda x: dv.check(JAX.xp.sin, x))(1.0)


def test_a_python_float_goes_to_the_framework_that_f_uses(kit):
    assert dv.check(lambda x: kit.xp.sin(x), 0.5).ok


def test_the_text_is_a_few_lines(kit):
    bad = kit.custom(kit.xp.sin, lambda x, u: (-u * kit.xp.cos(x),), "Flipped")
    weights, apply = kit.mlp(3, 3, 3, 3, 1, activation=lambda h: bad(h))
    lines = str(dv.check(apply, weights, kit.random(3))).splitlines()
    assert lines[0].startswith("wrong") and len(lines) <= 6
    assert f"`Flipped` at {__file__}:{line_of(test_the_text_is_a_few_lines, 2)}" in lines[1]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("size", [4, 1000])
def test_the_heat_map_marks_the_wrong_entry(size):
    signs = np.where(np.arange(size) == 2, -1, 1)
    page = Page(dv.check(np.copy, random(size), vjp=lambda xs, u: u * signs)._repr_html_())
    fills = [attrs["fill"] for tag, attrs in page.tags if tag == "rect"]
    side = min(size, 9)
    assert len(fills) == 3 * side**2
    assert [i for i, fill in enumerate(fills[-(side**2) :]) if fill != "#ffffff"] == [2 * side + 2]


def test_names_stay_text():
    name = '<script>"\x1b[31m'
    bad = TORCH.custom(torch.sin, lambda x, u: (u,), name)
    report = dv.check(lambda p: {name: bad(p[name])}, {name: TORCH.random(2)})
    page = Page(report._repr_html_())
    assert {tag for tag, _ in page.tags} == {"div", "pre", "svg", "rect", "title", "p"}
    assert "<script>" in page.text and "\x1b" not in page.text + str(report)


def test_assert_gradients(kit):
    f, x = lambda x: x * kit.stop_gradient(x), kit.random(2)
    with pytest.raises(AssertionError, match="gradient cut by"):
        assert_gradients(f, x)
    assert assert_gradients(f, x, allow={"cut"}).findings[0].kind == "cut"
    with pytest.raises(AssertionError, match="nothing to check"):
        assert_gradients(kit.stop_gradient, x, allow={"cut"})
    bad = kit.custom(kit.xp.sin, lambda x, u: (u,))
    with pytest.raises(AssertionError, match="custom rule") as caught:
        assert_gradients(lambda x: bad(f(x)), x, allow={"cut"})
    assert "cut by" not in str(caught.value)
    with pytest.raises(AssertionError, match="nonsmooth"):
        assert_gradients(kit.relu, 0 * x)


@pytest.mark.parametrize("kind", ["detach", "undecided"])
def test_allow_takes_only_kinds(kind):
    with pytest.raises(ValueError, match="choose among rule"):
        assert_gradients(torch.sin, TORCH.random(1), allow={kind})


def test_allowing_a_nan_does_not_pass_unchecked():
    with pytest.raises(AssertionError, match="undecided"):
        assert_gradients(torch.sqrt, -torch.ones(1), allow={"nonfinite"})


@pytest.mark.parametrize(
    "original", [torch.autograd.gradcheck, torch.autograd.gradgradcheck, jax.test_util.check_grads]
)
def test_drop_ins_take_the_originals_arguments(original):
    ours, theirs = (
        [(p.name, p.kind) for p in inspect.signature(function).parameters.values()]
        for function in (getattr(testing, original.__name__), original)
    )
    assert ours == theirs


def test_gradcheck():
    x, bad = (
        torch.randn(3, requires_grad=True),
        TORCH.custom(torch.sin, lambda x, u: (1.01 * u * x.cos(),)),
    )
    assert gradcheck(torch.sin, x, check_forward_ad=True, check_batched_grad=True) is True
    assert gradcheck(lambda x, y: x * y.detach(), (x, torch.randn(3)), eps=1e-6, fast_mode=True)
    with pytest.raises(GradcheckError, match=r"1\.01 times"):
        gradcheck(bad, (x,))
    assert gradcheck(bad, (x,), raise_exception=False) is False
    assert gradcheck(bad, (x,), rtol=0.02)
    with pytest.raises(GradcheckError, match="cut by"):
        gradcheck(lambda x: x.detach() * 2, x)
    with pytest.raises(NotImplementedError):
        gradcheck(TORCH.custom(torch.clone, lambda x, u: (u,)), x, check_forward_ad=True)
    with pytest.raises(ValueError, match="requires grad"):
        gradcheck(torch.sin, x.detach())
    with pytest.raises(AssertionError, match="check nothing"):
        gradcheck(torch.sin, x, check_backward_ad=False)
    with pytest.raises(KeyError):
        gradcheck(lambda x: {}[0], x)


def test_gradgradcheck():
    x = TORCH.random(3).requires_grad_()
    assert gradgradcheck(torch.sin, x, check_fwd_over_rev=True, gen_non_contig_grad_outputs=True)
    assert gradgradcheck(lambda x: 2 * x, x, torch.ones(3))
    once = TORCH.custom(torch.sin, lambda x, u: (u * x.detach().cos(),))
    assert gradcheck(once, x)
    with pytest.raises(GradcheckError, match="reverse over reverse"):
        gradgradcheck(once, x)
    with pytest.raises(ValueError, match="grad_outputs"):
        gradgradcheck(torch.sin, x, torch.ones(2))


def test_check_grads():
    sine = JAX.custom(JAX.xp.sin, lambda x, u: (u * JAX.xp.cos(x),))
    assert check_grads(JAX.xp.sin, (np.float32(1),), 2) is None
    assert check_grads(lambda x: x * x, (3.0,), 1) is None
    check_grads(sine, (JAX.random(2),), order=1, modes=["rev"])
    with pytest.raises(TypeError, match="forward-mode"):
        check_grads(sine, (JAX.random(2),), order=1)
    with pytest.raises(AssertionError, match=re.escape("`sqrt`")):
        check_grads(JAX.xp.sqrt, (-1.0,), 1)
    for modes in (["reverse"], []):
        with pytest.raises(ValueError, match="choose among"):
            check_grads(JAX.xp.sin, (1.0,), 1, modes=modes)
