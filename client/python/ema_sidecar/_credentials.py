"""Tokens and certificates, for a daemon that asks for them."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from ema_sidecar import _arguments, _native


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """What a client shows to a daemon, and whom it trusts.

    A field that is None comes from the environment: ``$EMA_SIDECAR_TOKEN``,
    ``$EMA_SIDECAR_TOKEN_FILE``, ``$EMA_SIDECAR_TLS_CA``, and so on. The TLS fields are PEM files,
    and apply to a TCP address alone. Any of them turns TLS on.
    """

    token: str | None = field(default=None, repr=False)
    """The token itself."""
    token_file: str | os.PathLike[str] | None = None
    """A file that holds it."""
    tls_ca: str | os.PathLike[str] | None = None
    """Who signed the daemon's certificate, or ``"system"`` for the machine's list."""
    tls_cert: str | os.PathLike[str] | None = None
    """This client's certificate, for mutual TLS."""
    tls_key: str | os.PathLike[str] | None = None
    """Its key."""


def native_credentials(credentials: Credentials | None) -> _native.Credentials:
    given = Credentials() if credentials is None else credentials
    if not isinstance(given, Credentials):
        raise TypeError(f"credentials must be ema_sidecar.Credentials, not {type(given).__name__}")
    files = given.token_file, given.tls_ca, given.tls_cert, given.tls_key
    paths = ("" if file is None else os.fspath(file) for file in files)
    return _native.Credentials(_arguments.optional_text("token", given.token), *paths)
