"""Second derivatives in forward mode: from a forward graph to the program of a Laplacian."""
