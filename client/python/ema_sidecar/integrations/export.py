"""Writes an average as a folder that transformers, diffusers or PEFT load by themselves."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ema_sidecar import _arguments, _native
from ema_sidecar._arguments import FLOATS
from ema_sidecar._errors import AverageWarning, InvalidArgument, Mismatch, NotFound
from ema_sidecar._snapshot import Snapshot, ignored_names
from ema_sidecar._torch import _entries, _quantized
from ema_sidecar._torch._differences import difference
from ema_sidecar._torch._values import has_bytes
from ema_sidecar._tracker import Tracker
from ema_sidecar.integrations import _folder, _saved
from ema_sidecar.integrations._integration import Integration
from ema_sidecar.integrations._stand_in import stand_in

__all__ = ["save_pretrained"]

_DIFFUSERS_ADAPTERS = "diffusers.loaders.peft", "PeftAdapterMixin"


def save_pretrained(
    average: Snapshot | Tracker | Integration | Mapping[str, Any],
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    track: str | None = None,
    dtype: torch.dtype | None = None,
    prefix: str = "",
    **options: Any,
) -> None:
    """Saves what ``model.save_pretrained(folder)`` would if the model held the average.

    The model is only read, and the folder is untouched until every file has been written. Load
    the result with ``from_pretrained``, or for the adapter of a diffusers model with
    ``load_lora_adapter``.

    Args:
        average: A snapshot, a tracker, a callback, an `AcceleratedTracker`, or the ``state_dict()``
            of any of the last three. With a callback or an `AcceleratedTracker`, only the main
            process writes, and the others do not wait for it.
        model: A model of transformers, diffusers or PEFT, also wrapped or compiled. It gives the
            configuration and the tensors that the average leaves out. The others may be on the
            meta device.
        folder: If it exists, files that are no part of the export stay. The weights of an earlier
            export are removed.
        track: By default the first.
        dtype: Of the floats in the files. By default each has the dtype that it has in the model.
        prefix: What the average's names have before the model's, such as ``"unet."`` if the model
            is that attribute of what was tracked.
        **options: For the model's ``save_pretrained``, such as ``max_shard_size`` or ``variant``.

    Raises:
        Mismatch: The model's tensors are not those of the average.
        InvalidArgument: A value is too large for its dtype.
    """
    if not isinstance(model, nn.Module) or not hasattr(
        _entries.unwrapped(model), "save_pretrained"
    ):
        raise TypeError(
            f"model must be a module that has save_pretrained, not {type(model).__name__}; pass "
            "the one inside it and a prefix, or write any model with Snapshot.save"
        )
    if dtype is not None:
        _arguments.dtype_choice("dtype", dtype, *FLOATS)
    if _arguments.text("prefix", prefix) and not prefix.endswith("."):
        prefix += "."
    if isinstance(average, Integration) and not average._ranks.is_main:
        return

    tensors, ignored = _read(average, track)
    values = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
    if not values:
        raise Mismatch(f'no name in the average starts with the prefix "{prefix}"')
    entries = _entries.entries_of(model)
    if parameters := _entries.at_positions(model, values.keys()):
        by_id = {id(entry.tensor): values[entry.name] for entry in parameters}
        values = {e.name: by_id[id(e.tensor)] for e in entries if id(e.tensor) in by_id}
        ignored = None
    _check_prefix(values, entries, prefix)
    # An adapter's base is not saved, and may be too large to cast or to compare.
    is_adapter = any("peft_config" in vars(module) for module in model.modules())
    quantized = _quantized_names(entries, {} if is_adapter else values)
    entries = [entry for entry in entries if entry.name not in quantized]
    values = {name: value for name, value in values.items() if name not in quantized}
    pairs = _pair(values, entries)
    others = [entry for entry in entries if entry.name not in values]
    _check_left_out(others, ignored, prefix)
    if dtype is not None and not is_adapter:
        pairs += [(e, e.tensor.detach()) for e in others if e.tensor.dtype in FLOATS]

    twin: Any = stand_in(model, _cast(pairs, dtype))
    # The save_pretrained of diffusers would mix an adapter into the base's file.
    save = getattr(twin, "save_lora_adapter", None) if is_adapter else None
    if is_adapter and save is None and _entries.is_instance(twin, *_DIFFUSERS_ADAPTERS):
        raise InvalidArgument(
            "an export of a diffusers model's adapter needs diffusers 0.32 or later; with this "
            "release, call the pipeline's save_lora_weights inside use_average()"
        )
    with _folder.staged(Path(folder)) as stage:
        (save or twin.save_pretrained)(str(stage), **options)


def _read(average: object, track: str | None) -> tuple[dict[str, torch.Tensor], set[str] | None]:
    """Returns the tensors, and the names that were left out, of which a state has no record."""
    if isinstance(average, Integration):
        name, average = average._name, average.tracker or average.state_dict()
        if not average:
            raise NotFound(f'model "{name}": there is no average; train first, or load one')
    if isinstance(average, Tracker):
        average = average.snapshot(track)
    if isinstance(average, Mapping):
        return _saved.tensors_of(average, track), None
    if not isinstance(average, Snapshot):
        raise TypeError(
            "average must be a snapshot, a tracker, a callback or a saved state, not "
            f"{type(average).__name__}"
        )
    if track not in (None, average.track):
        raise InvalidArgument(f'{average!r} is not of track "{track}"; take a snapshot of that one')
    return average.state_dict(), ignored_names(average)


def _check_prefix(
    values: Mapping[str, torch.Tensor], entries: list[_entries.Entry], prefix: str
) -> None:
    """If no name fits as it is, suggests the prefix with which one would."""
    if any(entry.name in values for entry in entries):
        return
    for entry in entries:
        for name in values:
            if name.endswith(f".{entry.name}"):
                raise Mismatch(
                    f'the model\'s tensor "{entry.name}" is "{prefix}{name}" in the average; pass '
                    f'prefix="{prefix}{name.removesuffix(entry.name)}"'
                )


def _quantized_names(entries: list[_entries.Entry], values: dict[str, torch.Tensor]) -> set[str]:
    """Of what the model saves as it has it. Packed weights must be those that `values` has."""
    parts = _quantized.taken_apart(_quantized.resolve(entries), lambda _: True)
    quantized = [part for part in parts if part.role == _native.Role.quantized]
    for part in quantized:
        is_packed = part.tensor.element_size() == 1 and not _quantized.is_description(part)
        if is_packed and part.name in values and not has_bytes(part.tensor, values[part.name]):
            raise Mismatch(
                f'the quantized tensor "{part.name}" is not the average\'s; call load_into first'
            )
    wholes = {entry.name for entry in entries} - {part.name for part in parts}
    return wholes | {part.name for part in quantized}


def _pair(
    values: Mapping[str, torch.Tensor], entries: list[_entries.Entry]
) -> list[tuple[_entries.Entry, torch.Tensor]]:
    """Finds each value's entry. Entries may be left over, since a tracker may ignore tensors."""
    by_name = {entry.name: entry for entry in entries}
    for name, value in values.items():
        if name not in by_name:
            raise Mismatch(f'tensor "{name}" is in the average, but not in the model')
        if problem := difference(value, by_name[name].tensor):
            raise Mismatch(f'the average of tensor "{name}" {problem}')
    return [(by_name[name], value) for name, value in values.items()]


def _check_left_out(others: list[_entries.Entry], ignored: set[str] | None, prefix: str) -> None:
    for entry in others:
        problem = f'tensor "{entry.name}" is in the model, but not in the average'
        if ignored is not None and prefix + entry.name not in ignored:
            raise Mismatch(problem)
        if ignored is None and entry.role == _native.Role.trainable:
            message = f"{problem}; it and any others like it keep the model's values"
            warnings.warn(message, AverageWarning, stacklevel=3)
            return


def _cast(
    pairs: list[tuple[_entries.Entry, torch.Tensor]], dtype: torch.dtype | None
) -> dict[int, torch.Tensor]:
    """Returns the values by the id of the tensors that they replace. Tied ones are cast once."""
    casts: dict[tuple[int, torch.dtype], torch.Tensor] = {}
    replacements = {}
    for entry, value in pairs:
        if entry.place is None and value.is_floating_point():
            raise InvalidArgument(
                f'tensor "{entry.name}" is computed by state_dict(), so it cannot be replaced; '
                "call the model's save_pretrained inside use_average() instead"
            )
        wanted = dtype if dtype and entry.tensor.dtype in FLOATS else entry.tensor.dtype
        if (id(value), wanted) not in casts:
            _saved.check_range(entry.name, value, wanted)
            casts[id(value), wanted] = value.to(wanted)
        replacements[id(entry.tensor)] = casts[id(value), wanted]
    return replacements
