"""`dv.partials`: any set of differential operators, in one pass."""
