"""Reads an average out of a tracker's saved state, with no daemon."""

from collections.abc import Mapping
from typing import Any

import torch

from ema_sidecar import _native
from ema_sidecar._errors import InvalidArgument, NotFound
from ema_sidecar._torch import _saved_shards
from ema_sidecar._torch._boxes import Boxes
from ema_sidecar._torch._differences import difference
from ema_sidecar._torch._entries import Entry
from ema_sidecar._torch._values import is_finite, overflows
from ema_sidecar._tracking import _state


def tensors_of(state: Mapping[str, Any], track: str | None) -> dict[str, Any]:
    """Returns a track's tensors, by default the first's. Some may be sharded."""
    tracks = _state.checked(state)["tracks"]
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
    now = {e.name: e for e in entries if e.name in rules}
    stale = {
        name: entry
        for name, entry in now.items()
        if name not in saved
        or difference(_saved_shards.outline_of(saved[name], entry), entry.whole)
    }
    new = {k: Boxes.of(e.tensor.detach(), e.part) if e.part else e.tensor for k, e in stale.items()}
    masks = {
        k: "mask" for k, e in stale.items() if rules[k] == "average" and not is_finite(e.tensor)
    }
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
