"""Real processes for the tests: daemons, the command line, and Python scripts."""

import contextlib
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import warnings
from pathlib import Path

import ema_sidecar as es

ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
# scripts/test --sanitizers points this at another build.
BIN = Path(os.environ.get("EMA_TEST_BIN", ROOT / "build" / "release" / "bin"))
SANITIZED = BIN.parent.name == "asan"


def wait_until(condition, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


@contextlib.contextmanager
def caught_warnings():
    """Gives a list of every warning, none of which is then an error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def logged_warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


def short_folder():
    """A socket's path has at most 104 bytes, which pytest's own folders can exceed."""
    return Path(tempfile.mkdtemp(prefix="ema-", dir="/tmp"))


def process_state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def memory_files(kind, pid="self"):
    """The sizes of the shared memory of this kind that a process has open."""
    sizes = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if kind in os.readlink(path):
                sizes[path.stat().st_ino] = path.stat().st_size
    return list(sizes.values())


class Daemon:
    def __init__(self, *flags, address=None):
        self.folder = short_folder()
        self.log_file = self.folder / "log"
        self.state = self.folder / "state"
        self.address = address or f"unix:{self.folder}/emad.sock"
        self.flags = flags
        self.command = [BIN / "emad"]
        self.environment = {}
        self.process = None

    def preload(self, name, **environment):
        """Adds one of the libraries in `preloaded/`, and the variables that it reads."""
        library = ROOT / "build" / "release" / "bin" / f"lib{name}.so"
        preloaded = f"{self.environment.get('LD_PRELOAD', '')} {library}"
        self.environment |= {"LD_PRELOAD": preloaded, **environment}
        return self

    def with_slow_disk(self):
        """Its disk is slow or hung while a file of that name is in its folder."""
        return self.preload("slow_disk", EMA_SLOW_DISK_FOLDER=str(self.folder))

    def start(self):
        with self.log_file.open("w") as log:
            command = [*self.command, "--listen", self.address, "--state-dir", self.state]
            command += self.flags
            # Or a machine whose disk is nearly full would fail the tests.
            environment = {"EMA_SIDECAR_WARN_FREE_PERCENT": "0"} | os.environ | self.environment
            self.process = subprocess.Popen(command, stderr=log, env=environment)
        ready = re.compile('event=listening|"event":"listening"')
        wait_until(lambda: ready.search(self.log) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        if self.address.endswith(":0"):
            self.address = self.log.split("address=")[1].split()[0]
        self.client = es.Client(self.address)
        return self

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def mappings(self):
        return Path(f"/proc/{self.process.pid}/maps").read_text()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self, how=signal.SIGKILL, elsewhere=False):
        """Returns a client. Elsewhere, all it knows is from the disk and nothing from a trainer."""
        self.process.send_signal(how)
        assert self.process.wait(60) == (0 if how == signal.SIGTERM else -how)
        self.address += "x" * elsewhere
        return self.start().client

    def close(self):
        """One that is still running must stop cleanly, and so with no sanitizer's report."""
        if self.process is not None and self.process.returncode is None:
            self.resume()
            self.process.terminate()
            assert self.process.wait(60) == 0, self.log
        shutil.rmtree(self.folder)


def emad(*flags):
    """For a run that ends by itself."""
    return subprocess.run([BIN / "emad", *flags], capture_output=True, text=True, timeout=60)


def emactl(*words):
    return subprocess.run([BIN / "emactl", *map(str, words)], capture_output=True, text=True)


class Script(subprocess.Popen):
    """Python code in a process of its own, with `torch`, `es`, `os` and `sys` imported."""

    def __init__(self, code, **environment):
        prelude = "import os, signal, sys, torch, ema_sidecar as es\ntorch.set_num_threads(1)\n"
        # A shell has its background jobs ignore Ctrl-C.
        prelude += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        super().__init__(
            [sys.executable, "-u", "-c", prelude + textwrap.dedent(code)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, **environment},
            start_new_session=True,
        )

    def expect(self, line):
        found = self.stdout.readline().strip()
        assert found == line, found or self.stderr.read()

    def proceed(self):
        """Answers the script's `input()`."""
        print(file=self.stdin, flush=True)

    def succeed(self):
        """Waits for a clean exit, and returns the output and the errors."""
        output, errors = self.communicate()
        assert self.returncode == 0, errors
        return output, errors
