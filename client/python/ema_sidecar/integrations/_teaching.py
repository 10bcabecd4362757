"""An integration's teachers, which outlast its trackers and go into its checkpoints."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._distributed._relay import Group, Relay
from ema_sidecar._errors import Mismatch
from ema_sidecar._torch import _loading, _saved_shards, _shards
from ema_sidecar._torch._boxes import Boxes
from ema_sidecar._torch._differences import difference
from ema_sidecar._torch._entries import Source, has_shards
from ema_sidecar._torch._teacher_weights import TeacherWeights
from ema_sidecar._torch._wrappers import unwrapped
from ema_sidecar._tracking._state_parts import TEACHERS
from ema_sidecar._tracking._teachers import Request, Taught
from ema_sidecar._tracking._tracker_core import TrackerCore


@dataclass
class _Teacher:
    request: Request
    has_begun: bool = False
    is_saved_by_framework: bool = False
    taught: Taught | None = None  # While this rank has a tracker.
    relay: Relay | None = None  # If only the main process has one.


def _bare(teacher: Source) -> object:
    return unwrapped(teacher) if isinstance(teacher, nn.Module) else teacher


def _is_same(old: Request, new: Request) -> bool:
    """One model may have several adapters that are teachers."""
    return _bare(old.teacher) is _bare(new.teacher) and (
        old.names == new.names or callable(new.names)
    )


class Teaching:
    """Every rank makes the same calls.

    A state has an entry for each teacher, by its position. That holds the teacher's weights, unless
    the framework's checkpoint has them.
    """

    def __init__(self) -> None:
        self._teachers: list[_Teacher] = []
        self._saved: dict[str, Any] = {}
        # The ranks with no tracker count the steps too.
        self._step = self._relayed_step = 0

    def __bool__(self) -> bool:
        return bool(self._teachers)

    @contextlib.contextmanager
    def adding(self, request: Request) -> Iterator[int]:
        """Yields its position, which is that of an earlier call for the same teacher if any."""
        earlier = list(self._teachers)
        same = (i for i, old in enumerate(earlier) if _is_same(old.request, request))
        position = next(same, len(earlier))
        self._teachers[position : position + 1] = [_Teacher(request)]
        try:
            yield position
        except BaseException:
            self._teachers = earlier
            raise

    def drop_those_begun(self) -> None:
        """They belong to an earlier model."""
        self._teachers = [one for one in self._teachers if not one.has_begun]

    def expect(self, state: Mapping[str, Any]) -> None:
        """Of the state that the tracker goes on from."""
        self._saved = dict(state.get(TEACHERS, {}))

    def begin(
        self,
        core: TrackerCore | None,
        model: nn.Module,
        ranks: Ranks,
        is_saved: Callable[[Source], bool],
        only: int | None = None,
    ) -> None:
        """`is_saved` says whether the framework saves a teacher that is no part of the model."""
        is_sharded = has_shards(model)
        for position, one in enumerate(self._teachers):
            if only not in (None, position):
                continue
            saved = self._saved.pop(str(position), None)
            teach = functools.partial(self._teach, one, core, saved, is_saved, is_sharded)
            note = ranks.agree(teach)
            one.has_begun = True
            self._step = self._relayed_step = note["step"]
            if ranks.count > 1 and not is_sharded:
                request = one.request
                weights = TeacherWeights(request.teacher, note["taught"], note["known"])
                one.relay = Relay(weights, model, Group(0), request.every, request.lag, note)
                one.relay.send_all()

    def end(self) -> None:
        for one in self._teachers:
            one.taught = one.relay = None

    def count_step(self, step: int | None) -> None:
        self._saved.clear()
        self._step = self._step + 1 if step is None else step

    def relay(self) -> None:
        """Call it where no rank is in another collective, since a save can bring a push forward."""
        before, self._relayed_step = self._relayed_step, self._step
        for one in self._teachers:
            if one.relay is not None:
                one.relay.after_push(before, self._step)

    def state(self, core: TrackerCore) -> dict[str, Any]:
        """What is added to the tracker's."""
        saved = {
            str(position): {"tensors": {} if one.is_saved_by_framework else _copies(core, taught)}
            for position, one in enumerate(self._teachers)
            if (taught := one.taught) is not None
        }
        return {TEACHERS: saved} if saved else {}

    @staticmethod
    def _teach(
        one: _Teacher,
        core: TrackerCore | None,
        saved: Mapping[str, Any] | None,
        is_saved: Callable[[Source], bool],
        is_sharded: bool,
    ) -> dict[str, Any]:
        if core is None:
            return {}
        is_restored = saved is not None and not saved["tensors"]
        one.taught = taught = core.teach(one.request, fill=not is_restored, alone=not is_sharded)
        teacher, pairing = one.request.teacher, taught.pairing
        # A trainer restores only some of a model's adapters.
        has_adapters = hasattr(_bare(core.weights.source), "peft_config")
        one.is_saved_by_framework = not has_adapters if pairing.inside else is_saved(teacher)
        if saved is not None:
            _restore(teacher, saved["tensors"])
        names = {"taught": pairing.taught, "known": pairing.known}
        return core.teachers.describe(taught) | names | {"step": core.step}


def _copies(core: TrackerCore, taught: Taught) -> dict[str, Any]:
    """Of what a teacher that is filled anew would lack."""
    names = {*core.teachers.describe(taught)["moving"], *taught.pairing.own_buffers}
    entries = [e for e in _shards.local_entries(taught.weights.source) if e.name in names]
    copies = {entry.identity: entry for entry in entries}
    values = {key: e.tensor.detach().to("cpu", copy=True) for key, e in copies.items()}
    return {
        e.name: Boxes.of(values[e.identity], e.part).record() if e.part else values[e.identity]
        for e in entries
    }


def _restore(teacher: Source, tensors: Mapping[str, Any]) -> None:
    entries = {entry.name: entry for entry in _shards.local_entries(teacher)}
    for name, saved in tensors.items():
        if name not in entries:
            raise Mismatch(f'tensor "{name}" is in the checkpoint\'s teacher, but not in this one')
        if problem := difference(_saved_shards.outline_of(saved), entries[name].whole):
            raise Mismatch(f'tensor "{name}" of the checkpoint\'s teacher {problem}')
    values = [(entries[k], _saved_shards.own_part(entries[k], v)) for k, v in tensors.items()]
    if values:
        _loading.write(teacher, values)
