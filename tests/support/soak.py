"""Pushes for a long time while clients come and go, and checks that nothing piles up.

python tests/support/soak.py --pushes 100000
"""

import argparse
import contextlib
import logging
import os
import socket
import sys
from pathlib import Path

import torch

import ema_sidecar as es
from harness import Daemon

PUSHES_IN_A_ROUND = 50
# How far the end may lie above the first half's highest. gRPC's threads come and go, and glibc
# keeps the stacks and arenas of some. One leak in each round would be far more.
SLACK = {"memory_kib": 4096, "descriptors": 4, "mappings": 16, "threads": 4}


def usage(pid):
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {
        "memory_kib": sum(int(status[kind].split()[0]) for kind in ("RssAnon", "RssShmem")),
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "mappings": len(Path(f"/proc/{pid}/maps").read_text().splitlines()),
        "threads": int(status["Threads"]),
    }


def visit(daemon, number):
    """One of each kind of client, and a trainer that leaves in one of several ways."""
    client = es.Client(daemon.address)
    client.snapshot("soak", dtype=torch.bfloat16 if number % 2 else None).state_dict()
    next(client.watch("soak"))
    client.stats()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as silent:
        silent.connect(daemon.address.removeprefix("unix:") + ".fd")
    options = {"transport": ("shm", "stream")[number % 2], "if_exists": "replace"}
    weights = {"w": torch.ones(8192)}
    with (
        contextlib.suppress(ZeroDivisionError),
        es.Tracker(
            weights, name="guest", schedule=es.Uniform(), address=daemon.address, **options
        ) as guest,
    ):
        guest.push()
        guest.load_state_dict(guest.state_dict())
        if number % 3 == 0:
            raise ZeroDivisionError
    if number % 5 == 0:
        client.delete("guest", checkpoints=True)


def soak(pushes, after_round=lambda: None):
    """Returns the usage after each round, of the daemon and of this process."""
    weights = {"w": torch.zeros(16384, requires_grad=True), "b": torch.zeros(3)}
    samples = {"daemon": [], "trainer": []}
    with (
        contextlib.closing(Daemon("--checkpoint-steps", "1000").start()) as daemon,
        es.Tracker(
            weights, name="soak", schedule=es.Ramp(0.99), optimizer="manual", address=daemon.address
        ) as tracker,
    ):
        for number in range(pushes // PUSHES_IN_A_ROUND):
            for _ in range(PUSHES_IN_A_ROUND):
                tracker.fence()
                weights["w"].data += 1
                tracker.push()
            tracker.wait()
            visit(daemon, number)
            after_round()
            samples["daemon"].append(usage(daemon.process.pid))
            samples["trainer"].append(usage(os.getpid()))
        assert daemon.client.stats("soak").applied == pushes
    return samples


def growth(samples):
    """For each process and resource: the first half's highest, and the last tenth's lowest."""
    return {
        (process, key): (
            max(row[key] for row in rows[: len(rows) // 2]),
            min(row[key] for row in rows[-len(rows) // 10 :]),
        )
        for process, rows in samples.items()
        for key in SLACK
    }


def leaks(samples):
    return [key for key, (early, late) in growth(samples).items() if late > early + SLACK[key[1]]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pushes", type=int, default=100_000)
    torch.set_num_threads(1)
    logging.disable()
    samples = soak(parser.parse_args().pushes)
    for process, rows in samples.items():
        for key in SLACK:
            values = [row[key] for row in rows]
            quarters = (values[len(values) * i // 4 : len(values) * (i + 1) // 4] for i in range(4))
            print(process, key, "highest in each quarter:", *map(max, quarters))
    print("leaks:", leaks(samples) or "none")
    sys.exit(bool(leaks(samples)))


if __name__ == "__main__":
    main()
