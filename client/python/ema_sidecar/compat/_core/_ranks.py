"""Lets the ranks of a job that hold the same weights share one model on each machine."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator

import torch

from ema_sidecar._client import Client
from ema_sidecar._distributed import _following, _ranks
from ema_sidecar._errors import Error
from ema_sidecar._snapshot import Snapshot

_logger = logging.getLogger("ema_sidecar")


@contextlib.contextmanager
def find_leader(
    client: Client, name: str, description: object, weights: Iterable[torch.Tensor]
) -> Iterator[str | None]:
    """Yields the name of another rank's model of the same weights, once that is registered.

    With None, the caller registers `name` within the block, and others may follow that.
    """
    seat = _ranks.seat_among_replicas(client, name, description, weights)
    if seat is None:
        _logger.info('model "%s": another rank has other weights, so this one has its own', name)
        yield None
    elif seat.leads:
        registered = False
        try:
            yield None
            registered = True
        finally:
            seat.board.post("registered", registered)
    elif seat.board.read("registered", float("inf")):
        yield seat.name
    else:
        raise Error(f'model "{seat.name}": rank {seat.leader} could not register it; see its error')


class Follower:
    """Reads the model that another rank pushes, and keeps it from being deleted meanwhile."""

    def __init__(self, client: Client, name: str, every: int) -> None:
        self.name = name
        self._client = client
        self._every = every
        self._hold = client._native.hold(name)

    def snapshot(self, step: int) -> Snapshot:
        """Waits until the leader's push of `step` has been applied, or left out."""
        native = _following.leaders_snapshot(self._client, self.name, "", step, [self._every])
        self._hold = self._client._native.hold(self.name)  # A hold does not outlast its daemon.
        return Snapshot(native)
