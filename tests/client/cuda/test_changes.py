"""Weights on a GPU that are written unseen, or that change their shape."""

import pytest
import torch
from torch import nn

import ema_sidecar as es
from gpus import Weights, stalled_in
from harness import caught_warnings
from oracle import Oracle

SHADOWS = pytest.mark.parametrize("shadow_device", ["cpu", "cuda"])


def write_unseen(gpu, tensor, value):
    gpu.write(tensor.data, torch.full(tensor.shape, float(value)))


@SHADOWS
def test_trials_recur_without_waiting_for_the_gpu(shadow_device, gpu, track):
    weights = Weights(gpu)
    tracker = track(weights.tensors, shadow_device=shadow_device, optimizer="manual")
    weights.run(6, tracker)
    tracker.wait()
    with caught_warnings() as caught:
        with gpu.busy():
            tracker.push()  # The seventh has a trial.
            write_unseen(gpu, weights.tensors["big"], 3)
            if shadow_device == "cpu":  # Otherwise every fence waits for the daemon's GPU work.
                tracker.fence()
        tracker.fence()
        weights.run(1, tracker)
        tracker.wait()
        weights.run(1, tracker)
    (warning,) = caught
    assert 'wrote to tensor "big" between a push and the fence' in str(warning.message)
    tracker.wait()
    assert gpu.daemon.client.stats(tracker.name).capture == "copy"


def test_a_frozen_tensor_is_checked_without_waiting_for_the_gpu(gpu, track):
    weights = Weights(gpu)
    base = weights.tensors["big"] = nn.Parameter(weights.tensors["big"], requires_grad=False)
    tracker = track(weights.tensors)
    write_unseen(gpu, base, 1)
    for _ in range(7):
        tracker.push()
    tracker.wait()
    with pytest.warns(es.AverageWarning, match='frozen tensor "big"'):  # noqa: PT031
        with gpu.busy():
            tracker.push()  # The eighth has a reading.
        tracker.wait()
        tracker.push()


@SHADOWS
def test_a_refresh_keeps_the_other_averages(shadow_device, gpu, track):
    weights = Weights(gpu)
    tracker = track(weights.tensors, shadow_device=shadow_device, optimizer="manual")
    oracle = Oracle(weights.values)
    weights.run(5, tracker, oracle)
    tracker.fence()
    weights.values["small"] = torch.zeros(9)
    weights.tensors["small"] = gpu.empty(torch.zeros(9))
    weights.set("small", torch.arange(9.0))
    tracker.refresh()
    oracle.values["small"] = torch.arange(9.0).double()
    weights.run(5, tracker, oracle)
    oracle.check(tracker.snapshot())


@pytest.mark.parametrize("cause", ["thaw", "delta"])
def test_an_update_that_sticks_ends_at_the_timeout(cause, double, double_daemon, track):
    daemon = double_daemon()
    weights = {"w": torch.zeros(100), "late": nn.Parameter(torch.zeros(100), requires_grad=False)}
    options = {"transport": "delta"} if cause == "delta" else {}
    tracker = track(weights, address=daemon.address, shadow_device="cuda:0", timeout=1, **options)
    weights["late"].requires_grad_(cause == "thaw")
    with double.fault("stall", daemon):
        tracker.push()
        stalled_in(daemon)
        with pytest.raises(es.Unavailable, match="no progress in 1 s"):
            tracker.wait()
