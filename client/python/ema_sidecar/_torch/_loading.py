"""Writes a snapshot's values, or any others, into a model's tensors: all of them or none."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import nn

from ema_sidecar import _native, _open_trackers
from ema_sidecar._errors import InvalidArgument, Mismatch
from ema_sidecar._torch import _entries, _fsdp1, _fsdp2, _quantized, _shards
from ema_sidecar._torch._entries import Entry, Source, is_partitioned
from ema_sidecar._torch._values import has_bytes, overflows


def _dtype_of(served: _native.Served) -> torch.dtype:
    names, dtype_name, *_ = served
    dtype = getattr(torch, dtype_name, None)
    if not isinstance(dtype, torch.dtype):
        raise Mismatch(f'tensor "{names[0]}" has dtype {dtype_name}, which PyTorch does not know')
    return dtype


def _to_tensor(served: _native.Served) -> torch.Tensor:
    _, _, shape, _, memory, offset = served
    return _view(memory, offset, _dtype_of(served), shape)


def _view(
    memory: _native.Memory | None, offset: int, dtype: torch.dtype, shape: Sequence[int]
) -> torch.Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # Each tensor gets a storage of its own, so that saving one does not save them all.
    flat = torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=offset)
    return flat if len(shape) == 1 else flat.view(shape)


def outlines_of(native: _native.Snapshot) -> dict[str, torch.Tensor]:
    """As `tensors_of`, with no values, so that a deferred snapshot has them too."""
    served = (one for one in native.tensors() if one[3] != _native.Rule.ignore)
    return {
        name: torch.empty(one[2], dtype=_dtype_of(one), device="meta")
        for one in served
        for name in one[0]
    }


def tensors_of(native: _native.Snapshot) -> dict[str, torch.Tensor]:
    tensors = {}
    for served in native.tensors():
        if served[3] != _native.Rule.ignore:
            tensors.update(dict.fromkeys(served[0], _to_tensor(served)))
    return tensors


def _targets(served: set[str], target: Source) -> list[Entry]:
    """The target's tensors, under the names that the snapshot has for them."""
    entries = _quantized.taken_apart(_shards.local_entries(target), lambda name: name not in served)
    if served == {entry.name for entry in entries}:
        return entries
    # An imported file may have just one of a tied tensor's names.
    filled = {entry.identity for entry in entries if entry.name in served}
    entries = [e for e in entries if e.name in served or e.identity not in filled]
    unknown = served - {entry.name for entry in entries}
    if not unknown or not isinstance(target, nn.Module):
        return entries
    # A drop-in may track a list of parameters, or buffers that are not persistent.
    unsaved = [entry for entry in _entries.members_of(target) if entry.name in unknown]
    return list(map(_shards.localize, _entries.at_positions(target, served) or ())) or (
        entries + unsaved
    )


def _fsdp1_wrappers(source: Source) -> list[Any]:
    return _fsdp1.wrappers_of(list(source.modules())) if isinstance(source, nn.Module) else []


def check_writable(source: Source) -> None:
    _fsdp1.check_not_summoned(_fsdp1_wrappers(source))


def load(native: _native.Snapshot, target: Source) -> None:
    """`prepare_load` and `write`, with far less work for each tensor if all of them are plain."""
    tensors = None if native.deferred else _entries.plain_tensors(target)
    if tensors is None or not _load_plain(native, tensors):
        write(target, prepare_load(native, target))


def _load_plain(native: _native.Snapshot, tensors: dict[str, torch.Tensor]) -> bool:
    """Writes nothing and returns False if anything is amiss, for `prepare_load` to judge.

    A value becomes a tensor only while it is used. To keep thousands would set off a full pass of
    the garbage collector, which takes longer than the load.
    """
    try:
        located = native.locate(tensors, _entries.spec_of)
    except Mismatch:
        return False
    places: dict[int, _native.Located] = {}
    left = []

    def value_at(place: _native.Located, tensor: torch.Tensor) -> torch.Tensor:
        memory, offset, other_dtype, _ = place
        dtype = getattr(torch, other_dtype) if other_dtype else tensor.dtype
        return _view(memory, offset, dtype, tensor.shape)

    for tensor, place in zip(tensors.values(), located, strict=True):
        if place is None:
            continue
        _, _, other_dtype, is_once = place
        if is_once and _open_trackers.by_name and has_bytes(tensor, value_at(place, tensor)):
            continue
        if other_dtype and overflows(value_at(place, tensor), tensor.dtype):
            return False
        if id(tensor) not in places:
            places[id(tensor)] = place
            left.append(tensor)
    _open_trackers.end_loans(left)
    left.reverse()

    def go_on() -> None:
        with torch._C._InferenceMode(True):  # As in `overwrite`.
            while left:
                tensor = left[-1]
                tensor.copy_(value_at(places[id(tensor)], tensor))
                left.pop()
        torch.clear_autocast_cache()

    _native.complete(go_on)
    return True


def prepare_load(
    native: _native.Snapshot, target: Source, *, skip_constants: bool = False
) -> list[tuple[Entry, torch.Tensor]]:
    """Makes every check and ends every loan, and returns what is then safe to write."""
    check_writable(target)
    served = native.tensors()
    entries = _targets({name for one in served for name in one[0]}, target)
    for entry in entries:
        if entry.problem:
            raise InvalidArgument(f'tensor "{entry.name}" cannot be loaded into: {entry.problem}')
    parts = [entry.spec for entry in entries if entry.part]
    if parts or native.deferred:
        native = native.fetch(parts)
        served = native.tensors()
    values, once = [], _native.Rule.once

    def refusal(entry: Entry, why: str) -> InvalidArgument:
        return InvalidArgument(f'model "{native.model}": tensor "{entry.name}"{why}')

    by_name = {name: one for one in served for name in one[0] if one[3] != _native.Rule.ignore}
    specs = [
        _entries.spec_of(e.name, _to_tensor(by_name[e.name]))
        if _quantized.is_description(e) and e.name in by_name
        else e.spec
        for e in entries
    ]
    for entry, index in zip(entries, native.match(specs), strict=True):
        if index is None or (skip_constants and served[index][3] == once):
            continue
        if problem := _entries.why_unreadable(entry.tensor):
            raise refusal(entry, f" cannot be loaded into: {problem}")
        value = _to_tensor(served[index])
        # A tracker would take any write to a frozen tensor for a change.
        if served[index][3] == once and _open_trackers.by_name and has_bytes(entry.tensor, value):
            continue
        if entry.role == _native.Role.quantized and value.dtype != entry.tensor.dtype:
            # Rounded tables would change the weights, so only a model that has them can go on.
            if torch.allclose(entry.tensor.to("cpu", value.dtype), value, 0, 0, equal_nan=True):
                continue
            raise refusal(entry, " is of a quantized weight, so take the snapshot with no dtype")
        if _quantized.is_description(entry):
            if (writes := _quantized.description_writes(entry, value, entries)) is None:
                raise refusal(entry, " describes another kind of quantization than the model's")
            values += writes
            continue
        if overflows(value, entry.tensor.dtype):
            raise refusal(entry, f": a value overflows {entry.tensor.dtype}")
        values.append((entry, value))
    _open_trackers.end_loans([entry.tensor for entry, _ in values])
    return values


def write(source: Source, values: list[tuple[Entry, torch.Tensor]]) -> None:
    """Copies each value into its entry's tensor. An interrupt is raised after the last one."""
    computed = {entry.key: value for entry, value in values if entry.place is None}
    placed = {id(e.tensor): (e.tensor, value) for e, value in values[::-1] if e.place is not None}

    def write_all() -> None:
        write_each(left, overwrite)
        drop_stale(source, [entry for entry, _ in values])
        if computed and isinstance(source, nn.Module):
            source.load_state_dict(computed, strict=False)

    left = list(placed.values())
    _native.complete(write_all)


def drop_stale(source: Source, written: list[Entry]) -> None:
    """Drops what frameworks have made from the tensors' earlier values."""
    for entry in written:
        _drop_caches(entry)
    # Of all, or the ranks, which have written to different ones, would gather different ones.
    _fsdp1.drop_gathered(_fsdp1_wrappers(source))
    if isinstance(source, nn.Module):
        _fsdp2.reshard(source)
    else:
        _fsdp2.drop_gathered(source.values())


def write_each(
    left: list[tuple[torch.Tensor, torch.Tensor]],
    copy: Callable[[torch.Tensor, torch.Tensor], None],
) -> None:
    """Copies each value into its tensor, from the last. An interrupt waits until none is left."""

    def go_on() -> None:
        while left:
            copy(*left[-1])
            left.pop()
        torch.clear_autocast_cache()  # It would go on computing with casts of the old values.

    _native.complete(go_on)


def overwrite(tensor: torch.Tensor, value: torch.Tensor) -> None:
    # Inference mode lets us write to every kind of tensor, and still counts the writes. An
    # interrupt could leave it on if it were entered through torch.inference_mode, which is Python.
    with torch._C._InferenceMode(True):
        tensor.copy_(value)


def _drop_caches(entry: Entry) -> None:
    # ZeRO-3 keeps small parameters gathered, and would go on computing with the old values.
    if is_partitioned(owner := cast(Any, entry.owner)):
        owner.partition()
        owner.ds_secondary_tensor = None  # ZeRO++ would gather from this.
    # torchao would cast the new values to float8 with the scale of the old ones.
    if hasattr(wrapper := getattr(owner, "_local_tensor", entry.wrapper), "_precomputed_scale"):
        cast(Any, wrapper)._precomputed_scale = None
