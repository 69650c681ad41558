"""PyTorch, for pictures and memory reports."""
