"""A drop-in for ``torch_ema.ExponentialMovingAverage``."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from ema_sidecar._schedules import Constant, Ramp, Schedule
from ema_sidecar._torch._swap import Swap
from ema_sidecar.compat import _curves
from ema_sidecar.compat._core._live import Incompatible
from ema_sidecar.compat._core._parameter_list import (
    Device,
    ParameterList,
    check_tensors,
    put_back,
    set_aside,
    swapping,
)
from ema_sidecar.compat._core._sharding import ungathered
from ema_sidecar.compat._options import Options

__all__ = ["ExponentialMovingAverage"]


class ExponentialMovingAverage(ParameterList):
    """Takes the original's arguments, a ``model`` that names the tensors, and the `Options`.

    A method that is given no parameters takes those of the constructor.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        decay: float,
        use_num_updates: bool = True,
        *,
        model: nn.Module | None = None,
        **options: Unpack[Options],
    ) -> None:
        _curves.check_decay(decay)
        parameters = ungathered(parameters)
        super().__init__(parameters, model, options)
        self.decay = decay
        self.num_updates = 0 if use_num_updates else None
        self.collected_params: list[Tensor] | None = None
        self._params_refs = [weakref.ref(parameter) for parameter in parameters]

    def update(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Hands the parameters to the daemon, which averages the frozen ones too."""
        step = None if self.num_updates is None else self.num_updates + 1
        decay = self.decay if step is None else min(self.decay, _curves.ramp(step))
        parameters = self._get_parameters(parameters)
        self._update(parameters, decay, self._schedule, step, copy_frozen=False)
        self.num_updates = step

    def copy_to(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Writes the average into the parameters."""
        super().copy_to(self._get_parameters(parameters))

    def store(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Keeps a copy of the parameters in host memory, for `restore`."""
        self.collected_params = set_aside(self._get_parameters(parameters))

    def restore(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Writes back what `store` kept."""
        put_back(self._average, self.collected_params, self._get_parameters(parameters))

    def average_parameters(self, parameters: Iterable[Tensor] | None = None) -> Swap:
        """A context that swaps the average in, and the training weights back whatever happens."""
        given = self._get_parameters(parameters)

        def swap_in(trained: list[Tensor]) -> None:
            self.collected_params = trained
            self.copy_to(given)

        return swapping(self._average, lambda: given, swap_in)

    def to(self, device: Device = None, dtype: torch.dtype | None = None) -> None:
        """Converts `shadow_params` and what `store` kept. The shadow never gets narrower."""
        super().to(device, dtype)
        if self.collected_params is not None:
            self.collected_params = [
                tensor.to(device, dtype if tensor.is_floating_point() else None)
                for tensor in self.collected_params
            ]

    def state_dict(self) -> dict[str, Any]:
        """Returns a state that the original loads too. Later updates do not change it."""
        return {
            "decay": self.decay,
            "num_updates": self.num_updates,
            "shadow_params": self._landed(),
            "collected_params": self.collected_params,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """On an error nothing has changed."""
        decay, count = state_dict["decay"], state_dict["num_updates"]
        tensors, collected = state_dict["shadow_params"], state_dict["collected_params"]
        _curves.check_decay(decay)
        if not isinstance(count, int | None):
            raise AssertionError("Invalid num_updates")
        check_tensors("shadow_params", tensors, AssertionError)
        if collected is not None:
            check_tensors("collected_params", collected, AssertionError)
            if len(collected) != len(tensors):
                raise AssertionError("collected_params and shadow_params had different lengths")
        if len(tensors) != len(self._params_refs):
            raise ValueError(
                f"the state has the wrong number of parameters: {len(tensors)}, and not "
                f"{len(self._params_refs)}"
            )
        self._load(tensors)
        self.decay, self.num_updates = decay, count
        self.collected_params = None if collected is None else set_aside(collected)

    def _get_parameters(self, parameters: Iterable[Tensor] | None) -> list[Tensor]:
        if parameters is not None:
            self._take_writes()
            given, count = self._average.listed(parameters), len(self._average.like)
            if len(given) != count:
                raise Incompatible(f"{count} parameters are averaged, and {len(given)} were given")
            return given
        alive = [tensor for ref in self._params_refs if (tensor := ref()) is not None]
        if len(alive) < len(self._params_refs):
            raise ValueError(
                "a parameter that the constructor was given no longer exists (it was garbage "
                "collected); pass `parameters`, or keep the model alive"
            )
        return alive

    def _schedule(self) -> Schedule:
        return Constant(self.decay) if self.num_updates is None else Ramp(self.decay)
