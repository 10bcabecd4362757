"""The teachers of one tracker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ema_sidecar import _arguments, _native
from ema_sidecar._client import Client
from ema_sidecar._distributed import _relay
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._distributed._relay import Relay
from ema_sidecar._distributed._seat import Seat
from ema_sidecar._errors import Error, InvalidArgument
from ema_sidecar._snapshot import Snapshot, ignored_names
from ema_sidecar._torch import _shards
from ema_sidecar._torch._entries import Source
from ema_sidecar._torch._pairing import Names, Pairing, look_taught, memory_key, pair
from ema_sidecar._torch._teacher_weights import TeacherWeights
from ema_sidecar._torch._weights import Weights
from ema_sidecar._tracking import _state
from ema_sidecar._tracking._settings import Settings


@dataclass
class Request:
    """The arguments of `Tracker.teach`."""

    teacher: Source
    track: str | None = None
    every: int = 1
    lag: int = 1
    buffers: bool = True
    names: Names | None = None

    def __post_init__(self) -> None:
        """A callback uses them much later."""
        if not isinstance(self.teacher, nn.Module | Mapping):
            raise TypeError(
                "the teacher must be a module or a mapping of name to tensor, "
                f"not {type(self.teacher).__name__}"
            )
        self.track = _arguments.optional_text("track", self.track)
        self.every = _arguments.integer("every", self.every)
        self.lag = _arguments.integer("lag", self.lag)
        if self.every < 1:
            raise InvalidArgument(f"every must be 1 or more, not {self.every}")
        if self.lag not in (0, 1):
            raise InvalidArgument(f"lag must be 0 or 1, not {self.lag}")
        if not isinstance(self.buffers, bool):
            raise TypeError(f"buffers must be True or False, not {self.buffers!r}")


@dataclass
class Taught:
    pairing: Pairing
    weights: TeacherWeights
    handle: _native.TeacherHandle | None = None  # On the rank that pushes.
    relay: Relay | None = None

    def memories(self) -> set[object]:
        entries = _shards.local_entries(self.weights.source)
        return {memory_key(entry) for entry in entries if entry.name in self.pairing.taught}

    def overlaps(self, other: Taught) -> bool:
        if self.weights.source is other.weights.source:
            return not self.pairing.taught.keys().isdisjoint(other.pairing.taught)
        return not self.memories().isdisjoint(other.memories())


class Teachers:
    """Call it under the tracker's lock.

    Attributes:
        relays: Of the teachers that other ranks have too. Each push goes through `pushing` then.
    """

    def __init__(
        self,
        native: _state.AnyTracker,
        weights: Weights,
        ignored: list[str],
        call: Callable[..., Any],
    ) -> None:
        """`call` makes a call of the extension."""
        self._native, self._weights, self._ignored, self._call = native, weights, ignored, call
        self._taught: list[Taught] = []
        self.relays: list[Relay] = []

    def add(self, request: Request, seat: Seat | None, ranks: Ranks, *, fill: bool) -> Taught:
        """It takes the place of any that has some of the same tensors."""
        model = self._weights.source

        @functools.cache
        def paired() -> Taught:
            pairing = pair(
                *(request.teacher, model, request.names),
                buffers=request.buffers,
                ignored=self._ignored,
                left_out=self._weights.left_out,
            )
            return Taught(pairing, TeacherWeights(request.teacher, pairing.taught, pairing.known))

        def settings() -> dict[str, Any]:
            forms = [(e.spec, e.tensor.stride()) for e in paired().weights.entries()]
            chosen = {"track": request.track, "every": request.every, "lag": request.lag}
            return chosen | {"teacher": ranks.digest(forms), "state": fill}

        def teach() -> dict[str, Any]:
            self.leave_out(paired().pairing.inside)
            paired().handle = self.begin(paired().weights, request, fill=fill)
            return self.describe(paired())

        group, note = (
            (None, teach()) if ranks.count == 1 else _relay.meet(seat, ranks, settings, teach)
        )
        taught = paired()
        self.leave_out(taught.pairing.inside)
        for old in list(filter(taught.overlaps, self._taught)):
            self._taught.remove(old)
            self.end(old.handle)
        if group is not None:
            taught.relay = Relay(taught.weights, model, group, request.every, request.lag, note)
        self._taught.append(taught)
        self.relays = [one.relay for one in self._taught if one.relay is not None]
        if taught.relay is not None and fill:
            taught.relay.send_all()
        return taught

    def begin(
        self, weights: TeacherWeights, request: Request, *, fill: bool, hashes: bool = False
    ) -> _native.TeacherHandle:
        """With no more than the extension does. It is for the rank that pushes."""
        assert isinstance(self._native, _native.Tracker)
        settings = request.track, request.every, request.lag, fill, hashes
        handle: _native.TeacherHandle = self._call(self._native.teach, weights, *settings)
        return handle

    def end(self, handle: _native.TeacherHandle | None) -> None:
        if handle is not None and isinstance(self._native, _native.Tracker):
            self._call(self._native.stop_teaching, handle)

    def describe(self, taught: Taught) -> dict[str, Any]:
        """The teacher's tensors that move, and those that are stored once with their sources."""
        names = taught.pairing.taught
        if not isinstance(self._native, _native.Tracker):
            assert taught.relay is not None
            return taught.relay.note()
        rules = _state.by_name(self._call(self._native.rules))
        return {
            "moving": [own for own, name in names.items() if rules.get(name, "once") != "once"],
            "frozen": {own: name for own, name in names.items() if rules.get(name) == "once"},
        }

    def leave_out(self, names: Collection[str]) -> None:
        """Takes these tensors out of the average. A rank that follows need not hear of it."""
        before = self._weights.left_out
        if before.issuperset(names):
            return
        self._weights.left_out = before.union(names)
        if not isinstance(self._native, _native.Tracker):
            return
        try:
            self._call(self._native.refresh)
        except Error:
            self._weights.left_out = before
            raise

    def pushing(self, push: Callable[..., None], *arguments: Any) -> None:
        """Makes a push of the extension's, and passes on what it has written to the teachers."""
        before, failure = self._native.step, None
        try:
            self._call(push, *arguments)
        except Error as error:  # The step may count all the same, and the others wait.
            failure = error
        for relay in self.relays:
            relay.after_push(before, self._native.step)
        if failure is not None:
            raise failure


def left_out_of_run(
    client: Client, name: str, weights: Weights, settings: Settings
) -> frozenset[str]:
    """What the daemon's run ignores and these settings would not, if that looks like a teacher."""
    try:
        whole = _native.Selection("", "", [])
        run = client._native.snapshot(name, whole, None, client._timeout, None, False)
    except Error:
        return frozenset()
    ignored, entries = ignored_names(Snapshot(run)), weights.entries()
    names = frozenset(
        entry.name
        for entry in entries
        if entry.name in ignored
        and not _native.matches_any(settings.ignore_names, entry.name)
        and (entry.role != _native.Role.frozen or settings.frozen != "ignore")
    )
    return names if look_taught(entries, names) else frozenset()
