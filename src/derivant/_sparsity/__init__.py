"""Sparsity patterns of linear programs, and their colourings. All of it runs on the host."""
