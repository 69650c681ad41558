"""Makes the stand-in choose the operators that CUDA does, and round as TF32 does.

The schemas, tags and autograd formulas are PyTorch's own. Only the arithmetic is written here.
"""

from functools import partial
from types import SimpleNamespace

import torch
from stand_in import composite, kernel

aten = torch.ops.aten
CHOICE = SimpleNamespace(attention="efficient")
"""CUDA picks among its attention kernels by shape, dtype and hardware."""


def pulled(function, inputs, cotangents):
    """A backward kernel from its forward formula. `None` passes through on either side."""
    if all(u is None for u in cotangents):
        return (None,) * len(inputs)
    with torch.enable_grad():
        inputs = [x if x is None else x.detach().requires_grad_() for x in inputs]
        pairs = zip(function(*inputs), cotangents, strict=False)
        total = sum((y * u).sum() for y, u in pairs if u is not None)
        present = [x for x in inputs if x is not None]
        gradients = iter(torch.autograd.grad(total, present, materialize_grads=True))
    return tuple(x if x is None else next(gradients) for x in inputs)


def masked(gradients, wanted):
    return tuple(g if keep else None for g, keep in zip(gradients, wanted, strict=True))


# Products


def rounded(x, flags):
    if x.dtype != torch.float32 or flags.fp32_precision != "tf32":
        return x
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def product(op, *args, **kwargs):
    factors = (rounded(x, torch.backends.cuda.matmul) for x in args[-2:])
    return op(*args[:-2], *factors, **kwargs)


for name in "mm", "bmm", "addmm", "baddbmm":
    kernel(name)(partial(product, getattr(aten, name)))


# Autocast, for one operator.
_others, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def autocast_product(a, b):
    with torch.autocast(a.device.type, enabled=False):
        return a.bfloat16() @ b.bfloat16()


_aten.impl("matmul", autocast_product, "AutocastPrivateUse1")


@kernel("convolution_overrideable")
def convolution(x, weight, *options):
    flags = torch.backends.cudnn.conv
    return aten.convolution(rounded(x, flags), rounded(weight, flags), *options)


@kernel("convolution_backward_overrideable")
def convolution_backward(g, x, weight, *options):
    factors = (rounded(factor, torch.backends.cudnn.conv) for factor in (g, x, weight))
    return aten.convolution_backward(*factors, [g.shape[1]], *options)


# Attention


def attend(q, k, v, bias, *, dropout, causal, scale, seed, lower_right=False):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if bias is None else scores + bias
    if causal:
        rows, columns = scores.shape[-2:]
        seen = torch.ones(rows, columns, dtype=torch.bool).tril(lower_right * (columns - rows))
        scores = scores.masked_fill(~seen, -torch.inf)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
    return scores.softmax(-1) * (draws >= dropout) / (1 - dropout) @ v, scores.logsumexp(-1)


def new_seed(dropout):
    return torch.randint(2**31, ()) if dropout else torch.tensor(0)


@kernel("_scaled_dot_product_efficient_attention")
def efficient(q, k, v, bias, _, dropout=0.0, causal=False, *, scale=None):
    seed = new_seed(dropout)
    return (
        *attend(q, k, v, bias, dropout=dropout, causal=causal, scale=scale, seed=seed),
        seed,
        seed,
    )


@kernel("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(
    g, q, k, v, bias, y, sums, seed, _, dropout, wanted, causal=False, *, scale=None
):
    forward = partial(attend, dropout=dropout, causal=causal, scale=scale, seed=seed)
    return masked(pulled(forward, [q, k, v, bias], [g]), wanted)


@kernel("_scaled_dot_product_cudnn_attention")
def cudnn(q, k, v, bias, _, dropout=0.0, causal=False, debug=False, *, scale=None):
    y, sums, seed, offset = efficient(q, k, v, bias, True, dropout, causal, scale=scale)
    return y, sums, None, None, q.shape[2], k.shape[2], seed, offset, None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(g, q, k, v, y, sums, seed, offset, bias, *options, scale=None):
    forward = partial(attend, dropout=options[-2], causal=options[-1], scale=scale, seed=seed)
    return pulled(forward, [q, k, v, bias], [g])[:3]


# Its causal mask is lined up with the last key: see `CausalBias` in torch.nn.attention.bias.
flash_formula = partial(attend, lower_right=True)


@kernel("_scaled_dot_product_flash_attention")
def flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    seed = new_seed(dropout)
    y, sums = flash_formula(q, k, v, None, dropout=dropout, causal=causal, scale=scale, seed=seed)
    state = seed.repeat(2).to(torch.uint64)
    return y, sums, None, None, q.shape[2], k.shape[2], state, state[0], q.new_empty(0)


@kernel("_scaled_dot_product_flash_attention_backward")
def flash_backward(g, q, k, v, *options, scale=None):
    dropout, causal, state, _ = options[-4:]
    forward = partial(flash_formula, dropout=dropout, causal=causal, scale=scale, seed=state[0])
    return pulled(forward, [q, k, v, None], [g])[:3]


@composite("scaled_dot_product_attention")
def attention(q, k, v, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    if CHOICE.attention == "flash" and mask is None and (q.shape[2] == k.shape[2] or not causal):
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal, scale=scale)[0]
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    which = "cudnn" if CHOICE.attention == "cudnn" else "efficient"
    op = getattr(aten, f"_scaled_dot_product_{which}_attention")
    return op(q, k, v, mask, True, dropout, causal, scale=scale)[0]


# Normalisation


@kernel("cudnn_batch_norm")
def batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    results = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    return *results, torch.empty(0, dtype=torch.uint8)


@kernel("cudnn_batch_norm_backward")
def batch_norm_backward(x, g, weight, mean, variance, saved_mean, saved_scale, eps, reserve):
    statistics = mean, variance, saved_mean, saved_scale
    return aten.native_batch_norm_backward(g, x, weight, *statistics, True, eps, [True] * 3)


@composite("batch_norm")
def choose_batch_norm(x, weight, bias, mean, variance, training, momentum, eps, _):
    op = aten.cudnn_batch_norm if weight is not None else aten.native_batch_norm
    return op(x, weight, bias, mean, variance, training, momentum, eps)[0]


@kernel("_fused_rms_norm")
def rms_norm(x, shape, weight, eps):
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    scale = (x.square().mean(list(range(-len(shape), 0)), True) + eps).rsqrt()
    return x * scale * (1 if weight is None else weight), scale


@kernel("_fused_rms_norm_backward")
def rms_norm_backward(g, x, shape, scale, weight, wanted):
    normal, weighted = x * scale, g if weight is None else g * weight
    along = normal * (weighted * normal).mean(list(range(-len(shape), 0)), True)
    return masked([scale * (weighted - along), (g * normal).sum_to_size(shape)], wanted)


# Recurrent layers

MODES = ["rnn_relu", "rnn_tanh", "lstm", "gru"]


def recur(mode, count, layers, batch_first, both_ways, sizes, x, hidden, memory, *weights):
    state = hidden if memory is None else (hidden, memory)
    options = weights, count >= 4, layers, 0.0, True, both_ways
    layer = getattr(torch, MODES[mode])
    if sizes:
        return layer(x, torch.tensor(sizes), state, *options)
    return layer(x, state, *options, batch_first)


@kernel("_cudnn_rnn")
def rnn(x, weights, count, buffer, hidden, memory, *options):
    mode, _, _, layers, batch_first, dropout, _, both_ways, sizes, _ = options
    assert not dropout
    results = recur(mode, count, layers, batch_first, both_ways, sizes, x, hidden, memory, *weights)
    return *[*results, x.new_empty(0)][:3], torch.empty(0, dtype=torch.uint8), x.new_empty(1)


@kernel("_cudnn_rnn_backward")
def rnn_backward(x, weights, count, buffer, hidden, memory, y, *options):
    *cotangents, mode, _, _, layers, batch_first, _, train, both_ways, sizes, _, _, wanted = options
    if not train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    forward = partial(recur, mode, count, layers, batch_first, both_ways, sizes)
    cotangents[0] = torch.zeros_like(y) if cotangents[0] is None else cotangents[0]
    gradients = pulled(forward, [x, hidden, memory, *weights], cotangents)
    return *gradients[:3], list(gradients[3:]) if wanted[3] else []


def choose_rnn(mode, x, state, weights, biases, layers, dropout, train, both_ways, batch_first):
    hidden, memory = state if MODES[mode] == "lstm" else (state, None)
    count = len(weights) // (layers * (1 + both_ways))
    options = mode, hidden.shape[-1], 0, layers, batch_first, dropout, train, both_ways, [], None
    # cuDNN reads all the weights through the storage of the first.
    buffer = x.new_empty(0).set_(weights[0].untyped_storage(), 0, [weights[0].numel()], [1])
    results = aten._cudnn_rnn(x, weights, count, buffer, hidden, memory, *options)
    return results[: 2 if memory is None else 3]


for mode, name in enumerate(MODES):
    composite(f"{name}.input")(partial(choose_rnn, mode))


def activated(gates):
    admit, forget, candidate, emit = gates.chunk(4, 1)
    return admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()


def lstm_formula(gates, memory):
    admit, forget, candidate, emit = activated(gates)
    memory = forget * memory + admit * candidate
    return emit * memory.tanh(), memory


@kernel("_thnn_fused_lstm_cell")
def lstm_cell(from_input, from_hidden, memory, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    return *lstm_formula(gates, memory), gates


@kernel("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(to_hidden, to_memory, memory, _, gates, has_bias):
    to_gates, to_memory = pulled(lstm_formula, [gates, memory], [to_hidden, to_memory])
    return to_gates, to_memory, to_gates.sum(0) if has_bias and to_gates is not None else None


def gru_formula(from_input, from_hidden, hidden):
    x, h = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return (torch.lerp(candidate, hidden, (x[1] + h[1]).sigmoid()),)


@kernel("_thnn_fused_gru_cell")
def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    inputs = from_input, from_hidden, hidden
    return *gru_formula(*inputs), torch.cat(inputs, 1)


@kernel("_thnn_fused_gru_cell_backward")
def gru_cell_backward(g, workspace, has_bias):
    gradients = pulled(gru_formula, workspace.split(3 * g.shape[1], 1), [g])
    return *gradients, *(x.sum(0) if has_bias and x is not None else None for x in gradients[:2])
