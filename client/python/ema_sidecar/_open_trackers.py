"""The trackers that are open in this process."""

from __future__ import annotations

import atexit
import logging
import os
from typing import TYPE_CHECKING

from ema_sidecar._errors import Error

if TYPE_CHECKING:
    import torch

    from ema_sidecar._tracker import Tracker

# By address and model name. A tracker stays open until it is closed, referenced or not, so that
# the end of a run never depends on the garbage collector.
by_name: dict[tuple[str, str], Tracker] = {}


def end_loans(tensors: list[torch.Tensor]) -> None:
    """Call it before writing to `tensors`."""
    for tracker in list(by_name.values()):
        tracker._end_loan_of(tensors)


def _at_exit() -> None:
    for tracker in list(by_name.values()):
        try:
            tracker._prepare_for_exit()
        except Error as error:
            logging.getLogger("ema_sidecar").error("%s", error)


def _in_forked_child() -> None:
    while by_name:
        by_name.popitem()[1]._disown()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_in_forked_child)
