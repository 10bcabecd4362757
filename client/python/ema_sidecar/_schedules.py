"""Decay schedules. They are plain data, which the daemon evaluates."""

import abc
from dataclasses import dataclass

from ema_sidecar import _native
from ema_sidecar._arguments import integer, number, optional_number


@dataclass(frozen=True, kw_only=True)
class Schedule(abc.ABC):
    """The decay ``d`` of each step ``n``, from 1, for ``average = d*average + (1-d)*weights``.

    Attributes:
        start: The average follows the weights up to this step, and ``n`` counts from there.
        every: Only every so many steps is sent. The decays of the steps in between are
            multiplied up, so the average reaches just as far back.
    """

    start: int = 0
    every: int = 1

    def __post_init__(self) -> None:
        to_native(self)

    @abc.abstractmethod
    def _curve(self) -> object: ...


def to_native(schedule: Schedule) -> _native.Schedule:
    """Also validates it."""
    start, every = integer("start", schedule.start), integer("every", schedule.every)
    return _native.Schedule(schedule._curve(), start, every)


@dataclass(frozen=True)
class Constant(Schedule):
    """``d = decay``. With ``debias``, the initial weights get no share of the average."""

    decay: float
    debias: bool = False

    def _curve(self) -> object:
        return _native.Constant(number("decay", self.decay), bool(self.debias))


@dataclass(frozen=True)
class Ramp(Schedule):
    """``d = min(decay, (1+n) / (10+n))``."""

    decay: float

    def _curve(self) -> object:
        return _native.Ramp(number("decay", self.decay))


@dataclass(frozen=True)
class InversePower(Schedule):
    """0 at first, then ``1 - (1 + (n-1)/inv_gamma)**-power`` within ``min_decay`` and ``decay``."""

    decay: float
    inv_gamma: float = 1
    power: float = 2 / 3
    min_decay: float = 0

    def _curve(self) -> object:
        return _native.InversePower(
            number("decay", self.decay),
            number("inv_gamma", self.inv_gamma),
            number("power", self.power),
            number("min_decay", self.min_decay),
        )


@dataclass(frozen=True)
class HalfLife(Schedule):
    """The share of the past halves in so many ``steps``, or else ``samples``.

    With ``samples``, every push must say how many it covers. ``rampup`` holds the half-life to
    that fraction of the run so far.
    """

    steps: float | None = None
    samples: float | None = None
    rampup: float | None = None

    def _curve(self) -> object:
        return _native.HalfLife(
            optional_number("steps", self.steps),
            optional_number("samples", self.samples),
            optional_number("rampup", self.rampup),
        )


@dataclass(frozen=True)
class ExponentialWarmup(Schedule):
    """``d = decay * (1 - exp(-n / tau))``."""

    decay: float
    tau: float

    def _curve(self) -> object:
        return _native.ExponentialWarmup(number("decay", self.decay), number("tau", self.tau))


@dataclass(frozen=True)
class Cosine(Schedule):
    """``d`` rises from ``base`` to 1 along half a cosine, over ``total_steps``."""

    base: float
    total_steps: int

    def _curve(self) -> object:
        return _native.Cosine(number("base", self.base), integer("total_steps", self.total_steps))


@dataclass(frozen=True)
class Uniform(Schedule):
    """``d = 1 - 1/n``: the plain mean of all steps, as in stochastic weight averaging."""

    def _curve(self) -> object:
        return _native.Uniform()


@dataclass(frozen=True)
class PowerFunction(Schedule):
    """An average whose width is ``sigma_rel`` times the length of the run, however long that is.

    It counts samples if the pushes give them, and steps otherwise.
    """

    sigma_rel: float

    def _curve(self) -> object:
        return _native.PowerFunction(number("sigma_rel", self.sigma_rel))
