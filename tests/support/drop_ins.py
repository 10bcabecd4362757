"""One way to drive each drop-in and its original."""

import importlib
import inspect
import io
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import reference_classes
from ema_sidecar import compat

# For a script that imports this file.
PYTHONPATH = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))


class Network(nn.Module):
    """Has every kind of tensor, and one that is large enough to be lent."""

    def __init__(self, seed=0, width=64):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Linear(width, 64)
        self.norm = nn.BatchNorm1d(64)
        self.head = nn.Linear(64, 4)
        self.frozen = nn.Parameter(torch.randn(5), requires_grad=False)
        self.register_buffer("format_version", torch.ones(1))
        self.register_buffer("cache", torch.randn(3), persistent=False)

    def forward(self, inputs):
        return self.head(self.norm(self.body(inputs)).tanh())

    def describe(self):
        return self.head.bias.clone()


class Run:
    """Training in which every tensor moves, the frozen and the unsaved ones too."""

    def __init__(self, seed=0, model=None):
        self.model = Network(seed) if model is None else model
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.SGD(trainable, lr=0.3)
        self.random = torch.Generator().manual_seed(seed)
        self.steps = 0

    def step(self):
        inputs, targets = (torch.randn(8, n, generator=self.random) for n in (64, 4))
        self.optimizer.zero_grad()
        outputs = self.model(inputs.to(next(self.model.parameters())))
        (outputs - targets.to(outputs.device)).square().mean().backward()
        self.optimizer.step()
        model = getattr(self.model, "module", self.model)
        for tensor in (model.frozen.data, model.format_version, model.cache):
            tensor += 0.01
        self.steps += 1

    def run(self, steps, kind, *averages):
        for _ in range(steps):
            self.step()
            for ema in averages:
                kind.update(ema, self.model, self.steps)


def train(kind, model, *averages):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 5):
        model(torch.ones(2, 4)).square().sum().backward()
        optimizer.step()
        for ema in averages:
            kind.update(ema, model, step)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_within_rounding(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=2e-6)


def assert_same_interface(ours, theirs):
    public = [name for name in dir(theirs) if not name.startswith("_")]
    assert [name for name in public if not hasattr(ours, name)] == []
    for name in ["__init__", *(["__call__"] if callable(theirs) else []), *public]:
        original, own = getattr(theirs, name), getattr(ours, name)
        if inspect.ismethod(original):
            assert_takes_the_same(own, original)
        elif isinstance(original, bool | int | float | tuple | set | None):
            assert own == original, name


def assert_takes_the_same(ours, theirs):
    """Ours may add keywords."""
    added = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD
    own, original = (list(inspect.signature(f).parameters.values()) for f in (ours, theirs))
    described = [[(p.name, p.kind, p.default) for p in some] for some in (own, original)]
    assert described[0][: len(original)] == described[1], theirs
    assert all(parameter.kind in added for parameter in own[len(original) :]), theirs


class Kind:
    ours = None
    original = None  # The class, or where to import it from.

    @property
    def theirs(self):
        if not isinstance(self.original, str):
            return self.original
        module, _, name = self.original.rpartition(".")
        return getattr(importlib.import_module(module), name)

    def make(self, model, *, original=False, **settings):
        return (self.theirs if original else self.ours)(model, **settings)

    def save(self, ema):
        return ema.state_dict()

    def load(self, ema, state, model):
        ema.load_state_dict(state)
        return ema

    def head_bias(self, ema):
        """The average of one tensor."""
        return next(v for k, v in self.save(ema).items() if k.endswith(f"{self.child}head.bias"))


class ListKind(Kind):
    def make(self, model, *, original=False, named_by=None, **settings):
        settings |= {} if named_by is None else {"model": named_by}
        return (self.theirs if original else self.ours)(model.parameters(), **settings)

    def update(self, ema, model, step):
        ema.step(model.parameters())

    def head_bias(self, ema):
        return self.save(ema)["shadow_params"][-1]


def curve(random, **names):
    values = {
        "after": random.choice([0, 1, 7]),
        "inv_gamma": random.choice([1.0, 3.0]),
        "power": random.choice([2 / 3, 0.75, 1.0]),
        "least": random.choice([0.0, 0.4]),
        "most": random.choice([0.9, 0.99, 0.9999]),
    }
    return {names[key]: value for key, value in values.items()}


class Diffusers(ListKind):
    ours = compat.diffusers.EMAModel
    original = "diffusers.training_utils.EMAModel"

    def settings(self, random, variant):
        names = {"after": "update_after_step", "least": "min_decay", "most": "decay"}
        flags = {"use_ema_warmup": variant % 2 == 1, "foreach": variant >= 2}
        return curve(random, inv_gamma="inv_gamma", power="power", **names) | flags


class TextualInversion(ListKind):
    ours = compat.textual_inversion.EMAModel
    original = reference_classes.TextualInversion

    def settings(self, random, variant):
        names = {"after": "update_after_step", "least": "min_value", "most": "max_value"}
        return curve(random, inv_gamma="inv_gamma", power="power", **names)


class TorchEma(ListKind):
    ours = compat.torch_ema.ExponentialMovingAverage
    original = "torch_ema.ExponentialMovingAverage"

    def make(self, model, *, decay=0.9999, **settings):
        return super().make(model, decay=decay, **settings)

    def update(self, ema, model, step):
        ema.update(model.parameters())

    def settings(self, random, variant):
        return {"decay": random.choice([0.9, 0.99, 0.9999]), "use_num_updates": variant % 2 == 0}


class Fme(Kind):
    ours = compat.fme.EMATracker
    original = reference_classes.Fme

    def make(self, model, *, decay=0.9999, **settings):
        return super().make(model, decay=decay, **settings)

    def update(self, ema, model, step):
        ema(model)

    def save(self, ema):
        return ema.get_state()

    def load(self, ema, state, model):
        return type(ema).from_state(state, model)

    def head_bias(self, ema):
        return next(v for k, v in ema.get_state()["ema_params"].items() if k.endswith("headbias"))

    def settings(self, random, variant):
        return {"decay": random.choice([0.9, 0.99]), "faster_decay_at_start": variant % 2 == 0}


class Dreambooth(Kind):
    ours = compat.dreambooth.EMAModel
    original = reference_classes.Dreambooth
    child = ""

    def update(self, ema, model, step):
        ema.step(model)

    def save(self, ema):
        return {key: tensor.clone() for key, tensor in ema.params.items()}

    def load(self, ema, state, model):
        ema.load(state)
        return ema

    def settings(self, random, variant):
        return {"decay": random.choice([0.5, 0.99, 0.9999])}


class EmaPytorch(Kind):
    ours = compat.ema_pytorch.EMA
    original = "ema_pytorch.EMA"
    child = "ema_model."

    def update(self, ema, model, step):
        ema.update()

    def head_bias(self, ema):
        state = ema.state_dict()
        return next(v for k, v in state.items() if k.startswith("ema_") and "head.bias" in k)

    def settings(self, random, variant):
        names = {"after": "update_after_step", "least": "min_value", "most": "beta"}
        settings = curve(random, inv_gamma="inv_gamma", power="power", **names)
        settings |= {"update_every": [1, 3, 10, 4][variant], "include_online_model": variant != 1}
        if variant >= 2:
            settings["param_or_buffer_names_no_ema"] = {"head.weight", "norm.running_var"}
            settings["ignore_names"] = {"head.bias"}
            settings["ignore_startswith_names"] = {"norm.running_m", "body.b"}
            settings["update_after_step"] = 25
        return settings


class Timm(Kind):
    ours = compat.timm.ModelEmaV3
    original = "timm.utils.ModelEmaV3"
    child = ""

    def update(self, ema, model, step):
        ema.update(model, step if ema.use_warmup or ema.update_after_step else None)

    def settings(self, random, variant):
        names = {"after": "update_after_step", "least": "min_decay", "most": "decay"}
        flags = {"use_warmup": variant % 2 == 1, "exclude_buffers": variant >= 2}
        return curve(random, inv_gamma="warmup_gamma", power="warmup_power", **names) | flags


class Swa(Kind):
    ours = compat.swa_utils.AveragedModel
    original = swa_utils.AveragedModel
    child = ""

    def update(self, ema, model, step):
        ema.update_parameters(model)

    def settings(self, random, variant):
        decay = random.choice([0.9, 0.999])
        return [
            {},
            {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(decay)},
            {"avg_fn": swa_utils.get_ema_avg_fn(decay), "use_buffers": True},
            {"avg_fn": swa_utils.get_swa_avg_fn(), "use_buffers": True},
        ][variant]


KINDS = {
    "diffusers": Diffusers(),
    "ema_pytorch": EmaPytorch(),
    "fme": Fme(),
    "dreambooth": Dreambooth(),
    "textual_inversion": TextualInversion(),
    "torch_ema": TorchEma(),
    "timm": Timm(),
    "swa_utils": Swa(),
}
# With these, every step is an update.
EAGER = {"ema_pytorch": {"update_every": 1, "update_after_step": 0}}


def each(*names):
    names = names or list(KINDS)
    return pytest.mark.parametrize("kind", [KINDS[name] for name in names], ids=names)


def eager(kind):
    return next(EAGER.get(name, {}) for name, one in KINDS.items() if one is kind)
