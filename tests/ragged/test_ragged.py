"""`dv.ragged.map` and `dv.ragged.plan`, against the plain loop."""

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from kits import JAX, TORCH, line_of, random
from oracles import close
from torch import nn

import derivant as dv
from derivant._backends.jax.core.backend import CORE
from derivant._backends.jax.ragged import resize


def many(kit, count=300, lengths=(0, 1, 2, 3, 5)):
    return [kit.array(random(lengths[i % len(lengths)], 2, seed=i)) for i in range(count)]


def routes(f, items, **options):
    return {group.route for group in dv.ragged.plan(f, items, **options).groups}


def test_values_and_gradients(kit):
    items, w = many(kit), kit.random(2, 2)
    f = lambda w, x: {"h": (h := kit.xp.tanh(x @ w)), "s": h.sum() / (1 + len(x)), "n": len(x)}
    mapped = dv.ragged.map(partial(f, w), items)
    assert [y["n"] for y in mapped] == [len(x) for x in items]
    for x, y in zip(map(kit.numpy, items), mapped, strict=True):
        np.testing.assert_allclose(kit.numpy(y["h"]), np.tanh(x @ kit.numpy(w)), 1e-12)
    assert routes(partial(f, w), items) == ({"padded", "exact"} if kit is JAX else {"exact"})

    items = items[:10] if kit is JAX else items
    loss = lambda m, given: sum(
        y["s"] + (y["h"] ** 2).sum() for y in m(partial(f, given[0]), given[1])
    )
    gradients = (kit.grad(partial(loss, m), (w, items)) for m in (dv.ragged.map, map))
    close(*map(kit.flat, gradients))


def test_a_group_too_small_to_repay_vmap_is_not_batched():
    f = lambda x: (x.sin().cos().tanh() * 2).exp().sum()
    assert routes(f, many(TORCH, 288, range(1, 33))) == {"one by one"}
    assert routes(f, many(TORCH, 288, range(1, 9))) == {"exact"}


def test_containers(kit):
    f, x = lambda item: item["x"].sum() * item["k"], kit.random(3)
    items = {"a": {"x": x, "k": 2, "id": "é"}, 7: {"x": x[:2], "k": 0.5, "id": None}}
    mapped = dv.ragged.map(f, items)
    assert list(mapped) == ["a", 7]
    close(kit.flat([*mapped.values()]), kit.flat([*map(f, items.values())]))
    assert dv.ragged.map(f, []) == [] and dv.ragged.map(f, {}) == {}
    assert "0 items" in repr(dv.ragged.plan(f, []))
    assert len(dv.ragged.map(kit.xp.sin, (x[:n] for n in range(3)))) == 3
    assert dv.ragged.map(lambda item: len(item[1]), [(x, {1, 2})]) == [2]


def test_dicts_keep_their_order():
    f = lambda p, item: dict(zip("za", [*p["inner"].values(), *item.values()][::2], strict=True))
    p, item = (
        {"inner": {"b": jnp.ones(1), "a": jnp.zeros(1)}},
        {"y": jnp.ones(2), "x": jnp.zeros(2)},
    )
    (mapped,) = dv.ragged.map(partial(f, p), [item])
    assert [(key, y.tolist()) for key, y in mapped.items()] == [("z", [1]), ("a", [1, 1])]


def test_host_arithmetic_keeps_its_digits():
    with jax.enable_x64(False):
        times = [1.7e9 + np.arange(n) for n in (2, 3)]
        assert dv.ragged.map(lambda x: jnp.asarray(x - x[0]), times)[1].tolist() == [0, 1, 2]
        items = [(jnp.ones(n), 1.7e9, 1.7e9 + n) for n in (2, 3)]
        assert dv.ragged.map(lambda d: d[0] * (d[2] - d[1]), items)[1].tolist() == [3] * 3


def test_draws_in_python_are_made_for_each_item(kit):
    rng, items = np.random.default_rng(0), [kit.array([1.0])] * 300
    mapped = dv.ragged.map(lambda x: (x + 0) * rng.normal(), items)
    close(kit.flat(mapped), np.random.default_rng(0).normal(size=300))


def test_what_vmap_would_change_is_not_batched():
    table, tokens = nn.Embedding(3, 1, scale_grad_by_freq=True), [torch.arange(2)] * 300
    sum(dv.ragged.map(lambda i: table(i).sum(), tokens)).backward()
    assert table.weight.grad.flatten().tolist() == [300, 300, 0]
    items = [(torch.zeros(4).half(), torch.tensor(0.9999))] * 299 + [
        (torch.zeros(4).half(), torch.tensor(5.0))
    ]
    assert not dv.ragged.map(lambda d: (d[0] + 1 > d[1]).any(), items)[7]


def test_numpy_items():
    items = [random(n) for n in range(2, 6)]
    mapped = dv.ragged.map(lambda x: x * 2, items)
    assert all(type(y) is np.ndarray for y in mapped)
    close(np.array(dv.ragged.map(jnp.std, items)), [*map(np.std, items)])
    assert routes(jnp.std, items) == {"padded"}


def test_a_lazy_mapping_is_read_a_window_at_a_time(kit):
    log = []

    class Lazy(Mapping):
        __len__, __iter__ = lambda self: 6, lambda self: iter(range(6))

        def __getitem__(self, key):
            log.append("read")
            return kit.array(np.full(100, float(key)))

    f = lambda x: (log.append("call"), x.sum().item())[1]
    assert dv.ragged.map(f, Lazy(), memory=3200) == {key: 100 * key for key in range(6)}
    assert "read" * 3 not in "".join(log) and log.count("read") == 6


def test_compiles_are_few_and_happen_once():
    f = lambda w, x: jnp.tanh(x @ w).cumsum(0)
    items, w = many(JAX, 40, range(10, 50)), JAX.random(2, 2)
    others, other = many(JAX, 5, range(5, 10)), JAX.random(2, 2, seed=1)
    with CORE.compile_counter() as compiles:
        dv.ragged.map(partial(f, w), items)
        assert compiles() == dv.ragged.plan(partial(f, w), items).programs == 1
        mapped = dv.ragged.map(partial(f, other), others)
        again = dv.ragged.map(lambda x: f(other, x), items[::3])[-1]
        first = compiles()
        dv.ragged.map(lambda x: f(w, x), items[::3])
        assert compiles() == first <= 2
    close(JAX.flat([mapped[0], again]), JAX.flat([f(other, others[0]), f(other, items[-1])]))


def test_the_cost_model_weighs_waste_and_memory():
    f = lambda x: (x @ x.T).sum()
    shaped = lambda lengths: [jnp.asarray(np.zeros((n, 2))) for n in lengths]
    assert dv.ragged.plan(f, shaped([*range(2, 12), 4000] * 3)).programs == 2
    assert routes(f, shaped([3000, 3500] * 200)) == {"exact"}
    assert routes(f, shaped([3000, 3500] * 200), pad=True) == {"padded"}
    assert routes(f, shaped([3, 4]), pad=False) == {"exact"}
    assert routes(f, shaped([10, 100]), memory="10kB") == {"exact"}
    group = lambda **options: dv.ragged.plan(f, shaped([30, 31] * 32), **options).groups[0]
    assert group().batch == 32 and group(memory="40kB").nbytes <= 40_000


def test_it_composes_in_jax():
    f, items = lambda x: x / x.mean(), [JAX.random(2, n) for n in (3, 4)]
    g = lambda items: dv.ragged.map(f, items, pad=True)
    plain = jax.jit(jax.vmap(lambda items: [*map(f, items)]))(items)
    for mapped in jax.vmap(g)(items), jax.jit(jax.vmap(g))(items):
        close(JAX.flat(mapped), JAX.flat(plain))
    total = lambda m, a: sum((y**3).sum() for y in m(lambda x: f(x + a), items))
    second = (jax.jit(jax.hessian(partial(total, m)))(0.3) for m in (dv.ragged.map, map))
    close(*second)


def test_a_module_that_is_a_pytree_is_read_at_each_call():
    class Pool(eqx.Module):
        scale: jax.Array

        def __call__(self, x):
            traces.append(len(x))
            return self.scale * x.sum()

    traces, items = [], [jnp.ones(2), jnp.ones(3)]
    for scale in 1.0, 2.0:
        assert dv.ragged.map(Pool(jnp.array(scale)), items) == [2 * scale, 3 * scale]
    assert traces == [2, 3]


def test_a_kernel_that_torch_maps_wrongly_is_called_one_by_one():
    sides = TORCH.random(3, 2, 2)

    def f(matrix):
        return torch.linalg.lu_solve(*torch.linalg.lu_factor(matrix), sides)

    items = list(TORCH.random(1000, 2, 2))
    close(TORCH.flat(dv.ragged.map(f, items)), TORCH.flat([*map(f, items)]))
    assert "`linalg_lu_solve`, which `vmap` can get wrong" in " ".join(
        repr(dv.ragged.plan(f, items)).split()
    )


def test_branches_on_values_are_called_one_by_one(kit):
    def f(x):
        return x if x.sum() > 0 else -x

    items = many(kit, lengths=(2, 3))
    close(kit.flat(dv.ragged.map(f, items)), kit.flat([*map(f, items)]))
    plan = repr(dv.ragged.plan(f, items))
    assert "one by one" in plan and f"reads a value at {__file__}:{line_of(f, 1)}" in plan


def test_jax_effects_keep_their_order():
    seen, items = [], [jnp.ones(n) for n in (3, 1, 3)]
    dv.ragged.map(lambda x: jax.debug.callback(lambda y: seen.append(len(y)), x), items)
    jax.effects_barrier()
    assert seen == [3, 1, 3]


@pytest.mark.parametrize("layer", ["dropout", "statistics", "in place", "hook", "custom"])
def test_torch_state_is_as_in_the_loop(layer):
    def hooked(w, x):
        (y := w * 1).register_hook(lambda u: u.clamp(-1, 1))
        return x * y

    clip, results = TORCH.custom(torch.clone, lambda x, u: u.clamp(-1, 1)), []
    for mapper in dv.ragged.map, map:
        torch.manual_seed(0)
        norm, items = nn.BatchNorm1d(2).double(), many(TORCH, lengths=(2, 3))
        f = {
            "dropout": nn.Dropout(),
            "statistics": norm,
            "in place": torch.relu_,
            "hook": partial(hooked, norm.weight),
            "custom": lambda x, w=norm.weight: x * clip(w),
        }[layer]
        outputs = list(mapper(f, items))
        (norm.weight.sum() + sum(y.square().sum() for y in outputs)).backward()
        results.append(TORCH.flat([outputs, items, norm.state_dict(), norm.weight.grad]))
    close(*results)


def test_torch_calls_f_once_for_a_group():
    items = many(TORCH, 1000, (2, 3))
    with torch.profiler.profile() as profile:
        mapped = dv.ragged.map(lambda x: torch.eye(2)[0] + 2, items)
    assert 0 < sum(event.name == "aten::add" for event in profile.events()) <= 10
    mapped[1].zero_()
    assert mapped[3].all()
    assert routes(lambda x: (x @ x.T).sin(), [torch.zeros(300, 300)] * 300) == {"one by one"}
    batch = dv.ragged.plan(lambda x: x.sin().cos().exp(), items, memory=8000).groups[0]
    assert batch.route == "exact" and batch.batch < 500 and batch.nbytes <= 8000


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@doubled.register_vmap
def right_for_the_first_only(info, axes, x):
    return (2 * x.movedim(axes[0], 0)[:1]).expand(info.batch_size, -1, -1), 0


def test_a_wrong_batching_rule_is_caught():
    f, items = lambda x: doubled(x.sin()).cos(), many(TORCH, lengths=[2])
    with pytest.warns(RuntimeWarning, match="vmap gives another result"):
        mapped = dv.ragged.map(f, items)
    close(TORCH.flat(mapped), TORCH.flat([*map(f, items)]))


@pytest.mark.filterwarnings("ignore:derivant")
def test_hessians_of_slogdet_which_some_releases_batch_wrongly():
    f, items = torch.func.hessian(lambda x: x.slogdet()[1]), many(TORCH, lengths=[2])
    close(TORCH.flat(dv.ragged.map(f, items)[:3]), TORCH.flat([*map(f, items[:3])]))


def test_threads_as_an_executor(kit):
    items, threads = many(kit, 70), set()
    f = lambda x: (threads.add(threading.get_ident()), kit.xp.sin(x))[1]
    with ThreadPoolExecutor(2) as executor:
        mapped = dv.ragged.map(f, items, executor=executor)
        with pytest.raises(ValueError, match=r"items\['b'\]"):
            dv.ragged.map(lambda x: x.reshape(2), {"a": items[1], "b": items[2]}, executor=executor)
    close(kit.flat(mapped), np.sin(kit.flat(items)))
    assert threading.get_ident() not in threads
    with pytest.raises(dv.DerivantError, match="executor is shut down"):
        dv.ragged.map(f, items, executor=executor)


def test_progress(kit, capsys):
    dv.ragged.map(kit.xp.sin, many(kit, 4), progress=True)
    assert "100%" in capsys.readouterr().err


def test_bad_input(kit):
    items = [*many(kit, lengths=[2]), kit.random(3, 2)]
    for f, given, options, kind, message in [
        (lambda x: x.reshape(4), items, {}, ValueError, r"failed on items\[300\]"),
        (lambda x: 1 / 0, {"\x1b": items[0]}, {}, ValueError, r"items\['\\x1b'\]: ZeroDivision"),
        (None, items, {}, TypeError, "cannot be called"),
        (abs, 3, {}, TypeError, "items is a int"),
        (abs, items, {"pad": "yes"}, ValueError, "pad is 'yes'"),
        (abs, items, {"executor": 2}, TypeError, "no `submit`"),
    ]:
        with pytest.raises(kind, match=message) as raised:
            dv.ragged.map(f, given, **options)
        assert isinstance(raised.value, dv.DerivantError)


def test_jax_items_on_an_accelerator_are_padded_there(monkeypatch):
    class NoCopies:
        zeros, shape = staticmethod(np.zeros), staticmethod(np.shape)

    monkeypatch.setattr(resize, "is_on_host", lambda x: False)
    monkeypatch.setattr(resize, "np", NoCopies)
    items, f = [JAX.random(n, 2) for n in (3, 4, 6)], lambda x: jnp.tanh(x) - x.mean(0)
    assert "padded" in repr(dv.ragged.plan(f, items, pad=True))
    close(JAX.flat(dv.ragged.map(f, items, pad=True)), JAX.flat(list(map(f, items))))
