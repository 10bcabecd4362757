"""Shows a teacher to the C++ tracker, which writes to its memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import nn

from ema_sidecar import _native
from ema_sidecar._errors import Mismatch
from ema_sidecar._torch import _cuda, _loading, _shards
from ema_sidecar._torch._differences import names_text
from ema_sidecar._torch._entries import Entry, Source
from ema_sidecar._torch._values import in_memory_order
from ema_sidecar._torch._weights import Scan, Weights


class TeacherWeights(Weights):
    """Its entries have the names of the tracked tensors that they are taught from.

    Attributes:
        hashes: If they were asked for, those of the last write to the host, by their entries' keys.
    """

    def __init__(
        self,
        source: Source,
        taught: Mapping[str, str],
        known: Collection[str],
        *,
        counts_writes: bool = True,
    ) -> None:
        """
        Args:
            taught: By the teacher's name for a tensor, the tracker's.
            known: The names of all the teacher's tensors.
            counts_writes: Whether autograd is told of a write.
        """
        super().__init__(source)
        self._taught, self._known, self._counts_writes = taught, frozenset(known), counts_writes
        self._counted: dict[int, torch.Tensor] = {}
        self._is_plain = False
        self._hashed: dict[int, str] = {}
        self.hashes: dict[str, int] = {}

    def own_entries(self) -> list[Entry]:
        """Those that are taught, under the teacher's names."""
        entries = _shards.local_entries(self.source)
        if changed := self._known.symmetric_difference(entry.name for entry in entries):
            raise Mismatch(
                f"the teacher has gained or lost {names_text(sorted(changed))}; call teach() again"
            )
        return [entry for entry in entries if entry.name in self._taught]

    def entries(self) -> list[Entry]:
        plain = _native.Role.plain
        return [replace(e, name=self._taught[e.name], role=plain) for e in self.own_entries()]

    def scan(self) -> Scan:
        scan = super().scan()
        has_wrappers = any(entry.original is not entry.tensor for entry in self.scanned)
        self._is_plain = scan.repeatable and not (has_wrappers or self._host_copy_at)
        tensors = enumerate(entry.tensor for entry in self.scanned if self._counts_writes)
        self._counted = {index: tensor for index, tensor in tensors if not tensor.is_inference()}
        rows = enumerate(zip(self.scanned, scan.rows, strict=True))
        on_host = ((index, entry) for index, (entry, row) in rows if row[-1] == _cuda.ON_HOST)
        self._hashed = {i: entry.key for i, entry in on_host if i not in self._host_copy_at}
        return scan

    def note_written(self, indices: list[int], hashes: list[int]) -> None:
        def finish() -> None:
            pairs = zip(indices, hashes, strict=False)
            self.hashes = {self._hashed[i]: one for i, one in pairs if i in self._hashed}
            if not self._is_plain:
                for index in self._host_copy_at.keys() & indices:
                    _loading.overwrite(self.scanned[index].tensor, self._host_copy_at[index])
                self.pass_on([self.scanned[index] for index in indices])
            for index in self._counted.keys() & indices:
                torch.autograd.graph.increment_version(self._counted[index])
            torch.clear_autocast_cache()

        _native.complete(finish)

    def pass_on(self, written: list[Entry]) -> None:
        """Has the teacher compute with what was written to these entries' tensors."""
        _loading.drop_stale(self.source, written)
        computed = {entry.key: entry.tensor for entry in written if entry.place is None}
        if computed and isinstance(self.source, nn.Module):
            self.source.load_state_dict(computed, strict=False)

    def _needs_mirror(self, tensor: torch.Tensor) -> bool:
        return super()._needs_mirror(tensor) or not in_memory_order(tensor).is_contiguous()
