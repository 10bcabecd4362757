"""Starts a tracker from the average in another EMA class's checkpoint."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from ema_sidecar import _arguments, _native
from ema_sidecar._errors import Error, InvalidArgument, Mismatch
from ema_sidecar._importing import _checkpoint_files
from ema_sidecar._importing._checkpoint_layouts import OWN_STATE, SavedAverage, find_average
from ema_sidecar._torch._boxes import Boxes
from ema_sidecar._torch._differences import differences
from ema_sidecar._torch._entries import Entry, Source, entries_of, parameters_for
from ema_sidecar._torch._shards import localize
from ema_sidecar._torch._values import is_finite, overflows
from ema_sidecar._tracker import Tracker, core_of
from ema_sidecar._tracking import _state
from ema_sidecar._tracking._tracker_core import TrackerCore


def import_checkpoint(
    path: str | os.PathLike[str],
    tracker: Tracker,
    *,
    key: str | None = None,
    step: int | None = None,
    trusted: bool = False,
) -> None:
    """Replaces every track's average, and the step, with those that another EMA class saved.

    It reads what each class of `ema_sidecar.compat` and its original save, also inside a training
    checkpoint, and a checkpoint of Lightning's ``WeightAveraging``. A tensor that the class does
    not average starts from the model's present value. The tracker keeps its own schedules. On an
    error nothing has changed.

    Args:
        path: A PyTorch or safetensors file, a sharded set's index, or a ``save_pretrained`` folder.
        tracker: Of the model that the average is of.
        key: Where the average is, with dots between the levels. Needed only if that is in doubt. A
            plain state dict is found if it is the whole file, or if its key has the word ``ema``.
        step: The steps that the average has seen. Needed only if the class does not count them.
            timm, Dreambooth, and torch_ema without ``use_num_updates`` do not.
        trusted: Allows full unpickling, which can run any code.

    Raises:
        InvalidArgument: The file is damaged or of another format, or has no average.
        Mismatch: The average is of another model.
    """
    if not isinstance(tracker, Tracker):
        raise TypeError(f"tracker must be a Tracker, not {type(tracker).__name__}")
    step = _arguments.optional_integer("step", step)
    path = os.path.expanduser(path)
    # Beside it, a Trainer's checkpoint has the training weights, which would pass for an average.
    if (own := Path(path, _state.FILE_NAME)).exists():
        raise InvalidArgument(f"{own}: {OWN_STATE}")
    checkpoint = _checkpoint_files.read(path, trusted=trusted)
    if step is None:
        step = _step_in_config(Path(path))
    with _checkpoint_files.naming(path):
        core = core_of(tracker)
        source = core.weights.source
        entries = {entry.name: localize(entry) for entry in entries_of(source)}
        bare = {_native.bare_name(name) for name in entries}
        place = _arguments.optional_text("key", key)
        saved = find_average(checkpoint, place, lambda name: _native.bare_name(name) in bare)
        named = _named(saved, source, entries)
        values, rules = _values(named, saved, entries, core) if core.leads else ({}, {})
        core.load_averages(_step(saved, step), values, rules)


def _step_in_config(path: Path) -> int | None:
    """Where diffusers' ``save_pretrained`` puts it."""
    config = path / "config.json"
    if not config.is_file():
        return None
    with _checkpoint_files.naming(config):
        step = _checkpoint_files.read_json(config).get("optimization_step")
    return step if isinstance(step, int) else None


def _step(saved: SavedAverage, given: int | None) -> int:
    step = saved.step if given is None else given
    if isinstance(step, Tensor | np.generic) and math.prod(step.shape) == 1:
        step = step.item()
    if step is None:
        raise InvalidArgument("it does not say how many steps its average has seen; pass step=")
    if not isinstance(step, int) or step < 0:
        raise InvalidArgument(f"the step must be a count, not {step!r}")
    return step


def _named(saved: SavedAverage, source: Source, entries: Mapping[str, Entry]) -> dict[str, Tensor]:
    """The saved tensors, under the model's names as far as they can be matched."""
    if saved.holds != "positions":
        names = _native.names_in_model(list(saved.tensors), list(entries))
        return dict(zip(names, saved.tensors.values(), strict=True))
    count = len(saved.tensors)
    if isinstance(source, nn.Module):
        order = [id(e.tensor) for e in parameters_for(source, count) or ()]
        order = order or [id(parameter) for parameter in source.parameters()]
    else:
        order = [id(entry.original) for entry in entries.values()]
    by_id = {entry.identity: name for name, entry in reversed(list(entries.items()))}
    names = [by_id.get(one, str(position)) for position, one in enumerate(order)]
    tensors = dict(
        zip([*names, *list(saved.tensors)[len(names) :]], saved.tensors.values(), strict=False)
    )
    if len(names) != count:
        problem = differences(tensors, {n: entries[n].whole for n in names if n in entries})
        raise Mismatch(f"it has {count} parameters, and the model has {len(names)}: {problem}")
    return tensors


def _values(
    tensors: Mapping[str, Tensor],
    saved: SavedAverage,
    entries: Mapping[str, Entry],
    tracker: TrackerCore,
) -> tuple[Mapping[str, object], dict[str, str]]:
    """Returns what the tracker loads: each tensor's value and rule, under its first name."""
    manifest = tracker.rules()
    if not manifest:
        raise Error(f'model "{tracker.name}": its tracker is closed')
    unused = dict(tensors)
    values, own, rules, parts = {}, {}, {}, {}
    for names, rule in manifest:
        # A file may have any one of a tied tensor's names.
        found = [unused.pop(name) for name in names if name in unused]
        if rule == _native.Rule.ignore:
            continue
        name, entry = names[0], entries[names[0]]
        own[name], rules[name] = entry.whole, rule.name
        if found:
            values[name] = found[0]
        elif saved.holds != "everything" and entry.role != _native.Role.trainable:
            values[name] = entry.whole.detach()
            parts[name] = (
                Boxes.of(entry.tensor.detach(), entry.part) if entry.part else values[name]
            )
    if problem := differences(values | unused, own):
        raise Mismatch(f'it is not of model "{tracker.name}": {problem}')
    for name in own:
        tensor, is_trained = entries[name].tensor.detach(), entries[name].original.requires_grad
        if rules[name] != "once" and not is_trained and not is_finite(tensor):
            rules[name] = "mask"
        if rules[name] != "average" and name not in parts:
            if overflows(values[name], tensor.dtype):
                raise InvalidArgument(f'tensor "{name}": a value overflows {tensor.dtype}')
            values[name] = values[name].to(tensor.dtype)
    return values | parts, rules
