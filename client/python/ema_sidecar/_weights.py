"""Shows a PyTorch model to the C++ tracker. The methods are those of ``ema::WeightSource``."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from ema_sidecar import _native, _storage
from ema_sidecar._entries import Entry, Source, entries_of, why_unreadable

_data_ptr = torch.Tensor.data_ptr
_stride = torch.Tensor.stride
_shape = operator.attrgetter("shape")
_dtype = operator.attrgetter("dtype")
_requires_grad = operator.attrgetter("requires_grad")
_version = operator.attrgetter("_version")
_values = operator.methodcaller("values")


@dataclass
class Move:
    """A move to shared memory that only lacks its blocks, one for each size."""

    groups: list[list[torch.Tensor]]
    addresses: set[int]

    @property
    def sizes(self) -> list[int]:
        return [group[0].untyped_storage().nbytes() for group in self.groups]

    def into(self, blocks: list[_native.Memory]) -> None:
        self.addresses.update(map(_storage.move, self.groups, blocks))


class Weights:
    """What runs at every step here is written as ``map`` over lists, to stay out of bytecode."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.optimizers: list[torch.optim.Optimizer] = []
        self.manual = False
        self._entries: list[Entry] = []
        self._readable: list[torch.Tensor] = []
        self._containers: list[Mapping[str, Any]] = []
        self._members: list[object] = []
        self._known: tuple[object, ...] | None = None
        self._mirrors: dict[object, torch.Tensor] = {}
        self._mirrored: dict[int, torch.Tensor] = {}
        self._shared_addresses: set[int] = set()

    def refresh(self) -> list[_native.Weight] | None:
        """Returns every weight, or None if nothing but values has changed."""
        if self._known is not None:
            members = self._list_members()
            if (
                len(members) == len(self._members)
                and all(map(operator.is_, members, self._members))
                and self._fingerprint() == self._known
            ):
                return None
        return self._scan()

    def _list_members(self) -> list[object]:
        """Every submodule, parameter and buffer, so that one added or replaced is noticed."""
        if isinstance(self.source, nn.Module):
            return list(chain.from_iterable(map(_values, filter(None, self._containers))))
        return [*self.source, *self.source.values()]

    def _fingerprint(self) -> tuple[object, ...]:
        tensors = self._readable
        return (
            list(map(_data_ptr, tensors)),
            list(map(_shape, tensors)),
            list(map(_stride, tensors)),
            list(map(_dtype, tensors)),
            list(map(_requires_grad, tensors)),
            [len(group["params"]) for one in self.optimizers for group in one.param_groups],
            self.manual,
        )

    def _optimized(self) -> list[torch.Tensor]:
        groups = (group["params"] for one in self.optimizers for group in one.param_groups)
        return [tensor for tensor in chain.from_iterable(groups) if not why_unreadable(tensor)]

    def _scan(self) -> list[_native.Weight]:
        self._known = None
        self._entries = entries_of(self.source)
        self._readable, self._mirrored = [], {}
        old_mirrors, self._mirrors = self._mirrors, {}
        optimized = set(map(_data_ptr, self._optimized()))
        rows: list[_native.Weight] = []
        for index, entry in enumerate(self._entries):
            tensor = entry.tensor
            if problem := why_unreadable(tensor):
                rows.append((entry.spec, entry.role, 0, (), False, False, problem))
                continue
            self._readable.append(tensor)
            is_parameter = entry.role in (_native.Role.trainable, _native.Role.frozen)
            fenced = is_parameter and (self.manual or tensor.data_ptr() in optimized)
            mirrored = not tensor.is_cpu or tensor.is_conj() or tensor.is_neg()
            if mirrored:
                tensor = self._mirrored[index] = self._mirror(tensor, old_mirrors)
            rows.append(
                (entry.spec, entry.role, tensor.data_ptr(), tensor.stride(), fenced, mirrored, "")
            )

        if isinstance(self.source, nn.Module):
            holders = ((m._modules, m._parameters, m._buffers) for m in self.source.modules())
            self._containers = list(chain.from_iterable(holders))
        self._members = self._list_members()
        # What state_dict() computes is new each time, so such a model is scanned at every push.
        if all(entry.place is not None for entry in self._entries):
            self._known = self._fingerprint()
        return rows

    def _mirror(self, tensor: torch.Tensor, old: dict[object, torch.Tensor]) -> torch.Tensor:
        """Host memory for a tensor that cannot be read in place. Tied tensors get the same."""
        view = (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
        key = (tensor.device, tensor.data_ptr(), view)
        if key in old:
            self._mirrors[key] = old[key]
        elif key not in self._mirrors:
            self._mirrors[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return self._mirrors[key]

    def update_mirrors(self, indices: list[int]) -> None:
        with torch.inference_mode():
            for index in self._mirrored.keys() & indices:
                self._mirrored[index].copy_(self._entries[index].tensor)

    def stamps(self, indices: list[int]) -> list[tuple[int, int]]:
        entries = list(map(self._entries.__getitem__, indices))
        try:
            tensors = [e.place[0][e.place[1]] if e.place else e.tensor for e in entries]
            return list(zip(map(_data_ptr, tensors), map(_version, tensors), strict=True))
        except (KeyError, TypeError, RuntimeError):
            return list(map(_careful_stamp, entries))

    def plan_move(self, indices: list[int]) -> Move:
        wanted = (self._entries[index].tensor.untyped_storage().data_ptr() for index in indices)
        groups = self._sole_users(dict.fromkeys(wanted))
        return Move([g for g in groups if _storage.is_ordinary(g[0])], self._shared_addresses)

    def move_back(self) -> None:
        for group in self._sole_users(self._shared_addresses):
            _storage.move(group, None)

    def _sole_users(self, addresses: Iterable[int]) -> list[list[torch.Tensor]]:
        groups = _storage.sole_users([*self._readable, *self._optimized()])
        return [groups[address] for address in addresses if address in groups]

    def overlaps(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether any of `tensors` lives in memory that may be lent."""
        return any(t.untyped_storage().data_ptr() in self._shared_addresses for t in tensors)


def _careful_stamp(entry: Entry) -> tuple[int, int]:
    """For a tensor that may have been removed, or that does not count its writes."""
    tensor = entry.place[0].get(entry.place[1]) if entry.place else entry.tensor
    if not isinstance(tensor, torch.Tensor) or why_unreadable(tensor):
        return 0, 0
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
