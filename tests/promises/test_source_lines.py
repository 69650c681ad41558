"""Plans, errors and pictures name the user's line, never a library's."""

import json
import runpy
import statistics
from concurrent.futures import thread
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from kits import JAX, line_of

import derivant as dv
from derivant._util import source
from derivant._util.source import Line, first_users

LIBRARY = """\
def layer(xp, x):
    return xp.sin(x) * x
def centre(x):
    return x - x.mean(0)
def branch(x):
    return x if x.sum() > 0 else -x
def opaque(xp, x):
    return xp.cumsum(xp.sin(x), 0)
def solve(field, x):
    return field(x) * x
"""
APPLICATION = """\
import derivant as dv
def model(library, x):
    return library.centre(x)
def main(library, x):
    dv.jacobian(lambda x: model(library, x), x, batched=True)
"""


def installed(folder, name, source):
    path = folder / "site-packages" / name / "__init__.py"
    path.parent.mkdir(parents=True)
    path.write_text(source, "utf-8")
    return SimpleNamespace(**runpy.run_path(str(path)))


@pytest.fixture
def library(tmp_path):
    return installed(tmp_path, "library", LIBRARY)


def test_errors(kit, library):
    f = lambda x: library.centre(x)
    with pytest.raises(dv.CoupledBatchError, match=f"at .*test_source_lines.py:{line_of(f)}\n"):
        dv.jacobian(f, kit.random(2, 2), batched=True)
    f = lambda x: library.branch(x)
    with pytest.raises(dv.DerivantError, match=f"test_source_lines.py:{line_of(f)}") as caught:
        dv.derivative(f)(kit.random(2))
    assert "site-packages" not in str(caught.value)


def test_a_librarys_function_is_blamed_on_the_call(kit, library):
    with pytest.raises(dv.CoupledBatchError, match=r"derivative is .*test_source_lines") as caught:
        dv.jacobian(library.centre, kit.random(2, 2), batched=True)
    assert "site-packages" not in str(caught.value)


def test_plans(kit, library):
    f = lambda x: library.opaque(kit.xp, x)
    plan = str(dv.jacobian(f, kit.random(3)).plan())
    assert f"test_source_lines.py:{line_of(f)}" in plan and "site-packages" not in plan


def test_pictures_and_memory_reports(kit, library, tmp_path):
    f, x = lambda x: library.layer(kit.xp, x).sum(), kit.random(3)
    assert {(r.file, r.line) for r in dv.memory(f, x).residuals} == {(__file__, line_of(f))}
    for picture in dv.grad_graph(f, x), dv.graph(f, x):
        picture.save(path := tmp_path / "picture.json")
        nodes = json.loads(path.read_text("utf-8"))["nodes"]
        assert {node["file"] for node in nodes} - {None} == {__file__}


def test_a_librarys_jitted_function_does_not_name_its_first_caller(library, tmp_path):
    centre, x = jax.jit(library.centre), JAX.random(2, 2)
    layer = jax.jit(library.layer, static_argnums=0)
    centre(x), layer(jnp, x)
    f = lambda x: centre(x)
    with pytest.raises(dv.CoupledBatchError, match=f"at .*test_source_lines.py:{line_of(f)}\n"):
        dv.jacobian(f, x, batched=True)
    f = lambda x: layer(jnp, x).sum()
    assert {r.line for r in dv.memory(f, x).residuals} == {line_of(f)}
    dv.grad_graph(f, x).save(path := tmp_path / "picture.json")
    nodes = json.loads(path.read_text("utf-8"))["nodes"]
    assert {node["line"] for node in nodes} - {None} == {line_of(f)}


def test_the_users_callback_keeps_its_line(library):
    solve = jax.jit(library.solve, static_argnums=0)
    field = lambda x: x - x.mean(0)
    with pytest.raises(dv.CoupledBatchError, match=f"test_source_lines.py:{line_of(field)}\n"):
        dv.jacobian(lambda x: solve(field, x), JAX.random(2, 2), batched=True)


def test_an_installed_package_that_calls_derivant_is_the_users(kit, library, tmp_path):
    application = installed(tmp_path, "application", APPLICATION)
    file = r".*application.__init__\.py"
    with pytest.raises(dv.CoupledBatchError, match=f"at {file}:3\n  Called at {file}:5\n"):
        application.main(library, kit.random(2, 2))


def test_stacks():
    ours, script = Line(source.__file__, 1), Line("/project/train.py", 1)
    library, own, runner = (Line(f"/env/site-packages/{name}/a.py", 1) for name in "abc")
    standard = Line(statistics.__file__, 1), Line(thread.__file__, 1)
    assert first_users([*standard, library, script]) == script
    assert first_users([ours, library, ours, script, runner]) == script
    assert first_users([ours, library, own, ours, own, runner, script]) == own
    # Under our own command, nothing has called us.
    assert first_users([ours, library, own, ours, *standard]) == own
    assert first_users([ours, *standard]) is None
