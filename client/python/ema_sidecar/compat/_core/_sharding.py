"""Between a drop-in's sharded tensors and the parts that its tracker has.

A drop-in's value has the form of its weight, as the original's does. That is a DTensor, or under
FSDP1 this rank's flat shard, which may hold many of the bare model's tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ema_sidecar import _native
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._torch import _fsdp1, _fsdp2, _saved_shards, _shards
from ema_sidecar._torch._entries import Entry, entries_of, is_dtensor, why_unreadable
from ema_sidecar._torch._values import sample


def memory_of(tensor: Tensor) -> Tensor:
    """This rank's values, with nothing of FSDP's about them."""
    if _fsdp1.is_flattened(tensor):
        return tensor.data
    local: Tensor = _shards.memory_of(tensor) if is_dtensor(tensor) else tensor
    return local


def parts_by_key(
    weights: Mapping[str, Tensor], names: Mapping[str, Sequence[str]]
) -> dict[str, list[Entry]]:
    """Of those that are sharded now: an entry for each of their names."""
    flattened: dict[int, list[Entry]] = {}
    for wrapper in _fsdp1.wrappers_with(weights.values()):
        if not _fsdp1.is_summoned(wrapper):
            for entry in entries_of(wrapper):
                if entry.flattened is not None and entry.flattened.wrapper is wrapper:
                    flattened.setdefault(id(entry.tensor), []).append(entry)
    found = {}
    for key, weight in weights.items():
        own = names.get(key, [key])
        if is_dtensor(weight):
            entries = [Entry(key, key, weight, _native.Role.plain, None)] * len(own)
        elif not (entries := flattened.get(id(weight), [])):
            continue
        elif len({entry.flattened for entry in entries}) == 1:
            entries = entries[:1] * len(own)
        elif len(entries) != len(own):
            own = [f"{key}.{entry.name}" for entry in entries]
        named = (replace(one, name=name, key=key) for one, name in zip(entries, own, strict=True))
        found[key] = list(map(_shards.localize, named))
    return found


def problem_of(tensor: Tensor, parts: Sequence[Entry]) -> str:
    """As `why_unreadable`, for a weight or a value that has these parts."""
    problems = (entry.problem or why_unreadable(entry.tensor) for entry in parts)
    is_known = parts or _fsdp1.is_flattened(tensor)
    return next(filter(None, problems), why_unreadable(memory_of(tensor) if is_known else tensor))


def common_name(
    parts: Mapping[str, Sequence[Entry]], own_name: str, check: Callable[[], None], timeout: float
) -> str | None:
    """Every rank calls it. Returns the first one's name, if all have shards of one model."""
    entries = [entry for some in parts.values() for entry in some]
    ranks = Ranks.of_job().watched(timeout)

    def describe() -> list[str]:
        check()
        model = ranks.digest([(entry.name, entry.whole.shape) for entry in entries])
        values = ranks.digest([sample(entry.tensor).tolist() for entry in entries])
        return [own_name, model, ranks.digest([entry.spec for entry in entries]), values]

    names, models, shards, values = zip(*ranks.each(describe), strict=True)
    are_replicas_alike = len(set(shards)) == len(set(zip(shards, values, strict=True)))
    return names[0] if len(set(models)) == 1 and are_replicas_alike else None


def cut(value: Tensor, entry: Entry) -> Tensor:
    """A value's part of that entry."""
    if entry.flattened is None:
        return _saved_shards.own_part(entry, value)
    if entry.flattened.is_alone:
        return value.view(entry.tensor.shape)
    return entry.flattened.range_of(value).view(entry.tensor.shape)


def joined(parts: Sequence[Entry], served: Mapping[str, Tensor], like: Tensor) -> Tensor:
    """The reverse of `cut`."""
    first = parts[0]
    if first.flattened is None:
        return _saved_shards.laid_out_as(first.owner, served[first.name])
    if first.flattened.is_alone:
        return served[first.name].view(like.shape)
    value = torch.zeros(like.shape, dtype=served[first.name].dtype, device="cpu")
    for entry in parts:
        cut(value, entry).copy_(served[entry.name])
    return value


def cut_for_fsdp1(wholes: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor] | None:
    """Values for these parameters from those for the bare model's, if that is what they are."""
    root, given = _fsdp1.outermost(parameters), set(map(id, parameters))
    if root is None or any(map(_fsdp1.is_summoned, _fsdp1.wrappers_with(parameters))):
        return None
    entries = (_shards.localize(entry) for entry in entries_of(root) if id(entry.tensor) in given)
    bare = list({entry.identity: entry for entry in entries}.values())
    if [entry.whole.shape for entry in bare] != [whole.shape for whole in wholes]:
        return None
    values: dict[int, Tensor] = {}
    for entry, whole in zip(bare, wholes, strict=True):
        if (owner := id(entry.original)) not in values:
            values[owner] = whole.new_zeros(entry.original.shape)
        cut(values[owner], entry).copy_(_saved_shards.own_part(entry, whole))
    return [values[id(parameter)] for parameter in parameters]


def ungathered(parameters: Iterable[Tensor], are_sharded: bool = False) -> list[Tensor]:
    """If they are sharded, or any is, a module's own take the place of those FSDP2 has gathered."""
    tensors, own = list(parameters), _fsdp2.own_parameters()
    if own and (are_sharded or any(map(is_dtensor, tensors))):
        return [own.get(id(tensor), tensor) for tensor in tensors]
    return tensors


def drop_gathered(written: Collection[Tensor]) -> None:
    _fsdp1.drop_gathered(_fsdp1.wrappers_with(written))
    _fsdp2.drop_gathered(written)
