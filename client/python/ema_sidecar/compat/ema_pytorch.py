"""Drop-ins for the classes of ``ema_pytorch``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from typing_extensions import Unpack

from ema_sidecar.compat._curves import WarmUp
from ema_sidecar.compat._karras import KarrasEMA, PostHocEMA
from ema_sidecar.compat._options import Options
from ema_sidecar.compat._pytree import EMAPytree, EMATensor
from ema_sidecar.compat._routes import Routes, routes_of
from ema_sidecar.compat._wrapper import Wrapper

__all__ = ["EMA", "EMAModuleWrapper", "EMAPytree", "EMATensor", "KarrasEMA", "PostHocEMA"]


class EMA(WarmUp, Wrapper):
    """Takes the original's arguments and the `Options`.

    The devices and dtypes of the two models may differ, whatever the flags for that say. Of
    anything but a module, it makes an `EMAPytree`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Copying and unpickling give no arguments.
        if not args and "model" in kwargs:
            args = (kwargs.pop("model"),)
        if args and not isinstance(args[0], nn.Module):
            return EMAPytree(*args, **kwargs)
        return super().__new__(cls)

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
        if lazy_init_ema and ema_model is not None:
            raise AssertionError("lazy_init_ema builds the ema_model, so none may be given")
        filters = param_or_buffer_names_no_ema, ignore_names, ignore_startswith_names
        super().__init__(model, include_online_model, *filters, options)
        self.include_online_model = include_online_model
        self._set_curve(beta, update_after_step, update_every, inv_gamma, power, min_value)
        self.update_model_with_ema_every = update_model_with_ema_every
        self.update_model_with_ema_beta = update_model_with_ema_beta
        self.forward_method_names = forward_method_names
        self.allow_different_devices = allow_different_devices
        self.move_ema_to_online_device = move_ema_to_online_device
        self.coerce_dtype = coerce_dtype
        self.use_foreach = use_foreach
        if not lazy_init_ema:
            is_factory = ema_model is not None and not isinstance(ema_model, nn.Module)
            self.init_ema(ema_model() if is_factory else ema_model)  # type: ignore[arg-type, misc]

    def init_ema(self, ema_model: nn.Module | None = None) -> None:
        """Starts the average from `ema_model`, or else from the model's present weights."""
        copy = self._build(ema_model)
        for name in self.forward_method_names:
            getattr(copy.shell, name)
            setattr(self, name, functools.partial(copy.call, name))

    def add_to_optimizer_post_step_hook(self, optimizer: torch.optim.Optimizer) -> RemovableHandle:
        """Updates after each of the optimizer's steps, and lends its parameters."""
        self.attach(optimizer)
        return optimizer.register_step_post_hook(lambda *_: self.update())

    @torch.no_grad()
    def forward_eval(self, *args: Any, **kwargs: Any) -> Any:
        """Calls `ema_model` with no gradients. As in the original, its mode is not changed."""
        return self._built().fill()(*args, **kwargs)

    def update_model_with_ema(self, decay: float | None = None) -> None:
        """Moves the model towards the average, and keeps the share `decay` of its weights."""
        decay = self.update_model_with_ema_beta if decay is None else decay
        if decay == 0:
            self.copy_params_from_ema_to_model()
        elif not self.is_frozen:
            self._blend(self.model, self._built().read(), decay)

    def update(self) -> None:
        """Counts a step, and hands the weights to the daemon if an update is due."""
        before = self._count_step()
        if not self.initted:
            if self._copy is None:
                self.init_ema()
            self._copy_in_update()
            self.initted.fill_(True)
            return
        if before % self.update_every == 0:
            if before <= self.update_after_step:
                self._copy_in_update()
                return
            self._blend_in_update(EMA.update_moving_average, self.get_current_decay, self.is_frozen)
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
        self._move(ma_model, current_model, decay)


class EMAModuleWrapper(nn.Module):
    """Gives layers of the model the outputs of layers of its average, as keywords.

    Takes the original's arguments. The `Options` are among ``ema_kwargs``.
    """

    def __init__(
        self,
        model: nn.Module,
        ema: EMA | None = None,
        ema_module_kwargs: Routes | None = None,
        default_ema_kwarg: str = "ema_output",
        forward_online_during_train: bool = True,
        **ema_kwargs: Any,
    ) -> None:
        super().__init__()
        self.ema = EMA(model, **ema_kwargs) if ema is None else ema
        self.ema_module_kwargs = ema_module_kwargs
        self.default_ema_kwarg = default_ema_kwarg
        self.forward_online_during_train = forward_online_during_train
        self._hook_handles: list[RemovableHandle] = []
        self._captured_ema_outputs: dict[str, Any] = {}
        self.register_ema_module_hooks()

    @property
    def model(self) -> nn.Module:
        """The model that is trained."""
        return self.ema.model

    @property
    def ema_model(self) -> Any:
        """A module that holds the average."""
        return self.ema.ema_model

    def update(self) -> None:
        """As `EMA.update`."""
        self.ema.update()

    def update_model_with_ema(self, decay: float | None = None) -> None:
        """As `EMA.update_model_with_ema`."""
        self.ema.update_model_with_ema(decay)

    def eval(self) -> Any:
        """Puts `ema_model` alone in evaluation mode, and returns it."""
        return self.ema.eval()

    def forward_eval(self, *args: Any, **kwargs: Any) -> Any:
        """As `EMA.forward_eval`."""
        return self.ema.forward_eval(*args, **kwargs)

    def remove_ema_module_hooks(self) -> None:
        """Stops passing outputs on."""
        while self._hook_handles:
            self._hook_handles.pop().remove()

    def register_ema_module_hooks(self) -> None:
        """Connects the two models as `ema_module_kwargs` says, once there is an average."""
        self.remove_ema_module_hooks()
        if self.ema_module_kwargs is not None and self.ema_model is not None:
            for route in routes_of(self.model, self.ema_module_kwargs, self.default_ema_kwarg):
                outputs = self._captured_ema_outputs
                self._hook_handles += route.connect(self.ema_model, self.model, outputs)

    def forward_online(
        self,
        *args: Any,
        only_online: bool = False,
        only_ema: bool = False,
        ema_args: Any = None,
        ema_kwargs: dict[str, Any] | None = None,
        auto_normalize_ema_args: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Runs the average with no gradients, and then the model with its outputs.

        Args:
            ema_args: The average's inputs, if they are not the model's: a tuple, a dict of
                keywords, or one input.
        """
        if only_online and only_ema:
            raise AssertionError("cannot set both only_online and only_ema")
        if (only_online or only_ema) and not (ema_args is None and ema_kwargs is None):
            raise AssertionError("cannot pass ema_args or ema_kwargs with only_online or only_ema")
        if only_ema:
            return self.ema(*args, **kwargs)
        self._captured_ema_outputs.clear()
        if not only_online:
            if auto_normalize_ema_args and isinstance(ema_args, dict):
                ema_args, ema_kwargs = (), ema_args | (ema_kwargs or {})
            elif auto_normalize_ema_args and not isinstance(ema_args, tuple | None):
                ema_args = (ema_args,)
            self._teach(
                args if ema_args is None else ema_args, kwargs if ema_kwargs is None else ema_kwargs
            )
        try:
            return self.model(*args, **kwargs)
        finally:
            self._captured_ema_outputs.clear()

    def forward(
        self,
        *args: Any,
        forward_online: bool | None = None,
        only_online: bool = False,
        only_ema: bool = False,
        ema_args: Any = None,
        ema_kwargs: dict[str, Any] | None = None,
        auto_normalize_ema_args: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Is `forward_online` while a connected model trains, and otherwise calls the average."""
        if forward_online is None:
            is_taught = self.ema_module_kwargs is not None and self.forward_online_during_train
            forward_online = is_taught and self.model.training
        if not (forward_online or only_online or only_ema):
            return self.ema(*args, **kwargs)
        kwargs |= {"ema_args": ema_args, "ema_kwargs": ema_kwargs}
        kwargs |= {"auto_normalize_ema_args": auto_normalize_ema_args}
        return self.forward_online(*args, only_online=only_online, only_ema=only_ema, **kwargs)

    @torch.no_grad()
    def _teach(self, args: Any, kwargs: dict[str, Any]) -> None:
        if self.ema_model is None:
            raise AssertionError("with lazy_init_ema there is no average before the first update")
        mode = self.ema_model.training
        self.ema_model.eval()
        try:
            self.ema(*args, **kwargs)
        finally:
            self.ema_model.train(mode)
