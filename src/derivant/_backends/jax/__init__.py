"""The JAX back end. Each feature's folder imports only `core` and `ops`."""
