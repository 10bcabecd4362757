"""How the daemon's time and memory grow, and what it costs when idle. Figures are raw."""

import contextlib
import re
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch

from daemon import start_daemon
from measure import timed, track

_PUSHES = 5
_IDLE_SECONDS = 5
# Models, the tensors of each, and the weights of a tensor. Each case has ten times one of them.
_CASES = {
    "weights": ((1, 160, 160_000), (1, 160, 1_600_000)),
    "tensors": ((1, 2_000, 256), (1, 20_000, 256)),
    "models": ((2, 160, 16_000), (20, 160, 16_000)),
}


def _run(threads: int, models: int, tensors: int, size: int) -> float:
    """The seconds to register, push and apply."""
    sources = [{f"w{i}": torch.ones(size) for i in range(tensors)} for _ in range(models)]
    with start_daemon(threads) as daemon, contextlib.ExitStack() as stack:

        def work() -> None:
            trackers = [
                stack.enter_context(track(daemon, source, name=str(i)))
                for i, source in enumerate(sources)
            ]
            for _ in range(_PUSHES):
                for tracker in trackers:
                    tracker.push()
                    tracker.wait()

        seconds = timed(work)
        if [model.applied for model in daemon.client.stats()] != [_PUSHES] * models:
            raise AssertionError("a push was not applied")
    return seconds


def tenfold(threads: int) -> dict[str, list[list[float]]]:
    """For each case, the seconds of the small runs and of the large ones."""
    found = {}
    for case, sizes in _CASES.items():
        turns = [[_run(threads, *size) for size in sizes] for _ in range(3)]
        found[case] = [list(runs) for runs in zip(*turns, strict=True)]
    return found


def memory(
    threads: int, size: int, transport: Literal["shm", "stream"], readers: int
) -> dict[str, Any]:
    """The daemon's memory above its idle base, and the buffers that the docs say it has."""
    source, held = {f"w{i}": torch.ones(size) for i in range(160)}, []
    with start_daemon(threads) as daemon:
        base = daemon.memory()
        with track(daemon, source, transport) as tracker:
            for step in range(readers + 3):
                tracker.push()
                if step < readers:
                    tracker.wait()
                    held.append(daemon.client.snapshot(tracker.name))
            tracker.wait()
            used = daemon.memory() - base
    case = {"weights": 160 * size, "transport": transport, "readers": readers}
    buffers = 1 if transport == "shm" else 2
    return case | {"used": used, "stated": (buffers + readers) * 4 * 160 * size}


def denormals(threads: int) -> list[list[float]]:
    """The update's seconds with ordinary values, and with denormal ones."""
    sizes, weights = (1.0, 1e-39), torch.zeros(1 << 25)
    seconds: list[list[float]] = [[], []]
    with start_daemon(threads) as daemon, contextlib.ExitStack() as stack:
        trackers = [stack.enter_context(track(daemon, {"w": weights}, name=n)) for n in "ab"]
        for step in range(2 + 3 * _PUSHES):
            for size, tracker, updates in zip(sizes, trackers, seconds, strict=True):
                weights.fill_(size * (1 + step % 2))
                tracker.push()
                tracker.wait()
                updates.append(daemon.client.stats(tracker.name).last_update_seconds)
    return [updates[2:] for updates in seconds]


def _wake_ups(pid: int) -> Counter[str]:
    """By the name of the thread."""
    counts: Counter[str] = Counter()
    for task in Path(f"/proc/{pid}/task").iterdir():
        switches = re.findall(r"ctxt_switches:\s+(\d+)", (task / "status").read_text())
        counts[(task / "comm").read_text().strip()] += sum(map(int, switches))
    return counts


def idle(threads: int) -> dict[str, Any]:
    """With a state folder, and a model whose run is over."""
    starts = []
    for _ in range(5):
        with contextlib.ExitStack() as stack:
            starts.append(timed(lambda: stack.enter_context(start_daemon(threads))))
    with TemporaryDirectory() as state, start_daemon(threads, Path(state)) as daemon:
        base = daemon.memory()
        with track(daemon, {"w": torch.ones(10)}) as tracker:
            tracker.push()
        time.sleep(2)
        before = _wake_ups(daemon.pid)
        time.sleep(_IDLE_SECONDS)
        wake_ups = _wake_ups(daemon.pid) - before
    return {"start": starts, "memory": base, "wake_ups": wake_ups, "seconds": _IDLE_SECONDS}
