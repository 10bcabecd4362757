"""The state folder is one daemon's, whatever others do to it."""

import fcntl
import os
import shutil
import signal
import stat
import subprocess

import pytest
import torch

import ema_sidecar as es
from harness import BIN, emad, process_state, wait_until

# Root could write to any file.
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []


def saved(track, daemon, **options):
    weights = {"w": torch.zeros(3)}
    tracker = track(weights, es.Constant(0.5), address=daemon.address, **options)
    weights["w"] += 2
    tracker.push()
    tracker.wait()
    daemon.client.checkpoint()
    return tracker


def remove(folder):
    """In one step, so that the daemon cannot come in between."""
    shutil.rmtree(folder.rename(folder.with_name("removed")))


def refuses_a_second(daemon):
    flags = "--listen", f"{daemon.address}2", "--state-dir", daemon.state
    second = subprocess.run(
        [*UNPRIVILEGED, BIN / "emad", *flags], capture_output=True, text=True, timeout=30
    )
    return second.returncode == 1 and "is locked by another emad" in second.stderr


def restored(daemon, name):
    daemon.kill()
    daemon.address += "x"
    return daemon.start().client.snapshot(name).state_dict()["w"].tolist()


def test_a_checkpoint_makes_and_locks_a_folder_that_was_removed(own, track, name):
    saved(track, own)
    remove(own.state)
    assert own.client.checkpoint(name) == 1
    assert "level=warning event=state_folder_lost" in own.log
    assert refuses_a_second(own)
    assert restored(own, name) == [1, 1, 1]


@pytest.mark.parametrize("part", ["state", "state/models", "state/models/*/*"])
def test_a_run_in_memory_is_written_again_unasked_and_a_shelved_one_goes(
    part, new_daemon, track, name
):
    own = new_daemon("--checkpoint-seconds=0.1").start()
    saved(track, own, name="over").close()
    saved(track, own)
    before = own.client.stats(name).checkpoints
    for folder in list(own.folder.glob(part)):
        remove(folder)
    wait_until(lambda: own.client.stats(name).checkpoints > before)
    wait_until(lambda: own.client.models() == [name])
    assert "level=warning event=checkpoint_lost" in own.log
    assert (own.client.stats(name).durable_step, own.client.stats(name).checkpoint_error) == (1, "")
    assert restored(own, name) == [1, 1, 1]


def test_nothing_is_durable_while_another_daemon_has_the_new_folder(own, new_daemon, track, name):
    saved(track, own, name="over").close()
    saved(track, own)
    own.pause()
    remove(own.state)
    other = new_daemon()
    other.state = own.state
    saved(track, other.start()).close()
    saved(track, other, name="over").close()
    theirs = sorted(own.state.glob("models/**/*"))
    own.resume()
    wait_until(lambda: own.client.stats(name).durable_step is None)
    with pytest.raises(es.Error, match="locked by another emad"):
        own.client.checkpoint(name)
    assert "locked by another emad" in own.client.stats(name).checkpoint_error
    wait_until(lambda: own.client.models() == [name])
    assert sorted(own.state.glob("models/**/*")) == theirs
    other.kill()
    assert own.client.checkpoint() == {name: 1}
    assert restored(own, "over") == [1, 1, 1]


@pytest.mark.parametrize("mode", [0o400, 0, None])
def test_a_second_daemon_is_refused_whatever_has_become_of_the_lock(mode, own):
    lock = own.state / "lock"
    lock.unlink() if mode is None else lock.chmod(mode)
    assert refuses_a_second(own)


def test_a_lock_on_the_file_alone_is_seen_without_the_right_to_write(new_daemon):
    """That is all that a daemon on another machine shows."""
    absent = new_daemon()
    absent.state.mkdir()
    with (absent.state / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.fchmod(lock.fileno(), 0o400)
        assert refuses_a_second(absent)


def test_entries_of_an_archive_that_were_removed_are_missed(own, track, name):
    tracker = track({"w": torch.ones(3)}, es.PostHoc(archive_every=1), address=own.address)
    for _ in range(2):
        tracker.push()
    tracker.wait()
    own.client.checkpoint()
    remove(own.state)
    wait_until(lambda: own.client.stats(name).archived_steps == [])
    with pytest.warns(es.AverageWarning, match="missing from the archive.*was removed"):
        tracker.push() or tracker.wait()
    own.client.checkpoint()
    stats = own.client.stats(name)
    assert (stats.archived_steps, stats.archive_missed) == ([3], 2)


def test_the_new_folder_has_the_group_and_the_log(new_daemon, track):
    daemon = new_daemon()
    flags = "--listen", daemon.address, "--state-dir", daemon.state, "--group", str(os.getgid())
    assert emad(*flags, "--detach").returncode == 0
    log = daemon.state / "emad.log"
    pid = int(log.read_text().split("pid=")[1].split()[0])
    try:
        daemon.client = es.Client(daemon.address)
        saved(track, daemon).close()
        remove(daemon.state)
        daemon.client.checkpoint()
        assert "event=state_folder_lost" in log.read_text()
        assert stat.S_IMODE(daemon.state.stat().st_mode) == 0o2770
    finally:
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: process_state(pid) in (None, "Z"))


@pytest.mark.parametrize("mebibytes", [15, 16])
def test_a_large_log_makes_way_at_the_next_start(mebibytes, home, track):
    (state := home / "state").mkdir()
    (state / "emad.log").write_bytes(b"\n" * (mebibytes << 20))
    (state / "emad.log.1").write_text("older")
    track({"w": torch.ones(1)}).close()
    sizes = [(state / name).stat().st_size >> 20 for name in ("emad.log", "emad.log.1")]
    assert sizes == ([0, 16] if mebibytes == 16 else [15, 0])
    assert "event=registered" in (state / "emad.log").read_text()
