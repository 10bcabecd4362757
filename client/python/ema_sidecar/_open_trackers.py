"""The trackers that are open in this process."""

from __future__ import annotations

import atexit
import os
import threading
from typing import Protocol

import torch

from ema_sidecar._errors import Error, logger


class Tracker(Protocol):
    """What is asked of a `TrackerCore`, by layers below that."""

    def close(self) -> None: ...
    def wait(self) -> None: ...
    def end_loan(self) -> None: ...
    def end_loan_of(self, tensors: list[torch.Tensor]) -> None: ...
    def prepare_for_exit(self) -> None: ...
    def disown(self) -> None: ...


# By address and model name. A tracker stays open until it is closed, referenced or not, so that
# the end of a run never depends on the garbage collector.
by_name: dict[tuple[str, str], Tracker] = {}
# The locks of the trackers that are in a call.
in_call: set[object] = set()
_abandoned: list[Tracker] = []


def abandon(tracker: Tracker, thread: int) -> None:
    """Closes a tracker whose owner is gone, now or at the next `close_abandoned`.

    Closing moves lent weights. The garbage collector may call this at any moment, and they must
    not move under a tracker that has their addresses, or under `thread`, which trains them.
    """
    _abandoned.append(tracker)
    if not in_call and threading.get_ident() == thread:
        close_abandoned()


def close_abandoned() -> None:
    while _abandoned:
        try:
            _abandoned.pop().close()
        except Error as error:
            logger.error("%s", error)


def end_loans(tensors: list[torch.Tensor]) -> None:
    """Call it before writing to `tensors`."""
    for tracker in list(by_name.values()):
        tracker.end_loan_of(tensors)


def end_every_loan() -> None:
    for tracker in list(by_name.values()):
        tracker.end_loan()


def _at_exit() -> None:
    for tracker in list(by_name.values()):
        try:
            tracker.prepare_for_exit()
        except Error as error:
            logger.error("%s", error)


def _in_forked_child() -> None:
    in_call.clear()
    while by_name:
        by_name.popitem()[1].disown()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_in_forked_child)
