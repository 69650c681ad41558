"""The HTML picture by keyboard, by touch, in a narrow window and in a notebook."""

import pytest
from jupyter_client.manager import KernelManager
from pages import chosen, heading, is_in_view, node


def position(page):
    box = node(page, "x").locator(".box").bounding_box()
    return box["x"], box["y"]


def focused(page):
    return page.text_content(":focus > .title")


def test_keys_pan_and_zoom(show, picture):
    page = show(picture, window=(1400, 400))
    for key, step in [
        ("ArrowDown", (0, -60)),
        ("ArrowRight", (-60, 0)),
        ("ArrowLeft", (60, 0)),
        ("ArrowUp", (0, 60)),
    ]:
        x, y = position(page)
        page.keyboard.press(key)
        assert position(page) == pytest.approx((x + step[0], y + step[1]), abs=0.1)
    top = position(page)
    page.keyboard.press("PageDown")
    assert position(page)[1] < top[1] - 150
    page.keyboard.press("End")
    assert is_in_view(page, "#scene > .node:last-child")
    page.keyboard.press("Home")
    assert position(page) == pytest.approx(top, abs=0.1)
    for key, factor in ("+", 1.3), ("-", 1 / 1.3):
        width = node(page, "x").bounding_box()["width"]
        page.keyboard.press(key)
        assert node(page, "x").bounding_box()["width"] == pytest.approx(factor * width, rel=0.01)
    page.keyboard.press("0")
    assert page.locator("#scene").bounding_box()["height"] < 400


def test_keys_in_the_search_box_only_type(show, picture):
    page = show(picture)
    before = position(page)
    page.keyboard.press("/")
    page.keyboard.type("loop-0 +/")
    page.keyboard.press("ArrowLeft")
    assert page.input_value("#search") == "loop-0 +/" and position(page) == before
    page.fill("#search", "needle 177")
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    assert focused(page) == "needle 177"


def test_tab_visits_each_item_in_order_and_keeps_it_in_view(show, picture):
    page = show(picture, window=(600, 500))
    titles = page.locator("[data-node] > .title").all_text_contents()
    assert titles[:4] == ["x", "∂ x", "encoder", "model (Sequential)"]
    page.focus("#graph")
    for title in titles:
        page.keyboard.press("Tab")
        assert focused(page) == title and is_in_view(page, ":focus")
    page.keyboard.press("Tab")
    assert page.locator("aside :focus").count() == 1


@pytest.mark.parametrize("key", ["Enter", "Space"])
def test_a_key_opens_and_closes_a_group_and_keeps_the_focus(show, picture, key):
    page = show(picture, depth=0)
    node(page, "encoder").focus()
    for is_open in "true", "false", "true":
        page.keyboard.press(key)
        assert page.get_attribute(":focus", "aria-expanded") == is_open
        assert focused(page) == "encoder" and is_in_view(page, ":focus")
    node(page, "add").focus()
    page.keyboard.press(key)
    assert focused(page) == chosen(page) == "add"
    assert "model(x) + x" in page.inner_text("#source mark")


def test_the_ranking_and_the_timeline_work_by_keyboard(show, picture):
    page = show(picture)
    for key in "p", "Tab", "Enter":
        page.keyboard.press(key)
    assert "needle" in page.inner_text("#source mark") and focused(page) == chosen(page)
    page.keyboard.press("Escape")
    assert page.is_visible("#lines") and not page.locator(".chosen").count()
    page.focus("#timeline")
    for key in "Home", "ArrowRight", "ArrowLeft", "Enter":
        page.keyboard.press(key)
    assert "in encoder" in page.inner_text("#moment") and "in encoder" in page.inner_text("aside")


def test_a_drag_on_a_title_only_moves(show, picture):
    page = show(picture)
    box, (x, y) = heading(page, "encoder").locator(".title").bounding_box(), position(page)
    page.mouse.move(box["x"] + 5, box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + 35, box["y"] + 85, steps=4)
    page.mouse.up()
    assert position(page) == pytest.approx((x + 30, y + 80), abs=0.1)
    assert heading(page, "encoder").is_visible()
    heading(page, "encoder").click()
    assert node(page, "encoder").is_visible()


def test_one_finger_pans_and_two_zoom(show, picture):
    page = show(picture, window=(600, 800))
    session = page.context.new_cdp_session(page)

    def touch(*moments):
        kinds = ["touchStart", *["touchMove"] * (len(moments) - 1), "touchEnd"]
        for kind, fingers in zip(kinds, [*moments, []], strict=True):
            points = [{"x": x, "y": y, "id": i} for i, (x, y) in enumerate(fingers)]
            if kind == "touchEnd":
                # After fingers lift in motion, Chromium may send no click for the next tap.
                page.wait_for_timeout(150)
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.evaluate("new Promise(requestAnimationFrame)")

    x, y = position(page)
    touch([(300, 300)], [(290, 280)], [(280, 260)])
    assert position(page) == pytest.approx((x - 20, y - 40), abs=0.1)
    x, y = position(page)
    touch(*([(300 - spread, 200), (300 + spread, 200)] for spread in (50, 75, 100)))
    # Twice the size, about the point between the fingers.
    assert position(page) == pytest.approx((300 + 2 * (x - 300), 200 + 2 * (y - 200)), abs=2)
    assert page.evaluate("camera.scale") == pytest.approx(2)
    assert not page.locator(".chosen").count()
    page.click("#reset")
    heading(page, "encoder").tap()
    assert node(page, "encoder").is_visible()


@pytest.mark.parametrize("width", [600, 420])
def test_a_narrow_window_keeps_its_text_readable(show, picture, width):
    page = show(picture)
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    script = "(ts) => ts.map((t) => parseFloat(getComputedStyle(t).fontSize) * t.getScreenCTM().a)"
    assert min(page.locator("#scene text").evaluate_all(script)) >= 10
    graph, panel = (page.locator(name).bounding_box() for name in ("#graph", "aside"))
    assert graph["width"] == panel["width"] == width and graph["height"] > 350
    assert is_in_view(page, '[data-node="2"]')
    assert page.evaluate("document.documentElement.scrollWidth") == width


CELL = """
import torch, derivant as dv
def loss(x):
    with dv.scope("cell"):
        return x.exp().sum()
dv.grad_graph(loss, torch.ones(3))
"""


def test_a_torch_picture_shows_itself_through_a_jupyter_kernel(show, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    # With no kernel specs to find, the kernel is that of this Python.
    manager = KernelManager(ip="127.0.0.1", connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec_manager.kernel_dirs = []
    manager.start_kernel()
    client, messages = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(timeout=300)
        reply = client.execute_interactive(CELL, output_hook=messages.append, timeout=300)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    (output,) = [m["content"]["data"] for m in messages if m["msg_type"] == "execute_result"]
    assert output["text/plain"].startswith("Gradient of loss: 2 operations forward")

    notebook = tmp_path / "notebook.html"
    notebook.write_text('<meta charset="utf-8">' + output["text/html"], encoding="utf-8")
    frame = show(notebook).frame_locator("iframe")
    node(frame, "exp").click()
    assert "return x.exp().sum()" in frame.locator("#source mark").inner_text()
    frame.locator("#back").click()
    frame.locator("#scopes a").click()
    assert frame.locator("#details h2").first.inner_text() == "cell"
