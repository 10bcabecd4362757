"""The base of the drop-ins that are given a list of parameters at each call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ema_sidecar import _native
from ema_sidecar._schedules import Schedule
from ema_sidecar._torch._differences import difference
from ema_sidecar._torch._fsdp1 import is_flattened
from ema_sidecar._torch._swap import Kept, Swap
from ema_sidecar.compat._core._averager import Averager
from ema_sidecar.compat._core._drop_in import DropIn
from ema_sidecar.compat._core._live import Incompatible, Rules
from ema_sidecar.compat._core._naming import Naming, name_list
from ema_sidecar.compat._core._sharding import cut_for_fsdp1, ungathered
from ema_sidecar.compat._core._views import Form, TreeCopy, Views
from ema_sidecar.compat._options import Options

Device: TypeAlias = torch.device | str | int | None


def by_position(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    return {str(position): tensor for position, tensor in enumerate(tensors)}


def set_aside(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.detach().to("cpu", copy=True) for parameter in parameters]


def paired(
    average: Averager, like: Mapping[str, Tensor], parameters: Iterable[Tensor], what: str
) -> dict[str, Tensor]:
    """By the keys of `like`. As an original's ``zip`` does, it stops at the end of the shorter."""
    tensors = average.listed(parameters)
    pairs = dict(zip(like, tensors, strict=False))
    if len(tensors) != len(like):
        counts = f"{len(like)} parameters {what}, and {len(tensors)} were given"
        if any(difference(like[key], tensor) for key, tensor in pairs.items()):
            raise Incompatible(counts)
        average.advice.warn(
            what, f"{counts}; as in the original, only the first {len(pairs)} count"
        )
    return pairs


def put_back(average: Averager, saved: list[Tensor] | None, parameters: Iterable[Tensor]) -> None:
    if saved is None:
        raise RuntimeError(
            "This ExponentialMovingAverage has no `store()`ed weights to `restore()`"
        )
    values, targets = by_position(saved), average.listed(parameters)
    _native.complete(lambda: average.write(paired(average, values, targets, "were stored"), values))


class _KeptParameters(Kept):
    """Puts them back as an original's ``restore`` does, unseen by autograd and the optimizer."""

    def __init__(self, average: Averager, parameters: Callable[[], Iterable[Tensor]]) -> None:
        super().__init__(average.swaps)
        self._average, self._parameters = average, parameters

    def put_back(self) -> None:
        put_back(self._average, list(self.values.values()), self._parameters())


def swapping(
    average: Averager,
    parameters: Callable[[], Iterable[Tensor]],
    swap_in: Callable[[list[Tensor]], None],
) -> Swap:
    """`swap_in` is given the values that the parameters will get back."""

    def begin(kept: Kept) -> None:
        kept.values = by_position(trained := set_aside(average.listed(parameters())))
        swap_in(trained)

    return Swap(lambda: _KeptParameters(average, parameters), begin)


def check_tensors(key: str, value: object, error: type[Exception] = ValueError) -> None:
    if not isinstance(value, list):
        raise error(f"{key} must be a list")
    if not all(isinstance(item, Tensor) for item in value):
        raise error(f"{key} must all be Tensors")


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    return tensor.device.type == device.type and device.index in (None, tensor.device.index)


class ParameterList(DropIn):
    # Of `shadow_params`, if `to` has named one.
    _dtype: torch.dtype | None = None

    def __init__(
        self, parameters: Iterable[Tensor], model: nn.Module | None, options: Options
    ) -> None:
        initial = by_position(ungathered(parameters))
        self._average = Averager(options)
        self._average.begin(initial, Naming())
        if model is not None:
            self._average.naming = name_list(model, initial)
        self._devices = {key: t.device for key, t in initial.items() if not t.is_meta}
        self._device: torch.device | None = None
        self._pins = False
        # What `shadow_params` has returned, until an update finds that nothing holds it.
        self._shown: TreeCopy | None = None
        self._average.in_trainer.place(self._devices)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_shown": None}

    @property
    def shadow_params(self) -> list[Tensor]:
        """The average. It follows each update while it is held, and what is written counts."""
        if self._shown is None:
            values = self._average.peek(self._average.like.keys())
            forms = {
                key: Form.of(v, self._home(key), self._dtype if v.is_floating_point() else None)
                for key, v in values.items()
            }
            tensors = Views(self._average).make(forms, values).values()
            self._show(list(map(self._pinned, tensors)))
        assert self._shown is not None
        shown: list[Tensor] = self._shown.tree
        return shown

    @shadow_params.setter
    def shadow_params(self, tensors: Iterable[Tensor]) -> None:
        tensors = tensors if isinstance(tensors, list) else list(tensors)
        self._load(tensors)
        self._show(tensors)

    def copy_to(self, parameters: Iterable[Tensor]) -> None:
        """Writes the average into the parameters."""
        self._take_writes()
        targets = self._keyed(parameters)
        self._average.write(targets, self._average.peek(targets.keys()))

    def to(self, device: Device = None, dtype: torch.dtype | None = None) -> None:
        """Converts `shadow_params`. The daemon's shadow stays, and never gets narrower."""
        self._take_writes()
        self._dtype = dtype or self._dtype
        if device is not None:
            self._device = torch.device(device)
        for tensor in () if self._shown is None else self._shown.tree:
            is_cast = tensor.is_floating_point() and dtype not in (None, tensor.dtype)
            if is_cast or (device is not None and not _is_on(tensor, torch.device(device))):
                self._let_go()
        if self._device is not None:
            self._average.in_trainer.place(dict.fromkeys(self._average.like, self._device))
        self._average.widen(dtype)

    def _show(self, tensors: list[Tensor]) -> None:
        self._shown = TreeCopy(self._average, tensors, "shadow_params")

    def _load(self, tensors: Iterable[Tensor] | None) -> None:
        self._take_writes()
        if tensors is not None:
            self._let_go()
        self._average.load(None if tensors is None else by_position(tensors))

    def _let_go(self) -> None:
        """The original makes a new list here, and the old one stays as it is."""
        if self._shown is not None:
            self._shown = None
            self._average.in_trainer.unshare()

    def _take_writes(self) -> None:
        if self._shown is not None:
            self._shown.take_writes()

    def _read(self) -> dict[str, Tensor]:
        self._take_writes()
        return self._average.read()

    def _home(self, key: str) -> torch.device | None:
        """The device that `to` named, or else the one that the parameter was on."""
        return self._device or self._devices.get(key)

    def _pinned(self, tensor: Tensor) -> Tensor:
        with torch.inference_mode(False):
            pins = self._pins and tensor.is_cpu and torch.cuda.is_available()
            return tensor.pin_memory() if pins else tensor

    def _landed(self) -> list[Tensor]:
        with torch.inference_mode(False):
            return [self._pinned(v.to(self._home(key))) for key, v in self._read().items()]

    def _fit(self, parameters: list[Tensor]) -> None:
        """Cuts an average that was made or saved whole, for a model that FSDP1 has flattened."""
        average = self._average
        if not average.is_waiting or not any(map(is_flattened, parameters)):
            return
        if [one.shape for one in average.like.values()] == [one.shape for one in parameters]:
            return
        wholes = list(average.peek(average.like.keys()).values())
        if (values := cut_for_fsdp1(wholes, parameters)) is not None:
            self._let_go()
            average.reshape(by_position(values))
            self._devices = {key: t.device for key, t in by_position(parameters).items()}

    def _keyed(self, parameters: Iterable[Tensor]) -> dict[str, Tensor]:
        self._fit(parameters := list(parameters))
        return paired(self._average, self._average.like, parameters, "are averaged")

    def _update(
        self,
        parameters: Iterable[Tensor],
        decay: float,
        schedule: Callable[[], Schedule],
        step: int | None,
        *,
        copy_frozen: bool,
    ) -> None:
        self._take_writes()
        if self._shown is not None and not self._shown.is_held():
            self._shown = None
        weights = self._keyed(parameters)
        frozen = [key for key, w in weights.items() if not w.requires_grad] if copy_frozen else ()
        like = self._average.like
        rules = Rules(frozenset(frozen), frozenset(list(like)[len(weights) :]))
        self._average.update(weights, decay, schedule, rules, step)
        if self._shown is not None:
            self._shown.refresh()
