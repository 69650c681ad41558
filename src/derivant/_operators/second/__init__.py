"""`dv.hessian` and `dv.laplacian`."""
