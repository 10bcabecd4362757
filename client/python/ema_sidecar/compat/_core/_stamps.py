"""Tells that a tensor was written, also through ``.data``, which PyTorch cannot see."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ema_sidecar import _native
from ema_sidecar._torch._values import SAMPLE_SIZE, in_memory_order, sample
from ema_sidecar.compat._core._sharding import memory_of
from ema_sidecar.compat._core._tensors import is_plain

# Buffers and biases are compared whole.
_LARGEST_WHOLE = 16384
# The 64-bit words in a row of the grid. It is a prime, so that a tensor's rows do not line up.
_WORDS = 509


def hashes_of(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Of those that are dense host memory. That is read once, where `_sums` reads it twice."""
    runs = {
        key: (tensor.data_ptr(), tensor.nbytes)
        for key, tensor in tensors.items()
        if is_plain(tensor) and tensor.is_cpu and in_memory_order(tensor).is_contiguous()
    }
    hashes = _native.hash_memory(list(runs.values()), torch.get_num_threads())
    return dict(zip(runs, hashes, strict=True))


def _sums(tensor: Tensor) -> Tensor:
    """Of the rows and the columns of a grid of its words, since changes can cancel in one sum."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    data = in_memory_order(tensor).contiguous().view(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) // (8 * _WORDS) * (8 * _WORDS)
    grid = data[:whole].view(torch.int64).view(-1, _WORDS)
    sums = torch.cat([grid.sum(1), grid.sum(0)])
    return torch.cat([sums.view(torch.uint8), data[whole:]])


def _form(tensor: Tensor) -> object:
    return tensor.dtype, tensor.device, tensor.stride()


def _identity(tensor: Tensor) -> tuple[int, int]:
    has_no_version = nn.parameter.is_lazy(tensor) or tensor.is_inference()
    return id(tensor), -1 if has_no_version else tensor._version


class Stamp:
    """Remembers enough of a tensor to notice a write. Of one with no plain memory, its version."""

    def __init__(self, tensor: Tensor, hashed: int | None = None) -> None:
        """Here and in `fits`, `hashed` is what `hashes_of` gives for it, if anything."""
        self._identity, tensor = _identity(tensor), memory_of(tensor)
        self._is_plain = is_plain(tensor)
        if self._is_plain:
            self._shape, self._form = tensor.shape, _form(tensor)
            is_small = tensor.numel() <= _LARGEST_WHOLE
            self._size = _LARGEST_WHOLE if is_small else SAMPLE_SIZE
            self._sample = sample(tensor, self._size)
            self._hash = hashed
            self._sums = None if is_small or hashed is not None else _sums(tensor)

    def fits(self, tensor: Tensor, hashed: int | None = None) -> bool:
        """A move to another device or dtype is no write."""
        identity, tensor = _identity(tensor), memory_of(tensor)
        if is_plain(tensor) != self._is_plain:
            return False
        if not self._is_plain:
            return identity == self._identity
        if tensor.shape != self._shape:
            return False
        if identity[0] == self._identity[0] and identity != self._identity:
            return False
        if self._hash is not None and _form(tensor) == self._form:
            return self._hash == hashed
        now = sample(tensor, self._size)
        if not torch.equal(self._sample.to(now).view(torch.uint8), now.view(torch.uint8)):
            return False
        if self._sums is None or _form(tensor) != self._form:
            return True
        return torch.equal(self._sums, _sums(tensor))
