"""The modules that frameworks put around a model, which are no part of its tensors' names."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping

from torch import nn

# Each wrapper's module, class, and the attribute that holds what it wraps.
FSDP1 = "torch.distributed.fsdp", "FullyShardedDataParallel", "_fsdp_wrapped_module"
_REPLICATING = (
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "module"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "module"),
)
_WRAPPERS = (
    *_REPLICATING,
    FSDP1,
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel.data_parallel", "DataParallel", "module"),
    ("ema_sidecar.compat._core._shell", "Unreplicated", "module"),
)


def imported(module: str, name: str) -> type | None:
    """Imports nothing: a class that was never imported has no instances."""
    return getattr(sys.modules.get(module), name, None)


def is_instance(value: object, module: str, name: str) -> bool:
    kind = imported(module, name)
    return kind is not None and isinstance(value, kind)


def is_replicated(source: object) -> bool:
    """Whether a wrapper keeps the same weights on other ranks."""
    modules = source.modules() if isinstance(source, nn.Module) else ()
    return any(is_instance(m, *kind[:2]) for m in modules for kind in _REPLICATING)


def unwrapped(module: nn.Module) -> nn.Module:
    inner = (inner for path, kind, inner in _WRAPPERS if is_instance(module, path, kind))
    return unwrapped(getattr(module, name)) if (name := next(inner, None)) else module


def wrappers_among(modules: Iterable[nn.Module]) -> dict[int, str]:
    """By each wrapper's id, the attribute that holds what it wraps."""
    wrapped = {}
    kinds = tuple(filter(None, (imported(*kind[:2]) for kind in _WRAPPERS)))
    for module in (module for module in modules if isinstance(module, kinds)):
        for path, kind, inner in _WRAPPERS:
            if is_instance(module, path, kind):
                wrapped[id(module)] = inner
    return wrapped


def unwrapped_name(root: nn.Module, key: str, wrapped: Mapping[int, str]) -> str:
    if not wrapped:
        return key
    module: nn.Module | None = root
    parts = []
    for part in key.split("."):
        if wrapped.get(id(module)) != part:
            parts.append(part)
        if module is not None:
            module = module._modules[part] if part in module._modules else None  # noqa: SIM401
    return ".".join(parts)
