"""Finds the tracked tensor that each of a teacher's is taught from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from ema_sidecar import _arguments, _native
from ema_sidecar._errors import InvalidArgument, Mismatch
from ema_sidecar._torch import _shards
from ema_sidecar._torch._differences import difference, names_text
from ema_sidecar._torch._entries import Entry, Source, why_unreadable

Names: TypeAlias = Mapping[str, str] | Callable[[str], str | None]

_Role = _native.Role
_BUFFERS = _Role.buffer, _Role.exact_buffer


@dataclass(frozen=True)
class Pairing:
    """Every name is the teacher's, unless it says otherwise."""

    taught: dict[str, str]  # The values are the tracker's names.
    known: list[str]  # Of all its tensors.
    own_buffers: list[str]  # Those that `buffers=False` has left to the teacher.
    inside: frozenset[str]  # The tracker's names for the teacher's own tensors, if it has any.


def memory_key(entry: Entry) -> object:
    """The same for two entries if a write to one is a write to the other."""
    tensor = entry.tensor
    if entry.owner is not None or why_unreadable(tensor) or tensor.numel() == 0:
        return entry.identity
    return tensor.device, tensor.data_ptr()


def pair(
    teacher: Source,
    model: Source,
    names: Names | None,
    *,
    buffers: bool,
    ignored: list[str],
    left_out: Collection[str],
) -> Pairing:
    """
    Args:
        ignored: The tracker's globs.
        left_out: The model's names for the tensors of earlier teachers.
    """
    entries = _shards.local_entries(teacher)
    tracked = {entry.name: entry for entry in _shards.local_entries(model)}
    wanted = [e for e in entries if buffers or e.role not in _BUFFERS]
    rename = _renaming(names, entries) or _with_prefix(wanted, tracked, ignored, left_out)
    taught: dict[str, str] = {}
    own: list[Entry] = []
    for entry in entries:
        if (name := rename(entry.name)) is None:
            continue
        source = tracked.get(_arguments.text("what names returns", name))
        if source is not None and memory_key(source) == memory_key(entry):
            continue  # The two share it, as adapters share their base.
        own.append(entry)
        if (buffers or entry.role not in _BUFFERS) and not _is_passed(entry, name, source, ignored):
            _check_pair(entry, name, source, tracked)
            taught[entry.name] = name
    if not taught:
        raise InvalidArgument(
            "the teacher has no tensor to be taught: each is ignored, or is the model's own. Pass "
            'a copy of the model, or for a second adapter, names={"teacher": "default"}'
        )
    memories = {memory_key(entry) for entry in own}
    inside = frozenset(name for name, one in tracked.items() if memory_key(one) in memories)
    _check_direction([e for e in own if e.name in taught], taught, tracked, inside)
    own_buffers = [e.name for e in own if not buffers and e.role in _BUFFERS]
    return Pairing(taught, [entry.name for entry in entries], own_buffers, inside)


def look_taught(entries: list[Entry], ignored: Collection[str]) -> bool:
    """Whether the `ignored` could be a teacher's, with their student among the other entries."""

    def form(entry: Entry) -> object:
        return entry.name.rpartition(".")[2], entry.tensor.shape

    others = {form(entry) for entry in entries if entry.name not in ignored}
    return bool(ignored) and all(form(e) in others for e in entries if e.name in ignored)


def _renaming(names: Names | None, entries: list[Entry]) -> Callable[[str], str | None] | None:
    if names is None or callable(names):
        return names
    if not isinstance(names, Mapping):
        raise TypeError(f"names must be a mapping or a function, not {type(names).__name__}")
    # With a dot at each end, a key matches only whole parts of a name.
    pairs = [(_dotted("a key of names", k), _dotted("a value of names", names[k])) for k in names]
    pairs.sort(key=lambda one: -len(one[0]))
    for old, _ in pairs:
        if not any(old in f".{entry.name}." for entry in entries):
            raise InvalidArgument(
                f'names has the key "{old.strip(".")}", which is no part of a name in the teacher, '
                f"such as {names_text([entry.name for entry in entries])}. It maps the teacher's "
                "names to the model's"
            )

    def rename(name: str) -> str:
        old, new = next((one for one in pairs if one[0] in f".{name}."), (".", "."))
        return f".{name}.".replace(old, new, 1).strip(".")

    return rename


def _dotted(argument: str, part: object) -> str:
    bare = _arguments.text(argument, part).strip(".")
    return f".{bare}." if bare else "."


def _with_prefix(
    entries: list[Entry],
    tracked: Mapping[str, Entry],
    ignored: list[str],
    left_out: Collection[str],
) -> Callable[[str], str]:
    """For a teacher that is a copy of one of the model's modules."""
    if not entries or all(
        e.name in tracked or _native.matches_any(ignored, e.name) for e in entries
    ):
        return str

    def fits(prefix: str) -> bool:
        pairs = [(entry, tracked.get(prefix + entry.name)) for entry in entries]
        if any(one is None or difference(entry.whole, one.whole) for entry, one in pairs):
            return False
        others = (one for entry, one in pairs if one and memory_key(one) != memory_key(entry))
        return any(one.name not in left_out for one in others)

    def trains(prefix: str) -> bool:
        return any(tracked[prefix + entry.name].role == _Role.trainable for entry in entries)

    first = entries[0].name
    prefixes = (name.removesuffix(first) for name in tracked if name.endswith(f".{first}"))
    fitting = list(filter(fits, prefixes))
    fitting = list(filter(trains, fitting)) or fitting
    if len(fitting) > 1:
        modules = [prefix.rstrip(".") for prefix in fitting]
        raise InvalidArgument(
            f"the teacher fits the model's {names_text(modules)}; choose one, as with "
            f'names={{"": "{modules[0]}"}}'
        )
    return "".join(fitting).__add__


def _is_passed(entry: Entry, name: str, source: Entry | None, ignored: list[str]) -> bool:
    """Whether it is ignored, or is part of a quantized base, which never moves."""
    if _native.matches_any(ignored, name):
        return True
    if source is None:
        return entry.role == _Role.quantized
    is_packed = source.role == _Role.frozen and bool(why_unreadable(source.tensor))
    return is_packed or source.role == _Role.quantized


def _check_pair(entry: Entry, name: str, source: Entry | None, tracked: Collection[str]) -> None:
    under = "" if name == entry.name else f' as "{name}"'
    if source is None:
        raise Mismatch(
            f'tensor "{entry.name}" of the teacher is not in the model{under}, which has '
            f"{names_text(list(tracked))}; names= maps the teacher's names to those"
        )
    if problem := entry.problem or why_unreadable(entry.tensor):
        raise InvalidArgument(f'tensor "{entry.name}" of the teacher cannot be written: {problem}')
    if entry.owner is not None and source.owner is None:
        raise Mismatch(
            f'tensor "{entry.name}" is sharded in the teacher, but not in the model; shard both '
            "alike, and before the tracker is created"
        )
    # The tracker may ignore a frozen one.
    if source.role != _Role.frozen and (problem := difference(entry.whole, source.whole)):
        raise Mismatch(f'tensor "{entry.name}" of the teacher {problem}{under}')


def _check_direction(
    entries: list[Entry],
    taught: Mapping[str, str],
    tracked: Mapping[str, Entry],
    inside: Collection[str],
) -> None:
    """A mistake here would leave the student out of its own average, and write over it."""
    if not inside:
        return
    memories = {memory_key(tracked[name]) for name in inside}
    for entry in entries:
        source = tracked[taught[entry.name]]
        is_trained = entry.role == _Role.trainable and memory_key(entry) in memories
        if source.name in inside:
            raise InvalidArgument(
                f'tensor "{entry.name}" would be taught from "{source.name}", which is the '
                "teacher's too; names must map the teacher's names to the student's"
            )
        if is_trained and source.role == _Role.frozen:
            raise InvalidArgument(
                f'tensor "{entry.name}" is trained, and would be taught from "{source.name}", '
                "which is not. Pass the teacher, with names that map its names to the student's. "
                "Of two adapters, make the student's the active one first, with set_adapter()"
            )
