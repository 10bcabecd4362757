"""``EMAPytree`` of ``ema_pytorch``: the average of a tensor, or of any nest of them."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from typing_extensions import Unpack

from ema_sidecar.compat._core._averager import Averager
from ema_sidecar.compat._core._drop_in import DropIn
from ema_sidecar.compat._core._live import Rules
from ema_sidecar.compat._core._naming import Naming
from ema_sidecar.compat._core._views import Form, TreeCopy, Views, leaves_of
from ema_sidecar.compat._curves import WarmUp
from ema_sidecar.compat._options import Options
from ema_sidecar.compat._wrapper import Counting


def _naming_of(tree: Any) -> Naming:
    """A dict of tensors is served under its own keys, and a deeper nest with dots between them."""
    try:
        paths = [path for path, _ in _pytree.tree_leaves_with_path(tree)]
    except ValueError:  # A container that was registered without keys.
        return Naming()
    names = [".".join(str(part).strip("[]'.") for part in path) for path in paths]
    if not all(names) or len(set(names)) < len(names):
        return Naming()
    return Naming({str(position): [name] for position, name in enumerate(names)})


class EMAPytree(WarmUp, DropIn, Counting):
    """Takes the original's arguments and the `Options`.

    As in the original, its ``state_dict`` has only the counters.
    """

    def __init__(
        self,
        pytree: Any,
        ema_pytree: Any = None,
        beta: float = 0.9999,
        update_after_step: int = 100,
        update_every: int = 10,
        inv_gamma: float = 1.0,
        power: float = 2 / 3,
        min_value: float = 0.0,
        allow_different_devices: bool = False,
        coerce_dtype: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__()
        self._set_curve(beta, update_after_step, update_every, inv_gamma, power, min_value)
        self.allow_different_devices = allow_different_devices
        self.coerce_dtype = coerce_dtype
        self.online_pytree = [pytree]
        self._register_counters()
        self._average = Averager(options)
        self._shown: TreeCopy | None = None
        # While there is no `_shown`: the tree, with a form in the place of each tensor.
        self._forms: list[Any] = []
        if ema_pytree is None:
            self._average.begin(leaves_of(pytree), _naming_of(pytree))
            self._keep_forms(pytree)
            self._forms = copy.deepcopy(self._forms)
        else:
            for tensor in leaves_of(ema_pytree).values():
                tensor.detach_()
            self._adopt(ema_pytree)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "ema_pytree":
            self._adopt(value)
        else:
            super().__setattr__(name, value)

    @property
    def pytree(self) -> Any:
        """The tensors that are trained."""
        return self.online_pytree[0]

    @property
    def ema_pytree(self) -> Any:
        """The average. It follows each update while it is held, and what is written counts."""
        if self._shown is None:
            leaves, structure = _pytree.tree_flatten(self._forms[0])
            forms = {str(i): leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Form)}
            tensors = Views(self._average).make(forms, self._average.peek(forms.keys()))
            leaves = [tensors.get(str(i), leaf) for i, leaf in enumerate(leaves)]
            tree = _pytree.tree_unflatten(leaves, structure)
            self._shown = TreeCopy(self._average, tree, "ema_pytree")
        return self._shown.tree

    @property
    def ema_model(self) -> Any:
        """`ema_pytree`."""
        return self.ema_pytree

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tree = self.ema_pytree
        return tree(*args, **kwargs) if callable(tree) else tree

    def copy_params_from_pytree_to_ema(self) -> None:
        """Sets the average to the tensors' values."""
        self._push(self.pytree, 0)

    def update(self) -> None:
        """Counts a step, and hands the tensors to the daemon if an update is due."""
        before = self._count_step()
        is_due = before % self.update_every == 0
        if not self.initted or (is_due and before <= self.update_after_step):
            self.copy_params_from_pytree_to_ema()
            self.initted.fill_(True)
        elif is_due:
            method: Any = self.update_moving_average
            if getattr(method, "__func__", None) is not EMAPytree.update_moving_average:
                method(self.ema_pytree, self.pytree)
            elif not self.is_frozen:
                self._push(self.pytree, self.get_current_decay())

    @torch.no_grad()
    def update_moving_average(
        self, ma_pytree: Any, current_pytree: Any, current_decay: float | None = None
    ) -> None:
        """Moves the first tree towards the second. The daemon does that for `ema_pytree`."""
        if self.is_frozen:
            return
        decay = self.get_current_decay() if current_decay is None else current_decay
        if self._shown is not None and ma_pytree is self._shown.tree:
            self._push(current_pytree, decay)
            return
        targets, values = leaves_of(ma_pytree), leaves_of(current_pytree)
        self._average.end_loans(list(targets.values()))
        for key in targets.keys() & values.keys():
            self.inplace_lerp(targets[key].data, values[key], 1 - decay)

    def _adopt(self, tree: Any) -> None:
        self._average.in_trainer.unshare()
        self._average.begin(leaves_of(tree), _naming_of(tree))
        self._shown = TreeCopy(self._average, tree, None)

    def _keep_forms(self, tree: Any) -> None:
        self._forms = [_pytree.tree_map_only(Tensor, Form.of, tree)]
        self._average.in_trainer.place({key: t.device for key, t in leaves_of(tree).items()})

    def _push(self, tree: Any, decay: float) -> None:
        if self._shown is not None:
            self._shown.take_writes()
            if not self._shown.is_held():
                self._keep_forms(self._shown.tree)
                self._shown = None
        weights, like = leaves_of(tree), self._average.like
        rules = Rules(kept=frozenset(like.keys() - weights.keys()))
        self._average.update(weights, decay, self._schedule, rules, int(self.step))
        if self._shown is not None:
            self._shown.refresh()


EMATensor = EMAPytree
