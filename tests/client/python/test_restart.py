"""A client's first call to a new daemon, while it still has the connection to the old one."""

import signal

import pytest
import torch

import ema_sidecar as es
from shards import check, start_shards


def first_of_a_watch(client, name):
    with pytest.warns(es.AverageWarning, match="ignore_finished"):
        return next(client.watch(name, timeout=0)).step


CALLS = {
    "health": (lambda client, _: client.health(), True),
    "models": (lambda client, name: client.models() == [name], True),
    "stats": (lambda client, name: client.stats(name).step, 4),
    "all stats": (lambda client, _: len(client.stats()), 1),
    "snapshot": (lambda client, name: client.snapshot(name).step, 4),
    "min_step": (lambda client, name: client.snapshot(name, min_step=4, timeout=0).step, 4),
    "step": (lambda client, name: client.snapshot(name, step=4).step, 4),
    "synthesize": (lambda client, name: client.synthesize(name, [0.05])[0].step, 4),
    "watch": (first_of_a_watch, 4),
    "checkpoint": (lambda client, name: client.checkpoint(name), 4),
    "checkpoint all": (lambda client, _: list(client.checkpoint().values()), [4]),
    "delete": (lambda client, name: client.delete(name) or client.models(), []),
}


@pytest.mark.parametrize("address", [None, "127.0.0.1:0"], ids=["unix", "tcp"])
def test_every_call_works_at_once(new_daemon, track, name, address):
    daemon = new_daemon(address=address).start()
    with track(
        {"w": torch.ones(2)}, es.PostHoc(archive_every=1), address=daemon.address
    ) as tracker:
        for _ in range(4):
            tracker.push()
    client = daemon.client
    for label, (call, expected) in CALLS.items():
        assert client.health()
        daemon.restart()
        assert call(client, name) == expected, label


def test_it_works_after_a_clean_stop_and_with_no_daemon_says_so(new_daemon):
    daemon = new_daemon().start()
    client = daemon.client
    assert client.models() == []
    daemon.restart(signal.SIGTERM)
    assert client.models() == []
    daemon.kill()
    with pytest.raises(es.Unavailable, match=r"cannot reach a daemon .*Connection refused"):
        client.models()


def test_it_works_with_shards_on_several_daemons(new_daemon, name):
    daemons = [new_daemon().start() for _ in range(2)]
    addresses = [daemon.address for daemon in daemons]
    for shard in start_shards(name, addresses):
        shard.take(2)
        shard.close()
    client = es.Client(addresses)
    assert client.health()
    for daemon in daemons:
        daemon.restart()
    assert check(client.snapshot(name)) == 2
