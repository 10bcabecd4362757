"""Reads an average out of a tracker's saved state, with no daemon."""

from collections.abc import Mapping
from typing import Any

import torch

from ema_sidecar import _native
from ema_sidecar._errors import InvalidArgument, NotFound
from ema_sidecar._torch._differences import difference
from ema_sidecar._torch._entries import Entry
from ema_sidecar._torch._values import is_finite, overflows
from ema_sidecar._tracking import _state


def tensors_of(state: Mapping[str, Any], track: str | None) -> dict[str, torch.Tensor]:
    """Returns a track's tensors, by default the first's."""
    _state.check_format(state)
    tracks = state["tracks"]
    if track is not None and track not in tracks:
        known = ", ".join(f'"{name}"' for name in tracks)
        raise NotFound(f'the saved state has no track "{track}"; it has {known}')
    return dict(tracks[next(iter(tracks)) if track is None else track]["tensors"])


def fitted(
    state: Mapping[str, Any], tracked: list[tuple[list[str], _native.Rule]], entries: list[Entry]
) -> tuple[dict[str, Any], list[str]]:
    """What `Tracker.refresh` would make of a state, and the names that have changed.

    `tracked` has the rules of the tracker that will load it.
    """
    saved, rules = tensors_of(state, None), _state.by_name(tracked)
    now = {e.name: e.tensor for e in entries if e.name in rules}
    new = {k: v for k, v in now.items() if k not in saved or difference(saved[k], v)}
    masks = {k: "mask" for k, v in new.items() if rules[k] == "average" and not is_finite(v)}
    tracks = {
        name: {**track, "tensors": {k: new[k] if k in new else track["tensors"][k] for k in now}}
        for name, track in state["tracks"].items()
    }
    all_rules = state["rules"] | {name: rules[name] for name in new} | masks
    changed = [*new, *(saved.keys() - {name for names, _ in tracked for name in names})]
    return {**state, "rules": all_rules, "tracks": tracks}, sorted(changed)


def check_range(name: str, value: torch.Tensor, dtype: torch.dtype) -> None:
    if overflows(value, dtype):
        raise InvalidArgument(f'tensor "{name}": a value overflows {dtype}; use a wider dtype')
