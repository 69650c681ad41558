"""Patterns and colourings of linear programs, in NumPy and SciPy."""
