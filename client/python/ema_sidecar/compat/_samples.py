"""Tells cheaply that a tensor was written, also through ``.data``, which PyTorch cannot see."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

_SAMPLE_SIZE = 64
# Buffers and biases are compared whole.
_LARGEST_WHOLE = 16384


def sample(tensor: Tensor, size: int = _SAMPLE_SIZE) -> Tensor:
    """A copy of up to `size` elements from all over a tensor."""
    tensor = tensor.detach()
    count = tensor.numel()
    if count <= size:
        return tensor.flatten().clone()
    positions = torch.arange(size, device=tensor.device) * (count - 1) // (size - 1)
    if tensor.is_contiguous():
        return tensor.view(-1)[positions]
    return tensor[torch.unravel_index(positions, tensor.shape)]


class Stamp:
    """Remembers enough of a tensor to notice all but a sparse write through ``.data``."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._version = tensor._version
        self._shape = tensor.shape
        self._size = _LARGEST_WHOLE if tensor.numel() <= _LARGEST_WHOLE else _SAMPLE_SIZE
        self._sample = sample(tensor, self._size)

    def fits(self, tensor: Tensor) -> bool:
        """A move to another device or dtype is no write."""
        if tensor.shape != self._shape:
            return False
        if tensor is self._tensor() and tensor._version != self._version:
            return False
        now = sample(tensor, self._size)
        return torch.equal(self._sample.to(now).view(torch.uint8), now.view(torch.uint8))
