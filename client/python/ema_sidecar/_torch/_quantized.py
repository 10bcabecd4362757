"""Finds the plain memory behind the weights of bitsandbytes and torchao."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ema_sidecar import _native
from ema_sidecar._torch._entries import Entry
from ema_sidecar._torch._wrappers import is_instance

_QUANTIZED = _native.Role.quantized
# What an 8-bit layer saves beside its weight. A 4-bit one saves its tables under the weight's name.
_INT8_TABLES = "SCB", "weight_format"
# The place of every table. One lasts as long as its weight, though state_dict() makes some anew.
_UNWATCHED = {"": None}, ""


def values_of(tensor: Any) -> Any:
    """The plain tensor inside a weight that torchao casts to float8 for FSDP2's all-gather."""
    wraps = is_instance(tensor, "torchao.float8.fsdp_utils", "WeightWithDynamicFloat8CastTensor")
    return tensor._tensor if wraps else tensor


def resolve(entries: list[Entry]) -> list[Entry]:
    """Unwraps float8 weights, and marks bitsandbytes' frozen weights and their tables."""
    packed = {entry.key for entry in entries if _is_packed(entry.tensor)}
    resolved = []
    for entry in entries:
        if entry.key in packed:
            # A plain view counts the same writes, and tells them without a call into Python.
            place = {entry.key: entry.tensor.as_subclass(Tensor)}, entry.key
            resolved.append(replace(entry, role=_QUANTIZED, place=place))
        elif entry.place is None and _weight_key(entry.key) in packed:
            resolved.append(replace(entry, role=_QUANTIZED, place=_UNWATCHED))
        elif (values := values_of(entry.tensor)) is not entry.tensor:
            resolved.append(replace(entry, tensor=values, wrapper=entry.tensor))
        else:
            resolved.append(entry)
    return resolved


def taken_apart(entries: list[Entry], wanted: Callable[[str], bool]) -> list[Entry]:
    """Puts its inner tensors in the place of each frozen tensor subclass whose name is wanted."""
    return [
        part
        for entry in entries
        for part in (_parts(entry) if _has_parts(entry) and wanted(entry.name) else [entry])
    ]


def is_table(entry: Entry) -> bool:
    """Whether it is one of the tensors that a quantized weight is read with."""
    return entry.role == _QUANTIZED and not isinstance(entry.tensor, nn.Parameter)


def is_description(entry: Entry) -> bool:
    """Whether it is the JSON text that a 4-bit layer makes as it saves. Its length may vary."""
    return entry.role == _QUANTIZED and ".quant_state.bitsandbytes__" in entry.key


def description_writes(
    entry: Entry, text: Tensor, entries: list[Entry]
) -> list[tuple[Entry, Tensor]] | None:
    """What makes `text` the layer's description, or None if it is of another kind of layer."""
    own, new = (json.loads(bytes(one.tolist())) for one in (entry.tensor, text))
    old_offset, offset = own.pop("nested_offset", None), new.pop("nested_offset", None)
    if own != new:
        return None
    if offset == old_offset:
        return []
    weight: Any = next(e.tensor for e in entries if e.key == _weight_key(entry.key))
    part = replace(entry, name=f"{entry.name}.offset", tensor=weight.quant_state.offset)
    return [(part, torch.tensor(offset, device="cpu"))]


def _is_packed(tensor: Tensor) -> bool:
    if is_instance(tensor, "bitsandbytes.nn", "Params4bit"):
        return getattr(tensor, "quant_state", None) is not None
    return is_instance(tensor, "bitsandbytes.nn", "Int8Params") and tensor.dtype == torch.int8


def _weight_key(table_key: str) -> str:
    path, dot, leaf = table_key.rpartition(".")
    return f"{path}{dot}weight" if leaf in _INT8_TABLES else path.removesuffix(".quant_state")


def _has_parts(entry: Entry) -> bool:
    is_frozen = entry.role in (_native.Role.frozen, _QUANTIZED) and entry.owner is None
    return is_frozen and is_traceable_wrapper_subclass(entry.tensor)


def _parts(entry: Entry) -> Iterator[Entry]:
    whole: Any = entry.tensor
    for leaf in whole.__tensor_flatten__()[0]:
        name, key = f"{entry.name}.{leaf}", f"{entry.key}.{leaf}"
        # Writes go through the whole, and are counted there.
        part = Entry(name, key, getattr(whole, leaf), _QUANTIZED, entry.place)
        yield from _parts(part) if _has_parts(part) else [part]
