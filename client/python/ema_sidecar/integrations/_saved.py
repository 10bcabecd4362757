"""Reads an average out of a tracker's saved state, with no daemon."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ema_sidecar import _state
from ema_sidecar._entries import Entry
from ema_sidecar._errors import InvalidArgument, Mismatch, NotFound
from ema_sidecar._values import overflows


def check_format(state: object) -> None:
    if not isinstance(state, Mapping) or not state.keys() >= {"format", "rules", "tracks"}:
        raise InvalidArgument(
            "the state did not come from a tracker's or a callback's state_dict()"
        )
    if state["format"] != _state.FORMAT:
        raise InvalidArgument(
            f"the state has format {state['format']!r}, and this release reads format "
            f"{_state.FORMAT}"
        )


def tensors_of(state: Mapping[str, Any], track: str | None) -> dict[str, torch.Tensor]:
    """Returns a track's tensors, by default the first's."""
    check_format(state)
    tracks = state["tracks"]
    if track is not None and track not in tracks:
        known = ", ".join(f'"{name}"' for name in tracks)
        raise NotFound(f'the saved state has no track "{track}"; it has {known}')
    return dict(tracks[next(iter(tracks)) if track is None else track]["tensors"])


def pair(
    values: Mapping[str, torch.Tensor], entries: Iterable[Entry]
) -> list[tuple[Entry, torch.Tensor]]:
    """Finds each value's entry. Entries may be left over, since a tracker may ignore tensors."""
    by_name = {entry.name: entry for entry in entries}
    for name, value in values.items():
        if name not in by_name:
            raise Mismatch(f'tensor "{name}" is in the average, but not in the model')
        tensor = by_name[name].tensor
        if tensor.shape != value.shape:
            raise Mismatch(
                f'tensor "{name}" has shape {list(tensor.shape)} in the model, and '
                f"{list(value.shape)} in the average"
            )
        if _kind(tensor.dtype) != _kind(value.dtype):
            raise Mismatch(
                f'tensor "{name}" is {tensor.dtype} in the model, and {value.dtype} in the average'
            )
    return [(by_name[name], value) for name, value in values.items()]


def check_range(name: str, value: torch.Tensor, dtype: torch.dtype) -> None:
    if overflows(value, dtype):
        raise InvalidArgument(f'tensor "{name}": a value overflows {dtype}; use a wider dtype')


def _kind(dtype: torch.dtype) -> object:
    return "real" if dtype.is_floating_point else "complex" if dtype.is_complex else dtype
