"""Measures the sidecar beside its baselines, and prints each ratio with its target."""

import argparse
import os
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Literal

import torch

import measure
from daemon import start_daemon
from workloads import WORKLOADS, Workload

MIB = 1 << 20
Row = tuple[str, str, str, str, str]


def times(seconds: list[float]) -> str:
    low, middle, high = (value * 1e3 for value in (min(seconds), median(seconds), max(seconds)))
    return f"{middle:.3g} ms ({low:.3g} to {high:.3g})"


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def rows(workload: Workload, steps: int, threads: int) -> Iterator[Row]:
    training = measure.Training(workload)
    in_process, copies = measure.baselines(training, steps)

    with start_daemon(threads) as daemon:
        waits = measure.trainer_waits(daemon, training, steps, lend=True)
    ratio = median(waits) / median(in_process)
    target = verdict(
        f"at most 1/{1 / workload.lending_target:.0f}", ratio <= workload.lending_target
    )
    baseline = f"`_foreach_lerp_`, {times(in_process)}"
    yield "trainer's wait, lending", times(waits), baseline, f"1/{1 / ratio:.1f}", target

    with start_daemon(threads) as daemon:
        waits = measure.trainer_waits(daemon, training, steps, lend=False)
    ratio = median(waits) / median(copies)
    target = verdict("at most 1.2", ratio <= 1.2)
    yield (
        "trainer's wait, copying",
        times(waits),
        f"a copy, {times(copies)}",
        f"{ratio:.2f}",
        target,
    )

    with start_daemon(threads) as daemon:
        updates, bandwidths = measure.updates_and_bandwidths(daemon, training, steps)
    speed = 12 * training.weights / median(updates)
    ratio = speed / median(bandwidths)
    ours = f"{times(updates)}, {speed / 1e9:.1f} GB/s"
    baseline = f"memory, {median(bandwidths) / 1e9:.1f} GB/s"
    yield "daemon's update", ours, baseline, f"{ratio:.0%}", verdict("at least 80%", ratio >= 0.8)

    cases: list[tuple[Literal["shm", "stream"], int]] = [("shm", 0), ("shm", 2), ("stream", 0)]
    for transport, readers in cases:
        with start_daemon(threads) as daemon:
            used, track = measure.memory(daemon, training, transport, readers)
        ratio = used / ((2 + readers) * track)
        yield (
            f"daemon's memory, `{transport}`, {readers} readers",
            f"{used / MIB:.0f} MiB",
            f"{2 + readers} buffers, {(2 + readers) * track / MIB:.0f} MiB",
            f"{ratio:.3f}",
            verdict("at most 1.05", ratio <= 1.05),
        )

    with start_daemon(threads) as daemon:
        taken, cloned = measure.snapshots(daemon, training, steps)
    ratio = median(taken) / median(cloned)
    yield "local snapshot", times(taken), f"a clone, {times(cloned)}", f"1/{1 / ratio:.1f}", "none"


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the flags that the reports of the CPU share, and applies the number of threads."""
    parser.add_argument("--steps", type=int, default=15, help="timed steps for each figure")
    parser.add_argument("--threads", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.threads < 1:
        parser.error("--steps and --threads must be 1 or more")
    torch.set_num_threads(arguments.threads)
    return arguments


def conditions(arguments: argparse.Namespace) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{processor[1] if processor else 'Unknown CPU'}, {arguments.threads} threads, "
        f"torch {torch.__version__}. Medians of {arguments.steps} steps, with the range."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=WORKLOADS, action="append", help="default: all")
    arguments = parse(parser)
    with start_daemon(arguments.threads) as daemon:
        base = daemon.memory() / MIB
    print(f"{conditions(arguments)} The idle daemon's base is {base:.0f} MiB.")
    for key in arguments.model or WORKLOADS:
        print(f"\n| {WORKLOADS[key].name} | sidecar | baseline | ratio | target |")
        print("|---|---|---|---|---|")
        for row in rows(WORKLOADS[key], arguments.steps, arguments.threads):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
