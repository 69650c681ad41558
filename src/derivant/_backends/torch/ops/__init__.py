"""What the library knows of each of PyTorch's operations."""
