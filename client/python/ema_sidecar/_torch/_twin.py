"""Copies a model's tree of modules as it was before any framework wrapped or sharded it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ema_sidecar._torch import _fsdp1, _fsdp2
from ema_sidecar._torch._wrappers import is_instance, unwrapped

_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper"


def twin_of(
    model: nn.Module,
    parameter: Callable[[Tensor | _fsdp1.Flattened], Tensor],
    buffer: Callable[[Tensor], Tensor],
) -> nn.Module:
    """Its tensors are what the functions give for the model's.

    No constructor runs, so no random number is drawn. Other attributes are the model's own.
    """
    flattened = _fsdp1.by_module(list(model.modules()))
    own = _fsdp2.own_parameters()
    twins: dict[nn.Module, nn.Module] = {}

    def copy(module: nn.Module) -> nn.Module:
        module = unwrapped(module)
        if is_instance(module, *_CHECKPOINTING):
            return copy(module.get_submodule("_checkpoint_wrapped_module"))
        if module in twins:
            return twins[module]
        # FSDP2 has put the module's class under one of its own.
        kind: Any = type(module).__bases__[-1] if _fsdp2.is_unit(module) else type(module)
        twins[module] = object.__new__(kind)
        fields, ranges = vars(twins[module]), flattened.get(module, {})
        fields.update(vars(module))
        # These lead back to the model itself.
        for key in ("forward", "_compiled_call_impl", "_orig_mod", *ranges):
            fields.pop(key, None)
        fields["_state_dict_pre_hooks"] = _fsdp2.without_its_hooks(module._state_dict_pre_hooks)
        others = {
            key: own.get(id(old), old)
            for key, old in module._parameters.items()
            if key not in (*ranges, "_flat_param")
        }
        fields["_parameters"] = {
            key: None if old is None else parameter(old) for key, old in (ranges | others).items()
        }
        fields["_buffers"] = {
            key: None if old is None else buffer(old) for key, old in module._buffers.items()
        }
        fields["_modules"] = {
            key: None if old is None else copy(old) for key, old in module._modules.items()
        }
        return twins[module]

    return copy(model)
