"""Running a JAX function once, and writing down its derivative or its forward pass."""
