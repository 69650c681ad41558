"""`dv.derivative`, against mpmath, closed forms and plain nested autodiff."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from expressions import PROGRAMS, bumpy, clusters, exactly, gaussian, nested, run, worst_error
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax.scipy.linalg import solve
from kits import JAX, TORCH
from oracles import close
from torch import nn

import derivant as dv
from derivant._backends.torch.ops.matrix_functions import determinant

UNSHRUNK = [Phase.generate]


def assert_accurate(kit, f, order, dtype, reach, make=None):
    points, g = clusters(dtype, reach), partial(f, kit.xp)
    true, x = exactly(f, order, points), kit.array(points)
    plain = nested(kit, g, order)
    theirs = worst_error(kit.numpy((jax.jit(plain) if kit is JAX else plain)(x)), true)
    ours = worst_error(kit.numpy((make or dv.derivative)(g, order)(x)), true)
    assert ours <= max(4 * theirs, 6 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("f", "order"), [(gaussian, 2), (gaussian, 6), (bumpy, 2), (bumpy, 4)])
def test_accuracy(kit, f, order, dtype):
    assert_accurate(kit, f, order, dtype, 6)


@settings(max_examples=20, phases=UNSHRUNK)
@given(PROGRAMS, st.integers(1, 3), st.sampled_from(["float32", "float64"]))
def test_random_functions(kit, program, order, dtype):
    assert_accurate(kit, partial(run, program), order, dtype, 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("f", "order"), [(gaussian, 2), (gaussian, 10), (bumpy, 1), (bumpy, 6)])
def test_far_out_the_result_is_zero(kit, f, order, dtype):
    far = 10.0 ** np.linspace(2, 36 if dtype == "float32" else 300, 60)
    found = dv.derivative(partial(f, kit.xp), order)(kit.array([far, -far], dtype))
    assert not kit.numpy(found).any()


def test_a_sum_that_takes_back_what_it_added(kit):
    f = lambda xp, x: (xp.sin(x) + xp.log1p(x**4)) - xp.sin(x)
    assert_accurate(kit, f, 3, "float32", 4)


def test_growth_is_polynomial(kit):
    f, x = partial(bumpy, kit.xp), kit.array(0.4)
    counts = [dv.derivative(f, order).plan(x).after for order in (6, 10, 20)]
    assert counts[0] < 170 and counts[1] < 380 and counts[2] < 1300
    close(kit.numpy(dv.derivative(f, 10)(x)), exactly(bumpy, 10, np.array(0.4)))
    assert dv.derivative(partial(gaussian, kit.xp), 2).plan(x).after <= 7


FUNCTIONS = "exp expm1 log log1p sqrt sin cos tan sinh cosh tanh arcsin arctan arcsinh arctanh abs"


@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_each_function(kit, name):
    f, x = (lambda x: getattr(kit.xp, name)(0.3 + x * x) * x**1.5), kit.array([0.2, 0.6])
    plain = nested(kit, f, 3)
    d = dv.derivative(f, 3)
    close(kit.numpy(d(x)), kit.numpy((jax.jit(plain) if kit is JAX else plain)(x)))
    assert d.plan(x).route == "Taylor mode"


def test_a_network_with_several_inputs_and_outputs(kit):
    weights, apply = kit.mlp(2, 8, 8, 8, 2)
    u = lambda weights, x, t: apply(weights, kit.xp.stack([x, t], -1))
    x, t = kit.random(3, 1), kit.random(4)
    xs, ts = x + 0 * t, t + 0 * x
    u_xxt = dv.derivative(dv.derivative(u, 2, wrt=1), wrt=-1)

    def plain(weights, output):
        u_t = lambda x: nested(kit, lambda t: u(weights, x, t)[..., output], 1)(ts)
        return nested(kit, u_t, 2)(xs)

    wanted = lambda weights: kit.xp.stack([plain(weights, 0), plain(weights, 1)], -1)
    wanted = jax.jit(wanted) if kit is JAX else wanted
    close(kit.numpy(u_xxt(weights, x, t)), kit.numpy(wanted(weights)))
    gradients = [
        kit.flat(kit.grad(lambda weights, g=g: (g(weights) ** 2).sum(), weights))
        for g in (lambda weights: u_xxt(weights, x, t), wanted)
    ]
    close(*gradients)


def test_a_network_takes_one_product_for_each_order_and_layer(kit):
    weights, apply = kit.mlp(1, 8, 8, 8, 1)
    d = dv.derivative(lambda x: apply(weights, x[None])[0], 6)
    terms = d._trace((kit.array(0.1),), {}).expression.terms
    products = [t for t in terms if t.op == "call" and t.attr.name in ("dot_general", "mm")]
    assert len(products) <= 2 + 7 + 7 + 1


def test_a_module_trains_through_its_derivatives(traces):
    net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)).double()
    u = lambda x, t: net(torch.stack([x, t], -1))[..., 0]
    u_xxx, optimiser = dv.derivative(u, 3), torch.optim.SGD(net.parameters(), 0.5)
    for size in 5, 5, 7, 0:
        x, t = TORCH.random(size), TORCH.random(size, seed=1)
        close(TORCH.numpy(u_xxx(x, t)), TORCH.numpy(nested(TORCH, partial(u, t=t), 3)(x)))
        (u_xxx(x, t) - 1).square().sum().backward()
        optimiser.step()
    assert len(traces) == 1


def test_the_third_derivative_of_layer_norm():
    """PyTorch's own is wrong, so the oracle is the layer written out."""
    v, w, x = TORCH.random(4), TORCH.random(4, seed=1), TORCH.array(0.3)
    written = lambda h: (h - h.mean()) / (h.var(correction=0) + 1e-5).sqrt()
    found = dv.derivative(lambda x: nn.functional.layer_norm(x * v + w, [4])[0], 3)(x)
    close(TORCH.numpy(found), TORCH.numpy(nested(TORCH, lambda x: written(x * v + w)[0], 3)(x)))


def test_stopped_gradients_and_surrogate_rules(kit):
    surrogate = kit.custom(kit.xp.floor, lambda x, u: (u * kit.xp.cos(x),))
    x = kit.array([0.3, 1.7])
    for f in (lambda x: x**3 * kit.stop_gradient(x**2)), (lambda x: surrogate(x * x) * x**2):
        wanted = kit.numpy(nested(kit, f, 3)(x))
        close(np.array([float(dv.derivative(f, 3)(point)) for point in x]), wanted)


def test_a_forward_rule_whose_value_has_no_rule():
    step = jax.custom_jvp(lambda x: jnp.round(x))
    step.defjvp(lambda xs, ts: (jnp.round(xs[0]), ts[0]))
    f, d = (lambda x: step(x) ** 2 * x), dv.derivative(lambda x: step(x) ** 2 * x, 2)
    close(d(1.7), jax.grad(jax.grad(f))(1.7))
    assert "computes its value in another way" in d.plan(1.7).route
    softplus = dv.derivative(jax.nn.softplus, 4)
    close(softplus(0.0), -1 / 8)
    assert softplus.plan(0.0).route == "Taylor mode"


def test_a_custom_function_without_a_vmap_rule_is_looped():
    cube = TORCH.custom(lambda x: x**3, lambda x, u: (3 * u * x**2,))
    with pytest.warns(RuntimeWarning, match="loops over the points"):
        found = dv.derivative(lambda x: cube(x) * x)(TORCH.array([1.0, 2.0]))
    assert found.tolist() == [4, 32]


def test_masked_infinite_slopes(kit):
    xp, x = kit.xp, kit.array([4.0, -1.0])
    guarded = lambda x: xp.where(x > 0, xp.sqrt(xp.where(x > 0, x, 1.0)), 0.0)
    for f in guarded, lambda x: xp.sqrt(xp.where(x > 0, x, 0.0)):
        close(kit.numpy(dv.derivative(f, 2)(x)), [-1 / 32, 0])


def _pad(kit, v):
    return jnp.pad(v, 1) if kit is JAX else nn.functional.pad(v, (1, 1))


def _custom_root(v):
    root = jax.custom_jvp(jnp.sqrt)
    root.defjvp(lambda xs, ts: (root(*xs), ts[0] / (2 * root(*xs))))
    return root(v)


def _scanned_root(v):
    return jax.lax.scan(lambda carry, x: (x, jnp.sqrt(carry)), jnp.zeros(()), v)[1]


DROPPED = {
    "pad": lambda kit, v: kit.xp.sqrt(_pad(kit, v)),
    "tril": lambda kit, v: kit.xp.sqrt(kit.xp.tril(v[:, None] * v)),
    "stack": lambda kit, v: kit.xp.sqrt(kit.xp.stack([v, kit.xp.zeros_like(v)])),
    "guard, shifted": lambda kit, v: kit.xp.sqrt(kit.xp.where(v > 1, v + 1, 1.0) - 1),
    "guard, at a pole": lambda kit, v: kit.xp.arccos(kit.xp.where(v < 1, v, 1.0)),
    "underflow": lambda kit, v: kit.xp.sqrt(kit.xp.exp(kit.xp.where(v > 1, v, -1e9))),
    "infinite fill": lambda kit, v: kit.xp.exp(-(kit.xp.where(v > 1, v, np.inf) ** 2)),
    "overflow": lambda kit, v: 1 / (1 + kit.xp.exp(kit.xp.where(v > 1, v, 1e9))),
    "log of an underflow": lambda kit, v: kit.xp.exp(
        kit.xp.log(kit.xp.exp(kit.xp.where(v > 1, v, -1e9)) + 1e-300)
    ),
    "atan2": lambda kit, v: kit.xp.arctan2(kit.relu(v - 1), kit.relu(v - 1) ** 2),
}
DROPPED_IN_ONE = {
    "softshrink": (TORCH, lambda v: nn.functional.softshrink(v, 1.0).sqrt()),
    "masked_fill": (TORCH, lambda v: 1 / (1 + v.masked_fill(v < 1, 1e9).exp())),
    "masked row": (TORCH, lambda v: v.masked_fill(v < 1, -np.inf)[:, None].logsumexp(1).exp()),
    "lgamma": (TORCH, lambda v: (-torch.lgamma(torch.relu(v - 1))).exp()),
    "written row": (TORCH, lambda v: v.clone().index_fill_(0, torch.tensor([0]), 0).sqrt()),
    "cbrt": (JAX, lambda v: jnp.cbrt(jax.nn.relu(v - 1))),
    "custom rule": (JAX, lambda v: _custom_root(jax.nn.relu(v - 1))),
    "first carry": (JAX, _scanned_root),
    "one triangle": (
        JAX,
        lambda v: solve(jnp.triu(jnp.outer(v, v)) + 9 * jnp.eye(2), v, assume_a="pos") ** 2,
    ),
    "index out of bounds": (JAX, lambda v: v[jnp.arange(2) + 1] ** 3),
}


def assert_as_by_reverse_mode(kit, g):
    v, x = kit.array([1.0, 3.0]), kit.array(0.5)
    f = lambda x: g(x * v).sum() + x**3
    plain = nested(kit, f, 2)
    wanted = kit.numpy((jax.jit(plain) if kit is JAX else plain)(x))
    assert np.isfinite(wanted)
    close(kit.numpy(dv.derivative(f, 2)(x)), wanted)


@pytest.mark.parametrize("name", DROPPED)
def test_entries_that_reverse_mode_drops(kit, name):
    assert_as_by_reverse_mode(kit, partial(DROPPED[name], kit))


@pytest.mark.parametrize("name", DROPPED_IN_ONE)
def test_entries_that_one_framework_drops(name):
    assert_as_by_reverse_mode(*DROPPED_IN_ONE[name])


class KeptSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 3 * x * x
        return x**3

    @staticmethod
    def backward(ctx, g):
        return g * ctx.slope


class OnceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


@pytest.mark.parametrize("cube", [KeptSlope.apply, OnceOnly.apply], ids=["kept", "once"])
def test_a_derivative_that_torch_would_lose_is_refused(cube):
    x, w = TORCH.array(2.0), TORCH.array(1.0).requires_grad_()
    with pytest.raises(dv.DerivantError, match="cannot be differentiated"):
        dv.derivative(lambda x: cube(x) + x**2, 2)(x)
    first = dv.derivative(lambda x: cube(w * x))(x)
    assert first == 12
    with pytest.raises(dv.DerivantError, match="cannot be differentiated"):
        first.backward()
    # Its first derivative is all that the weight needs here.
    second = dv.derivative(lambda x: cube(w) * x**2, 2)(x)
    assert (second, *torch.autograd.grad(second, w)) == (2, 6)


def test_a_gradient_without_a_graph_is_refused_in_torch():
    with pytest.raises(dv.DerivantError, match="without create_graph=True"):
        dv.derivative(lambda x: torch.autograd.grad(x**4, x)[0] + x)(TORCH.array(2.0))


def test_looking_for_lost_derivatives_has_no_effect_in_torch():
    calls = TORCH.array(0.0)

    def f(x):
        calls.add_(1)
        return x.detach() * x**2

    assert dv.derivative(f, 2).plan(TORCH.array(2.0)).after and calls == 0


def test_a_determinant_of_fourth_order_gives_no_silent_zero():
    t = TORCH.array(0.0).requires_grad_()
    y, derivatives = determinant(t * torch.eye(4)), []
    for _ in range(4):
        derivatives += torch.autograd.grad(
            derivatives[-1] if derivatives else y, t, create_graph=True
        )
    assert derivatives[:3] == [0, 0, 0] and derivatives[3].isnan()  # it is 24


def test_an_unknown_operation_may_drop_its_own_infinity():
    d = dv.derivative(lambda x: torch.stack([x, x]).norm() + x)
    assert d(zero := TORCH.array(0.0)) == 1
    assert "`linalg_vector_norm` may have an infinite slope" in d.plan(zero).route


def test_common_layers_keep_taylor_mode(kit):
    w, x = kit.random(2, 3), kit.array(0.3)
    layers = jax.nn if kit is JAX else nn.functional

    def u(x, t):
        h = layers.softplus(layers.gelu(kit.relu(kit.xp.stack([x, t]) @ w)))
        h = layers.softmax(layers.silu(layers.softplus(h)), -1)
        h = h / (1 + kit.xp.abs(h)) + kit.xp.log1p(kit.xp.exp(h))
        return kit.xp.sqrt(1 + (h * h).mean()) + (0 if kit is JAX else layers.layer_norm(h, [3])[0])

    assert dv.derivative(dv.derivative(u, 2), wrt=1).plan(x, x).route == "Taylor mode"


def test_a_rule_that_calls_itself_with_another_setting():
    close(dv.derivative(jnp.sinc, 4)(0.0), np.pi**4 / 5)

    @partial(jax.custom_jvp, nondiff_argnums=[0])
    def series(k, x):
        return jnp.full_like(x, k == 4)

    series.defjvp(lambda k, xs, ts: (series(k, *xs), series(k + 1, *xs) * ts[0]))
    f = lambda x: series(0, x) + 2 * series(1, x)
    assert [float(dv.derivative(f, order)(0.0)) for order in (3, 4)] == [2, 1]


@pytest.mark.parametrize("dtype", ["int64", "float64"])
@pytest.mark.parametrize("order", [2, 5])
def test_a_polynomial_at_zero(kit, order, dtype):
    c, powers = [1.0, 2, 3, 4, 5, 6], kit.array(range(6), dtype)
    x, coefficients = kit.array([0.0, -0.5]), kit.array(c)
    d = dv.derivative(lambda x: (coefficients * x**powers).sum(), order)
    close(kit.numpy(d(x)), np.polynomial.Polynomial(c).deriv(order)(kit.numpy(x)))


def test_a_whole_power_written_as_a_float(kit):
    assert float(dv.derivative(lambda x: x**2.0 + x**3.0, 3)(kit.array(0.0))) == 6


def test_the_second_derivative_of_a_determinant():
    a = JAX.random(4, 4)
    d = dv.derivative(lambda x: jnp.linalg.det(x * a), 2)
    close(d(0.5), 12 * 0.5**2 * np.linalg.det(a))


def test_a_table_indexed_by_an_array(kit):
    table = kit.array([1.0, 2.0, 3.0])
    d = dv.derivative(lambda x, k: table[k] * x**3, 2)
    close(kit.numpy(d(kit.array(1.0), kit.array([2, 0, -2]))), [18, 6, 12])


def test_a_write_under_no_grad_keeps_the_gradient():
    def clamped(x):
        y = torch.stack([x, 2 * x]) ** 2
        with torch.no_grad():
            y[1:].clamp_(max=0.5)
        return y.sin().sum()

    v, w, x = TORCH.random(3), TORCH.random(3, seed=1), TORCH.array([0.2, 0.7])
    for f in clamped, lambda x: torch.cosine_similarity(x * v + w, w, 0):
        wanted = [float(nested(TORCH, f, 2)(point).detach()) for point in x]
        close(TORCH.numpy(dv.derivative(f, 2)(x)), wanted)


def test_a_missing_derivative_is_named():
    with pytest.raises(dv.DerivantError, match=r"cannot be differentiated to order 1.*zeta"):
        dv.derivative(lambda x: torch.special.zeta(x, 2.0))(TORCH.array(3.0))


def test_shapes_and_kinds_of_arguments(kit):
    f = lambda x, t, power=2: {"a": x**power * kit.xp.exp(t), "b": (t, 3.0)}
    found = dv.derivative(f, 2)(kit.random(3, 1), kit.array([0.0, 0.0]), power=2)
    assert [kit.numpy(y).tolist() for y in (found["a"], *found["b"])] == [
        [[n, n]] * 3 for n in (2, 0, 0)
    ]
    d = dv.derivative(kit.xp.sin, 2)
    assert [float(d(x)) for x in (1, 1.0, np.float64(1))] == pytest.approx([-np.sin(1)] * 3)
    assert kit.dtype(d(kit.random(2, dtype="bfloat16"))) == "bfloat16"
    assert float(dv.derivative(kit.xp.cos, 0)(kit.array(0.0))) == 1
    wave = dv.derivative(lambda x: kit.xp.exp(2j * x), 3)(kit.array([0.0]))
    close(kit.numpy(wave), [-8j])


def test_it_composes(kit):
    d, x = dv.derivative(kit.xp.sin, 2), kit.random(3)
    mapped = (jax.jit(jax.vmap(d)) if kit is JAX else torch.vmap(d))(x)
    inner = dv.derivative(lambda y: d(y) * 1, 1)(x)
    scaled = kit.grad(lambda a: dv.derivative(lambda y: kit.xp.sin(a * y))(x).sum(), kit.array(1.0))
    x = kit.numpy(x)
    wanted = [*-np.sin(x), *-np.cos(x), (np.cos(x) - x * np.sin(x)).sum()]
    close(np.concatenate([kit.flat(y) for y in (mapped, inner, scaled)]), wanted)


def test_a_long_chain_needs_no_recursion(monkeypatch):
    monkeypatch.setattr("derivant._staging.pipeline.WORK", 10_000)

    def f(x):
        for _ in range(400):
            x = x + 1e-3 * x.sin()
        return x

    x = TORCH.array([0.3])
    close(TORCH.numpy(dv.derivative(f, 3)(x)), TORCH.numpy(nested(TORCH, f, 3)(x)))


def test_bad_input(kit):
    sin, x = kit.xp.sin, kit.random(3)
    for call, kind, message in [
        (lambda: dv.derivative(sin, -1), ValueError, "order is -1"),
        (lambda: dv.derivative(sin, 0.5), ValueError, "order is 0.5"),
        (lambda: dv.derivative(sin, wrt=(0, 1)), TypeError, "nest for more"),
        (lambda: dv.derivative(sin, wrt=1)(x), ValueError, "names argument 1"),
        (lambda: dv.derivative(lambda x: x[0] * x[1])(x), TypeError, "cannot take scalars.*test_d"),
        (lambda: dv.derivative(sin)(kit.array([1, 2])), TypeError, "is int64"),
        (lambda: dv.derivative(lambda p: p[0])([x]), TypeError, "neither a number nor an array"),
        (lambda: dv.derivative(lambda x: x > 0)(x), TypeError, "other than floating"),
        (lambda: dv.derivative(lambda x, t: x * t)(x, x[:2]), ValueError, "do not broadcast"),
        (lambda: dv.derivative(lambda x: x if x > 0 else -x)(x), RuntimeError, "reads a value"),
    ]:
        with pytest.raises(kind, match=message) as raised:
            call()
        assert isinstance(raised.value, dv.DerivantError)


def test_a_kernel_that_torch_maps_wrongly_is_looped_over():
    matrix, sides = TORCH.random(2, 2), TORCH.random(3, 2, 2)

    def f(t):
        return torch.linalg.lu_solve(*torch.linalg.lu_factor(matrix + t), sides).sum()

    points = TORCH.random(4)
    with pytest.warns(RuntimeWarning, match="vmap can get `linalg_lu_solve` wrong"):
        slopes = dv.derivative(f)(points)
    wanted = [torch.func.grad(f)(t) for t in points]
    close(TORCH.numpy(slopes), TORCH.numpy(torch.stack(wanted)))
