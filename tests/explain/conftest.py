"""One headless Chromium for all the tests of pages."""

import shutil
from pathlib import Path

import pytest
import torch
from pages import looped_loss
from playwright.sync_api import sync_playwright
from torch import nn

import derivant as dv

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
FLAGS += ["--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def tab():
    """For a module only, since Playwright's event loop counts as running while it lasts."""
    paths = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    path = next(filter(None, paths), None)
    assert path, "Chromium is missing: run `make tools`"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        page, events = browser.new_page(offline=True, has_touch=True), []
        page.set_default_timeout(20_000)
        page.on("pageerror", events.append)
        page.on("dialog", events.append)
        page.on("console", events.append)
        page.on("request", lambda each: each.url.startswith("file:") or events.append(each))
        yield page, events


@pytest.fixture
def show(tab, tmp_path):
    """Opens a picture or a file. The page may raise no error, and ask for nothing but itself."""
    page, events = tab
    events.clear()

    def show(picture, window=(1400, 900), **options):
        path = picture if isinstance(picture, Path) else tmp_path / "g.html"
        if path is not picture:
            picture.save(path, **options)
        page.set_viewport_size({"width": window[0], "height": window[1]})
        page.goto(path.resolve().as_uri())
        return page

    yield show
    page.keyboard.up("Control")
    assert not events


@pytest.fixture(scope="module", params=["torch"])
def picture():
    return dv.grad_graph(looped_loss, nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.ones(4, 8))
