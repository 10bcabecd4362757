"""The archive on the disk: through restarts, rewinds, budgets and damage."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import xxhash

import ema_sidecar as es
import post_hoc
from harness import Script, process_state, wait_until
from post_hoc import Walk

pytestmark = pytest.mark.filterwarnings("ignore:.*too sparse")
EXACT = es.PostHoc(archive_every=10, archive_dtype=torch.float32)


def entries(daemon):
    return sorted(daemon.state.glob("models/*/archive/*"))


def steps_on_disk(daemon):
    return [entry.name.split("-step-")[1] for entry in entries(daemon)]


def test_an_entry_follows_the_specification(own, track, name):
    model = torch.nn.Linear(400, 400)
    model.bias.data.fill_(1e5)
    model.frozen = torch.nn.Parameter(torch.ones(7), requires_grad=False)
    tracker = track(model, es.PostHoc(archive_every=1))
    tracker.push()
    tracker.push()
    tracker.close()
    first, second = entries(own)
    assert (first.name, second.name) == ("00000001-step-1", "00000002-step-2")
    assert (first / "constants.safetensors").samefile(second / "constants.safetensors")
    tensors = safetensors.torch.load_file(second / "track-0.safetensors")
    assert torch.equal(tensors["weight"], model.weight.half())
    assert torch.equal(tensors["bias"], model.bias)

    def checksum(tensor):
        pieces = enumerate(tensor.flatten().split(1 << 17))
        hashes = (xxhash.xxh3_64_intdigest(piece.numpy().tobytes(), seed) for seed, piece in pieces)
        return f"{sum(hashes) % 2**64:016x}"

    text = json.dumps(json.loads((second / "manifest.json").read_text()))
    assert f'["{checksum(tensors["bias"])}", "{checksum(tensors["weight"])}"]' in text
    files = {path.stat().st_ino: path.stat().st_size for path in first.parent.glob("*/*")}
    assert own.client.stats(name).archive_bytes == sum(files.values())


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_the_archive_goes_on_through_a_restart(end, own, track, name):
    walk = Walk()
    tracker = track(walk.tensors, EXACT)
    walk.run(tracker, 35)
    if end == "kill":
        wait_until(lambda: own.client.stats(name).archived_steps == [10, 20, 30])
        own.kill()
    else:
        own.process.terminate()
        own.process.wait()
    own.start()
    walk.run(tracker, 25)
    walk.check(own.client.snapshot(name, sigma_rel=0.15), range(10, 61, 10))


def test_a_rewind_drops_the_entries_ahead_at_its_first_push(own, track, name, tmp_path):
    walk = Walk()
    tracker = track(walk.tensors, EXACT)
    walk.run(tracker, 25)
    torch.save(tracker.state_dict(), tmp_path / "state")
    walk.run(tracker, 35)
    tracker.close()

    tracker = track(walk.tensors, EXACT, if_exists="replace")
    tracker.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert own.client.stats(name).archived_steps == [10, 20]
    walk.check(own.client.snapshot(name, sigma_rel=0.15, step=60), [10, 20, 30, 40, 50, 60])
    walk.rewind(25)
    walk.run(tracker, 20)
    with pytest.raises(es.StepError, match="archived ones are: 10 to 40 every 10"):
        own.client.snapshot(name, sigma_rel=0.15, step=60)
    walk.check(own.client.snapshot(name, sigma_rel=0.15), [10, 20, 30, 40, 45])
    assert steps_on_disk(own) == ["10", "20", "30", "40"]


def test_resuming_from_an_older_checkpoint_drops_the_entries_ahead(own, name, track):
    script = Script(f"""
        weights = {{"w": torch.zeros(300), "count": torch.tensor(0)}}
        tracker = es.Tracker(weights, name={name!r}, schedule=es.PostHoc(archive_every=10))
        for step in range(1, 51):
            tracker.push()
            if step == 25:
                tracker.wait()
                es.Client().checkpoint({name!r})
        tracker.wait()
        print("pushed")
        input()
    """)
    script.expect("pushed")
    wait_until(lambda: len(own.client.stats(name).archived_steps) == 5)
    own.kill()
    script.kill()
    script.communicate()
    own.start()
    assert own.client.snapshot(name, sigma_rel=0.15, step=50).step == 50
    tracker = track(Walk().tensors, es.PostHoc(archive_every=10), if_exists="resume")
    tracker.push(26)
    tracker.close()
    assert steps_on_disk(own) == ["10", "20"]


def test_another_run_of_the_name_neither_uses_nor_removes_the_archive(own, track, name):
    old, new = Walk(seed=1), Walk(seed=2)
    tracker = track(old.tensors, EXACT)
    old.run(tracker, 40)
    state = tracker.state_dict()
    tracker.close()
    tracker = track(new.tensors, EXACT, if_exists="replace")
    new.run(tracker, 30)
    new.check(own.client.snapshot(name, sigma_rel=0.15), [10, 20, 30])
    tracker.load_state_dict(state)
    old.check(own.client.snapshot(name, sigma_rel=0.15), [10, 20, 30, 40])
    tracker.close()
    own.client.delete(name, checkpoints=True)
    assert not list(own.state.glob("models/*"))


def test_a_budget_keeps_entries_that_do_about_as_well_as_evenly_spaced_ones(own, track, name):
    walk, budget = Walk(size=25_000), 16 * 205_000
    schedule = es.PostHoc(archive_every=4, archive_dtype=torch.float32, archive_budget="3.28MB")
    walk.run(track(walk.tensors, schedule), 400)
    own.client.checkpoint(name)
    stats = own.client.stats(name)
    assert (len(stats.archived_steps), stats.archived_steps[-1], stats.archive_missed) == (
        16,
        400,
        0,
    )
    assert sum(path.stat().st_size for path in own.state.glob("models/*/archive/*/*")) <= budget
    snapshots = own.client.synthesize(name, [0.03, 0.07, 0.15, 0.2, 0.25])
    walk.check(snapshots[2], stats.archived_steps)
    even = [post_hoc.mix(list(range(25, 401, 25)), (0.05, 0.1), s.sigma_rel)[1] for s in snapshots]
    assert sum(snapshot.profile_error for snapshot in snapshots) < 1.2 * sum(even)


def flip(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "harm",
    [
        lambda entry: flip(entry / "track-1.safetensors"),
        lambda entry: os.truncate(entry / "track-0.safetensors", 100),
        lambda entry: (entry / "track-0.safetensors").unlink(),
        lambda entry: flip(entry / "manifest.json"),
    ],
)
def test_a_damaged_entry_is_set_aside_and_the_rest_are_used(harm, own, track, name):
    walk = Walk()
    with track(walk.tensors, EXACT) as tracker:
        walk.run(tracker, 50)
    own.kill()
    harm(entries(own)[2])
    own.start()
    with pytest.warns(es.AverageWarning, match="step-30 is damaged.*set aside"):
        snapshot = own.client.snapshot(name, sigma_rel=0.15)
    walk.check(snapshot, [10, 20, 40, 50])
    assert steps_on_disk(own) == ["10", "20", "30.damaged", "40", "50"]
    assert own.client.stats(name).archived_steps == [10, 20, 40, 50]


def test_an_entry_that_cannot_be_written_is_reported_and_averaging_goes_on(own, track, name):
    walk = Walk()
    tracker = track(walk.tensors, EXACT)
    walk.run(tracker, 10)
    own.client.checkpoint(name)
    folder = entries(own)[0].parent
    aside = folder.rename(folder.with_name("aside"))
    folder.touch()
    walk.run(tracker, 10)
    stats = wait_until(lambda: (now := own.client.stats(name)).archive_missed and now)
    assert str(folder) in stats.archive_error
    folder.unlink()
    aside.rename(folder)
    with pytest.warns(es.AverageWarning, match="step 20 is missing from the archive"):
        walk.run(tracker, 20)
    walk.check(own.client.snapshot(name, sigma_rel=0.15), [10, 30, 40])
    stats = own.client.stats(name)
    assert (stats.archive_missed, stats.archive_error) == (1, "")


def children():
    tasks = Path("/proc/self/task").glob("*/children")
    return {pid for task in tasks for pid in task.read_text().split()}


def test_a_state_folder_alone_is_read_and_not_changed(own, track, name, tmp_path, monkeypatch):
    walk = Walk()
    with track(walk.tensors, EXACT) as tracker:
        walk.run(tracker, 45)
    folder = shutil.copytree(own.state, tmp_path / "state")
    flip(next(folder.glob("models/*/archive/*-step-10/track-0.safetensors")))

    def contents():
        return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}

    before, others = contents(), children()
    monkeypatch.setenv("EMA_SIDECAR_MAX_MEMORY", "1")
    client = es.Client(state_dir=folder)
    with pytest.warns(es.AverageWarning, match="damaged.*left out"):
        snapshot = client.snapshot(name, sigma_rel=0.15)
    for change in client.checkpoint, client.delete:
        with pytest.raises(es.Error, match="only reads"):
            change(name)
    assert len(children() - others) == 1
    del client, change
    assert children() == others
    walk.check(snapshot, [20, 30, 40, 45])
    assert contents() == before
    with pytest.raises(es.NotFound, match="no daemon's state folder"):
        es.Client(state_dir=tmp_path)
    with pytest.raises(es.InvalidArgument, match="not both"):
        es.Client(own.address, state_dir=folder)


def test_the_daemon_of_a_folder_ends_after_its_client_is_killed(own, track):
    track(Walk().tensors, EXACT).close()
    script = Script(f"client = es.Client(state_dir={str(own.state)!r}); print('open'); input()")
    script.expect("open")
    (pid,) = Path(f"/proc/{script.pid}/task/{script.pid}/children").read_text().split()
    script.kill()
    wait_until(lambda: process_state(pid) in (None, "Z"))
    script.communicate()
