"""A derivative of a PyTorch operator's result is right on every route, or is refused."""

import gc
import math
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from kits import TORCH
from oracles import close
from scipy.integrate import quad
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint
from torch_catalogue import Model, evaluating

import derivant as dv

pytestmark = pytest.mark.filterwarnings("ignore:derivant")
REFUSED = r"cannot be differentiated.*test_higher_derivatives\.py:\d+"


def same(actual, expected, tolerance=1e-10):
    expected = TORCH.numpy(expected) if isinstance(expected, torch.Tensor) else expected
    close(TORCH.numpy(actual), expected, tolerance, floor=1e-12)


def check_slope(loss, leaves):
    """The gradient of `loss()` against differences, along a random step of all the leaves."""
    leaves = list(leaves)
    steps = [torch.randn_like(leaf) for leaf in leaves]
    gradients = torch.autograd.grad(loss(), leaves, materialize_grads=True)

    @torch.no_grad()
    def moved(amount):
        for leaf, step in zip(leaves, steps, strict=True):
            leaf.add_(amount * step)
        return loss()

    slope = sum((g * step).sum() for g, step in zip(gradients, steps, strict=True))
    same(slope, (moved(1e-6) - moved(-2e-6)) / 2e-6, 1e-6)


def attend(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)[0, 0]


LAYERS = {
    "layer norm": lambda: nn.LayerNorm(4),
    "plain layer norm": lambda: nn.LayerNorm((3, 4), elementwise_affine=False),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "batch norm, eval": lambda: evaluating(nn.BatchNorm1d(4)),
    "group norm": lambda: nn.GroupNorm(1, 4),
    "instance norm": lambda: nn.InstanceNorm1d(3, affine=True),
    "rms norm": lambda: nn.RMSNorm(4),
    "weight norm": lambda: weight_norm(nn.Linear(4, 4)),
    "attention": lambda: Model(attend),
    "hard sigmoid": nn.Hardsigmoid,
    "cdist": lambda: Model(lambda x, a: torch.cdist(x, a.weight, 3), nn.Linear(4, 4, False)),
    "cdist of itself": lambda: Model(lambda x: torch.cdist(x, x) @ x),
    "pdist": lambda: Model(lambda x: F.pdist(x)[:, None] * x),
}


def network(name, wrap=lambda layer: layer):
    model = nn.Sequential(nn.Linear(2, 4), wrap(LAYERS[name]()), nn.Tanh(), nn.Linear(4, 1))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model.double(), TORCH.random(3, 2)


def forces(model, x, create_graph=True):
    return torch.autograd.grad(model(x).sum(), x, create_graph=create_graph)[0]


@pytest.mark.parametrize("route", ["loop", "stream"])
@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_of_a_norm_over_the_parameters(name, route):
    model, x = network(name)
    parameters = dict(model.named_parameters())
    f = lambda p: torch.func.functional_call(model, p, (x,))
    check_slope(lambda: dv.jacobian(f, parameters).squared_norm(route=route), parameters.values())


def gradient_of(f, route):
    return lambda x: dv.jacobian(f, x).dense(route=route).sin().sum(0).view_as(x)


NESTINGS = {
    "twice on the loop route": lambda f, x: gradient_of(gradient_of(f, "loop"), "loop")(x),
    "twice as planned": lambda f, x: gradient_of(gradient_of(f, None), None)(x),
    "round autograd": lambda f, x: gradient_of(partial(forces, f), None)(x),
    "laplacian": lambda f, x: dv.laplacian(f, x).laplacian,
    "hessian": lambda f, x: dv.hessian(lambda x: f(x).sum(), x).dense(),
}


@pytest.mark.parametrize(
    "nesting", ["twice on the loop route", "twice as planned", "round autograd"]
)
@pytest.mark.parametrize("name", LAYERS)
def test_weight_gradients_of_second_derivatives(name, nesting):
    model, x = network(name)
    check_slope(lambda: NESTINGS[nesting](model, x).square().sum(), model.parameters())


@pytest.mark.parametrize("name", ["layer norm", "batch norm", "attention"])
def test_three_jacobians_deep(name):
    model, x = network(name)
    third = gradient_of(gradient_of(gradient_of(model, "loop"), None), "loop")
    check_slope(lambda: third(x).sum(), model.parameters())


def test_round_a_function_transform():
    model, x = network("layer norm")
    gradient = torch.func.grad(lambda x: model(x).sum())
    check_slope(lambda: dv.jacobian(gradient, x).squared_norm(), model.parameters())


NORMALISATIONS = [name for name in LAYERS if "norm" in name]


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_round_a_simplified_gradient(name):
    model, x = network(name)
    plain = partial(forces, model)
    wanted = gradient_of(gradient_of(plain, "loop"), "loop")(x)
    same(gradient_of(gradient_of(dv.simplify(plain), "loop"), "loop")(x), wanted)
    transformed = dv.simplify(torch.func.grad(lambda x: model(x).sum()))
    if name != "batch norm":  # `torch.func` refuses to update running statistics
        check_slope(lambda: dv.jacobian(transformed, x).squared_norm(), model.parameters())


@pytest.mark.parametrize(
    ("f", "point", "expected"),
    [
        # The cotangent of the second entry is zero. The first is x₀(x₀ - 1), so H₀₀ = 2.
        (lambda x: (torch.logcumsumexp(x, 0)[:1] * (x[0] - 1)).sum(), [2.0, 1.0], [2.0, 0.0]),
        # ad - bc, at a singular matrix.
        (torch.det, [[1.0, 0.0], [0.0, 0.0]], [[1.0, -1.0], [-1.0, 1.0]]),
    ],
    ids=["logcumsumexp", "det"],
)
def test_a_simplified_gradient_has_the_slope_that_pytorch_gets_wrong(f, point, expected):
    x = TORCH.array(point).requires_grad_()
    summed = dv.simplify(lambda x: torch.autograd.grad(f(x), x, create_graph=True)[0].sum())
    same(torch.autograd.grad(summed(x), x)[0], expected)


@pytest.mark.parametrize(
    "kernel",
    [torch.det, partial(torch.logcumsumexp, dim=0), partial(F.layer_norm, normalized_shape=[4])],
    ids=["det", "logcumsumexp", "layer norm"],
)
def test_an_exactly_simplified_gradient_keeps_the_bits_of_the_kernel(kernel):
    gradient, x = torch.func.grad(lambda x: kernel(x).sin().sum()), TORCH.random(4, 4)
    assert torch.equal(dv.simplify(gradient, exact=True)(x), gradient(x))


def _third_along_a_line(f, x):
    direction = torch.arange(x.numel(), dtype=x.dtype).view_as(x).sin()
    third = dv.derivative(lambda t: f(x + t * direction).sin().sum(), 3)
    return third(x.new_zeros(()))


@pytest.mark.parametrize("name", [*NORMALISATIONS, "attention", "cdist"])
def test_a_third_derivative_of_a_simplified_layer(name):
    model, x = network(name)
    same(_third_along_a_line(dv.simplify(model), x), _third_along_a_line(model, x))


@pytest.mark.parametrize("f", [torch.det, torch.matrix_exp], ids=["det", "matrix_exp"])
def test_a_third_derivative_of_a_simplified_matrix_function(f):
    x = TORCH.random(3, 3)
    same(_third_along_a_line(dv.simplify(f), x), _third_along_a_line(f, x))


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: torch.native_layer_norm(x, [4], None, None, 1e-5)[0],
        lambda x: torch.batch_norm(x.T, None, None, None, None, True, 0.1, 1e-5, False).T,
        lambda x: torch.instance_norm(x[None], None, None, None, None, True, 0.1, 1e-5, False),
    ],
    ids=["native_layer_norm", "batch_norm", "instance_norm"],
)
def test_a_third_derivative_of_a_normalisation_kernel(kernel):
    def by_hand(x):
        return (x - x.mean(1, True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()

    x = TORCH.random(3, 4)
    same(_third_along_a_line(kernel, x), _third_along_a_line(by_hand, x))


def checkpointed(reentrant):
    run = lambda x, layer: checkpoint(lambda x: layer(x).sin(), x, use_reentrant=reentrant)
    return partial(Model, run)


@pytest.mark.parametrize("name", ["layer norm", "attention", "hard sigmoid"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_fused_layers_inside_a_checkpoint(name, reentrant):
    model, x = network(name, checkpointed(reentrant))
    # A reentrant checkpoint refuses `autograd.grad`, so only the last layer's gradient is taken.
    leaves = list((model[-1] if reentrant else model).parameters())
    for nesting in "twice on the loop route", "laplacian", "hessian":
        check_slope(lambda: NESTINGS[nesting](model, x).square().sum(), leaves)  # noqa: B023


def test_chunks_of_the_loop_route_share_a_spelling():
    model, x = nn.Sequential(nn.Linear(40, 40), nn.LayerNorm(40)).double(), TORCH.random(2, 40)
    loss = lambda: dv.jacobian(model, x, memory="60kB").squared_norm(route="loop")
    check_slope(loss, model.parameters())


def test_a_hook_on_a_fused_node_still_counts():
    def f(x):
        y = F.layer_norm(x, (3,))
        y.grad_fn.register_hook(lambda gradients, _: (2 * gradients[0], *gradients[1:]))
        return y

    x = TORCH.random(3).requires_grad_()
    same(dv.jacobian(f, x).dense(route="loop"), TORCH.jacobian(f, x))


def test_a_spelled_graph_is_freed_without_the_collector():
    model, x = network("layer norm", lambda norm: Model(lambda x, a: a(Cube.apply(x)), norm))
    gc.disable()
    try:
        J = dv.jacobian(model, x)
        J.squared_norm(route="loop")
        value = weakref.ref(J.value)
        del J
        assert value() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("p", [0, 1, 2, torch.inf])
def test_first_derivatives_of_distances(p):
    x, centres = TORCH.array([[0.0, 0.0], [1.0, 1.0], [3.0, 0.5]]), TORCH.random(4, 2)
    for f in (lambda x: torch.cdist(x, centres, p), lambda x: torch.cdist(x, x, p)):
        for route in "loop", None:
            same(dv.jacobian(f, x).dense(route=route), TORCH.jacobian(f, x))


@pytest.mark.parametrize("p", [1, 2, 3])
def test_distances_have_laplacians_and_hessians(p):
    x = TORCH.random(8, 2)
    i, j = torch.triu_indices(8, 8, 1)
    plain = lambda x: (-(((x[i] - x[j]).abs() ** p).sum(1) ** (1 / p))).exp().sum()
    wanted = torch.autograd.functional.hessian(plain, x).view(16, 16)
    for f in (
        lambda x: (-torch.cdist(x, x, p)).exp().sum() / 2,
        lambda x: (-F.pdist(x, p)).exp().sum(),
    ):
        same(dv.hessian(f, x).dense(), wanted)
        same(dv.laplacian(f, x).laplacian, wanted.trace())


@pytest.mark.parametrize("entries", [[1.0, 0.0, 0.0, 1.0], [0.0] * 4])
def test_a_determinant_with_equal_singular_values(entries):
    gradient = lambda x: dv.jacobian(lambda x: x.view(2, 2).det(), x).dense()
    same(dv.jacobian(gradient, TORCH.array(entries)).dense(), np.diag([1.0, -1, -1, 1])[::-1])


def test_a_determinant_under_vmap():
    x = torch.stack([TORCH.random(4), TORCH.array([1.0, 2.0, 2.0, 4.0])])  # the second is singular
    found = dv.laplacian(torch.vmap(lambda x: torch.linalg.det(x.view(2, 2)) ** 2), x, batched=True)
    same(found.laplacian, 2 * x.square().sum(1))


def cube(keep, slope, decorate=lambda backward: backward):
    """x³, whose forward puts `keep(x)` on `ctx`, and whose backward scales by `slope(x, kept)`."""

    class Kept(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.kept = keep(x)
            return x**3

        @staticmethod
        @decorate
        def backward(ctx, g):
            return g * slope(*ctx.saved_tensors, ctx.kept)

    return Kept


class Saved(Function):
    """It saves a view that its forward made."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.view(-1))
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0].view_as(g) ** 2


def cube_operator(name, keep, slope=lambda kept, g: kept):
    @torch.library.custom_op(f"tests::{name}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return x**3

    operator.register_autograd(
        lambda ctx, g: g * slope(ctx.kept, g),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "kept", keep(*inputs)),
    )
    return operator


def from_host(array, like):
    return torch.from_numpy(array).to(like.device)


def by_entry(function):
    apply = getattr(function, "apply", function)
    return lambda x: torch.stack([apply(entry) for entry in x])


def logged(x):
    print(x.mean().item())


def slope_of_numbers(x, _):
    slopes = []
    for entry in x:
        slopes.append(3 * math.pow(entry.detach(), 2))
    array = np.array(slopes)
    return from_host(array, x)


def slope_by_quadrature(x, _):
    value = x.item()

    def integrand(t):
        return 6 * value**2 * t

    area, _ = quad(integrand, 0, 1)
    return area


class Solver:
    def run(self, value):
        self.slope = 3 * value**2


def slope_of_a_solver(x):
    solver = Solver()
    solver.run(x.item())
    return solver


def bisected(read):
    def find(x):
        low, high, target = 0.0, 9.0, read(x)
        for _ in range(60):
            middle = (low + high) / 2
            if middle < target:
                low = middle
            else:
                high = middle
        return middle

    return find


def bisected_by_masks(x):
    low, high = torch.zeros_like(x), torch.full_like(x, 9)
    for _ in range(60):
        middle = (low + high) / 2
        low, high = torch.where(middle < x, middle, low), torch.where(middle < x, high, middle)
    return middle


def many_masks(x):
    return sum((x > -k).to(x) for k in range(20)) / 20


def slope_after_logging(x, kept):
    norm = x.norm().item()
    assert math.isfinite(norm)
    if norm > 100:
        print(norm)
    return -kept * x * x * F.normalize(x[:, None].abs())[:, 0]


class OnTheHost(Function):
    """Its forward is NumPy's. What the backward reads from `ctx` is a constant all the same."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        y = np.add(x.numpy(force=True) ** 3, 0)
        ctx.peaks = [entry.item() for entry in x]
        ctx.power = np.sqrt(9) * len(y) / y.size
        return from_host(y, x)

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return g * ctx.power * x ** (ctx.power - 1)


class Fetched(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 3 * x.item() ** 2
        return x**3

    @staticmethod
    def backward(ctx, g):
        slope = fetch(ctx)
        return g * slope


class SavedNumbers(Function):
    @staticmethod
    def forward(ctx, x):
        slopes = np.array([3 * entry.item() ** 2 for entry in x])
        ctx.save_for_backward(torch.from_numpy(slopes))
        return x**3

    @staticmethod
    def backward(ctx, g):
        (slopes,) = ctx.saved_tensors
        return g * slopes.to(g.device)


fetch = lambda ctx: ctx.slope
nothing = lambda x: None
three_squares = lambda x, kept: 3 * kept**2
Cube = cube(nothing, lambda x, _: 3 * x * x)
LOSING = {
    "kept": cube(lambda x: 3 * x * x, lambda x, kept: kept).apply,
    "partly kept": cube(lambda x: 3 * x, lambda x, kept: x * kept).apply,
    "kept detached": cube(torch.Tensor.detach, lambda x, kept: 3 * kept**2).apply,
    "saved view": Saved.apply,
    "custom operator": cube_operator("kept_cube", lambda x: 3 * x**2),
    "custom operator's number": by_entry(cube_operator("number_cube", lambda x: 3 * x.item() ** 2)),
    "custom operator's array": cube_operator(
        "array_cube", lambda x: 3 * x.numpy(force=True) ** 2, from_host
    ),
    "detached": cube(nothing, lambda x, _: 3 * x.detach() ** 2).apply,
    "no_grad": cube(nothing, torch.no_grad()(lambda x, _: 3 * x * x)).apply,
    "once differentiable": cube(nothing, lambda x, _: 3 * x * x, once_differentiable).apply,
    "numpy": cube(nothing, lambda x, _: from_host(3 * x.numpy(force=True) ** 2, x)).apply,
    "kept array": cube(lambda x: x.numpy(force=True) ** 2, lambda x, a: 3 * x.new_tensor(a)).apply,
    "kept from numpy": cube(
        lambda x: from_host(3 * x.numpy(force=True) ** 2, x), lambda x, kept: kept
    ).apply,
    "kept number": by_entry(cube(lambda x: 3 * x.item() ** 2, lambda x, kept: kept)),
    "kept list": cube(lambda x: (x * x).tolist(), lambda x, a: 3 * x.new_tensor(a)).apply,
    "kept tensor of a number": by_entry(cube(lambda x: x.new_tensor(float(x)), three_squares)),
    "number in an object": by_entry(
        cube(lambda x: SimpleNamespace(slope=3 * x.item() ** 2), lambda x, kept: kept.slope)
    ),
    "number of a kept array": by_entry(
        cube(lambda x: x.numpy(force=True), lambda x, kept: float(3 * kept**2))
    ),
    "array of numbers": cube(nothing, slope_of_numbers).apply,
    "number of a local function": by_entry(cube(nothing, slope_by_quadrature)),
    "number of a solver": by_entry(cube(slope_of_a_solver, lambda x, kept: kept.slope)),
    "number that a helper fetches": by_entry(Fetched),
    "saved array of numbers": SavedNumbers.apply,
    "bisection of a number": by_entry(cube(bisected(float), three_squares)),
    "bisection by branches": by_entry(cube(bisected(lambda x: x), three_squares)),
    "bisection by masks": cube(bisected_by_masks, three_squares).apply,
    # At x = 1 the slope equals the literal 3.0.
    "number": by_entry(cube(nothing, lambda x, _: 3.0 * x.item() ** 2)),
    "number by keyword": by_entry(cube(nothing, lambda x, _: x.add(x, alpha=3 * x.item() - 1))),
}
KEEPING = {
    "input": cube(lambda x: x, lambda x, kept: 3 * kept**2).apply,
    "mask": cube(lambda x: x > 0, lambda x, kept: 3 * x * x * kept).apply,
    "floating mask": cube(lambda x: (x * x > 0).to(x), lambda x, kept: 3 * x * x * kept).apply,
    "sign": cube(torch.sign, lambda x, kept: 3 * x * x.abs() * kept).apply,
    "sign in place": cube(lambda x: x.clone().sign_(), lambda x, s: 3 * x * x.abs() * s).apply,
    "constant": cube(lambda x: torch.full_like(x, 3), lambda x, kept: kept * x * x).apply,
    "compared": cube(lambda x: x * x, lambda x, kept: 3 * x * x * (kept > 0)).apply,
    "unused": cube(lambda x: np.sin(x.numpy(force=True)), lambda x, _: 3.0 * x * x).apply,
    "computed numbers after a log": cube(lambda x: -3.0, slope_after_logging).apply,
    "many masks": cube(many_masks, lambda x, kept: 3 * x * x * kept).apply,
    "constant kept after a read": OnTheHost.apply,
    "literal after a read": cube(nothing, lambda x, _: logged(x) or 3.0 * x * x).apply,
    "number from before a read": cube(
        lambda x: math.sqrt(9), lambda x, kept: logged(x) or kept * x * x
    ).apply,
}
SECOND_DERIVATIVES = {
    "hessian": lambda f, x: dv.hessian(lambda x: f(x).sum(), x).diagonal(),
    "laplacian": lambda f, x: dv.laplacian(f, x).laplacian,
    "nested": lambda f, x: dv.jacobian(lambda x: dv.jacobian(f, x).diagonal(), x).diagonal(),
    "round autograd": lambda f, x: dv.jacobian(partial(forces, f), x).diagonal(),
    "penalty": lambda f, x: torch.autograd.grad(dv.jacobian(f, x.requires_grad_()).trace(), x)[0],
}


@pytest.mark.parametrize("way", SECOND_DERIVATIVES)
@pytest.mark.parametrize("name", LOSING)
def test_a_backward_that_loses_its_derivative_is_refused(name, way):
    f, x = lambda x: LOSING[name](x) + x.sin(), TORCH.array([2.0, 1.0])
    with pytest.raises(dv.DerivantError, match=REFUSED):
        SECOND_DERIVATIVES[way](f, x.clone())
    same(dv.jacobian(f, x.requires_grad_()).diagonal(), 3 * x**2 + x.cos())


@pytest.mark.parametrize("way", SECOND_DERIVATIVES)
@pytest.mark.parametrize("name", KEEPING)
def test_what_has_no_slope_may_be_kept(name, way):
    same(SECOND_DERIVATIVES[way](KEEPING[name], TORCH.array([2.0, 1.0])), [12.0, 6.0])


@pytest.mark.parametrize(
    ("kept", "is_lost"), [("3 * x.item() ** 2", True), ("print(x.item()) or 12", False)]
)
def test_a_function_without_source_is_judged_by_the_numbers_that_it_keeps(kept, is_lost):
    keep, x = eval(f"lambda x: {kept}"), TORCH.array(2.0)
    f = cube(keep, lambda x, kept: kept * x * x / math.sqrt(16)).apply
    if is_lost:
        with pytest.raises(dv.DerivantError, match=r"(?s)by way of a Python number.*is a constant"):
            dv.hessian(f, x).trace()
    else:
        same(dv.hessian(f, x).trace(), 12.0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("function", [Saved, Cube])
def test_a_custom_function_inside_a_checkpoint(function, reentrant):
    f = lambda x: checkpoint(lambda x: function.apply(x * x.detach()), x, use_reentrant=reentrant)
    x = TORCH.array([1.0]).requires_grad_()
    penalty = dv.jacobian(f, x).trace()
    if function is Cube:
        penalty.backward()
        same(x.grad, [6.0])
    else:
        with pytest.raises(dv.DerivantError, match=REFUSED):
            penalty.backward()


class Scale(Function):
    """It keeps a value that depends on the weight alone."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.factor = weight.exp()
        return x * ctx.factor

    @staticmethod
    def backward(ctx, g):
        return g * ctx.factor, None


def test_only_the_derivative_that_is_lost_is_refused():
    x, weight = TORCH.array([2.0]), TORCH.array([0.5]).requires_grad_()
    hessian = dv.hessian(lambda x: Scale.apply(x, weight).square().sum(), x).trace()
    same(hessian, 2 * np.e)
    with pytest.raises(dv.DerivantError, match=f"`Scale`.*{REFUSED.partition('.*')[2]}"):
        hessian.backward()

    # Here the kept value depends on x alone, which is not trained.
    dv.jacobian(lambda x: weight * LOSING["kept"](x), x).trace().backward()
    same(weight.grad, [12.0])


def by_backward(energy, x):
    x = x.detach().requires_grad_()
    energy(x).sum().backward()
    return x.grad


def into_a_buffer(energy, x):
    buffer = torch.zeros_like(x)
    buffer[:1] = forces(energy, x, False)[:1]
    return x + buffer


GRAPHLESS = {
    "alone": lambda energy, x: -forces(energy, x, False),
    "beside x": lambda energy, x: x - 0.1 * forces(energy, x, False),
    "into a buffer": into_a_buffer,
    "through .grad": by_backward,
    "functional": lambda energy, x: x + torch.autograd.functional.jacobian(energy, x).sum(0),
}


@pytest.mark.parametrize("call", [dv.jacobian, dv.laplacian])
@pytest.mark.parametrize("name", GRAPHLESS)
def test_a_gradient_without_a_graph_is_refused(name, call):
    with pytest.raises(dv.DerivantError, match=REFUSED + " without create_graph=True"):
        call(partial(GRAPHLESS[name], torch.sin), TORCH.random(3))


@pytest.mark.parametrize("stop", [torch.Tensor.detach, torch.sign, lambda g: g > 0])
def test_a_gradient_may_be_held_constant(stop):
    def f(x):
        gradient = forces(torch.sin, x, False)
        return x * stop(gradient), gradient

    x = TORCH.random(3)
    same(dv.jacobian(f, x, has_aux=True).diagonal(), stop(x.cos()).double())


def bagged(x):
    indices = torch.tensor([[0, 1], [1, 2]], device=x.device)
    return F.embedding_bag(indices, x.sin().view(3, 2)).sin()


@pytest.mark.parametrize("way", SECOND_DERIVATIVES)
def test_a_kernel_without_a_second_derivative_is_named(way):
    f = lambda x: bagged(x).sum() * x
    with pytest.raises(dv.DerivantError, match=REFUSED) as raised:
        SECOND_DERIVATIVES[way](f, TORCH.random(6))
    assert "embedding_bag" in str(raised.value)


@pytest.mark.parametrize(
    "quantity",
    [
        lambda f, x: dv.laplacian(f, x).laplacian,
        lambda f, x: dv.hessian(f, x).trace(),
        lambda f, x: next(dv.hessian(f, x).columns())[1].sum(),
    ],
    ids=["laplacian", "trace", "columns"],
)
def test_a_weight_gradient_that_pytorch_lacks_is_refused(quantity):
    w = TORCH.random(3).requires_grad_()
    f = lambda x: (w * x.sin()).to_sparse().to_dense().sin().sum()
    with pytest.raises(dv.DerivantError, match=REFUSED):
        quantity(f, TORCH.random(3)).backward()


def test_bessel_functions_at_zero():
    """I₀ is 1 + x²/4 + x⁴/64 + …, and I₁ is its derivative."""
    zero = TORCH.array(0.0)
    same(dv.derivative(torch.special.i1, 3)(zero), 3 / 8)
    same(dv.derivative(torch.special.i0, 4)(zero), 3 / 8)
    x = TORCH.array([0.0, 0.7, -2.0]).requires_grad_()
    laplacian = dv.laplacian(lambda x: torch.special.i1(x).sum(), x).laplacian
    wanted = [scipy.special.ivp(1, point, 3) for point in x.tolist()]
    same(torch.autograd.grad(laplacian, x)[0], np.array(wanted))


def test_a_backward_pass_that_only_places_a_view():
    base = TORCH.random(6)
    f = lambda x: torch.as_strided_scatter(base, x, (2, 2), (2, 1), 1)
    same(dv.jacobian(f, TORCH.random(2, 2)).dense(), np.eye(6)[:, 1:5])


@pytest.mark.parametrize("axis", [0, -1])
def test_logcumsumexp_under_a_cotangent_that_is_zero(axis):
    x, w = TORCH.random(5), TORCH.random(5, seed=1).requires_grad_()
    mask = TORCH.array([0, 0, -np.inf, -np.inf, 0])

    def by_hand(x):
        return (x + mask).exp().cumsum(0).log()

    def kernel(x):
        return (x + mask).logcumsumexp(axis)

    target = by_hand(x)
    hessians = [
        dv.hessian(lambda x, f=f: ((f(x) - target) ** 2).sum(), x) for f in (kernel, by_hand)
    ]
    same(hessians[0].dense(), hessians[1].dense())
    for route in None, "loop":
        root = lambda x: (kernel(w * x) - 0.3).relu().square()
        check_slope(lambda: dv.jacobian(root, x).squared_norm(route=route), [w])  # noqa: B023
