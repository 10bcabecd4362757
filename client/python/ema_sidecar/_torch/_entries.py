"""A model's tensors, under the ``state_dict`` names of the model without its wrappers."""

from __future__ import annotations

import sys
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
from ema_sidecar._torch._releases import DTENSOR_MODULE

Source: TypeAlias = nn.Module | Mapping[str, torch.Tensor]

_PLAIN = torch.Tensor, nn.Parameter

# Each wrapper's module, class, and the attribute that holds what it wraps.
_REPLICATING = (
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "module"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "module"),
)
_WRAPPERS = (
    *_REPLICATING,
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel.data_parallel", "DataParallel", "module"),
    ("ema_sidecar.compat._core._shell", "Unreplicated", "module"),
)


_FSDP1_CLASS = "torch.distributed.fsdp", "FullyShardedDataParallel"
_FSDP1 = "it is sharded by FullyShardedDataParallel (FSDP1), and not by fully_shard (FSDP2)"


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

    @property
    def original(self) -> torch.Tensor:
        """The tensor as the model and its optimizer have it."""
        return next(one for one in (self.owner, self.wrapper, self.tensor) if one is not None)

    @property
    def spec(self) -> _native.Spec:
        return spec_of(self.name, self.tensor, self.part)


def spec_of(name: str, tensor: torch.Tensor, part: _native.Part | None = None) -> _native.Spec:
    shape = () if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)
    dtype = tensor.dtype
    return name, dtype_name(dtype), dtype.itemsize, shape, part


def _imported(module: str, name: str) -> type | None:
    """Imports nothing: a class that was never imported has no instances."""
    return getattr(sys.modules.get(module), name, None)


def is_instance(value: object, module: str, name: str) -> bool:
    kind = _imported(module, name)
    return kind is not None and isinstance(value, kind)


def is_dtensor(tensor: object) -> bool:
    return type(tensor) not in _PLAIN and is_instance(tensor, DTENSOR_MODULE, "DTensor")


def is_partitioned(tensor: object) -> bool:
    """Whether it is a parameter of DeepSpeed's ZeRO-3."""
    return hasattr(tensor, "ds_id")


def is_replicated(source: Source) -> bool:
    """Whether a wrapper keeps the same weights on other ranks."""
    modules = source.modules() if isinstance(source, nn.Module) else ()
    return any(is_instance(m, *kind[:2]) for m in modules for kind in _REPLICATING)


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
    modules = list(root.modules())
    for module in modules:
        exact = _unit_vectors(module) if module._buffers else ()
        for key, buffer in module._buffers.items():
            role = _native.Role.exact_buffer if key in exact else _native.Role.buffer
            known[id(buffer)] = role, (module._buffers, key)
        for key, parameter in module._parameters.items():
            if parameter is not None:
                known[id(parameter)] = _parameter_role(parameter), (module._parameters, key)

    wrapped = _wrappers(modules)
    entries = []
    for key, tensor in _state_of(root).items():
        # Extra state, such as a dict of settings, has no average.
        if isinstance(tensor, torch.Tensor):
            role, place = known.get(id(tensor), (_native.Role.buffer, None))
            entries.append(Entry(_unwrapped_name(root, key, wrapped), key, tensor, role, place))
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
    wrapped = _wrappers(root.modules())
    found: dict[int, Entry] = {}
    for path, module in root.named_modules():
        for container in (module._parameters, module._buffers):
            for leaf, tensor in container.items():
                if tensor is None or id(tensor) in found:
                    continue
                key = f"{path}.{leaf}" if path else leaf
                is_buffer = container is module._buffers
                role = _native.Role.buffer if is_buffer else _parameter_role(tensor)
                name = _unwrapped_name(root, key, wrapped)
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
    if (parameters := parameters_for(root, len(names))) is None:
        raise Mismatch(
            f"the average has {len(names)} tensors that are named by position, and the model has "
            f"{len(list(root.parameters()))} parameters"
        )
    return [replace(entry, name=str(position)) for position, entry in enumerate(parameters)]


def unwrapped(module: nn.Module) -> nn.Module:
    inner = (inner for path, kind, inner in _WRAPPERS if is_instance(module, path, kind))
    return unwrapped(getattr(module, name)) if (name := next(inner, None)) else module


def _wrappers(modules: Iterable[nn.Module]) -> dict[int, str]:
    """By each wrapper's id, the attribute that holds what it wraps."""
    wrapped = {}
    kinds = tuple(filter(None, (_imported(*kind[:2]) for kind in (_FSDP1_CLASS, *_WRAPPERS))))
    for module in (module for module in modules if isinstance(module, kinds)):
        if is_instance(module, *_FSDP1_CLASS):
            raise InvalidArgument(f"the model cannot be tracked: {_FSDP1}")
        for path, kind, inner in _WRAPPERS:
            if is_instance(module, path, kind):
                wrapped[id(module)] = inner
    return wrapped


def _unwrapped_name(root: nn.Module, key: str, wrapped: Mapping[int, str]) -> str:
    if not wrapped:
        return key
    module: nn.Module | None = root
    parts = []
    for part in key.split("."):
        if wrapped.get(id(module)) != part:
            parts.append(part)
        if module is not None:
            module = module._modules[part] if part in module._modules else None  # noqa: SIM401
    return ".".join(parts)


def why_unreadable(tensor: torch.Tensor) -> str:
    """Says why a tensor's values cannot be read or written as plain memory, or nothing."""
    if nn.parameter.is_lazy(tensor):
        return "it is not initialised yet, so run a forward pass first"
    if hasattr(tensor, "_fsdp_flattened"):  # A framework may have taken the wrapper off.
        return _FSDP1
    if is_dtensor(tensor) or (is_partitioned(tensor) and tensor.numel() == 0):
        return "it is sharded"
    if tensor.is_meta:
        return "it is on the meta device, and has no values"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "it is sparse, nested or quantized"
    if type(tensor) not in _PLAIN and torch._C._dispatch_keys(tensor).has(DispatchKey.Python):
        return f"it is a {type(tensor).__name__}, whose values are not in plain memory"
    if tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0:
        return "its storage has been freed"
    return ""
