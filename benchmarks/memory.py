"""What the kernel says of a process's memory."""

import contextlib
import ctypes
import gc
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path


def _bytes_of(field: str, process: Path) -> int:
    (kib,) = re.findall(rf"{field}:\s+(\d+)", (process / "status").read_text())
    return int(kib) * 1024


def trim() -> None:
    """Gives the kernel back what this process no longer uses."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def resident() -> int:
    return _bytes_of("VmRSS", Path("/proc/self"))


def peak_of(work: Callable[[], object], other_pid: int | None = None) -> int:
    """How far the resident memory of this process rose during `work`, plus that of the other."""
    trim()
    processes = [Path(f"/proc/{pid}") for pid in ("self", other_pid) if pid]
    for process in processes:
        (process / "clear_refs").write_text("5")  # Resets the peak.
    before = sum(_bytes_of("VmRSS", process) for process in processes)
    work()
    return sum(_bytes_of("VmHWM", process) for process in processes) - before


def held_by(*pids: int) -> int:
    """The processes' own pages, and once each, those of the shared memory that they have open."""
    own, shared = 0, {}
    for process in (Path(f"/proc/{pid}") for pid in pids):
        own += _bytes_of("RssAnon", process)
        for descriptor in (process / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(descriptor).startswith("/memfd:"):
                    found = descriptor.stat()
                    shared[found.st_ino] = found.st_blocks * 512
    return own + sum(shared.values())


def most_held_by(work: Callable[[], object], *pids: int) -> int:
    """The highest `held_by` during `work`, which is sampled every few milliseconds."""
    samples, done = [held_by(*pids)], threading.Event()

    def sample() -> None:
        while not done.wait(0.004):
            samples.append(held_by(*pids))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return max(*samples, held_by(*pids))
