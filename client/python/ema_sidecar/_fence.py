"""Calls a tracker's fence before an optimizer writes to the weights."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

Optimizers: TypeAlias = Optimizer | Iterable[Optimizer | str] | str


def guards(optimizers: object) -> list[Optimizer | str]:
    """The innermost optimizers, since wrappers such as accelerate's run no hooks, or "manual"."""
    if isinstance(optimizers, str) and optimizers == "manual":
        return [optimizers]
    inner = getattr(optimizers, "optimizer", None)
    if inner is not None and inner is not optimizers and hasattr(inner, "param_groups"):
        return guards(inner)
    if isinstance(optimizers, Optimizer):
        return [optimizers]
    if isinstance(optimizers, Iterable) and not isinstance(optimizers, str | torch.Tensor):
        return [found for one in optimizers for found in guards(one)]
    raise TypeError(
        f'optimizer must be an optimizer, a list of them or "manual", not {optimizers!r:.80}'
    )


def install(optimizer: Optimizer, fence: Callable[[], None]) -> RemovableHandle:
    untraced_fence = torch.compiler.disable(fence)

    def after_first_call(closure: Callable[[], Any]) -> Callable[[], Any]:
        called = False

        def fenced_closure() -> Any:
            nonlocal called
            loss = closure()
            if not called:
                called = True
                untraced_fence()
            return loss

        return fenced_closure

    def before_step(
        _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        # A closure runs the forward and backward pass, which the loan should overlap.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": after_first_call(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], after_first_call(args[1]), *args[2:]), kwargs
        fence()
        return None

    return optimizer.register_step_pre_hook(torch.compiler.disable(before_step))
