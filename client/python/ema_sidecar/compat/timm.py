"""A drop-in for ``timm.utils.ModelEmaV3``."""

from __future__ import annotations

from typing import Any, Unpack

import torch
from torch import nn

from ema_sidecar._schedules import Constant, InversePower, Schedule
from ema_sidecar.compat import _curves
from ema_sidecar.compat._live import Rules, find
from ema_sidecar.compat._model_copy import ModelCopy
from ema_sidecar.compat._module import ModuleDropIn
from ema_sidecar.compat._options import Options
from ema_sidecar.compat._parameter_list import Device

__all__ = ["ModelEmaV3"]


class ModelEmaV3(ModuleDropIn):
    """Takes the original's arguments and the `Options`.

    ``device`` and ``dtype`` are those of `module`. The shadow needs no stochastic rounding.
    """

    _CHILD = "module"
    _copy: ModelCopy

    def __init__(
        self,
        model: nn.Module,
        decay: float = 0.9999,
        min_decay: float = 0.0,
        update_after_step: int = 0,
        use_warmup: bool = False,
        warmup_gamma: float = 1.0,
        warmup_power: float = 2 / 3,
        device: Device = None,
        dtype: torch.dtype | None = None,
        stochastic_rounding: bool = True,
        stochastic_rounding_seed: int = 0,
        foreach: bool = True,
        exclude_buffers: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options)
        self.decay = decay
        self.min_decay = min_decay
        self.update_after_step = update_after_step
        self.use_warmup = use_warmup
        self.warmup_gamma = warmup_gamma
        self.warmup_power = warmup_power
        self.device = None if device is None else torch.device(device)
        self.dtype = dtype
        self.stochastic_rounding = stochastic_rounding
        self.stochastic_rounding_seed = stochastic_rounding_seed
        self.foreach = foreach
        self.exclude_buffers = exclude_buffers
        self._copy = ModelCopy(self._average, model, supplied=False, saved_only=not exclude_buffers)
        self._copy.shell.eval()
        self._copy.move(self.device, dtype)
        members = self._copy.members.items()
        self._without_buffers = Rules(frozenset(key for key, m in members if m.is_buffer))
        # The original blends only real floats.
        self._with_buffers = Rules(frozenset(key for key, m in members if m.kind.is_complex()))

    @property
    def module(self) -> nn.Module:
        """A module that holds the average. It is built when it is asked for."""
        return self._copy.get()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def get_decay(self, step: int | None = None) -> float:
        """Returns the decay of that step, or with none the constant one."""
        if step is None:
            return self.decay
        k = step - self.update_after_step - 1
        if k <= 0:
            return 0.0
        if not self.use_warmup:
            return self.decay
        curve = _curves.inverse_power(k, self.warmup_gamma, self.warmup_power)
        return max(min(curve, self.decay), self.min_decay)

    def update(self, model: nn.Module, step: int | None = None) -> None:
        """Hands the model's weights to the daemon."""
        rules = self._without_buffers if self.exclude_buffers else self._with_buffers
        self._copy.update(model, self.get_decay(step), self._schedule, rules, step)

    def apply_update_(self, model: nn.Module, decay: float) -> None:
        """Updates with this decay, and averages the float buffers."""
        self._copy.update(model, decay, self._schedule, self._with_buffers)

    def apply_update_no_buffers_(self, model: nn.Module, decay: float) -> None:
        """Updates with this decay, and copies the buffers."""
        self._copy.update(model, decay, self._schedule, self._without_buffers)

    def set(self, model: nn.Module) -> None:
        """Sets the average to the model's weights."""
        self._copy.amend({key: e.tensor for key, e in find(model, self._average.like).items()})

    def _schedule(self) -> Schedule:
        if not self.use_warmup:
            return Constant(self.decay)
        curve = self.decay, self.warmup_gamma, self.warmup_power, self.min_decay
        return InversePower(*curve, start=self.update_after_step)
