"""What the daemon no longer needs, it gives back."""

import re
from pathlib import Path

import pytest
import torch

from harness import SANITIZED, wait_until

MIB = 1 << 20


def hold(daemon, tracker, count):
    held = []
    for _ in range(count):
        held.append(daemon.client.snapshot(tracker.name))
        tracker.push()
        tracker.wait()
    return held


def test_buffers_that_readers_have_left_go_while_another_keeps_reading(new_daemon, track, name):
    daemon = new_daemon().start()
    tracker = track({"w": torch.zeros(MIB // 4)}, address=daemon.address)
    held = hold(daemon, tracker, 16)
    assert daemon.client.stats(name).bytes_held == 17 * MIB
    held.clear()
    wait_until(lambda: hold(daemon, tracker, 1) and daemon.client.stats(name).bytes_held <= 2 * MIB)


@pytest.mark.parametrize("wanted", ["a model", "a cast"])
def test_idle_buffers_go_before_anything_is_refused(wanted, new_daemon, track, name):
    daemon = new_daemon("--max-memory=22MiB", "--no-checkpoints").start()
    large = {"w": torch.ones(MIB)}
    options = {"address": daemon.address, "name": "large"}
    track(large, **options).close()
    wait_until(lambda: daemon.client.stats("large").bytes_held == 4 * MIB)
    tracker = track({"w": torch.zeros(MIB // 4)}, address=daemon.address)
    hold(daemon, tracker, 16)
    if wanted == "a cast":
        assert daemon.client.snapshot("large", dtype=torch.float64).state_dict()["w"].all()
    else:
        track(large, **options, if_exists="replace")
    assert daemon.client.stats(name).bytes_held == MIB


def heap(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) << 10


@pytest.mark.skipif(SANITIZED, reason="a sanitizer has a heap of its own")
@pytest.mark.parametrize(("tensors", "checkpoints"), [(10_000, 20), (50_000, 1)])
def test_the_heap_shrinks_again_after_many_tensors(tensors, checkpoints, new_daemon, track, name):
    daemon = new_daemon().start()
    idle = heap(daemon)
    weights = {f"layers.{i}.weight": torch.zeros(2) for i in range(tensors)}
    with track(weights, address=daemon.address) as tracker:
        for _ in range(checkpoints):
            tracker.push()
            tracker.wait()
            daemon.client.checkpoint(name)
    daemon.client.delete(name)
    wait_until(lambda: heap(daemon) - idle < 32 * MIB)
