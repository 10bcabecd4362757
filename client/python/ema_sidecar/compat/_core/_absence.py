"""Takes the values out of a module, and puts them back when something reaches for a tensor."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from ema_sidecar.compat._core._tensors import ABSENCE
from ema_sidecar.compat._core._views import Form, Views

# What a tensor can say with no values: by itself, by its layout, and by its kind.
_OWN = {"grad", "requires_grad", "requires_grad_", "is_leaf", "retains_grad", "grad_fn", "layout"}
_OWN |= {"is_sparse", "is_nested", "is_quantized"}
_LAYOUT = {"shape", "size", "numel", "nelement", "dim", "ndim", "stride", "is_contiguous"}
_KIND = {"dtype", "device", "is_cpu", "is_cuda", "is_meta", "element_size", "itemsize"}
_KIND |= {"is_floating_point", "is_complex"}


class _Absent:
    """A tensor with no values. Its first use fetches them, and gives it its own class again."""

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            sets_tensor = name == "__set__" and isinstance(args[1], Tensor)
            name = "" if sets_tensor else getattr(function.__self__, "__name__", "")
        if name in _LAYOUT or name in _KIND:
            absence, key = vars(args[0] if args else kwargs["input"])[ABSENCE]
            if not absence.is_suspended:
                form = absence.forms[key]
                return function(form.layout if name in _LAYOUT else form.kind, *args[1:])
        elif name not in _OWN:
            for tensor in _among((args, list(kwargs.values()))):
                _fetch(tensor)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _fetch(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _fetch(self).__reduce_ex__(protocol)


class _AbsentParameter(_Absent, nn.Parameter):
    pass


class _AbsentBuffer(_Absent, Tensor):
    pass


_ABSENT: dict[type, type] = {nn.Parameter: _AbsentParameter, Tensor: _AbsentBuffer}
_PRESENT = {absent: present for present, absent in _ABSENT.items()}


def _among(values: Iterable[Any]) -> Iterator[_Absent]:
    for value in values:
        if isinstance(value, _Absent):
            yield value
        elif isinstance(value, list | tuple):
            yield from _among(value)


def _fetch(tensor: Any) -> Any:
    if isinstance(tensor, _Absent):
        vars(tensor)[ABSENCE][0].reach()
    return tensor


def can_be_absent_in_sight(tensor: Tensor) -> bool:
    """Whether it is still right for whoever holds it, after its values were taken out."""
    return type(tensor) in (nn.Parameter, _AbsentParameter)


class _Gate(MutableMapping[str, Any]):
    """Stands for a module's parameters or buffers, since some uses of a tensor are unseen."""

    def __init__(self, inner: dict[str, Any], absence: Absence) -> None:
        self.inner = inner
        self._absence = absence

    def _open(self) -> dict[str, Any]:
        self._absence.reach()
        return self.inner

    def __getitem__(self, key: str) -> Any:
        return self._open()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._open()[key] = value

    def __delitem__(self, key: str) -> None:
        del self._open()[key]

    def __contains__(self, key: object) -> bool:
        return key in self.inner

    def __iter__(self) -> Iterator[str]:
        return iter(self.inner)

    def __len__(self) -> int:
        return len(self.inner)

    def items(self) -> Any:
        tensors = (tensor for tensor in self.inner.values() if tensor is not None)
        if self._absence.is_walked and all(map(can_be_absent_in_sight, tensors)):
            return self.inner.items()
        return self._open().items()

    def copy(self) -> dict[str, Any]:
        return copy.copy(self._open())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self._open().items())


class Absence:
    """The time for which some of a module's tensors have no values.

    The module keeps this alive, and so the average, and this keeps no part of the module alive.

    Attributes:
        forms: Of the tensors that have no values. It is empty once they have them.
        is_walked: A parent lists the parameters, as for its optimizer, which needs no values.
    """

    def __init__(
        self, views: Views, module: nn.Module, tensors: Mapping[str, Tensor], forms: dict[str, Form]
    ) -> None:
        self.forms = forms
        self.is_walked = False
        self._views: Views | None = views
        self.is_suspended = False
        self._tensors = {key: weakref.ref(tensor) for key, tensor in tensors.items()}
        self._gates: list[tuple[weakref.ref[nn.Module], str]] = []
        with torch.inference_mode(False):
            for key, tensor in tensors.items():
                views.stamps.pop(key, None)
                tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu")
                if type(tensor) in _ABSENT:
                    vars(tensor)[ABSENCE] = self, key
                    tensor.__class__ = _ABSENT[type(tensor)]
        absent = set(map(id, tensors.values()))
        for one in module.modules():
            for name in ("_parameters", "_buffers"):
                inner = vars(one).get(name)
                if isinstance(inner, dict) and not absent.isdisjoint(map(id, inner.values())):
                    vars(one)[name] = _Gate(inner, self)
                    self._gates.append((weakref.ref(one), name))

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Within it the tensors are what they are in memory, and nothing is fetched."""
        before, self.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self.is_suspended = before

    def reach(self) -> None:
        if not self.is_suspended:
            self.end()

    def end(self) -> None:
        """Gives the tensors the average."""
        if self._views is not None:
            fill: Callable[[Views], None] = self._fill
            (torch.compiler.disable(fill) if torch.compiler.is_compiling() else fill)(self._views)

    def _fill(self, views: Views) -> None:
        values = views.make(self.forms, views.average.peek(self.forms.keys()))
        tensors = {key: t for key, ref in self._tensors.items() if (t := ref()) is not None}
        with torch.inference_mode(False):
            for key, tensor in tensors.items():
                tensor.__class__ = _PRESENT.get(type(tensor), type(tensor))
                vars(tensor).pop(ABSENCE, None)
                tensor.data = values[key]
        for ref, name in self._gates:
            if (module := ref()) is not None and isinstance(gate := vars(module)[name], _Gate):
                vars(module)[name] = gate.inner
        self._views, self.forms, self._tensors, self._gates = None, {}, {}, []
        views.stamp(tensors)
