"""Tells cheaply that a tensor was written, also through ``.data``, which PyTorch cannot see."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from ema_sidecar._values import SAMPLE_SIZE, sample

# Buffers and biases are compared whole.
_LARGEST_WHOLE = 16384


class Stamp:
    """Remembers enough of a tensor to notice all but a sparse write through ``.data``."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._version = tensor._version
        self._shape = tensor.shape
        self._size = _LARGEST_WHOLE if tensor.numel() <= _LARGEST_WHOLE else SAMPLE_SIZE
        self._sample = sample(tensor, self._size)

    def fits(self, tensor: Tensor) -> bool:
        """A move to another device or dtype is no write."""
        if tensor.shape != self._shape:
            return False
        if tensor is self._tensor() and tensor._version != self._version:
            return False
        now = sample(tensor, self._size)
        return torch.equal(self._sample.to(now).view(torch.uint8), now.view(torch.uint8))
