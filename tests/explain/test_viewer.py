"""The HTML picture, in headless Chromium."""

import shutil

import pytest
import torch
from kits import line_of
from playwright.sync_api import sync_playwright
from test_pictures import HOSTILE
from torch import nn

import derivant as dv
from derivant._explain.layout import first_view, lay_out

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
FLAGS += ["--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    paths = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    path = next(filter(None, paths), None)
    assert path, "Chromium is missing: run `make browser`"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a picture. The page may raise no error, and ask for nothing but itself."""
    page, events = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True), []
    page.set_default_timeout(20_000)
    page.on("pageerror", events.append)
    page.on("dialog", events.append)
    page.on("console", events.append)
    page.on("request", lambda request: request.url.startswith("file:") or events.append(request))

    def show(picture, **options):
        picture.save(tmp_path / "g.html", **options)
        page.goto((tmp_path / "g.html").as_uri())
        return page

    yield show
    page.close()
    assert not events


def loss(model, x):
    with dv.scope("encoder"):
        h = model(x) + x
    for turn in range(200):
        h = dv.label(h.sin(), f"needle {turn}") * x
    return h.sum()


@pytest.fixture(scope="module")
def picture():
    return dv.grad_graph(loss, nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.ones(4, 8))


def node(page, title):
    return page.locator(".node").filter(has=page.get_by_text(title, exact=True)).first


def test_the_page_and_the_drawings_share_a_layout(show, picture):
    script = "[[...layout.boxes], layout.links.map((l) => l.points.flat())]"
    page_boxes, page_paths = show(picture).evaluate(script)
    layout = lay_out(picture._tree, first_view(picture._tree), 46, True)
    assert dict(page_boxes) == {side: [box.x, box.y] for side, box in layout.boxes.items()}
    paths = [[round(v, 3) for point in points for v in point] for _, points in layout.paths]
    assert sorted([round(v, 3) for v in path] for path in page_paths) == sorted(paths)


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
    page.get_by_text("− encoder").click()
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
        str(line_of(loss, 4)),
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
    fills = (node(page, name).locator("rect").get_attribute("fill") for name in ("199 more", "x"))
    assert list(fills) == ["hsl(32 95% 57%)", "hsl(32 95% 99%)"]
    assert (
        page.locator("#timeline .forward").count() and page.locator("#timeline .backward").count()
    )
    page.click("#timeline", position={"x": 1000, "y": 30})
    assert int(page.locator(".node.chosen").get_attribute("data-side")) % 2 == 1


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
