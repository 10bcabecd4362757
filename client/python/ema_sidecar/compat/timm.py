"""Drop-ins for ``ModelEmaV3``, ``ModelEmaV2`` and ``ModelEma`` of ``timm.utils``."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from typing_extensions import Unpack

from ema_sidecar._errors import logger
from ema_sidecar._importing import _checkpoint_files
from ema_sidecar._schedules import Constant, InversePower, Schedule
from ema_sidecar.compat import _curves
from ema_sidecar.compat._core._averager import Averager
from ema_sidecar.compat._core._drop_in import DropIn
from ema_sidecar.compat._core._in_trainer import elementwise
from ema_sidecar.compat._core._live import Incompatible, Rules, find
from ema_sidecar.compat._core._model_copy import ModelCopy
from ema_sidecar.compat._core._module import AveragedModule
from ema_sidecar.compat._core._parameter_list import Device
from ema_sidecar.compat._core._shell import is_buffer, is_whole_number
from ema_sidecar.compat._options import Options

__all__ = ["ModelEma", "ModelEmaV2", "ModelEmaV3"]


def _with_buffers(copy: ModelCopy) -> Rules:
    return Rules(copy.keys(lambda member: member.kind.is_complex()))


def _without_buffers(copy: ModelCopy) -> Rules:
    return Rules(copy.keys(is_buffer))


def _with_integers(copy: ModelCopy) -> Rules:
    return Rules(custom=copy.keys(is_whole_number))


def _set(copy: ModelCopy, model: nn.Module) -> None:
    copy.settle()
    copy.amend({key: entry.tensor for key, entry in find(model, copy.average.like).items()})


def _blend_all(copy: ModelCopy, model: nn.Module, decay: float) -> None:
    """The older classes blend integers too and truncate them, which the daemon never does."""
    copy.settle()
    blend = elementwise(lambda average, weights: decay * average + (1 - decay) * weights)
    copy.update(model, decay, lambda: Constant(decay), copy.rules(_with_integers), blend=blend)


class ModelEma(DropIn):
    """Takes the original's arguments and the `Options`."""

    def __init__(
        self,
        model: nn.Module,
        decay: float = 0.9999,
        device: Device = "",
        resume: str | os.PathLike[str] = "",
        **options: Unpack[Options],
    ) -> None:
        self.decay = decay
        self.device = device
        self._average = Averager(options)
        self._copy = ModelCopy(self._average, model, supplied=False, saved_only=True)
        self._copy.shell.eval()
        self._copy.move(device or None)
        self._copy.freeze()
        self.ema_has_module = hasattr(self._copy.shell, "module")
        if resume:
            self._load_checkpoint(resume)

    @property
    def ema(self) -> nn.Module:
        """A module that holds the average."""
        return self._copy.get()

    @ema.setter
    def ema(self, module: nn.Module) -> None:
        self._copy.adopt(module)

    @property
    def module(self) -> nn.Module:
        """`ema`, under the name by which timm unwraps what is not of its own class."""
        return self.ema

    def update(self, model: nn.Module) -> None:
        """Hands the model's weights to the daemon."""
        _blend_all(self._copy, model, self.decay)

    def _load_checkpoint(self, checkpoint_path: str | os.PathLike[str]) -> None:
        state = _checkpoint_files.read(checkpoint_path, trusted=False).get("state_dict_ema")
        if state is None:
            logger.warning(
                "%s has no state_dict_ema, so the average starts from the model's weights",
                checkpoint_path,
            )
            return
        if self.ema_has_module:
            state = {k if k.startswith("module") else f"module.{k}": v for k, v in state.items()}
        missing, unexpected = self._copy.load(state)
        if missing or unexpected:
            raise Incompatible(
                f"{checkpoint_path}: state_dict_ema lacks {missing}, and has {unexpected} besides"
            )


class ModelEmaV2(AveragedModule):
    """Takes the original's arguments and the `Options`."""

    def __init__(
        self,
        model: nn.Module,
        decay: float = 0.9999,
        device: Device = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options)
        self.decay = decay
        self.device = device
        self._copy = ModelCopy(self._average, model, supplied=False, saved_only=True)
        self._copy.shell.eval()
        self._copy.move(device)

    def update(self, model: nn.Module) -> None:
        """Hands the model's weights to the daemon."""
        _blend_all(self._copy, model, self.decay)

    def set(self, model: nn.Module) -> None:
        """Sets the average to the model's weights."""
        _set(self._copy, model)


class ModelEmaV3(AveragedModule):
    """Takes the original's arguments and the `Options`.

    ``device`` and ``dtype`` are those of `module`. The shadow needs no stochastic rounding.
    """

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
        apply: Any = self.apply_update_no_buffers_ if self.exclude_buffers else self.apply_update_
        method, decay = getattr(apply, "__func__", None), self.get_decay(step)
        if method is ModelEmaV3.apply_update_:
            self._update(model, decay, _with_buffers, step)
        elif method is ModelEmaV3.apply_update_no_buffers_:
            self._update(model, decay, _without_buffers, step)
        else:  # A subclass has its own.
            with torch.no_grad():
                apply(model, decay)

    def apply_update_(self, model: nn.Module, decay: float) -> None:
        """Updates with this decay, and averages the buffers that are real floats."""
        self._update(model, decay, _with_buffers)

    def apply_update_no_buffers_(self, model: nn.Module, decay: float) -> None:
        """Updates with this decay, and copies the buffers."""
        self._update(model, decay, _without_buffers)

    def set(self, model: nn.Module) -> None:
        """Sets the average to the model's weights."""
        _set(self._copy, model)

    def _update(
        self,
        model: nn.Module,
        decay: float,
        rules: Callable[[ModelCopy], Rules],
        step: int | None = None,
    ) -> None:
        self._copy.settle()
        self._copy.update(model, decay, self._schedule, self._copy.rules(rules), step)

    def _schedule(self) -> Schedule:
        if not self.use_warmup:
            return Constant(self.decay)
        curve = self.decay, self.warmup_gamma, self.warmup_power, self.min_decay
        return InversePower(*curve, start=self.update_after_step)
