"""A tracker's ``state_dict``: tensors, numbers and strings alone, so ``weights_only`` loads it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from ema_sidecar import _native
from ema_sidecar._arguments import integer, text
from ema_sidecar._distributed._following import Following
from ema_sidecar._errors import Error, InvalidArgument, Mismatch
from ema_sidecar._torch import _saved_shards
from ema_sidecar._torch._entries import Entry, spec_of, why_unreadable
from ema_sidecar._torch._loading import tensors_of
from ema_sidecar._torch._values import overflows
from ema_sidecar._tracking import _state_parts

AnyTracker: TypeAlias = _native.Tracker | Following

FORMAT = 1
# Of a state in a framework's checkpoint folder.
FILE_NAME = "ema_sidecar.pt"
_PROGRESS = ("step", "samples", "samples_at_start", "window_steps")


def by_name(rules: Iterable[tuple[list[str], _native.Rule]]) -> dict[str, str]:
    """The rules as a state has them, with none for a tensor that is left out."""
    ignore = _native.Rule.ignore
    return {name: rule.name for names, rule in rules if rule != ignore for name in names}


def save(tracker: AnyTracker, sharded: Sequence[Entry]) -> dict[str, Any]:
    step, samples, saved = tracker.save_state()
    rules = by_name((served[0], served[3]) for served in saved[0][0].tensors())
    tracks = {}
    constants: dict[str, torch.Tensor] = {}
    for snapshot, schedule in saved:
        tensors = _saved_shards.distribute(sharded, tensors_of(snapshot))
        # The tracks share these, so a file holds them once.
        constants = constants or {name: tensors[name] for name in rules if rules[name] == "once"}
        tracks[snapshot.track] = {
            "schedule": schedule,
            **dict(zip(_PROGRESS, snapshot.progress, strict=True)),
            "tensors": tensors | constants,
        }
    return _whole(step, samples, rules, tracks, saved[0][0].lineage)


def before_first_push(
    entries: Sequence[Entry], rules: Mapping[str, str], tracks: Iterable[str], dtype: torch.dtype
) -> dict[str, Any]:
    """What `save` would give if the weights had been registered, with a shadow of `dtype`."""
    entries = [entry for entry in entries if entry.name in rules]

    def track() -> dict[str, Any]:
        tensors = {}
        for entry in entries:
            stored = _stored_dtype(entry.tensor, rules[entry.name], dtype)
            tensors[entry.name] = entry.tensor.detach().to("cpu", stored, copy=True).contiguous()
        progress = dict.fromkeys(_PROGRESS, 0)
        return {"schedule": "", **progress, "tensors": _saved_shards.distribute(entries, tensors)}

    own_rules = {entry.name: rules[entry.name] for entry in entries}
    return _whole(0, 0, own_rules, {name: track() for name in tracks}, "")


def _whole(step: int, samples: int, rules: object, tracks: object, lineage: str) -> dict[str, Any]:
    state = {"format": FORMAT, "step": step, "samples": samples, "rules": rules, "tracks": tracks}
    return state | {"lineage": lineage}


def _stored_dtype(tensor: torch.Tensor, rule: str, shadow_dtype: torch.dtype) -> torch.dtype:
    if rule != "average" or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.dtype
    return shadow_dtype.to_complex() if tensor.is_complex() else shadow_dtype


def checked(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns it with its tensors, which an index has in other files."""
    if _state_parts.is_index(state):
        state = _state_parts.read(state)
    if not isinstance(state, Mapping) or "format" not in state:
        raise InvalidArgument("the state did not come from Tracker.state_dict()")
    if state["format"] != FORMAT:
        raise InvalidArgument(
            f"the state has format {state['format']!r}, and this release reads format {FORMAT} "
            f"and {_state_parts.INDEX_FORMAT!r}"
        )
    if missing := {"rules", "tracks"} - state.keys():
        raise InvalidArgument(f"the state is damaged: it has no {min(missing)!r}")
    return state


def left_out(state: object, entries: Callable[[], Sequence[Entry]]) -> set[str]:
    """The model's tensors that were a teacher's when the state was saved."""
    names = state.get("left_out") if isinstance(state, Mapping) else None
    if not isinstance(names, list):
        return set()
    return {entry.name for entry in entries()}.intersection(map(str, names))


def load(
    tracker: AnyTracker,
    state: Mapping[str, Any],
    shadow_dtype: torch.dtype,
    entries: Callable[[], Sequence[Entry]],
) -> None:
    """Every call counts as a load, also one that fails, so that the ranks stay in step."""
    if isinstance(tracker, Following):
        tracker.load_state()  # The leader's state is the one that counts, and so is its error.
        return
    alive: list[torch.Tensor] = []
    try:
        arguments = _read(state, shadow_dtype, alive, {entry.name: entry for entry in entries()})
    except BaseException:
        with contextlib.suppress(Error):
            tracker.load_state(0, 0, [])
        raise
    tracker.load_state(*arguments)


def _read(
    state: Mapping[str, Any],
    shadow_dtype: torch.dtype,
    alive: list[torch.Tensor],
    entries: Mapping[str, Entry],
) -> tuple[int, int, list[_native.SavedTrack], str]:
    state = checked(state)
    try:
        step, samples = integer("step", state["step"]), integer("samples", state["samples"])
        tracks = [
            _read_track(name, track, state["rules"], shadow_dtype, alive, entries)
            for name, track in state["tracks"].items()
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise InvalidArgument(f"the state is damaged: {error!r}") from error
    return step, samples, tracks, text("lineage", state.get("lineage", ""))


def of_averages(
    step: int, tracks: Iterable[str], tensors: Mapping[str, object], rules: Mapping[str, str]
) -> dict[str, Any]:
    """A state in which each of `tracks` starts from averages that were made elsewhere."""
    track = {"schedule": "", "step": step, "samples": 0, "samples_at_start": 0, "tensors": tensors}
    return _whole(step, 0, rules, dict.fromkeys(tracks, track), "")


def _read_track(
    name: str,
    track: Mapping[str, Any],
    rules: Mapping[str, str],
    shadow_dtype: torch.dtype,
    alive: list[torch.Tensor],
    entries: Mapping[str, Entry],
) -> _native.SavedTrack:
    tensors = []
    for key, tensor in track["tensors"].items():
        rule = _native.Rule[rules[key]]
        part = None
        if key in entries:
            tensor, part = _saved_shards.own_part(entries[key], tensor), entries[key].part
        elif _saved_shards.is_part(tensor):
            raise Mismatch(f'tensor "{key}" is in the state, but not in the model')
        if problem := why_unreadable(tensor):
            raise InvalidArgument(f'the saved tensor "{key}" cannot be read: {problem}')
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        dtype = _stored_dtype(tensor, rule.name, shadow_dtype)
        if overflows(tensor, dtype):
            raise InvalidArgument(f'the saved tensor "{key}" overflows {dtype}')
        alive.append(tensor := tensor.to(dtype).contiguous())
        tensors.append(
            (spec_of(text("a tensor's name", key), tensor, part), rule, alive[-1].data_ptr())
        )
    fields = {"window_steps": 0, **track}  # Only a Windows track has it.
    step, samples, at_start, window_steps = (integer(one, fields[one]) for one in _PROGRESS)
    schedule = text("schedule", track["schedule"])
    return text("a track's name", name), schedule, (step, samples, at_start, window_steps), tensors
