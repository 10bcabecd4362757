"""A callback for the ``Trainer`` of Hugging Face transformers."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import Trainer, TrainerCallback

from ema_sidecar._distributed._ranks import Ranks
from ema_sidecar._errors import Error, InvalidArgument, logger
from ema_sidecar._torch._swap import own_weights
from ema_sidecar._tracking._state import FILE_NAME
from ema_sidecar._tracking._state_parts import save_whole
from ema_sidecar.integrations._callback import Callback

if TYPE_CHECKING:
    from transformers import TrainerState, TrainingArguments

__all__ = ["EMACallback"]

_ADAPTER_FILE = "adapter_config.json"


class EMACallback(Callback, TrainerCallback):
    """Keeps an average of the trainer's model, and saves it in each checkpoint's folder.

    It pushes after each real optimizer step. Since no event marks the start of an evaluation or
    the writing of a checkpoint, it wraps its trainer's ``evaluation_loop`` and ``save_model``.

    Args:
        name: What evaluators ask for. Without one, the daemon has the model only during training.
        schedule: One schedule, or a mapping of track name to schedule.
        evaluate: Whether ``evaluate`` and ``predict`` use the average. True takes the first track,
            and a name takes that track.
        **options: The other keywords of `Tracker`, apart from ``optimizer``. For a PEFT model,
            ``frozen`` defaults to ``"ignore"``.
    """

    _has_named_weights = False

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """Joins the trainer."""
        self._join(_trainer_variables()["self"])

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any
    ) -> None:
        """Begins the run, from the average of the checkpoint that training resumes from."""
        variables = _trainer_variables()
        trainer, checkpoint = variables["self"], variables.get("resume_from_checkpoint")
        self._join(trainer)
        if checkpoint:
            self._forget()
            self._load(checkpoint, "so one starts from its weights")
            if self._teaching:
                _restore_default_adapter(trainer, Path(checkpoint))
        # No event tells of an exception, so an earlier train() may have left its run open.
        self._finish(Error("the training was interrupted"))
        # The trainer's own checkpoints leave an adapter's base out too.
        defaults = {"frozen": "ignore"} if hasattr(trainer.model, "peft_config") else {}
        self._begin(trainer.optimizer, state.global_step, **defaults)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """Pushes if the optimizer really stepped."""
        self._end_batch()

    def on_epoch_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        """Ends the loan, if the trainer may load its best weights before `on_train_end`."""
        if args.load_best_model_at_end:
            self._fence()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any
    ) -> None:
        """Ends the run. With ``load_best_model_at_end``, it loads that checkpoint's average."""
        if not (args.load_best_model_at_end and state.best_model_checkpoint):
            self._end(state.global_step)
            return
        best, otherwise = state.best_model_checkpoint, "so the average stays that of the last step"
        try:
            self._load(best, otherwise)
        except Error as error:
            self._tolerate(error, "the best checkpoint's average is not loaded")
        finally:
            self._finish()

    def _join(self, trainer: Trainer) -> None:
        callbacks = trainer.callback_handler.callbacks
        if sum(isinstance(callback, EMACallback) for callback in callbacks) > 1:
            raise InvalidArgument(
                "a trainer takes one EMACallback; for several averages, give it a mapping of "
                "track name to schedule"
            )
        args = trainer.args
        self._bind(trainer.model, Ranks(args.process_index == 0, args.world_size, args.device))
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            self._ranks = self._ranks.watched(self._timeout)
        joined = vars(trainer).setdefault("_ema_callbacks", [])
        if self not in joined:
            joined.append(self)
            self._wrap(trainer, "evaluation_loop", self._evaluation_loop)
            self._wrap(trainer, "save_model", functools.partial(self._save_model, args))

    def _wrap(self, trainer: Trainer, method: str, around: Callable[..., Any]) -> None:
        original = getattr(trainer, method)

        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            # The callback may since have been removed, or have gone on to another model.
            if self in trainer.callback_handler.callbacks and self._is_bound_to(trainer.model):
                self._model = trainer.model  # FSDP1's wrapper may have taken its place.
                return around(original, *arguments, **keywords)
            return original(*arguments, **keywords)

        setattr(trainer, method, wrapper)

    def _evaluation_loop(
        self, original: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> Any:
        return self._evaluating(expect_average=True)(original)(*arguments, **keywords)

    def _save_model(
        self,
        args: TrainingArguments,
        original: Callable[..., Any],
        /,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """``on_save`` comes after older checkpoints are deleted, and never after a SIGTERM."""
        folder = arguments[0] if arguments else keywords.get("output_dir")
        checkpoint = Path(folder) if keywords.get("_internal_call") and folder else None
        # The ranks meet before the first of them has spent minutes on writing the weights.
        comes_first = self._is_sharded
        if checkpoint and comes_first:
            self._save(checkpoint, args)
        result = original(*arguments, **keywords)
        if checkpoint is None:
            self._name_saved_weights()
        elif self._ranks.is_main and not comes_first:
            self._save(checkpoint, args)
        return result

    def _save(self, checkpoint: Path, args: TrainingArguments) -> None:
        self._push()  # A callback ahead of this one may save at the end of a step.
        path = checkpoint / FILE_NAME
        if args.should_save:
            path.unlink(missing_ok=True)  # An earlier run's must not pass for this one's.
        state = self._packed(self.state_dict, checkpoint) if self._is_sharded else self.state_dict()
        if state and args.should_save:
            save_whole(state, path)

    def _name_saved_weights(self) -> None:
        if (
            self._has_named_weights
            or not self._ranks.is_main
            or own_weights(self._swaps)
            or not (self._tracker or self._state)
        ):
            return
        self._has_named_weights = True
        logger.warning(
            'model "%s": save_model() wrote the training weights, and not the average%s. To save '
            "the average, call it inside use_average(), or call "
            "ema_sidecar.integrations.export.save_pretrained",
            self._name,
            "" if self._evaluate is False else " that the evaluations scored",
        )

    def _load(self, checkpoint: str | os.PathLike[str], otherwise: str) -> None:
        path = Path(checkpoint, FILE_NAME)

        def load() -> None:
            if self._has_share:
                state = torch.load(path, "cpu", weights_only=True, mmap=self._is_sharded)
                self.load_state_dict(self._unpacked(state, checkpoint))

        if self._ranks.share(path.exists):
            self._ranks.agree(load)
        else:
            self._warn(f"the checkpoint {checkpoint} has no average, {otherwise}")


def _restore_default_adapter(trainer: Trainer, checkpoint: Path) -> None:
    """Older trainers load only the adapters in subfolders, if there is one such as a teacher's."""
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return  # They restore the model from files of their own.
    if (checkpoint / _ADAPTER_FILE).exists() and any(checkpoint.glob(f"*/{_ADAPTER_FILE}")):
        model: Any = trainer.model
        model.load_adapter(str(checkpoint), "default", is_trainable=True)


def _trainer_variables() -> dict[str, Any]:
    """The variables of the trainer's methods that led to this event, innermost first.

    An event names neither the trainer nor the checkpoint that it resumes from. A guess from
    ``output_dir`` could pick up the average of another run.
    """
    variables: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and variables.get("self", caller) is caller:
            variables = {**frame.f_locals, **variables}
    if not variables:
        raise Error("EMACallback's events must come from a transformers.Trainer")
    return variables
