"""Has other values in a model for a while, and puts its own back whatever happens.

Everything that is given to ``_native.complete`` or ``_native.Undoing`` may be interrupted at any
line and called again, so it keeps its progress in single assignments.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ParamSpec, TypeVar

import torch
from typing_extensions import Self

from ema_sidecar import _native, _open_trackers
from ema_sidecar._torch import _derived, _loading, _modes, _quantized, _saved_shards, _shards
from ema_sidecar._torch._entries import Entry, Source, are_plain
from ema_sidecar._torch._values import has_bytes

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Kept = TypeVar("_Kept", bound="Kept")
_BUFFERS = _native.Role.buffer, _native.Role.exact_buffer
_CONSTANT = _native.Role.frozen, _native.Role.quantized
_ALIGNMENT = 64


class Kept:
    """Host copies of the tensors that one swap has taken out. It is in `under_way` meanwhile."""

    def __init__(self, under_way: list[Kept]) -> None:
        self.values: dict[str, torch.Tensor] = {}
        self._under_way = under_way

    def enter(self, begin: Callable[[Self], None]) -> None:
        self._under_way.append(self)
        begin(self)

    def put_back(self) -> None:
        raise NotImplementedError

    def undo(self) -> None:
        """Undoes as much as was done."""
        if self.values:
            self.put_back()
            self.values = {}
        self._under_way[:] = [one for one in self._under_way if one is not self]


class Swap(_native.Undoing):
    """A context, or a decorator, after which a model has its own weights again, whatever happens.

    Each use gives `begin` what `make` returns. It keeps tensors in that, and then overwrites them.
    """

    def __init__(self, make: Callable[[], _Kept], begin: Callable[[_Kept], None]) -> None:
        kept = make()
        super().__init__(lambda: kept.enter(begin), kept.undo)
        self._again = functools.partial(Swap, make, begin)

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def inside(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            return self._again().around(lambda: function(*arguments, **keywords))

        return inside


class KeptWeights(Kept):
    """Of a model, by the keys of its ``state_dict``. Its optimizer's modes act on these.

    `on_undone` gets the names of those that were written during the swap, if there are any.
    """

    def __init__(
        self,
        source: Source,
        under_way: list[Kept],
        on_undone: Callable[[list[str]], None] | None = None,
    ) -> None:
        super().__init__(under_way)
        self.source, self._on_undone = source, on_undone
        self._derived: list[_derived.Derived] = []
        self._written: list[str] | None = None
        # By key, each tensor itself, which tells it under another key too.
        self._originals: dict[str, weakref.ref[torch.Tensor]] = {}
        self._marks: dict[str, torch.Tensor | tuple[int, int]] = {}
        self._are_in_model = False  # For the length of one call.

    def enter(self, begin: Callable[[Self], None]) -> None:
        self._written = None
        _modes.watch()
        self._derived = list(_derived.derived_in(self.source))
        _modes.swaps.append(self.call_on_own_weights)
        super().enter(begin)
        if self._on_undone is not None and self.values:
            self._mark()

    def put_back(self) -> None:
        self._write()
        _derived.recompute(self.source, self._derived)

    def undo(self) -> None:
        if self._written is None:
            self._written = []  # Or an error here would come again, and keep the weights out.
            self._written = self._written_since_mark()
        super().undo()
        _modes.swaps[:] = [one for one in _modes.swaps if one != self.call_on_own_weights]
        names, self._written = self._written, []
        if names and self._on_undone is not None:
            self._on_undone(names)

    def _entries(self) -> list[Entry]:
        """Looked up anew, since the model may have been moved, or a buffer replaced."""
        return [entry for entry in _shards.local_entries(self.source) if entry.key in self.values]

    def keep(self, entries: Iterable[Entry], slot: _native.Memory | None = None) -> None:
        """The copies go into a tracker's `slot`, as far as they fit."""
        by_key = {entry.key: entry for entry in entries}
        distinct = {id(entry.tensor): entry.tensor for entry in by_key.values()}
        copies = dict(zip(distinct, _host_copies(distinct.values(), slot), strict=True))
        # Many of FSDP1's have one original.
        single = {key: entry for key, entry in by_key.items() if entry.flattened is None}
        self._originals = {key: weakref.ref(entry.original) for key, entry in single.items()}
        self.values = {key: copies[id(entry.tensor)] for key, entry in by_key.items()}

    def _mark(self) -> None:
        self._marks = {entry.key: _mark_of(entry) for entry in self._entries()}

    def _written_since_mark(self) -> list[str]:
        if not self._marks:
            return []
        marks = ((e, self._marks[e.key]) for e in self._entries() if e.key in self._marks)
        return [entry.name for entry, mark in marks if _differs(entry, mark)]

    def _write(self) -> None:
        if not self.values:
            return
        entries, values = _shards.local_entries(self.source), []
        renamed = {id(tensor()): self.values.get(key) for key, tensor in self._originals.items()}
        for entry in entries:
            if (value := self.values.get(entry.key, renamed.get(id(entry.original)))) is None:
                continue
            # A trainer may shard the model as its first evaluation begins.
            if entry.part is not None and value.shape == entry.whole.shape:
                value = _saved_shards.own_part(entry, value)
            if _quantized.is_description(entry):
                values += _quantized.description_writes(entry, value, entries) or []
            # One that has another shape by now, as a quantization observer does after its first
            # batch, is another tensor. And a tracker takes any write to a constant for a change.
            elif value.shape == entry.tensor.shape and not (
                entry.role in _CONSTANT and has_bytes(entry.tensor, value)
            ):
                values.append((entry, value))
        _open_trackers.end_loans([entry.tensor for entry, _ in values])
        _loading.write(self.source, values)

    def call_on_own_weights(self, call: Callable[[], object]) -> None:
        """What `call` makes of the model's own weights is then what is put back."""
        if self._are_in_model:
            call()
            return
        shown = KeptWeights(self.source, [])

        def take_own() -> None:
            self._write()
            self._are_in_model = True

        def begin() -> None:
            shown.keep(self._entries())
            _native.complete(take_own)

        def undo() -> None:
            if self._are_in_model:
                self.keep(self._entries())
                self._are_in_model = False
            shown._write()
            if self._marks:
                self._mark()

        _native.Undoing(begin, undo).around(call)


def _host_copies(
    tensors: Iterable[torch.Tensor], slot: _native.Memory | None
) -> Iterator[torch.Tensor]:
    size = 0 if slot is None else len(torch.frombuffer(slot, dtype=torch.uint8))
    used = _ALIGNMENT  # The slot begins with the commit word.
    for tensor in (one.detach() for one in tensors):
        if not (
            are_plain([tensor]) and tensor.is_contiguous() and 0 < tensor.nbytes <= size - used
        ):
            yield tensor.to("cpu", copy=True)
            continue
        room = torch.frombuffer(slot, dtype=torch.uint8, count=tensor.nbytes, offset=used)
        used += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        yield room.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _mark_of(entry: Entry) -> torch.Tensor | tuple[int, int]:
    """A buffer's values, since frameworks broadcast those anew, and else its count of writes."""
    tensor = entry.tensor
    if entry.role in _BUFFERS:
        return tensor.detach().to("cpu", copy=True)
    is_counted = entry.original is tensor and entry.place is not None and not tensor.is_inference()
    return (id(tensor), tensor._version) if is_counted else (0, 0)


def _differs(entry: Entry, mark: torch.Tensor | tuple[int, int]) -> bool:
    if isinstance(mark, tuple):
        is_counted = entry.role not in _CONSTANT and entry.owner is None
        return is_counted and _mark_of(entry) != mark
    return mark.shape == entry.tensor.shape and not has_bytes(
        entry.tensor, mark.to(entry.tensor.dtype)
    )


def own_weights(under_way: Sequence[Kept]) -> dict[str, torch.Tensor]:
    """What these swaps of one model have taken out of it. Empty if they have changed nothing."""
    return next((kept.values for kept in under_way if kept.values), {})
