"""`derivant explain` and `derivant check`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from derivant._cli.inputs import UsageError, load_arguments, parse_spec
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

def signs(x):
    return x > 0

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
        ("explain model.py:signs --arg 3", "real scalar"),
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


def test_a_reference(run):
    Path("other.py").write_text("from model import *\ndef square(x): return (x * x).sum()\n")
    with Path("model.py").open("a") as file:
        file.write("def same(x): return (stop(x) * x).sum()\n")
    for reference in "same", "model.py:same":
        status, text = run(f"check model.py:wrong --arg bf16[64] --reference {reference}")
        assert status == 0 and "relative error in" in text
    assert run("check model.py:wrong --arg 3 --reference other.py:square")[0] == 1
    for reference, message in ("sam", "did you mean 'same'"), ("loss", "reference cannot take 1"):
        status, text = run(f"check model.py:wrong --arg 3 --reference {reference}")
        assert status == 2 and message in text


@pytest.mark.parametrize("text", ["i64[200]:3..7", "i64[200]:3:7", "200:int = 3 .. 7"])
def test_a_range_of_integers_leaves_out_its_end(text):
    ((values, _),) = load_arguments([text])
    assert set(values) == {3, 4, 5, 6}


def test_a_range_of_reals():
    ((values, dtype),) = load_arguments(["bf16[500]:-0.5..1e1"])
    assert dtype == "bfloat16" and -0.5 <= values.min() < 0 and 9 < values.max() < 10


def test_rounding_does_not_reach_the_end_of_a_range():
    ((values, dtype),) = load_arguments(["bf16[4096]:0..1"])
    assert 0.99 < float(values.astype(dtype).max()) < 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("i64[3]:5..5", "empty"),
        ("i8[3]:0..300", "cannot hold"),
        ("i32[3]:0..2.5", "cannot hold"),
        ("f16[3]:0..1e9", "cannot hold"),
        ("bool[3]:0..2", "only integers and real"),
        ("1,024x784", "comma"),
        ("1,500x784", "comma"),
        ("f32[1,024,784]", "comma"),
        ("1 024x784", "begins with 0"),
    ],
)
def test_an_unclear_argument(text, message):
    with pytest.raises(UsageError, match=message):
        load_arguments([text])


@pytest.mark.parametrize("init", [None, "", "from .net import loss"])
def test_a_target_inside_a_package(run, kit, init):
    package = Path(f"package_{kit.name}_{len(str(init))}")
    (package / "inner").mkdir(parents=True)
    (package / "util.py").write_text("SCALE = 2\n")
    imports = f"from ..util import SCALE\nimport {package}.util\n"
    (package / "inner/net.py").write_text(imports + HEADS[kit.name] + BODY)
    if init is not None:
        (package / "__init__.py").touch()
        (package / "inner/__init__.py").write_text(init)
    for target in f"{package}/inner/net.py", f"{package}.inner.net":
        assert run(f"check {target}:loss --arg 2x2 --arg 2x2")[0] == 0


@pytest.mark.parametrize("folder", ["my.project", "broken_package"])
def test_a_file_that_does_not_need_its_package(run, folder):
    Path(folder).mkdir()
    Path(folder, "__init__.py").write_text("import a_missing_dependency")
    Path("model.py").rename(Path(folder, "model.py"))
    assert run(f"check {folder}/model.py:vector --arg 2")[0] == 0


def test_an_upper_case_suffix(run):
    Path("model.py").rename("MODEL.PY")
    assert run("check MODEL.PY:vector --arg 2")[0] == 0


@pytest.mark.parametrize("command", ["check", "explain"])
def test_a_function_that_exits_is_no_success(run, command):
    with Path("model.py").open("a") as file:
        file.write("import sys\ndef leaves(x): sys.exit(0)\n")
    status, text = run(f"{command} model.py:leaves --arg 3")
    assert status == 2 and "sys.exit(0)" in text
