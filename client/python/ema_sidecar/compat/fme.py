"""Drop-ins for ``fme.core.ema``."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Unpack

import torch
from torch import Tensor, nn

from ema_sidecar import _checkpoint_files
from ema_sidecar._differences import differences
from ema_sidecar._errors import AverageWarning, InvalidArgument
from ema_sidecar._schedules import Constant, Ramp, Schedule
from ema_sidecar.compat import _curves
from ema_sidecar.compat._average import Average, DropIn
from ema_sidecar.compat._live import Incompatible, Rules
from ema_sidecar.compat._naming import Naming, name_members
from ema_sidecar.compat._options import Options
from ema_sidecar.compat._parameter_list import put_back, set_aside

__all__ = ["EMAConfig", "EMATracker", "HasNamedParameters"]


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
    resume_ema_ckpt_path: str | os.PathLike[str] | None = None
    faster_decay_at_start: bool = field(default=True, kw_only=True)
    trusted: bool = field(default=False, kw_only=True)

    def build(self, model: HasNamedParameters, **options: Unpack[Options]) -> EMATracker:
        ema = EMATracker(model, self.decay, self.faster_decay_at_start, **options)
        if (path := self.resume_ema_ckpt_path) is not None:
            checkpoint = _checkpoint_files.read(path, trusted=self.trusted)
            with _checkpoint_files.naming(path):
                if "ema" not in checkpoint:
                    raise InvalidArgument('it does not contain EMA state, under the key "ema"')
                ema.load_ema_state_for_finetuning(checkpoint["ema"])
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
        self._like = {name: p.detach().to("meta") for name, p in model.named_parameters()}
        self._weights: dict[str, Tensor] = {}
        self._stored_params: list[Tensor] = []
        self._in_context = False
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        naming = name_members(model, trainable) if isinstance(model, nn.Module) else Naming()
        self._average = Average(options)
        self._average.begin(trainable, naming)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_weights": {}}

    def __call__(self, model: HasNamedParameters) -> None:
        """Hands the model's trainable parameters to the daemon."""
        self._weights.update(self._tracked(model))
        step, decay = int(self.num_updates) + 1, _as_typed(float(self.decay))
        if self._faster_decay_at_start:
            decay = min(decay, _curves.ramp(step))
        self._average.update(self._weights, decay, self._schedule, Rules(), step)
        self.num_updates += 1

    @contextlib.contextmanager
    def applied_params(self, model: HasNamedParameters) -> Iterator[None]:
        """Swaps the average in, and the training weights back even on an exception."""
        if self._in_context:
            raise RuntimeError("Cannot nest EMA contexts")
        trained = set_aside(model.parameters())
        self.copy_to(model)
        self._in_context = True
        try:
            yield
        finally:
            self._in_context = False
            put_back(self._average, trained, model.parameters())

    def copy_to(self, model: HasNamedParameters) -> None:
        """Writes the average into the model's trainable parameters."""
        self._average.write(self._tracked(model), self._average.read())

    def store(self, parameters: Iterable[Tensor]) -> None:
        """Keeps a copy of the parameters in host memory, for `restore`."""
        self._stored_params = set_aside(parameters)

    def restore(self, parameters: Iterable[Tensor]) -> None:
        """Writes back what `store` kept, if anything."""
        if self._stored_params:
            put_back(self._average, self._stored_params, parameters)

    def get_state(self) -> dict[str, Any]:
        """Returns a state that the original loads too, with its tensors on the host."""
        return {
            "decay": self.decay.clone(),
            "num_updates": self.num_updates.clone(),
            "faster_decay_at_start": self._faster_decay_at_start,
            "module_name_to_ema_name": self._module_name_to_ema_name,
            "ema_params": self._ema_params,
        }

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
        if problem := differences(values, expected):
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
        trainable: dict[str, Tensor] = {
            n: p for n, p in model.named_parameters() if p.requires_grad
        }
        if trainable.keys() != self._average.like.keys():
            name = min(trainable.keys() ^ self._average.like.keys())
            if lost := self._average.like.keys() - dict(model.named_parameters()).keys():
                raise Incompatible(
                    f"the model has no parameter {min(lost)}; wrap or compile it before the "
                    "EMATracker is built, or pass the bare model"
                )
            if name in trainable:
                raise Incompatible(f"parameter {name} is trainable, but has no average")
            raise Incompatible(
                f"Expected model parameter {name} to require gradient, but it does not"
            )
        return trainable

    def _schedule(self) -> Schedule:
        decay = _as_typed(float(self.decay))
        return Ramp(decay) if self._faster_decay_at_start else Constant(decay)


def _counter(state: Mapping[str, Any]) -> Tensor:
    return torch.tensor(int(state["num_updates"]), dtype=torch.int32, device="cpu")
