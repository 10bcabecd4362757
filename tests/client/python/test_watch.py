"""An evaluator follows a run."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ema_sidecar as es


def steps(snapshots):
    return [snapshot.step for snapshot in snapshots]


def push_to(tracker, step):
    while tracker.step < step:
        tracker.push()
    tracker.wait()


def test_it_takes_the_newest_version_and_always_the_last(track, client):
    tracker = track({"w": torch.ones(1)})
    watch = client.watch(tracker.name, every=10)
    push_to(tracker, 25)
    assert next(watch).step == 25
    push_to(tracker, 37)
    assert next(watch).step == 37
    push_to(tracker, 39)
    tracker.close()
    assert steps(watch) == [39]


def test_it_waits_for_the_interval_and_does_not_repeat_the_last(track, client):
    tracker = track({"w": torch.ones(1)})
    watch = client.watch(tracker.name, every=10, timeout=0.2)
    push_to(tracker, 9)
    with pytest.raises(es.Unavailable, match="for step 10"):
        next(watch)
    push_to(tracker, 10)
    assert next(watch).step == 10
    tracker.close()
    assert steps(watch) == []


def test_readers_may_start_before_the_daemon_and_the_model(track, new_daemon, name):
    daemon = new_daemon()
    client = es.Client(daemon.address, timeout=120)
    with ThreadPoolExecutor() as pool:
        watched = pool.submit(steps, client.watch(name, every=100, timeout=120))
        waited = pool.submit(client.snapshot, name, min_step=5)
        daemon.start()
        with track({"w": torch.ones(1)}, address=daemon.address) as tracker:
            push_to(tracker, 5)
        assert watched.result() == [5]
        assert waited.result().step == 5


def test_a_wait_that_times_out_says_what_it_found(track, client, name):
    with pytest.raises(es.Unavailable, match="no model of this name"):
        client.snapshot(name, min_step=1, timeout=0)
    with track({"w": torch.ones(1)}) as tracker:
        tracker.push()
    assert client.snapshot(name, min_step=1, timeout=0).step == 1
    with pytest.raises(es.Unavailable, match="for step 2, but its run finished at step 1"):
        client.snapshot(name, min_step=2, timeout=0.1)


def test_a_run_that_is_already_over_can_be_ignored(track, client, name):
    with track({"w": torch.ones(1)}) as tracker:
        push_to(tracker, 9)
    assert steps(client.watch(name)) == [9]
    watch = client.watch(name, every=100, ignore_finished=True, timeout=1)
    with pytest.raises(es.Unavailable):
        next(watch)
    with track({"w": torch.ones(1)}, if_exists="replace") as tracker:
        push_to(tracker, 2)
    assert steps(watch) == [2]


def test_it_follows_a_run_that_is_replaced_and_stops_at_one_that_is_deleted(track, client, name):
    tracker = track({"w": torch.ones(1)})
    start = tracker.state_dict()
    watch = client.watch(name)
    push_to(tracker, 9)
    first = next(watch)
    tracker.load_state_dict(start)
    push_to(tracker, 2)
    second = next(watch)
    assert (first.step, second.step) == (9, 2)
    assert first.run_id != second.run_id
    client.delete(name)
    with pytest.raises(es.NotFound, match="deleted"):
        next(watch)


TRAINER = """
    weights = {"w": torch.zeros(100_000)}
    tracker = es.Tracker(weights, name=NAME, schedule=es.Constant(0.9), optimizer="manual")
    for _ in range(7):
        tracker.fence()
        tracker.push()
"""


def test_a_script_that_simply_ends_has_finished_with_its_last_step(script, client, name):
    assert script(TRAINER).succeed() == ("", "")
    assert steps(client.watch(name)) == [7]


@pytest.mark.parametrize(
    "ending", ["raise KeyError()", "sys.exit(3)", "with tracker: raise KeyError()"]
)
def test_a_script_that_fails_has_crashed_and_keeps_its_last_step(script, client, name, ending):
    assert script(f"{TRAINER}    {ending}").wait() != 0
    watch = client.watch(name, every=100)
    assert next(watch).step == 7
    with pytest.raises(es.TrainerCrashed, match="crashed after step 7"):
        next(watch)


@pytest.mark.parametrize("route", ["unix, with a forked worker", "tcp"])
def test_a_killed_trainer_has_crashed(script, daemon, tcp_daemon, name, route):
    server = tcp_daemon if route == "tcp" else daemon
    fork = "" if route == "tcp" else "os.fork() or __import__('time').sleep(600); "
    code = f"{TRAINER}    tracker.wait(); {fork}print('ready'); input()"
    trainer = script(code, EMA_SIDECAR_ADDRESS=server.address)
    trainer.expect("ready")
    watch = server.client.watch(name, timeout=60)
    assert next(watch).run_state == "running"
    trainer.send_signal(signal.SIGKILL)
    with pytest.raises(es.TrainerCrashed):
        next(watch)
    assert server.client.snapshot(name).step == 7
