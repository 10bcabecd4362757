"""A job with replicas is lost with its daemon, and goes on from the daemon's checkpoints."""

import contextlib
import os
import signal
import subprocess
import warnings

import pytest
import torch
import torch.distributed as dist

import ema_sidecar as es
from forked_ranks import be_killed
from harness import BIN, wait_until
from sharding import dtensor


@contextlib.contextmanager
def _daemon(here):
    """Yields its client. It is killed at the end."""
    state, address = here.folder.with_name("lost-state"), [None]
    if here.rank == 0:
        command = [BIN / "emad", "--listen", "127.0.0.1:0", "--state-dir", state]
        daemon = subprocess.Popen([*command, "--checkpoint-steps=2"], stderr=subprocess.PIPE)
        line = next(line for line in daemon.stderr if b"event=listening" in line)
        address = [line.decode().split("address=")[1].split()[0]]
    try:
        dist.broadcast_object_list(address)
        yield es.Client(address[0])
        dist.barrier()
    finally:
        if here.rank == 0:
            os.kill(daemon.pid, signal.SIGKILL)
            daemon.wait()


def _tracked(here, client, **options):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size() // 2, 2))
    weight = dtensor.distribute_tensor(
        torch.zeros(5), mesh, [dtensor.Replicate(), dtensor.Shard(0)]
    )
    options |= {"name": here.job, "schedule": es.Uniform(), "address": client.address}
    return weight, es.Tracker({"w": weight}, **options)


def _push(weight, tracker, step):
    weight.fill_(step)
    tracker.push(step)


def is_lost(here):
    with _daemon(here) as client:
        weight, tracker = _tracked(here, client)
        last = 4 + 2 * (here.rank % 2)
        for step in range(1, last + 1):
            _push(weight, tracker, step)
        wait_until(lambda: client.stats(f"{here.job}[{here.rank % 2}/2]").durable_step == last)
    be_killed()


def goes_on(here):
    with _daemon(here) as client:
        assert client.snapshot(here.job).step == 4
        dist.barrier()
        weight, tracker = _tracked(here, client, if_exists="resume")
        assert tracker.step == 6
        with pytest.warns(es.AverageWarning, match="resumed at steps 4 to 6"):
            tracker.snapshot()
        dist.barrier()  # Or a replica could wait for the step that its leader has given up.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", es.AverageWarning)  # Of the shard that goes back.
            _push(weight, tracker, 5)
            assert tracker.step == 5
            tracker.wait()
        dist.barrier()
        torch.testing.assert_close(
            client.snapshot(here.job).state_dict()["w"], torch.full([5], 3.0)
        )
