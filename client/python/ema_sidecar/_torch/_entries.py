"""A model's tensors, under the ``state_dict`` names of the model without its wrappers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import nn
from torch._C import DispatchKey
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from ema_sidecar import _native
from ema_sidecar._arguments import dtype_name
from ema_sidecar._errors import InvalidArgument, Mismatch
from ema_sidecar._torch import _fsdp1, _fsdp2
from ema_sidecar._torch._releases import DTENSOR_MODULE
from ema_sidecar._torch._twin import twin_of
from ema_sidecar._torch._wrappers import is_instance, unwrapped_name, wrappers_among

Source: TypeAlias = nn.Module | Mapping[str, torch.Tensor]

_PLAIN = torch.Tensor, nn.Parameter


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    key: str  # In the source's own state_dict.
    tensor: torch.Tensor
    role: _native.Role
    # The mapping that holds the tensor and its key there. None if state_dict() computed it.
    place: tuple[Mapping[str, Any], str] | None
    # Of a sharded tensor: the model's own, of which `tensor` is this rank's part; where that lies,
    # unless it is all of it; or else what is wrong with its layout.
    owner: torch.Tensor | None = None
    part: _native.Part | None = None
    problem: str = ""
    # The model's own tensor, if that is a subclass which keeps its values in `tensor`.
    wrapper: torch.Tensor | None = None
    # Which of FSDP1's parameters it is. Until its part is found, `tensor` is that one's owner.
    flattened: _fsdp1.Flattened | None = None

    @property
    def original(self) -> torch.Tensor:
        """The tensor as the model and its optimizer have it."""
        return next(one for one in (self.owner, self.wrapper, self.tensor) if one is not None)

    @property
    def identity(self) -> object:
        """The same for the names of a tied tensor."""
        return self.flattened or id(self.original)

    @property
    def whole(self) -> torch.Tensor:
        """`tensor`, or if that is a part, a tensor of the whole one's shape with no values."""
        if self.part is None:
            return self.tensor
        return torch.empty(tuple(self.part[0]), dtype=self.tensor.dtype, device="meta")

    @property
    def spec(self) -> _native.Spec:
        return spec_of(self.name, self.tensor, self.part)


def spec_of(name: str, tensor: torch.Tensor, part: _native.Part | None = None) -> _native.Spec:
    shape = () if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)
    dtype = tensor.dtype
    return name, dtype_name(dtype), dtype.itemsize, shape, part


def is_dtensor(tensor: object) -> bool:
    return type(tensor) not in _PLAIN and is_instance(tensor, DTENSOR_MODULE, "DTensor")


def is_partitioned(tensor: object) -> bool:
    """Whether it is a parameter of DeepSpeed's ZeRO-3."""
    return hasattr(tensor, "ds_id")


def is_sharded(tensor: object) -> bool:
    return is_dtensor(tensor) or is_partitioned(tensor) or _fsdp1.is_flattened(tensor)


def has_shards(root: nn.Module) -> bool:
    modules = list(root.modules())
    return (
        any(map(_fsdp2.is_unit, modules))
        or any(map(is_sharded, root.parameters()))
        or bool(_fsdp1.wrappers_of(modules))
    )


def entries_of(source: Source) -> list[Entry]:
    if isinstance(source, nn.Module):
        return _module_entries(source)
    if not isinstance(source, Mapping):
        raise TypeError(
            f"expected a module or a mapping of name to tensor, not {type(source).__name__}; "
            "pass the model itself, or dict(model.named_parameters())"
        )
    entries = []
    for name, tensor in source.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"expected names and tensors, but {name!r} maps to {type(tensor).__name__}"
            )
        entries.append(Entry(name, name, tensor, _parameter_role(tensor), (source, name)))
    return entries


def plain_tensors(source: Source) -> dict[str, torch.Tensor] | None:
    """The tensors of `entries_of` by name, if each is no more than its own readable memory."""
    if not isinstance(source, nn.Module):
        is_named = isinstance(source, Mapping) and all(isinstance(name, str) for name in source)
        return dict(source) if is_named and are_plain(source.values()) else None
    modules = list(source.modules())
    containers = (held for module in modules for held in (module._parameters, module._buffers))
    members = [tensor for held in containers for _, tensor in held.items() if tensor is not None]
    if _fsdp2.own_parameters() or not are_plain(members) or _fsdp1.wrappers_of(modules):
        return None
    state, wrapped = source.state_dict(keep_vars=True), wrappers_among(modules)
    if not set(map(id, members)).issuperset(map(id, state.values())):
        return None
    named = {unwrapped_name(source, k, wrapped): v for k, v in state.items()} if wrapped else state
    return named if len(named) == len(state) else None


def are_plain(tensors: Iterable[torch.Tensor]) -> bool:
    return all(
        type(tensor) in _PLAIN and not is_partitioned(tensor) and not why_unreadable(tensor)
        for tensor in tensors
    )


def _parameter_role(tensor: torch.Tensor) -> _native.Role:
    if tensor.requires_grad:
        return _native.Role.trainable
    # A plain tensor, as from state_dict(), needs no gradient and may still be trained.
    return _native.Role.frozen if isinstance(tensor, nn.Parameter) else _native.Role.plain


def _unit_vectors(module: nn.Module) -> set[str]:
    """The buffers of spectral norm, whose average would not have length 1."""
    if isinstance(module, _SpectralNorm):
        return {"_u", "_v"}
    hooks = (hook for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm))
    return {hook.name + suffix for hook in hooks for suffix in ("_u", "_v")}


def _module_entries(root: nn.Module) -> list[Entry]:
    known: dict[int, tuple[_native.Role, tuple[Mapping[str, Any], str]]] = {}
    modules, own = list(root.modules()), _fsdp2.own_parameters()
    is_gathered = False
    for module in modules:
        exact = _unit_vectors(module) if module._buffers else ()
        for key, buffer in module._buffers.items():
            role = _native.Role.exact_buffer if key in exact else _native.Role.buffer
            known[id(buffer)] = role, (module._buffers, key)
        for key, parameter in module._parameters.items():
            if parameter is not None:
                is_gathered |= id(parameter) in own
                tensor = own.get(id(parameter), parameter)
                known[id(tensor)] = _parameter_role(tensor), (module._parameters, key)

    bare, wrapped = root, wrappers_among(modules)
    stand_ins: dict[_fsdp1.Flattened, torch.Tensor] = {}
    if is_gathered or _fsdp1.wrappers_of(modules):

        def stand_in(old: torch.Tensor | _fsdp1.Flattened) -> torch.Tensor:
            if isinstance(old, torch.Tensor):
                return old
            return stand_ins.setdefault(old, torch.empty(old.shape, device="meta"))

        bare, wrapped = twin_of(root, stand_in, lambda old: old), {}
    flattened = {id(tensor): one for one, tensor in stand_ins.items()}
    entries = []
    for key, tensor in _state_of(bare).items():
        if one := flattened.get(id(tensor)):
            role = _parameter_role(one.owner)
            entries.append(Entry(key, key, one.owner, role, None, flattened=one))
        # Extra state, such as a dict of settings, has no average.
        elif isinstance(tensor, torch.Tensor):
            role, place = known.get(id(tensor), (_native.Role.buffer, None))
            entries.append(Entry(unwrapped_name(root, key, wrapped), key, tensor, role, place))
    return entries


def _state_of(root: nn.Module) -> dict[str, Any]:
    try:
        return root.state_dict(keep_vars=True)
    except NotImplementedError as error:
        if "2D state_dict" not in str(error):
            raise
        raise InvalidArgument(
            "the model cannot be tracked: FSDP2 on a mesh of two dimensions needs torch 2.5"
        ) from error


def members_of(root: nn.Module) -> list[Entry]:
    """Each parameter and buffer once, whether or not ``state_dict`` has it."""
    wrapped = wrappers_among(root.modules())
    _fsdp2.reshard(root)
    found: dict[int, Entry] = {}
    for path, module in root.named_modules():
        for container in (module._parameters, module._buffers):
            for leaf, tensor in container.items():
                if tensor is None or id(tensor) in found:
                    continue
                key = f"{path}.{leaf}" if path else leaf
                is_buffer = container is module._buffers
                role = _native.Role.buffer if is_buffer else _parameter_role(tensor)
                name = unwrapped_name(root, key, wrapped)
                found[id(tensor)] = Entry(name, key, tensor, role, (container, leaf))
    return list(found.values())


def parameters_for(root: nn.Module, count: int) -> list[Entry] | None:
    """What a list of `count` of a module's parameters holds: all, or else the trainable ones."""
    every = [entry for entry in members_of(root) if entry.role != _native.Role.buffer]
    trainable = [entry for entry in every if entry.role == _native.Role.trainable]
    return next((found for found in (every, trainable) if len(found) == count), None)


def at_positions(root: nn.Module, names: Collection[str]) -> list[Entry] | None:
    """If the names are 0, 1 and so on, the parameters that they stand for, under those names."""
    if set(names) != {str(position) for position in range(len(names))}:
        return None
    if _fsdp1.wrappers_of(list(root.modules())):
        raise Mismatch(
            "the average's tensors are named by position, and FSDP1 has changed the model's order "
            "of parameters; load it before the model is wrapped"
        )
    if (parameters := parameters_for(root, len(names))) is None:
        raise Mismatch(
            f"the average has {len(names)} tensors that are named by position, and the model has "
            f"{len(list(root.parameters()))} parameters"
        )
    return [replace(entry, name=str(position)) for position, entry in enumerate(parameters)]


def why_unreadable(tensor: torch.Tensor) -> str:
    """Says why a tensor's values cannot be read or written as plain memory, or nothing."""
    is_subclass = type(tensor) not in _PLAIN
    if is_subclass and nn.parameter.is_lazy(tensor):
        return "it is not initialised yet, so run a forward pass first"
    if _fsdp1.is_flattened(tensor):
        return "FSDP1 has flattened it, so pass the module and not its parameters"
    if (is_subclass and is_dtensor(tensor)) or (is_partitioned(tensor) and tensor.numel() == 0):
        return "it is sharded"
    if tensor.is_meta:
        return "it is on the meta device, and has no values"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "it is sparse, nested or quantized"
    if is_subclass and torch._C._dispatch_keys(tensor).has(DispatchKey.Python):
        return f"it is a {type(tensor).__name__}, whose values are not in plain memory"
    if tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0:
        return "its storage has been freed"
    return ""
