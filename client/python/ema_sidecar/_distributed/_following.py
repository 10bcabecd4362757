"""A rank whose weights another rank pushes. It sends nothing, and reads what that one has sent."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from ema_sidecar import _native
from ema_sidecar._client import Client
from ema_sidecar._distributed import _ranks
from ema_sidecar._errors import AlreadyExists, Error, NotFound, StepError, Unavailable

_LONGEST_WAIT_FOR_A_TURN = 30


def await_leader(client: Client, name: str, step: int, everys: Sequence[int]) -> int:
    """Waits until the pushes up to `step` have been answered, and returns the last applied."""
    seen, since = None, time.monotonic()
    while True:
        try:
            stats = client.stats(name)
            if all(stats.answered_step // every >= step // every for every in everys):
                return stats.step
            if stats.answered_step != seen:
                seen, since = stats.answered_step, time.monotonic()
            problem = f"the rank that pushes has stayed at step {stats.step}"
        except (NotFound, Unavailable) as error:  # Until the leader has a new daemon.
            problem = str(error)
        if time.monotonic() - since > client._timeout:
            raise Unavailable(
                f'model "{name}": this rank waited for step {step}, but {problem}; '
                "every rank must update its average alike"
            )
        time.sleep(_ranks.POLL_SECONDS)


def leaders_snapshot(
    client: Client, name: str, track: str, step: int, everys: Sequence[int]
) -> _native.Snapshot:
    while True:
        applied = await_leader(client, name, step, everys)
        selection = _native.Selection(track, "", [])
        snapshot = client._native.snapshot(name, selection, 0, client._timeout, None, False)
        # Otherwise a new daemon has only a checkpoint so far.
        if snapshot.progress[0] // max(everys) >= applied // max(everys):
            return snapshot


def furthest_step(seat: _ranks.Seat) -> int:
    """Of all the shards, once they are registered. A rank's death can leave them apart."""
    notes = [board.read("run-0", float("inf")) for board in seat.all_boards]
    for note in notes:
        _ranks.check_note(note)
    return max((int(note["step"]) for note in notes), default=0)


def describe(tracker: _native.Tracker) -> dict[str, Any]:
    """What followers need to know of a run that has just begun."""
    note: dict[str, Any] = {"step": tracker.step, "samples": tracker.samples}
    try:
        tracker.wait()
    except AlreadyExists as error:
        rules = [(names, rule.name) for names, rule in tracker.rules()]
        note |= {"taken": str(error), "rules": rules}
    return note


def _check_other_shards(seat: _ranks.Seat, run: int, timeout: float) -> None:
    """Raises what a load has met on any shard. Ranks may also take turns to load."""
    deadline = time.monotonic() + min(timeout, _LONGEST_WAIT_FOR_A_TURN)
    for board in seat.all_boards if run > 0 else ():
        if board.read(f"run-{run}-begun", deadline - time.monotonic()):
            _ranks.check_note(board.read(f"run-{run}", float("inf")))


class Leading:
    """Tells the other ranks how the leader's registration, and each of its loads, has gone."""

    def __init__(self, seat: _ranks.Seat, timeout: float) -> None:
        self._seat, self._timeout = seat, timeout
        self._runs = 0

    def begin(self) -> None:
        self._seat.board.post(f"run-{self._runs}-begun", True)

    def announce(self, note: Mapping[str, Any]) -> None:
        self._seat.board.post(f"run-{self._runs}", note)
        self._runs += 1

    def hear_from_other_shards(self) -> None:
        _check_other_shards(self._seat, self._runs - 1, self._timeout)


class Following:
    """Stands in for the extension's tracker."""

    def __init__(self, seat: _ranks.Seat, client: Client, everys: Mapping[str, int]) -> None:
        self.closed = False
        self.step = self.samples = 0
        self._seat, self._client, self._everys = seat, client, everys
        self._name = _native.shard_name(seat.name, seat.shard, seat.shards)
        self._runs = 0
        self._hear_from_leader()

    def push(self, step: int | None, _decay: object, _decays: object, samples: int | None) -> None:
        self._check()
        step = self.step + 1 if step is None else step
        if step < self.step:
            raise StepError(f'model "{self._name}": step {step} is not ahead of step {self.step}')
        if step > self.step:
            self.step, self.samples = step, self.samples + (samples or 0)

    def push_delta(self, _deltas: object, *arguments: Any) -> None:
        self.push(*arguments)

    def wait(self) -> None:
        self._check()
        await_leader(self._client, self._name, self.step, list(self._everys.values()))

    def snapshot(self, track: str) -> _native.Snapshot:
        self._check()
        everys = list(self._everys.values())
        return leaders_snapshot(self._client, self._name, track, self.step, everys)

    def rules(self) -> list[tuple[list[str], _native.Rule]]:
        return [(names, _native.Rule[rule]) for names, rule in self._run["rules"]]

    def save_state(self) -> tuple[int, int, list[tuple[_native.Snapshot, str]]]:
        snapshots = [self.snapshot(track) for track in self._everys]
        tracks = self._client.stats(self._name).tracks
        # If the leader has run ahead, so has the state.
        step = max(self.step, *(one.progress[0] for one in snapshots))
        samples = max(self.samples, *(one.progress[1] for one in snapshots))
        return step, samples, [(one, tracks[one.track].schedule) for one in snapshots]

    def load_state(self, *_state: object) -> None:
        self._hear_from_leader()

    def refresh(self) -> list[str]:
        self._hear_from_leader()
        return []

    def close(self, _failed: bool) -> None:
        self.closed = True

    def fence(self) -> None:
        """Nothing is lent, and nothing is pending."""

    end_loan = end_idle_loan = check_frozen = prepare_for_exit = fence

    def _check(self) -> None:
        if self.closed:
            raise Error(f'model "{self._name}": its tracker is closed')
        if "taken" in self._run:
            raise AlreadyExists(self._run["taken"])

    def _hear_from_leader(self) -> None:
        # Sending a large model takes as long as it takes, but the leader must have begun.
        board, title = self._seat.board, f"run-{self._runs}"
        if self._runs > 0 and board.read(f"{title}-begun", self._client._timeout) is None:
            raise Unavailable(
                f'model "{self._name}": rank {self._seat.leader} pushes it, and has not called '
                "load_state_dict or refresh; every rank must"
            )
        self._runs += 1
        note = board.read(title, float("inf"))
        _ranks.check_note(note)
        self._run = note
        self.step, self.samples = note["step"], note["samples"]
        _check_other_shards(self._seat, self._runs - 1, self._client._timeout)
