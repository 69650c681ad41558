"""A custom autograd Function is seen however it is applied, in every feature."""

from functools import partial

import pytest
import torch
from kits import TORCH
from oracles import close
from torch.autograd import Function

import derivant as dv


class Cube(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


class Scaled(Function):
    """The newer style, with a default, forward mode, and results that have no gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight, slip=1.0):
        return x * weight, x.argmax(), x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])
        ctx.mark_non_differentiable(output[2])
        ctx.slip = inputs[2]

    @staticmethod
    def backward(ctx, g, *_):
        x, weight = ctx.saved_tensors
        return g * weight, ctx.slip * g * x, None

    @staticmethod
    def jvp(ctx, dx, dweight, _):
        x, weight = ctx.saved_tensors
        return dx * weight + x * dweight, None, None


class Reversed(Function):
    """It runs no operator."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return -g


class Doubled(Cube):
    @classmethod
    def apply(cls, x):
        return super().apply(2 * x)


class Borrowing(Function):
    @staticmethod
    def forward(ctx, x):
        return Cube.forward(ctx, x)

    backward = Cube.backward


class Overwriting(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, g):
        return 2 * g


ALIASES = {cls: cls.apply for cls in (Cube, Scaled, Reversed, Doubled, Borrowing, Overwriting)}


@pytest.fixture(params=["looked up", "alias"])
def apply(request):
    if request.param == "alias":
        return lambda cls, *args, **kwargs: ALIASES[cls](*args, **kwargs)
    return lambda cls, *args, **kwargs: cls.apply(*args, **kwargs)


@pytest.mark.parametrize(
    ("cls", "slopes"),
    [(Cube, [4, 13]), (Borrowing, [4, 13]), (Doubled, [25, 97]), (Reversed, [0, 0])],
)
def test_its_rule_is_the_derivative(apply, cls, slopes):
    f, x = lambda x: x + apply(cls, x), TORCH.array([1.0, 2.0])
    close(TORCH.numpy(dv.derivative(f)(x)), slopes)
    close(TORCH.numpy(dv.jacobian(f, x).diagonal()), slopes)
    close(TORCH.numpy(dv.laplacian(lambda x: f(x).sum(), x).gradient), slopes)
    (g := dv.simplify(f))(-x)
    close(TORCH.numpy(TORCH.grad(lambda x: g(x).sum(), x)), slopes)


def test_higher_orders_and_writes_to_its_result(apply):
    f = lambda x: apply(Cube, x).mul_(2)
    close(TORCH.numpy(dv.derivative(f, 2)(TORCH.array([1.0, 2.0]))), [12, 24])
    assert dv.check(f, TORCH.random(3), order=2).ok


def test_a_parameter_that_is_passed_straight_to_it_is_checked(apply):
    weight, x = (
        torch.nn.Parameter(TORCH.random(3, seed=1, dtype="float32")),
        TORCH.random(3, dtype="float32"),
    )
    report = dv.check(lambda x: apply(Scaled, x, weight)[0], x)
    assert report.ok and {"weight", "forward mode", "vmap"} <= set(report.checked), report
    report = dv.check(lambda x: apply(Scaled, x, weight, slip=2.0)[0], x)
    assert {(found.kind, found.op, found.input) for found in report.findings} == {
        ("rule", "Scaled", "weight")
    }
    assert weight.grad is None


def test_pictures_name_it(apply):
    f, x = lambda x: apply(Reversed, apply(Cube, x.sin())).sum(), TORCH.random(5)
    plain = lambda x: Reversed.apply(Cube.apply(x.sin())).sum()
    names = lambda f: [line.split()[0] for line in repr(dv.grad_graph(f, x)).splitlines()[1:]]
    assert "Cube" in repr(dv.grad_graph(f, x)) and names(f) == names(plain)
    assert dv.memory(f, x).saved_bytes == dv.memory(plain, x).saved_bytes > 0


def test_it_may_overwrite_a_view(apply):
    def f(x):
        y = x.sin()
        apply(Overwriting, y[:1])
        return y.sum()

    x = TORCH.random(3)
    assert dv.check(f, x).ok
    assert "Overwriting" in repr(dv.grad_graph(f, x))
    assert dv.memory(f, x).saved_bytes == dv.memory(lambda x: x.sin().sum(), x).saved_bytes


def test_a_map_does_not_batch_it(apply):
    items = [TORCH.random(3)] * 300
    assert "custom backward" in repr(dv.ragged.plan(lambda x: apply(Cube, x.sin()).cos(), items))


def test_an_error_inside_it_leaves_it_working(apply):
    x = TORCH.random(3)
    with pytest.raises(TypeError):
        dv.simplify(lambda x: apply(Cube, x, x))(x)
    close(TORCH.numpy(dv.derivative(partial(apply, Cube))(x)), TORCH.numpy(3 * x * x))


def test_an_alias_that_f_makes_outlives_the_call():
    kept, x = [], TORCH.random(3)
    dv.graph(lambda x: kept.append(Cube.apply) or x, x)
    close(TORCH.numpy(TORCH.grad(lambda x: kept[0](x).sum(), x)), TORCH.numpy(3 * x * x))


def test_f_sees_the_function_as_it_is():
    seen = []
    dv.graph(lambda x: seen.append((Scaled.forward, Scaled.apply)) or x, TORCH.random(3))
    assert seen == [(Scaled.forward, Scaled.apply)]
