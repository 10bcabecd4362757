"""What the daemon cannot average is averaged in the trainer, with the original's result."""

import contextlib
import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import ema_sidecar as es
from drop_ins import (
    KINDS,
    Network,
    Run,
    assert_same_interface,
    assert_within_rounding,
    each,
    eager,
    train,
)
from ema_sidecar import compat

SWA = KINDS["swa_utils"]


@contextlib.contextmanager
def one_warning(why):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", es.AverageWarning)
        yield
    [message] = [str(one.message) for one in caught if one.category is es.AverageWarning]
    assert why in message
    assert "kept in the trainer: it takes" in message


def linear(average, weights, count):
    return 0.8 * average + 0.2 * weights


def largest(averages, weights, count):
    assert len({(tensor.dtype, tensor.device) for tensor in averages + weights}) == 1
    for average, weight in zip(averages, weights, strict=True):
        average.copy_(torch.maximum(average, weight * count))


@functools.wraps(swa_utils.get_ema_avg_fn(0.5))
def disguised(average, weights, count):
    return average - weights


class ChangesItsMind:
    def __call__(self, average, weights, count):
        return linear(average, weights, count) if count < 4 else weights.clamp(max=0.1)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        {"avg_fn": linear},
        {"multi_avg_fn": largest},
        {"avg_fn": disguised},
        {"avg_fn": ChangesItsMind()},
    ],
    ids=["linear", "lists", "disguised", "object"],
)
def test_any_averaging_function_is_run_as_the_original_runs_it(function, use_buffers, client):
    run, settings = Run(), function | {"use_buffers": use_buffers}
    ours = SWA.make(run.model, optimizer=run.optimizer, **settings)
    theirs = SWA.make(run.model, original=True, **settings)
    inputs = torch.randn(4, 64)
    with one_warning("cannot run the averaging function"):
        for step in range(9):
            run.run(1, SWA, ours, theirs)
            torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
            if step == 2:
                torch.testing.assert_close(ours(inputs), theirs(inputs), equal_nan=True)
                saved = ours.state_dict()
            if step == 4:
                held = ours.module.head.bias
            if step == 6:
                ours.load_state_dict(saved)
                theirs.load_state_dict(saved)
    assert torch.equal(held, theirs.module.head.bias)
    assert ours.sidecar_name not in client.models()


def test_with_a_name_readers_get_what_the_trainer_has_averaged(name, client, caplog):
    run = Run()
    ours = SWA.make(run.model, avg_fn=linear, name=name, optimizer=run.optimizer)
    theirs = SWA.make(run.model, original=True, avg_fn=linear)
    with one_warning("each update copies it to the daemon"):
        for step in range(1, 6):
            run.run(1, SWA, ours, theirs)
            reader = Network(seed=3)
            client.snapshot(name, min_step=step).load_into(reader)
            assert_within_rounding(reader.state_dict(), theirs.module.state_dict())
            assert torch.equal(ours.module.head.bias, reader.head.bias)
    assert not caplog.text


@pytest.mark.filterwarnings("ignore:.*kept in the trainer")
def test_in_the_trainer_the_shadow_is_wide_and_nan_is_left_out():
    model = nn.ModuleDict({"head": nn.Linear(1, 1)}).bfloat16()
    wide = copy.deepcopy(model).float()
    slow = {"avg_fn": lambda average, weights, count: 0.999 * average + 0.001 * weights}
    ours, theirs = SWA.make(model, **slow), SWA.make(wide, original=True, **slow)
    held = ours.module
    for step in range(40):
        for ema, weights in ((ours, model), (theirs, wide)):
            nn.init.constant_(weights.head.bias, 2 if step else 1)
            ema.update_parameters(weights)
        assert held.head.bias == SWA.head_bias(theirs).bfloat16()
    nn.init.constant_(model.head.bias, torch.nan)
    with pytest.warns(es.AverageWarning, match="NaN"):
        ours.update_parameters(model)
    assert SWA.head_bias(ours) == SWA.head_bias(theirs) > 1.03


@pytest.mark.filterwarnings("ignore:.*kept in the trainer")
def test_a_copy_of_an_average_in_the_trainer_goes_on_by_itself():
    run = Run()
    ours, theirs = (SWA.make(run.model, original=flag, avg_fn=linear) for flag in (False, True))
    run.run(3, SWA, ours, theirs)
    twins = copy.deepcopy(ours), copy.deepcopy(theirs)
    run.run(3, SWA, *twins)
    assert_within_rounding(ours.state_dict(), theirs.state_dict())
    assert_within_rounding(twins[0].module.state_dict(), twins[1].module.state_dict())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("diffusers", {"min_decay": 1.25}),
        ("textual_inversion", {"min_value": 1.25, "max_value": 1.25}),
        ("timm", {"decay": -0.25}),
        ("dreambooth", {"decay": 1.25}),
        ("ema_pytorch", {"beta": 1.25, "min_value": 1.25}),
    ],
)
def test_a_decay_beyond_0_and_1_extrapolates(kind, settings):
    kind, run = KINDS[kind], Run()
    ours, theirs = (
        kind.make(run.model, original=flag, **eager(kind), **settings) for flag in (False, True)
    )
    with one_warning("is not between 0 and 1"):
        run.run(5, kind, ours, theirs)
    assert_within_rounding(kind.head_bias(ours), kind.head_bias(theirs))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
@each("timm", "swa_utils")
def test_a_buffer_whose_dtype_changes_its_kind_is_cast(kind, dtype, client):
    run = Run()
    both = [kind.make(run.model, original=flag) for flag in (False, True)]
    run.run(2, kind, *both)
    run.model.norm.num_batches_tracked = run.model.norm.num_batches_tracked.to(dtype)
    run.run(3, kind, *both)
    assert_within_rounding(*(ema.state_dict() for ema in both))
    assert client.stats(both[0].sidecar_name).step == 5


@pytest.mark.filterwarnings("ignore:.*(quantize|Sparse)")
@pytest.mark.parametrize(
    "make",
    [torch.Tensor.to_sparse, lambda t: torch.quantize_per_tensor(t, 0.1, 0, torch.qint8)],
    ids=["sparse", "quantized"],
)
def test_a_buffer_that_is_not_plain_is_carried_along(make):
    run = Run()
    run.model.register_buffer("edges", make(torch.eye(3)))
    ours, theirs = (SWA.make(run.model, original=flag) for flag in (False, True))
    with one_warning('cannot read "edges"'):
        run.run(4, SWA, ours, theirs)
    assert_within_rounding(ours.state_dict(), theirs.state_dict())
    assert_within_rounding(ours.module.state_dict(), theirs.module.state_dict())


@each("timm", "swa_utils", "ema_pytorch")
@pytest.mark.parametrize("how", ["to_empty", "to_empty of the module", "assign"])
def test_an_average_of_a_meta_model_goes_to_the_daemon_once_it_has_values(kind, how, client):
    run = Run()
    run.model.register_buffer("cache", torch.zeros(3))
    alone = {"include_online_model": False} if eager(kind) else {}
    sound = kind.make(run.model, original=True, **alone).state_dict()
    both = []
    for flag in (False, True):
        ema = kind.make(copy.deepcopy(run.model).to("meta"), original=flag, **eager(kind), **alone)
        both.append(ema)
        if how != "assign":
            (ema if how == "to_empty" else getattr(ema, both[0]._CHILD)).to_empty(device="cpu")
        ema.load_state_dict(copy.deepcopy(sound), assign=how == "assign")
        if alone:
            ema.online_model = [run.model]
    run.run(4, kind, *both)
    assert_within_rounding(*(ema.state_dict() for ema in both))
    assert_within_rounding(*(ema(torch.eye(64)) for ema in both))
    assert client.stats(both[0].sidecar_name).step == 4


@each("swa_utils", "ema_pytorch")
@pytest.mark.parametrize("left", [torch.nan, 3e38])
def test_what_empty_memory_held_is_gone_after_the_first_copy(kind, left):
    run = Run()
    both = [kind.make(run.model, original=flag, **eager(kind)) for flag in (False, True)]
    for ema in both:
        getattr(ema, both[0]._CHILD).head.bias.data.fill_(left)
    run.run(5, kind, *both)
    assert_within_rounding(*(ema.state_dict() for ema in both))


@each("diffusers", "textual_inversion")
def test_a_list_of_meta_parameters_takes_its_values_from_a_checkpoint(kind, client):
    run = Run()
    ours, theirs = kind.make(Network().to("meta")), kind.make(run.model, original=True)
    run.run(2, kind, theirs)
    ours.load_state_dict(theirs.state_dict())
    run.run(2, kind, ours, theirs)
    assert_within_rounding(ours.shadow_params, theirs.state_dict()["shadow_params"])
    assert client.stats(ours.sidecar_name).step == 4


def test_a_lazy_model_is_averaged_once_both_have_run():
    model = nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 2))
    both = [SWA.make(model, original=flag) for flag in (False, True)]
    for module in (model, *both):
        module(torch.ones(4))
    train(SWA, model, *both)
    assert_within_rounding(*(ema.state_dict() for ema in both))


@pytest.mark.parametrize("version", ["ModelEma", "ModelEmaV2"])
def test_timms_older_classes_blend_integers_too(version, tmp_path, client):
    import timm.utils

    run = Run()
    both = [getattr(one, version)(run.model, decay=0.7) for one in (compat.timm, timm.utils)]
    for _ in range(12):
        run.step()
        for ema in both:
            ema.update(run.model)
        states = [timm.utils.get_state_dict(ema) for ema in both]
        assert_within_rounding(*states)
    assert states[0]["norm.num_batches_tracked"] < run.steps
    served = client.snapshot(both[0].sidecar_name).state_dict()
    assert_within_rounding({key: served[key] for key in states[1]}, dict(states[1]))
    assert_same_interface(*both)
    if version == "ModelEma":
        torch.save({"state_dict_ema": states[1]}, tmp_path / "last.pth")
        resumed = compat.timm.ModelEma(Network(seed=2), resume=tmp_path / "last.pth")
        assert_within_rounding(resumed.ema.state_dict(), states[1])
