"""The ordinary models in PyTorch. Each comes with a batch of inputs and labels."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.ordinary.cases import Model

_FEATURES, _HEADS, _GROUPS = 32, 4, 8


def _perceptron(widths: list[int], activation: type[nn.Module]) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def _cnn(m: Model) -> nn.Module:
    channels, layers = [3, *(m.width * 2**i for i in range(m.depth))], []
    for before, after in pairwise(channels):
        convolution = nn.Conv2d(before, after, 3, padding=1)
        layers += [convolution, nn.GroupNorm(_GROUPS, after), nn.ReLU(), nn.MaxPool2d(2)]
    features = channels[-1] * (m.length // 2**m.depth) ** 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, m.outputs))


class ResNet(nn.Module):
    def __init__(self, m: Model) -> None:
        super().__init__()

        def convolution() -> nn.Module:
            return nn.Conv2d(m.width, m.width, 3, padding=1)

        self.stem, self.head = nn.Conv2d(3, m.width, 3, padding=1), nn.Linear(m.width, m.outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(convolution(), nn.SiLU(), convolution()) for _ in range(m.depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = torch.relu(x + block(x))
        return self.head(x.mean((2, 3)))


class Transformer(nn.Module):
    def __init__(self, m: Model) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(m.width, _HEADS, 4 * m.width, 0.0, batch_first=True)
        self.stem, self.head = nn.Linear(_FEATURES, m.width), nn.Linear(m.width, m.outputs)
        self.encoder = nn.TransformerEncoder(layer, m.depth)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.stem(x)).mean(1))


class Recurrent(nn.Module):
    def __init__(self, m: Model) -> None:
        super().__init__()
        self.cells = nn.GRU(_FEATURES, m.width, m.depth, batch_first=True)
        self.head = nn.Linear(m.width, m.outputs)

    def forward(self, x: Tensor) -> Tensor:
        state = x.new_zeros(self.cells.num_layers, len(x), self.cells.hidden_size)
        return self.head(self.cells(x, state)[0][:, -1])


class Logits(nn.Module):
    """A model of `transformers`, as a function from tokens to logits."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: Tensor) -> Tensor:
        # Opacus needs a contiguous row of indices for each sample, in every embedding.
        positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        types = torch.zeros_like(tokens) if self.inner.config.model_type == "bert" else None
        return self.inner(tokens, position_ids=positions, token_type_ids=types).logits


def _language_model(m: Model) -> nn.Module:
    import transformers

    if m.kind == "minilm":
        name = "sentence-transformers/all-MiniLM-L6-v2"
        inner = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    else:
        sizes = {"n_embd": m.width, "n_layer": m.depth, "n_head": _HEADS, "n_positions": m.length}
        special = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
        config = transformers.GPT2Config(vocab_size=m.outputs, **sizes, **special)
        inner = transformers.GPT2LMHeadModel(config)
    return Logits(inner.eval())  # without dropout, so that all ways give the same numbers


def build(m: Model) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    labels = torch.randint(m.outputs, (m.batch, m.length) if m.kind == "gpt" else (m.batch,))
    if m.kind in ("gpt", "minilm"):
        words = m.outputs if m.kind == "gpt" else 30_000
        return _language_model(m), torch.randint(words, (m.batch, m.length)), labels
    if m.kind in ("mlp", "field"):
        activation = nn.ReLU if m.kind == "mlp" else nn.Tanh
        network = _perceptron([m.length, *[m.width] * m.depth, m.outputs], activation)
        return network, torch.randn(m.batch, m.length), labels
    if m.kind in ("cnn", "resnet"):
        network = _cnn(m) if m.kind == "cnn" else ResNet(m)
        return network, torch.randn(m.batch, 3, m.length, m.length), labels
    network = Transformer(m) if m.kind == "transformer" else Recurrent(m)
    return network, torch.randn(m.batch, m.length, _FEATURES), labels
