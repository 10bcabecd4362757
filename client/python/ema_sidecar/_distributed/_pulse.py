"""Tells a rank that is slow from one that is dead or stuck.

A rank that is at work raises a count in the job's store. So `timeout` means for ranks what it means
for the daemon: the time without progress, and not the time that the work may take.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from torch import distributed

from ema_sidecar._distributed._board import POLL_SECONDS, Board

_Found = TypeVar("_Found")

# A rank that has never shown a pulse may still be loading its weights, which can take minutes.
_TIMEOUTS_FOR_A_FIRST_PULSE = 10
_BEATS_IN_A_TIMEOUT = 8
_LONGEST_PAUSE_SECONDS = 1


def _pause(timeout: float) -> float:
    return min(timeout / _BEATS_IN_A_TIMEOUT, _LONGEST_PAUSE_SECONDS)


def _count(rank: int, more: int = 0) -> int:
    return Board.lasting("pulses").add(str(rank), more)


class _Pulse:
    def __init__(self) -> None:
        # For each of our own calls that is under way: whether it works, or waits for other ranks.
        self.calls: list[bool] = []
        # Between those, the processor time of the thread that trains stands for its progress.
        self.clock: int | None = None
        self._pause: float = _LONGEST_PAUSE_SECONDS
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._has_ended = False

    def start(self, timeout: float) -> None:
        self.beat()
        if _pause(timeout) < self._pause:
            self._pause = _pause(timeout)
            self._wake.set()
        if self._thread is None and not self._has_ended:
            self._thread = threading.Thread(target=self._run, name="ema-sidecar-pulse", daemon=True)
            self._thread.start()

    def end(self) -> None:
        """A thread that comes back from the store while Python exits would abort the process."""
        if hasattr(sys, "last_value") and distributed.is_available():
            self.beat()  # After an uncaught exception, nobody should wait for its first pulse.
        self._has_ended = True
        self._wake.set()
        if self._thread is not None:
            self._thread.join(_LONGEST_PAUSE_SECONDS)

    def beat(self) -> None:
        try:
            _count(distributed.get_rank(), 1)
        except Exception:  # The job is over, or its store is gone.
            self.clock = None

    def _used(self) -> int | None:
        with contextlib.suppress(OSError):  # The thread has ended.
            return None if (clock := self.clock) is None else time.clock_gettime_ns(clock)
        return None

    def _run(self) -> None:
        used = self._used()
        while not self._has_ended:
            earlier, used = used, self._used()
            if next(iter(self.calls[-1:]), used is not None and used != earlier):
                self.beat()
            self._wake.wait(self._pause)
            self._wake.clear()


_pulse = _Pulse()
atexit.register(_pulse.end)
os.register_at_fork(after_in_child=lambda: _Pulse.__init__(_pulse))


def keep(timeout: float) -> None:
    """From now on this rank has a pulse whenever the calling thread runs."""
    _pulse.clock = time.pthread_getcpuclockid(threading.get_ident())
    _pulse.start(timeout)


def stop() -> None:
    """After a failure, whatever this rank goes on to do is not what the others wait for."""
    _pulse.clock = None
    _pulse.beat()  # Or they would take it for one that is yet to come.


@contextlib.contextmanager
def _call(works: bool) -> Iterator[None]:
    _pulse.calls.append(works)
    try:
        yield
    finally:
        _pulse.calls.pop()


def working(timeout: float) -> contextlib.AbstractContextManager[None]:
    """For work that others wait for, and that has a limit of its own."""
    _pulse.start(timeout)
    return _call(True)


class Watch:
    """Counts the time for which some ranks have had no pulse, from its construction on."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._counts: dict[int, int] = {}
        self._since = time.monotonic()

    def are_silent(self, ranks: Collection[int]) -> bool:
        counts = {rank: _count(rank) for rank in ranks}
        if any(self._counts.get(rank, count) != count for rank, count in counts.items()):
            self._since = time.monotonic()
        self._counts |= counts
        patience = 1 if all(counts.values()) else _TIMEOUTS_FOR_A_FIRST_PULSE
        return time.monotonic() - self._since >= patience * self._timeout

    def wait(
        self, look: Callable[[], _Found | None], awaited: Callable[[], Collection[int]]
    ) -> _Found | None:
        """Returns what `look` finds, or None once none of the `awaited` ranks is at work.

        This rank has no pulse meanwhile, so ranks that wait for each other give up too.
        """
        checked = self._since
        with _call(False):
            while (found := look()) is None:
                if time.monotonic() - checked >= _pause(self._timeout):
                    if self.are_silent(awaited()):
                        return look()
                    checked = time.monotonic()
                time.sleep(POLL_SECONDS)
        return found

    def read(self, board: Board, title: str, rank: int) -> Any:
        """Waits for a note that this rank will post."""
        return self.wait(lambda: board.read(title, 0), lambda: [rank])
