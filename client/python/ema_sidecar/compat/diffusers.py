"""A drop-in for ``diffusers.training_utils.EMAModel``."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from ema_sidecar._distributed._gathering import Receiver
from ema_sidecar._errors import logger
from ema_sidecar._schedules import InversePower, Ramp, Schedule
from ema_sidecar._torch._fsdp1 import is_flattened
from ema_sidecar.compat import _curves
from ema_sidecar.compat._core._live import Incompatible, check_shape
from ema_sidecar.compat._core._naming import Naming, name_list
from ema_sidecar.compat._core._parameter_list import (
    Device,
    ParameterList,
    check_tensors,
    put_back,
    set_aside,
)
from ema_sidecar.compat._core._tensors import overwrite
from ema_sidecar.compat._gathering import Gatherer
from ema_sidecar.compat._options import Options

__all__ = ["EMAModel"]

# What a state holds beside the tensors, and the types that it may have.
_SETTINGS: dict[str, type | tuple[type, ...]] = {
    "decay": object,
    "min_decay": float,
    "optimization_step": int,
    "update_after_step": int,
    "use_ema_warmup": bool,
    "inv_gamma": (float, int),
    "power": (float, int),
}


def _deprecate(what: str, instead: str) -> None:
    warnings.warn(f"{what} is deprecated; {instead}", FutureWarning, stacklevel=3)


def _fill(receiver: Receiver, names: Collection[str], model: nn.Module) -> None:
    for position, (name, parameter) in enumerate(model.named_parameters()):
        if (key := name if name in names else str(position)) not in names:
            raise Incompatible(f'the average has no tensor "{name}"')
        check_shape(name, parameter, whole := receiver.fetch(key))
        overwrite(parameter, whole)
    receiver.release()


class EMAModel(ParameterList):
    """Takes the original's arguments, and among ``kwargs`` also ``model`` and the `Options`."""

    def __init__(
        self,
        parameters: Iterable[Tensor] | nn.Module,
        decay: float = 0.9999,
        min_decay: float = 0.0,
        update_after_step: int = 0,
        use_ema_warmup: bool = False,
        inv_gamma: float | int = 1.0,
        power: float | int = 2 / 3,
        foreach: bool = False,
        model_cls: Any | None = None,
        model_config: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        model = kwargs.get("model")
        if isinstance(parameters, nn.Module):
            _deprecate("Passing a `torch.nn.Module`", "pass its parameters")
            model = parameters if model is None else model
            parameters, use_ema_warmup = parameters.parameters(), True
        if kwargs.get("max_value") is not None:
            _deprecate("The `max_value` argument", "use `decay`")
            decay = kwargs["max_value"]
        if kwargs.get("min_value") is not None:
            _deprecate("The `min_value` argument", "use `min_decay`")
            min_decay = kwargs["min_value"]
        # The original ignores keywords that it does not know.
        options = {key: kwargs[key] for key in kwargs.keys() & Options.__optional_keys__}
        super().__init__(parameters, model, cast(Options, options))
        if kwargs.get("device") is not None:
            _deprecate("The `device` argument", "use `to`")
            self.to(kwargs["device"])

        self.decay = decay
        self.min_decay = min_decay
        self.update_after_step = update_after_step
        self.use_ema_warmup = use_ema_warmup
        self.inv_gamma = inv_gamma
        self.power = power
        self.foreach = foreach
        self.model_cls = model_cls
        self.model_config = model_config
        self.optimization_step = 0
        self._gatherer = Gatherer()
        self.cur_decay_value: float | None = None
        self.temp_stored_params: list[Tensor] | None = None

    @classmethod
    def from_pretrained(
        cls, path: str | os.PathLike[str], model_cls: Any, foreach: bool = False, **options: Any
    ) -> EMAModel:
        """Reads a folder that either class's `save_pretrained` wrote."""
        config = model_cls.load_config(path)
        model = model_cls.from_pretrained(path)
        known = {"model_cls": model_cls, "model_config": model.config, "foreach": foreach}
        ema = cls(model.parameters(), **known, **options)
        ema.load_state_dict({key: config[key] for key in _SETTINGS if key in config})
        return ema

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Saves a model that holds the average, with the schedule and the step in its config.

        For a sharded model, call it on every rank. Rank 0 builds the whole model, and saves it.
        """
        for needed in ("model_cls", "model_config"):
            if getattr(self, needed) is None:
                raise ValueError(
                    f"`save_pretrained` can only be used if `{needed}` was defined at __init__."
                )

        def save(fill: Callable[[Any], None]) -> None:
            model = cast(Any, self.model_cls).from_config(self.model_config)
            model.register_to_config(**self._settings())
            fill(model)
            model.save_pretrained(path)

        if not self._average.pusher.is_sharded:
            save(lambda model: self.copy_to(model.parameters()))
            return
        self._take_writes()
        self._average.pusher.gather(
            ("save_pretrained", os.fspath(path)),
            self._average.read() if self._average.is_waiting else None,
            lambda receiver, names: save(functools.partial(_fill, receiver, names)),
        )

    def get_decay(self, optimization_step: int) -> float:
        """Returns the decay of that step."""
        k = optimization_step - self.update_after_step - 1
        if k <= 0:
            return 0.0
        warms_up = self.use_ema_warmup
        curve = (
            _curves.inverse_power(k, self.inv_gamma, self.power) if warms_up else _curves.ramp(k)
        )
        return max(min(curve, self.decay), self.min_decay)

    def step(self, parameters: Iterable[Tensor] | nn.Module) -> None:
        """Hands the parameters to the daemon. Those that need no gradient are copied."""
        if isinstance(parameters, nn.Module):
            _deprecate("Passing a `torch.nn.Module`", "pass its parameters")
            parameters = parameters.parameters()
        parameters = self._average.listed(parameters)
        # FSDP1's parameters have other shapes than the config's, and lead to names of their own.
        is_unnamed = self._average.is_waiting and not self._average.naming.names
        if is_unnamed and not any(map(is_flattened, parameters)):
            self._average.naming = self._naming_from_config()
        step = self.optimization_step + 1
        decay = self.get_decay(step)
        with_values = not self._average.only_follows
        parameters = self._gatherer.gather(parameters, with_values=with_values)
        self._update(parameters, decay, self._schedule, step, copy_frozen=True)
        self.optimization_step, self.cur_decay_value = step, decay

    def pin_memory(self) -> None:
        """Pins the host tensors that are returned from now on, if there is a GPU."""
        self._pins = True

    def to(
        self, device: Device = None, dtype: torch.dtype | None = None, non_blocking: bool = False
    ) -> None:
        """Converts `shadow_params`. The daemon's shadow stays, and never gets narrower."""
        super().to(device, dtype)

    def state_dict(self) -> dict[str, Any]:
        """Returns a state that the original loads too. Later steps do not change it."""
        return {**self._settings(), "shadow_params": self._landed()}

    def store(self, parameters: Iterable[Tensor]) -> None:
        """Keeps a copy of the parameters in host memory, for `restore`."""
        self.temp_stored_params = set_aside(self._average.listed(parameters))

    def restore(self, parameters: Iterable[Tensor]) -> None:
        """Writes back what `store` kept, and lets go of it."""
        put_back(self._average, self.temp_stored_params, parameters)
        self.temp_stored_params = None

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes whichever of its keys the state has. On an error nothing has changed."""
        settings = {key: state_dict.get(key, now) for key, now in self._settings().items()}
        _curves.check_decay(settings["decay"])
        for key, kind in _SETTINGS.items():
            if not isinstance(settings[key], kind):
                raise ValueError(f"Invalid {key}")
        if (tensors := state_dict.get("shadow_params")) is not None:
            check_tensors("shadow_params", tensors)
        self._load(tensors)
        for key, value in settings.items():
            setattr(self, key, value)

    def _settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _SETTINGS}

    def _schedule(self) -> Schedule:
        after = self.update_after_step
        if self.use_ema_warmup:
            return InversePower(self.decay, self.inv_gamma, self.power, self.min_decay, start=after)
        return Ramp(self.decay, start=after + 1)

    def _naming_from_config(self) -> Naming:
        if self.model_cls is None or self.model_config is None:
            return Naming()
        try:
            with torch.random.fork_rng(devices=[]), torch.device("meta"):
                model = self.model_cls.from_config(self.model_config)
            return name_list(model, self._average.like)
        except Exception as error:  # The original steps without ever building the model.
            logger.warning(
                'model "%s": its tensors are named by position, since model_cls and model_config '
                "give no names for them: %s",
                self.sidecar_name,
                error,
            )
            return Naming()
