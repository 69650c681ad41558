"""Tiny models, a change of low rank to make to them, and the command to run on the result."""

import copy
import json
import warnings
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from derivant._cli.main import main

_TEXT = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "max_position_embeddings": 12}
_IMAGES = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 5}
GPT2, LLAMA = "GPT2LMHeadModel", "LlamaForCausalLM"
SETTINGS = {
    "GPT2LMHeadModel": {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2}
    | {"n_positions": 12, "bos_token_id": 0, "eos_token_id": 0},
    "LlamaForCausalLM": _TEXT,
    "BertForMaskedLM": _TEXT,
    "BertForSequenceClassification": _TEXT,
    "ResNetForImageClassification": _IMAGES,
    # Its positions are shifted by the embedding's own `forward`.
    "OPTForCausalLM": _TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    # Its embedding scales, and is tied.
    "GemmaForCausalLM": _TEXT | {"num_key_value_heads": 1, "head_dim": 8},
    # Its linear layers have their own `forward`, which does the usual thing.
    "FalconForCausalLM": _TEXT,
    # Four layers share a weight.
    "T5ForConditionalGeneration": {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24}
    | {"num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    # It reads the weight of its relative positions, and never calls that layer.
    "DebertaV2ForSequenceClassification": _TEXT
    | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 16},
    # Its files have other names than its modules, and it has parameters outside any layer.
    "ViTForImageClassification": _TEXT | {"image_size": 16, "patch_size": 8},
    # It passes a convolution to a function, which reads its stride.
    "MobileNetV1ForImageClassification": {"depth_multiplier": 0.03, "image_size": 16},
    # peft refuses some of its layers, and its config holds an infinity.
    "Mamba2ForCausalLM": _TEXT | {"num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
    # Its convolutions have groups.
    "ConvNextForImageClassification": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
}


def tiny(name, seed=0, **settings):
    torch.manual_seed(seed)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SETTINGS[name] | settings)).eval()


def tuned_copy(model, rank=2, size=0.1, where=lambda name: True):
    """Every matrix gets a change of that rank, and every vector and statistic any change."""
    tuned, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    tensors = {id(t): (name, t) for name, t in tuned.state_dict(keep_vars=True).items()}
    for name, tensor in tensors.values():
        if not where(name):
            continue
        if not tensor.is_floating_point():
            tensor.data += 7 if name.endswith("num_batches_tracked") else 0
        elif tensor.ndim > 1:
            left = torch.randn(len(tensor), rank, generator=generator)
            right = torch.randn(rank, tensor[0].numel(), generator=generator)
            tensor.data += (size * left @ right).view(tensor.shape)
        else:
            tensor.data += size * torch.rand(tensor.shape, generator=generator)
    return tuned


def logits(model):
    generator = torch.Generator().manual_seed(2)
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16, generator=generator)}
    else:
        ids = torch.randint(model.config.vocab_size, (2, 9), generator=generator)
        ids[:, -1] = model.config.vocab_size - 1
        inputs = {"input_ids": ids}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = ids
    with torch.no_grad():
        return model.eval()(**inputs).logits


def extract(*options, tuned="tuned", base="base", rank="2"):
    limit = ["--rank", rank] if rank else []
    return main(["svd", tuned, "--base", base, *limit, "--peft", "-o", "adapter", *options])


def with_adapter(base, folder="adapter"):
    """peft raises if a key is missing or unexpected. Keys outside its own are checked here."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        model = PeftModel.from_pretrained(base, folder, strict_adapter_check="error")
        loaded = []
        load = model.load_state_dict
        model.load_state_dict = lambda *a, **k: (
            loaded.append((result := load(*a, **k)).unexpected_keys[:]) or result
        )
        model.load_adapter(folder, "default")
    assert loaded == [[]]
    return model.eval()


def assert_same(ours, wanted, tolerance=1e-4):
    assert (ours - wanted).abs().max() <= tolerance * wanted.abs().max()


def saved(base, tuned=None, **tuning):
    tuned = tuned_copy(base, **tuning) if tuned is None else tuned
    base.save_pretrained("base")
    tuned.save_pretrained("tuned")
    return base, tuned


def config():
    return json.loads(Path("adapter/adapter_config.json").read_text())


def tensors():
    stored = load_file("adapter/adapter_model.safetensors")
    return {name.removeprefix("base_model.model."): tensor for name, tensor in stored.items()}


def printed(capsys):
    return "\n".join(" ".join(line.split()) for line in capsys.readouterr().out.splitlines())


def rewrite(folder, change):
    path = f"{folder}/model.safetensors"
    save_file(change({k: v.clone() for k, v in load_file(path).items()}), path, {"format": "pt"})
