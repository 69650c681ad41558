"""Linear programs: the derivative as a few kinds of step, and the passes over them."""
