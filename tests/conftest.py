import gc
import os
import random
from contextlib import ExitStack
from importlib.metadata import version

# The suite runs on one worker per core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if version("jaxlib").startswith("0.10."):  # XLA aborts on unknown flags
    os.environ.setdefault(  # each saves about a fifth of the compiling
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )

import jax
import pytest
import torch
from hypothesis import HealthCheck, settings
from kits import KITS

from derivant._backends.jax.ragged import history
from derivant._staging import finder, store
from derivant._util.cache import BoundedCache

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "allow")
jax.config.update("jax_default_matmul_precision", "highest")
# Most of the suite's time goes to compiling tiny programs.
jax.config.update("jax_disable_most_optimizations", True)
torch.backends.cudnn.allow_tf32 = False
if torch.cuda.is_available():
    torch.set_default_device("cuda")

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--whole-sweep", action="store_true", help="run every case, not a sample")


def pytest_collection_finish():
    # Otherwise a quarter of a test's time can go to walking the frameworks' own objects.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("sampled"):
        count, names = marker.args[0], sorted(marker.args[1])
        if not metafunc.config.getoption("--whole-sweep"):
            names = random.Random(0).sample(names, count)
        metafunc.parametrize("name", names)


@pytest.fixture(params=KITS, ids=lambda kit: kit.name, scope="session")
def kit(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_precision():
    """Sets one of PyTorch's `fp32_precision` flags for the length of a test."""
    with ExitStack() as stack:

        def assign(flags, precision):
            stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
            flags.fp32_precision = precision

        yield assign


@pytest.fixture(autouse=True, scope="module")
def _few_executables():
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def forget_traces(monkeypatch):
    """Functions of one code share their traces, and so their history, across a process."""

    def forget():
        for name in "_families", "_shared":
            monkeypatch.setattr(store, name, BoundedCache(64))
        monkeypatch.setattr(history, "_histories", BoundedCache(32))

    forget()
    return forget


@pytest.fixture
def traces(monkeypatch):
    """Grows by one for each trace that `simplify` or `derivative` makes of a user's function."""
    made, original = [], finder.watched_trace

    def counting(staging, *args, **kwargs):
        made.append(staging.request.call)
        return original(staging, *args, **kwargs)

    monkeypatch.setattr(finder, "watched_trace", counting)
    return made


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
