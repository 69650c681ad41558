"""What a closed group is called, and which gradient it shows."""

import numpy as np

import derivant as dv


def test_a_closed_group_shows_the_gradient_of_its_input(kit, tmp_path):
    def loss(x, weights):
        h = kit.xp.sin(x)
        for name in "ab":
            with dv.scope(name):
                h = kit.xp.tanh(h @ weights[name].T)
        return h.sum()

    x, a, b = (kit.array(np.ones(shape)) for shape in [(5, 3), (4, 3), (2, 4)])
    shapes = {}
    picture = dv.grad_graph(loss, x, {"a": a, "b": b})
    picture.save(tmp_path / "g.dot", depth=0, style=lambda n: shapes.update({n.label: n.shape}))
    assert (shapes["∂ a"], shapes["∂ b"]) == ((5, 3), (5, 4))


def test_a_jax_function_is_not_named_after_the_transform_round_it():
    import equinox as eqx
    import jax

    model = eqx.nn.MLP(3, 2, 4, 1, jax.nn.gelu, key=jax.random.key(0))
    picture = dv.grad_graph(lambda m, x: jax.vmap(m)(x).sum(), model, jax.numpy.ones((5, 3)))
    assert " gelu  " in repr(picture)
