"""Run by `test_distributed.py`: operators on each of two gloo ranks."""

import copy
import sys
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.distributed import fsdp, tensor
from torch.distributed.tensor import parallel
from torch.testing import assert_close

import derivant as dv

RANK = int(sys.argv[1])
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", timedelta(seconds=120), 2, RANK)
GROUP = distributed.group.WORLD
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
model = nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh())
X = torch.randn(5, 7, requires_grad=True)


def with_gradients(y):
    return y, torch.autograd.grad(y.sin().sum(), [X, *model.parameters()], materialize_grads=True)


def dense(x):
    return torch.func.vmap(torch.func.jacrev(model))(x)


for route in None, "stream", "contract", "loop":
    J = dv.jacobian(model, X, batched=True, devices=GROUP)
    assert_close(*map(with_gradients, (J.squared_norm(route=route), dense(X).square().sum((1, 2)))))
    J = dv.jacobian(model, X[0], devices=GROUP)
    assert_close(*map(with_gradients, (J.dense(route=route), dense(X[:1])[0])))
assert "2 devices share the" in repr(J.plan("dense"))
hessians = torch.func.vmap(torch.func.jacrev(torch.func.jacrev(model)))(X)
found = dv.laplacian(model, X, batched=True, devices=GROUP).laplacian
assert_close(*map(with_gradients, (found, torch.einsum("boii->bo", hessians))))
operators = [dv.D(0) * dv.D(1), dv.D(2) ** 2]
found = sum(dv.partials(model, X, operators, batched=True, devices=GROUP))
hessians = torch.func.vmap(torch.func.jacrev(torch.func.jacrev(model)))(X)
assert_close(*map(with_gradients, (found, hessians[..., 0, 1] + hessians[..., 2, 2])))
with torch.inference_mode():
    found = dv.hessian(lambda x: model(x)[0], X[0], devices=GROUP).dense()
assert_close(found, hessians[0, 0])

# Each rank does half of the products.
with torch.no_grad():
    wide, x, flops = (
        nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)),
        torch.ones(8, 64),
        [],
    )
    for devices in None, GROUP:
        J = dv.jacobian(wide, x, batched=True, devices=devices)
        with torch.profiler.profile(with_flops=True) as profile:
            J.squared_norm(route="stream")
        flops.append(sum(event.flops for event in profile.events()))
    assert 0.45 * flops[0] < flops[1] < 0.55 * flops[0]

# Each rank has samples of its own, and then both share all of them.
for shared in False, True:
    ours, alone = nn.parallel.DistributedDataParallel(copy.deepcopy(model)), copy.deepcopy(model)
    optimiser = torch.optim.SGD([*ours.parameters(), *alone.parameters()], 0.1)
    for step in range(3):
        x = torch.randn(6, 7)
        mine = {"x": x, "devices": GROUP} if shared else {"x": x[3 * RANK : 3 * RANK + 3]}
        for J in dv.jacobian(ours, batched=True, **mine), dv.jacobian(alone, x, batched=True):
            (J.value.square().mean() + J.squared_norm().mean()).backward()
        for f, options in (ours, mine), (alone, {"x": x}):
            sum(
                dv.partials(f, operators=operators, batched=True, **options)
            ).sin().mean().backward()
        optimiser.step(), optimiser.zero_grad()
        assert_close([*ours.parameters()], [*alone.parameters()], msg=f"at step {step}")

# The wrapper as x: each rank has the rows of its own samples, and a penalty's gradient is averaged.
ours, alone = nn.parallel.DistributedDataParallel(copy.deepcopy(model)), copy.deepcopy(model)
for x in torch.randn(3, 6, 7):
    rows = slice(3 * RANK, 3 * RANK + 3)
    mine, every = (
        dv.jacobian(lambda m, x=inputs: m(x).sum(1), module).squared_norm(per="output")
        for module, inputs in ((ours, x[rows]), (alone, x))
    )
    assert_close(mine, every[rows])
    mine.mean().backward(), every.mean().backward()
    assert_close(*([p.grad for p in module.parameters()] for module in (ours, alone)))


# A traced loss that calls the wrapper, with buffers, unused weights, and steps that do not sync.
class Partly(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = copy.deepcopy(model), copy.deepcopy(model)
        self.register_buffer("shift", torch.zeros(7))

    def forward(self, x):
        self.shift.lerp_(x.detach().mean(0), 0.5)
        return self.used(x - self.shift.clone())


def penalised(module, x):
    J = dv.jacobian(module, x, batched=True)
    return J.value.square().mean() + J.squared_norm().mean()


wrappers = [
    nn.parallel.DistributedDataParallel(Partly(), find_unused_parameters=True) for _ in "ab"
]
losses = dv.simplify(partial(penalised, wrappers[0])), partial(penalised, wrappers[1])
optimiser = torch.optim.SGD([p for wrapper in wrappers for p in wrapper.parameters()], 0.1)
with warnings.catch_warnings(action="error", category=RuntimeWarning):
    for step in range(5):
        xs = torch.randn(2, 2, 9, 7)[:, RANK, : 3 + step + RANK]
        for wrapper, loss in zip(wrappers, losses, strict=True):
            with wrapper.no_sync():
                loss(xs[0]).backward()
            loss(xs[1]).backward()
        optimiser.step(), optimiser.zero_grad()
        assert_close(*(wrapper.state_dict() for wrapper in wrappers), msg=f"at step {step}")

# A sharded batch stays so.
mesh = tensor.init_device_mesh("cpu", (2,))
spread, whole = tensor.distribute_module(copy.deepcopy(model), mesh), X.detach()[:4]
x = tensor.distribute_tensor(whole, mesh, [tensor.Shard(0)])
found = (
    dv.jacobian(spread, x, batched=True).squared_norm(),
    dv.laplacian(spread, x, batched=True).laplacian,
)
hessians = torch.func.vmap(torch.func.jacrev(torch.func.jacrev(model)))(whole)
wanted = dense(whole).square().sum((1, 2)), torch.einsum("boii->bo", hessians)
for y, z in zip(found, wanted, strict=True):
    assert y.placements == x.placements
    assert_close(y.full_tensor(), z)
    (gradient,) = torch.autograd.grad(y.sum(), spread[0].weight, retain_graph=True)
    assert_close(gradient.full_tensor(), *torch.autograd.grad(z.sum(), model[0].weight))
with pytest.raises(dv.DerivantError, match="evenly sharded batch"):
    dv.jacobian(spread, x)

# PyTorch loses the second derivative of a tensor-parallel layer, and FSDP frees its weights.
styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
even = nn.Sequential(nn.Linear(7, 4), nn.Tanh(), nn.Linear(4, 7))
halves = parallel.parallelize_module(copy.deepcopy(even), mesh, styles)
norms = dv.jacobian(halves, whole, batched=True).squared_norm()
assert_close(norms, torch.func.vmap(torch.func.jacrev(even))(whole).square().sum((1, 2)))
for attempt in norms.sum().backward, lambda: dv.laplacian(halves, whole, batched=True):
    with pytest.raises(dv.DerivantError, match="leaves autograd at `_c10d"):
        attempt()
with pytest.raises(dv.DerivantError, match="as FSDP does"):
    dv.jacobian(fsdp.fully_shard(even, mesh=mesh), whole, batched=True)

for f, x, message in [
    (model, X[: 2 + RANK], r"disagree about x: rank 0 has float64\[2,7\], and rank 1 has"),
    (model, X[RANK], "disagree about the values of x"),
    (lambda x: x[: 2 + RANK], X, r"disagree about f\(x\)"),
    (lambda x: x * (1 + RANK), X, r"disagree about the values of f\(x\)"),
    (model, X[:, : 7 - RANK].long() if RANK else X, "no real floating leaf"),
]:
    with pytest.raises(dv.DerivantError, match=message):
        dv.jacobian(f, x, devices=GROUP)
with pytest.raises(dv.DerivantError if RANK else ZeroDivisionError, match="by zero"):
    dv.laplacian(lambda x: x.sin() * (1 / RANK), X, devices=GROUP)
J = dv.jacobian(model, X, batched=True, devices=GROUP)
with pytest.raises(dv.DerivantError, match="disagree about what to compute"):
    J.trace() if RANK else J.dense()
with pytest.raises(dv.DerivantError, match="differentiated only once"):
    torch.autograd.grad(J.trace().sum(), X, create_graph=True)
distributed.destroy_process_group()
with pytest.raises(dv.DerivantError, match="group is gone"):
    J.trace()
print("passed")
