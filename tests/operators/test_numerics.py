"""Cases in which a reordered computation is wrong, and the result must not be."""

import warnings

import jax
import numpy as np
import pytest
from kits import JAX, random
from oracles import check_members, check_products, close

import derivant as dv
from derivant._operators.tasks import Kind

FELL_BACK = "derivant: .* took the slower"


def cancelling(kit, gap):
    """Hidden units in pairs whose effects nearly cancel, as in a symmetric initialisation."""
    first, second = random(30, 4), random(4, 30)
    a = np.concatenate([first, first], 1).astype("float32")
    b = np.concatenate([second, -second * (1 - gap)]).astype("float32")
    x = random(3, 30).astype("float32") / 6
    exact = np.einsum("hm,bh,nh->bmn", b.astype(float), 1 - np.tanh(x.astype(float) @ a) ** 2, a)
    return kit.array(a), kit.array(b), kit.array(x), exact


@pytest.mark.parametrize("kind", [Kind.NORM, Kind.COLUMN_NORMS, Kind.GRAM])
def test_a_gram_form_that_cancels_is_not_trusted(kit, kind):
    a, b, x, exact = cancelling(kit, 1e-3)
    J = dv.jacobian(lambda x: kit.xp.tanh(x @ a) @ b, x, batched=True)
    with pytest.warns(RuntimeWarning, match=FELL_BACK):
        check_members(kit, J, exact, [kind], 2e-3, route="contract")


def test_the_guard_holds_under_jit_vmap_and_grad():
    a, b, x, exact = cancelling(JAX, 1e-3)

    def norm(b, x, route="contract"):
        J = dv.jacobian(lambda x: jax.numpy.tanh(x @ a) @ b, x, batched=True)
        return J.squared_norm(route=route).sum()

    found = jax.jit(jax.vmap(norm, (None, 0)))(b, x[:, None].repeat(2, 1))
    close(found, 2 * (exact**2).sum((1, 2)), 2e-3)
    close(jax.jit(jax.grad(norm))(b, x), jax.grad(norm)(b, x, "loop"), 2e-3)


def test_a_skip_connection_that_cancels(kit):
    q = np.linalg.qr(random(8, 8))[0]
    w = kit.array(q * (1 + 1e-3), "float32")
    J = dv.jacobian(lambda x: x - x @ w @ w.T, kit.random(8, dtype="float32"))
    with pytest.warns(RuntimeWarning, match=FELL_BACK):
        close(kit.numpy(J.squared_norm(route="contract")), 8 * 2.001e-3**2, 1e-3)


@pytest.mark.parametrize("scales", [(1e22, 1e-22), (1e-25, 1e15)])
def test_gram_forms_that_overflow_or_underflow(kit, scales):
    a, b = random(30, 3) * scales[0], random(3, 30) * scales[1]
    first, second = kit.array(a, "float32"), kit.array(b, "float32")
    J = dv.jacobian(lambda x: x @ first @ second, kit.random(2, 30, dtype="float32"), batched=True)
    with pytest.warns(RuntimeWarning, match=FELL_BACK):
        close(kit.numpy(J.squared_norm(route="contract")), [((a @ b) ** 2).sum()] * 2, 1e-5)


def test_zeros_in_the_values_are_no_alarm(kit):
    weights, apply = kit.mlp(20, 3, 20, activation=kit.relu, dtype="float32")
    weights[0] = weights[0][0], weights[0][1] - 100
    J = dv.jacobian(lambda x: apply(weights, x), kit.random(2, 20, dtype="float32"), batched=True)
    close(kit.numpy(J.squared_norm(route="contract")), [0, 0])


def test_centring_survives_a_large_mean_row(kit):
    rows = (1e3 * random(1, 6) + random(5, 6)).astype("float32")
    inputs, centred = kit.array(rows), rows.astype(float) - rows.astype(float).mean(0)
    J = dv.jacobian(lambda w: inputs @ w, kit.random(6, dtype="float32"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", FELL_BACK)
        for route in "stream", "contract", "loop":
            close(kit.numpy(J.gram(center=True, route=route)), centred @ centred.T, 1e-3)


@pytest.mark.parametrize("route", ["stream", "contract"])
def test_an_infinite_slope_that_relu_masks(kit, route):
    x = kit.array([[-1.0, 4.0]])
    J = dv.jacobian(lambda x: kit.xp.sqrt(kit.relu(x)), x, batched=True)
    close(kit.numpy(J.dense(route=route)), [[[0, 0], [0, 0.25]]])


@pytest.mark.filterwarnings("ignore:derivant")
@pytest.mark.parametrize("route", ["stream", "contract"])
def test_an_infinity_that_is_masked_after_a_sum(kit, route):
    f = lambda x: kit.xp.sqrt((kit.relu(x) ** 2).sum(1))
    x = kit.array([[-1.0, -2.0], [3.0, 4.0]])
    J, matrix = dv.jacobian(f, x, batched=True), np.array([[[0, 0]], [[0.6, 0.8]]])
    check_members(kit, J, matrix, [Kind.NORM, Kind.DENSE], route=route)
    check_products(kit, J, matrix, x)


@pytest.mark.filterwarnings("ignore:derivant")
@pytest.mark.parametrize("route", ["stream", "contract", "loop"])
def test_a_nan_stays_in_its_sample(kit, route):
    J = dv.jacobian(kit.xp.sqrt, kit.array([[-1.0, 1.0], [1.0, 0.25]]), batched=True)
    for result, second in (J.squared_norm(route=route), 1.25), (J.trace(route=route), 1.5):
        assert np.isnan(kit.numpy(result)[0])
        close(kit.numpy(result)[1], second)


def test_tied_weights_are_added_before_squaring(kit):
    x = kit.random(4, 3)
    f, w = lambda w: (kit.xp.tanh(x @ w) @ w.T).sum(1), kit.random(3, 3)
    check_members(
        kit, dv.jacobian(f, w), kit.jacobian(f, w), [Kind.ROW_NORMS, Kind.GRAM], route="contract"
    )
