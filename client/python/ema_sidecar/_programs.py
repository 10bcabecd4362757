"""Finds the daemon that came with this package."""

import os
from pathlib import Path

import torch


def daemon() -> str:
    """Returns a program that runs ``emad`` with this process's LibTorch.

    Start it with this process's environment.
    """
    package, torch_package = Path(__file__).parent, Path(torch.__file__).parent
    wrapper = package / "bin" / "emad-with-torch"
    # A wheel's emad looks for torch beside this package, and a build folder's knows where it is.
    if package.parent == torch_package.parent or not wrapper.exists():
        return str(package / "bin" / "emad")
    # It is in another site folder, as after `pip install --user` beside a cluster's torch.
    os.environ["_EMA_SIDECAR_LIBTORCH"] = str(torch_package / "lib")
    return str(wrapper)
