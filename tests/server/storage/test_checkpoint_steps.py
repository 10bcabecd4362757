"""Which steps are checkpointed, and how a sharded job that was lost comes back at one of them."""

import shutil

import pytest
import safetensors.torch
import torch

import ema_sidecar as es
from harness import wait_until
from oracle import Oracle
from shards import cut, starting, weights_at

SCHEDULE = es.Constant(0.9)


@pytest.fixture
def start(name, new_daemon):
    with starting(name, schedule=SCHEDULE) as start:
        yield start


@pytest.fixture
def lose(new_daemon):
    """Gives a new daemon with what SIGKILL would leave of one, and which no trainer knows."""

    def successor(daemon):
        new = new_daemon(*daemon.flags)
        daemon.pause()
        shutil.copytree(daemon.state / "models", new.state / "models")
        daemon.resume()
        return new.start()

    return successor


def oracle_of(pushes):
    weights = weights_at(0)
    oracle = Oracle(weights, SCHEDULE)
    for step in pushes:
        weights.update(weights_at(step))
        oracle.update(step)
    return oracle


def up_to(step):
    return oracle_of(range(1, step + 1))


def push(shard, step):
    """Names its step, where `take` follows on from the tracker's."""
    for key, whole in weights_at(step).items():
        shard.tensors[key].copy_(cut(key, whole, *shard.place)[0])
    shard.push(step)
    shard.wait()


def checkpoints(daemon, rank=None):
    """Of a shard, or of the only model, by step and in the order of their writing."""
    pattern = "*" if rank is None else f"*_{rank}_?_-*"
    paths = sorted(daemon.state.glob(f"models/{pattern}/*-step-*[0-9]"))
    return {int(path.name.split("-")[-1]): path for path in paths}


def await_durable(shard, step):
    name = "{}[{}/{}]".format(shard.name, *shard.place)
    client = es.Client(shard.address)
    wait_until(lambda: client.stats(name).durable_step == step)


def train(track, daemon, pushes, schedule=SCHEDULE):
    """A model that is not sharded. Returns its tracker, and the oracle's values by step."""
    weights = {"w": torch.randn(1000)}
    tracker = track(weights, schedule, address=daemon.address)
    oracle, values = Oracle(weights, schedule), {}
    for step in pushes:
        weights["w"].normal_()
        tracker.push(step)
        if step % schedule.every == 0:
            oracle.update(step)
            values[step] = oracle.values["w"]
    tracker.wait()
    return tracker, values


def check_files(daemon, values):
    for step, path in checkpoints(daemon).items():
        found = safetensors.torch.load_file(path / "track-0.safetensors")["w"]
        torch.testing.assert_close(found.double(), values[step], rtol=2e-6, atol=2e-6)


def test_each_multiple_is_taken_or_else_the_first_push_after_it(new_daemon, track, name):
    daemon = new_daemon("--checkpoint-steps=4", "--checkpoint-keep=99").start()
    for pushes, every, expected in [
        (range(1, 23), 1, [4, 8, 12, 16, 20, 22]),
        (range(1, 23), 3, [6, 9, 12, 18, 21]),
        ([1, 3, 5, 6, 17, 18, 20], 1, [5, 17, 20]),
    ]:
        tracker, values = train(track, daemon, pushes, es.Constant(0.9, every=every))
        tracker.close()
        assert list(checkpoints(daemon)) == expected
        check_files(daemon, values)
        daemon.client.delete(name, checkpoints=True)


@pytest.mark.parametrize(("memory", "most_pins", "every"), [("12kB", 2, 64), ("1GB", 33, 4)])
def test_a_disk_that_is_behind_holds_up_no_push_and_gets_the_roundest_steps(
    new_daemon, track, name, memory, most_pins, every
):
    daemon = new_daemon("--checkpoint-steps=1", "--checkpoint-keep=99", f"--max-memory={memory}")
    daemon.with_slow_disk()
    hung = daemon.folder / "hung"
    hung.touch()
    try:
        tracker, values = train(track, daemon.start(), range(1, 100))
        stats = daemon.client.stats(name)
    finally:
        hung.unlink()
    assert 0 < stats.reader_bytes <= most_pins * stats.tracks["default"].bytes
    assert "event=checkpoint_skipped" in daemon.log
    tracker.close()
    assert set(checkpoints(daemon)) >= set(range(every, 100, every))
    check_files(daemon, values)


def test_timed_checkpoints_of_running_shards_that_are_apart_have_one_step(
    start, new_daemon, lose, name
):
    daemon = new_daemon("--checkpoint-seconds=0.02", "--checkpoint-keep=999").start()
    shards = start([daemon] * 3)
    shards[1].take(2), shards[2].take(5)

    def common_steps():
        for _ in range(20):
            for shard in shards:
                shard.take(wait=False)
        steps = set.intersection(*(set(checkpoints(daemon, rank)) for rank in range(3)))
        return len(steps - {0}) >= 3

    wait_until(common_steps)
    snapshot = lose(daemon).client.snapshot(name)
    assert snapshot.step > 0
    up_to(snapshot.step).check(snapshot, tolerance=1e-5)


def test_a_late_shard_holds_nothing_up_and_takes_the_step_when_it_gets_there(
    start, new_daemon, lose, name
):
    daemon = new_daemon("--checkpoint-seconds=0.02", "--checkpoint-keep=1").start()
    ahead, late = start([daemon] * 2)
    for shard in ahead, late:
        await_durable(shard, 0)
    push(ahead, 5)
    await_durable(ahead, 5)
    push(late, 2)
    await_durable(late, 2)
    wait_until(lambda: daemon.client.stats(name).reader_bytes == 0)
    push(late, 5), push(late, 6)
    wait_until(lambda: 5 in checkpoints(daemon, 1))
    late._core.close(failed=True)
    for step in (7, 8, 9):
        push(ahead, step)
        await_durable(ahead, step)
    assert lose(daemon).client.snapshot(name).step == 5


@pytest.mark.parametrize("count", [1, 2])
def test_a_job_that_is_lost_between_two_writes_is_read_and_resumed_at_one_step(
    start, new_daemon, lose, name, count
):
    flags = "--checkpoint-steps=4", "--checkpoint-keep=1"
    daemons = [new_daemon(*flags).start() for _ in range(count)]
    ahead, behind = start([daemons[0], daemons[-1]])
    ahead.take(7), behind.take(7)
    await_durable(behind, 4)
    ahead.take(2)
    await_durable(ahead, 8)

    daemons = [lose(one) for one in daemons]
    reader = es.Client([one.address for one in daemons])
    held = reader.snapshot(name, timeout=1)
    up_to(4).check(reader.snapshot(name, step=4))
    up_to(4).check(held)
    with pytest.warns(es.AverageWarning, match="step 8 has rank 1 at step 4"):
        reader.snapshot(name, mixed_steps=True)

    ahead, behind = start([daemons[0], daemons[-1]], if_exists="resume")
    with pytest.raises(es.StepError, match="not ahead of step 8"):
        push(ahead, 6)
    with pytest.warns(
        es.AverageWarning, match="at step 8, and goes on from its checkpoint of step 4"
    ):
        push(ahead, 5)
    push(behind, 5)
    up_to(5).check(reader.snapshot(name))
    # A restore takes the last, so the step that was given up does not come back.
    assert list(checkpoints(daemons[0], 0))[-1] in (4, 5)


def test_trainers_that_died_apart_leave_a_whole_step_and_their_last_ones(
    start, new_daemon, lose, name
):
    daemons = [new_daemon("--checkpoint-steps=4", "--checkpoint-keep=1").start() for _ in range(2)]
    for shard, steps in zip(start([*daemons, daemons[0]]), (10, 9, 11), strict=True):
        shard.take(steps)
        shard._core.close(failed=True)
    with pytest.raises(es.TrainerCrashed):
        es.Client([one.address for one in daemons]).snapshot(name)

    daemons = [lose(one) for one in daemons]
    reader = es.Client([one.address for one in daemons])
    up_to(8).check(reader.snapshot(name))
    with pytest.raises(es.TrainerCrashed):
        reader.snapshot(name, min_step=9)
    with pytest.raises(es.TrainerCrashed):
        next(reader.watch(name))

    (checkpoints(daemons[1], 1)[8] / "track-0.safetensors").unlink()
    with pytest.raises(es.Error, match="step-8"):
        reader.snapshot(name)
    up_to(4).check(reader.snapshot(name))

    shards = start([*daemons, daemons[0]], if_exists="resume")
    assert [shard.step for shard in shards] == [10, 9, 11]
    for shard in shards:
        push(shard, 12)
    assert reader.snapshot(name).step == 12
