import cuda_kernels  # noqa: F401  (it registers the device and its kernels)
import pytest
import torch


@pytest.fixture
def tf32(set_precision):
    set_precision(torch.backends.cuda.matmul, "tf32")
    set_precision(torch.backends.cudnn.conv, "tf32")
