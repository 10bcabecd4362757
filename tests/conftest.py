import contextlib
import os
import signal
import uuid
import warnings

import pytest
import torch

pytest.register_assert_rewrite("harness", "oracle", "training")

import ema_sidecar as es  # noqa: E402
from harness import Daemon, Script  # noqa: E402

torch.set_num_threads(2)


@pytest.fixture(scope="session")
def daemon():
    daemon = Daemon().start()
    yield daemon
    daemon.close()


@pytest.fixture(scope="session")
def tcp_daemon():
    daemon = Daemon(address="127.0.0.1:0").start()
    yield daemon
    daemon.close()


@pytest.fixture
def new_daemon():
    """Makes daemons, not yet started, for tests that stop or kill them."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(
            contextlib.closing(Daemon(*flags, **options))
        )


@pytest.fixture(autouse=True)
def _default_address(daemon, monkeypatch):
    monkeypatch.setenv("EMA_SIDECAR_ADDRESS", daemon.address)


@pytest.fixture
def client(daemon):
    return daemon.client


@pytest.fixture
def name():
    return f"model-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def track(name, new_daemon):
    """Makes trackers, by default at decay 0.9, and closes them before the test's daemons stop."""
    trackers = []

    def make(source, schedule=None, **options):
        schedule = es.Constant(0.9) if schedule is None else schedule
        trackers.append(es.Tracker(source, schedule=schedule, **{"name": name, **options}))
        return trackers[-1]

    yield make
    for tracker in trackers:
        with contextlib.suppress(es.Error), warnings.catch_warnings(action="ignore"):
            tracker.close()


@pytest.fixture
def script(name):
    """Starts scripts, in which NAME is the test's model name, and kills what they leave."""
    scripts = []

    def start(code, **environment):
        code = code.replace("NAME", repr(name))
        scripts.append(Script(code, **environment))
        return scripts[-1]

    yield start
    for one in scripts:
        with one, contextlib.suppress(ProcessLookupError):
            os.killpg(one.pid, signal.SIGKILL)
