"""The first view of a model: what it hides, closes, folds and weighs, and that it fits a screen."""

import json
import re
from functools import cache

import flax.linen
import jax
import jax.numpy as jnp
import optax
import pygraphviz
import pytest
import torch
import torchdiffeq
from kits import JAX, line_of
from test_pictures import Export, texts
from torch import nn

import derivant as dv
from benchmarks import models
from derivant._util.text import printable


@cache
def transformer(kit):
    """The picture of four blocks, written without scopes."""
    softmax = jax.nn.softmax if kit is JAX else lambda a: a.softmax(-1)

    def loss(blocks, x):
        for w in blocks:
            q, k, v = ((x @ w[name]).reshape(6, 2, 4).swapaxes(0, 1) for name in "qkv")
            attention = softmax(q @ k.swapaxes(1, 2) / 2)
            x = x + (attention @ v).swapaxes(0, 1).reshape(6, 8) @ w["o"]
            x = x + kit.xp.tanh(x @ w["up"]) @ w["down"]
        return (x * x).mean()

    names = "q", "k", "v", "o", "up", "down"
    blocks = [{name: kit.random(8, 8, seed=i) for name in names} for i in range(4)]
    return dv.grad_graph(loss, blocks, kit.random(6, 8))


def outline(picture):
    """The title of each row of the first view, and the rest of its line."""
    lines = (re.sub(r"(× \d+) ", r"\1", line.strip()) for line in repr(picture).splitlines()[1:])
    return {title: rest for title, _, rest in (line.partition("  ") for line in lines)}


def links(picture, **options):
    """The thickness of each drawn link, by the titles of its ends."""
    drawing = pygraphviz.AGraph(string=picture._content("dot", **options).decode())
    title = lambda node: node.attr["tooltip"].split(" | ")[0]
    return {(title(e[0]), title(e[1])): float(e.attr["penwidth"]) for e in drawing.edges()}


def assert_readable_on_one_screen(picture, tmp_path):
    """Scaled to fit 1,920 × 1,080 pixels, its smallest text is 10 pixels high."""
    picture.save(path := tmp_path / "g.png")
    width, height = (int.from_bytes(path.read_bytes()[i : i + 4]) for i in (16, 20))
    source = picture._content("dot").decode()
    pixels_per_point = height / float(re.search(r'bb="0,0,[\d.]+,([\d.]+)"', source)[1])
    smallest = min(map(float, re.findall(r'point-size="([\d.]+)"', source))) * pixels_per_point
    assert smallest * min(1920 / width, 1080 / height) >= 10


def test_reshapes_are_hidden_and_links_pass_through_them(kit, tmp_path):
    def f(x):
        y = kit.xp.sin(x).reshape(3, 2).swapaxes(0, 1)
        return (dv.label((y + 1).reshape(6), "flat") + 2).sum()

    picture = dv.grad_graph(f, kit.random(6))
    assert not {"reshape", "swapaxes"} & set(outline(picture)) and "flat" in outline(picture)
    drawn = links(picture)
    assert ("sin", "add") in drawn and any(target == "∂ sin" != source for source, target in drawn)
    assert ("reshape", "swapaxes") in links(picture, reshapes=True)
    assert ("sin", "add") not in links(picture, reshapes=True)
    picture.save(tmp_path / "g.svg", reshapes=True)
    assert "swapaxes" in texts((tmp_path / "g.svg").read_bytes())
    assert [n["reshape"] for n in Export(picture).find(op="transpose")] == [True, True]
    assert "reshape" in outline(dv.graph(lambda x: x.reshape(2, 3), kit.random(6)))


def test_a_torch_reshape_that_keeps_a_copy_is_shown():
    picture = dv.grad_graph(lambda x: x.T.reshape(-1).sin().sum(), torch.ones(2, 3))
    assert outline(picture)["reshape"].endswith("keeps 24 B · 100%")


def test_the_rows_of_the_first_view_account_for_every_saved_byte(kit):
    picture = transformer(kit)
    tree = picture._tree
    assert not any(row.saved_bytes for row in tree.rows if row.is_reshape)
    assert sum(row.saved_bytes for row in tree.root.children) == picture._execution.saved_bytes


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_jax_library_calls_are_closed(transform):
    def loss(x, labels):
        for _ in range(2):
            x = jax.nn.gelu(x)
        return optax.softmax_cross_entropy_with_integer_labels(x, labels).mean()

    picture = dv.grad_graph(transform(loss), JAX.random(4, 5), jnp.zeros(4, int))
    rows = [title for title in outline(picture) if title != "jit loss"]
    assert rows == ["x", "labels", "gelu", "softmax_cross_entropy_with_integer_labels", "mean"]
    assert repr(picture).count("gelu") == 2
    assert f"test_model_pictures.py:{line_of(loss, 3)}" in outline(picture)[rows[3]]
    assert {("forward", "tanh"), ("forward", "exp")} <= Export(picture).within("call")


def test_a_jax_library_call_that_names_scopes_is_one_row():
    f = lambda x: jax.nn.dot_product_attention(x, x, x).sum()
    picture = dv.grad_graph(f, JAX.random(1, 3, 2, 4, dtype="float32"))
    assert list(outline(picture)) == ["x", "dot_product_attention", "reduce_sum"]


def test_a_torch_solver_is_one_closed_row():
    layer, times = nn.Linear(3, 3), torch.linspace(0, 1, 4)
    f = lambda x: torchdiffeq.odeint(lambda t, y: layer(y), x, times, method="rk4").sum()
    assert list(outline(dv.grad_graph(f, torch.ones(3)))) == ["x", "times", "odeint", "sum"]


def test_a_torch_library_model_as_f_is_opened():
    model = nn.TransformerEncoderLayer(4, 2, 8)
    rows = set(outline(dv.graph(model, torch.ones(3, 1, 4))))
    assert {"self_attn (MultiheadAttention)", "add", "relu", "norm2 (LayerNorm)"} <= rows


def test_a_labelled_jax_library_call_goes_by_its_label():
    picture = dv.grad_graph(lambda x: dv.label(jax.nn.gelu(x), "h").sum(), JAX.random(2))
    assert "gelu" in outline(picture)["h"] and "∂ h" in texts(picture._content("svg"))


def test_torch_library_calls_are_closed():
    def loss(x):
        normal = torch.distributions.Normal(x, x.exp(), validate_args=False)
        return normal.log_prob(x.sin()).sum()

    picture = dv.grad_graph(loss, torch.ones(3))
    assert list(outline(picture)) == ["x", "exp", "sin", "log_prob", "sum"]
    assert "keeps" in outline(picture)["log_prob"]


def test_links_are_weighed_by_bytes(kit):
    def f(small, large):
        a, b = dv.label(kit.xp.exp(small), "a"), dv.label(kit.xp.exp(large), "b")
        return dv.label(a.sum(), "c") + dv.label(b.sum(), "d")

    picture = dv.grad_graph(f, kit.random(10), kit.random(1000))
    drawn = links(picture)
    assert drawn["b", "∂ b"] > 5 * drawn["a", "∂ a"] and drawn["b", "d"] > 2 * drawn["a", "c"]
    edges = json.loads(picture._content("json"))["edges"]
    assert sorted(edge["bytes"] for edge in edges if edge["kind"] == "saved") == [80, 8000]


def test_a_saved_torch_view_is_linked_from_the_row_that_keeps_it():
    layer = nn.Linear(4, 4)
    picture = dv.grad_graph(lambda x: layer(x.sin()).sum(), torch.ones(2, 3, 4))
    assert "keeps 96 B" in outline(picture)["sin"]
    drawn = links(picture)
    # The layer's own link is the thin one of its weight.
    assert drawn["sin", "∂ layer (Linear)"] > 5 * drawn["layer (Linear)", "∂ layer (Linear)"]


def test_every_group_says_what_it_keeps(kit):
    def f(x):
        with dv.scope("keeping"):
            x = kit.xp.exp(x)
        with dv.scope("free"):
            return (x + 1).sum()

    picture = dv.grad_graph(f, kit.random(5))
    assert (outline(picture)["keeping"], outline(picture)["free"]) == (
        "keeps 40 B · 100%",
        "keeps nothing",
    )
    for depth in 0, 1:
        assert {"keeps 40 B · 100%", "keeps nothing"} <= set(
            texts(picture._content("svg", None, depth))
        )


@pytest.mark.parametrize(
    ("trained", "repeats"),
    [("111111", [6]), ("000111", [3, 3]), ("111000", [3, 3]), ("011111", [5]), ("111110", [5])],
)
def test_frozen_and_trained_blocks_do_not_fold_together(kit, trained, repeats):
    weights = [{"w": kit.random(4, 4, seed=i)} for i in range(6)]
    frozen = {i: w for i, w in enumerate(weights) if trained[i] == "0"}
    learnt = {i: w for i, w in enumerate(weights) if trained[i] == "1"}

    def loss(learnt, x):
        for i in range(6):
            with dv.scope(f"block {i}"):
                x = kit.xp.cos(kit.xp.sin(x @ (learnt | frozen)[i]["w"])) + 1
        return x.sum()

    groups = Export(dv.grad_graph(loss, learnt, kit.random(2, 4), wrt=0)).groups.values()
    assert [group["times"] for group in groups if group["kind"] == "repeat"] == repeats


def test_a_long_list_is_gathered_by_line(kit, tmp_path):
    picture = transformer(kit)
    groups = Export(picture).groups.values()
    assert [group["times"] for group in groups if group["kind"] == "repeat"] == [4]
    assert "matmul, tanh, add" in outline(picture)
    assert_readable_on_one_screen(picture, tmp_path)


def test_a_flax_transformer_in_jax_fits_one_screen(tmp_path):
    linen = flax.linen

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = x + linen.MultiHeadAttention(2)(linen.LayerNorm()(x))
            return x + linen.Dense(8)(linen.gelu(linen.Dense(16)(linen.LayerNorm()(x))))

    class Model(linen.Module):
        @linen.compact
        def __call__(self, ids):
            x = linen.Embed(10, 8)(ids)
            for _ in range(3):
                x = Block()(x)
            return linen.Dense(10)(x)

    def loss(params, ids):
        logits = Model().apply(params, ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean()

    ids = jnp.zeros((2, 4), int)
    picture = dv.grad_graph(loss, jax.eval_shape(Model().init, jax.random.key(0), ids), ids)
    rows = set(outline(picture))
    assert {"× 3 Block_0 … Block_2", "MultiHeadAttention_0", "gelu", "Dense_1"} <= rows
    assert not {"dot_general", "reshape", "exp"} & rows
    assert_readable_on_one_screen(picture, tmp_path)


def test_the_loss_of_distilgpt2_in_torch_fits_one_screen(tmp_path):
    with torch.device("meta"):
        _, (model, _) = models.distilgpt2(1, 16, pretrained=False)
    model.to_empty(device=torch.get_default_device())
    loss = lambda model, ids: model(ids, labels=ids).loss
    picture = dv.grad_graph(loss, model, torch.zeros(1, 16, dtype=torch.long))
    rows = set(outline(picture))
    assert {"× 6 h.0 … h.5", "attn (GPT2Attention)", "mlp (GPT2MLP)", "ForCausalLMLoss"} <= rows
    assert not {"view", "transpose"} & rows
    assert_readable_on_one_screen(picture, tmp_path)


@pytest.mark.parametrize("values", [True, False])
def test_the_adjoint_of_a_label_has_its_shape(kit, values):
    f = lambda x, w: kit.xp.sin(dv.label(x @ w, "scores")).sum()
    picture = dv.grad_graph(f, kit.random(2, 5), kit.random(5, 3), values=values)
    assert {tuple(n["shape"]) for n in Export(picture).find(label="∂ scores")} == {(2, 3)}
    assert "∂ scores | float64[2,3] · 48 B" in picture._content("dot").decode()


@pytest.mark.parametrize("name", ["داده\u200cها", "観測\u3000データ", "a\xa0b", "👩\u200d🔬"])
def test_names_stay_as_typed(kit, name):
    def f(x):
        with dv.scope(name):
            return dv.label(kit.xp.exp(x), name).sum()

    picture = dv.grad_graph(f, kit.random(2))
    assert Export(picture).find(label=name, scope=name)
    assert name in texts(picture._content("svg")) and name in outline(picture)


def test_control_and_direction_characters_are_spelled_out():
    text = "\t\x7f\x9b\u2028\u202e\u2066\udc80\uffff"
    assert printable(text) == r"\t\x7f\x9b\u2028\u202e\u2066\udc80\uffff"


def test_operators_that_one_line_calls_in_turn_keep_their_names():
    @torch.library.custom_op("in_turn::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    @torch.library.custom_op("in_turn::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    def f(x):
        aten = torch.ops.aten
        for operator in aten.sin, aten.cos, aten.exp.default, aten.tanh.default, double, halve:
            x = operator(x)
        return x

    names = [title.split(".")[0] for title in outline(dv.graph(f, torch.ones(2)))]
    assert names == ["x", "sin", "cos", "exp", "tanh", "double", "halve"]


def test_the_name_of_a_layers_class_is_inert():
    model = nn.Sequential(type("Red\x1b[31m", (nn.Tanh,), {})())
    picture = dv.grad_graph(lambda x: model(x).sum(), torch.ones(2))
    assert "(Red\\x1b[31m)" in repr(picture)
    assert "0 (Red\\x1b[31m)" in texts(picture._content("svg"))


def test_a_tooltip_keeps_its_backslashes():
    name = r"\Gamma \Lambda \Theta \Nu \nu \\ \rho"
    svg = dv.graph(lambda x: dv.label(x.exp(), name), torch.ones(2))._content("svg").decode()
    assert f'xlink:title="{name} | ' in svg
