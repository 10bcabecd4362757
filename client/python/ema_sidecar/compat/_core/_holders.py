"""Tells whether anything else refers to what a drop-in has handed out.

It counts references, since weak ones cannot tell: the drop-in keeps the module itself, a list takes
no weak reference, and PyTorch's own handles to a tensor are no Python objects. A count means
something only beside one that the same code took with no holder, so no caller may keep one
reference more than it did then.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from ema_sidecar._torch import _storage
from ema_sidecar.compat._core._tensors import is_plain


def has_aliases(tensor: Tensor) -> bool:
    """Whether another tensor shares its memory."""
    return _storage.users(tensor) > _storage.users(torch.empty(1, device="cpu"))


def uses_in(tree: Any) -> list[int]:
    """Counts the references to each container and tensor, from Python and from PyTorch."""
    uses = []

    def count(node: Any) -> bool:
        uses.append(sys.getrefcount(node))
        if isinstance(node, Tensor):
            uses.append(node._use_count())  # type: ignore[attr-defined]
        return False

    _pytree.tree_leaves(tree, is_leaf=count)
    return uses


class Holders:
    """Of a module's parts: its tensors by their keys, and its modules by a slash and their names.

    Attributes:
        alone: The uses of each part while nothing held it. Empty before `count_alone`.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root: Any = weakref.ref(root)
        self.alone: dict[str, tuple[int, int]] = {}

    def count_alone(self, tensors: Mapping[str, Tensor]) -> None:
        self.alone = self._uses(tensors)

    def have_root(self) -> bool:
        return sys.getrefcount(self._root()) > self.alone["/"][0]

    def parts(self, tensors: Mapping[str, Tensor], harmless: Collection[str]) -> set[str]:
        """Those that are held. Of the `harmless` ones, only PyTorch's handles count."""
        # A tensor that has no count of its own has come since, and is held as the others are.
        usual = min((self.alone[key] for key in tensors if key in self.alone), default=None)
        held = set()
        for key, (references, handles) in self._uses(tensors).items():
            least = self.alone.get(key, usual) or (references, handles)
            if (references > least[0] and key not in harmless) or handles > least[1]:
                held.add(key)
        return held

    def _uses(self, tensors: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
        uses = {f"/{name}": (sys.getrefcount(m), 0) for name, m in self._root().named_modules()}
        uses["/"] = sys.getrefcount(self._root()), 0
        for key, tensor in tensors.items():
            if is_plain(tensor):
                uses[key] = sys.getrefcount(tensor), tensor._use_count()
        return uses
