"""What another thread sees while one of our calls is in the middle of the user's function."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from random import random as aliased_random

import cloudpickle
import numpy as np
import pytest
import sympy  # noqa: F401  # Its first import, by anyone, adds a filter for its own warnings.
import torch
import torch.nn.functional as F
from features import FEATURES
from kits import TORCH
from numpy.random import rand as aliased_rand
from oracles import close
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_catalogue import Cube

import derivant as dv
from derivant._backends.torch.core.internals.generators import SAMPLERS, private_draws
from derivant._util.state.copying import CopyingWalk

pytestmark = pytest.mark.filterwarnings("ignore:derivant")


@pytest.fixture(scope="module")
def elsewhere():
    """Runs a function on another thread, and waits for it."""
    with ThreadPoolExecutor(1) as executor:
        yield lambda function: executor.submit(function).result(120)


@pytest.fixture(autouse=True)
def _effects_go_unnoticed(monkeypatch):
    """These functions hand work to another thread, for which they would not be traced at all."""
    monkeypatch.setattr(CopyingWalk, "_met", lambda *_: None)


cube = Cube.apply


def draws():
    return torch.rand((), device="cpu").item(), random.random(), np.random.rand()


def seed():
    torch.manual_seed(1), random.seed(1), np.random.seed(1)


@pytest.mark.parametrize("name", FEATURES)
def test_its_random_numbers_go_on_as_if_it_were_alone(kit, name, elsewhere):
    seen = []

    def f(x):
        seen.append(elsewhere(draws))
        return kit.xp.sin(x)

    x = kit.random(2, 3)
    seed()
    FEATURES[name](f, x)
    seen.append(draws())
    seed()
    assert len(seen) > 1 and seen == [draws() for _ in seen]


@torch.library.custom_op("tests::noise", mutates_args=())
def noise(size: int) -> torch.Tensor:
    return torch.rand(size, device="cpu")


def reseeding(x):
    torch.manual_seed(5), np.random.seed(5)
    return x * torch.rand_like(x) * np.random.rand()


DRAWING = {
    "dropout": lambda x: F.dropout(x.sin()),
    "checkpoint": lambda x: checkpoint(F.dropout, x.sin(), use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(F.dropout, x.sin(), use_reentrant=True),
    "inside an operator": lambda x: x * noise(3).to(x),
    "the default by name": lambda x: (
        x * torch.rand(3, generator=torch.random.default_generator, device="cpu").to(x)
    ),
    "reseeding": reseeding,
    "python and numpy": lambda x: x * random.gauss(0, 1) * np.random.normal() * np.random.sample(),
    "aliases": lambda x: x * aliased_random() * aliased_rand(),
}


@pytest.mark.parametrize("name", DRAWING)
def test_both_may_draw(name, elsewhere):
    seen = []

    def f(x):
        seen.append(elsewhere(draws))
        return draw(x).sum()

    x, draw = TORCH.random(4, 3), DRAWING[name]
    seed()
    assert (report := dv.check(f, x)).ok, report
    assert (report := dv.check(f, x, reference=f)).ok, report
    dv.memory(f, x)
    seed()
    assert seen == [draws() for _ in seen]


def test_f_draws_what_it_would_have_drawn():
    seen = []
    seed()
    dv.graph(lambda x: seen.append(draws()) or x, TORCH.random(3))
    assert seen == [draws()]


def test_a_generator_that_f_holds_is_replayed():
    rng = np.random.default_rng(0)
    before = random.getstate(), rng.bit_generator.state
    assert dv.check(lambda x: x * aliased_random() * rng.random(), TORCH.random(3)).ok
    assert (random.getstate(), rng.bit_generator.state) == before


def test_a_draw_that_cannot_be_replayed_is_not_called_wrong():
    import scipy.stats

    report = dv.check(lambda x: x * float(scipy.stats.norm.rvs()), TORCH.random(3))
    assert report.verdict == "undecided", report


def test_every_sampler_draws_from_the_copy():
    p = torch.full((2, 3), 0.3, device="cpu")
    calls = [
        *(
            getattr(p.clone(), name)
            for name in SAMPLERS
            if name.endswith("_") and hasattr(p, name) and name != "geometric_"
        ),
        *(
            lambda f=f: f(p)
            for f in (
                torch.rand_like,
                torch.randn_like,
                torch.bernoulli,
                torch.poisson,
                torch.normal,
            )
        ),
        *(
            lambda f=f: f(-p, training=True)
            for f in (F.dropout, F.alpha_dropout, F.dropout1d, F.rrelu)
        ),
        lambda: p.clone().geometric_(0.01),
        lambda: torch.native_dropout(p, 0.5, True)[1],
        lambda: torch.randperm(9, device="cpu"),
        lambda: torch.randint(99, (3,), device="cpu"),
        lambda: torch.randint_like(p, 99),
        lambda: torch.normal(0.0, 1.0, (3,), device="cpu"),
        lambda: torch.normal(p, p, out=p.clone()),
        lambda: torch.multinomial(p, 5, True),
        lambda: torch.binomial(p * 100, p),
        lambda: torch.distributions.Gamma(p, p).sample(),
        lambda: torch.distributions.Dirichlet(p).sample(),
    ]
    for call in calls:
        before = torch.get_rng_state()
        with private_draws():
            found = call().clone()
        assert torch.equal(torch.get_rng_state(), before)
        assert torch.equal(found, call()) and not torch.equal(torch.get_rng_state(), before)


def switches():
    backends, modules = torch.backends, torch.nn.modules.module
    return [
        list(warnings.filters),
        [backends.mkldnn.enabled, backends.cudnn.enabled],
        [backends.cuda.flash_sdp_enabled(), backends.cuda.mem_efficient_sdp_enabled()],
        [backends.mkldnn.matmul.fp32_precision, backends.cudnn.conv.fp32_precision],
        [len(modules._global_forward_pre_hooks), len(modules._global_forward_hooks)],
        [Cube.apply, Cube.forward, Cube.setup_context, random.random, np.random.rand],
        [torch.random.default_generator, cloudpickle.loads(cloudpickle.dumps([random, warnings]))],
    ]


@pytest.mark.parametrize("name", FEATURES)
def test_its_kernels_precision_and_warning_filters_are_its_own(
    name, elsewhere, monkeypatch, set_precision
):
    """It looks during attention, a recurrent layer, and whatever we run under vmap."""
    set_precision(torch.backends.mkldnn.matmul, "tf32")
    lstm, seen = nn.LSTM(1, 1, batch_first=True).double(), []

    def f(x):
        h = lstm(x[..., None])[0][:, None]
        return F.scaled_dot_product_attention(h, h, h).flatten(1)

    def looking(function):
        return lambda *args, **kwargs: seen.append(elsewhere(switches)) or function(*args, **kwargs)

    before = elsewhere(switches)
    for owner, attribute in (torch, "vmap"), (torch.func, "vmap"), (F, "linear"):
        monkeypatch.setattr(owner, attribute, looking(getattr(owner, attribute)))
    FEATURES[name](looking(f), TORCH.random(2, 3))
    assert seen and all(found == before for found in seen)


def test_precision_that_was_inherited_still_is(set_precision):
    for flags in torch.backends.cudnn.conv, torch.backends.mkldnn.matmul:
        set_precision(flags, "none")
    dv.check(torch.sin, TORCH.random(3, dtype="float32"))
    set_precision(torch.backends, "ieee")
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"


def test_our_vmap_is_quiet_and_the_users_is_not():
    f = lambda x: F.scaled_dot_product_attention(*[x.view(1, 1, 2, 3)] * 3).flatten()
    x = torch.randn(6, device="cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dv.jacobian(f, x).dense(route="loop")
        assert not caught
        torch.func.jacrev(f)(x)
    assert any("performance drop" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", ["jacobian", "check", "memory", "simplify"])
@pytest.mark.parametrize("compiled_before", [False, True])
def test_its_compiled_code_stays_compiled(name, compiled_before, elsewhere):
    layer, graphs, runs, calls = nn.Linear(3, 3).double(), [], [], []

    def backend(graph, examples):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    model = nn.Sequential(layer, nn.Tanh())
    theirs = torch.compile(
        lambda x: cube(model(x)) + 0 * Cube.apply(x) * random.uniform(0, 1),
        backend=backend,
        fullgraph=True,
    )
    ours = torch.compile(lambda x: layer(x).sin(), backend=backend, fullgraph=True)
    x = TORCH.random(2, 3)

    def run_theirs():
        calls.append(elsewhere(lambda: theirs(x)))

    def f(x):
        run_theirs()
        return ours(x)

    if compiled_before:
        run_theirs()
    FEATURES[name](f, x)
    run_theirs()
    assert len(graphs) == 1 and len(runs) == len(calls)
    close(TORCH.numpy(calls[-2]), TORCH.numpy(model(x) ** 3))


def test_it_may_define_custom_functions(elsewhere):
    def define():
        class Halved(torch.autograd.Function):
            pass

        Halved.forward = staticmethod(lambda ctx, x: x / 2)
        Halved.backward = staticmethod(lambda ctx, g: g / 2)
        return Halved

    made = []
    dv.graph(lambda x: made.append(elsewhere(define)) or made[0].apply(x), x := TORCH.random(2))
    close(TORCH.numpy(TORCH.grad(lambda x: made[0].apply(x).sum(), x)), [0.5, 0.5])


def test_it_may_make_operators_while_forward_mode_is_checked(elsewhere):
    x, seen = TORCH.random(3), []

    def f(x_):
        seen.append(elsewhere(lambda: float(dv.jacobian(torch.sin, x).trace())))
        return x_.sin()

    report = dv.check(f, x)
    assert report.ok and "forward mode" in report.checked
    close(seen, [float(x.cos().sum())] * len(seen))
