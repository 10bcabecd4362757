"""The averages that live in the trainer, each in every setting that might be its fastest."""

import copy
import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median

import ema_pytorch
import torch
import torch_ema
from diffusers.training_utils import EMAModel
from timm.utils.model_ema import ModelEmaV3
from torch import Tensor, nn
from torch.optim import swa_utils

from measure import DECAY, sample, timed

# torch.compile would take hours over 20,000 tensors, so there it gets groups of this many.
_GROUP = 50


@dataclass(frozen=True)
class Average:
    update: Callable[[], object]
    shadow: list[Tensor]  # For each parameter.


Setting = Callable[[nn.Module], Average]


def _shadow_of(weights: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().to(torch.float32, copy=True) for tensor in weights]


def _diffusers(model: nn.Module, *, foreach: bool) -> Average:
    weights: list[Tensor] = list(model.parameters())
    ema = EMAModel(_shadow_of(weights), decay=DECAY, min_decay=DECAY, foreach=foreach)
    ema.optimization_step = 1
    return Average(lambda: ema.step(weights), ema.shadow_params)


def _ema_pytorch(model: nn.Module, *, foreach: bool) -> Average:
    shadow = copy.deepcopy(model).float()
    settings = {"update_after_step": 0, "update_every": 1, "min_value": DECAY, "coerce_dtype": True}
    ema = ema_pytorch.EMA(model, shadow, DECAY, use_foreach=foreach, **settings)
    ema.initted.fill_(True)
    ema.step.fill_(2)
    return Average(ema.update, list(shadow.parameters()))


def _timm(model: nn.Module, *, foreach: bool) -> Average:
    # Its usual walk is over the state dict, where it blends a tied tensor twice.
    ema = ModelEmaV3(model, DECAY, foreach=foreach, exclude_buffers=True).float()
    return Average(lambda: ema.update(model), list(ema.module.parameters()))


def _averaged_model(model: nn.Module, *, foreach: bool) -> Average:
    if foreach:
        ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(DECAY))
    else:
        ema = swa_utils.AveragedModel(model, avg_fn=lambda s, w, _: s.lerp_(w.float(), 1 - DECAY))
    ema.float().n_averaged.fill_(1)
    return Average(lambda: ema.update_parameters(model), list(ema.module.parameters()))


def _torch_ema(model: nn.Module) -> Average:
    ema = torch_ema.ExponentialMovingAverage(model.parameters(), DECAY, use_num_updates=False)
    ema.to(dtype=torch.float32)
    return Average(ema.update, ema.shadow_params)


def _lerp(shadow: list[Tensor], weights: list[Tensor]) -> None:
    if weights[0].dtype != torch.float32:
        weights = [tensor.float() for tensor in weights]
    torch._foreach_lerp_(shadow, weights, 1 - DECAY)


def _scale_and_add(shadow: list[Tensor], weights: list[Tensor]) -> None:
    torch._foreach_mul_(shadow, DECAY)
    torch._foreach_add_(shadow, weights, alpha=1 - DECAY)


def _bare(
    model: nn.Module,
    blend: Callable[[list[Tensor], list[Tensor]], None] = _lerp,
    *,
    compiled: bool = False,
) -> Average:
    weights = [parameter.detach() for parameter in model.parameters()]
    shadow = _shadow_of(weights)
    if compiled:
        torch.compiler.reset()
        blend = torch.compile(blend, dynamic=False, fullgraph=True)
    size = _GROUP if compiled and len(weights) > 1000 else len(weights)
    groups = [(shadow[i : i + size], weights[i : i + size]) for i in range(0, len(weights), size)]

    def update() -> None:
        for group in groups:
            blend(*group)

    return Average(update, shadow)


def _both(setting: Callable[..., Average]) -> list[Setting]:
    return [partial(setting, foreach=True), partial(setting, foreach=False)]


DIFFUSERS = "diffusers", "diffusers, foreach"
PEERS: dict[str, list[Setting]] = {
    DIFFUSERS[0]: [partial(_diffusers, foreach=False)],
    DIFFUSERS[1]: [partial(_diffusers, foreach=True)],
    "ema-pytorch": _both(_ema_pytorch),
    "timm": _both(_timm),
    "AveragedModel": _both(_averaged_model),
    "torch_ema": [_torch_ema],
    "foreach": [_bare, partial(_bare, blend=_scale_and_add)],
    "foreach, compiled": [partial(_bare, compiled=True)],
}


def _time(setting: Setting, model: nn.Module, steps: int, to_beat: float) -> list[float]:
    """Empty if this setting cannot keep an fp32 shadow of these weights, or is clearly slower."""
    average = setting(model)
    for tensor in average.shadow[::7]:
        tensor.detach().zero_()  # Or it would equal the weights, whatever the update did.
    before, weights = sample(average.shadow), sample(model.parameters())
    try:
        average.update()
    except RuntimeError as error:
        if "dtype" in str(error) and next(model.parameters()).dtype != torch.float32:
            return []
        raise
    if {tensor.dtype for tensor in average.shadow} != {torch.float32}:
        raise AssertionError("a peer's shadow is not fp32")
    torch.testing.assert_close(
        sample(average.shadow), before.lerp(weights, 1 - DECAY), rtol=1e-2, atol=1e-7
    )
    seconds = [timed(average.update) for _ in range(min(steps, 2))]
    if min(seconds) > 1.3 * to_beat:
        return []
    return seconds + [timed(average.update) for _ in range(steps - 2)]


def updates(model: nn.Module, steps: int) -> Iterator[tuple[str, int, list[float]]]:
    """Yields each peer that can, the number of its fastest setting, and that one's seconds."""
    for name, settings in PEERS.items():
        best, to_beat = None, math.inf
        for number, setting in enumerate(settings):
            if (seconds := _time(setting, model, steps, to_beat)) and median(seconds) < to_beat:
                best, to_beat = (name, number, seconds), median(seconds)
            gc.collect()
        if best:
            yield best
