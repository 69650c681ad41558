"""`derivant svd --peft` on models that `transformers` does not have: which layers get factors."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_model
from torch import nn
from tuning import (
    GPT2,
    LLAMA,
    assert_same,
    config,
    extract,
    logits,
    printed,
    saved,
    tiny,
    tuned_copy,
    with_adapter,
)

from derivant._cli.svd import adapter

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("in_a_folder"),
]


NETWORK = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 8, 3, padding=2, dilation=2)
        self.norm = nn.BatchNorm1d(8)
        self.up = nn.ConvTranspose1d(8, 8, 3, padding=1)

    def forward(self, x):
        return x + self.up(self.norm(self.conv(x)).tanh())

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.block = nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), Block()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
        self.tables = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.scale = nn.Parameter(torch.linspace(1, 2, 8)[-1].item() * torch.ones(8))
        self.first = self.again = nn.Linear(8, 8)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 6))

    def forward(self, x):
        h = self.encoder(self.block(self.norm(self.conv(x))).mT)
        for table in self.tables:
            h = h @ table.weight
        return self.normed(self.again(self.first(self.gru(h)[0] * self.scale).tanh()))
"""


@pytest.mark.parametrize("changed", ["", "conv|norm", "^(conv|norm)", r"^block\."])
def test_a_model_that_a_function_builds(changed, monkeypatch):
    """Its short names are the ends of longer ones, which peft would take for the same."""
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("network.py").write_text(NETWORK)
    torch.manual_seed(0)
    base = runpy.run_path("network.py")["Network"]().eval()
    tuned = tuned_copy(base, where=lambda name: re.search(changed, name))
    save_model(base, "base")
    save_model(tuned, "tuned")
    assert extract("--architecture", "network.py:Network") == 0
    x = torch.randn(2, 3, 7)
    with torch.no_grad():  # which takes the encoder's fused path
        assert_same((model := with_adapter(base))(x), tuned(x))
        assert_same(model.merge_and_unload()(x), tuned(x))


def test_a_diffusers_model():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    base = UNet2DModel(8, block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)
    base.save_pretrained("base", max_shard_size="20KB")
    (tuned := tuned_copy(base)).save_pretrained("tuned", max_shard_size="20KB", variant="ema")
    assert len(os.listdir("tuned")) > 3 and extract() == 0
    x = torch.randn(1, 3, 8, 8)
    assert_same(with_adapter(base)(x, 3).sample, tuned(x, 3).sample)


def test_kinds_that_the_file_shows_need_no_config():
    inner = nn.Sequential(nn.Tanh(), transformers.pytorch_utils.Conv1D(7, 9))
    base = nn.Sequential(nn.Linear(5, 9), inner, nn.LayerNorm(7), nn.Linear(7, 3))
    save_model(base, "base")
    save_model(tuned := tuned_copy(base), "tuned")
    assert extract() == 0
    x = torch.randn(4, 5)
    assert_same(with_adapter(base)(x), tuned(x))


def test_a_kind_is_never_guessed(capsys, monkeypatch):
    saved(tiny(GPT2))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert extract() == 2
    assert "pip install transformers" in capsys.readouterr().err
    os.remove("tuned/config.json")
    assert extract() == 0  # the base's will do
    shutil.rmtree("adapter")
    for text, message in [
        ('{"architectures": ["Homemade"]}', "names Homemade, which transformers does not have"),
        ('{"architectures": ["GPT2Model"], "n_embd": 7}', "cannot build a GPT2Model"),
        ('{"architectures": ', "is not JSON"),
        ("{}", "does not show what kind of layer holds 'transformer.h.0.attn.c_proj.weight'"),
    ]:
        Path("base/config.json").write_text(text)
        assert extract() == 2 and message in capsys.readouterr().err
    assert not os.path.exists("adapter")


SUBCLASSES = """
from torch import nn
from torch.nn import functional as F

class Activated(nn.Linear):
    def forward(self, x):
        return F.relu(super().forward(x))

class Clipped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-30, 30)

class Scaled(nn.Linear):
    def __init__(self, gain):
        super().__init__(6, 6)
        self.gain = gain

    def forward(self, x):
        return F.linear(x, self.gain * self.weight, self.bias)

class InEval(nn.Linear):
    def forward(self, x):
        return super().forward(x) if self.training else super().forward(x).tanh()

class Gained(nn.Linear):
    def forward(self, x, gain=1):
        return gain * super().forward(x)

class Both(nn.Linear):
    def transposed(self, x):
        return x @ self.weight

class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.eval_only, self.gained, self.both = InEval(6, 6), Gained(6, 6), Both(6, 6)
        self.hooked, self.plain = nn.Linear(6, 6), nn.Linear(6, 6)
        self.hooked.register_forward_hook(lambda module, x, y: y.tanh())
        self.read = self.alias = nn.Linear(6, 6)
        self.first = self.second = nn.Linear(6, 6)

    def forward(this, x):
        layers = this.eval_only(x), this.gained(x, 3), this.both.transposed(x), this.hooked(x)
        shared = x @ this.read.weight, this.alias(x), this.first(x), this.second(x)
        return sum(layers) + sum(shared) + this.plain(x)

def build():
    old = nn.utils.weight_norm(nn.Linear(6, 6))
    return nn.Sequential(Scaled(1), Scaled(0.1), Activated(6, 6), Clipped(6, 6), old)

def moved():
    return build().to("cpu")

def other():
    return nn.ModuleDict({"a": nn.Linear(2, 2)})

def shared():
    block = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6))
    return nn.Sequential(block, nn.Tanh(), block)
"""


@pytest.fixture
def builders(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("subclasses.py").write_text(SUBCLASSES)
    torch.manual_seed(0)
    return runpy.run_path("subclasses.py")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_only_a_subclass_that_is_linear_gets_factors(builders, capsys):
    base, tuned = builders["build"](), builders["build"]()
    for ours, theirs in zip(tuned.parameters(), base.parameters(), strict=True):
        ours.data = theirs.data + 0.1 * torch.arange(theirs.shape[-1])
    save_model(base, "base")
    save_model(tuned, "tuned")
    assert extract("--architecture", "subclasses.py:build", "--factor", "*") == 0
    assert config()["target_modules"] == ["0"]
    assert "--factor does not apply to 2.weight" in printed(capsys)
    x = 100 * torch.randn(9, 6)
    assert_same(with_adapter(base)(x), tuned(x))
    for name, message in ("moved", "do not move it"), ("other", "none of the tuned tensors"):
        assert extract("--architecture", f"subclasses.py:{name}") == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["--factor", "*"]])
def test_layers_that_are_used_in_odd_ways(builders, options):
    save_model(base := builders["Odd"]().eval(), "base")
    save_model(tuned := tuned_copy(base), "tuned")
    assert extract("--architecture", "subclasses.py:Odd", *options) == 0
    assert config()["target_modules"] == ["first", "plain"]
    x = torch.randn(4, 6)
    assert_same((model := with_adapter(base))(x), tuned(x))
    assert_same(model.merge_and_unload()(x), tuned(x))


def test_a_block_that_two_parents_hold(builders, capsys):
    save_model(base := builders["shared"](), "base")
    save_model(tuned := tuned_copy(base), "tuned")
    assert extract("--architecture", "subclasses.py:shared") == 0
    assert "all changes 100.0%" in printed(capsys)
    x = torch.randn(4, 6)
    assert_same(with_adapter(base)(x), tuned(x))


def test_a_layer_that_is_read_never_gets_factors(capsys):
    base, tuned = saved(tiny("DebertaV2ForSequenceClassification"))
    assert extract("--factor", "*") == 0
    assert "deberta.encoder.rel_embeddings" in config()["modules_to_save"]
    assert_same(logits(with_adapter(base)), logits(tuned))
    encoder = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 12))
    save_model(encoder, "base.safetensors")
    save_model(tuned_copy(encoder, where=lambda name: "linear" in name), "tuned.safetensors")
    assert extract(tuned="tuned.safetensors", base="base.safetensors") == 2
    assert "does not show what kind of layer" in capsys.readouterr().err


def test_many_ranks_share_a_few_patterns(monkeypatch):
    monkeypatch.setattr(adapter, "_MOST_PATTERNS", 3)
    base = tiny(LLAMA)
    tuned = tuned_copy(base, 1, where=lambda name: "self_attn" in name)
    saved(base, tuned := tuned_copy(tuned, 3, where=lambda name: "mlp" in name))
    assert extract("--energy", "1", rank=None) == 0
    assert list(config()["rank_pattern"].values()) == [1]
    assert_same(logits(with_adapter(base)), logits(tuned))
