"""Reads averages and stats from a daemon."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, overload

import torch

from ema_sidecar import _arguments, _native
from ema_sidecar._credentials import Credentials, native_credentials
from ema_sidecar._errors import InvalidArgument, Unavailable
from ema_sidecar._snapshot import Snapshot

if TYPE_CHECKING:
    from types import EllipsisType


@dataclass(frozen=True)
class TrackStats:
    """Where one average stands."""

    name: str
    schedule: str
    step: int
    decay: float
    """Per step, in the last update."""
    half_life: float
    """In steps, at that decay."""
    applied: int
    skipped: int
    """Steps that were due and never applied."""
    distance: float
    """The root-mean-square distance between the average and the last weights."""
    bytes: int
    """The size of one version of the track."""


@dataclass(frozen=True)
class ShardStats:
    """Where one rank's shard stands."""

    rank: int
    address: str
    state: str
    step: int
    answered_step: int
    rejected: int
    bytes_held: int


@dataclass(frozen=True)
class ModelStats:
    """What the daemon knows of a model and its run."""

    name: str
    run_id: str
    state: str
    """``"running"``, ``"finished"`` or ``"crashed"``."""
    step: int
    tensors: int
    applied: int
    repeated: int
    skipped: int
    """Steps that were due and never applied, for whatever reason."""
    rejected: int
    """Pushes that held NaN or infinity."""
    revoked: int
    """Pushes whose loan was disturbed, or that timed out."""
    disturbed: int
    """Those of them that a GPU had applied already."""
    last_update_seconds: float
    total_update_seconds: float
    trainer_wait_seconds: float
    """Spent in ``push`` and the fence, in all."""
    bytes_held: int
    """All the daemon's memory behind the model, ``reader_bytes`` included."""
    reader_bytes: int
    transport: str
    capture: str
    """Of the last push: ``"lend"`` or ``"copy"``."""
    device: str
    shadow_dtype: str
    tracks: dict[str, TrackStats]
    durable_step: int | None = None
    """The step of this run's newest checkpoint, if it has one."""
    checkpoints: int = 0
    checkpoint_failures: int = 0
    checkpoint_error: str = ""
    """Why the last checkpoint failed. Empty if it did not."""
    last_checkpoint_seconds: float = 0.0
    answered_step: int = 0
    """The last push that was answered, whether or not it was applied."""
    last_push_bytes: int = 0
    """What the last push sent over gRPC, after its header."""
    shards: list[ShardStats] = field(default_factory=list)
    """Of a sharded model. The other fields then sum its shards up."""
    late_ranks: list[int] = field(default_factory=list)
    """Those that are behind the furthest."""
    missing_ranks: list[int] = field(default_factory=list)
    """Those that none of this client's daemons has."""


class Client:
    """Reads from a daemon, which need not be running yet. Safe to share between threads.

    Args:
        address: ``unix:PATH`` or ``HOST:PORT``. By default ``$EMA_SIDECAR_ADDRESS``, or else the
            user's private socket. A list, for a model that is sharded over several daemons.
        timeout: Seconds without progress, after which the daemon counts as hung.
        credentials: A token and TLS files. By default they come from the environment.
    """

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        timeout: float | None = 30,
        *,
        credentials: Credentials | None = None,
    ) -> None:
        self._timeout = _arguments.seconds("timeout", timeout)
        if isinstance(address, list | tuple):
            self._addresses = [_arguments.text("an address", one) for one in address]
        else:
            self._addresses = [_arguments.optional_text("address", address)]
        if not self._addresses:
            raise InvalidArgument("the list of addresses is empty; None takes the default one")
        first, *others = self._addresses
        self._native = _native.Client(first, self._timeout, native_credentials(credentials), others)

    @property
    def address(self) -> str:
        """The address in use, or the first of them."""
        return self._native.address

    def snapshot(
        self,
        name: str,
        track: str | None = None,
        *,
        min_step: int | None = None,
        dtype: torch.dtype | None = None,
        names: str | Iterable[str] | None = None,
        step: int | None = None,
        mixed_steps: bool = False,
        timeout: float | EllipsisType | None = ...,
    ) -> Snapshot:
        """Takes the newest version of a model, and of a sharded one a step that all shards have.

        Args:
            name: The model.
            track: By default the first.
            min_step: Waits for the daemon, the model and this step.
            dtype: Casts real floats to this. An overflow is an error.
            names: Takes only the tensors that match these globs.
            step: Takes just this step: the present one, one to come, or one that another snapshot
                of a sharded model still has pinned.
            mixed_steps: Takes each shard at whatever step it has, as after the death of a rank.
            timeout: The longest wait for a step, in seconds. By default it is the client's
                timeout, and None waits for ever.
        """
        return Snapshot(
            self._native.snapshot(
                _arguments.text("name", name),
                _selection(track, dtype, names),
                _arguments.optional_integer("min_step", min_step),
                self._timeout if timeout is ... else _arguments.seconds("timeout", timeout),
                _arguments.optional_integer("step", step),
                bool(mixed_steps),
            )
        )

    def watch(
        self,
        name: str,
        every: int = 1,
        *,
        track: str | None = None,
        dtype: torch.dtype | None = None,
        names: str | Iterable[str] | None = None,
        ignore_finished: bool = False,
        timeout: float | None = None,
    ) -> Iterator[Snapshot]:
        """Follows a run, and yields its newest version each time, so a slow reader skips steps.

        It waits for the daemon and the model, so it may start first. The run's last version is
        always yielded. After that the loop ends if the run finished, and raises `TrainerCrashed`
        if it did not.

        Args:
            name: The model.
            every: The least distance between two steps that are yielded.
            track: As in `snapshot`, and so are ``dtype`` and ``names``.
            ignore_finished: If the run that is there now is over, waits for the next one.
            timeout: The longest wait for one snapshot, in seconds.
        """
        watcher = self._native.watch(
            _arguments.text("name", name),
            _selection(track, dtype, names),
            _arguments.integer("every", every),
            bool(ignore_finished),
            _arguments.seconds("timeout", timeout),
        )
        return map(Snapshot, iter(watcher.next, None))

    @overload
    def stats(self, name: None = None) -> list[ModelStats]: ...
    @overload
    def stats(self, name: str) -> ModelStats: ...
    def stats(self, name: str | None = None) -> ModelStats | list[ModelStats]:
        """Returns the stats of one model, or a list of every model's."""
        if name is None:
            return _parse_stats(self._native.all_stats())
        return _parse_stats(self._native.stats(_arguments.text("name", name)))[0]

    def models(self) -> list[str]:
        """Returns the models' names, sorted."""
        return self._native.models()

    @overload
    def checkpoint(self, name: None = None) -> dict[str, int]: ...
    @overload
    def checkpoint(self, name: str) -> int: ...
    def checkpoint(self, name: str | None = None) -> int | dict[str, int]:
        """Waits until a model's newest version is on the disk, and returns its step.

        With no name it does so for every model that is not transient, and returns each one's step.
        """
        if name is None:
            return self._native.checkpoint_all()
        return self._native.checkpoint(_arguments.text("name", name))

    def delete(self, name: str, checkpoints: bool = False) -> None:
        """Has the daemon forget a model. Snapshots that are held stay valid.

        Args:
            name: The model.
            checkpoints: Also removes its checkpoints, even if it was deleted before. Otherwise they
                stay on the disk, and no daemon restores them.
        """
        self._native.delete(_arguments.text("name", name), bool(checkpoints))

    def health(self) -> bool:
        """Returns whether a daemon is serving at the address."""
        try:
            self._native.health()
        except Unavailable:
            return False
        return True

    def __repr__(self) -> str:
        return f"Client({self.address if len(self._addresses) == 1 else self._addresses!r})"


def _selection(
    track: str | None, dtype: torch.dtype | None, names: str | Iterable[str] | None
) -> _native.Selection:
    floats = torch.float16, torch.bfloat16, torch.float32, torch.float64
    cast = "" if dtype is None else _arguments.dtype_choice("dtype", dtype, *floats)
    globs = [] if names is None else _arguments.globs("names", names)
    if names is not None and not globs:
        raise InvalidArgument("names is empty; None takes every tensor")
    return _native.Selection(_arguments.optional_text("track", track), cast, globs)


def _parse_stats(text: str) -> list[ModelStats]:
    def finite_or_not(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {
            key: math.inf if value is None and key != "durable_step" else value
            for key, value in pairs
        }

    models = json.loads(text, object_pairs_hook=finite_or_not)
    for model in models:
        model["tracks"] = {track["name"]: TrackStats(**track) for track in model["tracks"]}
        model["shards"] = [ShardStats(**shard) for shard in model["shards"]]
    return [ModelStats(**model) for model in models]
