"""One program for every batch size, made from the traces of three."""
