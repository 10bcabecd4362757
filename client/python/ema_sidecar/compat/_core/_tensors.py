"""Copies and compares tensors of every kind, also those that the daemon cannot read."""

from __future__ import annotations

import mmap
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ema_sidecar._errors import InvalidArgument
from ema_sidecar._torch import _loading, _saved_shards
from ema_sidecar._torch._entries import is_dtensor, why_unreadable
from ema_sidecar._torch._values import can_average
from ema_sidecar.compat._core._sharding import memory_of

_ALIGNMENT = 64
# The attribute that a tensor of an averaged module has while its values are not there.
ABSENCE = "_ema_sidecar_absence"


def is_plain(tensor: Tensor) -> bool:
    return not why_unreadable(tensor)


def is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def check_has_memory(key: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected tensors, but {key} is a {type(tensor).__name__}")
    if "freed" in (problem := why_unreadable(tensor)):
        raise InvalidArgument(f'tensor "{key}" has no values: {problem}')


def outline(tensor: Tensor) -> Tensor:
    """A plain meta tensor of the same shape and kind of dtype, and if it has any, strides."""
    if is_plain(tensor):
        return torch.empty_like(tensor.detach(), device="meta")
    shape = (0,) if nn.parameter.is_lazy(tensor) or tensor.is_nested else tensor.shape
    dtype = torch.uint8 if tensor.is_quantized else tensor.dtype
    return torch.empty(shape, dtype=dtype, device="meta")


def widened(value: Tensor, least: torch.dtype = torch.float32) -> torch.dtype:
    """The dtype of its shadow. A format of its own, such as a quantized one, keeps its dtype."""
    if can_average(value) and (is_plain(value) or is_dtensor(value) or value.is_meta):
        return torch.promote_types(value.dtype, least)
    return value.dtype


def clone(tensor: Tensor) -> Tensor:
    return outline(tensor) if nn.parameter.is_lazy(tensor) else tensor.detach().clone()


def _copy_of_other(tensor: Tensor) -> Tensor:
    if (local := memory_of(tensor)) is tensor or not is_plain(local):
        return clone(tensor)
    local = local.detach().to("cpu", copy=True)
    return _saved_shards.laid_out_as(tensor, local) if is_dtensor(tensor) else local


def host_copy(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies into one mapping, which unlike the heap is sure to go back to the system.

    A shard goes to the host too. Anything else that is not plain is cloned where it is.
    """
    offsets, size = {}, 0
    for key, tensor in tensors.items():
        check_has_memory(key, tensor)
        if is_plain(tensor):
            offsets[key] = size
            size += (tensor.nbytes // _ALIGNMENT + 1) * _ALIGNMENT
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    copies = {}
    with torch.inference_mode(False), torch.no_grad():
        for key, tensor in tensors.items():
            if key not in offsets:
                copies[key] = _copy_of_other(tensor)
                continue
            dtype, count = tensor.dtype, tensor.numel()
            flat = torch.frombuffer(memory, dtype=dtype, count=count or 1, offset=offsets[key])
            copies[key] = flat[:count].view(tensor.shape).copy_(tensor)
    return copies


def is_same(one: Tensor, other: Tensor) -> bool:
    """Whether a write to either is a write to both."""
    if one is other:
        return True
    return (
        is_plain(one)
        and is_plain(other)
        and (one.data_ptr(), one.device, one.dtype) == (other.data_ptr(), other.device, other.dtype)
        and (one.shape, one.stride()) == (other.shape, other.stride())
    )


def overwrite(target: Tensor, value: Tensor) -> None:
    """Autograd does not count it, so a graph through a plain `target` stays valid."""
    if is_plain(target):
        _loading.overwrite(target.data, value)
    else:
        with torch.no_grad():
            target.copy_(value)
