"""A drop-in for the ``EMAModel`` of the Stable Diffusion web UI's Dreambooth extension."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from ema_sidecar import _native
from ema_sidecar._errors import AverageWarning
from ema_sidecar._schedules import Constant
from ema_sidecar._torch._differences import names_text
from ema_sidecar._torch._entries import entries_of
from ema_sidecar._torch._wrappers import is_instance
from ema_sidecar.compat._core._averager import Averager
from ema_sidecar.compat._core._drop_in import DropIn
from ema_sidecar.compat._core._live import Rules, check_alike
from ema_sidecar.compat._core._model_copy import ModelCopy
from ema_sidecar.compat._core._parameter_list import Device
from ema_sidecar.compat._core._tensors import is_integral
from ema_sidecar.compat._options import Options

__all__ = ["EMAModel"]

_Module = TypeVar("_Module", bound=nn.Module)
_ORIGINAL = "parametrizations.weight.original"
_WEIGHTS = "diffusion_pytorch_model"


@dataclass
class _Plan:
    """Where to find each averaged tensor, in a model whose ``state_dict`` has these keys."""

    keys: list[str]
    plain: dict[str, str]
    computed: dict[str, str]  # The path of the module whose parametrized weight it is.
    rules: Rules
    exact: Sequence[str] = ()  # The original refuses another dtype for these.


class EMAModel(DropIn):
    """Averages a whole ``state_dict``. Takes the original's arguments and the `Options`."""

    def __init__(
        self,
        model: nn.Module,
        decay: float = 0.9999,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Options],
    ) -> None:
        self.decay = decay
        self.update_freq_counter = 0
        self._average = Averager(options)
        self._copy = ModelCopy(self._average, model, supplied=False, saved_only=True)
        self._copy.move(device, dtype)
        self._plan: _Plan | None = None

    @property
    def model(self) -> nn.Module:
        """A module that holds the average. Its values are fetched when they are used."""
        return self._copy.get()

    @model.setter
    def model(self, module: nn.Module) -> None:
        self._copy.adopt(module)

    @property
    def params(self) -> dict[str, Tensor]:
        """The tensors of `model`, and any others that `build_params` added."""
        others = self._average.like.keys() - self._copy.members.keys()
        values = self._copy.read() if others else {}
        return self.model.state_dict() | {key: values[key] for key in sorted(others)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._copy.fill()(*args, **kwargs)

    def get_model(self) -> nn.Module:
        """Returns `model`."""
        return self.model

    def get_decay(self) -> float:
        """Returns `decay`."""
        return self.decay

    def build_params(self, state_dict: Mapping[str, Tensor] | None = None) -> None:
        """Sets the averages of these keys. A key that is new is averaged from now on."""
        keys = self._keys_by_name() | {m.path: key for key, m in self._copy.members.items()}
        values = {keys.get(name, name): value for name, value in (state_dict or {}).items()}
        for key in values.keys() & self._average.like.keys():
            check_alike(key, values[key], self._average.like[key])
        self._copy.settle()
        self._copy.amend(values)
        self._plan = None

    def load(self, state_dict: Mapping[str, Tensor], build_params: bool = False) -> None:
        """Loads the keys that `model` has, and with ``build_params`` adds the others."""
        _, unexpected = self._copy.load(state_dict)
        if build_params:
            self.build_params({key: state_dict[key] for key in unexpected})

    def step(self, new_model: nn.Module) -> None:
        """Hands the model's tensors to the daemon."""
        self._copy.settle()
        state = new_model.state_dict(keep_vars=True)
        if self._plan is None or self._plan.keys != list(state):
            self._plan = self._plan_for(new_model, list(state))
        weights = {key: state[saved] for key, saved in self._plan.plain.items()}
        for key in self._plan.exact:
            check_alike(key, weights[key], self._average.like[key])
        with torch.no_grad():
            for key, path in self._plan.computed.items():
                weights[key] = torch.as_tensor(new_model.get_submodule(path).weight)
        decay = self.decay
        self._copy.update(weights, decay, lambda: Constant(decay), self._plan.rules)

    def apply(self, model: _Module) -> _Module:
        """Loads the average into the model, as far as their keys agree."""
        with self._copy.on_host() as module:
            state = module.state_dict()
        self._average.end_loans(list(model.parameters()))
        _native.complete(lambda: model.load_state_dict(state, strict=False))
        return model

    def save_pretrained(
        self, model_path: str | os.PathLike[str], safe_serialization: bool = True
    ) -> None:
        """Leaves ``diffusion_pytorch_model.safetensors`` and ``config.json``, whatever the flag."""
        folder = Path(model_path)
        with self._copy.on_host() as module:
            if is_instance(module, "diffusers.models.modeling_utils", "ModelMixin"):
                save: Any = module.save_pretrained
                save(folder, safe_serialization=True, max_shard_size=2**62)
            else:
                _save_plain(module, folder)
        # A loader could prefer an older average in the other format.
        (folder / f"{_WEIGHTS}.bin").unlink(missing_ok=True)

    def _keys_by_name(self) -> dict[str, str]:
        return {name: key for key in self._average.like for name in self._average.naming.of(key)}

    def _plan_for(self, model: nn.Module, saved_keys: list[str]) -> _Plan:
        keys = self._keys_by_name()
        plain: dict[str, str] = {}
        computed: dict[str, str] = {}
        new = []
        for entry in entries_of(model):
            name, found, where = entry.name, plain, entry.key
            if f".{name}".endswith(f".{_ORIGINAL}"):
                name, found = name.removesuffix(_ORIGINAL) + "weight", computed
                where = where.removesuffix(_ORIGINAL).removesuffix(".")
            if "version" in name or "parametrizations" in name.split("."):
                continue
            if name in keys:
                found.setdefault(keys[name], where)
            else:
                new.append(name)
        if new:
            message = (
                f'model "{self.sidecar_name}": {names_text(new)} will not be averaged: the model '
                "that the average was built from has no such key; build_params adds keys"
            )
            warnings.warn(message, AverageWarning, stacklevel=3)
        kept = self._average.like.keys() - plain.keys() - computed.keys()
        exact = [key for key in plain if is_integral(self._average.like[key])]
        return _Plan(saved_keys, plain, computed, Rules(kept=frozenset(kept)), exact)


def _save_plain(module: nn.Module, folder: Path) -> None:
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    # The format has no ties, so each name gets memory of its own.
    tensors = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    save_file(tensors, folder / f"{_WEIGHTS}.safetensors", metadata={"format": "pt"})
    config: Any = getattr(module, "config", {})
    settings = config.to_dict() if hasattr(config, "to_dict") else dict(config)
    (folder / "config.json").write_text(json.dumps(settings, indent=2, default=str))
