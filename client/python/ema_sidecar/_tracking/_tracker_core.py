"""One open tracker, as the rest of the package uses it."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

import torch
from torch.utils.hooks import RemovableHandle

from ema_sidecar import _arguments, _native, _open_trackers
from ema_sidecar._client import Client
from ema_sidecar._distributed._following import Following, describe
from ema_sidecar._distributed._gathering import Siblings
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._errors import AlreadyExists, AverageWarning, Error, Mismatch, logger
from ema_sidecar._schedules import Schedule, by_track, has_blocks
from ema_sidecar._snapshot import Snapshot, warn_once_of_block
from ema_sidecar._torch import _modes, _optimizers
from ema_sidecar._torch._entries import Entry
from ema_sidecar._torch._swap import Kept
from ema_sidecar._torch._weights import Weights
from ema_sidecar._tracking import _deltas, _fence, _state
from ema_sidecar._tracking._settings import Settings, track_specs, unique_name
from ema_sidecar._tracking._teachers import Request, Taught, Teachers, left_out_of_run

_Decay = float | Mapping[str, float] | None
_IDLE_LOAN_POLL_SECONDS = 0.2
# A call that has the lock for longer than this ends the loan itself.
_CALL_SECONDS = 0.05
_DEEPSPEED_ADVICE = "; under DeepSpeed, pass the engine or the optimizer that initialize() returns"


class TrackerCore:
    """Owns the extension's tracker, or on a rank that follows, what stands in for that.

    A method that `Tracker` has too does what is said there. Any thread may call. A warning points
    at whoever called the owner's method.

    Attributes:
        leads: Whether this rank pushes. Otherwise another pushes the same weights for it.
        swaps: Those of the model that are under way. Meanwhile a push is refused.
    """

    def __init__(
        self,
        weights: Weights,
        name: str | None,
        schedule: Schedule | Mapping[str, Schedule],
        settings: Settings,
        ranks: Ranks,
    ) -> None:
        """Registers the weights. It is for the owner to `attach` the optimizers of `settings`."""
        self._inbox = _native.Inbox()
        options = settings.to_native(self._inbox)
        is_named = name is not None
        self.name = name = unique_name() if name is None else _arguments.text("name", name)
        options.tracks = track_specs(schedule)
        client, schedules = settings.client(), by_track(schedule)
        self.address = client.address
        self.weights = weights
        weights.stores_frozen = settings.stores_frozen
        self.swaps: list[Kept] = []
        # What a resumed run has left out. No push is taken until a teacher has claimed it.
        self._untaught: frozenset[str] = frozenset()
        self._everys = {track: one.every for track, one in schedules.items()}
        self._is_archived = any(one._archiving() for one in schedules.values())
        self._with_blocks = [track for track, one in schedules.items() if has_blocks(one)]
        self._told_of_block: set[str] = set()
        self._shadow_dtype = settings.shadow_dtype
        self._settings, self._ranks = settings, ranks
        self._make_lock()
        self._hooks: list[RemovableHandle] = []
        self._closed = threading.Event()
        self._loan_thread: threading.Thread | None = None

        resumes = settings.if_exists == "resume"
        if (old := _open_trackers.by_name.get((self.address, name))) is not None:
            if not resumes:
                options.if_exists = _native.IfExists.replace
            with contextlib.suppress(Error):
                old.wait()
        self._seat = seat = ranks.take_seat(client, name, schedules, weights, is_named=is_named)
        options.name = self.name = name = seat.name if seat else name
        self.leads = seat is None or seat.leads
        self._open(client, options)
        self.teachers = Teachers(self._native, weights, settings.ignore_names, self._call)
        if isinstance(self._native, Following) and not is_named:
            self._native.hold()
        # Of the shards, until the next push or load. A rank's death can leave them apart.
        self._resumed_at = seat.first_steps() if seat and resumes else []
        # The old one is closed only now, so that a mistake in the arguments costs nothing.
        if old is not None:
            with contextlib.suppress(Error):
                old.close()
        _open_trackers.by_name[self.address, name] = self
        if old is not None:
            fate = "taken over" if resumes else "replaced"
            message = f'model "{name}": its tracker in this process was closed and {fate}'
            warnings.warn(message, AverageWarning, stacklevel=3)

    @property
    def step(self) -> int:
        with self._lock:
            return max([self._native.step, *self._resumed_at])

    def push(self, step: int | None, decay: _Decay, samples: int | None = None) -> None:
        if self.swaps or self._untaught:
            self._refuse_push()
        if self.teachers.relays:
            self.teachers.pushing(self._native.push, *_push_arguments(step, decay, samples))
        elif step is None and decay is None and samples is None:
            self._call(self._native.push_next)  # On cold caches, arguments are slow to convert.
        else:
            self._call(self._native.push, *_push_arguments(step, decay, samples))
        self._resumed_at = []

    def push_delta(self, deltas: Mapping[str, _deltas.Delta], *as_in_push: Any) -> None:
        if self.swaps or self._untaught:
            self._refuse_push()
        alive: list[torch.Tensor] = []
        native = _deltas.to_native(deltas, alive)
        self.teachers.pushing(self._native.push_delta, native, *_push_arguments(*as_in_push))
        self._resumed_at = []

    def teach(self, request: Request, *, fill: bool = True, alone: bool = False) -> Taught:
        """`alone`: No other rank has a tracker of these weights, so none is waited for."""
        if self.swaps:
            raise Error(f'model "{self.name}": call teach() outside use_average()')
        with self._lock:
            ranks = Ranks() if alone else self._ranks
            taught = self.teachers.add(request, self._seat, ranks, fill=fill)
            self._untaught -= taught.pairing.inside
            return taught

    def attach(self, optimizer: _optimizers.Optimizers, fence: Callable[[], None]) -> None:
        """Each optimizer then calls `fence`, which must come to this object's, before it steps."""
        with self._lock:
            if self._closed.is_set():
                raise Error(f'model "{self.name}": its tracker is closed')
            for one in _optimizers.guards(optimizer):
                if one in self.weights.fences:
                    continue
                if not isinstance(one, str):
                    self._hooks.append(_fence.install(one, fence))
                self.weights.fences.append(one)
            _modes.watch(self.weights.fences)
            if not self.weights.is_guarded():
                logger.warning(
                    'model "%s": the optimizer has none of its parameters, so all are copied%s',
                    self.name,
                    _DEEPSPEED_ADVICE if "deepspeed" in sys.modules else "",
                )
            if self._loan_thread is None:
                self._loan_thread = threading.Thread(
                    target=self._end_idle_loans, name="ema-sidecar-loans", daemon=True
                )
                self._loan_thread.start()

    def fence(self) -> None:
        self._call(self._native.fence)

    def end_loan(self) -> None:
        """As `fence`, for a write that is no training step, and so says nothing to the trials."""
        self._call(self._native.end_loan)

    def wait(self) -> None:
        self._call(self._native.wait)

    def snapshot(self, track: str | None = None) -> Snapshot:
        self._warn_if_apart()
        native = self._call(self._native.snapshot, _arguments.optional_text("track", track))
        warn_once_of_block(native, self._told_of_block, stacklevel=3)
        return Snapshot(native, self._sharded(), self.siblings(native.run_id))

    def run_id(self) -> str:
        """That of its snapshots."""
        return self._call(self._native.snapshot, "").run_id

    def saved_snapshot(self) -> Snapshot:
        """Of the first track, with the warnings of `state_dict` about a push that was skipped."""
        native, _ = self._call(self._native.save_state)[2][0]
        return Snapshot(native, self._sharded(), self.siblings(native.run_id))

    def borrow_slot(self) -> _native.Memory | None:
        """The host memory that pushes are copied into, if any. Let go of it before the next."""
        return None if isinstance(self._native, Following) else self._call(self._native.borrow_slot)

    def siblings(self, run_id: str) -> Siblings | None:
        """None unless the model has other shards."""
        if (seat := self._seat) is None or seat.shards == 1:
            return None
        place = self._ranks.is_main, seat.addresses, seat.timeout, self._settings.credentials
        return Siblings(self.name, run_id, self._native.step, *place)

    def rules(self) -> list[tuple[list[str], _native.Rule]]:
        """Each tensor's names, and its rule. It is empty once the tracker is closed."""
        return self._call(self._native.rules)

    def refresh(self) -> list[str]:
        """Returns the names of the tensors that have changed, in the rank that pushes."""
        with self._announcing():
            return self._call(self._native.refresh)

    def refresh_alone(self) -> list[str]:
        """The same after a `Mismatch`, which a rank that follows never gets."""
        return self._call(self._native.refresh) if self.leads else []

    def state_dict(self) -> dict[str, Any]:
        self._warn_if_apart()
        self._call(self._native.check_frozen)
        try:
            state = self._call(_state.save, self._native, self._sharded())
        except AlreadyExists:
            # torch.distributed.checkpoint needs a state to load into, before it can load one.
            if Ranks.of_job().count == 1:
                raise
            entries, rules = self.weights.entries(), _state.by_name(self.rules())
            state = _state.before_first_push(entries, rules, self._everys, self._shadow_dtype)
        # It also refuses a checkpoint that lacks a key of the state it loads into.
        if not self._is_archived:
            del state["lineage"]
        for track in state["tracks"].keys() - self._with_blocks:
            del state["tracks"][track]["window_steps"]
        if self.weights.left_out:
            state["left_out"] = sorted(self.weights.left_out)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._announcing():
            self.teachers.leave_out(_state.left_out(state, self.weights.entries))
            self._call(_state.load, self._native, state, self._shadow_dtype, self.weights.entries)
        self._resumed_at = []

    def load_averages(
        self, step: int, tensors: Mapping[str, object], rules: Mapping[str, str]
    ) -> None:
        """Starts every track from averages that were made elsewhere.

        They are whole, or as `own_part` takes them. Only a sharded model's ranks are told.
        """
        state = _state.of_averages(step, self._everys, tensors, rules)
        if self._sharded():
            self.load_state_dict(state)
            if isinstance(self._native, Following) and self._settings.transient:
                self._native.hold()
        elif isinstance(self._native, Following):
            self._native.step, self._native.samples = step, 0  # Its leader sends them.
        else:
            self._call(_state.load, self._native, state, self._shadow_dtype, list)

    def close(self, *, failed: bool = False) -> None:
        """After a failure, watchers see the run as crashed."""

        def check_and_close() -> None:
            try:
                if not failed:
                    self._native.check_frozen()
            finally:
                self._native.close(failed)

        with self._lock:
            if self._closed.is_set():
                return
            if failed:
                self._ranks.give_up()
            try:
                self._call(check_and_close)
            finally:
                # It is still open if a signal handler called this from within another call.
                if self._native.closed:
                    self._detach()
                    self._join_loan_thread()

    def give_up_name(self) -> None:
        """A new tracker of its name then leaves it open, and warns of nothing."""
        if _open_trackers.by_name.get((self.address, self.name)) is self:
            del _open_trackers.by_name[self.address, self.name]

    def end_loan_of(self, tensors: list[torch.Tensor]) -> None:
        if self.weights.overlaps(tensors):
            self.end_loan()

    def prepare_for_exit(self) -> None:
        self._closed.set()
        self._join_loan_thread()
        self._call(self._native.prepare_for_exit)

    def disown(self) -> None:
        """In a forked child, where the thread that held a lock may not exist."""
        self._make_lock()
        self.teachers = Teachers(self._native, self.weights, [], self._call)
        self._closed = threading.Event()
        self._detach()

    def _open(self, client: Client, options: _native.TrackerOptions) -> None:
        self._native: _state.AnyTracker
        if (seat := self._seat) is not None and not self.leads:
            self.weights.scan()
            self._native = Following(seat, client, self._everys)
            self._native.may_go_back = seat.shards > 1 and self._settings.if_exists == "resume"
            return
        if seat is not None:
            options.set_shard(seat.shard, seat.shards, seat.job_id)
        with self._announcing(options.await_state):
            try:
                self._native = self._call(_native.Tracker, self.weights, options)
            except Mismatch as error:
                # A run that an earlier release began has the tables of a base that it ignores.
                has_tables = self.weights.count_tables_as_buffers()
                names = left_out_of_run(
                    client, seat.shard_name if seat else self.name, self.weights, self._settings
                )
                if not (has_tables or names):
                    raise
                self.weights.left_out = self._untaught = names
                self._mismatch = str(error)
                self._native = self._call(_native.Tracker, self.weights, options)

    def _announcing(self, awaits_state: bool = False) -> contextlib.AbstractContextManager[None]:
        """For what begins a run, which the ranks that follow this one wait for."""
        if self._seat is None or not self.leads:
            return contextlib.nullcontext()
        return self._seat.announcing(
            lambda: describe(cast(_native.Tracker, self._native), awaits_state)
        )

    def _make_lock(self) -> None:
        self._lock = threading.RLock()
        # Makes a native call under the lock, and then passes on what the tracker had to say.
        self._call = _native.caller(self._lock, _open_trackers.in_call, self._inbox, _pass_on)

    def _warn_if_apart(self) -> None:
        if len(set(steps := self._resumed_at)) > 1:
            message = (
                f'model "{self.name}": its shards were resumed at steps {min(steps)} to '
                f"{max(steps)}, and are a mix of those until the next push or load"
            )
            warnings.warn(message, AverageWarning, stacklevel=4)

    def _refuse_push(self) -> NoReturn:
        if self._untaught:
            raise Mismatch(f"{self._mismatch}, or if it is a teacher's, call teach() first")
        raise Error(f'model "{self.name}": the model holds its average, which must not be pushed')

    def _sharded(self) -> list[Entry]:
        if not self.leads and self._seat is not None and self._seat.all_boards:
            self.weights.scan()  # No push has looked at the model.
        return [entry for entry in self.weights.scanned if entry.owner is not None]

    def _detach(self) -> None:
        self._closed.set()
        while self._hooks:
            self._hooks.pop().remove()
        self.give_up_name()

    def _end_idle_loans(self) -> None:
        """Ends a loan from a GPU once it has reached the host, and any other in a pause."""
        while not self._closed.is_set():
            was_rung = self._inbox.await_bell(_IDLE_LOAN_POLL_SECONDS)
            if not self._closed.is_set() and self._lock.acquire(timeout=was_rung * _CALL_SECONDS):
                try:
                    self._native.end_idle_loan()
                finally:
                    self._lock.release()

    def _join_loan_thread(self) -> None:
        """Or it could drop the last reference to the tracker while Python exits, which aborts."""
        if self._loan_thread is not None and self._loan_thread is not threading.current_thread():
            self._inbox.ring()
            self._loan_thread.join()


def _pass_on(inbox: _native.Inbox) -> None:
    for kind, text in inbox.take():
        if kind == _native.NoticeKind.warning:
            warnings.warn(text, AverageWarning, stacklevel=4)
        else:
            quiet = kind == _native.NoticeKind.info
            logger.log(logging.INFO if quiet else logging.WARNING, "%s", text)


def _push_arguments(
    step: int | None, decay: _Decay, samples: int | None
) -> tuple[int | None, float | None, dict[str, float], int | None]:
    decays: dict[str, float] = {}
    if decay is not None and isinstance(decay, Mapping):
        decays = {
            _arguments.text("a track's name", track): _arguments.number("decay", value)
            for track, value in decay.items()
        }
        decay = None
    return (
        None if step is None else _arguments.integer("step", step),
        None if decay is None else _arguments.number("decay", decay),
        decays,
        None if samples is None else _arguments.integer("samples", samples),
    )
