"""The largest singular value of a Jacobian."""
