"""The keywords that every drop-in takes beside its original's."""

from typing import Any, Literal, TypedDict

import torch

from ema_sidecar import _arguments
from ema_sidecar._torch import _optimizers


class Options(TypedDict, total=False):
    """As for `ema_sidecar.Tracker`. Without a ``name``, the model goes when its owner does."""

    address: str | None
    name: str | None
    optimizer: _optimizers.Optimizers | None
    transport: Literal["auto", "cuda-ipc", "shm", "stream", "delta"]
    shadow_device: str | torch.device | None
    shadow_dtype: torch.dtype
    if_exists: Literal["error", "replace"]
    timeout: float | None


def checked(options: Options) -> dict[str, Any]:
    """Fills in the defaults. A mistake shows here, and not a training step later."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given: dict[str, Any] = dict(options)
    name, optimizer = given.get("name"), given.get("optimizer")
    choice = _arguments.choice
    shadow_dtype = given.get("shadow_dtype", torch.float32)
    _arguments.dtype_choice("shadow_dtype", shadow_dtype, torch.float32, torch.float64)
    return {
        "address": _arguments.optional_text("address", given.get("address")) or None,
        "name": None if name is None else _arguments.text("name", name),
        "optimizer": [] if optimizer is None else _optimizers.guards(optimizer),
        "transport": _arguments.transport(given.get("transport", "auto")),
        "shadow_device": _arguments.optional_device("shadow_device", given.get("shadow_device")),
        "shadow_dtype": shadow_dtype,
        "if_exists": choice("if_exists", given.get("if_exists", "error"), "error", "replace"),
        "timeout": _arguments.seconds("timeout", given.get("timeout", 30)),
    }
