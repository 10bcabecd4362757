"""Exponential moving averages of a model's weights, kept by a daemon beside the trainer."""

# First, since it refuses an old torch before anything fails on it.
from ema_sidecar._torch import _releases  # noqa: F401

# isort: split
from ema_sidecar._client import Client
from ema_sidecar._credentials import Credentials
from ema_sidecar._errors import (
    AccessDenied,
    AlreadyExists,
    AverageWarning,
    Error,
    InvalidArgument,
    LimitReached,
    Mismatch,
    NotFound,
    StepError,
    TrainerCrashed,
    Unavailable,
)
from ema_sidecar._importing._import_checkpoint import import_checkpoint
from ema_sidecar._native import version as __version__
from ema_sidecar._schedules import (
    Constant,
    Cosine,
    ExponentialWarmup,
    HalfLife,
    InversePower,
    PostHoc,
    PowerFunction,
    Ramp,
    Schedule,
    Uniform,
)
from ema_sidecar._snapshot import Snapshot
from ema_sidecar._stats import ModelStats, ShardStats, TrackStats
from ema_sidecar._sweep import Sweep, SweepPoint, sweep
from ema_sidecar._tracker import Tracker

__all__ = [
    "AccessDenied",
    "AlreadyExists",
    "AverageWarning",
    "Client",
    "Constant",
    "Cosine",
    "Credentials",
    "Error",
    "ExponentialWarmup",
    "HalfLife",
    "InvalidArgument",
    "InversePower",
    "LimitReached",
    "Mismatch",
    "ModelStats",
    "NotFound",
    "PostHoc",
    "PowerFunction",
    "Ramp",
    "Schedule",
    "ShardStats",
    "Snapshot",
    "StepError",
    "Sweep",
    "SweepPoint",
    "TrackStats",
    "Tracker",
    "TrainerCrashed",
    "Unavailable",
    "Uniform",
    "__version__",
    "import_checkpoint",
    "sweep",
]
