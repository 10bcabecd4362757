"""Weights that a hook computes before each forward pass, as pruning's are.

They are plain attributes, so after a pass with the average they would stay the average's, and
whatever reads them next, such as the next round of pruning, would see that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ema_sidecar._torch._entries import Source


@dataclass(frozen=True)
class Derived:
    module: nn.Module
    name: str
    compute: Callable[[], Tensor]
    found: object  # What the module had under that name.


def derived_in(source: Source) -> Iterator[Derived]:
    for module in source.modules() if isinstance(source, nn.Module) else ():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod):
                name, compute = hook._tensor_name, functools.partial(hook.apply_mask, module)
            elif isinstance(hook, WeightNorm):
                name, compute = hook.name, functools.partial(hook.compute_weight, module)
            elif isinstance(hook, SpectralNorm):
                name, compute = hook.name, functools.partial(hook.compute_weight, module, False)
            else:
                continue
            yield Derived(module, name, compute, vars(module).get(name))


def recompute(source: Source, earlier: list[Derived]) -> None:
    """Those that have been computed since `earlier`, now from the weights that the model has."""
    unused = {id(one.found) for one in earlier}
    for one in derived_in(source):
        if id(one.found) not in unused:
            setattr(one.module, one.name, one.compute().detach())
