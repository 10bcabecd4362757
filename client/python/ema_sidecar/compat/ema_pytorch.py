"""Drop-ins for ``ema_pytorch``: ``EMA``, ``KarrasEMA`` and ``PostHocEMA``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, Unpack

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ema_sidecar._schedules import InversePower, Schedule
from ema_sidecar.compat import _curves
from ema_sidecar.compat._karras import KarrasEMA, PostHocEMA
from ema_sidecar.compat._options import Options
from ema_sidecar.compat._wrapper import Wrapper

__all__ = ["EMA", "KarrasEMA", "PostHocEMA"]


class EMA(Wrapper):
    """Takes the original's arguments and the `Options`.

    The devices and dtypes of the two models may differ, whatever the flags for that say.
    """

    def __init__(
        self,
        model: nn.Module,
        ema_model: nn.Module | Callable[[], nn.Module] | None = None,
        beta: float = 0.9999,
        update_after_step: int = 100,
        update_every: int = 10,
        inv_gamma: float = 1.0,
        power: float = 2 / 3,
        min_value: float = 0.0,
        param_or_buffer_names_no_ema: Collection[str] = frozenset(),
        ignore_names: Collection[str] = frozenset(),
        ignore_startswith_names: Collection[str] = frozenset(),
        include_online_model: bool = True,
        allow_different_devices: bool = False,
        use_foreach: bool = False,
        update_model_with_ema_every: int | None = None,
        update_model_with_ema_beta: float = 0.0,
        forward_method_names: tuple[str, ...] = (),
        move_ema_to_online_device: bool = False,
        coerce_dtype: bool = False,
        lazy_init_ema: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if lazy_init_ema and ema_model is not None:
            raise AssertionError("lazy_init_ema builds the ema_model, so none may be given")
        filters = param_or_buffer_names_no_ema, ignore_names, ignore_startswith_names
        super().__init__(model, include_online_model, *filters, options)
        self.include_online_model = include_online_model
        self.beta = beta
        self.is_frozen = beta == 1
        self.update_after_step = update_after_step
        self.update_every = update_every
        self.inv_gamma = inv_gamma
        self.power = power
        self.min_value = min_value
        self.update_model_with_ema_every = update_model_with_ema_every
        self.update_model_with_ema_beta = update_model_with_ema_beta
        self.forward_method_names = forward_method_names
        self.allow_different_devices = allow_different_devices
        self.move_ema_to_online_device = move_ema_to_online_device
        self.coerce_dtype = coerce_dtype
        self.use_foreach = use_foreach
        if not lazy_init_ema:
            is_factory = ema_model is not None and not isinstance(ema_model, nn.Module)
            self.init_ema(ema_model() if is_factory else ema_model)  # type: ignore[arg-type, misc]

    def init_ema(self, ema_model: nn.Module | None = None) -> None:
        """Starts the average from `ema_model`, or else from the model's present weights."""
        copy = self._build(ema_model)
        for name in self.forward_method_names:
            getattr(copy.shell, name)
            setattr(self, name, functools.partial(copy.call, name))

    def add_to_optimizer_post_step_hook(self, optimizer: torch.optim.Optimizer) -> RemovableHandle:
        """Updates after each of the optimizer's steps, and lends its parameters."""
        self.attach(optimizer)
        return optimizer.register_step_post_hook(lambda *_: self.update())

    @torch.no_grad()
    def forward_eval(self, *args: Any, **kwargs: Any) -> Any:
        """Calls `ema_model` with no gradients. As in the original, its mode is not changed."""
        return self.ema_model(*args, **kwargs)

    def update_model_with_ema(self, decay: float | None = None) -> None:
        """Moves the model towards the average, and keeps the share `decay` of its weights."""
        decay = self.update_model_with_ema_beta if decay is None else decay
        if decay == 0:
            self.copy_params_from_ema_to_model()
        elif not self.is_frozen:
            self._blend(self.model, self._built().read(), decay)

    def get_current_decay(self) -> float:
        """Returns the decay of the present step."""
        k = int(self.step) - self.update_after_step - 1
        if k <= 0:
            return 0.0
        curve = _curves.inverse_power(k, self.inv_gamma, self.power)
        return min(max(curve, self.min_value), self.beta)

    def update(self) -> None:
        """Counts a step, and hands the weights to the daemon if an update is due."""
        before = int(self.step)
        self.step.add_(1)
        if not self.initted:
            if self._copy is None:
                self.init_ema()
            self._push(self.model, 0, copies_all=True)
            self.initted.fill_(True)
            return
        if before % self.update_every == 0:
            if before <= self.update_after_step:
                self._push(self.model, 0, copies_all=True)
                return
            if not self.is_frozen:
                self._push(self.model, self.get_current_decay())
        every = self.update_model_with_ema_every
        if every is not None and before % every == 0:
            self.update_model_with_ema()

    def update_moving_average(
        self, ma_model: nn.Module, current_model: nn.Module, current_decay: float | None = None
    ) -> None:
        """Moves the first model towards the second. The daemon does that for `ema_model`."""
        if self.is_frozen:
            return
        decay = self.get_current_decay() if current_decay is None else current_decay
        self._move(ma_model, current_model, decay)

    def _schedule(self) -> Schedule:
        curve = self.beta, self.inv_gamma, self.power, min(self.min_value, self.beta)
        return InversePower(*curve, start=max(self.update_after_step, 0), every=self.update_every)
