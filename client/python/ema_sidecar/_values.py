"""Questions about tensors' values, answered with no temporary of their size where that can be."""

import math

import torch

_AVERAGED = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)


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
