"""The catalogue, and some constructs that take another way on an accelerator."""

import torch
import torch_catalogue
from torch import nn
from torch_catalogue import Cube, Model, around, tokens


def forces(x):
    """A backward pass inside f, which an accelerator would run on another thread."""
    x = x if x.requires_grad else x.requires_grad_()
    return torch.autograd.grad(Cube.apply(x.sin()).sum(), x, create_graph=True)[0]


def entry(x, f):
    return f(x)[0]


CATALOGUE = torch_catalogue.CATALOGUE | {
    "forces": lambda: around(forces),
    "scaled": lambda: around(lambda x: 0.5 * x.tanh() / 0.7 + 0.1),
    "plain recurrence": lambda: tokens(
        entry, nn.RNN(4, 2, 2, batch_first=True, bidirectional=True)
    ),
    "lstm cell": lambda: around(Model(entry, nn.LSTMCell(4, 4))),
    "gru cell": lambda: around(nn.GRUCell(4, 4)),
}
del CATALOGUE["sparse weights"]  # the stand-in has no sparse tensors


def build(name, dtype):
    torch.manual_seed(0)
    model, shape = CATALOGUE[name]()
    return model.to(dtype), torch.randn(torch_catalogue.BATCH, *shape, dtype=dtype)


def energy(model):
    return lambda x: model(x).flatten(1).real.sin().sum(1)
