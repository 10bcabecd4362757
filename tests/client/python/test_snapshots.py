"""A snapshot is one step's average, and never changes."""

import gc
import math
import os

import pytest
import torch
from torch import nn

import ema_sidecar as es
from harness import wait_until
from training import assert_same_bits, copy_of, network, value_of

SIZE = 100_000


@pytest.fixture
def follow(track):
    """Gives a function that pushes w = n at step n to a track that follows the weights."""

    def start(**options):
        weights = {"w": torch.zeros(SIZE)}
        tracker = track(weights, es.Constant(0), **options)

        def advance(steps):
            for _ in range(steps):
                weights["w"].fill_(tracker.step + 1)
                tracker.push()
            tracker.wait()
            return tracker

        return advance

    return start


def test_every_snapshot_equals_the_oracle_under_pushes_and_pulls_from_other_processes(script):
    common = """
        def weights_at(step):
            return torch.arange(300_000.0).mul(step * 1e-3).sin()
    """
    reader = (
        common
        + """
        averages = [weights_at(0).double()]
        held = []
        def check(snapshot):
            while len(averages) <= snapshot.step:
                averages.append(0.9 * averages[-1] + 0.1 * weights_at(len(averages)).double())
            state = snapshot.state_dict()
            assert state["step"] == snapshot.step
            assert (state["w"] - averages[snapshot.step]).abs().max() < 1e-6
        print("ready")
        for snapshot in es.Client().watch(NAME, dtype=DTYPE):
            check(snapshot)
            held.append(snapshot)
        for snapshot in held:
            check(snapshot)
        print(len(held), held[-1].step)
    """
    )
    readers = [script(reader.replace("DTYPE", dtype)) for dtype in ("None", "torch.float64")]
    for one in readers:
        one.expect("ready")
    script(
        common
        + """
        weights = {"w": weights_at(0), "step": torch.tensor(0)}
        schedule = es.Constant(0.9)
        with es.Tracker(weights, name=NAME, schedule=schedule, optimizer="manual") as tracker:
            for step in range(1, 201):
                tracker.fence()
                weights["w"].copy_(weights_at(step))
                weights["step"].fill_(step)
                tracker.push()
        assert es.Client().stats(NAME).capture == "lend"
    """
    ).succeed()
    for one in readers:
        taken, last = map(int, one.succeed()[0].split())
        assert taken > 1
        assert last == 200


def test_a_local_snapshot_is_the_daemons_memory_mapped_privately(follow):
    tensor = follow()(1).snapshot().state_dict()["w"]
    with open("/proc/self/maps") as lines:
        mappings = [line.split() for line in lines if "memfd:ema-shadow" in line]
    spans = ((*(int(end, 16) for end in mapping[0].split("-")), mapping[1]) for mapping in mappings)
    assert [mode for start, end, mode in spans if start <= tensor.data_ptr() < end] == ["rw-p"]


def test_tensors_outlive_their_snapshot_their_model_and_their_daemon(follow, new_daemon):
    daemon = new_daemon().start()
    advance = follow(address=daemon.address, timeout=1)
    with advance(1).snapshot() as snapshot:
        tensor = snapshot.state_dict()["w"]
    with pytest.raises(es.Error, match="is closed"):
        snapshot.state_dict()
    del snapshot
    gc.collect()
    daemon.client.delete(advance(5).name)
    daemon.kill()
    assert (tensor == 1).all()


def test_a_reader_that_writes_changes_only_its_own_copy(follow):
    tracker = follow()(1)
    other = tracker.snapshot()
    tracker.snapshot().state_dict()["w"].fill_(-1)
    assert value_of(other) == value_of(tracker.snapshot()) == 1


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_snapshot_in_a_forked_child_stays_after_the_parent_lets_go(follow):
    advance = follow()
    tensor = advance(1).snapshot().state_dict()["w"]
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        os.read(read, 1)
        os._exit(0 if (tensor.numpy() == 1).all() else 1)
    del tensor
    advance(6)
    os.write(write, b"x")
    assert os.waitpid(child, 0)[1] == 0


def test_memory_is_one_buffer_and_what_readers_hold_until_they_die(follow, client, script):
    def buffers():
        stats = client.stats(tracker.name)
        return stats.bytes_held / (4 * SIZE), stats.reader_bytes / (4 * SIZE)

    advance = follow()
    tracker = advance(3)
    assert buffers() == (1, 0)
    reader = script("snapshot = es.Client().snapshot(NAME); print('holding'); input()")
    reader.expect("holding")
    advance(5)
    assert buffers() == (2, 1)
    reader.kill()
    wait_until(lambda: buffers() == (1, 0))


def test_dtype_and_names_choose_what_is_served(track, client):
    model = network()
    tracker = track(model)
    snapshot = client.snapshot(tracker.name, dtype=torch.bfloat16, names=["1.*", "0.weight"])
    expected = {k: v for k, v in model.bfloat16().state_dict().items() if k < "2" and k != "0.bias"}
    assert_same_bits(snapshot.state_dict(), expected)

    other = network(seed=1).bfloat16()
    untouched = copy_of(other)
    snapshot.load_into(other)
    assert_same_bits(other.state_dict(), untouched | expected)
    with pytest.raises(es.NotFound, match='matches "nothing"'):
        client.snapshot(tracker.name, names="nothing")
    with pytest.raises(es.NotFound, match='no track "slow"; the tracks are "default"'):
        client.snapshot(tracker.name, "slow")
    with pytest.raises(es.NotFound, match='model "absent"'):
        client.snapshot("absent")


def test_a_cast_that_overflows_names_the_tensor_and_a_masks_infinity_does_not(track, client):
    weights = {"mask": torch.tensor([1, -math.inf]), "big": torch.tensor([1, 7e4])}
    tracker = track(weights)
    with pytest.raises(es.InvalidArgument, match='"big": a value overflows float16'):
        client.snapshot(tracker.name, dtype=torch.float16)
    target = {name: torch.zeros(2, dtype=torch.float16) for name in weights}
    with pytest.raises(es.InvalidArgument, match=r'"big": a value overflows torch\.float16'):
        tracker.snapshot().load_into(target)
    assert not target["mask"].any()
    for dtype in (None, torch.float16):
        client.snapshot(tracker.name, dtype=dtype, names="mask").load_into(target)
        assert target["mask"].tolist() == [1, -math.inf]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.__setitem__(3, nn.Linear(128, 2)), r'"3.weight" has shape \[2,128\] here'),
        (lambda m: m.append(nn.Linear(1, 1)), '"4.weight" is not in the snapshot'),
        (lambda m: m.pop(3), '"3.weight" is in the snapshot, but not in the target'),
        (lambda m: setattr(m[1], "num_batches_tracked", torch.ones(())), "has dtype float32 here"),
    ],
)
def test_loading_into_another_model_names_the_tensor_and_writes_nothing(track, change, words):
    other = network(seed=1)
    change(other)
    before = copy_of(other)
    with pytest.raises(es.Mismatch, match=words):
        track(network()).snapshot().load_into(other)
    assert_same_bits(other.state_dict(), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_plain_tensors_are_loaded_as_any_others_are(track, monkeypatch, dtype):
    def model(seed):
        model = network(seed=seed)
        model.empty, model.left_out = nn.Parameter(torch.ones(0, 2)), nn.Parameter(torch.rand(2))
        model[3].weight.data = model[3].weight.data.t().contiguous().t()
        return model

    snapshot = track(model(0), ignore_names=["left_out"]).snapshot()
    plain, other = model(1).to(dtype), model(1).to(dtype)
    other.left_out.__class__ = type("Subclass", (nn.Parameter,), {})
    snapshot.load_into(other)
    monkeypatch.delattr(es._torch._loading, "prepare_load")
    before = {name: one._version for name, one in plain.state_dict().items()}
    snapshot.load_into(plain)
    assert_same_bits(plain.state_dict(), other.state_dict())
    unwritten = [name for name, one in plain.state_dict().items() if one._version == before[name]]
    assert unwritten == ["left_out"]


def test_a_tied_tensor_takes_the_value_of_its_first_name(track):
    target = dict.fromkeys("ab", torch.zeros(2))
    track({"a": torch.ones(2), "b": torch.full((2,), 2.0)}).snapshot().load_into(target)
    assert target["b"].tolist() == [1, 1]


def test_a_tensor_whose_storage_is_freed_is_named_and_nothing_is_written(track):
    target = {"a": torch.zeros(2), "b": torch.zeros(2)}
    target["b"].untyped_storage().resize_(0)
    with pytest.raises(es.InvalidArgument, match='"b" cannot be loaded into: its storage has been'):
        track({"a": torch.ones(2), "b": torch.ones(2)}).snapshot().load_into(target)
    assert not target["a"].any()


def test_stats_describe_the_model_and_each_track(track, client):
    weights = {"w": torch.zeros(1000)}
    tracker = track(weights, {"slow": es.Constant(0.99), "still": es.Constant(1)})
    weights["w"].fill_(1)
    for _ in range(100):
        tracker.push()
    tracker.wait()
    stats = client.stats(tracker.name)
    assert stats in client.stats()
    assert tracker.name in client.models()
    assert (stats.state, stats.step, stats.applied, stats.bytes_held) == (
        "running",
        100,
        100,
        8000,
    )
    assert (stats.transport, stats.capture, stats.device) == ("shm", "copy", "cpu")
    assert 0 < stats.last_update_seconds < stats.total_update_seconds
    assert stats.trainer_stall_seconds == stats.trainer_wait_seconds > 0
    slow, still = stats.tracks["slow"], stats.tracks["still"]
    assert slow.distance == pytest.approx(0.366032, abs=1e-6)
    assert (slow.decay, slow.half_life) == pytest.approx((0.99, 68.967564))
    assert (slow.schedule, slow.step, slow.bytes) == ("Constant(decay=0.99)", 100, 4000)
    assert (still.distance, still.half_life) == (1, math.inf)
