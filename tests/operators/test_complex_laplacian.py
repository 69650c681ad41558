"""The forward Laplacian through complex values."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from kits import JAX, TORCH, random
from oracles import close, every_laplacian, second_differences

import derivant as dv
from benchmarks import laplacians
from benchmarks.workloads import WORKLOADS


def by_reverse_mode(kit, f, x):
    """The Laplacian of each sample's one real number."""
    total, count = lambda x: f(x).sum(), len(x)
    if kit is JAX:
        whole = jax.jacrev(jax.grad(total))(x)
    else:
        whole = torch.autograd.functional.hessian(total, x, create_graph=True)
    size = np.prod(x.shape[1:])
    return kit.xp.einsum("sisi->s", whole.reshape(count, size, count, size))


def check(kit, f, x, w, *, has_rules=True):
    """The route, and the Laplacian of `f(w, x)` with its gradient in `w`."""

    def real(w, x):
        y = f(w, x).reshape(len(x), -1) * (0.8 + 0.6j)
        return kit.xp.sin(y.real).sum(1) + y.imag.sum(1)

    def with_slope(laplacian):
        def loss(w):
            y = laplacian(partial(real, w))
            return (y * y).sum(), y

        if kit is JAX:
            return jax.jit(jax.grad(loss, has_aux=True))(w)
        total, y = loss(leaf := w.clone().requires_grad_())
        return torch.autograd.grad(total, leaf)[0], y

    plan = dv.hessian(partial(real, w), x, batched=True).plan("trace")
    assert plan.route == "laplacian" and bool(plan.notes) != has_rules, plan
    found = with_slope(lambda g: dv.laplacian(g, x, batched=True).laplacian)
    wanted = with_slope(lambda g: by_reverse_mode(kit, g, x))
    for a, b in zip(found, wanted, strict=True):
        close(kit.numpy(a), kit.numpy(b), 1e-9)
    if kit is TORCH:
        for _, laplacian, gradient in every_laplacian(partial(real, w), x):
            close(kit.numpy(laplacian)[:, 0], kit.numpy(wanted[1]), 1e-9)
            close(kit.numpy(gradient), kit.jacobian(partial(real, w), x, True), 1e-9)


def mixed(xp, w, x):
    """Complex, in all four quadrants, and with a Laplacian of its own."""
    return xp.sin(x @ w) + 1j * xp.tanh(x * w[0])


NAMES = "exp expm1 exp2 log log2 log10 log1p sqrt reciprocal square sin cos tan sinh cosh tanh"
ELEMENTWISE = {
    name: lambda xp, z, x, name=name: getattr(xp, name)(z)
    for name in [*NAMES.split(), "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"]
} | {
    "product": lambda xp, z, x: z * z[:, :1] * x * (2 - 1j),
    "conjugate": lambda xp, z, x: z * z.conj() + xp.exp(z.conj()),
    "quotients": lambda xp, z, x: z / (3 + z[:, :1]) + x / z + z / (2 + x * x) + z / 2j,
    "differences": lambda xp, z, x: (1j - z) * (x - z) * (-z - x) * (x + 1j),
    "powers": lambda xp, z, x: z**3 + z**-2 + z**1.5 + z**0.5j + 2**z + z**x + (1 + x * x) ** z,
    "selection": lambda xp, z, x: xp.exp(xp.where(x > 0, z, 2j) + xp.where(x < 0, x + 0j, z)),
    "logistic": lambda xp, z, x: (torch.sigmoid if xp is torch else jax.lax.logistic)(z),
    "rsqrt": lambda xp, z, x: (torch if xp is torch else jax.lax).rsqrt(z),
    "joined": lambda xp, z, x: xp.exp(xp.concatenate([x, z], 1)).mean(1),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_torch_holomorphic_functions(name):
    f = lambda w, x: ELEMENTWISE[name](torch, mixed(torch, w, x), x)
    check(TORCH, f, TORCH.random(4, 3), TORCH.random(3, 3))


def test_jax_holomorphic_functions():
    """All in one function, which is compiled once."""

    def f(w, x):
        z = mixed(JAX.xp, w, x)
        return sum(g(JAX.xp, z, x).reshape(4, -1).sum(1) for g in ELEMENTWISE.values()) / 100

    check(JAX, f, JAX.random(4, 3), JAX.random(3, 3))


def test_functions_that_are_not_holomorphic_are_left_to_the_framework(kit):
    sign = torch.sgn if kit is TORCH else lambda z: z / abs(z)

    def f(w, x):
        z = mixed(kit.xp, w, x)
        return abs(z) * kit.xp.angle(z) + sign(z)

    check(kit, f, kit.random(4, 3), kit.random(3, 3), has_rules=False)


def phase_and_magnitude(xp, a):
    sign, magnitude = xp.linalg.slogdet(a)
    return sign * magnitude


MATRICES = {
    "products": lambda xp, a, c: (a @ c) @ (c @ a.mT) @ a[:, 0, :, None] / 100,
    "slogdet": lambda xp, a, c: phase_and_magnitude(xp, a),
    "small slogdet": lambda xp, a, c: phase_and_magnitude(xp, a[:, :2, :2]),
    "small det": lambda xp, a, c: xp.linalg.det(a[:, :3, :3]) / 10,
    "det": lambda xp, a, c: xp.linalg.det(a) / 100,
    "inv": lambda xp, a, c: xp.linalg.inv(a),
    "solve": lambda xp, a, c: xp.linalg.solve(a, a.mT[:, :, :2] ** 2),
    "solve for a constant": lambda xp, a, c: xp.linalg.solve(a, c[None] + 0 * a),
}


@pytest.mark.parametrize("name", MATRICES)
def test_matrix_functions(kit, name):
    c = kit.array(random(4, 4) + 1j * random(4, 4, seed=1))

    def f(w, x):
        a = mixed(kit.xp, w, x) + kit.array(3 * np.eye(4)[[1, 0, 2, 3]])
        return MATRICES[name](kit.xp, a, c)

    # JAX's rule for a large `det`, real or complex, factorises the matrix, which has no rule.
    has_rules = kit is TORCH or name != "det"
    check(kit, f, kit.random(3, 4, 4), kit.random(4, 4), has_rules=has_rules)


@pytest.mark.parametrize("axes", [(0, 0), (1, 0), (0, 2), (3, 1)])
@pytest.mark.parametrize("unit", [1, 1j])
def test_jax_slogdet_mapped_along_any_axes(axes, unit):
    def f(x):
        a = JAX.xp.sin(x[0] * random(3, 3, 3, 3)) + unit * x[1] * random(3, 3, 3, 3, seed=1)
        sign, magnitude = jax.vmap(jax.vmap(JAX.xp.linalg.slogdet, axes[1]), axes[0])(a)
        return ((sign.real + magnitude) * random(3, 3)).sum()

    x = JAX.random(2)
    found = jax.jit(lambda x: dv.laplacian(f, x).laplacian)(x)
    close(found, jax.jit(jax.jacrev(jax.grad(f)))(x).trace(), 1e-9)


def test_a_torch_linear_layer():
    c = TORCH.array(random(3, 3) + 1j * random(3, 3, seed=1))

    def f(w, x):
        z = mixed(torch, w, x)
        layer = torch.nn.functional.linear(z, c * w, c[0]).tanh()
        return torch.addmm(z, layer, c, beta=1j, alpha=2 - 1j) + torch.add(x, z, alpha=1j).exp()

    check(TORCH, f, TORCH.random(4, 3) / 3, TORCH.random(3, 3) / 3)


def test_free_fermions_have_the_energy_of_their_waves(kit):
    """With ψ = det exp(i kⱼ·rᵢ), Δ log ψ + (∇ log ψ)² is -Σ k²."""
    k = kit.random(3, 5)

    def log_psi(r):
        sign, magnitude = kit.xp.linalg.slogdet(kit.xp.exp(1j * (r @ k)))
        return magnitude + kit.xp.log(sign)

    _, gradient, laplacian = dv.laplacian(log_psi, kit.random(4, 5, 3), batched=True)
    energies = kit.numpy(laplacian) + (kit.numpy(gradient) ** 2).sum((1, 2))
    close(energies, np.full(4, -(kit.numpy(k) ** 2).sum()), 1e-9)


def test_a_slater_determinant_keeps_its_sparsity(kit):
    workload = next(w for w in WORKLOADS if w.name == "slater")._replace(batch=2)
    model, layers, x = laplacians.problem(workload, kit.xp, lambda a: kit.array(a, "float64"))
    f = (jax.vmap if kit is JAX else torch.vmap)(partial(model, layers))
    plan = dv.hessian(lambda x: f(x).imag, x, batched=True).plan("trace")
    assert plan.route == "laplacian" and all("`angle`" in note for note in plan.notes)
    assert plan.flops < 2 * 1.5e6  # dense directions take over 10 MFLOP for each walker
    found = kit.numpy(dv.laplacian(f, x, batched=True).laplacian)
    close(found, second_differences(kit, jax.jit(f) if kit is JAX else f, x), 1e-6)


@pytest.mark.filterwarnings("ignore:derivant.*nested route")
def test_a_masked_singularity(kit):
    def f(x):
        z = kit.xp.where(x > 0, x * (1 + 1j), 0)
        return kit.xp.where(x > 0, kit.xp.log(z), 0).real.sum()

    run = lambda x: dv.laplacian(f, x).laplacian
    close(kit.numpy((jax.jit(run) if kit is JAX else run)(kit.array([2.0, -1.0]))), -0.25)
