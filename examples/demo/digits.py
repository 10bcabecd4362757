"""The demo's data and network, which its trainer and its evaluator share."""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import nn

MODEL_NAME = "digits"
HELD_OUT = 400


@dataclass
class Split:
    images: torch.Tensor
    labels: torch.Tensor


def load(device: str = "cpu") -> tuple[Split, Split]:
    """Returns the training and the held-out part of scikit-learn's 1,797 handwritten digits."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device).unsqueeze(1) / 16
    labels = torch.tensor(digits.target, device=device)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out, train = order[:HELD_OUT], order[HELD_OUT:]
    return Split(images[train], labels[train]), Split(images[held_out], labels[held_out])


def network() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *block(1, 32),
        *block(32, 64),
        nn.MaxPool2d(2),
        *block(64, 128),
        nn.Flatten(),
        nn.Linear(128 * 4 * 4, 512),
        nn.ReLU(),
        nn.Linear(512, 10),
    )


@torch.no_grad()
def score(model: nn.Module, data: Split, step: int) -> dict[str, float]:
    was_training = model.training
    logits = model.eval()(data.images)
    model.train(was_training)
    return {
        "step": step,
        "loss": nn.functional.cross_entropy(logits, data.labels).item(),
        "accuracy": (logits.argmax(1) == data.labels).float().mean().item(),
    }
