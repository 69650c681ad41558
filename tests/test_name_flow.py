"""The source of a function shows which of its statements can affect which."""

import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from hypothesis import given
from hypothesis import strategies as st

from derivant._util.name_flow import ProgramPoint, has_source, reaches

PROGRAM = """
from types import SimpleNamespace

def run(read, use):
    a, b, box, table, log = 1, 2, SimpleNamespace(c=3), {{"d": 4}}, [5]
    {body}
"""
NAMES = st.sampled_from(["a", "b", "box.c", "table['d']", "log[-1]"])
FORMS = [
    "{to} = {value} + 1",
    "{to} += {value}",
    "{to} = (1 +\n {value})",
    "{to}, _ = [2 * k for k in ({value}, 0)]",
    "log.append({value})",
    "for k in [{value}]:\n        {to} = k",
    "if (k := {value}):\n        {to} = k",
    "print({value}); {to} = 7",
    "def get():\n        return {value}\n    {to} = get()",
    "for k in (1, 2):\n        if {value} > 500:\n            {to} = k",
    "dict.update(table, d={value})",
    "{to} = getattr(box, 'c')",
]


def outcome(statements, number):
    """What `use` is given when `read` gives `number`, and whether the source links the two."""
    points, used = [], []

    def read():
        points.append(ProgramPoint.of(sys._getframe(1)))
        return number

    def use(value):
        points.append(ProgramPoint.of(sys._getframe(1)))
        used.append(value)

    with TemporaryDirectory() as folder:
        path = Path(folder, "program.py")
        path.write_text(PROGRAM.format(body="\n    ".join(statements)))
        runpy.run_path(str(path))["run"](read, use)
        assert has_source(points)
        return used[0], reaches(points[:1], points[1:])


@given(NAMES, st.lists(st.tuples(st.sampled_from(FORMS), NAMES, NAMES), max_size=5), NAMES)
def test_a_value_that_changes_with_the_read_is_reached(first, steps, last):
    middle = [form.format(to=to, value=value) for form, to, value in steps]
    statements = [f"{first} = read()", *middle, f"use({last})"]
    (one, is_reached), (other, _) = outcome(statements, 10), outcome(statements, 1000)
    assert is_reached or one == other


def test_a_logged_value_reaches_nothing_else():
    assert outcome(["a = read(); log.append(a); box.c = -b", "use(box.c)"], 10) == (-2, False)


def test_a_count_or_a_comparison_has_no_slope():
    statements = ["log = [read()]", "a = len(log) + (log[0] > 0)", "use(a)"]
    assert outcome(statements, 10) == (2, False)
