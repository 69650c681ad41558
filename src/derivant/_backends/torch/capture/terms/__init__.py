"""PyTorch functions as terms, and terms as PyTorch functions."""
