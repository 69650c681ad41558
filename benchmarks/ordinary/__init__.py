"""Ordinary models, called directly, beside the plain ways of doing the same job."""

HEADERS = {
    "ordinary": "Workload | Framework | Derivant | Best plain way | Opacus | In plain gradients",
    "spread": (
        "Model | Quantity | Framework | Route | Derivant | Over the best route | Best plain way"
    ),
}
