"""Owns the tracker of a drop-in, on the rank that pushes."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import cast

import torch
from torch import Tensor

from ema_sidecar import _native, _open_trackers
from ema_sidecar._distributed._gathering import Receiver, Share, gather
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._errors import (
    AlreadyExists,
    AverageWarning,
    Error,
    InvalidArgument,
    Mismatch,
    Unavailable,
    logger,
)
from ema_sidecar._schedules import Schedule
from ema_sidecar._snapshot import local_values, parts_of
from ema_sidecar._torch import _optimizers
from ema_sidecar._torch._entries import Source
from ema_sidecar._torch._saved_shards import boxes_of
from ema_sidecar._torch._teacher_weights import TeacherWeights
from ema_sidecar._tracking._settings import Settings, unique_name
from ema_sidecar._tracking._teachers import Request
from ema_sidecar._tracking._tracker_core import TrackerCore
from ema_sidecar.compat._core._live import Live, Rules
from ema_sidecar.compat._core._naming import Naming

_RELOADS_BEFORE_ADVICE = 3
# The addresses and names that drop-ins of this process have registered.
_registered: set[tuple[str, str]] = set()


def _close(tracker: TrackerCore) -> None:
    """Its average is being replaced, so what has become of it no longer matters."""
    with contextlib.suppress(Error):
        tracker.close()


def _are_same(some: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> bool:
    return len(some) == len(others) and all(others.get(key) is one for key, one in some.items())


class Pusher:
    """Has no tracker before the first `load`, and closes it when it is itself collected."""

    def __init__(
        self, name: str | None, settings: Settings, finished: Mapping[str, Tensor]
    ) -> None:
        """`finished` has, at any time, the values that the trainer averages itself."""
        self._settings = settings
        self._finished = finished
        # With no weight to push, there is none to lend.
        self._can_lend = True
        self.name = name or unique_name()
        self.tracker: TrackerCore | None = None
        self._made_with: object = None
        self._pushes_since_load = 0
        self._reloads = 0
        self._has_advised = False
        # By key, the tensors that each push brings up to date.
        self.taught: Mapping[str, Tensor] = {}
        self._teacher: _native.TeacherHandle | None = None
        self._taught_weights: TeacherWeights | None = None
        self._fences_itself = False

    @property
    def _live(self) -> Live:
        assert self.tracker is not None
        return cast(Live, self.tracker.weights)

    def attach(self, optimizer: _optimizers.Optimizers) -> None:
        guards = _optimizers.guards(optimizer)
        self._settings.optimizer += guards
        self.teach({})  # It may have been its own fence.
        if self.tracker is not None and self._can_lend:
            self.tracker.attach(guards, self.tracker.fence)

    def fence(self) -> None:
        if self.tracker is not None:
            self.tracker.fence()

    def check_name_is_free(self) -> None:
        """What an earlier run left is replaced only by a checkpoint, or on request."""
        if self._settings.transient or self._settings.if_exists != "error":
            return
        client = self._settings.client()
        key = client.address, self.name
        try:
            if key in _open_trackers.by_name or self.name not in client.models():
                return
        except Unavailable:  # The tracker starts a daemon, or says why it cannot.
            return
        if key not in _registered:
            raise AlreadyExists(
                f'model "{self.name}": the daemon has a model of this name; load a checkpoint '
                'before the first update, choose another name, or pass if_exists="replace_ended"'
            )
        message = f'model "{self.name}": an earlier average of this process was replaced'
        warnings.warn(message, AverageWarning, stacklevel=2)

    def load(
        self,
        source: Source,
        values: Mapping[str, Tensor],
        step: int,
        schedule: Schedule,
        rules: Rules,
        naming: Naming,
        ranks: Ranks,
    ) -> None:
        """`ranks` are those that have its other shards. A drop-in finds its replicas itself."""
        self.teach({})
        self._can_lend = not values.keys() <= self._finished.keys()
        made_with = schedule, self._settings.shadow_dtype, naming, self._can_lend
        if self.tracker is not None and made_with == self._made_with:
            # The tracker that is there goes on lending with no new trials, if the tensors fit it.
            with contextlib.suppress(Mismatch):
                self._live.follow(source)
                self._live.arrange(values, rules)
                self.tracker.load_averages(step, *self._live.state(values))
                self._count_reload()
                return
        live = Live(source, naming, self._finished)
        live.arrange(values, rules)
        settings = dataclasses.replace(self._settings, ignore_names=naming.untracked)
        with contextlib.ExitStack() as old:
            if self.tracker is not None:
                # It is closed last, since to watchers that would be the end of the run.
                old.callback(_close, self._release())
                settings.if_exists = "replace"
            self.tracker = tracker = TrackerCore(live, self.name, schedule, settings, ranks)
            thread = threading.get_ident()
            self._finalizer = weakref.finalize(self, _open_trackers.abandon, tracker, thread)
            self._finalizer.atexit = False
            if self._can_lend and settings.optimizer:
                tracker.attach(settings.optimizer, tracker.fence)
            tracker.load_averages(step, *live.state(values))
        self._made_with = made_with
        _registered.add((self.tracker.address, self.name))

    def values(self, keys: Iterable[str]) -> dict[str, Tensor]:
        assert self.tracker is not None
        with self.tracker.saved_snapshot() as snapshot, torch.inference_mode(False):
            served = local_values(snapshot)
            return {key: self._live.value_of(key, served) for key in keys}

    @property
    def is_sharded(self) -> bool:
        return self.tracker is not None and bool(self._live.parts)

    def gather(
        self,
        topic: object,
        values: Mapping[str, Tensor] | None,
        use: Callable[[Receiver, list[str]], None],
    ) -> None:
        """As `_gathering.gather`, of `values` or else the daemons'. `use` also gets their names."""
        assert self.tracker is not None
        if values is None:
            parts = parts_of(snapshot := self.tracker.snapshot())
            siblings = self.tracker.siblings(snapshot.run_id)
            share = (
                siblings.share(parts, snapshot.track, snapshot.step) if siblings else Share(parts)
            )
        else:
            parts = {name: boxes_of(one) for name, one in self._live.state(values)[0].items()}
            share = Share(parts)
        timeout, is_main = self._settings.timeout, Ranks.of_job().is_main
        gather(topic, share, lambda receiver: use(receiver, list(parts)), timeout, is_main)

    def push(self, source: Source, step: int, decay: float) -> None:
        assert self.tracker is not None
        self._live.follow(source)
        self.tracker.push(step, decay)
        self._pushes_since_load += 1
        if self._fences_itself:
            self.tracker.fence()
        elif self._can_lend and not self._settings.optimizer and not self._has_advised:
            self._has_advised = True
            logger.warning(
                'model "%s": each update waits for a copy of the weights (%.1f MiB); pass '
                "optimizer= or call attach(optimizer) to lend them instead",
                self.name,
                self._live.pushed_bytes() / 2**20,
            )

    def teach(self, tensors: Mapping[str, Tensor]) -> None:
        """Has each push wait for its update, and write that to just these tensors, by key."""
        if (tracker := self.tracker) is None or _are_same(tensors, self.taught):
            return
        tracker.teachers.end(self._teacher)
        self.taught, self._teacher, self._taught_weights = {}, None, None
        if self._fences_itself:
            tracker.weights.fences.remove("manual")
            self._fences_itself = False
        if not tensors or self.is_sharded or self._settings.when_busy == "skip":
            return
        names = {key: self._live.naming.of(key)[0] for key in tensors}
        weights = TeacherWeights(tensors, names, names, counts_writes=False)
        with contextlib.suppress(Mismatch, InvalidArgument):  # They are then fetched.
            self._teacher = tracker.teachers.begin(
                weights, Request(tensors, lag=0), fill=False, hashes=True
            )
            self.taught, self._taught_weights = tensors, weights
        if self.taught and not self._settings.optimizer:
            # Such a push has ended its loan when it returns, so no optimizer need guard that.
            tracker.weights.fences.append("manual")
            self._fences_itself = True

    def take_hashes(self) -> dict[str, int]:
        """Of the taught tensors on the host, if a push has written to them since the last call."""
        if (weights := self._taught_weights) is None:
            return {}
        hashes, weights.hashes = weights.hashes, {}
        return hashes

    def end_loans(self, tensors: list[Tensor]) -> None:
        """Call it before writing to `tensors`."""
        # Its own trials end too, since such a write says nothing about a training step.
        if self.tracker is not None and self._live.includes(tensors):
            self.tracker.end_loan()
        _open_trackers.end_loans(tensors)

    def close(self) -> None:
        if self.tracker is not None:
            _close(self._release())

    def _release(self) -> TrackerCore:
        assert self.tracker is not None
        self.teach({})
        self._finalizer.detach()
        tracker, self.tracker, self._made_with = self.tracker, None, None
        tracker.give_up_name()
        return tracker

    def _count_reload(self) -> None:
        self._reloads = self._reloads + 1 if self._pushes_since_load <= 1 else 1
        self._pushes_since_load = 0
        if self._reloads == _RELOADS_BEFORE_ADVICE:
            logger.warning(
                'model "%s": the whole average is sent to the daemon again at each update, which '
                "is slow: something writes to it, as batch norm does in training mode, or "
                "requires_grad keeps changing",
                self.name,
            )
