"""Tells whether a model's weights have changed, from a few values of each."""

from __future__ import annotations

from torch import nn

from ema_sidecar._torch import _modes
from ema_sidecar._torch._entries import has_shards, why_unreadable
from ema_sidecar._torch._shards import local_entries
from ema_sidecar._torch._values import can_average, has_bytes, sample


class Look:
    def __init__(self, model: nn.Module) -> None:
        self._switches = _modes.switches
        if has_shards(model):
            tensors = {e.name: e.tensor for e in local_entries(model) if e.owner is not None}
        else:
            tensors = {k: one for k, one in model.named_parameters() if type(one) is nn.Parameter}
        self._samples = {
            name: sample(one).cpu()
            for name, one in tensors.items()
            if can_average(one) and not why_unreadable(one)
        }

    def changed_since(self, earlier: Look) -> list[str]:
        """A cast, or an optimizer's change of mode, does not count."""
        if self._switches != earlier._switches:
            return []
        pairs = ((name, now, earlier._samples.get(name)) for name, now in self._samples.items())
        return [
            name
            for name, now, old in pairs
            if old is not None
            and (old.dtype, old.shape) == (now.dtype, now.shape)
            and not has_bytes(now, old)
        ]
