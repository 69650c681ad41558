"""The manual's code blocks and the demo run, and its links and signatures are right."""

import inspect
import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import torch

import derivant as dv
from benchmarks import page as report
from benchmarks.__main__ import SPEED, TABLES, _place
from derivant import testing  # noqa: F401

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for page in PAGES
}


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_code_blocks(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in BLOCKS[page]:
        exec(compile(block, page, "exec"), names)
    assert capsys.readouterr().out


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"::: derivant\.(\S+)", (ROOT / "docs/api.md").read_text("utf-8")))
    inner = (f"{name}.{x}" for name in ("ragged", "testing") for x in getattr(dv, name).__all__)
    assert {*dv.__all__, *inner} - listed == {"ragged"}


def test_the_benchmark_page_is_rewritten_in_place(tmp_path):
    (copy := tmp_path / "page.md").write_text(report.PAGE.read_text("utf-8"), "utf-8")
    assert all(report.rows_of(name, copy) for name in TABLES)
    before = report.speedups(copy)
    report.write("speed", SPEED, ["| wide | torch | 1 ms | 2 ms | 2× |"], _place, copy)
    assert dict(report.speedups(copy)) == dict(before) | {"wide (torch)": 2}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name} links to {file}#{anchor}")
    assert not broken, "\n".join(broken)


def full_signatures(text):
    """Each full signature in inline code: its name, its parameters, and those of the code.

    `dv.name(...)` is a full signature if it reads as a list of parameters, and either has more
    after its `*` or `*args`, or spells out one of the code's defaults. Otherwise it is an example.
    """
    for name, listed in re.findall(r"`(?:dv|derivant)\.([\w.]+)\(([^`]*)\)`", text):
        try:
            written = inspect.signature(eval(f"(lambda {listed}: None)", {})).parameters.values()
        except (SyntaxError, NameError):
            continue
        actual = inspect.signature(reduce(getattr, name.split("."), dv)).parameters.values()
        # `dv.check` takes `**unknown` only to refuse it.
        actual = [x.replace(annotation=x.empty) for x in actual if x.name != "unknown"]
        defaults = {str(x) for x in actual if x.default is not x.empty}
        if re.search(r"(?<!\*)\*\w*,", listed) or defaults & set(map(str, written)):
            yield name, str(inspect.Signature(list(written))), str(inspect.Signature(actual))


def test_signatures():
    wrong = [
        f"{page.name} has dv.{name}{written}, and the code has {actual}"
        for page in PAGES
        if page.name != "CHANGELOG.md"
        for name, written, actual in full_signatures(prose(page))
        if written != actual
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("text", "verdicts"),
    [
        ("`dv.simplify(f, *, exact=False,\ncompile=False)`", [True]),
        ("`dv.simplify(f, exact=False, compile=False)`", [False]),
        ("`dv.simplify(f, *, compile=False, exact=False)`", [False]),
        ("`dv.simplify(f, *, exact=True, compile=True)`", [False]),
        ("`dv.simplify(f, compile=True)`, `dv.check(f, *args)`, `dv.memory(model, **batch)`", []),
    ],
)
def test_signatures_are_told_from_examples(text, verdicts):
    assert [written == actual for _, written, actual in full_signatures(text)] == verdicts


@pytest.mark.parametrize("name", ["poisson", "helium", "reaction_diffusion"])
def test_short_runs_of_the_examples(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = import_module(name)
    if name == "helium":
        energy, error = example.ground_state(60)
        assert example.EXACT - 4 * error < energy < example.HARTREE_FOCK
    else:
        assert example.solve(24) < 0.02


def test_the_plate_bends_as_it_should(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert import_module("plate").solve(100) < 0.02


def test_the_flow_is_a_density(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = import_module("continuous_flow")
    before, after = example.train(0), example.train(30)
    points = example.moons(200, seed=99)
    assert after.log_density(points).mean() > before.log_density(points).mean() + 0.3
    assert example.total_mass(after) == pytest.approx(1, abs=0.01)


def test_the_timing_example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import_module("thousandfold").main(seconds=0.01)
    printed = capsys.readouterr().out
    assert "17 operations before, 7 after" in printed and printed.count("results agree") == 2


def test_the_fixed_point_example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    unrolled, implicit = zip(*import_module("fixed_point").main(tmp_path), strict=True)
    assert unrolled[0] * 1.5 < unrolled[1] < unrolled[2] / 1.3
    assert len(set(implicit)) == 1 and implicit[0] < 1
    assert "custom rule fixed_point" in (tmp_path / "implicit.svg").read_text("utf-8")


def test_the_demos_penalty_trains(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from by_hand import column_loop
    from contractive_autoencoder import load_digits, train

    images = torch.tensor(load_digits().data[:250] / 16, dtype=torch.float32)
    plain, penalised = (column_loop(train(images, p, 30), images).mean() for p in (0, 1))
    assert penalised < plain / 2
