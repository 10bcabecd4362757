"""Finds a rank's own part of a DTensor or of a ZeRO-3 parameter, with no communication."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, distributed

from ema_sidecar import _native
from ema_sidecar._errors import Mismatch
from ema_sidecar._torch import _quantized
from ema_sidecar._torch._entries import Entry, Source, entries_of, is_dtensor, is_partitioned
from ema_sidecar._torch._releases import DTENSOR_MODULE, DTENSOR_SPEC_MODULE


class _Unsupported(Exception):
    """Says what is wrong with a layout."""


def _chunks(tensor: Any) -> list[tuple[Iterable[int], Iterable[int]]]:
    """The sizes and offsets of a DTensor's local boxes."""
    if hasattr(tensor, "__create_chunk_list__"):
        return [(chunk.sizes, chunk.offsets) for chunk in tensor.__create_chunk_list__()]
    # torch 2.4 does not record which of two cuts came first, and FSDP2's order is not DTensor's.
    cuts = [one.dim for one in tensor.placements if one.is_shard()]
    if len(set(cuts)) < len(cuts):
        raise _Unsupported(
            "it is sharded twice along one dimension, as by FSDP2 over tensor parallelism, which "
            "needs torch 2.5 or later"
        )
    locate = import_module(f"{DTENSOR_MODULE}._utils").compute_local_shape_and_global_offset
    return [locate(tensor.shape, tensor.device_mesh, tensor.placements)]


def _box(tensor: Any) -> tuple[Tensor, _native.Part]:
    placements = tensor.placements
    for position, one in enumerate(placements):
        kind = type(one).__name__
        # FSDP2 over tensor parallelism says "strided" for a box within a later mesh axis's box.
        later = (other.is_shard(one.dim) for other in placements[position + 1 :])
        if kind not in ("Shard", "Replicate") and not (kind == "_StridedShard" and any(later)):
            raise _Unsupported(f"its placement is {one!r}, so its local values are no box of it")
    local, whole = memory_of(tensor), tuple(tensor.shape)
    if local.numel() == 0 and whole:
        return local.detach().view((0,) * len(whole)), (whole, (0,) * len(whole), False)
    chunks = _chunks(tensor)
    if [tuple(sizes) for sizes, _ in chunks] != [tuple(local.shape)]:
        raise _Unsupported(f"its local shape {list(local.shape)} does not follow from {placements}")
    return local, (whole, tuple(chunks[0][1]), False)


def _flat_range(parameter: Any) -> tuple[Tensor, _native.Part]:
    group, numel = parameter.ds_process_group, parameter.ds_numel
    size = math.ceil(numel / distributed.get_world_size(group))
    if parameter.ds_tensor is None or parameter.ds_tensor.numel() != size:
        raise _Unsupported(
            "its ZeRO-3 partition is on NVMe, or is not of the size that it should be"
        )
    start = min(distributed.get_rank(group) * size, numel)
    # The rest is padding, which is never initialised.
    local = parameter.ds_tensor.detach().view(-1)[: numel - start]
    return local, (tuple(parameter.ds_shape), (start,), True)


def _localize(entry: Entry) -> Entry:
    owner = entry.tensor
    if not is_dtensor(owner) and not is_partitioned(owner):
        return entry
    try:
        local, part = _box(owner) if is_dtensor(owner) else _flat_range(owner)
    except _Unsupported as error:
        return replace(entry, problem=str(error))
    # The frameworks swap what the module holds while they compute, so that is not what is stamped.
    entry = replace(entry, owner=owner, place=({entry.key: _counter(owner)}, entry.key))
    if local.numel() < math.prod(part[0]):
        return replace(entry, tensor=local, part=part)
    return replace(entry, tensor=local if local.shape == part[0] else local.view(part[0]))


def _counter(owner: Any) -> Any:
    """The tensor that counts the writes to a rank's part."""
    return owner if is_dtensor(owner) else owner.ds_tensor


def memory_of(tensor: Any) -> Any:
    """The plain tensor that holds this rank's values."""
    if getattr(tensor, "ds_tensor", None) is not None:
        return tensor.ds_tensor
    return _quantized.values_of(tensor._local_tensor if is_dtensor(tensor) else tensor)


def local_entries(source: Source) -> list[Entry]:
    """As `entries_of`, with this rank's part in the place of each sharded tensor."""
    return _quantized.resolve([_localize(entry) for entry in entries_of(source)])


class Memories(Mapping[str, Tensor]):
    """Lets a tracker see when a framework gives a sharded or wrapped tensor other memory."""

    def __init__(self, entries: list[Entry]) -> None:
        self._owners = {e.name: e.original for e in entries if e.original is not e.tensor}

    def __getitem__(self, name: str) -> Tensor:
        memory: Tensor = memory_of(self._owners[name])
        return memory

    def __iter__(self) -> Iterator[str]:
        return iter(self._owners)

    def __len__(self) -> int:
        return len(self._owners)


def distribute(entries: Iterable[Entry], values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Makes DTensors, on the host, of the values that are parts. Those of ZeRO-3 are flat."""
    owners: dict[str, Any] = {e.name: e.owner for e in entries if e.owner is not None}
    if not owners:
        return dict(values)
    from torch.distributed.device_mesh import DeviceMesh

    dtensor, specs = import_module(DTENSOR_MODULE), import_module(DTENSOR_SPEC_MODULE)
    result, meshes = dict(values), {}
    for name in owners.keys() & values.keys():
        owner, local = owners[name], values[name]
        if is_dtensor(owner):
            mesh, placements, shape = owner.device_mesh, owner.placements, owner.shape
            local = local.view(owner._local_tensor.shape)
        else:
            group: Any = owner.ds_process_group or distributed.group.WORLD
            if group not in meshes:
                meshes[group] = DeviceMesh.from_group(group, "cpu")
            mesh, placements, shape = (
                meshes[group],
                (dtensor.Shard(0),),
                torch.Size([owner.ds_numel]),
            )
            local = local.view(-1)
        meta = specs.TensorMeta(shape, torch.empty(shape, device="meta").stride(), local.dtype)
        # DTensor.from_local would move it to the mesh's device.
        spec = specs.DTensorSpec(mesh, placements, meta)
        result[name] = dtensor.DTensor(local, spec, requires_grad=False)
    return result


def own_part(entry: Entry, saved: Tensor) -> Tensor:
    """What a rank loads of a saved tensor, which is whole or else sharded as the model's is."""
    if is_dtensor(saved):
        found = _localize(replace(entry, tensor=saved, part=None))
        own = entry.tensor
        if found.tensor.numel() == own.numel() and (
            own.numel() == 0 or _start(found) == _start(entry)
        ):
            is_flat = entry.owner is not None and is_partitioned(entry.owner)
            return found.tensor.view(own.shape) if is_flat or own.numel() == 0 else found.tensor
        raise Mismatch(
            f'the saved tensor "{entry.name}" is another part than this rank has; '
            "torch.distributed.checkpoint loads a state into any number of ranks"
        )
    if entry.part is None:
        return saved
    whole, start, flat = entry.part
    if saved.shape != whole:
        raise Mismatch(
            f'the saved tensor "{entry.name}" has shape {list(saved.shape)}, not {list(whole)}'
        )
    box = (slice(at, at + size) for at, size in zip(start, entry.tensor.shape, strict=True))
    return (saved.reshape(-1) if flat else saved)[tuple(box)]


def _start(entry: Entry) -> tuple[int, ...]:
    return () if entry.part is None else tuple(entry.part[1])
