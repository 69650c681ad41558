"""Trains a continuous normalising flow on two moons, with torchdiffeq.

Along a path, the log density falls by the divergence of the velocity. The solver asks for that many
times in each step, so it is traced once.
"""

from math import log, pi

import torch
from sklearn.datasets import make_moons
from torch import Tensor, nn
from torchdiffeq import odeint

import derivant as dv


class Flow(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        layers = nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
        self.net = nn.Sequential(*layers, nn.Linear(width, 2))
        self.dynamics = dv.simplify(self._dynamics)

    def _dynamics(self, t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        points, _ = state

        def velocity(z: Tensor) -> Tensor:
            return self.net(torch.cat([z, t.expand(len(z), 1)], 1))

        J = dv.jacobian(velocity, points, batched=True)
        return J.value, J.trace()

    def log_density(self, x: Tensor) -> Tensor:
        """The flow carries the data to a standard normal, between the times 0 and 1."""
        start, times = (x, x.new_zeros(len(x))), torch.linspace(0, 1, 5)
        paths, changes = odeint(self.dynamics, start, times, method="rk4")
        return changes[-1] - paths[-1].square().sum(1) / 2 - log(2 * pi)


def moons(count: int, seed: int) -> Tensor:
    points, _ = make_moons(count, noise=0.08, random_state=seed)
    return torch.tensor(points, dtype=torch.float32)


def train(steps: int) -> Flow:
    torch.manual_seed(0)
    flow = Flow()
    optimiser = torch.optim.Adam(flow.parameters(), 1e-2)
    for step in range(steps):
        loss = -flow.log_density(moons(256, seed=step)).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 100 == 0:
            print(f"step {step:3}: {loss.item():.3f} nats", flush=True)
    return flow


@torch.no_grad()
def total_mass(flow: Flow) -> float:
    """It is 1 only if the divergence is right."""
    axis = torch.linspace(-5, 5, 201)
    densities = flow.log_density(torch.cartesian_prod(axis, axis)).exp()
    return (densities.sum() * (axis[1] - axis[0]) ** 2).item()


def main(steps: int = 600) -> None:
    flow, unseen = train(steps), moons(2000, seed=steps)
    normal = torch.distributions.MultivariateNormal(unseen.mean(0), unseen.T.cov())
    with torch.no_grad():
        print(f"unseen points: {-flow.log_density(unseen).mean():.3f} nats")
    print(f"the best normal distribution: {-normal.log_prob(unseen).mean():.3f} nats")
    print(f"the density integrates to {total_mass(flow):.3f}")


if __name__ == "__main__":
    main()
