"""Classes that stand in for those of other libraries, with the averaging done by the daemon.

Each module is named for the library whose class it replaces, and imports none of them.
"""

from ema_sidecar.compat import (
    _pickled,  # noqa: F401
    diffusers,
    dreambooth,
    ema_pytorch,
    fme,
    swa_utils,
    textual_inversion,
    timm,
    torch_ema,
)
from ema_sidecar.compat._options import Options

__all__ = [
    "Options",
    "diffusers",
    "dreambooth",
    "ema_pytorch",
    "fme",
    "swa_utils",
    "textual_inversion",
    "timm",
    "torch_ema",
]
