"""`DEVICE` is an accelerator on host memory. Importing this compiles device.cpp.

Autograd starts its workers at the first backward pass, and a process has one accelerator for
life, so these tests run in a process of their own.
"""

import ctypes
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType

import torch
from torch.utils._pytree import tree_map_only


def _compiled():
    home = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", "-o", f"{folder}/device.so"]
        flags += [f"-I{home}/include", f"-I{home}/include/torch/csrc/api/include"]
        links = [f"-L{home}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{home}/lib"]
        subprocess.run(["c++", *flags, Path(__file__).with_name("device.cpp"), *links], check=True)
        return ctypes.CDLL(f"{folder}/device.so", ctypes.RTLD_GLOBAL)


def _module():
    """What `torch.cuda` is to a GPU. The device draws from the CPU's generator."""
    module, generator = ModuleType("standin"), torch.default_generator
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda device: nullcontext(),
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
    )
    return module


torch.utils.rename_privateuse1_backend("standin")
torch._register_device_module("standin", _module())
_native = _compiled()
_reads = ctypes.c_long.in_dll(_native, "reads")
DEVICE = torch.device("standin:0")


def moved(tree, device=DEVICE):
    return tree_map_only(torch.Tensor, lambda x: x.to(device), tree)


def reads_in(call):
    """How often `call()` waits for the device to send something back."""
    before = _reads.value
    call()
    return _reads.value - before


@contextmanager
def without_float64():
    flag = ctypes.c_int.in_dll(_native, "refuses_float64")
    flag.value = 1
    try:
        yield
    finally:
        flag.value = 0


_library, _host = torch.library.Library("aten", "IMPL"), ThreadPoolExecutor(1)


def kernel(name):
    """Registers a function of CPU tensors as the device's kernel.

    It runs on another thread, which has autograd, and no modes.
    """

    def register(function):
        def run(args, kwargs):
            before = _reads.value
            with torch.no_grad():
                results = moved(function(*moved(args, "cpu"), **moved(kwargs, "cpu")))
            _reads.value = before
            return results

        _library.impl(name, lambda *a, **k: _host.submit(run, a, k).result(), "PrivateUse1")
        return function

    return register


def composite(name):
    """Registers how the device chooses the operators of a layer, above autograd."""

    def register(function):
        def run(*args, **kwargs):
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)

        _library.impl(name, run, "AutogradPrivateUse1")
        return function

    return register
