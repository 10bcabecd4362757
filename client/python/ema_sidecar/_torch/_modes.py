"""Follows optimizers, such as schedule-free ones, whose ``train()`` and ``eval()`` write weights.

Such a write must not disturb a loan. And while the model holds its average, it is meant for the
training weights. The methods are wrapped in their class, since Lightning calls them on an object of
its own.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ema_sidecar import _open_trackers

# For each swap that is under way, oldest first: what runs a call on the weights that it took out.
swaps: list[Callable[[Callable[[], object]], None]] = []
# How many changes of mode there have been.
switches = 0
_wrappers: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


def watch(optimizers: Iterable[object] = ()) -> None:
    """Wraps the methods of each optimizer class that has them, and of these objects' classes."""
    # The wrappers of schedulefree are no subclasses of Optimizer.
    known = filter(
        inspect.isclass, getattr(sys.modules.get("schedulefree"), "__dict__", {}).values()
    )
    given = (kind for one in optimizers for kind in type(one).__mro__)
    for kind in *_subclasses(Optimizer), *known, *given:
        # accelerate's optimizer has both for every optimizer, and only passes them on.
        if kind is nn.Module or kind.__module__ == "accelerate.optimizer":
            continue
        for method, training in ("train", True), ("eval", False):
            original = vars(kind).get(method)
            if inspect.isfunction(original) and original not in _wrappers:
                _wrappers.add(wrapper := _wrapped(original, training))
                setattr(kind, method, wrapper)


def _subclasses(kind: type) -> Iterator[type]:
    child: type
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _is_in_mode(optimizer: Any, training: bool) -> bool:
    """False where that cannot be told. Frameworks call ``train()`` before every batch."""
    own = getattr(optimizer, "train_mode", None)
    return all(group.get("train_mode", own) is training for group in optimizer.param_groups)


def _wrapped(original: Callable[..., Any], training: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def switch(optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        global switches
        if _is_in_mode(optimizer, training):
            return original(optimizer, *arguments, **keywords)
        switches += 1
        _open_trackers.end_every_loan()
        results = []

        def call() -> None:
            results.append(original(optimizer, *arguments, **keywords))

        nested: Callable[[], object] = call
        for outside in swaps:
            nested = functools.partial(outside, nested)
        nested()
        return results[0]

    return switch
