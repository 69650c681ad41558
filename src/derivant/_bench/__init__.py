"""`dv.bench`: comparing the speed of functions."""
