"""The base of the drop-ins that are given a list of parameters at each call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ema_sidecar._schedules import Schedule
from ema_sidecar.compat._average import Average, DropIn
from ema_sidecar.compat._live import Incompatible, Rules
from ema_sidecar.compat._naming import Naming, name_list
from ema_sidecar.compat._options import Options
from ema_sidecar.compat._samples import Stamp

Device: TypeAlias = torch.device | str | int | None


def by_position(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    return {str(position): tensor for position, tensor in enumerate(tensors)}


def set_aside(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.detach().to("cpu", copy=True) for parameter in parameters]


def put_back(average: Average, saved: Sequence[Tensor], parameters: Iterable[Tensor]) -> None:
    targets = by_position(parameters)
    if len(targets) != len(saved):
        raise Incompatible(f"{len(saved)} parameters were stored, and {len(targets)} were given")
    average.write(targets, by_position(saved))


def check_tensors(key: str, value: object, error: type[Exception] = ValueError) -> None:
    if not isinstance(value, list):
        raise error(f"{key} must be a list")
    if not all(isinstance(item, Tensor) for item in value):
        raise error(f"{key} must all be Tensors")


class ParameterList(DropIn):
    def __init__(
        self, parameters: Iterable[Tensor], model: nn.Module | None, options: Options
    ) -> None:
        initial = by_position(parameters)
        self._average = Average(options)
        self._average.begin(initial, Naming())
        if model is not None:
            self._average.naming = name_list(model, initial)
        self._devices = {key: tensor.device for key, tensor in initial.items()}
        self._device: torch.device | None = None
        self._pins = False
        self._weights: dict[str, Tensor] = {}
        # What `shadow_params` has returned since the last update, and how it was then.
        self._shown: tuple[list[Tensor], list[Stamp]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        self._take_writes()
        return self.__dict__ | {"_weights": {}, "_shown": None}

    @property
    def shadow_params(self) -> list[Tensor]:
        """The average as it is now. What is written to it before the next update counts."""
        if self._shown is None:
            tensors = self._landed()
            self._shown = tensors, [Stamp(tensor) for tensor in tensors]
        return self._shown[0]

    @shadow_params.setter
    def shadow_params(self, tensors: Iterable[Tensor]) -> None:
        self._load(tensors)

    def _load(self, tensors: Iterable[Tensor] | None) -> None:
        self._take_writes()
        self._average.load(None if tensors is None else by_position(tensors))
        self._shown = None

    def _take_writes(self) -> None:
        if self._shown is None:
            return
        tensors, stamps = self._shown
        if len(tensors) != len(stamps):
            self._average.load(by_position(tensors))
        else:
            pairs = enumerate(zip(tensors, stamps, strict=True))
            self._average.amend({str(i): t for i, (t, stamp) in pairs if not stamp.fits(t)})
        stamps[:] = map(Stamp, tensors)

    def _read(self) -> dict[str, Tensor]:
        self._take_writes()
        return self._average.read()

    def _landed(self) -> list[Tensor]:
        """The average, on the device that `to` named, or else where the parameters were."""
        pins = self._pins and torch.cuda.is_available()
        with torch.inference_mode(False):
            tensors = [v.to(self._device or self._devices.get(k)) for k, v in self._read().items()]
            return [t.pin_memory() if pins and t.is_cpu else t for t in tensors]

    def _land_on(self, device: Device, dtype: torch.dtype | None) -> None:
        self._take_writes()
        self._shown = None
        self._device = self._device if device is None else torch.device(device)
        self._average.widen(dtype)

    def _keyed(self, parameters: Iterable[Tensor]) -> dict[str, Tensor]:
        tensors, keys = list(parameters), self._average.like
        if len(tensors) != len(keys):
            raise Incompatible(
                f"{len(keys)} parameters are averaged, and {len(tensors)} were given"
            )
        return dict(zip(keys, tensors, strict=True))

    def _copy_to(self, parameters: Iterable[Tensor]) -> None:
        values = self._read()
        self._average.write(self._keyed(parameters), values)

    def _update(
        self,
        parameters: Iterable[Tensor],
        decay: float,
        schedule: Callable[[], Schedule],
        step: int | None,
        *,
        copy_frozen: bool,
    ) -> None:
        self._take_writes()
        self._shown = None
        weights = self._keyed(parameters)
        if self._average.is_waiting:
            self._weights = {}
        # The same dict each time lets the tracker see at a glance that nothing has changed.
        self._weights.update(weights)
        frozen = [key for key, w in weights.items() if not w.requires_grad] if copy_frozen else ()
        self._average.update(self._weights, decay, schedule, Rules(frozenset(frozen)), step)
