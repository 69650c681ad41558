"""What the library knows of each of JAX's operations."""
