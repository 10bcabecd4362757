"""Finds the parameters that FSDP1 has flattened, and this rank's range of each.

The wrapper's own ``state_dict`` gathers, so all of this is read from its ``FlatParameter``.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ema_sidecar._errors import InvalidArgument
from ema_sidecar._torch._wrappers import FSDP1, imported

# Nothing leads from a module to the wrapper around it, and frameworks hand out the inner one.
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class Flattened:
    """One of the bare model's parameters. Tied ones are equal."""

    wrapper: Any
    position: int

    @property
    def _flat(self) -> Any:
        return self.wrapper._handle.flat_param

    @property
    def owner(self) -> Tensor:
        """What an optimizer has of it: a view under ``use_orig_params``, or else the flat one."""
        owner: Tensor = self._flat._params[self.position] if self.is_alone else self._flat
        return owner

    @property
    def is_alone(self) -> bool:
        """Whether its owner is nothing but this."""
        return self._flat._params is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._flat._shapes[self.position])

    @property
    def memory(self) -> Tensor:
        """This rank's shard of the flat parameter, which itself is gathered now and then."""
        shard: Tensor = getattr(self._flat, "_local_shard", self._flat)
        return shard

    @property
    def problem(self) -> str:
        if self._flat._param_extensions[self.position] is not None:
            return "FSDP1 has flattened a tensor that was sharded already; use FSDP2 for that"
        orders = getattr(self._flat, "_contiguities", None)
        if orders is not None and not orders[self.position]:
            strides = self._flat._strides[self.position]
            if not torch.empty_strided(self.shape, strides, device="meta").is_contiguous():
                return "FSDP1 has flattened it in another order than row-major, as channels_last"
        return ""

    @property
    def start(self) -> int:
        """Where this rank's range begins in the parameter."""
        return int(self._flat._shard_param_infos[self.position].intra_param_start_idx or 0)

    def range_of(self, shard: Tensor) -> Tensor:
        """Its part of a tensor that is laid out as `memory` is."""
        info = self._flat._shard_param_infos[self.position]
        return shard.data.narrow(0, info.offset_in_shard or 0, info.numel_in_shard or 0)

    def counter(self) -> Tensor:
        """Counts the owner's writes, at an address that stays the same during a forward pass."""
        counter = self.memory.data.as_subclass(_Counter)
        counter.owner = self.owner
        return counter


class _Counter(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    owner: Tensor

    @property
    def _version(self) -> int:  # type: ignore[override]
        return self.owner._version


def is_flattened(tensor: object) -> bool:
    """Whether it is a flat parameter, or a parameter that is a view of one."""
    return hasattr(tensor, "_fsdp_flattened")


def _owners(wrapper: Any) -> Iterator[Tensor]:
    if wrapper._handle is not None:
        flat = wrapper._handle.flat_param
        yield from (flat, *(flat._params or ()), *(flat._shared_params or ()))


def _find_wrappers(tensors: Iterable[object]) -> None:
    """Makes sure that those of these tensors are known."""
    wanted = {id(tensor) for tensor in tensors if is_flattened(tensor)}
    if wanted and not wanted <= {id(owner) for one in _wrappers for owner in _owners(one)}:
        kind: Any = imported(*FSDP1[:2])
        found = (one for one in gc.get_objects() if issubclass(type(one), kind))
        _wrappers.update(one for one in found if "_handle" in vars(one))


def wrappers_of(modules: Sequence[nn.Module]) -> list[Any]:
    """Those that have a parameter of these modules, whether or not they are among them."""
    if (kind := imported(*FSDP1[:2])) is None:
        return []
    _wrappers.update(module for module in modules if isinstance(module, kind))
    # A drop-in's module has a gate in the place of the dict, which a look would open.
    held = (m._parameters for m in modules if isinstance(m._parameters, dict))
    _find_wrappers(tensor for parameters in held for tensor in parameters.values())
    own = set(modules) if _wrappers else set()
    return [
        wrapper
        for wrapper in _wrappers
        if wrapper._handle is not None and not own.isdisjoint(wrapper._handle.flat_param._modules)
    ]


def wrappers_with(tensors: Iterable[Tensor]) -> list[Any]:
    """Those that have flattened any of these."""
    flattened = {id(tensor): tensor for tensor in tensors if is_flattened(tensor)}
    _find_wrappers(flattened.values())
    return [
        w for w in _wrappers if flattened and not flattened.keys().isdisjoint(map(id, _owners(w)))
    ]


def outermost(tensors: Iterable[Tensor]) -> nn.Module | None:
    """The wrapper whose parameters these are, if one has all of them."""
    tensors = list(tensors)
    if not any(map(is_flattened, tensors)):
        return None
    _find_wrappers(tensors)
    wanted = set(map(id, tensors))
    around = [wrapper for wrapper in _wrappers if wanted <= set(map(id, wrapper.parameters()))]
    return max(around, key=lambda wrapper: len(list(wrapper.modules())), default=None)


def by_module(modules: Sequence[nn.Module]) -> dict[nn.Module, dict[str, Flattened]]:
    """The parameters that each module had before they were flattened."""
    found: dict[nn.Module, dict[str, Flattened]] = {}
    for wrapper in wrappers_of(modules):
        flat = wrapper._handle.flat_param
        places = {(i.module, i.param_name): n for n, i in enumerate(flat._param_infos)}
        # Their order is lost. A tied one is nearly always a weight, which comes before a bias.
        tied = {
            (i.module, i.param_name): places[i.prim_module, i.prim_param_name]
            for i in flat._shared_param_infos
        }
        for (module, name), position in (tied | places).items():
            found.setdefault(module, {})[name] = Flattened(wrapper, position)
    return found


def is_summoned(wrapper: Any) -> bool:
    return bool(wrapper._handle._training_state.name == "SUMMON_FULL_PARAMS")


def check_not_summoned(wrappers: Iterable[Any]) -> None:
    if any(map(is_summoned, wrappers)):
        raise InvalidArgument(
            "the model cannot take other weights inside summon_full_params(); give it the average "
            "first, and summon them then"
        )


def drop_gathered(wrappers: Iterable[Any]) -> None:
    """A forward pass can leave a gathered copy behind, which the next would compute with."""
    for wrapper in wrappers:
        handle = wrapper._handle
        has_copy = hasattr(handle.flat_param, "_full_param_padded") and not is_summoned(wrapper)
        if has_copy and not handle.needs_unshard():
            with torch._C._InferenceMode(False):
                handle.reshard(True)
            handle._prefetched = False


def cast_buffers(modules: Sequence[nn.Module]) -> None:
    """Gives them now the dtype that mixed precision gives them at the first forward pass."""
    kind = imported(*FSDP1[:2])
    around = (w for w in wrappers_of(modules) if w not in modules)
    inside = (m for m in modules if kind is not None and isinstance(m, kind))
    seen: set[Tensor] = set()
    wrapper: Any
    for wrapper in reversed([*around, *inside]):  # The innermost one's setting counts.
        dtype = wrapper.mixed_precision.buffer_dtype if wrapper._is_root is None else None
        for name, buffer in wrapper.named_buffers():
            is_ignored = name.replace(f"{FSDP1[2]}.", "") in wrapper._ignored_buffer_names
            if dtype and buffer.is_floating_point() and buffer not in seen and not is_ignored:
                buffer.data = buffer.to(dtype)
            seen.add(buffer)
