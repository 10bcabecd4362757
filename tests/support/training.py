"""A small network that really trains, with weights large enough to be lent."""

import contextlib
import os
import sys
from unittest import mock

import torch
from torch import nn


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.Tanh(), nn.Linear(128, 64))


class Training:
    def __init__(self, model=None):
        self.model = network() if model is None else model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.random = torch.Generator().manual_seed(1)
        self.input_shape = (8, 64)

    def backward(self):
        like = next(self.model.parameters())
        inputs = torch.randn(self.input_shape, generator=self.random).to(like.device, like.dtype)
        self.optimizer.zero_grad()
        loss = (self.model(inputs) - 1).square().mean()
        loss.backward()
        return loss

    def step(self):
        self.backward()
        self.optimizer.step()

    def run(self, steps, tracker=None, oracle=None):
        for _ in range(steps):
            self.step()
            if tracker is not None:
                tracker.push()
            if oracle is not None:
                oracle.update(tracker.step)


@contextlib.contextmanager
def one_rank(device="cpu"):
    """A distributed job of this process alone. Yields its mesh."""
    dist, backend = torch.distributed, "nccl" if device == "cuda" else "gloo"
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield dist.init_device_mesh(device, (1,))
        finally:
            dist.destroy_process_group()


def reset_accelerate():
    """It keeps its settings in globals."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def is_lent(tensor):
    """Whether the kernel says that the tensor's memory is shared with the daemon."""
    with open("/proc/self/maps") as mappings:
        for line in mappings:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return "memfd:ema-lent" in line
    raise AssertionError("the tensor is not mapped")


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def tracks_of(tracker):
    tracks = tracker.state_dict()["tracks"]
    return {f"{t} {name}": v for t in tracks for name, v in tracks[t]["tensors"].items()}


def assert_same_bits(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def value_of(snapshot, name="w"):
    """The value of a tensor whose elements are all equal."""
    tensor = snapshot.state_dict()[name].flatten()
    assert (tensor == tensor[0]).all()
    return tensor[0].item()
