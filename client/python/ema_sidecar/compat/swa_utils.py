"""A drop-in for ``torch.optim.swa_utils``. All but `AveragedModel` is PyTorch's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import (
    SWALR,
    get_ema_avg_fn,
    get_ema_multi_avg_fn,
    get_swa_avg_fn,
    get_swa_multi_avg_fn,
    update_bn,
)
from typing_extensions import Unpack

from ema_sidecar._schedules import Constant, Schedule, Uniform
from ema_sidecar.compat._core._in_trainer import elementwise
from ema_sidecar.compat._core._live import Rules
from ema_sidecar.compat._core._model_copy import ModelCopy
from ema_sidecar.compat._core._module import AveragedModule
from ema_sidecar.compat._core._parameter_list import Device
from ema_sidecar.compat._core._shell import is_buffer, is_whole_number
from ema_sidecar.compat._options import Options

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]


def _code_of(function: Any) -> tuple[object, object]:
    """Of a function and of what it decorates. A wrapper around a stock one has other code."""
    inner = getattr(function, "__wrapped__", None)
    return getattr(function, "__code__", None), getattr(inner, "__code__", None)


# By whether the function takes lists.
_EMA = _code_of(get_ema_avg_fn()), _code_of(get_ema_multi_avg_fn())
_SWA = _code_of(get_swa_avg_fn()), _code_of(get_swa_multi_avg_fn())


def _decay_of(stock: Any) -> float:
    inner = stock.__wrapped__
    return float(inner.__closure__[inner.__code__.co_freevars.index("decay")].cell_contents)


def _stock_rules(copy: ModelCopy, use_buffers: bool, is_mean: bool) -> Rules:
    """The stock functions blend integers too and truncate them, which the daemon never does."""
    copied = frozenset() if use_buffers else copy.keys(is_buffer)
    # The mean subtracts, which booleans cannot.
    booleans = copy.keys(lambda member: is_mean and member.kind.dtype == torch.bool)
    return Rules(copied, custom=copy.keys(is_whole_number) - booleans - copied)


def _custom_rules(copy: ModelCopy, use_buffers: bool, name: str) -> Rules:
    copied = frozenset() if use_buffers else copy.keys(is_buffer)
    obstacle = f"the daemon cannot run the averaging function {name}"
    return Rules(copied, custom=frozenset(copy.members) - copied, obstacle=obstacle)


class AveragedModel(AveragedModule):
    """Takes the original's arguments and the `Options`.

    The daemon does the work of the stock averaging functions. Any other runs in the trainer.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: nn.Module,
        device: Device = None,
        avg_fn: Callable[..., Tensor] | None = None,
        multi_avg_fn: Callable[..., None] | None = None,
        use_buffers: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError("Only one of avg_fn and multi_avg_fn should be provided")
        super().__init__(options)
        self.avg_fn = avg_fn
        self.multi_avg_fn = multi_avg_fn
        self.use_buffers = use_buffers
        self.register_buffer("n_averaged", torch.tensor(0, dtype=torch.long, device=device))
        self._copy = ModelCopy(self._average, model, supplied=False)
        self._copy.move(device)

    def update_parameters(self, model: nn.Module) -> None:
        """Hands the model's weights to the daemon. The first update is a copy."""
        copy, count = self._copy, int(self.n_averaged)
        copy.settle()
        takes_lists = self.multi_avg_fn is not None
        function = self.multi_avg_fn if takes_lists else self.avg_fn
        code = _code_of(function)
        schedule: Callable[[], Schedule] = Uniform
        if code == _EMA[takes_lists]:
            decay = _decay_of(function)
            schedule = functools.partial(Constant, decay, start=1)
            rules = copy.rules(_stock_rules, self.use_buffers, False)
            blend = elementwise(lambda average, weights: decay * average + (1 - decay) * weights)
        elif function is None or code == _SWA[takes_lists]:
            decay = count / (count + 1)
            rules = copy.rules(_stock_rules, self.use_buffers, True)
            blend = elementwise(lambda mean, weights: mean + (weights - mean) / (count + 1))
        else:
            decay, blend = 1.0, self._blend
            name = getattr(function, "__name__", type(function).__name__)
            rules = copy.rules(_custom_rules, self.use_buffers, name)
        copy.update(model, decay if count else 0, schedule, rules, count + 1, blend)
        self.n_averaged.add_(1)

    def _blend(self, averages: list[Tensor], weights: list[Tensor]) -> None:
        groups: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
        for average, weight in zip(averages, weights, strict=True):
            if self.multi_avg_fn is None and self.avg_fn is not None:
                count = self.n_averaged.to(average.device)
                average.copy_(self.avg_fn(average.detach(), weight.detach(), count))
            else:
                ours, theirs = groups.setdefault((average.device, average.dtype), ([], []))
                ours.append(average.detach())
                theirs.append(weight.detach())
        for (device, _), lists in groups.items():
            assert self.multi_avg_fn is not None
            self.multi_avg_fn(*lists, self.n_averaged.to(device))
