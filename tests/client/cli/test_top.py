import json
import re
import signal
import subprocess
import threading

import pytest
import torch

import ema_sidecar as es
from harness import BIN, emactl
from terminal import Terminal

LEAVES_THE_SCREEN = "\x1b[?25h\x1b[?1049l"


def test_off_a_terminal_it_prints_one_plain_report(track, name):
    weights = {"w": torch.zeros(4)}
    tracker = track(weights, {"fast": es.Constant(0.5), "slow": es.Constant(0.75)})
    weights["w"] += 8
    tracker.push()
    tracker.wait()
    text = emactl("top", "--interval", "10ms").stdout
    assert ("\x1b" in text, text.count("STEPS/S")) == (False, 1)
    fast, slow = (line.split() for line in text[text.index(name) :].splitlines()[:2])
    assert fast[:5] + fast[7:10] == [name, "running", "1", "0.00", "0.0%", "0.5", "4", "fast"]
    assert slow[:3] == ["0.75", "6", "slow"]


def test_top_and_list_show_rejected_pushes_and_a_trainer_that_waits(new_daemon, track):
    daemon, weights = new_daemon().start(), {"w": torch.zeros(4)}
    at = "--address", daemon.address
    track(weights, name="a-finished", address=daemon.address).close()
    tracker = track(
        weights, {"x": es.Uniform(), "y": es.Uniform()}, name="b", address=daemon.address
    )
    tracker.push()
    tracker.wait()
    assert "TROUBLE" not in emactl(*at, "list").stdout
    daemon.pause()
    threading.Timer(1.5, daemon.resume).start()
    for _ in range(4):  # They outlast the slots.
        tracker.push()
    weights["w"][0] = torch.nan
    with pytest.warns(es.AverageWarning, match="NaN"):
        tracker.push() or tracker.wait()
    top = emactl(*at, "top", "--interval", "1ms").stdout.splitlines()
    listed = emactl(*at, "list").stdout.splitlines()
    for troubled, well in (top[1], top[3]), (listed[2], listed[1]):
        assert re.fullmatch(r"b .* 1 push rejected, trainer waits \d+%", troubled)
        assert re.fullmatch("a-finished .* -", well)
    assert [len(one["trouble"]) for one in json.loads(emactl(*at, "--json", "list").stdout)] == [
        0,
        2,
    ]


def test_programs_get_a_line_of_json_for_each_report(track, name):
    tracker = track({"w": torch.zeros(4)})
    command = [BIN / "emactl", "--json", "top", "--interval", "10ms", "--count", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as top:
        try:
            models = (m for line in top.stdout for m in json.loads(line) if m["name"] == name)
            assert next(models)["steps_per_second"] == 0
            for _ in range(5):
                tracker.push()
            model = next(model for model in models if model["step"] == 5)
        finally:
            top.send_signal(signal.SIGTERM)
            top.communicate()
    assert top.returncode == 0
    assert model["steps_per_second"] > 0
    expected = model["wait_seconds_per_step"] * model["steps_per_second"]
    assert model["wait_fraction"] == pytest.approx(expected)


def test_the_live_view_follows_a_run_and_outlasts_its_daemon(new_daemon, track, name):
    daemon = new_daemon()
    with Terminal("--address", daemon.address, "top", "--interval", "20ms") as top:
        top.expect("waiting for the daemon")
        assert not top.echoes()
        tracker = track({"w": torch.zeros(4)}, address=daemon.start().address)
        tracker.push(step=7)
        top.expect(f"{name} +running +7 ")
        tracker.close()
        top.expect(f"{name} +finished +7 +- +- ")
        daemon.kill()
        top.expect("waiting for the daemon")
        top.type(b"q")
        status, rest = top.finish()
        assert (status, rest.endswith(LEAVES_THE_SCREEN), top.echoes()) == (0, True, True)


def test_ctrl_c_leaves_the_terminal_as_it_was():
    with Terminal("top", "--interval", "1h") as top:
        top.expect("q quits")
        top.type(b"\x03")
        status, rest = top.finish()
        assert (status, rest.endswith(LEAVES_THE_SCREEN), top.echoes()) == (0, True, True)


def test_a_report_with_no_daemon_or_a_bad_option_fails(new_daemon):
    for words, arguments in {
        "cannot reach a daemon": ("--address", new_daemon().address, "top"),
        '--interval: "soon" is not a time': ("top", "--interval", "soon"),
        "--interval: it must be above 0": ("top", "--interval", "0"),
        "--count": ("top", "--count", "-1"),
    }.items():
        result = emactl(*arguments)
        assert (result.returncode != 0, words in result.stderr) == (True, True), result.stderr
