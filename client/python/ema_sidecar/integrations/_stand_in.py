"""A model's twin with other tensors in it, for a framework to save."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ema_sidecar._torch._fsdp1 import Flattened
from ema_sidecar._torch._twin import twin_of


def stand_in(model: nn.Module, replacements: Mapping[object, torch.Tensor]) -> nn.Module:
    """Copies the tree of modules, in evaluation mode and without its wrappers.

    `replacements` go by the `Entry.identity` of the tensor that they replace, which keeps tied
    tensors tied. All other tensors share the model's memory.
    """
    parameters: dict[int, nn.Parameter] = {}

    def parameter(old: torch.Tensor | Flattened) -> torch.Tensor:
        """A new object even for the same values, since ``to()`` changes a parameter in place."""
        if isinstance(old, Flattened):
            value, old = replacements[old], old.owner
        elif (value := replacements.get(id(old), old)) is old and type(old) is not nn.Parameter:
            return old  # Such as a quantized one.
        return parameters.setdefault(id(value), nn.Parameter(value, old.requires_grad))

    twin = twin_of(model, parameter, lambda old: replacements.get(id(old), old))
    configs: dict[int, Any] = {}
    for fields in map(vars, twin.modules()):
        fields["training"] = False
        # Saving writes the dtype to the one and the mode to the other.
        for key in fields.keys() & {"config", "peft_config"}:
            fields[key] = copy.deepcopy(fields[key], configs)
        # transformers would gather a model that it has sharded itself, and wait for other ranks.
        if getattr(fields.get("config"), "distributed_config", None) is not None:
            del fields["config"].distributed_config
        for key in fields.keys() & {"_tp_size", "_device_mesh"}:
            fields[key] = None
    return twin
