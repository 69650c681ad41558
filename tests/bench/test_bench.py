"""`dv.bench`, on a clock that the tests control: nothing here depends on real speed."""

import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import derivant as dv
from derivant._bench import run
from derivant._bench.results import paired_ratio


class Clock:
    def __init__(self):
        self.now, self.log = 0.0, []

    def taking(self, name, seconds, first=None, jitter=0.0):
        noise = random.Random(name)

        def candidate(*args):
            self.now += (
                first if first and name not in self.log else seconds * (1 + jitter * noise.random())
            )
            self.log.append(name)
            return 1.0

        return candidate


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(run, "perf_counter", lambda: clock.now)
    return clock


def test_the_first_call_is_apart_from_the_steady_state(clock):
    r = dv.bench({"a": clock.taking("a", 0.02, first=3), "b": clock.taking("b", 0.001)})
    assert (r["a"].first_call, r["a"].median, r["b"].median) == pytest.approx((3, 0.02, 0.001))
    assert r.ratio("a", "b") == pytest.approx((20, 20, 20))
    assert "20.0× slower (20.0 to 20.0)" in str(r)


def test_candidates_are_interleaved(clock):
    dv.bench({name: clock.taking(name, 0.1) for name in "ab"})
    rounds = ["".join(clock.log[i : i + 2]) for i in range(0, len(clock.log), 2)]
    assert set(rounds) == {"ab", "ba"}


def test_noise_is_no_clear_difference(clock):
    r = dv.bench({name: clock.taking(name, 0.02, jitter=0.5) for name in "ab"})
    assert not r.ratio("a", "b").clear
    assert "no clear difference" in str(r)


def test_the_interval_covers_the_true_ratio():
    times = np.random.default_rng(0).lognormal(size=(1000, 2, 12))
    covered = [(r := paired_ratio(2 * a, b)).low <= 2 <= r.high for a, b in times]
    assert 0.94 <= np.mean(covered) <= 0.985


def test_it_waits_for_every_array_of_every_call(clock, monkeypatch):
    x, backend = jnp.ones(2), type(run._backends.owners(jnp.ones(2))[0])

    def wait(self, leaves):
        clock.now += 0.05 * len(leaves)

    monkeypatch.setattr(backend, "wait", wait)
    r = dv.bench({"tree": lambda x: {"a": x, "b": [x]}, "array": lambda x: x}, x, check=False)
    assert (r["tree"].first_call, r["tree"].median, r["array"].median) == pytest.approx(
        (0.1, 0.1, 0.05)
    )


def test_recompiles_are_noticed():
    candidates = {"once": jax.jit(jnp.sin), "always": lambda x: jax.jit(lambda x: jnp.sin(x))(x)}
    r = dv.bench(candidates, jnp.ones(3), seconds=0)
    assert r["once"].recompiles == 0
    assert r["always"].recompiles >= 7
    assert "always compiled again" in str(r)


def test_torch_recompiles_are_noticed():
    compiled, calls = (
        torch.compile(lambda x, n: x[:n].sum() * 0, backend="eager", dynamic=False),
        [],
    )
    r = dv.bench(
        {"a": lambda x: (calls.append(1), compiled(x, min(len(calls), 4)))},
        torch.ones(9),
        seconds=0,
    )
    assert r["a"].recompiles == 2


@pytest.mark.parametrize(
    ("other", "why"),
    [
        (lambda x: x * 1.01, "differs by 0.0099"),
        (lambda x: x[:1], "shapes"),
        (lambda x: (x, x), "1 and 2 arrays"),
        (lambda x: x * float("nan"), "NaN"),
        (lambda x: None, "1 and 0 arrays"),
    ],
)
def test_candidates_must_agree(kit, other, why):
    with pytest.raises(ValueError, match=f"'a' and 'b' do not compute the same thing.*{why}"):
        dv.bench({"a": lambda x: x, "b": other}, kit.random(3))


def test_tolerances_and_frameworks():
    across = {
        "jax": lambda: {"a": jnp.ones(2), "b": 2},
        "torch": lambda: {"b": 2, "a": torch.ones(2) + 1e-5},
    }
    assert dv.bench(across, seconds=0).checked
    with pytest.raises(dv.DerivantError):
        dv.bench(across, seconds=0, check=1e-6)
    assert "NOT compared" in str(dv.bench({"a": lambda: 1, "b": lambda: 2}, seconds=0, check=False))
    assert not dv.bench({"a": lambda: None, "b": lambda: None}, seconds=0).checked


def test_changing_the_arguments_is_an_error():
    with pytest.raises(ValueError, match="'b' changes its arguments"):
        dv.bench({"a": lambda x: x * 2, "b": lambda x: x.mul_(2)}, torch.ones(2))


@pytest.mark.parametrize(
    ("candidates", "options"),
    [
        ({}, {}),
        (abs, {}),
        ({"a": 1}, {}),
        ({1: abs}, {}),
        ({"a": abs}, {"seconds": -1}),
        ({"a": abs}, {"check": "yes"}),
    ],
)
def test_bad_input(candidates, options):
    with pytest.raises(dv.DerivantError, match=r"dv\.bench"):
        dv.bench(candidates, 1, **options)


def test_saved_results(kit, tmp_path):
    r = dv.bench({"sin é": kit.xp.sin}, kit.random(3), seconds=0)
    r.save(tmp_path / "r.json")
    saved = json.loads((tmp_path / "r.json").read_text())
    assert (saved["format"], saved["version"]) == ("derivant.bench", 1)
    assert saved["candidates"]["sin é"]["times"] == list(r["sin é"].times)
    assert {kit.name, "derivant", "python"} <= saved["environment"]["versions"].keys()
    assert saved["environment"]["devices"]
    assert saved["environment"]["threads"] >= 1
    assert [path.name for path in tmp_path.iterdir()] == ["r.json"]
    with pytest.raises(dv.DerivantError, match="cannot write"):
        r.save(tmp_path / "missing" / "r.json")
    r.save(tmp_path / "r.json")
    (config := tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="force=True"):
        r.save(config)
    assert config.read_text() == "{}"
    r.save(config, force=True)
    assert json.loads(config.read_text()) == saved


def test_names_stay_text(clock):
    text = str(dv.bench({"[bold]\x1b[2J": clock.taking("a", 1)}))
    assert "[bold]\\x1b[2J" in text
