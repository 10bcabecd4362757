"""Notes between ranks, in the job's key-value store.

Unlike a collective, that needs no device, can time out, and can be used by some of the ranks alone.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

from torch import distributed

from ema_sidecar import _errors

Note: TypeAlias = dict[str, Any]

POLL_SECONDS = 0.005
# How often this process has met on each topic. Meetings on one topic pair up in their order.
_met: collections.Counter[str] = collections.Counter()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextlib.contextmanager
def _while_the_store_lasts() -> Iterator[None]:
    try:
        yield
    except distributed.DistError as error:
        raise _errors.Unavailable(
            f"the job's store is gone, as when rank 0 ends: {error}"
        ) from error


class Board:
    """Where some ranks leave each other notes, which are JSON."""

    def __init__(self, key: str) -> None:
        self._store = distributed.distributed_c10d._get_default_store()
        self._key = key

    @classmethod
    def of(cls, *topic: object) -> Board:
        """That of the next meeting, past those that were given up without this rank."""
        key = digest(os.environ.get("TORCHELASTIC_RESTART_COUNT"), topic)
        while True:
            _met[key] += 1
            if not (board := cls(f"ema-sidecar/{key}/{_met[key]}")).has("given-up"):
                return board

    @classmethod
    def lasting(cls, topic: str) -> Board:
        """The same one at each call."""
        return cls(f"ema-sidecar/{digest(os.environ.get('TORCHELASTIC_RESTART_COUNT'), topic)}")

    def give_up(self) -> None:
        self.post("given-up", True)

    def as_store(self) -> Any:
        return distributed.PrefixStore(f"{self._key}/store", self._store)  # type: ignore[attr-defined]

    def within(self, *topic: object) -> Board:
        return Board(f"{self._key}/{digest(topic)}")

    def post(self, title: str, note: object) -> None:
        # The store ends with the job's first rank, and then nobody is waiting.
        with contextlib.suppress(distributed.DistError):
            self._store.set(f"{self._key}/{title}", json.dumps(note))

    @_while_the_store_lasts()
    def post_first(self, title: str, note: object) -> Any:
        """Returns the note that came first."""
        return json.loads(self._store.compare_set(f"{self._key}/{title}", "", json.dumps(note)))

    @_while_the_store_lasts()
    def add(self, title: str, more: int) -> int:
        """Returns the sum, which starts at 0."""
        return int(self._store.add(f"{self._key}/{title}", more))

    @_while_the_store_lasts()
    def has(self, title: str) -> bool:
        return bool(self._store.check([f"{self._key}/{title}"]))

    @_while_the_store_lasts()
    def read(self, title: str, seconds: float) -> Any:
        """Returns None if no such note comes in time."""
        deadline = time.monotonic() + seconds
        while not self.has(title):
            if time.monotonic() >= deadline:
                return None
            time.sleep(POLL_SECONDS)
        return json.loads(self._store.get(f"{self._key}/{title}"))


def to_note(error: BaseException) -> Note:
    if isinstance(error, _errors.Error):
        return {"error": type(error).__name__, "message": str(error)}
    return {"error": "Error", "message": f"rank {distributed.get_rank()} has failed: {error!r}"}


def checked(note: Note) -> Note:
    """Raises what another rank has met, if that is what the note tells."""
    if "error" in note:
        raise getattr(_errors, note["error"], _errors.Error)(note["message"])
    return note
