"""The keywords of a tracker, checked and turned into the extension's."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ema_sidecar import _arguments, _native, _programs
from ema_sidecar._arguments import choice, dtype_name
from ema_sidecar._client import Client
from ema_sidecar._credentials import Credentials, native_credentials
from ema_sidecar._schedules import Schedule, by_track, to_native
from ema_sidecar._torch import _optimizers

DEFAULT_TIMEOUT = 30
_TRANSPORTS = "auto", "cuda-ipc", "shm", "stream", "delta"
_IF_EXISTS = "error", "resume", "replace", "replace_ended"


@dataclass(kw_only=True)
class Settings:
    """Takes them as `Tracker` does, and then has each in one spelling."""

    optimizer: Any = None
    address: Any = None
    transport: str = "auto"
    shadow_device: Any = None
    shadow_dtype: torch.dtype = torch.float32
    buffers: str = "average"
    frozen: str = "once"
    copy_names: Any = ()
    ignore_names: Any = ()
    if_exists: str = "error"
    on_error: str = "raise"
    timeout: Any = DEFAULT_TIMEOUT
    credentials: Credentials | None = None
    when_busy: str = "wait"
    # For drop-ins: the run starts from a loaded state, and never from the weights.
    await_state: bool = False
    # The model goes when its trainer does.
    transient: bool = False

    def __post_init__(self) -> None:
        self.optimizer = [] if self.optimizer is None else _optimizers.guards(self.optimizer)
        self.address = _arguments.optional_text("address", self.address)
        self.transport = choice("transport", self.transport, *_TRANSPORTS)
        self.shadow_device = _arguments.optional_device("shadow_device", self.shadow_device)
        _arguments.dtype_choice("shadow_dtype", self.shadow_dtype, torch.float32, torch.float64)
        self.buffers = choice("buffers", self.buffers, "average", "copy")
        self.frozen = choice("frozen", self.frozen, "once", "copy", "average", "ignore")
        self.copy_names = _arguments.globs("copy_names", self.copy_names)
        self.ignore_names = _arguments.globs("ignore_names", self.ignore_names)
        self.if_exists = choice("if_exists", self.if_exists, *_IF_EXISTS)
        self.on_error = choice("on_error", self.on_error, "raise", "continue")
        self.when_busy = choice("when_busy", self.when_busy, "wait", "skip")
        self.timeout = _arguments.seconds("timeout", self.timeout)

    def client(self) -> Client:
        return Client(self.address, self.timeout, credentials=self.credentials)

    def stores_frozen(self, name: str) -> bool:
        return self.frozen != "ignore" and not _native.matches_any(self.ignore_names, name)

    def to_native(self, inbox: _native.Inbox) -> _native.TrackerOptions:
        dtype, raises = dtype_name(self.shadow_dtype), self.on_error == "raise"
        options = _native.TrackerOptions(self.address, self.timeout, dtype, raises, inbox)
        options.set_credentials(native_credentials(self.credentials))
        options.transport = _native.Transport[self.transport.replace("-", "_")]
        options.shadow_device = self.shadow_device
        rules = _native.Rule[self.buffers], _native.Rule[self.frozen]
        options.rules = _native.RuleOptions(*rules, self.copy_names, self.ignore_names)
        options.if_exists = _native.IfExists[self.if_exists]
        options.when_busy = _native.WhenBusy[self.when_busy]
        options.await_state, options.transient = self.await_state, self.transient
        options.threads = torch.get_num_threads()
        options.daemon_program = _programs.daemon()
        return options


def unique_name() -> str:
    """For a model whose user has given it none. No seed has a say in it."""
    return f"ema-{uuid.uuid4().hex[:12]}"


def track_specs(schedule: Schedule | Mapping[str, Schedule]) -> list[_native.TrackSpec]:
    return [
        _native.TrackSpec(_arguments.text("a track's name", name), to_native(one))
        for name, one in by_track(schedule).items()
    ]
