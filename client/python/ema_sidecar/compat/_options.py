"""The keywords that every drop-in takes beside its original's."""

from typing import Any, Literal, TypedDict

import torch

from ema_sidecar import _arguments
from ema_sidecar._torch import _optimizers
from ema_sidecar._tracking._settings import Settings


class Options(TypedDict, total=False):
    """As for `ema_sidecar.Tracker`. Without a ``name``, the model goes when its owner does."""

    address: str | None
    name: str | None
    optimizer: _optimizers.Optimizers | None
    transport: Literal["auto", "cuda-ipc", "shm", "stream", "delta"]
    shadow_device: str | torch.device | None
    shadow_dtype: torch.dtype
    if_exists: Literal["error", "replace", "replace_ended"]
    timeout: float | None
    when_busy: Literal["wait", "skip"]


def checked(options: Options) -> tuple[str | None, Settings]:
    """Returns the name, and the rest. A mistake shows here, and not a training step later."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given: dict[str, Any] = dict(options)
    if (name := given.pop("name", None)) is not None:
        _arguments.text("name", name)
    if_exists = given.get("if_exists", "error")
    _arguments.choice("if_exists", if_exists, "error", "replace", "replace_ended")
    return name, Settings(**given, await_state=True, transient=name is None)
