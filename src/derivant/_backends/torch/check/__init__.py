"""PyTorch, for the checker."""
