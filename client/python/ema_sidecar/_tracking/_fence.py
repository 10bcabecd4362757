"""Calls a tracker's fence before an optimizer writes to the weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ema_sidecar._torch import _optimizers


def install(optimizer: _optimizers.Stepper, end_loan: Callable[[], None]) -> RemovableHandle:
    def fence() -> None:
        end_loan()
        _optimizers.follow_current_stream(optimizer)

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
        _: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        # A closure runs the forward and backward pass, which the loan should overlap.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": after_first_call(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], after_first_call(args[1]), *args[2:]), kwargs
        fence()
        return None

    return _optimizers.before_step(optimizer, torch.compiler.disable(before_step))
