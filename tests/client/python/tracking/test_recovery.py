"""A run goes on when its daemon dies, or its connection is cut."""

import contextlib
import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import ema_sidecar as es
from drop_ins import KINDS, Run, assert_within_rounding
from gpus import Weights
from harness import caught_warnings, emactl, logged_warnings, wait_until
from oracle import Oracle
from relay import Relay
from training import Training, assert_same_bits, is_lent, tracks_of

SCHEDULES = {"fast": es.Ramp(0.9), "slow": es.Constant(0.99, every=2)}


def is_read():
    """Whether a commit word of this process says that the daemon has read its loan."""
    slots = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "-staging" in line
    ]
    words = [ctypes.c_uint32.from_address(int(line.split("-")[0], 16)).value for line in slots]
    return any(word % 16 == 2 for word in words)


@pytest.fixture(params=["lend", "copy"])
def start(request, track, new_daemon):
    """Gives a run at step 6 with a daemon of its own, and what an unbroken run would compute."""

    def make(**options):
        daemon, runs = new_daemon().start(), []
        for address in (daemon.address, None):
            training = Training()
            training.model.register_parameter("frozen", torch.nn.Parameter(torch.ones(3), False))
            optimizer = training.optimizer if request.param == "lend" else None
            tracker = track(
                training.model, SCHEDULES, address=address, optimizer=optimizer, **options
            )
            training.run(6, tracker)
            tracker.wait()
            runs.append((training, tracker))

        def unbroken(steps):
            runs[1][0].run(steps, runs[1][1])
            return tracks_of(runs[1][1])

        return daemon, *runs[0], unbroken

    return make


@pytest.mark.parametrize("moment", ["idle", "before the read", "after the read", "stopped"])
def test_no_step_is_lost_whenever_the_daemon_dies(start, moment, name, caplog):
    daemon, training, tracker, unbroken = start()
    run_id = daemon.client.stats(name).run_id
    if moment == "before the read":
        daemon.pause()
    with tracker._core._lock:  # Keeps an idle loan from being confirmed.
        training.run(1, tracker)
        if moment == "after the read":
            wait_until(lambda: not is_lent(training.model[0].weight) or is_read())
            daemon.pause()
    if moment == "idle":
        tracker.wait()
    elif moment == "after the read":
        # The weights of that step are gone now, and the daemon has not committed it.
        training.step()
    if moment == "stopped":
        daemon.process.terminate()
        daemon.process.wait()
        daemon.start()
    else:
        daemon.restart()
    if moment == "after the read":
        tracker.push()
    training.run(4 if moment == "after the read" else 5, tracker)

    assert_same_bits(tracks_of(tracker), unbroken(6))
    stats = daemon.client.stats(name)
    assert (stats.run_id, stats.step, stats.skipped, stats.state) == (run_id, 12, 0, "running")
    assert is_lent(training.model[0].weight) == (stats.capture == "lend")
    [line] = logged_warnings(caplog)
    assert f"a new daemon at {daemon.address} has the run, whole up to step" in line


def test_a_read_that_meets_a_daemon_that_is_stopping_goes_on_with_the_next(new_daemon, track):
    daemon = new_daemon()
    daemon.with_slow_disk()
    tracker = track({"w": torch.ones(1)}, address=daemon.start().address, timeout=5)
    tracker.push() or tracker.wait()
    wait_until((daemon.state / "order").exists)
    (hung := daemon.folder / "hung").touch()

    def replace():
        time.sleep(0.5)  # In which the read fails, with the fd socket still open.
        hung.unlink()
        daemon.process.wait()
        daemon.start()

    with ThreadPoolExecutor() as threads:
        threads.submit(emactl, "--address", daemon.address, "checkpoint")  # The stop waits for it.
        wait_until(lambda: list(daemon.state.glob("models/*/*/track-0*")))
        daemon.process.terminate()
        wait_until(lambda: not daemon.client.health())
        threads.submit(replace)
        assert tracker.snapshot().step == 1


def test_an_idle_trainer_hands_its_run_back_and_a_watcher_goes_on(start, name):
    daemon, training, tracker, _ = start()
    watch = daemon.client.watch(name)
    held = next(watch)
    before = {key: tensor.clone() for key, tensor in held.state_dict().items()}
    daemon.restart()
    assert_same_bits(daemon.client.snapshot(name, min_step=6).state_dict(), before)
    daemon.restart()
    steps = []
    watcher = threading.Thread(target=lambda: steps.extend(snapshot.step for snapshot in watch))
    watcher.start()
    training.run(4, tracker)
    tracker.close()
    watcher.join()
    assert steps[0] > 6
    assert steps[-1] == 10
    assert_same_bits(held.state_dict(), before)


def test_a_checkpoint_that_is_behind_never_stands_for_the_run(start, name):
    daemon, training, tracker, unbroken = start()
    daemon.client.checkpoint(name)
    training.run(2, tracker)
    tracker.wait()
    daemon.restart()
    assert_same_bits(tracks_of(tracker), unbroken(2))
    daemon.restart()
    tracker.close()
    stats = daemon.client.stats(name)
    assert (stats.step, stats.state) == (8, "finished")


def test_rules_that_have_changed_go_to_the_new_daemon(track, new_daemon):
    daemon = new_daemon().start()
    weights = {
        "thaws": torch.nn.Parameter(torch.zeros(3), False),
        "mask": torch.tensor([-torch.inf]),
        "count": torch.tensor(4),
    }
    tracker = track(weights, es.Constant(0.5), address=daemon.address)
    weights["thaws"].requires_grad_().data += 1
    for _ in range(3):
        tracker.push()
        tracker.wait()
        daemon.restart()
    state = tracker.state_dict()
    assert state["rules"] == {"thaws": "average", "mask": "mask", "count": "copy"}
    assert state["tracks"]["default"]["tensors"]["thaws"].tolist() == [0.875] * 3


def test_after_the_timeout_only_the_steps_of_the_outage_are_a_gap(track, new_daemon):
    daemon, training = new_daemon().start(), Training()
    oracle = Oracle(training.model)
    options = {"optimizer": training.optimizer, "on_error": "continue", "timeout": 1}
    tracker = track(training.model, address=daemon.address, **options)
    training.run(6, tracker, oracle)
    tracker.wait()
    daemon.kill()
    with pytest.warns(es.AverageWarning, match="none was back within 1 s.*training goes on"):
        training.run(20, tracker)
    daemon.start()
    with caught_warnings() as caught:
        wait_until(lambda: tracker.wait() or caught)
    assert "answers again" in str(caught[0].message)
    training.run(3, tracker, oracle)
    oracle.check(tracker.snapshot())


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_trainer_that_was_taken_over_is_refused_by_the_next_daemon(
    checkpointed, new_daemon, script, track, name
):
    daemon = new_daemon().start()
    old = script(
        """
        tracker = es.Tracker({"w": torch.zeros(1)}, name=NAME, schedule=es.Constant(0.5))
        print("registered")
        input()
        try:
            tracker.push()
            tracker.wait()
        except es.Error as error:
            print(error)
        """,
        EMA_SIDECAR_ADDRESS=daemon.address,
    )
    old.expect("registered")
    if checkpointed:
        daemon.client.checkpoint(name)
    new = track({"w": torch.ones(1)}, es.Constant(0.5), address=daemon.address, if_exists="resume")
    new.push(1)
    new.wait()
    daemon.restart()
    new.push()
    assert new.snapshot().state_dict()["w"] == 0.75
    old.proceed()
    old.expect(f'model "{name}": another trainer has taken it over')


@pytest.mark.parametrize("over_tcp", [False, True])
def test_a_streaming_trainer_goes_on_from_the_checkpoint_and_the_gap_is_made_up_for(
    over_tcp, track, new_daemon, name
):
    daemon = new_daemon(address="127.0.0.1:0" if over_tcp else None).start()
    training = Training()
    oracle = Oracle(training.model)
    tracker = track(training.model, address=daemon.address, transport="stream")
    training.run(3, tracker, oracle)
    tracker.wait()
    daemon.client.checkpoint(name)
    training.run(4, tracker)
    tracker.wait()
    daemon.restart()
    with pytest.warns(
        es.AverageWarning, match="checkpoint of step 3, so the steps from there to 7"
    ):
        assert training.run(2, tracker, oracle) or tracker.snapshot().step == 9
    oracle.check(tracker.snapshot())
    assert daemon.client.stats(name).skipped == 4


def test_a_gpu_shadow_goes_on_from_the_checkpoint(double_daemon, double, track, name):
    daemon, weights = double_daemon(), Weights(double).tensors
    tracker = track(weights, address=daemon.address, shadow_device="cuda", optimizer="manual")
    for step in range(1, 9):
        tracker.push()
        tracker.fence()
        if step == 6:
            tracker.wait()
            daemon.client.checkpoint(name)
    tracker.wait()
    daemon.restart()
    with pytest.warns(es.AverageWarning, match="checkpoint of step 6"):
        assert tracker.push() or tracker.snapshot().step == 9
    stats = daemon.client.stats(name)
    assert (stats.transport, stats.capture, stats.skipped) == ("cuda-ipc", "lend", 2)
    tracker.close()


def test_with_no_checkpoint_a_streaming_trainer_is_told_what_to_do(track, new_daemon):
    daemon = new_daemon().start()
    tracker = track({"w": torch.ones(1)}, address=daemon.address, transport="stream")
    state = tracker.state_dict()
    daemon.restart()
    with pytest.raises(es.NotFound, match="no checkpoint of this run; load_state_dict starts"):
        tracker.snapshot()
    tracker.load_state_dict(state)
    tracker.push()
    assert tracker.snapshot().step == 1


def test_a_cut_connection_loses_nothing(track, tcp_daemon, name):
    training = Training()
    oracle = Oracle(training.model)
    with contextlib.closing(Relay(tcp_daemon.address)) as relay:
        tracker = track(training.model, address=relay.address)
        for step in range(6):
            training.run(2, tracker, oracle)
            relay.cut()
            if step % 2:
                oracle.check(tracker.snapshot())
        relay.cut()
        tracker.close()
    stats = tcp_daemon.client.stats(name)
    assert (stats.applied, stats.skipped, stats.state) == (12, 0, "finished")


def test_a_drop_in_with_no_name_goes_on_too(new_daemon):
    daemon, run, kind = new_daemon().start(), Run(), KINDS["swa_utils"]
    ours = kind.make(run.model, address=daemon.address, optimizer=run.optimizer)
    theirs = kind.make(run.model, original=True)
    for _ in range(2):
        run.run(5, kind, ours, theirs)
        daemon.restart()
    assert_within_rounding(ours.state_dict(), theirs.state_dict())
    del ours
    assert daemon.client.models() == []


def test_keeping_the_version_takes_no_buffer_and_a_fixed_number_of_descriptors(track, client, name):
    def descriptors():
        paths = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
        return sum(os.path.exists(path) and "ema-shadow" in os.readlink(path) for path in paths)

    before, tracker = descriptors(), track({"w": torch.ones(1024)})
    for _ in range(20):
        tracker.push()
    tracker.wait()
    assert (descriptors() - before, client.stats(name).bytes_held) == (2, 4096)
    tracker.close()
    assert descriptors() == before


def test_a_first_push_far_beyond_the_registration_warns_once(track, name):
    tracker = track({"w": torch.ones(1)})
    with pytest.warns(es.AverageWarning, match="step 5000, but the average was at step 0, so the"):
        tracker.push(5000) or tracker.wait()
    tracker.push(50_000)
    tracker.wait()
    late = track({"w": torch.ones(1)}, es.Constant(0.9, start=4500), name=f"{name}-late")
    late.push(5000)
    late.wait()


def test_a_new_daemon_that_refuses_the_token_says_so(track, new_daemon):
    daemon = new_daemon().start()
    tracker = track({"w": torch.ones(1)}, address=daemon.address)
    daemon.kill()
    daemon.environment = {"EMA_SIDECAR_TOKEN": "sixteen-or-more-characters"}
    daemon.start()
    with pytest.raises(es.AccessDenied, match="needs a token"):
        tracker.push() or tracker.wait()
