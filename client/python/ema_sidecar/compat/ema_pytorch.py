"""A drop-in for ``ema_pytorch.EMA``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ema_sidecar._errors import InvalidArgument
from ema_sidecar._schedules import InversePower, Schedule
from ema_sidecar.compat import _curves
from ema_sidecar.compat._live import Rules, find
from ema_sidecar.compat._model_copy import ModelCopy
from ema_sidecar.compat._module import ModuleDropIn
from ema_sidecar.compat._options import Options

__all__ = ["EMA"]


class EMA(ModuleDropIn):
    """Takes the original's arguments and the `Options`.

    The devices and dtypes of the two models may differ, whatever the flags for that say.
    """

    _CHILD = "ema_model"
    initted: Tensor
    step: Tensor

    def __init__(
        self,
        model: nn.Module,
        ema_model: nn.Module | Callable[[], nn.Module] | None = None,
        beta: float = 0.9999,
        update_after_step: int = 100,
        update_every: int = 10,
        inv_gamma: float = 1.0,
        power: float = 2 / 3,
        min_value: float = 0.0,
        param_or_buffer_names_no_ema: Collection[str] = frozenset(),
        ignore_names: Collection[str] = frozenset(),
        ignore_startswith_names: Collection[str] = frozenset(),
        include_online_model: bool = True,
        allow_different_devices: bool = False,
        use_foreach: bool = False,
        update_model_with_ema_every: int | None = None,
        update_model_with_ema_beta: float = 0.0,
        forward_method_names: tuple[str, ...] = (),
        move_ema_to_online_device: bool = False,
        coerce_dtype: bool = False,
        lazy_init_ema: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidArgument(
                f"EMA takes a module, not a {type(model).__name__}: a pytree's average cannot be "
                "kept out of process by this class; give ema_sidecar.Tracker a dict of its tensors"
            )
        if isinstance(param_or_buffer_names_no_ema, str):
            raise AssertionError("param_or_buffer_names_no_ema must be a set or a list of names")
        if lazy_init_ema and ema_model is not None:
            raise AssertionError("lazy_init_ema builds the ema_model, so none may be given")
        super().__init__(options)
        self.online_model: Any = model if include_online_model else [model]
        self.include_online_model = include_online_model
        self.beta = beta
        self.is_frozen = beta == 1
        self.update_after_step = update_after_step
        self.update_every = update_every
        self.inv_gamma = inv_gamma
        self.power = power
        self.min_value = min_value
        self.param_or_buffer_names_no_ema = param_or_buffer_names_no_ema or set()
        self.ignore_names = ignore_names or set()
        self.ignore_startswith_names = ignore_startswith_names or set()
        self.update_model_with_ema_every = update_model_with_ema_every
        self.update_model_with_ema_beta = update_model_with_ema_beta
        self.forward_method_names = forward_method_names
        self.allow_different_devices = allow_different_devices
        self.move_ema_to_online_device = move_ema_to_online_device
        self.coerce_dtype = coerce_dtype
        self.use_foreach = use_foreach
        self.register_buffer("initted", torch.tensor(False))
        self.register_buffer("step", torch.tensor(0))
        self._known_rules: dict[object, Rules] = {}
        if not lazy_init_ema:
            is_factory = ema_model is not None and not isinstance(ema_model, nn.Module)
            self.init_ema(ema_model() if is_factory else ema_model)  # type: ignore[arg-type, misc]

    @property
    def model(self) -> nn.Module:
        """The model that is trained."""
        model: nn.Module = self.online_model if self.include_online_model else self.online_model[0]
        return model

    @property
    def ema_model(self) -> Any:
        """A module that holds the average. It is built when it is asked for."""
        return None if self._copy is None else self._copy.get()

    def init_ema(self, ema_model: nn.Module | None = None) -> None:
        """Starts the average from `ema_model`, or else from the model's present weights."""
        source = self.model if ema_model is None else ema_model
        self._copy = copy = ModelCopy(self._average, source, supplied=ema_model is not None)
        for parameter in copy.shell.parameters():
            parameter.detach_()
        for name in self.forward_method_names:
            getattr(copy.shell, name)
            setattr(self, name, functools.partial(copy.call, name))
        floats = [m for m in copy.members.values() if _is_float(m.kind)]
        self.parameter_names = {member.path for member in floats if not member.is_buffer}
        self.buffer_names = {member.path for member in floats if member.is_buffer}
        self._known_rules = {}

    def add_to_optimizer_post_step_hook(self, optimizer: torch.optim.Optimizer) -> RemovableHandle:
        """Updates after each of the optimizer's steps, and lends its parameters."""
        self.attach(optimizer)
        return optimizer.register_step_post_hook(lambda *_: self.update())

    def eval(self) -> Any:
        """Puts `ema_model` alone in evaluation mode, and returns it."""
        return self.ema_model.eval()

    @torch.no_grad()
    def forward_eval(self, *args: Any, **kwargs: Any) -> Any:
        """Calls `ema_model` with no gradients. As in the original, its mode is not changed."""
        return self.ema_model(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.ema_model(*args, **kwargs)

    def restore_ema_model_device(self) -> None:
        """Has `ema_model` live on the device of this module's buffers."""
        self._built().move(self.initted.device)

    def get_params_iter(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Yields those of a model's parameters that are averaged."""
        return (pair for pair in model.named_parameters() if pair[0] in self.parameter_names)

    def get_buffers_iter(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Yields those of a model's buffers that are averaged."""
        return (pair for pair in model.named_buffers() if pair[0] in self.buffer_names)

    def inplace_copy(self, tgt: Tensor, src: Tensor) -> None:
        """Copies across devices and dtypes."""
        tgt.copy_(src)

    def inplace_lerp(self, tgt: Tensor, src: Tensor, weight: float) -> None:
        """Blends across devices and dtypes."""
        tgt.lerp_(src.to(tgt), weight)

    def copy_params_from_model_to_ema(self) -> None:
        """Sets the average of every float to the model's value, whatever the name filters."""
        self._built().amend(self._floats_of(self.model))

    def copy_params_from_ema_to_model(self) -> None:
        """Writes the average of every float into the model, whatever the name filters."""
        self._average.write(self._floats_of(self.model), self._built().read())

    def update_model_with_ema(self, decay: float | None = None) -> None:
        """Moves the model towards the average, and keeps the share `decay` of its weights."""
        decay = self.update_model_with_ema_beta if decay is None else decay
        if decay == 0:
            self.copy_params_from_ema_to_model()
        elif not self.is_frozen:
            self._blend(self.model, self._built().read(), decay)

    def get_current_decay(self) -> float:
        """Returns the decay of the present step."""
        k = int(self.step) - self.update_after_step - 1
        if k <= 0:
            return 0.0
        curve = _curves.inverse_power(k, self.inv_gamma, self.power)
        return min(max(curve, self.min_value), self.beta)

    def update(self) -> None:
        """Counts a step, and hands the weights to the daemon if an update is due."""
        before = int(self.step)
        self.step.add_(1)
        if not self.initted:
            if self._copy is None:
                self.init_ema()
            self._push(self.model, 0, copies_all=True)
            self.initted.fill_(True)
            return
        if before % self.update_every == 0:
            if before <= self.update_after_step:
                self._push(self.model, 0, copies_all=True)
                return
            if not self.is_frozen:
                self._push(self.model, self.get_current_decay())
        every = self.update_model_with_ema_every
        if every is not None and before % every == 0:
            self.update_model_with_ema()

    def update_moving_average(
        self, ma_model: nn.Module, current_model: nn.Module, current_decay: float | None = None
    ) -> None:
        """Moves the first model towards the second. The daemon does that for `ema_model`."""
        if self.is_frozen:
            return
        decay = self.get_current_decay() if current_decay is None else current_decay
        if ma_model is self._built().shell:
            self._push(current_model, decay)
        else:
            self._blend(ma_model, self._floats_of(current_model), decay)

    def _built(self) -> ModelCopy:
        if self._copy is None:
            raise AttributeError("with lazy_init_ema there is no average before the first update")
        return self._copy

    def _floats_of(self, model: nn.Module) -> dict[str, Tensor]:
        found = find(model, self._average.like, self._rules(copies_all=True).kept)
        return {key: entry.tensor for key, entry in found.items()}

    def _push(self, model: nn.Module, decay: float, *, copies_all: bool = False) -> None:
        copy = self._built()
        if self.move_ema_to_online_device:
            device = next(model.parameters()).device
            if device != next(iter(copy.members.values())).kind.device:
                copy.move(device)
        copy.update(model, decay, self._schedule, self._rules(copies_all), int(self.step))

    @torch.no_grad()
    def _blend(self, model: nn.Module, values: dict[str, Tensor], decay: float) -> None:
        rules, targets = self._rules(copies_all=False), self._floats_of(model)
        self._average.end_loans(list(targets.values()))
        for key, target in targets.items():
            if key in rules.copied:
                self.inplace_copy(target.data, values[key])
            elif key not in rules.kept:
                self.inplace_lerp(target.data, values[key], 1 - decay)

    def _rules(self, copies_all: bool) -> Rules:
        """The ignored names follow the weights during the warm-up, and stay from then on."""
        prefixes = tuple(self.ignore_startswith_names)
        filters = frozenset(self.ignore_names), frozenset(self.param_or_buffer_names_no_ema)
        if (known := self._known_rules.get((copies_all, prefixes, filters))) is not None:
            return known
        copied: set[str] = set()
        kept: set[str] = set()
        for key, member in self._built().members.items():
            if not _is_float(member.kind):
                kept.add(key)
            elif member.path in filters[0] or member.path.startswith(prefixes):
                (copied if copies_all else kept).add(key)
            elif member.path in filters[1]:
                copied.add(key)
        rules = Rules(frozenset(copied), frozenset(kept))
        return self._known_rules.setdefault((copies_all, prefixes, filters), rules)

    def _schedule(self) -> Schedule:
        curve = self.beta, self.inv_gamma, self.power, min(self.min_value, self.beta)
        return InversePower(*curve, start=max(self.update_after_step, 0), every=self.update_every)


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
