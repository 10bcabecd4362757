import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BIN


@pytest.fixture
def daemon_of_page(new_daemon, tmp_path, monkeypatch):
    """A daemon with checkpoints, at the default address. The test runs in an empty folder."""
    daemon = new_daemon().start()
    monkeypatch.setenv("EMA_SIDECAR_ADDRESS", daemon.address)
    monkeypatch.setenv("EMA_SIDECAR_STATE_DIR", str(daemon.state))
    monkeypatch.chdir(tmp_path)
    return daemon


@pytest.fixture
def shell(tmp_path):
    """Runs commands as a reader of the manual would, and returns their output."""

    def run(commands):
        settings = {"PATH": f"{BIN}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
        # Unbuffered, two scripts that print at once would mix their lines.
        settings["PYTHONUNBUFFERED"] = ""
        command = ["sh", "-ec", commands]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | settings, text=True)

    return run
