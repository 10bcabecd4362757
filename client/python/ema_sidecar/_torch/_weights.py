"""Shows a PyTorch model to the C++ tracker. It is the Python half of an ``ema::WeightSource``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from ema_sidecar import _native
from ema_sidecar._torch import _cuda, _fsdp1, _optimizers, _quantized, _shards, _storage
from ema_sidecar._torch._entries import Entry, Source, why_unreadable
from ema_sidecar._torch._loading import overwrite

_NEVER_LENT = _native.Role.buffer, _native.Role.exact_buffer, _native.Role.quantized


@dataclass
class Scan:
    """A model's weights, and what the extension watches to know when to scan it again."""

    rows: list[_native.Weight] = field(default_factory=list)
    # For each row, a mapping and the key under which it holds that tensor.
    places: list[tuple[Mapping[str, Any], str]] = field(default_factory=list)
    containers: list[Mapping[str, Any]] = field(default_factory=list)
    # Objects and the attributes whose length is watched.
    lists: list[tuple[object, str]] = field(default_factory=list)
    tensors: list[torch.Tensor] = field(default_factory=list)
    frozen: list[torch.Tensor] = field(default_factory=list)
    # False if state_dict() computes a tensor, which is then new at every push.
    repeatable: bool = True


@dataclass
class Move:
    """A move to shared memory that only lacks its blocks, one for each size."""

    groups: list[list[torch.Tensor]]
    addresses: set[int]

    @property
    def sizes(self) -> list[int]:
        return [group[0].untyped_storage().nbytes() for group in self.groups]

    def into(self, blocks: list[_native.Memory]) -> None:
        def move_all() -> None:
            while blocks:
                self.addresses.add(_storage.move(self.groups[len(blocks) - 1], blocks[-1]))
                blocks.pop()

        _native.complete(move_all)  # The tracker would lend a block that `addresses` lacks.


class Weights:
    def __init__(self, source: Source) -> None:
        self.source = source
        # What guards the weights: optimizers, or "manual".
        self.fences: list[_optimizers.Stepper | str] = []
        # Whether a frozen tensor of this name is stored.
        self.stores_frozen: Callable[[str], bool] = lambda _: False
        self.left_out: frozenset[str] = frozenset()  # The names of a teacher's tensors.
        self._tables_are_buffers = False
        self._descriptions: dict[str, Entry] = {}
        self.scanned: list[Entry] = []
        self._readable: list[torch.Tensor] = []
        self._host_copies: dict[object, torch.Tensor] = {}
        self._host_copy_at: dict[int, torch.Tensor] = {}
        # Of the storages that may be lent: in shared memory, and on GPUs.
        self._shared_addresses: set[int] = set()
        self._gpu_addresses: set[int] = set()

    def _steppers(self) -> list[_optimizers.Stepper]:
        return [fence for fence in self.fences if not isinstance(fence, str)]

    def _parameters(self) -> Iterable[torch.Tensor]:
        return chain.from_iterable(map(_optimizers.parameters_of, self._steppers()))

    def _optimized(self) -> list[torch.Tensor]:
        tensors = map(_shards.memory_of, self._parameters())
        return [tensor for tensor in tensors if not why_unreadable(tensor)]

    def is_guarded(self) -> bool:
        """Whether any fence guards any of the weights, of which this rank may have no part."""
        optimized = {tensor.data_ptr() for tensor in self._optimized()}
        parameters = set(map(id, self._parameters()))
        return (
            "manual" in self.fences
            or any(tensor.data_ptr() in optimized for tensor in self._readable)
            or any(id(entry.original) in parameters for entry in self.scanned)
        )

    def count_tables_as_buffers(self) -> bool:
        """Fits a run that has quantization tables as buffers. Returns whether there are any."""
        found = any(map(_quantized.is_table, self.scanned))
        self._tables_are_buffers = True
        return found

    def entries(self) -> list[Entry]:
        if isinstance(self.source, nn.Module):
            _fsdp1.cast_buffers(list(self.source.modules()))
        # On some CPUs, an evaluation has bitsandbytes round its tables anew.
        entries = [
            self._descriptions.setdefault(e.name, e) if _quantized.is_description(e) else e
            for e in _shards.local_entries(self.source)
        ]
        if self._tables_are_buffers:
            buffer = _native.Role.buffer
            entries = [replace(e, role=buffer) if _quantized.is_table(e) else e for e in entries]
        if self.left_out:
            teacher = _native.Role.teacher
            entries = [replace(e, role=teacher) if e.name in self.left_out else e for e in entries]
        return _quantized.taken_apart(entries, self.stores_frozen)

    def containers(self) -> list[Mapping[str, Any]]:
        """While these keep their members, the entries stay as they are."""
        if not isinstance(self.source, nn.Module):
            return [self.source]
        return [c for m in self.source.modules() for c in (m._modules, m._parameters, m._buffers)]

    def scan(self) -> Scan:
        self.scanned = self.entries()
        growing = filter(_optimizers.can_grow, self._steppers())
        scan = Scan(
            containers=[*self.containers(), *filter(None, [_shards.Memories(self.scanned)])],
            lists=[(self, "fences"), *((o, "param_groups") for o in growing)],
        )
        self._readable, self._host_copy_at, self._gpu_addresses = [], {}, set()
        old_copies, self._host_copies = self._host_copies, {}
        manual = "manual" in self.fences
        optimized = {tensor.data_ptr() for tensor in self._optimized()}
        parameters = set(map(id, self._parameters()))
        for index, entry in enumerate(self.scanned):
            tensor = entry.tensor
            scan.places.append(entry.place or ({entry.key: tensor}, entry.key))
            scan.repeatable &= entry.place is not None
            if problem := entry.problem or why_unreadable(tensor):
                scan.rows.append(
                    (entry.spec, entry.role, 0, (), False, False, problem, _cuda.ON_HOST)
                )
                continue
            self._readable.append(tensor)
            # A view stays behind when its framework moves what it is a view of.
            if not _quantized.is_table(entry):  # Those move only with their weight.
                scan.tensors.append(_shards.memory_under(entry))
            if entry.role == _native.Role.frozen:
                scan.frozen.append(entry.original)
            is_optimized = tensor.data_ptr() in optimized or id(entry.original) in parameters
            fenced = entry.role not in _NEVER_LENT and (manual or is_optimized)
            gpu = _cuda.gpu_of(tensor)
            in_reach = tensor.is_cpu or gpu != _cuda.ON_HOST
            mirrored = not in_reach or self._needs_mirror(tensor)
            if mirrored:
                tensor = self._host_copy_at[index] = self._host_copy(tensor, old_copies)
                gpu = _cuda.ON_HOST
            elif fenced and gpu != _cuda.ON_HOST:
                self._gpu_addresses.add(tensor.untyped_storage().data_ptr())
            place = (tensor.data_ptr(), tensor.stride())
            scan.rows.append((entry.spec, entry.role, *place, fenced, mirrored, "", gpu))
        return scan

    def _needs_mirror(self, tensor: torch.Tensor) -> bool:
        return tensor.is_conj() or tensor.is_neg()

    def _host_copy(self, tensor: torch.Tensor, old: dict[object, torch.Tensor]) -> torch.Tensor:
        """Host memory for a tensor that cannot be read in place. Tied tensors get the same."""
        view = (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
        key = (tensor.device, tensor.data_ptr(), view)
        if key in old:
            self._host_copies[key] = old[key]
        elif key not in self._host_copies:
            self._host_copies[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return self._host_copies[key]

    def update_mirrors(self, indices: list[int]) -> None:
        for index in self._host_copy_at.keys() & indices:
            overwrite(self._host_copy_at[index], self.scanned[index].tensor)

    def current_stream(self, gpu: int) -> int:
        return _cuda.current_stream(gpu)

    def keep_allocated(self, indices: list[int]) -> list[torch.UntypedStorage]:
        return [self.scanned[index].tensor.untyped_storage() for index in indices]

    def plan_move(self, indices: list[int]) -> Move:
        wanted = (self.scanned[index].tensor.untyped_storage().data_ptr() for index in indices)
        groups = self._sole_users(dict.fromkeys(wanted))
        return Move(_storage.movable(groups), self._shared_addresses)

    def move_back(self) -> None:
        if not self._shared_addresses:
            return
        for group in self._sole_users(self._shared_addresses):
            _storage.move(group, None)
        for tensor in self._readable:
            if tensor.untyped_storage().data_ptr() in self._shared_addresses:
                _storage.release(tensor)
        self._shared_addresses.clear()

    def _sole_users(self, addresses: Iterable[int]) -> list[list[torch.Tensor]]:
        groups = _storage.sole_users([*self._readable, *self._optimized()])
        return [groups[address] for address in addresses if address in groups]

    def overlaps(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether any of `tensors` lives in memory that may be lent."""
        lent = self._shared_addresses | self._gpu_addresses
        return bool(lent) and any(one.untyped_storage().data_ptr() in lent for one in tensors)
