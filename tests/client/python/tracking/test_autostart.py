"""With no address set and nobody listening, a tracker or a reader starts a daemon."""

import fcntl
import os
import re
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ema_sidecar as es
from ema_sidecar.compat.torch_ema import ExponentialMovingAverage
from harness import caught_warnings, emactl, wait_until

TRAINER = """
    print("ready")
    input()
    tracker = es.Tracker({"w": torch.ones(1)}, name=os.environ["MODEL"], schedule=es.Uniform())
    tracker.push()
    tracker.wait()
    print("pushed")
    input()
"""


def test_two_trainers_start_one_private_daemon_that_outlives_their_ctrl_c(home, script):
    trainers = [script(TRAINER, MODEL=model) for model in "ab"]
    for trainer in trainers:
        trainer.expect("ready")
    for trainer in trainers:
        trainer.proceed()
    for trainer in trainers:
        trainer.expect("pushed")
        os.killpg(trainer.pid, signal.SIGINT)
    # This returns only if the daemon kept none of the trainers' pipes open.
    errors = "".join(trainer.communicate()[1] for trainer in trainers)

    client = es.Client()
    assert errors.count(f"started emad at {client.address}") == 1
    assert f"the log {home}/state/emad.log" in errors
    wait_until(lambda: [(s.step, s.state) for s in client.stats()] == [(1, "crashed")] * 2)
    for folder in home.glob("[es][mt]a*"):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_trainer_starts_its_daemon_again_and_loses_no_step(home, track, caplog):
    weights = {"w": torch.zeros(1)}
    tracker = track(weights, es.Uniform())
    for step in range(1, 4):
        weights["w"].fill_(step)
        tracker.push()
        if step == 2:
            os.kill(int(re.findall(r"pid=(\d+)", (home / "state/emad.log").read_text())[-1]), 9)
    assert tracker.snapshot().state_dict()["w"] == 2
    assert caplog.text.count("started emad at") == 2
    tracker.close()


def test_a_client_alone_starts_nothing_and_each_slurm_job_has_its_own_socket(home, monkeypatch):
    assert not es.Client().health()
    assert es.Client().address == f"unix:{home}/ema-sidecar-{os.geteuid()}/emad.sock"
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    assert es.Client().address == f"unix:{home}/ema-sidecar-{os.geteuid()}-job42/emad.sock"


def leave_a_run(track):
    track({"w": torch.ones(2)}, name="net").close()
    assert emactl("stop").stdout.startswith("stopped the daemon")


def test_a_reader_starts_a_daemon_only_if_there_are_runs_and_health_and_stop_never_do(
    home, track, tmp_path
):
    assert f"if there are runs in {home}/state" in emactl("list").stderr
    assert emactl("prune", "--yes").stdout == "nothing to remove\n"
    leave_a_run(track)
    assert (emactl("health").returncode, es.Client().health()) == (1, False)
    stop = emactl("stop")
    assert (stop.returncode, stop.stdout.split(" at ")[0]) == (0, "no daemon is running")
    client = es.Client()
    readers = [
        lambda: client.snapshot("net").state_dict()["w"].tolist() == [1, 1],
        lambda: client.models() == ["net"],
        lambda: client.stats("net").state == "finished",
        lambda: [one.step for one in client.watch("net")] == [0],
        lambda: "net " in emactl("list").stdout,
        lambda: "net " in emactl("top", "--interval", "1ms").stdout,
        lambda: "started emad" in emactl("pull", "net", "-o", tmp_path / "file").stderr,
        lambda: emactl("delete", "net").returncode == 0,
        lambda: "removed 1 run" in emactl("prune", "--yes").stdout,
    ]
    for read in readers:
        assert not client.health()
        with caught_warnings():
            assert read()
        assert emactl("stop").returncode == 0
    with pytest.raises(es.Unavailable):
        client.models()


def test_readers_that_come_at_once_share_one_daemon(home, track):
    leave_a_run(track)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(emactl, ["list"] * 4))
    assert all("net " in result.stdout for result in results)
    assert sum("started emad" in result.stderr for result in results) == 1


def test_a_trainer_waits_out_a_daemon_that_is_stopping(home, track, name):
    path = es.Client().address.removeprefix("unix:")
    lock = open(f"{path}.lock", "w")  # noqa: SIM115
    fcntl.flock(lock, fcntl.LOCK_EX)  # As one has it that is writing its last checkpoints.
    log = home / "state" / "emad.log"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: wait_until(lambda: log.exists() and log.read_text()) and lock.close())
        track({"w": torch.ones(1)}).close()
    assert "already listening" in log.read_text()
    assert es.Client().models() == [name]


def test_a_drop_in_finds_its_name_taken_after_the_daemon_has_exited(home, track):
    leave_a_run(track)
    model = torch.nn.Linear(2, 2)
    with pytest.raises(es.AlreadyExists, match="replace_ended"):
        ExponentialMovingAverage(model.parameters(), 0.9, name="net").update()


def test_a_default_folder_that_others_can_enter_is_refused(home):
    folder = home / f"ema-sidecar-{os.geteuid()}"
    folder.mkdir()
    folder.chmod(0o777)
    with pytest.raises(es.Error, match="not a folder that is private"):
        es.Client()


def test_a_daemon_that_cannot_start_is_reported_with_its_log(home, track, monkeypatch):
    open(es.Client().address.removeprefix("unix:"), "w").close()
    start = f"emad did not start.*{home}/state/emad.log"
    with pytest.raises(es.Unavailable, match=f"{start}, which ends: .*is not a socket"):
        track({"w": torch.ones(1)})
    # This one fails before it has a log, so that line is not its own.
    monkeypatch.setenv("EMA_SIDECAR_THREADS", "many")
    with pytest.raises(es.Unavailable, match=f"{start}$"):
        track({"w": torch.ones(1)})


def test_a_state_folder_that_cannot_be_written_stops_no_trainer(home, track, caplog):
    (home / "file").touch()
    os.environ["EMA_SIDECAR_STATE_DIR"] = str(home / "file" / "state")
    tracker = track({"w": torch.ones(1)})
    (log,) = home.glob("*/emad.sock.log")
    try:
        tracker.push()
        assert tracker.snapshot().step == 1
        assert str(log) in caplog.text
        tracker.close()
    finally:
        os.kill(int(re.search(r"pid=(\d+)", log.read_text())[1]), signal.SIGKILL)


def test_the_daemon_is_not_confined_to_its_first_trainers_gpu_and_cores(
    double, home, script, monkeypatch
):
    code = """
        core = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, core)
        options = {"name": os.environ["CUDA_VISIBLE_DEVICES"], "schedule": es.Uniform()}
        device = os.environ.get("SHADOW")
        with es.Tracker({"w": torch.ones(1)}, shadow_device=device, **options) as tracker:
            tracker.push()
        assert os.sched_getaffinity(0) == core
    """
    monkeypatch.delenv("EMA_DOUBLE_GPUS")
    # The default device is named in the first trainer's numbering too.
    script(code, CUDA_VISIBLE_DEVICES="1", EMA_SIDECAR_DEVICE="cuda:0").succeed()
    script(code, CUDA_VISIBLE_DEVICES="0", SHADOW="cuda:0").succeed()
    assert [(s.name, s.device) for s in es.Client().stats()] == [("0", "cuda:0"), ("1", "cuda:1")]
    es.Client().delete("1", checkpoints=True)
    script(code, CUDA_VISIBLE_DEVICES="1", SHADOW="cuda").succeed()
    assert es.Client().stats("1").device == "cuda:1"
    (pid,) = set(re.findall(r"event=listening.* pid=(\d+)", (home / "state/emad.log").read_text()))
    assert os.sched_getaffinity(int(pid)) >= os.sched_getaffinity(0)
