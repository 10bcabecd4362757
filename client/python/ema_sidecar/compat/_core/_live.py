"""Shows a tracker the weights that a drop-in was given at its last update."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ema_sidecar import _native
from ema_sidecar._errors import Mismatch
from ema_sidecar._torch import _fsdp1
from ema_sidecar._torch._boxes import Boxes
from ema_sidecar._torch._differences import difference
from ema_sidecar._torch._entries import Entry, Source, entries_of, members_of, why_unreadable
from ema_sidecar._torch._values import can_average, is_finite
from ema_sidecar._torch._weights import Weights
from ema_sidecar.compat._core import _sharding
from ema_sidecar.compat._core._naming import Naming
from ema_sidecar.compat._core._tensors import ABSENCE, check_has_memory, outline

# The roles that stand for a rule, under a tracker's default options.
_COPIED, _KEPT = _native.Role.exact_buffer, _native.Role.frozen
_RULES = {_COPIED: "copy", _KEPT: "once"}


@dataclass(frozen=True)
class Rules:
    """Keys that are not averaged. Of the others, floats are averaged and the rest are copied."""

    copied: frozenset[str] = frozenset()
    # These stay as they are, and the weights need not have them.
    kept: frozenset[str] = frozenset()
    # Those of the kept that are kept only for as long as the weights lack them.
    lacking: frozenset[str] = frozenset()
    # The drop-in's own function moves these, in the trainer.
    custom: frozenset[str] = frozenset()
    # If it is not empty, why the whole average belongs in the trainer.
    obstacle: str = ""


class Incompatible(Mismatch, ValueError, RuntimeError):
    """An original raises a ``ValueError`` if it notices, and PyTorch a ``RuntimeError`` if not."""


def check_alike(name: str, tensor: Tensor, average: Tensor) -> None:
    if problem := difference(average, tensor):
        raise Incompatible(f'the average of tensor "{name}" {problem}')


def check_shape(name: str, tensor: Tensor, average: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise Incompatible(f'tensor "{name}" has no values: {why_unreadable(tensor)}')
    if not tensor.is_nested and tensor.shape != average.shape:
        check_alike(name, tensor, average)


def lacking(source: Source, keys: Collection[str]) -> frozenset[str]:
    """Those that a module has lost, if it still has others under their names."""
    if not isinstance(source, nn.Module):
        return frozenset()
    saved = {entry.name for entry in entries_of(source)}
    names = saved | {entry.name for entry in members_of(source)}
    return frozenset(keys) - names if saved and saved <= set(keys) else frozenset()


def find(
    source: Source, like: Mapping[str, Tensor], optional: frozenset[str] = frozenset()
) -> dict[str, Entry]:
    """The source's tensor for each key of `like`, apart from the optional ones.

    A module in a wrapper of unknown type has other names, and is matched in order.
    """
    is_module = isinstance(source, nn.Module)
    entries = members_of(source) if isinstance(source, nn.Module) else entries_of(source)
    found = {entry.name: entry for entry in entries}
    if is_module and not like.keys() - optional <= found.keys():
        # A tensor that has been tied to another since is a member only under that one's name.
        found = {entry.name: entry for entry in entries_of(source)} | found
    if is_module and not like.keys() - optional <= found.keys():
        saved = {id(entry.tensor) for entry in entries_of(source)}
        for candidates in (entries, [entry for entry in entries if id(entry.tensor) in saved]):
            if len(candidates) == len(like):
                found = dict(zip(like, candidates, strict=True))
    result = {}
    for key in (key for key in like if key not in optional):
        if key not in found:
            raise Incompatible(f'tensor "{key}" has an average, but is not among the weights')
        check_has_memory(key, found[key].tensor)
        check_shape(key, found[key].tensor, like[key])
        result[key] = found[key]
    return result


def _unread(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty((), dtype=dtype, device="cpu").expand(shape)


def parts_in(
    source: Source, found: Mapping[str, Entry], keys: Iterable[str], naming: Naming
) -> dict[str, list[Entry]]:
    """Of the sharded weights: those that `find` has found, and those of other keys by name."""
    weights = {key: entry.tensor for key, entry in found.items()}
    if (others := set(keys) - weights.keys()) and isinstance(source, nn.Module):
        weights |= {e.name: e.tensor for e in members_of(source) if e.name in others}
    return _sharding.parts_by_key(weights, naming.names)


class Live(Weights):
    def __init__(self, source: Source, naming: Naming, finished: Mapping[str, Tensor]) -> None:
        """`finished` has what the trainer has averaged itself, which is pushed as a copy."""
        super().__init__(source)
        self._finished = finished
        self.naming = naming
        self._like: Mapping[str, Tensor] = {}
        self._rules = Rules()
        self._stand_ins: dict[str, Tensor] = {}
        # By the key of each sharded weight, its entries at the last look.
        self.parts: dict[str, list[Entry]] = {}
        # The tracker watches this, and so looks again when one of them is replaced.
        self._current: dict[str, object] = {"source": source}

    def follow(self, source: Source) -> None:
        self.source = self._current["source"] = source

    def arrange(self, values: Mapping[str, Tensor], rules: Rules) -> None:
        """Sets the keys and their rules, for averages that stand at `values`."""
        self._like = self._current["like"] = {k: outline(v) for k, v in values.items()}
        self._rules = rules
        # A kept float is stored once, so its stand-in is never read. Other types are always pushed.
        self._stand_ins = {
            key: _unread(value.shape, value.dtype) if can_average(value) else value.clone()
            for key, value in values.items()
            if key in rules.kept
        }

    def state(self, values: Mapping[str, Tensor]) -> tuple[Mapping[str, object], dict[str, str]]:
        """Returns `values` as a tracker loads them: by name, and with each one's rule."""
        tensors, rules = {}, {}
        for entry in self._tracked():
            value = values[entry.key]
            value = _sharding.cut(value, entry) if entry.key in self.parts else value
            rule = _RULES.get(entry.role, "average") if can_average(value) else "copy"
            as_weights = value.to(entry.tensor.dtype) if rule != "average" else value
            if rule != "once" and not is_finite(as_weights):
                rule, as_weights = "mask", value.to(entry.tensor.dtype)
            tensors[entry.name], rules[entry.name] = (
                (Boxes.of(as_weights, entry.part) if entry.part else as_weights),
                rule,
            )
        return tensors, rules

    def value_of(self, key: str, served: Mapping[str, Tensor]) -> Tensor:
        """The reverse of `state`."""
        if key in self.parts:
            return _sharding.joined(self.parts[key], served, self._like[key])
        return served[self.naming.of(key)[0]]

    def pushed_bytes(self) -> int:
        return sum(
            {id(e.tensor): e.tensor.nbytes for e in self._tracked() if e.role != _KEPT}.values()
        )

    def includes(self, tensors: list[Tensor]) -> bool:
        own = {tensor.data_ptr() for tensor in self._readable}
        return any(tensor.data_ptr() in own for tensor in tensors)

    def entries(self) -> list[Entry]:
        nothing = torch.empty(0, device="cpu")
        untracked = [
            Entry(name, name, nothing, _native.Role.plain, ({name: nothing}, name))
            for name in self.naming.untracked
        ]
        return self._tracked() + untracked

    def containers(self) -> list[Mapping[str, Any]]:
        return [self._current, *super().containers()]

    def _parameters(self) -> Iterable[Tensor]:
        """A parent's optimizer has the averaged module's too, and a look at one would fill it."""
        return (tensor for tensor in super()._parameters() if not hasattr(tensor, ABSENCE))

    def _tracked(self) -> list[Entry]:
        found = find(self.source, self._like, self._rules.kept)
        if self._rules.lacking and not self._rules.lacking <= lacking(self.source, self._like):
            raise Incompatible("a tensor that the weights lacked is back")
        self.parts = parts_in(self.source, found, self._like, self.naming)
        entries: list[Entry] = []
        for key in self._like:
            if key in self.parts:
                entries += (self._of_part(part, found.get(key)) for part in self.parts[key])
                continue
            place: tuple[Mapping[str, Any], str] | None
            if key in self._finished:
                tensor, role, place = self._finished[key], _COPIED, (self._finished, key)
            elif key in found:
                tensor, role, place = (
                    found[key].tensor,
                    self._role_of(key, found[key]),
                    found[key].place,
                )
                if _fsdp1.is_flattened(tensor):  # It is summoned, into memory that will not last.
                    tensor, role = tensor.data, _COPIED if role == _COPIED else _native.Role.buffer
            else:
                tensor, role, place = self._stand_ins[key], _KEPT, (self._stand_ins, key)
            entries += (Entry(name, key, tensor, role, place) for name in self.naming.of(key))
        return entries

    def _role_of(self, key: str, weight: Entry) -> _native.Role:
        problem = _sharding.problem_of(weight.tensor, self.parts.get(key, ()))
        if problem := problem or difference(self._like[key], weight.tensor):
            raise Incompatible(f'tensor "{key}" cannot be pushed: {problem}')
        if key in self._rules.copied:
            return _COPIED
        return _native.Role.plain if weight.role == _native.Role.frozen else weight.role

    def _of_part(self, part: Entry, weight: Entry | None) -> Entry:
        if (key := part.key) in self._finished:
            tensor = _sharding.cut(self._finished[key], part)
            return replace(part, tensor=tensor, role=_COPIED, place=(self._finished, key))
        if weight is not None:
            return replace(part, role=self._role_of(key, weight))
        kept = self._stand_ins[key]
        tensor = (
            _unread(part.tensor.shape, kept.dtype)
            if can_average(kept)
            else _sharding.cut(kept, part)
        )
        return replace(part, tensor=tensor, role=_KEPT, place=(self._stand_ins, key))
