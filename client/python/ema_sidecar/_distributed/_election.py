"""Decides which ranks push, and which follow them."""

from __future__ import annotations

import os
import socket
import uuid
from collections.abc import Sequence

from torch import distributed

from ema_sidecar import _native
from ema_sidecar._client import Client
from ema_sidecar._distributed import _meeting, _pulse
from ema_sidecar._distributed._board import Board, Note, checked, digest, to_note
from ema_sidecar._distributed._seat import Seat
from ema_sidecar._errors import Error, Mismatch, Unavailable

_LOCAL_RANK = "LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"
_LONGEST_WAIT_FOR_A_LEADER = 30


def _is_local(client: Client) -> bool:
    return client.address.startswith(("unix:", "localhost:", "127.", "[::1]"))


def _machine_of(client: Client) -> str:
    return socket.gethostname() if _is_local(client) else ""


def _daemon_of(client: Client) -> str:
    """The same for the ranks that have the same daemon."""
    return digest(_machine_of(client), client.address)


def seat_among_copies(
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
    return Seat(board, leader["rank"], leader["name"], client._timeout)


def _check_settings(name: str, one: tuple[int, str], other: tuple[int, str]) -> None:
    if one[1] != other[1]:
        raise Mismatch(
            f'model "{name}": rank {one[0]} has the schedules {one[1]}, and rank {other[0]} has '
            f"{other[1]}"
        )


def seat_among_shards(
    client: Client, name: str, topic: str | None, settings: str, specs: Sequence[_native.Spec]
) -> Seat:
    """Every rank of the job must call it. Each gets the error if the parts do not tile."""
    board, rank = Board.of("shards", topic), distributed.get_rank()
    timeout, watch = client._timeout, _pulse.Watch(client._timeout)
    _pulse.keep(timeout)
    daemon = _machine_of(client), client.address
    _meeting.arrive(board, {"daemon": daemon, "settings": settings, "specs": specs})
    everyone = distributed.get_world_size()
    if not watch.wait(
        lambda: board.add("came", 0) == everyone or board.has("plan") or None,
        lambda: _meeting.absent_from(board),
    ):
        board.give_up()
        board.post_first("plan", to_note(_absent(name, (*_meeting.absent_from(board), 0)[0])))
    elif rank == 0 and not board.has("plan"):
        try:
            with _pulse.working(timeout):
                board.post_first("plan", _plan(board, name, settings))
        except BaseException as error:
            board.post("plan", to_note(error))
            raise
    plan = _pulse.Watch(timeout).read(board, "plan", 0)
    plan = checked(plan or board.post_first("plan", to_note(_absent(name, 0))))
    shard, leader = plan["seats"][rank]
    leaders = {one: board.within(one) for one in sorted({one for _, one in plan["seats"]})}
    in_reach = all(machine in ("", socket.gethostname()) for machine, _ in plan["daemons"])
    addresses = [address for _, address in plan["daemons"]] if in_reach else []
    place = shard, len(plan["daemons"]), plan["job_id"], leaders, addresses
    return Seat(board.within(leader), leader, plan["name"], timeout, *place)


def _absent(name: str, rank: int) -> Error:
    return Unavailable(
        f'model "{name}": it is sharded, so every rank must create its tracker, and rank {rank} '
        "has not"
    )


def _plan(board: Board, name: str, settings: str) -> Note:
    shards: dict[str, int] = {}
    leaders: dict[tuple[object, int], int] = {}
    parts: list[Sequence[_native.Spec]] = []
    seats, daemons = [], []
    for rank in range(distributed.get_world_size()):
        note = board.read(f"rank-{rank}", 0)
        _check_settings(name, (rank, note["settings"]), (0, settings))
        shard = shards.setdefault(digest(note["specs"]), len(shards))
        if shard == len(parts):
            parts.append(note["specs"])
            daemons.append(note["daemon"])
        seats.append((shard, leaders.setdefault((tuple(note["daemon"]), shard), rank)))
    try:
        _native.check_tiling(parts)
    except Error as error:
        raise type(error)(f'model "{name}": {error}') from None
    return {"name": name, "seats": seats, "daemons": daemons, "job_id": uuid.uuid4().hex[:16]}
