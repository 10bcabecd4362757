"""The commands ``emad`` and ``emactl`` of an installed wheel.

This is outside the package, whose import of torch would add seconds to every health check.
"""

import importlib.util
import os
import signal
import sys
from typing import NoReturn


def _folder(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def _become(program: str) -> NoReturn:
    # emad loads LibTorch, and `emactl doctor` may start an emad. See ema_sidecar/_programs.py.
    if torch := _folder("torch"):
        os.environ["_EMA_SIDECAR_LIBTORCH"] = os.path.realpath(f"{torch}/lib/libtorch_cpu.so")
    elif program == "emad":
        sys.exit(f"emad: {sys.executable} has no torch package; install it with pip")
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    path = os.path.join(os.path.dirname(__file__), "ema_sidecar", "bin", program)
    os.execv(path, [path, *sys.argv[1:]])


def emad() -> NoReturn:
    _become("emad")


def emactl() -> NoReturn:
    _become("emactl")
