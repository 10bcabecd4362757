"""Each drop-in computes what its original does, and their checkpoints cross."""

import copy
import inspect
import random

import pytest
import torch
from torch import nn

from drop_ins import (
    KINDS,
    Network,
    Run,
    assert_same_interface,
    assert_takes_the_same,
    assert_within_rounding,
    each,
    through_a_file,
)
from ema_sidecar import compat
from training import is_lent


def assert_same_state(kind, ours, theirs):
    ours, theirs = dict(kind.save(ours)), dict(kind.save(theirs))
    assert list(ours) == list(theirs)
    assert ours.pop("module_name_to_ema_name", 0) == theirs.pop("module_name_to_ema_name", 0)
    assert_within_rounding(ours, theirs)


@each()
@pytest.mark.parametrize("variant", range(4))
def test_every_step_is_the_originals_and_checkpoints_cross_both_ways(kind, variant, client):
    settings = kind.settings(random.Random(variant), variant)
    run = Run(variant)
    lends = variant % 2 == 0
    ours = kind.make(run.model, **settings, optimizer=run.optimizer if lends else None)
    theirs = kind.make(run.model, original=True, **settings)
    assert_same_state(kind, ours, theirs)
    for step in range(1, 201):
        run.run(1, kind, ours, theirs)
        assert_same_state(kind, ours, theirs)
        if step in (12, 120):
            from_ours, from_theirs = (through_a_file(kind.save(ema)) for ema in (ours, theirs))
            theirs = kind.make(run.model, original=True, **settings)
            theirs = kind.load(theirs, from_ours, run.model)
            ours = kind.load(kind.make(run.model, **settings), from_theirs, run.model)
            if lends:
                ours.attach(run.optimizer)
    lends |= kind is KINDS["dreambooth"]  # To save it uses its module, which so becomes a teacher.
    assert client.stats(ours.sidecar_name).capture == ("lend" if lends else "copy")
    assert client.stats(ours.sidecar_name).skipped == 0
    assert is_lent(run.model.body.weight) == lends


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("diffusers", {}, [1, 1.818182, 2.704545, 9.000011, 900]),
        ("diffusers", {"use_ema_warmup": True}, [1, 1.629961, 2.288607, 7.295288, 907.378901]),
        ("textual_inversion", {}, [1, 1.629961, 2.288607, 7.295288, 907.378901]),
        ("ema_pytorch", {}, [1, 1, 1, 1, 501.426995]),
        ("fme", {}, [0.818182, 1.704545, 2.601399, 8.900006, 899.9]),
        ("torch_ema", {}, [0.818182, 1.704545, 2.601399, 8.900006, 899.9]),
        ("dreambooth", {}, [0.0001, 0.0003, 0.0006, 0.005498, 48.424103]),
        ("swa_utils", {}, [1, 1.5, 2, 5.5, 500.5]),
    ],
)
def test_a_ramp_of_weights_gives_the_values_of_the_formulas(kind, settings, expected):
    kind = KINDS[kind]
    model = nn.ModuleDict({"head": nn.Linear(1, 1)})
    nn.init.zeros_(model.head.bias)
    ema = kind.make(model, **settings)
    found = []
    for step in range(1, 1001):
        nn.init.constant_(model.head.bias, step)
        kind.update(ema, model, step)
        if step in (1, 2, 3, 10, 1000):
            found.append(kind.head_bias(ema).item())
    assert found == pytest.approx(expected, rel=2e-6, abs=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"update_model_with_ema_every": 7},
        {"update_model_with_ema_every": 5, "update_model_with_ema_beta": 0.4},
        {
            "update_model_with_ema_every": 5,
            "update_model_with_ema_beta": 0.4,
            "ignore_names": {"head.bias"},
            "param_or_buffer_names_no_ema": {"head.weight"},
        },
        {"beta": 1.0, "update_model_with_ema_every": 9},
        {"lazy_init_ema": True},
    ],
)
def test_ema_pytorch_leaves_the_model_and_the_average_as_its_original_does(settings):
    kind, settings = KINDS["ema_pytorch"], {"update_after_step": 6, "update_every": 2, **settings}
    runs = Run(), Run()
    ours = kind.make(runs[0].model, **settings)
    theirs = kind.make(runs[1].model, original=True, **settings)
    ours.add_to_optimizer_post_step_hook(runs[0].optimizer)
    theirs.add_to_optimizer_post_step_hook(runs[1].optimizer)
    for _ in range(40):
        runs[0].step()
        runs[1].step()
        assert_same_state(kind, ours, theirs)
        assert ours.get_current_decay() == pytest.approx(theirs.get_current_decay())
    assert_within_rounding(ours.ema_model.cache, theirs.ema_model.cache)
    assert is_lent(runs[0].model.body.weight) != ours.is_frozen


@each("diffusers", "textual_inversion", "torch_ema")
def test_each_step_reads_requires_grad_and_the_settings_anew(kind):
    run = Run()
    ours, theirs = (kind.make(Network(seed=5), original=flag) for flag in (False, True))
    ours.attach(run.optimizer)
    for step in range(40):
        run.step()
        run.model.head.bias.requires_grad_(not 10 <= step < 20)
        run.model.frozen.requires_grad_(15 <= step < 30)
        for ema in (ours, theirs):
            ema.decay = 0.5 if step >= 25 else ema.decay
            kind.update(ema, run.model, step)
        run.model.head.bias.requires_grad_(True)
        assert_same_state(kind, ours, theirs)


@each("ema_pytorch", "timm", "swa_utils")
def test_the_averaged_module_gives_the_originals_outputs(kind):
    run = Run()
    settings = kind.settings(random.Random(0), 0)
    ours, theirs = (kind.make(run.model, original=flag, **settings) for flag in (False, True))
    inputs = torch.randn(8, 64)
    for step in range(12):
        run.run(1, kind, ours, theirs)
        # In training mode a call moves batch norm's statistics, and the average goes on from there.
        for ema in (ours, theirs):
            ema.train(step in (3, 7))
        assert_within_rounding(ours(inputs), theirs(inputs))
        assert_same_state(kind, ours, theirs)
    assert [name for name, _ in ours.named_parameters()] == [
        n for n, _ in theirs.named_parameters()
    ]
    assert [name for name, _ in ours.named_children()] == [n for n, _ in theirs.named_children()]


def test_update_bn_works_on_the_averaged_model():
    kind, run = KINDS["swa_utils"], Run()
    ours, theirs = (kind.make(run.model, original=flag) for flag in (False, True))
    run.run(5, kind, ours, theirs)
    batches = [torch.randn(8, 64) for _ in range(3)]
    compat.swa_utils.update_bn(batches, ours)
    compat.swa_utils.update_bn(batches, theirs)
    assert_within_rounding(ours.state_dict(), theirs.state_dict())
    assert ours.module.norm.num_batches_tracked == 3


@each("diffusers", "ema_pytorch", "torch_ema", "timm", "swa_utils")
def test_the_public_names_and_signatures_are_the_originals(kind):
    model = Network()
    assert_same_interface(kind.make(model), kind.make(model, original=True))


class FmeInterface:
    def __init__(self, model, decay, faster_decay_at_start=True): ...
    def __call__(self, model): ...
    def applied_params(self, model): ...
    def copy_to(self, model): ...
    def store(self, parameters): ...
    def restore(self, parameters): ...
    def get_state(self, include_params=True): ...
    def load_ema_state_for_finetuning(self, state): ...
    @classmethod
    def from_state(cls, state, model): ...
    @classmethod
    def copy_params_from_state(cls, state, model): ...

    decay = num_updates = None


class FmeConfigInterface:
    def __init__(self, decay=0.9999, faster_decay_at_start=True, resume_ema_ckpt_path=None): ...
    def build(self, model): ...

    decay = resume_ema_ckpt_path = faster_decay_at_start = None


class DreamboothInterface:
    def __init__(self, model, decay=0.9999, device=None, dtype=None): ...
    def __call__(self, *args, **kwargs): ...
    def get_model(self): ...
    def get_decay(self): ...
    def build_params(self, state_dict=None): ...
    def load(self, state_dict, build_params=False): ...
    def step(self, new_model): ...
    def apply(self, model): ...
    def save_pretrained(self, model_path, safe_serialization=True): ...

    decay = model = params = update_freq_counter = None


class TextualInversionInterface:
    def __init__(
        self,
        parameters,
        update_after_step=0,
        inv_gamma=1.0,
        power=2 / 3,
        min_value=0.0,
        max_value=0.9999,
    ): ...
    def step(self, parameters): ...
    def get_decay(self, optimization_step): ...
    def copy_to(self, parameters): ...
    def to(self, device=None, dtype=None): ...
    def apply_temporary(self, parameters): ...
    def state_dict(self): ...
    def load_state_dict(self, state_dict): ...

    decay = optimization_step = shadow_params = collected_params = None
    update_after_step = inv_gamma = power = min_value = max_value = None


@pytest.mark.parametrize(
    ("make", "interface"),
    [
        (KINDS["fme"].make, FmeInterface),
        (lambda _: compat.fme.EMAConfig(), FmeConfigInterface),
        (KINDS["dreambooth"].make, DreamboothInterface),
        (KINDS["textual_inversion"].make, TextualInversionInterface),
    ],
)
def test_the_classes_that_cannot_be_installed_have_their_stated_interfaces(make, interface):
    ours, stated = make(Network()), object.__new__(interface)
    for name in vars(interface):
        if inspect.ismethod(getattr(stated, name)):
            assert_takes_the_same(getattr(ours, name), getattr(stated, name))
        elif not name.startswith("_"):
            assert hasattr(ours, name), name


@each("diffusers", "torch_ema")
@pytest.mark.parametrize(
    "change",
    [
        {"decay": 1.5},
        {"min_decay": 0},
        {"optimization_step": 1.0},
        {"num_updates": 1.0},
        {"update_after_step": "3"},
        {"use_ema_warmup": 1},
        {"inv_gamma": None},
        {"power": "x"},
        {"shadow_params": (torch.zeros(1),)},
        {"shadow_params": [1.0]},
        {"collected_params": [torch.zeros(1)]},
    ],
)
def test_a_bad_state_gets_the_originals_error_and_changes_nothing(kind, change):
    run = Run()
    ours, theirs = (kind.make(run.model, original=flag) for flag in (False, True))
    state = copy.deepcopy(theirs.state_dict()) | {"decay": 0.5} | change
    run.run(2, kind, ours)
    before = ours.state_dict()
    outcomes = []
    for ema in (theirs, ours):
        try:
            outcomes.append(ema.load_state_dict(state))
        except (ValueError, AssertionError) as error:
            outcomes.append(repr(error))
    assert outcomes[0] == outcomes[1]
    assert (outcomes[0] is not None) == (change.keys() <= before.keys())
    if outcomes[0] is not None:
        torch.testing.assert_close(ours.state_dict(), before, rtol=0, atol=0)
