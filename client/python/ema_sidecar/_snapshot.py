"""One step's average of a model."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Sequence

import torch

from ema_sidecar import _native, _open_trackers
from ema_sidecar._errors import AverageWarning, Error, InvalidArgument, Mismatch
from ema_sidecar._torch import _entries, _quantized, _shards
from ema_sidecar._torch._values import holds, overflows


class Snapshot:
    """One step's average of a model. It never changes, whatever happens later.

    With a local daemon its tensors are the daemon's own memory, mapped privately, so taking one
    copies nothing. Use it as a context manager, or drop it, to give that memory back. That of a
    sharded model stays pinned in its daemons, and is read from there when it is used.

    Attributes:
        name: The model's name.
        track: The track's name.
        step: The step that it is the average of.
        run_id: Changes when the model is replaced or a state is loaded.
        run_state: ``"running"``, ``"finished"`` or ``"crashed"``, when it was taken.
        behind: By rank, the step of each shard whose values are of an earlier one, as after a NaN.
        sigma_rel: The width of an average that was synthesised, and otherwise None.
        profile_error: How far such an average's profile is from the one that was asked for, as a
            share of that one's length.
    """

    def __init__(self, native: _native.Snapshot, own: Sequence[_entries.Entry] = ()) -> None:
        self.name = native.model
        self.track = native.track
        self.step = native.progress[0]
        self.run_id = native.run_id
        self.run_state = native.state
        self.behind = native.behind
        self._native: _native.Snapshot | None = native
        self._own = own
        synthesis = native.synthesis
        self.sigma_rel = synthesis.sigma_rel if synthesis else None
        self.profile_error = synthesis.profile_error if synthesis else None
        if self.behind:
            ranks = ", ".join(f"rank {rank} at step {step}" for rank, step in self.behind.items())
            message = f'model "{self.name}": the snapshot of step {self.step} has {ranks}'
            warnings.warn(message, AverageWarning, stacklevel=3)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Returns CPU tensors, which stay valid for as long as they are referenced.

        Averages have the shadow's dtype, unless the snapshot was taken with another. Writing to
        the tensors affects nobody else. A sharded model's are whole, unless its tracker took the
        snapshot: that has this rank's parts, as DTensors.
        """
        native = self._open()
        if native.deferred:
            native = self._native = native.fetch([])
        return _shards.distribute(self._own, tensors_of(native))

    def load_into(self, module: _entries.Source) -> None:
        """Copies the average into a module or a mapping, on any device and of any float dtype.

        Tensors that the tracker ignored, or that ``names`` left out, stay as they are. Tensors that
        are named by position go to a module's parameters in order. A sharded module gets, and
        reads, only this rank's parts. On an error nothing has been written.

        Raises:
            Mismatch: Any other name, a shape or a kind of dtype differs.
            InvalidArgument: A value is too large for the module's dtype.
        """
        _entries.write(module, prepare_load(self._open(), module))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, whole or not at all."""
        self._open().save(os.fsencode(path))

    def close(self) -> None:
        """Lets go of the memory, apart from tensors that are still referenced."""
        self._native = None

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Snapshot(name={self.name!r}, track={self.track!r}, step={self.step})"

    def _open(self) -> _native.Snapshot:
        if self._native is None:
            raise Error(f"{self!r} is closed")
        return self._native


def _to_tensor(served: _native.Served) -> torch.Tensor:
    names, dtype_name, shape, _, memory, offset = served
    dtype = getattr(torch, dtype_name, None)
    if not isinstance(dtype, torch.dtype):
        raise Mismatch(f'tensor "{names[0]}" has dtype {dtype_name}, which PyTorch does not know')
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # Each tensor gets a storage of its own, so that saving one does not save them all.
    flat = torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=offset)
    return flat if len(shape) == 1 else flat.view(shape)


def tensors_of(native: _native.Snapshot) -> dict[str, torch.Tensor]:
    tensors = {}
    for served in native.tensors():
        if served[3] != _native.Rule.ignore:
            tensors.update(dict.fromkeys(served[0], _to_tensor(served)))
    return tensors


def _targets(served: set[str], target: _entries.Source) -> list[_entries.Entry]:
    """The target's tensors, under the names that the snapshot has for them."""
    entries = _quantized.taken_apart(_shards.local_entries(target), lambda name: name not in served)
    if served == {entry.name for entry in entries}:
        return entries
    # An imported file may have just one of a tied tensor's names.
    filled = {id(entry.tensor) for entry in entries if entry.name in served}
    entries = [e for e in entries if e.name in served or id(e.tensor) not in filled]
    unknown = served - {entry.name for entry in entries}
    if not unknown or not isinstance(target, torch.nn.Module):
        return entries
    # A drop-in may track a list of parameters, or buffers that are not persistent.
    unsaved = [entry for entry in _entries.members_of(target) if entry.name in unknown]
    return _entries.at_positions(target, served) or entries + unsaved


def prepare_load(
    native: _native.Snapshot, target: _entries.Source, *, skip_constants: bool = False
) -> list[tuple[_entries.Entry, torch.Tensor]]:
    """Makes every check and ends every loan, and returns what is then safe to write."""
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

    def refusal(entry: _entries.Entry, why: str) -> InvalidArgument:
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
        if served[index][3] == once and _open_trackers.by_name and holds(entry.tensor, value):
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
