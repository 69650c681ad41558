"""`dv.partials`, against nested reverse mode, SymPy and closed forms."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from kits import JAX, TORCH, line_of, random
from operator_oracles import (
    assert_as_by_reverse_mode,
    by_reverse_mode,
    calls_in,
    products_in,
    route_of,
)
from oracles import close
from test_differential import OPERATORS, laplace
from torch import nn

import derivant as dv
from benchmarks.allocator import jax_peak, torch_peak

Dt, Dx, Dy = map(dv.D, range(3))
FLOW = [1, Dt, Dx, Dy, Dx**2 + Dy**2]
QUICK = settings(max_examples=12, phases=[Phase.generate])
ACTIVATIONS = {
    "tanh": lambda xp, z: xp.tanh(z),
    "sine": lambda xp, z: xp.sin(2 * z),
    "swish": lambda xp, z: z / (1 + xp.exp(-z)),
    "gauss": lambda xp, z: xp.exp(-(z**2)),
    "root": lambda xp, z: xp.sqrt(1 + z * z),
    "log": lambda xp, z: xp.log(2 + xp.cos(z)),
}
LAYERS = st.lists(
    st.tuples(st.sampled_from(list(ACTIVATIONS)), st.sampled_from(["plain", "skip", "gate"])),
    min_size=1,
    max_size=2,
)


def network(xp, layers, weights, h):
    """On a list of columns, so that SymPy can run it too."""
    for (name, kind), w in zip(layers, weights, strict=True):
        mixed = [sum(a * w[i][j] for i, a in enumerate(h)) + w[3][j] for j in range(3)]
        z = [ACTIVATIONS[name](xp, a) for a in mixed]
        h = (
            z
            if kind == "plain"
            else [a + b if kind == "skip" else a * b for a, b in zip(z, h, strict=True)]
        )
    return h[0] * h[1] + h[2]


@QUICK
@given(LAYERS, st.lists(OPERATORS.filter(lambda x: x.order < 4), min_size=1, max_size=2))
def test_random_operators_on_random_networks(kit, layers, operators):
    def apply(weights, h):
        for (name, kind), w in zip(layers, weights, strict=True):
            z = ACTIVATIONS[name](kit.xp, h @ w[:3] + w[3])
            h = z if kind == "plain" else z + h if kind == "skip" else z * h
        return h[:, 0] * h[:, 1] + h[:, 2]

    weights = [kit.random(4, 3, seed=i) / 2 for i in range(len(layers))]
    assert_as_by_reverse_mode(kit, apply, weights, kit.random(4, 3), operators)


@QUICK
@given(LAYERS.map(lambda layers: layers[:1]), OPERATORS)
def test_random_operators_against_sympy(kit, layers, operator):
    xs, weights, point = sympy.symbols("t x y"), [random(4, 3).round(1).tolist()], random(3)
    y, wanted = network(sympy, layers, weights, xs), 0
    for index, coefficient in operator.terms:
        derivative = y.diff(*((xs[i], power) for i, power in index)) if index else y
        wanted += coefficient * float(
            derivative.xreplace(dict(zip(xs, map(sympy.Float, point), strict=True)))
        )
    f = lambda x: network(kit.xp, layers, weights, list(x))
    close(kit.numpy(dv.partials(f, kit.array(point), [operator])[0]), wanted, 1e-9, 1e-12)


def test_a_closed_form_at_high_order(kit):
    k, x = random(5), kit.random(6, 5)
    f = lambda x: kit.xp.sin(x @ kit.array(k))
    (found,) = dv.partials(f, x, [laplace(5) ** 3], batched=True)
    close(kit.numpy(found), -((k @ k) ** 3) * np.sin(kit.numpy(x) @ k))


def test_each_stream_takes_one_product_for_each_hidden_layer(kit):
    weights, apply = kit.mlp(3, 16, 16, 16, 3)
    step = dv.simplify(lambda x: dv.partials(partial(apply, weights), x, FLOW, batched=True))
    x = kit.random(50, 3)
    assert step.plan(x).operators == (
        "[1, D(0), D(1), D(2), D(1)**2 + D(2)**2] by jets in 5 streams",
    )
    assert products_in(step, x) == 4 + 3 * 5
    if kit is TORCH:  # the first layer's tangents are the same at all points
        calls = [t.attr for t in step._trace((x,), {}).expression.terms if t.op == "call"]
        assert sum(call.specs[0].shape == (1, 16) for call in calls) == 3


def test_trees_in_and_out(kit):
    def f(columns):
        t, x = columns["t"], columns["xy"]
        return {"u": t * x[:, :1] ** 3, "rest": (kit.xp.sin(x * t), x[:, 0] > 0, "name")}

    t, x = kit.random(4, 1), kit.random(4, 2)
    value, u_xt, zero, twice = dv.partials(f, {"t": t, "xy": x}, [1, Dx * Dt, 0, 2], batched=True)
    t, x = kit.numpy(t), kit.numpy(x)
    close(kit.numpy(u_xt["u"]), 3 * x[:, :1] ** 2)
    angle = x[:, 0] * t[:, 0]
    close(
        kit.numpy(u_xt["rest"][0]), np.stack([np.cos(angle) - angle * np.sin(angle), 0 * angle], 1)
    )
    assert (kit.numpy(value["rest"][1]) == (x[:, 0] > 0)).all() and value["rest"][2] == "name"
    assert u_xt["rest"][1:] == (None, None) and not kit.flat(zero).any()
    close(kit.flat(twice), 2 * kit.flat(value))


@pytest.mark.parametrize("count", [0, 1, 2])
def test_tiny_batches(kit, count):
    x = kit.random(count, 2)
    value, mixed = dv.partials(lambda x: x[:, 0] ** 2 * x[:, 1], x, [1, Dt * Dx], batched=True)
    close(kit.numpy(mixed), 2 * kit.numpy(x)[:, 0])
    assert value.shape == (count,)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_dtype_is_that_of_f(kit, dtype):
    x = kit.random(5, 2, dtype=dtype)
    (found,) = dv.partials(lambda x: kit.xp.sin(x).sum(1), x, [0.1 * laplace(2)], batched=True)
    assert kit.dtype(found) == dtype
    close(kit.numpy(found), -0.1 * np.sin(kit.numpy(x)).sum(1), 0.03)


def test_the_route_is_chosen_by_cost(kit):
    (weights, apply), x = kit.mlp(12, 64, 64, 1), kit.random(500, 12)
    f, gradient = partial(apply, weights), list(map(dv.D, range(12)))
    for operators, route in [
        (gradient, "reverse mode"),
        ([*gradient, *(Dt * d for d in gradient)], "reverse mode, and then jets in 2 streams"),
        ([laplace(12)], "jets in 14 streams"),
    ]:
        assert route_of(f, x, operators) == route
        assert_as_by_reverse_mode(kit, apply, weights, x, operators[-2:] + operators[:1])
        found, wanted = (
            dv.partials(f, x, operators, batched=True),
            by_reverse_mode(kit, f, x, operators),
        )
        close(kit.flat(found), kit.flat(wanted))


def _softmax(kit, z):
    return jax.nn.softmax(z, -1) if kit is JAX else z.softmax(-1)


def _matrix(kit, z):
    return z[:, :4].reshape(-1, 2, 2) / 3 + 2 * kit.array(np.eye(2))


def _layer_norm(kit, z):
    if kit is JAX:
        return jax.nn.standardize(z, -1, algorithm="stable")
    centred = z - z.mean(-1, True)
    return centred / (centred.square().mean(-1, True) + 1e-5).sqrt()


def _triangular(kit, z):
    if kit is JAX:
        return jax.scipy.linalg.solve_triangular(
            _matrix(kit, z), z[:, 4:, None], lower=True, trans=1
        )
    return torch.linalg.solve_triangular(_matrix(kit, z), z[:, None, 4:], upper=True, left=False)


def _layers(kit):
    return jax.nn if kit is JAX else nn.functional


HEADS = {
    "softmax": lambda kit, z: _softmax(kit, z)[:, 0],
    "log softmax": lambda kit, z: _layers(kit).log_softmax(z, -1)[:, 0],
    "attention": lambda kit, z: (
        _softmax(kit, z[:, :3, None] * z[:, None, 3:]) @ z[:, :3, None]
    ).sum(1),
    "normalisation": lambda kit, z: _layer_norm(kit, z)[:, 0],
    "log determinant": lambda kit, z: kit.xp.linalg.slogdet(_matrix(kit, z))[1],
    "solve": lambda kit, z: kit.xp.linalg.solve(_matrix(kit, z), z[:, 4:, None])[:, 0],
    "inverse": lambda kit, z: kit.xp.linalg.inv(_matrix(kit, z))[:, 0, 1],
    "triangular solve": lambda kit, z: _triangular(kit, z).sum((1, 2)),
    "gelu": lambda kit, z: _layers(kit).gelu(z).sum(1),
    "silu": lambda kit, z: _layers(kit).silu(z).sum(1),
    "softplus": lambda kit, z: _layers(kit).softplus(z).sum(1),
    "elu": lambda kit, z: _layers(kit).elu(z).sum(1),
    "relu cubed": lambda kit, z: (kit.relu(z) ** 3).sum(1),
    "two arguments": lambda kit, z: (
        (2 + z[:, 0] ** 2) ** z[:, 1] + kit.xp.arctan2(z[:, 2], z[:, 3])
    ),
    "product": lambda kit, z: (z * (1 - z)).prod(1),
    "stopped": lambda kit, z: (kit.xp.sin(z) * kit.stop_gradient(z)).sum(1),
    "complex": lambda kit, z: (kit.xp.exp(1j * z[:, 0]) / (2 + 1j * z[:, 1])).real,
}


def with_head(kit, head):
    return lambda w, x: head(kit, kit.xp.tanh(x @ w))


@pytest.mark.parametrize("name", HEADS)
def test_operations_by_jets(kit, name):
    apply, w, x = with_head(kit, HEADS[name]), kit.random(2, 6), kit.random(3, 2)
    operators = [Dt * laplace(2), Dx]
    assert route_of(partial(apply, w), x, operators).startswith("jets")
    assert_as_by_reverse_mode(kit, apply, w, x, operators)


@pytest.mark.parametrize(
    "name", ["softmax", "normalisation", "log determinant", "solve", "complex", "gelu"]
)
def test_the_cost_is_polynomial_in_the_order(kit, name):
    f, x = partial(with_head(kit, HEADS[name]), kit.random(2, 6)), kit.random(3, 2)

    def operations(order):
        staged = dv.simplify(lambda x: dv.partials(f, x, [Dx**order], batched=True), exact=True)
        return len(calls_in(staged, x)) if kit is JAX else staged.plan(x).after

    low, high = operations(4), operations(8)
    assert high < 2**3 * low


def test_fused_layers_have_right_higher_derivatives_in_torch():
    fused = lambda kit, z: nn.functional.layer_norm(z, [6])[:, 0]
    w, x, operators = TORCH.random(2, 6), TORCH.random(3, 2), [laplace(2) ** 2]
    found = dv.partials(partial(with_head(TORCH, fused), w), x, operators, batched=True)
    written = partial(with_head(TORCH, HEADS["normalisation"]), w)
    close(TORCH.flat(found), TORCH.flat(by_reverse_mode(TORCH, written, x, operators)))


def test_a_determinant(kit):
    a, b, x = kit.random(3, 3), kit.random(3, 3, seed=1), kit.random(4, 2)
    f = lambda x: kit.xp.linalg.det(x[:, :1, None] * a + x[:, 1:, None] * b)
    third, fourth = dv.partials(f, x, [Dt**3, Dt**2 * Dx**2], batched=True)
    close(kit.numpy(third), np.full(4, 6 * np.linalg.det(kit.numpy(a))), 1e-7)
    close(kit.numpy(fourth), np.zeros(4), 0, 1e-6)


def test_a_complex_result(kit):
    x = kit.random(4, 2)
    wave = lambda x: kit.xp.exp(1j * (2 * x[:, 1] - 4 * x[:, 0]))
    value, u_t, u_xx = dv.partials(wave, x, [1, Dt, Dx**2], batched=True)
    close(kit.numpy(u_t), -4j * kit.numpy(value))
    close(kit.numpy(u_xx), -4 * kit.numpy(value))


def recurrence(scan, w, x):
    def step(carry, row):
        h, count = carry
        return (jnp.tanh(h * row + x) / (1 + h * h), count + 1), h * count

    (h, _), history = scan(step, (jnp.sin(x), 0), w)
    return (h + history.sum(0)).sum(1)


def test_a_scan_in_jax():
    w, x = JAX.random(3, 2), JAX.random(4, 2)
    apply = partial(recurrence, partial(jax.lax.scan, reverse=True))
    assert route_of(partial(apply, w), x, [laplace(2)]) == "jets in 4 streams"
    assert_as_by_reverse_mode(JAX, apply, w, x, [Dt * laplace(2)])


def test_order_eight_through_a_scan_in_jax():
    step = lambda x, h, _: (jnp.sin(h) * x + 0.1, None)
    scanned = lambda x: jax.lax.scan(partial(step, x), 0.3, None, 10)[0]

    def unrolled(x, h=0.3):
        for _ in range(10):
            h = step(x, h, None)[0]
        return h

    d = dv.derivative(scanned, 8)
    close(d(0.7), dv.derivative(unrolled, 8)(0.7))
    assert d.plan(0.7).route == "Taylor mode"
    assert str(jax.make_jaxpr(d)(0.7)).count("\n") < 600


def test_branches_and_loops_in_jax():
    def f(x):
        y = jax.lax.cond(x[0] > 0, lambda: jnp.sin(x[0] * x[1]), lambda: x[1] ** 3)
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * y), (0, y))[1]

    def plain(x):
        return jnp.where(x[:, 0] > 0, jnp.sin(x[:, 0] * x[:, 1]), x[:, 1] ** 3) ** 3

    for point in [0.5, 2.0], [-0.5, 2.0]:
        (found,) = dv.partials(f, jnp.array(point), [laplace(2)])
        close(found, by_reverse_mode(JAX, plain, jnp.array([point]), [laplace(2)])[0][0])


SLOW = {
    "masked root": (
        lambda kit, z: kit.xp.sqrt(kit.relu(z)).sum(1),
        "nested reverse mode, because `sqrt` at ",
    ),
    "surrogate": (
        lambda kit, z: (kit.custom(kit.xp.floor, lambda x, u: (u * kit.xp.cos(x),))(3 * z) * z).sum(
            1
        ),
        "nested Jacobians, because `Planted` at ",
    ),
}


@pytest.mark.parametrize("name", SLOW)
def test_what_jets_could_get_wrong_goes_by_reverse_mode(kit, name):
    head, route = SLOW[name]
    apply, w, x = with_head(kit, head), kit.random(2, 6), kit.random(3, 2)
    assert route_of(partial(apply, w), x, [Dx**2]).startswith(route)
    assert_as_by_reverse_mode(kit, apply, w, x, [1, laplace(2) - Dt, Dx**3])


def test_python_control_flow(kit):
    f = lambda x: x[0] ** 3 * x[1] if x[0] > 0 else x[1] ** 4
    assert [float(dv.partials(f, kit.array([s, 2.0]), [laplace(2)])[0]) for s in (1.0, -1.0)] == [
        12,
        48,
    ]


def test_data_that_differs_by_point_comes_by_closure(kit):
    (branch, apply), (trunk, _) = kit.mlp(7, 5, 4), kit.mlp(2, 5, 4)
    sensors, x = kit.random(40, 7), kit.random(40, 2)
    deeponet = lambda weights, x: (apply(weights[0], sensors) * apply(weights[1], x)).sum(1)
    for memory in None, 6000:
        assert_as_by_reverse_mode(kit, deeponet, (branch, trunk), x, [Dt - Dx**2], memory=memory)
    assert "points at a time" in route_of(
        partial(deeponet, (branch, trunk)), x, [Dt - Dx**2], memory=6000
    )


def test_a_spline_from_a_table(kit):
    def spline(table, x):
        cell = kit.xp.floor(4 * x[:, 0])
        index = cell.astype(int) if kit is JAX else cell.long()
        t = 4 * x[:, 0] - cell
        return sum(table[index, k] * t**k for k in range(4)) * kit.xp.sin(x[:, 1])

    table, x = kit.random(4, 4), kit.array(np.random.default_rng(0).uniform(0, 1, (6, 2)))
    assert route_of(partial(spline, table), x, [laplace(2)]) == "jets in 4 streams"
    assert_as_by_reverse_mode(kit, spline, table, x, [laplace(2), Dt**3])


def test_it_nests(kit):
    (weights, apply), x = kit.mlp(2, 8, 8, 1), kit.random(5, 2)
    k = lambda x: 1 + x[:, :1] ** 2 * x[:, 1:]

    def divergence(way, weights):
        def flux(x):
            gradient = way(partial(apply, weights), x, [Dt, Dx])
            return k(x) * kit.xp.concatenate(gradient, 1)

        along_t, along_x = way(flux, x, [Dt, Dx])
        return along_t[:, 0] + along_x[:, 1]

    def written(weights):
        u_t, u_x, total = by_reverse_mode(kit, partial(apply, weights), x, [Dt, Dx, laplace(2)])
        return (k(x) * total + 2 * x[:, :1] * x[:, 1:] * u_t + x[:, :1] ** 2 * u_x)[:, 0]

    nested = partial(divergence, partial(dv.partials, batched=True))
    close(kit.numpy(nested(weights)), kit.numpy(written(weights)))
    close(
        *(kit.flat(kit.grad(lambda w, g=g: (g(w) ** 2).sum(), weights)) for g in (nested, written))
    )


def test_it_composes_with_the_other_calls(kit):
    x = kit.random(3, 2)
    cubes = lambda x: (x**3).sum(-1) * x[..., 0]
    second = lambda x: dv.partials(cubes, x, [Dx**2], batched=True)[0]  # 6 x₀ x₁
    close(kit.numpy(dv.jacobian(second, x, batched=True).dense())[:, 0], 6 * kit.numpy(x)[:, ::-1])
    close(kit.numpy(kit.grad(lambda x: second(x).sum(), x)), 6 * kit.numpy(x)[:, ::-1])
    one = lambda x: dv.partials(cubes, x, [Dx**2])[0]
    mapped = jax.vmap(one) if kit is JAX else torch.vmap(dv.simplify(one))
    close(kit.numpy(mapped(x)), kit.numpy(second(x)))
    trace = lambda x: dv.jacobian(lambda x: x**4, x, batched=True).trace()
    close(kit.numpy(dv.partials(trace, x, [Dx**2], batched=True)[0]), 24 * kit.numpy(x)[:, 1])
    assert dv.check(second, x).verdict == "correct"


def test_it_is_never_stale(kit):
    x, state = kit.random(3, 1), {"power": 3, "rate": 1.0, "table": np.ones(1), "w": kit.array(1.0)}

    def f(x):
        table = state["table"] if kit is JAX else torch.from_numpy(state["table"]).to(x.device)
        return (
            kit.xp.sqrt(kit.relu(x * x + 1)) ** 2
            + state["rate"] * state["w"] * table * x ** state["power"]
        )

    for change in {}, {"rate": 2.0}, {"rate": 3.0}, {"power": 4}, {"w": kit.array(5.0)}, {}:
        state |= change
        state["table"] += 1
        n, scale = state["power"], state["rate"] * float(state["w"]) * state["table"]
        wanted = 2 + scale * n * (n - 1) * kit.numpy(x) ** (n - 2)
        close(kit.numpy(dv.partials(f, x, [Dt**2], batched=True)[0]), wanted)


def test_the_work_on_a_trace_is_done_once(kit, monkeypatch):
    from derivant._operators.partials import programs

    made, original = [], programs.within_budget
    monkeypatch.setattr(
        programs, "within_budget", lambda *a, **k: made.append(1) or original(*a, **k)
    )
    for seed in range(3):
        w = kit.random(2, 9, seed=seed)
        dv.partials(lambda x, w=w: kit.relu(x @ w) ** 3, kit.random(4, 2), [Dx**2], batched=True)
    assert len(made) == 1


def test_effects_happen_once_in_torch():
    net = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, 1)).double()
    x, calls, count = TORCH.random(5, 2), [], torch.zeros(())

    def f(x):
        calls.append(count.add_(1).item())
        return net(x)

    torch.manual_seed(1)
    value, u_x, u_xx = dv.partials(f, x, [1, Dx, Dx**2], batched=True)
    after = torch.rand(())
    assert calls == [1] and count == 1
    torch.manual_seed(1)
    y = net(x.requires_grad_())
    assert torch.rand(()) == after
    wanted = by_reverse_mode(TORCH, lambda _: y, x, [1])[0]
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    second = torch.autograd.grad(gradient[:, 1].sum(), x)[0]
    close(TORCH.flat([value, u_x, u_xx]), TORCH.flat([wanted, gradient[:, 1], second[:, 1]]))


def test_modes_in_torch():
    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    x, call = torch.randn(5, 2), lambda f, x: dv.partials(f, x, [Dx**2], batched=True)[0]
    wanted = by_reverse_mode(TORCH, net, x, [Dx**2])[0]
    for mode in torch.inference_mode, torch.no_grad:
        with mode():
            found = call(net, x.clone())
        assert not found.requires_grad
        close(TORCH.numpy(found), TORCH.numpy(wanted), 1e-5)
    with torch.autocast(x.device.type, torch.bfloat16):
        close(TORCH.numpy(call(net, x)), TORCH.numpy(wanted), 0.1)
    close(TORCH.numpy(torch.compile(call, backend="eager")(net, x)), TORCH.numpy(wanted), 1e-5)
    loss = lambda weights: call(lambda x: torch.func.functional_call(net, weights, x), x).sum()
    gradients = torch.func.grad(dv.simplify(loss))(dict(net.named_parameters()))
    plain = torch.autograd.grad(wanted.sum(), list(net.parameters()), materialize_grads=True)
    close(TORCH.flat(list(gradients.values())), TORCH.flat(plain), 1e-5)


def test_what_torch_would_lose_is_refused_or_followed():
    x = TORCH.random(3, 1)

    def without_graph(x):
        return torch.autograd.grad((x**4).sum(), x)[0] + x

    with pytest.raises(dv.DerivantError, match="without create_graph=True"):
        dv.partials(without_graph, x, [Dt**2], batched=True)
    for scale in 1, 2, 3:  # a number that Python has read is a constant, as it is to autograd
        (found,) = dv.partials(lambda x: x**2 * x[0, 0].item(), scale * x, [Dt**2], batched=True)
        close(TORCH.numpy(found), np.full((3, 1), 2 * scale * float(x[0, 0])))

    def hooked(x):
        y = x * 1
        y.register_hook(lambda u: 2 * u)
        return y**2

    close(TORCH.numpy(dv.partials(hooked, x, [Dt], batched=True)[0]), 4 * TORCH.numpy(x))


@pytest.mark.parametrize("differentiate", [False, True])
def test_memory_is_within_the_budget_at_ten_times_the_points(kit, differentiate):
    weights, apply = kit.mlp(2, 32, 32, 32, 1, dtype="float32")
    peak, budget = jax_peak if kit is JAX else torch_peak, 2_000_000

    def loss(weights, x):
        f = partial(apply, weights)
        return dv.partials(f, x, [laplace(2) ** 2], batched=True, memory=budget)[0].sum()

    for count in 301, 3010:
        x = kit.random(count, 2, dtype="float32")
        ordinary = peak(lambda w, x: kit.grad(lambda p: apply(*p).sum(), (w, x)), weights, x)
        work = (lambda w, x: kit.grad(partial(loss, x=x), w)) if differentiate else loss
        if kit is TORCH:
            work(weights, x)  # a first call also traces f, and keeps its values meanwhile
        assert peak(work, weights, x) - ordinary <= budget


@pytest.mark.parametrize("name", ["attention", "softplus", "gelu", "normalisation", "masked root"])
def test_chunks_give_the_same(kit, name):
    apply = with_head(kit, HEADS.get(name) or SLOW[name][0])
    w, x, operators = kit.random(2, 6), kit.random(23, 2), [1, laplace(2)]
    with pytest.raises(dv.MemoryBudgetError, match="the least that would do") as raised:
        dv.partials(partial(apply, w), x, operators, batched=True, memory=10)
    least = str(raised.value).split('"')[1]
    assert "points at a time" in route_of(partial(apply, w), x, operators, memory=least)
    assert_as_by_reverse_mode(kit, apply, w, x, operators, memory=least)


COUPLED = {
    "mean": lambda kit, x: x - x.mean(0),
    "shift": lambda kit, x: kit.xp.roll(x, 1, 0) * x,
    "product": lambda kit, x: (x @ x.T) @ x,
    "square": lambda kit, x: x.T * x,
    "reshape": lambda kit, x: x.T.reshape(x.shape),
}


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_points_are_refused(kit, name):
    place = "" if name in ("square", "reshape") else f":{line_of(COUPLED[name])}"  # views have none
    with pytest.raises(dv.CoupledBatchError, match=f"dv.partials.*{place}"):
        dv.partials(partial(COUPLED[name], kit), kit.random(3, 3), [Dx**2], batched=True)


def test_a_statistic_without_a_gradient_couples_nothing(kit):
    f = lambda x: (x - kit.stop_gradient(x.mean(0))) ** 3
    x = kit.random(40, 1)
    for memory in None, 600:
        (found,) = dv.partials(f, x, [Dt**2], batched=True, memory=memory)
        close(kit.numpy(found), 6 * kit.numpy(x - x.mean(0)))


def test_bad_input(kit):
    x, f = kit.random(4, 3), lambda x: kit.xp.tanh(x).sum(1)
    wide = kit.random(2, 60)
    masked = lambda x: kit.xp.sqrt(kit.relu(x))
    for args, kind, message in [
        ((f, x, [dv.D(3)]), ValueError, r"D\(3\) is asked for, but each sample of x has 3 columns"),
        ((f, x, []), ValueError, "operators is empty"),
        ((f, x, Dx), TypeError, "operators is a Differential, not a list"),
        ((f, x, ["u_x"]), TypeError, "a str is neither an operator"),
        ((f, wide, [laplace(60) ** 2]), ValueError, "more than 1,000 streams"),
        ((masked, x, [Dx**9]), ValueError, "nested reverse mode.*up to order 8"),
        ((lambda x: x.sum(), x, [Dx]), ValueError, "needs the batch of 4 on axis 0"),
        ((x, f, [Dx]), TypeError, "cannot be called"),
    ]:
        with pytest.raises(kind, match=message) as raised:
            dv.partials(*args, batched=True)
        assert isinstance(raised.value, dv.DerivantError)
    with pytest.raises(ValueError, match="the order is 1,000, and the limit is 100"):
        dv.derivative(f, 1000)
    with pytest.raises(TypeError, match=r"dv\.partials"):
        dv.derivative(lambda x: x @ kit.random(3, 2))(x)


def test_a_sum_that_takes_back_what_it_added(kit):
    def apply(c, x):
        return kit.xp.sin(kit.xp.tanh((x[:, 0] + c + x[:, 1]) - c))

    assert_as_by_reverse_mode(kit, apply, kit.array(0.5), kit.random(3, 2), [Dt, laplace(2)])


EDGES = {
    "column": lambda xp, x: x[:, 0] ** 1.5 * xp.sin(x[:, 1]),
    "scaled": lambda xp, x: xp.sqrt((2 * x)[:, 0]) * xp.sin(x[:, 1]),
    "whole": lambda xp, x: xp.tanh(xp.sqrt(x)).sum(1) ** 2,
    "times integers": lambda xp, x: xp.sqrt(x * (xp.arange(2) + 1)).sum(1),
    "running sum": lambda xp, x: xp.sqrt(xp.cumsum(x, 1)).sum(1),
    "complex": lambda xp, x: xp.sqrt(x * (1 + 1j)).real.sum(1),
}


@pytest.mark.parametrize("name", EDGES)
def test_an_infinite_slope_in_another_column_does_not_spread(kit, name):
    f, operators = partial(EDGES[name], kit.xp), [Dx, Dx**2]
    found = dv.partials(f, kit.array([[0.0, 0.7], [0.5, 0.7]]), operators, batched=True)
    wanted = by_reverse_mode(kit, f, kit.array([[1e-300, 0.7], [0.5, 0.7]]), operators)
    close(kit.flat(found), kit.flat(wanted))


def test_the_root_of_an_imaginary_part(kit):
    def apply(c, x):
        z = kit.xp.exp(c * x) * (1 + 2j)
        return kit.xp.sqrt(z.imag).sum(1) + kit.xp.log(z.conj()).imag.sum(1)

    assert_as_by_reverse_mode(kit, apply, kit.array(0.5), kit.random(3, 2), [Dt, Dx**2])


def test_nor_does_it_spread_through_a_cast(kit):
    single = lambda x: x.float() if kit is TORCH else x.astype("float32")
    result = dv.laplacian(lambda x: kit.xp.sqrt(single(x)).sum(), kit.array([0.0, 0.25, 4.0]))
    close(kit.numpy(result.gradient), [np.inf, 1, 0.25], 1e-6)


@pytest.mark.filterwarnings("ignore:derivant.*the slower loop route")
def test_nor_does_it_spread_by_nested_jacobians(kit):
    sine = kit.custom(kit.xp.sin, lambda x, u: (u * kit.xp.cos(x),))

    def f(x):
        return kit.xp.sqrt(x[:, 0]) + sine(x[:, 1])

    x = kit.array([[0.0, 0.7], [0.5, 0.2]])
    assert route_of(f, x + 1, [Dx**2]).startswith("nested Jacobians")
    _, first, second = dv.partials(f, x, [Dt, Dx, Dx**2], batched=True)
    close(kit.numpy(first), np.cos([0.7, 0.2]))
    close(kit.numpy(second), -np.sin([0.7, 0.2]))


def test_a_backward_pass_on_the_host_has_one_derivative(kit):
    def on_the_host(x, u):
        slope = lambda x, u: np.asarray(u) * np.cos(np.asarray(x))
        if kit is JAX:
            return (jax.pure_callback(slope, x, x, u, vmap_method="sequential"),)
        return (torch.tensor(slope(x.detach().cpu(), u.detach().cpu())),)

    f, x = kit.custom(kit.xp.sin, on_the_host), kit.random(2)
    close(kit.flat(dv.partials(f, x, [Dx])), [0, np.cos(float(x[1]))])
    with pytest.raises(dv.DerivantError, match="cannot be differentiated"):
        dv.partials(f, x, [Dx**2])


def test_an_argument_that_torch_cannot_track():
    weight, x = TORCH.random(3).abs(), TORCH.random(3)

    def f(x):
        return nn.functional.binary_cross_entropy_with_logits(x, weight / 9, weight)

    wanted = TORCH.numpy(weight * x.sigmoid() * (-x).sigmoid() / 3)
    close(TORCH.flat(dv.partials(f, x, [Dt**2, Dx**2, Dy**2])), wanted)
    close(TORCH.numpy(dv.laplacian(f, x).laplacian), wanted.sum())


def test_a_time_derivative_shares_a_stream(kit):
    (weights, apply), x = kit.mlp(3, 6, 6, 2), kit.random(4, 3)
    operators = [Dx, Dt - 0.1 * (Dx**2 + Dy**2), Dy * (Dt - Dx**2)]
    assert route_of(partial(apply, weights), x, operators[:2]) == "jets in 4 streams"
    assert_as_by_reverse_mode(kit, apply, weights, x, operators)


@pytest.mark.parametrize("count", [3, 13])
def test_a_laplacian_of_few_inputs_takes_jets(kit, count):
    f = lambda x: kit.xp.sin(x.sum(1))
    staged = dv.simplify(lambda x: dv.laplacian(f, x, batched=True), exact=True)
    x = kit.random(4, count)
    assert bool(staged.plan(x).operators) == (count == 3)
    close(kit.numpy(staged(x).laplacian), -count * kit.numpy(f(x)))
