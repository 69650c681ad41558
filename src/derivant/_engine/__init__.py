"""Evaluating sums of tensor networks: ordering, chunking within a budget, and running."""
