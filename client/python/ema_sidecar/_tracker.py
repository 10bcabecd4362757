"""Pushes a model's weights to the daemon as it trains."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar, cast

import torch

from ema_sidecar import _arguments, _native, _open_trackers, _programs
from ema_sidecar._client import Client
from ema_sidecar._credentials import Credentials, native_credentials
from ema_sidecar._distributed._following import Following, describe
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._distributed._seat import Seat
from ema_sidecar._errors import AlreadyExists, AverageWarning, Error, Mismatch
from ema_sidecar._schedules import Schedule, by_track, to_native
from ema_sidecar._snapshot import Snapshot, prepare_load
from ema_sidecar._torch import _entries, _modes, _optimizers
from ema_sidecar._torch._swap import Kept, Temporary, swap
from ema_sidecar._torch._weights import Weights
from ema_sidecar._tracking import _deltas, _fence, _state

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle

_Result = TypeVar("_Result")
_logger = logging.getLogger("ema_sidecar")
_IDLE_LOAN_POLL_SECONDS = 0.2
_DEEPSPEED_ADVICE = "; under DeepSpeed, pass the engine or the optimizer that initialize() returns"


class Tracker:
    """Registers a model with the daemon, with its present weights as step 0.

    With no address set and nobody listening, it starts a daemon itself. It stays open until
    `close`, the end of a ``with`` block, or the end of the process.

    In a ``torch.distributed`` job, create it and call it alike on every rank. Each rank pushes its
    own shard, and of ranks with the same weights and daemon, only one pushes.

    Args:
        source: A module, or a mapping of name to tensor.
        name: What evaluators ask for.
        schedule: One schedule, whose track is ``"default"``, or a mapping of track name to
            schedule.
        optimizer: The optimizer or optimizers that write the weights, or ``"manual"``. Given one,
            the tracker lends the weights instead of copying them. DeepSpeed's engine counts as
            one. See `attach`.
        address: ``unix:PATH`` or ``HOST:PORT``. By default ``$EMA_SIDECAR_ADDRESS``, or else the
            user's private socket.
        transport: ``"auto"`` takes the first that works of ``"cuda-ipc"``, ``"shm"`` and
            ``"stream"``. ``"delta"`` sends only what has changed since the last push.
        shadow_device: ``"cpu"``, ``"cuda"`` for the weights' own GPU, ``"cuda:N"`` in this
            process's numbering, or a GPU's UUID. By default the daemon's ``--device``.
        shadow_dtype: ``torch.float32`` or ``torch.float64``, whatever the weights are.
        buffers: What happens to float buffers.
        frozen: What happens to parameters that need no gradient. ``"once"`` stores them at
            registration, and averages them if they thaw.
        copy_names: Globs of tensors that are copied instead of averaged.
        ignore_names: Globs of tensors that are left out.
        if_exists: What happens when the daemon has a model of this name. After ``"resume"``, the
            first push must name its step.
        on_error: With ``"continue"``, a daemon that fails during training brings a warning
            instead of an exception.
        timeout: Seconds without progress, after which the daemon counts as hung.
        credentials: A token and TLS files. By default they come from the environment.
    """

    def __init__(
        self,
        source: _entries.Source,
        *,
        name: str,
        schedule: Schedule | Mapping[str, Schedule],
        optimizer: _optimizers.Optimizers | None = None,
        address: str | None = None,
        transport: Literal["auto", "cuda-ipc", "shm", "stream", "delta"] = "auto",
        shadow_device: str | torch.device | None = None,
        shadow_dtype: torch.dtype = torch.float32,
        buffers: Literal["average", "copy"] = "average",
        frozen: Literal["once", "copy", "average", "ignore"] = "once",
        copy_names: str | Iterable[str] = (),
        ignore_names: str | Iterable[str] = (),
        if_exists: Literal["error", "resume", "replace"] = "error",
        on_error: Literal["raise", "continue"] = "raise",
        timeout: float | None = 30,
        credentials: Credentials | None = None,
    ) -> None:
        choice = _arguments.choice
        frozen = choice("frozen", frozen, "once", "copy", "average", "ignore")
        if_exists = choice("if_exists", if_exists, "error", "resume", "replace")
        self._inbox = _native.Inbox()
        options = _native.TrackerOptions(
            _arguments.optional_text("address", address),
            _arguments.seconds("timeout", timeout),
            _arguments.dtype_choice("shadow_dtype", shadow_dtype, torch.float32, torch.float64),
            choice("on_error", on_error, "raise", "continue") == "raise",
            self._inbox,
        )
        options.set_credentials(native_credentials(credentials))
        options.name = _arguments.text("name", name)
        options.tracks = _tracks(schedule)
        schedules = by_track(schedule)
        self._is_archived = any(one._archiving() for one in schedules.values())
        self._everys = {track: one.every for track, one in schedules.items()}
        options.transport = _native.Transport[_arguments.transport(transport).replace("-", "_")]
        options.shadow_device = _arguments.optional_device("shadow_device", shadow_device)
        options.rules = _native.RuleOptions(
            _native.Rule[choice("buffers", buffers, "average", "copy")],
            _native.Rule[frozen],
            _arguments.globs("copy_names", copy_names),
            ignored := _arguments.globs("ignore_names", ignore_names),
        )
        options.if_exists = _native.IfExists[if_exists]
        options.threads = torch.get_num_threads()
        options.daemon_program = _programs.daemon()
        guards = [] if optimizer is None else _optimizers.guards(optimizer)

        client = Client(address, timeout, credentials=credentials)
        self._key = (client.address, name)
        self._shadow_dtype = shadow_dtype
        self._weights = self._prepare(source, options)
        if frozen != "ignore":
            self._weights.stores_frozen = lambda one: not _native.matches_any(ignored, one)
        self._lock = threading.RLock()
        self._hooks: list[RemovableHandle] = []
        self._swaps: list[Kept] = []
        self._closed = threading.Event()
        self._loan_thread: threading.Thread | None = None

        old = _open_trackers.by_name.get(self._key)
        if old is not None and if_exists != "resume":
            options.if_exists = _native.IfExists.replace
        if old is not None:
            with contextlib.suppress(Error):
                old.wait()
        # The old one is closed only now, so that a mistake in the arguments costs nothing.
        self._leading: Seat | None = None
        seat = self._take_seat(client, dict(schedules))
        self._native: _state.AnyTracker = self._open(client, options, seat)
        self._resumed_at = seat.furthest_step() if seat and if_exists == "resume" else 0
        if old is not None:
            with contextlib.suppress(Error):
                old.close()
        _open_trackers.by_name[self._key] = self
        if guards:
            self.attach(guards)
        if old is not None:
            fate = "taken over" if if_exists == "resume" else "replaced"
            message = f'model "{name}": its tracker in this process was closed and {fate}'
            warnings.warn(message, AverageWarning, stacklevel=2)

    @property
    def name(self) -> str:
        """The model's name."""
        return self._key[1]

    @property
    def address(self) -> str:
        """The daemon's address."""
        return self._key[0]

    @property
    def step(self) -> int:
        """The last step that was pushed."""
        with self._lock:
            return max(self._native.step, self._resumed_at)

    def push(
        self,
        step: int | None = None,
        *,
        decay: float | Mapping[str, float] | None = None,
        samples: int | None = None,
    ) -> None:
        """Hands the weights over, and returns without waiting for the daemon.

        Args:
            step: From 1, and by default the last one plus 1. The last one again is ignored. After
                a gap, the decay is the product of the decays of all the steps covered.
            decay: Overrides the schedule for each step covered. A mapping, for several tracks.
            samples: How many there were since the last push.

        Raises:
            StepError: The step is behind the last one.
            Mismatch: A tensor's name, shape or dtype is not as registered. See `refresh`.
            Unavailable: The daemon is gone or hung, and ``on_error`` is ``"raise"``.
        """
        if self._swaps:
            self._refuse_push()
        self._call(self._native.push, *_push_arguments(step, decay, samples))

    def push_delta(
        self,
        deltas: Mapping[str, _deltas.Delta],
        step: int | None = None,
        *,
        decay: float | Mapping[str, float] | None = None,
        samples: int | None = None,
    ) -> None:
        """As `push`, for weights that are those of the last push plus `deltas`.

        Call it after adding them to the model. Tensors that are not named have not changed, and
        their averages still move. On an error nothing has changed.

        Args:
            deltas: By name, a tensor of the same shape; a sparse COO tensor, such as an embedding's
                gradient; or a pair of row indices and rows.

        Raises:
            Mismatch: A name, a shape or a kind of dtype is not the model's.
            InvalidArgument: A row is out of range, or the tensor is stored once.
        """
        if self._swaps:
            self._refuse_push()
        alive: list[torch.Tensor] = []
        native = _deltas.to_native(deltas, alive)
        self._call(self._native.push_delta, native, *_push_arguments(step, decay, samples))

    def attach(self, optimizer: _optimizers.Optimizers) -> None:
        """Turns lending on for the parameters of one more optimizer, or of several.

        A hook on each calls `fence` before it steps. A loop that no hook can guard passes
        ``"manual"``, and calls `fence` itself before it writes to any parameter.
        """
        with self._lock:
            if self._closed.is_set():
                raise Error(f'model "{self.name}": its tracker is closed')
            for one in _optimizers.guards(optimizer):
                if one in self._weights.fences:
                    continue
                if not isinstance(one, str):
                    self._hooks.append(_fence.install(one, self.fence))
                self._weights.fences.append(one)
            _modes.watch(self._weights.fences)
            if not self._weights.is_guarded():
                _logger.warning(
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
        """Ends the current loan, after which the weights may be written."""
        self._call(self._native.fence)

    def wait(self) -> None:
        """Returns once every push has been applied."""
        self._call(self._native.wait)

    def snapshot(self, track: str | None = None) -> Snapshot:
        """Returns a track's average, by default the first's, with every earlier push in it."""
        native = self._call(self._native.snapshot, _arguments.optional_text("track", track))
        return Snapshot(native, self._sharded())

    def use_average(self, track: str | None = None) -> Temporary:
        """A context that swaps the average into the model, and the training weights back.

        They come back whole after an exception or Ctrl-C too. It holds a copy of them in host
        memory meanwhile. A push inside it raises.
        """

        def begin(kept: Kept) -> None:
            native = self._call(self._native.snapshot, _arguments.optional_text("track", track))
            try:
                averages = prepare_load(native, kept.source, skip_constants=True)
            except Mismatch as error:
                raise Mismatch(f"{error}; refresh() adopts the model as it now is") from None
            self._end_loan()
            kept.keep(entry for entry, _ in averages)
            _entries.write(kept.source, averages)

        return swap(self._weights.source, begin, self._swaps)

    def refresh(self) -> None:
        """Adopts the model as it now is, after tensors have come, gone or changed their shape.

        A tensor that is new, or has another shape, starts at its present value. One that has gone
        is dropped. The others keep their averages, and the step goes on. Frozen tensors are stored
        anew, also if only their values have changed. If nothing has changed, nothing happens.

        Raises:
            Unavailable: The daemon is gone or hung, whatever ``on_error`` is.
        """
        self._refresh()

    def state_dict(self) -> dict[str, Any]:
        """Returns every track and the step, with every earlier push in them.

        The result is self-contained, and loads with ``torch.load(..., weights_only=True)``. Of a
        sharded model it has this rank's parts, as DTensors.

        Raises:
            Unavailable: The daemon is gone or hung, whatever ``on_error`` is.
        """
        self._call(self._native.check_frozen)
        try:
            return self._call(_state.save, self._native, self._sharded(), self._is_archived)
        except AlreadyExists:
            # torch.distributed.checkpoint needs a state to load into, before it can load one.
            if Ranks.of_job().count == 1:
                raise
            entries = self._weights.entries()
            state = _state.before_first_push(
                self._native, entries, self._everys, self._shadow_dtype
            )
            return state | {"lineage": ""} if self._is_archived else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the averages and the step with saved ones, also with earlier ones.

        The tracker keeps its own schedules. On an error nothing has changed. But a load that timed
        out or was interrupted may have reached the daemon: the next call finds that out, and then
        goes on from the state, with a warning.

        Raises:
            Mismatch: The state has other tracks or tensors.
        """
        with self._announcing():
            self._call(_state.load, self._native, state, self._shadow_dtype, self._weights.entries)
        self._resumed_at = 0

    def close(self) -> None:
        """Waits for the pushes, ends the run, and moves lent weights back to ordinary memory.

        The daemon has then checkpointed the averages, and goes on serving them. Harmless to repeat.

        Raises:
            Unavailable: The daemon is gone, and ``on_error`` is ``"raise"``. It names the steps
                that are lost.
        """
        self._close(failed=False)

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Closes it. After an exception, watchers see the run as crashed."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
            return
        try:
            self._close(failed=True)
        except Error as second:
            _logger.error("%s", second)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Tracker cannot be pickled or copied; save its state_dict() instead")

    def __repr__(self) -> str:
        return f"Tracker(name={self.name!r}, address={self.address!r}, step={self.step})"

    def _prepare(self, source: _entries.Source, options: _native.TrackerOptions) -> Weights:
        """A subclass's turn to change the options, or what is read."""
        return Weights(source)

    def _take_seat(self, client: Client, description: object) -> Seat | None:
        """Returns None if this rank has the model to itself."""
        return Ranks.of_job().take_seat(client, self.name, description, self._weights)

    def _open(
        self, client: Client, options: _native.TrackerOptions, seat: Seat | None
    ) -> _state.AnyTracker:
        if seat is not None and not seat.leads:
            self._weights.scan()
            return Following(seat, client, self._everys)
        if seat is not None:
            options.set_shard(seat.shard, seat.shards, seat.job_id)
            self._leading = seat
        with self._announcing():
            try:
                self._native = self._call(_native.Tracker, self._weights, options)
            except Mismatch:
                # A run that an earlier release began has the tables of a base that it ignores.
                if not self._weights.count_tables_as_buffers():
                    raise
                self._native = self._call(_native.Tracker, self._weights, options)
        return self._native

    def _announcing(self) -> contextlib.AbstractContextManager[None]:
        """For what begins a run, which the ranks that follow this one wait for."""
        if self._leading is None:
            return contextlib.nullcontext()
        return self._leading.announcing(lambda: describe(cast(_native.Tracker, self._native)))

    def _refresh(self) -> list[str]:
        """Returns the names of the tensors that have changed, in the rank that pushes."""
        with self._announcing():
            names = self._call(self._native.refresh)
        if isinstance(self._native, Following):
            self._weights.scan()
        return names

    def _refuse_push(self) -> NoReturn:
        raise Error(f'model "{self.name}": the model holds its average, which must not be pushed')

    def _sharded(self) -> list[_entries.Entry]:
        return [entry for entry in self._weights.scanned if entry.owner is not None]

    def _call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Makes a native call, and then passes on what the tracker had to say."""
        with self._lock:
            try:
                _open_trackers.in_call.add(self)
                return function(*arguments)
            finally:
                _open_trackers.in_call.discard(self)
                for kind, text in self._inbox.take():
                    if kind == _native.NoticeKind.warning:
                        warnings.warn(text, AverageWarning, stacklevel=3)
                    else:
                        quiet = kind == _native.NoticeKind.info
                        _logger.log(logging.INFO if quiet else logging.WARNING, "%s", text)

    def _close(self, *, failed: bool) -> None:
        def check_and_close() -> None:
            try:
                if not failed:
                    self._native.check_frozen()
            finally:
                self._native.close(failed)

        with self._lock:
            if self._closed.is_set():
                return
            try:
                self._call(check_and_close)
            finally:
                # It is still open if a signal handler called this from within another call.
                if self._native.closed:
                    self._detach()
                    self._join_loan_thread()

    def _detach(self) -> None:
        _open_trackers.in_call.discard(self)
        self._closed.set()
        while self._hooks:
            self._hooks.pop().remove()
        if _open_trackers.by_name.get(self._key) is self:
            del _open_trackers.by_name[self._key]

    def _end_idle_loans(self) -> None:
        """Lets readers see the last step of a trainer that has paused, and so runs no fence."""
        while not self._closed.wait(_IDLE_LOAN_POLL_SECONDS):
            if self._lock.acquire(blocking=False):
                try:
                    self._native.end_idle_loan()
                finally:
                    self._lock.release()

    def _join_loan_thread(self) -> None:
        """Or it could drop the last reference to the tracker while Python exits, which aborts."""
        if self._loan_thread is not None and self._loan_thread is not threading.current_thread():
            self._loan_thread.join()

    def _end_loan(self) -> None:
        self._call(self._native.end_loan)

    def _end_loan_of(self, tensors: list[torch.Tensor]) -> None:
        if self._weights.overlaps(tensors):
            self._end_loan()

    def _prepare_for_exit(self) -> None:
        self._closed.set()
        self._join_loan_thread()
        self._call(self._native.prepare_for_exit)

    def _disown(self) -> None:
        """In a forked child, where the thread that held a lock may not exist."""
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._detach()


def _push_arguments(
    step: int | None, decay: float | Mapping[str, float] | None, samples: int | None
) -> tuple[int | None, float | None, dict[str, float], int | None]:
    decays: dict[str, float] = {}
    if decay is not None and isinstance(decay, Mapping):
        decays = {
            _arguments.text("a track's name", track): _arguments.number("decay", value)
            for track, value in decay.items()
        }
        decay = None
    return (
        _arguments.optional_integer("step", step),
        _arguments.optional_number("decay", decay),
        decays,
        _arguments.optional_integer("samples", samples),
    )


def _tracks(schedule: Schedule | Mapping[str, Schedule]) -> list[_native.TrackSpec]:
    return [
        _native.TrackSpec(_arguments.text("a track's name", name), to_native(one))
        for name, one in by_track(schedule).items()
    ]
