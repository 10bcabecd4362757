"""A callback for the trainers of ``lightning.pytorch`` and ``pytorch_lightning``."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._torch._swap import Swap, own_weights
from ema_sidecar.integrations._callback import Callback

__all__ = ["EMACallback"]


def _installed_callbacks() -> tuple[type, ...]:
    """Each of the two packages has a class of its own, and its trainer knows only that one."""
    modules = [
        importlib.import_module(name)
        for name in ("lightning.pytorch", "pytorch_lightning")
        if importlib.util.find_spec(name.partition(".")[0])
    ]
    if not modules:
        raise ModuleNotFoundError(f"{__name__} needs Lightning; run: pip install lightning")
    return tuple(module.Callback for module in modules)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _LightningCallback
    from lightning.pytorch import LightningModule, Trainer
else:

    class _LightningCallback(*_installed_callbacks()):
        pass


class EMACallback(Callback, _LightningCallback):
    """Keeps an average of the ``LightningModule``, and saves it in the trainer's checkpoints.

    It pushes at the end of each batch in which an optimizer really stepped.

    Args:
        name: What evaluators ask for.
        schedule: One schedule, or a mapping of track name to schedule.
        evaluate: Whether validation, test and prediction use the average. True takes the first
            track, and a name takes that track.
        **options: The other keywords of `Tracker`, apart from ``optimizer``.
    """

    _evaluation_swap: Swap | None = None
    _saw_checkpoint = False
    _unrestored: dict[str, Any] | None = None

    @property
    def state_key(self) -> str:
        """Where a checkpoint's ``"callbacks"`` hold the average, whatever the run is named."""
        return "ema_sidecar"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Joins the trainer, and wraps the methods of its strategy that save and load."""
        ranks = Ranks(trainer.is_global_zero, trainer.world_size, trainer.strategy.root_device)
        self._bind(pl_module, ranks)
        self._saw_checkpoint = False
        _wrap(trainer.strategy, "lightning_module_state_dict", self._with_own_weights)
        _wrap(trainer.strategy, "save_checkpoint", self._save_checkpoint)
        _wrap(trainer.strategy, "load_model_state_dict", self._load_weights)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Gives the strategy its own methods back."""
        _unwrap(trainer.strategy, "lightning_module_state_dict")
        _unwrap(trainer.strategy, "save_checkpoint")
        _unwrap(trainer.strategy, "load_model_state_dict")

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Drops the average if the checkpoint has none to take its place."""
        self._saw_checkpoint, self._unrestored = True, None
        if not checkpoint["callbacks"].get(self.state_key):
            self._forget()
            if trainer.state.fn == "fit" and checkpoint["global_step"] > 0:
                self._warn("the checkpoint has no average, so one starts from its weights")

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        """Begins the run. Not earlier, since hooks up to here load and freeze weights."""
        if not self._has_begun:
            self._begin(trainer.optimizers, trainer.global_step)
        elif self._tracker is not None:
            self._steps.take()  # A tuner's trial steps are none of the run's.
            if replacements := self._steps.watch(trainer.optimizers):
                self._tracker.attach(replacements)

    def on_train_batch_end(self, *_: Any) -> None:
        """Pushes if an optimizer really stepped."""
        self._end_batch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Ends the run, and keeps its last state."""
        self._end(trainer.global_step)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Puts the training weights back, and ends the run as crashed."""
        self.on_validation_end(trainer, pl_module)
        self._finish(exception)

    def state_dict(self) -> dict[str, Any]:
        """Returns what `Tracker.state_dict` does, or nothing if this process has no average."""
        self._push_step()  # A callback ahead of this one may save at the end of a batch.
        return super().state_dict()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Swaps the average in, as ``evaluate`` says."""
        # Lightning tells callbacks nothing of a checkpoint that holds only weights, and older
        # releases nothing of any that is loaded for an evaluation.
        if trainer.ckpt_path is not None and not self._saw_checkpoint:
            self._forget()
            state, self._unrestored = self._unrestored, None
            if state:
                self.load_state_dict(state)
        self._evaluation_swap = self._evaluating(expect_average=trainer.state.fn != "fit")
        self._evaluation_swap.__enter__()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Puts the training weights back."""
        if self._evaluation_swap is not None:
            self._evaluation_swap.__exit__()
            self._evaluation_swap = None

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    # A callback's own hooks are not called for a checkpoint that is saved with weights_only.

    def _with_own_weights(self, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Puts the training weights into a checkpoint that is saved during an evaluation."""
        state = original()
        # In the user's own use_average(), the average is what was asked for.
        if self._evaluation_swap is not None and len(self._swaps) == 1:
            weights = own_weights(self._swaps)
            state.update({key: weights[key] for key in state.keys() & weights.keys()})
        return state

    def _load_weights(
        self, original: Callable[..., None], checkpoint: dict[str, Any], *more: Any, **named: Any
    ) -> None:
        self._unrestored = checkpoint.get("callbacks", {}).get(self.state_key)
        original(checkpoint, *more, **named)

    def _save_checkpoint(
        self, original: Callable[..., None], checkpoint: dict[str, Any], *more: Any, **named: Any
    ) -> None:
        """A checkpoint that was chosen by the average's score must have that average."""
        lacks_it = "callbacks" not in checkpoint and self._evaluate is not False
        if lacks_it and (state := self.state_dict()):
            checkpoint["callbacks"] = {self.state_key: state}
        original(checkpoint, *more, **named)


class _Wrapper(functools.partial[Any]):
    """Calls a method of the callback, with the strategy's own method as its first argument."""


def _wrap(strategy: object, method: str, around: Callable[..., Any]) -> None:
    _unwrap(strategy, method)  # There is no teardown after an exception.
    setattr(strategy, method, _Wrapper(around, getattr(strategy, method)))


def _unwrap(strategy: object, method: str) -> None:
    if isinstance(wrapper := vars(strategy).get(method), _Wrapper):
        delattr(strategy, method)
        if getattr(strategy, method) != wrapper.args[0]:  # Something else had replaced it.
            setattr(strategy, method, wrapper.args[0])
