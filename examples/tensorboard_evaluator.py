"""A trainer and an evaluator, in two processes, that log to TensorBoard side by side.

Run each role in a terminal of its own, and then `tensorboard --logdir runs`. The daemon may be
restarted at any time: both go on.
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import ema_sidecar as es

NAME = "digits-tensorboard"
HELD_OUT = 400


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))


@torch.no_grad()
def held_out_loss(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return nn.functional.cross_entropy(model(images[:HELD_OUT]), labels[:HELD_OUT]).item()


def train(images: Tensor, labels: Tensor, logs: Path, steps: int, every: int) -> None:
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = {"classic": es.Ramp(0.999), **es.PostHoc(archive_every=500)}
    with (
        SummaryWriter(logs / "weights", flush_secs=2) as log,
        es.Tracker(
            model, name=NAME, schedule=schedule, optimizer=optimizer, if_exists="replace_ended"
        ) as tracker,
    ):
        for step in range(1, steps + 1):
            batch = torch.randint(HELD_OUT, len(labels), (16,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            tracker.push()
            if step % every == 0:
                log.add_scalar("held-out loss", held_out_loss(model, images, labels), step)


def evaluate(images: Tensor, labels: Tensor, logs: Path, every: int) -> None:
    model, client = network(), es.Client()
    writers: dict[str, SummaryWriter] = {}
    # The watch, and a snapshot with min_step, both wait for a daemon that is away.
    for newest in client.watch(NAME, every=every, ignore_finished=True):
        newest.close()
        for track in "classic", "0.05", "0.1":
            with client.snapshot(NAME, track, min_step=0, timeout=None) as snapshot:
                snapshot.load_into(model)
            if track not in writers:
                writers[track] = SummaryWriter(logs / f"average {track}", flush_secs=2)
            loss = held_out_loss(model, images, labels)
            writers[track].add_scalar("held-out loss", loss, snapshot.step)
            print(f"step {snapshot.step}, track {track}: {loss:.4f}", flush=True)
    for writer in writers.values():
        writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["train", "evaluate"])
    parser.add_argument("--logdir", type=Path, default=Path("runs"))
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--every", type=int, default=200, help="steps between two scores")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.data, dtype=torch.float32)[order] / 16
    labels = torch.tensor(digits.target)[order]
    if arguments.role == "train":
        train(images, labels, arguments.logdir, arguments.steps, arguments.every)
    else:
        evaluate(images, labels, arguments.logdir, arguments.every)


if __name__ == "__main__":
    main()
