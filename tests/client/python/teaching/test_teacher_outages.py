"""A teacher whose daemon dies or hangs, or whose push is interrupted."""

import os
import signal
import threading

import pytest
import torch

import ema_sidecar as es
from harness import caught_warnings, wait_until
from teachers import History, assert_holds, teacher_of
from training import Training, assert_same_bits, copy_of


@pytest.fixture
def taught(own, track):
    def make(lag, **options):
        training = Training()
        tracker = track(training.model, optimizer=training.optimizer, **options)
        history, teacher = History(training.model), teacher_of(training.model, torch.bfloat16)
        tracker.teach(teacher, lag=lag)
        training.run(5, tracker, history)
        return training, tracker, history, teacher

    return make


@pytest.mark.parametrize("lag", [0, 1])
def test_a_daemon_that_is_killed_and_restarted_changes_nothing(lag, own, taught):
    training, tracker, history, teacher = taught(lag)
    for step in range(6, 10):
        if step == 7:
            own.restart()
        training.run(1, tracker, history)
        assert_holds(teacher.state_dict(), history.taught(step, 1, lag))


@pytest.mark.parametrize("lag", [0, 1])
def test_an_outage_leaves_it_as_it_was_with_one_warning(lag, own, taught, name):
    training, tracker, history, teacher = taught(lag, on_error="continue", timeout=0.4)
    tracker.wait()
    own.pause()
    with caught_warnings() as caught:
        training.run(lag, tracker)  # What was made ready is still given.
        held = copy_of(teacher)
        assert_holds(held, history.values)
        training.run(3, tracker)
        assert_same_bits(teacher.state_dict(), held)
        own.resume()
        wait_until(lambda: tracker.wait() or "answers again" in str(caught[-1].message))
    assert sum("the teacher stays as it was" in str(one.message) for one in caught) == 1
    for _ in range(3):
        training.run(1, tracker, history)
        assert_holds(teacher.state_dict(), history.taught(tracker.step, 1, lag))


def test_an_outage_raises_by_default_and_leaves_it_as_it_was(own, taught):
    training, tracker, _, teacher = taught(0, timeout=0.3)
    held = copy_of(teacher)
    own.kill()
    with pytest.raises(es.Unavailable, match="lost the daemon"):
        training.run(1, tracker)
    with pytest.raises(es.Unavailable):
        tracker.teach(teacher)
    assert_same_bits(teacher.state_dict(), held)


@pytest.mark.parametrize("call", ["wait", "state_dict", "push"])
def test_the_next_call_finishes_a_push_that_was_interrupted(call, own, track):
    weights, teacher = {"w": torch.zeros(4)}, {"w": torch.ones(4)}
    tracker, history = track(weights), History(weights)
    tracker.teach(teacher, every=4, lag=0)
    weights["w"] += 1
    own.pause()
    handler = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR2]).start()
    with pytest.warns(es.AverageWarning, match="interrupted"), pytest.raises(KeyboardInterrupt):
        tracker.push(4)
    signal.signal(signal.SIGUSR2, handler)
    history.update(4)
    assert_holds(teacher, history.versions[0])
    own.resume()
    getattr(tracker, call)()
    assert_holds(teacher, history.versions[4])
