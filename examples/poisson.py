"""Solves Δu = −2π² sin πx sin πy on the unit square with a network, in PyTorch."""

import math

import torch
from torch import Tensor, nn

import derivant as dv


def exact(points: Tensor) -> Tensor:
    return torch.sin(math.pi * points).prod(1)


def solve(steps: int = 300) -> float:
    """Trains the network, and gives its largest error on a grid."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    points = torch.quasirandom.SobolEngine(2).draw(512)

    def u(points: Tensor) -> Tensor:
        """Zero on the boundary, whatever the weights."""
        return 16 * (points * (1 - points)).prod(1) * network(2 * points - 1)[:, 0]

    def loss() -> Tensor:
        optimiser.zero_grad()
        residual = dv.laplacian(u, points, batched=True).laplacian + 2 * math.pi**2 * exact(points)
        mean = residual.square().mean()
        mean.backward()
        return mean

    optimiser = torch.optim.LBFGS(
        network.parameters(), max_iter=steps, line_search_fn="strong_wolfe"
    )
    optimiser.step(loss)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 41)] * 2)
    with torch.no_grad():
        return float((u(grid) - exact(grid)).abs().max())


if __name__ == "__main__":
    error = solve()
    print(f"largest error against sin(pi x) sin(pi y): {error:.1e}")
    assert error < 1e-3
