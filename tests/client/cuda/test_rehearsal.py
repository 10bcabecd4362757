"""The GPU benchmarks run on the driver's double, so that they still work when a GPU is at hand."""

import subprocess
import sys

from harness import ROOT


def test_every_row_is_measured_and_none_is_judged():
    command = [sys.executable, ROOT / "benchmarks/gpu_report.py", "--rehearse", "--steps=3"]
    result = subprocess.run([*command, "--layers=1"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [line for line in result.stdout.splitlines() if "float" in line]
    assert len(rows) == 2 * 5 * 3 + 4 + 3
    assert not any(word in result.stdout for word in (": met", "MISSED", "not installed"))
