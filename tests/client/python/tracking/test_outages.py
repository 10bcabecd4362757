"""A daemon that is gone or hung costs at most the timeout, once for each outage."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

import pytest
import torch

import ema_sidecar as es
from harness import caught_warnings, process_state, wait_until
from oracle import Oracle
from training import Training, assert_same_bits

CAPTURES = {"lend": {}, "copy": {"optimizer": None}, "stream": {"transport": "stream"}}
TIMEOUT = 2


@contextlib.contextmanager
def costs(timeouts: int, timeout: float = TIMEOUT) -> Iterator[None]:
    """The block takes that many timeouts, and less than one more of TIMEOUT."""
    began = time.monotonic()
    yield
    assert 0 <= time.monotonic() - began - timeouts * timeout < 0.95 * TIMEOUT


def train_into_an_outage(training: Training, tracker: es.Tracker) -> str:
    """Checks that one timeout passes and every push then raises the same. Returns its message."""
    failures = []

    def run(steps: int) -> None:
        for _ in range(steps):
            training.step()
            try:
                tracker.push()
                assert not failures
            except es.Unavailable as error:
                failures.append(str(error))

    with costs(1):
        run(6)
    run(194)
    assert len(failures) >= 198
    assert len(set(failures)) == 1
    return failures[0]


@pytest.fixture(params=CAPTURES.values(), ids=CAPTURES)
def start(request, track, new_daemon):
    """Gives a run at step 6, with a daemon of its own."""

    def make(**options):
        daemon = new_daemon().start()
        training = Training()
        # Larger than a socket's buffers, so that a streamed push blocks in the middle.
        training.model.register_buffer("table", torch.ones(4_000_000))
        oracle = Oracle(training.model)
        options = {"optimizer": training.optimizer, "timeout": TIMEOUT, **request.param, **options}
        tracker = track(training.model, address=daemon.address, **options)
        training.run(6, tracker, oracle)
        tracker.wait()
        return daemon, training, tracker, oracle

    return make


def test_training_continues_unchanged_through_a_hang_and_the_average_picks_up(start):
    daemon, training, tracker, oracle = start(on_error="continue")
    daemon.pause()
    with caught_warnings() as caught:
        with costs(1):
            training.run(6, tracker)
        training.run(194, tracker)
        with costs(0):
            tracker.wait()
            with pytest.raises(es.Unavailable):
                tracker.snapshot()
    assert [one.category for one in caught] == [es.AverageWarning]
    assert "no progress in 2 s; training goes on" in str(caught[0].message)
    daemon.resume()
    with caught_warnings() as caught:
        wait_until(lambda: tracker.wait() or caught)
    assert ["answers again" in str(one.message) for one in caught] == [True]
    oracle.check(tracker.snapshot())
    training.run(3, tracker, oracle)
    oracle.check(tracker.snapshot())

    plain = Training()
    plain.run(209)
    assert_same_bits(training.model[0].state_dict(), plain.model[0].state_dict())


@pytest.mark.parametrize("start", [CAPTURES["lend"]], ids=["lend"], indirect=True)
def test_a_second_outage_is_waited_for_and_told_of_as_the_first_was(start):
    daemon, training, tracker, oracle = start(on_error="continue")
    for _ in range(2):
        daemon.pause()
        with pytest.warns(es.AverageWarning, match="training goes on"), costs(1):
            training.run(6, tracker)
        daemon.resume()
        with caught_warnings() as caught:
            wait_until(lambda: tracker.wait() or caught)
        training.run(1, tracker, oracle)
        oracle.check(tracker.snapshot())


def test_a_hang_that_ends_within_the_timeout_loses_nothing(start):
    daemon, training, tracker, oracle = start(timeout=30)
    daemon.pause()
    threading.Timer(0.3, daemon.resume).start()
    training.run(5, tracker, oracle)
    oracle.check(tracker.snapshot())


def test_a_hang_raises_from_push_and_never_from_the_optimizer(start):
    daemon, training, tracker, _ = start()
    daemon.pause()
    failure = train_into_an_outage(training, tracker)
    assert f"the daemon at {daemon.address} made no progress in 2 s" in failure
    with costs(0):
        tracker.close()


def test_a_hang_that_a_snapshot_meets_is_not_waited_for_again(start):
    daemon, _, tracker, _ = start()
    daemon.pause()
    with costs(1), pytest.raises(es.Unavailable):
        tracker.state_dict()
    # A push that was sent would not fail until a later call.
    with costs(0), pytest.raises(es.Unavailable):
        tracker.push()
    with costs(0):
        tracker.close()


def test_a_daemon_that_stays_dead_costs_one_timeout_and_a_saved_state_goes_on(start):
    daemon, training, tracker, oracle = start()
    state = tracker.state_dict()
    daemon.kill()
    failure = train_into_an_outage(training, tracker)
    assert f"lost the daemon at {daemon.address}, and none was back within 2 s" in failure
    daemon.start()
    tracker.load_state_dict(state)
    training.run(3, tracker, oracle)
    oracle.check(tracker.snapshot())


def test_with_no_daemon_each_call_says_where_it_looked(track, new_daemon):
    address = new_daemon().address
    client = es.Client(address)
    assert not client.health()
    for call in (client.models, client.stats, lambda: client.snapshot("any")):
        with pytest.raises(es.Unavailable, match=f"cannot reach a daemon at {address}"):
            call()
    with pytest.raises(es.Unavailable, match=f"emad --listen {address}"):
        track({"w": torch.ones(1)}, address=address, timeout=0.2)


def test_a_reader_of_a_hung_daemon_times_out(new_daemon):
    daemon = new_daemon().start()
    daemon.pause()
    client = es.Client(daemon.address, timeout=0.3)
    assert not client.health()
    for call in (client.models, lambda: client.snapshot("any")):
        with costs(1, 0.3), pytest.raises(es.Unavailable, match=r"no progress in 0\.3 s"):
            call()
    with pytest.raises(es.Unavailable, match="does not answer"):
        client.snapshot("any", min_step=1)


def test_other_threads_run_while_one_waits(track, client, name):
    taken = []
    reader = threading.Thread(target=lambda: taken.append(client.snapshot(name, min_step=3)))
    reader.start()
    reader.join(0.2)  # So that it is waiting before there is anything to take.
    tracker = track({"w": torch.ones(1)})
    for _ in range(3):
        tracker.push()
    reader.join()
    assert taken[0].step == 3


def test_ctrl_c_ends_every_kind_of_wait(script, new_daemon):
    daemon = new_daemon().start()
    waiter = script(
        """
        weights = {"w": torch.zeros(100_000)}
        options = dict(schedule=es.Constant(0.9), timeout=None)
        tracker = es.Tracker(weights, name=NAME, optimizer="manual", **options)
        client = es.Client(timeout=None)
        for _ in range(6):
            tracker.push()
            tracker.fence()
        tracker.wait()
        print("ready")
        input()
        tracker.push()
        for wait in (
            tracker.fence,
            tracker.wait,
            client.stats,
            lambda: client.snapshot(NAME),
            lambda: client.snapshot("absent", min_step=1),
            lambda: next(client.watch("absent")),
            lambda: es.Tracker(weights, name="other", **options),
        ):
            try:
                print("waiting")
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        input()
        print(tracker.snapshot().step)
        """,
        EMA_SIDECAR_ADDRESS=daemon.address,
    )
    waiter.expect("ready")
    daemon.pause()
    waiter.proceed()
    for _ in range(7):
        waiter.expect("waiting")
        wait_until(lambda: process_state(waiter.pid) == "S")
        waiter.send_signal(signal.SIGINT)
        waiter.expect("interrupted")
    daemon.resume()
    waiter.proceed()
    waiter.expect("7")
    waiter.succeed()
