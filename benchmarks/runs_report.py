"""Measures what finished runs cost a daemon: its memory, its descriptors, its start and a read."""

import argparse
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch

import ema_sidecar as es
import measure
from daemon import Daemon, start_daemon
from files import SOURCES, in_turns, plain_read
from memory import held_by
from tables import MIB, Row, judged, parse, processor, row, table, times

TENSORS = 256
STARTS = 9
# The daemon trims its heap twice after its last call, two seconds apart.
SETTLING_SECONDS = 6


def train(daemon: Daemon, weights: dict[str, torch.Tensor], run: int) -> None:
    schedule, address = es.Constant(0), daemon.client.address
    with es.Tracker(weights, name=f"run-{run}", schedule=schedule, address=address) as tracker:
        for tensor in weights.values():
            tensor.fill_(run)
        tracker.push()


def check(daemon: Daemon, run: int) -> None:
    for tensor in daemon.client.snapshot(f"run-{run}").state_dict().values():
        if not tensor.eq(run).all():
            raise AssertionError(f"run {run} has another's average")


def footprint(daemon: Daemon) -> tuple[int, int, int]:
    """All its resident memory, the part that is its own, and its descriptors."""
    time.sleep(SETTLING_SECONDS)
    return daemon.memory(), held_by(daemon.pid), len(os.listdir(f"/proc/{daemon.pid}/fd"))


def footprint_rows(when: str, now: tuple[int, ...], idle: tuple[int, ...]) -> Iterator[Row]:
    kinds = "resident memory", "of that, pages that no file backs", "descriptors"
    for kind, ours, base, unit in zip(kinds, now, idle, (MIB, MIB, 1), strict=True):
        cells = (f"{one / unit:.1f} MiB" if unit > 1 else str(one) for one in (ours, base))
        ratio = judged(f"{ours / base:.2f}", "at most 1.1", ours <= 1.1 * base)
        yield f"{kind}, {when}", next(cells), f"an idle daemon's, {next(cells)}", ratio


def start_seconds(threads: int, state: Path) -> float:
    began = time.perf_counter()
    with start_daemon(threads, state):
        return time.perf_counter() - began


def reading_rows(daemon: Daemon, state: Path) -> Iterator[Row]:
    files = list(state.glob("models/run_0-*/*/*.safetensors"))
    snapshot = files, partial(measure.timed, partial(daemon.client.snapshot, "run-0"))
    for source, cached in SOURCES:
        plain, ours = in_turns(STARTS, cached, plain_read(files), snapshot)
        ratio = f"{median(ours) / median(plain):.2f}"
        yield f"a snapshot from {source}", times(ours), f"reading the file, {times(plain)}", ratio


def rows(runs: int, mib: int, threads: int, state: Path, empty: Path) -> Iterator[Row]:
    weights = {f"layers.{i}.weight": torch.zeros(mib * MIB // 4 // TENSORS) for i in range(TENSORS)}
    with start_daemon(threads, state) as daemon:
        daemon.client.models()
        idle = footprint(daemon)
        for run in range(runs):
            train(daemon, weights, run)
        for run in range(0, runs, 10):
            check(daemon, run)
        yield from footprint_rows("after the runs", footprint(daemon), idle)
    starts = [[start_seconds(threads, one) for one in (state, empty)] for _ in range(STARTS)]
    full, bare = zip(*starts, strict=True)
    ratio = median(full) / median(bare)
    verdict = judged(f"{ratio:.2f}", "at most 2", ratio <= 2)
    yield "a start, until it serves", times(full), f"with no runs, {times(bare)}", verdict
    with start_daemon(threads, state) as daemon:
        first, second = (measure.timed(daemon.client.stats) for _ in range(2))
        yield "the first `stats()` of all", f"{first * 1e3:.0f} ms", "", ""
        yield "the next", f"{second * 1e3:.0f} ms", "", ""
        if len(daemon.client.models()) != runs:
            raise AssertionError("a run is missing")
        yield from footprint_rows("in the next daemon", footprint(daemon), idle)
        yield from reading_rows(daemon, state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--mib", type=int, default=64, help="the size of each run's average")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk that is to be measured")
    arguments = parse(parser)
    logging.getLogger("ema_sidecar").setLevel(logging.ERROR)
    print(f"{processor()}, {arguments.threads} threads. Times are medians of {STARTS}.\n")
    print(table([f"{arguments.runs} runs of {arguments.mib} MiB", "sidecar", "baseline", "ratio"]))
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as state,
        tempfile.TemporaryDirectory(dir=arguments.folder) as empty,
    ):
        folders = Path(state), Path(empty)
        for cells in rows(arguments.runs, arguments.mib, arguments.threads, *folders):
            print(row(cells), flush=True)


if __name__ == "__main__":
    main()
