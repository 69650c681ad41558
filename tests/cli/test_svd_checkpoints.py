"""`derivant svd` on checkpoints as people have them, and its output against the tuned tensors."""

import json
import os
import tracemalloc
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from derivant._cli.main import main
from derivant._cli.svd import checkpoints

OUT = "out.safetensors"


@pytest.fixture(autouse=True)
def seeded(in_a_folder):
    torch.manual_seed(0)


@pytest.fixture
def base():
    shapes = {"wte.weight": (20, 6), "h.0.fc.weight": (8, 6), "h.0.fc.bias": (8,)}
    state = {name: torch.randn(shape) for name, shape in shapes.items()}
    save_file(state, "base")
    return state


def nudged(state):
    return {name: tensor + 0.1 * torch.randn_like(tensor) for name, tensor in state.items()}


def svd(model, *options, rank="99"):
    return main(["svd", model, *(["--rank", rank] if rank else []), "-o", OUT, *options])


def metadata(key):
    with safe_open(OUT, "np") as file:
        return json.loads(file.metadata()[key])


def printed(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def rebuilt(base=None):
    """The model that the output describes, by the manual's rules."""
    stored, state = load_file(OUT), {}
    for name, shape in metadata("shapes").items():
        state[name] = (stored[f"{name}.U"] * stored[f"{name}.S"] @ stored[f"{name}.Vh"]).view(shape)
        if base:
            state[name] += base[metadata("base_names").get(name, name)]
        if f"{name}.added" in stored:
            state[name] = torch.cat([state[name], stored[f"{name}.added"]])
    return state | {k.removesuffix(".whole"): v for k, v in stored.items() if k.endswith(".whole")}


def assert_rebuilds(tuned, base=None):
    torch.testing.assert_close(rebuilt(base), tuned, atol=1e-5, rtol=0, check_dtype=False)


def test_changed_vectors_are_kept_and_counted(base, capsys):
    save_file(tuned := nudged(base), "tuned")
    assert svd("tuned", "--base", "base") == 0 and "all changes 100.0%" in printed(capsys)
    assert_rebuilds(tuned, base)
    assert svd("tuned", "--base", "base", "--skip", "bias", rank="2") == 0
    squares = [torch.linalg.svdvals(tuned[n] - base[n]) ** 2 for n in base if "weight" in n]
    total = sum((tuned[name] - base[name]).square().sum() for name in base)
    share = int(1000 * sum(each[:2].sum() for each in squares) / total) / 10
    lines = printed(capsys)
    assert f"all changes {share}%" in lines
    assert "Left out h.0.fc.bias, which is not selected" in lines


def test_nearly_all_is_not_printed_as_all(capsys):
    save_file({"w": torch.diag(torch.tensor([100.0, 1]))}, "model")
    assert svd("model", rank="1") == 0 and "all 99.9%" in printed(capsys)


def test_added_tokens_and_a_new_head(base, capsys):
    tuned = nudged(base) | {"score.weight": torch.randn(3, 6), "steps": torch.tensor(5)}
    tuned["wte.weight"] = torch.cat([tuned["wte.weight"], torch.randn(2, 6)])
    save_file(tuned, "tuned")
    assert svd("tuned", "--base", "base") == 0
    assert "Kept whole 2 added rows of wte.weight" in printed(capsys)
    assert_rebuilds(tuned, base)
    assert svd("base", "--base", "tuned") == 0  # and the other way round
    lines = printed(capsys)
    assert "Kept whole wte.weight, which has shape 22×6 in the base" in lines
    assert "Left out 2 tensors, each of which is only in the base:" in lines
    assert_rebuilds(base, tuned)


@pytest.mark.parametrize(
    "prefixes", [("transformer.", ""), ("", "transformer."), ("module.", "a.")]
)
@pytest.mark.parametrize("tied_twice", ["tuned", "base"])
def test_a_prefix_and_a_tied_head_on_one_side(base, prefixes, tied_twice):
    sides = {"tuned": nudged(base), "base": base}
    for (side, state), prefix in zip(sides.items(), prefixes, strict=True):
        sides[side] = {prefix + name: tensor for name, tensor in state.items()}
        if side == tied_twice:
            head = "module.head.weight" if prefix == "module." else "head.weight"
            sides[side][head] = state["wte.weight"].clone()
        save_file(sides[side], side)
    assert svd("tuned", "--base", "base") == 0
    wanted = sides["tuned"]
    if tied_twice == "base":
        wanted["head.weight"] = wanted[f"{prefixes[0]}wte.weight"]
    assert len(metadata("shapes")) == 3
    assert_rebuilds(wanted, sides["base"])


def test_a_prefix_that_could_be_either(base, capsys):
    save_file({f"{p}.{n}": t for p in ("ema", "net") for n, t in nudged(base).items()}, "tuned")
    assert svd("tuned", "--base", "base") == 2 and "'ema.' and 'net.'" in capsys.readouterr().err


@pytest.mark.parametrize("dtypes", [("bfloat16",) * 2, ("float16", "bfloat16"), ("float64",) * 2])
def test_the_difference_is_not_rounded(dtypes):
    ours, theirs = (getattr(torch, name) for name in dtypes)
    save_file(base := {"w": torch.randn(9, 7).to(theirs)}, "base")
    save_file(tuned := {"w": (base["w"] + 3 * torch.randn(9, 7)).to(ours)}, "tuned")
    assert svd("tuned", "--base", "base") == 0
    assert_rebuilds(tuned, base)


def test_independent_weights_are_pointed_out(capsys):
    for side in "base", "tuned":
        save_file({"w": torch.randn(20, 20)}, side)
    assert svd("tuned", "--base", "base") == 0 and "unrelated" in capsys.readouterr().out
    assert svd("base", "--base", "base") == 2 and "identical" in capsys.readouterr().err


def test_infinity_is_refused_only_where_it_is_a_change(base, capsys):
    mask = {"mask": torch.full((3, 3), -torch.inf).triu(1)}
    save_file(base | mask, "base")
    save_file(tuned := nudged(base) | mask, "tuned")
    assert svd("tuned", "--base", "base") == 0
    tuned["h.0.fc.bias"][0] = torch.nan
    save_file(tuned, "tuned")
    assert svd("tuned", "--base", "base") == 2 and "'h.0.fc.bias'" in capsys.readouterr().err
    assert svd("tuned", "--base", "base", "--skip", "bias") == 0


QUANTIZED = {
    "fp8": {"weight": torch.float8_e4m3fn, "weight_scale_inv": torch.float32},
    "gptq": {"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.float16},
    "bitsandbytes": {"weight": torch.uint8, "weight.absmax": torch.float32},
}


@pytest.mark.parametrize("scheme", QUANTIZED)
@pytest.mark.parametrize("options", [[], ["--base", "base"]])
def test_quantized_weights_and_their_scales_are_left_out(base, scheme, options, capsys):
    layer = {f"h.1.{k}": torch.ones(4, 4).to(dtype) for k, dtype in QUANTIZED[scheme].items()}
    save_file(base | layer, "base")
    save_file(nudged(base) | layer, "tuned")
    assert svd("tuned", *options) == 0
    assert sorted(metadata("shapes")) == ["h.0.fc.weight", "wte.weight"]
    lines = printed(capsys)
    assert set(layer) <= set(lines) and "all changes 100.0%" not in lines


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.integers(2, 70), st.integers(2, 70), st.floats(0.05, 0.999), st.integers(1, 40))
def test_energy_gives_the_lowest_rank_that_reaches_it(rows, columns, energy, most):
    rng = np.random.default_rng([rows, columns])
    matrix = torch.tensor(rng.normal(size=(rows, columns)) * 0.8 ** np.arange(columns)).float()
    save_file({"w": matrix}, "model")
    assert svd("model", "--energy", str(energy), rank=str(most)) == 0
    squares = torch.linalg.svdvals(matrix.double()) ** 2
    shares, rank = [0, *squares.cumsum(0) / squares.sum()], len(load_file(OUT)["w.S"])
    assert rank <= most and shares[rank - 1] < energy + 1e-6
    assert rank == most or shares[rank] > energy - 1e-6


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (["--only", "h.1"], ["h.1.q.weight"]),
        (["--only", "*.q.*", "--skip", "h.1?"], ["h.1.q.weight"]),
        (["--only", "wte", "--only", "h.[0-9][0-9]"], ["h.10.q.weight", "wte.weight"]),
        (["--skip", "q.weight"], ["wte.weight"]),
    ],
)
def test_patterns_match_whole_parts_of_a_name(options, wanted):
    names = "h.1.q.weight", "h.10.q.weight", "wte.weight"
    save_file({name: torch.eye(2) for name in names}, "model")
    assert svd("model", *options) == 0 and list(metadata("shapes")) == wanted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--base", ""], "--base is empty"),
        (["--only", "wt"], "matches no tensor. Did you mean 'wte'?"),
        (["--skip", "wte,fc"], "Repeat the option"),
        (["--skip", "weight"], "no matrix is selected"),
        (["--energy", "95"], "a share such as 0.95"),
        (["--energy", "nan"], "a share such as 0.95"),
        (["--peft"], "--peft needs --base"),
        (["-o", "adapter/"], "pass --peft"),
        (["--factor", "wte"], "options of --peft"),
        (["--memory", "1kB"], "raise --memory"),
    ],
)
def test_bad_options(base, options, message, capsys):
    assert svd("base", *options) == 2 and message in capsys.readouterr().err
    assert os.listdir() == ["base"]


def sharded(folder, shard, index, first=1):
    """Three shards of one matrix each."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    state = {name: torch.randn(3, 3) for name in "abc"}
    homes = {name: shard.format(f"{i:05}-of-00003") for i, name in enumerate(state, first)}
    for name, home in homes.items():
        save_file({name: state[name]}, f"{folder}/{home}")
    if index:
        Path(folder, index).write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return state, [f"{folder}/{home}" for home in homes.values()]


@pytest.mark.parametrize(
    ("shard", "index", "first"),
    [
        ("model-{}.safetensors", "model.safetensors.index.json", 1),
        ("model-{}.safetensors", None, 1),
        ("model-{}.safetensors", None, 0),
        ("model.fp16-{}.safetensors", "model.safetensors.index.fp16.json", 1),
        ("unet-{}.fp16.safetensors", "unet.safetensors.fp16.index.json", 1),
        (
            "diffusion_pytorch_model-{}.safetensors",
            "diffusion_pytorch_model.safetensors.index.json",
            1,
        ),
    ],
)
def test_a_shard_is_never_taken_for_the_model(shard, index, first, capsys):
    state, files = sharded("m", shard, index, first)
    Path("m", f"._{Path(files[0]).name}").write_bytes(b"\0\5")
    assert svd("m") == 0
    assert_rebuilds(state)
    assert svd(files[1]) == 2 and "one shard of several" in capsys.readouterr().err
    os.remove(files[1])
    assert svd("m") == 2 and Path(files[1]).name in capsys.readouterr().err


def test_a_damaged_index(capsys):
    sharded("m", "model-{}.safetensors", "model.safetensors.index.json")
    index = Path("m/model.safetensors.index.json")
    homes = json.loads(index.read_text())["weight_map"]
    for extra, message in [
        ({"d": homes["a"]}, "lists 'd'"),
        ({"d": "../base"}, "outside its folder"),
        ({"d": 3}, "not an index"),
    ]:
        index.write_text(json.dumps({"weight_map": homes | extra}))
        assert svd("m") == 2 and message in capsys.readouterr().err


def test_a_folder_is_read_as_transformers_reads_it(capsys):
    in_shards, files = sharded("m", "model-{}.safetensors", "model.safetensors.index.json")
    sharded("m", "model.fp16-{}.safetensors", "model.safetensors.index.fp16.json")
    assert svd("m") == 0
    assert_rebuilds(in_shards)
    save_file(single := {"w": torch.eye(2)}, "m/model.safetensors")
    os.remove(files[0])  # so that the index is stale
    assert svd("m") == 0
    assert_rebuilds(single)
    save_file(named := {"v": torch.eye(3)}, "m/named.safetensors")
    Path("m/config.json").write_text('{"transformers_weights": "named.safetensors"}')
    assert svd("m") == 0
    assert_rebuilds(named)


def test_a_folder_without_the_usual_names(capsys):
    Path("pipeline/unet").mkdir(parents=True)
    Path("pipeline/unet/pytorch_model.bin").touch()
    assert svd("pipeline/unet") == 2 and "save the model as safetensors" in capsys.readouterr().err
    save_file({"w": torch.eye(2)}, "pipeline/unet/mine.safetensors")
    for _ in range(2):  # the second time, our output is there too
        assert svd("pipeline/unet", "-o", "pipeline/unet/factors.safetensors") == 0
    assert svd("pipeline") == 2 and "its folders (unet)" in capsys.readouterr().err
    save_file({"w": torch.eye(2)}, "pipeline/unet/other.safetensors")
    assert svd("pipeline/unet") == 2
    assert "mine.safetensors, other.safetensors: name one" in capsys.readouterr().err


def test_the_output_cannot_stand_in_for_the_model(capsys):
    state, _ = sharded("m", "model-{}.safetensors", "model.safetensors.index.json")
    assert svd("m", "-o", "m/model.safetensors") == 2 and "in place of" in capsys.readouterr().err
    assert svd("m") == 0
    Path("m/config.json").write_text("{}")
    assert svd("m", "-o", "m/config.json", "--force") == 2
    os.rename(OUT, "m/model.safetensors")
    assert svd("m") == 0
    assert_rebuilds(state)
    state, _ = sharded("n", "net-{}.safetensors", "net.safetensors.index.json")
    save_file({"w": torch.eye(2)}, "n/other.safetensors")
    assert svd("n") == 0
    assert_rebuilds(state)


def test_a_pruning_mask_is_no_quantization():
    save_file({"a.weight_orig": torch.eye(2), "a.weight_mask": torch.eye(2).bool()}, "model")
    assert svd("model") == 0 and list(metadata("shapes")) == ["a.weight_orig"]


def test_reads_grow_with_the_tensors_and_not_with_their_pairs(monkeypatch):
    base = {f"{i}.weight": torch.randn(4, 4) for i in range(100)}
    save_file(base, "base")
    save_file(nudged(dict(list(base.items())[:50])), "tuned")
    reads, read = [], checkpoints.StoredTensor.read
    monkeypatch.setattr(checkpoints.StoredTensor, "read", lambda *a: reads.append(1) or read(*a))
    assert svd("tuned", "--base", "base") == 0 and len(reads) < 400


def test_a_hub_cache(monkeypatch, capsys):
    repository = Path("cache/models--me--tiny").absolute()
    states = {commit * 40: {"w": torch.randn(2, 2)} for commit in "ab"}
    (repository / "blobs").mkdir(parents=True)
    for commit, state in states.items():
        save_file(state, repository / "blobs" / commit)
        (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
        (snapshot / "model.safetensors").symlink_to(f"../../blobs/{commit}")
    assert svd(str(repository)) == 2 and "which snapshot" in capsys.readouterr().err
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("b" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    for model in str(repository), "me/tiny":
        assert svd(model) == 0
        assert_rebuilds(states["b" * 40])
    assert svd("me/absent") == 2 and "hf download me/absent" in capsys.readouterr().err


def test_blocks_and_odd_tensors_are_copied_exactly(monkeypatch):
    monkeypatch.setattr(checkpoints, "_BLOCK_ENTRIES", 7)
    base = {"w": torch.randn(40, 3, 2), "flag": torch.zeros(3, dtype=torch.bool)}
    base |= {"gain": torch.ones(23).bfloat16(), "count": torch.tensor(1), "none": torch.ones(0, 4)}
    base |= {"z": torch.randn(5, 4, dtype=torch.complex64), "t": torch.tensor(2.0).double()}
    tuned = {name: ~t if t.dtype == torch.bool else t + 1 for name, t in base.items()}
    save_file(base, "base")
    save_file(tuned, "tuned")
    assert svd("tuned", "--base", "base") == 0
    del tuned["none"]
    assert_rebuilds(tuned, base)


def test_memory_does_not_grow_with_the_model():
    """At full rank, where the factors are larger than the model."""

    def peak(count):
        base = {f"{i}.weight": torch.randn(2000, 32) for i in range(count)}
        save_file(base, "base")
        save_file(nudged(base) | {f"{i}.new": torch.randn(2000, 32) for i in range(count)}, "tuned")
        tracemalloc.start()
        try:
            assert svd("tuned", "--base", "base", "--memory", "3.5MB") == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # imports
    one_tensor, threads = 2000 * 32 * 4, os.cpu_count()
    assert peak(100) < (10 + 6 * threads) * one_tensor
