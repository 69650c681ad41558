"""`dv.memory`: what is saved, against closed forms and the frameworks' own accounts."""

from functools import partial

import jax
import jax.numpy as jnp
import jax_catalogue
import numpy as np
import pytest
import torch
import torch_catalogue
from hypothesis import given, settings
from hypothesis import strategies as st
from kits import JAX, TORCH, line_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import derivant as dv
from benchmarks import allocator, models

N = 1000
ONE = 8 * N


def sines(xp, count, x):
    for _ in range(count):
        x = xp.sin(x)
    return x.sum()


@pytest.mark.parametrize("count", [1, 5, 40])
def test_a_chain_of_sines(kit, count):
    f, x = partial(sines, kit.xp, count), kit.random(N)
    m = dv.memory(f, x)
    kept = count if kit is JAX else count - 1  # the cosines; or the inputs, of which x is given
    assert (m.saved_bytes, m.forward_peak_bytes) == (kept * ONE, ONE)
    assert m.ratio == dv.memory_ratio(f, x) == kept
    assert {(r.shape, r.dtype, r.file, r.line) for r in m.residuals} <= {
        ((N,), "float64", __file__, line_of(sines, 2))
    }
    assert [(x.name, x.bytes, x.saved) for x in m.inputs] == [("x", ONE, kit is TORCH)]
    assert max(m.timeline) == m.peak_bytes >= m.saved_bytes


def frameworks_count(kit, f, x):
    if kit is JAX:
        jaxpr = jax.make_jaxpr(lambda x: jax.tree.leaves(jax.vjp(f, x)[1]))(x).jaxpr
        return len(set(jaxpr.outvars) - set(jaxpr.invars)) * x.nbytes
    storages, x = {}, x.requires_grad_()

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        f(x)
    return sum(s.nbytes() for key, s in storages.items() if key != x.data_ptr())


STEPS = [
    lambda xp, a, b: xp.exp(a),
    lambda xp, a, b: xp.sin(a),
    lambda xp, a, b: a * b,
    lambda xp, a, b: a + b,
    lambda xp, a, b: a @ b,
    lambda xp, a, b: a.T,
]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=1, max_size=7))
def test_random_programs_match_the_frameworks_count(kit, program):
    def f(x):
        values = [x + x]
        for step, other in program:
            values.append(step(kit.xp, values[-1], values[other % len(values)]))
        return values[-1].sum()

    x = kit.random(6, 6) / 10
    assert dv.memory(f, x).saved_bytes == frameworks_count(kit, f, x)


@pytest.mark.parametrize("name", torch_catalogue.CATALOGUE)
def test_every_torch_construct(name):
    model, x = torch_catalogue.build(name)
    f, x = (lambda x: model(x).abs().sum()), x.requires_grad_()
    m, storages = dv.memory(f, x), {}

    def pack(tensor):
        for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
            storages[part.untyped_storage().data_ptr()] = part.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        f(point := x.clone())
    for tensor in point, *model.parameters(), *model.buffers():
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    assert m.saved_bytes == pytest.approx(sum(s.nbytes() for s in storages.values()), abs=64)
    assert "∂ x" in dv.grad_graph(f, x, values=True)._content("dot").decode()


@pytest.mark.parametrize("name", jax_catalogue.CATALOGUE)
def test_every_jax_construct(name):
    model, weights, x = jax_catalogue.build(name)
    f = lambda x: sum(jnp.abs(y).sum() for y in jax.tree.leaves(model(weights, x)))
    jaxpr = jax.make_jaxpr(lambda x: jax.tree.leaves(jax.vjp(f, x)[1]))(x).jaxpr
    made = {var for eqn in jaxpr.eqns for var in eqn.outvars}
    kept = {var for var in jaxpr.outvars if not hasattr(var, "val") and var in made}
    wanted = sum(var.aval.size * var.aval.dtype.itemsize for var in kept)
    m = dv.memory(f, x)
    assert m.saved_bytes == pytest.approx(wanted, abs=64)
    assert all(0 < a.bytes <= m.saved_bytes for a in m.advice)
    pictures = [
        dv.grad_graph(f, x, values=True),
        dv.grad_graph(lambda x: f(x) if x.sum() else 0.0, x),
        dv.graph(f, x, stage="compiled"),
    ]
    assert all("<b>x</b>" in picture._content("dot").decode() for picture in pictures)


def test_a_buffer_counts_once_and_whole():
    def f(x):
        h = x.exp()
        return (h * h).sum() + h[:2].sin().sum() + (h.view(10, -1).T ** 2).sum()

    assert [(r.op, r.bytes) for r in dv.memory(f, TORCH.random(N)).residuals] == [("exp", ONE)]


def test_tensors_kept_on_ctx():
    class Hoarder(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.used, ctx.forgotten = x.cos(), {"deep": [x.repeat(3)]}
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.used

    m = dv.memory(lambda x: Hoarder.apply(x).sum(), TORCH.random(N))
    assert [(r.op, r.bytes) for r in m.residuals] == [("repeat", 3 * ONE), ("cos", ONE)]


def test_what_the_user_keeps_is_not_saved():
    log = []
    f = lambda x: (log.append(x.detach() * 2), x.exp().sum())[1]
    assert dv.memory(f, TORCH.random(N)).saved_bytes == ONE


def test_a_custom_rules_residuals(kit):
    rule = kit.custom(kit.xp.sin, lambda x, u: (u * kit.xp.cos(x),))
    m = dv.memory(lambda x: rule(x + x).sum(), kit.random(N))
    assert [(r.op, r.bytes) for r in m.residuals] == [("add", ONE)]


def test_inside_nested_scans():
    def inner(c, _):
        with dv.scope("cell"):
            return jnp.sin(c), None

    outer = lambda c, _: (jax.lax.scan(inner, c, None, 7)[0], None)
    m = dv.memory(lambda x: jax.lax.scan(outer, x, None, 30)[0].sum(), JAX.random(N))
    (r,) = m.residuals
    assert (r.op, r.shape, r.scope, r.line) == ("cos", (30, 7, N), "cell", line_of(inner, 2))
    assert m.scopes == {"cell": 210 * ONE}
    assert m.forward_peak_bytes <= 2 * ONE


def test_inside_a_branch():
    def heavy(x):
        with dv.scope("heavy"):
            return jnp.sin(x)

    m = dv.memory(lambda x: jax.lax.cond(x[0] > 0, heavy, lambda x: x, x).sum(), JAX.random(N))
    assert (m.residuals[0].op, m.scopes) == ("cos", {"heavy": ONE})


def test_totals_by_scope(kit):
    def f(x):
        with dv.scope("a"):
            x = kit.xp.exp(x)
            with dv.scope("b"):
                x = dv.label(kit.xp.exp(x), "inner")
        return kit.xp.exp(x).sum()

    m = dv.memory(f, kit.random(N) / 9)
    assert (m.saved_bytes, m.scopes) == (3 * ONE, {"a": 2 * ONE, "a/b": ONE})
    assert [r.scope for r in m.residuals if r.label == "inner"] == ["a/b"]
    text = repr(m)
    assert "24 kB" in text
    assert ("peak, compiled" in text, "peak, measured" in text) == (kit is JAX, kit is TORCH)


def test_wrt_changes_what_is_saved(kit):
    f, a = (lambda a, b: ((a + a) * (b + b)).sum()), kit.random(N)
    saved = [dv.memory(f, a, a + 1, wrt=wrt).saved_bytes for wrt in (None, 0, -1, (0, 1))]
    assert saved == [2 * ONE, ONE, ONE, 2 * ONE]


def test_wrt_a_module():
    model, x = nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 1)), torch.ones(50, 9)
    f = lambda x: model(x).sum()
    saved = [dv.memory(f, x, wrt=wrt).saved_bytes for wrt in (None, model[2], model[0].bias, 0)]
    assert saved == [2 * x.nbytes, x.nbytes, 0, 0]


def test_from_shapes_alone(kit):
    def f(w, x):
        for _ in range(3):
            x = kit.xp.exp(x @ w)
        return x.sum()

    shape = 200_000, 200_000
    big = (
        jax.ShapeDtypeStruct(shape, "float32") if kit is JAX else torch.empty(shape, device="meta")
    )
    m = dv.memory(f, big, big)
    assert (m.saved_bytes, m.measured_peak_bytes) == (3 * 160 * 10**9, None)
    assert "480 GB" in repr(m)
    with pytest.raises(dv.DerivantError, match=r"shapes alone are not enough.*test_saved\.py"):
        dv.memory(lambda x: x.sum() if x.sum() > 0 else x.mean(), big)


def test_a_meta_model_counts_as_the_real_one():
    f, (model, x, y) = models.mlp(32)
    real, mixed = dv.memory(f, model, x, y), dv.memory(f, model, x.to("meta"), y)
    meta = dv.memory(f, model.to("meta"), x, y)
    assert real.residuals == mixed.residuals == meta.residuals
    assert real.peak_bytes == meta.peak_bytes


def test_the_compilers_figure_is_xlas():
    weights, apply = JAX.mlp(30, 40, 1)
    f, x = (lambda weights, x: apply(weights, x).sum()), JAX.random(64, 30)
    wanted = allocator.jax_peak(jax.value_and_grad(f, (0, 1)), weights, x)
    assert dv.memory(f, weights, x).compiled_peak_bytes == wanted


@pytest.mark.parametrize(
    "build",
    [models.mlp, models.resnet, partial(models.distilgpt2, 1, 64, pretrained=False)],
    ids=["mlp", "resnet", "distilgpt2"],
)
def test_the_predicted_peak_is_the_allocators(build):
    f, args = build()
    m = dv.memory(f, *args, wrt=0)
    measured = allocator.torch_peak(lambda: f(*args).backward())
    assert m.peak_bytes == pytest.approx(measured, rel=0.1)
    assert m.measured_peak_bytes == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("look", [dv.memory, dv.grad_graph, dv.graph])
def test_state_is_left_as_found(look, reentrant):
    model = nn.Sequential(nn.ReLU(True), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    x, generator = torch.randn(5, 3), torch.Generator()
    earlier = model[1].weight.exp()
    model[1].bias.grad = torch.ones(3)

    def f(x):
        noise = torch.rand(3, generator=generator, device="cpu").to(x) + np.random.rand()
        h = checkpoint(model[1:], model[0](x), use_reentrant=reentrant)
        return (h @ earlier * noise).sum()

    def state():
        tensors = [x, *model.state_dict().values(), torch.get_rng_state(), generator.get_state()]
        tensors += [p.grad for p in model.parameters() if p.grad is not None]
        return [t.tolist() for t in tensors], np.random.get_state()[2], x.requires_grad

    before = state()
    look(f, x)
    assert state() == before
    earlier.sum().backward()  # its graph was not freed


def remat(kit, f):
    return jax.checkpoint(f) if kit is JAX else partial(checkpoint, f, use_reentrant=False)


def blocks(kit, chosen):
    xp, w = kit.xp, kit.random(64, 256) / 8

    def wrapped(name, body):
        def scoped(*xs):
            with dv.scope(name):
                return body(*xs)

        return remat(kit, scoped) if name == chosen else scoped

    def f(x):
        for _ in range(4):
            inner = wrapped("wide", lambda h: xp.tanh(xp.sin(h @ w)) @ w.T)
            x = wrapped("block", lambda h, inner=inner: xp.exp(-(inner(h) ** 2)) + h)(x)
        x = wrapped("head", lambda h: xp.sin(xp.sin(xp.sin(h))) * h)(x)
        return wrapped("linear", lambda h: h @ w)(x).sum()

    return f


def test_advice_is_true(kit):
    x = kit.random(200, 64)
    m = dv.memory(blocks(kit, None), x)
    assert [(a.scope, a.calls) for a in m.advice] == [("block", 4), ("block/wide", 4), ("head", 1)]
    for advice in m.advice:
        after = dv.memory(blocks(kit, advice.scope.rpartition("/")[2]), x)
        assert m.saved_bytes - after.saved_bytes == pytest.approx(advice.bytes, rel=0.02)
        assert after.peak_bytes == pytest.approx(advice.peak_bytes, rel=0.15)
        again = sum(op.flops for op in after._footprint.execution.ops if op.phase == "recompute")
        assert again == pytest.approx(advice.flops, rel=0.15)
    assert "block" not in [a.scope for a in dv.memory(blocks(kit, "block"), x).advice]


def test_advice_on_a_scan():
    def loss(wrap, w, xs):
        step = lambda h, x: (jnp.tanh(jnp.sin(h @ w) * x), None)
        return jax.lax.scan(wrap(step), xs[0], xs)[0].sum()

    args = JAX.random(32, 32), JAX.random(50, 16, 32)
    before, after = (
        dv.memory(partial(loss, wrap), *args) for wrap in (lambda f: f, jax.checkpoint)
    )
    (advice,) = before.advice
    assert (advice.scope, advice.calls) == (f"scan at test_saved.py:{line_of(loss, 2)}", 50)
    assert before.saved_bytes - after.saved_bytes == advice.bytes


def test_advice_on_modules():
    f, (model, x, y) = models.resnet(2)
    m = dv.memory(f, model, x, y, wrt=0)
    assert "model" not in [a.scope for a in m.advice]
    for advice in m.advice[:3]:
        module = model.get_submodule(advice.scope.removeprefix("model."))
        module.forward = remat(TORCH, module.forward)
        saving = m.saved_bytes - dv.memory(f, model, x, y, wrt=0).saved_bytes
        del module.forward
        assert saving == pytest.approx(advice.bytes, rel=0.02)
