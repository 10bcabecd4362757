"""A drop-in for the ``EMAModel`` of textual-inversion training scripts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from typing_extensions import Unpack

from ema_sidecar._schedules import InversePower, Schedule
from ema_sidecar._torch._swap import Swap
from ema_sidecar.compat import _curves
from ema_sidecar.compat._core._parameter_list import (
    ParameterList,
    check_tensors,
    set_aside,
    swapping,
)
from ema_sidecar.compat._options import Options

__all__ = ["EMAModel"]


class EMAModel(ParameterList):
    """Takes the original's arguments, a ``model`` that names the tensors, and the `Options`."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        update_after_step: int = 0,
        inv_gamma: float = 1.0,
        power: float = 2 / 3,
        min_value: float = 0.0,
        max_value: float = 0.9999,
        *,
        model: nn.Module | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(parameters, model, options)
        self.update_after_step = update_after_step
        self.inv_gamma = inv_gamma
        self.power = power
        self.min_value = min_value
        self.max_value = max_value
        self.decay = 0.0
        self.optimization_step = 0
        self.collected_params: list[Tensor] | None = None

    def get_decay(self, optimization_step: int) -> float:
        """Returns the decay of that step."""
        k = optimization_step - self.update_after_step - 1
        if k <= 0:
            return 0.0
        curve = _curves.inverse_power(k, self.inv_gamma, self.power)
        return max(min(curve, self.max_value), self.min_value)

    def step(self, parameters: Iterable[Tensor]) -> None:
        """Hands the parameters to the daemon. Those that need no gradient are copied."""
        step = self.optimization_step + 1
        decay = self.get_decay(step)
        self._update(parameters, decay, self._schedule, step, copy_frozen=True)
        self.optimization_step, self.decay = step, decay

    def apply_temporary(self, parameters: Iterable[Tensor]) -> Swap:
        """A context that swaps the average in, and the training weights back whatever happens."""
        given = list(parameters)
        return swapping(self._average, lambda: given, lambda _: self.copy_to(given))

    def state_dict(self) -> dict[str, Any]:
        """Returns a state that the original loads too. Later steps do not change it."""
        return {
            "decay": self.decay,
            "optimization_step": self.optimization_step,
            "shadow_params": self._landed(),
            "collected_params": self.collected_params,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """On an error nothing has changed."""
        decay, step = state_dict["decay"], state_dict["optimization_step"]
        tensors, collected = state_dict["shadow_params"], state_dict["collected_params"]
        _curves.check_decay(decay)
        if not isinstance(step, int):
            raise ValueError("Invalid optimization_step")
        check_tensors("shadow_params", tensors)
        if collected is not None:
            check_tensors("collected_params", collected)
            if len(collected) != len(tensors):
                raise ValueError("collected_params and shadow_params must have the same length")
        self._load(tensors)
        self.decay, self.optimization_step = decay, step
        self.collected_params = None if collected is None else set_aside(collected)

    def _schedule(self) -> Schedule:
        curve = self.max_value, self.inv_gamma, self.power, self.min_value
        return InversePower(*curve, start=self.update_after_step)
