"""Averages in the trainer whatever the daemon cannot."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ema_sidecar._errors import AverageWarning
from ema_sidecar._torch._entries import Source, is_dtensor
from ema_sidecar._torch._values import can_average
from ema_sidecar.compat._core._live import Rules, find
from ema_sidecar.compat._core._tensors import clone, is_plain, is_same, overwrite, widened

# Moves the first tensors towards the second, in place. Each pair has one device and dtype.
Blend: TypeAlias = Callable[[list[Tensor], list[Tensor]], None]


def elementwise(function: Callable[[Tensor, Tensor], Tensor]) -> Blend:
    """Calls it once for all that are alike, such as the counters of a model's batch norms."""

    def blend(averages: list[Tensor], weights: list[Tensor]) -> None:
        groups: dict[object, list[int]] = {}
        for index, one in enumerate(averages):
            groups.setdefault((one.shape, one.dtype, one.device), []).append(index)
        for indices in groups.values():
            ours, theirs = [averages[i] for i in indices], [weights[i] for i in indices]
            result = function(torch.stack(ours), torch.stack(theirs))
            torch._foreach_copy_(ours, result.to(ours[0].dtype).unbind())

    return blend


def _are_finite(tensors: Iterable[Tensor]) -> bool:
    """Waits once for each device. Of a sharded tensor it sees this rank's part."""
    by_device: dict[torch.device, list[Tensor]] = {}
    tensor: Any
    for tensor in filter(can_average, tensors):
        local = tensor.to_local() if is_dtensor(tensor) else tensor
        if is_plain(local) and local.numel() > 0:
            by_device.setdefault(local.device, []).append(local.detach())
    return all(
        bool(torch.stack(torch._foreach_norm(some, math.inf)).isfinite().all())
        for some in by_device.values()
    )


class InTrainer:
    """Some or all of an average's tensors, under the daemon's rules: wide, and never NaN.

    Attributes:
        values: They are updated in place, so a tensor that shares one's memory follows it.
    """

    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self._devices: dict[str, torch.device] = {}
        # These were not finite from the start, and are copied.
        self._masks: set[str] = set()
        # The product of the decays of the updates that were left out since the last one.
        self._missed: float | None = None
        # The source that was last searched, and by key the way to each weight in it.
        self._source: Source | None = None
        self._paths: dict[str, tuple[list[str], str]] = {}

    def place(self, devices: Mapping[str, torch.device]) -> None:
        """Says where values live. Any other lives where its weight does."""
        self._devices.update((k, device) for k, device in devices.items() if device.type != "meta")
        with torch.inference_mode(False):
            for key in self.values.keys() & self._devices.keys():
                if not self.values[key].is_meta:
                    self.values[key] = self.values[key].to(self._devices[key])

    def take(
        self, values: Mapping[str, Tensor], weights: Mapping[str, Tensor], least: torch.dtype
    ) -> None:
        """Has just these from now on. Those that it has already stay in their memory if wide."""
        old = dict(self.values)
        self.values.clear()
        self._source = None
        with torch.inference_mode(False), torch.no_grad():
            for key, value in values.items():
                device = self._devices.get(key) or weights.get(key, value).device
                device = value.device if value.is_meta or device.type == "meta" else device
                is_new = value is not old.get(key)
                self.values[key] = value.to(device, widened(value, least), copy=is_new)
        self._masks = {key for key, value in self.values.items() if not _are_finite([value])}

    def can_set(self, key: str, value: Tensor) -> bool:
        own = self.values.get(key)
        return own is value or (
            own is not None
            and is_plain(own)
            and is_plain(value)
            and (own.shape, own.dtype) == (value.shape, widened(value, own.dtype))
        )

    def set(self, values: Mapping[str, Tensor]) -> None:
        """Overwrites those of its values that it can, and gives up the other ones named."""
        for key in self.values.keys() & values.keys():
            if not self.can_set(key, values[key]):
                del self.values[key]
            elif not is_same(self.values[key], values[key]):
                overwrite(self.values[key], values[key])

    def share(self, key: str, tensor: Tensor) -> bool:
        """Moves into `tensor`, which has the value, unless that is narrower."""
        if key not in self.values or self.values[key].dtype != tensor.dtype:
            return False
        if not is_same(self.values[key], tensor):
            with torch.inference_mode(False):
                self.values[key] = tensor.data if is_plain(tensor) else tensor
        return True

    def unshare(self) -> None:
        """Leaves its memory to whatever shares it."""
        with torch.inference_mode(False):
            self.values.update({key: clone(value) for key, value in self.values.items()})

    @torch.no_grad()
    def update(
        self,
        source: Source,
        like: Mapping[str, Tensor],
        decay: float,
        rules: Rules,
        blend: Blend | None,
    ) -> bool:
        """Returns False if it is left out. After a `Mismatch` nothing has changed."""
        weights = self._weights(source, like, rules.kept)
        decay *= 1 if self._missed is None else self._missed
        if not _are_finite(w for key, w in weights.items() if key not in self._masks):
            is_first, self._missed = self._missed is None, decay
            if is_first:
                message = "the weights hold NaN or infinity, so the update is left out"
                warnings.warn(message, AverageWarning, stacklevel=2)
            return False
        self._missed = None
        custom: tuple[list[Tensor], list[Tensor]] = [], []
        alike: tuple[list[Tensor], list[Tensor]] = [], []
        for key, weight in weights.items():
            value = self.values[key]
            is_averaged = key in rules.custom or can_average(value)
            if decay == 0 or not is_averaged or key in rules.copied or key in self._masks:
                value.copy_(weight)
                continue
            is_alike = (weight.dtype, weight.device) == (value.dtype, value.device)
            weight = weight if is_alike else weight.to(value.device, value.dtype)
            if key in rules.custom or (is_alike and type(value) is Tensor):
                pairs = custom if key in rules.custom else alike
                pairs[0].append(value)
                pairs[1].append(weight)
            else:  # Each cast is freed before the next is made.
                value.lerp_(weight, 1 - decay)
        if alike[0]:
            torch._foreach_lerp_(*alike, 1 - decay)
        if custom[0]:
            assert blend is not None
            blend(*custom)
        return True

    def _weights(
        self, source: Source, like: Mapping[str, Tensor], kept: Collection[str]
    ) -> dict[str, Tensor]:
        """A search of the whole model would take longer than the update of a few buffers."""
        if source is self._source:
            weights = {key: _at(source, *path) for key, path in self._paths.items()}
            found = {k: w for k, w in weights.items() if w is not None and w.shape == like[k].shape}
            if len(found) == len(weights):
                return found
        entries = find(source, like, frozenset(kept))
        entries = {key: entries[key] for key in self.values if key in entries}
        self._source, self._paths = source, {}
        for key, entry in entries.items():
            *path, leaf = entry.key.split(".") if isinstance(source, nn.Module) else [entry.key]
            self._paths[key] = path, leaf
        return {key: entry.tensor for key, entry in entries.items()}


def _at(source: Source, path: list[str], leaf: str) -> Tensor | None:
    tensor: Tensor | None
    try:
        if isinstance(source, nn.Module):
            module: Any = source
            for name in path:
                module = module._modules[name]
            tensor = (module._buffers if leaf in module._buffers else module._parameters)[leaf]
        else:
            tensor = source[leaf]
    except (KeyError, AttributeError):
        return None
    return tensor
