"""Which models and quantities are measured. Both frameworks build a model from its description."""

import random
from typing import NamedTuple

STEPS = ("penalty", "probe", "divergence")
"""Training steps, with ‖J‖², its estimate from one probe, or the trace, in the inputs."""
PER_SAMPLE = ("norms", "clipped", "kernel")
"""Of the gradients of each sample's loss in the weights."""


class Model(NamedTuple):
    kind: str
    width: int
    depth: int
    batch: int
    length: int = 0
    """The side of an image, the length of a sequence, or the number of features."""
    outputs: int = 10
    """Classes, or words."""

    def __str__(self) -> str:
        size = f"{self.length}×{self.length}" if self.kind in ("cnn", "resnet") else self.length
        return f"{self.kind} {self.depth}×{self.width}, {self.batch} of {size}"


class Case(NamedTuple):
    model: Model
    quantity: str


_CNN = Model("cnn", 32, 2, 32, 32)
_MINILM = Model("minilm", 384, 6, 16, 32, 2)
NAMED = {
    "cnn-penalty": Case(_CNN, "penalty"),
    "cnn-probe": Case(_CNN, "probe"),
    "cnn-clipped": Case(_CNN, "clipped"),
    "cnn-kernel": Case(_CNN, "kernel"),
    "minilm-norms": Case(_MINILM, "norms"),
    "minilm-clipped": Case(_MINILM, "clipped"),
    "tied-gpt": Case(Model("gpt", 256, 4, 16, 64, 8192), "norms"),
}

_CLASSIFIERS = ("penalty", "probe", *PER_SAMPLE)
_FAMILIES = {
    # The quantities, and the choices of width, depth, batch and length.
    "mlp": (_CLASSIFIERS, (256, 512, 768), (2, 3, 5), (64, 128, 256), (100, 784)),
    "field": (("divergence", "penalty"), (128, 256), (2, 3), (256, 512), (8, 16, 32)),
    "cnn": (_CLASSIFIERS, (16, 24, 32), (2, 3), (16, 32), (24, 32)),
    "resnet": (_CLASSIFIERS, (16, 32), (2, 3), (8, 16), (16, 24)),
    "transformer": (_CLASSIFIERS, (64, 128), (1, 2, 3), (8, 16, 32), (16, 32, 64)),
    "gru": (_CLASSIFIERS, (64, 128), (1, 2), (16, 32), (12, 24)),
    "gpt": (PER_SAMPLE, (64, 128), (2, 3), (8, 16), (16, 32, 128)),
}


def spread(seed: int = 0) -> list[Case]:
    """Each quantity of each family, at sizes that are drawn at random."""
    draw, cases = random.Random(seed), []
    for kind, (quantities, *sizes) in _FAMILIES.items():
        for quantity in quantities:
            model = Model(kind, *map(draw.choice, sizes))
            outputs = {"field": model.length, "gpt": 2000}.get(kind, model.outputs)
            cases.append(Case(model._replace(outputs=outputs), quantity))
    return cases
