"""The daemon as a process: its address, its log and its end."""

import json
import shlex
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ema_sidecar as es
from harness import emad, wait_until


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_it_stops_cleanly_with_a_loan_and_a_watch_open(new_daemon, track, stop):
    daemon = new_daemon().start()
    tracker = track({"w": torch.ones(100_000)}, address=daemon.address, optimizer="manual")
    for _ in range(6):
        tracker.fence()
        tracker.push()
    watch = es.Client(daemon.address, timeout=1).watch(tracker.name)
    next(watch)
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, watch)
        daemon.process.send_signal(stop)
        assert daemon.process.wait(60) == 0
        assert isinstance(rest.exception(), es.Unavailable)
    assert f"event=stopping reason={stop.name} models=1" in daemon.log
    assert not any(path.is_socket() for path in daemon.folder.iterdir())


def test_its_sockets_are_private(daemon):
    sockets = [path for path in daemon.folder.iterdir() if path.is_socket()]
    assert len(sockets) == 2
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in sockets)


def test_a_second_daemon_on_the_same_address_is_refused(daemon, tcp_daemon):
    for first in (daemon, tcp_daemon):
        second = emad("--listen", first.address)
        assert second.returncode == 3
        assert first.address in second.stderr
        assert es.Client(first.address).health()


def test_it_takes_over_from_a_killed_daemon_at_a_path_with_odd_characters(new_daemon, track):
    daemon = new_daemon()
    daemon.address = f"unix:{daemon.folder}/new folder/100%41 ü?#.sock"
    daemon.start().kill()
    daemon.start()
    assert track({"w": torch.ones(1)}, address=daemon.address).snapshot().step == 0
    assert (daemon.folder / "new folder" / "100%41 ü?#.sock").is_socket()


def test_it_leaves_alone_a_file_or_a_socket_that_is_not_its_own(new_daemon):
    folder = new_daemon().folder
    (folder / "file").write_text("precious")
    assert "is not a socket" in emad("--listen", f"unix:{folder}/file").stderr
    assert (folder / "file").read_text() == "precious"
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(f"{folder}/other")
        other.listen()
        assert "already listening" in emad("--listen", f"unix:{folder}/other").stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--listen", "nonsense"], "neither unix:PATH nor HOST:PORT"),
        (["--listen", "unix:/" + "x" * 200], "the limit is 104"),
        (["--device", "cuda:63"], "is not available"),
        (["--device", "gpu"], "a device is cpu, cuda, cuda:N or a UUID"),
        (["--threads", "0"], "--threads"),
        (["--checkpoint-keep", "0"], "--checkpoint-keep"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flags, words):
    result = emad(*flags)
    assert result.returncode != 0
    assert words in result.stderr


def test_a_detached_daemon_that_cannot_start_points_to_its_log(tmp_path):
    result = emad("--device", "cuda:63", "--detach", "--state-dir", tmp_path)
    assert (result.returncode, result.stderr) == (
        1,
        f"emad did not start; see {tmp_path}/emad.log\n",
    )
    assert "is not available" in (tmp_path / "emad.log").read_text()


def test_every_log_line_is_keys_and_values_whatever_the_names(new_daemon, track):
    daemon = new_daemon("--log-level", "debug").start()
    name = 'a "model" event=forged'
    with track({"w": torch.ones(1)}, address=daemon.address, name=name) as tracker:
        tracker.push()
    wait_until(lambda: "event=shelved" in daemon.log)
    lines = [dict(w.split("=", 1) for w in shlex.split(line)) for line in daemon.log.splitlines()]
    events = ["listening", "placement", "registered", "push", "finished", "checkpoint", "shelved"]
    assert sorted(line["event"] for line in lines) == sorted(events)
    assert all(line["model"] == name for line in lines[1:])


def test_a_json_log_is_one_object_a_line_whatever_the_names(new_daemon, track):
    daemon = new_daemon("--log-format", "json", "--log-level", "debug").start()
    name = 'a "model"} \\ 100%v ü\u202e'
    with track({"w": torch.ones(1)}, address=daemon.address, name=name) as tracker:
        tracker.push()
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0
    events = {line["event"]: line for line in map(json.loads, daemon.log.splitlines())}
    assert {"model": name, "step": 1, "level": "debug"}.items() <= events["push"].items()
    assert events["listening"]["pid"] == daemon.process.pid
    assert all(line["time"].endswith("Z") for line in events.values())
    assert daemon.log.isascii()


def test_a_json_log_has_none_of_grpcs_own_lines(tcp_daemon):
    refused = emad("--log-format", "json", "--listen", tcp_daemon.address)
    assert json.loads(refused.stderr)["event"] == "cannot_start"


def test_with_no_checkpoints_it_exits_when_idle_but_never_while_it_holds_an_average(
    new_daemon, track
):
    holding = new_daemon("--idle-exit", "2", "--no-checkpoints").start()
    track({"w": torch.ones(1)}, address=holding.address).close()
    for _ in range(2):
        assert new_daemon("--idle-exit", "2").start().process.wait(60) == 0
    (name,) = holding.client.models()
    holding.client.delete(name)
    assert holding.process.wait(60) == 0
    assert "reason=idle" in holding.log
    assert not holding.state.exists()
