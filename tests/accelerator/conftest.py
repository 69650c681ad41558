import cuda_kernels  # which registers the device and its kernels
import pytest
import stand_in
import torch

from derivant._util.state import watch


@pytest.fixture(autouse=True)
def _kernels_are_not_watched(monkeypatch):
    """A real device's kernels are not Python, so they are no part of a function's state."""
    kernels, is_trusted = (cuda_kernels.__file__, stand_in.__file__), watch.is_trusted
    monkeypatch.setattr(watch, "is_trusted", lambda file: file in kernels or is_trusted(file))


@pytest.fixture
def tf32(set_precision):
    set_precision(torch.backends.cuda.matmul, "tf32")
    set_precision(torch.backends.cudnn.conv, "tf32")
