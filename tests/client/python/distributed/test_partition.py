"""Two daemons and an evaluator in three network namespaces, over TLS."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import SUPPORT

UNSHARE = ["unshare", "--map-root-user", "--net"]


def test_a_partition_is_an_error_while_it_lasts_and_loses_nothing(tmp_path):
    probe = subprocess.run([*UNSHARE, "sh", "-c", "ip link add type veth"], capture_output=True)
    if probe.returncode != 0:
        pytest.skip(f"network namespaces cannot be made here: {probe.stderr.decode().strip()}")
    certify = (
        "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=e"
    )
    certify += " -keyout daemon.key -out daemon.pem -addext subjectAltName=IP:10.0.0.2,IP:10.0.1.2"
    subprocess.run(certify.split(), cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "token").write_text("sixteen-or-more-characters")
    command = [*UNSHARE, sys.executable, Path(__file__).with_name("partition.py")]
    environment = os.environ | {"PYTHONPATH": str(SUPPORT)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
