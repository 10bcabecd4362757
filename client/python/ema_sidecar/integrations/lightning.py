"""A callback for the trainers of ``lightning.pytorch`` and ``pytorch_lightning``."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._torch import _fsdp1
from ema_sidecar._torch._swap import KeptWeights, Swap, own_weights
from ema_sidecar.integrations._callback import Callback

__all__ = ["EMACallback"]

_Result = TypeVar("_Result")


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
        name: What evaluators ask for. Without one, the daemon has the model only during training.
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
        _wrap(trainer.strategy, "save_checkpoint", self._save_checkpoint, trainer.strategy)
        _wrap(trainer.strategy, "load_checkpoint", self._load_checkpoint, trainer.strategy)
        _wrap(trainer.strategy, "load_model_state_dict", self._load_weights)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Gives the strategy its own methods back."""
        _unwrap(trainer.strategy, "lightning_module_state_dict")
        if not self._is_sharded:  # Or a checkpoint after the fit would have only rank 0's part.
            _unwrap(trainer.strategy, "save_checkpoint")
        _unwrap(trainer.strategy, "load_checkpoint")
        _unwrap(trainer.strategy, "load_model_state_dict")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Looks at what the strategy has made of the model."""
        self._follow(trainer.strategy)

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
        if not self._is_training:
            self._begin(trainer.optimizers, trainer.global_step)
        elif self._tracker is not None or self._teaching:
            self._steps.take()  # A tuner's trial steps are none of the run's.
            if (replacements := self._steps.watch(trainer.optimizers)) and self._tracker:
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
        self._push()  # A callback ahead of this one may save at the end of a batch.
        return super().state_dict()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Swaps the average in, as ``evaluate`` says."""
        self._follow(trainer.strategy)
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

    def _follow(self, strategy: Any) -> None:
        _fsdp1.wrappers_of(list(strategy.model.modules()))  # The module cannot lead to its own.
        self._watch_ranks(strategy.optimizers)

    # A callback's own hooks are not called for a checkpoint that is saved with weights_only.

    @property
    def _is_evaluating(self) -> bool:
        # In the user's own use_average(), the average is what was asked for.
        return self._evaluation_swap is not None and len(self._swaps) == 1

    def _on_own_weights(self, call: Callable[[], _Result]) -> _Result:
        """For a strategy that saves from the model itself, or from a state that is sharded."""
        if not (self._is_evaluating and isinstance(kept := self._swaps[0], KeptWeights)):
            return call()
        results: list[_Result] = []
        kept.call_on_own_weights(lambda: results.append(call()))
        return results[0]

    def _with_own_weights(self, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Puts the training weights into a checkpoint that is saved during an evaluation."""
        if self._teaching:
            self._push()  # As `state_dict` would next, and that writes to the teacher.
        if self._is_sharded:
            return self._on_own_weights(original)
        state = original()
        if self._is_evaluating:
            weights = own_weights(self._swaps)
            state.update({key: weights[key] for key in state.keys() & weights.keys()})
        return state

    def _load_checkpoint(
        self,
        strategy: Any,
        original: Callable[..., Any],
        checkpoint_path: Any,
        *more: Any,
        **named: Any,
    ) -> Any:
        self._follow(strategy)
        checkpoint = original(checkpoint_path, *more, **named)
        if self.state_key in (states := checkpoint.get("callbacks", {})):
            states[self.state_key] = self._unpacked(states[self.state_key], checkpoint_path)
        return checkpoint

    def _load_weights(
        self, original: Callable[..., None], checkpoint: dict[str, Any], *more: Any, **named: Any
    ) -> None:
        self._unrestored = checkpoint.get("callbacks", {}).get(self.state_key)
        original(checkpoint, *more, **named)

    def _save_checkpoint(
        self,
        strategy: Any,
        original: Callable[..., None],
        checkpoint: dict[str, Any],
        filepath: Any,
        *more: Any,
        **named: Any,
    ) -> None:
        """A checkpoint that was chosen by the average's score must have that average."""
        states = checkpoint.get("callbacks")
        if states is None and self._evaluate is not False:
            states = {self.state_key: self.state_dict()}
        if states is not None:
            if self._is_sharded:
                folder = self._folder_at(filepath) if _saves_folders(strategy) else None
                own = states.get(self.state_key, {})
                states[self.state_key] = self._packed(lambda: own, folder)
            if states.get(self.state_key):
                checkpoint["callbacks"] = states
            else:
                states.pop(self.state_key, None)
        save = functools.partial(original, checkpoint, filepath, *more, **named)
        self._on_own_weights(save) if self._is_sharded or _saves_folders(strategy) else save()

    def _folder_at(self, filepath: Any) -> Path:
        """As the strategy will, it takes the main process's path, in the place of any file."""

        def clear() -> str:
            if Path(filepath).is_file():
                Path(filepath).unlink()
            return str(filepath)

        self._watch_ranks()
        return Path(self._ranks.share(clear))


def _saves_folders(strategy: object) -> bool:
    return (
        hasattr(strategy, "zero_stage_3")
        or getattr(strategy, "_state_dict_type", None) == "sharded"
        or getattr(strategy, "_save_distributed_checkpoint", False)
    )


class _Wrapper(functools.partial[Any]):
    """Calls a method of the callback, with the strategy's own method as its last fixed argument."""


def _wrap(strategy: object, method: str, around: Callable[..., Any], *first: object) -> None:
    _unwrap(strategy, method)  # There is no teardown after an exception.
    setattr(strategy, method, _Wrapper(around, *first, getattr(strategy, method)))


def _unwrap(strategy: object, method: str) -> None:
    if isinstance(wrapper := vars(strategy).get(method), _Wrapper):
        delattr(strategy, method)
        if getattr(strategy, method) != wrapper.args[-1]:  # Something else had replaced it.
            setattr(strategy, method, wrapper.args[-1])
