"""The names under which the daemon serves a drop-in's tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from ema_sidecar._errors import Mismatch
from ema_sidecar._torch._entries import entries_of, members_of, parameters_for


@dataclass(frozen=True)
class Naming:
    # By the drop-in's own key for a tensor. A key that is not here is its own name.
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # The rest of the model's state_dict, which `load_into` then leaves alone.
    untracked: Sequence[str] = ()

    def of(self, key: str) -> Sequence[str]:
        return self.names.get(key, (key,))


def name_members(model: nn.Module, tensors: Mapping[str, Tensor]) -> Naming:
    """Gives each of `tensors`, which are the model's own, all the names that it has there."""
    known: dict[int, list[str]] = {}
    for entry in entries_of(model):
        known.setdefault(id(entry.tensor), []).append(entry.name)
    saved = {name for names in known.values() for name in names}
    for entry in members_of(model):
        known.setdefault(id(entry.tensor), [entry.name])
    # A tensor that a list holds twice has names the first time only.
    names = {key: known.pop(id(t)) for key, t in tensors.items() if id(t) in known}
    return Naming(names, sorted(saved - {name for some in names.values() for name in some}))


def name_list(model: nn.Module, tensors: Mapping[str, Tensor]) -> Naming:
    """The same for parameters that may be those of another instance, by their order and shapes."""
    if {id(t) for t in tensors.values()} <= {id(entry.tensor) for entry in members_of(model)}:
        return name_members(model, tensors)
    parameters = parameters_for(model, len(tensors))
    if parameters is None:
        raise Mismatch(
            f"there are {len(tensors)} parameters, but the model that should name them has "
            f"{len(list(model.parameters()))}"
        )
    for (key, tensor), entry in zip(tensors.items(), parameters, strict=True):
        if tensor.shape != entry.tensor.shape:
            raise Mismatch(
                f'parameter {key} has shape {list(tensor.shape)}, but "{entry.name}" in the model '
                f"that should name it has {list(entry.tensor.shape)}"
            )
    return name_members(model, {k: e.tensor for k, e in zip(tensors, parameters, strict=True)})
