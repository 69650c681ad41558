"""Trains an autoencoder on scikit-learn's digits, with and without a Jacobian penalty.

The penalty is ‖J‖² of the whole network at each image. It makes reconstructions ignore noise.
"""

from functools import partial

import torch
from by_hand import race_steps
from sklearn.datasets import load_digits
from torch import Tensor, nn

import derivant as dv


def penalised_loss(model: nn.Module, penalty: float, batch: Tensor) -> Tensor:
    J = dv.jacobian(model, batch, batched=True)
    # J.value is the network's output, so a step needs one forward pass.
    return ((J.value - batch).square().sum(1) + penalty * J.squared_norm()).mean()


def train(images: Tensor, penalty: float, epochs: int) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64), nn.Sigmoid())
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    loss = dv.simplify(partial(penalised_loss, model, penalty))  # records and plans once
    for _ in range(epochs):
        for batch in images[torch.randperm(len(images))].split(125):
            optimiser.zero_grad()
            loss(batch).backward()
            optimiser.step()
    return model


def main(epochs: int = 25) -> None:
    images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    seen, unseen = images[:1500], images[1500:]
    noisy = unseen + 0.3 * torch.randn(unseen.shape, generator=torch.Generator().manual_seed(0))

    print(f"A 64-256-64 autoencoder, trained on {len(seen):,} digits and tested on {len(unseen)}\n")
    print("penalty   |J|^2   error, clean input   error, noisy input")
    for penalty in 0.0, 0.09:
        model = train(seen, penalty, epochs)
        with torch.no_grad():
            norm = dv.jacobian(model, unseen, batched=True).squared_norm().mean()
            clean, denoised = ((model(x) - unseen).square().sum(1).mean() for x in (unseen, noisy))
        print(f"{penalty:7.2f} {norm:7.1f} {clean:20.2f} {denoised:20.2f}", flush=True)
    print("\nOne training step on 125 digits. Compiling takes up to a minute.\n", flush=True)
    race_steps(partial(penalised_loss, model, penalty), model, seen[:125], penalty)


if __name__ == "__main__":
    main()
