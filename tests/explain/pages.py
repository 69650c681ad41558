"""Finding things on a picture's page, and a function with a scope and a long loop to draw."""

import derivant as dv


def looped_loss(model, x):
    with dv.scope("encoder"):
        h = model(x) + x
    for turn in range(200):
        h = dv.label(h.sin(), f"needle {turn}") * x
    return h.sum()


def node(page, title):
    return page.locator(".node").filter(has=page.get_by_text(title, exact=True)).first


def heading(page, title):
    """That of an open group."""
    return page.locator(".heading").filter(has=page.get_by_text(title, exact=True)).first


def chosen(page):
    return page.text_content("#scene .chosen .title")


def is_in_view(page, selector):
    inner, outer = (page.locator(s).bounding_box() for s in (f"{selector} > .box", "#graph"))
    return all(
        outer[start] <= inner[start] and inner[start] + inner[size] <= outer[start] + outer[size]
        for start, size in [("x", "width"), ("y", "height")]
    )
