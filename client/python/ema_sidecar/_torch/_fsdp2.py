"""Sees past the gathered parameters that a forward pass of FSDP2 can leave in a module.

The module's ``state_dict`` would drop them. If only some ranks did that, as by a look at the model,
those would then gather again, and wait for the others for good.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ema_sidecar._torch._wrappers import is_instance

_REGISTRY = "torch.distributed._composable_state"
_HOMES = "torch.distributed.fsdp", "torch.distributed._composable.fsdp"


def is_unit(module: nn.Module) -> bool:
    """Whether ``fully_shard`` was called on it."""
    return any(is_instance(module, home, "FSDPModule") for home in _HOMES)


def _gathered() -> Iterator[tuple[Any, Any]]:
    """Each parameter in the process that is gathered now, after its unit."""
    known = getattr(sys.modules.get(_REGISTRY), "_module_state_mapping", ())
    unit: Any
    for unit in filter(is_unit, list(known)):
        state = unit._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in (one for one in groups if one is not None and not one.is_sharded):
            yield from ((unit, parameter) for parameter in group.fsdp_params)


def _in_module(parameter: Any) -> Tensor:
    found: Tensor = getattr(parameter._module_info.module, parameter._module_info.param_name)
    return found


def own_parameters() -> dict[int, Tensor]:
    """By the id of each gathered parameter, the sharded one that it stands for."""
    return {id(_in_module(one)): one.sharded_param for _, one in _gathered()}


def drop_gathered(written: Iterable[Tensor]) -> None:
    """After a write to sharded parameters, or the next forward pass would use the old values."""
    if gathered := list(_gathered()):
        ids = set(map(id, written))
        for unit in {unit for unit, one in gathered if id(one.sharded_param) in ids}:
            unit.reshard()


def reshard(root: nn.Module) -> None:
    if own := own_parameters():
        drop_gathered(own[id(one)] for one in root.parameters() if id(one) in own)


def without_its_hooks(hooks: dict[int, Any]) -> dict[int, Any]:
    """Of those that run before a ``state_dict``."""
    return {k: h for k, h in hooks.items() if getattr(h, "__name__", "") != "to_sharded_hook"}
