"""A model's twin with other tensors in it, for a framework to save."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ema_sidecar._torch._entries import unwrapped


def stand_in(model: nn.Module, replacements: Mapping[int, torch.Tensor]) -> nn.Module:
    """Copies the tree of modules, in evaluation mode and without its wrappers.

    `replacements` go by the id of the tensor that they replace, which keeps tied tensors tied. All
    other tensors share the model's memory. No constructor runs, so no random number is drawn.
    """
    return _Copier(replacements).module(model)


class _Copier:
    def __init__(self, replacements: Mapping[int, torch.Tensor]) -> None:
        self._replacements = replacements
        self._modules: dict[int, nn.Module] = {}
        self._parameters: dict[int, nn.Parameter] = {}
        self._configs: dict[int, Any] = {}

    def module(self, module: nn.Module) -> nn.Module:
        module = unwrapped(module)
        if id(module) in self._modules:
            return self._modules[id(module)]
        twin = self._modules[id(module)] = object.__new__(type(module))
        fields = vars(twin)
        fields.update(vars(module), training=False)
        # These lead back to the model itself.
        for key in ("forward", "_compiled_call_impl", "_orig_mod"):
            fields.pop(key, None)
        # Saving writes the dtype to the one and the mode to the other.
        for key in fields.keys() & {"config", "peft_config"}:
            fields[key] = copy.deepcopy(fields[key], self._configs)
        fields["_parameters"] = {
            key: None if old is None else self._parameter(old)
            for key, old in module._parameters.items()
        }
        fields["_buffers"] = {
            key: self._replacements.get(id(old), old) for key, old in module._buffers.items()
        }
        fields["_modules"] = {
            key: None if old is None else self.module(old) for key, old in module._modules.items()
        }
        return twin

    def _parameter(self, old: nn.Parameter) -> nn.Parameter:
        """A new object even for the same values, since ``to()`` changes a parameter in place."""
        value = self._replacements.get(id(old), old)
        if value is old and type(old) is not nn.Parameter:  # Such as a quantized one.
            return old
        return self._parameters.setdefault(id(value), nn.Parameter(value, old.requires_grad))
