"""Keeps the tensors that a drop-in hands out alike with its average."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from ema_sidecar._torch._entries import is_dtensor
from ema_sidecar.compat._core._averager import Averager
from ema_sidecar.compat._core._holders import has_aliases, uses_in
from ema_sidecar.compat._core._sharding import memory_of
from ema_sidecar.compat._core._stamps import Stamp, hashes_of
from ema_sidecar.compat._core._tensors import is_plain, is_same, outline


@dataclass
class Form:
    """Two tensors with no elements in memory, which say what a third is like."""

    layout: Tensor  # Has the shape and the strides.
    kind: Tensor  # Has the dtype and the device.

    @classmethod
    def of(
        cls, tensor: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> Form:
        layout = outline(tensor)
        kind = torch.empty(0, dtype=dtype or layout.dtype, device=device or tensor.device)
        return cls(layout, kind)


class Views:
    """Knows the tensors by key, and keeps none of them alive.

    Attributes:
        stamps: How each was when it last had the average. None if it is the average's own memory.
    """

    def __init__(self, average: Averager) -> None:
        self.average = average
        self.stamps: dict[str, Stamp | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"average": self.average, "stamps": {}}

    def make(self, forms: Mapping[str, Form], values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Tensors that hold `values`, which are from `Averager.peek`. They have no stamps yet."""
        tensors, own = {}, self.average.in_trainer.values
        with torch.inference_mode(False), torch.no_grad():
            for key, form in forms.items():
                value, kind = values[key], form.kind
                if not is_plain(value):
                    dtype = kind.dtype if is_dtensor(value) and key not in own else None
                    tensors[key] = value.to(kind.device, dtype, copy=value is not own.get(key))
                elif value is own.get(key) and _has_form(value, form):
                    tensors[key] = value.data
                else:
                    tensors[key] = torch.empty_like(
                        form.layout, dtype=kind.dtype, device=kind.device
                    )
            self.average.write({k: t for k, t in tensors.items() if is_plain(values[k])}, values)
        return tensors

    def stamp(self, tensors: Mapping[str, Tensor], known: Mapping[str, int] | None = None) -> None:
        """Says that they have the average now. `known` has the hashes of some."""
        hashes, own = dict(known or {}), self.average.in_trainer
        shared = {key for key, t in tensors.items() if not t.is_meta and own.share(key, t)}
        hashes |= hashes_of(
            {k: t for k, t in tensors.items() if k not in shared and k not in hashes}
        )
        for key, tensor in tensors.items():
            self.stamps[key] = None if key in shared else Stamp(tensor, hashes.get(key))

    def take_writes(self, tensors: Mapping[str, Tensor], keys: list[str] | None = None) -> None:
        """Gives the average what was written to them. With `keys`, it has just those afterwards."""
        hashes = hashes_of({key: t for key, t in tensors.items() if self.stamps.get(key)})
        written = {k: t for k, t in tensors.items() if not self._is_unchanged(k, t, hashes.get(k))}
        self.average.amend(written, keys)
        self.stamp(written, hashes)
        for key in () if keys is None else self.stamps.keys() - keys:
            del self.stamps[key]

    def refresh(self, tensors: Mapping[str, Tensor], what: str | None) -> None:
        """Gives them the average. If that means a wait, says once that `what` is held."""
        own = self.average.in_trainer.values
        stale = {k: t for k, t in tensors.items() if k not in own or not is_same(t, own[k])}
        if what and stale.keys() - own.keys() and not self.average.is_waiting:
            self.average.advice.of_holder(what)
        values = self.average.peek(stale.keys())
        # What is still on the meta device, or not initialised, has nothing to be given.
        self.average.write({k: t for k, t in stale.items() if not values[k].is_meta}, values)
        self.stamp(stale)

    def _is_unchanged(self, key: str, tensor: Tensor, hashed: int | None) -> bool:
        if key not in self.stamps:
            return False
        if (stamp := self.stamps[key]) is not None:
            return stamp.fits(tensor, hashed)
        own = self.average.in_trainer.values.get(key)
        return own is not None and (is_same(own, tensor) or Stamp(own).fits(tensor))


def _has_form(tensor: Tensor, form: Form) -> bool:
    wanted = form.kind.dtype, form.kind.device, form.layout.stride()
    return (tensor.dtype, tensor.device, tensor.stride()) == wanted


def leaves_of(tree: Any) -> dict[str, Tensor]:
    """The tensors, by their positions among all the leaves."""
    leaves = enumerate(_pytree.tree_leaves(tree))
    return {str(position): leaf for position, leaf in leaves if isinstance(leaf, Tensor)}


class TreeCopy:
    """A list, or any other pytree, whose tensors show an average for as long as it is held."""

    def __init__(self, average: Averager, tree: Any, what: str | None) -> None:
        """`tree` has the average now. `what` is its name in advice, if it can be let go of."""
        self.tree = tree
        self._what = what
        self._views = Views(average)
        self._views.stamp(leaves_of(tree))

    def __getstate__(self) -> dict[str, Any]:
        self.take_writes()
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._views.stamp(leaves_of(self.tree))

    def take_writes(self) -> None:
        tensors = leaves_of(self.tree)
        is_alike = tensors.keys() == self._views.average.like.keys()
        self._views.take_writes(tensors, None if is_alike else list(tensors))

    def refresh(self) -> None:
        self._views.refresh(leaves_of(self.tree), self._what)

    def is_held(self) -> bool:
        """Whether anything else refers to the tree or to a part of it."""
        if self._what is None:
            return True
        if any(
            not is_plain(t) or has_aliases(t) for t in map(memory_of, leaves_of(self.tree).values())
        ):
            return True  # Also if it is the memory that the trainer averages in, which is free.
        unheld = [_pytree.tree_map_only(Tensor, lambda _: torch.empty(0, device="cpu"), self.tree)]
        return any(map(int.__gt__, uses_in(self.tree), uses_in(unheld[0])))
