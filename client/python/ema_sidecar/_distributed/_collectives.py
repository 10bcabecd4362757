"""Passes what the main process has to the other processes of a data-parallel job."""

import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from ema_sidecar._errors import Error

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Ranks:
    """The job as its framework sees it, which may be one process inside a larger group."""

    is_main: bool = True
    count: int = 1
    # Where the process group wants its tensors.
    device: torch.device | None = None

    def agree(self, compute: Callable[[], _Result]) -> _Result:
        """Runs `compute` in every process. Each gets the main one's result, or any one's error."""
        if self.count == 1:
            return compute()
        if not dist.is_initialized():
            raise Error(
                f"the average cannot reach all {self.count} processes, since torch.distributed has "
                "no process group; use it before the group is destroyed"
            )
        try:
            result = compute()
        except BaseException as error:
            self._exchange(_portable(error))
            raise
        outcomes = self._exchange(result)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return cast("_Result", outcomes[0])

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
        if self.count == 1 and value is not None:
            return value
        used = buffer[: like.nbytes]  # As bytes, since no backend knows every dtype.
        shared = used.view(like.dtype).view(like.shape)
        if value is not None:
            shared.copy_(value)
        if used.numel() > 0:
            dist.broadcast(used, src=0)
        return shared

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
