"""Finds the optimizer that writes a model's weights, and hooks its step whatever its class."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import chain
from types import MethodType
from typing import Any, Protocol, TypeAlias

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ema_sidecar import _native
from ema_sidecar._torch._wrappers import is_instance


class Stepper(Protocol):
    """A PyTorch optimizer, or DeepSpeed's engine or optimizer, which are none."""

    def step(self) -> Any: ...


Optimizers: TypeAlias = Stepper | Iterable[Stepper | str] | str

# Where DeepSpeed's optimizers keep the model's parameters. Their param_groups have master copies.
_DEEPSPEED_GROUPS = "bit16_groups", "fp16_groups", "bf16_groups"


def guards(optimizers: object) -> list[Stepper | str]:
    """The optimizers whose steps write the weights, without wrappers that run no hooks."""
    if isinstance(optimizers, str) and _native.keyword(optimizers) == "manual":
        return ["manual"]
    given: Any = optimizers
    if is_deepspeeds(given):
        return [given]
    inner = getattr(optimizers, "optimizer", None)
    if inner is not optimizers and (is_deepspeeds(inner) or hasattr(inner, "param_groups")):
        return guards(inner)
    # A wrapper that steps by itself, such as ScheduleFreeWrapper, may be of any class.
    if hasattr(given, "param_groups") and callable(getattr(given, "step", None)):
        return [given]
    if isinstance(optimizers, Iterable) and not isinstance(optimizers, str | torch.Tensor):
        return [found for one in optimizers for found in guards(one)]
    raise TypeError(
        f'optimizer must be an optimizer, a list of them or "manual", not {optimizers!r:.80}'
    )


def innermost(optimizer: Any) -> Stepper:
    """The one whose step is not called when an overflow skips the update."""
    found: Stepper = optimizer.optimizer if is_deepspeeds(optimizer) else optimizer
    return found


def parameters_of(optimizer: Any) -> Iterable[torch.Tensor]:
    """The model's own parameters that it writes."""
    if is_deepspeeds(optimizer):
        groups = [group for name in _DEEPSPEED_GROUPS for group in getattr(optimizer, name, ())]
    elif _offloads(optimizer):
        groups = [optimizer.param_d2h_map, *(group["params"] for group in optimizer.d_param_groups)]
    else:
        groups = [group["params"] for group in optimizer.param_groups]
    return chain.from_iterable(groups)


def can_grow(optimizer: Stepper) -> bool:
    """Whether parameters can be added to its ``param_groups``."""
    return not is_deepspeeds(optimizer) and not _offloads(optimizer)


def follow_current_stream(optimizer: Any) -> None:
    """Has a stream of the optimizer's own, on which it writes weights, wait for the current one."""
    if _offloads(optimizer):
        optimizer.stream.wait_stream(getattr(torch, optimizer.device).current_stream())


def before_step(optimizer: Any, hook: Callable[..., Any]) -> RemovableHandle:
    """As ``Optimizer.register_step_pre_hook``."""
    return Optimizer.register_step_pre_hook(_with_hooks(optimizer), hook)


def after_step(optimizer: Any, hook: Callable[..., Any]) -> RemovableHandle:
    """As ``Optimizer.register_step_post_hook``."""
    return Optimizer.register_step_post_hook(_with_hooks(optimizer), hook)


def is_deepspeeds(optimizer: object) -> bool:
    return is_instance(optimizer, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")


def _offloads(optimizer: object) -> bool:
    return is_instance(optimizer, "torchao.optim", "CPUOffloadOptimizer")


def _with_hooks(optimizer: Any) -> Any:
    """Gives the hooks of `Optimizer` to an object that ``Optimizer.__init__`` has not seen."""
    if hasattr(optimizer, "_optimizer_step_pre_hooks"):
        return optimizer
    optimizer._optimizer_step_pre_hooks = OrderedDict()
    optimizer._optimizer_step_post_hooks = OrderedDict()
    step = optimizer.step

    @functools.wraps(step)
    def hooked_step(*args: Any, **kwargs: Any) -> Any:
        for hook in list(optimizer._optimizer_step_pre_hooks.values()):
            args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
        result = step(*args[1:], **kwargs)
        for hook in list(optimizer._optimizer_step_post_hooks.values()):
            hook(optimizer, args, kwargs)
        return result

    # A learning-rate scheduler that is made later expects a bound method.
    optimizer.step = MethodType(hooked_step, optimizer)
    return optimizer
