"""A tracker for training loops that are written with Hugging Face accelerate."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ema_sidecar import _arguments
from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._errors import Error
from ema_sidecar._schedules import Schedule
from ema_sidecar._torch import _optimizers
from ema_sidecar._torch._entries import Source
from ema_sidecar._torch._wrappers import unwrapped
from ema_sidecar.integrations._integration import Integration

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["AcceleratedTracker"]


class AcceleratedTracker(Integration):
    """One average for all of an accelerator's processes. Create and use it on every one of them.

    Give it to ``accelerator.register_for_checkpointing``, and ``save_state`` and ``load_state``
    include the average.

    Args:
        accelerator: The accelerator that prepared the model.
        model: The prepared model.
        name: What evaluators ask for. Without one, the daemon has the model only during training.
        schedule: One schedule, or a mapping of track name to schedule.
        optimizer: The prepared optimizer, or several.
        **options: The other keywords of `Tracker`.
    """

    # Between accelerate's hook and its call of `state_dict` or `load_state_dict`.
    _index: dict[str, Any] | None = None
    _loaded_from: str | None = None

    def __init__(
        self,
        accelerator: Accelerator,
        model: nn.Module,
        *,
        name: str | None = None,
        schedule: Schedule | Mapping[str, Schedule],
        optimizer: _optimizers.Optimizers,
        **options: Any,
    ) -> None:
        super().__init__(name, schedule, options)
        self._optimizers = _optimizers.guards(optimizer)
        self._model = model
        self._ranks = Ranks(
            accelerator.is_main_process, accelerator.num_processes, accelerator.device
        )
        self._prepared: list[nn.Module] = accelerator._models  # Later ones join this list.
        self._samples = 0
        self._closed = False
        self._watch_ranks(self._optimizers)
        self._ranks.agree(lambda: self._start(self._optimizers))
        self._join(accelerator)

    def push(
        self,
        step: int | None = None,
        *,
        decay: float | Mapping[str, float] | None = None,
        samples: int | None = None,
    ) -> None:
        """Call it after every ``optimizer.step()``. It pushes only if that was a real step.

        Args:
            step: As in `Tracker.push`.
            decay: As in `Tracker.push`.
            samples: Of the batch over all processes, and so the same figure in each of them.
                Those of calls that push nothing are added to those of the next push.
        """
        if self._closed:
            raise Error(f'model "{self._name}": its tracker is closed')
        if samples is not None:
            self._samples += _arguments.integer("samples", samples)
        if self._push(step, decay=decay, samples=None if samples is None else self._samples):
            self._samples = 0
        else:
            self._idle_batches += 1
        self._teaching.relay()

    def state_dict(self) -> dict[str, Any]:
        """Returns what `Tracker.state_dict` does, also after `close`.

        For a sharded model it has this rank's parts, and for any other it is empty outside the
        main process.
        """
        index, self._index = self._index, None
        return super().state_dict() if index is None else index

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the average with a saved one.

        Args:
            state_dict: What ``state_dict`` returned. An empty one starts the average again, with a
                warning.
        """
        self._steps.take()
        self._samples = 0
        if state_dict:
            folder, self._loaded_from = self._loaded_from, None
            super().load_state_dict(self._unpacked(state_dict, folder))
        else:
            self._forget()
            if not self._closed:
                self._owns_name = True
                self._start(self._optimizers)
            self._warn("the checkpoint has no average, so one starts from its weights")
        if not self._closed:
            self._begin_teaching()

    def close(self) -> None:
        """Ends the run. `use_average`, `state_dict` and exports go on working."""
        self.__exit__(None, None, None)

    def __enter__(self) -> AcceleratedTracker:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Closes it. After an exception, watchers see the run as crashed."""
        self._closed = True
        self._finish(error)

    def _saves_itself(self, teacher: Source) -> bool:
        prepared = map(unwrapped, self._prepared)
        return isinstance(teacher, nn.Module) and unwrapped(teacher) in prepared

    def _join(self, accelerator: Accelerator) -> None:
        """The hooks last as long as this object, since it can be saved after it is closed."""
        alive, load_state = weakref.ref(self), accelerator.load_state

        # FSDP and DeepSpeed have written the weights by the time that a hook is called.
        @functools.wraps(load_state)
        def fenced_load_state(*arguments: Any, **keywords: Any) -> Any:
            if (tracker := alive()) is not None:
                tracker._fence()
            return load_state(*arguments, **keywords)

        def before_load(_models: object, folder: str) -> None:
            if (tracker := alive()) is not None:
                tracker._fence()
                tracker._loaded_from = folder

        def before_save(_models: object, _weights: object, folder: str) -> None:
            tracker, saved = alive(), accelerator._custom_objects
            if tracker is not None and tracker in saved and tracker._is_sharded:
                tracker._index = None
                label = f"_{saved.index(tracker)}"
                tracker._index = tracker._packed(tracker.state_dict, Path(folder), label)

        accelerator.load_state = fenced_load_state
        accelerator.register_load_state_pre_hook(before_load)
        accelerator.register_save_state_pre_hook(before_save)
