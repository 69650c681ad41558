"""Attention and recurrent layers as we write them out, against PyTorch's own kernels."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from kits import TORCH
from oracles import close
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.utils.rnn import pack_padded_sequence

import derivant as dv
from derivant._backends.torch.ops.elementary import Elementary


def compare(run, tolerance=1e-10):
    wanted = TORCH.floating(run())
    with Elementary():
        found = TORCH.floating(run())
    assert [(y.shape, y.dtype) for y in found] == [(y.shape, y.dtype) for y in wanted]
    close(TORCH.flat(found), TORCH.flat(wanted), tolerance)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@given(
    kind=st.sampled_from(["tanh", "relu", "GRU", "LSTM", "projected"]),
    layers=st.integers(1, 3),
    flags=st.fixed_dictionaries(
        dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())
    ),
    lengths=st.none() | st.lists(st.integers(1, 4), min_size=4, max_size=4),
)
def test_recurrent_layers(kind, layers, flags, lengths):
    options = {"tanh": {}, "relu": {"nonlinearity": "relu"}, "projected": {"proj_size": 2}}
    make = {"GRU": nn.GRU, "LSTM": nn.LSTM, "projected": nn.LSTM}.get(kind, nn.RNN)
    layer, x = make(2, 3, layers, **flags, **options.get(kind, {})).double(), TORCH.random(4, 4, 2)
    state = layer(x)[1]
    if lengths:
        x = pack_padded_sequence(x, lengths, flags["batch_first"], enforce_sorted=False)
    compare(lambda: layer(x, state))


@pytest.mark.parametrize("make", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize("bias", [False, True])
def test_cells(make, bias):
    cell, x = make(2, 3, bias).double(), TORCH.random(4, 2)
    compare(lambda: cell(x, cell(x)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.arange(15).view(3, 5) > 6},  # the first row sees nothing
        {"attn_mask": TORCH.random(4, 3, 5)},
        {"attn_mask": causal_lower_right(3, 5)},
        {"enable_gqa": True},
    ],
)
def test_attention(options):
    heads = 2 if "enable_gqa" in options else 4
    q, k, v = TORCH.random(2, 4, 3, 8), *TORCH.random(2, 2, heads, 5, 8)
    compare(lambda: F.scaled_dot_product_attention(q, k, v, **options))
    with Elementary():
        y = F.scaled_dot_product_attention(q.requires_grad_(), k, v, **options)
    (slope,) = torch.autograd.grad(y.square().sum(), q, create_graph=True)
    assert torch.autograd.grad(slope.sum(), q)[0].isfinite().all()


def test_attention_in_half_precision():
    x = TORCH.random(2, 2, 3, 8, dtype="float32")
    compare(lambda: F.scaled_dot_product_attention(*[x.bfloat16()] * 3), 0.01)
    with torch.autocast(x.device.type, torch.bfloat16):
        compare(lambda: F.scaled_dot_product_attention(x, x, x), 0.01)


@torch.library.custom_op("tests::gru", mutates_args=())
def not_pytorchs_gru(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def test_layers_are_known_by_their_operators_and_not_by_their_names():
    x = TORCH.random(1, 1, 2, 3)
    laplacian = lambda attend: dv.laplacian(lambda x: attend(x, x, x).sum(), x).laplacian
    wanted = laplacian(lambda q, k, v: (q @ k.mT / 3**0.5).softmax(-1) @ v)
    close(TORCH.numpy(laplacian(torch.ops.aten.scaled_dot_product_attention)), TORCH.numpy(wanted))
    compare(lambda: torch.ops.tests.gru(x))


def test_a_laplacian_through_a_packed_sequence():
    x = TORCH.random(2, 3, 2)
    f = lambda x: pack_padded_sequence(x, [3, 2], batch_first=True).data.sin().sum()
    close(TORCH.numpy(dv.laplacian(f, x).laplacian), TORCH.numpy(-f(x)))
