"""Format 1, which every release must restore. The files in format-1/ are never written again."""

import json
import math
import shutil
from pathlib import Path

import safetensors.torch
import torch

import ema_sidecar as es
from oracle import Oracle

FIXTURE = Path(__file__).parent / "format-1"
NAME = "Format/1 é"
STEPS = 4
TRACKS = {"fast": es.Constant(0.5), "slow": es.InversePower(0.9, power=0.75)}
OPTIONS = {"name": NAME, "schedule": TRACKS, "copy_names": ["scale"], "ignore_names": ["cache"]}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow = torch.nn.Parameter(torch.empty(3, dtype=torch.bfloat16))
        self.weight = torch.nn.Parameter(torch.empty(2, 3))
        self.tied = self.weight
        self.frozen = torch.nn.Parameter(torch.arange(5).bfloat16(), requires_grad=False)
        self.register_buffer("flags", torch.empty(3, dtype=torch.bool))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("scale", torch.empty(1, dtype=torch.bfloat16))
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("empty", torch.empty(0, 2))
        self.register_buffer("cache", torch.zeros(4))
        self.go_to(0)

    @torch.no_grad()
    def go_to(self, step):
        self.narrow.copy_(torch.arange(3) - step / 4)
        self.weight.copy_(torch.arange(6).view(2, 3) * (step + 1) ** 2 / 8)
        self.flags.copy_(torch.arange(3) == step % 3)
        self.count.fill_(2**53 + step)
        self.scale.fill_(step)
        self.mask[0] = step


def expected(track, steps):
    net = Net()
    oracle = Oracle(net, TRACKS[track])
    for step in range(1, steps + 1):
        net.go_to(step)
        oracle.update()
    averaged = {name: oracle.values[name].float() for name in ("narrow", "weight", "tied")}
    return {k: v for k, v in (net.state_dict() | averaged).items() if k != "cache"}


def check(tensors, wanted):
    torch.testing.assert_close(tensors, wanted, rtol=1e-6, atol=1e-6)


def check_files(state, steps):
    """With nothing but the safetensors package."""
    folder = max(state.glob("models/*/*"))
    constants = safetensors.torch.load_file(folder / "constants.safetensors")
    assert list(constants) == ["frozen"]
    for i, track in enumerate(json.loads((folder / "manifest.json").read_text())["tracks"]):
        tensors = safetensors.torch.load_file(folder / f"track-{i}.safetensors")
        check(tensors | constants | {"tied": tensors["weight"]}, expected(track["name"], steps))


def test_format_1_is_restored_and_a_trainer_goes_on_from_it(new_daemon, track):
    daemon = new_daemon()
    shutil.copytree(FIXTURE, daemon.state)
    client = daemon.start().client
    stats = client.stats(NAME)
    assert (stats.state, stats.step, stats.durable_step) == ("finished", STEPS, STEPS)
    for name in TRACKS:
        check(client.snapshot(NAME, name).state_dict(), expected(name, STEPS))

    net = Net()
    tracker = track(net, address=daemon.address, if_exists="resume", **OPTIONS)
    net.go_to(STEPS + 1)
    tracker.push(STEPS + 1)
    for name in TRACKS:
        check(tracker.snapshot(name).state_dict(), expected(name, STEPS + 1))
    client.checkpoint()
    check_files(daemon.state, STEPS + 1)


def test_the_safetensors_package_opens_format_1():
    check_files(FIXTURE, STEPS)
