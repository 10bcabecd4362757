"""Finds a rank's own part of a DTensor, or under FSDP1 or ZeRO-3, with no communication."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor, distributed

from ema_sidecar import _native
from ema_sidecar._errors import InvalidArgument, Mismatch, NotFound
from ema_sidecar._torch import _quantized
from ema_sidecar._torch._boxes import Boxes
from ema_sidecar._torch._entries import Entry, Source, entries_of, is_dtensor, is_partitioned
from ema_sidecar._torch._releases import DTENSOR_MODULE, DTENSOR_SPEC_MODULE
from ema_sidecar._torch._wrappers import is_instance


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


def _locate(entry: Entry) -> tuple[Tensor, _native.Part, Tensor]:
    """Also returns the tensor that counts the writes to the part."""
    owner: Any = entry.tensor
    if (one := entry.flattened) is not None:
        if one.problem:
            raise _Unsupported(one.problem)
        return one.range_of(one.memory), (one.shape, (one.start,), True), one.counter()
    return (*_box(owner), owner) if is_dtensor(owner) else (*_flat_range(owner), owner.ds_tensor)


def localize(entry: Entry) -> Entry:
    """Puts this rank's part in the place of a sharded tensor."""
    owner = entry.tensor
    if not (is_dtensor(owner) or is_partitioned(owner) or entry.flattened):
        return entry
    try:
        local, part, counter = _locate(entry)
    except _Unsupported as error:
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


def distribute(entries: Iterable[Entry], values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Makes host tensors that ``torch.distributed.checkpoint`` knows of the values that are parts.

    They are DTensors, and flat ones for ZeRO-3. FSDP1's ranges are ``ShardedTensor``s.
    """
    result = dict(values)
    meshes: dict[object, Any] = {}
    for entry in entries:
        if (owner := cast(Any, entry.owner)) is None or entry.name not in values:
            continue
        local = values[entry.name]
        if entry.flattened:
            if entry.flattened.wrapper._handle.uses_sharded_strategy:
                result[entry.name] = _sharded_tensor(entry, local)
        elif is_dtensor(owner):
            result[entry.name] = laid_out_as(owner, local)
        else:
            from torch.distributed.device_mesh import DeviceMesh

            group: Any = owner.ds_process_group or distributed.group.WORLD
            if group not in meshes:
                meshes[group] = DeviceMesh.from_group(group, "cpu")
            cut = (import_module(DTENSOR_MODULE).Shard(0),)
            result[entry.name] = _dtensor(local.view(-1), meshes[group], cut, [owner.ds_numel])
    return result


def _sharded_tensor(entry: Entry, local: Tensor) -> Tensor:
    from ema_sidecar._torch._sharded_tensor import ShardedBoxes

    # Also on a rank that has all of it, since a checkpoint needs one kind on every rank.
    whole, start, _ = entry.part or (local.shape, (0,), True)
    # A scalar becomes a vector, since no shard of one can be empty.
    return ShardedBoxes(Boxes.of(local.view(-1), (whole or (1,), start, True)))


def laid_out_as(like: Any, local: Tensor) -> Tensor:
    """A DTensor that stays on the device of `local`."""
    local = local.view(like._local_tensor.shape)
    return _dtensor(local, like.device_mesh, like.placements, like.shape)


def _dtensor(local: Tensor, mesh: object, placements: object, shape: Iterable[int]) -> Tensor:
    specs, whole = import_module(DTENSOR_SPEC_MODULE), torch.empty(tuple(shape), device="meta")
    meta = specs.TensorMeta(whole.shape, whole.stride(), local.dtype)
    # DTensor.from_local would move it to the mesh's device.
    spec = specs.DTensorSpec(mesh, placements, meta)
    made: Tensor = import_module(DTENSOR_MODULE).DTensor(local, spec, requires_grad=False)
    return made


def is_part(saved: object) -> bool:
    """Whether a tensor of a state is sharded, in any of the forms that `boxes_of` takes."""
    sharded = "ema_sidecar._torch._sharded_tensor", "ShardedBoxes"
    return isinstance(saved, Mapping | Boxes) or is_dtensor(saved) or is_instance(saved, *sharded)


def boxes_of(saved: Any, entry: Entry | None = None) -> Boxes:
    """Of a tensor that is whole, from `distribute`, or such a one as a file has it.

    `entry` is the model's, and gives its shape back to one that `distribute` has made flat.
    """
    if isinstance(saved, Mapping | Boxes):
        boxes = saved if isinstance(saved, Boxes) else Boxes.from_record(saved)
    elif is_dtensor(saved):
        try:
            local, part = _box(saved)
        except _Unsupported as error:
            raise InvalidArgument(f"a saved tensor cannot be read: {error}") from None
        boxes = Boxes.of(local.detach(), part)
    else:
        boxes = saved.boxes if is_part(saved) else Boxes.of(saved)
    if entry is None or not _is_made_flat(entry) or boxes.shape != (entry.whole.numel(),):
        return boxes
    ranges = [Boxes.of(box, (entry.whole.shape, at, True)) for at, box in boxes.boxes.items()]
    return Boxes.joined([Boxes(tuple(entry.whole.shape), boxes.dtype, {}), *ranges], boxes.lack)


def _is_made_flat(entry: Entry) -> bool:
    return is_partitioned(entry.owner) or bool(entry.flattened and not entry.flattened.shape)


def outline_of(saved: Any, entry: Entry | None = None) -> Tensor:
    """A tensor of a saved one's whole shape, with no values."""
    return boxes_of(saved, entry).outline()


def own_part(entry: Entry, saved: Any) -> Tensor:
    """What a rank loads of a saved tensor, which is whole or else has what the rank needs."""
    if entry.owner is None and entry.part is None and not is_part(saved):
        return cast(Tensor, saved)
    boxes, whole = boxes_of(saved, entry), tuple(entry.whole.shape)
    if boxes.shape != whole:
        raise Mismatch(
            f'the saved tensor "{entry.name}" has shape {list(boxes.shape)}, not {list(whole)}'
        )
    if (own := boxes.take(entry.tensor.shape, entry.part)) is None:
        if boxes.lack:
            raise NotFound(f'the saved tensor "{entry.name}" is not all there: {boxes.lack}')
        raise Mismatch(
            f'the saved tensor "{entry.name}" is another part than this rank has; '
            "torch.distributed.checkpoint loads a state into any number of ranks"
        )
    return own
