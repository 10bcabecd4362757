"""A rank's place in a model, and what the leader of that place tells the ranks that follow it."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import distributed

from ema_sidecar import _native
from ema_sidecar._distributed import _meeting, _pulse
from ema_sidecar._distributed._board import Board, Note, checked, to_note
from ema_sidecar._errors import AverageWarning, Unavailable

_LONGEST_WAIT_FOR_A_TURN = 30


@dataclass
class Seat:
    """Ranks with the same weights and daemon have one leader, which pushes for them all.

    A registration, a load and a refresh each begin a run. The leader does that within
    `announcing`, and the others call `hear`, so all go on from the same step or get the same error.
    """

    board: Board  # Of those ranks.
    leader: int
    name: str  # Of the model, as the leader has it.
    timeout: float
    shard: int = 0
    shards: int = 1
    job_id: str = ""
    all_boards: Mapping[int, Board] = field(default_factory=dict)  # By a sharded model's leaders.
    addresses: Sequence[str] = ()  # Of a daemon for each shard, if this rank can reach all.
    _runs: int = 0

    @property
    def leads(self) -> bool:
        return self.leader == distributed.get_rank()

    @property
    def shard_name(self) -> str:
        return _native.shard_name(self.name, self.shard, self.shards)

    @contextlib.contextmanager
    def announcing(self, describe: Callable[[], Note] = dict) -> Iterator[None]:
        """`describe` gives what the followers need to know of the run, once it has begun."""
        try:
            with _pulse.working(self.timeout):
                self.board.post(f"run-{self._runs}-begun", True)
                yield
                note = describe()
        except BaseException as error:
            note = to_note(error)
            raise
        finally:
            self.board.post(f"run-{self._runs}", note)
            self._runs += 1
        self.hear_from_other_shards()

    def hear(self) -> Note:
        """Returns the leader's note on its next run, or raises its error."""
        # Sending a large model takes as long as it takes, but the leader must have begun.
        title = f"run-{self._runs}"
        if self._runs > 0 and self.board.read(f"{title}-begun", self.timeout) is None:
            raise Unavailable(
                f'model "{self.shard_name}": rank {self.leader} pushes it, and has not called '
                "load_state_dict or refresh; every rank must"
            )
        self._runs += 1
        return self._outcome(self.leader, self.board, title)

    def hear_from_other_shards(self) -> None:
        """Raises what the last load has met on any shard. Ranks may also take turns to load."""
        run = self._runs - 1
        deadline = time.monotonic() + min(self.timeout, _LONGEST_WAIT_FOR_A_TURN)
        absent = []
        for leader, board in self.all_boards.items() if run > 0 else ():
            if board.read(f"run-{run}-begun", deadline - time.monotonic()):
                self._outcome(leader, board, f"run-{run}")
            else:
                absent.append(leader)
        if absent:
            message = (
                f'model "{self.name}": this rank has loaded or refreshed, and rank {absent[0]} has '
                "not begun to. Unless it does so later, the shards are no longer one average, and "
                "the trackers must be created anew"
            )
            warnings.warn(message, AverageWarning, stacklevel=2)

    def first_steps(self) -> list[int]:
        """Of all the shards, once they are registered."""
        notes = (self._outcome(rank, board, "run-0") for rank, board in self.all_boards.items())
        return [int(note["step"]) for note in notes]

    def _outcome(self, leader: int, board: Board, title: str) -> Note:
        if (note := _pulse.Watch(self.timeout).read(board, title, leader)) is None:
            raise Unavailable(f'model "{self.name}": {_meeting.silence([leader], self.timeout)}')
        return checked(note)
