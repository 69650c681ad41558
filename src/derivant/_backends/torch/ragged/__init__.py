"""PyTorch, for `dv.ragged`."""
