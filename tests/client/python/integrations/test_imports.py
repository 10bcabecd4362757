"""Each integration works where only its own framework is installed."""

import importlib.util
import sys

import pytest

FRAMEWORKS = {"accelerate", "diffusers", "lightning", "peft", "pytorch_lightning", "transformers"}


@pytest.fixture
def import_with_only(monkeypatch):
    """Runs an integration's module anew, while importing any other framework is an error."""

    def run(integration, *installed):
        spec = importlib.util.find_spec(f"ema_sidecar.integrations.{integration}")
        if installed:
            importlib.import_module(spec.name)  # A framework may itself import the others.
        for name in {*sys.modules, *FRAMEWORKS}:
            if name.partition(".")[0] in FRAMEWORKS - set(installed):
                monkeypatch.setitem(sys.modules, name, None)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return run


@pytest.mark.parametrize(
    ("integration", "installed", "base"),
    [
        ("lightning", "lightning", "lightning.pytorch"),
        ("lightning", "pytorch_lightning", "pytorch_lightning"),
        ("transformers", "transformers", "transformers"),
    ],
)
def test_a_callback_needs_only_its_own_framework(integration, installed, base, import_with_only):
    callback = import_with_only(integration, installed).EMACallback
    framework = importlib.import_module(base)
    assert issubclass(callback, getattr(framework, "TrainerCallback", None) or framework.Callback)


def test_a_missing_lightning_says_what_to_install(import_with_only):
    with pytest.raises(ModuleNotFoundError, match="pip install lightning"):
        import_with_only("lightning")
