"""Drop-ins for ``fme.core.ema``."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from ema_sidecar import _open_trackers
from ema_sidecar._errors import AverageWarning, InvalidArgument, logger
from ema_sidecar._importing import _checkpoint_files
from ema_sidecar._schedules import Constant, Ramp, Schedule
from ema_sidecar._torch import _loading
from ema_sidecar._torch._differences import differences
from ema_sidecar._torch._swap import Swap
from ema_sidecar.compat import _curves
from ema_sidecar.compat._core._averager import Averager
from ema_sidecar.compat._core._drop_in import DropIn
from ema_sidecar.compat._core._live import Incompatible, Rules
from ema_sidecar.compat._core._naming import Naming, name_members
from ema_sidecar.compat._core._parameter_list import put_back, set_aside, swapping
from ema_sidecar.compat._core._sharding import ungathered
from ema_sidecar.compat._core._tensors import is_plain, outline, overwrite
from ema_sidecar.compat._options import Options

__all__ = [
    "EMA_CHECKPOINT_KEY",
    "EMAConfig",
    "EMATracker",
    "HasNamedParameters",
    "load_ema_params_if_available",
]

EMA_CHECKPOINT_KEY = "ema"


class _Untracked(Incompatible, KeyError):
    """The original raises a ``KeyError``."""

    __str__ = Exception.__str__


class _Frozen(Incompatible, AssertionError):
    """The original's ``copy_to`` raises an ``AssertionError``."""


class HasNamedParameters(Protocol):
    """All that is asked of a model."""

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...

    def parameters(self) -> Iterator[nn.Parameter]: ...


@dataclass
class EMAConfig:
    """Builds an `EMATracker`.

    Attributes:
        resume_ema_ckpt_path: A training checkpoint, whose average and counter it starts from.
        trusted: Lets that checkpoint be fully unpickled, which can run any code.
    """

    decay: float = 0.9999
    faster_decay_at_start: bool = True
    resume_ema_ckpt_path: str | os.PathLike[str] | None = None
    trusted: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        # Older versions of fme take the path second.
        second: object = self.faster_decay_at_start
        if isinstance(second, str | os.PathLike | None) and self.resume_ema_ckpt_path is None:
            self.resume_ema_ckpt_path, self.faster_decay_at_start = second, True

    def build(self, model: HasNamedParameters, **options: Unpack[Options]) -> EMATracker:
        """Returns a tracker of the model, with the checkpoint's average if there is one."""
        ema = EMATracker(model, self.decay, self.faster_decay_at_start, **options)
        if (path := self.resume_ema_ckpt_path) is not None:
            checkpoint = _checkpoint_files.read(path, trusted=self.trusted)
            with _checkpoint_files.naming(path):
                if EMA_CHECKPOINT_KEY not in checkpoint:
                    raise InvalidArgument('it does not contain EMA state, under the key "ema"')
                ema.load_ema_state_for_finetuning(checkpoint[EMA_CHECKPOINT_KEY])
        return ema


@functools.lru_cache(maxsize=8)
def _as_typed(decay: float) -> float:
    """The shortest decimal that float32 rounds to `decay`: 0.9999, and not 0.99989998."""
    candidates = (float(f"{decay:.{digits}g}") for digits in range(1, 10))
    rounded = ((c, torch.tensor(c, dtype=torch.float32, device="cpu").item()) for c in candidates)
    return next((candidate for candidate, value in rounded if value == decay), decay)


class EMATracker(DropIn):
    """Averages the trainable parameters. Takes the original's arguments and the `Options`."""

    def __init__(
        self,
        model: HasNamedParameters,
        decay: float,
        faster_decay_at_start: bool = True,
        **options: Unpack[Options],
    ) -> None:
        _curves.check_decay(decay)
        self.decay = torch.tensor(decay, dtype=torch.float32, device="cpu")
        self.num_updates = torch.tensor(0, dtype=torch.int32, device="cpu")
        self._faster_decay_at_start = faster_decay_at_start
        self._like = {name: outline(p) for name, p in model.named_parameters()}
        self._stored_params: list[Tensor] = []
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        trainable = dict(zip(named, ungathered(named.values()), strict=True))
        naming = name_members(model, trainable) if isinstance(model, nn.Module) else Naming()
        self._average = Averager(options)
        self._average.begin(trainable, naming)

    def __call__(self, model: HasNamedParameters) -> None:
        """Hands the model's trainable parameters to the daemon."""
        weights, like = self._tracked(model), self._average.like
        rules = Rules(kept=frozenset(like.keys() - weights if len(weights) < len(like) else ()))
        step, decay = int(self.num_updates) + 1, _as_typed(float(self.decay))
        if self._faster_decay_at_start:
            decay = min(decay, _curves.ramp(step))
        self._average.update(weights, decay, self._schedule, rules, step)
        self.num_updates += 1

    def applied_params(self, model: HasNamedParameters) -> Swap:
        """A context that swaps the average in, and the training weights back whatever happens."""

        def swap_in(_: object) -> None:
            if len(self._average.swaps) > 1:
                raise RuntimeError("Cannot nest EMA contexts")
            self.copy_to(model)

        return swapping(self._average, model.parameters, swap_in)

    def copy_to(self, model: HasNamedParameters) -> None:
        """Writes the average into the model's trainable parameters."""
        targets = self._tracked(model)
        self._average.write(targets, self._average.peek(targets.keys()))

    def store(self, parameters: Iterable[Tensor]) -> None:
        """Keeps a copy of the parameters in host memory, for `restore`."""
        self._stored_params = set_aside(self._average.listed(parameters))

    def restore(self, parameters: Iterable[Tensor]) -> None:
        """Writes back what `store` kept, if anything."""
        if self._stored_params:
            put_back(self._average, self._stored_params, parameters)

    def get_state(self, include_params: bool = True) -> dict[str, Any]:
        """Returns a state that the original loads too, with its tensors on the host."""
        state = {
            "decay": self.decay.clone(),
            "num_updates": self.num_updates.clone(),
            "faster_decay_at_start": self._faster_decay_at_start,
            "module_name_to_ema_name": self._module_name_to_ema_name,
        }
        return state | {"ema_params": self._ema_params} if include_params else state

    def load_ema_state_for_finetuning(self, state: Mapping[str, Any]) -> None:
        """Takes a state's average and counter, and keeps its own decay."""
        if "ema_params" not in state:
            raise InvalidArgument(
                "the EMA state does not contain ema_params, as a whole training checkpoint does"
            )
        count = _counter(state)
        names = state["module_name_to_ema_name"]
        values = {name: state["ema_params"][short] for name, short in names.items()}
        expected = {n: t for n, t in self._like.items() if n in values or n in self._average.like}
        if problem := differences({n: v for n, v in values.items() if n in expected}, expected):
            raise Incompatible(problem)
        self._average.load(values)
        self.num_updates = count

    @classmethod
    def from_state(
        cls, state: Mapping[str, Any], model: HasNamedParameters, **options: Unpack[Options]
    ) -> EMATracker:
        """Goes on from what either class's `get_state` returned."""
        ema = cls(model, float(state["decay"]), state["faster_decay_at_start"], **options)
        if "ema_params" in state:
            ema.load_ema_state_for_finetuning(state)
        else:
            ema.num_updates = _counter(state)
            message = "the state has no ema_params, so the average starts from the model's weights"
            warnings.warn(message, AverageWarning, stacklevel=2)
        return ema

    @classmethod
    def copy_params_from_state(cls, state: Mapping[str, Any], model: HasNamedParameters) -> bool:
        """Writes a state's average into the model, if it has one, and says whether it has."""
        if "ema_params" not in state:
            return False
        parameters, names = dict(model.named_parameters()), state["module_name_to_ema_name"]
        if unknown := names.keys() - parameters.keys():
            raise Incompatible(
                f"{min(unknown)} has an average, but is not a parameter of the model"
            )
        _open_trackers.end_loans([parameters[name] for name in names if is_plain(parameters[name])])
        values = state["ema_params"]
        _loading.write_each(
            [(parameters[k], values[short]) for k, short in names.items()], overwrite
        )
        return True

    @property
    def _module_name_to_ema_name(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for name in self._average.like:
            short = name.replace(".", "")
            while short in names:
                short += "_"
            names[short] = name
        return {name: short for short, name in names.items()}

    @property
    def _ema_params(self) -> dict[str, Tensor]:
        values = self._average.read()
        return {short: values[name] for name, short in self._module_name_to_ema_name.items()}

    def _tracked(self, model: HasNamedParameters) -> dict[str, Tensor]:
        named = {n: p for n, p in model.named_parameters() if p.requires_grad}
        trainable = dict(zip(named, self._average.listed(named.values()), strict=True))
        if trainable.keys() == self._average.like.keys():
            return trainable
        missing = self._average.like.keys() - trainable.keys()
        lost = missing - dict(model.named_parameters()).keys()
        if new := trainable.keys() - self._average.like.keys():
            if lost:
                raise _Untracked(
                    f"the model has no parameter {min(lost)}; wrap or compile it before the "
                    "EMATracker is built, or pass the bare model"
                )
            raise _Untracked(f"parameter {min(new)} is trainable, but has no average")
        if frozen := missing - lost:
            raise _Frozen(
                f"Expected model parameter {min(frozen)} to require gradient, but it does not"
            )
        self._average.advice.of_lacking(lost)
        return trainable

    def _schedule(self) -> Schedule:
        decay = _as_typed(float(self.decay))
        return Ramp(decay) if self._faster_decay_at_start else Constant(decay)


def load_ema_params_if_available(
    checkpoint: Mapping[str, Any], model: HasNamedParameters, checkpoint_path: str
) -> bool:
    """As `EMATracker.copy_params_from_state`, for a whole checkpoint. It logs what it has done."""
    state = checkpoint.get(EMA_CHECKPOINT_KEY, {})
    if not EMATracker.copy_params_from_state(state, model):
        logger.info("%s does not contain EMA weights, so the model keeps its own", checkpoint_path)
        return False
    logger.info("Using EMA weights from %s, of %d updates", checkpoint_path, _counter(state))
    return True


def _counter(state: Mapping[str, Any]) -> Tensor:
    return torch.tensor(int(state["num_updates"]), dtype=torch.int32, device="cpu")
