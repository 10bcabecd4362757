"""All ranks exchange a note each, as in a collective that a dead rank cannot hold up."""

from __future__ import annotations

import time

from torch import distributed

from ema_sidecar._distributed._board import POLL_SECONDS, Board, Note, checked, to_note
from ema_sidecar._distributed._pulse import Watch
from ema_sidecar._errors import Unavailable

_MOST_NAMED = 4
_LONGEST_FAREWELL_SECONDS = 1


def silence(ranks: list[int], timeout: float) -> Unavailable:
    who = ", ".join(map(str, ranks[:_MOST_NAMED])) + (", ..." if len(ranks) > _MOST_NAMED else "")
    return Unavailable(
        f"{'ranks' if len(ranks) > 1 else 'rank'} {who} did not join this call, and made no "
        f"progress within the timeout of {timeout:g} s. Every rank must make the same calls; if "
        "they do, see that rank's log, or pass a longer timeout"
    )


def arrive(board: Board, note: Note) -> int:
    """Posts this rank's note, and returns how many ranks have come."""
    board.post(f"rank-{distributed.get_rank()}", note)
    return board.add("came", 1)


def absent_from(board: Board) -> list[int]:
    everyone = range(distributed.get_world_size())
    return [rank for rank in everyone if not board.has(f"rank-{rank}")]


def leave(board: Board) -> None:
    """The store may end with the first rank, so that one lets those who came read the outcome."""
    board.add("left", 1)
    deadline = time.monotonic() + _LONGEST_FAREWELL_SECONDS
    while distributed.get_rank() == 0 and board.add("left", 0) < board.add("came", 0):
        if time.monotonic() > deadline:
            return
        time.sleep(POLL_SECONDS)


def meet(note: Note, timeout: float) -> list[Note]:
    """Returns every rank's note, or raises the error that the first such note tells."""
    board, count = Board.of("meeting"), distributed.get_world_size()
    if arrive(board, note) == count:
        notes = [board.read(f"rank-{rank}", 0) for rank in range(count)]
        board.post_first("outcome", {"notes": notes})
    outcome = Watch(timeout).wait(lambda: board.read("outcome", 0), lambda: absent_from(board))
    if outcome is None:
        board.give_up()
        outcome = board.post_first("outcome", to_note(silence(absent_from(board), timeout)))
    leave(board)
    return [checked(one) for one in checked(outcome)["notes"]]
