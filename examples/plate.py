"""Bends a clamped square plate, Δ²w = q, with a network, in PyTorch. It takes about a minute.

The load q is the one under which the deflection is sin²(πx) sin²(πy).
"""

import math

import torch
from torch import Tensor, nn

import derivant as dv

BIHARMONIC = (dv.D(0) ** 2 + dv.D(1) ** 2) ** 2


def exact(points: Tensor) -> Tensor:
    return torch.sin(math.pi * points).square().prod(1)


def load(points: Tensor) -> Tensor:
    a, b = torch.cos(2 * math.pi * points).unbind(1)
    return 4 * math.pi**4 * (4 * a * b - a - b)


def solve(steps: int = 3000) -> float:
    """Trains the network, and gives its largest error on a grid."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    ).double()
    points = torch.quasirandom.SobolEngine(2).draw(1024, dtype=torch.float64)

    def deflection(points: Tensor) -> Tensor:
        """It and its slope are zero on the boundary, whatever the weights."""
        return (16 * (points * (1 - points)).prod(1)) ** 2 * network(2 * points - 1)[:, 0]

    @dv.simplify
    def loss(points: Tensor) -> Tensor:
        (bending,) = dv.partials(deflection, points, [BIHARMONIC], batched=True)
        return (bending - load(points)).square().mean()

    def step() -> Tensor:
        optimiser.zero_grad()
        value = loss(points)
        value.backward()
        return value

    print(loss.plan(points))
    optimiser = torch.optim.LBFGS(
        network.parameters(), max_iter=steps, line_search_fn="strong_wolfe"
    )
    optimiser.step(step)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 41, dtype=torch.float64)] * 2)
    with torch.no_grad():
        return float((deflection(grid) - exact(grid)).abs().max())


if __name__ == "__main__":
    error = solve()
    print(f"largest error against sin^2(pi x) sin^2(pi y): {error:.1e}")
    assert error < 1e-4
