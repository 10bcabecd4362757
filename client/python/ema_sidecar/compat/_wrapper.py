"""What the classes of ``ema_pytorch`` have in common."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ema_sidecar._schedules import Schedule
from ema_sidecar.compat._core._live import Rules, find
from ema_sidecar.compat._core._model_copy import ModelCopy
from ema_sidecar.compat._core._module import ModuleDropIn
from ema_sidecar.compat._core._shell import is_whole_number
from ema_sidecar.compat._options import Options


class Counting(nn.Module):
    """Counts its steps in buffers, which its ``state_dict`` has."""

    initted: Tensor
    step: Tensor

    def inplace_copy(self, tgt: Tensor, src: Tensor) -> None:
        """Copies across devices and dtypes."""
        tgt.copy_(src)

    def inplace_lerp(self, tgt: Tensor, src: Tensor, weight: float) -> None:
        """Blends across devices and dtypes."""
        tgt.lerp_(src.to(tgt), weight)

    def _register_counters(self) -> None:
        self.register_buffer("initted", torch.tensor(False))
        self.register_buffer("step", torch.tensor(0))

    def _count_step(self) -> int:
        """Returns the count before it."""
        before = int(self.step)
        self.step.add_(1)
        return before


def _rules_of(copy: ModelCopy, ema: Wrapper, copies_all: bool) -> Rules:
    """The ignored names follow the weights during the warm-up, and stay from then on."""
    copied: set[str] = set()
    kept: set[str] = set()
    prefixes = tuple(ema.ignore_startswith_names)
    for key, member in copy.members.items():
        if member.path not in ema.parameter_names and member.path not in ema.buffer_names:
            kept.add(key)
        elif member.path in ema.ignore_names or member.path.startswith(prefixes):
            (copied if copies_all else kept).add(key)
        elif member.path in ema.param_or_buffer_names_no_ema:
            copied.add(key)
    return Rules(frozenset(copied), frozenset(kept))


class Wrapper(Counting, ModuleDropIn):
    """A module around the model that is trained and the one that holds its average."""

    _CHILD = "ema_model"
    move_ema_to_online_device: bool
    _is_updating = False

    def __init__(
        self,
        model: nn.Module,
        include_online_model: bool,
        param_or_buffer_names_no_ema: Collection[str],
        ignore_names: Collection[str],
        ignore_startswith_names: Collection[str],
        options: Options,
    ) -> None:
        if isinstance(param_or_buffer_names_no_ema, str):
            raise AssertionError("param_or_buffer_names_no_ema must be a set or a list of names")
        super().__init__(options)
        self.online_model: Any = model if include_online_model else [model]
        self.param_or_buffer_names_no_ema = param_or_buffer_names_no_ema or set()
        self.ignore_names = ignore_names or set()
        self.ignore_startswith_names = ignore_startswith_names or set()
        self._register_counters()

    @property
    def model(self) -> nn.Module:
        """The model that is trained."""
        online = self.online_model
        model: nn.Module = online[0] if isinstance(online, list) else online
        return model

    @property
    def ema_model(self) -> Any:
        """A module that holds the average. Its values are fetched when they are used."""
        return None if self._copy is None else self._copy.get()

    def eval(self) -> Any:
        """Puts `ema_model` alone in evaluation mode, and returns it."""
        return self.ema_model.eval()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._built().fill()(*args, **kwargs)

    def restore_ema_model_device(self) -> None:
        """Has `ema_model` live on the device of this module's buffers."""
        self._built().move(self.initted.device)

    def get_params_iter(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Yields those of a model's parameters that are averaged."""
        return (pair for pair in model.named_parameters() if pair[0] in self.parameter_names)

    def get_buffers_iter(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Yields those of a model's buffers that are averaged."""
        return (pair for pair in model.named_buffers() if pair[0] in self.buffer_names)

    def copy_params_from_model_to_ema(self) -> None:
        """Sets the average of every float to the model's value, whatever the name filters."""
        if self._is_updating:
            self._push(self.model, 0, copies_all=True)
        else:
            self._built().settle()
            self._built().amend(self._floats_of(self.model))

    def copy_params_from_ema_to_model(self) -> None:
        """Writes the average of every float into the model, whatever the name filters."""
        values = self._built().read()
        self._average.write(self._floats_of(self.model), values)

    def _schedule(self) -> Schedule:
        raise NotImplementedError

    def _copy_in_update(self) -> None:
        """Goes through the method that a subclass may override, and counts as an update."""
        self._is_updating = True
        try:
            self.copy_params_from_model_to_ema()
        finally:
            self._is_updating = False

    def _blend_in_update(self, stock: object, decay: Callable[[], float], is_frozen: bool) -> None:
        """Calls `update_moving_average` if that is no longer `stock`, which only pushes."""
        method: Any = self.update_moving_average
        if getattr(method, "__func__", None) is not stock:
            method(self.ema_model, self.model)
        elif not is_frozen:
            self._push(self.model, decay())

    def _build(self, ema_model: nn.Module | None) -> ModelCopy:
        source = self.model if ema_model is None else ema_model
        self._copy = copy = ModelCopy(self._average, source, supplied=ema_model is not None)
        copy.freeze()
        floats = [member for member in copy.members.values() if not is_whole_number(member)]
        self.parameter_names = {member.path for member in floats if not member.is_buffer}
        self.buffer_names = {member.path for member in floats if member.is_buffer}
        return copy

    def _move(self, ma_model: nn.Module, current_model: nn.Module, decay: float) -> None:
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
        copy.settle()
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
        """A script may change the filters at any time."""
        names = frozenset(self.ignore_names), frozenset(self.param_or_buffer_names_no_ema)
        sizes = len(self.parameter_names), len(self.buffer_names)
        key = copies_all, names, tuple(self.ignore_startswith_names), sizes
        return self._built().rules(_rules_of, self, copies_all, key=key)
