"""Finds the averaging length that scores best."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsFloat, TypeVar

import torch

from ema_sidecar import _arguments
from ema_sidecar._client import Client
from ema_sidecar._errors import InvalidArgument
from ema_sidecar._schedules import PowerFunction
from ema_sidecar._snapshot import Snapshot
from ema_sidecar._stats import ModelStats
from ema_sidecar._torch import _entries, _shards
from ema_sidecar._torch._swap import KeptWeights, Swap

Model = TypeVar("Model", bound=_entries.Source)

_WIDTHS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.10, 0.125, 0.15, 0.20, 0.25)
# What one pass over the archive makes by default, and at most.
_PASS_BYTES = 4 << 30
_PASS_WIDTHS = 64
_BAR_COLUMNS = 30
_DOUBTFUL_ERROR = 0.05  # Above which the daemon warns.


@dataclass(frozen=True)
class SweepPoint:
    """The score of one average."""

    sigma_rel: float
    """The average's width."""
    score: float
    """What the function `score` returned for it."""
    profile_error: float
    """As `Snapshot.profile_error`."""


@dataclass(frozen=True)
class Sweep:
    """What `sweep` found. As a string it is a table."""

    name: str
    """The model's name."""
    step: int
    """The step that the averages are of."""
    points: list[SweepPoint]
    """From the narrowest average to the widest."""
    best: SweepPoint | None
    """None if no score was a finite number."""

    def __str__(self) -> str:
        scores = [point.score for point in self.points if math.isfinite(point.score)]
        low, high = min(scores, default=0), max(scores, default=0)
        lines = [
            f'model "{self.name}" at step {self.step}',
            "sigma_rel  profile error         score",
        ]
        for point in self.points:
            bar = ""
            if math.isfinite(point.score):
                bar = "#" * (
                    1 + round((_BAR_COLUMNS - 1) * (point.score - low) / (high - low or 1))
                )
            row = f"{point.sigma_rel:9.4g}  {point.profile_error:13.2%}  {point.score:12.6g}  {bar}"
            lines.append(f"{row}  <- best" if point is self.best else row.rstrip())
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str], label: str = "score") -> None:
        """Draws the score against ``sigma_rel``.

        Args:
            path: The file, such as a PNG or an SVG.
            label: Of the score's axis.
        """
        figure = _new_figure()
        axes = figure.subplots()
        axes.plot([p.sigma_rel for p in self.points], [p.score for p in self.points], "o-")
        if doubtful := [p for p in self.points if p.profile_error > _DOUBTFUL_ERROR]:
            places = [p.sigma_rel for p in doubtful], [p.score for p in doubtful]
            axes.plot(*places, "rx", markersize=10, zorder=3, label="the archive is too sparse")
        if best := self.best:
            mark = f"best: {best.score:.4g} at {best.sigma_rel:g}"
            axes.plot(best.sigma_rel, best.score, "*", markersize=15, label=mark)
            axes.legend()
        axes.set_title(f"{self.name} at step {self.step}", parse_math=False)
        axes.set(xlabel="averaging length (sigma_rel)", ylabel=label)
        axes.grid(alpha=0.3)
        figure.savefig(path)


def sweep(
    model: Model,
    score: Callable[[Model], SupportsFloat],
    name: str,
    sigma_rels: Iterable[float] = _WIDTHS,
    *,
    client: Client | None = None,
    step: int | None = None,
    higher_is_better: bool = False,
    save_best: str | os.PathLike[str] | None = None,
    plot: str | os.PathLike[str] | None = None,
    at_once: int | None = None,
    quiet: bool = False,
) -> Sweep:
    """Scores averages of a range of widths from a `PostHoc` run, and prints a table.

    Args:
        model: Each average is loaded into it in turn. It gets its own weights back at the end.
        score: Is given the model, in whatever mode that is, and returns a number.
        name: The model's name in the daemon.
        sigma_rels: The widths to try. By default ten, from 0.01 to 0.25.
        client: By default, one for the default address.
        step: By default the present one. If the job is running and the widths take more than one
            pass, it is the newest archived one, which stays as it is.
        higher_is_better: By default the lowest score is the best, as for a loss.
        save_best: A safetensors file to write the best average to. If no score is finite, that is
            an error.
        plot: An image file to draw the scores into. It needs matplotlib.
        at_once: The widths of one pass over the archive. By default as many as fit in 4 GiB.
        quiet: Prints nothing.
    """
    widths = sorted(set(_arguments.numbers("sigma_rels", sigma_rels)))
    _check_before_scoring(widths, save_best, plot)
    client = Client() if client is None else client
    stats = client.stats(name)
    passes = _passes(widths, stats, at_once)
    if step is None and len(passes) > 1 and stats.state == "running" and stats.archived_steps:
        step = stats.archived_steps[-1]

    sign = -1 if higher_is_better else 1
    points: list[SweepPoint] = []
    best: tuple[SweepPoint, Snapshot] | None = None

    @Swap(lambda: KeptWeights(model, []), _keep_all)
    def score_all() -> None:
        nonlocal step, best
        for some in passes:
            snapshots = client.synthesize(name, some, step=step, progress=False if quiet else None)
            step = snapshots[0].step
            for width in some:
                snapshot = snapshots.pop(0)
                snapshot.load_into(model)
                value = _as_number(score(model))
                points.append(SweepPoint(width, value, snapshot.profile_error or 0.0))
                if math.isfinite(value) and (best is None or sign * value < sign * best[0].score):
                    best = points[-1], snapshot
                if save_best is None or best is None or best[1] is not snapshot:
                    snapshot.close()

    score_all()
    assert step is not None
    result = Sweep(name, step, points, best[0] if best else None)
    if not quiet:
        print(result)
    if plot is not None:
        result.plot(plot)
    if save_best is not None:
        if best is None:
            raise InvalidArgument("no score was a finite number, so there is no best to save")
        best[1].save(save_best)
    return result


def _as_number(score: object) -> float:
    detached = score.detach() if isinstance(score, torch.Tensor) else score
    return _arguments.number("the result of score", detached)


def _new_figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("a plot needs matplotlib: pip install matplotlib") from error
    return Figure(figsize=(6, 3.8), dpi=120, layout="constrained")


def _check_before_scoring(
    widths: list[float],
    save_best: str | os.PathLike[str] | None,
    plot: str | os.PathLike[str] | None,
) -> None:
    """Scoring can take hours, so what would fail afterwards fails now."""
    for width in widths:
        PowerFunction(width)
    for argument, path in ("save_best", save_best), ("plot", plot):
        if path is None:
            continue
        if Path(path).is_dir() or not os.access(Path(path).parent, os.W_OK | os.X_OK):
            raise InvalidArgument(f"{argument}: {os.fspath(path)} is no file that can be written")
    if plot is not None:
        formats = _new_figure().canvas.get_supported_filetypes()
        if Path(plot).suffix[1:].lower() not in formats:
            raise InvalidArgument(f"plot must end in one of .{', .'.join(formats)}")


def _passes(widths: list[float], stats: ModelStats, at_once: int | None) -> list[list[float]]:
    if at_once is None:
        track_bytes = max(track.bytes for track in stats.tracks.values())
        at_once = min(max(_PASS_BYTES // max(track_bytes, 1), 1), _PASS_WIDTHS)
    if not 1 <= _arguments.integer("at_once", at_once) <= _PASS_WIDTHS:
        raise InvalidArgument(f"at_once must be between 1 and {_PASS_WIDTHS}, not {at_once}")
    return [widths[first : first + at_once] for first in range(0, len(widths), at_once)]


def _keep_all(kept: KeptWeights) -> None:
    entries = _shards.local_entries(kept.source)
    kept.keep(entry for entry in entries if not _entries.why_unreadable(entry.tensor))
