"""A rank whose weights another rank pushes. It sends nothing, and reads what that one has sent."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from typing import Any

from ema_sidecar import _native
from ema_sidecar._client import Client
from ema_sidecar._distributed._board import POLL_SECONDS, Note
from ema_sidecar._distributed._seat import Seat
from ema_sidecar._errors import AlreadyExists, Error, NotFound, StepError, Unavailable


class Leader:
    """Reads the model that the leader of a seat pushes, with tracks of these `everys`."""

    def __init__(self, seat: Seat, client: Client, everys: Collection[int]) -> None:
        self.name = seat.shard_name
        self._client, self._everys = client, everys

    def wait(self, step: int) -> int:
        """Waits until the pushes up to `step` have been answered, and returns the last applied."""
        seen, since = None, time.monotonic()
        while True:
            try:
                stats = self._client.stats(self.name)
                if all(stats.answered_step // every >= step // every for every in self._everys):
                    return stats.step
                if stats.answered_step != seen:
                    seen, since = stats.answered_step, time.monotonic()
                problem = f"the rank that pushes has stayed at step {stats.step}"
            except (NotFound, Unavailable) as error:  # Until the leader has a new daemon.
                problem = str(error)
            if time.monotonic() - since > self._client._timeout:
                raise Unavailable(
                    f'model "{self.name}": this rank waited for step {step}, but {problem}; '
                    "every rank must update its average alike"
                )
            time.sleep(POLL_SECONDS)

    def snapshot(self, step: int, track: str = "") -> _native.Snapshot:
        """Waits until the push of `step` has been applied, or left out."""
        client, every, selection = self._client, max(self._everys), _native.Selection(track, "", [])
        while True:
            applied = self.wait(step)
            found = client._native.snapshot(self.name, selection, 0, client._timeout, None, False)
            # Otherwise a new daemon has only a checkpoint so far.
            if found.progress[0] // every >= applied // every:
                return found

    def hold(self) -> None:
        """Keeps a transient model for as long as both this object and the present daemon last."""
        self._hold: _native.Hold | None = self._client._native.hold(self.name)

    def let_go(self) -> None:
        self._hold = None


def describe(tracker: _native.Tracker, awaits_state: bool) -> Note:
    """What `Following` needs to know of a run that has just begun."""
    note: Note = {"step": tracker.step, "samples": tracker.samples}
    try:
        if not awaits_state:
            tracker.wait()
    except AlreadyExists as error:
        rules = [(names, rule.name) for names, rule in tracker.rules()]
        note |= {"taken": str(error), "rules": rules}
    return note


class Following:
    """Stands in for the extension's tracker."""

    def __init__(self, seat: Seat, client: Client, everys: Mapping[str, int]) -> None:
        self.closed = False
        self.may_go_back = False  # As a resumed shard's first push may, to a checkpoint.
        self.step = self.samples = 0
        self._seat, self._client, self._tracks = seat, client, list(everys)
        self._leader = Leader(seat, client, everys.values())
        self._name = seat.shard_name
        self._hear_from_leader()

    def push(self, step: int | None, _decay: object, _decays: object, samples: int | None) -> None:
        self._check()
        step = self.step + 1 if step is None else step
        if step < self.step and not self.may_go_back:
            raise StepError(f'model "{self._name}": step {step} is not ahead of step {self.step}')
        self.may_go_back = False
        if step != self.step:
            self.step, self.samples = step, self.samples + (samples or 0)

    def push_next(self) -> None:
        self.push(None, None, None, None)

    def push_delta(self, _deltas: object, *arguments: Any) -> None:
        self.push(*arguments)

    def wait(self) -> None:
        self._check()
        self._leader.wait(self.step)

    def snapshot(self, track: str) -> _native.Snapshot:
        self._check()
        return self._leader.snapshot(self.step, track)

    def rules(self) -> list[tuple[list[str], _native.Rule]]:
        return [(names, _native.Rule[rule]) for names, rule in self._run["rules"]]

    def save_state(self) -> tuple[int, int, list[tuple[_native.Snapshot, str]]]:
        snapshots = [self.snapshot(track) for track in self._tracks]
        tracks = self._client.stats(self._name).tracks
        # If the leader has run ahead, so has the state.
        step = max(self.step, *(one.progress[0] for one in snapshots))
        samples = max(self.samples, *(one.progress[1] for one in snapshots))
        return step, samples, [(one, tracks[one.track].schedule) for one in snapshots]

    def load_state(self, *_state: object) -> None:
        self.may_go_back = False
        self._hear_from_leader()

    def refresh(self) -> list[str]:
        self._hear_from_leader()
        return []

    def hold(self) -> None:
        self._leader.hold()

    def close(self, _failed: bool) -> None:
        self.closed = True
        self._leader.let_go()

    def fence(self) -> None:
        """Nothing is lent, and nothing is pending."""

    end_loan = end_idle_loan = check_frozen = prepare_for_exit = fence

    def _check(self) -> None:
        if self.closed:
            raise Error(f'model "{self._name}": its tracker is closed')
        if "taken" in self._run:
            raise AlreadyExists(self._run["taken"])

    def _hear_from_leader(self) -> None:
        self._run = self._seat.hear()
        self.step, self.samples = self._run["step"], self._run["samples"]
        self._seat.hear_from_other_shards()
