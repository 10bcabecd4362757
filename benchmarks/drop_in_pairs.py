"""Each drop-in with its original, behind one interface."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import ema_pytorch
import timm.utils
import torch
import torch_ema
from diffusers.training_utils import EMAModel
from torch import Tensor, nn
from torch.optim import swa_utils

from ema_sidecar import compat

DECAY = 0.99


class StandIn:
    """For an original that cannot be installed: only its arithmetic, a tensor at a time."""

    def __init__(self, tensors: Iterable[Tensor], decay_at: Callable[[int], float]) -> None:
        self.shadow_params = [tensor.detach().clone() for tensor in tensors]
        self._decay_at = decay_at
        self._step = 0

    @torch.no_grad()
    def step(self, tensors: Iterable[Tensor]) -> None:
        self._step += 1
        for shadow, tensor in zip(self.shadow_params, tensors, strict=True):
            shadow.lerp_(tensor, 1 - self._decay_at(self._step))


@dataclass(frozen=True)
class Side:
    # Takes the model, and for a drop-in the address too.
    build: Callable[..., Any]
    update: Callable[[Any, nn.Module], object]
    averages: Callable[[Any], Iterable[Tensor]]


def _of_list(kind: Callable[..., Any], method: str, **settings: Any) -> Side:
    return Side(
        lambda model, **options: kind(model.parameters(), **settings, **options),
        lambda ema, model: getattr(ema, method)(model.parameters()),
        lambda ema: ema.shadow_params,
    )


def _of_module(kind: Callable[..., Any], method: str, child: str, **settings: Any) -> Side:
    return Side(
        functools.partial(kind, **settings),
        lambda ema, model: getattr(ema, method)(model) if child != "ema_model" else ema.update(),
        lambda ema: getattr(ema, child).parameters(),
    )


def _stand_in(decay_at: Callable[[int], float]) -> Side:
    return _of_list(StandIn, "step", decay_at=decay_at)


def _both(make: Callable[..., Side], ours: Any, theirs: Any, *args: str, **kw: Any) -> list[Side]:
    return [make(kind, *args, **kw) for kind in (ours, theirs)]


# The drop-in, and then the original. A star marks a stand-in.
PAIRS: dict[str, list[Side]] = {
    "diffusers": _both(_of_list, compat.diffusers.EMAModel, EMAModel, "step"),
    "ema_pytorch": _both(
        _of_module,
        *(compat.ema_pytorch.EMA, ema_pytorch.EMA, "update", "ema_model"),
        update_every=1,
        update_after_step=0,
    ),
    "fme*": [
        Side(
            functools.partial(compat.fme.EMATracker, decay=DECAY),
            lambda ema, model: ema(model),
            lambda ema: ema.get_state()["ema_params"].values(),
        ),
        _stand_in(lambda n: min(DECAY, (1 + n) / (10 + n))),
    ],
    "dreambooth*": [
        _of_module(compat.dreambooth.EMAModel, "step", "model", decay=DECAY),
        _stand_in(lambda _: DECAY),
    ],
    "textual_inversion*": [
        _of_list(compat.textual_inversion.EMAModel, "step"),
        _stand_in(lambda n: 1 - n ** (-2 / 3)),
    ],
    "torch_ema": _both(
        _of_list,
        *(compat.torch_ema.ExponentialMovingAverage, torch_ema.ExponentialMovingAverage, "update"),
        decay=DECAY,
    ),
    "timm": _both(
        _of_module, compat.timm.ModelEmaV3, timm.utils.ModelEmaV3, "update", "module", decay=DECAY
    ),
    "swa_utils": _both(
        _of_module,
        *(compat.swa_utils.AveragedModel, swa_utils.AveragedModel, "update_parameters", "module"),
        multi_avg_fn=swa_utils.get_ema_multi_avg_fn(DECAY),
    ),
}
