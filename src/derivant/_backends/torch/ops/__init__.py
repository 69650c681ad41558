"""What the library knows of each of PyTorch's operators. Importing it fills the table."""

from derivant._backends.torch.ops import (  # noqa: F401
    attention,
    elementwise,
    indexing,
    linalg,
    normalisation,
    recurrent,
    reductions,
    windows,
)
