"""A client's variable that the running daemon does not honour brings a warning."""

import os

import pytest
import torch

import ema_sidecar as es
from harness import emactl, logged_warnings


def warnings_with(daemon, monkeypatch, **variables):
    with monkeypatch.context() as patch:
        for key, value in variables.items():
            patch.setenv(f"EMA_SIDECAR_{key}", str(value))
        result = emactl("--address", daemon.address, "list")
    assert result.returncode == 0
    return result.stderr.splitlines()


def test_a_trainer_is_told_once_of_another_state_folder(home, track, caplog, monkeypatch):
    track({"w": torch.ones(1)}, name="first").close()
    caplog.clear()
    monkeypatch.setenv("EMA_SIDECAR_STATE_DIR", str(home / "other"))
    for name in "ab":
        track({"w": torch.ones(1)}, name=name).close()
    (warning,) = logged_warnings(caplog)
    assert f"STATE_DIR asks for {home}/other, but the daemon runs with {home}/state" in warning
    for words in ("prune", "--yes"), ("delete", "first", "--checkpoints"):
        result = emactl(*words)
        assert (result.returncode, "nothing is removed" in result.stderr) == (1, True)
    assert len(os.listdir(home / "state" / "models")) == 3


def test_a_named_run_is_told_of_an_earlier_jobs_no_checkpoints(home, track, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("EMA_SIDECAR_NO_CHECKPOINTS", "1")
        track({"w": torch.ones(1)}, name="first").close()
    track({"w": torch.ones(1)}, name=None).close()
    (started,) = logged_warnings(caplog)
    assert started.startswith("started emad")
    caplog.clear()
    for name in "ab":
        track({"w": torch.ones(1)}, name=name).close()
    (warning,) = logged_warnings(caplog)
    assert "so the average is lost when it ends" in warning
    assert "`emactl pull`; after `emactl stop --force`" in warning
    assert emactl("pull", "a", "-o", home / "a.safetensors").returncode == 0
    assert emactl("stop", "--force").returncode == 0
    track({"w": torch.ones(1)}, name="c").close()
    assert es.Client().stats("c").durable_step == 0


def test_a_daemon_with_no_checkpoints_says_that_it_leaves_the_disk_alone(own, track):
    track({"w": torch.ones(1)}, name="old").close()
    own.flags = ["--no-checkpoints"]
    own.restart()
    for name in "old", "new":
        track({"w": torch.ones(1)}, name=name).close()
    words = f"neither serves nor removes the runs in {own.state}"
    for command in ["list"], ["list", "--all"], ["prune", "other"]:
        assert words in emactl(*command).stderr
    result = emactl("delete", "old", "new", "--checkpoints")
    assert (result.returncode, result.stderr.count(words)) == (1, 1)
    assert own.client.models() == ["old"]


def test_the_same_value_in_another_spelling_is_no_cause(new_daemon, monkeypatch):
    daemon = new_daemon("--max-memory=1GiB", "--checkpoint-seconds=90").start()
    (daemon.folder / "link").symlink_to(daemon.state)
    monkeypatch.chdir(daemon.folder)
    same = {"MAX_MEMORY": "1024 mib\r", "CHECKPOINT_SECONDS": "1m30s", "DEVICE": "CPU"}
    same |= {"LOG_LEVEL": "Info", "THREADS": "", "IMAGE": "not a setting"}
    for folder in f"{daemon.state}/", "./state", "link":
        assert warnings_with(daemon, monkeypatch, STATE_DIR=folder, **same) == []


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("MAX_MEMORY", "2GiB", "asks for 2147483648, but the daemon runs with"),
        ("CHECKPOINT_KEEP_RUNS", "2", "asks for 2, but the daemon runs with all"),
        ("DEVICE", "cuda:0", "asks for cuda:0, but the daemon runs with cpu"),
        ("THREADS", "many", '"many" is not a number'),
        ("STATEDIR", "/data", "did you mean $EMA_SIDECAR_STATE_DIR?"),
        ("CONFIG", "/etc/emad.toml", "has no effect: the daemon has read no file"),
    ],
)
def test_any_other_value_is(variable, value, words, daemon, monkeypatch):
    (line,) = warnings_with(daemon, monkeypatch, **{variable: value})
    assert f"$EMA_SIDECAR_{variable}" in line
    assert words in line


def test_so_is_a_file_that_has_changed_since_the_start(new_daemon, monkeypatch, tmp_path):
    (file := tmp_path / "emad.toml").write_text("checkpoint_keep = 2\n")
    daemon = new_daemon("--config", file).start()
    assert warnings_with(daemon, monkeypatch, CONFIG=file) == []
    file.write_text("checkpoint_keep = 5\n")
    (line,) = warnings_with(daemon, monkeypatch, CONFIG=file)
    assert "checkpoint_keep asks for 5, but the daemon runs with 2" in line


def test_a_daemon_that_a_trainer_starts_honours_its_idle_time(home, track, monkeypatch, caplog):
    monkeypatch.setenv("EMA_SIDECAR_IDLE_EXIT", "1h")
    track({"w": torch.ones(1)}).close()
    (warning,) = logged_warnings(caplog)
    assert warning.startswith("started emad")
