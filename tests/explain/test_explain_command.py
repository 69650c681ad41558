"""The page of `derivant explain`: faults in the graph, broken backward passes, and reports."""

import re
import sys
from pathlib import Path

import pytest
from pages import chosen, is_in_view

from derivant._cli.main import main

RULES = {
    "jax": """
import jax, jax.numpy as xp
@jax.custom_vjp
def Wave(x, y): return xp.sin(x) * y
def backward(saved, u):
    x, y = saved
    {body}
Wave.defvjp(lambda x, y: (Wave(x, y), (x, y)), backward)
wave = Wave
""",
    "torch": """
import torch as xp
class Wave(xp.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x.sin() * y
    @staticmethod
    def backward(ctx, u):
        x, y = ctx.saved_tensors
        {body}
wave = Wave.apply
""",
}
LOSS = """
import derivant as dv
def loss(x):
    for turn in range(30):
        x = xp.cos(x) / 100 + x
    with dv.scope("outer"), dv.scope("inner"):
        x = wave(x, x)  # here
    return x.sum()
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the status and the output of a command, and the line of the source that says "here"."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(source, command="explain", *options):
        Path("model.py").write_text(source)
        status = main([command, "model.py:loss", "--arg", "f64[3]", *options])
        line = source[: source.index("# here")].count("\n") + 1
        return status, "".join(capsys.readouterr()), line

    return run


def faulty_nodes(page):
    """The texts of each."""
    nodes = page.locator(".node.fault").all()
    return [each.locator("> text").all_text_contents() for each in nodes]


def test_a_faulty_rule_is_marked_and_linked_from_its_finding(run, show, kit):
    source = RULES[kit.name].format(body="return u * y, u * xp.sin(x)") + LOSS
    status, _, line = run(source)
    page = show(Path("report.html"), window=(600, 600))
    forward, backward = faulty_nodes(page)
    assert status == 0 and forward[0] == "✗ custom rule Wave"
    assert backward[:2] == ["✗ ∂ custom rule Wave", "wrong"]
    assert forward[-1].endswith(f"model.py:{line}") and backward[-1].endswith(f"model.py:{line}")

    page.locator(".heading").filter(has_text="outer").click()
    assert page.locator(".holds-fault").count() == 2 and not faulty_nodes(page)
    page.keyboard.press("Home")
    page.locator(".report > div").filter(has_text="`Wave`").locator("a").first.click()
    assert chosen(page) == "✗ custom rule Wave" and is_in_view(page, ".chosen")
    assert "# here" in page.inner_text("#source mark")

    # Reports wrap: nothing in the panel reaches beyond it.
    page.set_viewport_size({"width": 420, "height": 600})
    script = "(all) => all.filter((e) => e.scrollWidth > e.clientWidth).length"
    assert page.locator("aside, .listing, .listing > *").evaluate_all(script) == 0


@pytest.mark.parametrize(
    "body",
    ["return u[:2], u", "return (u,)", "raise ValueError('no <b>kernel</b>')"],
    ids=["shape", "count", "raises"],
)
def test_a_broken_backward_still_gets_a_page(run, show, kit, body):
    source = RULES[kit.name].format(body=body) + LOSS
    _, finding, line = run(source, "check")
    status, text, _ = run(source)
    assert finding.startswith("wrong") and "`Wave`" in finding
    assert status == 0 and text.startswith(finding) and "Traceback" not in text
    page = show(Path("report.html"))
    assert page.locator(".report").first.locator("div").all_text_contents() == finding.splitlines()
    assert "forward only" in page.inner_text("h1") and "No memory report" in page.inner_text(
        "aside"
    )
    ((title, verdict, _, place),) = faulty_nodes(page)
    assert (title, verdict) == ("✗ custom rule Wave", "wrong") and place.endswith(
        f"model.py:{line}"
    )


OTHER_FAULTS = {
    "torch operator": (
        """
import torch
@torch.library.custom_op("explained::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor: return x * x
square.register_autograd(lambda ctx, u: 3 * u)
def loss(x): return square(x).sum()  # here
""",
        "✗ explained.square",
    ),
    "torch hook": (
        """
import torch
def doubled(u): return None if u is None else 2 * u
def loss(x):
    y = x.sin()
    y.register_hook(doubled)  # here
    return y.cos().sum()
""",
        "✗ sin",
    ),
    "torch cut": ("import torch\ndef loss(x): return (x * x.detach()).sum()  # here", "✗ detach"),
    "jax step of a library": (
        "import jax.numpy as jnp\ndef loss(x): return jnp.linalg.norm(x - x)  # here",
        "✗ sqrt",
    ),
}


@pytest.mark.parametrize("name", OTHER_FAULTS)
def test_other_kinds_of_fault_are_marked(run, show, name):
    source, title = OTHER_FAULTS[name]
    *_, line = run(source)
    page = show(Path("report.html"))
    assert len(faulty_nodes(page)) <= 2 and faulty_nodes(page)[0][0] == title
    page.click(".faults a")
    assert chosen(page) == title and page.inner_text("#source mark").split()[0] == str(line)


def test_a_torch_hook_that_raises_still_gets_a_page(run):
    status, text, _ = run(OTHER_FAULTS["torch hook"][0].replace("2 * u", "1 // 0"))
    assert status == 0 and "ZeroDivisionError" in text and "Traceback" not in text
    assert "ZeroDivisionError" in Path("report.html").read_text(encoding="utf-8")


def test_a_function_that_itself_raises_gets_no_page(run, kit):
    head = RULES[kit.name].format(body="pass")
    status, text, _ = run(head + "def loss(x): return x.sum() + 1 // 0  # here")
    assert status == 2 and "ZeroDivisionError" in text and not Path("report.html").exists()


STEPS = {
    "jax": """
import jax, jax.numpy as jnp
def loss(x): return x - 0.1 * jax.grad(lambda x: jnp.tanh(x).sum())(x)  # here
""",
    "torch": """
import torch
weight = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
optimiser = torch.optim.SGD([weight], lr=0.1)
def loss(x):
    (weight * x).tanh().sum().backward()  # here
    optimiser.step()
    optimiser.zero_grad()
""",
}


def test_a_whole_step_gets_a_page_without_a_check(run, kit):
    status, text, _ = run(STEPS[kit.name])
    assert status == 0 and text.startswith("No gradient check"), text
    page = Path("report.html").read_text(encoding="utf-8")
    for shown in text, page:
        assert "the check needs the loss" in shown and "Memory of one step of loss" in shown
    assert re.search(r"<h1>One step of loss: .* backward, \d in the update, ", page)


def test_the_bytes_of_a_step_that_accumulates_are_said_to_be_a_sum(run):
    _, text, _ = run(STEPS["torch"].replace("    (weight", "    for _ in range(4): (weight"))
    assert re.search("saved for backward +24 B", text)
    assert "96 B saved over 4 backward passes" in Path("report.html").read_text(encoding="utf-8")


def test_the_first_view_fits_and_tables_keep_their_columns(run, show, kit):
    run(RULES[kit.name].format(body="return u * y, u * xp.sin(x)") + LOSS)
    for width in 900, 1100, 1300:
        page = show(Path("report.html"), window=(width, 800))
        assert is_in_view(page, ".node.fault:has(.verdict)")
    totals = page.locator(".report table").first
    assert totals.locator("td").first.inner_text() == "saved for backward"
    lefts = "(cells) => new Set(cells.map((cell) => cell.getBoundingClientRect().left)).size"
    assert totals.locator("td").evaluate_all(lefts) == 3
    assert page.locator(".report td a").count()
    sign, box = (page.locator(f".heading > .{x}").first.bounding_box() for x in ("sign", "box"))
    assert box["x"] + 2 < sign["x"]


def test_an_array_is_checked_against_a_reference_and_drawn_as_its_sum(run, kit):
    source = RULES[kit.name].format(body="return u * y, u * xp.sin(x)")
    source += "def plain(x, y): return xp.sin(x) * y\nloss = wave  # here"
    options = "--arg", "f64[3]", "--reference", "plain"
    _, finding, _ = run(source, "check", *options)
    status, text, _ = run(source, "explain", *options)
    assert status == 0 and text.startswith(finding) and "reference" in finding
    assert "are of the sum of its entries" in text
    page = Path("report.html").read_text(encoding="utf-8")
    assert "<h1>Gradient of the sum of " in page and "\\u2717 custom rule Wave" in page
