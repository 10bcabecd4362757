"""Callbacks for training frameworks, and exports that load without this package."""

import sys

from ema_sidecar._distributed import _ranks

# Where users' pickled callbacks look for `Ranks`.
sys.modules[f"{__name__}._ranks"] = _ranks
