"""An evaluator follows a run."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ema_sidecar as es
from shards import start_shards, weights_at

STALE = r"its run began \d+ seconds? ago, and had finished at step \d .* pass ignore_finished"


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
    with pytest.warns(es.AverageWarning, match=STALE) as caught:
        assert steps(client.watch(name)) == [9]
    assert [warning.filename for warning in caught] == [__file__]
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


def test_a_run_that_ends_after_the_watch_began_is_not_stale(track, client, name):
    track({"w": torch.ones(1)}).close()
    before_the_run = client.watch(name)
    with track({"w": torch.ones(1)}, if_exists="replace") as tracker:
        during_the_run = client.watch(name, ignore_finished=True)
        push_to(tracker, 3)
    assert steps(before_the_run) == steps(during_the_run) == [3]


def test_a_run_that_a_later_daemon_restores_is_stale(track, new_daemon, name):
    daemon = new_daemon().start()
    with track({"w": torch.ones(1)}, address=daemon.address) as tracker:
        push_to(tracker, 4)
    daemon.kill()
    plain = daemon.client.watch(name)
    patient = daemon.client.watch(name, ignore_finished=True, timeout=0.2)
    late = daemon.client.watch(name)
    daemon.start()
    with pytest.warns(es.AverageWarning, match=STALE):
        assert steps(plain) == [4]
    with pytest.raises(es.Unavailable, match="its run finished at step 4, and no other has begun"):
        next(patient)
    with track({"w": torch.ones(1)}, address=daemon.address, if_exists="replace") as tracker:
        push_to(tracker, 2)
    assert steps(patient) == steps(late) == [2]


def assert_waits(watch):
    with pytest.raises(es.Unavailable, match="waited"):
        next(watch)


@pytest.mark.parametrize("every", [1, 3])
def test_a_loaded_state_does_not_bring_its_step_again(track, client, name, every):
    tracker = track({"w": torch.ones(1)}, es.Constant(0.9, every=every))
    watch = client.watch(name, timeout=0.2)
    push_to(tracker, 6)
    assert next(watch).step == 6
    tracker.load_state_dict(tracker.state_dict())
    assert_waits(watch)
    push_to(tracker, 9)
    assert next(watch).step == 9
    tracker.load_state_dict(tracker.state_dict())
    tracker.close()
    assert steps(watch) == []


def test_the_distance_between_steps_holds_across_a_load(track, client, name):
    tracker = track({"w": torch.ones(1)})
    watch = client.watch(name, every=5, timeout=0.2)
    push_to(tracker, 5)
    assert next(watch).step == 5
    push_to(tracker, 7)
    tracker.load_state_dict(tracker.state_dict())
    assert_waits(watch)
    push_to(tracker, 10)
    assert next(watch).step == 10


@pytest.mark.parametrize("attentive", [True, False])
def test_steps_that_are_trained_again_are_passed_over_but_the_last(track, client, name, attentive):
    weights = {"w": torch.ones(1)}
    tracker = track(weights, es.Constant(0))
    watch = client.watch(name, timeout=0.2)
    push_to(tracker, 1)
    state = tracker.state_dict()
    for step in 1, 2, 4:
        push_to(tracker, step)
        assert next(watch).step == step
    tracker.load_state_dict(state)
    weights["w"] += 1
    push_to(tracker, 2)
    assert_waits(watch)
    push_to(tracker, 3)
    assert next(watch).step == 3
    push_to(tracker, 4)
    if attentive:
        assert_waits(watch)
    tracker.close()
    assert [(one.step, one.state_dict()["w"].item()) for one in watch] == [(4, 2)]


@pytest.mark.parametrize("every", [1, 3])
def test_a_run_that_starts_afresh_brings_its_own_steps(track, client, name, every):
    watch = client.watch(name, timeout=0.2)
    first = track({"w": torch.ones(1)}, es.Constant(0, every=every))
    push_to(first, 6)
    assert next(watch).step == 6
    first.close()
    second = track({"w": torch.zeros(1)}, es.Constant(0, every=every), if_exists="replace")
    if every == 1:
        assert_waits(watch)
    second.push(step=6)
    second.wait()
    assert next(watch).state_dict()["w"].item() == 0


@pytest.mark.parametrize("saved", ["a state", "another class's average"])
def test_a_job_that_registers_and_then_loads_brings_no_step_again(track, client, saved, tmp_path):
    weights = {"w": torch.ones(1)}
    first = track(weights)
    watch = client.watch(first.name, timeout=0.2)
    push_to(first, 3)
    assert next(watch).step == 3
    state = first.state_dict()
    first.snapshot().save(tmp_path / "average")
    first.close()
    second = track(weights, if_exists="replace")
    assert_waits(watch)
    if saved == "a state":
        second.load_state_dict(state)
    else:
        es.import_checkpoint(tmp_path / "average", second, step=3)
    assert_waits(watch)
    push_to(second, 4)
    assert next(watch).step == 4


def test_a_load_of_shards_does_not_bring_its_step_again(daemon, name):
    shards = start_shards(name, [daemon.address] * 2)
    watch = daemon.client.watch(name, timeout=0.3)
    for shard in shards:
        shard.take(2)
    assert next(watch).step == 2
    for shard in shards:
        state = shard.state_dict()
        state["tracks"]["default"]["tensors"] = weights_at(2)
        shard.load_state_dict(state)
    assert_waits(watch)
    for shard in shards:
        shard.take()
        shard.close()
    assert steps(watch) == [3]


def test_a_job_that_comes_back_to_a_new_daemon_brings_no_step_again(track, new_daemon, name):
    daemon = new_daemon().start()
    watch = daemon.client.watch(name, timeout=0.3)
    tracker = track({"w": torch.ones(1)}, address=daemon.address, transport="stream")
    push_to(tracker, 2)
    assert next(watch).step == 2
    daemon.client.checkpoint(name)
    tracker.load_state_dict(tracker.state_dict())
    push_to(tracker, 4)
    assert next(watch).step == 4
    state = tracker.state_dict()
    daemon.kill()
    daemon.start()
    assert_waits(watch)
    tracker.load_state_dict(state)
    assert_waits(watch)
    push_to(tracker, 5)
    tracker.close()
    assert steps(watch) == [5]


TRAINER = """
    weights = {"w": torch.zeros(100_000)}
    tracker = es.Tracker(weights, name=NAME, schedule=es.Constant(0.9), optimizer="manual")
    for _ in range(7):
        tracker.fence()
        tracker.push()
"""


def test_a_script_that_simply_ends_has_finished_with_its_last_step(script, client, name):
    assert script(TRAINER).succeed() == ("", "")
    with pytest.warns(es.AverageWarning, match=STALE):
        assert steps(client.watch(name)) == [7]


@pytest.mark.parametrize(
    "ending", ["raise KeyError()", "sys.exit(3)", "with tracker: raise KeyError()"]
)
def test_a_script_that_fails_has_crashed_and_keeps_its_last_step(script, client, name, ending):
    assert script(f"{TRAINER}    {ending}").wait() != 0
    watch = client.watch(name, every=100)
    with pytest.warns(es.AverageWarning, match="had crashed at step 7"):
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
