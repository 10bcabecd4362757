"""The base of every drop-in."""

from typing import Any

from torch import nn

from ema_sidecar._torch import _optimizers
from ema_sidecar.compat._core._averager import Averager
from ema_sidecar.compat._core._model_copy import ModelCopy
from ema_sidecar.compat._core._views import TreeCopy


class DropIn:
    """What every drop-in has beside its original's interface."""

    _average: Averager

    def __getstate__(self) -> dict[str, Any]:
        # The average may be pickled before what shows it, and must have what was written there.
        for part in vars(self).values():
            if isinstance(part, ModelCopy | TreeCopy):
                part.take_writes()
        return nn.Module.__getstate__(self) if isinstance(self, nn.Module) else dict(vars(self))

    @property
    def sidecar_name(self) -> str:
        """The name under which a `Client` finds the average, from the first update on."""
        return self._average.advice.name

    def attach(self, optimizer: _optimizers.Optimizers) -> None:
        """Lends the optimizer's parameters instead of copying them. See `Tracker.attach`."""
        self._average.pusher.attach(optimizer)

    def fence(self) -> None:
        """Ends the current loan. Call it before writing to weights outside the optimizer's step."""
        self._average.pusher.fence()
