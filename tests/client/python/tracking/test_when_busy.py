"""A trainer that must not wait skips steps, and one that waits says why."""

import math
import re
import threading

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

import ema_sidecar as es
from ema_sidecar.compat.diffusers import EMAModel
from harness import emactl, logged_warnings, wait_until
from oracle import Oracle
from training import Training, one_rank


@pytest.fixture
def own(new_daemon, monkeypatch):
    """A daemon that can be paused, which is the default one."""
    daemon = new_daemon("--no-checkpoints").start()
    monkeypatch.setenv("EMA_SIDECAR_ADDRESS", daemon.address)
    return daemon


@pytest.mark.parametrize("transport", ["shm", "stream", "delta"])
def test_steps_are_gaps_while_the_daemon_is_paused(transport, own, track, name):
    training, schedule = Training(), es.Ramp(0.99)
    options = {"optimizer": training.optimizer, "transport": transport, "when_busy": "skip"}
    tracker, oracle = track(training.model, schedule, **options), Oracle(training.model, schedule)
    for _ in range(5):
        training.run(1, tracker, oracle)
        tracker.wait()
    own.pause()
    training.run(2, tracker, oracle)  # A small model has two slots.
    training.run(8, tracker)
    own.resume()
    tracker.wait()
    stats = own.client.stats(name)
    assert (stats.step, stats.answered_step, stats.busy, stats.capture) == (7, 15, 8, "copy")
    assert "when_busy" in stats.not_lent or transport == "stream"
    with pytest.warns(es.AverageWarning, match="the last push, of step 15, was skipped"):
        assert tracker.state_dict()["step"] == 15
    training.run(1, tracker, oracle)
    oracle.check(tracker.snapshot())
    assert "8 busy" in emactl("stats", name).stdout
    tracker.close()


def test_a_skipped_pushs_own_decay_and_samples_are_carried(own, track):
    weights = {"w": torch.zeros(1)}
    schedules = {"given": es.Constant(0.9), "samples": es.HalfLife(samples=100)}
    tracker = track(weights, schedules, when_busy="skip")
    own.pause()
    for decay, samples in [(None, 1), (None, 1), (0.5, 10), (None, 20), (None, 30), (0.8, 40)]:
        tracker.push(decay=decay and {"given": decay}, samples=samples)
    own.resume()
    tracker.wait()
    weights["w"] += 1
    tracker.push(decay={"given": 0.7}, samples=50)
    given, samples = (tracker.snapshot(one).state_dict()["w"].item() for one in schedules)
    assert given == pytest.approx(1 - math.prod([0.5, 0.9, 0.9, 0.8, 0.7]))
    assert samples == pytest.approx(1 - 0.5 ** (150 / 100))


def test_a_drop_in_skips_too_and_close_warns_of_a_last_push_that_was(own, name):
    weight = torch.nn.Parameter(torch.zeros(1))
    average = EMAModel([weight], decay=0.5, min_decay=0.5, name=name, when_busy="skip")
    for _ in range(3):
        average.step([weight])
        average.state_dict()
    own.pause()
    for _ in range(5):
        average.step([weight])
    own.resume()
    with pytest.warns(es.AverageWarning, match="the last push, of step 8, was skipped"):
        average.state_dict()
    weight.detach().fill_(1)
    average.step([weight])
    assert average.state_dict()["shadow_params"][0].item() == pytest.approx(1 - 0.5**4)
    assert own.client.stats(name).busy == 3
    del average

    tracker = es.Tracker({"w": weight}, name="other", schedule=es.Uniform(), when_busy="skip")
    own.pause()
    for _ in range(3):
        tracker.push()
    own.resume()
    with pytest.warns(es.AverageWarning, match="the last push, of step 3, was skipped"):
        tracker.close()


def test_a_skipped_step_can_be_pushed_again_and_is_no_checkpoints_step(new_daemon, track, name):
    daemon, weights = new_daemon("--checkpoint-steps=4").start(), {"w": torch.zeros(1)}
    tracker = track(weights, address=daemon.address, when_busy="skip")
    daemon.pause()
    for decay in (0.9, 0.9, 0.5, 0.6, 0.7):
        tracker.push(decay=decay)
    daemon.resume()
    tracker.wait()
    weights["w"] += 1
    tracker.push(tracker.step)
    average = tracker.state_dict()["tracks"]["default"]["tensors"]["w"]
    assert average.item() == pytest.approx(1 - 0.5 * 0.6 * 0.7)
    tracker.close()
    assert re.findall(r"event=checkpoint .*? step=(\d+)", daemon.log) == ["5"]


def test_steps_that_were_skipped_before_an_outage_are_counted(own, track, name):
    tracker = track({"w": torch.ones(1)}, when_busy="skip", timeout=1.5, on_error="continue")
    own.pause()
    for _ in range(5):
        tracker.push()
    with pytest.warns(es.AverageWarning, match="training goes on"):
        tracker.wait()
    tracker.push()
    own.resume()
    with pytest.warns(es.AverageWarning, match="answers again"):
        tracker.state_dict()
    tracker.push() or tracker.wait()
    assert own.client.stats(name).busy == 3


def test_what_cannot_skip_refuses(track):
    with pytest.raises(es.InvalidArgument, match="when_busy"):
        track({"w": torch.ones(1)}, when_busy="drop")
    with pytest.raises(es.InvalidArgument, match="none can be skipped"):
        track({"w": torch.ones(1)}, when_busy=" Skip").push_delta({"w": torch.ones(1)})
    with one_rank() as mesh, pytest.raises(es.InvalidArgument, match="a sharded model cannot"):
        track({"w": distribute_tensor(torch.ones(2), mesh, [Shard(0)])}, when_busy="skip")


@pytest.mark.parametrize("lends", [False, True], ids=["copy", "loan"])
def test_a_trainer_that_waits_says_why_while_it_waits_and_once(lends, own, track, caplog):
    training = Training()
    tracker = track(training.model, optimizer=training.optimizer if lends else None)
    training.run(5, tracker)
    own.pause()
    threading.Thread(
        target=lambda: wait_until(lambda: logged_warnings(caplog)) and own.resume()
    ).start()
    training.run(6, tracker)
    [line] = logged_warnings(caplog)
    assert "for the daemon, which does not answer" in line
    assert 'when_busy="skip"' in line


def test_the_stats_say_what_is_lent_and_why_the_rest_is_not(track, client, name):
    sizes = {"lent": 12_000, "small": 2000, "unguarded": 6000}
    weights = {key: torch.nn.Parameter(torch.zeros(size)) for key, size in sizes.items()}
    tracker = track(weights, optimizer=torch.optim.SGD([weights["lent"], weights["small"]]))
    rest = "30% have no optimizer attached, 10% are in tensors under 16 KiB"
    for steps, share, why in [(1, 0, f"60% are on trial, {rest}"), (4, 0.6, rest)]:
        for _ in range(steps):
            tracker.push()
            tracker.fence()
        tracker.wait()
        stats = client.stats(name)
        assert (stats.lent_share, stats.not_lent) == (share, why)
    assert f"60% of the bytes; {rest}" in emactl("stats", name).stdout
