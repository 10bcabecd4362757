"""Pushes a model's weights to the daemon as it trains."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NoReturn

import torch

from ema_sidecar._credentials import Credentials
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._errors import Error, InvalidArgument, Mismatch, logger
from ema_sidecar._schedules import Schedule, by_track, has_blocks
from ema_sidecar._snapshot import Snapshot, moving_values
from ema_sidecar._torch import _entries, _optimizers
from ema_sidecar._torch._pairing import Names
from ema_sidecar._torch._swap import KeptWeights, Swap
from ema_sidecar._torch._weights import Weights
from ema_sidecar._tracking import _deltas
from ema_sidecar._tracking._settings import Settings
from ema_sidecar._tracking._swap_in import swap_in
from ema_sidecar._tracking._teachers import Request
from ema_sidecar._tracking._tracker_core import TrackerCore


class Tracker:
    """Registers a model with the daemon, with its present weights as step 0.

    With no address set and nobody listening, it starts a daemon itself. It stays open until
    `close`, the end of a ``with`` block, or the end of the process. At the end of the process its
    pushes are applied, and the run counts as finished if the exit status is 0. A ``with`` block
    that ends in an exception leaves the run crashed.

    In a ``torch.distributed`` job, create it and call it alike on every rank. Each rank pushes its
    own shard, and of ranks with the same weights and daemon, only one pushes. For a sharded model
    it waits for the other ranks, and checks that their parts cover each tensor once and that their
    schedules agree.

    Args:
        source: A module, or a mapping of name to tensor. It is looked at again at every push.
        name: What evaluators ask for. 1 to 255 bytes, with no control characters. Without one,
            the model gets a name that no other has, has no checkpoints, and goes when the tracker
            is closed or its process ends.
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
        copy_names: Globs of tensors that are copied instead of averaged. A ``*`` also matches dots.
            A glob that matches nothing brings a warning.
        ignore_names: Globs of tensors that are left out.
        if_exists: What happens when the daemon has a model of this name. ``"replace_ended"``
            starts again if that run is over, and raises `AlreadyExists` if its trainer is alive.
            ``"replace"`` and ``"resume"`` take the model even from a live trainer. After
            ``"resume"``, the first push must name its step.
        on_error: With ``"continue"``, a daemon that fails during training brings a warning
            instead of an exception.
        timeout: Seconds without progress, after which the daemon counts as hung. It is also how
            long the tracker waits for a daemon, at first and after one has died.
        credentials: A token and TLS files. By default they come from the environment.
        when_busy: With ``"skip"``, a push that would have to wait for the daemon becomes a gap at
            once, and the next one carries its ``decay`` and ``samples``. Weights on the CPU are
            then copied and not lent. A sharded model, `push_delta` and `teach` refuse it.
    """

    def __init__(
        self,
        source: _entries.Source,
        *,
        name: str | None = None,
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
        if_exists: Literal["error", "resume", "replace", "replace_ended"] = "error",
        on_error: Literal["raise", "continue"] = "raise",
        timeout: float | None = 30,
        credentials: Credentials | None = None,
        when_busy: Literal["wait", "skip"] = "wait",
    ) -> None:
        ranks = Ranks.of_job()
        try:
            settings = Settings(
                optimizer=optimizer,
                address=address,
                transport=transport,
                shadow_device=shadow_device,
                shadow_dtype=shadow_dtype,
                buffers=buffers,
                frozen=frozen,
                copy_names=copy_names,
                ignore_names=ignore_names,
                if_exists=if_exists,
                on_error=on_error,
                timeout=timeout,
                credentials=credentials,
                when_busy=when_busy,
                transient=name is None,
            )
            if name is None:
                _check_needs_no_name(schedule, settings)
            if settings.when_busy == "skip" and _is_sharded(source):
                raise InvalidArgument(
                    'a sharded model cannot take when_busy="skip", since its shards would skip '
                    "different steps; raise the schedule's `every` instead"
                )
            self._core = TrackerCore(Weights(source), name, schedule, settings, ranks)
        except BaseException:
            ranks.give_up()
            raise
        if settings.optimizer:
            self.attach(settings.optimizer)

    @property
    def name(self) -> str:
        """The model's name."""
        return self._core.name

    @property
    def address(self) -> str:
        """The daemon's address."""
        return self._core.address

    @property
    def step(self) -> int:
        """The last step that was pushed."""
        return self._core.step

    def push(
        self,
        step: int | None = None,
        *,
        decay: float | Mapping[str, float] | None = None,
        samples: int | None = None,
    ) -> None:
        """Hands the weights over, and returns without waiting for the daemon.

        Args:
            step: From 1, and by default the last one plus 1. The last one again is ignored, unless
                it was skipped. After a gap, the decay is the product of the decays of all the steps
                covered. A first push that skips more than 1,000 steps warns that history is
                missing.
            decay: Overrides the schedule for each step covered. A mapping, for several tracks.
                The tracks of `PostHoc` and `Windows` take none.
            samples: How many there were since the last push.

        Raises:
            StepError: The step is behind the last one.
            Mismatch: A tensor's name, shape or dtype is not as registered. See `refresh`.
            Unavailable: The daemon is gone or hung, and ``on_error`` is ``"raise"``.
        """
        self._core.push(step, decay, samples)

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

        It works with every transport, and can take turns with `push`. Over TCP it sends only what
        has changed, unless the transport is ``"stream"``. It waits for the push before it, and for
        a GPU that a delta is on. The tracker keeps the sum in host memory.

        A float of any dtype can be added to any other, and rounds as ``Tensor.add_`` does. Integers
        need the same dtype. A step with NaN or infinity in a delta is left out, with all its
        deltas.

        If the model is never written, the deltas alone count. Otherwise the first call after a
        registration, a `push` or a load takes the weights from the model. Later calls do so for a
        tensor that was written and is not named, and for one on the CPU whose named elements are
        not the sum, which costs a copy of that tensor.

        Args:
            deltas: By name, a tensor of the same shape; a sparse COO tensor, such as an embedding's
                gradient; or a pair of row indices and rows. Of a sharded model, a delta has the
                shape of this rank's part.
            step: As in `push`.
            decay: As in `push`.
            samples: As in `push`.

        Raises:
            Mismatch: A name, a shape or a kind of dtype is not the model's.
            InvalidArgument: A row is out of range, or the tensor is stored once.
        """
        self._core.push_delta(deltas, step, decay, samples)

    def teach(
        self,
        teacher: _entries.Source,
        track: str | None = None,
        every: int = 1,
        lag: int = 1,
        buffers: bool = True,
        *,
        names: Names | None = None,
    ) -> None:
        """Fills `teacher` with the average, and has each later push keep it up to date.

        When the push of step n returns, the teacher holds the average of step
        ``every * ((n - lag) // every)``, in its own dtype and on its own device, whatever the
        timing. If that step had no update, it has the last one before it. It is written only here,
        and in a push at which that step changes. If that push is interrupted, the next call that
        waits for the daemon finishes it. An outage leaves the teacher as it was.

        To resume exactly, call this before you load the teacher's own saved weights, also if they
        are a part of the model's. With several ranks, each that has a tracker calls it. A second
        call for the same teacher changes its settings.

        Args:
            teacher: A module, or a mapping of name to tensor. It may lack some of the model's
                tensors. Those that the tracker ignores, or that it shares with the model, are left
                alone. If it is a part of the model, it is left out of the average from now on. A
                sharded teacher is laid out as the model is.
            track: By default the first.
            every: The teacher moves once in this many steps.
            lag: With 1, the update overlaps a training step. With 0 the push waits for it, and the
                teacher is that of an EMA in the trainer.
            buffers: With False the teacher keeps its own buffers, such as batch norm's statistics.
            names: Turns the teacher's names into the model's. A mapping replaces whole parts of a
                name, as ``{"teacher": "default"}`` does for a second adapter, and its key ``""``
                adds a prefix. A function returns the model's name, or None to leave the tensor
                alone. A copy of one of the model's modules needs neither, if only that one fits.

        Raises:
            Mismatch: A tensor of the teacher is not in the model, or has another shape or layout.
            InvalidArgument: ``when_busy`` is ``"skip"``, or a value is too large for the teacher's
                dtype. A later push raises the latter too, and its step still counts.
            Unavailable: The daemon is gone or hung, whatever ``on_error`` is.
        """
        self._core.teach(Request(teacher, track, every, lag, buffers, names))

    def attach(self, optimizer: _optimizers.Optimizers) -> None:
        """Turns lending on for the parameters of one more optimizer, or of several.

        A hook on each calls `fence` before it steps. A loop that no hook can guard passes
        ``"manual"``, and calls `fence` itself before it writes to any parameter.

        Args:
            optimizer: One, several or ``"manual"``. Wrappers such as Accelerate's are unwrapped. If
                ``step`` is given a closure, the fence comes after its first call.
        """
        self._core.attach(optimizer, self.fence)

    def fence(self) -> None:
        """Ends the current loan, after which the weights may be written."""
        self._core.fence()

    def wait(self) -> None:
        """Returns once every push has been applied, or has been reported as left out."""
        self._core.wait()

    def snapshot(self, track: str | None = None) -> Snapshot:
        """Returns a track's average, with every earlier push in it.

        Args:
            track: By default the first.
        """
        return self._core.snapshot(track)

    def use_average(self, track: str | None = None) -> Swap:
        """A context that swaps the average into the model, and the training weights back.

        They come back whole after an exception or Ctrl-C too. It holds a copy of them in host
        memory meanwhile, in the buffer that pushes are copied into if there is one. A push inside
        it raises.

        A tensor that gets another shape inside it stays as it is. Weights that pruning,
        ``weight_norm`` or ``spectral_norm`` compute are computed anew, and ``autocast`` forgets its
        casts.

        Args:
            track: By default the first.
        """

        core = self._core

        def read() -> dict[str, torch.Tensor]:
            snapshot = core.snapshot(track)
            try:
                return moving_values(snapshot, core.weights.source)
            except Mismatch as error:
                advice = "refresh() adopts the model as it now is, and keeps the other averages"
                raise Mismatch(f"{error}; {advice}") from None

        return Swap(
            lambda: KeptWeights(core.weights.source, core.swaps),
            lambda kept: swap_in(kept, read, core.end_loan, Ranks(), tracker=core),
        )

    def refresh(self) -> None:
        """Adopts the model as it now is, after tensors have come, gone or changed their shape.

        A tensor that is new, or has another shape, starts at its present value. One that has gone
        is dropped. The others keep their averages, and the step goes on. Frozen tensors are stored
        anew, also if only their values have changed, unless the model is sharded. If nothing has
        changed, nothing happens.

        It sends the averages to the daemon again, so the run gets a new ``run_id``, and every rank
        must call it. If you have made a new optimizer, `attach` that too. The archive of
        `PostHoc` or `Windows` goes on, and a new tensor counts there with its present average.

        Raises:
            Unavailable: The daemon is gone or hung, whatever ``on_error`` is.
        """
        self._core.refresh()

    def state_dict(self) -> dict[str, Any]:
        """Returns every track and the step, with every earlier push in them.

        The result is self-contained, and loads with ``torch.load(..., weights_only=True)``. Of a
        sharded model it has this rank's parts, as DTensors, or under FSDP1 as ShardedTensors.

        Raises:
            Unavailable: The daemon is gone or hung, whatever ``on_error`` is.
        """
        return self._core.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the averages and the step with saved ones, also with earlier ones.

        The tracker keeps its own schedules, and warns if they are not the saved ones. On an error
        nothing has changed. But a load that timed out or was interrupted may have reached the
        daemon: the next call finds that out, and then goes on from the state, with a warning.

        Args:
            state: What `state_dict` returned. A sharded model also takes a state of whole tensors.
                Any model takes the ``ema_sidecar.pt`` of a sharded ``Trainer`` checkpoint.

        Raises:
            Mismatch: The state has other tracks or tensors.
        """
        self._core.load_state_dict(state)

    def close(self) -> None:
        """Waits for the pushes, ends the run, and moves lent weights back to ordinary memory.

        Take the last `snapshot` or `state_dict` before it. Afterwards a model with no name is gone.
        Any other is checkpointed, and a `Client` can read it until another run takes the name.
        Harmless to repeat.

        Raises:
            Unavailable: The daemon is gone, and ``on_error`` is ``"raise"``. It names the steps
                that are lost.
        """
        self._core.close()

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Closes it. After an exception, watchers see the run as crashed."""
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
            return
        try:
            self._core.close(failed=True)
        except Error as second:
            logger.error("%s", second)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Tracker cannot be pickled or copied; save its state_dict() instead")

    def __repr__(self) -> str:
        return f"Tracker(name={self.name!r}, address={self.address!r}, step={self.step})"


def _check_needs_no_name(schedule: Schedule | Mapping[str, Schedule], settings: Settings) -> None:
    if settings.if_exists == "resume":
        raise InvalidArgument('if_exists="resume" needs the name of the model to resume')
    for one in by_track(schedule).values():
        if one._archiving():
            kind = "Windows" if has_blocks(one) else "PostHoc"
            raise InvalidArgument(
                f"{kind} needs a name, by which its archive is read after training"
            )


def _is_sharded(source: _entries.Source) -> bool:
    if isinstance(source, Mapping):
        return any(map(_entries.is_sharded, source.values()))
    return isinstance(source, torch.nn.Module) and _entries.has_shards(source)


def core_of(tracker: Tracker) -> TrackerCore:
    """For what builds on a user's tracker, and needs more than its public methods."""
    return tracker._core
