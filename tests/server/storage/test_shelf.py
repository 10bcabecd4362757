"""A run that is over and durable takes no memory, and is read from its files."""

import dataclasses
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import ema_sidecar as es
import shards
from harness import emactl, memory_files, wait_until
from oracle import Oracle
from post_hoc import Walk
from training import assert_same_bits

MIB = 1 << 20


def shelved(daemon, tracker):
    tracker.close()
    wait_until(lambda: daemon.client.stats(tracker.name).shelved)


def finish(daemon, track, steps=1, size=1000, **options):
    """A run with a checkpoint of each step. Returns its weights and their oracle."""
    weights = {"w": torch.zeros(size)}
    tracker, oracle = track(weights, address=daemon.address, **options), Oracle(weights)
    for _ in range(steps):
        weights["w"].normal_()
        oracle.update()
        tracker.push()
        tracker.wait()
        daemon.client.checkpoint(tracker.name)
    shelved(daemon, tracker)
    return weights, oracle


def files_of(daemon):
    """Those of models that it has open or mapped."""
    links = [str(path.resolve()) for path in Path(f"/proc/{daemon.process.pid}/fd").iterdir()]
    found = [line for line in links + daemon.mappings.splitlines() if "/models/" in line]
    return found + memory_files("memfd:", daemon.process.pid)


def flip(folder):
    data = bytearray((folder / "track-0.safetensors").read_bytes())
    data[-1] ^= 1
    (folder / "track-0.safetensors").write_bytes(data)


def test_it_keeps_its_stats_and_holds_nothing_before_a_read_or_after(own, track, name):
    weights = {"w": torch.ones(100), "b": torch.ones(3)}
    tracker = track(weights, address=own.address)
    tracker.push()
    tracker.wait()
    own.client.checkpoint(name)
    before = own.client.stats(name)
    shelved(own, tracker)
    after = own.client.stats(name)
    changing = "state", "shelved", "bytes_held", "reader_bytes", "stall_share"
    changing += "trainer_wait_seconds", "trainer_stall_seconds"
    assert dataclasses.replace(before, **{key: getattr(after, key) for key in changing}) == after
    assert (after.state, after.bytes_held, after.applied, after.tensors) == ("finished", 0, 1, 2)
    with own.client.snapshot(name) as snapshot:
        wait_until(lambda: not files_of(own))
        assert str(own.state) in Path("/proc/self/maps").read_text()
        own.client.delete(name, checkpoints=True)
        assert_same_bits(snapshot.state_dict(), weights)


def test_a_reader_that_writes_to_its_tensors_leaves_the_file_alone(own, track, name):
    _, oracle = finish(own, track)
    own.client.snapshot(name).state_dict()["w"].zero_()
    oracle.check(own.client.snapshot(name))


@pytest.mark.parametrize("address", [None, "127.0.0.1:0"])
@pytest.mark.parametrize("padding", ["", "12345678"])  # It moves the data by 8 bytes.
def test_every_kind_of_tensor_reads_as_it_did_from_memory(address, padding, new_daemon, track):
    daemon, name = new_daemon(address=address).start(), f"net{padding}"
    model = torch.nn.Sequential(torch.nn.Linear(3, 5).bfloat16(), torch.nn.BatchNorm1d(5))
    model[0].bias.requires_grad = False
    model.tied = model[0].weight
    buffers = {
        "flags": torch.tensor([True, False, True]),
        "empty": torch.zeros(0, 2),
        "wide": torch.randn(3, dtype=torch.complex128),
        "narrow": torch.randn(3).to(torch.float8_e4m3fn),
    }
    for key, tensor in buffers.items():
        model.register_buffer(key, tensor)
    tracks = {"fast": es.Constant(0.5), "the slow one": es.Constant(0.9)}
    tracker = track(model, tracks, name=name, address=daemon.address, copy_names="wide")
    model.tied.data += 1
    tracker.push()
    tracker.wait()
    asks = [{}, {"track": "the slow one"}, {"dtype": torch.float16}, {"names": "0.*"}, {"step": 1}]
    expected = [daemon.client.snapshot(name, **ask).state_dict() for ask in asks]
    shelved(daemon, tracker)
    for ask, tensors in zip(asks, expected, strict=True):
        found = daemon.client.snapshot(name, **ask).state_dict()
        assert_same_bits(found, tensors)
        assert all(one.data_ptr() % one.element_size() == 0 for one in found.values())


def test_a_read_finds_damage_and_says_what_it_serves_instead(own, track, name):
    finish(own, track, steps=2)
    first, last = sorted(own.state.glob("models/*/*"))
    flip(last)
    for _ in range(2):
        with pytest.warns(es.AverageWarning, match=f"back to step 1 .*{last} is damaged"):
            assert own.client.snapshot(name).step == 1
    assert own.client.stats(name).step == 1
    assert "checkpoint lost" in emactl("--address", own.address, "list").stdout
    with pytest.warns(es.AverageWarning, match=r"back to step 1 .* later checkpoint was damaged"):
        own.restart(signal.SIGTERM).snapshot(name)
    flip(first)
    for client in (lambda: own.client, lambda: own.client, lambda: own.restart(signal.SIGTERM)):
        with pytest.raises(es.NotFound, match=f"no checkpoint that is whole: {first.parent}"):
            client().snapshot(name)
    assert own.client.models() == []
    with pytest.warns(es.AverageWarning, match="was not restored"):
        finish(own, track)


@pytest.mark.parametrize("cause", ["left no checkpoint", "damaged"])
def test_a_run_that_was_replaced_is_never_served_again_without_a_warning(cause, own, track, name):
    weights, oracle = finish(own, track)
    (earlier,) = own.state.glob("models/*/*")
    if cause == "damaged":
        finish(own, track, if_exists="replace_ended")
        flip(max(own.state.glob("models/*/*")))
    else:
        track(weights, address=own.address, if_exists="replace_ended")
        wait_until((earlier / "replaced").exists)
    for _ in range(2):
        client = own.restart(elsewhere=True)
        with pytest.warns(es.AverageWarning, match=f"an EARLIER run .*{cause}"):
            oracle.check(client.snapshot(name))
    with pytest.warns(es.AverageWarning, match="an EARLIER run"):
        tracker = track(weights, address=own.address, if_exists="resume")
    tracker.push(2)
    shelved(own, tracker)
    assert own.restart(signal.SIGTERM).snapshot(name).step == 2


def test_a_resume_is_warned_if_the_last_checkpoint_was_removed(own, track):
    weights, _ = finish(own, track, steps=2)
    shutil.rmtree(max(own.state.glob("models/*/*")))
    with pytest.warns(es.AverageWarning, match="back to step 1 .* was removed"):
        assert track(weights, address=own.address, if_exists="resume").step == 1


def test_a_resume_goes_on_with_the_average_and_the_counts(own, track, name):
    weights, oracle = finish(own, track, steps=2)
    with pytest.raises(es.Mismatch):
        track({"other": torch.ones(1)}, address=own.address, if_exists="resume")
    wait_until(lambda: own.client.stats(name).shelved)
    tracker = track(weights, address=own.address, if_exists="resume")
    oracle.update()
    tracker.push(3)
    oracle.check(tracker.snapshot())
    shelved(own, tracker)
    assert own.client.stats(name).applied == 3
    oracle.check(own.restart(signal.SIGTERM).snapshot(name))


def test_runs_that_are_over_count_towards_no_limit(new_daemon, track):
    daemon = new_daemon("--max-models=1", "--max-memory=1.2MiB").start()
    options = {"size": MIB // 4, "if_exists": "replace_ended"}
    oracles = {name: finish(daemon, track, name=name, **options)[1] for name in "abca"}
    held = {name: daemon.client.snapshot(name) for name in oracles}
    finish(daemon, track, **options)
    for name, oracle in oracles.items():
        oracle.check(held[name])


def test_a_crashed_run_gives_way_once_it_is_durable(new_daemon, script, track, name):
    daemon = new_daemon("--max-memory=1.2MiB").with_slow_disk().start()
    code = """
        tracker = es.Tracker({"w": torch.ones(1 << 18)}, name=NAME, schedule=es.Uniform())
        tracker.push()
        tracker.wait()
        print("pushed")
        input()
    """
    trainer = script(code, EMA_SIDECAR_ADDRESS=daemon.address)
    trainer.expect("pushed")
    (daemon.folder / "slow").touch()
    trainer.kill()
    wait_until(lambda: daemon.client.stats(name).state == "crashed")
    track({"w": torch.ones(MIB // 4)}, address=daemon.address, name="next")
    (daemon.folder / "slow").unlink()
    assert daemon.client.snapshot(name).step == 1


def test_a_new_daemon_reads_no_folder_that_nobody_asks_about(own, track, name):
    finish(own, track, name="old")
    (manifest,) = own.state.glob("models/old-*/*/manifest.json")
    manifest.write_text("damaged")
    client = own.restart(signal.SIGTERM)
    finish(own, track)
    assert (manifest.exists(), "damaged" in own.log) == (True, False)
    assert client.models() == [name]
    assert "checkpoint_damaged" in own.log


def test_an_archive_is_synthesised_with_frozen_tensors_and_goes_on(own, track, name):
    walk, schedule = Walk(), es.PostHoc(archive_every=2, archive_dtype=torch.float32)
    frozen = {key: torch.nn.Parameter(torch.randn(5), requires_grad=False) for key in "ab"}
    tracker = track(walk.tensors | frozen, schedule, address=own.address)
    walk.run(tracker, 7)
    shelved(own, tracker)
    for client in (lambda: own.client, lambda: own.restart(signal.SIGTERM)):
        snapshot = client().snapshot(name, sigma_rel=0.07)
        walk.check(snapshot, [2, 4, 6, 7])
        assert all(torch.equal(snapshot.state_dict()[key], frozen[key]) for key in frozen)
        del snapshot
        walk.check(own.client.snapshot(name, sigma_rel=0.06, step=6), [2, 4, 6])
        assert own.client.stats(name).archived_steps == [2, 4, 6]
        wait_until(lambda: not files_of(own))
    tracker = track(walk.tensors | frozen, schedule, address=own.address, if_exists="resume")
    assert own.client.stats(name).archived_steps == [2, 4, 6]
    walk.run(tracker, 3)
    walk.check(own.client.snapshot(name, sigma_rel=0.07), [2, 4, 6, 8, 10])


def test_shards_are_read_whole_and_together_go_back_from_damage(own, name):
    with shards.starting(name) as start:
        job = start([own, own])
        for _ in range(2):
            for shard in job:
                shard.take()
            own.client.checkpoint(name)
    wait_until(lambda: own.client.stats(name).shelved)
    assert shards.check(own.client.snapshot(name)) == own.client.checkpoint(name) == 2
    wait_until(lambda: not files_of(own))
    flip(max(own.state.glob("models/*/*-step-2")))
    with pytest.warns(es.AverageWarning, match="back to step 1"):
        assert shards.check(own.client.snapshot(name)) == 1


def test_a_folder_that_is_in_use_is_read_after_its_checkpoints_have_moved_on(own, track, name):
    finish(own, track)
    reader = es.Client(state_dir=own.state)
    assert reader.stats(name).step == 1
    _, oracle = finish(own, track, steps=5, if_exists="replace_ended")
    oracle.check(reader.snapshot(name))
    assert len(os.listdir(next(own.state.glob("models/*")))) == 4
