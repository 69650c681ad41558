"""Ordinary models, called directly, beside the plain ways of doing the same job."""

HEADERS = {
    "ordinary": "Workload | Framework | Derivant | Best plain way | Opacus | In plain gradients",
    "scaling": "Workload | Framework | Batch | Time | Peak | One gradient | Difference",
    "spread": (
        "Model | Quantity | Framework | Route | Derivant | Over the best route | Best plain way"
    ),
}
