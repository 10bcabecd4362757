"""Writes an average as a folder that transformers, diffusers or PEFT load by themselves."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ema_sidecar import _arguments, _native
from ema_sidecar._arguments import FLOATS
from ema_sidecar._distributed._gathering import Receiver, decline, gather
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._errors import AverageWarning, InvalidArgument, Mismatch
from ema_sidecar._snapshot import Snapshot
from ema_sidecar._torch import _entries, _quantized, _shards
from ema_sidecar._torch._boxes import Boxes
from ema_sidecar._torch._differences import difference
from ema_sidecar._torch._entries import Entry
from ema_sidecar._torch._values import has_bytes
from ema_sidecar._torch._wrappers import is_instance, unwrapped
from ema_sidecar._tracker import Tracker
from ema_sidecar.integrations import _average, _folder, _saved
from ema_sidecar.integrations._integration import Integration
from ema_sidecar.integrations._spill import spilled
from ema_sidecar.integrations._stand_in import stand_in

__all__ = ["save_pretrained"]

_DIFFUSERS_ADAPTERS = "diffusers.loaders.peft", "PeftAdapterMixin"
# Sets the model's own tensors apart from the average's, among those that are fetched.
_OWN = "the model's "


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

    If the model or the average is sharded, call this on every rank, with the same folder. Rank 0
    writes, and the others wait for it. It has one whole tensor in memory at a time, and while it
    works it takes the export's size on the disk once more.

    Args:
        average: A snapshot, a tracker, a callback, an `AcceleratedTracker`, or the ``state_dict()``
            of any of the last three. With a callback or an `AcceleratedTracker` of a model that is
            not sharded, only the main process writes, and the others do not wait for it.
        model: A model of transformers, diffusers or PEFT, also wrapped, sharded or compiled. It
            gives the configuration and the tensors that the average leaves out. The others may be
            on the meta device.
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
    if not isinstance(model, nn.Module) or not hasattr(unwrapped(model), "save_pretrained"):
        raise TypeError(
            f"model must be a module that has save_pretrained, not {type(model).__name__}; pass "
            "the one inside it and a prefix, or write any model with Snapshot.save"
        )
    if dtype is not None:
        _arguments.dtype_choice("dtype", dtype, *FLOATS)
    if _arguments.text("prefix", prefix) and not prefix.endswith("."):
        prefix += "."
    if isinstance(average, Integration) and not average._has_share:
        return

    topic = "export", os.fspath(folder)
    try:
        sharded = _sharded_entries(model)
        found = _average.read(average, track, [replace(e, name=prefix + e.name) for e in sharded])
    except BaseException as error:
        decline(topic if _entries.has_shards(model) else None, error)
        raise
    own = {_OWN + entry.name: Boxes.of(entry.tensor.detach(), entry.part) for entry in sharded}
    share = replace(found.share, parts={**found.share.parts, **own})
    if sharded:
        outlines = {e.identity: torch.empty_like(e.whole, device="meta") for e in sharded}
        model = stand_in(model, outlines)

    def write(receiver: Receiver) -> None:
        export = _Export(found, model, prefix, {entry.name for entry in sharded})
        export.write(Path(folder), dtype, receiver, options)

    is_joint = bool(sharded) or found.is_spread
    is_main = not is_joint or (found.siblings or Ranks.of_job()).is_main
    gather(topic if is_joint else None, share, write, found.timeout, is_main)


def _sharded_entries(model: nn.Module) -> list[Entry]:
    entries = _shards.local_entries(model) if _entries.has_shards(model) else []
    for entry in entries:
        if entry.problem:
            raise InvalidArgument(f'tensor "{entry.name}" cannot be exported: {entry.problem}')
    return [entry for entry in entries if entry.owner is not None]


class _Export:
    """Finds the value for each of a model's tensors, and checks all that it can with no values."""

    def __init__(
        self, average: _average.Average, model: nn.Module, prefix: str, sharded: set[str]
    ) -> None:
        """The tensors that `sharded` names are on the meta device in `model`."""
        self._model, ignored = model, average.ignored
        # By the id of each value that is yet to be fetched, the name to fetch it by.
        self._sources = {id(v): name for name, v in average.tensors.items() if v.is_meta}
        values = {k[len(prefix) :]: v for k, v in average.tensors.items() if k.startswith(prefix)}
        if not values:
            raise Mismatch(f'no name in the average starts with the prefix "{prefix}"')
        entries = _entries.entries_of(model)
        if parameters := _entries.at_positions(model, values.keys()):
            by_id = {id(entry.tensor): values[entry.name] for entry in parameters}
            values = {e.name: by_id[id(e.tensor)] for e in entries if id(e.tensor) in by_id}
            ignored = None
        _check_prefix(values, entries, prefix)
        # An adapter's base is not saved, and may be too large to cast or to compare.
        self._is_adapter = any("peft_config" in vars(module) for module in model.modules())
        quantized = _quantized_names(entries, {} if self._is_adapter else values)
        entries = [entry for entry in entries if entry.name not in quantized]
        values = {name: value for name, value in values.items() if name not in quantized}
        self._pairs = _pair(values, entries)
        self._others = [entry for entry in entries if entry.name not in values]
        _check_left_out(self._others, ignored, prefix)
        for entry in self._others:
            if entry.name in sharded:
                self._sources[id(entry.tensor)] = _OWN + entry.name
                self._pairs.append((entry, entry.tensor))

    def write(
        self,
        folder: Path,
        dtype: torch.dtype | None,
        receiver: Receiver,
        options: Mapping[str, Any],
    ) -> None:
        here = [(entry, value) for entry, value in self._pairs if id(value) not in self._sources]
        if dtype is not None and not self._is_adapter:
            floats = (e for e in self._others if e.tensor.dtype in FLOATS)
            here += [(e, e.tensor.detach()) for e in floats if id(e.tensor) not in self._sources]
        replacements, absent = _cast(here, dtype), self._absent()
        dtypes = {source: _dtype_for(entry, dtype) for source, entry in absent.items()}
        with (
            _folder.staged(folder) as stage,
            spilled(dtypes, receiver.fetch, stage.parent) as fetched,
        ):
            receiver.release()
            replacements |= {id(absent[source].tensor): one for source, one in fetched.items()}
            twin = stand_in(self._model, replacements)
            is_mixture = not self._is_adapter and any(".experts." in name for name in fetched)
            with _converting_by_shard(twin) if is_mixture else contextlib.nullcontext():
                self._saver(twin)(str(stage), **options)

    def _absent(self) -> dict[str, Entry]:
        """What must be fetched, by its name there. A tied tensor is fetched once."""
        pairs = [(e, value) for e, value in self._pairs[::-1] if id(value) in self._sources]
        if self._is_adapter and pairs:
            unsaved = _unsaved_base(self._model, [entry for entry, _ in pairs])
            pairs = [(entry, value) for entry, value in pairs if id(entry.tensor) not in unsaved]
        once = {id(entry.tensor): (self._sources[id(value)], entry) for entry, value in pairs}
        return dict(reversed(once.values()))

    def _saver(self, twin: Any) -> Any:
        # The save_pretrained of diffusers would mix an adapter into the base's file.
        save = getattr(twin, "save_lora_adapter", None) if self._is_adapter else None
        if self._is_adapter and save is None and is_instance(twin, *_DIFFUSERS_ADAPTERS):
            raise InvalidArgument(
                "an export of a diffusers model's adapter needs diffusers 0.32 or later; with this "
                "release, call the pipeline's save_lora_weights inside use_average()"
            )
        return save or twin.save_pretrained


@contextlib.contextmanager
def _converting_by_shard(twin: Any) -> Iterator[None]:
    """transformers copies all fused experts apart at once, unless the model is offloaded."""
    twin.hf_device_map = {"": "cpu"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Attempting to save a model with offloaded modules")
        yield


def _unsaved_base(model: nn.Module, entries: list[Entry]) -> set[object]:
    """Of these frozen tensors, those that PEFT does not save. It does save some embeddings."""
    from peft import get_peft_model_state_dict

    probes: dict[object, torch.Tensor] = {
        id(e.tensor): torch.zeros((), dtype=e.tensor.dtype, device="cpu").expand(e.tensor.shape)
        for e in entries
        if e.role == _native.Role.frozen
    }
    twin: Any = stand_in(model, probes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The export itself gives them.
        states = [get_peft_model_state_dict(twin, adapter_name=one) for one in twin.peft_config]
    saved = {tensor.data_ptr() for state in states for tensor in state.values()}
    return {key for key, probe in probes.items() if probe.data_ptr() not in saved}


def _check_prefix(values: Mapping[str, torch.Tensor], entries: list[Entry], prefix: str) -> None:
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


def _quantized_names(entries: list[Entry], values: dict[str, torch.Tensor]) -> set[str]:
    """Of what the model saves as it has it. Packed weights must be those that `values` has."""
    parts = _quantized.taken_apart(_quantized.resolve(entries), lambda _: True)
    quantized = [part for part in parts if part.role == _native.Role.quantized]
    for part in quantized:
        is_packed = part.tensor.element_size() == 1 and not _quantized.is_description(part)
        value = values.get(part.name)
        if is_packed and not (value is None or value.is_meta or has_bytes(part.tensor, value)):
            raise Mismatch(
                f'the quantized tensor "{part.name}" is not the average\'s; call load_into first'
            )
    wholes = {entry.name for entry in entries} - {part.name for part in parts}
    return wholes | {part.name for part in quantized}


def _pair(
    values: Mapping[str, torch.Tensor], entries: list[Entry]
) -> list[tuple[Entry, torch.Tensor]]:
    """Finds each value's entry. Entries may be left over, since a tracker may ignore tensors."""
    by_name = {entry.name: entry for entry in entries}
    for name, value in values.items():
        if name not in by_name:
            raise Mismatch(f'tensor "{name}" is in the average, but not in the model')
        if problem := difference(value, by_name[name].tensor):
            raise Mismatch(f'the average of tensor "{name}" {problem}')
    return [(by_name[name], value) for name, value in values.items()]


def _check_left_out(others: list[Entry], ignored: set[str] | None, prefix: str) -> None:
    for entry in others:
        problem = f'tensor "{entry.name}" is in the model, but not in the average'
        if ignored is not None and prefix + entry.name not in ignored:
            raise Mismatch(problem)
        if ignored is None and entry.role == _native.Role.trainable:
            message = f"{problem}; it and any others like it keep the model's values"
            warnings.warn(message, AverageWarning, stacklevel=6)
            return


def _dtype_for(entry: Entry, dtype: torch.dtype | None) -> torch.dtype:
    if entry.place is None and entry.tensor.is_floating_point():
        raise InvalidArgument(
            f'tensor "{entry.name}" is computed by state_dict(), so it cannot be replaced; '
            "call the model's save_pretrained inside use_average() instead"
        )
    return dtype if dtype and entry.tensor.dtype in FLOATS else entry.tensor.dtype


def _cast(
    pairs: list[tuple[Entry, torch.Tensor]], dtype: torch.dtype | None
) -> dict[object, torch.Tensor]:
    """Returns the values by the id of the tensors that they replace. Tied ones are cast once."""
    casts: dict[tuple[int, torch.dtype], torch.Tensor] = {}
    replacements: dict[object, torch.Tensor] = {}
    for entry, value in pairs:
        wanted = _dtype_for(entry, dtype)
        if (id(value), wanted) not in casts:
            _saved.check_range(entry.name, value, wanted)
            casts[id(value), wanted] = value.to(wanted)
        replacements[id(entry.tensor)] = casts[id(value), wanted]
    return replacements
