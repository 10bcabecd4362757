"""Passes what the main process has to the other processes of a data-parallel job."""

from collections.abc import Callable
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

    def share(self, compute: Callable[[], _Result]) -> _Result:
        """Runs `compute` in the main process. Every rank gets its result, or its `Error`."""
        if self.count == 1:
            return compute()
        if not dist.is_initialized():
            raise Error(
                f"the average cannot reach all {self.count} processes, since torch.distributed has "
                "no process group; use it before the group is destroyed"
            )
        outcome: list[object] = [None]
        if self.is_main:
            try:
                outcome[0] = compute()
            except Error as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, src=0)
        if isinstance(outcome[0], Error):
            raise outcome[0]
        return cast("_Result", outcome[0])

    def share_tensor(self, value: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
        """Returns the main process's `value`, which has the shape of `like`, on every rank."""
        if self.count == 1 and value is not None:
            return value
        shared = torch.empty(like.shape, dtype=like.dtype, device=self.device)
        if value is not None:
            shared.copy_(value)
        if shared.numel() > 0:
            # As bytes, since no backend knows every dtype.
            dist.broadcast(shared.view(-1).view(torch.uint8), src=0)
        return shared
