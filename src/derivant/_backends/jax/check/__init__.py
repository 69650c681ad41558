"""JAX, for the checker."""
