"""Run by `test_distributed.py`: operators on a JAX mesh, in one process or in each of two."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.lib import _jax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import derivant as dv

RANK, PORT = map(int, sys.argv[1:]) if sys.argv[1:] else (0, None)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 1 if PORT else 4)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
if PORT:
    # JAX has no option for gloo's address, and would take that of the host's name.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{PORT}"
    jax.distributed.initialize(
        address, 2, RANK, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
MESH = Mesh(np.array(jax.devices()).reshape(2, -1), ("a", "b"))
rng = np.random.default_rng(0)
W, X = rng.normal(size=(7, 7)) / 2, rng.normal(size=(8, 7))
close = partial(np.testing.assert_allclose, rtol=1e-10, atol=1e-12)


def f(w, x):
    return jnp.tanh(jnp.sin(x @ w) @ w)


def sharded(x, mesh, *spec):
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*spec)), x.__getitem__)


def whole(x):
    return np.asarray(jax.jit(lambda x: x, out_shardings=NamedSharding(MESH, P()))(x))


def penalty(w, x, devices):
    """Uneven in samples and in directions, with fewer samples than devices."""
    batch = dv.jacobian(partial(f, w), x[:3], batched=True, devices=devices)
    one = dv.jacobian(partial(f, w), x[0], devices=devices)
    parts = batch.squared_norm(), one.squared_norm(route="stream"), one.dense(route="stream")
    return sum(jnp.sin(part).sum() for part in parts)


def plain_penalty(w, x):
    batch = jax.vmap(jax.jacrev(partial(f, w)))(x[:3])
    return sum(jnp.sin(y).sum() for y in ((batch**2).sum((1, 2)), (batch[0] ** 2).sum(), batch[0]))


found = jax.jit(jax.value_and_grad(partial(penalty, devices=MESH), (0, 1)))(W, X)
wanted = jax.jit(jax.value_and_grad(plain_penalty, (0, 1)))(W, X)
for a, b in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
    close(whole(a), b)

dense = np.asarray(jax.jit(jax.vmap(jax.jacrev(partial(f, W))))(X))
x = sharded(X, MESH, ("a", "b"))
J = dv.jacobian(partial(f, W), x, batched=True, devices=MESH)
assert "devices share the samples" in repr(J.plan("trace"))
close(whole(traces := J.trace()), np.trace(dense, 0, 1, 2))
for y in traces, J.value:
    assert len(y.addressable_shards[0].data) == 8 // MESH.size

laplacian = jax.jit(lambda x: dv.laplacian(partial(f, W), x, batched=True, devices=MESH).laplacian)
hessians = jax.jit(jax.vmap(jax.hessian(partial(f, W))))(X)
close(whole(laplacian(x)), np.trace(hessians, 0, 2, 3))
assert "all-gather" not in laplacian.lower(x).compile().as_text()


def mixed(w, x, **options):
    return dv.partials(partial(f, w), x, [dv.D(0) * dv.D(1)], batched=True, **options)[0]


shared = jax.jit(partial(mixed, devices=MESH))
close(whole(shared(W, x)), hessians[..., 0, 1])
assert "all-gather" not in shared.lower(W, x).compile().as_text()
slopes = (jax.jit(jax.grad(lambda w, g=g: jnp.sin(g(w, X[:7])).sum()))(W) for g in (shared, mixed))
close(*map(whole, slopes))
by_shards = jax.shard_map(mixed, mesh=MESH, in_specs=(P(), P(("a", "b"))), out_specs=P(("a", "b")))
close(whole(jax.jit(by_shards)(W, x)), hessians[..., 0, 1])

if PORT:
    with pytest.raises(dv.DerivantError, match=r"disagree about x.*\[3\].*\[4\]"):
        dv.jacobian(jnp.sin, np.ones(3 + RANK), devices=MESH)
    with pytest.raises(dv.DerivantError if RANK else ZeroDivisionError):
        dv.jacobian(lambda x: x * (1 / RANK), np.ones(3), devices=MESH)
else:
    norms = (dense**2).sum((1, 2))
    close(dv.jacobian(partial(f, W), x, batched=True).squared_norm(), norms)
    pinned = jax.device_put(X, jax.devices()[1])
    close(dv.jacobian(partial(f, W), pinned, batched=True, devices=MESH).squared_norm(), norms)

    typed = jax.make_mesh((4,), ("d",), (AxisType.Explicit,))
    close(dv.jacobian(partial(f, W), X, batched=True, devices=typed).squared_norm(), norms)

    def native(x):
        step = lambda h, row: (jnp.sin(h * row), None)
        return jax.lax.scan(step, jnp.fft.fft(x).real, W)[0]

    found = dv.jacobian(native, x, batched=True, devices=MESH).dense()
    close(found, jax.jit(jax.vmap(jax.jacrev(native)))(X))

    matrices = [jax.device_put(X[:n]) for n in (8, 8, 8, 3, 8)]
    for a, factors in zip(
        matrices, dv.ragged.svd(matrices, devices=jax.devices()[:3]), strict=True
    ):
        close(factors.Vh, dv.ragged.svd([np.asarray(a)])[0].Vh)
    results = dv.ragged.map(
        jnp.cumsum, [jax.device_put(X[0, :n], jax.devices()[2]) for n in (2, 3)]
    )
    assert [y.devices() for y in results] == [{jax.devices()[2]}] * 2
print("passed")
