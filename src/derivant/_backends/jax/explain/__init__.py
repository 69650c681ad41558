"""JAX, for pictures and memory reports."""
