"""A copied push takes one buffer and one slot, and keeps every promise."""

import os
import re
import threading
from pathlib import Path

import pytest
import torch

import ema_sidecar as es
from harness import emactl, logged_warnings, memory_files, wait_until
from oracle import Oracle
from training import assert_same_bits, copy_of, tracks_of, value_of

MIB = 1 << 20
TWO_TRACKS = {"fast": es.Ramp(0.9), "slow": es.Constant(0.99, every=2)}


def model(mebibytes=4, dtype=torch.bfloat16):
    """Its average has that size."""
    return {"w": torch.zeros(mebibytes * MIB // 4, dtype=dtype, requires_grad=True)}


def train(steps, weights, tracker, oracle=None):
    for _ in range(steps):
        tracker.fence()
        with torch.no_grad():
            for tensor in filter(torch.is_floating_point, weights.values()):
                tensor.mul_(0.5).add_(tracker.step % 7)
        tracker.push()
        if oracle is not None:
            oracle.update(tracker.step)


def every_kind():
    torch.manual_seed(0)
    mask = torch.zeros(70, 70, dtype=torch.bfloat16).fill_diagonal_(-torch.inf)
    floats = {
        str(dtype): torch.randn(50_001).to(dtype)
        for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.complex64)
    }
    others = {"turned": torch.randn(300, 200).t(), "empty": torch.ones(0), "n": torch.arange(9000)}
    return {"mask": mask, **floats, **others}


@pytest.mark.parametrize("shadow_dtype", [torch.float32, torch.float64])
def test_it_gives_the_bits_of_two_buffers_whichever_tracks_are_held(track, client, shadow_dtype):
    weights, held = every_kind(), []
    oracle = Oracle(weights, TWO_TRACKS["fast"])
    ours, theirs = (
        track(weights, TWO_TRACKS, name=name, transport=name, shadow_dtype=shadow_dtype)
        for name in ("shm", "stream")
    )
    for step in range(1, 10):
        for name, tensor in weights.items():
            tensor.add_(0 if name == "mask" else step)
        for tracker in ours, theirs:
            tracker.push()
            tracker.wait()
        oracle.update()
        if step % 3 == 0:
            snapshot = client.snapshot("shm", track="slow" if step % 2 else "fast")
            held.append((snapshot, copy_of(snapshot)))
    assert_same_bits(tracks_of(ours), tracks_of(theirs))
    for snapshot, before in held:
        assert_same_bits(snapshot.state_dict(), before)
    served, stats = ours.snapshot().state_dict(), client.stats("shm")
    assert torch.equal(served["mask"], weights["mask"])
    torch.testing.assert_close(served["turned"], oracle.values["turned"].to(shadow_dtype))
    assert stats.in_place
    assert not client.stats("stream").in_place
    distance = client.stats("stream").tracks["fast"].distance
    assert stats.tracks["fast"].distance == pytest.approx(distance, rel=1e-4)
    for name in "shm", "stream":
        client.delete(name)


@pytest.mark.parametrize("key", ["torch.bfloat16", "torch.float16", "torch.complex64", "turned"])
def test_a_push_with_nan_changes_nothing(track, key):
    weights = every_kind()
    tracker = track(weights)
    before = copy_of(tracker.snapshot())
    weights["torch.float32"] += 1
    weights[key][-1] = torch.nan
    with pytest.warns(es.AverageWarning, match=f'"{key}" holds NaN'):
        tracker.push() or tracker.wait()
    assert_same_bits(tracker.snapshot().state_dict(), before)


def test_one_buffer_and_one_slot_serve_the_trainers_own_calls_too(new_daemon, track, name):
    daemon, weights = new_daemon("--no-checkpoints").start(), model(20)
    tracker, oracle = track(weights, address=daemon.address), Oracle(weights)

    def sizes(kind, pid):
        return [size // MIB for size in memory_files(kind, pid) if size >= MIB]

    for _ in range(2):
        train(3, weights, tracker, oracle)
        own = weights["w"].detach().clone()
        with tracker.use_average():
            [kept] = tracker._core.swaps[0].values.values()
            maps = Path("/proc/self/maps").read_text()
            assert re.search(f"^{kept.data_ptr() - 64:x}-.*ema-staging", maps, re.MULTILINE)
            del kept
        assert torch.equal(weights["w"], own)
        assert tracker.state_dict()["step"] == tracker.step
        assert sizes("ema-shadow", daemon.process.pid) == [20]
        assert sizes("ema-staging", "self").count(10) == 1

    weights["count"] = torch.tensor(3)
    tracker.refresh()
    cast = daemon.client.snapshot(name, dtype=torch.bfloat16)
    train(2, weights, tracker)
    tracker.wait()
    wait_until(lambda: sorted(sizes("ema-shadow", daemon.process.pid)) == [10, 20])
    torch.testing.assert_close(cast.state_dict()["w"], oracle.values["w"].bfloat16())


def test_weights_that_outlive_a_swap_in_the_slot_are_not_pushed_over(track):
    weights = model()
    tracker = track(weights)
    train(2, weights, tracker)
    own = weights["w"].detach().clone()
    with tracker.use_average():
        [kept] = tracker._core.swaps[0].values.values()
    train(3, weights, tracker)
    assert torch.equal(kept, own)


def test_a_delta_after_a_swap_is_added_once(track):
    weights = {"w": torch.zeros(100)}
    tracker = track(weights, es.Constant(0))
    tracker.push()
    weights["w"] += 1
    with tracker.use_average():
        pass
    tracker.push_delta({"w": torch.ones(100)})
    assert tracker.snapshot().state_dict()["w"].eq(1).all()


def test_a_cast_is_of_one_step_while_updates_follow_each_other(track, client, name):
    weights, done = {"w": torch.zeros(2 * MIB)}, threading.Event()
    tracker = track(weights, es.Constant(0))

    def push():
        while not done.is_set():
            weights["w"].fill_((tracker.step + 1) % 256)
            tracker.push()

    trainer = threading.Thread(target=push)
    trainer.start()
    try:
        for _ in range(10):
            snapshot = client.snapshot(name, dtype=torch.bfloat16)
            assert snapshot.state_dict()["w"].eq(snapshot.step % 256).all()
    finally:
        done.set()
        trainer.join()


def marked_model():
    """Of 28 MiB, with the tensor at which a `stoppable` daemon stops inside its second stripe."""
    return model(12) | {"marker": torch.zeros(1237, dtype=torch.uint8), "v": model(16)["w"]}


def stoppable(daemon):
    return daemon.preload("mid_update", EMA_STOP_FILE=str(daemon.folder / "stop")).start()


def pause_in_an_update(daemon, weights, tracker):
    tracker.wait()
    (daemon.folder / "stop").touch()
    train(1, weights, tracker)
    os.waitpid(daemon.process.pid, os.WUNTRACED)


@pytest.mark.parametrize("optimizer", [None, "manual"], ids=["copy", "loan"])
def test_the_next_daemon_finishes_an_update_that_was_cut_short(optimizer, new_daemon, track):
    daemon = stoppable(new_daemon("--max-memory=60MiB"))
    weights, same = marked_model(), marked_model()
    tracker = track(weights, TWO_TRACKS, address=daemon.address, optimizer=optimizer)
    train(5, weights, tracker)
    for _ in range(2):
        pause_in_an_update(daemon, weights, tracker)
        daemon.kill()
        daemon.start()
        tracker.wait()
        assert "event=step_completed" in daemon.log
    train(1, weights, tracker)
    unbroken = track(same, TWO_TRACKS)
    train(tracker.step, same, unbroken)
    assert_same_bits(tracks_of(tracker), tracks_of(unbroken))
    es.Client().delete(unbroken.name)


def oracle_at(step):
    """Of one element, since `train` gives all the same values."""
    oracle = Oracle(one := {"w": torch.zeros(1, dtype=torch.bfloat16)})
    for before in range(step):
        one["w"].mul_(0.5).add_(before % 7)
        oracle.update()
    return oracle


def check_all(tracker, oracle):
    snapshot = tracker.snapshot()
    assert snapshot.step == oracle.step
    for name in "wv":
        assert value_of(snapshot, name) == pytest.approx(oracle.values["w"].item(), rel=1e-5)


@pytest.mark.parametrize("then", ["wakes", "dies"])
def test_a_committed_slot_is_left_alone_past_the_timeout(then, new_daemon, track):
    daemon, weights = stoppable(new_daemon("--no-checkpoints")), marked_model()
    tracker = track(weights, address=daemon.address, timeout=1, on_error="continue")
    train(1, weights, tracker)
    pause_in_an_update(daemon, weights, tracker)
    oracle = oracle_at(tracker.step)
    with pytest.warns(es.AverageWarning, match="training goes on"):
        train(3, weights, tracker)
    if then == "dies":
        daemon.kill()
        daemon.start()
    daemon.resume()
    with pytest.warns(es.AverageWarning, match="answers again"):
        check_all(tracker, oracle)


def tight_daemon(new_daemon, *flags):
    """It has room for one buffer of `model()`."""
    daemon = new_daemon("--max-memory=4.3MiB", *flags)
    daemon.with_slow_disk()
    return daemon.start()


@pytest.mark.parametrize("optimizer", [None, "manual"], ids=["copy", "loan"])
def test_with_room_for_one_buffer_updates_wait_for_a_checkpoint(optimizer, new_daemon, track, name):
    daemon, weights = tight_daemon(new_daemon, "--checkpoint-steps=5"), model()
    options = {"address": daemon.address, "optimizer": optimizer}
    tracker, oracle = track(weights, **options), Oracle(weights)
    (daemon.folder / "slow").touch()
    train(6, weights, tracker, oracle)
    oracle.check(tracker.snapshot())
    stats = daemon.client.stats(name)
    assert (stats.bytes_held, stats.in_place) == (4 * MIB, True)
    assert stats.checkpoint_wait_seconds > 0
    assert "waited" in emactl("--address", daemon.address, "stats", name).stdout
    with pytest.raises(es.LimitReached, match=r"no room for a snapshot.*bfloat16 needs less"):
        daemon.client.snapshot(name)
    (daemon.folder / "slow").unlink()
    tracker.load_state_dict(tracker.state_dict())
    train(1, weights, tracker, oracle)
    tracker.close()
    daemon.kill()
    oracle.check(daemon.start().client.snapshot(name))


def test_a_hung_disk_is_waited_for_once_and_does_not_look_like_a_hung_daemon(
    new_daemon, track, caplog
):
    daemon, weights = tight_daemon(new_daemon, "--checkpoint-steps=1"), model()
    tracker, oracle = track(weights, address=daemon.address, timeout=2), Oracle(weights)
    (daemon.folder / "hung").touch()
    try:
        train(6, weights, tracker, oracle)
        oracle.check(tracker.snapshot())
    finally:
        (daemon.folder / "hung").unlink()
    [line] = logged_warnings(caplog)
    assert re.search("waited .* while it writes a checkpoint.*--max-memory", line)


def test_a_loan_that_is_disturbed_in_place_is_counted_and_warned_of(new_daemon, track, name):
    daemon, weights = tight_daemon(new_daemon), model()
    tracker = track(weights, address=daemon.address, optimizer="manual")
    with tracker._core._lock:  # Keeps an idle loan from being confirmed.
        train(5, weights, tracker)
        wait_until(lambda: daemon.client.stats(name).step == 5)
        with torch.no_grad():
            weights["w"].add_(1)
        with pytest.warns(es.AverageWarning, match="step 5 may have mixed in later weights"):
            tracker.wait()
    assert daemon.client.stats(name).disturbed == 1


def test_a_stream_is_blended_in_place_if_its_weights_fit_and_a_spare_does_not(new_daemon, track):
    daemon, weights = new_daemon("--max-memory=6.3MiB").start(), model()
    tracker, oracle = track(weights, address=daemon.address, transport="stream"), Oracle(weights)
    train(3, weights, tracker, oracle)
    oracle.check(tracker.snapshot())
    assert daemon.client.stats(tracker.name).in_place


def test_a_thaw_needs_no_spare_buffer(new_daemon, track):
    daemon, layer = new_daemon("--max-memory=5MiB").start(), torch.nn.Linear(1024, 1024)
    layer.bias.requires_grad_(False)
    tracker, oracle = track(layer, address=daemon.address), Oracle(layer)
    for step in range(4):
        layer.bias.requires_grad_(step > 0)
        for parameter in layer.parameters():
            parameter.detach().add_(parameter.requires_grad)
        tracker.push()
        oracle.update()
    oracle.check(tracker.snapshot())


def test_a_model_that_cannot_fit_is_refused_with_the_bytes_that_it_needs(new_daemon, track):
    with pytest.raises(es.LimitReached, match=f"it needs {5 * MIB} bytes.*--max-memory"):
        track(model(5), address=tight_daemon(new_daemon).address)


def test_a_refusal_names_the_earlier_run_that_holds_the_memory(new_daemon, track, name):
    daemon = tight_daemon(new_daemon, "--no-checkpoints")
    options = {"address": daemon.address, "if_exists": "replace"}
    track(model(), **options).close()
    with pytest.raises(es.LimitReached, match=f"still holds {4 * MIB} bytes.*emactl delete"):
        track(model(), **options)
    emactl("--address", daemon.address, "delete", name)
    weights = model()
    train(2, weights, tracker := track(weights, **options), oracle := Oracle(weights))
    oracle.check(tracker.snapshot())


def in_a_cgroup(daemon, mebibytes):
    """Returns the file of its limit. Only the daemon's shadows count."""
    (daemon.folder / "proc/self").mkdir(parents=True)
    (daemon.folder / "proc/self/cgroup").write_text("0::/job\n")
    (limit := daemon.folder / "sys/fs/cgroup/job/memory.max").parent.mkdir(parents=True)
    limit.write_text(str(mebibytes * MIB))
    daemon.preload("cgroup_double", CGROUP_DOUBLE_ROOT=str(daemon.folder))
    return limit


def test_a_run_trains_is_checkpointed_and_recovers_in_a_cgroup_that_fits_one_buffer(
    new_daemon, track, name
):
    daemon, weights = new_daemon(), model()
    in_a_cgroup(daemon, 6)
    tracker = track(weights, address=daemon.start().address, optimizer="manual")
    train(6, weights, tracker, oracle := Oracle(weights))
    tracker.wait()
    assert daemon.client.checkpoint(name)
    train(2, weights, tracker, oracle)
    stats = daemon.client.stats(name)
    assert (stats.capture, stats.in_place, stats.bytes_held) == ("lend", True, 4 * MIB)
    daemon.kill()
    daemon.start()
    oracle.check(tracker.snapshot())
    tracker.close()
    daemon.kill()
    oracle.check(daemon.start().client.snapshot(name))


def test_a_step_that_the_next_daemon_has_no_room_for_yet_keeps_its_slot(new_daemon, track):
    daemon, weights = new_daemon("--no-checkpoints", "--max-memory=1GiB"), marked_model()
    limit = in_a_cgroup(daemon, 100)
    tracker = track(weights, address=stoppable(daemon).address, on_error="continue")
    train(1, weights, tracker)
    pause_in_an_update(daemon, weights, tracker)
    oracle = oracle_at(tracker.step)
    daemon.kill()
    limit.write_text(str(MIB))
    daemon.start()
    with pytest.warns(es.AverageWarning, match="memory.max.*training goes on"):
        train(3, weights, tracker)
    limit.write_text(str(100 * MIB))
    with pytest.warns(es.AverageWarning, match="answers again"):
        check_all(tracker, oracle)
