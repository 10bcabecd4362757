"""Carries outputs from layers of an averaged module to layers of the one that is trained."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import nn
from torch.utils.hooks import RemovableHandle

# The receivers' paths, alone or with what each one gets.
Routes: TypeAlias = Mapping[str, Any] | Collection[str]


def _layer(model: nn.Module, path: str) -> nn.Module:
    return model.get_submodule("" if path == "." else path)


@dataclass(frozen=True)
class Route:
    """The layer at `receiver` gets, as `keyword`, what the average's at `sender` has returned."""

    receiver: str
    sender: str
    keyword: str
    transform: Callable[[Any], Any] | None = None

    def connect(
        self, average: nn.Module, model: nn.Module, outputs: dict[str, Any]
    ) -> list[RemovableHandle]:
        """The outputs wait in `outputs`, by their sender."""
        sender, receiver = _layer(average, self.sender), _layer(model, self.receiver)
        taken = inspect.signature(receiver.forward).parameters
        if self.keyword not in taken and all(p.kind != p.VAR_KEYWORD for p in taken.values()):
            raise AssertionError(
                f"the forward method of '{self.receiver}' must accept keyword argument "
                f"'{self.keyword}'"
            )
        give = functools.partial(self._give, outputs)
        return [
            sender.register_forward_hook(functools.partial(self._keep, outputs)),
            receiver.register_forward_pre_hook(give, with_kwargs=True),
        ]

    def _keep(self, outputs: dict[str, Any], _: nn.Module, __: object, output: Any) -> None:
        outputs[self.sender] = output if self.transform is None else self.transform(output)

    def _give(
        self, outputs: dict[str, Any], _: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        added = {self.keyword: outputs[self.sender]} if self.sender in outputs else {}
        return args, kwargs | added


def routes_of(model: nn.Module, routes: Routes, keyword: str) -> Iterator[Route]:
    """Reads ``ema_module_kwargs``. By default a layer gets the output of its own average."""
    if not isinstance(routes, Mapping):
        routes = dict.fromkeys(routes, ())
    for receiver, given in routes.items():
        if isinstance(given, str):
            try:
                _layer(model, given)
                given = (given,)
            except AttributeError:
                given = None, given
        elif isinstance(given, Mapping):
            given = (
                given.get("ema_module_path", given.get("ema_path")),
                given.get("ema_kwarg", given.get("kwarg_name")),
                given.get("transform"),
            )
        if isinstance(given, tuple | list):
            sender, name, transform = [*given, None, None, None][:3]
            sender = receiver if sender is None else sender
            yield Route(receiver, sender, keyword if name is None else name, transform)
