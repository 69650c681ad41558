"""`dv.grad_graph`, `dv.graph`, names, and the files that a picture is saved as."""

import json
import re
import threading
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pygraphviz
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kits import JAX, TORCH, line_of
from oracles import close
from torch import nn
from torch.utils.checkpoint import checkpoint

import derivant as dv
from benchmarks import models

SUFFIXES = "html", "svg", "png", "dot", "json"
HOSTILE = [
    "<script>x()</script>",
    '"]; a -> b [c="',
    "&amp; \\N \\l \\",
    "]]> --> {0} %s",
    "观测 ملاحظة 🙂 é",
]


class Export:
    def __init__(self, picture):
        data = json.loads(picture._content("json"))
        self.nodes, self.groups = data["nodes"], {g["id"]: g for g in data["groups"]}
        by_id = {node["id"]: node for node in self.nodes}
        self.edges = [(by_id[e["from"]], by_id[e["to"]], e["kind"]) for e in data["edges"]]

    def find(self, **wanted):
        return [n for n in self.nodes if wanted.items() <= n.items()]

    def around(self, node):
        group, enclosing = self.groups[node["group"]], []
        while group["group"] is not None:
            enclosing.append(group)
            group = self.groups[group["group"]]
        return enclosing

    def within(self, kind):
        inside = (n for n in self.nodes if any(g["kind"] == kind for g in self.around(n)))
        return {(n["pass"], n["op"]) for n in inside}


def texts(svg):
    return [e.text for e in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def count_nodes(picture):
    return len(re.findall(r"(?m)^  (n|group)\d+ \[", picture._content("dot").decode()))


def test_forward_backward_and_what_is_saved_between(kit):
    def f(x, w):
        h = x @ w
        return kit.xp.exp(h).sum()

    graph = Export(dv.grad_graph(f, kit.random(2, 3), kit.random(3, 4)))
    (exp,) = graph.find(op="exp")
    assert (exp["shape"], exp["dtype"], exp["bytes"]) == ([2, 4], "float64", 64)
    assert (exp["file"], exp["line"], exp["saved_bytes"]) == (__file__, line_of(f, 2), 64)
    ((_, product, _),) = [edge for edge in graph.edges if edge[2] == "saved"]
    assert (product["op"], product["pass"], product["id"]) == ("mul", "backward", exp["id"] + 1)
    products = [n for n in graph.find(**{"pass": "backward"}) if n["op"] in ("mm", "dot_general")]
    assert [n["line"] for n in products] == [line_of(f, 1)] * 2
    assert [n["label"] for n in graph.find(kind="input")] == ["x", "∂ x", "w", "∂ w"]
    assert {a["label"] for a, _, kind in graph.edges if kind == "input"} <= {"x", "w", "t"}


def test_values_and_adjoints(kit):
    def f(a, b):
        c = dv.label(a * b, "c")
        return dv.label(c + a, "d") * c

    graph = Export(dv.grad_graph(f, kit.array(2.0), kit.array(-3.0), values=True))
    numbers = {node["label"]: node["numbers"] for node in graph.nodes}
    assert [numbers[name] for name in "abcd"] == ["2", "-3", "-6", "-4"]
    assert [numbers[f"∂ {name}"] for name in "abcd"] == [f"adjoint {n}" for n in (24, -20, -10, -6)]
    big = Export(
        dv.grad_graph(lambda x: kit.xp.log(x).sum(), kit.array(np.arange(9.0)), values=True)
    )
    assert big.find(op="log")[0]["numbers"] == "0 to 2.08, 1 not finite"


def test_a_python_loop_on_values(kit):
    def f(x):
        while float(kit.stop_gradient(x).max()) > 1:
            x = dv.label(kit.xp.sqrt(x), "root")
        return x.sum()

    g = lambda x: f(x) if x.sum() > 0 else x.sum()
    for start, turns in (0.5, 0), (1 + 2e-15, 4):
        graph = Export(dv.grad_graph(g, kit.array([start, 0.25])))
        assert len(graph.find(op="sqrt")) == len(graph.find(label="root")) == turns


def test_custom_rules_open_up(kit):
    def backward(x, u):
        return (u * kit.xp.cos(x),)

    rule = kit.custom(kit.xp.sin, backward, "Wave")
    graph = Export(dv.grad_graph(lambda x: rule(x).sum(), kit.random(3)))
    assert [g["name"] for g in graph.groups.values() if g["kind"] == "custom"] == ["Wave"]
    assert graph.within("custom") == {("forward", "sin"), ("backward", "cos"), ("backward", "mul")}
    assert graph.find(op="cos")[0]["line"] == line_of(backward, 1)


@pytest.mark.parametrize("how", ["jax", "torch", "reentrant"])
def test_checkpoints_show_what_they_recompute(how):
    kit = JAX if how == "jax" else TORCH
    body = lambda x: kit.xp.sin(kit.xp.exp(x))
    wrapped = lambda x: checkpoint(body, x, use_reentrant=how == "reentrant")
    f = lambda x: (jax.checkpoint(body) if kit is JAX else wrapped)(x).sum()
    graph = Export(dv.grad_graph(f, kit.random(3)))
    inside = graph.within("checkpoint")
    assert {("forward", "exp"), ("recompute", "exp"), ("backward", "mul")} <= inside
    assert not any(node["saved_bytes"] for node in graph.nodes)


def test_scan_cond_while_and_jit_open_up():
    @jax.jit
    def inner(x):
        return jax.lax.cond(x[0] > 0, jnp.exp, jnp.tanh, x)

    def f(x):
        n = jax.lax.while_loop(lambda i: i < 3, lambda i: i + 1, 0)
        return inner(jax.lax.scan(lambda c, _: (jnp.sin(c), None), x, None, 300)[0]).sum() * n

    picture = dv.grad_graph(f, JAX.random(3))
    graph = Export(picture)
    assert {("forward", "sin"), ("backward", "mul")} <= graph.within("scan")
    assert (
        {("forward", "exp"), ("forward", "tanh")} <= graph.within("branch") <= graph.within("jit")
    )
    assert graph.within("while") >= {("forward", "lt"), ("forward", "add")}
    assert [a["op"] for a, _, kind in graph.edges if kind == "saved" and a["op"] == "cos"] == [
        "cos"
    ]
    assert {"scan × 300", "jit inner", "branch 1"} <= set(texts(picture._content("svg")))


def test_torch_cond_opens_into_its_branch():
    f = lambda x: torch.cond(x.sum() > 0, torch.exp, torch.tanh, (x,)).sum()
    inside = Export(dv.grad_graph(f, torch.ones(2))).within("cond")
    assert {("forward", "exp"), ("backward", "mul")} <= inside
    assert ("forward", "tanh") not in inside


def test_library_functions_take_the_line_of_their_call():
    for f in (
        lambda x: jax.nn.silu(x).sum(),
        lambda x: jax.nn.silu(x).sum(),
    ):
        nodes = Export(dv.grad_graph(f, JAX.random(2))).find(kind="op")
        assert {node["line"] for node in nodes if node["op"] != "seed"} == {line_of(f)}


def named(kit, x):
    with dv.scope("outer"), dv.scope("inner"):
        return dv.label(kit.xp.sin(x), "wave") * x


@pytest.mark.parametrize("under", ["nothing", "jit", "vmap", "grad"])
def test_names_change_nothing_and_show_on_both_sides(kit, under):
    transforms = {
        "nothing": lambda f: f,
        "jit": jax.jit
        if kit is JAX
        else lambda f: torch.compile(f, backend="eager", fullgraph=True),
        "vmap": jax.vmap if kit is JAX else torch.vmap,
        "grad": lambda f: (jax.grad if kit is JAX else torch.func.grad)(lambda x: f(x).sum()),
    }
    f, plain = map(transforms[under], (lambda x: named(kit, x), lambda x: kit.xp.sin(x) * x))
    x = kit.random(2, 3)
    assert kit.xp.all(f(x) == plain(x))  # and so a jit has been traced with nobody looking
    close(*(kit.numpy(kit.grad(lambda x, g=g: g(x).sum(), x)) for g in (f, plain)))
    graph = Export(dv.grad_graph(lambda x: f(x).sum(), x))
    assert graph.find(label="wave", scope="outer/inner")
    assert graph.find(**{"pass": "backward", "scope": "outer/inner"})
    assert "∂ wave" in texts(dv.grad_graph(lambda x: f(x).sum(), x)._content("svg", None, 3))


def test_names_cost_nothing_unobserved():
    tensor, array = torch.ones(2), jnp.ones(2)
    for x in tensor, array, {"a": [tensor]}, (array, 1), np.ones(2), None:
        assert dv.label(x, "x") is x
    lowered = [jax.jit(f).lower(array).as_text() for f in (lambda x: dv.label(x, "x"), lambda x: x)]
    assert lowered[0].count("stablehlo.") == lowered[1].count("stablehlo.")


def test_other_features_see_through_names(kit):
    f, x = (lambda x: named(kit, x)), kit.random(3)
    close(kit.numpy(dv.laplacian(f, x).laplacian), kit.numpy(2 * kit.xp.cos(x) - x * kit.xp.sin(x)))
    assert dv.check(f, x).ok


def test_names_that_nobody_asked_for(kit):
    scale = kit.random(2)

    @dv.scope("decorated")
    def f(params, data):
        pair = dv.label({"a": params["layers"][0] * data, "b": data + 1}, "pair")
        return (pair["a"] * pair["b"] * scale).sum()

    graph = Export(dv.grad_graph(f, {"layers": [kit.random(2)]}, kit.random(2, seed=1)))
    labels = {node["label"] for node in graph.nodes}
    assert labels >= {"params['layers'][0]", "∂ params['layers'][0]", "data", "scale", "pair['b']"}
    assert graph.find(op="add", scope="decorated")


def test_module_paths_and_named_scopes():
    model = nn.Sequential(nn.Tanh(), nn.Sequential(nn.Linear(2, 1)))
    for f, prefix in (model, ""), (lambda x: model(x), "model."):
        graph = Export(dv.grad_graph(f, torch.ones(1, 2)))
        assert {n["scope"] for n in graph.nodes if n["op"] in ("mm", "addmm")} == {prefix + "1.0"}
        assert graph.find(label=f"∂ {prefix}1.0.weight")
    f = jax.named_scope("mine")(lambda x: jnp.sin(x))
    assert Export(dv.grad_graph(f, 1.0)).find(op="mul", scope="mine")


def test_another_threads_work_is_not_drawn(kit):
    def f(x):
        thread = threading.Thread(
            target=lambda: (named(kit, kit.random(2)), nn.Tanh()(torch.ones(1)))
        )
        thread.start()
        thread.join()
        return x.sum()

    assert {node["scope"] for node in Export(dv.grad_graph(f, kit.random(2))).nodes} == {""}


def test_the_compiled_stage_of_jax():
    def f(x, w):
        jnp.cos(x)
        with dv.scope("größe"):
            h = x @ w
        return jax.lax.scan(lambda c, _: (jnp.exp(jnp.sin(c) + 1), None), h, None, 5)[0]

    args = JAX.random(2, 3), JAX.random(3, 3)
    assert Export(dv.graph(f, *args)).find(op="cos")
    graph = Export(dv.graph(f, *args, stage="compiled"))
    assert not graph.find(op="cosine")
    assert ("forward", "sine") in graph.within("while")
    (dot,) = graph.find(op="dot")
    assert (dot["scope"], dot["line"], dot["shape"]) == ("größe", line_of(f, 3), [2, 3])
    assert {a["label"] for a, b, _ in graph.edges if b is dot} == {"x", "w"}


def test_the_compiled_stage_of_torch():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def f(x):
        h = model(x)
        return h.sin() if h.sum() > -100 else h.cos()

    for _ in range(2):
        picture = dv.graph(f, torch.randn(3, 2), stage="compiled")
        graph = Export(picture)
        assert "made 2 graphs" in repr(picture)
        assert graph.find(op="linear", scope="model.0", line=line_of(f, 1))
        assert [a["op"] for a, b, _ in graph.edges if b["op"] == "sin"] == ["batch_norm"]
    assert not model[1].num_batches_tracked and not model[1].running_mean.any()


def test_a_long_recurrence_is_folded(kit):
    f, args = models.gru(kit.xp, kit.array)
    picture = dv.grad_graph(f, *args)
    assert count_nodes(picture) < 100
    assert "× 300" in repr(picture)
    assert len(Export(picture).find(op="tanh")) == 300


def test_a_transformer_is_collapsed():
    with torch.device("meta"):
        f, args = models.distilgpt2(1, 16, pretrained=False)
    args[0].to_empty(device=torch.get_default_device())
    picture = dv.grad_graph(f, args[0], torch.zeros(1, 16, dtype=torch.long))
    assert count_nodes(picture) < 100
    assert "× 6  h.0 … h.5" in repr(picture)


def test_a_hundred_thousand_operations(tmp_path):
    choices = np.random.default_rng(0).integers(2, size=34_000).tolist()

    def f(x):
        for choice in choices:
            x = x.sin() if choice else x.cos()
        return x.sum()

    picture = dv.grad_graph(f, torch.ones(2))
    assert len(picture._execution.ops) > 100_000
    assert count_nodes(picture) < 100
    picture.save(tmp_path / "g.html")


@settings(max_examples=30)
@given(st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=4), st.integers(1, 30)), max_size=5))
def test_folding_keeps_every_operation_in_order(runs):
    names = [("sin", "cos", "tanh")[i] for turn, count in runs for i in turn * count]

    def f(x):
        for name in names:
            x = getattr(x, name)()
        return x

    picture = dv.graph(f, torch.ones(1))
    assert [node["op"] for node in Export(picture).find(kind="op")] == names
    assert count_nodes(picture) < 100


@pytest.fixture(scope="module")
def picture():
    return dv.grad_graph(lambda x: named(TORCH, x).sum(), torch.ones(3))


def test_every_format_without_a_system_graphviz(picture, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for suffix in SUFFIXES:
        picture.save(tmp_path / f"g.{suffix.upper()}")
    assert (tmp_path / "g.PNG").read_bytes().startswith(b"\x89PNG")
    assert {"wave", "∂ wave", "outer"} <= set(texts((tmp_path / "g.SVG").read_bytes()))
    assert pygraphviz.AGraph(str(tmp_path / "g.DOT")).number_of_edges() > 5
    data = json.loads((tmp_path / "g.JSON").read_text())
    assert (data["format"], data["version"]) == ("derivant-graph", 1)
    assert not re.search(r"https?:|src=", (tmp_path / "g.HTML").read_text())
    assert picture._repr_html_().startswith('<iframe sandbox="allow-scripts"')


def test_depth_and_style(picture, tmp_path):
    picture.save(path := tmp_path / "g.svg", depth=0)
    assert "wave" not in texts(path.read_bytes())
    style = lambda node: {"color": "#0f0", "label": f"{node.bytes}!"} if node.op == "sin" else None
    for suffix in "svg", "dot", "json", "html":
        picture.save(path := tmp_path / f"g.{suffix}", style=style)
        assert "12!" in path.read_text() and "#00ff00" in path.read_text()


@pytest.mark.parametrize("text", HOSTILE)
def test_labels_stay_text(kit, text):
    def f(x):
        with dv.scope(text + "s"):
            return dv.label(kit.xp.sin(x), text).sum()

    picture = dv.grad_graph(f, kit.random(2))
    assert {text, text + "s"} <= {t.replace("\xa0", " ") for t in texts(picture._content("svg"))}
    assert Export(picture).find(label=text, scope=text + "s")
    assert picture._content("html").count(b"<script") == 2
    assert picture._content("png").startswith(b"\x89PNG")


def test_labels_cannot_drive_a_terminal(kit):
    def f(x):
        with dv.scope("\x1b[2J\0"):
            return dv.label(kit.xp.exp(x), "a\nb\x1b[31m\ud800").sum()

    for shown in dv.grad_graph(f, kit.random(2)), dv.memory(f, kit.random(2)):
        assert "\\x1b[31m" in repr(shown) and "\x1b" not in repr(shown)


def test_a_failed_save_keeps_the_old_file(picture, tmp_path, monkeypatch):
    picture.save(path := tmp_path / "g.svg", depth=0)
    old = path.read_text()
    for style in (lambda node: {"color": '"><script>'}), (lambda node: "red"):
        with pytest.raises(dv.DerivantError, match="style"):
            picture.save(path, style=style)

    def fail(self, content):
        self.write_text("half")
        raise OSError("disk full")

    monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.raises(OSError, match="disk full"):
        picture.save(path)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("g.svg", old)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_an_earlier_picture_is_replaced(picture, tmp_path, suffix):
    path, drawing = tmp_path / f"g.{suffix}", pygraphviz.AGraph(string="digraph mine { a -> b }")
    texts = {"html": b"<!DOCTYPE html><p>Mine", "json": b'{"format": "mine"}'}
    path.write_bytes(theirs := texts.get(suffix) or drawing.draw(format=suffix, prog="dot"))
    with pytest.raises(FileExistsError, match="force=True"):
        picture.save(path)
    assert path.read_bytes() == theirs
    picture.save(path, depth=0, force=True)
    picture.save(path)
    assert path.read_bytes() == picture._content(suffix)


def test_bad_input(kit, picture, tmp_path):
    x, total = kit.random(3), lambda x: x.sum()
    for call, message in [
        (lambda: dv.grad_graph(kit.xp.sin, x), r"returns float64\[3\].*real scalar"),
        (lambda: dv.memory(lambda x: (x, x.sum()), x), "returns a tuple"),
        (lambda: dv.memory_ratio(lambda x: x.argmax(), x), "returns int64"),
        (lambda: dv.memory(total, kit.array([1, 2])), "nothing to differentiate|returns int"),
        (lambda: dv.memory(total, x, wrt=1), "names argument 1"),
        (lambda: dv.memory(total, x, wrt="x"), "wrt holds a str"),
        (lambda: dv.graph(total, x, stage="lowered"), "stage is 'lowered'"),
        (lambda: dv.graph(x), "cannot be called"),
        (lambda: dv.graph(max, jnp.ones(1), torch.ones(1)), "mixed frameworks"),
        (lambda: dv.label("x", x), "name is a"),
        (lambda: dv.scope(""), "name is empty"),
        (lambda: picture.save(tmp_path / "g.pdf"), "unknown file type '.pdf'"),
        (lambda: picture.save(tmp_path / "no" / "g.svg"), "cannot write"),
        (lambda: picture.save(tmp_path / "g.svg", depth=-1), "depth is -1"),
    ]:
        with pytest.raises(dv.DerivantError, match=message):
            call()
    with pytest.raises(ZeroDivisionError):
        dv.grad_graph(lambda x: named(kit, x).sum() + 1 // 0, x)
    assert dv.memory(total, x).saved_bytes == 0
    assert not list(tmp_path.iterdir())
