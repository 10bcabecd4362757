"""Finds the daemon that came with this package."""

import os
from pathlib import Path

import torch

# conda's is a link, and finds its own libraries only beside the file itself.
_LIBTORCH = os.path.realpath(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")


def daemon() -> str:
    """Returns ``emad``, which takes this process's LibTorch if it gets its environment."""
    os.environ["_EMA_SIDECAR_LIBTORCH"] = _LIBTORCH
    return str(Path(__file__).parent / "bin" / "emad")
