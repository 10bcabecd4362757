"""Measures what a checkpoint costs the trainer, and how fast the daemon restores one."""

import argparse
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import torch

import ema_sidecar as es
import measure
from daemon import Daemon, start_daemon
from files import SOURCES, in_turns, plain_read
from tables import Row, conditions, judged, parse, row, table, times
from workloads import WORKLOADS, Workload

NAME = "benchmark"
RESTORES = 5


def waits(daemon: Daemon, training: measure.Training, steps: int) -> tuple[list[float], ...]:
    """Takes turns between usual steps and steps during which checkpoints are written.

    Returns the trainer's waits in both, and the checkpoints' own times.
    """
    optimizer, client = training.optimizer, daemon.client
    oracle = measure.Oracle(training.model)
    usual: list[float] = []
    disturbed: list[float] = []
    writes: list[float] = []
    schedule = es.Constant(measure.DECAY)
    with (
        es.Tracker(training.model, name=NAME, schedule=schedule, address=client.address) as tracker,
        measure.fence_timer(optimizer, lambda: tracker.attach(optimizer)) as fence,
        ThreadPoolExecutor(1) as asker,
    ):

        def step() -> float:
            """A push, and the fence that ends its loan."""
            pushed = measure.timed(tracker.push)
            training.step()
            fenced = fence()
            oracle.update()
            return pushed + fenced

        training.step()
        oracle.update()
        for _ in range(measure.WARM_UP_STEPS):
            step()
        client.checkpoint(NAME)  # Or the first would come by itself, among the usual steps.
        while len(disturbed) < steps:
            step()  # The daemon frees the checkpoint's buffer.
            usual.append(step())
            # The push comes while the file is written, and so does some or all of the step.
            request = asker.submit(client.checkpoint, NAME)
            while not request.done() and not client.stats(NAME).reader_bytes:
                pass
            while not request.done():
                disturbed.append(step())
            request.result()
            writes.append(client.stats(NAME).last_checkpoint_seconds)
            while len(usual) < len(disturbed):
                usual.append(step())
        tracker.push()
        oracle.check(daemon, tracker)
        if client.stats(NAME).capture != "lend":
            raise AssertionError("the weights were not lent")
    return usual, disturbed, writes


def restore(
    state: Path, threads: int, model: torch.nn.Module, expected: dict[str, torch.Tensor]
) -> float:
    """As for a trainer that resumes."""
    with start_daemon(threads, state) as daemon:
        schedule, address = es.Constant(measure.DECAY), daemon.client.address
        with es.Tracker(
            model, name=NAME, schedule=schedule, address=address, if_exists="resume"
        ) as tracker:
            torch.testing.assert_close(tracker.snapshot().state_dict(), expected, rtol=0, atol=0)
    (seconds,) = re.findall(r"event=restored .* seconds=(\S+)", (state / "emad.log").read_text())
    return float(seconds)


def rows(workload: Workload, steps: int, threads: int, state: Path) -> Iterator[Row]:
    training = measure.Training(workload)
    with start_daemon(threads, state) as daemon:
        usual, disturbed, writes = waits(daemon, training, steps)
        expected = daemon.client.snapshot(NAME).state_dict()
    ratio, more = median(disturbed) / median(usual), median(disturbed) - median(usual)
    yield (
        "trainer's wait during a checkpoint",
        times(disturbed),
        f"its usual wait, {times(usual)}",
        judged(
            f"{ratio:.2f}, {more * 1e3:+.2f} ms",
            "at most 1.1, or 0.1 ms more",
            ratio <= 1.1 or more <= 1e-4,
        ),
    )
    yield "a checkpoint, beside training", times(writes), "", ""

    files = list(max(state.glob("models/*/*-step-*")).glob("*.safetensors"))
    size = sum(path.stat().st_size for path in files)
    restoring = files, partial(restore, state, threads, training.model, expected)
    for source, cached in SOURCES:
        # From the cache, a read that keeps nothing would measure no more than the CPU's own cache.
        reading = plain_read(files, into_new_memory=cached)
        reads, restores = in_turns(RESTORES, cached, reading, restoring)
        ratio = median(reads) / median(restores)
        yield (
            f"restore from {source}",
            f"{times(restores)}, {size / median(restores) / 1e9:.2f} GB/s",
            f"reading the file{' into new memory' if cached else ''}, {times(reads)}",
            judged(f"{ratio:.0%}", "at least 80%", ratio >= 0.8),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=WORKLOADS, action="append", help="default: two")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk that is to be measured")
    arguments = parse(parser)
    print(f"{conditions(arguments)} Restores are medians of {RESTORES}.")
    for key in arguments.model or ("gpt2", "resnet50"):
        print("\n" + table([WORKLOADS[key].name, "sidecar", "baseline", "ratio"]))
        with tempfile.TemporaryDirectory(dir=arguments.folder) as state:
            for cells in rows(WORKLOADS[key], arguments.steps, arguments.threads, Path(state)):
                print(row(cells), flush=True)


if __name__ == "__main__":
    main()
