"""A drop-in for ``torch.optim.swa_utils``. All but `AveragedModel` is PyTorch's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Unpack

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

from ema_sidecar._errors import InvalidArgument
from ema_sidecar._schedules import Constant, Schedule, Uniform
from ema_sidecar.compat._live import Rules
from ema_sidecar.compat._model_copy import ModelCopy
from ema_sidecar.compat._module import ModuleDropIn
from ema_sidecar.compat._options import Options
from ema_sidecar.compat._parameter_list import Device

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]


def _code_of(function: Callable[..., Any]) -> object:
    return getattr(inspect.unwrap(function), "__code__", None)


_EMA = _code_of(get_ema_avg_fn()), _code_of(get_ema_multi_avg_fn())
_SWA = _code_of(get_swa_avg_fn()), _code_of(get_swa_multi_avg_fn())


def _decay_of(function: Callable[..., Any] | None) -> float | None:
    """None for the plain mean."""
    if function is None or _code_of(function) in _SWA:
        return None
    if _code_of(function) in _EMA:
        stock: Any = inspect.unwrap(function)
        cell = stock.__closure__[stock.__code__.co_freevars.index("decay")]
        return float(cell.cell_contents)
    raise InvalidArgument(
        f"the averaging function {getattr(function, '__qualname__', function)} cannot run out of "
        "process; pass one from get_ema_multi_avg_fn, get_ema_avg_fn, get_swa_multi_avg_fn or "
        "get_swa_avg_fn, or give ema_sidecar.Tracker.push a decay"
    )


class AveragedModel(ModuleDropIn):
    """Takes the original's arguments, with the stock averaging functions, and the `Options`."""

    _CHILD = "module"
    _copy: ModelCopy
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
        _decay_of(multi_avg_fn or avg_fn)
        super().__init__(options)
        self.avg_fn = avg_fn
        self.multi_avg_fn = multi_avg_fn
        self.use_buffers = use_buffers
        self.register_buffer("n_averaged", torch.tensor(0, dtype=torch.long, device=device))
        self._copy = ModelCopy(self._average, model, supplied=False)
        self._copy.move(device)
        self._buffer_keys = frozenset(key for key, m in self._copy.members.items() if m.is_buffer)

    @property
    def module(self) -> nn.Module:
        """A module that holds the average. It is built when it is asked for."""
        return self._copy.get()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def update_parameters(self, model: nn.Module) -> None:
        """Hands the model's weights to the daemon. The first update is a copy."""
        count, decay = int(self.n_averaged), _decay_of(self.multi_avg_fn or self.avg_fn)

        def schedule() -> Schedule:
            return Uniform() if decay is None else Constant(decay, start=1)

        now = count / (count + 1) if decay is None or count == 0 else decay
        rules = Rules() if self.use_buffers else Rules(self._buffer_keys)
        self._copy.update(model, now, schedule, rules, count + 1)
        self.n_averaged.add_(1)
