"""An emad of the benchmark's own, and what the kernel says of its memory."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import ema_sidecar as es


@dataclass(frozen=True)
class Daemon:
    pid: int
    client: es.Client

    def memory(self) -> int:
        """The bytes that it has resident, less the trainer's own memory that it maps."""
        total, counted = 0, True
        for line in Path(f"/proc/{self.pid}/smaps").read_text().splitlines():
            field, rest = line.split(maxsplit=1)
            if not field.endswith(":"):
                counted = "memfd:ema-lent" not in rest and "memfd:ema-staging" not in rest
            elif field == "Rss:" and counted:
                total += int(rest.split()[0]) * 1024
        return total


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def start_daemon(
    threads: int, state: Path | None = None, *, tcp: bool = False, max_memory: int | None = None
) -> Iterator[Daemon]:
    """It writes checkpoints only if it is given a `state` folder, and then logs to a file there."""
    with tempfile.TemporaryDirectory() as folder:
        client = es.Client(free_port() if tcp else f"unix:{folder}/emad.sock")
        program = Path(es.__file__).parent / "bin" / "emad"
        options = ["--listen", client.address, "--threads", str(threads)]
        options += ["--state-dir", str(state)] if state else ["--no-checkpoints"]
        options += ["--log-level", "info" if state else "warning"]
        options += [] if max_memory is None else ["--max-memory", str(max_memory)]
        with (
            (state / "emad.log").open("w") if state else contextlib.nullcontext() as log,
            subprocess.Popen([program, *options], stderr=log) as process,
        ):
            try:
                while not client.health():
                    if process.poll() is not None:
                        sys.exit("emad did not start")
                    time.sleep(0.005)
                yield Daemon(process.pid, client)
            finally:
                process.terminate()
