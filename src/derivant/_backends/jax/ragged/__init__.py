"""JAX, for `dv.ragged`."""
