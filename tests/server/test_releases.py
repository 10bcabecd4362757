"""A client and a daemon of different releases say so, and still work."""

import shutil
import subprocess

import torch

import ema_sidecar as es
from harness import BIN, emactl, emad

OTHER = "9" + es.__version__[1:]


def of_another_release(program, folder):
    """A copy of the real program or library, with another number written into it."""
    data = (BIN / program).read_bytes()
    copy = folder / program
    copy.write_bytes(data.replace(f"{es.__version__}\0".encode(), f"{OTHER}\0".encode()))
    copy.chmod(0o700)
    return copy


def test_the_programs_and_the_package_name_one_release_and_do_not_warn(daemon):
    assert emad("--version").stdout == f"emad {es.__version__}\n"
    assert emactl("--version").stdout == f"emactl {es.__version__}\n"
    assert f"version={es.__version__} " in daemon.log
    assert emactl("list").stderr == ""
    assert "release_mismatch" not in daemon.log


def test_both_sides_name_both_releases_once(new_daemon, track, capfd):
    daemon = new_daemon()
    of_another_release("libemad.so", daemon.folder)
    daemon.command = [shutil.copy(BIN / "emad", daemon.folder)]
    tracker = track({"w": torch.ones(1)}, address=daemon.start().address)
    tracker.push()
    assert tracker.snapshot().step == 1
    words = (
        f"this client is release {es.__version__}, and the daemon at {daemon.address} is {OTHER}"
    )
    assert capfd.readouterr().err.count(words) == 1
    for command in ("health", "stats"):
        result = emactl("--address", daemon.address, command)
        assert (result.returncode, result.stderr.count(words)) == (0, 1)
    assert words in emactl("--address", daemon.address, "doctor").stdout
    assert daemon.log.count(f"release_mismatch client={es.__version__} daemon={OTHER}") == 1


def test_a_call_that_an_older_daemon_lacks_names_both_releases(new_daemon):
    daemon = new_daemon().start()
    newer = of_another_release("emactl", daemon.folder)
    newer.write_bytes(newer.read_bytes().replace(b"/ema.v1.EmaService/", b"/ema.v9.EmaService/"))
    command = [newer, "--address", daemon.address, "list"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"does not know this call: this client is release {OTHER}" in result.stderr
