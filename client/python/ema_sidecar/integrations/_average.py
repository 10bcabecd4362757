"""One track of whatever an export is given, with its tensors here or elsewhere."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ema_sidecar._distributed._gathering import Share, Siblings
from ema_sidecar._errors import InvalidArgument, NotFound
from ema_sidecar._snapshot import Snapshot, ignored_names, parts_of
from ema_sidecar._torch import _loading, _saved_shards
from ema_sidecar._torch._entries import Entry
from ema_sidecar._tracker import Tracker, core_of
from ema_sidecar._tracking import _state_parts
from ema_sidecar._tracking._settings import DEFAULT_TIMEOUT
from ema_sidecar.integrations import _saved
from ema_sidecar.integrations._integration import Integration


@dataclass
class Average:
    # On the meta device, for those that must be fetched.
    tensors: dict[str, Tensor]
    # The names that were left out, of which a state has no record.
    ignored: set[str] | None = None
    share: Share = field(default_factory=Share)
    timeout: float = DEFAULT_TIMEOUT
    # Whether it is spread over the ranks of this job.
    is_spread: bool = False
    siblings: Siblings | None = None


def read(given: object, track: str | None, entries: Sequence[Entry]) -> Average:
    """`entries` are the model's, under the average's names."""
    if isinstance(given, Integration):
        if not (source := given.tracker or given.state_dict()):
            raise NotFound(f'model "{given._name}": there is no average; train first, or load one')
        if isinstance(source, Tracker):
            return read(source, track, entries)
        average = _of_state(source, track, given._local_entries() if given._is_sharded else entries)
        average.timeout = given._timeout
        if (siblings := given._siblings) is not None:
            track = next(iter(source["tracks"])) if track is None else track
            step = source["tracks"][track]["step"]
            average.share = siblings.share(average.share.parts, track, step)
            average.is_spread, average.siblings = True, siblings
        return average
    if isinstance(given, Tracker):
        return _of_snapshot(core_of(given).snapshot(track))
    if isinstance(given, Mapping):
        return _of_state(given, track, entries)
    if not isinstance(given, Snapshot):
        raise TypeError(
            "average must be a snapshot, a tracker, a callback or a saved state, not "
            f"{type(given).__name__}"
        )
    if track not in (None, given.track):
        raise InvalidArgument(f'{given!r} is not of track "{track}"; take a snapshot of that one')
    return _of_snapshot(given)


def _of_snapshot(snapshot: Snapshot) -> Average:
    native, ignored = snapshot._open(), ignored_names(snapshot)
    if native.deferred:
        return Average(_loading.outlines_of(native), ignored, Share(served=lambda: native))
    if not isinstance(siblings := snapshot._siblings, Siblings):
        return Average(_loading.tensors_of(native), ignored)
    parts = parts_of(snapshot)
    outlines = {name: one.outline() for name, one in parts.items()}
    share = siblings.share(parts, snapshot.track, snapshot.step)
    return Average(outlines, ignored, share, siblings.timeout, True, siblings)


def _of_state(state: Mapping[str, Any], track: str | None, entries: Sequence[Entry]) -> Average:
    tensors = _saved.tensors_of(state, track)
    if not any(map(_saved_shards.is_part, tensors.values())):
        return Average(tensors)
    parts = _state_parts.boxes_by_name(tensors, entries)
    if lacking := next((one.lack for one in parts.values() if one.lack and not one.is_whole), ""):
        raise NotFound(f"the saved average is not all there: {lacking}")
    outlines = {name: one.outline() for name, one in parts.items()}
    is_spread = not all(one.is_whole for one in parts.values())
    return Average(outlines, None, Share(parts, step=state["step"]), is_spread=is_spread)
