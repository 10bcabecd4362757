"""Finds a rank's own part of a DTensor, or under FSDP1 or ZeRO-3, with no communication."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from torch import Tensor, distributed

from ema_sidecar import _native
from ema_sidecar._torch import _quantized
from ema_sidecar._torch._entries import Entry, Source, entries_of, is_dtensor, is_partitioned
from ema_sidecar._torch._releases import DTENSOR_MODULE


class Unsupported(Exception):
    """Says what is wrong with a layout."""


def _chunks(tensor: Any) -> list[tuple[Iterable[int], Iterable[int]]]:
    """The sizes and offsets of a DTensor's local boxes."""
    if hasattr(tensor, "__create_chunk_list__"):
        return [(chunk.sizes, chunk.offsets) for chunk in tensor.__create_chunk_list__()]
    # torch 2.4 does not record which of two cuts came first, and FSDP2's order is not DTensor's.
    cuts = [one.dim for one in tensor.placements if one.is_shard()]
    if len(set(cuts)) < len(cuts):
        raise Unsupported(
            "it is sharded twice along one dimension, as by FSDP2 over tensor parallelism, which "
            "needs torch 2.5 or later"
        )
    locate = import_module(f"{DTENSOR_MODULE}._utils").compute_local_shape_and_global_offset
    return [locate(tensor.shape, tensor.device_mesh, tensor.placements)]


def box_of(tensor: Any) -> tuple[Tensor, _native.Part]:
    placements = tensor.placements
    for position, one in enumerate(placements):
        kind = type(one).__name__
        # FSDP2 over tensor parallelism says "strided" for a box within a later mesh axis's box.
        later = (other.is_shard(one.dim) for other in placements[position + 1 :])
        if kind not in ("Shard", "Replicate") and not (kind == "_StridedShard" and any(later)):
            raise Unsupported(f"its placement is {one!r}, so its local values are no box of it")
    local, whole = memory_of(tensor), tuple(tensor.shape)
    if local.numel() == 0 and whole:
        return local.detach().view((0,) * len(whole)), (whole, (0,) * len(whole), False)
    chunks = _chunks(tensor)
    if [tuple(sizes) for sizes, _ in chunks] != [tuple(local.shape)]:
        raise Unsupported(f"its local shape {list(local.shape)} does not follow from {placements}")
    return local, (whole, tuple(chunks[0][1]), False)


def _flat_range(parameter: Any) -> tuple[Tensor, _native.Part]:
    group, numel = parameter.ds_process_group, parameter.ds_numel
    size = math.ceil(numel / distributed.get_world_size(group))
    if parameter.ds_tensor is None or parameter.ds_tensor.numel() != size:
        raise Unsupported(
            "its ZeRO-3 partition is on NVMe, or is not of the size that it should be"
        )
    start = min(distributed.get_rank(group) * size, numel)
    # The rest is padding, which is never initialised.
    local = parameter.ds_tensor.detach().view(-1)[: numel - start]
    return local, (tuple(parameter.ds_shape), (start,), True)


def _locate(entry: Entry) -> tuple[Tensor, _native.Part, Tensor]:
    """Also returns the tensor that counts the writes to the part."""
    owner: Any = entry.tensor
    if (one := entry.flattened) is not None:
        if one.problem:
            raise Unsupported(one.problem)
        return one.range_of(one.memory), (one.shape, (one.start,), True), one.counter()
    return (*box_of(owner), owner) if is_dtensor(owner) else (*_flat_range(owner), owner.ds_tensor)


def localize(entry: Entry) -> Entry:
    """Puts this rank's part in the place of a sharded tensor."""
    owner = entry.tensor
    if not (is_dtensor(owner) or is_partitioned(owner) or entry.flattened):
        return entry
    try:
        local, part, counter = _locate(entry)
    except Unsupported as error:
        return replace(entry, problem=str(error))
    # The frameworks swap what the module holds while they compute, so that is not what is stamped.
    entry = replace(entry, owner=owner, place=({entry.key: counter}, entry.key))
    if local.numel() < math.prod(part[0]):
        return replace(entry, tensor=local, part=part)
    return replace(entry, tensor=local if local.shape == part[0] else local.view(part[0]))


def memory_under(entry: Entry) -> Tensor:
    """The plain tensor that an entry's is, or is a view of."""
    memory: Tensor = entry.flattened.memory if entry.flattened else memory_of(entry.original)
    return memory


def memory_of(tensor: Any) -> Any:
    """The plain tensor that holds this rank's values."""
    if getattr(tensor, "ds_tensor", None) is not None:
        return tensor.ds_tensor
    return _quantized.values_of(tensor._local_tensor if is_dtensor(tensor) else tensor)


def local_entries(source: Source) -> list[Entry]:
    """As `entries_of`, with this rank's part in the place of each sharded tensor."""
    return _quantized.resolve([localize(entry) for entry in entries_of(source)])


class Memories(Mapping[str, Tensor]):
    """Lets a tracker see when a framework gives a sharded or wrapped tensor other memory."""

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = {e.name: e for e in entries if e.original is not e.tensor}

    def __getitem__(self, name: str) -> Tensor:
        return memory_under(self._entries[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
