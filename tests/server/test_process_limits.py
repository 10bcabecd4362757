"""At a limit of its process the daemon refuses by name, readers first, and stays up."""

import contextlib
import os
import resource
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import ema_sidecar as es
from harness import BIN, SANITIZED, wait_until

MIB = 1 << 20
unsanitized = pytest.mark.skipif(SANITIZED, reason="a sanitizer maps terabytes")
MEMORY_LIMITS = {"-v": (resource.RLIMIT_AS, 0), "-d": (resource.RLIMIT_DATA, 5)}


def limit(daemon, kind, value):
    resource.prlimit(daemon.process.pid, kind, (value, value))


def leave(daemon, flag, room):
    """Sets a limit on memory that is `room` bytes above what the daemon has."""
    kind, field = MEMORY_LIMITS[flag]
    pages = int(Path(f"/proc/{daemon.process.pid}/statm").read_text().split()[field])
    limit(daemon, kind, pages * resource.getpagesize() + room)


def until_refused(call, words):
    """Returns what `call` gave until then."""
    results = []
    with pytest.raises(es.LimitReached, match=words):
        results.extend(call(i) for i in range(1000))
    return results


def trains(tracker):
    """Whether one more step is applied and becomes durable."""
    tracker.push()
    tracker.wait()
    return es.Client(tracker.address).checkpoint(tracker.name) == tracker.step


def test_readers_that_keep_their_snapshots_leave_descriptors_for_trainers(new_daemon, track, name):
    daemon = new_daemon().start()
    limit(daemon, resource.RLIMIT_NOFILE, 256)
    tracker = track({"w": torch.ones(3)}, address=daemon.address)

    def read(_):
        tracker.push()
        tracker.wait()
        return daemon.client.snapshot(name)

    held = until_refused(read, "no room for a reader.*ulimit -n of emad is 256")
    assert len(held) > 128
    assert trains(track({"w": torch.ones(3)}, address=daemon.address, name="new"))
    assert trains(tracker)
    assert tracker.state_dict()["step"] == tracker.step
    held.clear()
    assert daemon.client.snapshot(name).step == tracker.step


def test_new_models_leave_descriptors_for_those_that_are_running(new_daemon, track):
    daemon = new_daemon().start()
    limit(daemon, resource.RLIMIT_NOFILE, 128)
    trackers = until_refused(
        lambda i: track({"w": torch.ones(3)}, address=daemon.address, name=f"model-{i}"),
        "ulimit -n of emad is 128",
    )
    assert len(trackers) > 8
    assert all(map(trains, trackers))


@pytest.mark.parametrize("suffix", ["", ".fd"])
def test_it_goes_on_listening_after_too_many_sockets(suffix, new_daemon, track, name):
    daemon = new_daemon().start()
    limit(daemon, resource.RLIMIT_NOFILE, 128)
    tracker = track({"w": torch.ones(3)}, address=daemon.address)
    assert daemon.client.health()
    with contextlib.ExitStack() as stack:
        for _ in range(128):
            kind = socket.SOCK_SEQPACKET if suffix else socket.SOCK_STREAM
            idle = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
            idle.connect(daemon.address.removeprefix("unix:") + suffix)
        wait_until(lambda: "event=connection_refused" in daemon.log)
        assert "ulimit -n of emad is 128" in daemon.log
        tracker.push()
        tracker.wait()
        assert daemon.client.checkpoint(name) == 1
    wait_until(lambda: len(os.listdir(f"/proc/{daemon.process.pid}/fd")) < 64)
    assert trains(track({"w": torch.ones(3)}, address=daemon.address, name="new"))


@unsanitized
@pytest.mark.parametrize("flag", MEMORY_LIMITS)
@pytest.mark.parametrize("address", [None, "127.0.0.1:0"])
def test_many_readers_do_not_use_up_the_address_space(flag, address, new_daemon, track, name):
    daemon = new_daemon(address=address).start()
    tracker = track({"w": torch.ones(MIB)}, address=daemon.address)
    assert trains(tracker)
    leave(daemon, flag, 256 * MIB)

    def read(_):
        watch = es.Client(daemon.address).watch(name)
        try:
            return watch, next(watch), daemon.client.snapshot(name, dtype=torch.float64)
        except es.LimitReached as error:
            return str(error)

    with ThreadPoolExecutor(64) as pool:
        results = list(pool.map(read, range(64)))
    refusals = [result for result in results if isinstance(result, str)]
    assert refusals
    assert all(f"ulimit {flag} of emad" in refusal for refusal in refusals)
    assert trains(tracker)
    assert trains(track({"w": torch.ones(MIB)}, address=daemon.address, name="new"))


@unsanitized
def test_a_model_or_a_slot_that_cannot_be_mapped_is_refused(new_daemon, track):
    daemon = new_daemon().start()
    large = {"w": torch.ones(16 * MIB)}
    tracker = track(large, address=daemon.address)
    leave(daemon, "-v", 64 * MIB)
    with pytest.raises(es.LimitReached, match="ulimit -v of emad"):
        track(large, address=daemon.address, name="other")
    with pytest.raises(es.LimitReached, match="ulimit -v of emad"):
        tracker.push() or tracker.wait()
    assert trains(track({"w": torch.ones(3)}, address=daemon.address, name="small"))


def test_a_model_above_the_limit_on_files_is_refused(new_daemon, track):
    daemon = new_daemon().start()
    limit(daemon, resource.RLIMIT_FSIZE, MIB)
    with pytest.raises(es.LimitReached, match=f"ulimit -f of emad is {MIB} bytes"):
        track({"w": torch.ones(MIB)}, address=daemon.address)
    assert trains(track({"w": torch.ones(3)}, address=daemon.address))


@unsanitized
def test_with_no_room_for_its_threads_it_says_so_and_does_not_start(new_daemon):
    daemon = new_daemon().start()
    pages = int(Path(f"/proc/{daemon.process.pid}/statm").read_text().split()[0])
    command = ["prlimit", f"--as={pages * resource.getpagesize() - 8 * MIB}", BIN / "emad"]
    command += ["--listen", f"{daemon.address}2", "--no-checkpoints"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "ulimit -v of emad" in result.stderr) == (1, True), result.stderr
