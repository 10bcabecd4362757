"""Lets the ranks of a job agree on who pushes what.

They go through the job's key-value store, which unlike a collective needs no device, can time out,
and can be used by some of the ranks alone.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import os
import socket
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed

from ema_sidecar import _errors, _native
from ema_sidecar._client import Client
from ema_sidecar._torch._entries import is_replicated, why_unreadable
from ema_sidecar._torch._values import sample
from ema_sidecar._torch._weights import Weights

POLL_SECONDS = 0.005
_LOCAL_RANK = "LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"
_LONGEST_WAIT_FOR_A_LEADER = 30
# Ranks can be minutes apart while they load their weights, so they wait this many timeouts.
_TIMEOUTS_FOR_SHARDS = 10
# How often this process has met on each topic. Meetings on one topic pair up in their order.
_met: collections.Counter[str] = collections.Counter()


def is_one_of_several() -> bool:
    initialized = distributed.is_available() and distributed.is_initialized()
    return initialized and distributed.get_world_size() > 1


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _is_local(client: Client) -> bool:
    return client.address.startswith(("unix:", "localhost:", "127.", "[::1]"))


def _machine_of(client: Client) -> str:
    return socket.gethostname() if _is_local(client) else ""


def _daemon_of(client: Client) -> str:
    """The same for the ranks that have the same daemon."""
    return _digest(_machine_of(client), client.address)


class Board:
    """Where some ranks leave each other notes, which are JSON."""

    def __init__(self, key: str) -> None:
        self._store = distributed.distributed_c10d._get_default_store()
        self._key = key

    @classmethod
    def of(cls, *topic: object) -> Board:
        digest = _digest(os.environ.get("TORCHELASTIC_RESTART_COUNT"), topic)
        _met[digest] += 1
        return cls(f"ema-sidecar/{digest}/{_met[digest]}")

    def within(self, *topic: object) -> Board:
        return Board(f"{self._key}/{_digest(topic)}")

    def post(self, title: str, note: object) -> None:
        # The store ends with the job's first rank, and then nobody is waiting.
        with contextlib.suppress(distributed.DistError):
            self._store.set(f"{self._key}/{title}", json.dumps(note))

    def post_first(self, title: str, note: object) -> Any:
        """Returns the note that came first."""
        return json.loads(self._store.compare_set(f"{self._key}/{title}", "", json.dumps(note)))

    def read(self, title: str, seconds: float) -> Any:
        """Returns None if no such note comes in time."""
        key, deadline = f"{self._key}/{title}", time.monotonic() + seconds
        while not self._store.check([key]):
            if time.monotonic() >= deadline:
                return None
            time.sleep(POLL_SECONDS)
        return json.loads(self._store.get(key))


def to_note(error: BaseException) -> dict[str, str]:
    kind = type(error).__name__ if isinstance(error, _errors.Error) else "Error"
    return {"error": kind, "message": str(error) or repr(error)}


def check_note(note: dict[str, Any]) -> None:
    """Raises what another rank has met."""
    if "error" in note:
        raise getattr(_errors, note["error"], _errors.Error)(note["message"])


@dataclass(frozen=True)
class Seat:
    """A rank's place in a model. Ranks with the same weights and daemon have one leader."""

    board: Board  # Of those ranks.
    leader: int
    name: str  # Of the model, as the leader has it.
    shard: int = 0
    shards: int = 1
    job_id: str = ""
    all_boards: Sequence[Board] = ()  # Of a sharded model's leaders.

    @property
    def leads(self) -> bool:
        return self.leader == distributed.get_rank()


def take_seat(client: Client, name: str, settings: object, weights: Weights) -> Seat | None:
    """A tracker's seat, or None if this rank has the model to itself."""
    if not is_one_of_several():
        return None
    entries = weights.entries()
    readable = [e for e in entries if not (e.problem or why_unreadable(e.tensor))]
    specs = [entry.spec for entry in readable]
    if any(entry.owner is not None for entry in entries):
        return _seat_among_shards(client, name, settings, specs)
    # Buffers differ between replicas.
    trained = [entry for entry in readable if entry.role == _native.Role.trainable]
    return _seat_among_copies(
        client,
        name,
        topic=name,
        gate="a tracker" if is_replicated(weights.source) else None,
        values=_digest(specs, [sample(entry.tensor).tolist() for entry in trained or readable]),
        settings=repr(settings),
    )


def seat_among_replicas(
    client: Client, name: str, description: object, weights: Iterable[torch.Tensor]
) -> Seat | None:
    """A drop-in's seat, among the ranks whose drop-ins have this description."""
    values = _digest([sample(tensor).tolist() for tensor in weights])
    return _seat_among_copies(client, name, topic=description, gate=description, values=values)


def _seat_among_copies(
    client: Client, name: str, *, topic: object, gate: object, values: str, settings: str = ""
) -> Seat | None:
    """Returns None if the leader has other weights. No rank waits long for one that never asks.

    With a `gate`, the first rank of a machine has the first turn, since its initial values and
    buffers are the ones that scripts save.
    """
    board, rank = Board.of(_daemon_of(client), topic), distributed.get_rank()
    local_ranks = (int(os.environ[key]) for key in _LOCAL_RANK if key in os.environ)
    is_first = (next(local_ranks, rank) if _is_local(client) else rank) == 0
    turns = None if gate is None else Board.of("turns", _machine_of(client), gate)
    if turns is not None and not is_first:
        turns.read("taken", min(client._timeout, _LONGEST_WAIT_FOR_A_LEADER))
    leader = board.post_first(
        "leader", {"rank": rank, "values": values, "name": name, "settings": settings}
    )
    if turns is not None and is_first:
        turns.post("taken", True)
    if leader["values"] != values:
        return None
    _check_settings(name, (rank, settings), (leader["rank"], leader["settings"]))
    return Seat(board, leader["rank"], leader["name"])


def _check_settings(name: str, one: tuple[int, str], other: tuple[int, str]) -> None:
    if one[1] != other[1]:
        raise _errors.Mismatch(
            f'model "{name}": rank {one[0]} has the schedules {one[1]}, and rank {other[0]} has '
            f"{other[1]}"
        )


def _seat_among_shards(
    client: Client, name: str, settings: object, specs: Sequence[_native.Spec]
) -> Seat:
    """Every rank of the job must call it. Each gets the error if the parts do not tile."""
    board, rank = Board.of("shards", name), distributed.get_rank()
    while board.read("plan", 0) is not None:  # That meeting was given up without this rank.
        board = Board.of("shards", name)
    patience = _TIMEOUTS_FOR_SHARDS * client._timeout
    board.post(
        f"rank-{rank}", {"daemon": _daemon_of(client), "settings": repr(settings), "specs": specs}
    )
    if rank == 0:
        try:
            board.post_first("plan", _plan(board, name, repr(settings), patience))
        except BaseException as error:
            board.post("plan", to_note(error))
            raise
    plan = board.read("plan", 2 * patience) or board.post_first("plan", to_note(_absent(name, 0)))
    check_note(plan)
    shard, leader = plan["seats"][rank]
    leaders = [board.within(one) for one in sorted({one for _, one in plan["seats"]})]
    return Seat(board.within(leader), leader, name, shard, plan["shards"], plan["job_id"], leaders)


def _absent(name: str, rank: int) -> _errors.Error:
    return _errors.Unavailable(
        f'model "{name}": it is sharded, so every rank must create its tracker, and rank {rank} '
        "has not"
    )


def _plan(board: Board, name: str, settings: str, patience: float) -> dict[str, Any]:
    shards: dict[str, int] = {}
    leaders: dict[tuple[str, int], int] = {}
    parts: list[Sequence[_native.Spec]] = []
    seats = []
    for rank in range(distributed.get_world_size()):
        if (note := board.read(f"rank-{rank}", patience)) is None:
            raise _absent(name, rank)
        _check_settings(name, (rank, note["settings"]), (0, settings))
        shard = shards.setdefault(_digest(note["specs"]), len(shards))
        if shard == len(parts):
            parts.append(note["specs"])
        seats.append((shard, leaders.setdefault((note["daemon"], shard), rank)))
    try:
        _native.check_tiling(parts)
    except _errors.Error as error:
        raise type(error)(f'model "{name}": {error}') from None
    return {"seats": seats, "shards": len(shards), "job_id": uuid.uuid4().hex[:16]}
