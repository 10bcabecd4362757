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
from typing import Any, TypeAlias

from torch import distributed

from ema_sidecar import _errors

Note: TypeAlias = dict[str, Any]

POLL_SECONDS = 0.005
# How often this process has met on each topic. Meetings on one topic pair up in their order.
_met: collections.Counter[str] = collections.Counter()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Board:
    """Where some ranks leave each other notes, which are JSON."""

    def __init__(self, key: str) -> None:
        self._store = distributed.distributed_c10d._get_default_store()
        self._key = key

    @classmethod
    def of(cls, *topic: object) -> Board:
        key = digest(os.environ.get("TORCHELASTIC_RESTART_COUNT"), topic)
        _met[key] += 1
        return cls(f"ema-sidecar/{key}/{_met[key]}")

    def within(self, *topic: object) -> Board:
        return Board(f"{self._key}/{digest(topic)}")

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


def to_note(error: BaseException) -> Note:
    kind = type(error).__name__ if isinstance(error, _errors.Error) else "Error"
    return {"error": kind, "message": str(error) or repr(error)}


def checked(note: Note) -> Note:
    """Raises what another rank has met, if that is what the note tells."""
    if "error" in note:
        raise getattr(_errors, note["error"], _errors.Error)(note["message"])
    return note
