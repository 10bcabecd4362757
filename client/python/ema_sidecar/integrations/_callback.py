"""What a callback does in any framework, apart from the hooks that say when."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._errors import Error, InvalidArgument, StepError
from ema_sidecar._schedules import HalfLife, Schedule, by_track
from ema_sidecar._torch import _optimizers
from ema_sidecar._torch._differences import names_text
from ema_sidecar._torch._swap import KeptWeights, Swap, own_weights
from ema_sidecar._torch._wrappers import unwrapped
from ema_sidecar._tracking._settings import track_specs
from ema_sidecar.integrations._integration import Integration


class Callback(Integration):
    _has_warned_of_undone = False

    def __init__(
        self,
        *,
        name: str | None = None,
        schedule: Schedule | Mapping[str, Schedule],
        evaluate: bool | str = True,
        **options: Any,
    ) -> None:
        super().__init__(name, schedule, options)
        if "optimizer" in options:
            raise TypeError("the callback takes no optimizer, since it finds the trainer's own")
        track_specs(schedule)
        schedules = by_track(schedule)
        if any(isinstance(one, HalfLife) and one.samples for one in schedules.values()):
            raise InvalidArgument(
                "a callback counts steps and not samples; pass HalfLife(steps=samples / batch size)"
            )
        if not isinstance(evaluate, bool) and evaluate not in schedules:
            tracks = ", ".join(map(repr, schedules))
            raise InvalidArgument(
                f"evaluate must be True, False or one of the tracks {tracks}, not {evaluate!r}"
            )
        self._evaluate = evaluate
        # The trainer's step and the tracker's, when the tracker was opened.
        self._started_at = (0, 0)

    def _bind(self, model: nn.Module, ranks: Ranks) -> None:
        """Another model, as in a cross-validation or a search, gets an average of its own."""
        if self._model is not None and not self._is_bound_to(model):
            self._forget()
            self._teaching.drop_those_begun()
        self._model, self._ranks = model, replace(ranks, timeout=self._ranks.timeout)
        self._watch_ranks()

    def _is_bound_to(self, model: nn.Module) -> bool:
        return self._model is not None and unwrapped(self._model) is unwrapped(model)

    def _begin(self, optimizers: _optimizers.Optimizers, global_step: int, **defaults: Any) -> None:
        """Every rank calls it, and gets the error if the tracker cannot be opened."""
        self._watch_ranks(optimizers)
        try:
            self._ranks.agree(lambda: self._open(optimizers, global_step, defaults))
            self._begin_teaching()
        except BaseException as error:  # It may be another rank's.
            self._close(error)
            raise

    def _open(
        self, optimizers: _optimizers.Optimizers, global_step: int, defaults: Mapping[str, Any]
    ) -> None:
        had_state = bool(self._state)
        self._start(optimizers, **defaults)
        if self._tracker is None:
            return
        self._started_at = (global_step, self._tracker.step)
        try:
            self._tracker.wait()  # Reports a name that is taken.
            if not had_state and self._tracker.step > global_step:
                raise StepError(
                    f'model "{self._name}": the daemon\'s average is at step {self._tracker.step}, '
                    f"and the trainer only at step {global_step}; resume from a checkpoint that "
                    'has the average, or pass if_exists="replace_ended" to start again'
                )
        except BaseException as error:
            self._close(error)
            raise
        self._owns_name = True

    def _numbered(self, step: int | None) -> int | None:
        """The first push after a resume must name its step."""
        assert self._tracker is not None
        return self._tracker.step + 1

    def _end_batch(self) -> None:
        if not self._push():
            self._idle_batches += 1
        self._teaching.relay()

    def _end(self, global_step: int) -> None:
        first_global_step, first_step = self._started_at
        idle = self._tracker is not None and self._tracker.step == first_step
        self._finish()
        if idle and global_step > first_global_step:
            self._warn(
                "the average has not moved: AMP skipped every step, or the weights are updated "
                "without a call of the optimizer's step()"
            )

    def _evaluating(self, *, expect_average: bool) -> Swap:
        """Like `use_average`, but it leaves the weights alone if there is no average to be had."""

        def look() -> tuple[bool, bool]:
            self._warn_if_stale()
            return bool(self._tracker or self._state), self._tracker is not None

        def begin(kept: KeptWeights) -> None:
            if own_weights(self._swaps):  # Inside use_average(), the user has chosen the track.
                return
            if self._evaluate is False:
                if self._tracker is not None:
                    self._warn_if_stale()
                return
            exists, is_live = self._ranks.share(look)
            consequence = "the model is evaluated with its own weights"
            if exists:
                track = self._evaluate if isinstance(self._evaluate, str) else None
                try:
                    self._swap_in(kept, track)
                except Error as error:
                    if not is_live or kept.values:
                        raise
                    self._tolerate(error, consequence)
            elif expect_average:
                self._warn(f"there is no average, so {consequence}")

        return self._swap(begin, self._warn_of_undone)

    def _warn_of_undone(self, names: list[str]) -> None:
        if self._has_warned_of_undone:
            return
        self._has_warned_of_undone = True
        self._warn(
            f"something wrote to {names_text(names)} while an evaluation had the average in the "
            "model. That is undone with the swap, so training differs from a run with no average. "
            "Write at another time, list such buffers in ignore_names, or pass evaluate=False"
        )
