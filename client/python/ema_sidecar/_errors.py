"""The exceptions and the warning of this package."""


class Error(Exception):
    """The base of every error that this package raises."""

    __module__ = "ema_sidecar"


class NotFound(Error):
    """There is no such model, track or tensor."""

    __module__ = "ema_sidecar"


class AlreadyExists(Error):
    """The model's name is taken."""

    __module__ = "ema_sidecar"


class Unavailable(Error):
    """The daemon is gone or hung, or a wait timed out."""

    __module__ = "ema_sidecar"


class TrainerCrashed(Unavailable):
    """The run that was being watched ended without finishing."""

    __module__ = "ema_sidecar"


class Mismatch(Error):
    """A tensor's name, shape or dtype is not the one that was expected."""

    __module__ = "ema_sidecar"


class StepError(Error):
    """A step is not ahead of the last one, is too far ahead, or had to be named and was not."""

    __module__ = "ema_sidecar"


class InvalidArgument(Error, ValueError):
    """An argument makes no sense, or a cast would overflow."""

    __module__ = "ema_sidecar"


class LimitReached(Error):
    """The daemon is at one of its limits, or memory is short."""

    __module__ = "ema_sidecar"


class AccessDenied(Error):
    """A token or a certificate is missing, wrong, or only good for reading."""

    __module__ = "ema_sidecar"


class AverageWarning(RuntimeWarning):
    """Training goes on, but the average is not quite what was asked for."""

    __module__ = "ema_sidecar"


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


def kind_of(code: str) -> type[Error]:
    """Returns the exception that the extension raises for a status code."""
    return _KINDS.get(code, Error)
