"""What a loan to the host costs the trainer's GPU: its place in the copy engine, and its stall."""

import contextlib
import threading
import time

import pytest
import torch

import ema_sidecar as es
from gpus import Weights
from harness import emactl, memory_files, wait_until
from oracle import Oracle

PIECE = 32 << 20
PAUSE = 0.5


@pytest.fixture
def lending(double, track):
    """Makes a tracker that lends tensors of these sizes in bytes to a shadow on the host."""

    def make(*sizes, **options):
        weights = Weights(double, {str(i): torch.zeros(n // 4) for i, n in enumerate(sizes)})
        tracker = track(weights.tensors, shadow_device="cpu", optimizer="manual", **options)
        oracle = Oracle(weights.values)
        weights.run(4, tracker, oracle)
        tracker.wait()
        return weights, tracker, oracle

    return make


def test_a_small_copy_waits_for_one_piece_at_most(double, lending):
    sizes = (PIECE // 4, PIECE // 2, PIECE + 4096, PIECE // 2)
    weights, tracker, oracle = lending(*sizes)
    loss, host = double.empty(torch.zeros(1)), torch.zeros(1)
    with double.fault("copies"):
        with double.fault("hold-copies"):
            weights.run(1, tracker, oracle)
            wait_until(double.copies)
            time.sleep(0.05)  # Time in which too many pieces would be issued.
            with double.other_stream():
                places = host.data_ptr(), loss.data_ptr()
                double.call("cuMemcpyDtoHAsync_v2", *places, 4, double.stream)
        # With no fence, the rest follows by itself.
        wait_until(lambda: sum(double.copies()) == sum(sizes) + 4)
        copies = double.copies()
    assert sum(copies[: copies.index(4)]) <= PIECE
    oracle.check(tracker.snapshot())


def test_no_piece_takes_the_engine_before_the_gpu_has_reached_the_push(double, lending):
    weights, tracker, oracle = lending(1 << 20)
    loss, host = double.empty(torch.zeros(1)), torch.zeros(1)
    with double.fault("copies"), double.busy():
        weights.run(1, tracker, oracle)
        with double.other_stream():
            double.call("cuMemcpyDtoHAsync_v2", host.data_ptr(), loss.data_ptr(), 4, double.stream)
        assert wait_until(double.copies) == [4]
    oracle.check(tracker.snapshot())


def test_a_fence_before_the_first_piece_holds_the_next_write_back(double, lending):
    weights, tracker, oracle = lending(PIECE + 4096, 1 << 20)
    with double.fault("copies"), double.busy():
        weights.run(1, tracker, oracle)
        tracker.fence()
        weights.step()
        assert not double.copies()
    oracle.check(tracker.snapshot())


def test_a_push_does_not_wait_for_the_slot_and_its_pieces_do(double, double_daemon, lending):
    daemon = double_daemon()
    weights, tracker, oracle = lending(PIECE + 4096, address=daemon.address)
    daemon.pause()
    with double.fault("copies"):
        weights.run(2, tracker, oracle)
        wait_until(lambda: sum(double.copies()) >= PIECE + 4096)
        time.sleep(0.05)  # Time in which the second push's pieces would be issued.
        assert sum(double.copies()) == PIECE + 4096
        daemon.resume()
        wait_until(lambda: sum(double.copies()) == 2 * (PIECE + 4096))
    oracle.check(tracker.snapshot())


def test_a_loan_is_blended_in_place_with_no_fence_from_one_slot(gpu, track, name):
    weights = Weights(gpu, {"large": torch.zeros(5 << 20), "small": torch.zeros(16)})
    tracker = track(weights.tensors, shadow_device="cpu", optimizer="manual")
    oracle = Oracle(weights.values)
    for _ in range(6):
        weights.run(1, tracker, oracle)
        wait_until(lambda: gpu.daemon.client.stats(name).step == tracker.step)
    stats = gpu.daemon.client.stats(name)
    assert (stats.capture, stats.in_place, stats.bytes_held) == ("lend", True, (20 << 20) + 64)
    assert [size >> 20 for size in memory_files("ema-staging")].count(20) == 1
    oracle.check(tracker.snapshot())


@pytest.mark.parametrize("shadow", ["cpu", "cuda"])
def test_steps_are_skipped_while_the_daemon_is_paused(shadow, double, double_daemon, track, name):
    daemon, weights = double_daemon(), Weights(double)
    options = {"optimizer": "manual", "when_busy": "skip", "address": daemon.address}
    tracker = track(weights.tensors, shadow_device=shadow, **options)
    oracle = Oracle(weights.values)
    for _ in range(5):
        weights.run(1, tracker, oracle)
        tracker.wait()
    daemon.pause()
    weights.run(2, tracker, oracle)  # A small model has two slots.
    weights.run(8, tracker)
    daemon.resume()
    tracker.wait()
    weights.run(1, tracker, oracle)
    oracle.check(tracker.snapshot())
    assert daemon.client.stats(name).busy == 8


def test_a_piece_that_fails_is_reported_and_its_step_is_left_out(double, lending):
    weights, tracker, oracle = lending(1 << 20)
    with double.fault("fail-cuMemcpyDtoHAsync_v2"):
        with double.busy():
            weights.run(1, tracker)
        with pytest.raises(es.Error, match="cannot copy"):
            tracker.wait()
    oracle.check(tracker.snapshot())
    weights.run(2, tracker, oracle)
    oracle.check(tracker.snapshot())


def times_of(double, weights, tracker):
    """The thread's wait and the stall so far, which the daemon learns with a push."""
    double.call("ema_double_synchronize")
    weights.run(1, tracker)
    tracker.wait()
    stats = es.Client(tracker.address).stats(tracker.name)
    return stats.trainer_wait_seconds, stats.trainer_stall_seconds


def test_a_stream_that_waits_at_the_fence_is_a_stall_that_the_thread_does_not_see(double, lending):
    weights, tracker, _ = lending(1 << 20)
    before = times_of(double, weights, tracker)
    with double.fault("hold-copies"):
        weights.run(1, tracker)
        tracker.fence()
        time.sleep(2 * PAUSE)
    wait, stall = (
        now - then for now, then in zip(times_of(double, weights, tracker), before, strict=True)
    )
    assert wait < PAUSE < stall
    assert "trainer stall" in emactl("stats", tracker.name).stdout


def test_a_thread_that_waits_while_its_gpu_has_work_is_no_stall(double, double_daemon, lending):
    daemon = double_daemon()
    weights, tracker, _ = lending(1 << 20, address=daemon.address)
    before = times_of(double, weights, tracker)
    # The third push needs the first one's slot, and the GPU has not come to that push yet.
    with contextlib.ExitStack() as busy:
        busy.enter_context(double.busy())
        threading.Timer(2 * PAUSE, busy.close).start()
        weights.run(3, tracker)
    wait, stall = (
        now - then for now, then in zip(times_of(double, weights, tracker), before, strict=True)
    )
    assert stall < PAUSE < wait
