"""`derivant explain` and `derivant check`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from derivant._cli.inputs import UsageError, parse_spec
from derivant._cli.main import main

HEADS = {"jax": "import jax.numpy as xp\nfrom jax.lax import stop_gradient as stop\n"}
HEADS["torch"] = "import torch as xp\nstop = xp.detach\n"
BODY = """
number = 3

def loss(x, w):
    return xp.tanh(x @ w).sum()

def wrong(x):
    return (x * stop(x)).sum()

def vector(x):
    return xp.sin(x)

def broken(x):
    return xp.sin(x) + 1 // 0

if __name__ == "__main__":
    raise SystemExit("never run")
"""


@pytest.fixture
def run(kit, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(HEADS[kit.name] + BODY)

    def run(command):
        status = main(command.split())
        return status, "".join(capsys.readouterr())

    return run


def test_explain_writes_one_page(run):
    np.save("w.npy", np.ones((3, 2), ">f4") / 3)
    status, text = run("explain model.py:loss --arg f32[4,3] --arg w.npy -o out.html")
    page = Path("out.html").read_text()
    assert status == 0
    for part in "correct: ", "saved for backward", "model.py:":
        assert part in page and part in text
    assert "xp.tanh(x @ w)" in page


def test_check_has_an_exit_status(run):
    assert run("check model.py:loss --arg 4x3 --arg 3x2 --wrt 1")[0] == 0
    status, text = run("check model.py:wrong --arg f64[3]")
    assert status == 1 and text.startswith("wrong") and "model.py:10" in text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check model.py:los", "no function 'los'; did you mean 'loss'"),
        ("check model.py:number", "not a function"),
        ("check model.py", "expected FILE.py:FUNCTION"),
        ("check none.py:loss", "no file 'none.py'"),
        ("check model.py:loss --arg 3", "missing a required argument: 'w'"),
        ("check model.py:vector --arg f33[3]", "unknown dtype"),
        ("check model.py:vector --arg none.npy", "cannot read 'none.npy'"),
        ("check model.py:vector --arg objects.npy", "cannot read 'objects.npy'"),
        ("check model.py:broken --arg 3", "ZeroDivisionError"),
        ("explain model.py:vector --arg 3", "real scalar"),
        ("explain model.py:wrong --arg 3 -o out.pdf", "does not end in .html"),
    ],
)
def test_bad_input(run, command, message):
    Path("report.html").touch()
    np.save("objects.npy", np.array([{}]))
    status, text = run(command)
    assert status == 2 and message in text
    assert Path("report.html").read_text() == ""


def test_explain_replaces_only_its_own_page(run):
    Path("report.html").write_text("<!DOCTYPE html><p>My report")
    command = "explain model.py:loss --arg 4x3 --arg 3x2"
    status, text = run(command)
    assert status == 2 and "--force" in text and "My report" in Path("report.html").read_text()
    assert run(command + " --force")[0] == 0 and run(command)[0] == 0


@pytest.mark.parametrize(
    "text",
    [
        *[
            "f32[64,784]",
            "float32[64,784]",
            "F32(64,784)",
            "64x784",
            "64,784",
            "[64,784]",
            "64×784",
            "f32:64x784",
        ],
        *["torch.float32[64, 784]", " (64, 784,) ", "64x784:f32", "64x784xf32", "f32 64 784"],
    ],
)
def test_spellings_of_a_spec(text):
    assert parse_spec(text) == ((64, 784), "float32")


def test_other_specs():
    specs = ["f64[]", "bf16", "i32[5]", "bool[2,0]", "7", "()"]
    assert " ".join(str(parse_spec(text)) for text in specs) == (
        "float64[] bfloat16[] int32[5] bool[2,0] float32[7] float32[]"
    )
    for text in (
        "",
        "f32[64",
        "f32[-1]",
        "f32[2.5]",
        "f32[a,b]",
        "f32[2,,3]",
        "3x",
        "x.txt",
        "f3264",
    ):
        with pytest.raises(UsageError):
            parse_spec(text)


def test_the_installed_command(tmp_path):
    (tmp_path / "model.py").write_text(HEADS["jax"] + BODY)
    command = [
        Path(sys.executable).with_name("derivant"),
        "check",
        "model.py:wrong",
        "--arg",
        "f64",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:5]) == (1, "wrong")
