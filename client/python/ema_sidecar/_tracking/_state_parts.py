"""A sharded model's state in a training checkpoint: whole, or as a file for each rank's part.

Any number of ranks can load either, and each reads only what it needs.
"""

from __future__ import annotations

import os
import uuid
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ema_sidecar._distributed._gathering import Receiver, Share, gather
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._errors import AverageWarning, InvalidArgument, NotFound
from ema_sidecar._torch import _saved_shards
from ema_sidecar._torch._boxes import Boxes
from ema_sidecar._torch._entries import Entry

# Of a state that names the files of its parts, in the place of its tensors.
INDEX_FORMAT = "parts 1"
FOLDER_NAME = "ema_sidecar"
# Where an integration's state has its teachers' weights.
TEACHERS = "teachers"
# No track's name has a control character.
_TEACHER = "\tteacher "


def is_index(state: object) -> bool:
    return isinstance(state, Mapping) and state.get("format") == INDEX_FORMAT


def boxes_by_name(tensors: Mapping[str, Any], entries: Sequence[Entry]) -> dict[str, Boxes]:
    by_name = {entry.name: entry for entry in entries}
    return {
        name: _saved_shards.boxes_of(saved, by_name.get(name)) for name, saved in tensors.items()
    }


def save_whole(content: object, path: Path) -> None:
    """The file is there whole or not at all."""
    partial = path.with_suffix(".partial")
    torch.save(content, partial)
    partial.replace(path)


def _groups(state: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """The tensors of each track, and of each teacher as if it were one."""
    teachers = {_TEACHER + name: one for name, one in state.get(TEACHERS, {}).items()}
    return {name: one["tensors"] for name, one in {**state["tracks"], **teachers}.items()}


def _with_tensors(state: Mapping[str, Any], tensors: Mapping[str, object]) -> dict[str, Any]:
    """The reverse of `_groups`."""
    tracks = {name: {**track, "tensors": tensors[name]} for name, track in state["tracks"].items()}
    teachers = {name: {"tensors": tensors[_TEACHER + name]} for name in state.get(TEACHERS, {})}
    return {**state, "tracks": tracks} | ({TEACHERS: teachers} if teachers else {})


def _with_all_masks(state: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
    """A tensor is a mask if any rank's part of it was not finite."""
    masks = ranks.each(lambda: [name for name, rule in state["rules"].items() if rule == "mask"])
    return {**state, "rules": state["rules"] | {name: "mask" for some in masks for name in some}}


def gathered(state: Mapping[str, Any], entries: Sequence[Entry], ranks: Ranks) -> dict[str, Any]:
    """Every rank calls it. The first gets the state with whole tensors, and the others nothing."""
    assert ranks.timeout is not None
    state = _with_all_masks(state, ranks)
    tracks = {name: boxes_by_name(one, entries) for name, one in _groups(state).items()}
    tied = {entry.name: entry.identity for entry in entries}

    def fetch_all(receiver: Receiver) -> dict[str, Any]:
        wholes: dict[object, torch.Tensor] = {}

        def whole(track: str, name: str) -> torch.Tensor:
            # The file then has a tied tensor once, and likewise one that all tracks share.
            is_shared = track in state["tracks"] and state["rules"][name] == "once"
            key = tied.get(name, name), is_shared or track
            if key not in wholes:
                wholes[key] = receiver.fetch(repr((track, name)))
            return wholes[key]

        return _with_tensors(state, {t: {n: whole(t, n) for n in tracks[t]} for t in tracks})

    parts = {repr((track, name)): one for track in tracks for name, one in tracks[track].items()}
    return (
        gather("state", Share(parts, step=state["step"]), fetch_all, ranks.timeout, ranks.is_main)
        or {}
    )


def _own_record(saved: object, entry: Entry | None) -> dict[str, Any]:
    if entry is None or _saved_shards.boxes_of(saved, entry).shape != entry.whole.shape:
        return _saved_shards.boxes_of(saved).record()
    own = _saved_shards.own_part(entry, saved)
    # A file gets all the memory that a view is of.
    is_view = own.untyped_storage().nbytes() > own.nbytes
    return Boxes.of(own.clone() if is_view else own, entry.part).record()


def write(
    state: Mapping[str, Any], entries: Sequence[Entry], ranks: Ranks, folder: Path
) -> dict[str, Any]:
    """Every rank calls it, writes its part into `folder`, and gets the state that names them."""
    by_name = {entry.name: entry for entry in entries}
    shards = ranks.each(lambda: ranks.digest([entry.spec for entry in entries]))
    writers = sorted({shards.index(shard) for shard in shards})  # Of replicas, the first.
    state = _with_all_masks(state, ranks)
    place, mark = ranks.agree(lambda: (os.path.abspath(folder), uuid.uuid4().hex))
    files = [f"rank-{rank}.pt" for rank in writers]

    def write_own() -> None:
        Path(place).mkdir(parents=True, exist_ok=True)
        if ranks.rank in writers:
            tracks = {
                track: {k: _own_record(v, by_name.get(k)) for k, v in one.items()}
                for track, one in _groups(state).items()
            }
            save_whole({"id": mark, "tracks": tracks}, Path(place, f"rank-{ranks.rank}.pt"))

    ranks.agree(write_own)
    if ranks.is_main:
        found = {path.name for path in Path(place).glob("rank-*.pt")}
        for name in found - set(files):
            Path(place, name).unlink(missing_ok=True)
        if not found >= set(files):
            message = (
                f"the ranks do not share the folder {place}, so each machine has only its own part "
                "of the average there; to resume on other machines, copy them all together"
            )
            warnings.warn(message, AverageWarning, stacklevel=2)
    index = _with_tensors(state, {track: {} for track in _groups(state)})
    return index | {"format": INDEX_FORMAT, "parts": {"folder": place, "id": mark, "files": files}}


def read(index: Mapping[str, Any], checkpoint: str | os.PathLike[str] | None = None) -> Any:
    """The state that an index stands for. Its tensors are mapped, and not read yet.

    The parts are looked for in `checkpoint`, which may have been moved, and where they were saved.
    """
    try:
        saved, mark, names = (index["parts"][key] for key in ("folder", "id", "files"))
        beside = (
            [Path(checkpoint, Path(saved).name)] if checkpoint and os.path.isdir(checkpoint) else []
        )
        folders = *beside, Path(saved)
        folder = next(filter(Path.is_dir, folders), folders[0])
        parts = [_read_part(folder / name, mark) for name in names if (folder / name).exists()]
        missing = [str(folder / name) for name in names if not (folder / name).exists()]
        if not parts:
            raise NotFound(
                f"the average is saved in parts, and {missing[0]} is missing; if the checkpoint "
                'has been moved, put their new place in state["parts"]["folder"]'
            )
        lack = f"{missing[0]} is missing" if missing else ""
        tensors = {
            track: {
                name: Boxes.joined([Boxes.from_record(one[track][name]) for one in parts], lack)
                for name in parts[0][track]
            }
            for track in _groups(index)
        }
    except (KeyError, TypeError) as error:
        raise InvalidArgument(f"the state is damaged: {error!r}") from error
    records = {track: {k: v.record() for k, v in some.items()} for track, some in tensors.items()}
    state = _with_tensors(index, records) | {"format": 1}
    del state["parts"]
    return state


def _read_part(path: Path, mark: str) -> Any:
    try:
        part = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # Its kind depends on where the damage is.
        raise InvalidArgument(
            f"{path}: this part of the average cannot be read: {error}"
        ) from error
    if part["id"] != mark:
        raise InvalidArgument(f"{path} is a part of another checkpoint's average")
    return part["tracks"]
