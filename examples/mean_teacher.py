"""Learns scikit-learn's handwritten digits from a few labels, with a mean teacher.

The student must give a noisy image the classes that the teacher gives another noisy view of it,
whether or not that image has a label. The teacher is the average of the student's weights. This
compares the places where that average can be kept, and prints the error on 400 held-out images.
"""

import argparse
import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import mean, stdev

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

import ema_sidecar as es

HELD_OUT = 400
DECAY = 0.99
RATE = 2e-3
CONSISTENCY = 30  # The weight of the teacher's loss, which rises over the first half of the run.

# Gives the teacher, if there is one, and what follows each optimizer step.
Keeping = Iterator[tuple[nn.Module | None, Callable[[], object]]]
Keeper = Callable[
    [nn.Module, torch.optim.Optimizer],
    contextlib.AbstractContextManager[tuple[nn.Module | None, Callable[[], object]]],
]


@contextlib.contextmanager
def no_teacher(student: nn.Module, optimizer: torch.optim.Optimizer) -> Keeping:
    yield None, lambda: None


@contextlib.contextmanager
def in_trainer(student: nn.Module, optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> Keeping:
    teacher = copy.deepcopy(student).requires_grad_(False).to(dtype)

    def update() -> None:
        for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
            average.lerp_(weight.detach().to(dtype), 1 - DECAY)

    yield teacher, update


@contextlib.contextmanager
def in_sidecar(student: nn.Module, optimizer: torch.optim.Optimizer, lag: int) -> Keeping:
    teacher = copy.deepcopy(student).requires_grad_(False).bfloat16()
    with es.Tracker(student, schedule=es.Constant(DECAY), optimizer=optimizer) as tracker:
        tracker.teach(teacher, lag=lag)
        yield teacher, tracker.push


KEEPERS: dict[str, Keeper] = {
    "none": no_teacher,
    "float32, in the trainer": partial(in_trainer, dtype=torch.float32),
    "bfloat16, in the trainer": partial(in_trainer, dtype=torch.bfloat16),
    "bfloat16, taught with `lag=0`": partial(in_sidecar, lag=0),
    "bfloat16, taught with `lag=1`": partial(in_sidecar, lag=1),
}


def noisy(images: Tensor) -> Tensor:
    """Each is turned, scaled and shifted a little, and gets some noise."""
    warps = torch.eye(2, 3) + torch.randn(len(images), 2, 3) * 0.1
    grid = functional.affine_grid(warps, list(images.shape), align_corners=False)
    warped = functional.grid_sample(images, grid, align_corners=False)
    return warped + 0.1 * torch.randn_like(warped)


@torch.no_grad()
def logits_of(model: nn.Module, images: Tensor) -> Tensor:
    logits: Tensor = model(images.to(next(model.parameters()).dtype))
    return logits.float()


def train(keeper: Keeper, seed: int, labels_a_digit: int, steps: int) -> list[float]:
    """Returns the held-out error of the student, and of the teacher if there is one."""
    digits = load_digits()
    torch.manual_seed(seed)
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images, dtype=torch.float32)[order].unsqueeze(1) / 16
    labels = torch.tensor(digits.target)[order]
    known = [(labels[HELD_OUT:] == digit).nonzero()[:labels_a_digit, 0] for digit in range(10)]
    labelled = HELD_OUT + torch.cat(known)

    layers = nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    student = nn.Sequential(nn.Flatten(), *layers)
    optimizer = torch.optim.Adam(student.parameters(), RATE, fused=True)
    with keeper(student, optimizer) as (teacher, after_step):
        for step in range(steps):
            # All runs of a seed draw the same numbers.
            others = images[torch.randint(HELD_OUT, len(images), (96,))]
            with_labels, one_view, another = noisy(images[labelled]), noisy(others), noisy(others)
            loss = functional.cross_entropy(student(with_labels), labels[labelled])
            if teacher is not None:
                target = logits_of(teacher, another).softmax(1)
                weight = CONSISTENCY * math.exp(-5 * max(1 - 2 * step / steps, 0) ** 2)
                loss = loss + weight * functional.mse_loss(student(one_view).softmax(1), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            after_step()
    answers = (logits_of(one, images[:HELD_OUT]).argmax(1) for one in (student, teacher) if one)
    return [(one != labels[:HELD_OUT]).float().mean().item() for one in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=3, help="for each digit")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    if min(arguments.labels, arguments.steps, arguments.seeds - 1) < 1:
        parser.error("--seeds must be 2 or more, and the other numbers 1 or more")
    torch.set_num_threads(1)
    print("| teacher | student's error | teacher's error | a step |\n|---|---|---|---|")
    for name, keeper in KEEPERS.items():
        began, seeds = time.perf_counter(), range(arguments.seeds)
        runs = [train(keeper, seed, arguments.labels, arguments.steps) for seed in seeds]
        each_step = (time.perf_counter() - began) / len(runs) / arguments.steps
        # The mean over the seeds, with its standard error.
        errors = zip(*runs, strict=True)
        cells = [f"{mean(some):.1%} ± {stdev(some) / len(some) ** 0.5:.1%}" for some in errors]
        student, teacher, *_ = *cells, ""
        print(f"| {name} | {student} | {teacher} | {each_step * 1e3:.1f} ms |", flush=True)


if __name__ == "__main__":
    main()
