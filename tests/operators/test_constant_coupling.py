"""`coupling="constant"`, against the same function with its statistics as a separate argument."""

import copy
from contextlib import nullcontext

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kits import JAX, TORCH
from oracles import check_candidates, check_members, check_products, close
from torch import nn

import derivant as dv
from derivant._operators.tasks import Kind

pytestmark = pytest.mark.filterwarnings("ignore:scatter inputs have incompatible types")


def held(f, x, **options):
    return dv.jacobian(f, x, coupling="constant", **options)


def normalised(h, hold, axes=0):
    centred = h - hold(h.mean(axes))
    return centred / hold((centred**2).mean(axes) + 0.1) ** 0.5


def as_it_is(statistic):
    return statistic


def with_explicit_statistics(network, x):
    """`network(x, hold)` as a function of x alone, whose statistics are those at this x.

    They keep their history, so that outer gradients flow through them.
    """
    statistics = []
    network(x, lambda statistic: statistics.append(statistic) or statistic)

    def f(x):
        remaining = iter(statistics)
        return network(x, lambda _: next(remaining))

    return f


def expected_matrix(kit, network, x, batched):
    return kit.jacobian(lambda x: network(x, kit.stop_gradient), x, batched)


def two_layers(kit, weights, x, hold):
    for w in weights[:-1]:
        x = kit.xp.tanh(normalised(x @ w, hold))
    return x @ weights[-1]


@pytest.mark.parametrize("batched", [True, False])
def test_every_member_and_route(kit, batched):
    x, weights = kit.random(4, 3), [kit.random(3, 3, seed=seed) for seed in range(3)]
    point = x if batched else weights

    def network(p, hold):
        return two_layers(kit, *((weights, p) if batched else (p, x)), hold)

    matrix = expected_matrix(kit, network, point, batched)
    J = held(lambda p: network(p, as_it_is), point, batched=batched)
    assert not J._matrix.structure.matches_framework
    close(kit.numpy(J.value), kit.numpy(network(point, as_it_is)))
    check_members(kit, J, matrix, [Kind.CENTRED_GRAM] if kit is JAX else None)
    check_products(kit, J, matrix, point)
    routes = {
        name.split(":")[0]
        for name in check_candidates(kit, J, matrix, Kind.ROW_NORMS, kit is TORCH)
    }
    assert routes >= {"stream", "contract", "loop"}
    close(kit.numpy(J.sparse().to_dense() if kit is TORCH else J.sparse().todense()), matrix)
    value, stderr = map(kit.numpy, J.estimate("squared_norm", probes=512, seed=0))
    assert (abs(value - (matrix**2).sum((-2, -1))) <= 5 * stderr + 1e-9).all()


def test_per_sample_norms_form_no_gradient(kit):
    x, weights = kit.random(32, 64), [kit.random(64, 64, seed=seed) for seed in range(3)]
    J = held(lambda w: two_layers(kit, w, x, as_it_is).sum(1), weights)
    one_product = 2 * 32 * 64 * 64
    assert J.plan("squared_norm", per="output", route="contract").flops < 4 * one_product


def row_norms_with_graph(kit, f, x):
    """Σ‖∂f/∂x‖² by plain reverse mode, in a form that can be differentiated."""
    if kit is JAX:
        return sum((block**2).sum() for block in jax.tree.leaves(jax.jacrev(f)(x)))
    aliases = kit.map(lambda a: (a if a.requires_grad else a.clone().requires_grad_()).clone(), x)
    rows = [
        torch.autograd.grad(y, kit.floating(aliases), create_graph=True, materialize_grads=True)
        for y in f(aliases).reshape(-1)
    ]
    return sum((part**2).sum() for row in rows for part in row)


@pytest.mark.parametrize("route", [None, "loop"])
@pytest.mark.parametrize("batched", [True, False])
def test_the_gradient_of_a_penalty_flows_through_the_statistics(kit, batched, route):
    x, weights = kit.random(3, 2), [kit.random(2, 2, seed=seed) for seed in range(3)]

    def problem(w):
        if batched:
            return lambda p, hold: two_layers(kit, w, p, hold), x
        return lambda p, hold: two_layers(kit, p, x, hold), w

    def ours(w):
        network, point = problem(w)
        J = held(lambda p: network(p, as_it_is), point, batched=batched)
        return J.squared_norm(route=route).sum() + (J.value**3).sum()

    def explicit(w):
        network, point = problem(w)
        penalty = row_norms_with_graph(kit, with_explicit_statistics(network, point), point)
        return penalty + (network(point, as_it_is) ** 3).sum()

    compiled = jax.jit if kit is JAX else as_it_is
    gradients = [
        compiled(lambda w, loss=loss: kit.grad(loss, w))(weights) for loss in (ours, explicit)
    ]
    close(*map(kit.flat, gradients))


def largest(xp, h):
    return h.max(0).values if xp is torch else h.max(0)


def log_sum_exp(xp, h):
    return torch.logsumexp(h, 0) if xp is torch else jax.nn.logsumexp(h, 0)


REDUCTIONS = {
    "sum": lambda xp, h, hold: h * hold(h.sum(0)),
    "max": lambda xp, h, hold: h * hold(largest(xp, h)),
    "max of all": lambda xp, h, hold: h / hold(h.max()),
    "std": lambda xp, h, hold: h / hold(h.std(0)),
    "logsumexp": lambda xp, h, hold: xp.exp(h - hold(log_sum_exp(xp, h))),
    "weighted mean": lambda xp, h, hold: h * hold(xp.arange(4.0, dtype=h.dtype) @ h),
    "covariance": lambda xp, h, hold: h[:, :3] @ hold(h[:, :3].T @ h[:, :3]),
    "transposed": lambda xp, h, hold: (h.T * hold(h.T.mean(1))[:, None]).T,
    "flattened": lambda xp, h, hold: normalised(h.reshape(8, 2), hold).reshape(4, 4),
    "beside a layer norm": lambda xp, h, hold: normalised(normalised(h, hold).T, as_it_is).T,
    "before a gather": lambda xp, h, hold: normalised(h, hold)[xp.arange(4), xp.arange(4) % 3],
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_where_every_axis_has_the_size_of_the_batch(kit, name):
    x, w = kit.random(4, 4), kit.random(4, 4, seed=1)

    def network(x, w, hold):
        standardised = w - w.mean(0)  # over an axis of 4 that is not the batch
        return REDUCTIONS[name](kit.xp, kit.xp.sin(x @ standardised), hold)

    for batched, point, of in (
        (True, x, lambda x, hold: network(x, w, hold)),
        (False, w, lambda w, hold: network(x, w, hold)),
    ):
        J = held(lambda p, of=of: of(p, as_it_is), point, batched=batched)
        close(kit.numpy(J.dense()), expected_matrix(kit, of, point, batched))


def attention(xp, h):
    weights = xp.exp(h @ h.T)
    return weights / weights.sum(1)[:, None] @ h


MIXTURES = {
    "first sample": lambda xp, h: h * h[0],
    "indexed sample": lambda xp, h: h * h[xp.arange(1)],
    "roll": lambda xp, h: h * xp.roll(h, 1, 0),
    "running sum": lambda xp, h: h.cumsum(0),
    "attention": attention,
    "pairs": lambda xp, h: xp.sin(h[:, None] - h[None]).mean(1),
    "two graph layers": lambda xp, h: (A := xp.tril(xp.ones_like(h))) @ xp.sin(A @ h),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_what_is_no_reduction_is_refused(kit, name):
    x, w = kit.random(4, 4), kit.random(4, 4, seed=1)
    mixed = lambda h: MIXTURES[name](kit.xp, h)
    for f in (
        mixed,
        lambda h: normalised(mixed(h), as_it_is),
        lambda h: mixed(normalised(h, as_it_is)),
    ):
        for _ in "recorded", "remembered":
            with pytest.raises(dv.CoupledBatchError, match="only in reductions"):
                held(f, x, batched=True)
    with pytest.raises(dv.CoupledBatchError, match="only in reductions"):
        held(lambda w: normalised(mixed(h := x @ w) + h, as_it_is), w)


def test_a_mean_that_may_or_may_not_be_over_the_batch_is_refused(kit):
    x, w = kit.random(4, 3), kit.random(3, 2)
    with pytest.raises(dv.CoupledBatchError, match="not known whether the reduction"):
        held(lambda w: x @ w - kit.xp.sin(x @ w).mean(0), w)


def test_a_flattened_result_is_refused(kit):
    x, w = kit.random(4, 3), kit.random(3, 3)
    with pytest.raises(dv.CoupledBatchError, match="cannot be followed"):
        held(lambda w: normalised(x @ w, as_it_is).reshape(-1), w)


def test_a_guess_at_the_place_of_the_samples_is_tested(kit):
    rows, columns = kit.xp.arange(4)[None], kit.xp.arange(4)[:, None]
    transposed_layer_norm = lambda x: normalised(x.T, as_it_is)[rows, columns]
    with pytest.raises(dv.CoupledBatchError, match="cannot be followed"):
        held(lambda w: transposed_layer_norm(kit.random(4, 4) @ w), kit.random(4, 4, seed=1))


@settings(max_examples=25)
@given(
    st.integers(2, 4),
    st.integers(2, 4),
    st.lists(st.sampled_from("bltr"), max_size=5),
    st.booleans(),
)
def test_torch_any_stack_of_layers(count, width, layers, batched):
    x, w = TORCH.random(count, width), TORCH.random(width, width, seed=1)

    def network(p, hold):
        h = p @ w if batched else x @ p
        for layer in layers:
            if layer == "b":
                h = normalised(h, hold)
            elif layer == "l":
                h = normalised(h.T, as_it_is).T
            else:
                h = h.tanh() if layer == "t" else h + h.sin() @ w
        return h

    point = x if batched else w
    J = held(lambda p: network(p, as_it_is), point, batched=batched)
    assert J._matrix.structure.matches_framework == ("b" not in layers)
    close(TORCH.numpy(J.dense()), expected_matrix(TORCH, network, point, batched), 1e-9)


@pytest.mark.parametrize("batched", [True, False])
def test_without_coupling_nothing_changes(kit, batched):
    x, w = kit.random(4, 4), kit.random(4, 4, seed=1)
    f = lambda p: normalised((p @ w if batched else x @ p).T, as_it_is).T
    point = x if batched else w
    ours, plain = held(f, point, batched=batched), dv.jacobian(f, point, batched=batched)
    assert ours._matrix.structure is plain._matrix.structure


def test_a_masked_infinite_slope_is_dropped(kit):
    x = kit.random(4, 2, 2)
    network = lambda x, hold: kit.xp.sqrt(kit.relu(normalised(x, hold)).reshape(4, 4))
    matrix = expected_matrix(kit, network, x, True)
    assert np.isfinite(matrix).all()
    J = held(lambda x: network(x, as_it_is), x, batched=True)
    with pytest.warns(RuntimeWarning, match="slower loop route"):
        close(kit.numpy(J.dense(route="stream")), matrix)
    check_products(kit, J, matrix, x)


def test_a_backward_pass_that_cannot_be_read(kit):
    clipped = kit.custom(lambda x: 2 * x, lambda x, u: (kit.xp.tanh(u),))
    x = kit.random(4, 3)
    for batched in True, False:
        with pytest.raises(dv.CoupledBatchError, match="a backward pass that it can read"):
            held(lambda x: clipped(normalised(x, as_it_is)), x, batched=batched)
    assert held(clipped, x, batched=True)._matrix.structure.matches_framework


def test_bad_arguments(kit):
    x = kit.random(4, 3)
    for coupling in "const", None, True:
        with pytest.raises(ValueError, match=r'coupling is .*\n.*\n.*"raise" or "constant"'):
            dv.jacobian(kit.xp.sin, x, coupling=coupling)
    for f in lambda x: x.sum(), lambda x: (x, x.T):
        with pytest.raises(ValueError, match=r"first axis of f\(x\) for the batch"):
            held(f, x)


def torch_cnn():
    layers = [nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4), nn.Tanh(), nn.AdaptiveAvgPool2d(1)]
    layers += [nn.Flatten(), nn.BatchNorm1d(4), nn.Linear(4, 3)]
    return nn.Sequential(*layers).double()


def spelled_out(model, weights, x, hold):
    for name, layer in model.named_children():
        own = {key: weights[f"{name}.{key}"] for key, _ in layer.named_parameters()}
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            h = x.movedim(1, -1)
            axes = tuple(range(h.ndim - 1))
            mean, variance = hold(h.mean(axes)), hold(h.var(axes, correction=0))
            h = (h - mean) / (variance + layer.eps).sqrt()
            x = (h * own["weight"] + own["bias"]).movedim(-1, 1)
        elif isinstance(layer, nn.InstanceNorm2d):
            x = (x - x.mean((2, 3), True)) / (x.var((2, 3), False, True) + layer.eps).sqrt()
        else:
            x = torch.func.functional_call(layer, own, (x,))
    return x


@pytest.mark.parametrize("route", [None, "loop"])
@pytest.mark.parametrize("batched", [True, False])
def test_torch_batch_norm_as_it_is(batched, route):
    model, images, labels = torch_cnn(), TORCH.random(4, 2, 4, 4), torch.tensor([0, 1, 2, 0])
    twin, weights = copy.deepcopy(model), dict(model.named_parameters())
    losses = lambda logits: nn.functional.cross_entropy(logits, labels, reduction="none")
    if batched:
        J, point = held(model, images, batched=True), images
        network = lambda x, hold: spelled_out(model, weights, x, hold)
    else:
        J, point = held(lambda m: losses(m(images)), model), weights
        network = lambda w, hold: losses(spelled_out(model, w, images, hold))
    explicit = row_norms_with_graph(TORCH, with_explicit_statistics(network, point), point)
    totals = J.squared_norm(route=route).sum() + J.value.sum()
    totals = totals, explicit + network(point, as_it_is).sum()
    close(*map(TORCH.numpy, totals))
    close(*(TORCH.flat(torch.autograd.grad(y, list(weights.values()))) for y in totals), 1e-8)
    twin(images)
    assert all(map(torch.equal, model.buffers(), twin.buffers()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, nullcontext])
def test_torch_modes_and_simplify(mode, traces):
    model, x = (
        nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()).double(),
        TORCH.random(4, 3),
    )
    network = lambda x, hold: spelled_out(model, dict(model.named_parameters()), x, hold)
    penalty = lambda x: held(model, x, batched=True).squared_norm()
    simplified = dv.simplify(penalty)
    for f, point in (penalty, x), (simplified, x), (simplified, x.sin()):
        with mode():
            result = f(point)
        close(TORCH.numpy(result), (expected_matrix(TORCH, network, point, True) ** 2).sum((1, 2)))
    assert len(traces) == 1 and model[1].num_batches_tracked == 3


def test_torch_errors_of_batch_norm():
    model, images = torch_cnn()[:4], TORCH.random(4, 2, 4, 4)
    with pytest.raises(dv.CoupledBatchError, match=r'Fix: .*coupling="constant"'):
        dv.jacobian(model, images, batched=True)
    with pytest.raises(dv.CoupledBatchError, match="two samples or more"):
        held(model, images[:1], batched=True)
    with pytest.raises(dv.CoupledBatchError, match="is not the batch of"):
        held(lambda m: m(images).sum((0, 2, 3)), model)


class LinenCnn(linen.Module):
    remat: bool = False

    @linen.compact
    def __call__(self, x, hold=None):
        x = linen.Conv(4, (2, 2), param_dtype=float)(x)
        if hold is None:
            kind = linen.remat(linen.BatchNorm) if self.remat else linen.BatchNorm
            x = kind(False, epsilon=0.1, use_bias=False, use_scale=False, name="norm")(x)
        else:
            x = normalised(x, hold, (0, 1, 2))
        x = linen.max_pool(linen.relu(x), (2, 2), (2, 2))
        return linen.Dense(2, param_dtype=float)(x.reshape(len(x), -1))


@pytest.mark.parametrize("remat", [False, True])
def test_jax_linen_batch_norm_as_it_is(remat):
    module, images = LinenCnn(remat), JAX.random(4, 2, 2, 1)
    variables = jax.jit(module.init)(jax.random.key(0), images)

    def run(params, x):
        return module.apply({**variables, "params": params}, x, mutable=["batch_stats"])

    def ours(params):
        by_input = held(lambda x: run(params, x), images, batched=True, has_aux=True)
        by_weight = held(lambda p: run(p, images), params, has_aux=True)
        return by_input.squared_norm().sum() + by_weight.squared_norm()

    def explicit(params):
        network = lambda both, hold: module.apply({"params": both[0]}, both[1], hold)
        both = params, images
        return row_norms_with_graph(JAX, with_explicit_statistics(network, both), both)

    results = [jax.jit(jax.value_and_grad(f))(variables["params"]) for f in (ours, explicit)]
    close(*map(JAX.flat, results))


def test_jax_statistics_inside_a_scan_are_refused():
    x, weights = JAX.random(4, 4), JAX.random(2, 4, 4)

    def stack(weights, x, layer):
        return jax.lax.scan(lambda h, w: (layer(h @ w), None), x, weights)[0]

    batch_norm, layer_norm = (
        lambda h: normalised(h, as_it_is),
        lambda h: normalised(h.T, as_it_is).T,
    )
    with pytest.raises(dv.CoupledBatchError, match="outside any scan"):
        held(lambda x: stack(weights, x, batch_norm), x, batched=True)
    with pytest.raises(dv.CoupledBatchError, match="runs only as a whole"):
        held(lambda w: stack(w, x, batch_norm), weights)
    network = lambda w, hold: stack(w, normalised(x @ w[0], hold), layer_norm)
    J = held(lambda w: network(w, as_it_is), weights)
    close(J.dense(), expected_matrix(JAX, network, weights, False))


def nnx_model():
    """Its running statistics are float32."""
    from flax import nnx

    rngs, wide = nnx.Rngs(0), {"param_dtype": jnp.float64}
    norm = nnx.BatchNorm(3, epsilon=0.1, momentum=0.5, rngs=rngs, **wide)
    return nnx.Sequential(nnx.Linear(3, 3, rngs=rngs, **wide), norm, nnx.tanh)


def nnx_spelled_out(model, x, hold):
    linear, norm, _ = model.layers
    return jnp.tanh(normalised(linear(x), hold) * norm.scale[...] + norm.bias[...])


def test_jax_nnx_batch_norm_trains_as_it_is():
    from flax import nnx

    model, twin, x = nnx_model(), nnx_model(), JAX.random(4, 3)

    def ours(model):
        J = held(model, x, batched=True)
        return J.squared_norm().sum() + J.value.sum()

    def explicit(model):
        network = lambda x, hold: nnx_spelled_out(model, x, hold)
        penalty = row_norms_with_graph(JAX, with_explicit_statistics(network, x), x)
        return penalty + model(x).sum()

    step = nnx.jit(nnx.value_and_grad(ours))
    close(JAX.flat(step(model)), JAX.flat(nnx.jit(nnx.value_and_grad(explicit))(twin)), 1e-8)
    close(JAX.flat(model), JAX.flat(twin), 1e-6)
    assert abs(model.layers[1].mean[...]).min() > 0


def test_jax_nnx_model_as_x_advances_its_statistics_once():
    from flax import nnx

    model, twin, x = nnx_model(), nnx_model(), JAX.random(4, 3)
    matrix = expected_matrix(JAX, lambda m, hold: nnx_spelled_out(m, x, hold).sum(1), twin, False)
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)
    for f, point in (
        (lambda m: m(x).sum(1), model),
        (lambda p: nnx.merge(graph, p, rest)(x).sum(1), parameters),
    ):
        close(held(f, point).squared_norm(per="output"), (matrix**2).sum(1), 1e-8)
        twin(x)
        close(JAX.flat(model), JAX.flat(twin), 1e-6)


def test_jax_nnx_model_is_as_it_was_after_an_error():
    from flax import errors

    model, x = nnx_model(), JAX.random(4, 3)
    before = JAX.flat(model)
    with pytest.raises(ZeroDivisionError):
        held(lambda x: (model(x), 1 / 0), x, batched=True)
    with pytest.raises(errors.TraceContextError):  # as for a plain call under jax.jit
        jax.jit(lambda x: held(model, x, batched=True).trace())(x)
    close(JAX.flat(model), before)
    model(x)
