"""`derivant svd`."""

import json
import os
import signal
import threading

import numpy as np
import pytest
import torch
from kits import TORCH
from oracles import close
from safetensors import safe_open
from safetensors.numpy import load_file
from safetensors.torch import save_file

from derivant._cli.main import main
from derivant._ragged.svd import methods


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = {
        "h.10.weight": torch.diag(torch.tensor([3.0, 4.0, 0.0])).bfloat16(),
        "h.2.kernel\x1b": TORCH.random(4, 2, 3, 3).half(),
        "h.2.bias": torch.ones(4),
        "positions": torch.ones(2, 2, dtype=torch.int64),
    }
    save_file(tensors, "model.safetensors")
    return tensors


def svd(model, *options, rank="1"):
    return main(["svd", model, "--rank", rank, "-o", "out.safetensors", *options])


def product(name):
    factors = load_file("out.safetensors")
    return factors[f"{name}.U"] * factors[f"{name}.S"] @ factors[f"{name}.Vh"]


def test_a_checkpoint(weights, capsys):
    assert svd("model.safetensors") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert (
        lines[1].startswith(r"h.2.kernel\x1b 4×2×3×3 1") and lines[2] == "h.10.weight 3×3 1 64.0%"
    )
    assert lines[4:6] == ["Left out positions, which is I64", "Left out 1 vector, such as biases"]
    close(product("h.10.weight"), np.diag([0, 4, 0]), 1e-6)
    with safe_open("out.safetensors", "np") as file:
        assert file.metadata()["version"] == "1"
        assert json.loads(file.metadata()["shapes"])["h.2.kernel\x1b"] == [4, 2, 3, 3]


def test_an_adapter_is_extracted_from_shards(weights, tmp_path, capsys):
    change = (TORCH.random(4, 1) @ TORCH.random(1, 18)).float()
    tuned = weights | {"h.2.kernel\x1b": weights["h.2.kernel\x1b"] + change.view(4, 2, 3, 3)}
    (tmp_path / "tuned").mkdir()
    homes = {name: f"{i}.safetensors" for i, name in enumerate(tuned)}
    for name, home in homes.items():
        save_file({name: tuned[name]}, f"tuned/{home}")
    (tmp_path / "tuned/model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert svd("tuned", "--base", "model.safetensors") == 0
    close(product("h.2.kernel\x1b"), change.flatten(1).numpy(force=True), 1e-5)
    assert "all zero" in capsys.readouterr().out
    assert svd("tuned/0.safetensors") == 2 and "one shard of several" in capsys.readouterr().err
    (tmp_path / "tuned/1.safetensors").unlink()
    assert svd("tuned") == 2 and "1.safetensors" in capsys.readouterr().err


def test_bad_files(weights, tmp_path, capsys):
    (tmp_path / "cut").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-5])
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "edited.json").write_text('{"weight_map": {},\n}')
    assert svd("model.safetensors") == 0
    before = (tmp_path / "out.safetensors").read_bytes()
    torch.save(weights, "model.pt")
    save_file({"w": torch.full((2, 2), torch.nan)}, "nan")
    for arguments, message in [
        (["cut"], "truncated"),
        (["model.pt"], "not a safetensors file"),
        (["config.json"], "not an index"),
        (["edited.json"], "is not JSON"),
        (["absent"], "no file or folder 'absent'"),
        (["nan"], "'w' holds NaN"),
        (["model.safetensors", "--base", "nan"], "are unrelated"),
        (["model.safetensors", "--rank", "0"], "at least 1"),
        (["model.safetensors", "-o", "model.safetensors"], "one of the inputs"),
    ]:
        assert svd(*arguments) == 2
        assert message in (printed := capsys.readouterr().err) and "Traceback" not in printed
    assert (tmp_path / "out.safetensors").read_bytes() == before


@pytest.mark.parametrize("name", ["other.safetensors", "config.json", "link", "pipe"])
def test_only_its_own_output_is_replaced(weights, tmp_path, capsys, name):
    save_file(weights, "other.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "link").symlink_to("other.safetensors")
    os.mkfifo("pipe")
    before = os.stat(name)
    assert svd("model.safetensors", "-o", name) == 2 and "--force" in capsys.readouterr().err
    assert (os.stat(name).st_ino, os.stat(name).st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert svd("model.safetensors", "-o", name, "--force") == 0
    assert svd("model.safetensors", "-o", name, rank="2") == 0
    assert load_file(name)["h.10.weight.S"].tolist() == [4, 3]


def test_an_input_is_never_replaced(weights, tmp_path, capsys):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(
        text := json.dumps({"weight_map": dict.fromkeys(weights, "model.safetensors")})
    )
    for name in index.name, "model.safetensors":
        assert svd(".", "-o", name, "--force") == 2
        assert "one of the inputs" in capsys.readouterr().err
    assert index.read_text() == text


def test_a_file_that_appears_during_the_run_is_kept(weights, tmp_path, monkeypatch):
    factor, path = methods.factor, tmp_path / "out.safetensors"
    monkeypatch.setattr(methods, "factor", lambda *a: path.write_text("new") and factor(*a))
    assert svd("model.safetensors") == 2 and path.read_text() == "new"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing(weights, tmp_path, monkeypatch, number):
    factor, once = methods.factor, threading.Lock()

    def interrupted(*args):
        if once.acquire(blocking=False):
            os.kill(os.getpid(), number)
        return factor(*args)

    monkeypatch.setattr(methods, "factor", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert svd("model.safetensors") == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    for thread in (t for t in threading.enumerate() if t.name.startswith("derivant")):
        thread.join(10)  # one that was being started is not waited for
        assert not thread.is_alive()
