"""Each feature, as a function of `f` and a batch `x` that gives arrays."""

import derivant as dv

FEATURES = {
    "jacobian": lambda f, x: dv.jacobian(f, x, batched=True).squared_norm(),
    "sparse": lambda f, x: dv.jacobian(f, x).dense(route="colour"),
    "laplacian": lambda f, x: dv.laplacian(f, x, batched=True).laplacian,
    "partials": lambda f, x: dv.partials(f, x, [dv.D(0) ** 2 * dv.D(1)], batched=True)[0],
    "check": lambda f, x: x * dv.check(f, x).ok,
    "memory": lambda f, x: x * dv.memory(lambda x: f(x).sum(), x).saved_bytes,
    "simplify": lambda f, x: dv.simplify(f)(x),
    "derivative": lambda f, x: dv.derivative(lambda t: f(t * x), 3)(x[0, 0]),
    "map": lambda f, x: dv.ragged.map(f, [x, x[:1]] * 150)[-3:],
}
