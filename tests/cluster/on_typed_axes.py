"""Run by `test_distributed.py`: operators on a mesh with explicit axes, and inside `shard_map`."""

import sys
import warnings
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import derivant as dv

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", COUNT := 3 if sys.argv[1:] else 2)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
MESH = jax.make_mesh((COUNT,), ("d",), (AxisType.Explicit,))
close = partial(np.testing.assert_allclose, rtol=1e-8, atol=1e-10)


def placed(tree, *spec):
    return jax.device_put(tree, NamedSharding(MESH, P(*spec)))


def mapped(function):
    return jax.shard_map(function, in_specs=(P(), P("d")), out_specs=P("d"))


def all_close(found, wanted, **options):
    for a, b in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        close(a, b, **options)


def model(w, x):
    return jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), jax.nn.relu(x @ w), None, 2)[0]


def members(w, x, **options):
    J = dv.jacobian(partial(model, w), x, batched=True, **options)
    return J.value + J @ x, J.squared_norm()


def plain_members(w, x):
    J = jax.vmap(jax.jacrev(partial(model, w)))(x)
    return model(w, x) + jnp.einsum("bij,bj->bi", J, x), (J**2).sum((1, 2))


def second(w, x):
    H = dv.hessian(lambda x: model(w, x)[:, 0], x, batched=True)
    mixed = dv.partials(partial(model, w), x, [dv.D(0) * dv.D(1)], batched=True)[0]
    laplacian = dv.laplacian(partial(model, w), x, batched=True, weights=w[0]).laplacian
    return H.dense(), laplacian + mixed


def with_gradient(function):
    def loss(w, x):
        results = function(w, x)
        return sum(jnp.sin(y).sum() for y in results), results

    return jax.jit(jax.grad(loss, has_aux=True))


def one_model():
    rng = np.random.default_rng(0)
    W, X = rng.normal(size=(3, 3)), rng.normal(size=(4, 3))
    w, x, wanted = placed(W), placed(X, "d"), with_gradient(plain_members)(W, X)

    # Eagerly, with no mesh set.
    J = dv.jacobian(partial(model, w), x, batched=True)
    dense = jax.jit(jax.vmap(jax.jacrev(partial(model, W))))(X)
    for y in J.dense(), next(J.columns())[1]:
        close(y, dense)
        assert jax.typeof(y).sharding.spec[0] == "d" and len(y.addressable_shards[0].data) == 2
    assert jax.sharding.get_abstract_mesh().empty

    def per_sample(jacobian, w, x):
        return jacobian(lambda w: model(w, x)[:, 0], jax.lax.pcast(w, "d", to="varying"))

    def coupled(jacobian, w, x):
        return jacobian(lambda x: jax.lax.pmean(jnp.sin(x @ w), "d") * x, x[0])

    H = jax.jit(jax.vmap(jax.hessian(partial(model, W))))(X)
    with jax.set_mesh(MESH):
        for wrapped in second, mapped(second):
            all_close(
                jax.jit(wrapped)(w, x), (H[:, 0], np.einsum("boii,i->bo", H, W[0]) + H[..., 0, 1])
            )
        all_close(with_gradient(partial(members, devices=MESH))(w, x), wanted)
        all_close(with_gradient(mapped(members))(w, x), wanted)
        for use in per_sample, coupled:
            ours = partial(use, lambda f, x: dv.jacobian(f, x).blocks())
            plain = partial(use, lambda f, x: jax.jacrev(f)(x))
            close(*(jax.jit(mapped(side))(w, x) for side in (ours, plain)))

        def loss(x):
            return jnp.where(x > 0, jnp.sin(x), 0).sum()

        assert dv.check(loss, x).ok
        assert "adjoint" in dv.grad_graph(loss, x, values=True)._repr_html_()
        close(dv.simplify(jax.grad(loss))(x), np.cos(X) * (X > 0))


def slope(f):
    return jax.jit(jax.grad(lambda w, x: abs(f(w, x)).sum(), 1))


# JAX itself cannot differentiate these there, in at least one of the supported versions.
NOT_FOR_SHARD_MAP = {"cond", "scan", "one entry of each sample"}
NOT_FOR_EXPLICIT_AXES = NOT_FOR_SHARD_MAP | {"gathers", "index maps"}


def catalogue(part):
    sys.path.insert(0, str(Path(__file__).parent.parent))
    import jax_catalogue

    warnings.simplefilter("ignore")
    names = sorted((jax_catalogue.PRODUCTS | jax_catalogue.STREAMED).keys() - {"nnx"})
    for name in ["nnx"] if part == "nnx" else names:
        f, W, X = jax_catalogue.build(name)

        def quantities(w, x, f=f, **options):
            J = dv.jacobian(partial(f, w), x, batched=True, **options)
            L = dv.laplacian(partial(f, w), x, batched=True, **options)
            return J.squared_norm(), J @ x, L.laplacian

        wanted, w, x = jax.jit(quantities)(W, X), placed(W), placed(X, "d")
        plain = slope(f)(W, X)
        with jax.set_mesh(MESH):
            for wrap, options in (lambda g: g, {"devices": MESH}), (mapped, {}):
                try:
                    all_close(slope(wrap(f))(w, x), plain)
                except Exception:
                    assert name in (NOT_FOR_SHARD_MAP if wrap is mapped else NOT_FOR_EXPLICIT_AXES)
                    continue
                all_close(jax.jit(wrap(partial(quantities, **options)))(w, x), wanted, err_msg=name)
        jax.clear_caches()


catalogue(sys.argv[1]) if sys.argv[1:] else one_model()
print("passed")
