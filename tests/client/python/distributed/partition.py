"""Trains and evaluates against two daemons, each at the far end of a link to its own namespace.

It runs in a network namespace of its own, in a folder with the certificate and the token.
"""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import ema_sidecar as es
from harness import BIN, wait_until
from oracle import Oracle
from shards import start_shards, weights_at

CREDENTIALS = es.Credentials(token_file="token", tls_ca="daemon.pem")


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@contextlib.contextmanager
def daemon_in_namespace(n):
    script = f"""echo; read _; ip address add 10.0.{n}.2/24 dev far; ip link set far up
        exec {BIN}/emad --listen 10.0.{n}.2:7411 --no-checkpoints --token-file token \
            --tls-cert daemon.pem --tls-key daemon.key"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--net", "sh", "-ec", script], **pipes) as daemon:
        try:
            daemon.stdout.readline()
            ip(f"link add near{n} type veth peer name far netns {daemon.pid}")
            ip(f"address add 10.0.{n}.1/24 dev near{n}")
            ip(f"link set near{n} up")
            daemon.stdin.write(b"\n")
            daemon.stdin.flush()
            yield f"10.0.{n}.2:7411"
        finally:
            daemon.terminate()


def main():
    with daemon_in_namespace(0) as first, daemon_in_namespace(1) as second:
        options = {"credentials": CREDENTIALS, "transport": "delta", "schedule": es.Constant(0.9)}
        shards = start_shards("net", [first, second], **options)
        weights = weights_at(0)
        oracle, hasty = Oracle(weights), es.Client([first, second], 1, credentials=CREDENTIALS)
        watch = es.Client([first, second], credentials=CREDENTIALS).watch("net")

        def train(wait):
            shards[0].take(2)
            shards[1].take(2, wait=wait)
            for _ in range(2):
                weights.update(weights_at(oracle.step + 1))
                oracle.update()

        train(wait=True)
        oracle.check(next(watch))

        # Packets vanish, and neither side is told.
        ip("neighbour replace 10.0.1.2 lladdr 02:00:00:00:00:01 dev near1")
        train(wait=False)
        with ThreadPoolExecutor() as pool:
            last = pool.submit(lambda: list(watch)[-1])
            with pytest.raises(es.Unavailable, match=second):
                hasty.snapshot("net")
            assert es.Client(first, credentials=CREDENTIALS).stats("net").step == 4

            ip("neighbour delete 10.0.1.2 dev near1")
            train(wait=True)
            for shard in shards:
                shard.close()
            oracle.check(last.result())
        wait_until(hasty.health)
        oracle.check(hasty.snapshot("net"))


if __name__ == "__main__":
    main()
