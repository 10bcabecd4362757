import contextlib
import os
import re
import shutil
import signal
import threading
import uuid

import pytest

# Tests run side by side, and a thread that spins would take another test's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
pytest.register_assert_rewrite(
    "chaos",
    "drop_ins",
    "gpus",
    "harness",
    "interrupts",
    "oracle",
    "post_hoc",
    "shards",
    "sharded_runs",
    "taught_runs",
    "teachers",
    "training",
)

import torch  # noqa: E402

import ema_sidecar as es  # noqa: E402
import gpus  # noqa: E402
from ema_sidecar._torch import _cuda  # noqa: E402
from harness import Daemon, Script, caught_warnings, short_folder  # noqa: E402

torch.set_num_threads(2)


@pytest.fixture(scope="session")
def daemon():
    daemon = Daemon("--no-checkpoints").start()
    yield daemon
    daemon.close()


@pytest.fixture(scope="session")
def tcp_daemon():
    daemon = Daemon("--no-checkpoints", address="127.0.0.1:0").start()
    yield daemon
    daemon.close()


@pytest.fixture(scope="session")
def _archiving():
    daemon = Daemon().start()
    yield daemon
    daemon.close()


@pytest.fixture
def archiving(_archiving, _default_address, monkeypatch):
    """A daemon with a state folder, which is the default one."""
    monkeypatch.setenv("EMA_SIDECAR_ADDRESS", _archiving.address)
    return _archiving


@pytest.fixture
def new_daemon():
    """Makes daemons, not yet started, for tests that stop or kill them."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(
            contextlib.closing(Daemon(*flags, **options))
        )


@pytest.fixture
def own(new_daemon, _default_address, monkeypatch):
    """A daemon of the test's own, with a state folder. It is the default one."""
    daemon = new_daemon().start()
    monkeypatch.setenv("EMA_SIDECAR_ADDRESS", daemon.address)
    return daemon


@pytest.fixture(autouse=True)
def _default_address(daemon, monkeypatch):
    monkeypatch.delenv("EMA_SIDECAR_STATE_DIR", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(daemon.folder / "home"))
    monkeypatch.setenv("EMA_SIDECAR_ADDRESS", daemon.address)


def _state_of_torch():
    patched = vars(torch.nn.functional) | vars(torch.nn.init)
    functions = {name: one for name, one in patched.items() if callable(one)}
    functions |= {name: getattr(torch, name) for name in ("empty", "zeros", "tensor", "load")}
    return functions, torch.nn.Module.apply, torch.get_default_dtype(), torch.is_grad_enabled()


@pytest.fixture(autouse=True)
def _torch_is_left_as_it_was():
    """Or some later test would fail, and only if the same worker happened to take both."""
    before = _state_of_torch()
    yield
    assert _state_of_torch() == before


@pytest.fixture
def home(monkeypatch):
    """Moves the default socket and the state folder, and stops the daemons that start there."""
    folder = short_folder()
    monkeypatch.delenv("EMA_SIDECAR_ADDRESS")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("EMA_SIDECAR_STATE_DIR", str(folder / "state"))
    monkeypatch.setenv("EMA_SIDECAR_WARN_FREE_PERCENT", "0")
    yield folder
    log = folder / "state" / "emad.log"
    for pid in re.findall(r"pid=(\d+)", log.read_text() if log.exists() else ""):
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    shutil.rmtree(folder)


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    for item in needing if needing and not torch.cuda.is_available() else ():
        item.add_marker(pytest.mark.skip(reason="PyTorch finds no GPU"))


@pytest.fixture(scope="session")
def _real():
    real = gpus.Real()
    yield real
    real.daemon.close()


@pytest.fixture
def real(_real, _default_address, monkeypatch):
    """A real GPU. Its daemon is the default one."""
    monkeypatch.setenv("EMA_SIDECAR_ADDRESS", _real.daemon.address)
    return _real


@pytest.fixture(scope="session")
def _double():
    double = gpus.start_double()
    double.daemon = gpus.DoubleDaemon("--no-checkpoints").start()
    yield double
    double.daemon.close()
    shutil.rmtree(double.folder)


@pytest.fixture
def double(_double, _default_address, monkeypatch):
    """The driver's double. Its daemon is the default one. Name it before `track`."""
    monkeypatch.setenv("EMA_SIDECAR_LIBCUDA", str(gpus.DOUBLE))
    monkeypatch.setenv("EMA_SIDECAR_ADDRESS", _double.daemon.address)
    monkeypatch.setattr(_cuda, "gpu_of", _double.gpu_of)
    monkeypatch.setattr(_cuda, "current_stream", lambda _: _double.stream)
    yield _double
    assert not gpus.violations(_double.folder) + gpus.violations(_double.daemon.folder)
    assert (_double.daemon.imports(), _double.allocated()) == (0, 0), "a tracker has leaked"


@pytest.fixture
def double_daemon(double):
    """Starts daemons on the double. Name it before `track`."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(
            contextlib.closing(gpus.DoubleDaemon(*flags, **options))
        ).start()


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def card(gpu):
    """A GPU that PyTorch can train on, at `card.device`. Name it before `track`."""
    with gpu.cpu_kernels() if isinstance(gpu, gpus.Double) else contextlib.nullcontext():
        yield gpu


@pytest.fixture
def client(daemon):
    return daemon.client


@pytest.fixture
def name():
    return f"model-{uuid.uuid4().hex[:8]}"


def close_without_waiting_for_a_new_daemon(tracker):
    def interrupt(*_):
        with contextlib.suppress(es.AccessDenied):
            if not es.Client(tracker.address).health():
                raise es.Error("its daemon is gone")

    timer = threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1])
    signal.signal(signal.SIGUSR1, interrupt)
    timer.start()
    try:
        tracker.close()
    finally:
        signal.signal(signal.SIGUSR1, lambda *_: None)
        timer.cancel()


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
        with contextlib.suppress(es.Error), caught_warnings():
            close_without_waiting_for_a_new_daemon(tracker)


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
