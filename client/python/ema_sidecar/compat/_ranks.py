"""Lets the ranks of a job that hold the same weights share one model on each machine.

They agree through the job's key-value store, so no rank waits for one that never asks.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import logging
import os
import socket
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import distributed

from ema_sidecar import _client
from ema_sidecar._errors import Error, NotFound, Unavailable
from ema_sidecar._snapshot import Snapshot
from ema_sidecar.compat._samples import sample

_logger = logging.getLogger("ema_sidecar")
_LOCAL_RANK = "LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"
_POLL_SECONDS = 0.005
_LONGEST_WAIT_FOR_A_LEADER = 30
# How often this process has asked about each description. Equal ones pair up in their order.
_asked: collections.Counter[str] = collections.Counter()


def is_one_of_several() -> bool:
    initialized = distributed.is_available() and distributed.is_initialized()
    return initialized and distributed.get_world_size() > 1


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _local_rank() -> int:
    known = (os.environ[variable] for variable in _LOCAL_RANK if variable in os.environ)
    return int(next(known, distributed.get_rank()))


def _arrives(store: Any, key: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (found := store.check([key])) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return bool(found)


@contextlib.contextmanager
def find_leader(
    client: _client.Client, name: str, description: object, weights: Iterable[torch.Tensor]
) -> Iterator[str | None]:
    """Yields the name of another rank's model of the same weights, once that is registered.

    With None, the caller registers `name` within the block, and others may follow that.
    """
    store = distributed.distributed_c10d._get_default_store()
    is_local = client.address.startswith(("unix:", "localhost:", "127.", "[::1]"))
    machine = socket.gethostname() if is_local else ""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    topic = _digest(machine, client.address, attempt, description)
    _asked[topic] += 1
    key = f"ema-sidecar/{topic}/{_asked[topic]}"
    values = _digest([sample(tensor).tolist() for tensor in weights])
    claim = f"{distributed.get_rank()} {values} {name}"

    # The first rank of a machine leads if it asks at all, since its initial values and buffers are
    # the ones that scripts save.
    if (_local_rank() if is_local else distributed.get_rank()) != 0:
        _arrives(store, key, min(client._timeout, _LONGEST_WAIT_FOR_A_LEADER))
    winner = store.compare_set(key, "", claim).decode()
    if winner == claim:
        outcome = "failed"
        try:
            yield None
            outcome = "registered"
        finally:
            store.set(f"{key}/outcome", outcome)
        return
    rank, their_values, their_name = winner.split(" ", 2)
    if their_values != values:
        _logger.info('model "%s": rank %s has other weights, so this rank has its own', name, rank)
        yield None
        return
    _arrives(store, f"{key}/outcome", float("inf"))
    if store.get(f"{key}/outcome") != b"registered":
        raise Error(f'model "{their_name}": rank {rank} could not register it; see its error')
    yield their_name


class Follower:
    """Reads the model that another rank pushes, and keeps it from being deleted meanwhile."""

    def __init__(self, client: _client.Client, name: str, every: int) -> None:
        self.name = name
        self._client = client
        self._every = every
        self._hold = client._native.hold(name)

    def snapshot(self, step: int) -> Snapshot:
        """Waits until the leader's push of `step` has been applied, or left out."""
        seen, since = None, time.monotonic()
        while True:
            try:
                stats = self._client.stats(self.name)
                left_out = max(stats.rejected + stats.revoked - stats.skipped, 0)
                turns = stats.step // self._every + left_out
                if turns >= step // self._every:
                    # A hold does not outlast its daemon.
                    self._hold = self._client._native.hold(self.name)
                    snapshot = self._client.snapshot(self.name)
                    if snapshot.step >= stats.step:
                        return snapshot
                if turns != seen:
                    seen, since = turns, time.monotonic()
                problem = f"the rank that pushes has stayed at step {stats.step}"
            except (NotFound, Unavailable) as error:  # Until the leader has a new daemon.
                problem = str(error)
            if time.monotonic() - since > self._client._timeout:
                raise Unavailable(
                    f'model "{self.name}": this rank waited for step {step}, but {problem}; '
                    "every rank must update its average alike"
                )
            time.sleep(_POLL_SECONDS)
