"""A call that is cut short leaves one run or the other, and a loss is named."""

import contextlib
import os
import signal
import threading

import pytest
import torch

import ema_sidecar as es
from harness import caught_warnings
from relay import Relay
from training import value_of


def push(tracker, weights, steps):
    """At decay 0.5, an average of 0 becomes 1 - 0.5 ** steps."""
    for _ in range(steps):
        weights["w"].fill_(1)
        tracker.push()


@pytest.mark.parametrize("address", [None, "127.0.0.1:0"], ids=["shm", "tcp"])
def test_after_a_load_that_timed_out_the_tracker_has_the_run_that_the_daemon_has(
    address, track, new_daemon
):
    daemon, weights = new_daemon("--no-checkpoints", address=address).start(), {"w": torch.zeros(2)}
    tracker = track(weights, es.Constant(0.5), address=daemon.address, timeout=0.5)
    state = tracker.state_dict()
    for _ in range(3):
        push(tracker, weights, 2)
        tracker.wait()
        step = tracker.step
        daemon.pause()
        with pytest.raises(es.Unavailable):
            tracker.load_state_dict(state)
        daemon.resume()
        with caught_warnings() as caught:
            push(tracker, weights, 1)
        assert tracker.step == (1 if caught else step + 1)
        assert value_of(tracker.snapshot()) == 1 - 0.5**tracker.step


@pytest.mark.parametrize("call", ["load_state_dict", "refresh"])
def test_a_call_whose_answer_was_lost_is_gone_on_from(call, track, tcp_daemon, name):
    weights = {"w": torch.zeros(2)}
    with contextlib.closing(Relay(tcp_daemon.address)) as relay:
        tracker = track(weights, es.Constant(0.5), address=relay.address, timeout=1)
        arguments = [tracker.state_dict()] if call == "load_state_dict" else []
        push(tracker, weights, 2)
        first_run = tracker.snapshot().run_id
        if call == "refresh":
            weights["new"] = torch.ones(1)
        relay.mute_when(lambda: tcp_daemon.client.stats(name).run_id != first_run)
        with pytest.raises(es.Unavailable):
            getattr(tracker, call)(*arguments)
        relay.mute_when(lambda: False)
        relay.cut()
        with pytest.warns(es.AverageWarning, match=f"the {call} that was cut short had reached"):
            tracker.push()
        assert tracker.step == (1 if arguments else 3)
        assert value_of(tracker.snapshot()) == 1 - 0.5**tracker.step
        tracker.close()


@pytest.fixture
def outage(track, new_daemon):
    """A run with a checkpoint of step 1 and 100 steps more, whose daemon is gone."""

    def make(**options):
        daemon, weights = new_daemon().start(), {"w": torch.zeros(2)}
        tracker = track(weights, es.Constant(0.5), address=daemon.address, timeout=1, **options)
        push(tracker, weights, 1)
        tracker.wait()
        daemon.client.checkpoint(tracker.name)
        push(tracker, weights, 100)
        tracker.wait()
        daemon.kill()
        return daemon, tracker

    return make


@pytest.mark.parametrize("noticed", [False, True])
def test_close_names_the_steps_that_are_lost(noticed, outage):
    _, tracker = outage()
    if noticed:
        tracker.push()
        with pytest.raises(es.Unavailable):
            tracker.wait()
    with pytest.raises(es.Unavailable, match=f"steps 2 to {101 + noticed} are lost"):
        tracker.close()


def test_under_continue_the_lost_steps_are_a_warning(outage):
    _, tracker = outage(on_error="continue")
    tracker.push()
    with pytest.warns(es.AverageWarning, match="training goes on"):
        tracker.wait()
    with pytest.warns(es.AverageWarning, match="steps 2 to 102 are lost"):
        tracker.close()


@pytest.mark.filterwarnings("ignore:.*answers again:ema_sidecar.AverageWarning")
@pytest.mark.parametrize("call", ["snapshot", "state_dict"])
def test_a_call_just_after_the_daemon_is_back_does_not_raise_the_old_error(call, outage):
    daemon, tracker = outage()
    with pytest.raises(es.Unavailable):
        tracker.snapshot()
    daemon.start()
    result = getattr(tracker, call)()
    assert (result["step"] if call == "state_dict" else result.step) == 101


def test_a_timeout_that_was_raised_is_not_raised_again_after_the_hang(track, new_daemon):
    daemon = new_daemon().start()
    tracker = track({"w": torch.zeros(2)}, address=daemon.address, timeout=1)
    daemon.pause()
    with pytest.raises(es.Unavailable):
        tracker.snapshot()
    daemon.resume()
    with pytest.warns(es.AverageWarning, match="answers again"):
        assert tracker.snapshot().step == 0


def test_a_close_that_is_interrupted_says_what_may_be_missing(track, new_daemon, caplog):
    daemon = new_daemon().start()
    tracker = track({"w": torch.zeros(2)}, address=daemon.address, timeout=None)
    daemon.pause()
    tracker.push(5)
    handler = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGUSR2]).start()
    with pytest.raises(KeyboardInterrupt):
        tracker.close()
    signal.signal(signal.SIGUSR2, handler)
    assert "may lack the last of the steps up to 5" in caplog.text


def test_a_daemon_that_is_back_just_before_close_gets_the_run(outage):
    daemon, tracker = outage()
    with pytest.raises(es.Unavailable):
        tracker.snapshot()
    daemon.start()
    with caught_warnings():
        tracker.close()
    stats = daemon.client.stats(tracker.name)
    assert (stats.durable_step, stats.state) == (101, "finished")


@pytest.mark.parametrize("on_error", ["raise", "continue"])
def test_a_process_that_ends_without_close_names_them_too(on_error, script, new_daemon):
    daemon = new_daemon().start()
    trainer = script(
        f"""
        options = dict(schedule=es.Constant(0.5), timeout=1, on_error="{on_error}")
        tracker = es.Tracker({{"w": torch.zeros(2)}}, name=NAME, **options)
        tracker.push(3)
        tracker.wait()
        print("pushed")
        input()
        """,
        EMA_SIDECAR_ADDRESS=daemon.address,
    )
    trainer.expect("pushed")
    daemon.kill()
    trainer.proceed()
    assert "steps 1 to 3 are lost" in trainer.succeed()[1]


@pytest.fixture
def disk(new_daemon):
    """A daemon, and a context in which its disk is slow or hung."""
    daemon = new_daemon()
    daemon.with_slow_disk()

    @contextlib.contextmanager
    def being(fault):
        (daemon.folder / fault).touch()
        try:
            yield
        finally:
            (daemon.folder / fault).unlink()

    return daemon.start(), being


def test_a_disk_that_hangs_ends_each_wait_at_the_timeout(disk, track, name, caplog):
    daemon, being = disk
    client = es.Client(daemon.address, timeout=1)
    tracker = track({"w": torch.zeros(2)}, address=daemon.address, timeout=1)
    tracker.push()
    with being("hung"):
        for call in (tracker.close, client.checkpoint, lambda: client.delete(name)):
            with pytest.raises(es.Unavailable, match="no progress in 1 s"):
                call()
    assert "steps 1 to 1 are in no checkpoint" in caplog.text


def test_a_slow_disk_is_waited_for_beyond_the_timeout(disk, track, name):
    daemon, being = disk
    tracker = track({"w": torch.zeros(8 << 20)}, address=daemon.address, timeout=2)
    tracker.push()
    with being("slow"):
        tracker.close()
    stats = daemon.client.stats(name)
    assert stats.durable_step == 1
    assert stats.last_checkpoint_seconds > 2
