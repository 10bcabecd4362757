"""The averaged module apart from its values: how it is made, and what it consists of."""

from __future__ import annotations

import copy
import operator
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ema_sidecar import _native
from ema_sidecar._torch._entries import Entry
from ema_sidecar.compat._core._tensors import is_integral, is_plain
from ema_sidecar.compat._core._views import Form


class Unreplicated(nn.Module):
    """Stands where ``DistributedDataParallel`` did, so that the copy's keys stay the same."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


@dataclass
class Member(Form):
    """One of the copy's tensors."""

    path: str  # With the wrappers' attributes in it.
    is_buffer: bool


def member_of(entry: Entry) -> Member:
    form = Form.of(entry.tensor)
    return Member(form.layout, form.kind, entry.key, entry.role == _native.Role.buffer)


def is_buffer(member: Member) -> bool:
    return member.is_buffer


def is_whole_number(member: Member) -> bool:
    return is_integral(member.kind)


def without_values(model: nn.Module, entries: list[Entry]) -> nn.Module:
    memo: dict[int, Any] = {}
    for tensor in (entry.tensor for entry in entries if is_plain(entry.tensor)):
        nothing = torch.empty(0, dtype=tensor.dtype, device="cpu")
        if type(tensor) is nn.Parameter:
            memo[id(tensor)] = nn.Parameter(nothing, tensor.requires_grad)
        elif type(tensor) is Tensor:
            memo[id(tensor)] = nothing
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            memo[id(module)] = Unreplicated(copy.deepcopy(module.module, memo))
    return copy.deepcopy(model, memo)


class Structure:
    """Tells in microseconds whether a module has gained or lost a part."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = [weakref.ref(module) for module in root.modules()]
        self.is_scripted = any(isinstance(m, torch.jit.ScriptModule) for m in root.modules())
        self._parts = self._now()

    def _now(self) -> tuple[list[object], list[int]]:
        modules = [m for ref in self._modules if (m := ref()) is not None and not self.is_scripted]
        children: list[object] = [
            weakref.ref(c) for m in modules for c in m._modules.values() if c is not None
        ]
        return children, [len(m._parameters) + len(m._buffers) for m in modules]

    def has_changed(self) -> bool:
        (children, sizes), (old, old_sizes) = self._now(), self._parts
        is_alike = sizes == old_sizes and len(children) == len(old)
        return not (is_alike and all(map(operator.is_, children, old)))
