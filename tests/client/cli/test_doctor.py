import json
import resource
import shutil

import pytest
import torch

from harness import emactl, short_folder

TRANSPORTS = {"transport stream": "ok", "transport delta": "ok", "transport shm": "ok"}


@pytest.fixture(autouse=True)
def _no_driver(monkeypatch):
    monkeypatch.setenv("EMA_SIDECAR_LIBCUDA", "/no/libcuda.so")


def doctor(*words, status=0):
    """Returns each check's result, and its detail and fix."""
    result = emactl("--json", "doctor", *words)
    assert result.returncode == status, result.stdout + result.stderr
    findings = json.loads(result.stdout)
    return (
        {one["check"]: one["result"] for one in findings},
        {one["check"]: f"{one['detail']} | {one['fix']}" for one in findings},
    )


def test_on_one_machine_all_but_the_gpu_works_and_nothing_is_left(client):
    results, words = doctor()
    working = {"daemon": "ok", "release": "ok", "access": "ok", "device cpu": "ok", **TRANSPORTS}
    assert results == working | {"device cuda": "no", "transport cuda-ipc": "no"}
    assert "/no/libcuda.so" in words["device cuda"]
    assert "fix: to use a GPU: install NVIDIA's driver" in emactl("doctor").stdout
    assert not [name for name in client.models() if name.startswith("emactl-doctor")]


def test_over_tcp_it_says_why_there_is_no_shared_memory(tcp_daemon):
    results, words = doctor("--address", tcp_daemon.address)
    assert (TRANSPORTS | {"transport shm": "no"}).items() <= results.items()
    assert "run the daemon on this machine at a unix: address" in words["transport shm"]


def test_a_gpu_that_was_asked_for_and_is_missing_is_a_failure():
    results, words = doctor("--device", "cuda:63", status=1)
    assert results["device cuda:63"] == "failed"
    assert words["device cuda:63"].endswith("check $CUDA_VISIBLE_DEVICES")


def test_a_gpu_is_tried_only_on_request(double, double_daemon):
    daemon = double_daemon("--no-checkpoints")
    results, words = doctor("--address", daemon.address)
    assert (results["device cuda:1"], daemon.allocated()) == ("untried", 0)
    assert "pass --device cuda:1" in words["device cuda:1"]
    results, _ = doctor("--address", daemon.address, "--device", "cuda:1")
    assert (results["device cuda:1"], results["transport cuda-ipc"]) == ("ok", "ok")

    with double.fault("fail-cuIpcOpenMemHandle_v2", daemon, "1"):
        results, words = doctor("--address", daemon.address, "--device", "cuda:1")
    assert (results["device cuda:1"], results["transport cuda-ipc"]) == ("ok", "no")
    assert "pid: host" in words["transport cuda-ipc"]


def test_each_trouble_with_a_daemon_has_its_own_fix(new_daemon, track, monkeypatch):
    daemon = new_daemon()
    monkeypatch.setenv("EMA_SIDECAR_ADDRESS", daemon.address)
    assert f"start it: emad --listen {daemon.address}" in doctor(status=1)[1]["daemon"]

    daemon.environment = {"EMA_SIDECAR_TOKEN": "f" * 16, "EMA_SIDECAR_READ_TOKEN": "r" * 16}
    daemon.start()
    assert "EMA_SIDECAR_TOKEN" in doctor(status=1)[1]["access"]
    monkeypatch.setenv("EMA_SIDECAR_TOKEN", "r" * 16)
    results, words = doctor()
    assert (results["access"], results["training"]) == ("ok", "no")
    assert "read-only" in words["training"]

    monkeypatch.setenv("EMA_SIDECAR_TOKEN", "f" * 16)
    tracker = track({"w": torch.ones(1000)})
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (4050, resource.RLIM_INFINITY))
    assert "File too large" in emactl("checkpoint").stderr
    assert "File too large" in doctor(status=1)[1]["checkpoints"]
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    tracker.close()

    daemon.pause()
    assert "stopped or swapping" in doctor("--timeout", "200ms", status=1)[1]["daemon"]
    daemon.kill()
    assert "its daemon has died" in doctor(status=1)[1]["daemon"]


def test_with_no_address_it_tries_a_daemon_as_a_tracker_would_start(monkeypatch, request):
    folder = short_folder()
    request.addfinalizer(lambda: shutil.rmtree(folder))
    monkeypatch.delenv("EMA_SIDECAR_ADDRESS")
    monkeypatch.setenv("TMPDIR", str(folder))
    results, words = doctor()
    assert TRANSPORTS.items() <= results.items()
    assert "a tracker will start one" in words["daemon"]
    assert [path.name[:11] for path in folder.rglob("*")] == ["ema-sidecar"]

    monkeypatch.setenv("EMA_SIDECAR_MAX_MEMORY", "lots")
    assert '$EMA_SIDECAR_MAX_MEMORY: "lots" is not a size' in doctor(status=1)[1]["daemon"]
