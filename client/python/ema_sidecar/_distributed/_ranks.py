"""The one way for trackers, integrations and drop-ins to deal with the other ranks."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from ema_sidecar import _native
from ema_sidecar._client import Client
from ema_sidecar._distributed import _election, _meeting, _pulse
from ema_sidecar._distributed._board import digest, to_note
from ema_sidecar._distributed._seat import Seat
from ema_sidecar._errors import Error
from ema_sidecar._torch._entries import why_unreadable
from ema_sidecar._torch._values import sample
from ema_sidecar._torch._weights import Weights
from ema_sidecar._torch._wrappers import is_replicated

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Ranks:
    """The processes that keep one average together. By default, this one alone.

    A framework's job may be one process inside a larger group. Seats are taken through the job's
    store, so some ranks may stay away. The other methods are collectives, which all must call.
    """

    is_main: bool = True
    count: int = 1
    # Where the process group wants its tensors.
    device: torch.device | None = None
    # With one, they agree through the store, and give up on a rank that makes no progress.
    timeout: float | None = None

    digest = staticmethod(digest)

    @classmethod
    def of_job(cls) -> Ranks:
        """All those of the default process group, if there is one."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        return cls(dist.get_rank() == 0, dist.get_world_size())

    @property
    def rank(self) -> int:
        return 0 if self.count == 1 else dist.get_rank()

    def watched(self, timeout: float) -> Ranks:
        """The same ranks with a timeout. From now on the others can see this one's progress."""
        if self.count > 1 and dist.is_initialized():
            _pulse.keep(timeout)
        return replace(self, timeout=timeout)

    def give_up(self) -> None:
        """Ranks that wait for this one do so for no more than their timeout."""
        if self.count > 1 and dist.is_initialized():
            _pulse.stop()

    def take_seat(
        self, client: Client, name: str, schedules: object, weights: Weights, *, is_named: bool
    ) -> Seat | None:
        """Among the trackers of this name. None if this rank has the model to itself.

        Unless it `is_named`, each rank has made up a name, and the seat has the one that counts.
        """
        if self.count == 1:
            return None
        entries = weights.entries()
        readable = [e for e in entries if not (e.problem or why_unreadable(e.tensor))]
        specs = [entry.spec for entry in readable]
        topic = name if is_named else None
        if any(entry.owner is not None for entry in entries):
            return _election.seat_among_shards(client, name, topic, repr(schedules), specs)
        # Buffers differ between replicas.
        trained = [entry for entry in readable if entry.role == _native.Role.trainable]
        values = digest(specs, [sample(entry.tensor).tolist() for entry in trained or readable])
        gate = "a tracker" if is_replicated(weights.source) else None
        return _election.seat_among_copies(
            client, name, topic=topic or specs, gate=gate, values=values, settings=repr(schedules)
        )

    def take_seat_by_description(
        self, client: Client, name: str, description: object, weights: Iterable[torch.Tensor]
    ) -> Seat | None:
        """The same among several ranks whose names for the model may differ, as drop-ins' do."""
        values = digest([sample(tensor).tolist() for tensor in weights])
        return _election.seat_among_copies(
            client, name, topic=description, gate=description, values=values
        )

    def each(self, compute: Callable[[], _Result]) -> list[_Result]:
        """Runs `compute` in every process. Each gets all results, as JSON, or any one's error."""
        if self.count == 1:
            return [compute()]
        if not dist.is_initialized():
            raise Error(
                f"the average cannot reach all {self.count} processes, since torch.distributed has "
                "no process group; use it before the group is destroyed"
            )
        if self.timeout is not None:
            return self._each_in_time(compute, self.timeout)
        try:
            result = compute()
        except BaseException as error:
            self._exchange(_portable(error))
            raise
        outcomes = self._exchange(result)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return cast("list[_Result]", outcomes)

    def agree(self, compute: Callable[[], _Result]) -> _Result:
        """As `each`, for the main process's result."""
        return self.each(compute)[0]

    def share(self, compute: Callable[[], _Result]) -> _Result:
        """As `agree`, for what the main process alone computes."""
        return cast("_Result", self.agree(lambda: compute() if self.is_main else None))

    def buffer_for(self, tensors: Iterable[torch.Tensor]) -> torch.Tensor:
        """For `share_tensor`, which then needs no memory that one rank might lack."""
        size = max((one.nbytes for one in tensors), default=0) if self.count > 1 else 0
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def share_tensor(
        self, value: torch.Tensor | None, like: torch.Tensor, buffer: torch.Tensor
    ) -> torch.Tensor:
        """Returns the main process's `value`, which has the shape of `like`, on every rank."""
        used = buffer[: like.nbytes]  # As bytes, since no backend knows every dtype.
        shared = used.view(like.dtype).view(like.shape)
        if value is not None:
            shared.copy_(value)
        if used.numel() > 0:
            dist.broadcast(used, src=0)
        return shared

    def _each_in_time(self, compute: Callable[[], _Result], timeout: float) -> list[_Result]:
        try:
            with _pulse.working(timeout):
                result = compute()
        except BaseException as error:
            with contextlib.suppress(Error):
                _meeting.meet(to_note(error), timeout)
            raise
        return [note["result"] for note in _meeting.meet({"result": result}, timeout)]

    def _exchange(self, outcome: object) -> list[object]:
        outcomes: list[object] = [None] * dist.get_world_size()
        with torch._C._InferenceMode(False):  # gloo's threads cannot write to inference tensors.
            dist.all_gather_object(outcomes, outcome)
        return outcomes


def _portable(error: BaseException) -> BaseException:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return Error(f"rank {dist.get_rank()} has failed: {error!r}")
    return copy
