"""The HTML picture, in headless Chromium: what it shows, and how the mouse works it."""

import importlib
import sys

import pytest
import torch
from kits import line_of
from pages import chosen, heading, is_in_view, looped_loss, node
from test_model_pictures import transformer
from test_pictures import HOSTILE

import derivant as dv
from derivant._explain.layout import lay_out
from derivant._explain.sizes import PLAIN
from derivant._explain.views import first_view


@pytest.mark.parametrize("reshapes", [False, True])
def test_the_page_and_the_drawings_share_a_layout(show, kit, reshapes):
    picture = transformer(kit)
    script = "[[...layout.boxes], layout.links.map((l) => [...l.points.flat(), l.thickness])]"
    page_boxes, page_paths = show(picture, reshapes=reshapes).evaluate(script)
    view = first_view(picture._tree, PLAIN, reshapes=reshapes)
    layout = lay_out(picture._tree, view, PLAIN, True)
    assert dict(page_boxes) == {side: [box.x, box.y] for side, box in layout.boxes.items()}
    paths = [
        [*(v for point in path.points for v in point), path.thickness] for path in layout.paths
    ]
    rounded = lambda paths: sorted([round(v, 3) for v in path] for path in paths)
    assert rounded(page_paths) == rounded(paths)


def test_pan_and_zoom(show, picture):
    page = show(picture)
    before = node(page, "x").bounding_box()
    page.mouse.move(5, 300)
    page.mouse.down()
    page.mouse.move(65, 340)
    page.mouse.up()
    moved = node(page, "x").bounding_box()
    assert (moved["x"] - before["x"], moved["y"] - before["y"]) == pytest.approx((60, 40), abs=0.1)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -200)
    page.wait_for_function("() => camera.scale > 1.5")
    assert node(page, "x").bounding_box()["width"] > 1.5 * before["width"]
    page.click("#fit")
    assert page.locator("#scene").bounding_box()["height"] < 900


def test_expand_and_collapse(show, picture):
    page = show(picture, depth=0)
    closed = page.locator(".node").count()
    node(page, "encoder").locator(".toggle").click()
    assert node(page, "model (Sequential)").is_visible()
    heading(page, "encoder").click()
    assert page.locator(".node").count() == closed
    node(page, "encoder").dblclick()
    assert page.locator(".node").count() > closed


def test_search_reaches_into_folds_and_shows_the_source(show, picture):
    page = show(picture)
    assert page.locator(".node").count() < 100
    page.fill("#search", "needle 177")
    assert page.locator(".node.match").count() == 2
    page.press("#search", "Enter")
    assert page.inner_text("#found") == "1 of 2"
    assert 0 < page.locator(".node.chosen").bounding_box()["y"] < 900
    assert page.inner_text("#source mark").split()[:4] == [
        str(line_of(looped_loss, 4)),
        "h",
        "=",
        "dv.label(h.sin(),",
    ]
    page.click("#reset")
    node(page, "add").click()
    assert "model(x) + x" in page.inner_text("#source mark")


def test_shading_and_the_timeline(show, picture):
    page = show(picture)
    page.check("#shade")
    fills = (node(page, name).locator(".box").get_attribute("fill") for name in ("199 more", "x"))
    assert list(fills) == ["hsl(32 95% 57%)", "hsl(32 95% 99%)"]
    assert (
        page.locator("#timeline .forward").count() and page.locator("#timeline .backward").count()
    )
    page.click("#timeline", position={"x": 1000, "y": 30})
    assert int(page.locator(".node.chosen").get_attribute("data-node")) % 2 == 1


def test_labels_stay_text(show):
    def f(x):
        for text in [*HOSTILE, "<img src=x onerror=alert(1)>"]:  # </script><script>alert(1)
            with dv.scope(text):
                x = dv.label(x.sin(), text)
        return x.sum()

    f.__name__ = "</title><script>alert(1)</script>"
    page = show(dv.grad_graph(f, torch.ones(2)))
    for text in HOSTILE:
        node(page, text).click()
        assert page.inner_text("#details h2") == text
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert page.title() == f"Gradient of {f.__name__}"


def test_names_in_any_script_are_shown_and_found_as_typed(show, kit):
    names = ["داده\u200cها", "観測\u3000データ", "no\xa0break"]

    def f(x):
        for name in names:
            x = dv.label(kit.xp.sin(x), name)
        return x.sum()

    page = show(dv.grad_graph(f, kit.random(2)))
    for name, query in [*zip(names, names, strict=True), (names[2], "NO BREAK")]:
        page.fill("#search", query)
        page.press("#search", "Enter")
        assert page.inner_text("#found") == "1 of 2"
        assert chosen(page) == page.text_content("#details h2") == name


def test_search_marks_an_open_scope(show, picture):
    page = show(picture)
    page.fill("#search", "encoder")
    assert page.locator(".match .title").all_text_contents() == ["encoder"]
    assert page.locator(".heading.match").count() == 1
    page.press("#search", "Enter")
    assert page.locator(".heading.chosen").count() == 1


def test_search_finds_a_torch_line_and_no_other(show):
    source = "def f(x):\n" + "".join(f"    x = x.{op}()\n" for op in ["sin"] + ["cos", "exp"] * 12)
    namespace = {}
    exec(compile(source + "    return x.sum()", "/home/me/file.py", "exec"), namespace)
    page = show(dv.grad_graph(namespace["f"], torch.ones(2)))
    for query in "file.py:2", "me/file.py:2", "/home/me/file.py:2":
        page.fill("#search", query)
        assert page.locator(".match .title").all_text_contents() == ["sin", "∂ sin"]
        assert page.inner_text("#found").startswith("2 found")
    for query in "other.py:2", "ile.py:2", "file.py:200":
        page.fill("#search", query)
        assert page.inner_text("#found") == "none found"


def test_search_keeps_the_zoom(show, picture):
    page = show(picture)
    page.click("#closer")
    page.click("#closer")
    width = node(page, "x").bounding_box()["width"]
    page.fill("#search", "needle 177")
    for _ in range(2):
        page.press("#search", "Enter")
        assert is_in_view(page, ".chosen")
        assert node(page, "x").bounding_box()["width"] == pytest.approx(width)


def test_reshapes_show_when_asked_for_or_found(show, kit):
    page = show(dv.grad_graph(lambda x: (x.swapaxes(0, 1) + 1).sum(), kit.random(2, 3)))
    reshapes = page.locator(".node").filter(has=page.get_by_text("swapaxes", exact=True))
    page.fill("#search", "swapaxes")
    assert not reshapes.count()
    page.press("#search", "Enter")
    assert chosen(page) == "swapaxes" and page.is_checked("#reshapes")
    page.uncheck("#reshapes")
    assert not reshapes.count()


def test_every_group_shows_what_it_keeps(show, picture):
    page = show(picture)
    assert heading(page, "encoder").locator(".kept").text_content() == "keeps 256 B"
    heading(page, "encoder").click()
    assert node(page, "encoder").locator(".kept").text_content() == "keeps 256 B"


def test_the_panel_ranks_lines_and_scopes(show, kit):
    def f(x):
        with dv.scope("light"):
            small = kit.xp.exp(x[0])
        for turn in range(8):
            with dv.scope(f"heavy {turn}"):
                x = kit.xp.exp(x) / 2
                x = x - 1
        return x.sum() + small.sum()

    page = show(dv.grad_graph(f, kit.random(10, 10) / 10))
    cells = lambda name: page.locator(f"#{name} span").all_text_contents()
    heavy, light = (f"test_viewer.py:{line_of(f, offset)}" for offset in (5, 2))
    assert cells("lines") == ["6.4 kB", "99%", heavy, "80 B", "1%", light]
    assert cells("scopes") == ["6.4 kB", "99%", "[heavy 0 … heavy 7]", "80 B", "1%", "light"]
    page.locator("#lines a").first.click()
    assert chosen(page) == "exp" and is_in_view(page, ".chosen")
    assert "exp(x) / 2" in page.inner_text("#source mark")
    page.click("#back")
    page.locator("#scopes a").last.click()
    assert chosen(page) == "light"
    node(page, "7 more").click()
    assert cells("scopes")[:3] == ["800 B", "12%", "heavy 1"]


def test_a_folded_loop_highlights_the_line_that_keeps_its_bytes(show, kit):
    def f(x):
        for _ in range(12):
            x = x + 1
            x = kit.xp.exp(x @ x.T / 100) @ x / 64
        return x.sum()

    page = show(dv.grad_graph(f, kit.random(32, 2)))
    node(page, "11 more").click()
    assert "x @ x.T" in page.inner_text("#source mark")


def test_a_torch_page_has_the_source_that_ran(show, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "edited.py"
    path.write_text("def f(x):\n    return x.sin().sum()\n")
    module = importlib.import_module("edited")
    try:
        before = dv.grad_graph(module.f, torch.ones(2))
        before._repr_html_()
        path.write_text("def f(x):\n    return x.tanh().sum()\n")
        after = dv.grad_graph(importlib.reload(module).f, torch.ones(2))
    finally:
        del sys.modules["edited"]
    for picture, name in (after, "tanh"), (before, "sin"):
        page = show(picture)
        node(page, name).click()
        assert f"x.{name}()" in page.inner_text("#source mark")


def test_a_torch_graph_without_a_gradient_ranks_what_its_lines_compute(show):
    layer = torch.nn.Linear(100, 2)

    def f(x):
        with dv.scope("layout"):
            x = x.reshape(5, 100)
        y = layer(x)
        return y.repeat(3, 1)

    page = show(dv.graph(f, torch.ones(500)))
    assert page.locator("#lines .amount").all_text_contents() == ["120 B", "75%", "40 B", "25%"]
    node(page, "layout").locator(".toggle").click()
    assert node(page, "reshape").is_visible()
