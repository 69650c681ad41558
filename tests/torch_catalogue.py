"""PyTorch functions that map a batch to a batch, each with the shape of one sample."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

BATCH = 3


class Model(nn.Module):
    """`function(x, *layers)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def around(middle, width=4):
    """A function or layer between two dense layers."""
    middle = middle if isinstance(middle, nn.Module) else Model(middle)
    return nn.Sequential(nn.Linear(5, 4), middle, nn.Linear(width, 5)), (5,)


def images(*layers):
    return nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh(), *layers), (2, 4, 4)


def tokens(function, *layers):
    return Model(function, *layers), (3, 4)


def evaluating(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm.eval()


class Cube(torch.autograd.Function):
    """Has neither `setup_context` nor `jvp`, and a slope that is not the true one."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return g * 2.5 * ctx.saved_tensors[0] ** 2


class Doubling(torch.autograd.Function):
    """Linear, but with a derivative of its own that says otherwise."""

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, g):
        return 3 * g


def with_backward(backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

    Custom.backward = staticmethod(backward)
    return lambda x: x + Custom.apply(x)


def through_numpy(ctx, g):
    slope = np.cos(ctx.saved_tensors[0].numpy(force=True))
    return torch.from_numpy(g.numpy(force=True) * slope).to(g.device)


@torch.library.custom_op("tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x


square.register_autograd(
    lambda ctx, g: 2 * g * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def hooked(hook):
    def function(x):
        y = x.tanh()
        y.register_hook(hook)
        return y

    return function


def no_grad_region(x):
    with torch.no_grad():
        scale = x.cos()
    return x * scale


def in_place(x):
    y = x * 2
    y.sub_(x.sin()).mul_(0.5)
    return y.tanh_()


def assigns_a_slice(x):
    y = x.tanh().clone()
    y[:, 1:3] = x[:, :2] ** 2
    return y


def fills_zeros(x):
    y = torch.zeros_like(x)
    y[:, 0] = x[:, 1] * x[:, 2]
    y[:, 2:] += x[:, :2].sin()
    return y


def assigns_with_a_stride(x):
    y = x.tanh().clone()
    y[:, ::2] *= x[:, 1::2]
    return y


def matrices(x):
    return x.view(-1, 2, 2) + 3 * torch.eye(2, device=x.device)


def attention(masked=False, **options):
    def function(x, project):
        q, k, v = project(x).view(-1, 3, 3, 2, 8).permute(2, 0, 3, 1, 4)
        if options.get("enable_gqa"):
            k, v = k[:, :1], v[:, :1]
        mask = torch.eye(3, device=x.device) == 0 if masked else None
        return F.scaled_dot_product_attention(q, k, v, mask, **options)[..., :2]

    return tokens(function, nn.Linear(4, 48))


ACTIVATIONS = (
    "Tanh Sigmoid ReLU GELU SiLU Mish ELU SELU CELU Softplus LeakyReLU Hardtanh Hardswish "
    "Hardsigmoid LogSigmoid Softsign Tanhshrink Softshrink PReLU ReLU6"
)

# Every path is a product of matrices and diagonals: the contract route must apply.
PRODUCTS = {
    **{name: lambda name=name: around(getattr(nn, name)()) for name in ACTIVATIONS.split()},
    "in-place relu on a view": lambda: (
        nn.Sequential(nn.Linear(4, 3), nn.ReLU(inplace=True), nn.Linear(3, 4)),
        (2, 4),
    ),
    "glu": lambda: around(nn.GLU(), 2),
    "swiglu": lambda: (
        Model(
            lambda x, a, b, c: c(F.silu(a(x)) * b(x)),
            nn.Linear(5, 4),
            nn.Linear(5, 4),
            nn.Linear(4, 5),
        ),
        (5,),
    ),
    "chunked gate": lambda: around(lambda x: torch.mul(*x.tanh().chunk(2, -1)), 2),
    "skip": lambda: (Model(lambda x, f: x + f(x), around(nn.GELU())[0]), (5,)),
    "concatenation": lambda: around(lambda x: torch.cat([x.sin(), x[:, :2]], 1), 6),
    "bottleneck": lambda: (
        nn.Sequential(
            nn.Linear(6, 4),
            nn.Tanh(),
            nn.Linear(4, 2),
            nn.Linear(2, 4),
            nn.Tanh(),
            nn.Linear(4, 6),
            nn.Sigmoid(),
        ),
        (6,),
    ),
    "batch norm, eval": lambda: around(evaluating(nn.BatchNorm1d(4))),
    "layer norm": lambda: around(nn.LayerNorm(4)),
    "rms norm": lambda: around(nn.RMSNorm(4)),
    "group norm": lambda: around(nn.Sequential(nn.Linear(4, 6), nn.GroupNorm(2, 6)), 6),
    "softmax": lambda: around(nn.Softmax(-1)),
    "log softmax": lambda: around(nn.LogSoftmax(-1)),
    "flatten": lambda: (
        nn.Sequential(
            nn.Flatten(), nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 6), nn.Unflatten(1, (2, 3))
        ),
        (3, 2),
    ),
    "tokens": lambda: tokens(lambda x, a, b: b(a(x).tanh()), nn.Linear(4, 5), nn.Linear(5, 4)),
    "tokens first": lambda: tokens(
        lambda x, a: a(x.transpose(0, 1)).sin().transpose(0, 1), nn.Linear(4, 4)
    ),
    "mixer": lambda: tokens(
        lambda x, a, b: x + a(b(x.mT).tanh().mT), nn.Linear(4, 4), nn.Linear(3, 3)
    ),
    "einsum": lambda: tokens(
        lambda x, a: torch.einsum("btd,ed->bet", x.sin(), a.weight) + a.bias[:3], nn.Linear(4, 4)
    ),
    "mean and broadcast": lambda: tokens(
        lambda x, a: a(x.mean(1, keepdim=True)).tanh() * x, nn.Linear(4, 4)
    ),
    "tied weights": lambda: (Model(lambda x, a: a(a(x).tanh()) @ a.weight, nn.Linear(4, 4)), (4,)),
    "clamp, abs and where": lambda: around(
        lambda x: torch.where(x > 0, x.abs().sqrt(), x.clamp(-0.5, 0) ** 2)
    ),
    "in place": lambda: around(in_place),
    "assignment to a slice": lambda: around(assigns_a_slice),
    "detach": lambda: around(lambda x: x * x.detach()),
    "no_grad region": lambda: around(no_grad_region),
    "one tensor twice": lambda: around(lambda x: torch.addcmul(x, x, x)),
    "custom function": lambda: around(Cube.apply),
    "custom op": lambda: around(square),
    "logging hook": lambda: around(hooked(lambda g: [].append(g.detach().norm()))),
    "detaching hook": lambda: around(hooked(lambda g: g.detach().view_as(g))),
    "backward through .data": lambda: around(with_backward(lambda ctx, g: 2 * g.data)),
    "linear hook": lambda: around(hooked(lambda g: -2 * g)),
    "checkpoint": lambda: around(
        Model(
            lambda x, f: checkpoint(f, x, use_reentrant=False),
            nn.Sequential(nn.Linear(4, 4), nn.SiLU()),
        )
    ),
    "reentrant checkpoint": lambda: around(
        Model(
            lambda x, f: checkpoint(f, x, use_reentrant=True),
            nn.Sequential(nn.Linear(4, 4), nn.SiLU()),
        )
    ),
    "item and branch": lambda: around(
        lambda x: x.sin() * x[0, 0].item() if x.sum() > 0 else x.cos() * 0.3
    ),
    "numpy and tolist": lambda: around(
        lambda x: x.sin() * float(x.numpy(force=True)[0, 0]) * x.tolist()[0][1]
    ),
    "complex output": lambda: (
        Model(lambda x, a, b: torch.complex(a(x), b(x).tanh()), nn.Linear(4, 4), nn.Linear(4, 4)),
        (4,),
    ),
}

# Linear programs with steps that only the framework can run: the stream route must apply.
STREAMED = {
    "convolution": lambda: images(nn.Conv2d(2, 2, 3, padding=1), nn.GELU()),
    "strided convolution": lambda: images(
        nn.Conv2d(2, 4, 2, stride=3, padding=1, dilation=2, groups=2)
    ),
    "transposed convolution": lambda: images(
        nn.ConvTranspose2d(2, 1, 2, stride=2, padding=2, output_padding=1)
    ),
    "1d convolution": lambda: tokens(
        lambda x, c: c(x).sin(), nn.Conv1d(3, 3, 3, padding=1, padding_mode="reflect")
    ),
    "pooling": lambda: images(nn.MaxPool2d(2, 1), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d((2, 1))),
    "upsampling": lambda: images(nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")),
    "instance norm": lambda: images(nn.InstanceNorm2d(2, affine=True)),
    "convolutional autoencoder": lambda: images(
        nn.Conv2d(2, 1, 3), nn.Tanh(), nn.ConvTranspose2d(1, 2, 3)
    ),
    "attention": attention,
    "causal attention": lambda: attention(is_causal=True, scale=0.3),
    "masked attention": lambda: attention(masked=True),
    "grouped attention": lambda: attention(enable_gqa=True),
    "transformer layer": lambda: (
        nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True),
        (3, 4),
    ),
    "cumsum, flip and roll": lambda: around(lambda x: x.sin().cumsum(1).flip(1).roll(1, 1)),
    "sort and max": lambda: around(lambda x: x.sort(1).values * x.max(1, keepdim=True).values),
    "index": lambda: around(lambda x: x[:, [3, 0, 0, 1]].sin()),
    "strided slice and pad": lambda: around(lambda x: F.pad(x[:, ::2].sin(), (3, -1))),
    "one entry of each sample": lambda: around(
        lambda x: x.sin() * x[torch.arange(len(x)), [2, 0, 3]][:, None]
    ),
    "assignment to zeros": lambda: around(fills_zeros),
    "assignment with a stride": lambda: around(assigns_with_a_stride),
    "boolean mask": lambda: around(lambda x: x.masked_scatter(x > 0, x[x > 0].sin())),
    "fft": lambda: around(lambda x: torch.fft.irfft(torch.fft.rfft(x) ** 2)),
    "complex inside": lambda: around(lambda x: (torch.exp(1j * x).conj() * (1 + 2j) * x).imag),
    "det and slogdet": lambda: around(
        lambda x: x * (matrices(x).det() + matrices(x).slogdet()[1])[:, None]
    ),
    "solve": lambda: around(
        lambda x: torch.linalg.solve(matrices(x), matrices(x.sin())).flatten(1)
    ),
    "normalize and logsumexp": lambda: around(
        lambda x: F.normalize(x) * x.logsumexp(1, keepdim=True)
    ),
    "losses": lambda: around(
        lambda x: (
            F.mse_loss(x, torch.ones_like(x), reduction="none")
            * F.cross_entropy(x, torch.tensor([1, 0, 3], device=x.device), reduction="none")[
                :, None
            ]
        )
    ),
    "unfold and diagonal": lambda: around(
        lambda x: x.unfold(1, 2, 2).sin().diagonal(0, 1, 2).diag_embed().flatten(1)
    ),
}

# The framework's backward pass is the only sound route, or may be.
LOOPED = {
    "lstm": lambda: tokens(lambda x, f: f(x)[0], nn.LSTM(4, 4, batch_first=True)),
    "gru": lambda: tokens(lambda x, f: f(x)[0], nn.GRU(4, 4, batch_first=True)),
    "custom second derivative": lambda: around(with_backward(lambda ctx, g: Doubling.apply(g))),
    "numpy backward": lambda: around(with_backward(through_numpy)),
    "once differentiable": lambda: around(
        with_backward(once_differentiable(lambda ctx, g: g * ctx.saved_tensors[0].cos()))
    ),
    "clipping backward": lambda: around(with_backward(lambda ctx, g: g.clamp(-0.1, 0.1))),
    "affine backward": lambda: around(with_backward(lambda ctx, g: g + 0.1 * (g != 0))),
    "normalising hook": lambda: around(hooked(lambda g: g / g.norm())),
    "branching hook": lambda: around(hooked(lambda g: g * 2 if g.abs().max() > 0.4 else g)),
    "sparse weights": lambda: around(
        lambda x: torch.sparse.mm(torch.eye(4, dtype=x.dtype).flip(0).to_sparse(), x.sin().T).T
    ),
}

CATALOGUE = PRODUCTS | STREAMED | LOOPED


# Their weight gradients are undefined, or are not those of the values' own formula.
NO_SECOND_DERIVATIVE = {
    "numpy backward",
    "once differentiable",
    "detaching hook",
    "backward through .data",
}
UNTRACEABLE = {"boolean mask", "item and branch", "numpy and tolist"}
UNTRACEABLE |= {name for name in CATALOGUE if name.endswith(" hook")}
"""One trace of their forward pass cannot serve for all values."""
SURROGATES = {
    "detach",
    "no_grad region",
    "custom function",
    "linear hook",
    "item and branch",
    "numpy and tolist",
    "custom second derivative",
    "clipping backward",
    "affine backward",
    "normalising hook",
    "branching hook",
}
NONLINEAR = {"clipping backward", "affine backward", "normalising hook", "branching hook"}


def build(name):
    model, shape = CATALOGUE[name]()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.double(), torch.randn(BATCH, *shape, dtype=torch.float64)
