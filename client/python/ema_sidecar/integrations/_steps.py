"""Tells the optimizer steps that changed the weights from those that a framework only counted."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ema_sidecar._torch import _optimizers

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle


class Steps:
    """Watches the innermost optimizers, which gradient accumulation and AMP's skips never reach.

    Any other optimizer of the model's parameters counts too, such as the one that a sharpness-aware
    optimizer steps in its ``second_step``.
    """

    def __init__(self) -> None:
        self._hooks: dict[object, RemovableHandle] = {}
        self._parameters: set[torch.Tensor] = set()
        # For each call of step(), whether it did nothing.
        self._skipped: list[torch.Tensor | bool] = []

    def watch_model(self, model: nn.Module) -> None:
        self._parameters = set(model.parameters())
        if None in self._hooks:
            return
        self._hooks[None] = register_optimizer_step_post_hook(
            torch.compiler.disable(self._after_any_step)
        )

    def watch(self, optimizers: _optimizers.Optimizers) -> list[_optimizers.Stepper]:
        """Returns those that were not watched yet."""
        new = []
        for optimizer in _optimizers.guards(optimizers):
            if isinstance(optimizer, str):
                raise TypeError('optimizer must be the optimizer or a list of them, not "manual"')
            if optimizer not in self._hooks:
                hook = torch.compiler.disable(self._after_step)
                self._hooks[optimizer] = _optimizers.after_step(
                    _optimizers.innermost(optimizer), hook
                )
                new.append(optimizer)
        return new

    def take(self) -> bool:
        """Whether there was a real step since the last call."""
        skipped, self._skipped = self._skipped, []
        return not all(skipped)

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._parameters = set()
        self._skipped.clear()

    def _after_any_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._skipped and self._skipped[-1] is False:
            return
        if not self._parameters.isdisjoint(_optimizers.parameters_of(optimizer)):
            self._after_step(optimizer)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        # GradScaler calls a fused optimizer even after an overflow, and tells it so through this
        # attribute. Reading it waits for the GPU, which is put off until the answer is needed.
        self._skipped.append(getattr(optimizer, "found_inf", False))
