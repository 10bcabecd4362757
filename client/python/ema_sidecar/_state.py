"""A tracker's ``state_dict``: tensors, numbers and strings alone, so ``weights_only`` loads it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ema_sidecar import _native
from ema_sidecar._arguments import integer, text
from ema_sidecar._entries import spec_of, why_unreadable
from ema_sidecar._errors import InvalidArgument
from ema_sidecar._snapshot import tensors_of
from ema_sidecar._values import overflows

FORMAT = 1
# Of a state in a framework's checkpoint folder.
FILE_NAME = "ema_sidecar.pt"
_PROGRESS = ("step", "samples", "samples_at_start")


def save(tracker: _native.Tracker) -> dict[str, Any]:
    step, samples, saved = tracker.save_state()
    rules = {
        name: rule.name
        for names, _, _, rule, _, _ in saved[0][0].tensors()
        for name in names
        if rule != _native.Rule.ignore
    }
    tracks = {}
    constants: dict[str, torch.Tensor] = {}
    for snapshot, schedule in saved:
        tensors = tensors_of(snapshot)
        # The tracks share these, so a file holds them once.
        constants = constants or {name: tensors[name] for name in rules if rules[name] == "once"}
        tracks[snapshot.track] = {
            "schedule": schedule,
            **dict(zip(_PROGRESS, snapshot.progress, strict=True)),
            "tensors": tensors | constants,
        }
    return {"format": FORMAT, "step": step, "samples": samples, "rules": rules, "tracks": tracks}


def check_format(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or "format" not in state:
        raise InvalidArgument("the state did not come from Tracker.state_dict()")
    if state["format"] != FORMAT:
        raise InvalidArgument(
            f"the state has format {state['format']!r}, and this release reads format {FORMAT}"
        )
    if missing := {"rules", "tracks"} - state.keys():
        raise InvalidArgument(f"the state is damaged: it has no {min(missing)!r}")


def load(tracker: _native.Tracker, state: Mapping[str, Any], shadow_dtype: torch.dtype) -> None:
    check_format(state)
    alive: list[torch.Tensor] = []
    try:
        step, samples = integer("step", state["step"]), integer("samples", state["samples"])
        tracks = [
            _read_track(name, track, state["rules"], shadow_dtype, alive)
            for name, track in state["tracks"].items()
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise InvalidArgument(f"the state is damaged: {error!r}") from error
    tracker.load_state(step, samples, tracks)


def load_averages(
    tracker: _native.Tracker,
    step: int,
    tracks: Iterable[str],
    tensors: Mapping[str, torch.Tensor],
    rules: Mapping[str, str],
    shadow_dtype: torch.dtype,
) -> None:
    """Starts each of `tracks` from averages that were made elsewhere."""
    alive: list[torch.Tensor] = []
    track = {"schedule": "", "step": step, "samples": 0, "samples_at_start": 0, "tensors": tensors}
    saved = _read_track("", track, rules, shadow_dtype, alive)[1:]
    tracker.load_state(step, 0, [(name, *saved) for name in tracks])


def _read_track(
    name: str,
    track: Mapping[str, Any],
    rules: Mapping[str, str],
    shadow_dtype: torch.dtype,
    alive: list[torch.Tensor],
) -> _native.SavedTrack:
    tensors = []
    for key, tensor in track["tensors"].items():
        rule = _native.Rule[rules[key]]
        if problem := why_unreadable(tensor):
            raise InvalidArgument(f'the saved tensor "{key}" cannot be read: {problem}')
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        if rule == _native.Rule.average and (tensor.is_floating_point() or tensor.is_complex()):
            dtype = shadow_dtype.to_complex() if tensor.is_complex() else shadow_dtype
            if overflows(tensor, dtype):
                raise InvalidArgument(f'the saved tensor "{key}" overflows {dtype}')
            tensor = tensor.to(dtype)
        alive.append(tensor.contiguous())
        tensors.append((spec_of(text("a tensor's name", key), tensor), rule, alive[-1].data_ptr()))
    step, samples, samples_at_start = (integer(field, track[field]) for field in _PROGRESS)
    schedule = text("schedule", track["schedule"])
    return text("a track's name", name), schedule, (step, samples, samples_at_start), tensors
