"""Has other values in a model for a while, and puts its own back whatever happens.

Everything that is given to ``_native.complete`` or ``_native.Undoing`` may be interrupted at any
line and called again, so it keeps its progress in single assignments.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec, TypeAlias, TypeVar

import torch

from ema_sidecar import _native, _open_trackers
from ema_sidecar._torch import _derived, _entries, _modes, _quantized, _shards
from ema_sidecar._torch._entries import Entry, Source
from ema_sidecar._torch._values import holds

Step: TypeAlias = Callable[[], None]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_BUFFERS = _native.Role.buffer, _native.Role.exact_buffer
_CONSTANT = _native.Role.frozen, _native.Role.quantized


class Kept:
    """Host copies of some of a model's tensors, by their keys in its ``state_dict``."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.values: dict[str, torch.Tensor] = {}
        # By key, each tensor itself, which tells it under another key too.
        self._originals: dict[str, weakref.ref[torch.Tensor]] = {}
        self._marks: dict[str, torch.Tensor | tuple[int, int]] = {}
        self._are_in_model = False  # For the length of one call.

    def entries(self) -> list[Entry]:
        """Looked up anew, since the model may have been moved, or a buffer replaced."""
        return [entry for entry in _shards.local_entries(self.source) if entry.key in self.values]

    def keep(self, entries: Iterable[Entry]) -> None:
        by_key = {entry.key: entry for entry in entries}
        distinct = {id(entry.tensor): entry.tensor for entry in by_key.values()}
        copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in distinct.items()}
        self._originals = {key: weakref.ref(entry.original) for key, entry in by_key.items()}
        self.values = {key: copies[id(entry.tensor)] for key, entry in by_key.items()}

    def mark(self) -> None:
        """Has `written` tell of the writes from now on."""
        self._marks = {entry.key: _mark_of(entry) for entry in self.entries()}

    def written(self) -> list[str]:
        if not self._marks:
            return []
        marks = ((e, self._marks[e.key]) for e in self.entries() if e.key in self._marks)
        return [entry.name for entry, mark in marks if _differs(entry, mark)]

    def write(self) -> None:
        if not self.values:
            return
        entries, values = _shards.local_entries(self.source), []
        renamed = {id(tensor()): self.values.get(key) for key, tensor in self._originals.items()}
        for entry in entries:
            if (value := self.values.get(entry.key, renamed.get(id(entry.original)))) is None:
                continue
            if _quantized.is_description(entry):
                values += _quantized.description_writes(entry, value, entries) or []
            # One that has another shape by now, as a quantization observer does after its first
            # batch, is another tensor. And a tracker takes any write to a constant for a change.
            elif value.shape == entry.tensor.shape and not (
                entry.role in _CONSTANT and holds(entry.tensor, value)
            ):
                values.append((entry, value))
        _open_trackers.end_loans([entry.tensor for entry, _ in values])
        _entries.write(self.source, values)

    def call_on_own_weights(self, call: Callable[[], object]) -> None:
        """What `call` makes of the model's own weights is then what is put back."""
        if self._are_in_model:
            call()
            return
        shown = Kept(self.source)

        def take_own() -> None:
            self.write()
            self._are_in_model = True

        def begin() -> None:
            shown.keep(self.entries())
            _native.complete(take_own)

        def undo() -> None:
            if self._are_in_model:
                self.keep(self.entries())
                self._are_in_model = False
            shown.write()
            if self._marks:
                self.mark()

        _native.Undoing(begin, undo).around(call)


def _mark_of(entry: Entry) -> torch.Tensor | tuple[int, int]:
    """A buffer's values, since frameworks broadcast those anew, and else its count of writes."""
    tensor = entry.tensor
    if entry.role in _BUFFERS:
        return tensor.detach().to("cpu", copy=True)
    is_counted = entry.original is tensor and entry.place is not None and not tensor.is_inference()
    return (id(tensor), tensor._version) if is_counted else (0, 0)


def _differs(entry: Entry, mark: torch.Tensor | tuple[int, int]) -> bool:
    if isinstance(mark, tuple):
        return entry.role not in _CONSTANT and _mark_of(entry) != mark
    return mark.shape == entry.tensor.shape and not holds(entry.tensor, mark.to(entry.tensor.dtype))


class Temporary(_native.Undoing):
    """A context, or a decorator, whose change is undone whatever happens.

    For each use, `make` gives what makes the change and what undoes as much of it as was made.
    """

    def __init__(self, make: Callable[[], tuple[Step, Step]]) -> None:
        super().__init__(*make())
        self._make = make

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        @functools.wraps(function)
        def inside(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            return Temporary(self._make).around(lambda: function(*arguments, **keywords))

        return inside


def swap(
    source: Source,
    begin: Callable[[Kept], None],
    under_way: list[Kept],
    on_undone: Callable[[list[str]], None] | None = None,
) -> Temporary:
    """`begin` keeps tensors, and then overwrites them. `under_way` has them until they are back.

    `on_undone` gets the names of those that were written after `begin`, if there are any.
    """

    def make() -> tuple[Step, Step]:
        kept = Kept(source)
        derived: list[_derived.Derived] = []
        written: list[str] | None = None

        def enter() -> None:
            nonlocal written
            written = None
            _modes.watch()
            derived[:] = list(_derived.derived_in(source))
            under_way.append(kept)
            _modes.swaps.append(kept.call_on_own_weights)
            begin(kept)
            if on_undone is not None and kept.values:
                kept.mark()

        def undo() -> None:
            nonlocal written
            if written is None:
                written = []  # So that an error here does not come again, and keep the weights out.
                written = kept.written()
            if kept.values:
                kept.write()
                _derived.recompute(source, derived)
                kept.values = {}
            _modes.swaps[:] = [one for one in _modes.swaps if one != kept.call_on_own_weights]
            under_way[:] = [one for one in under_way if one is not kept]
            names, written = written, []
            if names and on_undone is not None:
                on_undone(names)

        return enter, undo

    return Temporary(make)


def own_weights(under_way: Sequence[Kept]) -> dict[str, torch.Tensor]:
    """What these swaps of one model have taken out of it. Empty if they have changed nothing."""
    return next((kept.values for kept in under_way if kept.values), {})
