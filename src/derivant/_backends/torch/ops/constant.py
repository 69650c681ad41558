"""The names of the calls and operators whose results have no slope in their arguments."""

READ_SHAPE_ONLY = {
    *("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "zero"),
    *("new_zeros", "new_ones", "new_empty", "new_empty_strided", "new_full", "is_same_size"),
}
STEPS = {
    *("sign", "floor", "ceil", "round", "trunc", "floor_divide", "heaviside", "bernoulli"),
    *("gt", "ge", "lt", "le", "eq", "ne", "zero"),
}
"""Piecewise constant. A comparison gives a floating result when it works in place."""
STOPS = {"detach", "detach_", "data"}
