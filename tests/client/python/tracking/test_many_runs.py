"""One script, run many times on one machine: no run gets another's average, and none piles up."""

import json
import os
import re

import pytest
import torch

import ema_sidecar as es
from ema_sidecar.compat.torch_ema import ExponentialMovingAverage
from harness import SUPPORT, emactl, memory_files, wait_until
from oracle import Oracle

# Each line of input is a run, in a fork that has not used the client.
LAUNCHER = """
    import json
    from oracle import Oracle

    def run(seed, name, is_killed, gate):
        torch.manual_seed(seed)
        model = torch.nn.Linear(64, 64)
        oracle, options = Oracle(model), {"if_exists": "replace_ended", "on_error": "continue"}
        with es.Tracker(model, name=name, schedule=es.Constant(0.9), **options) as tracker:
            for _ in range(5):
                model.weight.data.normal_()
                oracle.update()
                tracker.push()
            tracker.wait()
            gate()
            oracle.check(tracker.snapshot())
            torch.save(oracle.values, f"{os.environ['TMPDIR']}/{seed}.pt")
            if is_killed:
                os.kill(os.getpid(), signal.SIGKILL)

    def at_once(runs):
        # No run ends before every other has begun, or has been refused.
        (waiting, arrived), children = os.pipe(), []
        for arguments in runs:
            if (child := os.fork()) == 0:
                try:
                    run(*arguments, lambda: os.close(arrived) or os.read(waiting, 1))
                except es.AlreadyExists:
                    os._exit(7)
                os._exit(0)
            children.append(child)
        os.close(arrived)
        os.close(waiting)
        return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]

    for line in sys.stdin:
        print(json.dumps(at_once(json.loads(line))))
"""
KILLED, REFUSED = -9, 7


def test_twenty_runs_in_a_row_and_four_at_once_each_read_their_own_average(home, script):
    launcher, client, seeds = script(LAUNCHER, PYTHONPATH=str(SUPPORT)), es.Client(), {}

    def at_once(*runs):
        print(json.dumps(runs), file=launcher.stdin, flush=True)
        statuses = json.loads(launcher.stdout.readline() or launcher.stderr.read())
        for (seed, name, _), status in zip(runs, statuses, strict=True):
            if name and status != REFUSED:
                seeds[name] = seed
        return statuses

    def check_what_stays():
        wait_until(lambda: client.models() == sorted(seeds))
        wait_until(lambda: all(one.shelved for one in client.stats()))
        for name, seed in seeds.items():
            expected = torch.load(home / f"{seed}.pt", weights_only=True)
            served = client.snapshot(name, dtype=torch.float64).state_dict()
            torch.testing.assert_close(served, expected, rtol=2e-6, atol=2e-6)

    for seed in range(20):
        name, is_killed = [None, "same", f"own-{seed}"][seed % 3], seed % 4 == 3
        assert at_once((seed, name, is_killed)) == [KILLED if is_killed else 0]
    check_what_stays()
    runs = (20, None, False), (21, None, True), (22, "a", True), (23, "b", False)
    assert at_once(*runs) == [0, KILLED, KILLED, 0]
    assert sorted(at_once(*((seed, "same", False) for seed in range(24, 28)))) == [
        0,
        *[REFUSED] * 3,
    ]
    check_what_stays()

    (pid,) = re.findall(r"event=listening.* pid=(\d+)", (home / "state/emad.log").read_text())
    wait_until(lambda: memory_files("memfd:", pid) == [])
    assert emactl("stop").returncode == 0
    check_what_stays()
    assert emactl("prune", "--yes").returncode == 0
    assert os.listdir(home / "state" / "models") == []


LIVE = """
    weights = {"w": torch.zeros(1)}
    with es.Tracker(weights, name=NAME, schedule=es.Uniform()) as tracker:
        weights["w"] += 3
        tracker.push()
        tracker.wait()
        print("pushed")
        input()
        tracker.push()
        print(tracker.snapshot().state_dict()["w"].item())
"""


def test_a_live_run_keeps_its_name_from_a_tracker_and_a_drop_in(script, track, name):
    weights, options = {"w": torch.ones(1)}, {"if_exists": " Replace_Ended\n"}
    state = track(weights, name=None).state_dict()
    live = script(LIVE)
    live.expect("pushed")
    with pytest.raises(es.AlreadyExists, match=r"another trainer .* leave the name out"):
        track(weights, on_error="continue", **options)
    parameters = [torch.nn.Parameter(torch.ones(1))]
    with pytest.raises(es.AlreadyExists, match="another trainer"):
        ExponentialMovingAverage(parameters, 0.9, name=name, **options).update()
    live.proceed()
    assert live.succeed()[0] == "3.0\n"
    tracker = track(weights, **options)
    tracker.load_state_dict(state)
    assert tracker.snapshot().state_dict() == weights


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_new_daemon_first_finds_out_whether_the_trainer_is_alive(
    is_alive, new_daemon, script, track, name
):
    daemon = new_daemon().start()
    live = script(LIVE, EMA_SIDECAR_ADDRESS=daemon.address)
    live.expect("pushed")
    daemon.client.checkpoint()
    daemon.kill()
    if not is_alive:
        live.kill()
    options = {"address": daemon.start().address, "if_exists": "replace_ended"}
    if not is_alive:
        assert track({"w": torch.ones(1)}, **options).snapshot().step == 0
        return
    with pytest.raises(es.AlreadyExists):
        track({"w": torch.ones(1)}, **options)
    live.proceed()
    assert live.succeed()[0] == "3.0\n"


def test_a_model_with_no_name_is_its_own_outlives_a_daemon_and_leaves_nothing(new_daemon, track):
    daemon, runs = new_daemon().start(), []
    for _ in range(2):
        torch.manual_seed(0)
        weights = {"w": torch.zeros(4)}
        runs.append((weights, Oracle(weights), track(weights, name=None, address=daemon.address)))
    for turn in range(4):
        for weights, oracle, tracker in runs:
            weights["w"].normal_()
            oracle.update()
            tracker.push()
            tracker.wait()
        if turn == 1:
            daemon.restart()
    for _, oracle, tracker in runs:
        tracker.load_state_dict(tracker.state_dict())
        oracle.check(daemon.client.snapshot(tracker.name))
        tracker.close()
    assert daemon.client.models() == []
    assert not list(daemon.state.glob("models/*"))


@pytest.mark.parametrize("options", [{"if_exists": "resume"}, {"schedule": es.PostHoc()}])
def test_what_is_of_no_use_without_a_name_asks_for_one(options, track):
    with pytest.raises(es.InvalidArgument, match=r"needs .* name"):
        track({"w": torch.ones(1)}, name=None, **options)
