"""Keeps the import paths that users' pickles name, of inner classes that have moved since."""

import sys
from types import ModuleType

from ema_sidecar.compat._core import _averager, _live, _model_copy, _module, _naming, _shell, _views

_FORMER_MODULES: dict[str, dict[str, object]] = {
    "_average": {"Average": _averager.Averager},
    "_live": {"Incompatible": _live.Incompatible, "Rules": _live.Rules},
    "_model_copy": {
        "Member": _shell.Member,
        "ModelCopy": _model_copy.ModelCopy,
        "Unreplicated": _shell.Unreplicated,
    },
    "_module": {"_save_child": _module._save_child},
    "_naming": {"Naming": _naming.Naming},
    "_views": {"Form": _views.Form, "TreeCopy": _views.TreeCopy, "Views": _views.Views},
}

for name, members in _FORMER_MODULES.items():
    module = ModuleType(f"ema_sidecar.compat.{name}")
    vars(module).update(members)
    sys.modules[module.__name__] = module
