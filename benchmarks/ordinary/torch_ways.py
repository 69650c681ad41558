"""Each quantity in PyTorch: by Derivant, by the plain ways, and by Opacus."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

import derivant as dv
from benchmarks.ordinary.cases import STEPS, Case
from benchmarks.ordinary.torch_models import build
from benchmarks.workloads import Candidates

Penalty = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a batch to its outputs, and each sample's penalty."""
TOLERANCE = 2e-2 if torch.cuda.is_available() else 1e-3
"""A GPU rounds the factors of convolutions to TF32."""


def losses_of(logits: Tensor, labels: Tensor) -> Tensor:
    each = nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
    return each if labels.ndim == 1 else each.view(labels.shape).mean(1)


def wait_for(result: Any) -> None:
    torch.utils._pytree.tree_leaves(result)[0].sum().item()


def flattened(result: Any) -> Any:
    leaves = torch.utils._pytree.tree_leaves(result)
    return torch.cat([leaf.detach().flatten() for leaf in leaves]).cpu().numpy()


class Problem:
    def __init__(self, case: Case) -> None:
        self.quantity = case.quantity
        self.model, self.x, self.labels = build(case.model)
        self.weights = dict(self.model.named_parameters())

    def gradient(self) -> Any:
        loss = losses_of(self.model(self.x), self.labels).sum()
        return torch.autograd.grad(loss, list(self.weights.values()))

    def _operator(self, memory: str | None = None) -> Any:
        if self.quantity in STEPS:
            return dv.jacobian(self.model, self.x, batched=True, memory=memory)
        return dv.jacobian(lambda m: losses_of(m(self.x), self.labels), self.model, memory=memory)

    def ours(self, route: str | None = None, memory: str | None = None) -> Callable[[], Any]:
        def penalty(x: Tensor) -> tuple[Tensor, Tensor]:
            J = self._operator(memory)
            if self.quantity == "probe":
                return J.value, J.estimate("squared_norm", probes=1, seed=0).value
            member = J.trace if self.quantity == "divergence" else J.squared_norm
            return J.value, member(route=route)

        def per_sample() -> Any:
            J = self._operator(memory)
            if self.quantity == "clipped":
                return list(J.clipped_sum(1.0, route=route).value.values())
            if self.quantity == "kernel":
                return J.gram(route=route)
            return J.squared_norm(per="output", route=route)

        return partial(self._step, penalty) if self.quantity in STEPS else per_sample

    def plan(self, memory: str | None = None) -> Any:
        J = self._operator(memory)
        if self.quantity == "norms":
            return J.plan(per="output")
        members = {"divergence": "trace", "clipped": "clipped_sum", "kernel": "gram"}
        return J.plan(members.get(self.quantity, "squared_norm"))

    def plain_ways(self) -> Candidates:
        if self.quantity not in STEPS:
            return {"vmap(grad)": self._by_vmap}
        ways = {"a loop of autograd.grad": self._by_rows, "is_grads_batched": self._by_batched_rows}
        ways = {"one autograd.grad": self._by_probe} if self.quantity == "probe" else ways
        return {name: partial(self._plain_step, way) for name, way in ways.items()}

    def _step(self, penalty: Penalty) -> Any:
        y, each = penalty(self.x)
        loss = (losses_of(y, self.labels) + each).mean()
        return torch.autograd.grad(loss, list(self.weights.values()))

    def _plain_step(self, penalty: Penalty) -> Any:
        # Fused attention and cuDNN's recurrent layers have no second derivative.
        is_recurrent = any(isinstance(m, nn.RNNBase) for m in self.model.modules())
        tf32 = torch.backends.cudnn.allow_tf32
        with (
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.cudnn.flags(enabled=not is_recurrent, allow_tf32=tf32),
        ):
            return self._step(lambda x: penalty(x.detach().requires_grad_()))

    def _by_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y, total = self.model(x), 0
        for i in range(y.shape[1]):
            row = torch.autograd.grad(y[:, i].sum(), x, create_graph=True)[0].flatten(1)
            total = total + (row[:, i] if self.quantity == "divergence" else row.square().sum(1))
        return y, total

    def _by_batched_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = self.model(x)
        units = torch.eye(y.shape[1])[:, None].expand(-1, *y.shape)
        (rows,) = torch.autograd.grad(y, x, units, create_graph=True, is_grads_batched=True)
        if self.quantity == "divergence":
            return y, rows.diagonal(0, 0, 2).sum(1)
        return y, rows.flatten(2).square().sum((0, 2))

    def _by_probe(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = self.model(x)
        (row,) = torch.autograd.grad(y, x, torch.randn_like(y).sign(), create_graph=True)
        return y, row.flatten(1).square().sum(1)

    def _by_vmap(self) -> Any:
        def loss(weights: dict[str, Tensor], x: Tensor, label: Tensor) -> Tensor:
            return losses_of(functional_call(self.model, weights, (x[None],)), label[None])[0]

        weights = {name: weight.detach() for name, weight in self.weights.items()}
        with sdpa_kernel(SDPBackend.MATH):  # fused attention has no rule for `vmap`
            stacked = vmap(grad(loss), (None, 0, 0))(weights, self.x, self.labels)
        return self._reduced(list(stacked.values()))

    def _reduced(self, stacked: list[Tensor]) -> Any:
        rows = [gradients.flatten(1) for gradients in stacked]
        if self.quantity == "kernel":
            return sum(part @ part.T for part in rows)
        squares = sum(torch.linalg.vector_norm(part, dim=1).square() for part in rows)
        if self.quantity == "norms":
            return squares
        scales = squares.rsqrt().clamp(max=1.0)
        return [torch.tensordot(scales, gradients, 1) for gradients in stacked]

    def peers(self) -> Candidates:
        """Opacus: with gradients formed by its hooks, and with ghost clipping."""
        if self.quantity not in ("norms", "clipped"):
            return {}
        from opacus import GradSampleModule
        from opacus.grad_sample import GradSampleModuleFastGradientClipping

        def trained_copy() -> nn.Module:
            copy = deepcopy(self.model).train()  # its hooks run only in training mode
            for module in copy.modules():
                if isinstance(module, nn.Dropout):
                    module.p = 0.0
            return copy

        formed = GradSampleModule(trained_copy(), loss_reduction="sum")

        def by_hooks() -> Any:
            formed.zero_grad(set_to_none=True)
            losses_of(formed(self.x), self.labels).sum().backward()
            return self._reduced([weight.grad_sample for weight in formed.parameters()])

        try:
            ghost = GradSampleModuleFastGradientClipping(trained_copy(), loss_reduction="sum")
        except NotImplementedError:  # it refuses tied weights
            return {"Opacus": by_hooks}

        def by_ghosts() -> Any:
            ghost.zero_grad(set_to_none=True)
            losses = losses_of(ghost(self.x), self.labels)
            losses.sum().backward(retain_graph=self.quantity == "clipped")
            if self.quantity == "norms":
                return ghost.get_norm_sample().square()
            ghost.disable_hooks()
            clipped = (ghost.get_clipping_coef() * losses).sum()
            gradients = torch.autograd.grad(clipped, list(ghost.parameters()))
            ghost.enable_hooks()
            return list(gradients)

        return {"Opacus": by_hooks, "Opacus, ghost clipping": by_ghosts}
