"""The exceptions, the warning and the log of this package."""

import logging

logger = logging.getLogger("ema_sidecar")


class Error(Exception):
    """The base of every error that this package raises."""


class NotFound(Error):
    """There is no such model, track or tensor."""


class AlreadyExists(Error):
    """The model's name is taken."""


class Unavailable(Error):
    """The daemon is gone or hung, or a wait timed out."""


class TrainerCrashed(Unavailable):
    """The run that was being watched ended without finishing."""


class Mismatch(Error):
    """A tensor's name, shape or dtype is not the one that was expected."""


class StepError(Error):
    """A step is not ahead of the last one, is too far ahead, or had to be named and was not."""


class InvalidArgument(Error, ValueError):
    """An argument makes no sense, or a cast would overflow."""


class LimitReached(Error):
    """The daemon is at one of its limits, or memory is short."""


class AccessDenied(Error):
    """A token or a certificate is missing, wrong, or only good for reading."""


class AverageWarning(RuntimeWarning):
    """Training goes on, but the average is not quite what was asked for."""


_KINDS: dict[str, type[Error]] = {
    "NOT_FOUND": NotFound,
    "ALREADY_EXISTS": AlreadyExists,
    "UNAVAILABLE": Unavailable,
    "DATA_LOSS": TrainerCrashed,
    "FAILED_PRECONDITION": Mismatch,
    "OUT_OF_RANGE": StepError,
    "INVALID_ARGUMENT": InvalidArgument,
    "RESOURCE_EXHAUSTED": LimitReached,
    "UNAUTHENTICATED": AccessDenied,
}
# As tracebacks and pickles name them.
for _kind in Error, AverageWarning, *_KINDS.values():
    _kind.__module__ = "ema_sidecar"


def kind_of(code: str) -> type[Error]:
    """Returns the exception that the extension raises for a status code."""
    return _KINDS.get(code, Error)
