"""The demo, the C++ example and the code in the docs run as a user would run them."""

import re
import subprocess
import sys

import pytest

from harness import BIN, ROOT


def test_the_demo_reports_a_right_average_and_saves_its_plot(tmp_path):
    command = [sys.executable, ROOT / "examples/demo/run.py", "--steps", "60"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "applied 60 steps" in result.stdout
    assert "(shm, lend)" in result.stdout
    assert 0 < float(re.search(r"float64 reference: (\S+)", result.stdout)[1]) < 1e-5
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_cpp_example_lends_and_its_average_beats_its_weights(client):
    result = subprocess.run([BIN / "train_example"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    raw, average = map(float, re.search(r"weights (\S+), average (\S+)", result.stdout).groups())
    assert average < raw
    stats = client.stats("cpp-example")
    assert (stats.applied, stats.capture, stats.state) == (600, "lend", "finished")


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/migrating.md", "docs/protocol.md"]
)
def test_the_python_in_a_page_runs(page, new_daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("EMA_SIDECAR_ADDRESS", new_daemon().start().address)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    outputs = "--python_out=.", "--grpc_python_out=."
    protos = (ROOT / "proto").rglob("*.proto")
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/proto", *outputs, *protos]
    subprocess.run(protoc, check=True, cwd=tmp_path)
    command = [sys.executable, "-c", "\n".join(blocks)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
