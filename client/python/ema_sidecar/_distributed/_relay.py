"""Gives a teacher's weights to the ranks whose average another rank keeps."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed

from ema_sidecar._distributed import _meeting, _pulse
from ema_sidecar._distributed._board import POLL_SECONDS, Board, Note, checked, to_note
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._distributed._seat import Seat
from ema_sidecar._errors import Mismatch, Unavailable, logger
from ema_sidecar._torch import _loading, _shards
from ema_sidecar._torch._entries import Entry, Source
from ema_sidecar._torch._teacher_weights import TeacherWeights
from ema_sidecar._torch._values import in_memory_order

_WAIT_WITH_NO_TIMEOUT = 30


@dataclass(frozen=True)
class Group:
    leader: int
    process_group: Any = None  # That of the whole job, if it is None.


def _layout_of(entries: list[Entry]) -> list[object]:
    return [(entry.tensor.shape, entry.part) for entry in entries]


class Relay:
    """Broadcasts at the pushes that write to the leader's teacher. Every rank makes the same calls.

    So a follower's teacher is the leader's, whatever the timing, and the daemon makes one cast.
    """

    def __init__(
        self, teacher: TeacherWeights, model: Source, group: Group, every: int, lag: int, note: Note
    ) -> None:
        """`note` is the leader's, from `Teachers.describe`."""
        self._teacher, self._group, self._every, self._lag = teacher, group, every, lag
        self._moving, self._frozen_names = set(note["moving"]), note["frozen"]
        sources = {entry.name: entry.original for entry in _shards.local_entries(model)}
        self._layout = _layout_of(teacher.own_entries())
        self._frozen = {own: sources[name] for own, name in note["frozen"].items()}

    def note(self) -> Note:
        """As the leader would give it now."""
        return {"moving": sorted(self._moving), "frozen": self._frozen_names}

    def send_all(self) -> None:
        self._send(self._moving | self._frozen.keys())

    def after_push(self, before: int, step: int) -> None:
        """Of the tracker's steps. They are equal if the push was not accepted."""
        for name in [name for name, source in self._frozen.items() if source.requires_grad]:
            self._moving.add(name)
            del self._frozen[name]
        # The first push after a resume may go back.
        earlier = before if before <= step else step - 1
        if (earlier - self._lag) // self._every != (step - self._lag) // self._every:
            self._send(self._moving)

    def _send(self, names: Collection[str]) -> None:
        entries = self._teacher.own_entries()
        if (
            _layout_of(entries) != self._layout
        ):  # The leader has refused its push, and will not send.
            raise Mismatch("the teacher was sharded or resized after teach(); call that afterwards")
        entries = [entry for entry in entries if entry.name in names and entry.tensor.numel()]
        leader, group = self._group.leader, self._group.process_group
        follows = distributed.get_rank() != leader
        for tensor in {id(entry.tensor): entry.tensor for entry in entries}.values():
            # Past autograd, and as bytes, since no backend knows every dtype.
            with torch._C._InferenceMode(tensor.is_inference()):
                own = in_memory_order(tensor.detach())
            is_direct = own.is_contiguous() and not (own.is_inference() or own.is_conj())
            with torch._C._InferenceMode(False):
                dense = own if is_direct else own.resolve_conj().contiguous().clone()
                flat = dense.as_strided((dense.numel(),), (1,))
                distributed.broadcast(flat.view(torch.uint8), leader, group)
            if follows and not is_direct:
                _loading.overwrite(own, dense)
        if follows:
            self._teacher.pass_on(entries)
            torch.clear_autocast_cache()


def meet(
    seat: Seat | None, ranks: Ranks, prepare: Callable[[], Note], teach: Callable[[], Note]
) -> tuple[Group | None, Note]:
    """Has a seat's leader call `teach`. Returns its note, and the group if it has followers.

    No leader of replicas knows its followers, so it waits for every rank, up to the timeout.

    Args:
        prepare: Every rank calls it first. It says what the ranks of a seat must agree on.
    """
    everyone, rank = distributed.get_world_size(), distributed.get_rank()
    if seat is not None and seat.all_boards:  # A shard that stayed away would never be taught.
        ranks = ranks.watched(seat.timeout)
        settings = ranks.each(prepare)[rank]
        if len(seat.all_boards) == everyone:
            return None, ranks.each(teach)[rank]
        prepare = settings.copy
    board = Board.of("teachers")
    place = None if seat is None else [seat.leader, seat.shard_name]
    try:
        _meeting.arrive(board, {"place": place, "settings": prepare()})
    except Exception as error:
        _meeting.arrive(board, {"place": place, **to_note(error)})
        raise
    if seat is None:
        return None, teach()
    title = f"taught-by-{seat.leader}"
    if seat.leads:
        try:
            with _pulse.working(seat.timeout):
                members = _members(board, seat, place)
                outcome: Note = {"members": members, "note": teach()}
        except BaseException as error:
            board.post(title, to_note(error))
            raise
        board.post(title, outcome)
    else:
        outcome = checked(_pulse.Watch(seat.timeout).read(board, title, seat.leader) or {})
    if rank not in (members := outcome.get("members", ())):
        raise Unavailable(
            f'model "{seat.name}": rank {seat.leader} keeps its average, and did not call teach() '
            f"within {seat.timeout:g} s (timeout) of this rank. Every rank with a tracker must; if "
            "they do, put a barrier before it"
        )
    if len(members) == 1:
        return None, outcome["note"]
    if len(members) == everyone:
        return Group(seat.leader), outcome["note"]
    own = distributed.new_group(members, use_local_synchronization=True)
    return Group(seat.leader, own), outcome["note"]


def _members(board: Board, seat: Seat, place: object) -> list[int]:
    everyone = distributed.get_world_size()
    seconds = seat.timeout if math.isfinite(seat.timeout) else _WAIT_WITH_NO_TIMEOUT
    deadline = time.monotonic() + seconds
    while board.add("came", 0) < everyone and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    notes = [board.read(f"rank-{rank}", 0) for rank in range(everyone)]
    if absent := [rank for rank, note in enumerate(notes) if note is None]:
        board.give_up()
        logger.warning(
            'model "%s": teach() has waited %g s (timeout) for rank %d, and goes on without it',
            *(seat.name, seconds, absent[0]),
        )
    members = [rank for rank, note in enumerate(notes) if note and note["place"] == place]
    for rank in members:
        for key, value in checked(notes[rank])["settings"].items():
            if value != notes[seat.leader]["settings"][key]:
                raise Mismatch(
                    f'model "{seat.name}": ranks {seat.leader} and {rank} have the same weights, '
                    f"but have given teach() a different {key}"
                )
    return members
