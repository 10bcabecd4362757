"""Deltas and reserved steps, where the weights or the shadow are on a GPU."""

import pytest
import torch

from gpus import Weights
from oracle import Oracle
from shards import check, start_shards


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("optimizer", [None, "manual"])
def test_deltas_of_weights_on_a_gpu(gpu, track, device, optimizer):
    weights = Weights(gpu)
    tracker = track(weights.tensors, shadow_device=device, transport="delta", optimizer=optimizer)
    oracle = Oracle(weights.values)
    weights.run(7, tracker, oracle)
    oracle.check(tracker.snapshot())
    stats = gpu.daemon.client.stats(tracker.name)
    assert (stats.transport, stats.capture) == ("delta", "lend" if optimizer else "copy")


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("transport", ["auto", "delta"])
def test_additions_to_weights_on_a_gpu(gpu, track, device, transport):
    weights = Weights(gpu)
    tracker = track(weights.tensors, shadow_device=device, transport=transport)
    oracle = Oracle(weights.values)
    for row in range(4):
        rows = torch.tensor([row]), torch.ones(1, 100)
        weights.set("big", weights.values["big"].index_add(0, *rows))
        tracker.push_delta({"big": rows})
        oracle.update()
    oracle.check(tracker.snapshot())


def test_a_step_that_is_pinned_outlasts_updates_in_place(gpu, name):
    shards = start_shards(name, [gpu.daemon.address] * 2, shadow_device="cuda:0")
    shards[0].take(2), shards[1].take(2)
    snapshot = gpu.daemon.client.snapshot(name)
    for shard in shards:
        shard.take(3)
        shard.close()
    assert check(snapshot) == 2
