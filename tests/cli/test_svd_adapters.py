"""`derivant svd --peft`. The oracle is the tuned model, beside what peft makes of the output."""

import copy
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModel
from safetensors.torch import save_file, save_model
from tuning import (
    GPT2,
    LLAMA,
    SETTINGS,
    assert_same,
    config,
    extract,
    logits,
    printed,
    rewrite,
    saved,
    tensors,
    tiny,
    tuned_copy,
    with_adapter,
)

from derivant._ragged.svd import methods

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("in_a_folder"),
]


@pytest.mark.parametrize("name", SETTINGS)
def test_the_adapter_gives_the_tuned_logits(name, capsys):
    base, tuned = saved(tiny(name))
    before, wanted = logits(base), logits(tuned)
    assert (before - wanted).abs().max() > 0.05 * wanted.abs().max()
    assert extract() == 0
    summary = printed(capsys)
    assert "all changes 100.0%" in summary and "Left out" not in summary
    factors = [key for key in tensors() if ".lora_" in key]
    assert len(factors) >= (0 if "MobileNet" in name else 6)
    model = with_adapter(base)
    assert_same(logits(model), wanted)
    assert_same(logits(model.merge_and_unload()), wanted)


def test_each_kind_of_layer_has_factors():
    saved(tiny(GPT2))
    assert extract() == 0
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors().items()}
    assert shapes["transformer.wte.lora_embedding_A"] == (2, 50)
    assert shapes["transformer.h.0.attn.c_attn.lora_B.weight"] == (48, 2)
    assert shapes["lm_head.weight"] == (50, 16) and config()["fan_in_fan_out"]
    saved(tiny("ResNetForImageClassification"))
    assert extract() == 0
    assert tensors()["resnet.embedder.embedder.convolution.lora_A.weight"].shape == (2, 3, 7, 7)
    saved(tiny("FalconForCausalLM"))
    assert extract() == 0
    assert "transformer.h.0.mlp.dense_h_to_4h" in config()["target_modules"]


def test_without_biases_the_base_is_untouched():
    base, tuned = saved(tiny(LLAMA))
    before = logits(base)
    assert extract() == 0 and config()["bias"] == "none"
    with with_adapter(base).disable_adapter():
        assert torch.equal(logits(base), before)
    assert_same(logits(AutoPeftModel.from_pretrained("adapter")), logits(tuned))


def test_peft_saves_it_again_whole():
    base, tuned = saved(tiny("BertForSequenceClassification"))
    assert extract() == 0
    with_adapter(copy.deepcopy(base)).save_pretrained("again")
    assert_same(logits(with_adapter(base, "again")), logits(tuned))


def test_unchanged_tensors_are_left_out(capsys):
    base, tuned = saved(tiny(LLAMA), where=lambda name: "1.self_attn.q_proj" in name)
    assert extract() == 0
    assert sorted(tensors()) == [f"model.layers.1.self_attn.q_proj.lora_{x}.weight" for x in "AB"]
    assert "Equal to the base: 20 tensors" in printed(capsys)
    assert_same(logits(with_adapter(base)), logits(tuned))


def test_only_biases_changed():
    base, tuned = saved(tiny(GPT2), where=lambda name: name.endswith("bias"))
    assert extract() == 0
    assert all(tensor.ndim == 1 for tensor in tensors().values())
    assert_same(logits(with_adapter(base)), logits(tuned))


def test_energy_picks_each_rank():
    base = tiny(LLAMA)
    tuned = tuned_copy(base, 1, where=lambda name: "q_proj" in name)
    saved(base, tuned := tuned_copy(tuned, 5, where=lambda name: "0.mlp.up_proj" in name))
    assert extract("--energy", "1", rank=None) == 0
    assert (config()["r"], config()["lora_alpha"]) == (5, 5)
    ones = {f"model.layers.{i}.self_attn.q_proj": 1 for i in (0, 1)}
    assert config()["rank_pattern"] == config()["alpha_pattern"] == ones
    assert_same(logits(with_adapter(base)), logits(tuned))
    assert extract("--energy", "1", rank="3") == 0 and config()["r"] == 3


def test_what_is_skipped_keeps_the_bases_value(capsys):
    base, wanted = saved(tiny(GPT2))
    skipped = "ln_1.bias", "h.1.mlp", "c_attn.weight"
    for name, tensor in wanted.state_dict().items():
        if any(part in name for part in skipped):
            tensor.copy_(base.state_dict()[name])
    assert extract(*(word for part in skipped for word in ("--skip", part))) == 0
    summary = printed(capsys)
    assert "Left out 8 tensors, each of which is not selected" in summary
    assert "all factored 100.0%" in summary and "all changes 100.0%" not in summary
    assert_same(logits(with_adapter(base)), logits(wanted))


def test_factored_heads(capsys):
    base, tuned = saved(tiny(GPT2))
    assert extract("--factor", "lm_head") == 0
    assert "lm_head.weight" not in tensors() and "Do not merge" in printed(capsys)
    assert_same(logits(with_adapter(base)), logits(tuned))


def loaded_as_told(summary):
    names = {name: getattr(transformers, name) for name in ["AutoConfig", *SETTINGS]}
    exec("\n".join(re.findall(r"^(?:config|base) = .*", summary, re.M)), names)
    return names["base"]


@pytest.mark.parametrize("name", [GPT2, LLAMA, "BertForMaskedLM"])
def test_a_grown_vocabulary(name, capsys):
    base = tiny(name)
    tuned = tuned_copy(base)
    tuned.resize_token_embeddings(52, mean_resizing=False)
    saved(base, tuned)
    assert extract() == 0
    summary = printed(capsys)
    assert "vocab_size = 52 (the base has 50)" in summary
    assert_same(logits(with_adapter(loaded_as_told(summary))), logits(tuned))
    base.resize_token_embeddings(52, mean_resizing=False)
    assert_same(logits(with_adapter(base)), logits(tuned))


def test_a_new_head(capsys):
    tiny("BertForMaskedLM").save_pretrained("base")
    load = transformers.BertForSequenceClassification.from_pretrained
    (tuned := tuned_copy(load("base", num_labels=3))).save_pretrained("tuned")
    assert extract() == 0
    summary = printed(capsys)
    assert "num_labels = 3 (the base has 2)" in summary and "all changes 100.0%" in summary
    assert "is not in the base:\nbert.pooler.dense.bias" in summary
    assert_same(logits(with_adapter(loaded_as_told(summary))), logits(tuned))


@pytest.mark.parametrize("options", [["--only", "query"], ["--skip", "bias"]])
def test_a_selection_does_not_drop_or_split_a_new_head(options, capsys):
    tiny("BertForMaskedLM").save_pretrained("base")
    load = transformers.BertForSequenceClassification.from_pretrained
    tuned = tuned_copy(load("base"), where=lambda name: re.search("query.weight|classifier", name))
    tuned.save_pretrained("tuned")
    assert extract(*options) == 0 and config()["bias"] == "none"
    assert_same(logits(with_adapter(load("base"))), logits(tuned))
    assert extract("--skip", "classifier") == 0
    assert "cannot supply classifier.weight, so it will be untrained" in printed(capsys)


def test_every_setting_that_differs_is_told(capsys):
    base = tiny("BertForSequenceClassification", id2label={0: "no", 1: "yes"})
    tuned = tuned_copy(base, where=lambda name: "classifier" in name)
    tuned.config.update({"id2label": {0: "yes", 1: "no"}, "mine": 3})
    saved(base, tuned)
    assert extract() == 0
    summary = printed(capsys)
    assert "mine = 3 (the base has None)" in summary and "id2label = {0: 'yes'" in summary
    assert loaded_as_told(summary).config.id2label[0] == "yes"


def test_the_base_is_named_only_as_it_would_be_loaded(capsys):
    base, tuned = saved(tiny(LLAMA), tuned_copy(tiny(LLAMA, rms_norm_eps=0.1)))
    base.save_pretrained("base", variant="ema")
    shutil.copy("base/model.safetensors", "base/step0.safetensors")
    shutil.copy("tuned/model.safetensors", "base/model.safetensors")
    assert extract(base="base/model.ema.safetensors") == 0
    assert config()["base_model_name_or_path"] is None
    assert_same(logits(with_adapter(loaded_as_told(printed(capsys)))), logits(tuned))
    assert extract(base="base/step0.safetensors") == 0
    summary = printed(capsys)
    assert "load that file's tensors" in summary and "base = " not in summary


def test_what_would_spoil_loading_is_told(capsys):
    base = tiny(GPT2).bfloat16()
    (tuned := tuned_copy(copy.deepcopy(base).float())).resize_token_embeddings(52, None, False)
    saved(base, tuned)
    assert extract("--skip", "lm_head") == 0
    summary = printed(capsys)
    assert "dtype=torch.float32" in summary and "config=config" not in summary
    Path("base/config.json").write_text('{"model_type": "gpt2", "layer_norm_epsilon": "1e-5"}')
    assert extract() == 0 and "layer_norm_epsilon" in printed(capsys)


def test_a_tied_weight_is_skipped_under_all_its_names():
    base, wanted = saved(tiny(GPT2))
    assert extract("--skip", "lm_head") == 0
    wanted.lm_head.weight.data.copy_(base.lm_head.weight)
    assert_same(logits(with_adapter(base)), logits(wanted))


def test_a_tie_that_only_the_config_claims():
    base, _ = saved(tiny(GPT2))
    rewrite("tuned", lambda state: state | {"lm_head.weight": base.lm_head.weight.data})
    wanted = logits(transformers.GPT2LMHeadModel.from_pretrained("tuned"))
    assert extract() == 0
    assert_same(logits(with_adapter(base).merge_and_unload()), wanted)


def test_the_total_is_not_ruled_by_statistics_or_old_buffers(capsys):
    base = tiny("ResNetForImageClassification")
    tuned = tuned_copy(base, 4)
    tuned.resnet.embedder.embedder.normalization.running_var += 1500
    saved(base, tuned)
    assert extract(rank="1") == 0
    assert float(re.search(r"all changes ([\d.]+)", printed(capsys))[1]) < 90
    saved(tiny(GPT2))
    rewrite("tuned", lambda state: state | {"transformer.h.0.attn.bias": torch.ones(1, 1, 12, 12)})
    assert extract() == 0 and "all changes 100.0%" in printed(capsys)


def test_nan_in_an_added_token_or_an_adapter_that_is_not_merged(capsys):
    base, tuned = saved(tiny(LLAMA))
    assert extract() == 0
    tuned.resize_token_embeddings(52, mean_resizing=False)
    tuned.lm_head.weight.data[-1] = torch.nan
    tuned.save_pretrained("tuned")
    assert extract() == 2 and "'lm_head.weight' or the base's" in capsys.readouterr().err
    save_model(with_adapter(base).base_model.model, "tuned/model.safetensors")
    assert extract() == 2 and "merge_and_unload" in capsys.readouterr().err


def test_a_head_that_is_no_longer_tied():
    base = tiny(GPT2)
    untied = tiny(GPT2, tie_word_embeddings=False)
    untied.load_state_dict(base.state_dict())
    base, tuned = saved(base, tuned_copy(untied))
    assert extract() == 0
    assert_same(logits(with_adapter(base)), logits(tuned))


RENAMINGS = {
    "without its prefix": lambda name: name.removeprefix("bert."),
    "compiled": lambda name: f"_orig_mod.{name}",
    "in a harness": lambda name: f"learner.net.{name}",
    "old": lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"),
}


@pytest.mark.parametrize("side", ["base", "tuned"])
@pytest.mark.parametrize("how", RENAMINGS)
def test_other_names_on_one_side(side, how):
    base, tuned = saved(tiny("BertForSequenceClassification"))
    assert extract() == 0
    usual = Path("adapter/adapter_model.safetensors").read_bytes()
    rewrite(side, lambda state: {RENAMINGS[how](name): tensor for name, tensor in state.items()})
    assert extract() == 0
    assert Path("adapter/adapter_model.safetensors").read_bytes() == usual
    assert_same(logits(with_adapter(base)), logits(tuned))


@pytest.mark.parametrize("side", ["base", "tuned"])
def test_a_tied_weight_under_either_name_or_both(side):
    base, tuned = saved(tiny(GPT2))
    model, path = {"base": base, "tuned": tuned}[side], f"{side}/model.safetensors"
    twice = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for save in lambda: save_model(model, path), lambda: save_file(twice, path):
        save()
        assert extract() == 0
        assert_same(logits(with_adapter(copy.deepcopy(base))), logits(tuned))


def test_rounding_is_no_change(capsys):
    base = tiny(LLAMA)
    saved(base, tuned_copy(base, where=lambda name: "0.self_attn.v_proj" in name).bfloat16())
    assert extract() == 0
    assert config()["target_modules"] == ["model.layers.0.self_attn.v_proj"]
    assert {tensor.dtype for tensor in tensors().values()} == {torch.float32}
    assert "is the base's, rounded to BF16" in printed(capsys)


def test_what_an_adapter_cannot_hold_is_listed(capsys):
    base = tiny(LLAMA)
    tuned = tuned_copy(base)
    tuned.config.rope_parameters["rope_theta"] = 5e5
    saved(base, tuned)
    rewrite("tuned", lambda state: state | {"v_head.weight": torch.ones(1, 16)})
    assert extract() == 0
    summary = printed(capsys)
    assert "Left out v_head.weight, which is not a tensor of LlamaForCausalLM" in summary
    assert (
        "rope_parameters.rope_theta = 500000.0" in summary and "all changes 100.0%" not in summary
    )


def test_experts_that_are_fused_on_loading_are_listed(capsys):
    settings = SETTINGS[LLAMA] | {"num_key_value_heads": 2, "num_local_experts": 2}
    base = transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings))
    saved(base)
    assert extract() == 0
    assert "experts.*.w1.weight (4)" in printed(capsys).partition("Left out")[2]
    base, tuned = saved(base, where=lambda name: "experts" not in name)
    assert extract() == 0
    assert_same(logits(with_adapter(base)), logits(tuned))


def test_unrelated_and_identical_models(capsys):
    base = tiny(LLAMA)
    for other, message in [
        (tiny(GPT2), "the two models are unrelated"),
        (tiny(LLAMA, hidden_size=32), "is 50×32 here, and 50×16 in the base"),
        (base, "the two models are identical"),
        (copy.deepcopy(base).half(), "as good as identical"),
        (tiny(LLAMA, seed=5), "their weights are unrelated"),
    ]:
        saved(base, other)
        assert extract() == 2 and message in capsys.readouterr().err
        assert sorted(os.listdir()) == ["base", "tuned"]
    assert extract("--force") == 0
    saved(base, size=3.0)  # far larger than the weights, and still a change of them
    assert extract() == 0


def test_other_files_in_the_folder(capsys):
    saved(tiny(LLAMA))
    os.mkdir("adapter")
    assert extract() == 0 and extract(rank="1") == 0 and config()["r"] == 1
    Path("adapter/notes.txt").write_text("mine")
    assert extract() == 2 and "holds other files (notes.txt)" in capsys.readouterr().err
    assert extract("--force") == 0 and Path("adapter/notes.txt").read_text() == "mine"
    with_adapter(tiny(LLAMA)).save_pretrained("trained")
    os.remove("trained/README.md")
    assert extract("-o", "trained") == 2 and "holds other files" in capsys.readouterr().err
    assert extract("-o", "base", "--force") == 2 and "the inputs" in capsys.readouterr().err
    assert extract("-o", "adapter/notes.txt", "--force") == 2
    assert (
        extract("-o", "new", tuned="adapter") == 2 and "holds an adapter" in capsys.readouterr().err
    )


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("exists", [False, True])
def test_an_interruption_changes_nothing(exists, monkeypatch):
    saved(tiny(LLAMA))
    assert not exists or extract(rank="1") == 0
    before, factor, calls = everything(), methods.factor, iter(range(100))

    def interrupted(*args):
        if next(calls) == 4:
            os.kill(os.getpid(), signal.SIGTERM)
        return factor(*args)

    monkeypatch.setattr(methods, "factor", interrupted)
    assert extract() == 130 and everything() == before


def test_an_interruption_between_the_two_files_leaves_them_matched(monkeypatch):
    base, tuned = saved(tiny(LLAMA))
    assert extract(rank="1") == 0
    replace = Path.replace

    def interrupted(*args):
        monkeypatch.setattr(Path, "replace", replace)
        replace(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    assert extract() == 130 and len(os.listdir("adapter")) == 2
    assert_same(logits(with_adapter(base)), logits(tuned))


@pytest.mark.downloads
def test_distilgpt2():
    name = "distilbert/distilgpt2"
    base = transformers.AutoModelForCausalLM.from_pretrained(name)
    (tuned := tuned_copy(base, 4, 0.005)).save_pretrained("tuned")
    before, wanted = logits(base), logits(tuned)
    assert extract(base=name, rank="4") == 0 and config()["base_model_name_or_path"] == name
    assert (before - wanted).abs().max() > 1
    assert (logits(with_adapter(base)) - wanted).abs().max() < 1e-3
