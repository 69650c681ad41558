"""The Python state that a function reads, which decides whether a trace of it is still current."""
