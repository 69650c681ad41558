"""What the library knows of each of JAX's primitives. Importing it fills the table."""

from derivant._backends.jax.ops import (  # noqa: F401
    control_flow,
    elementwise,
    indexing,
    linalg,
    reductions,
)
