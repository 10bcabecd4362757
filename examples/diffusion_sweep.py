"""Trains a small diffusion model once, and then finds the averaging length that samples best.

The data are scikit-learn's 8x8 digits. Quality is the Frechet distance between generated and real
images, in pixel space: lower is better.
"""

import argparse
import math

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import trange

import ema_sidecar as es

NAME = "digits-diffusion"
PIXELS = 64
WIDTH = 256


class Denoiser(nn.Module):
    """Predicts the velocity from an image to its noise, at a time between 0 and 1."""

    def __init__(self) -> None:
        super().__init__()
        self.enter = nn.Linear(PIXELS + 16, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH)
            )
            for _ in range(3)
        )
        self.leave = nn.Linear(WIDTH, PIXELS)

    def forward(self, images: Tensor, times: Tensor) -> Tensor:
        angles = times * torch.arange(1, 9) * math.pi / 2
        hidden = self.enter(torch.cat([images, angles.sin(), angles.cos()], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        velocity: Tensor = self.leave(hidden)
        return velocity


def train(model: Denoiser, data: Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, fused=True)
    schedule = es.PostHoc(sigma_rels=(0.05, 0.10), archive_every=max(steps // 60, 1))
    with es.Tracker(
        model, name=NAME, schedule=schedule, optimizer=optimizer, if_exists="replace_ended"
    ) as tracker:
        for _ in trange(steps, desc="training", unit="step", disable=None):
            images = data[torch.randint(len(data), (128,))]
            noise, times = torch.randn_like(images), torch.rand(len(images), 1)
            loss = (model(images.lerp(noise, times), times) - (noise - images)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            tracker.push()


@torch.no_grad()
def distance(model: Denoiser, data: Tensor, count: int, stages: int = 32) -> float:
    """Every call starts from the same noise, so that only the weights differ."""
    images = torch.randn(count, PIXELS, generator=torch.Generator().manual_seed(0))
    for stage in range(stages, 0, -1):
        images -= model(images, torch.full((count, 1), stage / stages)) / stages
    made, real = images.clamp(-1, 1).double(), data.double()
    first, second = made.T.cov(), real.T.cov()
    overlap = torch.linalg.eigvals(first @ second).real.clamp(min=0).sqrt().sum()
    means = (made.mean(0) - real.mean(0)).square().sum()
    return float(means + first.trace() + second.trace() - 2 * overlap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--samples", type=int, default=4000, help="images for each score")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    data = torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1
    model = Denoiser()
    train(model, data, arguments.steps)
    print(f"with no averaging: {distance(model, data, arguments.samples):.4f}")
    result = es.sweep(
        model,
        lambda averaged: distance(averaged, data, arguments.samples),
        NAME,
        [0.01, 0.02, 0.035, 0.05, 0.075, 0.10, 0.125, 0.15, 0.175, 0.20, 0.225, 0.25],
        save_best="best.safetensors",
    )
    result.plot("sweep.png", "Frechet distance (lower is better)")
    print("wrote sweep.png and best.safetensors")
    print(f"to remove the archive: emactl delete {NAME} --checkpoints")


if __name__ == "__main__":
    main()
