"""What readers get of a sharded model whose ranks run ahead, stall, diverge and die."""

import contextlib
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import ema_sidecar as es
from harness import emactl, wait_until
from shards import check, starting, weights_at


@pytest.fixture
def start(name, new_daemon):
    with starting(name) as start:
        yield start


@pytest.fixture
def shards(start, daemon, tcp_daemon):
    return start([daemon, tcp_daemon, daemon])


@pytest.fixture
def reader(daemon, tcp_daemon):
    return es.Client([tcp_daemon.address, daemon.address])


@contextlib.contextmanager
def running(shards):
    """Each rank at its own pace, and never more than a step from the others."""
    stop = threading.Event()
    going = [True]
    barrier = threading.Barrier(len(shards), lambda: going.__setitem__(0, not stop.is_set()))

    def train(shard):
        while going[0]:
            shard.take(wait=False)
            barrier.wait(60)
        shard.wait()

    with ThreadPoolExecutor(len(shards)) as pool:
        ranks = [pool.submit(train, shard) for shard in shards]
        try:
            yield
        finally:
            stop.set()
        for rank in ranks:
            rank.result()


def test_every_snapshot_of_a_running_job_is_of_one_step(shards, reader, name):
    with running(shards):
        steps = [check(reader.snapshot(name)) for _ in range(25)]
        held = reader.snapshot(name, min_step=steps[-1] + 5)
        wait_until(lambda: reader.stats(name).step > held.step + 5)
        assert check(reader.snapshot(name, step=held.step)) == held.step
    assert steps == sorted(steps)
    assert steps[0] < steps[-1]
    for shard in shards:
        shard.close()
    assert check(reader.snapshot(name)) == shards[0].step
    reader.delete(name)
    assert name not in reader.models()
    check(held)


def test_no_rank_waits_and_the_one_that_is_late_is_named(shards, reader, name):
    shards[0].take(3), shards[1].take(1), shards[2].take(3)
    stats = reader.stats(name)
    assert (stats.step, stats.late_ranks, [s.step for s in stats.shards]) == (1, [1], [3, 1, 3])
    addresses = [f"--address={shard.address}" for shard in shards]
    assert "late: rank 1" in emactl(*addresses, "stats", name).stdout
    with pytest.raises(es.Unavailable, match="for step 3, but rank 1 did not get there"):
        reader.snapshot(name, timeout=0.2)
    with pytest.raises(es.Unavailable, match="the last is rank 1"):
        reader.snapshot(name, min_step=2, timeout=0.3)
    with ThreadPoolExecutor() as pool:
        exact = pool.submit(reader.snapshot, name, step=3)
        wait_until(lambda: all(reader.stats(f"{name}[{r}/3]").reader_bytes for r in range(3)))
        shards[0].take(4)
        shards[1].take(3)
        assert check(exact.result()) == 3
    with pytest.raises(es.StepError, match="step 2 has passed"):
        reader.snapshot(name, step=2)


def test_a_shard_that_rejects_a_nan_keeps_its_values_and_is_named(shards, reader, name, tmp_path):
    shards[0].take(2), shards[1].take(1), shards[2].take(2)
    shards[1].tensors["rows"][0] = torch.nan
    with pytest.warns(es.AverageWarning, match="NaN"):
        shards[1].push() or shards[1].wait()
    with pytest.warns(es.AverageWarning, match="snapshot of step 2 has rank 1 at step 1"):
        snapshot = reader.snapshot(name, min_step=2)
    assert snapshot.behind == {1: 1}
    snapshot.save(tmp_path / "file")
    with safetensors.safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata()["ema.behind"] == "1:1"
        assert file.get_tensor("rows")[:, 0].floor().tolist() == [2, 2, 1, 1, 2]


def test_after_a_ranks_death_there_is_the_last_common_step_or_an_error(shards, reader, name):
    shards[0].take(2), shards[1].take(2), shards[2].take(1)
    shards[1]._core.close(failed=True)
    shards[2].take(1)
    assert check(reader.snapshot(name)) == 2
    watch = reader.watch(name)
    with pytest.warns(es.AverageWarning, match="had crashed at step 2"):
        assert check(next(watch)) == 2
    with pytest.raises(es.TrainerCrashed):
        next(watch)
    shards[0].take(1)
    with pytest.raises(es.TrainerCrashed, match="rank 1 crashed at step 2, and another is at"):
        reader.snapshot(name)
    with pytest.warns(es.AverageWarning, match="rank 1 at step 2, rank 2 at step 2"):
        assert reader.snapshot(name, mixed_steps=True).step == 3


def test_shards_that_are_missing_or_of_another_job_are_named(shards, start, daemon, reader, name):
    with pytest.raises(es.NotFound, match="3 shards, and this client's daemons lack rank 1"):
        daemon.client.snapshot(name)
    assert daemon.client.stats(name).missing_ranks == [1]
    assert "running, less rank 1" in emactl("list").stdout
    with pytest.raises(es.Mismatch, match="another number of ranks"):
        start([daemon] * 2, if_exists="resume")
    for shard in start([daemon] * 2, if_exists="replace"):
        shard.take(1)
    assert check(reader.snapshot(name)) == 1
    assert reader.models().count(name) == 1
    with pytest.raises(es.InvalidArgument, match="kept for shards"):
        es.Tracker({"w": torch.ones(1)}, name="a[0/2]", schedule=es.Uniform())


def test_a_watch_starts_first_and_ends_with_the_last_step(start, daemon, name):
    with ThreadPoolExecutor() as pool:
        steps = pool.submit(lambda: [check(one) for one in daemon.client.watch(name, every=2)])
        shards = start([daemon] * 2)
        for _ in range(7):
            for shard in shards:
                shard.take()
        for shard in shards:
            shard.close()
        assert steps.result()[-1] == 7


def test_casts_filters_and_tracks_apply_to_all_shards(start, daemon, client, name):
    for shard in start([daemon] * 3, schedule={"a": es.Uniform(), "b": es.Constant(0, every=2)}):
        shard.take(3)
    snapshot = client.snapshot(name, "b", dtype=torch.float16, names=["col*", "one row"])
    expected = {key: weights_at(2)[key].half() for key in ("columns", "one row")}
    torch.testing.assert_close(snapshot.state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(es.NotFound, match="no tensor's name matches"):
        client.snapshot(name, names="nothing")


def test_a_checkpoint_of_a_running_job_has_one_step_on_every_daemon(start, new_daemon, name):
    daemons = [new_daemon().start() for _ in range(2)]
    shards, reader = start(daemons), es.Client([one.address for one in daemons])
    with running(shards):
        wait_until(lambda: reader.stats(name).step > 2)
        step = reader.checkpoint(name)
        assert reader.stats(name).durable_step == step
        wait_until(lambda: reader.stats(name).step > step)
    restored = [new_daemon() for _ in daemons]
    for old, new in zip(daemons, restored, strict=True):
        new.state.mkdir()
        subprocess.run(["cp", "-a", old.state / "models", new.state], check=True)
    assert check(es.Client([one.start().address for one in restored]).snapshot(name)) == step


def test_a_killed_daemon_gets_its_shards_back_whole(start, new_daemon, name):
    daemon = new_daemon("--no-checkpoints").start()
    shards = start([daemon] * 2)
    with running(shards):
        step = daemon.client.snapshot(name, min_step=3).step
        daemon.kill()
        check(daemon.start().client.snapshot(name, min_step=step + 20))
    assert daemon.client.stats(name).skipped == 0


def test_pull_streams_into_its_file(start, daemon, tcp_daemon, name, tmp_path):
    shapes = {"rows": (1025, 1000), "columns": (700, 1001)}
    for shard in start([daemon, tcp_daemon], shapes=shapes):
        shard.take()
    addresses = [f"--address={one.address}" for one in (daemon, tcp_daemon)]
    result = emactl(*addresses, "pull", name, "-o", tmp_path / "file", "--json")
    assert json.loads(result.stdout)["step"] == 1, result.stderr
    found = safetensors.torch.load_file(tmp_path / "file")
    torch.testing.assert_close(found, weights_at(1, shapes), rtol=0, atol=0)


def test_a_reader_of_one_part_asks_no_other_shard_for_data(start, daemon, new_daemon, name):
    other = new_daemon("--no-checkpoints").start()
    shards = start([daemon, other], timeout=0.5)
    shards[0].take(), shards[1].take()
    snapshot = es.Client([daemon.address, other.address]).snapshot(name, names="rows")
    shards[1].close()
    other.kill()
    part = snapshot._open().fetch([("rows", "float32", 4, (2, 1), ((5, 2), (1, 1), False))])
    assert torch.equal(es.Snapshot(part).state_dict()["rows"], weights_at(1)["rows"][1:3, 1:])
    with pytest.raises(es.Unavailable, match=other.address):
        snapshot.state_dict()


def test_deleting_some_of_the_shards_says_so(shards, tcp_daemon, name):
    assert "not deleted: rank 1" in emactl("delete", name).stderr
    assert [shard.rank for shard in tcp_daemon.client.stats(name).shards] == [1]
    with pytest.raises(es.InvalidArgument, match="give a list"):
        es.Client("unix:/a,unix:/b")
