"""`dv.simplify`, `dv.derivative` and `dv.formula`: functions that are traced once and kept."""
