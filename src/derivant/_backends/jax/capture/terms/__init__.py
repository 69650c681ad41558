"""JAX functions as terms, and terms as JAX functions."""
