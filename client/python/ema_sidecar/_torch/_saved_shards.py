"""A rank's part of a tensor as a state has it, and the part that a rank needs of a saved one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor, distributed

from ema_sidecar._errors import InvalidArgument, Mismatch, NotFound
from ema_sidecar._torch._boxes import Boxes
from ema_sidecar._torch._entries import Entry, is_dtensor, is_partitioned
from ema_sidecar._torch._releases import DTENSOR_MODULE, DTENSOR_SPEC_MODULE
from ema_sidecar._torch._shards import Unsupported, box_of
from ema_sidecar._torch._wrappers import is_instance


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
            local, part = box_of(saved)
        except Unsupported as error:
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
