"""Gathers ZeRO-3 parameters, for an original that keeps the whole average on every rank."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ema_sidecar._torch._entries import is_partitioned


class Gatherer:
    """Keeps whole copies on the host, on the ranks that need their values."""

    def __init__(self) -> None:
        self._copies: dict[int, Tensor] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Gatherer, ()

    def gather(self, parameters: list[Tensor], *, with_values: bool) -> list[Tensor]:
        """A collective, if any is partitioned. Without values, only the shapes are right."""
        if not any(map(is_partitioned, parameters)):
            return parameters
        from deepspeed import zero

        if not with_values:
            self._copies.clear()
        wholes: list[Tensor] = []
        for position, parameter in enumerate(parameters):
            with zero.GatheredParameters(parameter), torch.no_grad():
                if not with_values:
                    zero_like = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
                    whole: Tensor = nn.Parameter(zero_like, False)
                elif position in self._copies:
                    whole = self._copies[position].copy_(parameter)
                else:
                    whole = self._copies[position] = nn.Parameter(
                        parameter.to("cpu", copy=True), False
                    )
            wholes.append(whole.requires_grad_(parameter.requires_grad))
        return wholes
