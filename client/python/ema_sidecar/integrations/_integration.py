"""The base of the integrations: one average for all ranks, which outlasts its tracker."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from ema_sidecar import _arguments, _native, _open_trackers
from ema_sidecar._distributed._gathering import Siblings
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._errors import (
    AverageWarning,
    Error,
    InvalidArgument,
    LimitReached,
    Mismatch,
    NotFound,
    Unavailable,
)
from ema_sidecar._schedules import Schedule
from ema_sidecar._snapshot import moving_values
from ema_sidecar._torch import _entries, _modes, _optimizers, _saved_shards, _shards
from ema_sidecar._torch._differences import difference, names_text
from ema_sidecar._torch._pairing import Names
from ema_sidecar._torch._swap import Kept, KeptWeights, Swap, own_weights
from ema_sidecar._tracker import Tracker, core_of
from ema_sidecar._tracking import _state, _state_parts
from ema_sidecar._tracking._settings import DEFAULT_TIMEOUT
from ema_sidecar._tracking._swap_in import swap_in
from ema_sidecar._tracking._teachers import Request
from ema_sidecar.integrations import _saved
from ema_sidecar.integrations._look import Look
from ema_sidecar.integrations._steps import Steps
from ema_sidecar.integrations._teaching import Teaching

_Result = TypeVar("_Result")


class Integration:
    """While training lasts, the main process has a tracker. Before and after, it has a state.

    So a run ends when training does, and evaluating a checkpoint needs no daemon and cannot take
    the name from a run that is going on. For a sharded model, every process has its own of each.
    """

    # The weights and the tracker's step at the last look, and the batches since then in which no
    # optimizer was seen to step.
    _look: Look | None = None
    _step_at_look = _idle_batches = 0
    _is_training = False  # Alike on every rank.
    _guards: _optimizers.Optimizers = ()  # The optimizers, meanwhile.
    # Of the run that the state is the end of, if that was sharded.
    _siblings: Siblings | None = None

    def __init__(
        self,
        name: str | None,
        schedule: Schedule | Mapping[str, Schedule],
        options: Mapping[str, Any],
    ) -> None:
        self._options = {"name": name, "schedule": schedule, **options}
        # A misspelt keyword fails here and on every rank, and not once training has begun.
        inspect.signature(Tracker).bind(None, **self._options)
        self._name = name or "unnamed"  # Until a tracker has made one up.
        self._model: nn.Module | None = None
        self._ranks = Ranks()
        self._steps = Steps()
        self._tracker: Tracker | None = None
        self._state: dict[str, Any] = {}
        # Whether what the daemon has under the name is an earlier run of this very object.
        self._owns_name = False
        self._swaps: list[Kept] = []
        self._teaching = Teaching()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """No swap is under way in a copy. What an earlier release's pickle lacks, the class has."""
        vars(self).update({"_teaching": Teaching()} | state, _swaps=[])

    @property
    def tracker(self) -> Tracker | None:
        """The tracker while training lasts, and otherwise None.

        The main process has it, and for a sharded model every process has one.
        """
        return self._tracker

    def use_average(self, track: str | None = None) -> Swap:
        """A context that swaps the average into the model, and the training weights back.

        They come back whole after an exception or Ctrl-C too. It also works after training has
        ended. With several processes, all of them must enter it, and all get the same average.

        Args:
            track: By default the first.

        Raises:
            NotFound: There is no average yet, or no such track.
        """

        def begin(kept: KeptWeights) -> None:
            if self._tracker is not None:
                self._warn_if_stale()
            self._swap_in(kept, track)

        return self._swap(begin)

    def teach(
        self,
        teacher: _entries.Source,
        track: str | None = None,
        every: int = 1,
        lag: int = 1,
        buffers: bool = True,
        *,
        names: Names | None = None,
    ) -> None:
        """As `Tracker.teach`, on every process. Before training, it takes effect when that begins.

        A run that is resumed keeps its teacher. That is in the framework's checkpoint if it is a
        part of the model, and otherwise in this object's `state_dict`.

        Args:
            teacher: As in `Tracker.teach`, like all the others.
            track: By default the first.
            every: The teacher moves once in this many steps.
            lag: 1 overlaps the update with a step, and 0 waits for it.
            buffers: Whether the teacher's buffers are written too.
            names: Turns the teacher's names into the model's.
        """
        with self._teaching.adding(Request(teacher, track, every, lag, buffers, names)) as position:
            if self._is_training:
                self._begin_teaching(position)

    def state_dict(self) -> dict[str, Any]:
        """Returns what `Tracker.state_dict` does, also after training has ended.

        For a sharded model it has this rank's parts, and for any other it is empty outside the
        main process. It is also empty before there is an average, and during an outage under
        ``on_error="continue"``.
        """
        if self._tracker is None:
            return dict(self._state) if self._has_share else {}
        try:
            return self._tracker.state_dict() | self._teaching.state(core_of(self._tracker))
        except Error as error:
            self._tolerate(error, "the average is not saved")
            return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the average with a saved one. Outside training, that needs no daemon.

        Args:
            state_dict: What `state_dict` returned.
        """
        if self._tracker is not None:
            self._adopting(self._tracker.load_state_dict, state_dict)
            self._teaching.expect(_state.checked(state_dict))
            self._idle_batches = 0
        # The model may yet be sharded, and then every process needs it.
        elif self._has_share or (state_dict and not self._is_training):
            self._state = dict(_state.checked(state_dict))
            self._look = self._siblings = None

    @property
    def _is_sharded(self) -> bool:
        return self._model is not None and _entries.has_shards(self._model)

    @property
    def _has_share(self) -> bool:
        """Whether this process has some of the average."""
        return self._ranks.is_main or self._is_sharded

    @property
    def _timeout(self) -> float:
        return _arguments.seconds("timeout", self._options.get("timeout", DEFAULT_TIMEOUT))

    def _local_entries(self) -> list[_entries.Entry]:
        assert self._model is not None
        return _shards.local_entries(self._model)

    def _watch_ranks(self, optimizers: _optimizers.Optimizers = ()) -> None:
        """The ranks of a sharded job wait for each other with a timeout, from here on."""
        is_zero = any(map(_optimizers.is_deepspeeds, _optimizers.guards(optimizers)))
        if self._ranks.timeout is not None or is_zero or self._is_sharded:
            self._ranks = self._ranks.watched(self._timeout)

    def _packed(
        self, take: Callable[[], Mapping[str, Any]], checkpoint: Path | None, label: str = ""
    ) -> Any:
        """What a training checkpoint gets for a sharded model's state. Every rank calls it.

        In a `checkpoint` that is a folder, each rank writes its part. Without one, the main process
        gets the whole.
        """
        self._watch_ranks()
        state: dict[str, Any] = {}

        def has_one() -> bool:
            state.update(take())
            return bool(state)

        if not all(self._ranks.each(has_one)):
            return {}
        if checkpoint is None:
            return _state_parts.gathered(state, self._local_entries(), self._ranks)
        folder = checkpoint / (_state_parts.FOLDER_NAME + label)
        return _state_parts.write(state, self._local_entries(), self._ranks, folder)

    @staticmethod
    def _unpacked(state: Any, checkpoint: str | os.PathLike[str] | None) -> Any:
        return _state_parts.read(state, checkpoint) if _state_parts.is_index(state) else state

    def _start(self, optimizers: _optimizers.Optimizers, **defaults: Any) -> None:
        """Opens the tracker, which goes on from the state if there is one."""
        assert self._model is not None
        _modes.watch(_optimizers.guards(optimizers))
        self._siblings, self._is_training = None, True
        self._guards = _optimizers.guards(optimizers)
        self._teaching.expect(self._state)
        if not self._has_share:
            self._state = {}
            return
        options = defaults | self._options
        asks_for = _native.keyword(options.get("if_exists", "error"))
        if self._owns_name and not self._state and asks_for != "replace":
            options["if_exists"] = "replace_ended"
        try:
            optimizer = self._steps.watch(optimizers)
            self._steps.watch_model(self._model)
            self._tracker = Tracker(self._model, optimizer=optimizer, **options)
            self._name = self._tracker.name
            if self._state:
                self._go_on_from_state(self._tracker)
        except BaseException as error:
            self._close(error)
            raise
        self._state, self._idle_batches = {}, 0
        self._warn_if_stale()

    def _begin_teaching(self, only: int | None = None) -> None:
        """Every rank calls it, once the run has begun or a state has been loaded."""
        assert self._model is not None
        if self._teaching and self._tracker is None:
            self._steps.watch(self._guards)
            self._steps.watch_model(self._model)
        core = None if self._tracker is None else core_of(self._tracker)
        self._teaching.begin(core, self._model, self._ranks, self._saves_itself, only)

    def _saves_itself(self, teacher: _entries.Source) -> bool:
        """Whether the framework's checkpoints have a teacher that is no part of the model."""
        return False

    def _go_on_from_state(self, tracker: Tracker) -> None:
        """The model may have changed since then, as between two calls of a trainer."""
        try:
            tracker.load_state_dict(self._state)
        except Mismatch:
            core = core_of(tracker)
            state, changed = _saved.fitted(self._state, core.rules(), core.weights.entries())
            if not changed or self._state["rules"].keys() <= set(changed):
                raise
            tracker.load_state_dict(state)
            self._warn_of_change(changed)

    def _adopting(self, call: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
        """Calls it, and again after a refresh if the model has changed."""
        assert self._tracker is not None
        try:
            return call(*arguments, **keywords)
        except Mismatch:
            if not (changed := core_of(self._tracker).refresh_alone()):
                raise
        self._warn_of_change(changed)
        return call(*arguments, **keywords)

    def _warn_of_change(self, names: list[str]) -> None:
        self._warn(
            f"the model has changed in {names_text(names)}. A tensor that is new or has another "
            "shape starts at its present value, one that has gone is dropped, and all others keep "
            "their averages"
        )

    def _push(self, step: int | None = None, **options: Any) -> bool:
        """Pushes if an optimizer has really stepped since the last call, and says whether."""
        if not self._steps.take():
            return False
        self._teaching.count_step(step)
        if self._tracker is None:
            return False
        if own_weights(self._swaps):
            raise Error(f'model "{self._name}": an optimizer stepped inside use_average()')
        try:
            self._adopting(self._tracker.push, self._numbered(step), **options)
        except (Unavailable, LimitReached) as error:  # A refresh raises these under any on_error.
            self._tolerate(error, "training goes on, and the average does not move")
        return True

    def _numbered(self, step: int | None) -> int | None:
        """What the tracker is told of a push that was given this step."""
        return step

    def _warn_if_stale(self) -> None:
        """Of changes to the weights since the last look that the average has not followed."""
        if self._model is None or not (self._tracker or self._state) or own_weights(self._swaps):
            return
        earlier, self._look = self._look, Look(self._model)
        changed = [] if earlier is None else self._look.changed_since(earlier)
        was_idle, self._idle_batches = self._idle_batches > 0, 0
        if self._tracker is None:
            if changed:
                self._warn(
                    f"the weights have changed since the training ended, in {names_text(changed)}, "
                    "and the average is still that of the earlier ones. Load the average that goes "
                    "with them, or use the model's own weights"
                )
            return
        step, self._step_at_look = self._step_at_look, self._tracker.step
        if changed and was_idle and step == self._tracker.step:
            self._warn(
                f"the average has not moved from step {step}, though the weights have: no "
                "optimizer's step() was called. Use a Tracker, and push after each update"
            )

    def _fence(self) -> None:
        if self._tracker is not None:
            self._tracker.fence()

    def _finish(self, error: BaseException | None = None) -> None:
        """Ends the run, as crashed after an `error`, and keeps its last state."""
        try:
            # A daemon that is gone must not hide what ended the training.
            with contextlib.suppress(*([] if error is None else [Error])):
                self._state = self._state if self._tracker is None else self._last()
            if error is not None:
                self._look = None
            elif self._tracker is not None:
                self._warn_if_stale()
        except BaseException as second:
            error = error or second
            raise
        finally:
            self._close(error)

    def _last(self) -> dict[str, Any]:
        """The tracker's state. The daemons go on serving a named run, which an export can use."""
        assert self._tracker is not None
        state, core = self.state_dict(), core_of(self._tracker)
        if state and self._is_sharded and self._options["name"] is not None:
            with contextlib.suppress(Error):
                self._siblings = core.siblings(core.run_id())
        return state

    def _forget(self) -> None:
        """Drops an average that does not belong to the model's present weights."""
        # Their loading may have disturbed a last loan, which is of no interest any more.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", AverageWarning)
            self._close(Error("the run was abandoned"))
        self._state, self._siblings = {}, None

    def _close(self, error: BaseException | None) -> None:
        self._is_training = False
        self._steps.close()
        self._teaching.end()
        self._guards = ()
        tracker, self._tracker = self._tracker, None
        if tracker is not None:
            tracker.__exit__(None, error, None)

    def _warn(self, message: str) -> None:
        if self._ranks.is_main:
            warnings.warn(f'model "{self._name}": {message}', AverageWarning, stacklevel=2)

    def _tolerate(self, error: Error, consequence: str) -> None:
        """Under ``on_error="continue"``, what a framework asks for must not end the training."""
        if _native.keyword(self._options.get("on_error", "raise")) != "continue":
            raise error
        if self._ranks.is_main:
            warnings.warn(f"{error}; {consequence}", AverageWarning, stacklevel=2)

    def _swap(
        self,
        begin: Callable[[KeptWeights], None],
        on_undone: Callable[[list[str]], None] | None = None,
    ) -> Swap:
        if (model := self._model) is None:
            raise NotFound(
                f'model "{self._name}": the callback has not been given to a trainer yet'
            )
        self._watch_ranks()
        return Swap(lambda: KeptWeights(model, self._swaps, on_undone), begin)

    def _swap_in(self, kept: KeptWeights, track: str | None) -> None:
        end_loans, sharded = _open_trackers.end_every_loan, self._is_sharded
        core = None if self._tracker is None else core_of(self._tracker)
        read = functools.partial(self._values, kept.source, track)
        swap_in(kept, read, end_loans, self._ranks, sharded, core)

    def _values(self, model: _entries.Source, track: str | None) -> dict[str, torch.Tensor]:
        """What a swap writes, which leaves out the frozen tensors that were stored once."""
        if (tracker := self._tracker) is not None:
            return self._adopting(lambda: moving_values(tracker.snapshot(track), model))
        if not self._state:
            raise NotFound(
                f'model "{self._name}": there is no average; train first, or load a checkpoint '
                "that has one"
            )
        tensors, rules = _saved.tensors_of(self._state, track), self._state["rules"]
        moving = {name: tensor for name, tensor in tensors.items() if rules[name] != "once"}
        own = {entry.name: entry for entry in _shards.local_entries(model)}
        fitting = {
            name: _saved_shards.own_part(own[name], saved)
            for name, saved in moving.items()
            if name in own
            and not difference(_saved_shards.outline_of(saved, own[name]), own[name].whole)
        }
        if others := [name for name in moving if name not in fitting]:
            self._warn(
                f"the model has changed since its average was taken, in {names_text(others)}. It "
                "keeps its own values where the average has none that fit"
            )
        for name, value in fitting.items():
            if problem := own[name].problem or _entries.why_unreadable(own[name].tensor):
                raise InvalidArgument(f'tensor "{name}" cannot be loaded into: {problem}')
            _saved.check_range(name, value, own[name].tensor.dtype)
        return fitting
