"""A module that holds the average, and takes memory only while it is in use."""

from __future__ import annotations

import contextlib
import copy
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ema_sidecar import _native, _storage
from ema_sidecar._entries import Entry, Source, entries_of, members_of
from ema_sidecar._errors import Error
from ema_sidecar._schedules import Schedule
from ema_sidecar._values import can_average
from ema_sidecar.compat._average import Average, host_copy
from ema_sidecar.compat._live import Rules
from ema_sidecar.compat._naming import name_members
from ema_sidecar.compat._samples import Stamp


class Unreplicated(nn.Module):
    """Stands where ``DistributedDataParallel`` did, so that the copy's keys stay the same."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class Mode(nn.Module):
    """Has another module's mode, and none of its tensors. Lightning saves and restores modes."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = weakref.ref(module)

    @property
    def training(self) -> bool:
        module = self._module()
        return module is not None and module.training

    @training.setter
    def training(self, mode: bool) -> None:
        # Module's constructor sets it before there is a module.
        if "_module" in vars(self) and (module := self._module()) is not None:
            module.training = mode


@dataclass
class Member:
    """One of the copy's tensors."""

    path: str  # With the wrappers' attributes in it.
    is_buffer: bool
    # Two tensors with no elements in memory: one has the shape and strides, and one the dtype and
    # the device.
    layout: Tensor
    kind: Tensor

    @classmethod
    def of(cls, entry: Entry) -> Member:
        tensor = entry.tensor.detach()
        layout = torch.empty_like(tensor, device="meta")
        return cls(entry.key, entry.role == _native.Role.buffer, layout, tensor.new_empty(0))


def _without_values(model: nn.Module, entries: list[Entry]) -> nn.Module:
    memo: dict[int, Any] = {}
    for tensor in (entry.tensor for entry in entries):
        nothing = torch.empty(0, dtype=tensor.dtype, device="cpu")
        if type(tensor) is nn.Parameter:
            memo[id(tensor)] = nn.Parameter(nothing, tensor.requires_grad)
        elif type(tensor) is Tensor:
            memo[id(tensor)] = nothing
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            memo[id(module)] = Unreplicated(copy.deepcopy(module.module, memo))
    return copy.deepcopy(model, memo)


class ModelCopy:
    """Keeps a module and an `Average` alike. The keys are the unwrapped names of its tensors.

    The module's tensors are empty until `get`. At the next update they are refreshed if anything
    still refers to the module or to a part of it, and emptied again if not. Writes to them go to
    the average.
    """

    def __init__(
        self, average: Average, model: nn.Module, *, supplied: bool, saved_only: bool = False
    ) -> None:
        """
        Args:
            supplied: `model` is itself the copy, and its owner holds it.
            saved_only: Buffers that are not in the ``state_dict`` have no average.
        """
        entries = members_of(model)
        if saved_only:
            saved = {id(entry.tensor) for entry in entries_of(model)}
            entries = [entry for entry in entries if id(entry.tensor) in saved]
        tensors = {entry.name: entry.tensor for entry in entries}
        average.begin(tensors, name_members(model, tensors))
        self.average = average
        self.members = {entry.name: Member.of(entry) for entry in entries}
        # While the module is filled: how its tensors were, and its uses with no holder.
        self._stamps: dict[str, Stamp] | None = None
        self._uses_alone: list[int] | None = None
        self._has_advised = supplied
        self._modes: dict[str, Mode] = {}
        with torch.inference_mode(False):
            # Its tensors may be empty, so only flags and structure may be used without `get`.
            self.shell = model if supplied else _without_values(model, entries)
        if supplied:
            self._stamp()
        else:
            self._empty()

    def __getstate__(self) -> dict[str, Any]:
        self._take_writes()
        self._refresh()
        return self.__dict__ | {
            "_stamps": None if self._stamps is None else {},
            "_uses_alone": None,
            "_modes": {},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._stamps is not None:
            self._stamp()

    def get(self) -> nn.Module:
        if self._stamps is None:
            torch.compiler.disable(self._fill)()
            self._uses_alone = self._uses()
        return self.shell

    def modes(self) -> dict[str, Mode]:
        """One for each of its modules, by their names."""
        self._modes = self._modes or {name: Mode(m) for name, m in self.shell.named_modules()}
        return self._modes

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.get(), method)(*args, **kwargs)

    def adopt(self, module: nn.Module) -> None:
        """Takes `module` as the copy, such as the old one in a wrapper, and its values too."""
        self._take_writes()
        old = self._tensors()
        self.shell, self._uses_alone, self._modes = module, None, {}
        self.average.amend({k: t for k, t in self._tensors().items() if t is not old.get(k)})
        self._stamp()

    def read(self) -> dict[str, Tensor]:
        self._take_writes()
        return self.average.read()

    def amend(self, values: Mapping[str, Tensor]) -> None:
        self._take_writes()
        self.average.amend(values)
        self._refresh()

    def update(
        self,
        source: Source,
        decay: float,
        schedule: Callable[[], Schedule],
        rules: Rules,
        step: int | None = None,
    ) -> None:
        self._take_writes()
        self.average.update(source, decay, schedule, rules, step)
        self._refresh()

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        """As ``Module._apply``. The shadow stays where it is, and never gets narrower."""
        self._take_writes()
        if self._stamps is not None:
            self.shell._apply(function)
            self._stamp()
        else:
            for entry in members_of(self.shell):
                if entry.name not in self.members:
                    entry.tensor.data = function(entry.tensor.data)
        for member in self.members.values():
            member.kind = function(member.kind)
            self.average.widen(member.kind.dtype)

    def move(self, device: Any, dtype: torch.dtype | None = None) -> None:
        self.convert(lambda t: t.to(device=device, dtype=dtype if t.is_floating_point() else None))

    @contextlib.contextmanager
    def on_host(self, values: Mapping[str, Tensor] | None = None) -> Iterator[nn.Module]:
        """Yields the module around host tensors in the shadow's dtype, by default the average."""
        values = self.read() if values is None else values
        own = {key: (tensor, tensor.data) for key, tensor in self._tensors().items()}
        try:
            for key, (tensor, _) in own.items():
                tensor.data = values[key]
            yield self.shell
        finally:
            for tensor, data in own.values():
                tensor.data = data

    def load(self, state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """Returns the missing and the unexpected keys. On an error nothing has changed."""
        try:
            current = self.read()
        except Error:
            # A whole checkpoint needs nothing from a daemon that has died.
            if any(member.path not in state for member in self.members.values()):
                raise
            current = {k: torch.zeros_like(v, device="cpu") for k, v in self.average.like.items()}
        values = host_copy({key: _widened(value) for key, value in current.items()})
        del current
        try:
            with self.on_host(values):
                missing, unexpected = self.shell.load_state_dict(state, strict=False)
            self.average.load(values)
        finally:
            if self._stamps is not None:
                self._stamp()
        self._refresh()
        return missing, unexpected

    def _tensors(self) -> dict[str, Tensor]:
        return {e.name: e.tensor for e in members_of(self.shell) if e.name in self.members}

    def _stamp(self) -> None:
        self._stamps = {key: Stamp(tensor) for key, tensor in self._tensors().items()}

    def _take_writes(self) -> None:
        if (stamps := self._stamps) is not None:
            tensors = self._tensors().items()
            written = {k: t for k, t in tensors if k not in stamps or not stamps[k].fits(t)}
            self.average.amend(written)
            stamps.update((key, Stamp(tensor)) for key, tensor in written.items())

    def _uses(self) -> list[int]:
        """Counts the references to each part of the module, from Python and from PyTorch."""
        uses = [sys.getrefcount(module) for module in self.shell.modules()]
        tensor: Any
        for tensor in self._tensors().values():
            uses += sys.getrefcount(tensor), tensor._use_count(), _storage.users(tensor)
        return uses

    def _refresh(self) -> None:
        if self._stamps is None:
            return
        if self._uses() == self._uses_alone:
            self._empty()
            return
        self.average.write(self._tensors(), self.average.read())
        self._stamp()
        if not self._has_advised and not self.average.is_waiting:
            self._has_advised = True
            logging.getLogger("ema_sidecar").warning(
                'model "%s": something holds the averaged module, so each update waits for the '
                "daemon and refreshes it; to avoid that, ask for the module each time it is needed",
                self.average.name,
            )

    def _fill(self) -> None:
        values = self.average.read()
        with torch.inference_mode(False):
            tensors = {
                key: torch.empty_like(m.layout, dtype=m.kind.dtype, device=m.kind.device)
                for key, m in self.members.items()
            }
            self.average.write(tensors, values)
            for key, tensor in self._tensors().items():
                tensor.data = tensors[key]
            self._stamp()

    def _empty(self) -> None:
        with torch.inference_mode(False):
            for entry in members_of(self.shell):
                if entry.name in self.members:
                    if self._stamps is not None:
                        self.members[entry.name] = Member.of(entry)
                    entry.tensor.data = torch.empty(0, dtype=entry.tensor.dtype, device="cpu")
        self._stamps = None


def _widened(value: Tensor) -> Tensor:
    return value.float() if can_average(value) and value.itemsize < 4 else value
