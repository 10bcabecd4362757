"""Moves tensors' storages into the memory that the daemon can read, and back."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn

from ema_sidecar import _native
from ema_sidecar._torch import _releases

# Marks a storage whose memory a tracker allocated, and which no tracker is lending any more.
_RELEASED = "_ema_sidecar_released"


def users(tensor: torch.Tensor) -> int:
    return _releases.use_count(tensor.untyped_storage())


def sole_users(known: Iterable[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
    """Groups CPU tensors by their storage's address, for storages that no other tensor uses.

    Any other user, such as a view that a script or a framework keeps, would stay behind in a
    move and stop following the weights.
    """
    groups: dict[int, dict[int, torch.Tensor]] = {}
    for tensor in known:
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu:
            groups.setdefault(tensor.untyped_storage().data_ptr(), {})[id(tensor)] = tensor
    alone = users(torch.empty(1, device="cpu"))
    result = {}
    for address, group in groups.items():
        tensors = list(group.values())
        one_storage = len({tensor.untyped_storage()._cdata for tensor in tensors}) == 1
        plain = not any(t.is_conj() or t.is_neg() or t.is_inference() for t in tensors)
        if one_storage and plain and users(tensors[0]) == alone - 1 + len(tensors):
            result[address] = tensors
    return result


def movable(groups: list[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
    """Those whose memory nobody else follows, as NumPy, another process or a file could."""
    private = _private_file_mappings()

    def is_movable(tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        owned = (storage.resizable() or hasattr(storage, _RELEASED)) and not storage.is_shared()
        mapped = any(storage.data_ptr() in addresses for addresses in private)
        return (owned or mapped) and not tensor.is_pinned()

    return [group for group in groups if is_movable(group[0])]


def _private_file_mappings() -> list[range]:
    """Where writes do not reach the file. ``from_pretrained`` leaves its weights in one."""
    line = rb"^(\w+)-(\w+) rw-p \S+ \S+ \d+ +/(?!memfd:)"
    found = re.findall(line, Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    return [range(int(start, 16), int(end, 16)) for start, end in found]


def release(tensor: torch.Tensor) -> None:
    """Lets a later tracker move a storage that could not be moved back."""
    setattr(tensor.untyped_storage(), _RELEASED, True)


def move(tensors: list[torch.Tensor], block: _native.Memory | None) -> int:
    """Moves the storage of `tensors` into `block`, or else to ordinary memory.

    Returns the new storage's address.
    """
    old = tensors[0].untyped_storage()
    with torch._C._InferenceMode(False):
        if block is None:
            new = torch.empty(old.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
        else:
            new = torch.frombuffer(block, dtype=torch.uint8, count=old.nbytes()).untyped_storage()
        new.copy_(old)

        def move_views() -> None:
            for tensor in tensors:
                view = torch.empty(0, dtype=tensor.dtype, device="cpu")
                tensor.data = view.set_(new, tensor.storage_offset(), tensor.shape, tensor.stride())

        _native.complete(move_views)  # Views that were split up would stop following each other.
    return new.data_ptr()
