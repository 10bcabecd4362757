"""Questions about tensors' values, answered with no temporary of their size where that can be."""

import functools
import math

import torch

from ema_sidecar._arguments import FLOATS

SAMPLE_SIZE = 64
_AVERAGED = *FLOATS, torch.complex64, torch.complex128


def can_average(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _AVERAGED


def _bounds(value: torch.Tensor) -> tuple[float, float]:
    low, high = torch.aminmax(torch.view_as_real(value) if value.is_complex() else value)
    return low.item(), high.item()


def is_finite(value: torch.Tensor) -> bool:
    return not can_average(value) or value.numel() == 0 or all(map(math.isfinite, _bounds(value)))


def overflows(value: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a cast would make a finite element infinite."""
    if value.dtype == dtype or value.numel() == 0:
        return False
    largest = torch.finfo(dtype).max
    if torch.finfo(value.dtype).max <= largest:
        return False
    low, high = _bounds(value)
    if -largest <= low and high <= largest:
        return False
    return bool((value.to(dtype).isinf() & value.isfinite()).any())


def has_bytes(tensor: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether a tensor has just the bytes of a value of its shape."""
    if tensor.dtype != value.dtype:
        return False
    ours, theirs = (
        t.detach().resolve_conj().contiguous().as_strided((t.numel(),), (1,)).view(torch.uint8)
        for t in (tensor, value)
    )
    return torch.equal(ours.to(theirs.device), theirs)


def _positions(count: int, size: int, device: torch.device) -> torch.Tensor:
    return torch.arange(size, device=device) * (count - 1) // (size - 1)


@functools.lru_cache(256)
def _host_positions(count: int, size: int) -> torch.Tensor:
    return _positions(count, size, torch.device("cpu"))


def sample(tensor: torch.Tensor, size: int = SAMPLE_SIZE) -> torch.Tensor:
    """A copy of up to `size` elements from all over a tensor."""
    tensor = tensor.detach()
    count = tensor.numel()
    if count <= size:
        return tensor.flatten().clone()
    positions = (
        _host_positions(count, size) if tensor.is_cpu else _positions(count, size, tensor.device)
    )
    if tensor.is_contiguous():
        return tensor.view(-1)[positions]
    return tensor[torch.unravel_index(positions, tensor.shape)]


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A view that is contiguous, unless the tensor has holes or overlaps."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
