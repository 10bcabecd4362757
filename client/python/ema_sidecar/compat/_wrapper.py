"""What the classes of ``ema_pytorch`` have in common."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ema_sidecar._errors import InvalidArgument
from ema_sidecar._schedules import Schedule
from ema_sidecar.compat._live import Rules, find
from ema_sidecar.compat._model_copy import ModelCopy
from ema_sidecar.compat._module import ModuleDropIn
from ema_sidecar.compat._options import Options


class Wrapper(ModuleDropIn):
    """A module around the model that is trained and the one that holds its average."""

    _CHILD = "ema_model"
    initted: Tensor
    step: Tensor
    move_ema_to_online_device: bool

    def __init__(
        self,
        model: nn.Module,
        include_online_model: bool,
        param_or_buffer_names_no_ema: Collection[str],
        ignore_names: Collection[str],
        ignore_startswith_names: Collection[str],
        options: Options,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidArgument(
                f"{type(self).__name__} takes a module, not a {type(model).__name__}: a pytree's "
                "average cannot be kept out of process by this class; give ema_sidecar.Tracker a "
                "dict of its tensors"
            )
        if isinstance(param_or_buffer_names_no_ema, str):
            raise AssertionError("param_or_buffer_names_no_ema must be a set or a list of names")
        super().__init__(options)
        self.online_model: Any = model if include_online_model else [model]
        self.param_or_buffer_names_no_ema = param_or_buffer_names_no_ema or set()
        self.ignore_names = ignore_names or set()
        self.ignore_startswith_names = ignore_startswith_names or set()
        self.register_buffer("initted", torch.tensor(False))
        self.register_buffer("step", torch.tensor(0))
        self._known_rules: dict[object, Rules] = {}

    @property
    def model(self) -> nn.Module:
        """The model that is trained."""
        online = self.online_model
        model: nn.Module = online[0] if isinstance(online, list) else online
        return model

    @property
    def ema_model(self) -> Any:
        """A module that holds the average. It is built when it is asked for."""
        return None if self._copy is None else self._copy.get()

    def eval(self) -> Any:
        """Puts `ema_model` alone in evaluation mode, and returns it."""
        return self.ema_model.eval()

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

    def _schedule(self) -> Schedule:
        raise NotImplementedError

    def _build(self, ema_model: nn.Module | None) -> ModelCopy:
        source = self.model if ema_model is None else ema_model
        self._copy = copy = ModelCopy(self._average, source, supplied=ema_model is not None)
        for parameter in copy.shell.parameters():
            parameter.detach_()
        floats = [m for m in copy.members.values() if _is_float(m.kind)]
        self.parameter_names = {member.path for member in floats if not member.is_buffer}
        self.buffer_names = {member.path for member in floats if member.is_buffer}
        self._known_rules = {}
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


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
