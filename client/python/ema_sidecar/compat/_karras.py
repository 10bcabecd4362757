"""``KarrasEMA`` and ``PostHocEMA`` of ``ema_pytorch``, with the mathematics of the paper."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from ema_sidecar import _native
from ema_sidecar._errors import AverageWarning, InvalidArgument, StepError
from ema_sidecar._schedules import PowerFunction, Schedule
from ema_sidecar._torch._values import overflows
from ema_sidecar.compat._options import Options
from ema_sidecar.compat._wrapper import Wrapper

_PREFIX = "ema_model."
_LARGEST_QUIET_ERROR = 0.05


def _gamma_of(sigma_rel: float | None, gamma: float | None) -> float:
    if (sigma_rel is None) == (gamma is None):
        raise AssertionError("give either sigma_rel or gamma")
    if sigma_rel is not None:
        try:
            return _native.power_function_gamma(PowerFunction(sigma_rel).sigma_rel)
        except InvalidArgument:
            if not 0 < abs(sigma_rel) < math.inf:
                raise
        # Beyond a uniform mean's width: the paper's cubic, by its companion matrix.
        t = sigma_rel**-2
        rows = [[-7, t - 16, t - 12], [1, 0, 0], [0, 1, 0]]
        roots = torch.linalg.eigvals(torch.tensor(rows, dtype=torch.float64, device="cpu"))
        return float(roots.real.max())
    if gamma is None or not math.isfinite(gamma):
        raise InvalidArgument(f"gamma must be a finite number, not {gamma}")
    return gamma


class _NoCheckpoints(StepError, ValueError):
    """The original raises a ``ValueError``."""


class KarrasEMA(Wrapper):
    """Takes the original's arguments and the `Options`.

    Its decay is the paper's, over all the steps since the last update.
    """

    def __init__(
        self,
        model: nn.Module,
        sigma_rel: float | None = None,
        gamma: float | None = None,
        ema_model: nn.Module | Callable[[], nn.Module] | None = None,
        update_every: int = 100,
        frozen: bool = False,
        param_or_buffer_names_no_ema: Collection[str] = frozenset(),
        ignore_names: Collection[str] = frozenset(),
        ignore_startswith_names: Collection[str] = frozenset(),
        allow_different_devices: bool = False,
        move_ema_to_online_device: bool = False,
        **options: Unpack[Options],
    ) -> None:
        gamma = _gamma_of(sigma_rel, gamma)
        filters = param_or_buffer_names_no_ema, ignore_names, ignore_startswith_names
        super().__init__(model, False, *filters, options)
        self.gamma = gamma
        self.frozen = frozen
        self.update_every = update_every
        self.allow_different_devices = allow_different_devices
        self.move_ema_to_online_device = move_ema_to_online_device
        if ema_model is not None and not isinstance(ema_model, nn.Module):
            ema_model = ema_model()
        self._build(ema_model)

    @property
    def beta(self) -> float:
        """The decay of an update at the present step."""
        step = int(self.step)
        return float((max(step - self.update_every, 0) / max(step, 1)) ** (self.gamma + 1))

    def update(self) -> None:
        """Counts a step, and hands the weights to the daemon if an update is due."""
        if self._count_step() % self.update_every != 0:
            return
        if self.initted:
            self._blend_in_update(KarrasEMA.update_moving_average, lambda: self.beta, self.frozen)
        else:
            self._copy_in_update()
            self.initted.fill_(True)

    def update_moving_average(self, ma_model: nn.Module, current_model: nn.Module) -> None:
        """Moves the first model towards the second. The daemon does that for `ema_model`."""
        if not self.frozen:
            self._move(ma_model, current_model, self.beta)

    def iter_all_ema_params_and_buffers(self) -> Iterator[Tensor]:
        """Yields those tensors of `ema_model` that are averaged."""
        model = self.ema_model
        for name, tensor in (*self.get_params_iter(model), *self.get_buffers_iter(model)):
            if self._is_averaged(name):
                yield tensor

    def _is_averaged(self, path: str) -> bool:
        return not (
            path in self.ignore_names
            or path in self.param_or_buffer_names_no_ema
            or path.startswith(tuple(self.ignore_startswith_names))
        )

    def _time_of(self, step: int) -> int:
        """The step of the last update up to `step`."""
        return step - (step - 1) % self.update_every

    def _schedule(self) -> Schedule:
        return PowerFunction(_native.power_function_width(self.gamma), every=self.update_every)


class PostHocEMA(nn.Module):
    """Takes the original's arguments and the `Options`, and keeps its folder of checkpoints.

    With a ``name``, the averages are the models ``NAME-0``, ``NAME-1`` and so on.
    """

    def __init__(
        self,
        model: nn.Module,
        ema_model: Callable[[], nn.Module] | None = None,
        sigma_rels: Sequence[float] | None = None,
        gammas: Sequence[float] | None = None,
        checkpoint_every_num_steps: int | Literal["manual"] = 1000,
        checkpoint_folder: str | os.PathLike[str] = "./post-hoc-ema-checkpoints",
        checkpoint_dtype: torch.dtype = torch.float16,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if (sigma_rels is None) == (gammas is None):
            raise AssertionError("give either sigma_rels or gammas")
        if gammas is None:
            gammas = tuple(_gamma_of(width, None) for width in sigma_rels or ())
        if len(gammas) < 2 or len(set(gammas)) < len(gammas):
            raise AssertionError("synthesis needs two widths or more, all different")
        self.maybe_ema_model = ema_model
        self.gammas = gammas
        self.num_ema_models = len(gammas)
        self._model = [model]
        name = kwargs.pop("name", None)
        self.ema_kwargs = kwargs
        self.ema_models = nn.ModuleList(
            KarrasEMA(model, None, gamma, ema_model, name=name and f"{name}-{index}", **kwargs)
            for index, gamma in enumerate(gammas)
        )
        self.checkpoint_folder = Path(checkpoint_folder)
        self.checkpoint_folder.mkdir(exist_ok=True, parents=True)
        self.checkpoint_every_num_steps = checkpoint_every_num_steps
        self.checkpoint_dtype = checkpoint_dtype

    @property
    def model(self) -> nn.Module:
        """The model that is trained."""
        return self._model[0]

    @property
    def step(self) -> Tensor:
        """The number of updates so far."""
        return self._averages()[0].step

    @property
    def device(self) -> torch.device:
        """That of `step`."""
        return self.step.device

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """Lends the optimizer's parameters from now on. Only one average can borrow them."""
        for average in self._averages():
            average.attach(optimizer)

    def copy_params_from_model_to_ema(self) -> None:
        """Sets every average to the model's weights."""
        for average in self._averages():
            average.copy_params_from_model_to_ema()

    def copy_params_from_ema_to_model(self) -> None:
        """Writes the last average into the model."""
        self._averages()[-1].copy_params_from_ema_to_model()

    def update(self) -> None:
        """Updates the averages, and writes them to the folder if that is due."""
        for average in self._averages():
            average.update()
        every = self.checkpoint_every_num_steps
        if every != "manual" and int(self.step) % every == 0:
            self.checkpoint()

    def checkpoint(self) -> None:
        """Writes each average as ``INDEX.STEP.pt``, whole or not at all."""
        for index, average in enumerate(self._averages()):
            path = self.checkpoint_folder / f"{index}.{int(self.step)}.pt"
            partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
            try:
                with partial.open("wb") as file:
                    torch.save(
                        {k: self._narrowed(v) for k, v in average.state_dict().items()}, file
                    )
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def synthesize_ema_model(
        self, gamma: float | None = None, sigma_rel: float | None = None, step: int | None = None
    ) -> KarrasEMA:
        """Makes an average of any width from the folder, by default at its last step."""
        gamma = _gamma_of(sigma_rel, gamma)
        result = KarrasEMA(self.model, None, gamma, self.maybe_ema_model, **self.ema_kwargs)
        time, files = self._files_for(step)
        profiles = [(float(when), self.gammas[index]) for when, index in files]
        weights, error = _native.solve_mix(profiles, (time, gamma))
        if error > _LARGEST_QUIET_ERROR:
            message = (
                f"the checkpoints are too few for this average: its profile is {error:.0%} off"
            )
            warnings.warn(message, AverageWarning, stacklevel=2)
        paths = list(files.values())
        # The sum is of differences from the newest, so a value that never changed stays as it is.
        anchor = _load(paths[-1])
        state = dict(anchor)
        keys = [
            key
            for key, value in anchor.items()
            if (value.is_floating_point() or value.is_complex())
            and result._is_averaged(key.removeprefix(_PREFIX))
        ]
        for key in keys:
            dtype = torch.promote_types(anchor[key].dtype, torch.float32)
            state[key] = anchor[key].to(dtype, copy=True)
        for path, weight in zip(paths[:-1], weights, strict=False):
            values = _load(path) if weight else {}
            for key in values.keys() & keys:
                difference = values[key].to(state[key].dtype) - anchor[key]
                state[key].add_(difference.nan_to_num_(0, 0, 0), alpha=weight)  # As in a mask.
        result.load_state_dict(state | {"initted": result.initted, "step": result.step})
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(average(*args, **kwargs) for average in self._averages())

    def _averages(self) -> list[KarrasEMA]:
        return cast("list[KarrasEMA]", list(self.ema_models))

    def _narrowed(self, value: Tensor) -> Tensor:
        fits = value.is_floating_point() and not overflows(value, self.checkpoint_dtype)
        return value.to("cpu", self.checkpoint_dtype if fits else None, copy=True)

    def _files_for(self, step: int | None) -> tuple[int, dict[tuple[int, int], Path]]:
        """The time of `step`, and by time and index the files up to the first that reach it."""
        found = sorted(
            (int(match[2]), int(match[1]), path)
            for path in self.checkpoint_folder.iterdir()
            if (match := re.fullmatch(r"(\d+)\.([1-9]\d*)\.pt", path.name))
        )
        if not found:
            raise _NoCheckpoints(f"{self.checkpoint_folder} has no checkpoints yet")
        if (index := max(index for _, index, _ in found)) >= len(self.gammas):
            raise InvalidArgument(
                f"{self.checkpoint_folder} has {index + 1} averages, not {len(self.gammas)}"
            )
        last = found[-1][0]
        step = last if step is None else step
        if not 1 <= step <= last:
            raise AssertionError(f"step must be between 1 and the last checkpoint's {last}")
        time_of = self._averages()[0]._time_of
        end = min(saved for saved, _, _ in found if saved >= step)
        files = {(time_of(saved), index): path for saved, index, path in found if saved <= end}
        return time_of(step), files


def _load(path: Path) -> dict[str, Tensor]:
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return {key: value for key, value in state.items() if key.startswith(_PREFIX)}
