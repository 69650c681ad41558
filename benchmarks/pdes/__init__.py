"""A training step of a physics-informed network: the loss, and its gradient in the weights."""

HEADERS = {
    "pdes-torch": (
        "Residual | Best eager way | That way, traced by `make_fx` and compiled "
        "| `dv.partials`, direct | Traced | Compiled | `autograd.grad`, traced | Compiled "
        "| First traced call"
    ),
    "pdes-jax": (
        "Residual | Better of nested `grad` and `jvp` | `folx` or `jet` | `dv.partials` "
        "| Its compile | The baseline's compile"
    ),
    "pdes-memory": "Framework | Points | Budget | Time | Peak | One gradient",
}
